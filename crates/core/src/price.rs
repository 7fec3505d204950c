//! What a call is charged.

use std::borrow::Cow;
use std::sync::Arc;

use tch_flops_report::{Dtype, Flops, Location, Phase, build};

use crate::call::Part;
use crate::observed::Operator;

#[derive(Clone, Hash)]
pub(crate) struct Price {
    /// Borrowed from the dispatcher's operators, and owned for work that the user added.
    pub operator: Cow<'static, Arc<str>>,
    pub dtype: Dtype,
    /// `None` if it is uncounted.
    pub flops: Option<Flops>,
    pub part: Part,
    pub details: Option<Box<CallDetails>>,
}

/// A [`Price`] in a fifth of the room, since large events push a small step's tensors out of the CPU's caches.
#[derive(Clone)]
pub(crate) enum PackedPrice {
    /// Of a call that stands alone, has no details, and whose FLOPs are all of its own phase.
    Usual {
        operator: &'static Operator,
        dtype: Dtype,
        flops: u64,
    },
    Other(Box<Price>),
}

impl PackedPrice {
    /// It can be unpacked only once.
    #[inline]
    pub fn unpack(&mut self, phase: Phase) -> Price {
        match self {
            &mut Self::Usual { operator, dtype, flops } => {
                let (operator, flops) = (Cow::Borrowed(&operator.schema.name), build::flops_in(phase, flops.into()));
                Price { operator, dtype, flops: Some(flops), part: Part::Whole, details: None }
            }
            Self::Other(price) => Price { operator: price.operator.clone(), details: price.details.take(), ..**price },
        }
    }
}

/// What only errors and callbacks need.
#[derive(Clone, Hash)]
pub(crate) struct CallDetails {
    /// Where the user gave its formula or its FLOPs.
    pub priced_at: Option<Location>,
    pub input_shapes: Vec<Vec<i64>>,
    pub output_shapes: Vec<Vec<i64>>,
}
