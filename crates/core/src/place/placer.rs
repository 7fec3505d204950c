//! Follows a count's scopes and segments, and places each call by its phase.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tch_flops_report::{Parameters, Phase};

use super::by_weights::{ByWeights, WeightsByRow};
use super::destination::{Attribution, Destination, PlacedRow};
use super::replay_log::{CountId, ReplayLog, Replayed};
use super::scopes::ScopeStack;
use super::threads::{Recompute, SegmentRun, Thread};
use super::timeline::{Found, NodeLifetime, Timeline};
use crate::call::Part;
use crate::context::{NodeId, Renumbering};
use crate::observed::UsedWeights;
use crate::tree::{RowId, Tree};
use crate::weight_names::WeightNames;

/// A thread's position among those of its count.
type ThreadIndex = usize;
/// The thread that started the count. Its scopes also place the forward work of the threads that help it.
const STARTING_THREAD: ThreadIndex = 0;

/// What decides a call's row.
#[derive(Clone, Hash)]
pub(crate) struct CallOrigin {
    pub phase: Phase,
    pub thread: u64,
    pub running_node: Option<NodeId>,
    /// The autograd nodes that it made. `None` for work that the user added, which autograd does not know of.
    pub nodes: Option<Range<u64>>,
    pub weights: UsedWeights,
}

impl CallOrigin {
    #[inline(always)]
    pub fn renumbered(&self, renumbering: Renumbering) -> Self {
        let running_node = self.running_node.map(|node| renumbering.node(node));
        Self { running_node, nodes: self.nodes.as_ref().map(|nodes| renumbering.range(self.thread, nodes)), ..*self }
    }
}

pub(crate) struct Placer {
    count: CountId,
    rows: Tree,
    scopes: ScopeStack,
    threads: Vec<Thread>,
    by_weights: Option<ByWeights>,
    /// Backward and recompute calls whose forward this count did not see.
    pub calls_without_forward: u64,
}

impl Placer {
    pub fn new(names: Option<Arc<WeightNames>>, start: NodeId) -> Self {
        static NEXT_COUNT: AtomicU64 = AtomicU64::new(0);
        // A step makes about one range of nodes for each weight.
        let timeline = Timeline::complete_from(start.number, names.as_ref().map_or(0, |names| names.len()));
        Self {
            count: NEXT_COUNT.fetch_add(1, Ordering::Relaxed),
            rows: names.as_ref().map_or_else(Tree::default, |names| Tree::extending(names.tree.clone())),
            scopes: ScopeStack::on(RowId::ROOT),
            threads: vec![Thread::new(start.thread, timeline)],
            by_weights: names.filter(|names| names.len() > 0).map(ByWeights::new),
            calls_without_forward: 0,
        }
    }

    pub fn rows(&self) -> &Tree {
        &self.rows
    }

    pub fn row_at(&mut self, path: &str) -> RowId {
        self.rows.descend(RowId::ROOT, path)
    }

    /// Gives the scope's own row, unless its name adds no level or this is no call of its module.
    pub fn open_scope(&mut self, name: &str, now: NodeId) -> Option<Destination> {
        let thread = self.catch_up(now);
        if let Some(recompute) = self.threads[thread].recompute() {
            recompute.scopes.open(name, &mut self.rows);
            return None;
        }
        (thread == STARTING_THREAD && self.scopes.open(name, &mut self.rows)).then(|| self.place_weightless())
    }

    pub fn close_scope(&mut self, inner_scopes: usize, now: NodeId) {
        let thread = self.catch_up(now);
        match self.threads[thread].recompute() {
            Some(recompute) => recompute.scopes.close(inner_scopes),
            None if thread == STARTING_THREAD => self.scopes.close(inner_scopes),
            None => {}
        }
        if let Some(by_weights) = &mut self.by_weights {
            by_weights.return_to(self.scopes.innermost(), &self.rows);
        }
    }

    pub fn begin_first_run(&mut self, log: Arc<ReplayLog>, now: NodeId) {
        let thread = self.thread_index(now.thread);
        self.threads[thread].segments.push(SegmentRun::First(log));
    }

    pub fn begin_recompute(
        &mut self,
        scopes: &str,
        log: Option<Arc<ReplayLog>>,
        now: NodeId,
        asked_by: Option<NodeId>,
    ) {
        let thread = self.catch_up(now);
        let scopes = ScopeStack::on(self.rows.descend(RowId::ROOT, scopes));
        self.threads[thread].segments.push(SegmentRun::Recompute(Recompute { scopes, log, position: 0, asked_by }));
    }

    /// Moves a recompute past a call that did not run. A first run inside it still gets the call's row.
    pub fn skip_call(&mut self, operator: &Arc<str>, now: NodeId) {
        let thread = self.thread_index(now.thread);
        let Some(Recompute { log: Some(log), position, .. }) = self.threads[thread].recompute() else { return };
        if let Replayed::At(attribution) = log.replay(self.count, operator, position) {
            self.threads[thread].log_call(self.count, operator, &attribution);
        }
    }

