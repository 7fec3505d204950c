//! Follows every storage that a count meets, to find each device's peak and each row's activations.
//!
//! A storage that existed before the count is met only when an operator uses it. It raises the whole curve from then
//! on and before, so it never moves the peak. That is why levels are kept relative to the start.

use std::cmp::Reverse;
use std::sync::Arc;

use rustc_hash::{FxBuildHasher, FxHashMap};
use tch_flops_report::{DeviceMemory, MemorySplit, Phase, build};

use super::buffered_call::{BufferedCall, StorageUse};
use super::call::{DeviceName, StorageChange, StorageId, StorageNames};
use super::memory_timeline::MemoryTimeline;
use super::operator::{AnyOperator, Traffic};
use super::storage::{Origin, Role, Storage};
use super::trace::{FinishedLog, StepLog};
use crate::context::NodeId;
use crate::place::{Destination, Placer};
use crate::tree::RowId;

/// As many as a small model has alive at once. Growing to that would be a cost that shows.
const FEW_STORAGES: usize = 400;

#[derive(Default)]
struct Device {
    /// Of the storages from before the count.
    bytes_at_start: u64,
    /// Live bytes, above those.
    level: i64,
    growth: i64,
    /// The number of the call that reached the peak, or 0.
    peak_call: u64,
    peak_place: Option<(Destination, Phase, &'static AnyOperator)>,
    /// Of the bytes that were alive at the peak, those that have gone since.
    gone_since_peak: MemorySplit,
    timeline: MemoryTimeline,
}

#[derive(Default)]
pub(super) struct Ledger {
    /// What a plan is made from.
    pub log: StepLog,
    /// Those that have been found since the last call.
    pub changes: Vec<StorageChange>,
    has_every_parameter_been_named: bool,
    storages: FxHashMap<StorageId, Storage>,
    devices: Vec<Device>,
    /// Of each of those.
    device_names: Vec<&'static DeviceName>,
    calls: u64,
    last_call_outside_backward: u64,
    has_new_activations: bool,
    /// The node whose recompute last ran a call that gave no result, and that call's row.
    cut_off_call: Option<(NodeId, Destination)>,
    /// By row index, with the children's: the most at the start of any backward.
    activations: Option<Vec<u64>>,
}

pub(super) struct FinishedLedger {
    pub devices: Vec<DeviceMemory>,
    /// By row index. With no backward, they are what is alive at the end.
    pub activations: Vec<u64>,
    /// What the fullest device's trace is made from, unless the step was too long to log.
    pub log: Option<Arc<FinishedLog>>,
}

fn signed(bytes: u64) -> i64 {
    bytes.try_into().unwrap_or(i64::MAX)
}

impl Ledger {
    pub fn new(has_every_parameter_been_named: bool, start: NodeId) -> Self {
        let storages = FxHashMap::with_capacity_and_hasher(FEW_STORAGES, FxBuildHasher);
        Self { log: StepLog::new(start), has_every_parameter_been_named, storages, ..Self::default() }
    }

    #[inline]
    pub fn record(&mut self, call: &BufferedCall, destination: &Destination, placer: &mut Placer) {
        self.calls += 1;
        if !call.operator.only_views() {
            self.follow_storages(call, destination, placer);
        }
    }

    fn follow_storages(&mut self, call: &BufferedCall, destination: &Destination, placer: &mut Placer) {
        // The changes may be of an argument that this call has resized. Its results come after what has been freed.
        let (arguments, results) = call.arguments_and_results();
        self.meet_results_of_a_cut_off_call(arguments, call);
        arguments.iter().for_each(|tensor| self.meet(tensor, call, destination));
        if results.is_empty() && call.context.is_recompute {
            self.cut_off_call = call.context.running_node.map(|node| (node, destination.clone()));
        }
        match call.context.running_node {
            Some(_) => self.forget_passing_gradients(),
            None => self.last_call_outside_backward = self.calls,
        }
        self.apply_changes();
        if call.context.running_node.is_some() && std::mem::take(&mut self.has_new_activations) {
            self.sum_activations(placer);
        }
        results.iter().for_each(|tensor| self.meet(tensor, call, destination));
        let mut reads_gradients = false;
        for tensor in &call.storages {
            self.learn_role(tensor, call, &mut reads_gradients);
        }
        if reads_gradients {
            self.mark_outputs_as_following_gradients(call);
        }
        let phase = call.context.phase();
        for device in &mut self.devices {
            if device.level > device.growth {
                (device.growth, device.peak_call) = (device.level, self.calls);
                device.peak_place = Some((destination.clone(), phase, call.operator));
                device.gone_since_peak = MemorySplit::default();
            }
            device.timeline.add(self.calls, device.level, phase);
        }
    }

