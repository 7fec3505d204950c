//! Goes through a step's log, and joins each operator of forward to its storages and to its backward.

use rustc_hash::{FxHashMap, FxHashSet};
use tch_flops_report::build::trace::{BackwardTicks, Hazard, Obstacle, Saves, TracedOperator, TracedStorage};

use super::entries::{Lifetime, Operator, UsedStorage};
use super::logged::{Cause, Logged, LoggedCall, LoggedTensor, ModuleEvent, Note, StorageEnd};
use super::modules::ModuleCalls;
use crate::context::NodeId;
use crate::measure::call::{Access, StorageId};
use crate::measure::storage::Role;

/// What is known of a storage that is alive.
#[derive(Clone, Copy, Default)]
struct LiveStorage {
    /// `None` if it is from before the count.
    first_tick: Option<usize>,
    /// Its position among those that forward has used.
    position: Option<usize>,
    was_resized: bool,
}

/// One call of the log.
#[derive(Clone, Copy)]
struct Call<'a> {
    logged: &'a LoggedCall,
    tensors: &'a [LoggedTensor],
    /// That of the device whose trace this is.
    level: i64,
    nanoseconds: u64,
}

#[derive(Default)]
pub(super) struct Replay {
    pub obstacle: Option<Obstacle>,
    /// At each tick, in bytes above the level at the start.
    pub levels: Vec<i64>,
    pub backwards: Vec<(usize, usize)>,
    pub operators: Vec<Operator>,
    pub storages: Vec<UsedStorage>,
    pub gradients: Vec<Lifetime>,
    pub optimizer_state: Vec<Lifetime>,
    pub modules: ModuleCalls,

    /// The position in the ledger of the device whose trace this is.
    device: usize,
    /// The thread that started the count, and the first node that it made in the count.
    thread: u64,
    first_node: u64,
    /// The same for the forward that is running, with its first operator.
    first_node_of_forward: u64,
    first_operator_of_forward: usize,
    live: FxHashMap<StorageId, LiveStorage>,
    calls_outside_backward: usize,
    is_in_backward: bool,
    /// The node whose backward ran last, and the operator that made it.
    running: Option<(NodeId, Option<usize>)>,
    nodes_that_ran: FxHashSet<u64>,
    /// Those that belong to no operator yet.
    new_flops: u64,
}

impl Replay {
    /// `times` has the nanoseconds of each of the log's calls.
    pub fn of(log: &Logged, times: &[u64], start: NodeId, device: usize) -> Self {
        let NodeId { thread, number: first_node } = start;
        let mut replay = Self { device, thread, first_node, first_node_of_forward: first_node, ..Self::default() };
        let (mut tensors, mut levels) = (&log.tensors[..], &log.levels[..]);
        let mut notes = log.notes.iter().peekable();
        for (position, (logged, &nanoseconds)) in log.calls.iter().zip(times).enumerate() {
            while let Some((_, note)) = notes.next_if(|&&(calls_before, _)| calls_before <= position) {
                replay.take_note(note);
            }
            let tensors = tensors.split_off(..logged.tensors as usize).unwrap_or_default();
            let level = levels.split_off(..usize::from(logged.devices)).and_then(|levels| levels.get(device));
            replay.take_call(Call { logged, tensors, level: level.copied().unwrap_or(0), nanoseconds });
        }
        notes.for_each(|(_, note)| replay.take_note(note));
        for position in replay.live.values().filter_map(|storage| storage.position) {
            replay.storages[position].traced.freed = replay.levels.len();
        }
        replay
    }

    fn take_note(&mut self, note: &Note) {
        match note {
            Note::Flops(flops) => self.new_flops = self.new_flops.saturating_add(*flops),
            Note::Module(event) => self.take_module_event(event.clone()),
            Note::Storage(end) => self.end_storage(end),
        }
    }

    fn take_call(&mut self, call: Call<'_>) {
        let allocated_bytes = self.meet_storages(call);
        if let Some(node) = call.logged.running_node {
            return self.take_backward(call, node, allocated_bytes);
        }
        self.is_in_backward = false;
        if self.is_a_part_of_forward(call.logged) {
            self.take_forward(call);
        } else {
            self.new_flops = 0;
            self.levels.extend(allocated_bytes.map(|_| call.level));
        }
        self.calls_outside_backward += 1;
    }

