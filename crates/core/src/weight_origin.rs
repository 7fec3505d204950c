//! The rule that follows a tensor back to the named weight that it was computed from.
//!
//! An operator's result takes after its largest input. So a weight times its mask is still that weight, and an
//! activation times a norm's gain is still an activation.

use std::cmp::{Ordering, Reverse};
use std::num::NonZeroU64;

use crate::weight_names::WeightNames;

/// How a tensor came from its weight, from the surest way to the least sure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Derivation {
    /// It is the weight, or a view, a cast or a copy of it.
    Itself = 1,
    /// From named tensors and numbers alone.
    Computed,
    /// Also from a tensor with no name, which may be a mask or an activation.
    Mixed,
}

/// The named weight that a tensor is, or was computed from.
///
/// Its parts are packed in one word, since every call carries some, and a struct is copied field by field.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WeightOrigin(NonZeroU64);

// From the lowest bit: the weight, its shared levels plus one or else 0, and its derivation.
const SHARED_LEVELS_AT: u32 = 32;
const DERIVATION_AT: u32 = 48;

/// What an operator does with its inputs, as far as the rule depends on it.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Combination {
    /// Anything else.
    General,
    /// This is how activations meet biases and position tables, which may be as large as they are.
    Sum,
    /// An operator with heavy work and no formula. It may be a layer, whose weight is larger than its input.
    Opaque,
}

/// One tensor that an operator reads.
#[derive(Clone, Copy, Debug)]
pub struct InputTensor {
    /// `None` if it does not come from a named weight.
    pub origin: Option<WeightOrigin>,
    /// The product of its shape.
    pub elements: u64,
    /// The length of its shape.
    pub dimensions: usize,
}

impl InputTensor {
    /// One row of activations has as many elements as a norm's gain, and more dimensions.
    fn size(&self) -> (u64, usize) {
        (self.elements, self.dimensions)
    }

    /// A scalar says nothing of the result, whatever it came from.
    fn is_unnamed_data(&self) -> bool {
        self.origin.is_none() && self.dimensions > 0
    }
}

impl WeightOrigin {
    #[inline]
    fn new(weight: u32, shared_levels: Option<u8>, derivation: Derivation) -> Self {
        let shared_levels = shared_levels.map_or(0, |levels| u64::from(levels) + 1);
        let bits = u64::from(weight) | shared_levels << SHARED_LEVELS_AT | (derivation as u64) << DERIVATION_AT;
        Self(NonZeroU64::new(bits).expect("no derivation is 0"))
    }

    /// The weight itself, or a view, a cast or a copy of it.
    #[inline]
    pub fn itself(weight: u32) -> Self {
        Self::new(weight, None, Derivation::Itself)
    }

    /// Its position in the count's [`WeightNames`]. Of several weights, this is the largest.
    #[inline]
    pub fn weight(self) -> u32 {
        self.0.get() as u32
    }

    /// For several weights, how many levels of that one's name spell the module that holds them all.
    #[inline]
    pub(crate) fn shared_levels(self) -> Option<u8> {
        ((self.0.get() >> SHARED_LEVELS_AT) as u16).checked_sub(1).map(|levels| levels as u8)
    }

    #[inline]
    fn derivation(self) -> Derivation {
        let is_it = |&derivation: &Derivation| derivation as u64 == self.0.get() >> DERIVATION_AT;
        [Derivation::Itself, Derivation::Computed].into_iter().find(is_it).unwrap_or(Derivation::Mixed)
    }

    fn derived(self, derivation: Derivation) -> Self {
        Self::new(self.weight(), self.shared_levels(), derivation)
    }

    /// The origin that names a call's row: the first of those that are least likely to be an activation.
    #[inline(always)]
    pub fn surest(candidates: impl IntoIterator<Item = impl Into<Option<Self>>>) -> Option<Self> {
        let mut surest: Option<Self> = None;
        for candidate in candidates {
            let Some(candidate) = candidate.into() else { continue };
            if candidate.is_itself() {
                return Some(candidate);
            }
            surest = surest.filter(|surest| surest.derivation() <= candidate.derivation()).or(Some(candidate));
        }
        surest
    }

