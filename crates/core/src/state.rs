//! Takes a count's events in order: each call is placed, and summed once its row is known.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tch_flops_report::build::{self, Fault, MeasuredFigures, OptimizerSums, ReportBuilder};
use tch_flops_report::{Causal, Dtype, Flops, Location, Parameters, Phase, ProblemKind, Report};

use crate::call::Part;
use crate::callback::OperatorEvent;
use crate::context::NodeId;
use crate::event::{Event, PlainEvent, PricedCall};
use crate::formula::as_part;
use crate::masks::Masks;
use crate::measure::{BufferedCall, Measured, Measurer};
use crate::place::{Destination, PlacedRow, Placer, WeightsByRow};
use crate::price::{CallDetails, Price};
use crate::start::Start;
use crate::sum::{Calls, Sums, Work};
use crate::tree::{RowId, parts};
use crate::waiting::{Waiting, WaitingWork};
use crate::weight_names::SignOfUse;

/// The rows that a count with no names has room for at first: a small model's, for which growing would show.
const FEW_ROWS: usize = 64;

pub(crate) struct CountState {
    pub placer: Placer,
    /// `None` unless time or memory is measured.
    pub measurer: Option<Box<Measurer>>,
    waiting: Waiting,
    sums: Sums,
    pub masks: Masks,
    optimizer: OptimizerSums,
    /// Whether backward has gone through a product of the optimiser's step, which was then the model's.
    pub has_forward_in_optimizer: bool,
    causal: Causal,
    has_callbacks: bool,
    started_at: Location,
    total: Flops,
    /// Calls whose rows are known, and that no callback has heard of yet.
    pub ready_for_callbacks: Vec<OperatorEvent>,
    /// The first call that took the total past what a report can hold.
    pub overflow: Option<Fault>,
    /// The first scope with no name.
    pub empty_scope: Option<Location>,
    /// What to tell the user if no counted operator uses a named weight.
    pub sign_of_use: SignOfUse,
    pub other_problems: Vec<(ProblemKind, String)>,
    /// Each with its row and its weight set.
    module_parameters: Vec<(RowId, Parameters, u64)>,
}

impl CountState {
    pub fn new(&Start { ref settings, ref names, first_node, at }: &Start) -> Self {
        let rows = names.as_ref().map_or(FEW_ROWS, |names| names.tree.len());
        Self {
            measurer: settings.measures().then(|| Box::new(Measurer::new(settings, names.clone(), first_node))),
            placer: Placer::new(names.clone(), first_node),
            waiting: Waiting::default(),
            sums: Sums::with_capacity(rows),
            masks: Masks::default(),
            optimizer: OptimizerSums::default(),
            has_forward_in_optimizer: false,
            causal: settings.causal(),
            has_callbacks: !settings.callbacks.is_empty(),
            started_at: at,
            total: Flops::default(),
            ready_for_callbacks: Vec::new(),
            overflow: None,
            empty_scope: None,
            sign_of_use: SignOfUse::None,
            other_problems: Vec::new(),
            module_parameters: Vec::new(),
        }
    }

    #[inline]
    pub fn record(&mut self, event: &mut Event) {
        match event {
            Event::Plain(PlainEvent::Call(call)) => match call.origin.phase {
                Phase::Optimizer => return self.record_optimizer_call(call),
                _ => self.record_call(call),
            },
            Event::Plain(PlainEvent::ScopeOpened { name, at, now }) => self.open_scope(name, *at, *now),
            Event::Plain(PlainEvent::WeightsUsed(sign)) => return self.sign_of_use = *sign,
            Event::Plain(PlainEvent::ModuleParameters { path, parameters, set }) => {
                return self.module_parameters.push((self.placer.row_at(path), *parameters, *set));
            }
            Event::Plain(PlainEvent::Measured(call)) => return self.record_measured(call),
            Event::Plain(PlainEvent::StoragesChanged(changes)) => {
                return self.measurer.iter_mut().for_each(|measurer| measurer.add_changes(changes));
            }
            Event::Plain(PlainEvent::StoragesNamed(names)) => {
                return self.measurer.iter_mut().for_each(|measurer| measurer.name_storages(names));
            }
            _ => follow(&mut self.placer, event),
        }
        if let Some(measurer) = &mut self.measurer {
            follow(&mut measurer.placer, event);
            match event {
                Event::Plain(PlainEvent::Call(_)) => measurer.log_flops(self.total),
                Event::Plain(PlainEvent::Module { event, thread }) => measurer.log_module(event, *thread),
                _ => {}
            }
        }
        self.sum_waiting_work();
    }

