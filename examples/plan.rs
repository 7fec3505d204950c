//! Prices the training of Llama 3.1 on a machine that could not hold it.

mod models;

use std::process::ExitCode;

use clap::Parser;
use models::llama::{Config, Llama};
use tch::nn::OptimizerConfig;
use tch::{Device, Kind, Tensor, nn};
use tch_flops::{Dtype, FlopCounter, Peak, Report, dry_run};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Counts a bf16 training step of Llama 3.1 in a dry run, and gives the GPU-hours for a token budget.
#[derive(Parser)]
struct Options {
    /// 8B, 70B or 405B
    #[arg(default_value = "8B")]
    model: String,
    /// The token budget
    #[arg(long, default_value = "15e12")]
    tokens: f64,
    /// The length of a sequence
    #[arg(long, default_value_t = 8192, value_parser = clap::value_parser!(i64).range(1..1 << 24))]
    sequence: i64,
    /// The GPU
    #[arg(long, default_value = "H100 SXM")]
    device: String,
    /// The MFU that you expect, as a fraction
    #[arg(long, default_value_t = 0.4)]
    mfu: f64,
    /// Checkpoint every block
    #[arg(long)]
    checkpoint: bool,
    /// Print the step's JSON instead
    #[arg(long)]
    json: bool,
}

fn count_step(config: Config, sequence: i64) -> Result<Report> {
    let mut vs = nn::VarStore::new(Device::Cuda(0));
    let model = Llama::new(&vs.root(), config);
    vs.bfloat16();
    let mut opt = nn::AdamW::default().build(&vs, 1e-4)?;
    let tokens = Tensor::zeros([1, sequence], (Kind::Int64, vs.device()));
    Ok(FlopCounter::new().with_names(&vs).count(|| opt.backward_step(&model.loss(&tokens)))?.1)
}

fn plan(options: Options) -> Result<()> {
    let config = Config::published(&options.model).ok_or("the model must be 8B, 70B or 405B")?;
    let peak = Peak::of_device(&options.device)?.flops_per_second(Dtype::Bf16).ok_or("that device has no bf16")?;
    if !(options.mfu > 0. && options.mfu <= 1. && options.tokens > 0.) {
        return Err("--tokens must be above 0, and --mfu a fraction such as 0.4".into());
    }
    let report = dry_run(|| count_step(Config { checkpoint: options.checkpoint, ..config }, options.sequence))??;
    if options.json {
        println!("{}", report.to_json());
        return Ok(());
    }
    let per_token = report.total().model() as f64 / options.sequence as f64;
    let hours = per_token * options.tokens / (peak * options.mfu) / 3600.;
    println!("{report}\n\n{:.2} GFLOP per token, in sequences of {}", per_token / 1e9, options.sequence);
    println!(
        "{hours:.0} GPU-hours for {:e} tokens on {} at {:.0}% MFU",
        options.tokens,
        options.device,
        options.mfu * 100.
    );
    Ok(())
}

fn main() -> ExitCode {
    plan(Options::parse())
        .inspect_err(|error| eprintln!("error: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
