//! Maps autograd nodes back to the places of the forward work that made them.

use std::ops::Range;

use super::{Place, RowId, Spot, Tree};
use crate::op::Part;
use crate::sys::{NodeId, WeakNode};

/// The first stretches are never dropped, so a step shorter than this never pays for weak references to its nodes.
const ALWAYS_KEPT: usize = 2048;
/// So are these, which were noted before that limit was seen to be passed.
const IN_FLIGHT: usize = 256;
/// Of the stretches that have no node to watch, this many of the latest are kept.
const RECENT: usize = 2048;
/// So are those within this many nodes of a graph that is alive.
const NEARBY: u64 = 256;

/// What backward needs to know of a forward operator.
#[derive(Clone, Debug)]
pub(crate) struct Placed {
    pub spot: Spot,
    pub part: Part,
}

pub(crate) enum Found {
    At(Placed),
    /// Made since the last counted operator or change of scope.
    Recent,
    /// Made during the count, outside any scope, by an operator that is not counted.
    Unscoped,
    /// Made before the count began, or on a thread that it does not see.
    NotCounted,
}

#[derive(Debug)]
struct Stretch {
    nodes: Range<u64>,
    placed: Placed,
    is_group: bool,
}

/// Dead graphs are forgotten, so that one count can cover any number of steps.
#[derive(Debug, Default)]
struct Timeline {
    thread: u64,
    /// Nodes below this have been given to a stretch, or to none.
    seen: u64,
    unwatched: Vec<Stretch>,
    watched: Vec<(Stretch, WeakNode)>,
    /// The lengths of those two after they were last pruned.
    pruned_to: (usize, usize),
}

/// The first stretch that does not end before `node`.
fn first_from<T>(items: &[T], node: u64, stretch: fn(&T) -> &Stretch) -> Option<&Stretch> {
    items.get(items.partition_point(|item| stretch(item).nodes.end <= node)).map(stretch)
}

impl Timeline {
    fn push(&mut self, stretch: Stretch) {
        self.seen = stretch.nodes.end;
        self.unwatched.push(stretch);
        if self.unwatched.len() < 2 * self.pruned_to.0.max(ALWAYS_KEPT + RECENT) {
            return;
        }
        self.forget_dead_graphs();
        let (old, mut index) = (ALWAYS_KEPT + IN_FLIGHT..self.unwatched.len() - RECENT, 0..);
        self.unwatched.retain(|Stretch { nodes, .. }| {
            let next_alive = || first_from(&self.watched, nodes.start.saturating_sub(NEARBY), |(stretch, _)| stretch);
            !index.next().is_some_and(|index| old.contains(&index))
                || next_alive().is_some_and(|alive| alive.nodes.start < nodes.end + NEARBY)
        });
        self.pruned_to.0 = self.unwatched.len();
    }

    fn watch(&mut self, stretch: Stretch, node: WeakNode) {
        self.seen = stretch.nodes.end;
        if self.watched.len() > 2 * self.pruned_to.1 {
            self.forget_dead_graphs();
        }
        self.watched.push((stretch, node));
    }

    fn forget_dead_graphs(&mut self) {
        self.watched.retain(|(_, node)| node.is_alive());
        self.pruned_to.1 = self.watched.len();
    }
}

/// A timeline for each thread. The first is the one that started the count.
#[derive(Debug)]
pub(super) struct Timelines {
    start: NodeId,
    threads: Vec<Timeline>,
}

impl Timelines {
    pub fn new(start: NodeId) -> Self {
        Self { start, threads: vec![Timeline { thread: start.thread, seen: start.number, ..Timeline::default() }] }
    }

    fn of(&mut self, thread: u64) -> &mut Timeline {
        let index = self.threads.iter().position(|timeline| timeline.thread == thread).unwrap_or_else(|| {
            self.threads.push(Timeline { thread, ..Timeline::default() });
            self.threads.len() - 1
        });
        &mut self.threads[index]
    }

    pub fn watches_nodes(&self) -> bool {
        self.threads.iter().any(|timeline| timeline.unwatched.len() >= ALWAYS_KEPT)
    }

    /// Other threads also work for other counts, so only their counted operators are known.
    pub fn has_unclaimed(&self, now: NodeId) -> bool {
        now.thread == self.start.thread && now.number > self.threads[0].seen
    }

    /// Gives the unclaimed nodes before `now` to `spot`, or to nothing.
    pub fn pass(&mut self, now: NodeId, spot: Option<Spot>) {
        if !self.has_unclaimed(now) {
            return;
        }
        let timeline = &mut self.threads[0];
        let nodes = std::mem::replace(&mut timeline.seen, now.number)..now.number;
        if let Some(spot) = spot {
            timeline.push(Stretch { nodes, placed: Placed { spot, part: Part::Whole }, is_group: false });
        }
    }

    pub fn claim(
        &mut self,
        thread: u64,
        nodes: Range<u64>,
        placed: Placed,
        last_node: impl FnOnce() -> Option<WeakNode>,
    ) {
        let timeline = self.of(thread);
        let stretch = Stretch { nodes: nodes.start.max(timeline.seen)..nodes.end, placed, is_group: false };
        match (timeline.unwatched.len() >= ALWAYS_KEPT).then(last_node).flatten() {
            Some(node) => timeline.watch(stretch, node),
            None => timeline.push(stretch),
        }
    }

    /// One node stands for many operators, so its backward goes to the row above them all, as a guess.
    pub fn join_group(&mut self, node: NodeId, placed: Placed, rows: &Tree) {
        let timeline = self.of(node.thread);
        let row = if let Spot::Known(place) = placed.spot { Some(place.row) } else { None };
        let guess = |row: RowId| Spot::Known(Place::inferred(row));
        if node.number >= timeline.seen {
            let placed = Placed { spot: row.map_or(placed.spot, guess), part: Part::Whole };
            return timeline.push(Stretch { nodes: node.number..node.number + 1, placed, is_group: true });
        }
        let group = timeline.unwatched.last_mut().filter(|last| last.is_group && last.nodes.start == node.number);
        if let (Some(group), Some(row)) = (group, row) {
            group.placed.spot = match group.placed.spot {
                Spot::Known(place) => guess(rows.common_ancestor(place.row, row)),
                Spot::Waiting { .. } => guess(rows.parent(row)),
            };
        }
    }

    pub fn look_up(&self, node: NodeId) -> Found {
        let Some(timeline) = self.threads.iter().find(|timeline| timeline.thread == node.thread) else {
            return Found::NotCounted;
        };
        let unwatched = first_from(&timeline.unwatched, node.number, |stretch| stretch);
        let watched = first_from(&timeline.watched, node.number, |(stretch, _)| stretch);
        match unwatched.into_iter().chain(watched).find(|stretch| stretch.nodes.start <= node.number) {
            Some(stretch) => Found::At(stretch.placed.clone()),
            _ if node.thread != self.start.thread || node.number < self.start.number => Found::NotCounted,
            _ if node.number >= timeline.seen => Found::Recent,
            _ => Found::Unscoped,
        }
    }
}
