//! A report, with its caveats and its differences from another.

use std::collections::BTreeMap;
use std::sync::Arc;

use pulldown_cmark::{Event, Options, Parser};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyIterator, PyList};
use tch_flops_report as rust;
use tch_flops_report::{Style, Unit, View};

use crate::errors::{exception, exception_for, usage_error};
use crate::measures::{self, Bottleneck, Memory};
use crate::names::{chosen, measure_named, name_of};
use crate::plan::Plan;
use crate::row::{Flops, Row};

/// As many as a reader takes in at a glance.
const MOST_SUGGESTIONS: usize = 3;

/// The exception for an error. It holds the report, if there is one.
pub fn raise(error: impl Into<rust::Error>) -> PyErr {
    let error = error.into();
    let exception = exception_for(&error);
    let Some(report) = error.report() else { return exception };
    holding(exception, report.clone().into())
}

pub fn holding(exception: PyErr, report: Report) -> PyErr {
    Python::attach(|py| exception.value(py).setattr("report", report).err().unwrap_or(exception))
}

#[pyclass(module = "tch_flops", frozen, get_all)]
pub struct Uncounted {
    operator: String,
    module: String,
    calls: u64,
}

#[pymethods]
impl Uncounted {
    fn __repr__(&self) -> String {
        format!("Uncounted({:?}, module={:?}, calls={})", self.operator, self.module, self.calls)
    }
}

#[pyclass(module = "tch_flops", frozen, get_all)]
pub struct OptimizerCost {
    operator: String,
    dtype: String,
    calls: u64,
    flops: Option<u128>,
}

#[pymethods]
impl OptimizerCost {
    fn __repr__(&self) -> String {
        let Self { operator, dtype, calls, flops } = self;
        let flops = flops.map_or("None".into(), |flops| flops.to_string());
        format!("OptimizerCost({operator:?}, {dtype:?}, calls={calls}, flops={flops})")
    }
}

#[pyclass(module = "tch_flops", frozen)]
pub struct Problem(rust::Problem);

#[pymethods]
impl Problem {
    #[getter]
    fn kind(&self) -> String {
        name_of(self.0.kind())
    }

    #[getter]
    fn message(&self) -> &str {
        self.0.message()
    }

    #[getter]
    fn location(&self) -> Option<&str> {
        self.0.location()
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }

    fn __repr__(&self) -> String {
        format!("Problem({:?}, {:?})", self.kind(), self.0.to_string())
    }
}

#[pyclass(module = "tch_flops", frozen, get_all)]
pub struct Change {
    path: String,
    old: Option<Flops>,
    new: Option<Flops>,
}

#[pyclass(module = "tch_flops", frozen)]
pub struct Diff(rust::Diff);

#[pymethods]
impl Diff {
    #[getter]
    fn changes(&self) -> Vec<Change> {
        let change = |change: &rust::Change| Change {
            path: change.path.clone(),
            old: change.old.map(Flops::from),
            new: change.new.map(Flops::from),
        };
        self.0.changes().iter().map(change).collect()
    }

    #[getter]
    fn growth(&self) -> f64 {
        self.0.growth()
    }

    #[getter]
    fn time_growth(&self) -> Option<f64> {
        self.0.time_growth()
    }

    #[getter]
    fn peak_memory_growth(&self) -> Option<f64> {
        self.0.peak_memory_growth()
    }

    fn __repr__(&self) -> String {
        self.0.to_string()
    }
}

#[pyclass(module = "tch_flops", frozen, eq, mapping, from_py_object)]
#[derive(Clone, PartialEq)]
pub struct Report(pub Arc<rust::Report>);

impl From<rust::Report> for Report {
    fn from(report: rust::Report) -> Self {
        Self(Arc::new(report))
    }
}

#[pymethods]
impl Report {
    #[staticmethod]
    fn from_json(text: &str) -> PyResult<Self> {
        rust::Report::from_json(text).map(Self::from).map_err(raise)
    }

