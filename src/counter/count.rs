//! One running count: it prices each operator, places it, and charges it.

use std::sync::{Arc, Mutex, MutexGuard};

use super::Settings;
use super::ledger::{Charge, Ledger};
use super::observer::{OperatorEvent, Queue};
use super::pricing::{Priced, compute_dtype};
use crate::error::Fault;
use crate::formula::{Class, Cost, causal_share};
use crate::hierarchy::{Found, MAX_DEPTH, Names, OpenScopes, Place, Placed, Placer, Retraced, RowId, Spot, Trail};
use crate::op::{Call, Causal, Dtype, Flops, Location, Phase};
use crate::report::{Problem, ProblemKind};
use crate::sys::{self, Cargo, Event, NodeId, Operator, Sink, SinkId, TensorRef};
use crate::util::{counted, lock};
use crate::{Error, Report};

pub(super) struct Count {
    pub id: SinkId,
    settings: Arc<Settings>,
    has_names: bool,
    is_dry: bool,
    thread: u64,
    started_at: Location,
    state: Mutex<State>,
}

struct State {
    placer: Placer,
    ledger: Ledger,
    queue: Queue,
    total: Flops,
    /// Backward and recompute operators whose forward this count did not see.
    orphans: u64,
    empty_scope: Option<Location>,
    /// The first reason not to trust the rows.
    fault: Option<Fault>,
}

impl Count {
    pub fn new(settings: Arc<Settings>, names: Arc<Names>, started_at: Location) -> Self {
        let start = NodeId::next();
        let (has_names, placer) = (names.len() > 0, Placer::new(names, start));
        let (ledger, queue, total) = Default::default();
        let state = Mutex::new(State { placer, ledger, queue, total, orphans: 0, empty_scope: None, fault: None });
        let is_dry = Cargo::DryRun.is_carried();
        let count = Self { id: SinkId::new(), settings, has_names, is_dry, thread: start.thread, started_at, state };
        OpenScopes::now().iter().for_each(|(name, at)| count.scope_opened(name, at));
        count
    }

    /// Now, if this is the thread whose scopes place work. A recompute follows its trail instead.
    fn scope_time(&self) -> Option<NodeId> {
        Some(NodeId::next()).filter(|now| now.thread == self.thread && !Cargo::Replay.is_carried())
    }

    /// The path that the backward of a node is charged to.
    pub fn path_of(&self, node: NodeId) -> Arc<str> {
        let mut state = lock(&self.state);
        let placed = state.place_backward(node);
        state.placer.path_so_far(&placed.map_or(Spot::Known(Place::ROOT), |placed| placed.spot))
    }

    /// Places and charges one call. `price` gives its FLOPs, once its place is known.
    fn account(
        &self,
        (operator, dtype, phase): (Arc<str>, Dtype, Phase),
        event: Option<&Event<'_>>,
        given_at: impl FnOnce() -> Option<Location>,
        price: impl FnOnce(&Placed) -> Option<Flops>,
    ) {
        let mut state = lock(&self.state);
        let placed = state.place(self.id, &operator, phase, event);
        Trail::note(self.id, &operator, &placed);
        let mut flops = price(&placed);
        let total = state.total + flops.unwrap_or_default();
        if total.overflowed() {
            flops = None;
            state.fault.get_or_insert(Fault::Overflow {
                operator: operator.to_string(),
                at: given_at().unwrap_or(self.started_at),
            });
        } else {
            state.total = total;
        }
        if !self.settings.callbacks.is_empty() {
            state
                .queue
                .push(describe(&operator, event.map(|event| &event.call), phase, dtype, flops), placed.spot.clone());
        }
        let State { placer, ledger, .. } = &mut *state;
        let forward_calls = (phase == Phase::Forward).into();
        ledger.charge(placer, &placed.spot, Charge { operator, dtype, flops, calls: 1, forward_calls });
        if let Some(event) = event.filter(|_| phase != Phase::Recompute) {
            let (thread, nodes) = event.nodes();
            // Backward makes nodes only for a second derivative, and is never a part of a group.
            if phase == Phase::Forward || !nodes.is_empty() {
                placer.record(thread, nodes, placed, || event.results().find_map(TensorRef::weak_node));
            }
        }
        self.deliver(state);
    }

    /// Callbacks run without the lock, since they may ask the tracker where they are.
    fn deliver(&self, mut state: MutexGuard<'_, State>) {
        if self.settings.callbacks.is_empty() {
            return;
        }
        let State { placer, queue, .. } = &mut *state;
        let ready = queue.take_ready(placer);
        drop(state);
        for (event, callback) in
            ready.iter().flat_map(|event| self.settings.callbacks.iter().map(move |callback| (event, callback)))
        {
            if let Err(message) = sys::unseen(|| callback.deliver(event)) {
                self.fail(Fault::Callback { operator: event.operator.clone(), message, at: callback.at });
            }
        }
    }

    fn fail(&self, fault: Fault) {
        lock(&self.state).fault.get_or_insert(fault);
    }

