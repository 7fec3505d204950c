//! One module's figures, and how rows are put in order and added up.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::dtype::Dtype;
use crate::flops::Flops;
use crate::measures::{MeasuredOperator, Nanoseconds, RowMeasures, Seconds};
use crate::optimizer::OptimizerCost;
use crate::text::name_order;
use crate::whole_number;

/// Numbers of weight elements. A tied weight counts once, and statistics and masks do not count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Parameters {
    /// Those that required a gradient when the count began.
    #[serde(deserialize_with = "whole_number::deserialize")]
    pub trainable: u64,
    /// The others.
    #[serde(deserialize_with = "whole_number::deserialize")]
    pub frozen: u64,
}

impl Parameters {
    /// Of two counts of the same weights, the fuller one, or else the one with more that is trainable.
    pub(crate) fn larger(self, other: Self) -> Self {
        std::cmp::max_by_key(self, other, |own| (own.total(), own.trainable))
    }

    /// Trainable and frozen.
    pub fn total(&self) -> u64 {
        self.trainable.saturating_add(self.frozen)
    }
}

impl std::ops::AddAssign for Parameters {
    fn add_assign(&mut self, other: Self) {
        self.trainable = self.trainable.saturating_add(other.trainable);
        self.frozen = self.frozen.saturating_add(other.frozen);
    }
}

/// What one operator cost in one row, in one dtype.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct OperatorCost {
    pub(crate) operator: Arc<str>,
    pub(crate) dtype: Dtype,
    pub(crate) inferred: bool,
    pub(crate) calls: u64,
    pub(crate) forward_calls: u64,
    pub(crate) flops: Flops,
    /// When it first ran, among the row's operators and children.
    pub(crate) order: u32,
}

impl OperatorCost {
    /// Such as `aten::mm`.
    pub fn operator(&self) -> &str {
        &self.operator
    }

    /// What it computed in.
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// Whether its row is a guess.
    pub fn is_inferred(&self) -> bool {
        self.inferred
    }

    /// In all phases.
    pub fn calls(&self) -> u64 {
        self.calls
    }

    /// Of all those calls.
    pub fn flops(&self) -> Flops {
        self.flops
    }
}

/// One module.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Row {
    pub(crate) path: Arc<str>,
    pub(crate) flops: Flops,
    pub(crate) own: Flops,
    pub(crate) inferred: Flops,
    pub(crate) calls: u64,
    pub(crate) parameters: Parameters,
    pub(crate) own_parameters: Parameters,
    pub(crate) operators: Vec<OperatorCost>,
    /// When it first ran, among its parent's operators and children. `None` if it never did.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) order: Option<u32>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) tied_embedding: bool,
    /// `None` unless time or memory was measured.
    #[serde(flatten)]
    pub(crate) measures: Option<Box<RowMeasures>>,
    /// Empty but in the row that has the optimiser's time, or else in the root.
    #[serde(skip)]
    pub(crate) optimizer_costs: Vec<OptimizerCost>,
    #[serde(skip)]
    pub(crate) depth: usize,
}

impl Row {
    pub(crate) fn new(
        path: Arc<str>,
        order: Option<u32>,
        calls: u64,
        own_parameters: Parameters,
        operators: Vec<OperatorCost>,
    ) -> Self {
        let own = operators.iter().map(OperatorCost::flops).sum();
        let inferred = operators.iter().filter(|operator| operator.inferred).map(OperatorCost::flops).sum();
        Self {
            path,
            flops: own,
            own,
            inferred,
            calls,
            parameters: own_parameters,
            own_parameters,
            operators,
            order,
            tied_embedding: false,
            measures: None,
            optimizer_costs: Vec::new(),
            depth: 0,
        }
    }

    /// The only row of a count in which nothing ran.
    pub(crate) fn empty_root() -> Self {
        Self::new("".into(), Some(0), 0, Parameters::default(), Vec::new())
    }

    /// The dotted path. The root's is empty.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// The last part of the path.
    pub fn name(&self) -> &str {
        last_dot(&self.path).map_or(&self.path, |dot| &self.path[dot + 1..])
    }

    /// The number of parts in the path. The root's is 0.
    pub fn depth(&self) -> usize {
        self.depth
    }

    /// The row's own work and its children's.
    pub fn flops(&self) -> Flops {
        self.flops
    }

    /// The work charged to this row itself.
    pub fn own(&self) -> Flops {
        self.own
    }

    /// The part of [`own`](Self::own) whose place is a guess.
    pub fn inferred(&self) -> Flops {
        self.inferred
    }

    /// How often its scope was opened, or with no scope how many forward operators it ran. A recompute is no call.
    pub fn calls(&self) -> u64 {
        self.calls
    }

    /// The row's own and its children's.
    pub fn parameters(&self) -> Parameters {
        self.parameters
    }

    /// Whether its weight is an embedding that was also multiplied, as by a tied output head. Lookups cost nothing.
    pub fn is_tied_embedding(&self) -> bool {
        self.tied_embedding
    }

    /// The row's own work, by operator and compute dtype.
    pub fn operators(&self) -> &[OperatorCost] {
        &self.operators
    }

    /// The time in its operators and its children's. `None` unless time was measured.
    pub fn seconds(&self) -> Option<Seconds> {
        self.measures.as_ref()?.time.map(Seconds::from)
    }

