//! A count's state, which is made only once the count differs from its thread's last one.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tch_flops_report::build::Fault;
use tch_flops_report::{Location, Parameters, ProblemKind, Report};

use crate::context::NodeId;
use crate::event::Event;
use crate::last_count::{LastCount, Start};
use crate::problems;
use crate::settings::Settings;
use crate::state::CountState;
use crate::weight_names::WeightNames;

/// What a count's events come to.
pub(crate) struct Outcome {
    pub report: Report,
    /// The first call that took the total past what a report can hold.
    pub overflow: Option<Fault>,
    /// What a device said when it could not give a time.
    pub device_failure: Option<String>,
}

pub(crate) struct LazyState {
    settings: Arc<Settings>,
    names: Option<Arc<WeightNames>>,
    first_node: NodeId,
    started_at: Location,
    /// `None` unless time is measured.
    started: Option<Instant>,
    /// `None` while the count repeats the last one.
    state: Option<Box<CountState>>,
    /// `None` once the report may depend on more than plain events.
    last_count: Option<Box<LastCount>>,
}

impl LazyState {
    pub fn new(settings: Arc<Settings>, names: Option<Arc<WeightNames>>, first_node: NodeId, at: Location) -> Self {
        let start = Start {
            names: names.as_ref().map(Arc::downgrade),
            causal: settings.causal(),
            has_time: settings.time,
            has_memory: settings.memory,
            at,
            first_node,
        };
        let (last_count, started) = (Some(LastCount::take(start)), settings.time.then(Instant::now));
        Self { settings, names, first_node, started_at: at, started, state: None, last_count }
    }

    #[inline]
    pub fn record(&mut self, event: &mut Event) {
        if let (None, Some(last_count), Event::Plain(plain)) = (&self.state, &mut self.last_count, &mut *event)
            && last_count.repeat(plain)
        {
            return;
        }
        self.record_new(event);
    }

    #[inline(never)]
    fn record_new(&mut self, event: &mut Event) {
        self.made();
        let cannot_keep_it =
            |last_count: &mut LastCount| !matches!(event, Event::Plain(plain) if last_count.add(plain));
        if self.last_count.as_deref_mut().is_some_and(cannot_keep_it) {
            self.get();
        }
        self.made().record(event);
    }

    /// The state, for a use that is no event. The next count cannot repeat this one then.
    pub fn get(&mut self) -> &mut CountState {
        self.made().measurer.iter_mut().for_each(|measurer| measurer.give_up_retiming());
        self.last_count = None;
        self.made()
    }

    #[inline]
    fn made(&mut self) -> &mut CountState {
        let Self { settings, names, first_node, started_at, state, last_count, .. } = self;
        state.get_or_insert_with(|| {
            let new = CountState::new(settings, names.clone(), *first_node, *started_at);
            with_repeated_events(Box::new(new), last_count.as_deref_mut())
        })
    }

    /// A count that wants them is not left for the next to repeat, so one that repeats wants none.
    pub fn wants_node_lifetimes(&self) -> bool {
        self.state.as_ref().is_some_and(|state| state.wants_node_lifetimes())
    }

    pub fn leave_out_time(&mut self, paused: Duration) {
        self.started = self.started.map(|started| started + paused);
    }

    fn wall_time(&self) -> impl FnOnce() -> Duration + use<> {
        let started = self.started;
        move || started.map(|started| started.elapsed()).unwrap_or_default()
    }

    /// `parameters` has the size of each named weight.
    pub fn finish(&mut self, parameters: &[Parameters], is_dry_run: bool) -> Outcome {
        let wall_time = self.wall_time();
        let repeated =
            self.last_count.as_mut().and_then(|last| last.repeated_report(parameters, is_dry_run, wall_time));
        let outcome = match repeated {
            Some(report) => Outcome { report, overflow: None, device_failure: None },
            None => self.work_out(parameters, is_dry_run),
        };
        self.last_count.take().into_iter().for_each(LastCount::put_back);
        outcome
    }

    #[inline(never)]
    fn work_out(&mut self, parameters: &[Parameters], is_dry_run: bool) -> Outcome {
        let (names, started_at, wall_time) = (self.names.clone(), self.started_at, self.wall_time());
        let state = self.made();
        state.place_all();
        let wants_node_lifetimes = state.wants_node_lifetimes();
        let mut measured = state.measurer.take().map(|measurer| measurer.finish(wall_time));
        let device_failure = measured.as_mut().and_then(|measured| measured.failure.take());
        let retiming = measured.as_mut().and_then(|measured| measured.retiming.take());
        let mut report = state.report(parameters, measured, is_dry_run);
        problems::add(&mut report, state, names.as_deref(), started_at);
        let overflow = state.overflow.take();
        // A step that repeats a first one is no first step.
        let is_cold = report.problems().iter().any(|problem| problem.kind() == ProblemKind::ColdStep);
        if overflow.is_some() || wants_node_lifetimes || is_cold {
            self.last_count = None;
        }
        if let Some(last_count) = &mut self.last_count {
            last_count.set_report(parameters, is_dry_run, &report, retiming);
        }
        Outcome { report, overflow, device_failure }
    }
}

#[inline(never)]
fn with_repeated_events(mut state: Box<CountState>, last_count: Option<&mut LastCount>) -> Box<CountState> {
    let repeated = last_count.into_iter().flat_map(LastCount::stop_repeating);
    repeated.for_each(|event| state.record(&mut Event::Plain(event)));
    state
}
