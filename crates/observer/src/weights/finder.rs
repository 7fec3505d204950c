//! Recognises named weights in one count: as themselves, as views, and in the tensors that are computed from them.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use smallvec::SmallVec;
use tch_flops_core::{Combination, InputTensor, NodeId, SignOfUse, WeightNames, WeightOrigin};
use tch_flops_report::Parameters;

use super::computed::ComputedWeights;
use super::index::{Storages, WeightIndex};
use crate::ffi::Memory;
use crate::tensor::{TensorRef, WeakStorage};
use crate::thread::hidden;

/// More than any layer computes one weight from.
const MOST_LEAVES: usize = 16;

/// As many as most operators read.
type Inputs = SmallVec<[InputTensor; 4]>;

/// No node comes after this, since no thread has that number.
const NO_START: NodeId = NodeId { thread: u64::MAX, number: 0 };

/// What a product with no named weight had in a weight's place.
enum UnnamedOperand {
    /// It has no graph. If it outlasts the count, it may have been computed from a weight before.
    Constant(WeakStorage),
    /// Its graph leads to named weights, by way of work that the count did not see.
    FromWeights,
    Other,
}

pub(crate) struct WeightFinder {
    names: Arc<WeightNames>,
    index: Arc<WeightIndex>,
    storages: Arc<Storages>,
    /// Where the weights were last found, once work that the count did not see has moved one.
    later_storages: OnceLock<Mutex<Arc<Storages>>>,
    computed: ComputedWeights,
    /// The first autograd node of the count. What came before it was not followed.
    start: NodeId,
    /// Whether every operator is followed, since views of the weights may have no mark.
    looks_for_older_views: bool,
    has_seen_an_older_view: AtomicBool,
    /// Whether an operator that is not counted has read a named weight.
    has_seen_a_use: AtomicBool,
    /// That of the first such product.
    unnamed_operand: OnceLock<UnnamedOperand>,
}

impl WeightFinder {
    pub fn new(names: Arc<WeightNames>, index: Arc<WeightIndex>, start: NodeId) -> Self {
        let storages = index.storages();
        Self {
            names,
            looks_for_older_views: storages.may_have_older_views.load(Ordering::Relaxed),
            has_seen_an_older_view: false.into(),
            storages,
            later_storages: OnceLock::new(),
            index,
            computed: ComputedWeights::default(),
            start,
            has_seen_a_use: false.into(),
            unnamed_operand: OnceLock::new(),
        }
    }

    pub fn looks_for_older_views(&self) -> bool {
        self.looks_for_older_views
    }

    /// The weight that `tensor` is, or was computed from.
    #[inline]
    pub fn find(&self, tensor: TensorRef<'_>) -> Option<WeightOrigin> {
        self.index.at_address(tensor.address()).map(WeightOrigin::itself).or_else(|| self.find_other(tensor))
    }

    /// As [`find`](Self::find), for callers that ask of every operator's arguments. It passes over a weight that was
    /// computed before the count, until a product has used it.
    #[inline]
    pub fn find_quickly(&self, tensor: TensorRef<'_>, is_marked: bool) -> Option<WeightOrigin> {
        let may_be_one = is_marked || self.looks_for_older_views || self.index.has_lookalikes();
        if may_be_one { self.find(tensor) } else { self.index.at_address(tensor.address()).map(WeightOrigin::itself) }
    }

    /// As [`find`](Self::find), for a tensor that an operator which is not counted has read.
    pub fn find_in_use(&self, tensor: TensorRef<'_>) -> Option<WeightOrigin> {
        self.find(tensor).inspect(|_| self.note_use())
    }

    /// Whether the tensor has been found to be a copy of a weight, or to be computed from one.
    pub fn is_computed(&self, tensor: TensorRef<'_>) -> bool {
        self.computed.has_any() && self.computed.get(tensor.memory().storage).is_some()
    }

    /// Takes note that `to` now holds a cast or a copy of `from`.
    pub fn record_copy(&self, from: TensorRef<'_>, to: TensorRef<'_>) {
        let origin = self.trace(from, &from.memory());
        if origin.is_some() {
            self.note_use();
            // A dry run computes with a copy of each real tensor, where a real run would compute with the view.
            self.note_if_older_view(from);
        }
        if origin.is_some() || self.computed.has_any() {
            // A weight written into a corner of a larger buffer does not make the buffer a weight.
            let target = to.memory();
            self.set_origin(to, origin.filter(|_| target.bytes == target.storage_bytes));
        }
    }

