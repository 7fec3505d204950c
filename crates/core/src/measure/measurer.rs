//! Places each measured call, and hands it to the sums of time and to the ledger of memory.

use std::sync::Arc;

use tch_flops_report::build::{MeasuredFigures, Nanoseconds, OPTIMIZER_ROW};
use tch_flops_report::{DeviceMemory, Flops, Phase, ProblemKind};

use super::buffered_call::BufferedCall;
use super::call::{Duration, StorageChange, StorageNames};
use super::cold_step::ColdStep;
use super::ledger::Ledger;
use super::operator::Traffic;
use super::operator_sums::{Calls, OperatorSums, RunningTimer};
use super::retiming::Retiming;
use super::trace::ModuleEvent;
use crate::call::Part;
use crate::context::NodeId;
use crate::observed::UsedWeights;
use crate::place::{CallOrigin, Destination, Placer};
use crate::settings::Settings;
use crate::tree::RowId;
use crate::weight_names::WeightNames;

const COLD_STEP: &str = "this looks like a first step, whose times include set-up such as choosing kernels and \
    growing the allocator; run a step or two before the one that you time";
const NO_TIME: &str =
    "the step ran on shapes alone, where time means nothing, so the report has none; time a real step";

/// What was measured, for the report.
pub(crate) struct Measured {
    /// Each with its path.
    pub rows: Vec<(Arc<str>, MeasuredFigures)>,
    /// Those of a row that ran no operator.
    pub idle_row: MeasuredFigures,
    pub wall_nanoseconds: Option<u64>,
    pub is_on_shapes_alone: bool,
    pub memory: Option<Vec<DeviceMemory>>,
    pub problem: Option<(ProblemKind, &'static str)>,
    /// What a device said when it could not give a time.
    pub failure: Option<String>,
    /// `None` if there is no time, or no later count can repeat this one.
    pub retiming: Option<Retiming>,
}

pub(crate) struct Measurer {
    /// It sees every operator, and guesses from norms' weights too. With a placer of its own it cannot move a FLOP.
    pub placer: Placer,
    has_names: bool,
    starting_thread: u64,
    /// Where each thread's last backward call went.
    last_backward: Vec<(u64, Destination)>,
    /// By row index.
    has_run: Vec<bool>,
    sums: OperatorSums,
    has_time: bool,
    /// Of every call so far. `None` unless a later count could repeat this one with other times.
    destinations: Option<Vec<Destination>>,
    /// The calls on shapes alone, less the others. A real step may have a few, as when a library works out a shape.
    lead_of_shapes_alone: i64,
    cold_step: ColdStep,
    ledger: Option<Ledger>,
}

impl Measurer {
    pub fn new(settings: &Settings, names: Option<Arc<WeightNames>>, start: NodeId) -> Self {
        let has_names = names.is_some();
        Self {
            placer: Placer::new(names, start),
            has_names,
            starting_thread: start.thread,
            last_backward: Vec::new(),
            has_run: Vec::new(),
            sums: OperatorSums::new(),
            has_time: settings.time,
            destinations: settings.time.then(Vec::new),
            lead_of_shapes_alone: 0,
            cold_step: ColdStep::new(start),
            ledger: settings.memory.then(|| Ledger::new(has_names, start)),
        }
    }

    /// Gives the path of the call's row, if this is the first call there.
    pub fn record(&mut self, call: &BufferedCall) -> Option<Arc<str>> {
        let BufferedCall { operator, ref duration, bytes_moved, .. } = *call;
        if operator.traffic == Traffic::ShowsGradients {
            self.ledger.iter_mut().for_each(|ledger| ledger.add_gradients_at_start(call));
            return None;
        }
        let (destination, phase) = (self.place(call), call.context.phase());
        let nanoseconds = duration.on_host();
        self.destinations.iter_mut().for_each(|destinations| destinations.push(destination.clone()));
        let logged = self.ledger.as_mut().and_then(|ledger| {
            ledger.record(call, &destination, &mut self.placer);
            ledger.log_call(call, &destination, nanoseconds)
        });
        if let (Duration::OnDevice(timer), true) = (duration, self.has_time) {
            let (timer, destination) = (timer.clone(), destination.clone());
            self.sums.add_later(RunningTimer { timer, destination, operator, phase, logged }, &mut self.placer);
        }
        if bytes_moved > 0 {
            self.lead_of_shapes_alone += if matches!(duration, Duration::OnShapesAlone) { 1 } else { -1 };
        }
        self.cold_step.add(call, nanoseconds);
        let calls = Calls { operator, calls: 1, time: Nanoseconds::of(phase, nanoseconds), bytes_moved };
        self.sums.add(&destination, calls, &mut self.placer);
        self.path_if_new(&destination)
    }

