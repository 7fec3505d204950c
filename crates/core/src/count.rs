//! One running count: what a front end calls.

use std::borrow::Cow;
use std::hint::cold_path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use smallvec::SmallVec;
use tch_flops_report::build::Fault;
use tch_flops_report::{Dtype, Error, Flops, Location, Parameters, Phase, ProblemKind, Report};

use crate::buffers::Buffers;
use crate::call::{Call, Part};
use crate::context::{Context, NodeId};
use crate::event::{CallDetails, Event, PackedPrice, PlainEvent, Price, PricedCall};
use crate::formula::Cost;
use crate::lazy_state::{LazyState, Outcome};
use crate::masks::MaskReading;
use crate::measure::{BufferedCall, MeasuredCall, ModuleEvent, StorageChange, StorageNames};
use crate::observed::{ObservedCall, Operator, UsedWeights};
use crate::place::{CallOrigin, NodeLifetime, ReplayLog};
use crate::pricing::{compute_dtype, in_phase, user_cost};
use crate::problems;
use crate::settings::Settings;
use crate::state::CountState;
use crate::weight_names::{SignOfUse, WeightNames};

/// A count from its start to its report. Any thread may tell it what that thread runs.
///
/// A call is priced at once, and then waits in its thread's buffer. Buffers are merged, and their calls placed and
/// summed, when one is full or an answer is needed.
pub struct Count {
    settings: Arc<Settings>,
    names: Option<Arc<WeightNames>>,
    started_at: Location,
    buffers: Buffers,
    state: Mutex<LazyState>,
    is_dry_run: AtomicBool,
    wants_node_lifetimes: AtomicBool,
    /// The first reason not to trust the rows.
    fault: OnceLock<Box<Fault>>,
    /// What the first failure of the observer said.
    observer_failure: OnceLock<String>,
}

impl Count {
    /// Starts a count on the thread of `context`. With no `names`, rows come from scopes alone.
    pub fn new(
        settings: Arc<Settings>,
        names: Option<Arc<WeightNames>>,
        context: Context,
        started_at: Location,
    ) -> Self {
        let state = LazyState::new(settings.clone(), names.clone(), context.next_node, started_at);
        Self {
            settings,
            names,
            started_at,
            buffers: Buffers::new(),
            state: Mutex::new(state),
            is_dry_run: context.is_dry_run.into(),
            wants_node_lifetimes: false.into(),
            fault: OnceLock::new(),
            observer_failure: OnceLock::new(),
        }
    }

    /// Those that it was started with.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// Counts one operator call.
    #[inline(always)]
    pub fn record_call(&self, observed: &ObservedCall<'_>) {
        let ObservedCall { operator, call, context, part, .. } = *observed;
        let (pricing, phase) = (&self.settings.pricing, context.phase());
        if !pricing.covers(operator, phase) {
            return;
        }
        let dtype = compute_dtype(operator, &call, observed.tf32);
        let cost = pricing.cost(operator, &call, dtype).unwrap_or_else(|fault| {
            self.fail(*fault);
            None
        });
        let is_usual = !self.settings.runs_user_code() && pricing.is_charged_as_if_alone(&part);
        let price = match cost.filter(|cost| is_usual && cost.rebuild == 0).and_then(|cost| cost.work.try_into().ok()) {
            Some(flops) => PackedPrice::Usual { operator, dtype, flops },
            None => PackedPrice::Other(self.other_price(
                operator,
                &call,
                dtype,
                cost.map(|cost| in_phase(cost, phase)),
                part,
            )),
        };
        let origin = || CallOrigin {
            phase,
            thread: context.next_node.thread,
            running_node: context.running_node,
            nodes: Some(observed.nodes.clone()),
            weights: observed.weights,
        };
        self.push_call(|| PricedCall { origin: origin(), price }, &context);
    }

