//! An operator call as formulas read it: shapes, dtypes and scalars.

use std::hash::{Hash, Hasher};

use tch_flops_report::Dtype;

/// How a tensor's elements are stored, where that changes its cost.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub enum Layout<'a> {
    /// Every element is stored.
    Dense,
    /// Only the non-zeros are.
    Sparse {
        /// How many.
        stored: i64,
        /// The non-zeros per row and per column, when the other operand is sparse too.
        pattern: Option<(&'a [i64], &'a [i64])>,
    },
    /// The tensor's `shape` holds the shapes of its parts end to end.
    Nested {
        /// The dimensions of one part.
        dims: usize,
    },
}

/// A tensor without its data.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub struct TensorInfo<'a> {
    /// Its sizes.
    pub shape: &'a [i64],
    /// The type of its elements.
    pub dtype: Dtype,
    /// How they are stored.
    pub layout: Layout<'a>,
}

/// An argument or a result. Booleans are integers.
#[derive(Clone, Debug, PartialEq)]
pub enum Value<'a> {
    /// Absent, or of a type that no formula reads.
    None,
    /// An integer or a boolean.
    Int(i64),
    /// A real number.
    Float(f64),
    /// A list of integers or booleans.
    Ints(&'a [i64]),
    /// A defined tensor.
    Tensor(TensorInfo<'a>),
    /// Any other list.
    List(Vec<Value<'a>>),
}

impl Hash for Value<'_> {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        std::mem::discriminant(self).hash(hasher);
        match self {
            Self::None => {}
            Self::Int(value) => value.hash(hasher),
            Self::Float(value) => value.to_le_bytes().hash(hasher),
            Self::Ints(values) => values.hash(hasher),
            Self::Tensor(tensor) => tensor.hash(hasher),
            Self::List(items) => items.hash(hasher),
        }
    }
}

impl<'a> Value<'a> {
    /// An ordinary tensor.
    #[inline]
    pub fn dense(shape: &'a [i64], dtype: Dtype) -> Self {
        Self::Tensor(TensorInfo { shape, dtype, layout: Layout::Dense })
    }

    #[inline]
    pub(crate) fn tensor(&self) -> Option<TensorInfo<'a>> {
        match self {
            Value::Tensor(tensor) => Some(*tensor),
            _ => None,
        }
    }

    /// The tensor, or those of the list.
    pub(crate) fn tensors(&self) -> impl Iterator<Item = TensorInfo<'a>> {
        let values = if let Value::List(items) = self { items } else { std::slice::from_ref(self) };
        values.iter().filter_map(Value::tensor)
    }
}

/// The dtype of the first tensor among `values` and their items.
#[cold]
pub(crate) fn first_dtype(values: &[Value<'_>]) -> Option<Dtype> {
    Some(values.iter().flat_map(Value::tensors).next()?.dtype)
}

/// How many pairs of a query and a key a mask leaves in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Share {
    /// With the mask.
    pub unmasked: u64,
    /// With none.
    pub all: u64,
}

/// The larger operator that a call is a part of, where that changes its cost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Part {
    /// It stands alone.
    Whole,
    /// Of an unfused causal attention with these query and key lengths.
    CausalAttention([i64; 2]),
    /// Of an attention with a mask, or all of one.
    Masked(Share),
    /// The same, while a device has yet to count the mask. The number means something to the count alone.
    PendingMask(usize),
    /// Of an attention whose heads libtorch has padded with zeros, to a size that its fused kernel takes.
    PaddedHeads {
        /// Before padding.
        size: i64,
        /// After it.
        padded: i64,
    },
    /// One of the three real convolutions that libtorch makes of a complex one.
    ComplexConvolution {
        /// Whether it is the first of the three.
        is_first: bool,
    },
    /// Of the optimiser's step. No backward should inherit this.
    OptimizerStep,
}

/// The name and the argument names of one operator overload.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Schema {
    /// Such as `aten::mm`.
    pub name: std::sync::Arc<str>,
    /// Such as `out`; empty for the default.
    pub overload: String,
    /// In order.
    pub arguments: Vec<String>,
}

impl Schema {
    /// The schema of one overload.
    pub fn new<'a>(name: &str, overload: &str, arguments: impl IntoIterator<Item = &'a str>) -> Self {
        Self {
            name: name.into(),
            overload: overload.into(),
            arguments: arguments.into_iter().map(String::from).collect(),
        }
    }

    /// The position of the first of several names, joined by `|`, that this overload has.
    pub fn position(&self, names: &str) -> Option<usize> {
        names.split('|').find_map(|name| self.arguments.iter().position(|argument| argument == name))
    }
}

/// One operator call that has run: its shapes and scalars, and none of its data.
///
/// Arguments go by the names in the operator's libtorch schema, such as `self` and `mat2` for `aten::mm`.
#[derive(Clone, Copy, Debug)]
pub struct Call<'a> {
    pub(crate) schema: &'a Schema,
    pub(crate) arguments: &'a [Value<'a>],
    pub(crate) results: &'a [Value<'a>],
}

impl<'a> Call<'a> {
    /// The operator's name without its overload, such as `aten::mm`.
    pub fn operator(&self) -> &'a str {
        &self.schema.name
    }

    /// The shape of the tensor argument of that name.
    pub fn shape(&self, argument: &str) -> Option<&'a [i64]> {
        self.value(argument)?.tensor().and_then(plain_shape)
    }

    /// The integer argument of that name. A boolean is 0 or 1.
    pub fn int(&self, argument: &str) -> Option<i64> {
        if let Value::Int(value) = self.value(argument)? { Some(*value) } else { None }
    }

    /// The floating-point argument of that name.
    pub fn float(&self, argument: &str) -> Option<f64> {
        if let Value::Float(value) = self.value(argument)? { Some(*value) } else { None }
    }

    /// The list of integers or booleans of that name.
    pub fn ints(&self, argument: &str) -> Option<&'a [i64]> {
        if let Value::Ints(values) = self.value(argument)? { Some(values) } else { None }
    }

    /// The shapes of the tensor arguments, in order.
    pub fn input_shapes(&self) -> Vec<&'a [i64]> {
        self.arguments.iter().flat_map(Value::tensors).filter_map(plain_shape).collect()
    }

    /// The shapes of the tensor results, in order.
    pub fn output_shapes(&self) -> Vec<&'a [i64]> {
        self.results.iter().flat_map(Value::tensors).filter_map(plain_shape).collect()
    }

    pub(crate) fn value(&self, names: &str) -> Option<&'a Value<'a>> {
        self.arguments.get(self.schema.position(names)?)
    }

    pub(crate) fn flag(&self, argument: &str) -> bool {
        self.int(argument).is_some_and(|value| value != 0)
    }
}

/// A nested tensor has no single shape.
fn plain_shape(tensor: TensorInfo<'_>) -> Option<&[i64]> {
    (!matches!(tensor.layout, Layout::Nested { .. })).then_some(tensor.shape)
}
