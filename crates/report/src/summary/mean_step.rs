//! A summary's mean step, so that runs of different lengths can be compared.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Summary;
use crate::flops::Flops;
use crate::json::RankSummary;
use crate::measures::{NANOSECONDS_PER_SECOND, Nanoseconds};
use crate::merge::MergeError;
use crate::problem::ProblemKind;
use crate::report::Report;
use crate::row::Row;

/// Rates are floats. FLOPs that are worked out from them are taken to equal an exact count within one part in so many.
const PRECISION_OF_RATES: u128 = 1_000_000_000_000;

/// What one rank does in one step. A report with no timing is taken for one step.
pub(crate) struct MeanStep {
    /// For comparisons alone. Its rows' FLOPs and times are means with warm-up, and its wall time is a mean without.
    /// Its memory is that of the fullest step, and all else is still the sum.
    pub report: Report,
    /// Of all ranks together. It is at least 1.
    pub steps: u64,
    /// Executed FLOPs, in which each rank has the same weight however many steps it made.
    pub flops_after_warmup: u128,
    /// Whether the wall time is a first step's.
    pub is_cold: bool,
    pub ranks: BTreeSet<u32>,
    pub world_sizes: BTreeSet<u32>,
}

impl Summary {
    pub(crate) fn mean_step(&self) -> Result<MeanStep, MergeError> {
        let (sum, ranks) = (self.main_sum(), self.ranks());
        let steps = sum.ranks.steps().saturating_add(sum.untimed_reports).max(1);
        let mut report = self.report()?;
        Arc::make_mut(&mut report.rows).iter_mut().for_each(|row| divide(row, steps));
        report.wall_nanoseconds = report.wall_nanoseconds.map(|time| time / steps);

        // The rates leave out warm-up. They know nothing of reports with no timing.
        let rates = self.rates().filter(|_| sum.untimed_reports == 0);
        if let (Some(time), Some(rates)) = (&mut report.wall_nanoseconds, rates) {
            *time = (rates.seconds_per_step * NANOSECONDS_PER_SECOND).round() as u64;
        }
        let mean_flops = report.total().executed();
        let from_rates = rates.and_then(|_| mean_flops_of(&ranks));
        // Each of the three phases was rounded up.
        let rounding = mean_flops / PRECISION_OF_RATES + report.total().by_phase().len() as u128;
        let flops_after_warmup = from_rates.filter(|&flops| flops == 0 || flops.abs_diff(mean_flops) > rounding);

        let has_cold_step = report.problems.iter().any(|problem| problem.kind() == ProblemKind::ColdStep);
        Ok(MeanStep {
            steps,
            flops_after_warmup: flops_after_warmup.unwrap_or(mean_flops),
            is_cold: has_cold_step && ranks.iter().all(|rank| rank.warmup_steps == 0),
            ranks: ranks.iter().map(|rank| rank.rank).collect(),
            world_sizes: sum.ranks.stated_sizes(),
            report,
        })
    }
}

/// FLOPs are rounded up, so that a row with any work keeps some.
fn divide(row: &mut Row, steps: u64) {
    let [forward, backward, recompute] = row.flops.by_phase().map(|(_, flops)| flops.div_ceil(steps.into()));
    row.flops = Flops::new(forward, backward, recompute);
    if let Some(time) = row.measures.as_mut().and_then(|measures| measures.time.as_mut()) {
        for (phase, nanoseconds) in std::mem::take(time).by_phase() {
            *time += Nanoseconds::of(phase, nanoseconds / steps);
        }
    }
}

/// `None` if a rank has no rates.
fn mean_flops_of(ranks: &[RankSummary]) -> Option<u128> {
    let of_one_step =
        |rank: &RankSummary| rank.rates.map(|rates| rates.executed_flops_per_second * rates.seconds_per_step);
    let sum: f64 = ranks.iter().map(of_one_step).sum::<Option<_>>()?;
    Some((sum / ranks.len() as f64).round() as u128)
}
