//! What a thread's last count was told, and the report that came of it.
//!
//! A report depends only on those events, the count's [`Conditions`] and its [`End`]. Most steps of a training loop have
//! the same as the one before, and need not price, place and sum them again. Only their times are new.

use std::cell::Cell;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tch_flops_report::{Causal, Location, Parameters, Report};

use crate::context::Renumbering;
use crate::event::PlainEvent;
use crate::measure::Retiming;
use crate::repeat::{Expected, Fingerprint};
use crate::start::Start;
use crate::weight_names::WeightNames;

/// This bounds the memory that a thread keeps, to about 2 MB. A step with more events is seldom a quick one.
const MOST_EVENTS: usize = 8192;

thread_local! {
    static LAST: Cell<Option<Box<LastCount>>> = const { Cell::new(None) };
}

/// What a report depends on that is known when its count starts.
#[derive(PartialEq)]
struct Conditions {
    address_of_names: Option<usize>,
    causal: Causal,
    has_time: bool,
    has_memory: bool,
    at: Location,
    thread: u64,
}

impl Conditions {
    fn of(Start { settings, names, first_node, at }: &Start) -> Self {
        Self {
            address_of_names: names.as_ref().map(|names| Arc::as_ptr(names).addr()),
            causal: settings.causal(),
            has_time: settings.time,
            has_memory: settings.memory,
            at: *at,
            thread: first_node.thread,
        }
    }
}

/// A report, with what it depends on that is known only when its count ends.
pub(crate) struct End {
    pub parameters: Vec<Parameters>,
    pub is_dry_run: bool,
    pub report: Report,
    /// `None` if the report has no time.
    pub retiming: Option<Retiming>,
}

/// Once the running count differs from the last one, it writes its own events in place of the rest.
pub(crate) struct LastCount {
    conditions: Conditions,
    /// While this exists, no other names can get the address that the conditions have.
    _names: Option<Weak<WeightNames>>,
    /// Their nodes have the numbers by which counts are compared.
    events: Vec<(Fingerprint, PlainEvent)>,
    /// The events' fingerprints, which the running count shares. They are renewed when it ends.
    expected: Arc<[Expected]>,
    end: Option<End>,
}

impl LastCount {
    /// Takes this thread's. It is empty if that count started otherwise.
    pub fn take(start: &Start) -> Box<Self> {
        let (conditions, last) = (Conditions::of(start), LAST.try_with(Cell::take).ok().flatten());
        match last {
            Some(last) if last.conditions == conditions => last,
            other => {
                let mut events = other.map(|other| other.events).unwrap_or_default();
                events.clear();
                let _names = start.names.as_ref().map(Arc::downgrade);
                Box::new(Self { conditions, _names, events, expected: Arc::default(), end: None })
            }
        }
    }

    pub fn expected(&self) -> Arc<[Expected]> {
        self.expected.clone()
    }

    /// Forgets all but the first `repeated` events, and gives those as the running count has had them.
    pub fn keep_first(&mut self, repeated: usize, renumbering: Renumbering) -> impl Iterator<Item = PlainEvent> {
        self.events.truncate(repeated);
        self.end = None;
        self.events.iter().zip(&*self.expected).map(move |((_, event), expected)| {
            let mut event = event.clone();
            event.renumber(renumbering.reversed());
            if let PlainEvent::Measured(call) = &mut event {
                call.set_time_on_host(expected.nanoseconds());
            }
            event
        })
    }

    /// Adds an event of a count that has stopped repeating. False if no later count can repeat that one now.
    #[inline]
    pub fn add(&mut self, fingerprint: Fingerprint, event: &PlainEvent, renumbering: Renumbering) -> bool {
        if self.events.len() == MOST_EVENTS || event.measured_call().is_some_and(|call| call.is_timed_by_a_device()) {
            return false;
        }
        self.events.push_mut((fingerprint, event.clone())).1.renumber(renumbering);
        true
    }

    /// The last count's report with the new times, if the running count has repeated all of it and ends alike.
    pub fn repeated_report(
        &mut self,
        repeated: usize,
        parameters: &[Parameters],
        is_dry_run: bool,
        wall_time: impl FnOnce() -> Duration,
    ) -> Option<Report> {
        let is_alike = |end: &&mut End| end.parameters == parameters && end.is_dry_run == is_dry_run;
        let end = self.end.as_mut().filter(|_| repeated == self.events.len()).filter(is_alike)?;
        if let Some(retiming) = &mut end.retiming {
            let calls = self.events.iter().map(|(_, event)| event.measured_call());
            retiming.apply(&mut end.report, calls, &self.expected, wall_time());
        }
        Some(end.report.clone())
    }

    /// Ends a count that has stopped repeating.
    pub fn set_end(&mut self, end: End) {
        self.expected = self.events.iter().map(|&(fingerprint, _)| Expected::new(fingerprint)).collect();
        self.end = Some(end);
    }

    /// Leaves it for this thread's next count.
    pub fn put_back(self: Box<Self>) {
        _ = LAST.try_with(|last| last.set(Some(self)));
    }
}
