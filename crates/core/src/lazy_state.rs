//! A count's state, which is made only once the count differs from its thread's last one.

use std::time::{Duration, Instant};

use tch_flops_report::build::Fault;
use tch_flops_report::{Parameters, ProblemKind, Report};

use crate::event::{BufferedEvent, Event};
use crate::last_count::{End, LastCount};
use crate::problems;
use crate::start::Start;
use crate::state::CountState;

/// What a count's events come to.
pub(crate) struct Outcome {
    pub report: Report,
    /// The first call that took the total past what a report can hold.
    pub overflow: Option<Fault>,
    /// What a device said when it could not give a time.
    pub device_failure: Option<String>,
}

pub(crate) struct LazyState {
    /// What the wall time is counted from. `None` unless time is measured.
    wall_start: Option<Instant>,
    /// `None` while the count has only repeated the last one.
    state: Option<Box<CountState>>,
    /// `None` once the report may depend on more than plain events.
    last_count: Option<Box<LastCount>>,
    /// How many of that one's events the count has repeated. It must be set before any other event is recorded.
    pub repeated: usize,
}

impl LazyState {
    pub fn new(start: &Start, last_count: Option<Box<LastCount>>) -> Self {
        Self { wall_start: start.settings.time.then(Instant::now), state: None, last_count, repeated: 0 }
    }

    #[inline]
    pub fn record(&mut self, start: &Start, BufferedEvent { event, fingerprint }: &mut BufferedEvent) {
        self.get_or_make(start);
        let is_kept = match (&mut self.last_count, &*event, *fingerprint) {
            (Some(last_count), Event::Plain(plain), Some(fingerprint)) => {
                last_count.add(fingerprint, plain, start.renumbering())
            }
            _ => false,
        };
        if !is_kept && self.last_count.is_some() {
            self.make_unrepeatable(start);
        }
        self.get_or_make(start).record(event);
    }

    /// Gives the state for a use that is no event, which the next count could not repeat.
    pub fn make_unrepeatable(&mut self, start: &Start) -> &mut CountState {
        self.get_or_make(start).measurer.iter_mut().for_each(|measurer| measurer.give_up_retiming());
        self.last_count = None;
        self.get_or_make(start)
    }

    #[inline]
    fn get_or_make(&mut self, start: &Start) -> &mut CountState {
        self.state.get_or_insert_with(|| state_after_repeating(start, self.last_count.as_deref_mut(), self.repeated))
    }

    /// False while the count repeats the last one, since a count that wanted node lifetimes is never kept.
    pub fn wants_node_lifetimes(&self) -> bool {
        self.state.as_ref().is_some_and(|state| state.wants_node_lifetimes())
    }

    pub fn leave_out_time(&mut self, paused: Duration) {
        self.wall_start = self.wall_start.map(|wall_start| wall_start + paused);
    }

    fn wall_time(&self) -> impl FnOnce() -> Duration + use<> {
        let wall_start = self.wall_start;
        move || wall_start.map(|wall_start| wall_start.elapsed()).unwrap_or_default()
    }

    /// `parameters` has the size of each named weight.
    pub fn finish(&mut self, start: &Start, parameters: &[Parameters], is_dry_run: bool) -> Outcome {
        let (wall_time, last) = (self.wall_time(), self.last_count.as_mut());
        let outcome = match last.and_then(|last| last.repeated_report(self.repeated, parameters, is_dry_run, wall_time))
        {
            Some(report) => Outcome { report, overflow: None, device_failure: None },
            None => self.work_out(start, parameters, is_dry_run),
        };
        self.last_count.take().into_iter().for_each(LastCount::put_back);
        outcome
    }

    #[inline(never)]
    fn work_out(&mut self, start: &Start, parameters: &[Parameters], is_dry_run: bool) -> Outcome {
        let wall_time = self.wall_time();
        let state = self.get_or_make(start);
        state.place_all();
        let wants_node_lifetimes = state.wants_node_lifetimes();
        let mut measured = state.measurer.take().map(|measurer| measurer.finish(wall_time));
        let device_failure = measured.as_mut().and_then(|measured| measured.failure.take());
        let retiming = measured.as_mut().and_then(|measured| measured.retiming.take());
        let mut report = state.report(parameters, measured, is_dry_run);
        problems::add(&mut report, state, start.names.as_deref(), start.at);
        let overflow = state.overflow.take();
        // The next step must not take over the warning that this is a first step.
        let is_cold = report.problems().iter().any(|problem| problem.kind() == ProblemKind::ColdStep);
        if overflow.is_some() || wants_node_lifetimes || is_cold {
            self.last_count = None;
        }
        if let Some(last_count) = &mut self.last_count {
            last_count.set_end(End { parameters: parameters.to_vec(), is_dry_run, report: report.clone(), retiming });
        }
        Outcome { report, overflow, device_failure }
    }
}

#[inline(never)]
fn state_after_repeating(start: &Start, last_count: Option<&mut LastCount>, repeated: usize) -> Box<CountState> {
    let mut state = Box::new(CountState::new(start));
    let events = last_count.into_iter().flat_map(|last_count| last_count.keep_first(repeated, start.renumbering()));
    events.for_each(|event| state.record(&mut Event::Plain(event)));
    state
}
