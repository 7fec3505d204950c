//! Places forward work, from the open scopes and the weight that it uses.

use std::sync::{Arc, OnceLock};

use rustc_hash::FxHashMap;

use super::timeline::{Found, Placed, Timelines};
use super::tree::{RowId, Tree, parts};
use super::{Names, Weights};
use crate::op::Part;
use crate::sys::{NodeId, WeakNode};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    pub row: RowId,
    /// A guess from the rows around it.
    pub inferred: bool,
}

impl Place {
    pub const ROOT: Self = Self::exact(RowId::ROOT);

    pub const fn exact(row: RowId) -> Self {
        Self { row, inferred: false }
    }

    pub const fn inferred(row: RowId) -> Self {
        Self { row, inferred: true }
    }
}

/// A row that the next weighted operator will decide.
type Later = Arc<OnceLock<RowId>>;

/// A place that may not be known yet.
#[derive(Clone, Debug)]
pub(crate) enum Spot {
    Known(Place),
    /// Weightless work. Outside scopes `row` will be its guessed row; inside, the row that the scopes hang from.
    Waiting {
        row: Later,
        scopes: RowId,
    },
}

#[derive(Debug)]
pub(crate) struct Placer {
    pub rows: Tree,
    pub weights: Weights,
    timelines: Timelines,
    /// The paths that open scopes have spelled, and the innermost of each open scope.
    scope_paths: Tree,
    open: Vec<RowId>,
    /// What comes before the open scopes in the weights' names: `h.0`, for a scope `attn` around `h.0.attn.q`.
    anchor: Option<RowId>,
    later_anchor: Option<Later>,
    /// The row of the last weighted operator of this forward pass.
    previous: Option<RowId>,
    later_guess: Option<Later>,
    /// Some waiting spot has become known since this was last cleared.
    pub has_settled: bool,
    /// The row and the anchor, by scope path and weight row.
    weighted_rows: FxHashMap<(RowId, RowId), (RowId, Option<RowId>)>,
    /// The row, by anchor and scope path.
    scope_rows: FxHashMap<(RowId, RowId), RowId>,
}

impl Placer {
    pub fn new(names: Arc<Names>, start: NodeId) -> Self {
        Self {
            rows: Tree::extending(names.tree.clone()),
            weights: Weights::new(names),
            timelines: Timelines::new(start),
            scope_paths: Tree::default(),
            open: Vec::new(),
            anchor: None,
            later_anchor: None,
            previous: None,
            later_guess: None,
            has_settled: false,
            weighted_rows: FxHashMap::default(),
            scope_rows: FxHashMap::default(),
        }
    }

    fn scopes(&self) -> RowId {
        self.open.last().copied().unwrap_or(RowId::ROOT)
    }

    pub fn was_cut(&self) -> bool {
        self.rows.was_cut || self.scope_paths.was_cut
    }

    pub fn watches_nodes(&self) -> bool {
        self.timelines.watches_nodes()
    }

    pub fn previous(&self) -> Option<RowId> {
        self.previous
    }

    /// Gives the scope's own spot, or `None` if its name adds no level.
    pub fn open_scope(&mut self, name: &str, now: NodeId) -> Option<Spot> {
        self.note_scoped_nodes(now);
        let outer = self.scopes();
        let inner = self.scope_paths.descend(outer, name);
        self.open.push(inner);
        (inner != outer).then(|| self.weightless())
    }

    pub fn close_scope(&mut self, depth: usize, now: NodeId) {
        self.note_scoped_nodes(now);
        if depth < self.open.len() {
            self.open.remove(depth);
        }
        if self.scopes() == RowId::ROOT {
            self.settle_anchor(RowId::ROOT);
            self.anchor = None;
        }
    }

    /// The row of an operator that uses that weight.
    pub fn weighted(&mut self, weight: usize) -> RowId {
        let (row, anchor) = self.row_of(weight);
        if self.scopes() != RowId::ROOT {
            let anchor = anchor.or(self.anchor).unwrap_or(RowId::ROOT);
            self.anchor = Some(anchor);
            self.settle_anchor(anchor);
        }
        if let (Some(previous), true) = (self.previous.replace(row), self.later_guess.is_some()) {
            self.settle_guess(self.rows.common_ancestor(self.rows.parent(previous), self.rows.parent(row)));
        }
        row
    }

    /// The row that a weight gets under the open scopes, and the anchor if they occur in its name.
    pub fn row_of(&mut self, weight: usize) -> (RowId, Option<RowId>) {
        let (scopes, owner) = (self.scopes(), self.weights.names.owner(weight, &mut self.rows));
        if scopes == RowId::ROOT {
            return (owner, None);
        }
        *self
            .weighted_rows
            .entry((scopes, owner))
            .or_insert_with(|| join(&mut self.rows, self.scope_paths.path(scopes), owner))
    }

