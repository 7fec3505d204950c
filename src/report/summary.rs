//! The sum of saved reports, or of a job's steps over all its ranks.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::io::Read;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::json::{Document, Job, count, parse};
use super::merge::Merger;
use super::{MergeError, ParseError, Problem, ProblemKind, Rates, Report, Step, Timing, Totals, stream};
use crate::Error;
use crate::util::{counted, printable};

/// How many ranks, or peaks, a message names.
const MOST_NAMED: usize = 8;

/// The name of a log, and which of the logs that was.
type Source = (Arc<str>, usize);

#[derive(Clone, Debug, Default)]
struct Rank {
    source: Option<Source>,
    all: Totals,
    steady: Totals,
    last_step: Option<u64>,
    has_repeats: bool,
}

impl Rank {
    fn totals(&self) -> Totals {
        if self.steady.steps > 0 { self.steady } else { self.all }
    }
}

/// One rank's part in a [`Summary`].
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RankSummary {
    /// The rank.
    #[serde(deserialize_with = "count")]
    pub rank: u32,
    /// Its counted steps, with warm-up.
    #[serde(deserialize_with = "count")]
    pub steps: u64,
    /// Those of them that its rates leave out.
    #[serde(deserialize_with = "count")]
    pub warmup_steps: u64,
    /// Its rates, without warm-up unless that is all it has.
    pub rates: Option<Rates>,
}

/// Adds up reports and steps as they come, in constant memory. `Display` gives the job's rates, if it has any.
///
/// ```no_run
/// let mut summary = tch_flops::Summary::new();
/// for path in ["run-0.jsonl", "run-1.jsonl"] {
///     summary.read(std::fs::File::open(path)?, path)?;
/// }
/// println!("{}\n{summary}", summary.report()?);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Summary {
    merger: Option<Merger>,
    ranks: BTreeMap<u32, Rank>,
    world_size: Option<u32>,
    peaks: BTreeSet<String>,
    problems: Vec<Problem>,
    logs_read: usize,
    untimed_reports: u64,
}

impl Summary {
    /// An empty sum.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a report that has no timing.
    ///
    /// # Errors
    /// It was counted under another convention than those before it.
    pub fn add_report(&mut self, report: &Report) -> Result<(), MergeError> {
        self.add_work(report, None, None)?;
        self.untimed_reports = self.untimed_reports.saturating_add(1);
        Ok(())
    }

    /// What a bare report, a step and a saved summary have in common. On an error nothing is added.
    fn add_work(
        &mut self,
        report: &Report,
        world_size: Option<u32>,
        peaks: impl IntoIterator<Item = String>,
    ) -> Result<(), MergeError> {
        if let Some((a, b)) = self.world_size.zip(world_size).filter(|(a, b)| a != b) {
            return Err(MergeError::MixedWorldSizes { smaller: a.min(b), larger: a.max(b) });
        }
        match &mut self.merger {
            Some(merger) => merger.add(report)?,
            None => self.merger = Some(Merger::new(report, usize::MAX)),
        }
        self.world_size = self.world_size.or(world_size);
        self.peaks.extend(peaks);
        while self.peaks.len() > MOST_NAMED {
            self.peaks.pop_last();
        }
        Ok(())
    }

    /// Adds a step.
    ///
    /// # Errors
    /// As [`add_report`](Self::add_report), or it is from a job of another size.
    pub fn add_step(&mut self, step: &Step) -> Result<(), MergeError> {
        self.add_timed(&step.report, &step.timing, None)
    }

    fn duplicate(&self, rank: u32, second: &Source) -> MergeError {
        let first = self.ranks[&rank].source.as_ref().map_or("the steps added before", |first| &first.0);
        MergeError::DuplicateRank { rank, first: first.into(), second: second.0.to_string() }
    }

