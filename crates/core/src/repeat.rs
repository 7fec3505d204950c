//! Recognises the events of a count that repeats its thread's last one, before anything is worked out for them.

use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use rustc_hash::FxHasher;

/// Keeps apart events whose facts have one form.
pub(crate) enum Kind {
    Call,
    PricedCall,
    Measured,
    StoragesChanged,
    StoragesNamed,
    Module,
    ScopeOpened,
    ScopeClosed,
    UsedAsEmbedding,
    WeightsUsed,
    ModuleParameters,
}

/// A hash of all that an event is made from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Fingerprint(u64);

impl Fingerprint {
    #[inline(always)]
    pub fn new(kind: Kind) -> Self {
        Self(0).with(kind as u8 + 1)
    }

    /// Facts are added one by one, since a tuple of them would first be copied.
    #[inline(always)]
    pub fn with(self, fact: impl Hash) -> Self {
        let mut hasher = FxHasher::with_seed(self.0 as usize);
        fact.hash(&mut hasher);
        Self(hasher.finish())
    }
}

/// One event of the last count.
pub(crate) struct Expected {
    fingerprint: Fingerprint,
    /// How long it took when it was repeated, if it is a measured call.
    nanoseconds: AtomicU64,
}

impl Expected {
    pub fn new(fingerprint: Fingerprint) -> Self {
        Self { fingerprint, nanoseconds: AtomicU64::new(0) }
    }

    #[inline]
    pub fn nanoseconds(&self) -> u64 {
        self.nanoseconds.load(Ordering::Relaxed)
    }

    #[inline]
    pub fn set_nanoseconds(&self, nanoseconds: u64) {
        self.nanoseconds.store(nanoseconds, Ordering::Relaxed);
    }
}

/// Set in the position once the repeat has ended. No event is at such a position.
const HAS_ENDED: usize = 1 << (usize::BITS - 1);

/// How far a count has repeated the last one. Any thread may use it, with no lock.
pub(crate) struct Repeat {
    expected: Arc<[Expected]>,
    position: AtomicUsize,
}

impl Repeat {
    pub fn new(expected: Arc<[Expected]>) -> Self {
        Self { expected, position: AtomicUsize::new(0) }
    }

    /// The last count's next event, if it has that fingerprint. Otherwise the repeat ends.
    #[inline(always)]
    pub fn advance(&self, fingerprint: Fingerprint) -> Option<&Expected> {
        let position = self.position.load(Ordering::Relaxed);
        let is_first_to_take_it =
            || self.position.compare_exchange(position, position + 1, Ordering::Relaxed, Ordering::Relaxed).is_ok();
        let next = self.expected.get(position).filter(|next| next.fingerprint == fingerprint && is_first_to_take_it());
        if next.is_none() && position < HAS_ENDED {
            self.end();
        }
        next
    }

    /// Gives how many events were repeated. All others come after those.
    #[cold]
    pub fn end(&self) -> usize {
        self.position.fetch_or(HAS_ENDED, Ordering::Relaxed) & !HAS_ENDED
    }
}
