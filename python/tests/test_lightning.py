"""The callback under Lightning's real `Trainer`."""

import csv
import pickle
import runpy
import sys

import lightning.pytorch as pl
import pytest
import torch
from support import PRODUCT, ROWS, WIDTH, Block, module_call, python, square
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.checkpoint import checkpoint

import tch_flops
from tch_flops import Flops
from tch_flops._trainer import TrainerMeter
from tch_flops.lightning import FlopsCallback

pytestmark = pytest.mark.filterwarnings("ignore:.*(many workers|logging interval|validation_step|val_dataloader)")

PEAK = 1e12
# Four products, of which the first needs no gradient for its input.
MICRO_BATCH = (4 + 7) * PRODUCT
PLAIN_CALL = module_call()


class Model(pl.LightningModule):
    def __init__(self, reentrant=False):
        super().__init__()
        self.first, self.block, self.reentrant = square(), Block(), reentrant

    def training_step(self, batch):
        loss = checkpoint(self.block, self.first(batch), use_reentrant=self.reentrant).sum()
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        self.block(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Sampler(pl.Callback):
    """Runs the model after each batch, as one that draws images does."""

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        with torch.no_grad():
            module.block(batch)


def loader(micro_batches):
    return torch.utils.data.DataLoader(torch.randn(micro_batches * ROWS, WIDTH), batch_size=ROWS)


@pytest.fixture
def fit(tmp_path):
    def run(*callbacks, model=None, micro_batches=8, resume=None, **arguments):
        loggers = [pl.loggers.CSVLogger(tmp_path), pl.loggers.TensorBoardLogger(tmp_path, name="board")]
        quiet = dict(enable_progress_bar=False, enable_model_summary=False, enable_checkpointing=False)
        usual = dict(max_epochs=1, log_every_n_steps=1, accumulate_grad_batches=2, accelerator="cpu", logger=loggers)
        trainer = pl.Trainer(callbacks=list(callbacks), **quiet, **usual | arguments)
        trainer.fit(model or Model(), loader(micro_batches), loader(2), ckpt_path=resume)
        return trainer

    return run


def logged(trainer, name="flops/model"):
    with open(f"{trainer.loggers[0].log_dir}/metrics.csv") as file:
        return {int(line["step"]): float(line[name]) for line in csv.DictReader(file) if line.get(name)}


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_step_has_its_micro_batches_and_recompute_and_no_validation(fit, capsys, reentrant):
    callback = FlopsCallback(peak={"fp32": PEAK})
    trainer = fit(Sampler(), callback, model=Model(reentrant), accumulate_grad_batches=3, val_check_interval=2)

    # The epoch ends with two micro-batches, and validation also comes inside the first two steps.
    model_flops = {0: 3 * MICRO_BATCH, 1: 3 * MICRO_BATCH, 2: 2 * MICRO_BATCH}
    step = callback.last_step
    assert logged(trainer) == model_flops
    assert logged(trainer, "loss").keys() == model_flops.keys()
    assert logged(trainer, "flops/executed")[2] == 2 * (MICRO_BATCH + 3 * PRODUCT)
    assert (step.number, step.report.problems) == (2, [])
    assert step.report["block.up"].flops == Flops(2 * PRODUCT, 4 * PRODUCT, 2 * PRODUCT)

    board = EventAccumulator(trainer.loggers[1].log_dir).Reload()
    assert {event.step: event.value for event in board.Scalars("flops/model")} == model_flops
    flops_per_second = model_flops[2] / step.seconds
    assert board.Scalars("rates/flops_per_second")[-1].value == pytest.approx(flops_per_second)
    assert board.Scalars("rates/mfu")[-1].value == pytest.approx(flops_per_second / PEAK)
    printed = capsys.readouterr().out
    assert printed.count("─ block") == 1 and "\nstep 1  " in printed


def test_counting_does_not_change_the_weights(fit):
    weights = []
    for callbacks in [], [FlopsCallback()]:
        torch.manual_seed(0)
        weights.append(fit(*callbacks, logger=False).lightning_module.parameters())
    assert all(map(torch.equal, *weights))


@pytest.mark.parametrize(
    ("options", "interval", "steps"),
    [({}, 2, [1, 3]), ({"every": 2}, 1, [0, 2]), ({"only": 0}, 2, [1])],
    ids=["on the trainer's schedule", "only counted steps", "a counted step once"],
)
def test_figures_are_logged(fit, options, interval, steps):
    trainer = fit(FlopsCallback(depth=1, **options), log_every_n_steps=interval)
    assert logged(trainer, "modules/first/forward") == dict.fromkeys(steps, 2 * PRODUCT)


def test_two_optimisers_in_one_batch_are_one_step(fit):
    class Alternating(Model):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch):
            for optimizer in self.optimizers():
                self.manual_backward(super().training_step(batch))
                optimizer.step()

        def configure_optimizers(self):
            return [torch.optim.SGD(part.parameters(), lr=0.1) for part in (self.first, self.block)]

    trainer = fit(FlopsCallback(), model=Alternating(), micro_batches=3, accumulate_grad_batches=1)
    assert logged(trainer) == dict.fromkeys([0, 1, 2], 2 * MICRO_BATCH)


