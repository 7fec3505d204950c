//! One call of a module, from its beginning to its end.

use std::cell::RefCell;
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use smallvec::SmallVec;
use tch_flops_observer::context;

use crate::candidates::{Candidate, ModuleCall};
use crate::lifetimes::watch_if_wanted;
use crate::tracker::{self, Token, Tracker};

pub struct OpenCall {
    trackers: SmallVec<[Arc<Tracker>; 2]>,
    token: Token,
    candidate: Option<Box<Candidate>>,
}

impl OpenCall {
    /// `None` if no count sees it.
    #[inline]
    pub fn begin(call: ModuleCall<'_, '_>) -> Option<Self> {
        let trackers = tracker::watching();
        if trackers.is_empty() {
            tracker::note_unseen_call(call.module);
            return None;
        }
        let (token, now) = (Token::new(), context());
        for tracker in &trackers {
            // A module that cannot be read must not stop the step.
            if let Err(error) = tracker.open_module(call.module, token, now) {
                tracker.handle.with(|count| count.record_observer_failure(&error.to_string()));
            }
        }
        let has_memory = trackers.iter().any(|tracker| tracker.has_memory);
        let candidate = has_memory.then(|| Candidate::begin(&trackers, call, now)).flatten();
        Some(Self { trackers, token, candidate })
    }

    /// `output` is `None` if the call raised an exception.
    #[inline]
    pub fn end(self, py: Python<'_>, output: Option<&Bound<'_, PyAny>>) {
        self.candidate.into_iter().for_each(|candidate| candidate.end(py, output));
        output.iter().for_each(|output| watch_if_wanted(&self.trackers, output));
        tracker::close(py, self.token);
    }
}

thread_local! {
    /// Each with the address of its keywords. Python makes those anew for each call.
    static BEGUN: RefCell<Vec<(usize, OpenCall)>> = const { RefCell::new(Vec::new()) };
}

#[pyfunction]
#[pyo3(signature = (module, arguments, keywords, /))]
pub fn begin_call<'py>(module: &Bound<'py, PyAny>, arguments: &Bound<'py, PyTuple>, keywords: &Bound<'py, PyDict>) {
    if let Some(call) = OpenCall::begin(ModuleCall { module, arguments, keywords: Some(keywords) }) {
        BEGUN.with_borrow_mut(|begun| begun.push((keywords.as_ptr().addr(), call)));
    }
}

/// Ends the call that began with these keywords, if one did.
#[pyfunction]
#[pyo3(signature = (keywords, output, /))]
pub fn end_call(keywords: &Bound<'_, PyAny>, output: Option<&Bound<'_, PyAny>>) {
    let take = |begun: &mut Vec<(usize, OpenCall)>| {
        Some(begun.remove(begun.iter().rposition(|(address, _)| *address == keywords.as_ptr().addr())?).1)
    };
    BEGUN.with_borrow_mut(take).into_iter().for_each(|call| call.end(keywords.py(), output));
}
