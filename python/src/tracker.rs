//! Follows the modules, scopes and recomputes that are open on each thread, and tells the counts of them.

use std::cell::RefCell;
use std::hint::cold_path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;
use pyo3::sync::MutexExt;
use smallvec::SmallVec;
use tch_flops_core::{Context, Count};
use tch_flops_observer::{CountHandle, TagKind, ThreadTag, context, grad_enabled, is_visible};
use tch_flops_report::{Location, Phase};

use crate::call_tree::CallTree;
use crate::sites::{ROOT, SiteId};

/// One running count, with its names for modules.
pub struct Tracker {
    pub handle: CountHandle,
    tree: Mutex<CallTree>,
    pub started_at: Location,
    /// Whether compiled code runs eagerly under it.
    pub is_eager: bool,
    pub has_memory: bool,
    /// Whether one of its modules has run on a thread that no count sees.
    pub has_missed_a_thread: AtomicBool,
    /// Whether another thread has compiled, during which modules are not seen.
    pub has_missed_modules: AtomicBool,
}

static RUNNING: Mutex<Vec<Arc<Tracker>>> = Mutex::new(Vec::new());

/// Ties the frames that one call opens, in each count, to the end of that call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Token(pub u64);

impl Token {
    pub fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

enum FrameKind {
    /// It adds no level to the path.
    Unnamed,
    Scope(Location),
    Recompute {
        _tag: ThreadTag,
    },
}

struct Frame {
    tracker: Arc<Tracker>,
    token: Token,
    site: SiteId,
    kind: FrameKind,
}

thread_local! {
    /// Outermost first, for all counts.
    static FRAMES: RefCell<Vec<Frame>> = const { RefCell::new(Vec::new()) };
}

fn running() -> MutexGuard<'static, Vec<Arc<Tracker>>> {
    RUNNING.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The trackers whose counts see what this thread runs now.
pub fn watching() -> SmallVec<[Arc<Tracker>; 2]> {
    // This runs at every module call, and `collect` is not inlined.
    let mut watching = SmallVec::new();
    running().iter().filter(|tracker| tracker.is_watching()).for_each(|tracker| watching.push(tracker.clone()));
    watching
}

/// A count that is paused is meant to miss what runs.
fn on_other_threads() -> SmallVec<[Arc<Tracker>; 2]> {
    let is_elsewhere = |tracker: &&Arc<Tracker>| !tracker.handle.sees_this_thread() && !tracker.handle.is_paused();
    running().iter().filter(is_elsewhere).cloned().collect()
}

/// For a module that runs where no count sees it. `DataParallel` runs its replicas so.
#[cold]
pub fn note_unseen_call(module: &Bound<'_, PyAny>) {
    let others = on_other_threads();
    if !others.is_empty() && others.len() == running().len() {
        let is_replica = module.hasattr("_is_replica").unwrap_or(false);
        let concerned = others.iter().filter(|tracker| is_replica || tracker.tree(module.py()).knows(module));
        concerned.for_each(|tracker| tracker.has_missed_a_thread.store(true, Ordering::Relaxed));
    }
}

#[pyfunction]
pub fn note_compile() {
    on_other_threads().iter().for_each(|tracker| tracker.has_missed_modules.store(true, Ordering::Relaxed));
}

/// Closes the frames that were opened with `token`.
#[inline]
pub fn close(py: Python<'_>, token: Token) {
    let take_innermost = |frames: &mut Vec<Frame>| {
        let position = frames.iter().rposition(|frame| frame.token == token)?;
        if position + 1 == frames.len() {
            frames.pop().map(|frame| (frame, Vec::new()))
        } else {
            Some(take_outer(frames, position))
        }
    };
    while let Some((frame, scopes_inside)) = FRAMES.with_borrow_mut(take_innermost) {
        frame.close(py, &scopes_inside);
    }
}

/// The frame at that position, and its count's scopes that are open inside it.
#[cold]
fn take_outer(frames: &mut Vec<Frame>, position: usize) -> (Frame, Vec<(SiteId, Location)>) {
    let frame = frames.remove(position);
    let inside = frames[position..].iter().filter(|inner| Arc::ptr_eq(&inner.tracker, &frame.tracker));
    let scopes_inside = inside.filter_map(|inner| match inner.kind {
        FrameKind::Scope(at) => Some((inner.site, at)),
        _ => None,
    });
    let scopes_inside = scopes_inside.collect();
    (frame, scopes_inside)
}

impl Frame {
    #[inline]
    fn close(self, py: Python<'_>, scopes_inside: &[(SiteId, Location)]) {
        let name = |site| self.tracker.tree(py).site(site).name.clone();
        self.tracker.handle.with(|count| match (&self.kind, scopes_inside.last()) {
            (FrameKind::Unnamed, _) => {}
            (FrameKind::Recompute { .. }, _) => count.end_segment(context()),
            (FrameKind::Scope(_), None) => count.close_scope(context()),
            (FrameKind::Scope(at), Some(&(inner, inner_at))) => {
                cold_path();
                let (closed, innermost) = (name(self.site), name(inner));
                count.close_outer_scope(scopes_inside.len(), (&closed, *at), (&innermost, inner_at), context());
            }
        });
    }
}

impl Tracker {
    pub fn start(handle: CountHandle, tree: CallTree, started_at: Location, is_eager: bool) -> Arc<Self> {
        let tracker = Arc::new(Self {
            has_memory: handle.with(|count| count.settings().memory) == Some(true),
            handle,
            tree: Mutex::new(tree),
            started_at,
            is_eager,
            has_missed_a_thread: false.into(),
            has_missed_modules: false.into(),
        });
        running().push(tracker.clone());
        tracker
    }

