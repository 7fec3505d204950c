//! Finds the counts that see a thread, by their tags.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tch_flops_core::{Context, Count, panic_message};

use crate::clock::CountClock;
use crate::storages::WatchedStorages;
use crate::tags::{TagKind, ThreadTag};
use crate::thread::{Isolation, context};
use crate::weights::WeightFinder;

/// A count, with what the observer keeps for it.
pub(crate) struct ObservedCount {
    pub id: u64,
    pub count: Count,
    /// Boxed, so that this stays small enough for the allocator's quick path.
    pub weights: Option<Box<WeightFinder>>,
    /// `None` unless the count measures memory.
    pub storages: Option<Box<Mutex<WatchedStorages>>>,
    pub clock: CountClock,
}

/// Before it gives out more than this, glibc tidies all that libtorch has freed.
const MOST_QUICK_BYTES: usize = 1000;
/// An `Arc` has two counts before its value.
const _: () = assert!(size_of::<(usize, usize, ObservedCount)>() <= MOST_QUICK_BYTES);

impl ObservedCount {
    pub fn new(count: Count, weights: Option<WeightFinder>) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            storages: count.settings().memory.then(Box::default),
            count,
            weights: weights.map(Box::new),
            clock: CountClock::default(),
        }
    }

    /// The tags that let the count see a thread.
    pub fn tag_kinds(&self) -> [Option<TagKind>; 4] {
        let settings = self.count.settings();
        let looks_for_older_views = self.weights.as_deref().is_some_and(WeightFinder::looks_for_older_views);
        [
            Some(TagKind::Count),
            settings.time.then_some(TagKind::Time),
            settings.memory.then_some(TagKind::Memory),
            looks_for_older_views.then_some(TagKind::OlderViews),
        ]
    }

    /// Hold it around a call that may run the user's formulas and callbacks.
    #[inline(always)]
    pub fn isolation_for_user_code(&self) -> Option<Isolation> {
        self.count.settings().runs_user_code().then(Isolation::begin)
    }
}

/// Every running count, by its tag.
static RUNNING: Mutex<BTreeMap<u64, Weak<ObservedCount>>> = Mutex::new(BTreeMap::new());

/// Keeps a count alive while this thread works for it. Unlike an `Arc`, it is cloned with no atomic instruction.
type HeldCount = Rc<Arc<ObservedCount>>;

thread_local! {
    /// Those that this thread has started, and not yet stopped.
    static STARTED: RefCell<Vec<(u64, HeldCount)>> = const { RefCell::new(Vec::new()) };
    /// Those of other threads that this one has worked for, which it finds again without the lock.
    static FOUND: RefCell<Vec<(u64, Weak<ObservedCount>)>> = const { RefCell::new(Vec::new()) };
}

/// Lets a count see this thread, until it is dropped.
#[derive(Debug)]
pub(crate) struct Attachment {
    tag: u64,
    _on_thread: [Option<ThreadTag>; 4],
}

impl Attachment {
    pub fn new(observed: &Arc<ObservedCount>) -> Self {
        let tag = TagKind::Count.tag(observed.id);
        RUNNING.lock().insert(tag, Arc::downgrade(observed));
        _ = STARTED.try_with(|started| started.borrow_mut().push((tag, Rc::new(observed.clone()))));
        Self { tag, _on_thread: observed.tag_kinds().map(|kind| Some(ThreadTag::new(kind?, observed.id))) }
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        RUNNING.lock().remove(&self.tag);
        _ = STARTED.try_with(|started| started.borrow_mut().retain(|(tag, _)| *tag != self.tag));
    }
}

#[inline]
pub(crate) fn find(tag: u64) -> Option<HeldCount> {
    let own = STARTED.try_with(|started| Some(started.borrow().iter().find(|(own, _)| *own == tag)?.1.clone()));
    own.ok().flatten().or_else(|| find_started_elsewhere(tag))
}

#[cold]
fn find_started_elsewhere(tag: u64) -> Option<HeldCount> {
    let upgrade = |found: &RefCell<Vec<(u64, Weak<ObservedCount>)>>| {
        let known = found.borrow().iter().find(|(known, _)| *known == tag).map(|(_, count)| count.upgrade());
        known.unwrap_or_else(|| find_for_the_first_time(tag, &mut found.borrow_mut()))
    };
    FOUND.try_with(upgrade).ok().flatten().map(Rc::new)
}

#[cold]
fn find_for_the_first_time(tag: u64, found: &mut Vec<(u64, Weak<ObservedCount>)>) -> Option<Arc<ObservedCount>> {
    let count = RUNNING.lock().get(&tag)?.clone();
    found.retain(|(_, earlier)| earlier.strong_count() > 0);
    found.push((tag, count.clone()));
    count.upgrade()
}

pub(crate) fn on_this_thread() -> impl Iterator<Item = HeldCount> {
    TagKind::Count.on_this_thread().filter_map(find)
}

/// Visits the counts that see this thread, each with what the thread is doing.
pub fn each_count(mut visit: impl FnMut(&Count, Context)) {
    for observed in on_this_thread() {
        let _isolation = observed.isolation_for_user_code();
        visit(&observed.count, context());
    }
}

pub(crate) fn tell_of_failure(message: &str) {
    on_this_thread().for_each(|observed| observed.count.record_observer_failure(message));
}

/// Runs the body of a call from C++, so that no panic crosses into it. Each count on the thread is told of a panic.
#[inline]
pub(crate) fn contained<T>(body: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(body)).inspect_err(|panic| tell_of_failure(panic_message(&**panic))).ok()
}
