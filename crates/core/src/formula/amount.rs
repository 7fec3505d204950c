//! Sizes, in arithmetic that cannot wrap around.

use std::num::Saturating;

use crate::call::{Layout, TensorInfo};

/// A size, or a number of multiply-adds. It sticks at the largest value, which is then reported as an overflow.
pub(super) type Amount = Saturating<u128>;

#[inline]
pub(super) fn amount(size: i64) -> Amount {
    Saturating(u128::try_from(size).unwrap_or(0))
}

#[inline]
pub(super) fn volume(shape: &[i64]) -> Amount {
    let in_one_word = shape.iter().try_fold(1i64, |volume, &size| volume.checked_mul(size.max(0)));
    in_one_word.map_or_else(|| huge_volume(shape), amount)
}

#[cold]
fn huge_volume(shape: &[i64]) -> Amount {
    shape.iter().map(|&size| amount(size)).product()
}

impl<'a> TensorInfo<'a> {
    /// The shapes of a nested tensor's parts, or the one shape of any other.
    pub(super) fn parts(&self) -> impl Iterator<Item = &'a [i64]> + use<'a> {
        let dims = if let Layout::Nested { dims } = self.layout { dims } else { self.shape.len() };
        self.shape.chunks(dims.max(1)).chain((dims == 0).then_some(&[][..]))
    }

    /// The elements that take part in a product: of a sparse tensor, its non-zeros.
    #[inline]
    pub(super) fn elements(&self) -> Amount {
        match self.layout {
            Layout::Dense => volume(self.shape),
            Layout::Sparse { stored, .. } => amount(stored),
            Layout::Nested { .. } => self.parts().map(volume).sum(),
        }
    }

    /// The size of a dimension, counted from the end, where the last is 1.
    pub(super) fn size_from_end(&self, dim: usize) -> Option<Amount> {
        Some(amount(self.shape[self.shape.len().checked_sub(dim)?]))
    }
}
