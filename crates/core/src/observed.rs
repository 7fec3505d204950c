//! What the observer knows of one operator call.

use std::hash::Hash;
use std::ops::Range;

use crate::call::{Call, Part, Schema, Value};
use crate::context::Context;
use crate::formula::{Class, MaskArgument, Tf32, mask_argument};
use crate::weight_origin::WeightOrigin;

/// One overload of a dispatcher operator.
#[derive(Debug)]
pub struct Operator {
    /// Its name and the names of its arguments.
    pub schema: Schema,
    /// Whether it is counted, and how.
    pub class: Class,
}

impl Operator {
    /// An operator that lives as long as the process, as its kernel does.
    pub fn leak(schema: Schema) -> &'static Self {
        Box::leak(Box::new(Self { class: Class::of(&schema), schema }))
    }

    /// `None` unless this is a fused attention with a formula, and `call` gave it a mask.
    pub fn mask_of(&self, call: &Call<'_>) -> Option<MaskArgument> {
        self.class.formula().and_then(|_| mask_argument(call))
    }

    /// A call of this operator, with one argument for each name in the schema.
    #[inline]
    pub fn call<'a>(&'a self, arguments: &'a [Value<'a>], results: &'a [Value<'a>]) -> Call<'a> {
        Call { schema: &self.schema, arguments, results }
    }
}

/// The named weights that a call's arguments are, or were computed from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct UsedWeights {
    /// The last operand that is a named weight.
    pub operand: Option<WeightOrigin>,
    /// What is added to the product.
    pub bias: Option<WeightOrigin>,
}

/// A call's arguments and results, in a front end's own form. Their hash must cover all that reading them gives.
pub trait CallValues: Hash {
    /// Gives `work` the arguments, and then the results.
    fn read<T>(&self, work: impl FnOnce(&[Value<'_>], &[Value<'_>]) -> T) -> T;
}

impl CallValues for [&[Value<'_>]; 2] {
    fn read<T>(&self, work: impl FnOnce(&[Value<'_>], &[Value<'_>]) -> T) -> T {
        work(self[0], self[1])
    }
}

/// An operator call that has succeeded.
#[derive(Clone, Debug)]
pub struct ObservedCall<V> {
    /// What ran.
    pub operator: &'static Operator,
    /// Its arguments and results.
    pub values: V,
    /// The thread that ran it.
    pub context: Context,
    /// The numbers of the autograd nodes that it made.
    pub nodes: Range<u64>,
    /// The larger operator that it is a part of.
    pub part: Part,
    /// Its device's settings.
    pub tf32: Tf32,
    /// Empty where weights have no names.
    pub weights: UsedWeights,
}

impl<'a> ObservedCall<[&'a [Value<'a>]; 2]> {
    /// A call that stands alone, made no node and used no named weight.
    pub fn new(
        operator: &'static Operator,
        arguments: &'a [Value<'a>],
        results: &'a [Value<'a>],
        context: Context,
    ) -> Self {
        Self {
            operator,
            values: [arguments, results],
            context,
            nodes: context.next_node.number..context.next_node.number,
            part: Part::Whole,
            tf32: Tf32::default(),
            weights: UsedWeights::default(),
        }
    }
}
