//! What stands in for some of torch's functions while a count runs. These are native, so they add no Python frame:
//! tracebacks and warnings look as they did, and `torch.compile` finds nothing new to trace.

use std::cell::{LazyCell, RefCell};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyTuple, PyType};
use tch_flops_observer::{Isolation, context};

use crate::candidates::ModuleCall;
use crate::names::chosen;
use crate::open_call::OpenCall;
use crate::sites::{ROOT, SiteId};
use crate::tracker::{self, Token, Tracker};

type Object<'py> = Bound<'py, PyAny>;

#[derive(Clone, Copy)]
enum Role {
    /// `Module._call_impl`.
    ModuleCall,
    /// `_CheckpointFrame.__init__`, whose first argument is the function that recomputes.
    CheckpointFrame,
    /// `CheckpointFunction.backward`.
    ReentrantBackward,
    /// What turns dynamo on and off for a thread.
    SetEvalFrame,
}

#[pyclass(module = "tch_flops._native", frozen)]
pub struct Patch {
    role: Role,
    original: Py<PyAny>,
    /// For `SetEvalFrame`. It is called on any thread.
    before_compiled_code: Option<Py<PyAny>>,
    is_retired: AtomicBool,
}

#[pymethods]
impl Patch {
    #[new]
    #[pyo3(signature = (role, original, before_compiled_code=None))]
    fn new(role: &str, original: Py<PyAny>, before_compiled_code: Option<Py<PyAny>>) -> PyResult<Self> {
        let roles = [
            ("module_call", Role::ModuleCall),
            ("checkpoint_frame", Role::CheckpointFrame),
            ("reentrant_backward", Role::ReentrantBackward),
            ("set_eval_frame", Role::SetEvalFrame),
        ];
        Ok(Self { role: chosen("role", role, &roles)?, original, before_compiled_code, is_retired: false.into() })
    }

    /// It binds to an instance as a function does.
    fn __get__<'py>(
        this: Bound<'py, Self>,
        instance: Option<Object<'py>>,
        _class: Option<Object<'py>>,
    ) -> PyResult<Object<'py>> {
        static METHOD_TYPE: PyOnceLock<Py<PyType>> = PyOnceLock::new();
        let Some(instance) = instance else { return Ok(this.into_any()) };
        METHOD_TYPE.import(this.py(), "types", "MethodType")?.call1((&this, instance))
    }

    /// `__name__` and the like are the original's.
    fn __getattr__<'py>(&self, py: Python<'py>, name: &str) -> PyResult<Object<'py>> {
        if name == "__wrapped__" { Ok(self.original.bind(py).clone()) } else { self.original.bind(py).getattr(name) }
    }

    #[pyo3(signature = (*arguments, **keywords))]
    fn __call__<'py>(
        &self,
        arguments: &Bound<'py, PyTuple>,
        keywords: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Object<'py>> {
        let original = self.original.bind(arguments.py());
        if self.is_retired.load(Ordering::Relaxed) {
            return original.call(arguments, keywords);
        }
        if let Some(announce) = &self.before_compiled_code
            && !arguments.get_item(0)?.is_none()
        {
            announce.call0(arguments.py())?;
        }
        let trackers = LazyCell::new(tracker::watching);
        match self.role {
            Role::ModuleCall => {
                in_module(ModuleCall { module: &arguments.get_item(0)?, arguments, keywords }, original)
            }
            _ if trackers.is_empty() => original.call(arguments, keywords),
            Role::CheckpointFrame => {
                let mut arguments: Vec<_> = arguments.iter().collect();
                arguments[1] = Recomputed::here(&trackers, &arguments[1])?;
                original.call(PyTuple::new(original.py(), arguments)?, keywords)
            }
            Role::ReentrantBackward => {
                let (saved, name) = (arguments.get_item(0)?, intern!(original.py(), "run_function"));
                let function = saved.getattr(name)?;
                saved.setattr(name, Recomputed::here(&trackers, &function)?)?;
                let gradients = original.call(arguments, keywords);
                saved.setattr(name, function)?;
                gradients
            }
            Role::SetEvalFrame => original.call1((eval_frame_callback(&trackers, arguments.get_item(0)?)?,)),
        }
    }
}

impl Patch {
    /// From now on it only passes calls on.
    pub fn retire(&self) {
        self.is_retired.store(true, Ordering::Relaxed);
    }
}

fn in_module<'py>(call: ModuleCall<'_, 'py>, function: &Object<'py>) -> PyResult<Object<'py>> {
    let open = OpenCall::begin(call);
    let output = function.call(call.arguments, call.keywords);
    open.into_iter().for_each(|open| open.end(function.py(), output.as_ref().ok()));
    output
}