    /// Adds what [`to_json`](Self::to_json) wrote.
    fn add_job(&mut self, mut report: Report, job: Job, source: &Source) -> Result<(), MergeError> {
        if let Some(known) = job.ranks.iter().find(|saved| self.ranks.contains_key(&saved.rank)) {
            return Err(self.duplicate(known.rank, source));
        }
        // Another file may have the ranks that this one lacks.
        report.problems.retain(|problem| problem.kind() != ProblemKind::MissingRank);
        self.add_work(&report, job.world_size.try_into().ok(), job.peaks)?;
        self.untimed_reports = self.untimed_reports.saturating_add(job.untimed_reports);
        for RankSummary { rank, steps, warmup_steps, rates } in job.ranks {
            let (all, steady) = (Totals::behind(None, steps), Totals::behind(rates, steps - warmup_steps));
            self.ranks.insert(rank, Rank { source: Some(source.clone()), all, steady, ..Rank::default() });
        }
        Ok(())
    }

    fn add_timed(&mut self, report: &Report, timing: &Timing, source: Option<&Source>) -> Result<(), MergeError> {
        let known = self.ranks.get(&timing.rank).and_then(|rank| rank.source.as_ref());
        if let Some((_, second)) = known.zip(source).filter(|(first, second)| first.1 != second.1) {
            return Err(self.duplicate(timing.rank, second));
        }
        self.add_work(report, timing.world_size, timing.peak.clone())?;
        let rank = self.ranks.entry(timing.rank).or_default();
        rank.source = rank.source.take().or_else(|| source.cloned());
        // Only in a log does a step that goes back mean a repeat. In memory they may come in any order.
        rank.has_repeats |=
            source.is_some() && rank.last_step.replace(timing.step).is_some_and(|last| timing.step <= last);
        rank.all.add(timing, report.total());
        if !timing.warmup {
            rank.steady.add(timing, report.total());
        }
        Ok(())
    }

    /// Adds a saved report or summary, or every step of a JSON Lines log. `name` is for messages.
    ///
    /// It takes UTF-8, and UTF-16 with a byte-order mark. If the last line is cut off, the whole ones count and
    /// the report says so.
    ///
    /// # Errors
    /// The text cannot be read, or cannot join what was read before. The lines before the bad one stay added.
    pub fn read(&mut self, reader: impl Read, name: &str) -> Result<(), Error> {
        self.logs_read += 1;
        let (source, mut documents) = ((Arc::from(name), self.logs_read), 0u64);
        stream::split(reader, name, |piece| -> Result<(), Error> {
            if piece.is_cut_off && documents > 0 {
                let (fact, kept) =
                    (format!("{name} is cut off in line {}", piece.line), counted(documents, "whole report"));
                self.problems.push(Problem::new(
                    ProblemKind::CutOff,
                    format!("{fact}, as when a job is killed; this has the {kept} before it"),
                    None,
                ));
                return Ok(());
            }
            documents += 1;
            let added = match parse(piece.text).map_err(|error| error.within(name, piece.line))? {
                Document { report, job: Some(job), .. } => self.add_job(report, job, &source),
                Document { report, timing: Some(timing), .. } => self.add_timed(&report, &timing, Some(&source)),
                Document { report, .. } => self.add_report(&report),
            };
            added.map_err(|cause| Error::MergeLog { name: name.into(), line: piece.line, cause })
        })?;
        if documents == 0 {
            return Err(ParseError::new(None, "has no report in it; give a file that `to_json` or a `Meter` wrote")
                .within(name, 1)
                .into());
        }
        Ok(())
    }

    /// The sum of all that was added, warm-up too. Its problems include missing ranks and cut-off logs.
    ///
    /// # Errors
    /// Nothing was added.
    pub fn report(&self) -> Result<Report, MergeError> {
        let mut report = self.merger.as_ref().ok_or(MergeError::Empty)?.report();
        self.problems.iter().for_each(|problem| report.add_problem(problem.clone()));
        let missing = self.job_size() - self.ranks.len() as u64;
        if missing > 0 {
            let fact = format!("no log for {}", name_ranks(self.missing_ranks(), missing));
            let rest = format!(
                "so the figures cover {} of {} ranks; give every rank's log",
                self.ranks.len(),
                self.job_size()
            );
            report.add_problem(Problem::new(ProblemKind::MissingRank, format!("{fact}, {rest}"), None));
        }
        let repeating = || self.ranks.iter().filter(|(_, rank)| rank.has_repeats).map(|(&number, _)| number);
        if repeating().next().is_some() {
            let fact = format!(
                "step numbers repeat in {}, and every line is counted",
                name_ranks(repeating(), repeating().count() as u64)
            );
            let fix = "that is right after a restart, but not if one log was joined to itself";
            report.add_problem(Problem::new(ProblemKind::RepeatedSteps, format!("{fact}; {fix}"), None));
        }
        Ok(report)
    }

