//! CSV, for spreadsheets.

use rustc_hash::FxHashMap;

use crate::measures::Measure;
use crate::report::Report;
use crate::row::Row;
use crate::text::printable;

const HEADER: &str = "path,depth,calls,trainable_parameters,frozen_parameters,forward,backward,recompute,\
    own_forward,own_backward,own_recompute,own_inferred,uncounted_calls";

/// The columns that follow [`HEADER`] if the report has their measure.
const MEASURE_HEADERS: [(Measure, &str); 3] = [
    (
        Measure::Time,
        ",forward_seconds,backward_seconds,recompute_seconds,flops_per_second,bytes_per_second,bound,ideal_seconds",
    ),
    (Measure::BytesMoved, ",bytes_moved"),
    (Measure::Memory, ",activation_bytes"),
];

impl Report {
    /// One line per row, with exact counts. A path that a spreadsheet would run as a formula starts with `'`.
    ///
    /// Time, bytes moved and activations have columns at the end if they were measured.
    pub fn to_csv(&self) -> String {
        let mut uncounted_calls = FxHashMap::<&str, u128>::default();
        for entry in &self.uncounted {
            *uncounted_calls.entry(&entry.module).or_default() += u128::from(entry.calls);
        }
        let measured = MEASURE_HEADERS.into_iter().filter(|&(measure, _)| self.has_measure(measure));
        let measured: String = measured.map(|(_, header)| header).collect();
        let optimizer = if has_optimizer_time(self) { ",optimizer_seconds" } else { "" };
        let mut writer = csv::Writer::from_writer(format!("{HEADER}{measured}{optimizer}\n").into_bytes());
        for row in self.rows() {
            let record = record(row, uncounted_calls.get(row.path()).copied().unwrap_or(0));
            writer.write_record(record.chain(measure_cells(self, row))).expect("a vector takes every write");
        }
        String::from_utf8_lossy(&writer.into_inner().unwrap_or_default()).into_owned()
    }
}

/// The cells under [`HEADER`].
fn record(row: &Row, uncounted_calls: u128) -> impl Iterator<Item = String> {
    // Some spreadsheets split on `;` whatever the quotes say, so what follows one is a cell too.
    let path = printable(&row.path).split(';').map(escape_formula).collect::<Vec<_>>().join(";");
    let counts = [row.depth as u64, row.calls, row.parameters.trainable, row.parameters.frozen].map(u128::from);
    let flops = [row.flops, row.own].into_iter().flat_map(|flops| flops.by_phase().map(|(_, value)| value));
    let numbers = counts.into_iter().chain(flops).chain([row.inferred.executed(), uncounted_calls]);
    [path].into_iter().chain(numbers.map(|number| number.to_string()))
}

/// The cells under [`MEASURE_HEADERS`].
fn measure_cells(report: &Report, row: &Row) -> Vec<String> {
    let or_empty = |number: Option<f64>| number.map(|number| number.to_string()).unwrap_or_default();
    let mut cells = Vec::new();
    if let Some(seconds) = row.seconds() {
        cells.extend([seconds.forward, seconds.backward, seconds.recompute].map(|seconds| seconds.to_string()));
        cells.extend([row.flops_per_second(), row.bytes_per_second()].map(|rate| or_empty(rate.map(f64::round))));
        let bound = report.bound(row);
        cells.push(bound.map(|bound| bound.kind.to_string()).unwrap_or_default());
        cells.push(or_empty(bound.map(|bound| bound.ideal_seconds)));
    }
    cells.extend([row.bytes_moved(), row.activation_bytes()].into_iter().flatten().map(|bytes| bytes.to_string()));
    cells.extend(row.seconds().filter(|_| has_optimizer_time(report)).map(|seconds| seconds.optimizer.to_string()));
    cells
}

fn has_optimizer_time(report: &Report) -> bool {
    report.rows[0].seconds().is_some_and(|seconds| seconds.optimizer > 0.)
}

fn escape_formula(cell: &str) -> String {
    let is_formula = cell.trim_start_matches([' ', '"']).starts_with(['=', '+', '-', '@']);
    if is_formula { format!("'{cell}") } else { cell.into() }
}
