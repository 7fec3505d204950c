"""Counting changes nothing."""

import gc
import inspect
import traceback
import warnings
import weakref

import pytest
import torch
import torch._dynamo
from support import ROOT, TRAINED, Block, Net, batch, counted, own_flops, python, square, trained
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils import checkpoint

import tch_flops

PATCHED = [
    nn.Module,
    checkpoint._CheckpointFrame,
    checkpoint.CheckpointFunction,
    FakeTensorMode,
    torch._ops.HigherOrderOperator,
    torch.UntypedStorage,
    torch.autograd.profiler.record_function,
    torch._dynamo.callback_handler,
    torch._dynamo.eval_frame,
]


def functions_of(owner):
    functions = {name: value for name, value in vars(owner).items() if hasattr(value, "__get__") or callable(value)}
    return {name: (value, inspect.isfunction(value) and value.__code__) for name, value in functions.items()}


def functions_of_torch():
    return [functions_of(owner) for owner in PATCHED]


@pytest.fixture(params=["before any compiling", "after compiling"])
def either_way_to_see_modules(request):
    if request.param == "after compiling":
        torch.compile(lambda x: x, backend="eager")


def test_importing_the_package_and_reading_a_report_need_no_torch():
    python(
        """
        import os, sys
        sys.modules["torch"] = None
        import tch_flops
        assert tch_flops.Report.from_json(open(os.environ["REPORT"]).read()).total.executed > 0
        try:
            tch_flops.count
        except tch_flops.UnsupportedTorchError as error:
            assert str(error) == "counting needs PyTorch, which is not installed; run `pip install torch`"
        else:
            sys.exit("no error")
    """,
        REPORT=str(ROOT / "crates/report/tests/fixtures/report-v1.json"),
    )


def test_importing_the_interface_changes_nothing_in_torch():
    python("""
        import sys, torch
        before = dict(vars(torch.nn.Module))
        from tch_flops import FlopCounterMode, Meter, ModuleTracker, count, register_flop_formula, scope
        assert dict(vars(torch.nn.Module)) == before
        assert not torch._C._dispatch_has_kernel_for_dispatch_key("aten::mm", "BackendSelect")
    """)


@pytest.mark.usefixtures("either_way_to_see_modules")
def test_every_patch_is_undone_also_after_an_exception():
    before = functions_of_torch()
    formulas = {torch.ops.higher_order.cond: lambda *_, **__: 0}
    with pytest.raises(ZeroDivisionError), tch_flops.count(formulas=formulas, eager=True, memory=True) as counter:
        assert all(now != old for now, old in zip(functions_of_torch(), before, strict=True))
        square()(batch()).sum().backward()
        raise ZeroDivisionError
    assert functions_of_torch() == before
    assert counter.report.total == TRAINED


def test_a_count_leaves_the_class_of_modules_alone_unless_something_was_compiled():
    model, before = nn.Sequential(square()), dict(vars(nn.Module))
    with tch_flops.count(model) as counter:
        assert dict(vars(nn.Module)) == before
        model(batch()).sum().backward()
    assert own_flops(counter.report) == {"0": TRAINED}


def test_a_count_that_cannot_start_leaves_no_patch():
    before = functions_of_torch()
    with pytest.raises(tch_flops.UsageError):
        tch_flops.count(causal="half").__enter__()
    assert functions_of_torch() == before


def test_a_patch_that_another_library_makes_during_a_count_stays(monkeypatch):
    monkeypatch.setattr(nn.Module, "_call_impl", nn.Module._call_impl)
    calls = []
    with tch_flops.count():
        ours = nn.Module._call_impl
        nn.Module._call_impl = lambda module, *inputs: calls.append(module) or ours(module, *inputs)
    report = trained(nn.Sequential(square()))
    assert (own_flops(report), report["0"].calls, len(calls)) == ({"0": TRAINED}, 1, 2)


@pytest.mark.usefixtures("either_way_to_see_modules")
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_no_tensor_or_module_lives_longer(is_reentrant):
    hidden = []

    def body(net, x):
        x = net.a(x)
        hidden.append(weakref.ref(x))
        return x.sin()

    model = Net(lambda net, x: checkpoint.checkpoint(body, net, x, use_reentrant=is_reentrant), a=Block())
    weight = weakref.ref(model.a.mix)
    gc.disable()
    try:
        with tch_flops.count(model) as counter:
            model(batch()).sum().backward()
            assert [tensor() for tensor in hidden] == [None, None]
        del model
        assert weight() is None and counter.report.total.recompute > 0
    finally:
        gc.enable()


@pytest.mark.usefixtures("either_way_to_see_modules")
def test_warnings_and_tracebacks_are_as_they_were():
    def forward(net, x):
        warnings.warn("careful", stacklevel=4)
        return [(frame.name, frame.line) for frame in traceback.extract_stack(limit=4)]

    def run():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            return Net(forward)(batch()), [(warning.filename, warning.lineno) for warning in caught]

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with tch_flops.count():
            with_a_count = run()
    assert with_a_count == run()


@pytest.mark.parametrize("is_profiler_outside", [True, False])
def test_the_profiler_runs_beside_it(is_profiler_outside):
    model = nn.Sequential(square())
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True)
    counter = tch_flops.count(model)
    outer, inner = (profiler, counter) if is_profiler_outside else (counter, profiler)
    with outer, inner:
        model(batch()).sum().backward()
    assert own_flops(counter.report) == {"0": TRAINED}
    calls = {event.key: event.count for event in profiler.key_averages()}
    assert (calls["aten::addmm"], calls["aten::mm"]) == (1, 2)


@pytest.mark.parametrize("does_profiler_start_first", [True, False])
def test_the_profiler_and_a_count_may_end_in_the_order_in_which_they_started(does_profiler_start_first):
    model = nn.Sequential(square())
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
    counter = tch_flops.count(model)
    first, second = (profiler, counter) if does_profiler_start_first else (counter, profiler)
    first.__enter__()
    with second:
        model(batch()).sum().backward()
        first.__exit__(None, None, None)
        model(batch()).sum().backward()
    counted_steps, profiled_steps = (2, 1) if does_profiler_start_first else (1, 2)
    assert counter.report.total.model == counted_steps * TRAINED.model
    assert {event.key: event.count for event in profiler.key_averages()}["aten::addmm"] == profiled_steps


def test_random_numbers_are_as_they_were():
    def draw():
        torch.manual_seed(3)
        return nn.Sequential(Block(), nn.Dropout())(batch()), torch.get_rng_state()

    drawn = []
    counted(lambda: drawn.extend(draw()))
    assert all(map(torch.equal, drawn, draw()))
