//! Maps autograd nodes back to the places of the forward work that made them.

use std::ops::Range;

use super::{Place, RowId, Spot, Tree};
use crate::sys::{NodeId, WeakNode};

/// A step shorter than this never pays for weak references to its nodes.
const ALWAYS_KEPT: usize = 2048;
/// A timeline is pruned when it grows by this much.
const PRUNE_STEP: usize = 4096;
/// How many stretches that cannot be watched are kept after one that is alive.
const KEPT_NEIGHBOURS: usize = 64;

/// What backward needs to know of a forward operator.
#[derive(Clone, Debug)]
pub(crate) struct Placed {
    pub spot: Spot,
    /// The lengths of the unfused causal attention that it was a part of.
    pub causal: Option<[i64; 2]>,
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
    /// Tells when the graph is gone.
    witness: Option<WeakNode>,
}

#[derive(Debug, Default)]
struct Timeline {
    thread: u64,
    /// Nodes below this have been given to a stretch, or to none.
    seen: u64,
    stretches: Vec<Stretch>,
    after_pruning: usize,
}

impl Timeline {
    fn push(&mut self, stretch: Stretch) {
        self.seen = stretch.nodes.end;
        self.stretches.push(stretch);
        if self.stretches.len() >= 2 * self.after_pruning.max(ALWAYS_KEPT) + PRUNE_STEP {
            self.prune();
        }
    }

    /// Drops the stretches of graphs that are gone, so that one count can cover any number of steps.
    fn prune(&mut self) {
        let recent = self.stretches.len() - PRUNE_STEP / 2;
        let (mut index, mut neighbours) = (0, 0usize);
        self.stretches.retain(|stretch| {
            index += 1;
            if let Some(witness) = &stretch.witness {
                neighbours = if witness.is_alive() { KEPT_NEIGHBOURS } else { 0 };
                return neighbours > 0;
            }
            neighbours = neighbours.saturating_sub(1);
            index <= ALWAYS_KEPT || index > recent || neighbours > 0
        });
        self.after_pruning = self.stretches.len();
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
            timeline.push(Stretch { nodes, placed: Placed { spot, causal: None }, is_group: false, witness: None });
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
        let witness = (timeline.stretches.len() >= ALWAYS_KEPT).then(last_node).flatten();
        timeline.push(Stretch { nodes: nodes.start.max(timeline.seen)..nodes.end, placed, is_group: false, witness });
    }

    /// One node stands for many operators, so its backward goes to the row above them all, as a guess.
    pub fn join_group(&mut self, node: NodeId, placed: Placed, rows: &Tree) {
        let timeline = self.of(node.thread);
        let row = if let Spot::Known(place) = placed.spot { Some(place.row) } else { None };
        let guess = |row: RowId| Spot::Known(Place::inferred(row));
        if node.number >= timeline.seen {
            let placed = Placed { spot: row.map_or(placed.spot, guess), causal: None };
            return timeline.push(Stretch {
                nodes: node.number..node.number + 1,
                placed,
                is_group: true,
                witness: None,
            });
        }
        let group = timeline.stretches.last_mut().filter(|last| last.is_group && last.nodes.start == node.number);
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
        let next = timeline.stretches.partition_point(|stretch| stretch.nodes.end <= node.number);
        match timeline.stretches.get(next) {
            Some(stretch) if stretch.nodes.start <= node.number => Found::At(stretch.placed.clone()),
            _ if node.thread != self.start.thread || node.number < self.start.number => Found::NotCounted,
            _ if node.number >= timeline.seen => Found::Recent,
            _ => Found::Unscoped,
        }
    }
}
