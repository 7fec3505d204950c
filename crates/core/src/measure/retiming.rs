//! Gives a report the times of a later count, which has repeated its calls.

use std::sync::Arc;
use std::time::Duration;

use tch_flops_report::build::{self, Nanoseconds, OperatorPosition};
use tch_flops_report::{Phase, Report};

use super::buffered_call::BufferedCall;
use super::operator::Traffic;
use super::trace::{FinishedLog, is_logged};

/// Where one call's time goes.
struct Target {
    position: OperatorPosition,
    phase: Phase,
    is_logged: bool,
}

pub(crate) struct Retiming {
    /// By row index.
    paths: Vec<Arc<str>>,
    /// The index of the row of each call that has one.
    rows: Vec<usize>,
    /// Of each call that has a row. They are looked up at the first repeat, which may never come.
    targets: Option<Vec<Target>>,
    log: Option<Arc<FinishedLog>>,
}

impl BufferedCall {
    /// Its nanoseconds on the host, if it has a row.
    #[inline]
    pub fn time_in_a_row(&self) -> Option<u64> {
        (self.operator.traffic != Traffic::ShowsGradients).then(|| self.duration.on_host())
    }
}

impl Retiming {
    pub(super) fn new(paths: Vec<Arc<str>>, rows: Vec<usize>, log: Option<Arc<FinishedLog>>) -> Self {
        Self { paths, rows, targets: None, log }
    }

    /// `calls` are those that `report` was made from. `times` has the new [`BufferedCall::time_in_a_row`] of each.
    pub fn apply<'a>(
        &mut self,
        report: &mut Report,
        calls: impl Iterator<Item = &'a BufferedCall>,
        times: &[u64],
        wall: Duration,
    ) {
        let targets = self.targets.get_or_insert_with(|| {
            let calls = calls.filter(|call| call.time_in_a_row().is_some());
            let target = |(call, &row): (&BufferedCall, &usize)| Target {
                position: build::operator_position(report, &self.paths[row], &call.operator.name),
                phase: call.context.phase(),
                is_logged: is_logged(call),
            };
            calls.zip(&self.rows).map(target).collect()
        });
        let timed = || targets.iter().zip(times.iter().copied());
        build::set_times(report, timed().map(|(to, time)| (to.position, Nanoseconds::of(to.phase, time))), wall);
        if let Some(log) = &self.log {
            let mut logged_times = Vec::with_capacity(times.len());
            logged_times.extend(timed().filter(|(to, _)| to.is_logged).map(|(_, time)| time));
            build::replace_trace(report, log.trace(logged_times, Some(times.iter().sum())));
        }
    }
}