    #[staticmethod]
    fn merge(reports: &Bound<'_, PyAny>) -> PyResult<Self> {
        let reports = reports.try_iter()?.map(|report| Ok(report?.extract::<Self>()?.0));
        rust::Report::merge(reports.collect::<PyResult<Vec<_>>>()?).map(Self::from).map_err(raise)
    }

    #[getter]
    fn total(&self) -> Flops {
        self.0.total().into()
    }

    #[getter]
    fn optimizer_flops(&self) -> u128 {
        self.0.optimizer_flops()
    }

    #[getter]
    fn optimizer_operators(&self) -> Vec<OptimizerCost> {
        let cost = |cost: &rust::OptimizerCost| OptimizerCost {
            operator: cost.operator().into(),
            dtype: name_of(cost.dtype()),
            calls: cost.calls(),
            flops: cost.flops(),
        };
        self.0.optimizer_operators().iter().map(cost).collect()
    }

    #[getter]
    fn rows(&self) -> Vec<Row> {
        self.0.rows().iter().cloned().map(Row).collect()
    }

    #[getter]
    fn uncounted(&self) -> Vec<Uncounted> {
        let entry = |entry: &rust::Uncounted| Uncounted {
            operator: entry.operator().into(),
            module: entry.module().into(),
            calls: entry.calls(),
        };
        self.0.uncounted().iter().map(entry).collect()
    }

    #[getter]
    fn problems(&self) -> Vec<Problem> {
        self.0.problems().iter().cloned().map(Problem).collect()
    }

    #[getter]
    fn causal(&self) -> String {
        name_of(self.0.causal())
    }

    #[getter]
    fn by_dtype(&self) -> BTreeMap<String, Flops> {
        self.0.by_dtype().into_iter().map(|(dtype, flops)| (name_of(dtype), flops.into())).collect()
    }

    #[getter]
    fn wall_seconds(&self) -> Option<f64> {
        self.0.wall_seconds()
    }

    #[getter]
    fn seconds_outside_operators(&self) -> Option<f64> {
        self.0.seconds_outside_operators()
    }

    #[getter]
    fn memory(&self) -> Option<Memory> {
        self.0.memory().cloned().map(Memory)
    }

    #[getter]
    fn bottlenecks(&self) -> Vec<Bottleneck> {
        self.0.bottlenecks().into_iter().map(Bottleneck::from).collect()
    }

    fn bound(&self, path: &str) -> PyResult<Option<measures::Bound>> {
        let row = self.0.get(path).ok_or_else(|| exception("NoSuchRowError", self.no_such_row(path)))?;
        Ok(self.0.bound(row).map(measures::Bound::from))
    }