    /// Takes note that `target` is about to get the storage of `data`, as in `set_kind` and `load`.
    pub fn record_new_data(&self, target: TensorRef<'_>, data: TensorRef<'_>) {
        if let Some(weight) = self.index.at_address(target.address()) {
            let memory = data.memory();
            data.mark();
            self.set_origin(data, (memory.bytes == memory.storage_bytes).then_some(WeightOrigin::itself(weight)));
        }
    }

    /// Finds the weights again after work that the count did not see, which may have given them new data.
    pub fn find_moved_weights(&self) {
        let now = self.index.storages();
        if !Arc::ptr_eq(&now, &self.storages) {
            *self.later_storages.get_or_init(|| Mutex::new(now.clone())).lock() = now.clone();
        }
    }

    /// Takes note of an operator that has no formula. `changed` are the inputs that it wrote in place.
    pub fn record_operator(
        &self,
        combination: Combination,
        inputs: &[TensorRef<'_>],
        changed: &[TensorRef<'_>],
        results: &[TensorRef<'_>],
    ) {
        let described: Inputs = inputs.iter().map(|&input| self.describe(input)).collect();
        // An optimiser writes in place, and is no part of the model.
        if changed.is_empty() && described.iter().any(|input| input.origin.is_some()) {
            self.note_use();
        }
        for (&input, _) in inputs.iter().zip(&described).filter(|(_, described)| described.origin.is_some()) {
            self.note_if_older_view(input);
        }
        for &target in changed {
            self.set_origin(target, self.names.origin_after_write(combination, &self.describe(target), &described));
        }
        for &result in results {
            let Memory { storage, elements, .. } = result.memory();
            if inputs.iter().all(|input| input.memory().storage != storage) {
                self.set_origin(result, self.names.origin_of_result(combination, &described, elements));
            }
        }
    }

    /// If it does not, only a product of marked tensors needs [`record_product`](Self::record_product).
    #[inline]
    pub fn follows_every_product(&self) -> bool {
        self.looks_for_older_views || self.computed.has_any()
    }

    /// Takes note that `result` holds the product of two operands, plus `addend`.
    pub fn record_product(&self, operands: [TensorRef<'_>; 2], addend: Option<TensorRef<'_>>, result: TensorRef<'_>) {
        if self.looks_for_older_views || (operands[0].is_marked() && operands[1].is_marked()) {
            self.set_origin(result, self.origin_of_product(operands, addend, result));
        } else if self.computed.has_any() && result.is_marked() {
            self.set_origin(result, None);
        }
    }

    /// Takes note of what a product with no named weight had in a weight's place.
    #[inline]
    pub fn record_unnamed_operand(&self, operand: TensorRef<'_>) {
        if !self.has_seen_a_use() {
            self.unnamed_operand.get_or_init(|| self.describe_unnamed(operand));
        }
    }

    #[inline]
    pub fn has_seen_a_use(&self) -> bool {
        self.has_seen_a_use.load(Ordering::Relaxed)
    }

    /// For the end of the count, by when its temporary tensors are gone.
    pub fn finish(&self) -> SignOfUse {
        if !self.has_seen_an_older_view.load(Ordering::Relaxed) {
            self.storages.may_have_older_views.store(false, Ordering::Relaxed);
        }
        match self.unnamed_operand.get() {
            _ if self.has_seen_a_use() => SignOfUse::Certain,
            Some(UnnamedOperand::Constant(operand)) if operand.is_alive() => SignOfUse::Possible,
            Some(UnnamedOperand::FromWeights) => SignOfUse::Possible,
            _ => SignOfUse::None,
        }
    }

    /// The size of each weight, when the count started.
    pub fn parameters(&self) -> &[Parameters] {
        &self.storages.parameters
    }

    #[cold]
    fn describe_unnamed(&self, operand: TensorRef<'_>) -> UnnamedOperand {
        if !operand.memory().requires_grad {
            return operand.weak_storage().map_or(UnnamedOperand::Other, UnnamedOperand::Constant);
        }
        let is_named = |leaf| self.index.at_address(leaf).is_some();
        if operand.leaves::<MOST_LEAVES>(NO_START).any(is_named) {
            UnnamedOperand::FromWeights
        } else {
            UnnamedOperand::Other
        }
    }

    fn note_use(&self) {
        self.has_seen_a_use.store(true, Ordering::Relaxed);
    }

    fn note_if_older_view(&self, weight: TensorRef<'_>) {
        if !weight.is_marked() {
            self.has_seen_an_older_view.store(true, Ordering::Relaxed);
        }
    }

    #[inline(never)]
    fn find_other(&self, tensor: TensorRef<'_>) -> Option<WeightOrigin> {
        let by_values = || self.index.has_lookalikes().then(|| self.by_values(tensor))?;
        self.trace(tensor, &tensor.memory()).or_else(by_values)
    }

    /// Finds a tensor's origin without reading its values.
    #[inline]
    fn trace(&self, tensor: TensorRef<'_>, memory: &Memory) -> Option<WeightOrigin> {
        let by_history = || memory.requires_grad.then(|| self.by_history(tensor))?;
        self.named(memory).map(WeightOrigin::itself).or_else(|| self.computed.get(memory.storage)).or_else(by_history)
    }

    /// The weight that a tensor is, or is a view of.
    #[inline]
    fn named(&self, memory: &Memory) -> Option<u32> {
        let itself = self.index.at_address(memory.tensor).or_else(|| self.index.at_address(memory.base));
        let after_a_move = || self.index.holding(memory, &self.later_storages.get()?.lock());
        itself.or_else(|| self.index.holding(memory, &self.storages)).or_else(after_a_move)
    }

    /// For a tensor that was computed before the count, from named weights alone.
    fn by_history(&self, tensor: TensorRef<'_>) -> Option<WeightOrigin> {
        let describe_leaf = |address| {
            let weight = self.index.at_address(address)?;
            let elements = self.index.memory(weight)?.elements;
            Some(InputTensor { origin: Some(WeightOrigin::itself(weight)), elements, dimensions: 1 })
        };
        let leaves = tensor.leaves::<MOST_LEAVES>(self.start).map(describe_leaf).collect::<Option<Inputs>>();
        let leaves = leaves.filter(|leaves| !leaves.is_empty())?;
        let origin = self.names.origin_of_result(Combination::General, &leaves, tensor.base().memory().elements)?;
        self.computed.insert(tensor, origin);
        Some(origin)
    }

    #[inline(never)]
    fn by_values(&self, tensor: TensorRef<'_>) -> Option<WeightOrigin> {
        let origin = WeightOrigin::itself(hidden(|| self.index.resembled_by(tensor.base()))?);
        self.computed.insert(tensor, origin);
        Some(origin)
    }

    fn describe(&self, tensor: TensorRef<'_>) -> InputTensor {
        let memory = tensor.memory();
        InputTensor { origin: self.trace(tensor, &memory), elements: memory.elements, dimensions: tensor.dimensions() }
    }

    #[cold]
    fn origin_of_product(
        &self,
        operands: [TensorRef<'_>; 2],
        addend: Option<TensorRef<'_>>,
        result: TensorRef<'_>,
    ) -> Option<WeightOrigin> {
        let [left, right] = operands.map(|operand| self.describe(operand).origin);
        let origin = self.names.origin_of_product(left?, right?);
        operands.into_iter().for_each(|operand| self.note_if_older_view(operand));
        let Some(addend) = addend else { return origin };
        let (elements, dimensions) = (result.memory().elements, result.dimensions());
        let terms = [self.describe(addend), InputTensor { origin, elements, dimensions }];
        self.names.origin_of_result(Combination::Sum, &terms, elements)
    }

    /// A weight's own data stays that weight, whatever is written to it.
    fn set_origin(&self, tensor: TensorRef<'_>, origin: Option<WeightOrigin>) {
        let memory = tensor.memory();
        let old = self.computed.get(memory.storage);
        let has_moved_here =
            |old: WeightOrigin| self.index.memory(old.weight()).is_some_and(|now| now.storage == memory.storage);
        if origin == old || old.is_some_and(has_moved_here) || self.named(&memory).is_some() {
            return;
        }
        match origin {
            Some(origin) => self.computed.insert(tensor, origin),
            None => self.computed.remove(memory.storage),
        }
    }
}