    /// The spot of an operator that uses no named weight.
    pub fn weightless(&mut self) -> Spot {
        let (scopes, has_names) = (self.scopes(), self.weights.names.len() > 0);
        if scopes == RowId::ROOT {
            return match self.previous {
                Some(_) => Spot::Waiting { row: self.later_guess.get_or_insert_default().clone(), scopes },
                None => Spot::Known(Place { row: RowId::ROOT, inferred: has_names }),
            };
        }
        match self.anchor.or((!has_names).then_some(RowId::ROOT)) {
            Some(anchor) => Spot::Known(Place::exact(self.scope_row(anchor, scopes))),
            None => Spot::Waiting { row: self.later_anchor.get_or_insert_default().clone(), scopes },
        }
    }

    fn scope_row(&mut self, anchor: RowId, scopes: RowId) -> RowId {
        *self
            .scope_rows
            .entry((anchor, scopes))
            .or_insert_with(|| self.rows.descend(anchor, self.scope_paths.path(scopes)))
    }

    pub fn resolve(&mut self, spot: &Spot) -> Option<Place> {
        match spot {
            Spot::Known(place) => Some(*place),
            Spot::Waiting { row, scopes: RowId::ROOT } => Some(Place::inferred(*row.get()?)),
            Spot::Waiting { row, scopes } => Some(Place::exact(self.scope_row(*row.get()?, *scopes))),
        }
    }

    /// The path of a spot, or of its scopes alone while it waits.
    pub fn path_so_far(&mut self, spot: &Spot) -> Arc<str> {
        match (self.resolve(spot), spot) {
            (None, Spot::Waiting { scopes, .. }) => self.scope_paths.path(*scopes).clone(),
            (place, _) => self.rows.path(place.unwrap_or(Place::ROOT).row).clone(),
        }
    }

    /// The forward pass is over, so the next weighted operator says nothing of the work before it.
    pub fn end_forward(&mut self) {
        self.settle_guess(RowId::ROOT);
        self.previous = None;
    }

    /// Makes every spot known.
    pub fn finish(&mut self) {
        self.end_forward();
        self.settle_anchor(RowId::ROOT);
    }

    fn settle_guess(&mut self, row: RowId) {
        self.has_settled |= self.later_guess.take().is_some_and(|later| later.set(row).is_ok());
    }

    fn settle_anchor(&mut self, row: RowId) {
        self.has_settled |= self.later_anchor.take().is_some_and(|later| later.set(row).is_ok());
    }

    /// Nodes made by operators that are not counted belong to the scopes that were open.
    fn note_scoped_nodes(&mut self, now: NodeId) {
        let is_scoped = self.scopes() != RowId::ROOT && self.timelines.has_unclaimed(now);
        let spot = is_scoped.then(|| self.weightless());
        self.timelines.pass(now, spot);
    }

    /// Remembers that the backward of those nodes goes where their operator went.
    pub fn record(
        &mut self,
        thread: u64,
        nodes: std::ops::Range<u64>,
        placed: Placed,
        last_node: impl FnOnce() -> Option<WeakNode>,
    ) {
        if !nodes.is_empty() {
            self.note_scoped_nodes(NodeId { thread, number: nodes.start });
            return self.timelines.claim(thread, nodes, placed, last_node);
        }
        // An operator that made no node may be a part of the one made just before: a fused TorchScript graph.
        let Some(number) = nodes.start.checked_sub(1) else { return };
        self.note_scoped_nodes(NodeId { thread, number });
        self.timelines.join_group(NodeId { thread, number }, placed, &self.rows);
    }

    /// Where the backward of a node goes.
    pub fn look_up(&mut self, node: NodeId) -> Found {
        match self.timelines.look_up(node) {
            Found::Recent if self.scopes() != RowId::ROOT => {
                Found::At(Placed { spot: self.weightless(), part: Part::Whole })
            }
            found => found,
        }
    }
}

/// Joins open scopes and a weight's row. Gives the anchor too, if the scopes occur together in the weight's path.
fn join(rows: &mut Tree, scopes: &str, owner: RowId) -> (RowId, Option<RowId>) {
    let path = rows.path(owner).clone();
    let (scopes, weight): (Vec<_>, Vec<_>) = (parts(scopes).collect(), parts(&path).collect());
    if let Some(start) = weight.windows(scopes.len()).position(|window| window == scopes) {
        return (owner, Some((start..weight.len()).fold(owner, |row, _| rows.parent(row))));
    }
    let mut unread = scopes.iter();
    let spelled = weight.iter().take_while(|&part| unread.any(|scope| scope == part)).count();
    (scopes.iter().chain(&weight[spelled..]).fold(RowId::ROOT, |row, part| rows.child(row, part)), None)
}
