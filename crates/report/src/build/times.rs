//! Gives a report other times, for a step that ran the same operators in the same rows.

use std::sync::Arc;
use std::time::Duration;

use crate::measures::Nanoseconds;
use crate::measures::trace::LazyTrace;
use crate::report::Report;
use crate::row::Row;

/// Where a report has one operator of one row.
#[derive(Clone, Copy, Debug)]
pub struct OperatorPosition {
    row: u32,
    operator: u32,
}

/// The position of the operator with that name, in the row with that path.
///
/// # Panics
/// The report has not measured it there.
pub fn operator_position(report: &Report, path: &str, name: &str) -> OperatorPosition {
    let position = report.position(path).and_then(|row| {
        let operator = report.rows[row].measured_operators().binary_search_by(|one| one.operator().cmp(name)).ok()?;
        Some(OperatorPosition { row: row.try_into().ok()?, operator: operator.try_into().ok()? })
    });
    position.expect("the report has measured the operator")
}

/// Puts these times in place of all that a report has. Those at one position are added up.
pub fn set_times(report: &mut Report, times: impl Iterator<Item = (OperatorPosition, Nanoseconds)>, wall: Duration) {
    let rows = Arc::make_mut(&mut report.rows);
    let operators = rows.iter_mut().flat_map(|row| &mut row.measures).flat_map(|measures| &mut measures.operators);
    operators.for_each(|operator| operator.time = Some(Nanoseconds::default()));
    for (OperatorPosition { row, operator }, time) in times {
        if let Some(measures) = &mut rows[row as usize].measures {
            *measures.operators[operator as usize].time.get_or_insert_default() += time;
        }
    }
    sum_times(rows);
    report.wall_nanoseconds = Some(wall.as_nanos().try_into().unwrap_or(u64::MAX));
}

/// From the last row to the first, a row comes just after all that are under it.
fn sum_times(rows: &mut [Row]) {
    let mut by_depth = Vec::<Nanoseconds>::new();
    for row in rows.iter_mut().rev() {
        by_depth.resize(by_depth.len().max(row.depth + 2), Nanoseconds::default());
        let mut time = std::mem::take(&mut by_depth[row.depth + 1]);
        time += row.own_time();
        by_depth[row.depth] += time;
        row.measures.iter_mut().for_each(|measures| measures.time = Some(time));
    }
}

/// Puts this trace in place of the one that the report has.
pub fn replace_trace(report: &mut Report, trace: LazyTrace) {
    let devices = report.memory.iter_mut().flat_map(|memory| &mut memory.devices);
    devices.flat_map(|device| &mut device.trace).for_each(|old| *old = trace.clone());
}