def test_a_resumed_run_has_the_trainers_step_numbers(fit, tmp_path):
    callback = FlopsCallback()
    fit(callback, micro_batches=4).save_checkpoint(tmp_path / "saved.ckpt")
    trainer = fit(callback, micro_batches=4, max_epochs=2, resume=tmp_path / "saved.ckpt")
    assert logged(trainer) == dict.fromkeys(logged(trainer, "loss"), 2 * MICRO_BATCH)
    assert callback.last_step.number == max(logged(trainer))


def test_an_exception_ends_the_count(fit):
    model = Model()
    model.block.register_forward_hook(lambda block, *_: 1 / 0 if block.training else None)
    with pytest.raises(ZeroDivisionError):
        fit(FlopsCallback(), model=model)
    assert module_call() == PLAIN_CALL


def test_an_epoch_that_is_cut_short_leaves_no_work_to_the_next(fit):
    class Impatient(Model):
        def on_train_batch_start(self, batch, index):
            return -1 if index == 3 else None

    trainer = fit(FlopsCallback(), model=Impatient(), max_epochs=2)
    assert list(logged(trainer).values()) == [2 * MICRO_BATCH] * 2


def test_a_callback_can_be_sent_to_a_spawned_process(fit):
    callback = pickle.loads(pickle.dumps(FlopsCallback(peak={"fp32": PEAK})))
    assert logged(fit(callback, max_steps=1)) == {0: 2 * MICRO_BATCH}


def test_the_peak_is_by_default_the_gpus(monkeypatch):
    def mfu_on(name):
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
        meter, model = TrainerMeter(False, None, {}), square()
        meter.begin_run(model, torch.device("cuda:0"), 0, prints=False)
        meter.begin_micro_batch()
        model(torch.ones(ROWS, WIDTH))
        meter.end_step()
        return meter.last_step.mfu, meter.last_step.seconds

    mfu, seconds = mfu_on("Tesla T4")
    assert mfu == pytest.approx(PRODUCT / seconds / 8.1e12)
    with pytest.warns(UserWarning, match="no MFU is logged unless the callback is given a `peak`: .*`NVIDIA X9`"):
        assert mfu_on("NVIDIA X9")[0] is None


def load_callback_again():
    return runpy.run_path(tch_flops.lightning.__file__, run_name="tch_flops.again")["FlopsCallback"]


def test_the_callback_is_of_the_lightning_that_was_imported(monkeypatch):
    import pytorch_lightning

    monkeypatch.delitem(sys.modules, "lightning.pytorch")
    assert issubclass(load_callback_again(), pytorch_lightning.Callback)


def test_a_missing_library_is_named(monkeypatch):
    for name in "lightning", "pytorch_lightning":
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError, match=r"pip install 'tch-flops\[lightning\]'"):
        load_callback_again()


def test_the_package_imports_no_trainer():
    program = "import sys, tch_flops; print({'lightning', 'torch', 'transformers'} & sys.modules.keys())"
    assert python(program).stdout == "set()\n"
