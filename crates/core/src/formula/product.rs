//! Matrix products: dense, sparse, quantized and grouped.

use tch_flops_report::Dtype;

use super::amount::{Amount, amount, volume};
use super::operands::Operands;
use crate::call::{Layout, TensorInfo, Value};

/// Each element of the left operand meets one row of the right.
#[inline(always)]
pub(super) fn product(op: &Operands<'_>) -> Option<Amount> {
    multiply(op.tensor(0)?, op.tensor(1)?)
}

#[inline(always)]
fn multiply(left: TensorInfo<'_>, right: TensorInfo<'_>) -> Option<Amount> {
    match (left.layout, right.layout) {
        (Layout::Dense, Layout::Dense) => Some(volume(left.shape) * columns(right.shape)),
        _ => multiply_sparse_or_nested(left, right),
    }
}

#[inline]
fn columns(shape: &[i64]) -> Amount {
    if let [_, .., columns] = *shape { amount(columns) } else { amount(1) }
}

#[cold]
fn multiply_sparse_or_nested(left: TensorInfo<'_>, right: TensorInfo<'_>) -> Option<Amount> {
    match (left.layout, right.layout) {
        // A non-zero in column k meets the non-zeros of row k.
        (Layout::Sparse { pattern: left, .. }, Layout::Sparse { pattern: right, .. }) => {
            Some(left?.1.iter().zip(right?.0).map(|(&a, &b)| amount(a) * amount(b)).sum())
        }
        (_, Layout::Sparse { .. }) => Some(right.elements() * left.size_from_end(2).unwrap_or(amount(1))),
        (Layout::Nested { .. }, Layout::Nested { .. }) => {
            Some(left.parts().zip(right.parts()).map(|(left, right)| volume(left) * columns(right)).sum())
        }
        (_, Layout::Nested { .. }) => Some(right.elements() * left.size_from_end(2)?),
        _ => Some(left.elements() * columns(right.shape)),
    }
}

/// A product for each pair of two lists.
pub(super) fn pairwise(op: &Operands<'_>) -> Option<Amount> {
    op.value(0)?.tensors().zip(op.value(1)?.tensors()).map(|(left, right)| multiply(left, right)).sum()
}

/// `a @ b + c @ d`.
pub(super) fn two_products(op: &Operands<'_>) -> Option<Amount> {
    Some(product(op)? + multiply(op.tensor(2)?, op.tensor(3)?)?)
}

/// One multiply-add per element of the broadcast operands.
pub(super) fn vector_dots(op: &Operands<'_>) -> Option<Amount> {
    let (left, right) = (op.tensor(0)?, op.tensor(1)?);
    let size = |dim| left.size_from_end(dim).filter(|&size| size != amount(1)).or(right.size_from_end(dim));
    Some((1..=left.shape.len().max(right.shape.len())).filter_map(size).product())
}

pub(super) fn outer(op: &Operands<'_>) -> Option<Amount> {
    Some(op.tensor(0)?.elements() * op.tensor(1)?.elements())
}

/// Each output element is a dot product with one input row. This holds however the weight is packed.
pub(super) fn linear(op: &Operands<'_>) -> Option<Amount> {
    let input = op.tensor(0)?;
    let inner = match op.call.ints("contraction_dim") {
        Some(&[dim, ..]) => amount(*input.shape.get(dim.rem_euclid(input.shape.len().max(1) as i64) as usize)?),
        _ => input.size_from_end(1)?,
    };
    Some(op.output()?.elements() * inner * values_per_element(input))
}

fn values_per_element(tensor: TensorInfo<'_>) -> Amount {
    amount(if tensor.dtype == Dtype::Fp4 { 2 } else { 1 })
}

/// One gradient of a linear layer costs what its forward did. The weight is [out, in].
pub(super) fn linear_gradient(op: &Operands<'_>) -> Option<Amount> {
    Some(op.tensor(0)?.elements() * op.tensor(1)?.size_from_end(1)?)
}

pub(super) fn linear_backward(op: &Operands<'_>) -> Option<Amount> {
    Some(linear_gradient(op)? * op.gradients())
}

/// The weight of a 2:4 sparse layer keeps half of each row.
pub(super) fn semi_structured_linear(op: &Operands<'_>) -> Option<Amount> {
    Some(linear(op)? / amount(2))
}

/// As above, with the sparse operand on the left: the dense one is [k, n].
pub(super) fn semi_structured(op: &Operands<'_>) -> Option<Amount> {
    Some(op.output()?.elements() * op.tensor(0)?.size_from_end(2)? / amount(2))
}

/// Only the mask's non-zeros are computed.
pub(super) fn sampled(op: &Operands<'_>) -> Option<Amount> {
    Some(op.output()?.elements() * op.tensor(0)?.size_from_end(1)?)
}

/// Both gradients visit each non-zero once per column.
pub(super) fn sparse_reduce_backward(op: &Operands<'_>) -> Option<Amount> {
    Some(product(op)? * op.gradients())
}

/// `offs` cuts one dimension into groups. What lies past the last offset is padding, and is skipped.
pub(super) fn grouped(op: &Operands<'_>) -> Option<Amount> {
    let (left, right) = (op.tensor(0)?, op.tensor(1)?);
    let used = |size: i64| amount(op.call.ints("offs").and_then(<[i64]>::last).map_or(size, |&end| end.min(size)));
    let work = match (left.shape, right.shape) {
        (&[m, k], &[_, _, n]) => used(m) * amount(k) * amount(n),
        (&[_, m, k], &[_, n]) => amount(m) * amount(k) * used(n),
        (&[m, k], &[_, n]) => amount(m) * used(k) * amount(n),
        _ => multiply(left, right)?,
    };
    Some(work * values_per_element(left))
}

/// One multiply-add per term of the three-way sum: for `bilinear`, batch x out x in1 x in2.
pub(super) fn trilinear(op: &Operands<'_>) -> Option<Amount> {
    let mut joint: Vec<i64> = Vec::new();
    for (operand, inserted) in ["expand1", "expand2", "expand3"].into_iter().enumerate() {
        let (shape, Value::Ints(inserted)) = (op.tensor(operand)?.shape, op.call.value(inserted)?) else { return None };
        let dims = (shape.len() + inserted.len()) as i64;
        joint.resize(dims as usize, 1);
        let own = (0..dims).filter(|&dim| !inserted.iter().any(|at| at.rem_euclid(dims) == dim));
        for (dim, &size) in own.zip(shape).filter(|&(_, &size)| size != 1) {
            joint[dim as usize] = size;
        }
    }
    Some(volume(&joint))
}
