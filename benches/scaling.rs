//! Costs that must stay flat, or linear, as models, runs and jobs grow.

mod support;

use std::hint::black_box;
use std::io::Read;
use std::process::ExitCode;
use std::time::Duration;

use support::{Scorecard, figures, median, megabytes, own_process, part, ratio, seconds};
use tch::{Device, Kind, Tensor, nn, nn::Module};
use tch_flops::{Dtype, FlopCounter, Meter, Rank, Report, Summary, add_flops, scope};

fn chain(vs: &nn::VarStore, modules: usize) -> impl Fn() + use<> {
    let layers: Vec<_> = (0..modules)
        .map(|index| (format!("h.{index}"), nn::linear(vs.root() / "h" / index, 4, 4, Default::default())))
        .collect();
    let x = Tensor::ones([4, 4], (Kind::Float, Device::Cpu));
    move || {
        let outputs = layers.iter().map(|(name, layer)| {
            let _scope = scope(name);
            layer.forward(&x).mm(&x)
        });
        Tensor::stack(&outputs.collect::<Vec<_>>(), 0).sum(Kind::Float).backward();
    }
}

/// Only a short count can repeat the last one. A scope with two names in turn keeps both sizes from that.
fn overhead_at(modules: usize) -> f64 {
    let vs = nn::VarStore::new(Device::Cpu);
    let (step, counter) = (chain(&vs, modules), FlopCounter::new().with_names(&vs));
    let pair = |number: usize| {
        let named_step = || {
            drop(scope(["even", "odd"][number % 2]));
            step();
        };
        seconds(|| drop(counter.count(named_step).expect("the count is sound"))) / seconds(named_step)
    };
    median((0..200_000 / modules).map(pair).collect())
}

/// The growth in MB from step 10,000 to step 100,000.
fn growth(mut step: impl FnMut()) -> f64 {
    (0..10_000).for_each(|_| step());
    let before = megabytes("VmHWM");
    (0..90_000).for_each(|_| step());
    megabytes("VmHWM") - before
}

fn log_line(rank: u32, world_size: u32) -> String {
    let vs = nn::VarStore::new(Device::Cpu);
    let step = chain(&vs, 20);
    let mut meter =
        Meter::for_rank(FlopCounter::new().with_names(&vs), Device::Cpu, Rank::new(rank, world_size).expect("a rank"));
    let guard = meter.start().expect("the meter starts");
    step();
    guard.finish().expect("the step is sound").expect("every step is counted").to_json() + "\n"
}

fn memory(part: &str) -> f64 {
    let vs = nn::VarStore::new(Device::Cpu);
    let (step, counter) = (chain(&vs, 3), FlopCounter::new().with_names(&vs));
    match part {
        "guard per step" => growth(|| drop(counter.count(&step))),
        "one guard" => counter.count(|| growth(&step)).expect("the count is sound").0,
        _ => {
            let line = log_line(0, 1);
            let peak_after = |lines: usize| {
                Summary::new()
                    .read(Repeated(line.bytes().cycle().take(lines * line.len())), "log")
                    .expect("the log is whole");
                megabytes("VmHWM")
            };
            let before = peak_after(10_000);
            peak_after(100_000) - before
        }
    }
}

struct Repeated<I>(I);

impl<I: Iterator<Item = u8>> Read for Repeated<I> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        Ok(buffer.iter_mut().zip(&mut self.0).map(|(slot, byte)| *slot = byte).count())
    }
}

fn merge_of(ranks: u32) -> impl Fn() {
    let logs: Vec<_> = (0..ranks).map(|rank| log_line(rank, ranks)).collect();
    move || {
        let mut summary = Summary::new();
        logs.iter().for_each(|log| summary.read(log.as_bytes(), "log").expect("the log is whole"));
        black_box(summary.to_json(None).expect("there are reports"));
    }
}

/// A report of this many layers, in blocks of ten. No two cost the same, so that the table folds none.
fn report_with(layers: usize) -> Report {
    let work = || {
        for layer in 0..layers {
            let _scope = scope(format!("h.{}.fc{}", layer / 10, layer % 10));
            add_flops("mm", Dtype::Fp32, 1 + layer as u128);
        }
    };
    FlopCounter::new().count(work).expect("the count is sound").1
}

/// On a copy, so that the time includes whatever the first lookup sets up.
fn look_up_every_row(report: &Report) {
    let copy = report.clone();
    for row in report.rows() {
        black_box(copy.get(row.path()).expect("the row is there"));
    }
}

fn print_table(report: &Report) {
    black_box(report.to_string());
}

fn score_large_reports(card: &mut Scorecard) {
    const FEW: usize = 10_000;
    const MANY: usize = 100_000;
    /// Linear work gives about 1, and quadratic work 10.
    const MAX_RATIO: f64 = 3.;
    // One small report would stay in the processor's caches, so both sides have as many rows in all.
    let (few, many) = ([FEW; MANY / FEW].map(report_with), report_with(MANY));
    for (name, work) in [("`get`", look_up_every_row as fn(&Report)), ("table", print_table)] {
        let as_many_rows = |is_many| if is_many { work(&many) } else { few.iter().for_each(work) };
        card.add(
            &format!("{name} time per row at 100,000 rows over that at 10,000"),
            ratio(Duration::from_secs(4), as_many_rows),
            MAX_RATIO,
            &format!("{:.0} ms for 100,000", seconds(|| work(&many)) * 1e3),
        );
    }
}

fn main() -> ExitCode {
    tch::set_num_threads(1);
    if let Some(part) = part() {
        println!("{}", memory(&part));
        return ExitCode::SUCCESS;
    }
    let mut card = Scorecard::default();
    let [few, many] = [100, 10_000].map(overhead_at);
    card.add(
        "overhead at 10,000 modules over that at 100",
        many / few,
        1.1,
        &format!("counted over plain: {few:.2} and {many:.2}"),
    );
    for part in ["guard per step", "one guard", "reading a log"] {
        card.add(&format!("MB gained from 10,000 to 100,000 steps, {part}"), figures(own_process(part))[0], 1., "");
    }
    let [few, many] = [64, 1024].map(merge_of);
    card.add(
        "merge time per rank at 1,024 ranks over that at 64",
        ratio(Duration::from_secs(8), |is_many| if is_many { many() } else { (0..1024 / 64).for_each(|_| few()) }),
        1.25,
        &format!("{:.0} ms for 1,024", seconds(&many) * 1e3),
    );
    score_large_reports(&mut card);
    let million_scopes = |_| seconds(|| (0..1_000_000).for_each(|_| drop(black_box(scope(black_box("attn"))))));
    card.add("ns for a scope with no counter", median((0..9).map(million_scopes).collect()) * 1e3, 99., "");
    card.exit_code()
}
