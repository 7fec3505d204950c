//! Gives a report the times of a later count, which has repeated its calls.

use std::sync::Arc;
use std::time::Duration;

use tch_flops_report::Report;
use tch_flops_report::build::{self, Nanoseconds, OperatorPosition};

use super::buffered_call::BufferedCall;
use super::operator::Traffic;
use super::trace::{FinishedLog, is_logged};

/// Where a report has the time of each call of its count.
pub(crate) struct Retiming {
    /// By row index.
    paths: Vec<Arc<str>>,
    /// The index of each call's row.
    rows: Vec<usize>,
    /// Of each call. They are looked up at the first repeat, which may never come.
    positions: Option<Vec<OperatorPosition>>,
    log: Option<Arc<FinishedLog>>,
}

impl Retiming {
    pub(super) fn new(paths: Vec<Arc<str>>, rows: Vec<usize>, log: Option<Arc<FinishedLog>>) -> Self {
        Self { paths, rows, positions: None, log }
    }

    /// `calls` must be those that `report` was made from, but for their times.
    pub fn apply<'a>(
        &mut self,
        report: &Report,
        calls: impl Iterator<Item = &'a BufferedCall> + Clone,
        wall: Duration,
    ) -> Report {
        let calls = calls.filter(|call| call.operator.traffic != Traffic::ShowsGradients);
        let positions = self.positions.get_or_insert_with(|| {
            let operators = self.rows.iter().zip(calls.clone());
            build::operator_positions(report, operators.map(|(&row, call)| (&*self.paths[row], &*call.operator.name)))
        });
        let (mut logged_times, mut total) = (Vec::with_capacity(self.log.as_ref().map_or(0, |log| log.calls())), 0);
        let times = positions.iter().zip(calls).map(|(&position, call)| {
            let nanoseconds = call.duration.on_host();
            total += nanoseconds;
            logged_times.extend((self.log.is_some() && is_logged(call)).then_some(nanoseconds));
            (position, Nanoseconds::of(call.context.phase(), nanoseconds))
        });
        let mut report = build::with_times(report, times, wall);
        if let Some(log) = &self.log {
            build::replace_trace(&mut report, log.trace(logged_times, Some(total)));
        }
        report
    }
}