    fn place(&mut self, call: &BufferedCall) -> Destination {
        let (phase, thread) = (call.context.phase(), call.context.next_node.thread);
        if phase == Phase::Optimizer {
            return Destination::exact(self.placer.row_at(OPTIMIZER_ROW));
        }
        let last_backward = self.last_backward.iter().position(|(own, _)| *own == thread);
        // No forward made the node that accumulates a gradient. It runs just after the node that computed it.
        if let Some(last) = last_backward.filter(|_| call.accumulates_a_gradient()) {
            // DDP sends a whole bucket of gradients when the last of them is ready.
            let is_for_many_rows = call.operator.name.starts_with("c10d::");
            return if is_for_many_rows { Destination::exact(RowId::ROOT) } else { self.last_backward[last].1.clone() };
        }
        // Scopes alone place the nodes of the starting thread's forward, in far fewer ranges.
        let needs_nodes = self.has_names || phase != Phase::Forward || thread != self.starting_thread;
        let origin = CallOrigin {
            phase,
            thread,
            running_node: call.context.running_node,
            nodes: needs_nodes.then_some(call.first_node..call.context.next_node.number),
            weights: UsedWeights { operand: call.weight, bias: None },
        };
        let destination = self.placer.place(&call.operator.name, &origin, Part::Whole).destination;
        match last_backward {
            _ if phase != Phase::Backward => {}
            Some(last) => self.last_backward[last].1 = destination.clone(),
            None => self.last_backward.push((thread, destination.clone())),
        }
        destination
    }

    fn path_if_new(&mut self, destination: &Destination) -> Option<Arc<str>> {
        let Destination::Known(placed) = destination else { return None };
        self.has_run.resize(self.placer.rows().len(), false);
        (!std::mem::replace(&mut self.has_run[placed.row.index()], true))
            .then(|| self.placer.rows().path(placed.row).clone())
    }

    /// No later count will repeat this one, so its memory need not grow with its calls.
    pub fn give_up_retiming(&mut self) {
        self.destinations = None;
    }

    /// Logs for a plan that a call has been counted. `total` is the count's, with that call in it.
    #[inline]
    pub fn log_flops(&mut self, total: Flops) {
        self.ledger.iter_mut().for_each(|ledger| ledger.log.set_flops(total));
    }

    pub fn log_module(&mut self, event: &ModuleEvent, thread: u64) {
        self.ledger.iter_mut().for_each(|ledger| ledger.log.add_module_event(event.clone(), thread));
    }

    /// They were found at the end of the next call that does more than view, or at the end of the count.
    #[inline]
    pub fn add_changes(&mut self, changes: &[StorageChange]) {
        self.ledger.iter_mut().for_each(|ledger| ledger.changes.extend(changes));
    }

    pub fn name_storages(&mut self, names: &StorageNames) {
        self.ledger.iter_mut().for_each(|ledger| ledger.name_storages(names));
    }

    /// This waits for the devices, and then asks for the `wall_time`.
    pub fn finish(mut self, wall_time: impl FnOnce() -> std::time::Duration) -> Measured {
        self.placer.decide_all();
        self.sums.wait_for_devices(&mut self.placer);
        let is_on_shapes_alone = self.lead_of_shapes_alone > 0;
        let wall = (self.has_time && !is_on_shapes_alone).then(wall_time);
        let problem = match wall {
            None => self.has_time.then_some((ProblemKind::NoTime, NO_TIME)),
            Some(_) => self.cold_step.is_cold().then_some((ProblemKind::ColdStep, COLD_STEP)),
        };
        let failure = self.sums.failure.take();
        if let Some(ledger) = &mut self.ledger {
            self.sums.logged_times.iter().for_each(|&(call, nanoseconds)| ledger.log.set_time(call, nanoseconds));
        }
        let operators = self.sums.into_rows(&mut self.placer);
        let in_operators = wall.map(|_| operators.iter().flatten().map(|operator| operator.time.total()).sum());
        let ledger = self.ledger.map(|ledger| ledger.finish(&mut self.placer, in_operators));
        let retiming = self.destinations.filter(|_| wall.is_some()).map(|destinations| {
            let rows = destinations.iter().map(|destination| self.placer.row_so_far(destination).index()).collect();
            let paths = self.placer.rows().ids().map(|row| self.placer.rows().path(row).clone()).collect();
            Retiming::new(paths, rows, ledger.as_ref().and_then(|ledger| ledger.log.clone()))
        });
        let (memory, activations) = ledger.map(|ledger| (ledger.devices, ledger.activations)).unzip();
        let figures = |index: usize, operators| MeasuredFigures {
            has_time: wall.is_some(),
            activation_bytes: activations.as_ref().map(|bytes| bytes.get(index).copied().unwrap_or(0)),
            operators,
        };
        let tree = self.placer.rows();
        let rows =
            tree.ids().zip(operators).map(|(row, operators)| (tree.path(row).clone(), figures(row.index(), operators)));
        let has_figures = |(_, row): &(_, MeasuredFigures)| !row.operators.is_empty() || row.activation_bytes > Some(0);
        Measured {
            rows: rows.filter(has_figures).collect(),
            idle_row: figures(usize::MAX, Vec::new()),
            wall_nanoseconds: wall.map(|wall| wall.as_nanos().try_into().unwrap_or(u64::MAX)),
            is_on_shapes_alone,
            memory,
            problem,
            failure,
            retiming,
        }
    }
}
