//! What a thread's last count was told, and the report that came of it.
//!
//! A report depends on nothing else. So a count that is told the same, as most steps of a training loop are, need not
//! place and sum it again. Only its times are new.

use std::cell::Cell;
use std::sync::Weak;
use std::time::Duration;

use tch_flops_report::{Causal, Location, Parameters, Report};

use crate::context::{NodeId, Renumbering};
use crate::event::PlainEvent;
use crate::measure::{BufferedCall, Retiming};
use crate::weight_names::WeightNames;

/// This bounds the memory that a thread keeps, to under 2 MB. A step with more events is seldom a quick one.
const MOST_EVENTS: usize = 8192;
/// Steps differ in the numbers of their nodes, so each is kept as if its first had this one. No thread gets this far.
const FIRST_NODE: u64 = 1 << 62;

thread_local! {
    static LAST: Cell<Option<Box<LastCount>>> = const { Cell::new(None) };
}

/// What a report depends on that is known when its count starts.
pub(crate) struct Start {
    /// It keeps the address from going to other names.
    pub names: Option<Weak<WeightNames>>,
    pub causal: Causal,
    pub has_time: bool,
    pub has_memory: bool,
    pub at: Location,
    pub first_node: NodeId,
}

impl Start {
    fn is_like(&self, other: &Self) -> bool {
        let compared = |Self { names, causal, has_time, has_memory, at, first_node }: &Self| {
            (names.as_ref().map(Weak::as_ptr), *causal, *has_time, *has_memory, *at, first_node.thread)
        };
        compared(self) == compared(other)
    }

    /// From the count's own numbers to those that its events are kept with.
    fn renumbering(&self) -> Renumbering {
        Renumbering { thread: self.first_node.thread, from: self.first_node.number, to: FIRST_NODE }
    }
}

/// A report, with what it depends on that is known only when its count ends.
struct End {
    parameters: Vec<Parameters>,
    is_dry_run: bool,
    report: Report,
    /// `None` if the report has no time.
    retiming: Option<Retiming>,
}

/// Once the running count differs from the last one, it writes its own events in place of the rest.
pub(crate) struct LastCount {
    start: Start,
    events: Vec<PlainEvent>,
    /// How many of those the running count has repeated.
    repeated: usize,
    /// The new times of the measured calls among those.
    times: Vec<u64>,
    end: Option<End>,
}

impl LastCount {
    /// Takes this thread's. It is empty if that count started otherwise.
    pub fn take(start: Start) -> Box<Self> {
        match LAST.try_with(Cell::take).ok().flatten() {
            Some(mut last) => {
                if !last.start.is_like(&start) {
                    last.events.clear();
                    last.end = None;
                }
                (last.start, last.repeated) = (start, 0);
                last.times.clear();
                last
            }
            None => Box::new(Self { start, events: Vec::new(), repeated: 0, times: Vec::new(), end: None }),
        }
    }

    /// Whether the event is the last count's next one, but for its time. If so, it must not be read again.
    #[inline]
    pub fn repeat(&mut self, event: &mut PlainEvent) -> bool {
        let Some(next) = self.events.get_mut(self.repeated) else { return false };
        event.renumber(self.start.renumbering());
        if let (PlainEvent::Measured(earlier), Some(call)) = (&mut *next, event.measured_call()) {
            earlier.take_time_of(call);
        }
        if next == event {
            self.repeated += 1;
            self.times.extend(event.measured_call().and_then(BufferedCall::time_in_a_row));
            return true;
        }
        event.renumber(self.start.renumbering().reversed());
        false
    }

    /// Forgets what the running count has not repeated, and gives the events that it has.
    pub fn stop_repeating(&mut self) -> impl Iterator<Item = PlainEvent> {
        let renumbering = self.start.renumbering().reversed();
        self.events.truncate(self.repeated);
        self.end = None;
        self.events.iter().cloned().map(move |mut event| {
            event.renumber(renumbering);
            event
        })
    }

    /// Adds an event of a count that has stopped repeating. False if no later count can repeat that one now.
    #[inline]
    pub fn add(&mut self, event: &PlainEvent) -> bool {
        if self.events.len() == MOST_EVENTS || event.measured_call().is_some_and(BufferedCall::is_timed_by_a_device) {
            return false;
        }
        self.events.push_mut(event.clone()).renumber(self.start.renumbering());
        true
    }

    /// The last count's report with the new times, if the running count has repeated all of it and ends alike.
    pub fn repeated_report(
        &mut self,
        parameters: &[Parameters],
        is_dry_run: bool,
        wall_time: impl FnOnce() -> Duration,
    ) -> Option<Report> {
        let is_alike = |end: &&mut End| end.parameters == parameters && end.is_dry_run == is_dry_run;
        let end = self.end.as_mut().filter(|_| self.repeated == self.events.len()).filter(is_alike)?;
        if let Some(retiming) = &mut end.retiming {
            let calls = self.events.iter().filter_map(PlainEvent::measured_call);
            retiming.apply(&mut end.report, calls, &self.times, wall_time());
        }
        Some(end.report.clone())
    }

    /// Gives it the report of a count that has stopped repeating.
    pub fn set_report(
        &mut self,
        parameters: &[Parameters],
        is_dry_run: bool,
        report: &Report,
        retiming: Option<Retiming>,
    ) {
        self.end = Some(End { parameters: parameters.to_vec(), is_dry_run, report: report.clone(), retiming });
    }

    /// Leaves it for this thread's next count.
    pub fn put_back(self: Box<Self>) {
        _ = LAST.try_with(|last| last.set(Some(self)));
    }
}
