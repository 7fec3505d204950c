//! The counting logic of [tch-flops](https://docs.rs/tch-flops), with no libtorch.
//!
//! A front end tells a [`Count`] what runs. Each operator call is priced, placed in a row and summed, in that order.
//!
//! ```
//! use tch_flops_core::{Context, Count, NodeId, ObservedCall, Operator, Schema, Value};
//! use tch_flops_report::{Dtype, build};
//!
//! let mm = Operator::leak(Schema::new("aten::mm", "", ["self", "mat2"]));
//! let now = Context::forward(NodeId { thread: 1, number: 0 });
//! let count = Count::new(Default::default(), None, now, build::caller());
//!
//! count.open_scope("attn", build::caller(), now);
//! let arguments = [Value::dense(&[4, 8], Dtype::Fp32), Value::dense(&[8, 16], Dtype::Fp32)];
//! count.record_call(ObservedCall::new(mm, &arguments, &[], now));
//! count.close_scope(now);
//!
//! let report = count.finish(&[])?;
//! assert_eq!(report.get("attn").map(|row| row.flops().forward), Some(2 * 4 * 8 * 16));
//! # Ok::<(), tch_flops_report::Error>(())
//! ```
//!
//! This crate is for the other crates of tch-flops, and may change in any release.

#![forbid(unsafe_code)]

// Each group imports only from the groups above it.
mod call;
mod context;
mod panic_message;
mod repeat;
mod tensor_spec;
mod tree;

mod formula;
pub mod shapes;
mod weight_origin;

mod observed;
mod weight_names;

mod origin_rule;

mod callback;
mod place;
mod pricing;

mod settings;
mod sum;

mod price;
mod start;

mod masks;
mod measure;
mod waiting;

mod event;

mod buffers;
mod last_count;
mod state;

mod problems;

mod lazy_state;

mod recorder;

mod count;

pub use call::{Call, Layout, Part, Schema, Share, TensorInfo, Value};
pub use callback::{OperatorEvent, running_callback};
pub use context::{Context, NodeId};
pub use count::Count;
pub use formula::{BoundFormula, Class, Cost, MaskArgument, Tf32};
pub use masks::{MaskCount, MaskReading};
pub use measure::{
    Access, AnyOperator, DeviceName, DeviceTimer, Duration, MeasuredCall, ModuleEvent, StorageChange, StorageId,
    StorageNames, TensorUse,
};
pub use observed::{CallValues, ObservedCall, Operator, UsedWeights};
pub use origin_rule::{Combination, InputTensor};
pub use panic_message::panic_message;
pub use place::{NodeLifetime, ReplayLog};
pub use settings::Settings;
pub use tensor_spec::{DtypeName, TensorSpec};
pub use tree::parts as path_parts;
pub use weight_names::{NameClash, NameSource, ParameterRule, SignOfUse, WeightNames, owner_path, weight_hash};
pub use weight_origin::WeightOrigin;
