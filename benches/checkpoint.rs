//! What checkpointing saves and costs, on a 16-block GPT of width 128 with 8 heads and 8 x 512 tokens.

mod support;

use std::process::ExitCode;
use std::time::Duration;

use support::models::gpt::Config;
use support::{Scorecard, Trainer, in_own_process, megabytes, part, pytorch, ratio};

fn trainer(checkpoint: bool) -> Trainer {
    Trainer::new(Config { checkpoint, ..Config::new(16, 128, 8, 512) }, 8)
}

fn main() -> ExitCode {
    tch::set_num_threads(1);
    if let Some(part) = part() {
        let (mut trainer, before) = (trainer(part == "checkpointed"), megabytes("VmRSS"));
        trainer.step();
        println!("{}", megabytes("VmHWM") - before);
        return ExitCode::SUCCESS;
    }
    let mut card = Scorecard::default();
    let [plain, checkpointed] = ["plain", "checkpointed"].map(|part| in_own_process(part)[0]);
    card.add(
        "peak memory growth, checkpointed over plain",
        checkpointed / plain,
        0.4,
        &format!("{checkpointed:.0} MB and {plain:.0} MB"),
    );
    let mut trainers = [false, true].map(trainer);
    let ours = ratio(Duration::ZERO, |checkpoint| trainers[usize::from(checkpoint)].step());
    let theirs = pytorch("checkpoint")[0];
    card.add("step time over plain, ours over PyTorch's", ours / theirs, 1.1, &format!("{ours:.2} and {theirs:.2}"));
    card.exit_code()
}
