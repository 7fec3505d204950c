//! Logs a step's calls while it runs. A count pays for this at every operator, so it does nothing but append.

use std::sync::Arc;

use tch_flops_report::build::trace::{LazyTrace, Obstacle, Trace};
use tch_flops_report::{Flops, Phase};

use super::finish::{FinishedLog, Rows, Totals};
use super::logged::{Cause, Logged, LoggedCall, LoggedTensor, ModuleEvent, Note, StorageEnd};
use crate::context::NodeId;
use crate::measure::buffered_call::{BufferedCall, StorageUse};
use crate::measure::call::{Access, DeviceName, StorageId};
use crate::measure::operator::Traffic;
use crate::measure::storage::{Role, Storage};
use crate::place::{Destination, Placer};

// A count that passes one of these limits gives its log up, so that its memory does not grow with its steps.
/// A first step makes the optimiser's state, and a second is like all later ones.
const MOST_STEPS: usize = 2;
/// Few steps have more micro-batches.
const MOST_BACKWARDS: usize = 64;
/// A step of 10,000 modules has about a quarter as many calls and notes.
const MOST_ENTRIES: usize = 600_000;
/// A count that has come this far with no autograd graph is one of inference.
const MOST_ENTRIES_WITH_NO_GRAPH: usize = 40_000;

/// What a step of a small model needs. Growing to that would be a cost that shows.
const FEW_CALLS: usize = 512;
const TENSORS_OF_A_CALL: usize = 3;

#[derive(Default)]
pub(in crate::measure) struct StepLog {
    /// `None` once it has been given up.
    logged: Option<Logged>,
    /// The nanoseconds of each logged call.
    times: Vec<u64>,
    /// Of the calls outside backward.
    destinations: Vec<Destination>,
    /// The thread that started the count, and the first node that it made in the count.
    thread: u64,
    first_node: u64,
    flops: Flops,
    has_graph: bool,
    has_named_modules: bool,
    is_in_backward: bool,
    backwards: usize,
    /// How often weights have been written after a backward.
    updates: usize,
    awaits_update: bool,
}

/// Whether a log has an entry for the call.
#[inline]
pub(in crate::measure) fn is_logged(call: &BufferedCall) -> bool {
    call.operator.traffic != Traffic::View
}

impl StepLog {
    pub fn new(start: NodeId) -> Self {
        let logged = Logged {
            calls: Vec::with_capacity(FEW_CALLS),
            tensors: Vec::with_capacity(TENSORS_OF_A_CALL * FEW_CALLS),
            levels: Vec::with_capacity(FEW_CALLS),
            notes: Vec::with_capacity(FEW_CALLS),
        };
        Self { logged: Some(logged), thread: start.thread, first_node: start.number, ..Self::default() }
    }

    /// Gives the call's position in the log, if it is one that a recompute could run.
    ///
    /// `levels` has the level of each of the `devices` after the call.
    #[inline]
    pub fn add_call(
        &mut self,
        call: &BufferedCall,
        destination: &Destination,
        nanoseconds: u64,
        devices: &[&DeviceName],
        levels: impl Iterator<Item = i64>,
    ) -> Option<usize> {
        if !is_logged(call) || self.logged.is_none() {
            return None;
        }
        self.follow_the_loop(call);
        let logged = self.logged.as_mut()?;
        let device_of = |tensor: &StorageUse| devices.iter().position(|&name| name == tensor.device).unwrap_or(0) as u8;
        logged.tensors.extend(call.storages.iter().map(|tensor| LoggedTensor {
            storage: tensor.storage,
            storage_bytes: tensor.storage_bytes,
            device: device_of(tensor),
            access: tensor.access,
            is_trainable_leaf: tensor.is_trainable_leaf,
        }));
        logged.calls.push(LoggedCall {
            operator: call.operator,
            next_node: call.context.next_node,
            running_node: call.context.running_node,
            bytes_moved: call.bytes_moved,
            tensors: call.storages.len() as u32,
            devices: devices.len() as u8,
            has_made_nodes: call.context.next_node.number > call.first_node,
            is_recompute: call.context.phase() == Phase::Recompute,
            is_grad_enabled: call.is_grad_enabled,
        });
        logged.levels.extend(levels);
        self.times.push(nanoseconds);
        if !self.is_in_backward {
            self.destinations.push(destination.clone());
        }
        (!self.is_in_backward).then(|| logged.calls.len() - 1)
    }