    #[cold]
    fn other_price(
        &self,
        operator: &'static Operator,
        call: &Call<'_>,
        dtype: Dtype,
        flops: Option<Flops>,
        part: Part,
    ) -> Box<Price> {
        let priced_at = self.settings.pricing.user_formula(operator).map(|formula| formula.at);
        let needs_details = priced_at.is_some() || !self.settings.callbacks.is_empty();
        let details = needs_details.then(|| details_of(call, priced_at));
        Box::new(Price { operator: Cow::Borrowed(&operator.schema.name), dtype, flops, part, details })
    }

    /// Takes note of an attention's mask, and gives the `part` for a call under it. `None` if it is unreadable.
    ///
    /// Callbacks hear of each call with its FLOPs, so with any of those this waits for the mask's device.
    pub fn add_mask(&self, reading: MaskReading) -> Option<Part> {
        self.state.lock().get().masks.add(reading, !self.settings.callbacks.is_empty())
    }

    /// Measures one call of any operator.
    ///
    /// A peak depends on the order of all threads' calls. So unless the operator only views, take one lock to find the
    /// storages that have changed, record those, and call this.
    #[inline]
    pub fn record_measured(&self, call: &MeasuredCall<'_>) {
        let event = || {
            let mut buffered = BufferedCall::new(call);
            if self.settings.memory && !call.operator.only_views() {
                buffered.add_storages(call.tensors, self.names.as_deref());
            }
            Event::Plain(PlainEvent::Measured(buffered))
        };
        self.buffers.push(event, || self.merge());
    }

    /// Takes note of storages that were freed or resized after the last call that was recorded.
    #[inline]
    pub fn record_storage_changes(&self, changes: &[StorageChange]) {
        if !changes.is_empty() {
            self.push(PlainEvent::StoragesChanged(SmallVec::from_slice(changes)));
        }
    }

    /// Tells a count that measures memory of a module that a plan could checkpoint. Only forward matters.
    pub fn record_module(&self, event: ModuleEvent, context: Context) {
        if self.settings.memory && context.running_node.is_none() {
            self.push(PlainEvent::Module { event, thread: context.next_node.thread });
        }
    }

    /// Says what storages are for, for a front end that knows. Call it just before the end.
    pub fn name_storages(&self, names: StorageNames) {
        self.push(PlainEvent::StoragesNamed(names));
    }

    /// Takes time in which the count was paused off its wall time. Call it just before the end.
    pub fn leave_out_time(&self, paused: Duration) {
        self.state.lock().leave_out_time(paused);
    }

    /// Counts work that went around the dispatcher. Outside forward, only the forward part of `flops` is charged.
    pub fn add_flops(&self, operator: &str, dtype: Dtype, flops: Flops, at: Location, context: Context) {
        let flops = match context.phase() {
            Phase::Forward => flops,
            phase => in_phase(Cost { work: flops.forward, rebuild: 0 }, phase),
        };
        self.push_outside_call(operator, dtype, Some(flops), Some(at), context);
    }

    /// Counts a call that went around the dispatcher, with a formula of the user's that may panic.
    pub fn add_call(&self, operator: &str, dtype: Dtype, formula: impl Fn() -> u128, at: Location, context: Context) {
        let cost = user_cost(operator, at, formula).map_err(|fault| self.fail(*fault)).ok();
        self.push_outside_call(operator, dtype, cost.map(|cost| in_phase(cost, context.phase())), Some(at), context);
    }

    /// Lists as uncounted a call that went around the dispatcher.
    pub fn add_uncounted(&self, operator: &str, context: Context) {
        self.push_outside_call(operator, Dtype::Other, None, None, context);
    }

    /// Opens a scope inside the open ones. Dots separate levels.
    pub fn open_scope(&self, name: &str, at: Location, context: Context) {
        self.push(PlainEvent::ScopeOpened { name: name.into(), at, now: context.next_node });
    }

    /// Closes the innermost scope.
    pub fn close_scope(&self, context: Context) {
        self.push(PlainEvent::ScopeClosed { inner_scopes: 0, now: context.next_node });
    }

