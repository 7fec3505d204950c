//! The rule that follows a tensor back to the named weight that it was computed from.
//!
//! An operator's result takes after its largest input. So a weight times its mask is still that weight, and an
//! activation times a norm's gain is still an activation.

use std::cmp::{Ordering, Reverse};

use crate::weight_names::WeightNames;
use crate::weight_origin::{Derivation, WeightOrigin};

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
