"""`python -m tch_flops run`. In these scripts step N has batches of N times `ROWS`, so a wrong step shows."""

import signal
import socket
import textwrap
from pathlib import Path

import pytest
import torch
from command_line import python_in, saved
from support import PRODUCT, ROWS, TRAINED, WIDTH, module_call, own_flops, times

from tch_flops import Flops

SET_UP = f"""
import sys
import torch
from torch import nn

def batch(step=1):
    return torch.randn(step * {ROWS}, {WIDTH}, requires_grad=True)

def make_model():
    return nn.Sequential(nn.Linear({WIDTH}, {WIDTH}))

def train(model, optimizer, steps=range(1, 5), micro_batches=1):
    for step in steps:
        for _ in range(micro_batches):
            model(batch(step)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        print("made", step)

model = make_model()
"""
SGD = "optimizer = torch.optim.SGD(model.parameters(), lr=0.01)\n"
LOOP = SGD + "train(model, optimizer, micro_batches=2)\n"


def write(text, folder=Path()):
    (folder / "train.py").write_text(SET_UP + textwrap.dedent(text))


@pytest.fixture
def run(command):
    def run(text, *options):
        write(text)
        return command("run", "--json", "report.json", *options, "train.py")

    return run


@pytest.mark.parametrize("step", [1, 2, 3, 4])
def test_a_step_holds_all_of_its_micro_batches_and_no_others(run, step):
    outcome = run(LOOP, "--step", step)
    assert own_flops(saved()) == {"0": times(2 * step, TRAINED)}
    assert (saved()["0"].calls, saved()[""].parameters.total, saved().problems) == (2, WIDTH * WIDTH + WIDTH, [])
    assert (outcome.returncode, outcome.stderr) == (0, f"tch-flops: step {step}\n")
    assert outcome.stdout.index("(total)") < outcome.stdout.index(f"made {step}") and "made 4" in outcome.stdout


TRAINER_SCRIPT = """
    from transformers import Trainer, TrainingArguments

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = make_model()

        def forward(self, x):
            return {"loss": self.layers(x.requires_grad_()).sum()}

    def examples():
        for step in (1, 2, 3, 4):
            yield from [{"x": batch(step).detach()}] * 2

    class Examples(torch.utils.data.IterableDataset):
        __iter__ = staticmethod(examples)

    settings = dict(per_device_train_batch_size=1, gradient_accumulation_steps=2, max_steps=4, use_cpu=True)
    arguments = TrainingArguments("out", save_strategy="no", report_to=[], **settings)
    print("made", Trainer(Model(), arguments, train_dataset=Examples()).train().global_step)
"""


@pytest.mark.parametrize("step", [1, 3])
def test_an_unedited_trainer_script_gives_its_step(run, step):
    outcome = run(TRAINER_SCRIPT, "--step", step, "--strict")
    assert outcome.returncode == 0 and "made 4" in outcome.stdout, outcome.stderr
    assert own_flops(saved()) == {"layers.0": times(2 * step, TRAINED)}


@pytest.mark.parametrize(("steps", "shown"), [(3, 2), (1, 1)])
def test_the_default_is_the_second_step_if_there_is_one(run, steps, shown):
    run(SGD + f"train(model, optimizer, range(1, {steps + 1}))")
    assert own_flops(saved()) == {"0": times(shown, TRAINED)}


def test_stop_ends_the_script_through_its_finally_blocks(run):
    outcome = run(SGD + "try: train(model, optimizer)\nexcept Exception: pass\nfinally: print('tidied')", "--stop")
    assert (outcome.returncode, saved().total) == (0, times(2, TRAINED))
    assert "made 2" not in outcome.stdout and outcome.stdout.endswith("tidied\n")


def test_time_memory_and_the_page_are_there_when_asked_for(run):
    run(LOOP.replace("SGD", "Adam"), "--time", "--memory", "--html", "pages/step.html")
    weights = 4 * (WIDTH * WIDTH + WIDTH)
    assert saved()["0"].seconds.backward > 0
    assert saved().memory.at_peak.parameters == weights and saved().memory.at_peak.optimizer >= 2 * weights
    assert Path("pages/step.html").read_text() == saved().to_html()


