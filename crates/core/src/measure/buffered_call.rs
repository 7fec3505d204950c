//! What a count keeps of a measured call. It borrows nothing, and is small enough to lie in its thread's buffer.

use smallvec::SmallVec;

use super::call::{Access, DeviceName, Duration, MeasuredCall, StorageId, TensorUse};
use super::operator::AnyOperator;
use crate::context::{Context, NodeId, Renumbering};
use crate::weight_names::WeightNames;
use crate::weight_origin::WeightOrigin;

/// As many as most operators have, with their results.
const FEW_TENSORS: usize = 3;

/// What following memory needs of a [`TensorUse`].
#[derive(Clone, Copy)]
pub(super) struct StorageUse {
    pub storage: StorageId,
    pub storage_bytes: u64,
    pub device: &'static DeviceName,
    pub access: Access,
    pub is_trainable_leaf: bool,
    /// Whether its tensor is a named parameter, or was computed from one.
    pub is_from_a_parameter: bool,
}

#[derive(Clone)]
pub(crate) struct BufferedCall {
    pub(super) operator: &'static AnyOperator,
    pub(super) context: Context,
    pub(super) first_node: u64,
    pub(super) duration: Duration,
    pub(super) is_grad_enabled: bool,
    pub(super) bytes_moved: u64,
    /// The one that names its row.
    pub(super) weight: Option<WeightOrigin>,
    /// Those of its arguments, and then of its results. Empty unless memory is followed through it.
    pub(super) storages: SmallVec<[StorageUse; FEW_TENSORS]>,
}

impl BufferedCall {
    /// It has no storages yet.
    #[inline]
    pub fn new(call: &MeasuredCall<'_>) -> Self {
        let MeasuredCall { operator, context, first_node, is_grad_enabled, .. } = *call;
        let (duration, bytes_moved, weight) = (call.duration.clone(), call.bytes_moved(), call.weight());
        Self {
            operator,
            context,
            first_node,
            duration,
            is_grad_enabled,
            bytes_moved,
            weight,
            storages: SmallVec::new(),
        }
    }

    #[inline]
    pub fn add_storages(&mut self, tensors: &[TensorUse], names: Option<&WeightNames>) {
        for &TensorUse { storage, storage_bytes, device, access, is_trainable_leaf, weight, .. } in tensors {
            let is_from_a_parameter = weight.zip(names).is_some_and(|(origin, names)| names.is_parameter(origin));
            let used = StorageUse { storage, storage_bytes, device, access, is_trainable_leaf, is_from_a_parameter };
            self.storages.push(used);
        }
    }

    #[inline]
    pub fn renumber(&mut self, renumbering: Renumbering) {
        self.first_node = renumbering.number(self.context.next_node.thread, self.first_node);
        self.context = renumbering.context(self.context);
    }

    /// It changes nothing unless the host has timed the call.
    pub fn set_time_on_host(&mut self, nanoseconds: u64) {
        if let Duration::OnHost(own) = &mut self.duration {
            *own = nanoseconds;
        }
    }

    pub fn is_timed_by_a_device(&self) -> bool {
        matches!(self.duration, Duration::OnDevice(_))
    }

    pub(super) fn arguments_and_results(&self) -> (&[StorageUse], &[StorageUse]) {
        self.storages.split_at(self.storages.iter().take_while(|used| used.access.is_of_an_argument()).count())
    }

    /// Whether it adds to a leaf's `grad`.
    pub(super) fn accumulates_a_gradient(&self) -> bool {
        self.context.running_node.is_some_and(NodeId::accumulates_a_gradient)
    }
}
