//! Turns a step's log into one device's trace.

use std::sync::Arc;

use tch_flops_report::build::trace::{LazyTrace, Obstacle, Trace, TracedOperator, TracedStorage};

use super::entries::{Lifetime, Operator, UsedStorage};
use super::logged::Logged;
use super::replay::Replay;
use crate::context::NodeId;
use crate::tree::{RowId, Tree};

/// New state below one part in this many of the peak is no optimiser's, but the likes of a norm that was logged.
const PARTS: u64 = 1000;

/// What is known of a step only at its end.
pub(super) struct Totals {
    pub start: NodeId,
    /// The position in the ledger of the device whose trace is wanted.
    pub device: usize,
    pub bytes_at_start: u64,
    pub flops: u128,
    pub updates_weights: bool,
}

/// What names the modules that a front end has not named.
pub(super) struct Rows {
    /// For each call outside backward. `None` where the row is a guess.
    pub by_call: Vec<Option<RowId>>,
    pub tree: Tree,
}

/// All that a trace is made from, but for the times.
pub(in crate::measure) struct FinishedLog {
    pub(super) logged: Logged,
    pub(super) totals: Totals,
    pub(super) rows: Option<Rows>,
}

impl FinishedLog {
    /// `times` has the nanoseconds of each logged call, and `total` those of all operators if time was measured.
    pub fn trace(self: &Arc<Self>, times: Vec<u64>, total: Option<u64>) -> LazyTrace {
        let log = self.clone();
        LazyTrace::new(move || trace_of(&log, &times, total))
    }
}

fn trace_of(log: &FinishedLog, times: &[u64], step_nanoseconds: Option<u64>) -> Trace {
    let (totals, rows) = (&log.totals, log.rows.as_ref());
    let replay = Replay::of(&log.logged, times, totals.start, totals.device);
    let mut levels: Vec<_> =
        replay.levels.iter().map(|&level| totals.bytes_at_start.saturating_add_signed(level)).collect();
    let trace = Trace {
        obstacle: replay.obstacle.or(replay.backwards.is_empty().then_some(Obstacle::NoBackward)),
        step_flops: totals.flops,
        step_nanoseconds,
        optimizer_bytes: total_bytes(&replay.optimizer_state),
        is_first_step: replay.raise_to_a_later_step(&mut levels),
        updates_weights: totals.updates_weights,
        ..Trace::default()
    };
    if trace.obstacle.is_some() {
        return Trace { levels: levels.into_iter().max().into_iter().collect(), ..trace };
    }
    let Replay { backwards, operators, storages, gradients, modules, .. } = replay;
    let exact_rows: Vec<_> = operators.iter().map(|operator| rows?.by_call[operator.call]).collect();
    let modules =
        modules.into_modules(&operators, &storages, &exact_rows, rows.map_or(&Tree::default(), |rows| &rows.tree));

    let lifetime = |one: &Lifetime| (one.bytes, one.first_tick.unwrap_or(0), one.end_tick.unwrap_or(levels.len()));
    let mut gradients: Vec<_> = gradients.iter().map(lifetime).collect();
    gradients.sort_unstable();
    let (mut products, has_time) = (Vec::new(), step_nanoseconds.is_some());
    let operators = operators.into_iter().map(|one| finished_operator(one, &mut products, has_time)).collect();
    let storages = storages.into_iter().filter_map(|storage| finished_storage(storage, totals.device)).collect();
    Trace { levels, backwards, products, operators, storages, gradients, modules, ..trace }
}

impl Replay {
    /// A first step makes the optimiser's state at its end. A later one has that from its start, and may have the last
    /// step's gradients until its backward. False if this was no first step.
    fn raise_to_a_later_step(&self, levels: &mut [u64]) -> bool {
        let new_state = self.optimizer_state.iter().filter(|state| state.first_tick.is_some());
        if total_bytes(new_state.clone()) <= levels.iter().max().map_or(0, |peak| peak / PARTS) {
            return false;
        }
        let mut raised_before = vec![0u64; levels.len() + 1];
        let mut raise_before = |tick: usize, bytes| raised_before[tick] = raised_before[tick].saturating_add(bytes);
        new_state.for_each(|state| raise_before(state.first_tick.unwrap_or(0), state.bytes));
        let is_left_over = |gradient: &&Lifetime| gradient.first_tick.is_some() && gradient.end_tick.is_none();
        let first_backward = self.backwards.first().map_or(0, |&(start, _)| start);
        raise_before(first_backward, total_bytes(self.gradients.iter().filter(is_left_over)));

        let mut raise = 0u64;
        for (tick, level) in levels.iter_mut().enumerate().rev() {
            raise = raise.saturating_add(raised_before[tick + 1]);
            *level = level.saturating_add(raise);
        }
        true
    }
}

fn total_bytes<'a>(storages: impl IntoIterator<Item = &'a Lifetime>) -> u64 {
    storages.into_iter().map(|storage| storage.bytes).fold(0, u64::saturating_add)
}

/// Adds the operator's name to `products` if it has FLOPs.
fn finished_operator(
    Operator { mut traced, kind, .. }: Operator,
    products: &mut Vec<String>,
    has_time: bool,
) -> TracedOperator {
    if traced.flops > 0 {
        traced.product = products.iter().position(|name| **name == *kind.name).or_else(|| {
            products.push(kind.name.to_string());
            Some(products.len() - 1)
        });
    }
    if !has_time {
        traced.nanoseconds = 0;
    }
    traced
}

/// `None` for one that no checkpoint could free.
fn finished_storage(storage: UsedStorage, device: usize) -> Option<TracedStorage> {
    (storage.device == Some(device) && !storage.was_resized).then_some(storage.traced)
}