    /// Closes a scope while `inner_scopes` others are open inside it. [`finish`](Self::finish) then fails.
    pub fn close_outer_scope(
        &self,
        inner_scopes: usize,
        closed: (&str, Location),
        innermost: (&str, Location),
        context: Context,
    ) {
        self.push(PlainEvent::ScopeClosed { inner_scopes, now: context.next_node });
        self.fail(Fault::ScopeOrder { closed: (closed.0.into(), closed.1), open: (innermost.0.into(), innermost.1) });
    }

    /// Writes the rows of this thread's calls to `log`, until [`end_segment`](Self::end_segment).
    pub fn begin_first_run(&self, log: Arc<ReplayLog>, context: Context) {
        self.push(Event::FirstRunBegan { log, now: context.next_node });
    }

    /// Places this thread's calls as their first run's were, until [`end_segment`](Self::end_segment).
    ///
    /// `scopes` is the path that was open then. That is enough unless rows come from weights, which needs the `log`.
    pub fn begin_recompute(&self, scopes: &str, log: Option<Arc<ReplayLog>>, context: Context) {
        let Context { next_node: now, running_node, .. } = context;
        self.push(Event::RecomputeBegan { scopes: scopes.into(), log, now, running_node });
    }

    /// Takes note that this thread's recompute leaves out a call of its first run, so that later ones keep their rows.
    pub fn skip_call(&self, operator: &str, context: Context) {
        self.push(Event::CallSkipped { operator: operator.into(), now: context.next_node });
    }

    /// Ends this thread's latest first run or recompute.
    pub fn end_segment(&self, context: Context) {
        self.push(Event::SegmentEnded { now: context.next_node });
    }

    /// Whether the count has grown so long that it forgets dead graphs. It then needs [`watch_node`](Self::watch_node).
    #[inline]
    pub fn wants_node_lifetimes(&self) -> bool {
        self.wants_node_lifetimes.load(Ordering::Relaxed)
    }

    /// Keeps the rows of the nodes around `node` for as long as that one is alive.
    pub fn watch_node(&self, node: NodeId, lifetime: Arc<dyn NodeLifetime>) {
        self.push(Event::NodeWatched { node, lifetime });
    }

    /// Takes note that a named weight was the table of an embedding.
    pub fn record_embedding(&self, weight: u32) {
        self.push(PlainEvent::UsedAsEmbedding { weight });
    }

    /// Says what else was seen of the named weights, so that the advice is true if no counted operator used one.
    pub fn record_sign_of_use(&self, sign: SignOfUse) {
        self.push(PlainEvent::WeightsUsed(sign));
    }

    /// Takes note that observing has failed, so some work may be missing.
    pub fn record_observer_failure(&self, message: &str) {
        self.observer_failure.get_or_init(|| message.into());
    }

    /// Puts parameters in a row, for a front end that knows its modules. Parameters with one `set` are the same
    /// weights in every report, so that a merge counts them once.
    pub fn add_parameters(&self, path: Arc<str>, parameters: Parameters, set: u64) {
        self.push(PlainEvent::ModuleParameters { path, parameters, set });
    }

    /// Adds a problem that a front end has found. The message gives the fact and the fix.
    pub fn add_problem(&self, kind: ProblemKind, message: String) {
        self.state().other_problems.push((kind, message));
    }

    /// The work that has its row by now, with no problems and no named weights.
    pub fn report_so_far(&self) -> Report {
        self.state().report_so_far()
    }

    /// The path that the backward of a node is charged to.
    pub fn path_of(&self, node: NodeId) -> Arc<str> {
        self.state().placer.path_of(node)
    }

    /// The path of the row whose weight was used last.
    pub fn last_weighted_path(&self) -> Option<Arc<str>> {
        self.state().placer.last_weighted_path()
    }

