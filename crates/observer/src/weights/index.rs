//! Where a counter's named weights are in memory. Built once, and shared by its counts.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};
use tch_flops_report::{Parameters, build};

use super::lookalike::Lookalike;
use crate::ffi::{Memory, Slice};
use crate::functions::cpp;
use crate::tensor::{TensorRef, WeakTensor};

/// What a named weight is recognised by.
#[derive(Debug)]
pub struct Identity(Evidence);

#[derive(Debug)]
enum Evidence {
    Itself(WeakTensor),
    Values(Lookalike),
}

impl Identity {
    /// The tensor itself, held weakly. `None` if it is undefined or nested.
    pub fn of(tensor: TensorRef<'_>) -> Option<Self> {
        tensor.weak().filter(|weak| weak.address() != 0).map(|weak| Self(Evidence::Itself(weak)))
    }

    /// Any tensor with this one's shape and values. `None` if those cannot be read.
    pub fn like(tensor: TensorRef<'_>) -> Option<Self> {
        Lookalike::of(tensor).map(|lookalike| Self(Evidence::Values(lookalike)))
    }

    pub(crate) fn address(&self) -> Option<usize> {
        if let Evidence::Itself(tensor) = &self.0 { Some(tensor.address()) } else { None }
    }

    /// Gives how many tensors share its storage.
    fn mark(&self) -> usize {
        if let Evidence::Itself(tensor) = &self.0 { tensor.mark() } else { 0 }
    }

    fn memory(&self) -> Option<Memory> {
        if let Evidence::Itself(tensor) = &self.0 { Some(tensor.memory()) } else { None }
    }
}

#[derive(Debug)]
pub(crate) struct WeightIndex {
    identities: Vec<Arc<Identity>>,
    by_address: FxHashMap<usize, u32>,
    lookalikes_by_shape: FxHashMap<Vec<i64>, Vec<u32>>,
    /// As they were when a count last started.
    storages: Mutex<Option<Arc<Storages>>>,
}

/// Where each weight's data was at one moment.
#[derive(Debug)]
pub(super) struct Storages {
    /// All zeros for a lookalike, and for a tensor that is gone.
    memory: Vec<Memory>,
    /// The size of each weight.
    pub parameters: Vec<Parameters>,
    /// Several weights may share a storage, as cuDNN packs an RNN's. Each has its offset, by which they are sorted.
    by_storage: FxHashMap<usize, Vec<(u64, u32)>>,
    /// Whether the model may compute with views that were taken before the weights were marked. It is set if there
    /// were any then, and cleared by the first count in which none was computed with.
    pub may_have_older_views: AtomicBool,
}

impl WeightIndex {
    pub fn new(identities: Vec<Arc<Identity>>) -> Self {
        let (mut by_address, mut lookalikes_by_shape) = (FxHashMap::default(), FxHashMap::<_, Vec<_>>::default());
        for (weight, identity) in (0..).zip(&identities) {
            match &identity.0 {
                Evidence::Itself(tensor) => _ = by_address.insert(tensor.address(), weight),
                Evidence::Values(like) => lookalikes_by_shape.entry(like.shape.clone()).or_default().push(weight),
            }
        }
        Self { identities, by_address, lookalikes_by_shape, storages: Mutex::default() }
    }

    /// The last step's gradients take memory until they are freed, which takes no operator.
    pub fn show_gradients(&self) {
        WeakTensor::show_gradients(self.identities.iter().filter_map(|identity| match &identity.0 {
            Evidence::Itself(tensor) => Some(tensor),
            Evidence::Values(_) => None,
        }));
    }

