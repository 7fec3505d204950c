//! Refines the open scopes with the names of the weights that forward work uses. tch has no module objects, so this
//! is where its rows come from.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use tch_flops_report::Parameters;
use tch_flops_report::build::WeightSets;

use super::anchor::{Anchor, Joined, join_paths};
use super::destination::{Decision, Destination, PendingRow, PlacedRow};
use crate::observed::UsedWeights;
use crate::tree::{RowId, Tree};
use crate::weight_names::{NamedWeight, WeightNames};
use crate::weight_origin::WeightOrigin;

/// What a report says of weights.
pub(crate) struct WeightsByRow {
    /// By row index, without the children's.
    pub parameters: Vec<Parameters>,
    pub sets: WeightSets,
    /// The rows in which an embedding was first the weight of a counted operator.
    pub tied_embeddings: FxHashSet<RowId>,
}

impl WeightsByRow {
    pub fn none(rows: &Tree) -> Self {
        let parameters = vec![Parameters::default(); rows.len()];
        Self { parameters, sets: WeightSets::default(), tied_embeddings: FxHashSet::default() }
    }
}

/// Where a weight was first used.
#[derive(Clone, Copy)]
struct FirstUse {
    row: RowId,
    /// As [`Joined::prefix`].
    prefix: RowId,
}

/// Weightless work since the last weighted operator, which the next one may place further down.
struct PendingGuess {
    row: PendingRow,
    /// The row of its scopes. It stays there unless the layers around it are both below.
    scope_row: RowId,
}

/// In each method, `scopes` is the path that the open scopes spell.
pub(super) struct ByWeights {
    names: Arc<WeightNames>,
    /// Those of the open scopes, outermost first.
    anchors: Vec<Anchor>,
    /// For the work in scopes that have used no weight yet.
    pending_anchor: Option<PendingRow>,
    /// The row of the last weighted operator of this forward pass.
    pub last_row: Option<RowId>,
    /// The scopes that have stayed open since the last weighted operator.
    lasting_scopes: RowId,
    pending_guess: Option<PendingGuess>,
    /// By scopes and the row that the weight's name spells.
    joined: FxHashMap<(RowId, RowId), Joined>,
    /// By anchor and scopes.
    anchored_rows: FxHashMap<(Anchor, RowId), RowId>,
    first_uses: Vec<Option<FirstUse>>,
    pub embeddings: FxHashSet<u32>,
}

impl ByWeights {
    pub fn new(names: Arc<WeightNames>) -> Self {
        Self {
            first_uses: vec![None; names.len()],
            names,
            anchors: Vec::new(),
            pending_anchor: None,
            last_row: None,
            lasting_scopes: RowId::ROOT,
            pending_guess: None,
            joined: FxHashMap::default(),
            anchored_rows: FxHashMap::default(),
            embeddings: FxHashSet::default(),
        }
    }

    #[inline]
    pub fn place(&mut self, used: UsedWeights, scopes: RowId, rows: &mut Tree) -> Destination {
        let bias = used.bias.filter(|&bias| self.names.is_layer_bias(bias));
        let Some(origin) = used.operand.or(bias) else { return self.place_weightless(scopes, rows) };
        let Joined { row, prefix, anchor } = self.join(self.names.owner(origin.weight(), rows), scopes, rows);
        if scopes != RowId::ROOT {
            self.hang_scopes(anchor, rows);
        }
        self.lasting_scopes = scopes;
        if let (Some(before), Some(pending)) = (self.last_row.replace(row), self.pending_guess.take()) {
            pending.decide(Some(rows.common_ancestor(rows.parent(before), rows.parent(row))), rows);
        }
        for origin in used.operand.into_iter().chain(bias) {
            self.first_uses[origin.weight() as usize].get_or_insert(FirstUse { row, prefix });
        }
        Destination::exact(if origin.shared_levels().is_some() { self.row_of(origin, scopes, rows) } else { row })
    }

    pub fn place_weightless(&mut self, scopes: RowId, rows: &mut Tree) -> Destination {
        let anchor = self.anchors.last().copied();
        if anchor.is_none() && scopes != self.lasting_scopes {
            return Destination::Pending { row: self.pending_anchor.get_or_insert_default().clone(), scopes };
        }
        let scope_row = self.anchored_row(anchor, scopes, rows);
        let may_go_deeper = |last| scopes == RowId::ROOT || is_below(rows.parent(last), scope_row, rows);
        if scopes != self.lasting_scopes || !self.last_row.is_some_and(may_go_deeper) {
            return Destination::Known(in_scope_row(scope_row));
        }
        let pending = self.pending_guess.get_or_insert_with(|| PendingGuess { row: PendingRow::default(), scope_row });
        Destination::Pending { row: pending.row.clone(), scopes: scope_row }
    }

    /// The row that a weight would get, with no effect on later work.
    pub fn row_of(&mut self, origin: WeightOrigin, scopes: RowId, rows: &mut Tree) -> RowId {
        self.join(self.names.row_of(origin, rows), scopes, rows).row
    }

    /// The row of pending work, once it has been decided.
    #[inline]
    pub fn resolve(&mut self, pending: &PendingRow, scopes: RowId, rows: &mut Tree) -> Option<PlacedRow> {
        Some(match pending.get()? {
            Decision::Row(placed) => placed,
            Decision::Anchor(anchor) => in_scope_row(self.anchored_row(anchor, scopes, rows)),
        })
    }

    /// A scope has closed, and has left `scopes` open.
    pub fn return_to(&mut self, scopes: RowId, rows: &Tree) {
        self.anchors.retain(|anchor| rows.is_within(scopes, anchor.scopes));
        if !rows.is_within(scopes, self.lasting_scopes) {
            self.lasting_scopes = rows.common_ancestor(scopes, self.lasting_scopes);
            self.give_up_guess(rows);
        }
        if scopes == self.lasting_scopes {
            self.decide_anchor(None);
        }
    }