    pub fn stop(self: &Arc<Self>) {
        running().retain(|other| !Arc::ptr_eq(other, self));
        FRAMES.with_borrow_mut(|frames| frames.retain(|frame| !Arc::ptr_eq(&frame.tracker, self)));
    }

    /// Whether its count sees what this thread runs now.
    pub fn is_watching(&self) -> bool {
        self.handle.sees_this_thread() && is_visible()
    }

    /// Reading modules may run Python code, which may let another thread take the interpreter.
    pub fn tree(&self, py: Python<'_>) -> MutexGuard<'_, CallTree> {
        self.tree.lock_py_attached(py).unwrap_or_else(PoisonError::into_inner)
    }

    /// The innermost frame's site, and whether any frame is a recompute.
    fn open_frames(self: &Arc<Self>) -> (SiteId, bool) {
        FRAMES.with_borrow(|frames| {
            let mut own = frames.iter().rev().filter(|frame| Arc::ptr_eq(&frame.tracker, self));
            let innermost = own.clone().next().map_or(ROOT, |frame| frame.site);
            (innermost, own.any(|frame| matches!(frame.kind, FrameKind::Recompute { .. })))
        })
    }

    /// Where this thread is. In backward that is the site whose gradient is being computed.
    pub fn position(self: &Arc<Self>, py: Python<'_>, now: Context) -> SiteId {
        match (self.open_frames(), now.running_node) {
            ((_, false), Some(node)) => self.site_of_path(py, |count| count.path_of(node)),
            ((innermost, _), _) => innermost,
        }
    }

    fn site_of_path(&self, py: Python<'_>, path: impl FnOnce(&Count) -> Arc<str>) -> SiteId {
        self.handle.with(path).map_or(ROOT, |path| self.tree(py).at_path(&path))
    }

    /// A module that backward calls with autograd on is being recomputed, even if no checkpoint has said so.
    /// With autograd off it is a part of that backward, as in a gradient's hook.
    pub fn open_module(self: &Arc<Self>, module: &Bound<'_, PyAny>, token: Token, now: Context) -> PyResult<()> {
        let (py, caller) = (module.py(), self.position(module.py(), now));
        let is_backward = now.phase() == Phase::Backward;
        if is_backward && !grad_enabled() {
            return Ok(());
        }
        let mut tree = self.tree(py);
        let Some(site) = tree.module(caller, module, is_backward)? else { return Ok(()) };
        let name = tree.site(site).name.clone();
        drop(tree);
        if now.running_node.is_some() && !self.open_frames().1 {
            self.open_recompute(py, caller, token);
        }
        match name.is_empty() {
            true => self.push(token, site, FrameKind::Unnamed),
            false => self.open(site, &name, self.started_at, token, now),
        }
        Ok(())
    }

    /// Backward goes to the rows of its forward, so a scope that it opens outside a recompute is passed over.
    pub fn open_scope(self: &Arc<Self>, py: Python<'_>, name: &str, at: Location, token: Token) {
        let (now, (caller, is_in_recompute)) = (context(), self.open_frames());
        if now.running_node.is_none() || is_in_recompute {
            let site = self.tree(py).scope(caller, name);
            self.open(site, name, at, token, now);
        }
    }

    pub fn open_recompute(self: &Arc<Self>, py: Python<'_>, site: SiteId, token: Token) {
        let path = self.tree(py).site(site).path.clone();
        self.handle.with(|count| count.begin_recompute(&path, None, context()));
        self.push(token, site, FrameKind::Recompute { _tag: ThreadTag::new(TagKind::Recompute, 0) });
    }

    fn open(self: &Arc<Self>, site: SiteId, name: &str, at: Location, token: Token, now: Context) {
        self.handle.with(|count| count.open_scope(name, at, now));
        self.push(token, site, FrameKind::Scope(at));
    }

    fn push(self: &Arc<Self>, token: Token, site: SiteId, kind: FrameKind) {
        FRAMES.with_borrow_mut(|frames| frames.push(Frame { tracker: self.clone(), token, site, kind }));
    }
}
