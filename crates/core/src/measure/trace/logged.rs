//! What a step's log holds. It is plain data that is quick to append.

use std::sync::Arc;

use tch_flops_report::build::trace::{Checkpointer, Hazard};

use crate::context::NodeId;
use crate::measure::call::{Access, StorageId};
use crate::measure::operator::AnyOperator;
use crate::measure::storage::Role;

/// What a front end tells a count of a module that a plan could checkpoint, in forward.
#[derive(Clone, Debug, PartialEq, Hash)]
pub enum ModuleEvent {
    /// A call has begun.
    Began {
        /// What a plan is to call it. With none it is named after its weights' rows, and with `""` it is never chosen.
        name: Option<Arc<str>>,
        /// What would checkpoint it.
        checkpointer: Checkpointer,
        /// Whether it is a norm whose running statistics a recompute would leave as they are.
        restores_statistics: bool,
    },
    /// The innermost call has ended. It must not run twice if there is a hazard.
    Ended(Option<Hazard>),
    /// The outermost module has returned these storages.
    ModelReturned(Vec<StorageId>),
}

/// A call that is no view.
pub(super) struct LoggedCall {
    pub operator: &'static AnyOperator,
    pub next_node: NodeId,
    pub running_node: Option<NodeId>,
    pub bytes_moved: u64,
    /// How many of the log's tensors, and how many of its levels, are this call's.
    pub tensors: u32,
    pub devices: u8,
    pub has_made_nodes: bool,
    pub is_recompute: bool,
    pub is_grad_enabled: bool,
}

#[derive(Clone, Copy)]
pub(super) struct LoggedTensor {
    pub storage: StorageId,
    pub storage_bytes: u64,
    /// For a result, its device's position in the ledger.
    pub device: u8,
    pub access: Access,
    pub is_trainable_leaf: bool,
}

impl LoggedTensor {
    pub fn is_argument(&self) -> bool {
        self.access.is_of_an_argument()
    }
}

/// What happened between two calls.
pub(super) enum Note {
    /// The next call has so many forward FLOPs.
    Flops(u64),
    Module(ModuleEvent),
    Storage(StorageEnd),
}

/// The end of a storage at one size.
pub(super) struct StorageEnd {
    pub storage: StorageId,
    pub device: usize,
    pub bytes: u64,
    pub role: Role,
    pub cause: Cause,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Cause {
    Freed,
    Resized,
    EndOfCount,
}

#[derive(Default)]
pub(super) struct Logged {
    pub calls: Vec<LoggedCall>,
    pub tensors: Vec<LoggedTensor>,
    /// After each call, each device's live bytes above those at the start.
    pub levels: Vec<i64>,
    /// Each with the number of calls before it.
    pub notes: Vec<(usize, Note)>,
}