    pub fn finish(&self) -> Result<Report, Error> {
        let mut state = lock(&self.state);
        state.placer.finish();
        self.deliver(state);
        let mut state = lock(&self.state);
        let State { placer, ledger, .. } = &mut *state;
        let (rows, uncounted) = ledger.close(placer);
        let mut report = Report::new(rows, uncounted, self.settings.pricing.causal, self.is_dry);
        self.problems(&state, &report).into_iter().for_each(|problem| report.add_problem(problem));
        let is_too_strict = self.settings.strict && !report.uncounted().is_empty();
        match state.fault.take().or_else(|| is_too_strict.then_some(Fault::Uncounted { at: self.started_at })) {
            Some(fault) => Err(fault.into_error(report)),
            None => Ok(report),
        }
    }

    fn problems(&self, state: &State, report: &Report) -> Vec<Problem> {
        let mut problems = Vec::new();
        let mut add = |kind, message: String, at: Location| problems.push(Problem::new(kind, message, Some(at)));
        let (sources, weights) = (&self.settings.sources, &state.placer.weights);
        if state.orphans > 0 {
            let (operators, they_are) =
                (counted(state.orphans, "operator"), if state.orphans == 1 { "it is" } else { "they are" });
            let fact =
                format!("backward ran {operators} whose forward was not counted, so {they_are} charged to the root");
            add(
                ProblemKind::ForwardNotCounted,
                format!("{fact}; call `start()` before the forward pass"),
                self.started_at,
            );
        }
        if report.uncounted().is_empty() && report.rows().iter().all(|row| row.operators().is_empty()) {
            let fact = "nothing was counted: no matmul, convolution, attention or RNN ran";
            let fix = "run the model between `start()` and `finish()`, on the thread that called `start()`";
            add(ProblemKind::NothingCounted, format!("{fact}; {fix}"), self.started_at);
        } else if let Some(source) = sources.first().filter(|_| weights.none_was_used() && state.orphans == 0) {
            let fact = match weights.names.len() {
                0 => "there were no weights to name".to_owned(),
                1 => "the one named weight was not used".to_owned(),
                many => format!("none of the {many} named weights was used"),
            };
            let fix = "call `with_names` after building the model, with that model's VarStore";
            add(ProblemKind::NamesUnused, format!("{fact}; {fix}"), source.at);
        }
        if let Some(at) = state.empty_scope {
            add(
                ProblemKind::EmptyName,
                "a scope has an empty name, so its work is in the row around it; give it a name".into(),
                at,
            );
        }
        for source in sources.iter().filter(|source| source.has_empty_name) {
            add(
                ProblemKind::EmptyName,
                "a prefix or a tensor has an empty name, so it adds no row; give it a name".into(),
                source.at,
            );
        }
        if state.placer.was_cut() {
            let fact = format!("a path is more than {MAX_DEPTH} levels deep, so deeper work is charged at that level");
            add(
                ProblemKind::TooDeep,
                format!("{fact}; close each scope before the next step opens its own"),
                self.started_at,
            );
        }
        problems
    }
}

impl State {
    fn place(&mut self, count: SinkId, operator: &str, phase: Phase, event: Option<&Event<'_>>) -> Placed {
        let causal = event.and_then(Event::causal_lengths);
        let placed = match phase {
            Phase::Forward => {
                let spot = event.and_then(|event| self.weighted_row(event)).map(|row| Spot::Known(Place::exact(row)));
                return Placed { spot: spot.unwrap_or_else(|| self.placer.weightless()), causal };
            }
            Phase::Backward => {
                event.map_or_else(NodeId::running, Event::running).and_then(|node| self.place_backward(node))
            }
            Phase::Recompute => match Trail::retrace(count, operator) {
                Retraced::At(placed) => Some(placed),
                Retraced::NotCounted => None,
                Retraced::Lost => {
                    let weight = event.and_then(|event| self.weight_of(event));
                    let row = weight.map_or(RowId::ROOT, |weight| self.placer.row_of(weight).0);
                    Some(Placed { spot: Spot::Known(Place::inferred(row)), causal })
                }
            },
        };
        self.placer.end_forward();
        self.orphans += u64::from(placed.is_none());
        placed.unwrap_or(Placed { spot: Spot::Known(Place::ROOT), causal })
    }

    fn place_backward(&mut self, node: NodeId) -> Option<Placed> {
        match self.placer.look_up(node) {
            Found::At(placed) => Some(placed),
            Found::Recent | Found::Unscoped => {
                Some(Placed { spot: Spot::Known(Place::inferred(RowId::ROOT)), causal: None })
            }
            Found::NotCounted => None,
        }
    }

    fn weighted_row(&mut self, event: &Event<'_>) -> Option<RowId> {
        let weight = self.weight_of(event)?;
        let row = self.placer.weighted(weight);
        let weights = &mut self.placer.weights;
        if weights.use_in(weight, row)
            && let Some(bias) = bias_of(event).and_then(|bias| weights.find(bias))
        {
            weights.use_in(bias, row);
        }
        Some(row)
    }