    /// Counts the backwards and the updates, and gives the log up if there are too many.
    #[inline]
    fn follow_the_loop(&mut self, call: &BufferedCall) {
        let was_in_backward = std::mem::replace(&mut self.is_in_backward, call.context.running_node.is_some());
        let writes_a_weight = |tensor: &StorageUse| tensor.access == Access::Written && tensor.is_trainable_leaf;
        self.has_graph |= self.is_in_backward || call.context.next_node.number > call.first_node;
        if self.is_in_backward && !was_in_backward {
            (self.backwards, self.awaits_update) = (self.backwards + 1, true);
        } else if self.awaits_update && !self.is_in_backward && call.storages.iter().any(writes_a_weight) {
            (self.updates, self.awaits_update) = (self.updates + 1, false);
        }
        self.give_up_if_too_long();
    }

    #[inline]
    fn give_up_if_too_long(&mut self) {
        let entries = self.logged.as_ref().map_or(0, |logged| logged.calls.len() + logged.notes.len());
        let most_entries = if self.has_graph { MOST_ENTRIES } else { MOST_ENTRIES_WITH_NO_GRAPH };
        if entries > most_entries || self.backwards > MOST_BACKWARDS || self.updates > MOST_STEPS {
            (self.logged, self.times, self.destinations) = (None, Vec::new(), Vec::new());
        }
    }

    #[inline]
    fn add_note(&mut self, note: Note) {
        if let Some(logged) = &mut self.logged {
            logged.notes.push((logged.calls.len(), note));
        }
    }

    /// `total` is the count's so far. What is new in it is the work of the call that is about to be added.
    #[inline]
    pub fn set_flops(&mut self, total: Flops) {
        let new_flops = total.forward - std::mem::replace(&mut self.flops, total).forward;
        if new_flops > 0 {
            self.add_note(Note::Flops(new_flops.try_into().unwrap_or(u64::MAX)));
            self.give_up_if_too_long();
        }
    }

    pub fn add_module_event(&mut self, event: ModuleEvent, thread: u64) {
        if thread == self.thread {
            self.has_named_modules |= matches!(event, ModuleEvent::Began { name: Some(_), .. });
            self.add_note(Note::Module(event));
            self.give_up_if_too_long();
        }
    }

    /// The storage is about to be freed, or else resized.
    #[inline]
    pub fn add_change(&mut self, id: StorageId, storage: &Storage, role: Role, is_freed: bool) {
        self.add_end(id, storage, role, if is_freed { Cause::Freed } else { Cause::Resized });
        self.give_up_if_too_long();
    }

    /// The storage is alive at the end of the count.
    pub fn add_survivor(&mut self, id: StorageId, storage: &Storage, role: Role) {
        if matches!(role, Role::Gradient | Role::OptimizerState) {
            self.add_end(id, storage, role, Cause::EndOfCount);
        }
    }

    #[inline]
    fn add_end(&mut self, id: StorageId, storage: &Storage, role: Role, cause: Cause) {
        let (device, bytes) = (storage.device, storage.bytes);
        self.add_note(Note::Storage(StorageEnd { storage: id, device, bytes, role, cause }));
    }

    /// Gives a call the time that its device took.
    pub fn set_time(&mut self, position: usize, nanoseconds: u64) {
        self.times.get_mut(position).into_iter().for_each(|time| *time = nanoseconds);
    }

    /// The trace of the device at that position in the ledger, and what it is made from. Every row must have been decided.
    ///
    /// `nanoseconds` is the time in all operators, if that was measured.
    pub fn finish(
        self,
        device: usize,
        bytes_at_start: u64,
        nanoseconds: Option<u64>,
        placer: &mut Placer,
    ) -> (LazyTrace, Option<Arc<FinishedLog>>) {
        let Some(logged) = self.logged else {
            let obstacle = if self.backwards == 0 { Obstacle::NoBackward } else { Obstacle::TooLong };
            return (Trace { obstacle: Some(obstacle), ..Trace::default() }.into(), None);
        };
        let has_unnamed_modules =
            logged.notes.iter().any(|(_, note)| matches!(note, Note::Module(ModuleEvent::Began { name: None, .. })));
        let rows = (self.backwards > 0 && (has_unnamed_modules || !self.has_named_modules)).then(|| {
            let exact_row = |destination| placer.resolve(destination).filter(|placed| !placed.inferred);
            let by_call = self.destinations.iter().map(exact_row).map(|placed| Some(placed?.row)).collect();
            Rows { by_call, tree: placer.rows().clone() }
        });
        let start = NodeId { thread: self.thread, number: self.first_node };
        let (flops, updates_weights) = (self.flops.model(), self.updates > 0);
        let totals = Totals { start, device, bytes_at_start, flops, updates_weights };
        let log = Arc::new(FinishedLog { logged, totals, rows });
        (log.trace(self.times, nanoseconds), Some(log))
    }
}
