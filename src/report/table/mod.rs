//! The table that people read.

mod lines;
mod number;
mod render;

use std::fmt;

pub(super) use number::Scale;
pub(super) use render::columns;

use super::Report;
use crate::util::{counted, printable};

/// The characters that a table is drawn with.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Style {
    /// Box-drawing characters.
    #[default]
    Unicode,
    /// ASCII alone, but for the modules' own names.
    Ascii,
    /// A Markdown table, of any width.
    Markdown,
}

/// What a table's figures count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Unit {
    /// Floating-point operations.
    #[default]
    Flops,
    /// Multiply-adds (MACs), which are half as many. Papers on vision models quote these.
    MultiplyAdds,
}

/// A report's table, with options. `Display` draws it.
///
/// ```
/// # fn show(report: &tch_flops::Report) {
/// println!("{}", report.table().depth(2).filter("*.attn").sort_by_cost(true));
/// # }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Table<'a> {
    report: &'a Report,
    depth: usize,
    filter: Option<String>,
    operators: bool,
    sort_by_cost: bool,
    fold: bool,
    idle_rows: bool,
    unit: Unit,
    style: Style,
    width: Option<usize>,
    color: bool,
}

impl<'a> Table<'a> {
    pub(super) fn new(report: &'a Report) -> Self {
        let (unit, style) = Default::default();
        Self {
            report,
            depth: usize::MAX,
            filter: None,
            operators: false,
            sort_by_cost: false,
            fold: true,
            idle_rows: false,
            unit,
            style,
            width: None,
            color: false,
        }
    }

    /// Shows rows down to this depth. The root's is 0.
    pub fn depth(self, depth: usize) -> Self {
        Self { depth, ..self }
    }

    /// Shows the rows whose paths match a glob, with all that is above and under them.
    /// `*` matches any text, dots too, and `?` one character.
    pub fn filter(self, glob: &str) -> Self {
        Self { filter: Some(glob.into()), ..self }
    }

    /// Adds a line for each operator and dtype in each row.
    pub fn operators(self, operators: bool) -> Self {
        Self { operators, ..self }
    }

    /// Puts the costliest sibling first, instead of the one that ran first.
    pub fn sort_by_cost(self, sort_by_cost: bool) -> Self {
        Self { sort_by_cost, ..self }
    }

    /// Sums numbered siblings with the same figures into one. On by default.
    pub fn fold(self, fold: bool) -> Self {
        Self { fold, ..self }
    }

    /// Also shows rows that have parameters and ran no counted operator, such as norms and embeddings.
    pub fn idle_rows(self, idle_rows: bool) -> Self {
        Self { idle_rows, ..self }
    }

    /// Counts in FLOPs or in multiply-adds.
    pub fn unit(self, unit: Unit) -> Self {
        Self { unit, ..self }
    }

    /// Draws with Unicode, ASCII or Markdown.
    pub fn style(self, style: Style) -> Self {
        Self { style, ..self }
    }

    /// Fits this many columns. The default is the terminal's width, or 100 if stdout is not a terminal.
    pub fn width(self, width: usize) -> Self {
        Self { width: Some(width), ..self }
    }

    /// Uses ANSI colours. Off by default, since `Display` cannot tell where its text goes.
    pub fn color(self, color: bool) -> Self {
        Self { color, ..self }
    }
}

impl fmt::Display for Table<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&render::render(self, &lines::lines(self)))
    }
}

impl Report {
    /// What is uncounted and what the problems are, a sentence each, as they stand under the table.
    pub fn caveats(&self) -> Vec<String> {
        const MOST_PLACES: usize = 3;
        let mut by_operator = std::collections::BTreeMap::<_, Vec<_>>::new();
        self.uncounted.iter().for_each(|entry| by_operator.entry(&entry.operator).or_default().push(entry));
        let uncounted = by_operator.into_iter().map(|(operator, entries)| {
            let calls = entries.iter().fold(0u64, |sum, entry| sum.saturating_add(entry.calls));
            let place =
                |module: &str| if module.is_empty() { "the root".into() } else { format!("`{}`", printable(module)) };
            let mut places: Vec<_> = entries.iter().take(MOST_PLACES).map(|entry| place(&entry.module)).collect();
            places.extend((entries.len() > MOST_PLACES).then(|| format!("{} more", entries.len() - MOST_PLACES)));
            format!(
                "uncounted: {}, {} in {}; `with_formula` can price it",
                printable(operator),
                counted(calls, "call"),
                places.join(", ")
            )
        });
        uncounted.chain(self.problems.iter().map(|problem| format!("problem: {problem}"))).collect()
    }
}
