//! One count, from its start to its report.

use std::cell::RefCell;
use std::panic::resume_unwind;
use std::sync::{Arc, Weak};

use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::prelude::*;
use rustc_hash::FxHashMap;
use tch_flops_core::{Class, Operator, StorageNames};
use tch_flops_observer::{
    CountHandle, Counter, Isolation, RunningCount, TagKind, ThreadTag, context, each_count, operators, with_python_lock,
};
use tch_flops_report::build;

use crate::call_tree::CallTree;
use crate::errors::{exception, usage_error};
use crate::location::At;
use crate::names::{causal_named, dtype_named};
use crate::problems::problems_of;
use crate::report::{Report, holding, raise};
use crate::row::Flops;
use crate::scopes;
use crate::sites::without_site_marks;
use crate::tracker::{self, Tracker};

thread_local! {
    /// The counts that this thread started, which must end on it, by their trackers' addresses.
    static STARTED: RefCell<FxHashMap<usize, (RunningCount, Option<ThreadTag>)>> = RefCell::default();
}

#[pyclass(module = "tch_flops._native", frozen)]
pub struct Count {
    tracker: Arc<Tracker>,
    is_strict: bool,
    /// The core has only weak references to these, since it may drop them without Python's lock.
    _prices: Vec<Arc<Py<PyAny>>>,
}

#[pymethods]
impl Count {
    /// Each formula has an operator's name, and a function that prices the call which is being reported.
    #[new]
    #[pyo3(signature = (model, *, time, memory, formulas, causal, strict, eager, keeps_callers_apart, at))]
    #[expect(clippy::too_many_arguments, reason = "Python names them")]
    fn start(
        py: Python<'_>,
        model: Option<&Bound<'_, PyAny>>,
        time: bool,
        memory: bool,
        formulas: Vec<(String, Py<PyAny>, At)>,
        causal: &str,
        strict: bool,
        eager: bool,
        keeps_callers_apart: bool,
        at: At,
    ) -> PyResult<Self> {
        let mut counter = Counter::default();
        let settings = counter.settings_mut();
        (settings.time, settings.memory, settings.strict) = (time, memory, strict);
        settings.set_causal(causal_named(causal)?);
        let mut prices = Vec::new();
        for (operator, price, at) in formulas {
            let price = Arc::new(price);
            let reference = Arc::downgrade(&price);
            settings.add_formula(&operator, move |_| price_inside_operator(&reference), at.0);
            prices.push(price);
        }
        let tree = CallTree::new(model, keeps_callers_apart)?;
        let running = counter.start(at.0).map_err(raise)?;
        let count =
            Self { tracker: Tracker::start(running.handle(), tree, at.0, eager), is_strict: strict, _prices: prices };
        let drop_in = keeps_callers_apart.then(|| ThreadTag::new(TagKind::DropIn, 0));
        STARTED.with_borrow_mut(|started| started.insert(count.key(), (running, drop_in)));
        scopes::reopen_in(py, &count.tracker);
        Ok(count)
    }

    #[getter]
    fn is_running_on_this_thread(&self) -> bool {
        STARTED.with_borrow(|started| started.contains_key(&self.key()))
    }

    #[getter]
    fn sees_this_thread(&self) -> bool {
        self.tracker.is_watching()
    }