    /// Call it after `record`. See [`StepLog::add_call`].
    #[inline]
    pub fn log_call(&mut self, call: &BufferedCall, destination: &Destination, nanoseconds: u64) -> Option<usize> {
        let levels = self.devices.iter().map(|device| device.level);
        self.log.add_call(call, destination, nanoseconds, &self.device_names, levels)
    }

    fn apply_changes(&mut self) {
        for change in self.changes.drain(..) {
            let Some(storage) = self.storages.get_mut(&change.storage) else { continue };
            let device = &mut self.devices[storage.device];
            storage.was_resized |= change.bytes.is_some();
            let role = storage.role(change.bytes.is_none(), self.has_every_parameter_been_named);
            self.log.add_change(change.storage, storage, role, change.bytes.is_none());
            if storage.since <= device.peak_call {
                role.add_to(&mut device.gone_since_peak, storage.bytes);
            }
            device.level = device.level.saturating_add(signed(change.bytes.unwrap_or(0)) - signed(storage.bytes));
            match change.bytes {
                Some(bytes) => (storage.bytes, storage.since) = (bytes, self.calls.max(device.peak_call + 1)),
                None => _ = self.storages.remove(&change.storage),
            }
        }
    }

    /// A gradient that backward both makes and frees is a temporary, as that of a reentrant checkpoint's input is.
    fn forget_passing_gradients(&mut self) {
        for change in &self.changes {
            if let Some(storage) = self.storages.get_mut(&change.storage) {
                storage.is_gradient &= storage.since <= self.last_call_outside_backward;
            }
        }
    }

    /// Arguments come before results, so a result that is new was allocated by the call.
    #[inline]
    fn meet(&mut self, tensor: &StorageUse, call: &BufferedCall, destination: &Destination) {
        if self.storages.contains_key(&tensor.storage) {
            return;
        }
        let is_allocated = match call.operator.traffic {
            Traffic::View => false,
            _ => call.operator.lifts_new_data || !tensor.access.is_of_an_argument(),
        };
        self.has_new_activations |= is_allocated && call.context.running_node.is_none();
        match is_allocated {
            true => self.add(tensor, Origin::Allocated(call.context.phase(), destination.clone())),
            false => self.add(tensor, Origin::BeforeTheCount),
        }
    }

    /// PyTorch stops a recompute with an exception, once a call has saved the last tensor that backward needs. If that
    /// is the call's own result, it is first seen in the backward of the node that asked for it.
    #[inline]
    fn meet_results_of_a_cut_off_call(&mut self, arguments: &[StorageUse], call: &BufferedCall) {
        let is_its_node = |(node, _): &&(NodeId, _)| call.context.running_node == Some(*node);
        let Some((_, destination)) = self.cut_off_call.as_ref().filter(is_its_node).cloned() else { return };
        for tensor in arguments {
            if !tensor.is_trainable_leaf && !self.storages.contains_key(&tensor.storage) {
                self.add(tensor, Origin::Allocated(Phase::Recompute, destination.clone()));
            }
        }
    }

    #[inline]
    fn add(&mut self, tensor: &StorageUse, origin: Origin) {
        let (position, bytes) = (self.device_position(tensor.device), tensor.storage_bytes);
        let device = &mut self.devices[position];
        let since = match origin {
            Origin::Allocated(..) => {
                device.level = device.level.saturating_add(signed(bytes));
                self.calls
            }
            Origin::BeforeTheCount => {
                device.bytes_at_start = device.bytes_at_start.saturating_add(bytes);
                0
            }
        };
        self.storages.insert(tensor.storage, Storage::new(origin, position, bytes, since));
    }

    fn device_position(&mut self, name: &'static DeviceName) -> usize {
        self.device_names.iter().position(|&known| known == name).unwrap_or_else(|| {
            self.device_names.push(name);
            self.devices.push(Device::default());
            self.devices.len() - 1
        })
    }

    /// No optimiser says which tensors are its state. They are known by the way in which gradients flow into them.
    #[inline]
    fn learn_role(&mut self, tensor: &StorageUse, call: &BufferedCall, reads_gradients: &mut bool) {
        let Some(storage) = self.storages.get_mut(&tensor.storage) else { return };
        storage.is_untouched = false;
        storage.is_trainable_leaf |= tensor.is_trainable_leaf;
        // A copy of a weight is never a leaf, and one made during the count is an activation.
        if tensor.is_trainable_leaf || matches!(storage.origin, Origin::BeforeTheCount) {
            storage.is_parameter |= tensor.is_from_a_parameter;
        }
        let phase = call.context.phase();
        if call.accumulates_a_gradient() && phase != Phase::Optimizer {
            storage.is_gradient |= tensor.access.is_of_an_output();
        } else if phase == Phase::Optimizer || phase == Phase::Forward && !call.is_grad_enabled {
            // Sharded training sets `grad` itself, so whatever backward has made and is read now counts as one.
            storage.is_gradient |= matches!(storage.origin, Origin::Allocated(Phase::Backward, _));
            *reads_gradients |= storage.is_gradient || storage.follows_gradients;
        }
    }

