//! The parts of a step that are not the model's work. `_step_parts.py` makes contexts of them.

use std::cell::RefCell;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use tch_flops_observer::{Exclusion, OptimizerStep, outside_optimizer_step};

use crate::count::is_observing;

/// At most one of the two is there. With neither, no count was running when the part began.
struct OpenPart {
    /// Which of Python's objects began it.
    owner: usize,
    _optimizer_step: Option<OptimizerStep>,
    exclusion: Option<Exclusion>,
}

thread_local! {
    static OPEN: RefCell<Vec<OpenPart>> = const { RefCell::new(Vec::new()) };
}

#[pyfunction]
pub fn begin_optimizer_step(owner: usize) {
    let part = OpenPart { owner, _optimizer_step: is_observing().then(OptimizerStep::begin), exclusion: None };
    OPEN.with_borrow_mut(|open| open.push(part));
}

/// This may wait for devices, so other threads may run meanwhile.
#[pyfunction]
pub fn begin_exclusion(py: Python<'_>, owner: usize) {
    py.detach(|| {
        let part = OpenPart { owner, _optimizer_step: None, exclusion: is_observing().then(Exclusion::begin) };
        OPEN.with_borrow_mut(|open| open.push(part));
    });
}

/// Ends the innermost part that `owner` has begun on this thread.
#[pyfunction]
pub fn end_step_part(py: Python<'_>, owner: usize) {
    let take = |open: &mut Vec<OpenPart>| Some(open.remove(open.iter().rposition(|part| part.owner == owner)?));
    let end = || drop(OPEN.with_borrow_mut(take));
    // The end of an exclusion may wait for devices too.
    if OPEN.with_borrow(|open| open.iter().any(|part| part.exclusion.is_some())) { py.detach(end) } else { end() }
}

/// Calls an optimiser's closure, whose forward and backward are the model's.
#[pyfunction]
#[pyo3(signature = (closure, /, *arguments, **keywords))]
pub fn call_as_model<'py>(
    closure: &Bound<'py, PyAny>,
    arguments: &Bound<'py, PyTuple>,
    keywords: Option<&Bound<'py, PyDict>>,
) -> PyResult<Bound<'py, PyAny>> {
    outside_optimizer_step(|| closure.call(arguments, keywords))
}