    #[inline]
    pub(crate) fn is_itself(self) -> bool {
        self.derivation() == Derivation::Itself
    }

    fn is_of_the_same_weights(self, other: Self) -> bool {
        (self.weight(), self.shared_levels()) == (other.weight(), other.shared_levels())
    }

    fn within(self, levels: usize) -> Self {
        Self::new(self.weight(), u8::try_from(levels).ok(), self.derivation())
    }
}

impl WeightNames {
    /// The origin of a result of that many `elements`. `None` if it is an activation.
    pub fn origin_of_result(
        &self,
        combination: Combination,
        inputs: &[InputTensor],
        elements: u64,
    ) -> Option<WeightOrigin> {
        let weights = || inputs.iter().filter_map(|input| Some((input, input.origin?)));
        let (largest, origin) = weights().min_by_key(|(input, origin)| {
            (Reverse(input.elements), !self.is_parameter(*origin), origin.derivation())
        })?;
        let wins_a_tie = match combination {
            Combination::Sum => origin.is_itself() && inputs[0].origin.is_some(),
            _ => true,
        };
        let is_outweighed_by = |other: &InputTensor| match other.size().cmp(&largest.size()) {
            Ordering::Less => combination == Combination::Opaque,
            Ordering::Equal => combination == Combination::Opaque || !wins_a_tie || !self.is_parameter(origin),
            Ordering::Greater => true,
        };
        let unnamed = || inputs.iter().filter(|input| input.is_unnamed_data());
        if unnamed().any(is_outweighed_by) {
            return None;
        }
        let at_least = if unnamed().next().is_some() { Derivation::Mixed } else { Derivation::Computed };
        let origin = origin.derived(weights().map(|(_, origin)| origin.derivation()).fold(at_least, Ord::max));
        let has_grown = elements > largest.elements;
        Some(weights().fold(origin, |origin, (_, other)| self.joined(origin, other, has_grown)))
    }

    /// The origin of `target` once an operator has changed it in place. It is one of the `inputs`.
    pub fn origin_after_write(
        &self,
        combination: Combination,
        target: &InputTensor,
        inputs: &[InputTensor],
    ) -> Option<WeightOrigin> {
        let is_an_accumulator = combination == Combination::Sum && inputs.iter().any(InputTensor::is_unnamed_data);
        target.origin.filter(|_| !is_an_accumulator)?;
        self.origin_of_result(combination, inputs, target.elements)
    }

    /// The origin of a product of two weights. It has one if they are factors of one layer, as LoRA's are. Learned
    /// queries that go through a layer further down are an activation.
    pub fn origin_of_product(&self, left: WeightOrigin, right: WeightOrigin) -> Option<WeightOrigin> {
        let (left_module, right_module) = (self.module_of(left), self.module_of(right));
        let differing = left_module.iter().zip(&right_module).filter(|(left, right)| left != right).count();
        let are_alike = left_module.len() == right_module.len() && differing <= 1;
        let shared = shared_levels(&left_module, &right_module);
        let is_one_layer = are_alike && shared > 0 && left.derivation().max(right.derivation()) != Derivation::Mixed;
        is_one_layer.then_some(right.within(shared).derived(Derivation::Computed))
    }

    /// A result that has grown is made of all its inputs, as a concatenation is. Otherwise `other` only adjusts the
    /// weight, and cannot take it out of its module.
    fn joined(&self, origin: WeightOrigin, other: WeightOrigin, has_grown: bool) -> WeightOrigin {
        if origin.is_of_the_same_weights(other) {
            return origin;
        }
        let module = self.module_of(origin);
        let shared = shared_levels(&module, &self.module_of(other));
        let is_in_the_module = shared == module.len() && shared > 0;
        if has_grown || is_in_the_module { origin.within(shared) } else { origin }
    }
}

fn shared_levels(first: &[&str], second: &[&str]) -> usize {
    first.iter().zip(second).take_while(|(first, second)| first == second).count()
}