WAYS_TO_STEP = {
    "a scheduler": SGD + "scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)\ntrain(model, optimizer)",
    "a closure": SGD + "for step in (1, 2, 3): optimizer.step(lambda: model(batch(step)).sum().backward())",
    "a new optimiser each time": "for step in (1, 2, 3):\n    " + SGD + "    train(model, optimizer, [step])",
    "an unpickled optimiser": SGD
    + "import copy\nmodel, optimizer = copy.deepcopy((model, optimizer))\ntrain(model, optimizer)",
    "a compiled step": SGD + "optimizer.step = torch.compile(optimizer.step, backend='eager')\ntrain(model, optimizer)",
    "a subclass": """
        torch.optim.SGD(make_model().parameters(), lr=0.01)
        class Mine(torch.optim.SGD):
            def step(self):
                super().step()
        train(model, Mine(model.parameters(), lr=0.01))
    """,
    "a wrapper": """
        class Wrapper(torch.optim.Optimizer):
            def __init__(self, inner):
                super().__init__(inner.param_groups, {})
                self.inner = inner
            def step(self):
                self.inner.step()
        train(model, Wrapper(torch.optim.SGD(model.parameters(), lr=0.01)))
    """,
    "two optimisers": """
        first, second = (torch.optim.SGD([weight], lr=0.01) for weight in model.parameters())
        for step in (1, 2, 3):
            train(model, first, [step])
            second.step()
    """,
    "an optimiser in each gradient's hook": """
        optimizers = {weight: torch.optim.SGD([weight], lr=0.01) for weight in model.parameters()}
        for weight in optimizers:
            weight.register_post_accumulate_grad_hook(lambda weight: optimizers[weight].step())
        for step in (1, 2, 3):
            model(batch(step)).sum().backward()
    """,
    "a scaler that skips steps": """
        optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.01), torch.amp.GradScaler("cpu")
        for step in (1, 2, 3, 4):
            optimizer.zero_grad()
            scaler.scale(model(batch(step)).sum() * (float("inf") if step == 2 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
    """,
    "a step that failed": SGD + "try: optimizer.step(lambda: 1 / 0)\nexcept Exception: train(model, optimizer)",
    "a compiled model": SGD + "train(torch.compile(model, backend='eager'), optimizer)",
    "another thread": SGD
    + "import threading as t\nt = t.Thread(target=train, args=(model, optimizer))\nt.start()\nt.join()",
    "excluded steps": """
        import tch_flops
        optimizer, probe = torch.optim.SGD(model.parameters(), lr=0.01), make_model()
        for step in (1, 2, 3):
            with tch_flops.exclude():
                train(probe, torch.optim.SGD(probe.parameters(), lr=0.01))
            train(model, optimizer, [step])
    """,
    "counts of its own": """
        import tch_flops
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in (1, 2, 3, 4):
            with tch_flops.count(model, memory=True) as counter:
                train(model, optimizer, [step])
            assert counter.report["0"].flops.backward == 4 * batch(step).numel() * model[0].out_features
    """,
}


@pytest.mark.parametrize("way", WAYS_TO_STEP)
def test_the_third_step_is_found_with(run, way):
    outcome = run(WAYS_TO_STEP[way], "--step", 3, *["--eager"] * (way == "a compiled model"))
    assert outcome.returncode == 0, outcome.stderr
    assert own_flops(saved()) == {"0": times(3, TRAINED)}


@pytest.mark.parametrize(("step", "second_model"), [(1, {}), (3, {"Sequential_2.0": times(2, TRAINED)})])
def test_two_trained_models_stand_under_their_classes_and_the_first_to_step_ends_a_step(run, step, second_model):
    script = """
        other = make_model()
        first, second = torch.optim.SGD(model.parameters(), lr=0.01), torch.optim.Adam(other.parameters())
        for step in (1, 2, 3):
            train(model, first, [step])
            train(other, second, [step])
    """
    outcome = run(script, "--step", step)
    assert own_flops(saved()) == {"Sequential.0": times(step, TRAINED)} | second_model
    assert ("which holds 1 step of Adam and 1 step of SGD" in outcome.stderr) == bool(second_model)


