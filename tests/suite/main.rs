//! The tests that can share a process. Those that need the random generator, or the process's memory, to
//! themselves are in files of their own.

mod carried_state;
mod checkpoints;
mod combinations;
#[cfg(feature = "cli")]
mod command;
mod computed_weights;
mod counting;
mod cuda;
mod cuda_backend;
#[cfg(all(feature = "metrics", feature = "tracing"))]
mod dashboards;
mod devices;
mod dry_runs;
mod examples;
mod formulas;
mod inputs;
mod masks;
mod measures;
mod merges;
mod meters;
mod meters_on_gpus;
mod misuse;
mod names;
mod operators;
mod oracles;
mod plans;
mod recomputes;
mod repeated_steps;
mod rows;
mod same_as_real;
#[cfg(feature = "cli")]
mod saved_weights;
mod schemas;
mod scripts;
mod selective;
mod side_outputs;
mod step_parts;
mod support;
mod tables;
mod tf32;
mod tracking;
mod trees;
