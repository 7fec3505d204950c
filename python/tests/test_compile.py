"""Counting never breaks a graph or causes a recompile, and says what it may have missed."""

import pytest
import torch
import torch._dynamo
from support import PRODUCT, RECOMPUTED, TRAINED, Block, Net, batch, block_rows, counted, own_flops, square, times
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import tch_flops


@pytest.fixture
def backend():
    torch.compiler.reset()
    return CompileCounterWithBackend("aot_eager")


def step(model):
    model(batch()).sum().backward()


@pytest.mark.parametrize("is_first_run_counted", [True, False])
@pytest.mark.parametrize("how", ["wrapper", "method"])
def test_a_full_graph_is_compiled_once_and_charged_to_its_module(backend, how, is_first_run_counted):
    model = nn.Sequential(square(), Block())
    if how == "wrapper":
        model[1] = torch.compile(model[1], backend=backend, fullgraph=True)
    else:
        model[1].compile(backend=backend, fullgraph=True)
    if not is_first_run_counted:
        step(model)
    for _ in range(2):
        report = counted(lambda: step(model), model)
        assert (report["0"].flops, report["1"].flops) == (TRAINED, times(3, TRAINED))
        step(model)
    assert backend.frame_count == 1
    assert [problem.message for problem in report.problems] == [
        "compiled code ran in `1`: modules inside it have no rows, its recompute shows as backward (and compiled "
        "autograd as forward), and whatever the compiler fused or replays as CUDA graphs is missing; for exact "
        "figures count with `eager=True`"
    ]


def test_a_module_that_is_compiled_during_a_count_keeps_nothing_of_it(backend):
    model = nn.Sequential(Block())
    with tch_flops.count(model) as counter:
        model[0].compile(backend=backend, fullgraph=True)
        step(model)
    step(model)
    assert (own_flops(counter.report), backend.frame_count) == ({"0": times(3, TRAINED)}, 1)


def test_a_scope_does_not_break_a_graph(backend):
    @tch_flops.scope("outer")
    def forward(net, x):
        with tch_flops.scope("inner"):
            return net.a(x)

    compiled = torch.compile(Net(forward, a=square()), backend=backend, fullgraph=True)
    step(compiled)
    assert (counted(lambda: step(compiled)).total, backend.frame_count) == (TRAINED, 1)


def test_an_eager_count_has_exact_rows_and_leaves_the_compiled_code(backend):
    model = Net(lambda net, x: checkpoint(net.a, x, use_reentrant=False), a=Block())
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    step(compiled)
    report = counted(lambda: step(compiled), model, eager=True, strict=True)
    assert (own_flops(report), report.problems) == (block_rows("a", RECOMPUTED), [])
    assert counted(lambda: step(compiled)).problems[0].kind == "compiled"
    assert backend.frame_count == 1


def test_a_strict_count_refuses_compiled_code(backend):
    compiled = torch.compile(square(), backend=backend)
    with pytest.raises(tch_flops.UncountedError, match="may be too low, since compiled code ran") as raised:
        counted(lambda: step(compiled), strict=True)
    assert raised.value.report.total == TRAINED


def test_cond_is_charged_for_the_branch_that_ran():
    x, weight = batch().detach(), square().weight.detach()
    report = counted(lambda: torch.cond(x.sum() > 1e9, lambda x: x @ weight @ weight, lambda x: x @ weight, (x,)))
    assert report.total.executed == PRODUCT


def test_a_graph_break_makes_no_row_of_the_compilers_own(backend):
    def forward(net, x):
        x = net.a(x)
        torch._dynamo.graph_break()
        return net.b(x)

    model = nn.Sequential(Net(forward, a=square(), b=square()))
    report = counted(lambda: step(torch.compile(model, backend="aot_eager")), model)
    assert {row.path for row in report} <= dict(model.named_modules()).keys()
    assert report.total == times(2, TRAINED)


def test_strict_export_works_inside_a_count_and_is_not_counted():
    assert counted(lambda: torch.export.export(nn.Sequential(Block()), (batch(),), strict=True)).total.executed == 0


@pytest.mark.parametrize("eager", [False, True])
def test_a_module_that_was_compiled_before_a_reset_has_its_row_in_the_first_count(eager):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 4))
    model[0].compile(backend="eager")
    torch.compiler.reset()
    with tch_flops.count(model, eager=eager) as counter:
        model(torch.ones(4, 8))
    assert [counter.report[path].flops.forward for path in "01"] == [2 * 4 * 8 * 8, 2 * 4 * 8 * 4]