def test_an_optimiser_that_has_stopped_gives_way_to_one_that_steps_twice(run):
    first_stage = "other = make_model()\nfirst = torch.optim.Adam(other.parameters())\ntrain(other, first, [1])\n"
    outcome = run(first_stage + SGD + "train(model, optimizer)", "--step", 2)
    assert (saved().total, outcome.stderr) == (times(1 + 2, TRAINED), "tch-flops: step 2, which holds 2 steps of SGD\n")


MUON_AND_ADAMW = """
    class Squaring(torch.optim.SGD):
        def step(self):
            self.steps = getattr(self, "steps", 0) + 1
            for _ in range(self.steps):
                model[0].weight.detach() @ model[0].weight.detach()

    first, second = torch.optim.Adam([model[0].bias]), Squaring([model[0].weight], lr=0.01)
    for step in range(1, STEPS + 1):
        model(batch(step)).sum().backward()
        first.step()
        if step <= SECOND_UNTIL:
            second.step()
        model.zero_grad()
"""
SQUARING = 2 * WIDTH**3


def two_optimizers(steps, second_until):
    """In step N the second optimiser takes N products."""
    return MUON_AND_ADAMW.replace("STEPS", str(steps)).replace("SECOND_UNTIL", str(second_until))


@pytest.mark.parametrize("step", [2, 3, 4])
def test_a_step_ends_with_the_last_optimiser_that_uses_its_gradients(run, step):
    outcome = run(two_optimizers(4, 4), "--step", step, "--stop", "--time", "--memory")
    assert (own_flops(saved()), saved().optimizer_flops) == ({"0": times(step, TRAINED)}, step * SQUARING)
    assert outcome.stderr == f"tch-flops: step {step}, which holds 1 step of Adam and 1 step of Squaring\n"


@pytest.mark.parametrize(
    ("steps", "batches", "heading"), [(2, 2, "step 2"), (4, 2 + 3, "step 2, which holds 2 steps of Adam")]
)
def test_a_step_does_not_wait_for_ever_for_an_optimiser_that_has_stopped(run, steps, batches, heading):
    outcome = run(two_optimizers(steps, 1))
    assert (saved().total, saved().optimizer_flops) == (times(batches, TRAINED), 0)
    assert outcome.stderr == f"tch-flops: {heading}\n"


@pytest.mark.parametrize("options", [(), ("--step", 1)])
def test_a_first_step_names_the_optimiser_that_it_lacks(run, options):
    assert "step 1 ended before Squaring had stepped" in run(two_optimizers(1, 1), *options).stderr


def test_two_optimisers_of_one_class_are_told_from_one_that_steps_twice(run):
    assert run(WAYS_TO_STEP["two optimisers"]).stderr == "tch-flops: step 2, which holds 2 steps of 2 SGD optimisers\n"


def test_a_frozen_part_is_named_with_the_part_that_is_trained(run):
    frozen_part = "model.insert(0, make_model().requires_grad_(False))\n"
    run(frozen_part + SGD.replace("model", "model[1]") + "train(model, optimizer)")
    assert own_flops(saved()) == {"0.0": Flops(2 * PRODUCT, 2 * PRODUCT), "1": times(2, TRAINED)}


@pytest.mark.parametrize("options", [(), ("--step", 3)])
def test_a_script_with_no_optimiser_is_counted_whole(run, options):
    outcome = run("model(batch())\nmodel(batch(2))\nsys.exit(7)", *options)
    assert own_flops(saved()) == {"Sequential.0": Flops(3 * PRODUCT)}
    assert (outcome.returncode, outcome.stderr) == (7, "tch-flops: the whole script, since it made no optimiser step\n")