    /// What its operators and its children's read and wrote. `None` unless time or memory was measured.
    pub fn bytes_moved(&self) -> Option<u64> {
        Some(self.measures.as_ref()?.bytes_moved)
    }

    /// Executed FLOPs over [`seconds`](Self::seconds). `None` unless it took time.
    pub fn flops_per_second(&self) -> Option<f64> {
        self.per_second(self.flops.executed() as f64)
    }

    /// [`bytes_moved`](Self::bytes_moved) over [`seconds`](Self::seconds). `None` unless it took time.
    pub fn bytes_per_second(&self) -> Option<f64> {
        self.per_second(self.bytes_moved()? as f64)
    }

    fn per_second(&self, amount: f64) -> Option<f64> {
        let seconds = self.seconds()?.total();
        (seconds > 0.).then(|| amount / seconds)
    }

    /// What its forward allocated that was alive when backward started: the most over micro-batches. It includes the
    /// children's. `None` unless memory was measured.
    pub fn activation_bytes(&self) -> Option<u64> {
        self.measures.as_ref()?.activation_bytes
    }

    /// Every operator that the row itself ran, by name. Empty unless time or memory was measured.
    pub fn measured_operators(&self) -> &[MeasuredOperator] {
        self.measures.as_ref().map_or(&[], |measures| &measures.operators)
    }

    pub(crate) fn own_time(&self) -> Nanoseconds {
        let mut sum = Nanoseconds::default();
        self.measured_operators().iter().for_each(|operator| sum += operator.time.unwrap_or_default());
        sum
    }

    pub(crate) fn own_bytes_moved(&self) -> u64 {
        self.measured_operators().iter().map(MeasuredOperator::bytes_moved).fold(0, u64::saturating_add)
    }
}

/// What its children leave of the first row's activations. `rows` is the rest of a report's, from that row on.
///
/// Each child may have had its most in another micro-batch, so they may leave less than nothing. That gives 0.
pub(crate) fn own_activation_bytes(rows: &[Row]) -> u64 {
    let descendants = rows[1..].iter().take_while(|row| row.depth > rows[0].depth);
    let children = descendants.filter(|row| row.depth == rows[0].depth + 1);
    children.filter_map(Row::activation_bytes).fold(rows[0].activation_bytes().unwrap_or(0), u64::saturating_sub)
}

/// The first `depth` names of a path.
pub(crate) fn path_to_depth(path: &str, depth: usize) -> String {
    path.split('.').take(depth).collect::<Vec<_>>().join(".")
}

/// `None` for the root.
pub(crate) fn parent_path(path: &str) -> Option<&str> {
    (!path.is_empty()).then(|| &path[..last_dot(path).unwrap_or(0)])
}

/// Names are too short for the search of `rfind` to repay its setup.
fn last_dot(path: &str) -> Option<usize> {
    path.bytes().rposition(|byte| byte == b'.')
}

/// Adds each row to its parent, and puts them in depth-first order.
///
/// `parents` has the position of each row's parent, which is before its own. The root is first.
pub(crate) fn sum_and_sort(mut rows: Vec<Row>, parents: &[usize]) -> Vec<Row> {
    add_children_to_parents(&mut rows, parents);
    let mut positions = depth_first_positions(&rows, parents);
    // Each swap puts one row where it belongs.
    for here in 0..rows.len() {
        while positions[here] != here {
            let there = positions[here];
            rows.swap(here, there);
            positions.swap(here, there);
        }
    }
    rows
}

/// Sets each row's totals, and its depth.
fn add_children_to_parents(rows: &mut [Row], parents: &[usize]) {
    for position in 0..rows.len() {
        let depth = if position == 0 { 0 } else { rows[parents[position]].depth + 1 };
        let row = &mut rows[position];
        (row.flops, row.parameters, row.depth) = (row.own, row.own_parameters, depth);
        row.measures.iter_mut().for_each(|measures| measures.reset_to_own());
    }
    for child in (1..rows.len()).rev() {
        let [parent, child] = rows.get_disjoint_mut([parents[child], child]).expect("a parent comes before its child");
        parent.flops += child.flops;
        parent.parameters += child.parameters;
        if let (Some(sum), Some(measures)) = (&mut parent.measures, &child.measures) {
            sum.add_child(measures);
        }
    }
}

/// Where each row goes. Siblings are in the order in which they first ran, and then by name.
fn depth_first_positions(rows: &[Row], parents: &[usize]) -> Vec<usize> {
    let mut subtree_sizes = vec![1; rows.len()];
    for child in (1..rows.len()).rev() {
        subtree_sizes[parents[child]] += subtree_sizes[child];
    }
    let mut children: Vec<_> = (1..rows.len()).collect();
    let parent_and_order = |child: usize| (parents[child], rows[child].order.unwrap_or(u32::MAX));
    children.sort_unstable_by(|&a, &b| {
        parent_and_order(a).cmp(&parent_and_order(b)).then_with(|| name_order(rows[a].name(), rows[b].name()))
    });

    // A row's position is known before its children's are, since they are sorted by parent.
    let mut positions = vec![0; rows.len()];
    let mut next_child_positions = vec![1; rows.len()];
    for child in children {
        positions[child] = next_child_positions[parents[child]];
        next_child_positions[parents[child]] += subtree_sizes[child];
        next_child_positions[child] = positions[child] + 1;
    }
    positions
}