    /// The forward pass is over, so the next weighted operator says nothing of the work before it.
    #[inline]
    pub fn end_forward(&mut self, rows: &Tree) {
        self.give_up_guess(rows);
        self.last_row = None;
    }

    pub fn has_used_a_weight(&self) -> bool {
        self.first_uses.iter().any(Option::is_some)
    }

    /// Puts each weight's `parameters` in the row that first used it.
    pub fn weights_by_row(&self, parameters: &[Parameters], rows: &mut Tree) -> WeightsByRow {
        let homes = self.rows_of_parameters(rows);
        let mut by_row = WeightsByRow::none(rows);
        for (((weight, _), home), &own) in self.names.weights.iter().zip(homes).zip(parameters) {
            let Some(row) = home else { continue };
            by_row.parameters[row.index()] += own;
            by_row.sets.add(weight.set, own);
        }
        let first_rows = self.embeddings.iter().filter_map(|&weight| Some(self.first_uses[weight as usize]?.row));
        by_row.tied_embeddings.extend(first_rows);
        by_row
    }

    /// The row in which each weight counts as a parameter, if it does.
    fn rows_of_parameters(&self, rows: &mut Tree) -> Vec<Option<RowId>> {
        let weights = || self.names.weights.iter().zip(&self.first_uses);
        // A bias that no counted operator saw goes where the weight beside it went.
        let mut moved_to = vec![None; rows.len()];
        for ((_, owner), first) in weights().filter(|((weight, _), first)| weight.is_parameter && first.is_some()) {
            moved_to[owner.index()] = first.map(|first| first.row);
        }
        let prefixes = self.prefixes(rows);
        let home = |((weight, owner), first): (&(NamedWeight, RowId), &Option<FirstUse>)| match first {
            _ if weight.is_never_a_parameter => None,
            Some(first) => Some(first.row),
            None if weight.is_parameter => moved_to[owner.index()].or_else(|| Some(prefixed(*owner, &prefixes, rows))),
            None => None,
        };
        weights().map(home).collect()
    }

    /// By the rows that names spell: the outer scopes that were open around every used weight below.
    fn prefixes(&self, rows: &Tree) -> FxHashMap<RowId, RowId> {
        let mut prefixes = FxHashMap::default();
        if self.first_uses.iter().flatten().all(|first| first.prefix == RowId::ROOT) {
            return prefixes;
        }
        for ((_, owner), first) in self.names.weights.iter().zip(&self.first_uses) {
            let Some(FirstUse { prefix, .. }) = *first else { continue };
            for row in rows.with_ancestors(*owner) {
                let shared = prefixes.entry(row).or_insert(prefix);
                *shared = rows.common_ancestor(*shared, prefix);
            }
        }
        prefixes
    }

    #[inline]
    fn join(&mut self, owner: RowId, scopes: RowId, rows: &mut Tree) -> Joined {
        if scopes == RowId::ROOT {
            return Joined { row: owner, prefix: RowId::ROOT, anchor: None };
        }
        *self.joined.entry((scopes, owner)).or_insert_with(|| join_paths(scopes, owner, rows))
    }

    /// A weight has been used in the open scopes. With no anchor of its own, it leaves them where they hang.
    fn hang_scopes(&mut self, anchor: Option<Anchor>, rows: &Tree) {
        if let Some(anchor) = anchor.filter(|anchor| self.anchors.last() != Some(anchor)) {
            self.anchors.retain(|outer| is_below(anchor.scopes, outer.scopes, rows));
            self.anchors.push(anchor);
        }
        self.decide_anchor(self.anchors.last().copied());
    }

    fn anchored_row(&mut self, anchor: Option<Anchor>, scopes: RowId, rows: &mut Tree) -> RowId {
        let Some(anchor) = anchor else { return scopes };
        *self.anchored_rows.entry((anchor, scopes)).or_insert_with(|| anchor.row_of(scopes, rows))
    }

    fn decide_anchor(&mut self, anchor: Option<Anchor>) {
        if let Some(pending) = self.pending_anchor.take() {
            pending.decide(Decision::Anchor(anchor));
        }
    }

    #[inline]
    fn give_up_guess(&mut self, rows: &Tree) {
        if let Some(pending) = self.pending_guess.take() {
            pending.decide(None, rows);
        }
    }
}

impl PendingGuess {
    /// `between` is the common parent of the layers just before and after the work, if it has both.
    fn decide(self, between: Option<RowId>, rows: &Tree) {
        let deeper = between.filter(|&between| is_below(between, self.scope_row, rows));
        let guess = deeper.map(|row| PlacedRow { row, inferred: true });
        self.row.decide(Decision::Row(guess.unwrap_or(in_scope_row(self.scope_row))));
    }
}

/// A scope says for certain where its work is. The root says nothing.
fn in_scope_row(row: RowId) -> PlacedRow {
    PlacedRow { row, inferred: row == RowId::ROOT }
}

fn is_below(row: RowId, upper: RowId, rows: &Tree) -> bool {
    row != upper && rows.is_within(row, upper)
}

/// A layer with no counted operator, such as a norm, stands under the same outer scopes as the layers nearest to it.
fn prefixed(owner: RowId, prefixes: &FxHashMap<RowId, RowId>, rows: &mut Tree) -> RowId {
    if prefixes.is_empty() {
        return owner;
    }
    let prefix = rows.with_ancestors(owner).find_map(|row| prefixes.get(&row).copied());
    rows.descend(prefix.unwrap_or(RowId::ROOT), &rows.path(owner).clone())
}
