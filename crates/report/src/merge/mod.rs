//! Adds reports together, exactly and in any order.

mod measures;

use std::borrow::Borrow;
use std::fmt;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use self::measures::{MeasureSums, add_activations, add_measured_operators};
use crate::flops::{Causal, Flops};
use crate::optimizer::OptimizerSums;
use crate::problem::Problem;
use crate::report::{Report, Uncounted};
use crate::row::{Row, parent_path, path_to_depth, sum_and_sort};
use crate::text::printable;
use crate::weight_sets::WeightSets;
use crate::words::words;

/// Why reports or logs cannot be joined or compared.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum MergeError {
    /// There were none.
    #[error("there is no report to merge; give at least one")]
    Empty,
    /// They charge causal attention differently.
    #[error(
        "one report charges causal attention in full and another only its unmasked part, so their figures do not \
         compare; count them all with the same {}",
        words().causal
    )]
    MixedConventions,
    /// Some are dry runs and some are not.
    #[error("one report is a dry run and another is not, so their sum would be neither; merge each kind on its own")]
    MixedDryRuns,
    /// Two logs have the same rank.
    #[error(
        "rank {rank} is in both {} and {}, so it would be counted twice; give each rank's log once, from one job",
        printable(first),
        printable(second)
    )]
    #[non_exhaustive]
    DuplicateRank {
        /// The rank.
        rank: u32,
        /// The name of one log.
        first: String,
        /// The name of the other.
        second: String,
    },
    /// The logs are from jobs of different sizes.
    #[error("steps are from a job of {smaller} ranks and one of {larger}; merge the logs of one job")]
    #[non_exhaustive]
    MixedWorldSizes {
        /// One world size.
        smaller: u32,
        /// The other.
        larger: u32,
    },
    /// The sum does not fit.
    #[error("the sum is more than 2^128 FLOPs; a report has been damaged, or a formula is wrong")]
    Overflow,
}

/// `main` and `unwrap` print `Debug`, so it is the message, with its fix.
impl fmt::Debug for MergeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A running sum. Adding a report takes time in proportion to that report alone.
#[derive(Clone, Debug)]
pub(crate) struct Merger {
    depth: usize,
    /// Each row, after its parent's position.
    rows: Vec<(usize, Row)>,
    positions: FxHashMap<Arc<str>, usize>,
    /// Calls, by operator and path.
    uncounted: FxHashMap<(Arc<str>, Arc<str>), u64>,
    total: Flops,
    optimizer: OptimizerSums,
    /// `None` once a report has had parameters and has not said which.
    weight_sets: Option<WeightSets>,
    measures: MeasureSums,
    problems: Vec<Problem>,
    causal: Causal,
    is_dry_run: bool,
}

impl Merger {
    /// Starts with `first`. Rows below `depth` become the own work of the row above them.
    pub fn new(first: &Report, depth: usize) -> Self {
        let mut merger = Self {
            depth,
            rows: Vec::new(),
            positions: FxHashMap::default(),
            uncounted: FxHashMap::default(),
            total: Flops::default(),
            optimizer: OptimizerSums::default(),
            weight_sets: Some(WeightSets::default()),
            measures: MeasureSums::before(first),
            problems: Vec::new(),
            causal: first.causal,
            is_dry_run: first.is_dry_run,
        };
        merger.add_unchecked(first);
        merger
    }

    /// On an error nothing has been added.
    pub fn add(&mut self, report: &Report) -> Result<(), MergeError> {
        same_convention(self.causal, report.causal)?;
        if self.is_dry_run != report.is_dry_run {
            return Err(MergeError::MixedDryRuns);
        }
        if (self.total + report.total()).overflowed() {
            return Err(MergeError::Overflow);
        }
        self.add_unchecked(report);
        Ok(())
    }

    fn add_unchecked(&mut self, report: &Report) {
        self.total += report.total();
        report.optimizer_operators().iter().for_each(|cost| self.optimizer.add(cost));
        self.measures.add(report, self.depth);
        let has_unknown_weights = report.weight_sets.is_empty() && report.rows[0].parameters.total() > 0;
        if has_unknown_weights {
            self.weight_sets = None;
        } else if let Some(weight_sets) = &mut self.weight_sets {
            weight_sets.join(&report.weight_sets);
        }
        let mut target = 0;
        for row in report.rows() {
            if row.depth <= self.depth {
                target = self.add_row(row);
            }
            add_work(&mut self.rows[target].1, row);
        }
        for Uncounted { operator, module, calls } in &report.uncounted {
            let module = path_to_depth(module, self.depth);
            let sum = self.uncounted.entry((operator.clone(), module.into())).or_default();
            *sum = sum.saturating_add(*calls);
        }
        for problem in &report.problems {
            problem.clone().insert_into(&mut self.problems);
        }
    }