    /// The last operand that is a named weight, or failing that the bias.
    fn weight_of(&mut self, event: &Event<'_>) -> Option<usize> {
        let mut find = |tensor| self.placer.weights.find(tensor);
        let Some(formula) = event.operator.class.formula() else {
            // With no formula to name the operands, a weight is taken to come before its bias and masks.
            return (0..event.call.arguments.len()).filter_map(|position| event.tensor(position)).find_map(find);
        };
        let operands = formula.operands.iter().rev().filter_map(|&position| event.tensor(position));
        operands.chain(event.lent()).find_map(&mut find).or_else(|| find(bias_of(event)?))
    }
}

fn bias_of<'a>(event: &Event<'a>) -> Option<TensorRef<'a>> {
    event.tensor(event.operator.class.formula()?.bias?)
}

fn describe(
    operator: &str,
    call: Option<&Call<'_>>,
    phase: Phase,
    dtype: Dtype,
    flops: Option<Flops>,
) -> OperatorEvent {
    let owned = |shapes: Option<Vec<&[i64]>>| shapes.into_iter().flatten().map(<[i64]>::to_vec).collect();
    let (input_shapes, output_shapes) = (owned(call.map(Call::input_shapes)), owned(call.map(Call::output_shapes)));
    OperatorEvent {
        operator: operator.to_owned(),
        path: String::new(),
        phase,
        input_shapes,
        output_shapes,
        dtype,
        flops,
    }
}

pub(super) fn phase_of(is_replayed: bool, running: Option<NodeId>) -> Phase {
    match running {
        _ if is_replayed => Phase::Recompute,
        Some(_) => Phase::Backward,
        None => Phase::Forward,
    }
}

fn in_phase(Cost { work, rebuild }: Cost, phase: Phase) -> Flops {
    match phase {
        Phase::Forward => Flops::new(work.saturating_add(rebuild), 0, 0),
        Phase::Backward => Flops::new(0, work, rebuild),
        Phase::Recompute => Flops::new(0, 0, work.saturating_add(rebuild)),
    }
}

impl Sink for Count {
    fn operator(&self, event: &Event<'_>) {
        let (pricing, operator) = (&self.settings.pricing, &event.operator.schema.name);
        if matches!(event.operator.class, Class::CountedInBackward(_))
            && event.running().is_none_or(|_| event.is_replayed())
            && !self.claims(event.operator)
        {
            return;
        }
        let cost = match pricing.price(event) {
            Priced::Counted(cost) => Some(cost),
            Priced::Uncounted => None,
            Priced::Panicked { message, at } => {
                self.fail(Fault::Formula { operator: operator.to_string(), message, at });
                None
            }
        };
        let phase = phase_of(event.is_replayed(), event.running());
        self.account(
            (operator.clone(), compute_dtype(event), phase),
            Some(event),
            || pricing.formula_at(operator),
            |placed| {
                let (mut cost, lengths) = (cost?, placed.causal.filter(|_| pricing.causal == Causal::Unmasked));
                if let Some(lengths) = lengths.filter(|_| cost.work != u128::MAX && operator.ends_with("mm")) {
                    cost.work = causal_share(cost.work, lengths);
                }
                Some(in_phase(cost, phase))
            },
        );
    }

    fn claims(&self, operator: &Operator) -> bool {
        self.settings.pricing.formula_at(&operator.schema.name).is_some()
    }

    fn copied(&self, from: TensorRef<'_>, to: TensorRef<'_>) {
        // A callback's or a lookalike's own copies never arrive here: the key is off around them.
        if self.has_names {
            lock(&self.state).placer.weights.copied(from, to);
        }
    }

    fn added(&self, operator: &str, dtype: Dtype, flops: Flops, at: Location) {
        let phase = phase_of(Cargo::Replay.is_carried(), NodeId::running());
        let flops =
            if phase == Phase::Forward { flops } else { in_phase(Cost { work: flops.forward, rebuild: 0 }, phase) };
        self.account((operator.into(), dtype, phase), None, || Some(at), |_| Some(flops));
    }

    fn scope_opened(&self, name: &str, at: Location) {
        let Some(now) = self.scope_time() else { return };
        let State { placer, ledger, empty_scope, .. } = &mut *lock(&self.state);
        match placer.open_scope(name, now) {
            Some(spot) => ledger.enter_scope(placer, &spot),
            None if name.bytes().all(|byte| byte == b'.') => drop(empty_scope.get_or_insert(at)),
            None => {}
        }
    }

    fn scope_closed(&self, depth: usize, closed: (&str, Location), still_open: Option<(&str, Location)>) {
        let Some(now) = self.scope_time() else { return };
        lock(&self.state).placer.close_scope(depth, now);
        if let Some(open) = still_open {
            self.fail(Fault::ScopeOrder { closed: (closed.0.into(), closed.1), open: (open.0.into(), open.1) });
        }
    }

    fn last_row(&self) -> Option<Arc<str>> {
        let state = lock(&self.state);
        Some(state.placer.rows.path(state.placer.previous()?).clone())
    }
}
