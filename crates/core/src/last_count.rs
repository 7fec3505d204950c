//! What a thread's last count was told, and the report that came of it.
//!
//! A report depends on nothing else. So a count that is told the same, as most steps of a training loop are, need not
//! place and sum it again.

use std::cell::Cell;
use std::sync::Weak;

use tch_flops_report::{Causal, Location, Parameters, Report};

use crate::context::NodeId;
use crate::event::PlainEvent;
use crate::weight_names::WeightNames;

/// This bounds the memory that a thread keeps, to about 1 MB. A step with more events is seldom a quick one.
const MOST_EVENTS: usize = 4096;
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
    pub at: Location,
    pub first_node: NodeId,
}

impl Start {
    fn is_like(&self, other: &Self) -> bool {
        let compared = |Self { names, causal, at, first_node }: &Self| {
            (names.as_ref().map(Weak::as_ptr), *causal, *at, first_node.thread)
        };
        compared(self) == compared(other)
    }
}

/// A report, with what it depends on that is known only when its count ends.
struct End {
    parameters: Vec<Parameters>,
    is_dry_run: bool,
    report: Report,
}

/// Once the running count differs from the last one, it writes its own events in place of the rest.
pub(crate) struct LastCount {
    start: Start,
    events: Vec<PlainEvent>,
    /// How many of those the running count has repeated.
    repeated: usize,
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
                last
            }
            None => Box::new(Self { start, events: Vec::new(), repeated: 0, end: None }),
        }
    }

    /// Whether the event is the last count's next one. If so, it must not be read again.
    #[inline]
    pub fn repeat(&mut self, event: &mut PlainEvent) -> bool {
        let NodeId { thread, number } = self.start.first_node;
        event.renumber(thread, number, FIRST_NODE);
        if self.events.get(self.repeated) == Some(event) {
            self.repeated += 1;
            return true;
        }
        event.renumber(thread, FIRST_NODE, number);
        false
    }

    /// Forgets what the running count has not repeated, and gives the events that it has.
    pub fn stop_repeating(&mut self) -> impl Iterator<Item = PlainEvent> {
        let NodeId { thread, number } = self.start.first_node;
        self.events.truncate(self.repeated);
        self.end = None;
        self.events.iter().cloned().map(move |mut event| {
            event.renumber(thread, FIRST_NODE, number);
            event
        })
    }

    /// Adds an event of a count that has stopped repeating. False if there is no room for it.
    #[inline]
    pub fn add(&mut self, event: &PlainEvent) -> bool {
        let NodeId { thread, number } = self.start.first_node;
        self.events.push_mut(event.clone()).renumber(thread, number, FIRST_NODE);
        self.events.len() <= MOST_EVENTS
    }

    /// The last count's report, if the running one has repeated all of it and ends alike.
    pub fn repeated_report(&self, parameters: &[Parameters], is_dry_run: bool) -> Option<Report> {
        let end = self.end.as_ref().filter(|_| self.repeated == self.events.len())?;
        (end.parameters == parameters && end.is_dry_run == is_dry_run).then(|| end.report.clone())
    }

    /// Gives it the report of a count that has stopped repeating.
    pub fn set_report(&mut self, parameters: &[Parameters], is_dry_run: bool, report: &Report) {
        self.end = Some(End { parameters: parameters.to_vec(), is_dry_run, report: report.clone() });
    }

    /// Leaves it for this thread's next count.
    pub fn put_back(self: Box<Self>) {
        _ = LAST.try_with(|last| last.set(Some(self)));
    }
}
