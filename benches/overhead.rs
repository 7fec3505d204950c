//! Counted time over plain time, with `start` and `finish` inside the timing and names on.

mod support;

use std::hint::black_box;
use std::process::ExitCode;
use std::time::Duration;

use support::models::gpt::Config;
use support::models::llama;
use support::{Scorecard, Trainer, Worker, figures, median, own_process, part, pytorch, ratio};
use tch::nn::OptimizerConfig;
use tch::{Device, Kind, Tensor, nn};
use tch_flops::{Dtype, FlopCounter, Meter, Peak};

const TINY: Config = Config::new(4, 32, 4, 16);
const WIDE: Config = Config::new(4, 256, 4, 128);

fn overhead(counter: FlopCounter, seconds: u64) -> impl FnOnce(&mut dyn FnMut()) -> f64 {
    move |work| {
        ratio(Duration::from_secs(seconds), |is_counted| match is_counted {
            true => drop(black_box(counter.count(&mut *work).expect("the count is sound"))),
            false => work(),
        })
    }
}

fn gpt(config: Config, batch: i64, seconds: u64) -> f64 {
    let mut trainer = Trainer::new(config, batch);
    overhead(FlopCounter::new().with_names(&trainer.vs), seconds)(&mut || trainer.step())
}

/// A scope with two names in turn keeps each count from repeating the last one.
fn gpt_that_never_repeats() -> f64 {
    let (mut trainer, mut steps) = (Trainer::new(TINY, 1), 0);
    let counter = FlopCounter::new().with_names(&trainer.vs);
    ratio(Duration::from_secs(8), |is_counted| {
        let guard = is_counted.then(|| counter.start().expect("the count starts"));
        steps += usize::from(is_counted);
        drop(tch_flops::scope(["even", "odd"][steps % 2]));
        trainer.step();
        black_box(guard.map(|guard| guard.finish().expect("the count is sound")));
    })
}

/// On the Llama of the examples, at the sizes of the Python benchmark.
fn with_time_and_memory(width: i64, tokens: i64, seconds: u64) -> f64 {
    let config =
        llama::Config { width, heads: 4, kv_heads: 4, mlp: 4 * width, tied_head: false, ..llama::Config::SMALL };
    let vs = nn::VarStore::new(Device::Cpu);
    let model = llama::Llama::new(&vs.root(), config);
    let mut opt = nn::Sgd::default().build(&vs, 1e-4).expect("SGD takes any store");
    let tokens = Tensor::randint(config.vocabulary, [2, tokens], (Kind::Int64, Device::Cpu));
    let counter = FlopCounter::new().with_names(&vs).with_time().with_memory();
    overhead(counter, seconds)(&mut || opt.backward_step(&model.loss(&tokens)))
}

/// Run it in a process of its own. The holes that other work has left in the heap change its figure by a tenth.
fn thousand(operator: fn(&Tensor, &Tensor) -> Tensor) -> f64 {
    let vs = nn::VarStore::new(Device::Cpu);
    let (x, weight) =
        (Tensor::ones([4, 4], (Kind::Float, Device::Cpu)), (vs.root() / "fc").ones_no_train("weight", &[4, 4]));
    overhead(FlopCounter::new().with_names(&vs), 1)(&mut || {
        (0..1000).for_each(|_| drop(black_box(operator(&x, &weight))))
    })
}

fn median_over_processes(part: &str) -> f64 {
    /// The figure of [`thousand`] can differ by a tenth from one process to the next.
    const PROCESSES: usize = 11;
    median((0..PROCESSES).map(|_| figures(own_process(part))[0]).collect())
}

fn metered() -> Result<f64, Box<dyn std::error::Error>> {
    let (mut trainer, folder) = (Trainer::new(WIDE, 2), tempfile::tempdir()?);
    let meter = Meter::new(FlopCounter::new().with_names(&trainer.vs), Device::Cpu)?;
    let mut meter = meter.with_peak(Peak::given([(Dtype::Fp32, 1e12)])?).with_log(folder.path().join("log.jsonl"))?;
    Ok(ratio(Duration::from_secs(20), |is_metered| {
        let step = is_metered.then(|| meter.start().expect("the meter starts").tokens(256));
        trainer.step();
        black_box(step.map(|step| step.finish().expect("the step is logged")));
    }))
}

/// The program of a [`Worker`] whose work is a few tiny steps.
fn serve_steps(has_counted: bool) {
    let mut trainer = Trainer::new(TINY, 1);
    if has_counted {
        drop(FlopCounter::new().with_names(&trainer.vs).count(|| trainer.step()).expect("the count is sound"));
    }
    for _ in std::io::stdin().lines() {
        (0..5).for_each(|_| trainer.step());
        println!();
    }
}

/// Kernels stay registered, so the plain side is a process that has never counted. Two processes differ by about 1%
/// through their memory layout alone, so this is the median over many pairs.
fn after_a_counter_has_ended() -> f64 {
    let pair = |_| {
        let mut workers = ["never counted", "has counted"].map(own_process).map(Worker::start);
        ratio(Duration::from_secs(1), |has_counted| drop(workers[usize::from(has_counted)].work()))
    };
    median((0..41).map(pair).collect())
}

fn main() -> Result<ExitCode, Box<dyn std::error::Error>> {
    tch::set_num_threads(1);
    if let Some(part) = part() {
        match part.as_str() {
            "mm" => println!("{}", thousand(Tensor::mm)),
            "add" => println!("{}", thousand(Tensor::g_add)),
            _ => serve_steps(part == "has counted"),
        }
        return Ok(ExitCode::SUCCESS);
    }
    let ours = [
        ("GPT step: 4 layers, width 32, 1 x 16 tokens", gpt(TINY, 1, 8), 1.05),
        ("GPT step: 4 layers, width 256, 2 x 128 tokens", gpt(WIDE, 2, 20), 1.01),
        ("1,000 mm of 4x4", median_over_processes("mm"), 1.25),
        ("1,000 add of 4x4", median_over_processes("add"), 1.03),
    ];
    let mut card = Scorecard::default();
    for ((work, figure, target), theirs) in ours.into_iter().zip(figures(pytorch("overhead"))) {
        card.add(work, figure, target, &format!("FlopCounterMode: {theirs:.2}"));
    }
    println!("{:<58} {:>8.3}", "the width-32 step, if no count repeats the last", gpt_that_never_repeats());
    card.add("the width-32 step after a counter has ended", after_a_counter_has_ended(), 1.01, "");
    card.add("the width-256 step, metered and logged", metered()?, 1.02, "");
    let peers = "benches/python/hugging_face.py has the peers";
    card.add("Llama step with time and memory: width 32, 2 x 16 tokens", with_time_and_memory(32, 16, 8), 1.25, peers);
    card.add(
        "Llama step with time and memory: width 256, 2 x 128 tokens",
        with_time_and_memory(256, 128, 20),
        1.05,
        "",
    );
    Ok(card.exit_code())
}
