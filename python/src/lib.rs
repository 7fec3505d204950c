//! `tch_flops._native`: the Rust crates as Python sees them. `_native.pyi` has the types and the docs.

// Each group imports only from the groups above it.
mod errors;
mod location;
mod names;
mod progress;

mod measures;
mod modules;
mod plan;
mod reachable;

mod row;
mod sites;

mod report;

mod call_tree;
mod command;
mod peak;

mod meter;

mod summary;

mod tracker;

mod candidates;
mod dry_run;
mod lifetimes;
mod problems;
mod scopes;

mod count;
mod open_call;

mod patches;

mod replacements;
mod step_parts;
mod step_timer;

use pyo3::prelude::*;

/// A heap apart from libtorch's. In glibc's, a count's allocations first tidy all that the step has freed.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[pymodule]
mod _native {
    use std::path::PathBuf;

    use pyo3::exceptions::PyOSError;
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::candidates::storages_in;
    #[pymodule_export]
    use crate::command::{
        CountOptions, CounterOptions, InputOption, RunOptions, as_cut_off, as_printable, launched_rank, read_command,
        short_dtype_name,
    };
    #[pymodule_export]
    use crate::count::{Count, add_flops, has_formula, is_free, is_observing, record_failure};
    #[pymodule_export]
    use crate::dry_run::{note_autocast_on_meta, note_read_as_nan};
    #[pymodule_export]
    use crate::measures::{Bottleneck, Bound, DeviceMemory, MeasuredOperator, Memory, MemorySplit, PeakPlace, Seconds};
    #[pymodule_export]
    use crate::meter::{Rates, StartedStep, Step, StepRecorder};
    #[pymodule_export]
    use crate::modules::first_parameter;
    #[pymodule_export]
    use crate::open_call::{begin_call, end_call};
    #[pymodule_export]
    use crate::patches::{CompiledCallAttribute, Patch, hide, reveal};
    #[pymodule_export]
    use crate::peak::Peak;
    #[pymodule_export]
    use crate::plan::{Plan, TradeOff};
    #[pymodule_export]
    use crate::progress::Progress;
    #[pymodule_export]
    use crate::replacements::Replacements;
    #[pymodule_export]
    use crate::report::{Change, Diff, OptimizerCost, Problem, Report, Uncounted};
    #[pymodule_export]
    use crate::row::{Flops, OperatorCost, Parameters, Row};
    #[pymodule_export]
    use crate::scopes::{close_scope, open_scope};
    #[pymodule_export]
    use crate::step_parts::{begin_exclusion, begin_optimizer_step, call_as_model, end_step_part};
    #[pymodule_export]
    use crate::step_timer::StepTimer;
    #[pymodule_export]
    use crate::summary::{RankSummary, Summary};
    #[pymodule_export]
    use crate::tracker::note_compile;

    #[pymodule_init]
    fn init(module: &pyo3::Bound<'_, PyModule>) -> PyResult<()> {
        tch_flops_report::words::use_words(&crate::errors::PYTHON_WORDS);
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }

    #[pyfunction]
    fn observer_sources() -> Vec<(&'static str, &'static str)> {
        tch_flops_observer::SOURCES.to_vec()
    }

    #[pyfunction]
    fn load_observer(library: PathBuf) -> PyResult<()> {
        tch_flops_observer::load(&library).map_err(PyOSError::new_err)
    }
}