def test_a_script_that_ends_too_early_is_told_its_steps_and_leaves_no_old_report(run):
    run(LOOP)
    outcome = run(LOOP, "--step", 9)
    said = "tch-flops: the script ended after 4 optimiser steps, so step 9 was not counted; give --step 4 or lower\n"
    assert (outcome.returncode, outcome.stderr, Path("report.json").exists()) == (0, said, False)
    assert run(LOOP, "--step", 9, "--strict").returncode == 2


def test_a_crash_has_the_scripts_traceback_and_what_ran_until_then(run):
    outcome = run(SGD + "model(batch())\noptimizer.step(lambda: 1 / 0)")
    assert (outcome.returncode, saved().total) == (1, Flops(PRODUCT))
    assert "ZeroDivisionError: division by zero" in outcome.stderr and "/tch_flops/" not in outcome.stderr
    assert [problem.kind for problem in saved().problems] == ["cut_off"]


def test_uncounted_work_fails_a_strict_run_and_does_not_stop_the_script(run):
    inverts = "model.register_forward_hook(lambda _, __, y: y + torch.eye(4).inverse().sum())\n"
    outcome = run(inverts + LOOP, "--strict")
    assert outcome.returncode == 2 and "tch-flops: error: " in outcome.stderr and "made 4" in outcome.stdout
    assert saved().uncounted


OWN_OPERATOR = """
import tch_flops

@torch.library.custom_op("run_tests::NAME", mutates_args=())
def own(x: torch.Tensor) -> torch.Tensor:
    return x.clone()

def register(*_):
    tch_flops.register_flop_formula(torch.ops.run_tests.NAME)(lambda x, out_shape: 1000)
"""


@pytest.mark.parametrize(
    ("name", "script", "flops", "is_used"),
    [
        ("early", "register(); own(model(batch()))", PRODUCT + 1000, True),
        ("late", "model(batch()); register(); own(batch())", PRODUCT, False),
        ("inside", "model.register_forward_pre_hook(register); own(model(batch()))", PRODUCT, False),
    ],
)
def test_a_formula_that_the_script_registers_is_used_or_said_to_be_late(run, name, script, flops, is_used):
    outcome = run(OWN_OPERATOR.replace("NAME", name) + script)
    assert (saved().total, saved()["Sequential.0"].flops) == (Flops(flops), Flops(PRODUCT))
    assert ("register it earlier" in outcome.stderr) == (not is_used)


def test_a_progress_bar_makes_way_for_the_heading(run):
    outcome = run(SGD + "import tqdm\ntrain(model, optimizer, tqdm.trange(1, 4))")
    assert "\rtch-flops: step 2\n" in outcome.stderr


@pytest.mark.parametrize("script", [LOOP, WAYS_TO_STEP["another thread"]], ids=["one thread", "two threads"])
def test_torch_is_as_it_was_afterwards(run, script):
    def parts():
        steps = torch.optim.SGD.step, torch.amp.GradScaler.step
        return torch.optim.Optimizer.__init__, *steps, torch.autograd.backward, module_call()

    torch.optim.SGD([torch.ones(1)])
    before = parts()
    run(script)
    assert parts() == before


def test_a_module_runs_as_python_m_does(command):
    write("import pickle\nclass Own: pass\npickle.dumps(Own())\nprint(__name__, sys.argv[1:])\n" + LOOP)
    outcome = command("run", "--json", "report.json", "-m", "train", "--step", 1)
    assert outcome.stdout.startswith("__main__ ['--step', '1']\n") and saved().total == times(4, TRAINED)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["missing.py"], "the script `missing.py` does not exist; give its path with no `python` before it"),
        (["--step", "0", "train.py"], "give a whole number; the first step is 1"),
        (["--json", "train.py", "data.txt"], "give the file to save the report in, and then the script"),
        (["--html", "-", "train.py"], "give the file to save the report in, and then the script"),
        (["--json", "train.py/report.json", "train.py"], "cannot write `"),
    ],
)
def test_a_wrong_command_line_is_refused_before_the_script_runs(command, words, message):
    write(LOOP)
    outcome = command("run", *words)
    assert (outcome.returncode, outcome.stdout) == (2, "") and message in outcome.stderr


