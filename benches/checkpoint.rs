//! What checkpointing saves and costs, on a 16-block GPT of width 128 with 8 heads and 8 x 512 tokens.

mod support;

use std::process::ExitCode;
use std::time::Duration;

use support::models::gpt::Config;
use support::{Scorecard, Trainer, figures, megabytes, own_process, part, pytorch, ratio};

/// By default glibc unmaps each freed score matrix. Page faults then take half of a step, and their number varies
/// by a third from one step to the next.
const KEEP_FREED_MEMORY: [(&str, &str); 2] = [("MALLOC_MMAP_MAX_", "0"), ("MALLOC_TRIM_THRESHOLD_", "68719476736")];

fn trainer(checkpoint: bool) -> Trainer {
    Trainer::new(Config { checkpoint, ..Config::new(16, 128, 8, 512) }, 8)
}

fn main() -> ExitCode {
    tch::set_num_threads(1);
    if part().is_some_and(|part| part == "time") {
        let mut trainers = [false, true].map(trainer);
        println!("{}", ratio(Duration::from_secs(120), |checkpoint| trainers[usize::from(checkpoint)].step()));
        return ExitCode::SUCCESS;
    }
    if let Some(part) = part() {
        let (mut trainer, before) = (trainer(part == "checkpointed"), megabytes("VmRSS"));
        trainer.step();
        println!("{}", megabytes("VmHWM") - before);
        return ExitCode::SUCCESS;
    }
    let mut card = Scorecard::default();
    let [plain, checkpointed] = ["plain", "checkpointed"].map(|part| figures(own_process(part))[0]);
    card.add(
        "peak memory growth, checkpointed over plain",
        checkpointed / plain,
        0.4,
        &format!("{checkpointed:.0} MB and {plain:.0} MB"),
    );
    let [ours, theirs] = [own_process("time"), pytorch("checkpoint")].map(|mut command| {
        command.envs(KEEP_FREED_MEMORY);
        figures(command)[0]
    });
    card.add("step time over plain, ours over PyTorch's", ours / theirs, 1.1, &format!("{ours:.2} and {theirs:.2}"));
    card.exit_code()
}
