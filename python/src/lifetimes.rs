//! Lets a long count see which graphs are alive, by the outputs of modules.

use std::sync::{Arc, Weak};

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use tch_flops_core::{Count, NodeId, NodeLifetime};
use tch_flops_observer::context;

use crate::tracker::Tracker;

/// Kept in a node's `metadata`, so that it dies with the node.
#[pyclass(module = "tch_flops._native", frozen)]
struct NodeMarker(Arc<()>);

struct MarkerLifetime(Weak<()>);

impl NodeLifetime for MarkerLifetime {
    fn is_alive(&self) -> bool {
        self.0.strong_count() > 0
    }
}

/// Watches the node that made `output`, for the counts that want that. An output with no node is passed over.
#[inline]
pub fn watch_if_wanted(trackers: &[Arc<Tracker>], output: &Bound<'_, PyAny>) {
    for tracker in trackers.iter().filter(|tracker| tracker.handle.with(Count::wants_node_lifetimes) == Some(true)) {
        if let Ok((node, lifetime)) = mark_node(output) {
            tracker.handle.with(|count| count.watch_node(node, Arc::new(lifetime)));
        }
    }
}

#[cold]
fn mark_node(output: &Bound<'_, PyAny>) -> PyResult<(NodeId, MarkerLifetime)> {
    let py = output.py();
    let tensor = output.cast::<PyTuple>().map_or_else(|_| Ok(output.clone()), |outputs| outputs.get_item(0))?;
    let node = tensor.getattr(intern!(py, "grad_fn"))?;
    let number = node.call_method0(intern!(py, "_sequence_nr"))?.extract()?;
    let marker =
        node.getattr(intern!(py, "metadata"))?.call_method1("setdefault", ("tch_flops", NodeMarker(Arc::new(()))))?;
    let lifetime = MarkerLifetime(Arc::downgrade(&marker.cast::<NodeMarker>()?.get().0));
    Ok((NodeId { number, ..context().next_node }, lifetime))
}
