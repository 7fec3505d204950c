//! One running count: what a front end calls.

use std::borrow::Cow;
use std::hint::cold_path;
use std::mem::discriminant;
use std::ops::Range;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tch_flops_report::build::Fault;
use tch_flops_report::{Dtype, Error, Flops, Location, Parameters, Phase, ProblemKind, Report};

use crate::call::Part;
use crate::context::{Context, NodeId, Renumbering};
use crate::event::{Event, PlainEvent, PricedCall};
use crate::formula::Cost;
use crate::lazy_state::Outcome;
use crate::masks::MaskReading;
use crate::measure::{BufferedCall, MeasuredCall, ModuleEvent, StorageChange, StorageNames};
use crate::observed::{CallValues, ObservedCall, UsedWeights};
use crate::place::{CallOrigin, NodeLifetime, ReplayLog};
use crate::price::{CallDetails, PackedPrice, Price};
use crate::pricing::{in_phase, is_counted_in, user_cost};
use crate::problems;
use crate::recorder::Recorder;
use crate::repeat::{Fingerprint, Kind};
use crate::settings::Settings;
use crate::start::Start;
use crate::weight_names::{SignOfUse, WeightNames};

/// A count from its start to its report. Any thread may tell it what that thread runs.
pub struct Count {
    recorder: Recorder,
    is_dry_run: AtomicBool,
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
        Self {
            recorder: Recorder::new(Start { settings, names, first_node: context.next_node, at: started_at }),
            is_dry_run: context.is_dry_run.into(),
            fault: OnceLock::new(),
            observer_failure: OnceLock::new(),
        }
    }

    /// The settings that it was started with.
    #[inline]
    pub fn settings(&self) -> &Settings {
        &self.recorder.start.settings
    }

    /// Counts one operator call.
    #[inline(always)]
    pub fn record_call(&self, observed: ObservedCall<impl CallValues>) {
        let ObservedCall { operator, context, part, tf32, weights, .. } = observed;
        if self.settings().has_user_formula(operator) {
            return self.record_call_with_user_formula(observed);
        }
        if is_counted_in(operator, context.phase()) {
            self.note_if_dry_run(&context);
            let origin = origin_of(&context, Some(observed.nodes.clone()), weights);
            let fingerprint = Fingerprint::new(Kind::Call).with(ptr::from_ref(operator)).with(part).with(tf32);
            let fingerprint = fingerprint.with(origin.renumbered(self.renumbering())).with(&observed.values);
            if !self.recorder.repeat.advance(fingerprint) {
                cold_path();
                self.record_new_call(fingerprint, PricedCall { origin, price: self.price(&observed) });
            }
        }
    }

    /// The user's formula may give another price for the same call, so it runs each time.
    #[inline(always)]
    fn record_call_with_user_formula(&self, observed: ObservedCall<impl CallValues>) {
        cold_path();
        let ObservedCall { context, weights, .. } = observed;
        let price = self.price(&observed).unpack(context.phase());
        self.note_if_dry_run(&context);
        self.record_priced(origin_of(&context, Some(observed.nodes), weights), price);
    }

    fn record_priced(&self, origin: CallOrigin, price: Price) {
        let fingerprint = Fingerprint::new(Kind::PricedCall).with(origin.renumbered(self.renumbering())).with(&price);
        if !self.recorder.repeat.advance(fingerprint) {
            self.record_new_call(fingerprint, PricedCall { origin, price: PackedPrice::Other(Box::new(price)) });
        }
    }

    #[inline(always)]
    fn price(&self, observed: &ObservedCall<impl CallValues>) -> PackedPrice {
        PackedPrice::of(observed, self.settings(), |fault| self.fail(fault))
    }

    /// Takes note of an attention's mask, and gives the `part` for a call under it. `None` if it is unreadable.
    ///
    /// Callbacks hear of each call with its FLOPs, so with any of those this waits for the mask's device.
    pub fn add_mask(&self, reading: MaskReading) -> Option<Part> {
        self.recorder.lock_state().masks.add(reading, !self.settings().callbacks.is_empty())
    }

    /// Measures one call of any operator.
    ///
    /// A peak depends on the order of all threads' calls. So unless the operator only views, take one lock to find the
    /// storages that have changed, record those, and call this.
    #[inline(always)]
    pub fn record_measured(&self, call: &MeasuredCall<'_>) {
        let MeasuredCall { operator, context, first_node, duration, tensors, is_grad_enabled } = *call;
        let fingerprint = Fingerprint::new(Kind::Measured)
            .with(ptr::from_ref(operator))
            .with(self.renumbering().context(context))
            .with(context.next_node.number.wrapping_sub(first_node))
            .with((is_grad_enabled, discriminant(duration)))
            .with(tensors);
        if !self.recorder.repeat.advance_timed(fingerprint, duration.on_host()) {
            self.record_new_measured(call, fingerprint);
        }
    }

    #[inline(never)]
    fn record_new_measured(&self, call: &MeasuredCall<'_>, fingerprint: Fingerprint) {
        self.recorder.record_new(fingerprint, || {
            let mut buffered = BufferedCall::new(call);
            if self.settings().memory && !call.operator.only_views() {
                buffered.add_storages(call.tensors, self.recorder.start.names.as_deref());
            }
            PlainEvent::Measured(buffered)
        });
    }

    /// Takes note of storages that were freed or resized after the last call that was recorded.
    #[inline]
    pub fn record_storage_changes(&self, changes: &[StorageChange]) {
        if !changes.is_empty() {
            self.recorder.record(Kind::StoragesChanged, changes, |changes| PlainEvent::StoragesChanged(changes.into()));
        }
    }

    /// Tells a count that measures memory of a module that a plan could checkpoint. Only forward matters.
    pub fn record_module(&self, event: ModuleEvent, context: Context) {
        if self.settings().memory && context.running_node.is_none() {
            let thread = context.next_node.thread;
            self.recorder.record(Kind::Module, (event, thread), |(event, thread)| PlainEvent::Module { event, thread });
        }
    }

    /// Says what storages are for, for a front end that knows. Call it just before the end.
    pub fn name_storages(&self, names: StorageNames) {
        self.recorder.record(Kind::StoragesNamed, names, PlainEvent::StoragesNamed);
    }

    /// Takes time in which the count was paused off its wall time. Call it just before the end.
    pub fn leave_out_time(&self, paused: Duration) {
        self.recorder.leave_out_time(paused);
    }

    /// Counts work that went around the dispatcher. Outside forward, only the forward part of `flops` is charged.
    pub fn add_flops(&self, operator: &str, dtype: Dtype, flops: Flops, at: Location, context: Context) {
        let flops = match context.phase() {
            Phase::Forward => flops,
            phase => in_phase(Cost { work: flops.forward, rebuild: 0 }, phase),
        };
        self.record_outside_call(operator, dtype, Some(flops), Some(at), context);
    }

    /// Counts a call that went around the dispatcher, with a formula of the user's that may panic.
    pub fn add_call(&self, operator: &str, dtype: Dtype, formula: impl Fn() -> u128, at: Location, context: Context) {
        let cost = user_cost(operator, at, formula).map_err(|fault| self.fail(*fault)).ok();
        self.record_outside_call(operator, dtype, cost.map(|cost| in_phase(cost, context.phase())), Some(at), context);
    }

    /// Lists as uncounted a call that went around the dispatcher.
    pub fn add_uncounted(&self, operator: &str, context: Context) {
        self.record_outside_call(operator, Dtype::Other, None, None, context);
    }

    /// Opens a scope inside the open ones. Dots separate levels.
    pub fn open_scope(&self, name: &str, at: Location, context: Context) {
        let now = context.next_node;
        let facts = (name, at, self.renumbering().node(now));
        self.recorder.record(Kind::ScopeOpened, facts, |_| PlainEvent::ScopeOpened { name: name.into(), at, now });
    }

    /// Closes the innermost scope.
    pub fn close_scope(&self, context: Context) {
        self.record_closed_scope(0, context.next_node);
    }

    fn record_closed_scope(&self, inner_scopes: usize, now: NodeId) {
        let facts = (inner_scopes, self.renumbering().node(now));
        self.recorder.record(Kind::ScopeClosed, facts, |_| PlainEvent::ScopeClosed { inner_scopes, now });
    }

    /// Closes a scope while `inner_scopes` others are open inside it. [`finish`](Self::finish) then fails.
    pub fn close_outer_scope(
        &self,
        inner_scopes: usize,
        closed: (&str, Location),
        innermost: (&str, Location),
        context: Context,
    ) {
        self.record_closed_scope(inner_scopes, context.next_node);
        self.fail(Fault::ScopeOrder { closed: (closed.0.into(), closed.1), open: (innermost.0.into(), innermost.1) });
    }

    /// Writes the rows of this thread's calls to `log`, until [`end_segment`](Self::end_segment).
    pub fn begin_first_run(&self, log: Arc<ReplayLog>, context: Context) {
        self.recorder.record_unrepeatable(Event::FirstRunBegan { log, now: context.next_node });
    }

    /// Places this thread's calls as their first run's were, until [`end_segment`](Self::end_segment).
    ///
    /// `scopes` is the path that was open then. That is enough unless rows come from weights, which needs the `log`.
    pub fn begin_recompute(&self, scopes: &str, log: Option<Arc<ReplayLog>>, context: Context) {
        let Context { next_node: now, running_node, .. } = context;
        self.recorder.record_unrepeatable(Event::RecomputeBegan { scopes: scopes.into(), log, now, running_node });
    }

    /// Takes note that this thread's recompute leaves out a call of its first run, so that later ones keep their rows.
    pub fn skip_call(&self, operator: &str, context: Context) {
        self.recorder.record_unrepeatable(Event::CallSkipped { operator: operator.into(), now: context.next_node });
    }

    /// Ends this thread's latest first run or recompute.
    pub fn end_segment(&self, context: Context) {
        self.recorder.record_unrepeatable(Event::SegmentEnded { now: context.next_node });
    }

    /// Whether the count has grown so long that it forgets dead graphs. It then needs [`watch_node`](Self::watch_node).
    #[inline]
    pub fn wants_node_lifetimes(&self) -> bool {
        self.recorder.wants_node_lifetimes()
    }

    /// Keeps the rows of the nodes around `node` for as long as that one is alive.
    pub fn watch_node(&self, node: NodeId, lifetime: Arc<dyn NodeLifetime>) {
        self.recorder.record_unrepeatable(Event::NodeWatched { node, lifetime });
    }

    /// Takes note that a named weight was the table of an embedding.
    pub fn record_embedding(&self, weight: u32) {
        self.recorder.record(Kind::UsedAsEmbedding, weight, |weight| PlainEvent::UsedAsEmbedding { weight });
    }

    /// Says what else was seen of the named weights, so that the advice is true if no counted operator used one.
    pub fn record_sign_of_use(&self, sign: SignOfUse) {
        self.recorder.record(Kind::WeightsUsed, sign, PlainEvent::WeightsUsed);
    }

    /// Takes note that observing has failed, so some work may be missing.
    pub fn record_observer_failure(&self, message: &str) {
        self.observer_failure.get_or_init(|| message.into());
    }

    /// Puts parameters in a row, for a front end that knows its modules. Parameters with one `set` are the same
    /// weights in every report, so that a merge counts them once.
    pub fn add_parameters(&self, path: &Arc<str>, parameters: Parameters, set: u64) {
        self.recorder.record(Kind::ModuleParameters, (path, parameters, set), |(path, parameters, set)| {
            PlainEvent::ModuleParameters { path: path.clone(), parameters, set }
        });
    }

    /// Adds a problem that a front end has found. The message gives the fact and the fix.
    pub fn add_problem(&self, kind: ProblemKind, message: String) {
        self.recorder.lock_state().other_problems.push((kind, message));
    }

    /// The work that has its row by now, with no problems and no named weights.
    pub fn report_so_far(&self) -> Report {
        self.recorder.lock_state().report_so_far()
    }

    /// The path that the backward of a node is charged to.
    pub fn path_of(&self, node: NodeId) -> Arc<str> {
        self.recorder.lock_state().placer.path_of(node)
    }

    /// The path of the row whose weight was used last.
    pub fn last_weighted_path(&self) -> Option<Arc<str>> {
        self.recorder.lock_state().placer.last_weighted_path()
    }

    /// The report. `parameters` has the size of each named weight.
    ///
    /// # Errors
    /// The rows cannot be trusted, or a strict count may be too low. The error holds the report.
    pub fn finish(&self, parameters: &[Parameters]) -> Result<Report, Error> {
        if !self.settings().callbacks.is_empty() {
            self.recorder.lock_state().place_all();
            self.run_callbacks();
        }
        let is_dry_run = self.is_dry_run.load(Ordering::Relaxed);
        let Outcome { mut report, overflow, device_failure } = self.recorder.finish(parameters, is_dry_run);
        if let Some(message) = self.observer_failure.get().or(device_failure.as_ref()) {
            self.record_observer_failure(message);
            problems::add_observer_failure(&mut report, message, self.recorder.start.at);
        }
        match self.fault.get().map(|fault| (**fault).clone()).or(overflow).or_else(|| self.fault_if_strict(&report)) {
            Some(fault) => Err(fault.into_error(report)),
            None => Ok(report),
        }
    }

    #[inline(always)]
    fn renumbering(&self) -> Renumbering {
        self.recorder.start.renumbering()
    }

    #[inline(always)]
    fn note_if_dry_run(&self, context: &Context) {
        if context.is_dry_run {
            cold_path();
            self.is_dry_run.store(true, Ordering::Relaxed);
        }
    }

    #[inline(always)]
    fn record_new_call(&self, fingerprint: Fingerprint, call: PricedCall) {
        self.recorder.record_new(fingerprint, || PlainEvent::Call(call));
        if !self.settings().callbacks.is_empty() {
            cold_path();
            self.run_callbacks();
        }
    }

    fn record_outside_call(
        &self,
        operator: &str,
        dtype: Dtype,
        flops: Option<Flops>,
        priced_at: Option<Location>,
        context: Context,
    ) {
        let details = Some(Box::new(CallDetails { priced_at, input_shapes: vec![], output_shapes: vec![] }));
        let price = Price { operator: Cow::Owned(operator.into()), dtype, flops, part: Part::Whole, details };
        self.note_if_dry_run(&context);
        self.record_priced(origin_of(&context, None, UsedWeights::default()), price);
    }

    /// Callbacks run without the lock, since they may ask where they are.
    #[inline(never)]
    fn run_callbacks(&self) {
        let ready = std::mem::take(&mut self.recorder.lock_state().ready_for_callbacks);
        for event in &ready {
            let faults = self.settings().callbacks.iter().filter_map(|callback| callback.run(event).err());
            faults.for_each(|fault| self.fail(*fault));
        }
    }

    #[cold]
    fn fail(&self, fault: Fault) {
        self.fault.get_or_init(|| Box::new(fault));
    }

    fn fault_if_strict(&self, report: &Report) -> Option<Fault> {
        let at = self.recorder.start.at;
        let failed = self.observer_failure.get().map(|message| Fault::Observer { message: message.clone(), at });
        let uncounted = || (!report.uncounted().is_empty()).then_some(Fault::Uncounted { at });
        failed.or_else(uncounted).filter(|_| self.settings().strict)
    }
}

#[inline(always)]
fn origin_of(context: &Context, nodes: Option<Range<u64>>, weights: UsedWeights) -> CallOrigin {
    let Context { next_node, running_node, .. } = *context;
    CallOrigin { phase: context.phase(), thread: next_node.thread, running_node, nodes, weights }
}
