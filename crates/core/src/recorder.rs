//! Takes a count's events from any thread, and brings those that are new to its state.

use std::hash::Hash;
use std::hint::cold_path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use tch_flops_report::Parameters;

use crate::buffers::Buffers;
use crate::event::{BufferedEvent, Event, PlainEvent};
use crate::last_count::LastCount;
use crate::lazy_state::{LazyState, Outcome};
use crate::repeat::{Fingerprint, Kind, Repeat};
use crate::start::Start;
use crate::state::CountState;

/// An event that repeats the last count's needs no more work. Any other waits in its thread's buffer. Buffers are merged
/// when one is full or an answer is needed.
pub(crate) struct Recorder {
    pub start: Start,
    pub repeat: Repeat,
    buffers: Buffers,
    state: Mutex<LazyState>,
    wants_node_lifetimes: AtomicBool,
}

impl Recorder {
    #[inline]
    pub fn new(start: Start) -> Self {
        // Callbacks must hear of every call.
        let last_count = start.settings.callbacks.is_empty().then(|| LastCount::take(&start));
        Self {
            repeat: Repeat::new(last_count.as_deref().map(LastCount::expected).unwrap_or_default()),
            buffers: Buffers::new(),
            state: Mutex::new(LazyState::new(&start, last_count)),
            start,
            wants_node_lifetimes: false.into(),
        }
    }

    /// The `facts` must hold all that the event is made from.
    #[inline]
    pub fn record<F: Hash>(&self, kind: Kind, facts: F, event: impl FnOnce(F) -> PlainEvent) {
        let fingerprint = Fingerprint::new(kind).with(&facts);
        if !self.repeat.advance(fingerprint) {
            cold_path();
            self.record_new(fingerprint, || event(facts));
        }
    }

    /// For an event that is not the last count's next one.
    #[inline(always)]
    pub fn record_new(&self, fingerprint: Fingerprint, event: impl FnOnce() -> PlainEvent) {
        let buffered = || BufferedEvent { event: Event::Plain(event()), fingerprint: Some(fingerprint) };
        self.buffers.push(buffered, || self.merge());
    }

    pub fn record_unrepeatable(&self, event: Event) {
        self.repeat.end();
        self.buffers.push(|| BufferedEvent { event, fingerprint: None }, || self.merge());
    }

    /// As it was at the last merge.
    #[inline]
    pub fn wants_node_lifetimes(&self) -> bool {
        self.wants_node_lifetimes.load(Ordering::Relaxed)
    }

    pub fn leave_out_time(&self, paused: Duration) {
        self.state.lock().leave_out_time(paused);
    }

    /// Gives the state, with every event so far in it. This ends the repeat, and the next count cannot repeat this one.
    pub fn lock_state(&self) -> MappedMutexGuard<'_, CountState> {
        MutexGuard::map(self.lock_and_merge(), |state| state.make_unrepeatable(&self.start))
    }

    /// `parameters` has the size of each named weight.
    pub fn finish(&self, parameters: &[Parameters], is_dry_run: bool) -> Outcome {
        self.lock_and_merge().finish(&self.start, parameters, is_dry_run)
    }

    #[cold]
    fn merge(&self) {
        drop(self.lock_and_merge());
    }

    /// Ends the repeat, and takes all buffered events.
    fn lock_and_merge(&self) -> MutexGuard<'_, LazyState> {
        let mut state = self.state.lock();
        state.repeated = self.repeat.end();
        self.buffers.drain(|event| state.record(&self.start, event));
        self.wants_node_lifetimes.store(state.wants_node_lifetimes(), Ordering::Relaxed);
        state
    }
}
