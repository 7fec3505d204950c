//! The calls from the kernels: each hands what it saw to the counts on its thread.

use std::sync::Arc;

use smallvec::SmallVec;
use tch_flops_core::{
    BoundFormula, Call, CallValues, Context, Count, ObservedCall, Operator, Part, UsedWeights, WeightOrigin,
};
use tch_flops_report::{Causal, Phase};

use crate::ffi::{self, Callbacks, Opaque, Text};
use crate::mask::read_mask;
use crate::measured_calls::{describe_measured, measured};
use crate::registry::{self, ObservedCount, contained};
use crate::tensor::TensorRef;
use crate::values::{FEW_ARGUMENTS, RawValues};
use crate::weights::WeightFinder;

pub(crate) const CALLBACKS: Callbacks = Callbacks {
    observe,
    has_user_formula,
    failed,
    copied,
    followed,
    is_computed,
    replaced,
    embedded,
    watch,
    describe_measured,
    measured,
};

/// A finished call. All that `raw` points to is alive.
struct CallReader<'a> {
    raw: &'a ffi::FinishedCall<'a>,
    operator: &'static Operator,
}

impl<'a> CallReader<'a> {
    /// True if the count wants to watch the call's autograd node.
    #[inline(always)]
    fn read_and_deliver(&self, observed: &ObservedCount) -> bool {
        let finder = observed.weights.as_ref().filter(|_| Context::from(self.raw.context).phase() != Phase::Backward);
        let weights = finder.map(|finder| self.weights(finder)).unwrap_or_default();
        let (operator, count, tf32) = (self.operator, &observed.count, self.raw.tf32);
        let _isolation = observed.isolation_for_user_code();
        let (context, nodes) = (self.raw.context.into(), self.raw.first_node..self.raw.end_node);
        let (values, part) = (self.values(), self.part(count));
        count.record_call(ObservedCall { operator, values, context, nodes, part, tf32, weights });
        observed.clock.note_gpu(self.raw.gpu);
        count.wants_node_lifetimes() && self.raw.first_node < self.raw.end_node
    }

    #[inline(always)]
    fn values(&self) -> RawValues<'a> {
        // SAFETY: this type's invariant.
        unsafe { RawValues::new(self.raw.arguments, self.raw.results) }
    }

    #[inline(always)]
    fn part(&self, count: &Count) -> Part {
        if count.settings().causal() == Causal::Unmasked
            && let Some(part) = self.part_under_its_mask(count)
        {
            return part;
        }
        let enclosing = self.raw.enclosing;
        match (enclosing.complex_part, enclosing.causal_lengths, enclosing.head_size) {
            (0, [0, _], 0) => Part::Whole,
            (part @ 1.., ..) => Part::ComplexConvolution { is_first: part == 1 },
            (_, lengths @ [queries, keys], _) if queries > 0 && keys > 0 => Part::CausalAttention(lengths),
            (.., size @ 1..) => self.padded_heads(size).unwrap_or(Part::Whole),
            _ => Part::Whole,
        }
    }

    #[cold]
    fn part_under_its_mask(&self, count: &Count) -> Option<Part> {
        if count.settings().has_user_formula(self.operator) {
            return None;
        }
        // SAFETY: this type's invariant.
        count.add_mask(self.read(|call| unsafe { read_mask(self.raw, self.operator, call) })?)
    }

    #[cold]
    fn padded_heads(&self, size: i64) -> Option<Part> {
        let padded = self.read(|call| call.shape("query")?.last().copied())?;
        (padded > size && self.operator.schema.name.contains("flash_attention"))
            .then_some(Part::PaddedHeads { size, padded })
    }

    fn read<T>(&self, work: impl FnOnce(Call<'_>) -> T) -> T {
        self.values().read(|arguments, results| work(self.operator.call(arguments, results)))
    }

    #[inline(always)]
    fn weights(&self, finder: &WeightFinder) -> UsedWeights {
        let Some(formula) = self.operator.class.formula() else {
            return UsedWeights { operand: self.first_weight(finder), bias: None };
        };
        let operands = formula.operands.iter().rev().map(
            #[inline(always)]
            |&position| self.weight_at(position, finder),
        );
        let operand = WeightOrigin::surest(operands).or_else(|| self.uncast_weight(formula, finder));
        let bias = formula.bias.and_then(|position| self.weight_at(position, finder));
        // SAFETY: this type's invariant.
        let may_be_marked =
            |&at: &usize| unsafe { self.raw.arguments.get() }.get(at).is_some_and(|raw| raw.may_be_marked);
        if finder.follows_every_product() || formula.operands.iter().all(may_be_marked) {
            self.follow_result(formula, finder);
        }
        UsedWeights { operand, bias }
    }

    /// A product of weights may be a weight, and any other product overwrites the one that its result held.
    #[cold]
    fn follow_result(&self, formula: &BoundFormula, finder: &WeightFinder) {
        // SAFETY: this type's invariant.
        let result = unsafe { self.raw.results.get().first().and_then(|result| TensorRef::from_raw(result.tensor)) };
        let (Some(result), &[left, right]) = (result, &formula.operands[..]) else { return };
        if let Some((left, right)) = self.tensor(left).zip(self.tensor(right)) {
            finder.record_product([left, right], formula.bias.and_then(|bias| self.tensor(bias)), result);
        }
    }

    #[inline(always)]
    fn weight_at(&self, position: usize, finder: &WeightFinder) -> Option<WeightOrigin> {
        finder.find(self.tensor(position)?)
    }

    /// With no formula to name the operands, a weight is taken to come before its bias and masks.
    #[cold]
    fn first_weight(&self, finder: &WeightFinder) -> Option<WeightOrigin> {
        let positions = 0..self.operator.schema.arguments.len();
        WeightOrigin::surest(positions.filter_map(|position| self.weight_at(position, finder)))
    }

    /// The weight among the operands as they were before autocast.
    #[inline(never)]
    fn uncast_weight(&self, formula: &BoundFormula, finder: &WeightFinder) -> Option<WeightOrigin> {
        // SAFETY: these are arguments of a call that has not returned.
        let uncast = self.raw.enclosing.uncast_operands.map(|operand| unsafe { TensorRef::from_raw(operand) });
        let origin = WeightOrigin::surest(uncast.into_iter().filter_map(|operand| finder.find(operand?)));
        if let (None, Some(likeliest)) = (origin, uncast[0].or_else(|| self.tensor(*formula.operands.last()?))) {
            finder.record_unnamed_operand(likeliest);
        }
        origin
    }

    /// The tensor at that argument position, or the first of the list there.
    #[inline]
    fn tensor(&self, position: usize) -> Option<TensorRef<'a>> {
        // SAFETY: this type's invariant.
        unsafe {
            let value = self.raw.arguments.get().get(position)?;
            TensorRef::from_raw(value.tensor).or_else(|| TensorRef::from_raw(value.items.get().first()?.tensor))
        }
    }
}

