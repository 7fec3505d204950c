//! Records the step that a plan is made from: what each operator of forward made and read, and what backward needed.
//!
//! A count only appends to a `log`. The trace is worked out from that by a `replay`, when a plan or a file first needs it.
//!
//! Autograd does not say what it saves. A tensor is known to be saved by an operator when that one's backward reads it.

// Each group imports only from the groups above it.
mod entries;
mod logged;

mod blocks;
mod wrappers;

mod modules;

mod replay;

mod finish;

mod log;

pub(super) use finish::FinishedLog;
pub(super) use log::{StepLog, is_logged};
pub use logged::ModuleEvent;
