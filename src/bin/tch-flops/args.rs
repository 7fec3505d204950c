//! The command line.

use std::io::IsTerminal;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueEnum};
use tch_flops::{Input, Report, Style, Table, Unit};

/// Exact FLOP counts per module, for TorchScript models and for tch-flops reports.
///
/// Results go to stdout and messages to stderr. A file named `-` is stdin.
/// Exits 0 on success, 1 when `diff` is over its budget, and 2 on an error.
#[derive(Debug, Parser)]
#[command(version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Count a TorchScript file. It is a program, so count only files that you trust
    Count(Count),
    /// Print a report, or the summary of a JSON Lines log
    Show {
        /// The report or the log
        report: PathBuf,
        #[command(flatten)]
        output: Output,
    },
    /// Show what changed per module, and hold a FLOP budget
    Diff {
        /// The report to compare against
        old: PathBuf,
        /// The report after the change
        new: PathBuf,
        /// Exit 1 if the executed FLOPs grew by more than this, such as 5%
        #[arg(long, value_name = "PERCENT", value_parser = percent)]
        fail_above: Option<f64>,
    },
    /// Join reports, or the logs of a job's ranks
    Merge {
        /// The reports or logs
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
        #[command(flatten)]
        output: Output,
    },
}

#[derive(Debug, Args)]
pub struct Count {
    /// A file that `torch.jit.trace` or `torch.jit.script` saved
    pub model: PathBuf,
    /// One input of `forward`, such as 1x3x224x224 or 2x128:i64. Repeat it for each
    #[arg(short, long = "input", value_name = "SHAPE[:DTYPE]", allow_hyphen_values = true)]
    pub inputs: Vec<Input>,
    /// Also differentiate the sum of the floating-point outputs
    #[arg(short, long)]
    pub backward: bool,
    /// Count on shapes alone, so that any batch size fits
    #[arg(long)]
    pub dry_run: bool,
    /// How much of a causal attention to charge
    #[arg(long, value_enum, default_value = "full")]
    pub causal: Causal,
    /// Fail if a heavy operator has no formula
    #[arg(long)]
    pub strict: bool,
    #[command(flatten)]
    pub output: Output,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Causal {
    Full,
    Unmasked,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Format {
    Table,
    Ascii,
    Markdown,
    Json,
    Csv,
    /// Folded stacks, for flame graph tools
    Folded,
    /// A flame graph
    Svg,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Units {
    Flops,
    #[value(alias = "macs")]
    MultiplyAdds,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Output")]
pub struct Output {
    /// What to write
    #[arg(short, long, value_enum, default_value = "table")]
    format: Format,
    /// The same as --format json
    #[arg(long, conflicts_with = "format")]
    json: bool,
    /// Show rows down to this depth
    #[arg(short, long, value_name = "N")]
    pub depth: Option<usize>,
    #[command(flatten)]
    table: TableOptions,
}

#[derive(Debug, Default, PartialEq, Args)]
#[command(next_help_heading = "Table")]
struct TableOptions {
    /// Show the paths that match a glob, such as '*.attn'
    #[arg(long, value_name = "GLOB")]
    filter: Option<String>,
    /// Add a line for each operator and dtype
    #[arg(long)]
    operators: bool,
    /// Put the costliest module first
    #[arg(long)]
    sort_by_cost: bool,
    /// Do not sum like layers into one
    #[arg(long)]
    no_fold: bool,
    /// Also show rows that have parameters and no counted work
    #[arg(long)]
    idle_rows: bool,
    /// What the figures count [default: flops]
    #[arg(long, value_enum)]
    unit: Option<Units>,
    /// Fit this many columns [default: the terminal's, or 100]
    #[arg(long, value_name = "N")]
    width: Option<usize>,
}

impl Output {
    /// Refuses options that the format would ignore.
    pub fn format(&self) -> Result<Format, &'static str> {
        match if self.json { Format::Json } else { self.format } {
            format @ (Format::Table | Format::Ascii | Format::Markdown) => Ok(format),
            format if self.table == TableOptions::default() => Ok(format),
            _ => Err("the table's options do not apply to this format; of them only --depth does"),
        }
    }

    pub fn table<'a>(&self, report: &'a Report, style: Style) -> Table<'a> {
        let options = &self.table;
        let wants_color = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
            && std::env::var_os("TERM").is_none_or(|term| term != "dumb");
        let mut table = (report.table().style(style).depth(self.depth.unwrap_or(usize::MAX)))
            .operators(options.operators)
            .sort_by_cost(options.sort_by_cost)
            .fold(!options.no_fold)
            .idle_rows(options.idle_rows)
            .unit(if options.unit == Some(Units::MultiplyAdds) { Unit::MultiplyAdds } else { Unit::Flops })
            .color(wants_color && std::io::stdout().is_terminal());
        if let Some(glob) = &options.filter {
            table = table.filter(glob);
        }
        options.width.into_iter().fold(table, Table::width)
    }
}

/// As a fraction. A bare `0.05` could be meant either way, so the sign is required.
fn percent(text: &str) -> Result<f64, &'static str> {
    let number = text
        .trim()
        .strip_suffix('%')
        .or((text == "0").then_some(text))
        .and_then(|number| number.trim().parse::<f64>().ok());
    // Moving the point in the text keeps a growth of exactly the budget from failing on rounding.
    let fraction = number
        .filter(|number| number.is_finite() && *number >= 0.)
        .and_then(|number| format!("{number}e-2").parse().ok());
    fraction.ok_or("give a percentage with its sign, such as 5% or 0.5%")
}
