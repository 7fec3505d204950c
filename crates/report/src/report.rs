//! A finished count, as plain data.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::dtype::Dtype;
use crate::flops::{Causal, Flops};
use crate::measures::{DeviceLimits, Measure, Memory, NANOSECONDS_PER_SECOND};
use crate::optimizer::{OPTIMIZER_ROW, OptimizerCost, OptimizerSums, total_flops};
use crate::problem::Problem;
use crate::row::Row;
use crate::row_index::RowIndex;
use crate::text::natural_order;
use crate::weight_sets::WeightSets;
use crate::whole_number;

/// The most levels that a path may have. No model comes near it, and code that recurses on it fits a thread's stack.
pub const MAX_DEPTH: usize = 512;

/// Calls of a heavy operator that has no formula. Their work is missing from the totals.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Uncounted {
    pub(crate) operator: Arc<str>,
    pub(crate) module: Arc<str>,
    #[serde(deserialize_with = "whole_number::deserialize")]
    pub(crate) calls: u64,
}

impl Uncounted {
    /// Such as `aten::_fft_r2c`.
    pub fn operator(&self) -> &str {
        &self.operator
    }

    /// The path of the row that ran it.
    pub fn module(&self) -> &str {
        &self.module
    }

    /// In all phases.
    pub fn calls(&self) -> u64 {
        self.calls
    }
}

/// What each module cost. `Display` gives the default [`table`](Self::table).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Report {
    /// Depth first, from the root. They never move, since `index` holds their positions. Clones share them.
    pub(crate) rows: Arc<Vec<Row>>,
    pub(crate) uncounted: Vec<Uncounted>,
    pub(crate) problems: Vec<Problem>,
    pub(crate) weight_sets: WeightSets,
    pub(crate) causal: Causal,
    pub(crate) is_dry_run: bool,
    /// From the start of the count to its end, if time was measured.
    pub(crate) wall_nanoseconds: Option<u64>,
    pub(crate) memory: Option<Memory>,
    pub(crate) device_limits: Option<Box<DeviceLimits>>,
    index: RowIndex,
}

impl Report {
    pub(crate) fn new(
        mut rows: Vec<Row>,
        mut uncounted: Vec<Uncounted>,
        weight_sets: WeightSets,
        causal: Causal,
        is_dry_run: bool,
    ) -> Self {
        uncounted.sort_by(|a, b| natural_order(&a.module, &b.module).then_with(|| a.operator.cmp(&b.operator)));
        weight_sets.limit_parameters(&mut rows);
        Self {
            rows: Arc::new(rows),
            uncounted,
            problems: Vec::new(),
            weight_sets,
            causal,
            is_dry_run,
            wall_nanoseconds: None,
            memory: None,
            device_limits: None,
            index: RowIndex::default(),
        }
    }

    pub(crate) fn add_problem(&mut self, problem: Problem) {
        problem.insert_into(&mut self.problems);
    }

    /// The costs go in the row that has their time, where the bounds need them.
    pub(crate) fn set_optimizer(&mut self, sums: &OptimizerSums) {
        let costs = sums.costs();
        if !costs.is_empty() {
            let position = self.optimizer_position();
            Arc::make_mut(&mut self.rows)[position].optimizer_costs = costs;
        }
    }

    fn optimizer_position(&self) -> usize {
        self.rows.iter().position(|row| row.path() == OPTIMIZER_ROW).unwrap_or(0)
    }

    /// The products of the optimiser's steps, such as Muon's. They are in no row's FLOPs, in no total and in no MFU.
    pub fn optimizer_flops(&self) -> u128 {
        total_flops(self.optimizer_operators())
    }

    /// The heavy operators of the optimiser's steps, by name and dtype.
    pub fn optimizer_operators(&self) -> &[OptimizerCost] {
        &self.rows[self.optimizer_position()].optimizer_costs
    }

    /// The whole count of the model: the root's figures.
    pub fn total(&self) -> Flops {
        self.rows[0].flops()
    }

    /// The row with that dotted path. The root's is `""`.
    pub fn get(&self, path: &str) -> Option<&Row> {
        Some(&self.rows[self.position(path)?])
    }

    pub(crate) fn position(&self, path: &str) -> Option<usize> {
        self.index.position(&self.rows, path)
    }

    /// The row with that path, and all that are under it.
    pub(crate) fn subtree(&self, path: &str) -> Option<&[Row]> {
        let rows = &self.rows[self.position(path)?..];
        let descendants = rows[1..].iter().take_while(|row| row.depth > rows[0].depth).count();
        Some(&rows[..=descendants])
    }

    /// Every row, each followed by all that is under it. Siblings are in the order in which they first ran.
    pub fn rows(&self) -> &[Row] {
        &self.rows
    }

    /// Heavy work that is missing from the totals.
    pub fn uncounted(&self) -> &[Uncounted] {
        &self.uncounted
    }

    /// What is worth knowing before the figures are used.
    pub fn problems(&self) -> &[Problem] {
        &self.problems
    }

    /// How causal attention was charged.
    pub fn causal(&self) -> Causal {
        self.causal
    }

    /// Whether the count was made on shapes alone, in a `dry_run`.
    pub fn is_dry_run(&self) -> bool {
        self.is_dry_run
    }

    /// Whether its rows have this figure.
    pub fn has_measure(&self, measure: Measure) -> bool {
        let root = &self.rows[0];
        match measure {
            Measure::Flops => true,
            Measure::Time => root.seconds().is_some(),
            Measure::BytesMoved => root.bytes_moved().is_some(),
            Measure::Memory => root.activation_bytes().is_some(),
        }
    }

    /// From the start of the count until its devices had finished. `None` unless time was measured.
    pub fn wall_seconds(&self) -> Option<f64> {
        Some(self.wall_nanoseconds? as f64 / NANOSECONDS_PER_SECOND)
    }

    /// What the operators leave of the wall time: data loading, the interpreter, autograd's engine, an idle GPU.
    ///
    /// It is 0 if operators overlapped, on several devices or streams, by more than that.
    pub fn seconds_outside_operators(&self) -> Option<f64> {
        Some((self.wall_seconds()? - self.rows[0].seconds()?.total()).max(0.))
    }

    /// `None` unless memory was measured.
    pub fn memory(&self) -> Option<&Memory> {
        self.memory.as_ref()
    }

    /// What [`with_peak`](Self::with_peak) gave it, or a meter with a peak if the step was timed.
    pub fn device_limits(&self) -> Option<&DeviceLimits> {
        self.device_limits.as_deref()
    }

    /// The total, by compute dtype.
    pub fn by_dtype(&self) -> BTreeMap<Dtype, Flops> {
        let mut sums = BTreeMap::<_, Flops>::new();
        for operator in self.rows.iter().flat_map(Row::operators) {
            *sums.entry(operator.dtype).or_default() += operator.flops;
        }
        sums
    }

    /// Sentences that say what the figures mean.
    pub(crate) fn convention(&self) -> String {
        let causal = if self.causal == Causal::Unmasked { " Causal attention: unmasked part only." } else { "" };
        let dry_run = if self.is_dry_run { " Dry run, on shapes alone." } else { "" };
        format!("1 multiply-add = 2 FLOPs. Matmul, convolution, attention and RNN work only.{causal}{dry_run}")
    }
}
