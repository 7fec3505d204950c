//! Recognises the events of a count that repeats its thread's last one, before anything is worked out for them.

use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use rustc_hash::FxHasher;

/// What an event is. A fingerprint starts with it, so that two kinds of event with the same facts differ.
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

    /// Whether the last count's next event has that fingerprint. If not, the repeat ends.
    #[inline(always)]
    pub fn advance(&self, fingerprint: Fingerprint) -> bool {
        self.advance_with(fingerprint, |_| {})
    }

    /// The same for a measured call, whose new time it keeps.
    #[inline(always)]
    pub fn advance_timed(&self, fingerprint: Fingerprint, nanoseconds: u64) -> bool {
        self.advance_with(fingerprint, |next| next.nanoseconds.store(nanoseconds, Ordering::Relaxed))
    }

    /// `update` runs before the position moves, so that whoever ends the repeat sees its effect.
    #[inline(always)]
    fn advance_with(&self, fingerprint: Fingerprint, update: impl FnOnce(&Expected)) -> bool {
        let position = self.position.load(Ordering::Relaxed);
        let next = self.expected.get(position).filter(|next| next.fingerprint == fingerprint).map(update);
        let has_advanced = next.is_some()
            && self.position.compare_exchange(position, position + 1, Ordering::Release, Ordering::Relaxed).is_ok();
        if !has_advanced && position < HAS_ENDED {
            self.end();
        }
        has_advanced
    }

    /// Gives how many events were repeated. All others come after those.
    #[cold]
    pub fn end(&self) -> usize {
        self.position.fetch_or(HAS_ENDED, Ordering::Acquire) & !HAS_ENDED
    }
}