    pub fn end_segment(&mut self, now: NodeId) {
        let thread = self.thread_index(now.thread);
        if let Some(SegmentRun::Recompute(_)) = self.threads[thread].segments.last() {
            self.catch_up(now);
        }
        self.threads[thread].segments.pop();
    }

    pub fn watch_node(&mut self, node: NodeId, lifetime: Arc<dyn NodeLifetime>) {
        let thread = self.thread_index(node.thread);
        self.threads[thread].timeline.watch(node.number, lifetime);
    }

    pub fn wants_node_lifetimes(&self) -> bool {
        self.threads.iter().any(|thread| thread.timeline.wants_node_lifetimes())
    }

    pub fn record_embedding(&mut self, weight: u32) {
        if let Some(by_weights) = &mut self.by_weights {
            by_weights.embeddings.insert(weight);
        }
    }

    /// Places a call, and remembers the place for its backward and its recompute.
    #[inline]
    pub fn place(&mut self, operator: &Arc<str>, origin: &CallOrigin, part: Part) -> Attribution {
        let thread = self.thread_index(origin.thread);
        let attribution = match origin.phase {
            Phase::Forward => Attribution { destination: self.place_forward(origin), part },
            _ => self.place_by_forward(operator, origin, part, thread),
        };
        self.assign_nodes(origin, thread, &attribution);
        self.threads[thread].log_call(self.count, operator, &attribution);
        attribution
    }

    /// Remembers the nodes that a call of the optimiser's made, so that a backward through them is noticed.
    pub fn assign_to_optimizer(&mut self, origin: &CallOrigin) {
        let thread = self.thread_index(origin.thread);
        let attribution = Attribution { destination: Destination::inferred(RowId::ROOT), part: Part::OptimizerStep };
        self.assign_nodes(origin, thread, &attribution);
    }

    /// Backward and recompute go where their forward went.
    #[inline]
    fn place_by_forward(
        &mut self,
        operator: &str,
        origin: &CallOrigin,
        part: Part,
        thread: ThreadIndex,
    ) -> Attribution {
        let attribution = match origin.phase {
            Phase::Backward => origin.running_node.and_then(|node| self.look_up(node)),
            _ => self.place_recompute(operator, origin, part, thread),
        };
        if let Some(by_weights) = &mut self.by_weights {
            by_weights.end_forward(&self.rows);
        }
        attribution.unwrap_or_else(|| {
            self.calls_without_forward += 1;
            Attribution { destination: Destination::exact(RowId::ROOT), part }
        })
    }

    #[inline]
    fn place_forward(&mut self, origin: &CallOrigin) -> Destination {
        let scopes = self.scopes.innermost();
        match &mut self.by_weights {
            Some(by_weights) => by_weights.place(origin.weights, scopes, &mut self.rows),
            None => Destination::exact(scopes),
        }
    }

    fn place_weightless(&mut self) -> Destination {
        let scopes = self.scopes.innermost();
        match &mut self.by_weights {
            Some(by_weights) => by_weights.place_weightless(scopes, &mut self.rows),
            None => Destination::exact(scopes),
        }
    }

    /// `None` if the count did not see the first run.
    #[inline(never)]
    fn place_recompute(
        &mut self,
        operator: &str,
        origin: &CallOrigin,
        part: Part,
        thread: ThreadIndex,
    ) -> Option<Attribution> {
        let in_own_part = |destination| Some(Attribution { destination, part });
        let Some(recompute) = self.threads[thread].recompute() else {
            // No front end told of this recompute, or it has forked to another thread.
            return match origin.running_node {
                Some(node) => in_own_part(self.look_up(node)?.destination),
                None => in_own_part(self.guess(origin.weights, RowId::ROOT)),
            };
        };
        let scopes = recompute.scopes.innermost();
        let Some(log) = &recompute.log else {
            return match origin.running_node.filter(|&node| Some(node) != recompute.asked_by) {
                Some(inner_gradient) => self.look_up(inner_gradient),
                None => in_own_part(Destination::exact(scopes)),
            };
        };
        match log.replay(self.count, operator, &mut recompute.position) {
            Replayed::At(attribution) => Some(attribution),
            Replayed::NotCounted => None,
            Replayed::Diverged => in_own_part(self.guess(origin.weights, scopes)),
        }
    }

    fn guess(&mut self, weights: UsedWeights, scopes: RowId) -> Destination {
        Destination::inferred(match (&mut self.by_weights, weights.operand) {
            (Some(by_weights), Some(origin)) => by_weights.row_of(origin, scopes, &mut self.rows),
            _ => scopes,
        })
    }

    /// Where the backward of a node goes. `None` if the count did not see its forward.
    #[inline]
    fn look_up(&mut self, node: NodeId) -> Option<Attribution> {
        let thread = self.threads.iter().position(|thread| thread.id == node.thread)?;
        let unscoped = Destination::Known(PlacedRow { row: RowId::ROOT, inferred: self.by_weights.is_some() });
        let destination = match self.threads[thread].timeline.look_up(node.number) {
            Found::At(Attribution { destination, part }) => {
                let known = resolve(destination, &mut self.by_weights, &mut self.rows).map(Destination::Known);
                return Some(Attribution { destination: known.unwrap_or_else(|| destination.clone()), part: *part });
            }
            Found::Recent => self.scopes_of(thread).or((thread == STARTING_THREAD).then_some(unscoped))?,
            Found::Unscoped => unscoped,
            Found::MaybeForgotten => Destination::inferred(RowId::ROOT),
            Found::NotCounted => return None,
        };
        Some(destination.into())
    }