    fn with_peak<'py>(&self, peak: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let store = peak.getattr_opt("_stored_in")?;
        store
            .ok_or_else(|| usage_error("`with_peak` takes a `Peak`; give one such as `Peak.of_device(\"H100 SXM\")`"))?
            .call1((self.clone(),))
    }

    fn get(&self, path: &str) -> Option<Row> {
        self.0.get(path).cloned().map(Row)
    }

    fn __getitem__(&self, path: &str) -> PyResult<Row> {
        self.get(path).ok_or_else(|| exception("NoSuchRowError", self.no_such_row(path)))
    }

    fn __contains__(&self, path: &str) -> bool {
        self.0.get(path).is_some()
    }

    fn __len__(&self) -> usize {
        self.0.rows().len()
    }

    fn __iter__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyIterator>> {
        PyList::new(py, self.rows())?.try_iter()
    }

    #[pyo3(signature = (
        depth=None, *, filter=None, operators=false, sort_by=None, view="overview", fold=true, idle_rows=false, unit="flops",
        style="unicode", width=None, color=false,
    ))]
    #[expect(clippy::too_many_arguments, reason = "Python names them")]
    fn table(
        &self,
        depth: Option<usize>,
        filter: Option<&str>,
        operators: bool,
        sort_by: Option<&str>,
        view: &str,
        fold: bool,
        idle_rows: bool,
        unit: &str,
        style: &str,
        width: Option<usize>,
        color: bool,
    ) -> PyResult<String> {
        let unit = chosen("unit", unit, &[("flops", Unit::Flops), ("multiply_adds", Unit::MultiplyAdds)])?;
        let styles = [("unicode", Style::Unicode), ("ascii", Style::Ascii), ("markdown", Style::Markdown)];
        let table = self.0.table().operators(operators).fold(fold).idle_rows(idle_rows);
        let table = table.unit(unit).style(chosen("style", style, &styles)?).color(color);
        let table = table.view(chosen(
            "view",
            view,
            &[("overview", View::Overview), ("flops", View::Flops), ("time", View::Time)],
        )?);
        let table = sort_by
            .map(|name| measure_named("sort_by", name))
            .transpose()?
            .into_iter()
            .fold(table, rust::Table::sort_by);
        let table = depth.into_iter().fold(table, rust::Table::depth);
        let table = filter.into_iter().fold(table, rust::Table::filter);
        Ok(width.into_iter().fold(table, rust::Table::width).to_string())
    }

    fn to_json(&self) -> String {
        self.0.to_json()
    }

    fn to_csv(&self) -> String {
        self.0.to_csv()
    }

    fn plan(&self, memory: &Bound<'_, PyAny>) -> PyResult<Plan> {
        Plan::of(&self.0, memory)
    }

    fn to_html(&self) -> String {
        self.0.to_html()
    }

    #[pyo3(signature = (measure="flops"))]
    fn to_flame_graph(&self, measure: &str) -> PyResult<String> {
        Ok(self.0.to_flame_graph_by(measure_named("measure", measure)?))
    }

    #[pyo3(signature = (depth=1))]
    fn to_dict<'py>(&self, py: Python<'py>, depth: usize) -> PyResult<Bound<'py, PyDict>> {
        PyDict::from_sequence(&self.0.to_pairs(depth).into_pyobject(py)?)
    }

    fn to_depth(&self, depth: usize) -> Self {
        self.0.to_depth(depth).into()
    }

    fn diff(&self, new: &Self) -> PyResult<Diff> {
        self.0.diff(&new.0).map(Diff).map_err(raise)
    }

    fn __repr__(&self) -> String {
        self.0.to_string()
    }

    fn _repr_html_(&self) -> String {
        if self.0.rows()[0].seconds().is_some() || self.0.memory().is_some() {
            return self.0.to_html_iframe();
        }
        let markdown = self.0.table().style(Style::Markdown).to_string();
        let as_text = |event| match event {
            Event::Html(text) | Event::InlineHtml(text) => Event::Text(text),
            event => event,
        };
        let mut html = String::new();
        pulldown_cmark::html::push_html(&mut html, Parser::new_ext(&markdown, Options::ENABLE_TABLES).map(as_text));
        html
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<(Bound<'py, PyAny>, (String,))> {
        Ok((py.get_type::<Self>().getattr("from_json")?, (self.to_json(),)))
    }
}

impl Report {
    fn no_such_row(&self, path: &str) -> String {
        let paths = self.0.rows().iter().map(rust::Row::path).filter(|other| !other.is_empty());
        let mut near: Vec<_> =
            paths.map(|other| (!other.ends_with(path), strsim::levenshtein(path, other), other)).collect();
        near.sort_unstable();
        let near: Vec<_> = near.iter().take(MOST_SUGGESTIONS).map(|(.., other)| format!("{other:?}")).collect();
        match &near[..] {
            [] => format!("the report has no row {path:?}; it has only the root, \"\""),
            [only] => format!("the report has no row {path:?}; the nearest is {only}"),
            _ => format!("the report has no row {path:?}; the nearest are {}", near.join(", ")),
        }
    }
}
