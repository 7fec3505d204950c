//! Trains a small Llama-style model with gradient accumulation, and counts its second iteration.

mod models;

use clap::Parser;
use models::llama::{Config, Llama};
use tch::nn::OptimizerConfig;
use tch::{Device, Kind, Tensor, nn};
use tch_flops::FlopCounter;

const MICRO_BATCHES: i64 = 2;
const BATCH: i64 = 4;
const TOKENS: i64 = 64;

/// Trains a small Llama-style model, and prints what its second iteration cost.
#[derive(Parser)]
struct Options {
    /// Checkpoint every block
    #[arg(long)]
    checkpoint: bool,
    /// Freeze the model, and train rank-8 adapters on q and v
    #[arg(long)]
    lora: bool,
    /// Print JSON instead of the table
    #[arg(long)]
    json: bool,
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let options = Options::parse();
    let config = Config { checkpoint: options.checkpoint, lora: options.lora.then_some(8), ..Config::SMALL };
    let vs = nn::VarStore::new(Device::cuda_if_available());
    let model = Llama::new(&vs.root(), config);
    let mut opt = nn::AdamW::default().build(&vs, 1e-3)?;
    let counter = FlopCounter::new().with_names(&vs);

    for iteration in 0..3 {
        let guard = (iteration == 1).then(|| counter.start()).transpose()?;
        opt.zero_grad();
        for _ in 0..MICRO_BATCHES {
            let tokens = Tensor::randint(config.vocabulary, [BATCH, TOKENS], (Kind::Int64, vs.device()));
            (model.loss(&tokens) / MICRO_BATCHES).f_backward()?;
        }
        opt.step();
        if let Some(guard) = guard {
            let report = guard.finish()?;
            println!("{}", if options.json { report.to_json() } else { report.to_string() });
        }
    }
    Ok(())
}