    /// Gives what the call allocated on the device. Arguments come first, so a result that is new was allocated.
    fn meet_storages(&mut self, call: Call<'_>) -> Option<u64> {
        let mut allocated_bytes = None;
        for tensor in call.tensors {
            self.live.entry(tensor.storage).or_insert_with(|| {
                if !tensor.is_argument() && usize::from(tensor.device) == self.device {
                    allocated_bytes = Some(tensor.storage_bytes.saturating_add(allocated_bytes.unwrap_or(0)));
                }
                LiveStorage { first_tick: (!tensor.is_argument()).then_some(self.levels.len()), ..Default::default() }
            });
        }
        // A call that resizes its `out` argument allocates too.
        let has_risen = call.level > self.levels.last().copied().unwrap_or(0);
        allocated_bytes.or(has_risen.then_some(0))
    }

    /// An optimiser's call is not. One inside a custom function is, though autograd is off there too.
    fn is_a_part_of_forward(&mut self, call: &LoggedCall) -> bool {
        let NodeId { thread, number } = call.next_node;
        if thread != self.thread && call.has_made_nodes {
            self.obstacle.get_or_insert(Obstacle::Threads);
        }
        let is_in_a_graph = call.is_grad_enabled || number > self.first_node_of_forward;
        thread == self.thread && (is_in_a_graph || self.modules.is_in_one())
    }

    fn take_forward(&mut self, call: Call<'_>) {
        let LoggedCall { operator: kind, next_node, bytes_moved, is_grad_enabled, .. } = *call.logged;
        let (position, tick) = (self.operators.len(), self.levels.len());
        let saves = if is_grad_enabled { Saves::Nothing } else { Saves::Unknown };
        self.operators.push(Operator {
            traced: TracedOperator {
                tick,
                saves,
                nanoseconds: call.nanoseconds,
                bytes_moved,
                ..TracedOperator::default()
            },
            kind,
            call: self.calls_outside_backward,
            next_node: next_node.number,
            overwritten_from: None,
            has_second_backward: false,
        });
        self.give_flops_to_last_operator();
        if kind.is_batch_norm && self.modules.would_update_statistics_twice() {
            self.modules.add_hazard(Hazard::Statistics);
        }
        call.tensors.iter().for_each(|tensor| self.take_use(call, tensor, position));
        self.levels.push(call.level);
    }

    fn give_flops_to_last_operator(&mut self) {
        if let Some(Operator { traced, .. }) = self.operators.last_mut() {
            traced.flops = traced.flops.saturating_add(std::mem::take(&mut self.new_flops));
        }
    }

    fn take_use(&mut self, call: Call<'_>, tensor: &LoggedTensor, operator: usize) {
        let (kind, live) = (call.logged.operator, self.live.entry(tensor.storage).or_default());
        let position = *live.position.get_or_insert_with(|| {
            // Autocast caches its copy of a weight.
            let outlasts_forward = kind.is_cast && call.tensors[0].is_trainable_leaf;
            let traced =
                TracedStorage { bytes: tensor.storage_bytes, maker: operator, outlasts_forward, ..Default::default() };
            let device = (!tensor.is_argument() && live.first_tick.is_some()).then_some(tensor.device.into());
            self.storages.push(UsedStorage { traced, device, told_readers: 0, was_resized: live.was_resized });
            self.storages.len() - 1
        });
        let used = &mut self.storages[position];
        if tensor.is_argument() && used.traced.readers.last() != Some(&operator) {
            used.traced.readers.push(operator);
        }
        let is_undone = used.device.is_none() && (kind.is_batch_norm || self.modules.restores_statistics());
        if tensor.access == Access::Written && !is_undone && !used.was_resized {
            self.take_write(position);
        }
    }

    /// Those that have read the storage in this forward would find other values in it, if they ran again.
    fn take_write(&mut self, storage: usize) {
        let used = &mut self.storages[storage];
        used.traced.is_overwritten = true;
        let is_outside_from = if used.device.is_some() { used.traced.maker + 1 } else { 0 };
        let readers = &used.traced.readers[std::mem::replace(&mut used.told_readers, used.traced.readers.len())..];
        for &reader in readers.iter().filter(|&&reader| reader >= self.first_operator_of_forward) {
            let from = &mut self.operators[reader].overwritten_from;
            *from = Some(from.map_or(is_outside_from, |from| from.min(is_outside_from)));
        }
    }

