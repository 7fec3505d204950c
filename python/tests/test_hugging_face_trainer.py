"""The callback under a real `transformers.Trainer`."""

import sys

import pytest
import torch
import transformers
from hugging_face import VOCABULARY, build
from support import module_call, needs_torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tch_flops
from tch_flops import Flops
from tch_flops.huggingface import FlopsCallback

SEQUENCES, TOKENS, WIDTH, LAYERS, PEAK = 2, 12, 32, 2, 1e12
ROWS = SEQUENCES * TOKENS
# Queries and the output are as wide as the model, keys and values half as wide, and the MLP's three layers twice.
LAYER = 2 * ROWS * WIDTH * WIDTH * (2 + 1 + 3 * 2) + 2 * (2 * ROWS * TOKENS * WIDTH)
HEAD = 2 * ROWS * WIDTH * VOCABULARY
# Positions times the four frequencies of a head, with no gradient.
ROTARY = 2 * TOKENS * 4
MICRO_BATCH = 3 * (LAYERS * LAYER + HEAD) + ROTARY
PLAIN_CALL = module_call()


@pytest.fixture
def trainer_with(tmp_path):
    def make(*callbacks, micro_batches=8, **arguments):
        data = [
            dict(input_ids=ids, labels=ids) for ids in torch.randint(VOCABULARY, (micro_batches * SEQUENCES, TOKENS))
        ]
        usual = dict(
            num_train_epochs=1, logging_steps=1, save_strategy="no", report_to=[], gradient_accumulation_steps=2
        )
        fixed = dict(
            per_device_train_batch_size=SEQUENCES, use_cpu=True, disable_tqdm=True, logging_dir=tmp_path / "logs"
        )
        arguments = transformers.TrainingArguments(str(tmp_path), **fixed, **usual | arguments)
        model = build("llama", WIDTH, LAYERS)
        return transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data, callbacks=list(callbacks))

    return make


def logged(trainer, name="flops/model"):
    return {line["step"]: line[name] for line in trainer.state.log_history if name in line}


class Sampler(transformers.TrainerCallback):
    """Runs the model outside its training steps, as one that generates text does."""

    def on_step_end(self, args, state, control, model, **_):
        with torch.no_grad():
            model(torch.zeros(1, 5, dtype=torch.long))

    on_step_begin = on_step_end


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_step_has_its_micro_batches_and_recompute_and_no_evaluation(trainer_with, tmp_path, capsys, reentrant):
    callback = FlopsCallback(peak={"fp32": PEAK})
    checkpointing = dict(gradient_checkpointing=True, gradient_checkpointing_kwargs=dict(use_reentrant=reentrant))
    evaluation = dict(eval_strategy="steps", eval_steps=1, eval_on_start=True)
    trainer = trainer_with(
        Sampler(), callback, gradient_accumulation_steps=3, report_to=["tensorboard"], **checkpointing, **evaluation
    )
    trainer.train()

    # The epoch ends with two micro-batches. Only a reentrant checkpoint runs the last product again.
    model_flops = {1: 3 * MICRO_BATCH, 2: 3 * MICRO_BATCH, 3: 2 * MICRO_BATCH}
    recompute = LAYER if reentrant else LAYER - 2 * ROWS * WIDTH * 2 * WIDTH
    step = callback.last_step
    assert logged(trainer) == model_flops
    assert logged(trainer, "flops/executed")[3] == 2 * (MICRO_BATCH + LAYERS * recompute)
    assert (step.number, step.report.problems) == (3, [])
    assert step.report["model.layers.1"].flops == Flops(2 * LAYER, 4 * LAYER, 2 * recompute)

    board = EventAccumulator(str(tmp_path / "logs")).Reload()
    assert {event.step: event.value for event in board.Scalars("train/flops/model")} == model_flops
    flops_per_second = model_flops[3] / step.seconds
    assert board.Scalars("train/rates/flops_per_second")[-1].value == pytest.approx(flops_per_second)
    assert board.Scalars("train/rates/mfu")[-1].value == pytest.approx(flops_per_second / PEAK)
    printed = capsys.readouterr().out
    assert printed.count("lm_head") == 1 and "\nstep 2  " in printed


