//! Tells the counts that measure memory of each module that a plan could checkpoint, and whether it is safe to run twice.

use std::sync::Arc;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyFrozenSet, PyString, PyTuple, PyType};
use smallvec::SmallVec;
use tch_flops_core::{Context, ModuleEvent};
use tch_flops_observer::{Isolation, context};
use tch_flops_report::build::trace::{Checkpointer, Hazard};

use crate::reachable::Walk;
use crate::tracker::Tracker;

type Object<'py> = Bound<'py, PyAny>;

/// Sharded training keeps its own state in a module's attributes, under names that begin so.
const SHARDING_PREFIX: &str = "__composable";

/// One call of a module. Its arguments may have the module itself first.
#[derive(Clone, Copy)]
pub struct ModuleCall<'a, 'py> {
    pub module: &'a Object<'py>,
    pub arguments: &'a Bound<'py, PyTuple>,
    pub keywords: Option<&'a Bound<'py, PyDict>>,
}

/// What a call could change, other than the values of tensors.
#[derive(Clone, Copy)]
struct Fingerprints {
    arguments: u64,
    attributes: u64,
    has_generator: bool,
}

/// A call that has begun.
pub struct Candidate {
    trackers: SmallVec<[Arc<Tracker>; 2]>,
    is_the_model: bool,
    /// `None` for a module that is known to change nothing.
    watched: Option<WatchedCall>,
}

struct WatchedCall {
    module: Py<PyAny>,
    /// With the values of its keywords.
    arguments: Vec<Py<PyAny>>,
    /// An error for a module that cannot be read.
    before: PyResult<Fingerprints>,
}

impl Candidate {
    /// Call it once the module's frames are open. `None` in backward.
    #[inline(never)]
    pub fn begin(trackers: &[Arc<Tracker>], call: ModuleCall<'_, '_>, now: Context) -> Option<Box<Self>> {
        if now.running_node.is_some() {
            return None;
        }
        let trackers: SmallVec<[_; 2]> = trackers.iter().filter(|tracker| tracker.has_memory).cloned().collect();
        let (py, class) = (call.module.py(), call.module.get_type());
        let is_torchs = Lists::get(py).is_ok_and(|lists| lists.stateless.bind(py).contains(&class).unwrap_or(false));
        let restores_statistics =
            !is_torchs && Lists::get(py).is_ok_and(|lists| class.is_subclass(lists.norm.bind(py)).unwrap_or(false));
        let mut is_the_model = false;
        for tracker in &trackers {
            let site = tracker.position(py, now);
            let name = tracker.tree(py).name_in_model(site, call.module);
            is_the_model |= name.is_empty();
            let began =
                ModuleEvent::Began { name: Some(name), checkpointer: Checkpointer::Pytorch, restores_statistics };
            tracker.handle.with(|count| count.record_module(began, now));
        }
        let watched = (!is_torchs && !is_the_model).then(|| WatchedCall::new(call));
        Some(Box::new(Self { trackers, is_the_model, watched }))
    }

    /// `output` is `None` if the call raised an exception.
    #[inline(never)]
    pub fn end(self, py: Python<'_>, output: Option<&Object<'_>>) {
        let hazard = self.watched.and_then(|watched| watched.hazard(py));
        let returned =
            output.filter(|_| self.is_the_model).and_then(|output| storages_in(py, vec![output.clone()]).ok());
        let now = context();
        for Tracker { handle, .. } in self.trackers.iter().map(|tracker| &**tracker) {
            let returned = returned.as_ref().map(|addresses| ModuleEvent::ModelReturned(handle.storage_ids(addresses)));
            let events = [ModuleEvent::Ended(hazard)].into_iter().chain(returned);
            handle.with(|count| events.for_each(|event| count.record_module(event, now)));
        }
    }
}

impl WatchedCall {
    fn new(call: ModuleCall<'_, '_>) -> Self {
        let keywords = call.keywords.into_iter().flatten().map(|(_, argument)| argument);
        let arguments: Vec<_> = call.arguments.iter().chain(keywords).map(Bound::unbind).collect();
        Self { before: fingerprints(call.module, &arguments), module: call.module.clone().unbind(), arguments }
    }

    /// Why the call, which has ended, must not run twice.
    fn hazard(self, py: Python<'_>) -> Option<Hazard> {
        match (self.before, fingerprints(self.module.bind(py), &self.arguments)) {
            (Ok(before), Ok(after)) if before.arguments != after.arguments => Some(Hazard::ChangesArgument),
            (Ok(before), Ok(after)) if before.attributes != after.attributes => Some(Hazard::ChangesItself),
            (Ok(before), Ok(_)) => before.has_generator.then_some(Hazard::OwnGenerator),
            _ => Some(Hazard::Other),
        }
    }
}

fn fingerprints(module: &Object<'_>, given: &[Py<PyAny>]) -> PyResult<Fingerprints> {
    let py = module.py();
    let (mut arguments, mut attributes) = (Walk::new(py)?, Walk::new(py)?);
    given.iter().for_each(|argument| arguments.add(argument.bind(py)));
    let (table, unread) =
        (module.getattr(intern!(py, "__dict__"))?.cast_into::<PyDict>()?, Lists::get(py)?.unread.bind(py));
    // Going by name leaves the tables of hooks untouched, and most of those are not in the processor's cache.
    for name in table.keys().to_tuple().iter_borrowed() {
        if !unread.contains(name)? && !name.cast::<PyString>()?.to_str()?.starts_with(SHARDING_PREFIX) {
            table.get_item(name)?.into_iter().for_each(|value| attributes.add(&value));
        }
    }
    let has_generator = arguments.has_generator || attributes.has_generator;
    Ok(Fingerprints { arguments: arguments.fingerprint(), attributes: attributes.fingerprint(), has_generator })
}

/// The lists of `_memory.py`.
struct Lists {
    stateless: Py<PyFrozenSet>,
    norm: Py<PyType>,
    storages_of: Py<PyAny>,
    unread: Py<PyFrozenSet>,
}

impl Lists {
    fn get(py: Python<'_>) -> PyResult<&Self> {
        static LISTS: PyOnceLock<Lists> = PyOnceLock::new();
        LISTS.get_or_try_init(py, || {
            let memory = py.import("tch_flops._memory")?;
            Ok(Self {
                unread: memory.getattr("UNREAD_ATTRIBUTES")?.cast_into()?.unbind(),
                stateless: memory.getattr("STATELESS_MODULES")?.cast_into()?.unbind(),
                norm: memory.getattr("NORM_WITH_STATISTICS")?.cast_into()?.unbind(),
                storages_of: memory.getattr("storages_of")?.unbind(),
            })
        })
    }
}

/// The addresses of the storages of all tensors that the objects are or hold.
#[pyfunction]
pub fn storages_in<'py>(py: Python<'py>, objects: Vec<Object<'py>>) -> PyResult<Vec<usize>> {
    let (mut walk, _isolation) = (Walk::new(py)?, Isolation::begin());
    walk.tensors = Some(Vec::new());
    objects.iter().for_each(|object| walk.add(object));
    Lists::get(py)?.storages_of.bind(py).call1((walk.tensors,))?.extract()
}
