//! What a formula reads, and what it gives.

use tch_flops_report::Causal;

use super::amount::{Amount, amount};
use crate::call::{Call, TensorInfo, Value};

/// What a call cost, in multiply-adds or in FLOPs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cost<T = u128> {
    /// What its phase is charged.
    pub work: T,
    /// Forward work that a backward kernel does again.
    pub rebuild: T,
}

/// A call, with the arguments that its formula names.
pub(super) struct Operands<'a> {
    pub call: &'a Call<'a>,
    pub positions: &'a [usize],
    pub causal: Causal,
}

impl<'a> Operands<'a> {
    #[inline]
    pub(super) fn value(&self, operand: usize) -> Option<&'a Value<'a>> {
        self.call.arguments.get(*self.positions.get(operand)?)
    }

    #[inline]
    pub(super) fn tensor(&self, operand: usize) -> Option<TensorInfo<'a>> {
        self.value(operand)?.tensor()
    }

    pub(super) fn output(&self) -> Option<TensorInfo<'a>> {
        self.call.results.first()?.tensor()
    }

    /// How many of the first two gradients a backward kernel was asked for.
    pub(super) fn gradients(&self) -> Amount {
        let asked = match self.call.ints("output_mask") {
            Some(mask) => mask.iter().take(2).filter(|&&wanted| wanted != 0).count(),
            None => self.call.results.iter().take(2).filter_map(Value::tensor).count(),
        };
        amount(asked as i64)
    }
}