def test_counting_changes_neither_the_weights_nor_the_trainer(trainer_with):
    trainers = []
    for callbacks in [], [FlopsCallback()]:
        torch.manual_seed(0)
        trainers.append(trainer_with(*callbacks))
        trainers[-1].train()
    plain, counted = trainers
    assert all(map(torch.equal, plain.model.parameters(), counted.model.parameters()))
    assert logged(counted, "loss") == logged(plain, "loss")
    assert vars(counted).keys() == vars(plain).keys()


@pytest.mark.parametrize(
    ("options", "logging_steps", "steps"),
    [({}, 3, [3, 4]), ({}, 500, [4]), ({"every": 2}, 1, [2, 4]), ({"only": 1}, 2, [2])],
    ids=["on the trainer's schedule", "at the end of a short run", "only counted steps", "a counted step once"],
)
def test_figures_are_logged(trainer_with, options, logging_steps, steps):
    trainer = trainer_with(FlopsCallback(depth=1, **options), logging_steps=logging_steps)
    trainer.train()
    assert logged(trainer, "modules/lm_head/forward") == dict.fromkeys(steps, 2 * HEAD)


@needs_torch("2.6")  # Before that, transformers refuses to load an optimiser's state.
def test_a_resumed_run_has_the_trainers_step_numbers(trainer_with, tmp_path):
    trainer_with(FlopsCallback(), save_strategy="steps", save_steps=3).train()
    callback = FlopsCallback()
    trainer = trainer_with(callback)
    trainer.train(str(tmp_path / "checkpoint-3"))
    assert (callback.last_step.number, logged(trainer)) == (4, dict.fromkeys([1, 2, 3, 4], 2 * MICRO_BATCH))


@pytest.mark.parametrize(("table", "tables"), [(True, 1), (False, 0)])
def test_a_run_of_one_step_still_has_a_table(trainer_with, capsys, table, tables):
    trainer_with(FlopsCallback(table=table), max_steps=1).train()
    assert capsys.readouterr().out.count("lm_head") == tables


def test_an_exception_ends_the_count_and_training_can_start_again(trainer_with):
    def interrupt(*_):
        raise KeyboardInterrupt

    trainer = trainer_with(FlopsCallback(), max_steps=1)
    with trainer.model.lm_head.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert module_call() == PLAIN_CALL
    trainer.train()
    assert logged(trainer) == {1: 2 * MICRO_BATCH}


@pytest.mark.parametrize("place", ["the optimiser", "clipping", "another callback"])
def test_an_exception_after_backward_ends_the_count_too(trainer_with, monkeypatch, place):
    def fail(*_, **__):
        raise MemoryError

    other = transformers.TrainerCallback()
    trainer = trainer_with(FlopsCallback(), other)
    if place == "the optimiser":
        trainer.create_optimizer().register_step_pre_hook(fail)
    elif place == "clipping":
        monkeypatch.setattr(trainer.accelerator, "unscale_gradients", fail)
    else:
        other.on_substep_end = fail
    with pytest.raises(MemoryError):
        trainer.train()
    assert module_call() == PLAIN_CALL


def test_a_step_that_is_stopped_half_way_is_not_logged(trainer_with):
    class Stopper(transformers.TrainerCallback):
        def on_substep_end(self, args, state, control, **_):
            control.should_training_stop = state.global_step == 1

    trainer = trainer_with(FlopsCallback(), Stopper())
    trainer.train()
    assert logged(trainer) == {1: 2 * MICRO_BATCH}
    assert module_call() == PLAIN_CALL


def test_data_parallel_is_refused(trainer_with, monkeypatch):
    trainer = trainer_with(FlopsCallback())
    monkeypatch.setattr(trainer.args, "_n_gpu", 2)
    with pytest.raises(tch_flops.UsageError, match="2 GPUs through `DataParallel`.*start it with `torchrun`"):
        trainer.callback_handler.on_train_begin(trainer.args, trainer.state, trainer.control)


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.delitem(sys.modules, "tch_flops.huggingface")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match=r"pip install 'tch-flops\[huggingface\]'"):
        import tch_flops.huggingface  # noqa: F401