    fn job_size(&self) -> u64 {
        let seen = self.ranks.last_key_value().map_or(0, |(&last, _)| u64::from(last) + 1);
        seen.max(self.world_size.unwrap_or(0).into())
    }

    /// The ranks of the job that have no steps here.
    pub fn missing_ranks(&self) -> impl Iterator<Item = u32> {
        (0..self.job_size()).map(|rank| rank as u32).filter(|rank| !self.ranks.contains_key(rank))
    }

    /// The ranks that have steps here, in order.
    pub fn ranks(&self) -> Vec<RankSummary> {
        let summary = |(&rank, own): (&u32, &Rank)| RankSummary {
            rank,
            steps: own.all.steps,
            warmup_steps: own.all.steps - own.totals().steps,
            rates: Totals::rates(&[own.totals()]),
        };
        self.ranks.iter().map(summary).collect()
    }

    /// The rank with the longest mean step.
    pub fn slowest_rank(&self) -> Option<u32> {
        let seconds = |rank: &Rank| rank.totals().seconds_per_step();
        self.ranks.iter().rev().max_by(|a, b| seconds(a.1).total_cmp(&seconds(b.1))).map(|(&rank, _)| rank)
    }

    /// The job's rates, without warm-up: all ranks' work in the slowest rank's time.
    pub fn rates(&self) -> Option<Rates> {
        Totals::rates(&self.ranks.values().map(Rank::totals).collect::<Vec<_>>())
    }

    /// The JSON of [`report`](Self::report), down to `depth` if one is given, with a `job` field if there were steps.
    ///
    /// # Errors
    /// Nothing was added.
    pub fn to_json(&self, depth: Option<usize>) -> Result<String, MergeError> {
        let job = |slowest_rank| Job {
            rates: self.rates(),
            slowest_rank,
            world_size: self.job_size(),
            peaks: self.peaks.clone(),
            untimed_reports: self.untimed_reports,
            ranks: self.ranks(),
        };
        let extra: BTreeMap<_, _> = self.slowest_rank().map(|slowest| ("job", job(slowest))).into_iter().collect();
        Ok(self.report()?.to_depth(depth.unwrap_or(usize::MAX)).to_json_with(extra))
    }
}

fn name_ranks(ranks: impl Iterator<Item = u32>, total: u64) -> String {
    let named: Vec<_> = ranks.take(MOST_NAMED).map(|rank| rank.to_string()).collect();
    let more = total - named.len() as u64;
    let more = if more > 0 { format!(" and {more} more") } else { String::new() };
    format!("rank{} {}{more}", if total == 1 { "" } else { "s" }, named.join(", "))
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(slowest) = self.slowest_rank() else { return Ok(()) };
        let steps: u64 = self.ranks.values().map(|rank| rank.all.steps).sum();
        let warmup = steps - self.ranks.values().map(|rank| rank.totals().steps).sum::<u64>();
        write!(f, "{} from {}", counted(steps, "step"), counted(self.ranks.len() as u64, "rank"))?;
        if warmup > 0 {
            write!(f, "; the rates leave out {}", counted(warmup, "warm-up step"))?;
        }
        if self.untimed_reports > 0 {
            write!(f, "; the totals also hold {} with no timing", counted(self.untimed_reports, "report"))?;
        }
        self.rates().iter().try_for_each(|rates| write!(f, "\n{rates}"))?;
        if self.ranks.len() > 1 {
            let mean =
                self.ranks.values().map(|rank| rank.totals().seconds_per_step()).sum::<f64>() / self.ranks.len() as f64;
            let own = self.ranks[&slowest].totals().seconds_per_step();
            write!(f, "\nslowest: rank {slowest}, at {:.1} ms/step against a mean of {:.1}", own * 1e3, mean * 1e3)?;
        }
        if self.peaks.is_empty() {
            return write!(f, "\nno MFU, since no peak was given");
        }
        self.peaks.iter().try_for_each(|peak| write!(f, "\npeak {}", printable(peak)))
    }
}