    #[inline(never)]
    fn record_measured(&mut self, call: &BufferedCall) {
        if let Some(path) = self.measurer.as_mut().and_then(|measurer| measurer.record(call)) {
            // A row with no FLOPs gets its place among its siblings.
            let row = self.placer.row_at(&path);
            self.sum_or_wait(&Destination::exact(row), Work::ScopeEntries(0), None);
        }
    }

    pub fn wants_node_lifetimes(&self) -> bool {
        self.placer.wants_node_lifetimes()
            || self.measurer.as_ref().is_some_and(|measurer| measurer.placer.wants_node_lifetimes())
    }

    #[inline(never)]
    fn open_scope(&mut self, name: &str, at: Location, now: NodeId) {
        if parts(name).next().is_none() {
            self.empty_scope.get_or_insert(at);
        }
        if let Some(destination) = self.placer.open_scope(name, now) {
            self.sum_or_wait(&destination, Work::ScopeEntries(1), None);
        }
    }

    #[inline]
    fn record_call(&mut self, call: &mut PricedCall) {
        let PricedCall { origin, price } = call;
        let Price { ref operator, dtype, flops, part, mut details } = price.unpack(origin.phase);
        let attribution = self.placer.place(operator, origin, part);
        self.has_forward_in_optimizer |= matches!(attribution.part, Part::OptimizerStep);
        // A fused backward is given its mask again, and may belong to a node that stands for many operators.
        let has_own_mask = matches!(part, Part::Masked(_) | Part::PendingMask(_));
        let part = if has_own_mask { &part } else { &attribution.part };
        let (dtype, flops) = as_part(part, self.causal, operator, dtype, flops);
        let flops = flops.filter(|&flops| self.add_to_total(flops, operator, details.as_deref()));
        let details = details.take_if(|_| self.has_callbacks);
        let for_callbacks = details.map(|details| operator_event(operator, origin.phase, dtype, flops, *details));
        let forward = (origin.phase == Phase::Forward).into();
        let calls = Calls { operator: operator.clone(), dtype, flops, all: 1, forward };
        if let Part::PendingMask(mask) = *part {
            return self.hold_for_mask(mask, &attribution.destination, &calls);
        }
        self.sum_or_wait(&attribution.destination, Work::Calls(calls), for_callbacks);
    }

    /// The call is summed now, which keeps its row's place, and its FLOPs are added later.
    #[cold]
    fn hold_for_mask(&mut self, mask: usize, destination: &Destination, calls: &Calls) {
        let without_flops =
            Calls { operator: calls.operator.clone(), flops: calls.flops.map(|_| Flops::default()), ..*calls };
        self.sum_or_wait(destination, Work::Calls(without_flops), None);
        let flops_alone = Calls { operator: calls.operator.clone(), all: 0, forward: 0, ..*calls };
        if self.masks.hold(mask, destination.clone(), flops_alone) {
            self.settle_masks();
        }
    }

    fn settle_masks(&mut self) {
        for (destination, calls) in self.masks.settle() {
            self.sum_or_wait(&destination, Work::Calls(calls), None);
        }
    }

    /// It goes to no row, and no callback hears of it.
    #[cold]
    fn record_optimizer_call(&mut self, call: &mut PricedCall) {
        let PricedCall { origin, price } = call;
        let Price { ref operator, dtype, flops, part, details } = price.unpack(origin.phase);
        let (dtype, flops) = as_part(&part, self.causal, operator, dtype, flops);
        let flops = flops.filter(|&flops| self.add_to_total(flops, operator, details.as_deref()));
        self.optimizer.add_call(Arc::clone(operator), dtype, flops.map(|flops| flops.executed()));
        self.placer.assign_to_optimizer(origin);
    }

    /// False if the total would overflow. The call is then listed as uncounted.
    #[inline]
    fn add_to_total(&mut self, flops: Flops, operator: &str, details: Option<&CallDetails>) -> bool {
        let total = self.total + flops;
        if build::overflowed(total) {
            let at = details.and_then(|details| details.priced_at).unwrap_or(self.started_at);
            self.record_overflow(operator, at);
            return false;
        }
        self.total = total;
        true
    }

    #[cold]
    fn record_overflow(&mut self, operator: &str, at: Location) {
        self.overflow.get_or_insert(Fault::Overflow { operator: operator.into(), at });
    }

    /// Work is summed in the order in which it ran, since that is the order of a report's rows.
    #[inline(always)]
    fn sum_or_wait(&mut self, destination: &Destination, work: Work, for_callbacks: Option<Box<OperatorEvent>>) {
        self.sum_waiting_work();
        match *destination {
            Destination::Known(row) if self.waiting.is_empty() && for_callbacks.is_none() => {
                self.sums.add(self.placer.rows(), row, &work);
            }
            _ => self.wait(WaitingWork { destination: destination.clone(), work, for_callbacks }),
        }
    }