    /// Adds all of a row but its work, and gives the position of its sum.
    fn add_row(&mut self, row: &Row) -> usize {
        let position = self.positions.get(&row.path).copied().unwrap_or_else(|| {
            let parent = parent_path(&row.path).map_or(0, |parent| self.positions[parent]);
            self.positions.insert(row.path.clone(), self.rows.len());
            self.rows.push((parent, Row::new(row.path.clone(), None, 0, Default::default(), Vec::new())));
            self.rows.len() - 1
        });
        let sum = &mut self.rows[position].1;
        sum.calls = sum.calls.saturating_add(row.calls);
        sum.order = sum.order.into_iter().chain(row.order).min();
        sum.tied_embedding |= row.tied_embedding;
        add_activations(sum, row);
        // Steps and ranks share their weights, so parameters are not added.
        let parameters = if row.depth == self.depth { row.parameters } else { row.own_parameters };
        sum.own_parameters = sum.own_parameters.larger(parameters);
        position
    }

    pub fn report(&self) -> Report {
        let (parents, mut rows): (Vec<_>, Vec<_>) = self.rows.iter().cloned().unzip();
        rows.iter_mut().for_each(|row| self.measures.keep_whole_measures(row));
        let mut rows = sum_and_sort(rows, &parents);
        for row in &mut rows {
            row.operators.sort_by(|a, b| {
                (a.order, &a.operator, a.dtype, a.inferred).cmp(&(b.order, &b.operator, b.dtype, b.inferred))
            });
        }
        let uncounted = self.uncounted.iter().map(|((operator, module), &calls)| Uncounted {
            operator: operator.clone(),
            module: module.clone(),
            calls,
        });
        let weight_sets = self.weight_sets.clone().unwrap_or_default();
        let mut report = Report::new(rows, uncounted.collect(), weight_sets, self.causal, self.is_dry_run);
        report.problems.clone_from(&self.problems);
        report.set_optimizer(&self.optimizer);
        self.measures.write_to(&mut report);
        report
    }
}

fn add_work(sum: &mut Row, row: &Row) {
    sum.own += row.own;
    sum.inferred += row.inferred;
    add_measured_operators(sum, row);
    for new in &row.operators {
        let alike = sum
            .operators
            .iter_mut()
            .find(|old| (old.dtype, old.inferred, &old.operator) == (new.dtype, new.inferred, &new.operator));
        let Some(old) = alike else {
            sum.operators.push(new.clone());
            continue;
        };
        old.flops += new.flops;
        old.calls = old.calls.saturating_add(new.calls);
        old.forward_calls = old.forward_calls.saturating_add(new.forward_calls);
        old.order = old.order.min(new.order);
    }
}

pub(crate) fn same_convention(a: Causal, b: Causal) -> Result<(), MergeError> {
    if a == b { Ok(()) } else { Err(MergeError::MixedConventions) }
}

impl Report {
    /// The sum of reports from several threads, steps or ranks. Their order and grouping make no difference.
    ///
    /// FLOPs and calls are added. Each row keeps the largest number of parameters that it had, and weights with
    /// the same names and shapes are in the total once.
    ///
    /// Times and bytes moved are added too. Activations and each device's memory are the most of any report. A measure
    /// that only some of them have is left out, and a problem says so.
    ///
    /// # Errors
    /// There are none, or they were counted under different conventions.
    pub fn merge(reports: impl IntoIterator<Item = impl Borrow<Report>>) -> Result<Report, MergeError> {
        let mut reports = reports.into_iter();
        let mut merger = Merger::new(reports.next().ok_or(MergeError::Empty)?.borrow(), usize::MAX);
        reports.try_for_each(|report| merger.add(report.borrow()))?;
        Ok(merger.report())
    }

    /// The same totals, with the work of rows below `depth` as the own work of the row above them.
    #[must_use]
    pub fn to_depth(&self, depth: usize) -> Report {
        Merger::new(self, depth).report()
    }
}
