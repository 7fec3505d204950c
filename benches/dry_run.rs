//! Builds GPT-3 175B and counts a training step, on shapes alone.

mod support;

use std::process::ExitCode;

use support::models::gpt::Config;
use support::{Scorecard, Trainer, figures, median, megabytes, own_process, part, pytorch, seconds};
use tch_flops::{FlopCounter, dry_run};

fn build_and_count() -> Result<u128, tch_flops::Error> {
    let mut trainer = Trainer::new(Config { vocabulary: 50_257, ..Config::new(96, 12_288, 96, 2048) }, 1);
    Ok(FlopCounter::new().with_names(&trainer.vs).count(|| trainer.step())?.1.total().model())
}

fn main() -> ExitCode {
    tch::set_num_threads(1);
    if part().is_some() {
        let mut flops = 0;
        let time = seconds(|| flops = dry_run(build_and_count).and_then(|flops| flops).expect("the dry run is sound"));
        println!("{time} {} {flops}", megabytes("VmHWM"));
        return ExitCode::SUCCESS;
    }
    let runs: Vec<_> = (0..3).map(|_| (figures(own_process("ours")), figures(pytorch("dry_run")))).collect();
    let (ours, theirs) =
        (median(runs.iter().map(|run| run.0[0]).collect()), median(runs.iter().map(|run| run.1[0]).collect()));
    assert_eq!(runs[0].0[2], runs[0].1[1], "both count the same FLOPs");
    let mut card = Scorecard::default();
    card.add("peak memory of the process, MB", runs[0].0[1], 400., "");
    card.add(
        "time over FlopCounterMode's on the meta device",
        ours / theirs,
        0.1,
        &format!("{ours:.2} s and {theirs:.2} s"),
    );
    card.exit_code()
}
