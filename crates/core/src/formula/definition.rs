//! A formula, and how it is bound to one overload of an operator.

use std::hint::cold_path;
use std::num::Saturating;

use tch_flops_report::{Causal, Dtype};

use super::amount::Amount;
use super::library::Library;
use super::operands::{Cost, Operands};
use super::product::product;
use crate::call::{Call, Schema, Value, first_dtype};

const FLOPS_PER_MULTIPLY_ADD: u128 = 2;
const FLOPS_PER_COMPLEX_MULTIPLY_ADD: u128 = 8;

/// How a formula works out multiply-adds. A function gives `None` for a form of the call that it does not cover.
#[derive(Clone, Copy, Debug)]
pub(super) enum MultiplyAdds {
    /// Of two matrices. Most calls are, so it is no function that they would have to jump to.
    OfAProduct,
    Work(fn(&Operands<'_>) -> Option<Amount>),
    WithRebuild(fn(&Operands<'_>) -> Option<Cost<Amount>>),
}

/// One line of the formula table.
#[derive(Debug)]
pub(super) struct Formula {
    /// Separated by white space. A name with no namespace is in `aten`.
    pub operators: &'static str,
    /// Argument names, in the order that `price` reads them; `|` joins the names that one may have.
    /// The first gives the dtype, and the last that is a named weight gives the row.
    pub operands: &'static [&'static str],
    pub price: MultiplyAdds,
    /// The compute dtype, where it is not the first operand's.
    pub dtype: Option<Dtype>,
}

/// A formula, with its operands' positions in one overload's schema.
#[derive(Debug)]
pub struct BoundFormula {
    formula: &'static Formula,
    /// The arguments that it reads. The last that is a named weight gives the row.
    pub operands: Box<[usize]>,
    /// What is added to the product. It names the row if no operand does.
    pub bias: Option<usize>,
    /// Whose setting for TF32 applies.
    pub(crate) library: Library,
}

impl BoundFormula {
    pub(super) fn new(formula: &'static Formula, schema: &Schema) -> Option<Self> {
        let operands: Box<_> = formula.operands.iter().map(|names| schema.position(names)).collect::<Option<_>>()?;
        let bias =
            schema.position("bias|B|self").filter(|at| !operands.contains(at) && !schema.name.contains("attention"));
        Some(Self { formula, operands, bias, library: Library::of(&schema.name) })
    }

    /// What the call computes in, unless that is tf32.
    #[inline]
    pub fn dtype(&self, call: &Call<'_>) -> Dtype {
        let first = || match call.arguments.get(*self.operands.first()?)? {
            Value::Tensor(tensor) => Some(tensor.dtype),
            list => first_dtype(std::slice::from_ref(list)),
        };
        self.formula.dtype.or_else(first).unwrap_or(Dtype::Other)
    }

    /// FLOPs, or `None` for a form of the call that the formula does not cover.
    #[inline(always)]
    pub fn price(&self, call: &Call<'_>, dtype: Dtype, causal: Causal) -> Option<Cost> {
        let operands = || Operands { call, positions: &self.operands, causal };
        let flops = |multiply_adds: Amount| (multiply_adds * flops_per_multiply_add(dtype)).0;
        match self.formula.price {
            MultiplyAdds::OfAProduct => Some(Cost { work: flops(product(&operands())?), rebuild: 0 }),
            MultiplyAdds::Work(price) => {
                cold_path();
                Some(Cost { work: flops(price(&operands())?), rebuild: 0 })
            }
            MultiplyAdds::WithRebuild(price) => {
                cold_path();
                price(&operands()).map(|cost| Cost { work: flops(cost.work), rebuild: flops(cost.rebuild) })
            }
        }
    }
}

#[inline]
fn flops_per_multiply_add(dtype: Dtype) -> Amount {
    Saturating(if dtype == Dtype::Complex { FLOPS_PER_COMPLEX_MULTIPLY_ADD } else { FLOPS_PER_MULTIPLY_ADD })
}