    /// Where the scopes that are open on a thread put its uncounted work. `None` if it has none.
    #[inline]
    fn scopes_of(&mut self, thread: ThreadIndex) -> Option<Destination> {
        if let Some(recompute) = self.threads[thread].recompute() {
            return Some(Destination::exact(recompute.scopes.innermost()));
        }
        (thread == STARTING_THREAD && self.scopes.innermost() != RowId::ROOT).then(|| self.place_weightless())
    }

    /// Gives the nodes that a thread has made since its last event to the scopes that were open.
    #[inline]
    fn catch_up(&mut self, now: NodeId) -> ThreadIndex {
        let thread = self.thread_index(now.thread);
        self.assign_to_scopes(thread, now.number);
        thread
    }

    /// Gives a thread's unassigned nodes below `node` to its open scopes.
    #[inline(always)]
    fn assign_to_scopes(&mut self, thread: ThreadIndex, node: u64) {
        if self.threads[thread].timeline.has_unassigned_below(node) {
            let destination = self.scopes_of(thread);
            self.threads[thread].timeline.assign_below(node, destination);
        }
    }

    /// The backward of a call's nodes goes where the call went.
    #[inline]
    fn assign_nodes(&mut self, origin: &CallOrigin, thread: ThreadIndex, attribution: &Attribution) {
        let Some(nodes) = origin.nodes.clone() else { return };
        if !nodes.is_empty() {
            self.assign_to_scopes(thread, nodes.start);
            return self.threads[thread].timeline.assign(nodes, attribution.clone());
        }
        // A call that made no node may be a part of the one made just before: a fused TorchScript graph, or a
        // custom function. Scopes place that node exactly, but weights and helper threads leave only a guess.
        let needs_a_guess = match origin.phase {
            Phase::Forward => self.by_weights.is_some() || thread != STARTING_THREAD,
            Phase::Recompute => self.threads[thread].recompute().is_none(),
            _ => false,
        };
        if let Some(enclosing) = nodes.start.checked_sub(1).filter(|_| needs_a_guess) {
            self.assign_to_scopes(thread, enclosing);
            self.threads[thread].timeline.join_group(enclosing, &attribution.destination, &self.rows);
        }
    }

    #[inline]
    fn thread_index(&mut self, id: u64) -> ThreadIndex {
        self.threads.iter().position(|thread| thread.id == id).unwrap_or_else(|| self.add_thread(id))
    }

    #[cold]
    fn add_thread(&mut self, id: u64) -> ThreadIndex {
        self.threads.push(Thread::new(id, Timeline::default()));
        self.threads.len() - 1
    }

    /// `None` while the row is pending.
    #[inline]
    pub fn resolve(&mut self, destination: &Destination) -> Option<PlacedRow> {
        resolve(destination, &mut self.by_weights, &mut self.rows)
    }

    /// The row of a destination, or of its scopes alone while it is pending.
    pub fn row_so_far(&mut self, destination: &Destination) -> RowId {
        match (self.resolve(destination), destination) {
            (Some(placed), _) => placed.row,
            (None, Destination::Pending { scopes, .. }) => *scopes,
            (None, Destination::Known(placed)) => placed.row,
        }
    }

    pub fn path_so_far(&mut self, destination: &Destination) -> Arc<str> {
        let row = self.row_so_far(destination);
        self.rows.path(row).clone()
    }

    pub fn path_of(&mut self, node: NodeId) -> Arc<str> {
        let destination = self.look_up(node).map_or(Destination::exact(RowId::ROOT), |found| found.destination);
        self.path_so_far(&destination)
    }

    pub fn last_weighted_path(&self) -> Option<Arc<str>> {
        Some(self.rows.path(self.by_weights.as_ref()?.last_row?).clone())
    }

    /// Decides every pending row.
    pub fn decide_all(&mut self) {
        if let Some(by_weights) = &mut self.by_weights {
            by_weights.end_forward(&self.rows);
            by_weights.return_to(RowId::ROOT, &self.rows);
        }
    }

    pub fn has_used_a_weight(&self) -> bool {
        self.by_weights.as_ref().is_some_and(ByWeights::has_used_a_weight)
    }

    pub fn weights_by_row(&mut self, parameters: &[Parameters]) -> WeightsByRow {
        match &self.by_weights {
            Some(by_weights) => by_weights.weights_by_row(parameters, &mut self.rows),
            None => WeightsByRow::none(&self.rows),
        }
    }
}

#[inline]
fn resolve(destination: &Destination, by_weights: &mut Option<ByWeights>, rows: &mut Tree) -> Option<PlacedRow> {
    match destination {
        Destination::Known(row) => Some(*row),
        Destination::Pending { row, scopes } => by_weights.as_mut()?.resolve(row, *scopes, rows),
    }
}
