//! Gives a report the times of a later count, which has repeated its calls.

use std::sync::Arc;
use std::time::Duration;

use tch_flops_report::build::{self, Nanoseconds, OperatorPosition};
use tch_flops_report::{Phase, Report};

use super::buffered_call::BufferedCall;
use super::operator::Traffic;
use super::trace::{FinishedLog, is_logged};
use crate::repeat::Expected;

/// Where one call's time goes.
struct Target {
    /// The call's position among all events.
    event: u32,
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

impl Retiming {
    pub(super) fn new(paths: Vec<Arc<str>>, rows: Vec<usize>, log: Option<Arc<FinishedLog>>) -> Self {
        Self { paths, rows, targets: None, log }
    }

    /// `calls` has an entry for each event that `report` was made from, and `repeated` has each one's new time.
    pub fn apply<'a>(
        &mut self,
        report: &mut Report,
        calls: impl Iterator<Item = Option<&'a BufferedCall>>,
        repeated: &[Expected],
        wall: Duration,
    ) {
        let targets = self.targets.get_or_insert_with(|| {
            let has_a_row = |call: &&BufferedCall| call.operator.traffic != Traffic::ShowsGradients;
            let calls = (0..).zip(calls).filter_map(|(event, call)| Some((event, call.filter(has_a_row)?)));
            let target = |((event, call), &row): ((u32, &BufferedCall), &usize)| Target {
                event,
                position: build::operator_position(report, &self.paths[row], &call.operator.name),
                phase: call.context.phase(),
                is_logged: is_logged(call),
            };
            calls.zip(&self.rows).map(target).collect()
        });
        let timed = || targets.iter().map(|target| (target, repeated[target.event as usize].nanoseconds()));
        build::set_times(report, timed().map(|(to, time)| (to.position, Nanoseconds::of(to.phase, time))), wall);
        if let Some(log) = &self.log {
            let mut logged_times = Vec::with_capacity(targets.len());
            logged_times.extend(timed().filter(|(to, _)| to.is_logged).map(|(_, time)| time));
            build::replace_trace(report, log.trace(logged_times, Some(timed().map(|(_, time)| time).sum())));
        }
    }
}