unsafe extern "C" fn observe(raw: &ffi::FinishedCall<'_>, tag: u64) -> bool {
    // SAFETY: the pointer came from `hook`, and operators are never freed. The kernel holds the rest until this returns.
    let reader = CallReader { raw, operator: unsafe { &*raw.operator.cast() } };
    contained(|| registry::find(tag).is_some_and(|observed| reader.read_and_deliver(&observed))).unwrap_or(false)
}

unsafe extern "C" fn has_user_formula(operator: *const Opaque, tag: u64) -> bool {
    // SAFETY: the pointer came from `hook`, and operators are never freed.
    let operator = unsafe { &*operator.cast::<Operator>() };
    contained(|| registry::find(tag).is_some_and(|observed| observed.count.settings().has_user_formula(operator)))
        .unwrap_or(false)
}

unsafe extern "C" fn failed(message: Text) {
    // SAFETY: the caller holds the text until this returns.
    registry::tell_of_failure(&unsafe { message.copy() });
}

unsafe extern "C" fn copied(from: *const ffi::Tensor, to: *const ffi::Tensor) {
    // SAFETY: the kernel holds both until this returns.
    let (Some(from), Some(to)) = (unsafe { (TensorRef::from_raw(from), TensorRef::from_raw(to)) }) else { return };
    contained(|| each_finder(|finder| finder.record_copy(from, to)));
}

unsafe extern "C" fn followed(call: &ffi::FollowedCall) -> bool {
    let tensors = |list: ffi::Slice<*const ffi::Tensor>| {
        // SAFETY: the kernel holds the lists and their tensors until this returns.
        unsafe {
            list.get().iter().filter_map(|&raw| TensorRef::from_raw(raw)).collect::<SmallVec<[_; FEW_ARGUMENTS]>>()
        }
    };
    let mut awaits_a_use = false;
    contained(|| {
        let (inputs, changed, results) = (tensors(call.inputs), tensors(call.changed), tensors(call.results));
        each_finder(|finder| {
            finder.record_operator(call.combination, &inputs, &changed, &results);
            awaits_a_use |= !finder.has_seen_a_use();
        });
    });
    awaits_a_use
}

unsafe extern "C" fn is_computed(tensor: *const ffi::Tensor) -> bool {
    // SAFETY: the kernel holds it until this returns.
    let Some(tensor) = (unsafe { TensorRef::from_raw(tensor) }) else { return false };
    let mut is_computed = false;
    contained(|| each_finder(|finder| is_computed |= finder.is_computed(tensor)));
    is_computed
}

unsafe extern "C" fn replaced(target: *const ffi::Tensor, data: *const ffi::Tensor) {
    // SAFETY: the kernel holds both until this returns.
    let (Some(target), Some(data)) = (unsafe { (TensorRef::from_raw(target), TensorRef::from_raw(data)) }) else {
        return;
    };
    contained(|| each_finder(|finder| finder.record_new_data(target, data)));
}

fn each_finder(mut visit: impl FnMut(&WeightFinder)) {
    registry::on_this_thread().for_each(|observed| observed.weights.as_deref().into_iter().for_each(&mut visit));
}

unsafe extern "C" fn embedded(table: *const ffi::Tensor) {
    // SAFETY: the kernel holds it until this returns.
    let Some(table) = (unsafe { TensorRef::from_raw(table) }) else { return };
    contained(|| {
        for observed in registry::on_this_thread() {
            let weight = observed.weights.as_ref().and_then(|finder| finder.find_in_use(table));
            weight.into_iter().for_each(|origin| observed.count.record_embedding(origin.weight()));
        }
    });
}

unsafe extern "C" fn watch(result: *const ffi::Tensor) {
    // SAFETY: the kernel holds it until this returns.
    let Some(result) = (unsafe { TensorRef::from_raw(result) }) else { return };
    contained(|| {
        for observed in registry::on_this_thread().filter(|observed| observed.count.wants_node_lifetimes()) {
            result.weak_node().into_iter().for_each(|(id, node)| observed.count.watch_node(id, Arc::new(node)));
        }
    });
}
