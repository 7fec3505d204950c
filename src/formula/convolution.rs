//! Convolutions. Padding taps count, and a transposed convolution is charged per input position.

use super::{Count, Operands, count, volume};
use crate::op::TensorInfo;

/// One multiply-add per output element and filter weight.
fn taps(op: &Operands<'_>, input: TensorInfo<'_>, weight: TensorInfo<'_>, output: TensorInfo<'_>) -> Option<Count> {
    // The weight is [c_out, c_in / groups, kernel..], so groups need no term of their own.
    // Transposed, it is [c_in, c_out / groups, kernel..], and input and output trade places.
    let transposed = op.call.flag("transposed") || op.call.operator().contains("transpose");
    Some(if transposed { input } else { output }.elements() * volume(weight.shape.get(1..)?))
}

pub(super) fn forward(op: &Operands<'_>) -> Option<Count> {
    taps(op, op.tensor(0)?, op.tensor(1)?, op.output()?)
}

/// Each gradient visits the same taps as the forward.
pub(super) fn backward(op: &Operands<'_>) -> Option<Count> {
    Some(taps(op, op.tensor(1)?, op.tensor(2)?, op.tensor(0)?)? * op.gradients())
}

/// The weight of `conv_tbc` is [kernel, c_in, c_out].
pub(super) fn time_first(op: &Operands<'_>) -> Option<Count> {
    Some(op.output()?.elements() * volume(op.tensor(1)?.shape.get(..2)?))
}

/// It always computes both gradients.
pub(super) fn time_first_backward(op: &Operands<'_>) -> Option<Count> {
    Some(op.tensor(0)?.elements() * volume(op.tensor(1)?.shape.get(..2)?) * count(2))
}
