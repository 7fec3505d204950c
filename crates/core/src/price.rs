//! What a call is charged.

use std::borrow::Cow;
use std::hint::cold_path;
use std::sync::Arc;

use tch_flops_report::build::{self, Fault};
use tch_flops_report::{Dtype, Flops, Location, Phase};

use crate::call::{Call, Part};
use crate::observed::{CallValues, ObservedCall, Operator};
use crate::pricing::{compute_dtype, in_phase};
use crate::settings::Settings;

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
    /// A formula of the user's that panics is told to `fail`, and leaves the call uncounted.
    #[inline(always)]
    pub fn of(observed: &ObservedCall<impl CallValues>, settings: &Settings, fail: impl FnOnce(Fault)) -> Self {
        let ObservedCall { operator, context, part, tf32, .. } = *observed;
        observed.values.read(|arguments, results| {
            let call = operator.call(arguments, results);
            let dtype = compute_dtype(operator, &call, tf32);
            let cost = settings.pricing.cost(operator, &call, dtype).map_err(|fault| fail(*fault)).unwrap_or(None);
            let is_usual = !settings.runs_user_code() && settings.pricing.is_charged_as_if_alone(&part);
            match cost.filter(|cost| is_usual && cost.rebuild == 0).and_then(|cost| cost.work.try_into().ok()) {
                Some(flops) => Self::Usual { operator, dtype, flops },
                None => {
                    cold_path();
                    let flops = cost.map(|cost| in_phase(cost, context.phase()));
                    let details = CallDetails::if_needed(operator, &call, settings);
                    Self::Other(Box::new(Price {
                        operator: Cow::Borrowed(&operator.schema.name),
                        dtype,
                        flops,
                        part,
                        details,
                    }))
                }
            }
        })
    }

    /// This takes its details, so call it once.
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

impl CallDetails {
    #[inline(never)]
    fn if_needed(operator: &Operator, call: &Call<'_>, settings: &Settings) -> Option<Box<Self>> {
        let priced_at = settings.pricing.user_formula(operator).map(|formula| formula.at);
        let owned = |shapes: Vec<&[i64]>| shapes.into_iter().map(<[i64]>::to_vec).collect();
        (priced_at.is_some() || !settings.callbacks.is_empty()).then(|| {
            Box::new(Self {
                priced_at,
                input_shapes: owned(call.input_shapes()),
                output_shapes: owned(call.output_shapes()),
            })
        })
    }
}