    /// `load` and `set_kind` move a weight's data and take its mark, so this is checked at every start.
    pub(super) fn storages(&self) -> Arc<Storages> {
        let mut last = self.storages.lock();
        // SAFETY: these are of the identities, which hold weak references.
        last.take_if(|storages| !unsafe { (cpp().are_unmoved)(Slice::of(&storages.memory)) });
        let mark_and_list = || {
            let sharers: Vec<_> = self.identities.iter().map(|identity| identity.mark()).collect();
            let memory: Vec<_> = self.identities.iter().map(|identity| identity.memory().unwrap_or_default()).collect();
            Arc::new(Storages::of(self.parameters(&memory), memory, &sharers))
        };
        last.get_or_insert_with(mark_and_list).clone()
    }

    /// Where a weight's data is now. `None` for a lookalike.
    pub(super) fn memory(&self, weight: u32) -> Option<Memory> {
        self.identities[weight as usize].memory()
    }

    #[inline]
    pub(super) fn at_address(&self, tensor: usize) -> Option<u32> {
        self.by_address.get(&tensor).copied()
    }

    /// The weight whose data a tensor starts in.
    #[inline]
    pub(super) fn holding(&self, tensor: &Memory, storages: &Storages) -> Option<u32> {
        let weights = storages.by_storage.get(&tensor.storage)?;
        let (_, weight) = weights[weights.partition_point(|&(begin, _)| begin <= tensor.begin).checked_sub(1)?];
        // The weight may have moved since the count began, and left this address to another tensor.
        let now = self.memory(weight)?;
        (now.storage == tensor.storage && tensor.begin < now.begin + now.bytes).then_some(weight)
    }

    #[inline]
    pub(super) fn has_lookalikes(&self) -> bool {
        !self.lookalikes_by_shape.is_empty()
    }

    /// The one weight that a tensor looks like. Of two, either could be meant, so neither is given.
    pub(super) fn resembled_by(&self, tensor: TensorRef<'_>) -> Option<u32> {
        let candidates = self.lookalikes_by_shape.get(&tensor.shape())?;
        let seen = Lookalike::of(tensor)?;
        let resembles = |&weight: &u32| matches!(&self.identities[weight as usize].0, Evidence::Values(like) if like.resembles(&seen));
        let [weight] = candidates.iter().copied().filter(resembles).collect::<Vec<_>>()[..] else { return None };
        Some(weight)
    }

    /// The size of each weight. A lookalike counts as frozen.
    fn parameters(&self, memory: &[Memory]) -> Vec<Parameters> {
        let of_weight = |(identity, memory): (&Arc<Identity>, &Memory)| match &identity.0 {
            Evidence::Values(like) => build::parameters(like.shape.iter().product::<i64>() as u64, false),
            Evidence::Itself(_) => build::parameters(memory.elements, memory.requires_grad),
        };
        self.identities.iter().zip(memory).map(of_weight).collect()
    }
}

impl Storages {
    /// `sharers` has, for each weight, how many tensors share its storage.
    fn of(parameters: Vec<Parameters>, memory: Vec<Memory>, sharers: &[usize]) -> Self {
        let mut by_storage = FxHashMap::<_, Vec<_>>::default();
        for (weight, memory) in (0..).zip(&memory).filter(|(_, memory)| memory.storage != 0) {
            by_storage.entry(memory.storage).or_default().push((memory.begin, weight));
        }
        by_storage.values_mut().for_each(|weights| weights.sort_unstable());
        Self { may_have_older_views: has_unmarked_sharers(&memory, sharers).into(), memory, parameters, by_storage }
    }
}

/// Whether any tensor shares a weight's storage, apart from the weights and the tensors that they are views of.
fn has_unmarked_sharers(memory: &[Memory], sharers: &[usize]) -> bool {
    let (mut sharers_by_storage, mut marked) = (FxHashMap::default(), FxHashSet::default());
    for (memory, &sharers) in memory.iter().zip(sharers).filter(|(memory, _)| memory.storage != 0) {
        sharers_by_storage.insert(memory.storage, sharers);
        marked.extend([memory.tensor, memory.base]);
    }
    sharers_by_storage.values().sum::<usize>() > marked.len()
}
