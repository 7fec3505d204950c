//! Prices a call, with the user's formula or else with the built-in one.

use std::collections::BTreeMap;
use std::hint::cold_path;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use tch_flops_report::build::{self, Fault};
use tch_flops_report::{Causal, Dtype, Error, Flops, Location, Phase};

use crate::call::{Call, Part, first_dtype};
use crate::formula::{Class, Cost, Tf32};
use crate::observed::Operator;
use crate::panic_message::panic_message;

/// An error suggests this many names, which is as many as a reader takes in at a glance.
const MOST_SUGGESTIONS: usize = 3;
/// A suggested name may differ by one edit, and by one more for this many characters.
const CHARACTERS_PER_EDIT: usize = 4;

#[derive(Clone)]
pub(crate) struct UserFormula {
    pub flops: Arc<dyn Fn(&Call<'_>) -> u128 + Send + Sync>,
    pub at: Location,
}

#[derive(Clone, Default)]
pub(crate) struct Pricing {
    pub causal: Causal,
    /// By operator name, with its namespace.
    pub user_formulas: BTreeMap<String, UserFormula>,
}

impl Pricing {
    #[inline]
    pub fn user_formula(&self, operator: &Operator) -> Option<&UserFormula> {
        if self.user_formulas.is_empty() { None } else { self.look_up_user_formula(operator) }
    }

    #[cold]
    fn look_up_user_formula(&self, operator: &Operator) -> Option<&UserFormula> {
        self.user_formulas.get(&*operator.schema.name)
    }

    /// `None` if no formula covers the call.
    #[inline(always)]
    pub fn cost(&self, operator: &Operator, call: &Call<'_>, dtype: Dtype) -> Result<Option<Cost>, Box<Fault>> {
        match self.user_formula(operator) {
            Some(UserFormula { flops, at }) => {
                cold_path();
                user_cost(call.operator(), *at, || flops(call)).map(Some)
            }
            None => Ok(operator.class.formula().and_then(|formula| formula.price(call, dtype, self.causal))),
        }
    }

    /// Whether being that part changes nothing of a call's cost, or of its backward's.
    #[inline]
    pub fn is_charged_as_if_alone(&self, part: &Part) -> bool {
        matches!((part, self.causal), (Part::Whole, _) | (Part::CausalAttention(_), Causal::Full))
    }

    /// Every overload that has a user's formula.
    pub fn with_user_formulas(&self, operators: &[&'static Operator]) -> Result<Vec<&'static Operator>, Error> {
        let mut found = Vec::new();
        for (name, formula) in &self.user_formulas {
            let known_before = found.len();
            found.extend(operators.iter().filter(|operator| *operator.schema.name == **name));
            if found.len() == known_before {
                return Err(build::unknown_operator_error(name.clone(), formula.at, near_matches(name, operators)));
            }
        }
        Ok(found)
    }
}

/// Whether a call with no formula of the user's is work that a count records in that phase.
#[inline]
pub(crate) fn is_counted_in(operator: &Operator, phase: Phase) -> bool {
    phase == Phase::Backward || !matches!(operator.class, Class::CountedInBackward(_))
}

/// Runs a formula of the user's, which was given `at` that place.
#[inline(never)]
pub(crate) fn user_cost(operator: &str, at: Location, formula: impl Fn() -> u128) -> Result<Cost, Box<Fault>> {
    match catch_unwind(AssertUnwindSafe(formula)) {
        Ok(work) => Ok(Cost { work, rebuild: 0 }),
        Err(panic) => {
            let message = panic_message(&*panic).to_owned();
            Err(Box::new(Fault::Formula { operator: operator.into(), message, at }))
        }
    }
}

/// Forward work that a backward kernel does again is recompute.
#[inline]
pub(crate) fn in_phase(Cost { work, rebuild }: Cost, phase: Phase) -> Flops {
    match phase {
        Phase::Backward => Flops::new(0, work, rebuild),
        _ => build::flops_in(phase, work.saturating_add(rebuild)),
    }
}

/// What the call computed in.
#[inline(always)]
pub(crate) fn compute_dtype(operator: &Operator, call: &Call<'_>, tf32: Tf32) -> Dtype {
    let Some(formula) = operator.class.formula() else {
        return first_dtype(call.arguments).unwrap_or(Dtype::Other);
    };
    let may_be_tf32 = tf32.cublas || tf32.cudnn_convolution || tf32.cudnn_rnn;
    match formula.dtype(call) {
        Dtype::Fp32 if may_be_tf32 => {
            cold_path();
            if formula.library.runs_as_tf32(call, &formula.operands, tf32) { Dtype::Tf32 } else { Dtype::Fp32 }
        }
        dtype => dtype,
    }
}

fn near_matches(name: &str, operators: &[&'static Operator]) -> Vec<String> {
    let stem = |name: &str| name.rsplit("::").next().unwrap_or(name).trim_matches('_').to_lowercase();
    let wanted = stem(name.split('.').next().unwrap_or(name));
    let with_distance = |operator: &&'static Operator| {
        (strsim::damerau_levenshtein(&wanted, &stem(&operator.schema.name)), &*operator.schema.name)
    };
    let most_edits = 1 + wanted.len() / CHARACTERS_PER_EDIT;
    let mut near: Vec<_> = operators.iter().map(with_distance).filter(|&(edits, _)| edits <= most_edits).collect();
    near.sort_by_key(|&(edits, name)| (edits, name.len(), name));
    near.dedup();
    near.into_iter().take(MOST_SUGGESTIONS).map(|(_, name)| name.to_owned()).collect()
}
