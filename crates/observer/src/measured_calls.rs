//! The calls from `cpp/measure.cpp`: each hands a measured operator to the counts that measure.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use smallvec::SmallVec;
use tch_flops_core::{Access, AnyOperator, DeviceName, DeviceTimer, Duration, MeasuredCall, StorageId, TensorUse};
use tch_flops_report::Phase;

use crate::device_timer::EventPair;
use crate::ffi::{self, Text};
use crate::functions::cpp;
use crate::registry::{self, ObservedCount, contained};
use crate::tensor::TensorRef;

/// As many as most operators have, with their results.
const FEW_TENSORS: usize = 8;

pub(crate) unsafe extern "C" fn describe_measured(
    name: Text,
    is_view: bool,
    is_mutable: bool,
) -> ffi::MeasuredOperator {
    // SAFETY: the caller holds the text until this returns.
    let operator = AnyOperator::leak(&unsafe { name.copy() }, is_view, is_mutable);
    ffi::MeasuredOperator {
        operator: std::ptr::from_ref(operator).cast(),
        has_device_work: operator.moves_bytes(),
        only_views: operator.only_views(),
    }
}

pub(crate) unsafe extern "C" fn measured(raw: &ffi::MeasuredCall) {
    // SAFETY: the timer is ours to free, and the caller holds the rest until this returns.
    let (timer, tags) = unsafe { (EventPair::new(raw.timer), raw.counts.get()) };
    contained(|| {
        let duration = match timer {
            Some(timer) => Duration::OnDevice(Arc::new(timer) as Arc<dyn DeviceTimer>),
            None if raw.is_on_shapes_alone => Duration::OnShapesAlone,
            None => Duration::OnHost(raw.nanoseconds),
        };
        for observed in tags.iter().filter_map(|&tag| registry::find(tag)) {
            if observed.count.settings().measures() {
                // SAFETY: as above.
                unsafe { deliver(raw, &duration, &observed) };
            }
        }
    });
}

/// # Safety
/// All that `raw` points to must be alive.
unsafe fn deliver(raw: &ffi::MeasuredCall, duration: &Duration, observed: &ObservedCount) {
    // SAFETY: the caller's contract. The operator came from `describe_measured`, and is never freed.
    let (operator, raw_tensors) = unsafe { (&*raw.operator.cast::<AnyOperator>(), raw.tensors.get()) };
    let context = tch_flops_core::Context::from(raw.context);
    let finder = observed.weights.as_ref().filter(|_| context.phase() != Phase::Backward);
    // The lock is held to the end, so that the count hears of changes in the order in which they were found.
    let mut storages = observed.storages.as_ref().filter(|_| !operator.only_views()).map(|storages| storages.lock());
    // Collecting would copy the whole vector.
    let mut tensors = SmallVec::<[_; FEW_TENSORS]>::new();
    for raw in raw_tensors {
        // SAFETY: the caller's contract.
        let argument = unsafe { TensorRef::from_raw(raw.tensor) }.filter(|_| raw.access != Access::Returned);
        let storage = match &mut storages {
            // SAFETY: the caller's contract.
            Some(storages) => unsafe { storages.watch(raw) },
            None => raw_tensors.iter().take_while(|earlier| earlier.storage != raw.storage).count() as StorageId,
        };
        tensors.push(TensorUse {
            storage,
            storage_bytes: raw.storage_bytes,
            bytes: raw.bytes,
            device: device_name(raw.device),
            access: raw.access,
            is_trainable_leaf: raw.is_trainable_leaf,
            weight: finder.zip(argument).and_then(|(finder, tensor)| finder.find_quickly(tensor, raw.is_marked)),
        });
    }
    let call = MeasuredCall {
        operator,
        context,
        first_node: raw.first_node,
        duration,
        tensors: &tensors,
        is_grad_enabled: raw.is_grad_enabled,
    };
    if let Some(storages) = &mut storages {
        observed.count.record_storage_changes(storages.changes_before_call(context.running_node.is_some()));
    }
    observed.count.record_measured(&call);
}

#[inline]
fn device_name(device: [i8; 2]) -> &'static DeviceName {
    thread_local! {
        static LAST: Cell<Option<([i8; 2], &'static DeviceName)>> = const { Cell::new(None) };
    }
    LAST.get().filter(|&(last, _)| last == device).map(|(_, name)| name).unwrap_or_else(|| {
        let name = look_up_device_name(device);
        LAST.set(Some((device, name)));
        name
    })
}

#[cold]
fn look_up_device_name(device @ [kind, index]: [i8; 2]) -> &'static DeviceName {
    static NAMES: Mutex<BTreeMap<[i8; 2], &'static DeviceName>> = Mutex::new(BTreeMap::new());
    // SAFETY: these are of a tensor's device, and the text is copied at once.
    let name = || DeviceName(unsafe { (cpp().device_name)(kind, index).copy() });
    NAMES.lock().entry(device).or_insert_with(|| Box::leak(Box::new(name())))
}