    fn take_backward(&mut self, call: Call<'_>, node: NodeId, allocated_bytes: Option<u64>) {
        if call.logged.is_recompute {
            self.obstacle = Some(Obstacle::Checkpointed);
        }
        if !std::mem::replace(&mut self.is_in_backward, true) {
            self.begin_backward();
        }
        let (first, is_new_node) = (self.levels.len(), self.running.is_none_or(|(last, _)| last != node));
        if is_new_node {
            self.running = Some((node, self.begin_node(node, call.logged.has_made_nodes)));
        }
        let maker = self.running.and_then(|(_, maker)| maker);
        if allocated_bytes.is_some() || (is_new_node && maker.is_some()) {
            self.levels.push(call.level);
        }
        let end = self.levels.len();
        self.backwards.last_mut().into_iter().for_each(|(_, last_end)| *last_end = end);
        let Some(maker) = maker else { return };
        let first_bytes = allocated_bytes.unwrap_or(0);
        self.operators[maker].traced.backward.get_or_insert(BackwardTicks { first, end, first_bytes }).end = end;
        for tensor in call.tensors.iter().filter(|tensor| tensor.is_argument()) {
            if let Some(position) = self.live.get(&tensor.storage).and_then(|live| live.position) {
                self.take_save(position, maker);
            }
        }
    }

    fn begin_backward(&mut self) {
        self.backwards.push((self.levels.len(), self.levels.len()));
        self.first_operator_of_forward = self.operators.len();
        self.first_node_of_forward = self.operators.last().map_or(self.first_node, |last| last.next_node);
        self.running = None;
        self.modules.add_hazard(Hazard::BackwardTwice);
    }

    /// Gives the operator that made the node. That of a view goes to the next operator, since a view is none.
    fn begin_node(&mut self, node: NodeId, is_differentiated: bool) -> Option<usize> {
        if node.thread != self.thread || node.number < self.first_node {
            return None;
        }
        let maker = self.operators.partition_point(|operator| operator.next_node <= node.number);
        let operator = self.operators.get_mut(maker)?;
        // A custom function's backward may turn autograd on for work of its own.
        let is_differentiated = is_differentiated && operator.traced.saves != Saves::Unknown;
        operator.has_second_backward |= !self.nodes_that_ran.insert(node.number) || is_differentiated;
        Some(maker)
    }

    fn take_save(&mut self, storage: usize, saver: usize) {
        let UsedStorage { traced, device, .. } = &mut self.storages[storage];
        let is_in_place = self.operators[saver].kind.name.ends_with('_');
        let is_its_result = (device.is_some() && traced.maker == saver) || (is_in_place && traced.is_overwritten);
        let saves = &mut self.operators[saver].traced.saves;
        *saves = (*saves).max(if is_its_result { Saves::Results } else { Saves::Arguments });
        if device.is_some() && traced.savers.last() != Some(&saver) {
            traced.savers.push(saver);
        }
    }

    fn take_module_event(&mut self, event: ModuleEvent) {
        // Work that went around the dispatcher belongs to the module that has just done it.
        if self.operators.len() > self.first_operator_of_forward {
            self.give_flops_to_last_operator();
        }
        match event {
            ModuleEvent::Began { name, checkpointer, restores_statistics } => {
                self.modules.begin(name, checkpointer, restores_statistics, self.operators.len());
            }
            ModuleEvent::Ended(hazard) => self.modules.end(hazard, self.operators.len()),
            ModuleEvent::ModelReturned(storages) => {
                let positions = storages.iter().filter_map(|storage| self.live.get(storage)?.position);
                positions.for_each(|position| self.storages[position].traced.outlasts_forward = true);
            }
        }
    }

    fn end_storage(&mut self, end: &StorageEnd) {
        let (live, now) = (self.live.entry(end.storage).or_default(), self.levels.len());
        live.was_resized |= end.cause == Cause::Resized;
        if let Some(position) = live.position {
            let used = &mut self.storages[position];
            (used.traced.freed, used.was_resized) = (now, live.was_resized);
        }
        let end_tick = (end.cause != Cause::EndOfCount).then_some(now);
        let lifetime = Lifetime { bytes: end.bytes, first_tick: live.first_tick, end_tick };
        match end.role {
            _ if end.device != self.device => {}
            Role::Gradient => self.gradients.push(lifetime),
            Role::OptimizerState if end_tick.is_none() => self.optimizer_state.push(lifetime),
            _ => {}
        }
        if end.cause == Cause::Freed {
            self.live.remove(&end.storage);
        }
    }
}