    #[inline(never)]
    fn mark_outputs_as_following_gradients(&mut self, call: &BufferedCall) {
        for output in call.storages.iter().filter(|used| used.access.is_of_an_output()) {
            if let Some(storage) = self.storages.get_mut(&output.storage) {
                storage.follows_gradients = !storage.is_trainable_leaf && !storage.is_parameter;
            }
        }
    }

    #[inline(never)]
    fn sum_activations(&mut self, placer: &mut Placer) {
        let is_activation = |storage: &&Storage| storage.role(false, true) == Role::Activation;
        let own_bytes = self.storages.values().filter(is_activation).filter_map(|storage| match &storage.origin {
            Origin::Allocated(Phase::Forward, destination) => Some((placer.row_so_far(destination), storage.bytes)),
            _ => None,
        });
        let own_bytes: Vec<_> = own_bytes.collect();
        let rows = placer.rows();
        let mut sums = vec![0u64; rows.len()];
        own_bytes.into_iter().for_each(|(row, bytes)| sums[row.index()] = sums[row.index()].saturating_add(bytes));
        for row in rows.ids().rev().filter(|row| row.index() > 0) {
            sums[rows.parent(row).index()] = sums[rows.parent(row).index()].saturating_add(sums[row.index()]);
        }
        let most = self.activations.get_or_insert_default();
        most.resize(rows.len(), 0);
        most.iter_mut().zip(sums).for_each(|(most, sum)| *most = sum.max(*most));
    }

    /// A step frees these with no operator. One that it neither frees nor uses is left out in the end.
    pub fn add_gradients_at_start(&mut self, call: &BufferedCall) {
        self.apply_changes();
        for tensor in &call.storages {
            if !self.storages.contains_key(&tensor.storage) {
                self.meet(tensor, call, &Destination::exact(RowId::ROOT));
                self.storages
                    .entry(tensor.storage)
                    .and_modify(|new| (new.is_gradient, new.is_untouched) = (true, true));
            }
        }
    }

    pub fn name_storages(&mut self, StorageNames { parameters, optimizer_state }: &StorageNames) {
        self.has_every_parameter_been_named |= parameters.is_some();
        for &id in parameters.iter().flatten() {
            self.storages.entry(id).and_modify(|storage| storage.is_parameter = true);
        }
        for &id in optimizer_state {
            self.storages.entry(id).and_modify(|storage| storage.is_optimizer_state = true);
        }
    }

    /// `nanoseconds` is the time in all operators, if that was measured.
    pub fn finish(mut self, placer: &mut Placer, nanoseconds: Option<u64>) -> FinishedLedger {
        self.apply_changes();
        if self.activations.is_none() {
            self.sum_activations(placer);
        }
        for storage in self.storages.values() {
            let device = &mut self.devices[storage.device];
            if storage.is_untouched {
                device.bytes_at_start -= storage.bytes.min(device.bytes_at_start);
            } else if storage.since <= device.peak_call {
                storage
                    .role(false, self.has_every_parameter_been_named)
                    .add_to(&mut device.gone_since_peak, storage.bytes);
            }
        }
        for (&id, storage) in self.storages.iter().filter(|(_, storage)| !storage.is_untouched) {
            self.log.add_survivor(id, storage, storage.role(false, self.has_every_parameter_been_named));
        }
        let bytes_at_start: Vec<_> = self.devices.iter().map(|device| device.bytes_at_start).collect();
        let device_memory = |(device, name): (Device, &DeviceName)| {
            let place = device.peak_place.map(|(destination, phase, operator)| {
                build::peak_place(&placer.path_so_far(&destination), phase, &operator.name)
            });
            let timeline = device.timeline.into_points(device.bytes_at_start);
            build::device_memory(name.0.clone(), device.growth.unsigned_abs(), device.gone_since_peak, place, timeline)
        };
        let mut devices: Vec<_> = self.devices.into_iter().zip(self.device_names).map(device_memory).collect();
        let mut log = None;
        if let Some(fullest) =
            (0..devices.len()).max_by_key(|&at| (devices[at].peak_bytes, Reverse(&devices[at].device)))
        {
            let trace;
            (trace, log) = self.log.finish(fullest, bytes_at_start[fullest], nanoseconds, placer);
            build::set_trace(&mut devices[fullest], trace);
        }
        FinishedLedger { devices, activations: self.activations.unwrap_or_default(), log }
    }
}
