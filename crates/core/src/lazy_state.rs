//! A count's state, which is made only once the count differs from its thread's last one.

use std::sync::Arc;

use tch_flops_report::build::Fault;
use tch_flops_report::{Location, Parameters, Report};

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
    /// `None` while the count repeats the last one.
    state: Option<Box<CountState>>,
    /// `None` once the report may depend on more than plain events.
    last_count: Option<Box<LastCount>>,
}

impl LazyState {
    pub fn new(settings: Arc<Settings>, names: Option<Arc<WeightNames>>, first_node: NodeId, at: Location) -> Self {
        let is_plain = !settings.measures() && settings.callbacks.is_empty();
        let start = || Start { names: names.as_ref().map(Arc::downgrade), causal: settings.causal(), at, first_node };
        let last_count = is_plain.then(|| LastCount::take(start()));
        let mut lazy = Self { settings, names, first_node, started_at: at, state: None, last_count };
        if !is_plain {
            // Its wall time starts now.
            lazy.made();
        }
        lazy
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
        self.last_count.take_if(|last_count| !matches!(event, Event::Plain(plain) if last_count.add(plain)));
        self.made().record(event);
    }

    /// The state, for a use that is no event. The next count cannot repeat this one then.
    pub fn get(&mut self) -> &mut CountState {
        self.made();
        self.last_count = None;
        self.made()
    }

    #[inline]
    fn made(&mut self) -> &mut CountState {
        let Self { settings, names, first_node, started_at, state, last_count } = self;
        state.get_or_insert_with(|| {
            let new = CountState::new(settings, names.clone(), *first_node, *started_at);
            with_repeated_events(Box::new(new), last_count.as_deref_mut())
        })
    }

    /// A count that wants them is not left for the next to repeat, so one that repeats wants none.
    pub fn wants_node_lifetimes(&self) -> bool {
        self.state.as_ref().is_some_and(|state| state.wants_node_lifetimes())
    }

    /// `parameters` has the size of each named weight.
    pub fn finish(&mut self, parameters: &[Parameters], is_dry_run: bool) -> Outcome {
        let repeated = self.last_count.as_ref().and_then(|last| last.repeated_report(parameters, is_dry_run));
        let outcome = match repeated {
            Some(report) => Outcome { report, overflow: None, device_failure: None },
            None => self.work_out(parameters, is_dry_run),
        };
        self.last_count.take().into_iter().for_each(LastCount::put_back);
        outcome
    }

    #[inline(never)]
    fn work_out(&mut self, parameters: &[Parameters], is_dry_run: bool) -> Outcome {
        let (names, started_at) = (self.names.clone(), self.started_at);
        let state = self.made();
        state.place_all();
        let mut measured = state.measurer.take().map(|measurer| measurer.finish());
        let device_failure = measured.as_mut().and_then(|measured| measured.failure.take());
        let mut report = state.report(parameters, measured, is_dry_run);
        problems::add(&mut report, state, names.as_deref(), started_at);
        let overflow = state.overflow.take();
        if overflow.is_some() || state.wants_node_lifetimes() {
            self.last_count = None;
        }
        self.last_count.iter_mut().for_each(|last_count| last_count.set_report(parameters, is_dry_run, &report));
        Outcome { report, overflow, device_failure }
    }
}

#[inline(never)]
fn with_repeated_events(mut state: Box<CountState>, last_count: Option<&mut LastCount>) -> Box<CountState> {
    let repeated = last_count.into_iter().flat_map(LastCount::stop_repeating);
    repeated.for_each(|event| state.record(&mut Event::Plain(event)));
    state
}
