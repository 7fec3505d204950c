//! How the other crates of tch-flops make reports and errors.
//!
//! These are functions and types of their own, so that the types which `tch_flops` re-exports gain no method. They may
//! change in any release: depend on an exact version.
//!
//! ```
//! use tch_flops_report::build::{self, OperatorFigures, ReportBuilder, RowFigures};
//! use tch_flops_report::{Causal, Dtype, Phase};
//!
//! let matmul = OperatorFigures {
//!     operator: "aten::mm".into(),
//!     dtype: Dtype::Fp32,
//!     inferred: false,
//!     calls: 1,
//!     forward_calls: 1,
//!     flops: build::flops_in(Phase::Forward, 4096),
//!     order: 0,
//! };
//! let mut builder = ReportBuilder::default();
//! let root = builder.add_row(ReportBuilder::ROOT, RowFigures { order: Some(0), ..RowFigures::default() });
//! let fc = RowFigures { path: "fc".into(), order: Some(0), operators: vec![matmul], ..RowFigures::default() };
//! builder.add_row(root, fc);
//! assert_eq!(builder.finish(Causal::Full, false).total().forward, 4096);
//! ```

mod errors;
mod measures;
mod reports;
mod times;
mod values;

pub use errors::{
    Fault, dry_run_error, duplicate_path_error, invalid_error, libtorch_error, model_error, unknown_operator_error,
};
pub use measures::{MeasuredFigures, MeasuredOperatorFigures, device_memory, memory_point, peak_place, set_trace};
pub use reports::{OperatorFigures, ReportBuilder, RowFigures, add_problem, mark_as_dry_run, with_paths};
pub use times::{OperatorPosition, operator_position, replace_trace, set_times};
pub use values::{caller, flops_in, location, overflowed, parameters};

pub use crate::measures::{Nanoseconds, trace};
pub use crate::optimizer::{OPTIMIZER_ROW, OptimizerSums};
pub use crate::report::MAX_DEPTH;
pub use crate::weight_sets::WeightSets;