    /// The report. `parameters` has the size of each named weight.
    ///
    /// # Errors
    /// The rows cannot be trusted, or a strict count may be too low. The error holds the report.
    pub fn finish(&self, parameters: &[Parameters]) -> Result<Report, Error> {
        if !self.settings.callbacks.is_empty() {
            self.state().place_all();
            self.run_callbacks();
        }
        let is_dry_run = self.is_dry_run.load(Ordering::Relaxed);
        let Outcome { mut report, overflow, device_failure } = self.merged().finish(parameters, is_dry_run);
        if let Some(message) = self.observer_failure.get().or(device_failure.as_ref()) {
            self.record_observer_failure(message);
            problems::add_observer_failure(&mut report, message, self.started_at);
        }
        match self.fault.get().map(|fault| (**fault).clone()).or(overflow).or_else(|| self.fault_if_strict(&report)) {
            Some(fault) => Err(fault.into_error(report)),
            None => Ok(report),
        }
    }

    #[inline(always)]
    fn push_call(&self, call: impl FnOnce() -> PricedCall, context: &Context) {
        if context.is_dry_run {
            cold_path();
            self.is_dry_run.store(true, Ordering::Relaxed);
        }
        self.buffers.push(|| Event::Plain(PlainEvent::Call(call())), || self.merge());
        if !self.settings.callbacks.is_empty() {
            cold_path();
            self.run_callbacks();
        }
    }

    fn push_outside_call(
        &self,
        operator: &str,
        dtype: Dtype,
        flops: Option<Flops>,
        priced_at: Option<Location>,
        context: Context,
    ) {
        let origin = CallOrigin {
            phase: context.phase(),
            thread: context.next_node.thread,
            running_node: context.running_node,
            nodes: None,
            weights: UsedWeights::default(),
        };
        let details = Some(Box::new(CallDetails { priced_at, input_shapes: vec![], output_shapes: vec![] }));
        let price = Price { operator: Cow::Owned(operator.into()), dtype, flops, part: Part::Whole, details };
        self.push_call(|| PricedCall { origin, price: PackedPrice::Other(Box::new(price)) }, &context);
    }

    #[inline]
    fn push(&self, event: impl Into<Event>) {
        self.buffers.push(|| event.into(), || self.merge());
    }

    #[cold]
    fn merge(&self) {
        drop(self.merged());
    }

    /// The state, with every event so far in it.
    fn state(&self) -> MappedMutexGuard<'_, CountState> {
        MutexGuard::map(self.merged(), LazyState::get)
    }

    fn merged(&self) -> MutexGuard<'_, LazyState> {
        let mut state = self.state.lock();
        self.buffers.drain(|event| state.record(event));
        self.wants_node_lifetimes.store(state.wants_node_lifetimes(), Ordering::Relaxed);
        state
    }

    /// Callbacks run without the lock, since they may ask where they are.
    #[inline(never)]
    fn run_callbacks(&self) {
        let ready = std::mem::take(&mut self.state().ready_for_callbacks);
        for event in &ready {
            let faults = self.settings.callbacks.iter().filter_map(|callback| callback.run(event).err());
            faults.for_each(|fault| self.fail(*fault));
        }
    }

    #[cold]
    fn fail(&self, fault: Fault) {
        self.fault.get_or_init(|| Box::new(fault));
    }

    fn fault_if_strict(&self, report: &Report) -> Option<Fault> {
        let at = self.started_at;
        let failed = self.observer_failure.get().map(|message| Fault::Observer { message: message.clone(), at });
        let uncounted = || (!report.uncounted().is_empty()).then_some(Fault::Uncounted { at });
        failed.or_else(uncounted).filter(|_| self.settings.strict)
    }
}

fn details_of(call: &Call<'_>, priced_at: Option<Location>) -> Box<CallDetails> {
    let owned = |shapes: Vec<&[i64]>| shapes.into_iter().map(<[i64]>::to_vec).collect();
    let (input_shapes, output_shapes) = (owned(call.input_shapes()), owned(call.output_shapes()));
    Box::new(CallDetails { priced_at, input_shapes, output_shapes })
}
