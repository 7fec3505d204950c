//! What a user has chosen for a counter.

use std::sync::Arc;

use tch_flops_report::{Causal, Error, Location};

use crate::call::Call;
use crate::callback::{Callback, OperatorEvent};
use crate::observed::Operator;
use crate::pricing::{Pricing, UserFormula};

/// The settings that a counter's counts share.
#[derive(Clone, Default)]
pub struct Settings {
    pub(crate) pricing: Pricing,
    pub(crate) callbacks: Vec<Callback>,
    /// Whether uncounted work, or a failure to observe, is an error.
    pub strict: bool,
    /// Whether every operator is timed.
    pub time: bool,
    /// Whether every tensor's memory is followed.
    pub memory: bool,
}

impl Settings {
    /// How much of a causal attention is charged.
    pub fn causal(&self) -> Causal {
        self.pricing.causal
    }

    /// Changes [`causal`](Self::causal).
    pub fn set_causal(&mut self, causal: Causal) {
        self.pricing.causal = causal;
    }

    /// Prices every overload of `operator` with `flops`. A name with no namespace is in `aten`.
    pub fn add_formula(
        &mut self,
        operator: &str,
        flops: impl Fn(&Call<'_>) -> u128 + Send + Sync + 'static,
        at: Location,
    ) {
        let name = if operator.contains("::") { operator.to_owned() } else { format!("aten::{operator}") };
        self.pricing.user_formulas.insert(name, UserFormula { flops: Arc::new(flops), at });
    }

    /// Calls `callback` for each operator, once its row is known.
    pub fn add_callback(&mut self, callback: impl Fn(&OperatorEvent) + Send + Sync + 'static, at: Location) {
        self.callbacks.push(Callback { call: Arc::new(callback), at });
    }

    /// Whether the user gave a formula for the operator. A count then sees it whole, and not its parts.
    #[inline]
    pub fn has_user_formula(&self, operator: &Operator) -> bool {
        self.pricing.user_formula(operator).is_some()
    }

    /// Those among `operators` that have a formula of the user's.
    ///
    /// # Errors
    /// A formula names none of them.
    pub fn with_user_formulas(&self, operators: &[&'static Operator]) -> Result<Vec<&'static Operator>, Error> {
        self.pricing.with_user_formulas(operators)
    }

    /// Whether a count must hear of every operator.
    #[inline]
    pub fn measures(&self) -> bool {
        self.time || self.memory
    }

    /// Whether recording a call may run a formula or a callback of the user's.
    #[inline]
    pub fn runs_user_code(&self) -> bool {
        !self.callbacks.is_empty() || !self.pricing.user_formulas.is_empty()
    }
}