    #[inline(never)]
    fn wait(&mut self, work: WaitingWork) {
        for overdue in self.waiting.push(work) {
            self.hand_to_callbacks(*overdue.event, &overdue.destination);
        }
    }

    #[inline]
    fn sum_waiting_work(&mut self) {
        if !self.waiting.is_empty() {
            self.sum_work_with_known_rows();
        }
    }

    #[inline(never)]
    fn sum_work_with_known_rows(&mut self) {
        while let Some((row, waited)) = self.waiting.pop_if_known(|destination| self.placer.resolve(destination)) {
            self.sums.add(self.placer.rows(), row, &waited.work);
            if let Some(event) = waited.for_callbacks {
                self.hand_to_callbacks(*event, &waited.destination);
            }
        }
    }

    fn hand_to_callbacks(&mut self, event: OperatorEvent, destination: &Destination) {
        let path = self.placer.path_so_far(destination).to_string();
        self.ready_for_callbacks.push(OperatorEvent { path, ..event });
    }

    /// No more work will come, so all that waits gets its row.
    pub fn place_all(&mut self) {
        self.settle_masks();
        self.placer.decide_all();
        self.sum_waiting_work();
    }

    pub fn report_so_far(&mut self) -> Report {
        self.settle_masks();
        let rows = self.placer.rows();
        let mut builder = self.sums.clone().into_report(rows, WeightsByRow::none(rows), |_| None);
        builder.set_optimizer(self.optimizer.clone());
        builder.finish(self.causal, false)
    }

    pub fn report(&mut self, parameters: &[Parameters], measured: Option<Measured>, is_dry_run: bool) -> Report {
        let Some(measured) = measured else {
            return self.report_builder(parameters, |_| None).finish(self.causal, is_dry_run);
        };
        let mut by_row = FxHashMap::default();
        for (path, figures) in measured.rows {
            let row = self.placer.row_at(&path);
            self.sums.add(self.placer.rows(), PlacedRow { row, inferred: false }, &Work::ScopeEntries(0));
            by_row.insert(row, figures);
        }
        let figures_of = |row| Some(Box::new(by_row.remove(&row).unwrap_or_else(|| measured.idle_row.clone())));
        let mut builder = self.report_builder(parameters, figures_of);
        measured.wall_nanoseconds.into_iter().for_each(|wall| builder.set_wall_nanoseconds(wall));
        measured.memory.into_iter().for_each(|devices| builder.set_memory(devices));
        self.other_problems.extend(measured.problem.map(|(kind, message)| (kind, message.into())));
        builder.finish(self.causal, is_dry_run || measured.is_on_shapes_alone)
    }

    fn report_builder(
        &mut self,
        parameters: &[Parameters],
        measured: impl FnMut(RowId) -> Option<Box<MeasuredFigures>>,
    ) -> ReportBuilder {
        let mut weights = self.placer.weights_by_row(parameters);
        for &(row, parameters, set) in &self.module_parameters {
            weights.parameters[row.index()] += parameters;
            weights.sets.add(set, parameters);
        }
        let mut builder = std::mem::take(&mut self.sums).into_report(self.placer.rows(), weights, measured);
        builder.set_optimizer(std::mem::take(&mut self.optimizer));
        builder
    }
}

/// Tells a placer of an event that is no call.
#[inline]
fn follow(placer: &mut Placer, event: &Event) {
    match event {
        Event::CallSkipped { operator, now } => placer.skip_call(operator, *now),
        Event::Plain(PlainEvent::ScopeOpened { name, now, .. }) => _ = placer.open_scope(name, *now),
        Event::Plain(PlainEvent::ScopeClosed { inner_scopes, now }) => placer.close_scope(*inner_scopes, *now),
        Event::FirstRunBegan { log, now } => placer.begin_first_run(log.clone(), *now),
        Event::RecomputeBegan { scopes, log, now, running_node } => {
            placer.begin_recompute(scopes, log.clone(), *now, *running_node);
        }
        Event::SegmentEnded { now } => placer.end_segment(*now),
        Event::NodeWatched { node, lifetime } => placer.watch_node(*node, lifetime.clone()),
        Event::Plain(PlainEvent::UsedAsEmbedding { weight }) => placer.record_embedding(*weight),
        Event::Plain(_) => {}
    }
}

/// What callbacks hear of a call. It has no path yet.
#[cold]
fn operator_event(
    operator: &str,
    phase: Phase,
    dtype: Dtype,
    flops: Option<Flops>,
    details: CallDetails,
) -> Box<OperatorEvent> {
    let CallDetails { input_shapes, output_shapes, .. } = details;
    let (operator, path) = (operator.to_owned(), String::new());
    Box::new(OperatorEvent { operator, path, phase, input_shapes, output_shapes, dtype, flops })
}
