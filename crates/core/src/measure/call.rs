//! What the observer knows of one measured call.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use super::operator::{AnyOperator, Traffic};
use crate::context::Context;
use crate::weight_origin::WeightOrigin;

/// What a call did with a tensor.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Access {
    /// It is the first argument, and is only read.
    ReadFirst,
    /// It is another argument that is only read.
    Read,
    /// It is an argument that is written in place.
    Written,
    /// It is a result.
    Returned,
    /// It was made inside the call, and neither returned nor freed.
    LeftAlive,
}

impl Access {
    pub(super) fn is_of_an_argument(self) -> bool {
        !matches!(self, Self::Returned | Self::LeftAlive)
    }

    pub(super) fn is_of_an_output(self) -> bool {
        matches!(self, Self::Written | Self::Returned)
    }
}

/// Such as `cuda:0`.
#[derive(Debug)]
pub struct DeviceName(pub String);

/// A front end seldom makes one name twice, so the text is seldom read.
impl PartialEq for DeviceName {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other) || self.0 == other.0
    }
}

/// It hashes the address. Two copies of one name then differ, which can end a repeat but change no figure.
impl Hash for DeviceName {
    #[inline]
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        std::ptr::hash(self, hasher);
    }
}

/// The same for all views of one storage. It goes to no other until the count has heard that this one is freed.
///
/// Unlike addresses, ids are the same in each step of a loop.
pub type StorageId = u32;

/// One tensor of a call.
#[derive(Clone, Copy, Debug, Hash)]
pub struct TensorUse {
    /// Where the count does not follow memory, it need only tell the call's own storages apart.
    pub storage: StorageId,
    /// Of the whole storage.
    pub storage_bytes: u64,
    /// Of the tensor's own elements.
    pub bytes: u64,
    /// Where its storage is.
    pub device: &'static DeviceName,
    /// What the call did with it.
    pub access: Access,
    /// Whether it is a leaf that requires a gradient, or a view of one.
    pub is_trainable_leaf: bool,
    /// The named weight that it is, or was computed from.
    pub weight: Option<WeightOrigin>,
}

/// A storage that has been freed or resized.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StorageChange {
    /// Which.
    pub storage: StorageId,
    /// `None` if it has been freed.
    pub bytes: Option<u64>,
}

/// What storages are for, as a front end knows it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct StorageNames {
    /// If it knows the model's parameters, no other storage is taken for one.
    pub parameters: Option<Vec<StorageId>>,
    /// Of every optimiser that it knows.
    pub optimizer_state: Vec<StorageId>,
}

/// Times one call on a device that runs behind the host.
pub trait DeviceTimer: Send + Sync {
    /// Whether the time can be read with no wait.
    fn has_finished(&self) -> bool;

    /// The time. It waits for the device if it must.
    ///
    /// # Errors
    /// What the device said.
    fn nanoseconds(&self) -> Result<u64, String>;
}

/// How long a call took.
#[derive(Clone)]
pub enum Duration {
    /// In nanoseconds.
    OnHost(u64),
    /// It is not known yet.
    OnDevice(Arc<dyn DeviceTimer>),
    /// Its tensors have no data, so its time means nothing.
    OnShapesAlone,
}

impl Duration {
    /// In nanoseconds, and 0 for a call that the host did not time.
    #[inline]
    pub(crate) fn on_host(&self) -> u64 {
        if let Self::OnHost(nanoseconds) = *self { nanoseconds } else { 0 }
    }
}

/// A call of any operator.
pub struct MeasuredCall<'a> {
    /// What ran.
    pub operator: &'static AnyOperator,
    /// The thread that ran it, after the call.
    pub context: Context,
    /// The number of the first autograd node that it made, if it made any.
    pub first_node: u64,
    /// How long it took.
    pub duration: &'a Duration,
    /// Its arguments, and then its results. If the operator [only views](AnyOperator::only_views), their weights alone
    /// are read.
    pub tensors: &'a [TensorUse],
    /// Whether autograd was recording.
    pub is_grad_enabled: bool,
}

impl MeasuredCall<'_> {
    /// The least that the call had to read and write. Caches and a kernel's own passes are not modelled.
    #[inline]
    pub(super) fn bytes_moved(&self) -> u64 {
        if !self.operator.moves_bytes() {
            return 0;
        }
        let [mut first, mut others, mut written, mut returned] = [0u64; 4];
        for tensor in self.tensors {
            let sum = match tensor.access {
                Access::ReadFirst => &mut first,
                Access::Read => &mut others,
                Access::Written => &mut written,
                Access::Returned if !self.written().any(|argument| argument.storage == tensor.storage) => &mut returned,
                Access::Returned | Access::LeftAlive => continue,
            };
            *sum = sum.saturating_add(tensor.bytes);
        }
        // An `out=` argument is only written. It is told from an argument in place by the first being only read.
        let read_in_place = if first == 0 { written } else { 0 };
        let parts = match self.operator.traffic {
            Traffic::ReadsNoArgument => [0, 0, 0, returned],
            Traffic::Overwrites => [0, others, written, returned],
            Traffic::Gathers => [first.min(returned.max(written)), others, written, returned],
            Traffic::Scatters => [0, others, written.min(others), returned],
            _ => [first.saturating_add(read_in_place), others, written, returned],
        };
        parts.into_iter().fold(0, u64::saturating_add)
    }

    fn written(&self) -> impl Iterator<Item = &TensorUse> {
        self.tensors.iter().filter(|tensor| tensor.access == Access::Written)
    }

    /// The first named weight that it reads, or a product's last, which is the one that gets its FLOPs.
    ///
    /// A call that writes in place names no row, since an optimiser's do that.
    #[inline]
    pub(super) fn weight(&self) -> Option<WeightOrigin> {
        let weights = self.tensors.iter().filter_map(|tensor| tensor.weight);
        let weight = match self.operator.is_plain_product {
            true => WeightOrigin::surest(weights.rev()),
            false => WeightOrigin::surest(weights),
        }?;
        self.written().next().is_none().then_some(weight)
    }
}
