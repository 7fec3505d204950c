//! Time and memory, for which a count hears of every operator.

// Each group imports only from the groups above it.
mod operator;

mod call;
mod memory_timeline;

mod buffered_call;

mod cold_step;
mod operator_sums;
mod storage;

mod trace;

mod ledger;
mod retiming;

mod measurer;

pub(crate) use buffered_call::BufferedCall;
pub use call::{
    Access, DeviceName, DeviceTimer, Duration, MeasuredCall, StorageChange, StorageId, StorageNames, TensorUse,
};
pub(crate) use measurer::{Measured, Measurer};
pub use operator::AnyOperator;
pub(crate) use retiming::Retiming;
pub use trace::ModuleEvent;