SURROUNDINGS = """
import atexit, os, sys
print(sys.argv, sys.path[0], __name__, __file__, __package__, __spec__, __doc__, type(__builtins__))
print("torch" in sys.modules)
atexit.register(lambda: print(sys.modules["__main__"].os is os))
"""


@pytest.mark.parametrize(
    "ending", ["sys.exit(3)", "sys.exit('bad news')", "1 / 0", "def (", "os.kill(os.getpid(), 2); input()"]
)
def test_a_script_has_the_surroundings_and_the_end_that_python_gives_it(tmp_path, ending):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/script.py").write_text(SURROUNDINGS + ending)
    words = ["folder/script.py", "--", "--help", "-m", "--step", "a b"]
    ours, pythons = python_in(tmp_path, "-m", "tch_flops", "run", *words), python_in(tmp_path, *words)
    assert (ours.returncode, ours.stdout, ours.stderr) == (pythons.returncode, pythons.stdout, pythons.stderr)
    assert ours.returncode in (1, 3, -signal.SIGINT)


def test_a_real_run_loads_torch_when_the_script_does_and_counts_the_workers_that_it_spawns(tmp_path):
    script = """
        def work(rank):
            forked = dict(num_workers=1, multiprocessing_context="fork")
            loader = torch.utils.data.DataLoader([1, 2, 3], batch_size=None, **forked)
            train(model, torch.optim.SGD(model.parameters(), lr=0.01), loader)

        if __name__ == "__main__":
            print("threads", torch.get_num_threads())
            os.chdir("/")
            torch.multiprocessing.spawn(work)
    """
    write(script, tmp_path)
    start = (
        "import os\nos.environ['OMP_NUM_THREADS'] = os.environ['MKL_NUM_THREADS'] = '1'\nfrom tch_flops import scope\n"
    )
    (tmp_path / "train.py").write_text(start + (tmp_path / "train.py").read_text())
    outcome = python_in(tmp_path, "-m", "tch_flops", "run", "--json", "report.json", "train.py")
    assert (outcome.returncode, outcome.stdout.count("(total)")) == (0, 1), outcome.stderr
    assert outcome.stdout.startswith("threads 1\n")
    assert own_flops(saved(tmp_path / "report.json")) == {"0": times(2, TRAINED)}


def test_under_torchrun_each_rank_saves_its_step_and_one_prints(tmp_path):
    script = """
        torch.distributed.init_process_group("gloo")
        wrapped = nn.parallel.DistributedDataParallel(model)
        train(wrapped, torch.optim.SGD(model.parameters(), lr=0.01))
        torch.distributed.barrier()
    """
    write(script, tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = ["--master-addr=127.0.0.1", f"--master-port={unused.getsockname()[1]}"]
    run = ["-m", "tch_flops", "run", "--step", "3", "--json", "rank-{rank}.json", "train.py"]
    outcome = python_in(tmp_path, "-m", "torch.distributed.run", "--nproc-per-node=2", *address, *run)
    assert (outcome.returncode, outcome.stdout.count("(total)")) == (0, 1), outcome.stderr
    assert [own_flops(saved(tmp_path / f"rank-{rank}.json")) for rank in (0, 1)] == [{"0": times(3, TRAINED)}] * 2


def test_the_commands_on_reports_need_no_torch(run, tmp_path):
    run(LOOP, "--step", 1)
    Path("report.json").rename("old.json")
    run(LOOP)
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")

    def tch_flops(*words):
        return python_in(tmp_path, "-m", "tch_flops", *words)

    assert f"{4 * PRODUCT:,}" in tch_flops("show", "report.json").stdout
    assert f'"total":{{"forward":{6 * PRODUCT},' in tch_flops("merge", "old.json", "report.json", "--json").stdout
    assert tch_flops("diff", "old.json", "report.json", "--fail-above", "5%").returncode == 1
    assert tch_flops("show", "missing.json").returncode == 2
    assert "Usage: python -m tch_flops <COMMAND>" in tch_flops("--help").stdout