    /// Runs `function` unseen by this count, which is to price it whole.
    fn run_unseen<'py>(&self, function: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        self.tracker.handle.unseen(|| function.call0())
    }

    fn add_call(&self, operator: &str, dtype: &str, price: Py<PyAny>, at: At) -> PyResult<()> {
        let (dtype, now, _isolation) = (dtype_named(dtype)?, context(), Isolation::begin());
        self.tracker.handle.with(|count| count.add_call(operator, dtype, || price_in_python(&price), at.0, now));
        Ok(())
    }

    fn add_uncounted(&self, operator: &str) {
        self.tracker.handle.with(|count| count.add_uncounted(operator, context()));
    }

    fn set_model(&self, model: &Bound<'_, PyAny>) -> PyResult<()> {
        self.tracker.tree(model.py()).set_model(model)
    }

    /// Those of the modules that it has met.
    fn parameters<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        self.tracker.tree(py).parameter_objects(py)
    }

    fn name_storages(&self, parameters: Vec<usize>, optimizer_state: Vec<usize>) {
        let handle = &self.tracker.handle;
        let parameters = (!parameters.is_empty()).then(|| handle.storage_ids(&parameters));
        let names = StorageNames { parameters, optimizer_state: handle.storage_ids(&optimizer_state) };
        handle.with(|count| count.name_storages(names));
    }

    fn finish(&self, py: Python<'_>) -> PyResult<Report> {
        let running = STARTED.with_borrow_mut(|started| started.remove(&self.key()));
        let (running, _drop_in) = running.ok_or_else(|| usage_error("this count is not running on this thread"))?;
        self.tracker.stop();
        let mut tree = self.tracker.tree(py);
        let (parameters, set) = tree.parameters(py)?;
        let problems = problems_of(&self.tracker, &tree);
        self.tracker.handle.with(|count| {
            parameters.iter().for_each(|(path, own)| count.add_parameters(path, *own, set));
            problems.iter().for_each(|(kind, message)| count.add_problem(*kind, message.clone()));
        });
        let report = running.finish().map(Report::from).map_err(raise)?;
        match problems.first().filter(|_| self.is_strict) {
            Some((_, message)) => {
                let message = format!(
                    "the strict counter started at {} may be too low, since {message}",
                    self.tracker.started_at
                );
                Err(holding(exception("UncountedError", message), report))
            }
            None => Ok(report),
        }
    }

    fn report_so_far(&self) -> Option<Report> {
        self.tracker.handle.with(|count| count.report_so_far().into())
    }

    /// The report of a count that keeps callers apart, as a user sees it.
    #[staticmethod]
    fn with_callers_joined(report: &Report) -> Report {
        build::with_paths(&report.0, without_site_marks).into()
    }

    /// A finished count never changes.
    fn __deepcopy__(this: Py<Self>, _copies: Py<PyAny>) -> Py<Self> {
        this
    }

    /// PyTorch's names for the modules that run at a row, or with no path on this thread now.
    #[pyo3(signature = (path=None))]
    fn running_modules(&self, py: Python<'_>, path: Option<&str>) -> Vec<String> {
        let site = match path {
            Some(path) => self.tracker.tree(py).at_path(path),
            None => self.tracker.position(py, context()),
        };
        self.tracker.tree(py).running_modules(site)
    }
}

impl Count {
    pub fn handle(&self) -> CountHandle {
        self.tracker.handle.clone()
    }

    fn key(&self) -> usize {
        Arc::as_ptr(&self.tracker).addr()
    }
}

fn price_inside_operator(price: &Weak<Py<PyAny>>) -> u128 {
    let flops = with_python_lock(|| Some(price_in_python(&*price.upgrade()?))).flatten();
    flops.unwrap_or_else(|| resume_unwind(Box::new("its counter was dropped before the end of its `with` block")))
}

/// The core takes a formula's panic as its failure, and lets the step go on.
fn price_in_python(price: &Py<PyAny>) -> u128 {
    let flops = Python::attach(|py| {
        price.call0(py).and_then(|flops| flops.extract(py)).map_err(|error: PyErr| {
            let message = error.to_string();
            // No exception can leave the operator from here, so Ctrl-C is pressed again.
            if error.is_instance_of::<PyKeyboardInterrupt>(py) {
                _ = py.import("_thread").and_then(|threads| threads.call_method0("interrupt_main"));
            }
            message
        })
    });
    flops.unwrap_or_else(|message| resume_unwind(Box::new(message)))
}

#[pyfunction]
pub fn add_flops(operator: &str, dtype: &str, flops: Flops, at: At) -> PyResult<()> {
    let dtype = dtype_named(dtype)?;
    if is_observing() {
        each_count(|count, now| count.add_flops(operator, dtype, flops.into(), at.0, now));
    }
    Ok(())
}

/// Whether any count sees what this thread runs now.
#[pyfunction]
pub fn is_observing() -> bool {
    !tracker::watching().is_empty()
}

/// Tells this thread's counts that some work could not be observed.
#[pyfunction]
pub fn record_failure(message: &str) {
    each_count(|count, _| count.record_observer_failure(message));
}

fn any_overload(name: &str, test: impl Fn(&Operator) -> bool) -> PyResult<bool> {
    let operators = operators().map_err(|message| raise(build::libtorch_error(message)))?;
    Ok(operators.iter().any(|operator| *operator.schema.name == *name && test(operator)))
}

/// Whether an operator has a built-in formula.
#[pyfunction]
pub fn has_formula(name: &str) -> PyResult<bool> {
    any_overload(name, |operator| operator.class.formula().is_some())
}

/// Whether an operator is known to do no matmul-like work, itself or through others.
#[pyfunction]
pub fn is_free(name: &str) -> PyResult<bool> {
    any_overload(name, |operator| !matches!(operator.class, Class::Free)).map(|has_work| !has_work)
}
