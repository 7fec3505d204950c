//! One call of a module, between the opening and the closing of its frames.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use smallvec::SmallVec;
use tch_flops_observer::context;

use crate::candidates::{Candidate, ModuleCall};
use crate::lifetimes::watch_if_wanted;
use crate::tracker::{self, Token, Tracker};

/// If it is dropped before its end, as Ctrl-C can do, its frames close then.
#[pyclass(module = "tch_flops._native")]
pub struct OpenCall {
    /// Empty once it has ended.
    trackers: SmallVec<[Arc<Tracker>; 2]>,
    token: Token,
    candidate: Option<Box<Candidate>>,
}

#[pymethods]
impl OpenCall {
    #[staticmethod]
    #[pyo3(name = "begin", signature = (module, arguments, keywords, /))]
    fn begin_in_python<'py>(
        module: &Bound<'py, PyAny>,
        arguments: &Bound<'py, PyTuple>,
        keywords: &Bound<'py, PyDict>,
    ) -> Self {
        Self::begin(ModuleCall { module, arguments, keywords: Some(keywords) })
    }

    /// `output` is `None` if the call raised an exception.
    #[pyo3(signature = (output, /))]
    pub fn end(&mut self, py: Python<'_>, output: Option<&Bound<'_, PyAny>>) {
        self.candidate.take().into_iter().for_each(|candidate| candidate.end(py, output));
        let trackers = std::mem::take(&mut self.trackers);
        if !trackers.is_empty() {
            output.iter().for_each(|output| watch_if_wanted(&trackers, output));
            tracker::close(py, self.token);
        }
    }
}

impl OpenCall {
    pub fn begin(call: ModuleCall<'_, '_>) -> Self {
        let (trackers, token) = (tracker::watching(), Token::new());
        if trackers.is_empty() {
            tracker::note_unseen_call(call.module);
            return Self { trackers, token, candidate: None };
        }
        let now = context();
        for tracker in &trackers {
            // A module that cannot be read must not stop the step.
            if let Err(error) = tracker.open_module(call.module, token, now) {
                tracker.handle.with(|count| count.record_observer_failure(&error.to_string()));
            }
        }
        Self { candidate: Candidate::begin(&trackers, call, now), trackers, token }
    }
}

impl Drop for OpenCall {
    fn drop(&mut self) {
        if !self.trackers.is_empty() {
            Python::attach(|py| self.end(py, None));
        }
    }
}
