//! Makes a report from each row's own figures.

use std::sync::Arc;

use super::measures::MeasuredFigures;
use crate::dtype::Dtype;
use crate::flops::{Causal, Flops};
use crate::location::Location;
use crate::measures::{DeviceMemory, Memory};
use crate::optimizer::OptimizerSums;
use crate::problem::{Problem, ProblemKind};
use crate::report::{Report, Uncounted};
use crate::row::{OperatorCost, Parameters, Row, parent_path, sum_and_sort};
use crate::weight_sets::WeightSets;

/// All calls of one operator in one row, in one dtype. It becomes an [`OperatorCost`].
#[derive(Clone, Debug)]
pub struct OperatorFigures {
    /// Such as `aten::mm`.
    pub operator: Arc<str>,
    /// What it computed in.
    pub dtype: Dtype,
    /// Whether its row is a guess.
    pub inferred: bool,
    /// In all phases.
    pub calls: u64,
    /// In the forward phase.
    pub forward_calls: u64,
    /// Of all its calls.
    pub flops: Flops,
    /// When it first ran, among its row's operators and children.
    pub order: u32,
}

/// One module's own figures, without its children's. It becomes a [`Row`]. The default is a root with no work.
#[derive(Clone, Debug, Default)]
pub struct RowFigures {
    /// The dotted path: at most [`MAX_DEPTH`](super::MAX_DEPTH) names, none of them empty.
    pub path: Arc<str>,
    /// When it first ran, among its parent's operators and children. `None` if it never did.
    pub order: Option<u32>,
    /// See [`Row::calls`].
    pub calls: u64,
    /// The weights that it holds itself.
    pub parameters: Parameters,
    /// The work that it did itself.
    pub operators: Vec<OperatorFigures>,
    /// See [`Row::is_tied_embedding`].
    pub is_tied_embedding: bool,
    /// `None` unless time or memory was measured.
    pub measured: Option<Box<MeasuredFigures>>,
}

/// Takes rows with each parent before its children. [`finish`](Self::finish) adds them up and puts them in order.
#[derive(Clone, Debug, Default)]
pub struct ReportBuilder {
    rows: Vec<Row>,
    /// The position of each row's parent.
    parents: Vec<usize>,
    uncounted: Vec<Uncounted>,
    weight_sets: WeightSets,
    wall_nanoseconds: Option<u64>,
    memory: Option<Memory>,
    optimizer: OptimizerSums,
}

impl ReportBuilder {
    /// The position of the root, which is added first and is its own parent.
    pub const ROOT: usize = 0;

    /// A builder with room for this many rows.
    pub fn with_capacity(rows: usize) -> Self {
        Self { rows: Vec::with_capacity(rows), parents: Vec::with_capacity(rows), ..Self::default() }
    }

    /// Adds a row under the one at the position `parent`, and gives its own position. Add each path once.
    ///
    /// # Panics
    /// The row at `parent` does not have the path above this row's, or the first row is not the root.
    pub fn add_row(&mut self, parent: usize, figures: RowFigures) -> usize {
        let RowFigures { path, order, calls, parameters, operators, is_tied_embedding, measured } = figures;
        let given_parent = (!self.rows.is_empty()).then(|| self.rows[parent].path());
        assert_eq!(given_parent, parent_path(&path), "row `{path}` was given the wrong parent");

        let operators = operators.into_iter().map(operator_cost).collect();
        let mut row = Row::new(path, order, calls, parameters, operators);
        row.tied_embedding = is_tied_embedding;
        row.measures = measured.map(|figures| Box::new((*figures).into()));
        self.rows.push(row);
        self.parents.push(parent);
        self.rows.len() - 1
    }

    /// Lists the calls of a heavy operator with no formula, in the row whose path is `module`.
    pub fn add_uncounted(&mut self, operator: Arc<str>, module: Arc<str>, calls: u64) {
        self.uncounted.push(Uncounted { operator, module, calls });
    }

    /// Says which weights the rows' parameters are, so that a merge counts each once.
    pub fn set_weight_sets(&mut self, weight_sets: WeightSets) {
        self.weight_sets = weight_sets;
    }

    /// Give this if the rows have time.
    pub fn set_wall_nanoseconds(&mut self, nanoseconds: u64) {
        self.wall_nanoseconds = Some(nanoseconds);
    }

    /// Give this if the rows have activations.
    pub fn set_memory(&mut self, devices: Vec<DeviceMemory>) {
        self.memory = Some(Memory::new(devices));
    }

    /// Gives it the work of the optimiser's steps.
    pub fn set_optimizer(&mut self, sums: OptimizerSums) {
        self.optimizer = sums;
    }

    /// The report. If no row was added, it has a root with no work.
    pub fn finish(mut self, causal: Causal, is_dry_run: bool) -> Report {
        if self.rows.is_empty() {
            self.rows.push(Row::empty_root());
            self.parents.push(Self::ROOT);
        }
        let rows = sum_and_sort(self.rows, &self.parents);
        let mut report = Report::new(rows, self.uncounted, self.weight_sets, causal, is_dry_run);
        (report.wall_nanoseconds, report.memory) = (self.wall_nanoseconds, self.memory);
        report.set_optimizer(&self.optimizer);
        report
    }
}

fn operator_cost(figures: OperatorFigures) -> OperatorCost {
    let OperatorFigures { operator, dtype, inferred, calls, forward_calls, flops, order } = figures;
    OperatorCost { operator, dtype, inferred, calls, forward_calls, flops, order }
}

/// Adds a problem to a report. The message gives the fact and the fix.
pub fn add_problem(report: &mut Report, kind: ProblemKind, message: String, at: Option<Location>) {
    report.add_problem(Problem::new(kind, message, at));
}

/// For a front end that ran the model on shapes alone by its own means.
pub fn mark_as_dry_run(report: &mut Report) {
    report.is_dry_run = true;
}

/// The report with other paths, each as deep as before. Rows that come to have one path are added up.
pub fn with_paths(report: &Report, new_path: impl Fn(&str) -> String) -> Report {
    let mut renamed = report.clone();
    Arc::make_mut(&mut renamed.rows).iter_mut().for_each(|row| row.path = new_path(&row.path).into());
    renamed.uncounted.iter_mut().for_each(|entry| entry.module = new_path(&entry.module).into());
    renamed.to_depth(usize::MAX)
}