/// Takes note that compiled code is about to run, or keeps it from running.
fn eval_frame_callback<'py>(trackers: &[Arc<Tracker>], callback: Object<'py>) -> PyResult<Object<'py>> {
    let py = callback.py();
    if callback.is_none() {
        return Ok(callback);
    }
    if trackers.iter().any(|tracker| tracker.is_eager) {
        return Ok(py.None().into_bound(py));
    }
    for tracker in trackers {
        let site = tracker.position(py, context());
        tracker.tree(py).mark_compiled(site);
    }
    Ok(callback)
}

/// A checkpointed function that runs as a recompute, at the site of its first run.
#[pyclass(module = "tch_flops._native", frozen)]
struct Recomputed {
    function: Py<PyAny>,
    sites: Vec<(Weak<Tracker>, SiteId)>,
}

impl Recomputed {
    fn here<'py>(trackers: &[Arc<Tracker>], function: &Object<'py>) -> PyResult<Object<'py>> {
        let (py, now) = (function.py(), context());
        let sites = trackers.iter().map(|tracker| (Arc::downgrade(tracker), tracker.position(py, now))).collect();
        Ok(Bound::new(py, Self { function: function.clone().unbind(), sites })?.into_any())
    }
}

#[pymethods]
impl Recomputed {
    #[pyo3(signature = (*arguments, **keywords))]
    fn __call__<'py>(
        &self,
        arguments: &Bound<'py, PyTuple>,
        keywords: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Object<'py>> {
        let (py, token) = (arguments.py(), Token::new());
        for tracker in tracker::watching() {
            let first_run = self.sites.iter().find(|(known, _)| known.as_ptr() == Arc::as_ptr(&tracker));
            tracker.open_recompute(py, first_run.map_or(ROOT, |&(_, site)| site), token);
        }
        let outputs = self.function.bind(py).call(arguments, keywords);
        tracker::close(py, token);
        outputs
    }

    fn __traverse__(&self, visit: pyo3::PyVisit<'_>) -> Result<(), pyo3::PyTraverseError> {
        visit.call(&self.function)
    }
}

/// Stands for `Module._compiled_call_impl`, which `Module.compile` sets and which goes around `_call_impl`.
#[pyclass(module = "tch_flops._native", frozen)]
pub struct CompiledCallAttribute;

#[pymethods]
impl CompiledCallAttribute {
    #[new]
    fn new() -> Self {
        Self
    }

    fn __get__<'py>(&self, module: Option<Object<'py>>, _class: Option<Object<'py>>) -> PyResult<Option<Object<'py>>> {
        let Some(module) = module else { return Ok(None) };
        let py = module.py();
        let function = attributes_of(&module)?.get_item(intern!(py, "_compiled_call_impl"))?;
        let in_its_scope = |function: Object<'py>| {
            Bound::new(py, CompiledCall { module: module.unbind(), function: function.unbind() }).map(Bound::into_any)
        };
        function.filter(|function| !function.is_none()).map(in_its_scope).transpose()
    }

    fn __set__(&self, module: &Object<'_>, function: &Object<'_>) -> PyResult<()> {
        attributes_of(module)?.set_item("_compiled_call_impl", function)
    }
}

fn attributes_of<'py>(module: &Object<'py>) -> PyResult<Bound<'py, PyDict>> {
    Ok(module.getattr(intern!(module.py(), "__dict__"))?.cast_into()?)
}

#[pyclass(module = "tch_flops._native", frozen)]
struct CompiledCall {
    module: Py<PyAny>,
    function: Py<PyAny>,
}

#[pymethods]
impl CompiledCall {
    #[pyo3(signature = (*arguments, **keywords))]
    fn __call__<'py>(
        &self,
        arguments: &Bound<'py, PyTuple>,
        keywords: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Object<'py>> {
        let py = arguments.py();
        in_module(ModuleCall { module: self.module.bind(py), arguments, keywords }, self.function.bind(py))
    }
}

thread_local! {
    static HIDDEN: RefCell<Vec<Isolation>> = const { RefCell::new(Vec::new()) };
}

/// Hides this thread from every count, until `reveal`.
#[pyfunction]
pub fn hide() {
    HIDDEN.with_borrow_mut(|hidden| hidden.push(Isolation::begin()));
}

#[pyfunction]
pub fn reveal() {
    HIDDEN.with_borrow_mut(Vec::pop);
}
