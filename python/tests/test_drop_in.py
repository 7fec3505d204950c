"""`FlopCounterMode` and `ModuleTracker`, beside PyTorch's."""

import copy
import inspect

import pytest
import torch
import torchvision
from support import PRODUCT, RECOMPUTED, Block, Net, batch, square
from torch import nn
from torch.utils import flop_counter, module_tracker
from torch.utils.checkpoint import checkpoint

from tch_flops import FlopCounterMode, ModuleTracker, register_flop_formula

aten = torch.ops.aten


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (FlopCounterMode, flop_counter.FlopCounterMode),
        (ModuleTracker, module_tracker.ModuleTracker),
        (register_flop_formula, flop_counter.register_flop_formula),
    ],
)
def test_the_signatures_begin_as_pytorchs(ours, theirs):
    def parameters(function):
        return [(one.name, one.default) for one in inspect.signature(function).parameters.values()]

    assert parameters(ours)[: len(parameters(theirs))] == parameters(theirs)
    assert {name for name in vars(theirs) if name[0] != "_"} <= set(dir(ours))


@pytest.mark.parametrize("depth", [None, 1, 2, 3])
def test_a_model_with_no_branch_has_pytorchs_counts_and_table(depth, capsys):
    """PyTorch charges a branch, such as ResNet's `downsample`, with the backward of its sibling too."""
    model, results = torchvision.models.alexnet(num_classes=2), []
    for kind in (FlopCounterMode, flop_counter.FlopCounterMode):
        with kind(depth=depth) as mode:
            model(torch.randn(1, 3, 64, 64, requires_grad=True).clone()).sum().backward()
        results.append((mode.get_flop_counts(), mode.get_total_flops(), mode.get_table(1), capsys.readouterr().out))
    assert results[0] == results[1]


def test_figures_are_executed_flops_and_the_report_keeps_the_phases_apart():
    model = Net(lambda net, x: checkpoint(net.a, x, use_reentrant=False), a=Block())
    with FlopCounterMode(display=False) as mode:
        model(batch()).sum().backward()
    assert mode.get_flop_counts()["Net.a.up"] == {aten.addmm: 2 * PRODUCT, aten.mm: 2 * PRODUCT}
    assert mode.report["Net.a.up"].flops == RECOMPUTED


def test_it_can_be_read_while_it_runs_and_starts_again_from_zero():
    mode = FlopCounterMode(display=False)
    assert (mode.get_total_flops(), mode.get_flop_counts()) == (0, {})
    for _ in range(2):
        with mode:
            square()(batch())
            assert (mode.get_total_flops(), mode.flop_counts["Linear"][aten.addmm]) == (PRODUCT, PRODUCT)
        assert mode.flop_counts["Global"] == {aten.addmm: PRODUCT}


def test_mods_warns_at_the_users_line():
    with pytest.warns(UserWarning, match="mods argument is not needed") as caught:
        FlopCounterMode(square())
    assert caught[0].filename == __file__


def test_what_was_not_counted_is_said_under_the_table(capsys):
    with FlopCounterMode() as mode:
        square()(torch.fft.fft(batch()).real)
    assert mode.get_unsupported_ops() == {"aten::_fft_r2c": 1}
    assert capsys.readouterr().out.endswith("\nnot counted: aten::_fft_r2c\n")


def test_the_tracker_knows_the_modules_in_forward_recompute_and_backward():
    seen = []

    def note(_=None):
        seen.append((tracker.parents, tracker.is_bw))

    def leaf(net, x):
        note()
        x = x.sin()
        x.register_hook(note)
        return x.sin()

    model = Net(lambda net, x: checkpoint(net.list[0], x, use_reentrant=False), list=nn.ModuleList([Net(leaf)]))
    with ModuleTracker() as tracker:
        model(batch()).sum().backward()
        note()
    inside = {"Global", "Net", "Net.list.0"}
    assert seen == [(inside, False), (inside, True), (inside, True), ({"Global"}, False)]


@pytest.mark.parametrize("runs", [1, 2])
def test_a_child_that_also_runs_alone_is_in_its_parent_only_when_that_calls_it(runs):
    model = nn.Sequential(nn.Sequential(square()), square())
    with FlopCounterMode(display=False) as mode:
        for call in [model, model[0], model][: runs + 1]:
            call(batch())
    totals = {module: sum(counts.values()) // PRODUCT for module, counts in mode.get_flop_counts().items()}
    assert (totals["Sequential"], totals["Sequential.0.0"], totals["Global"]) == (2 * runs, runs + 1, 2 * runs + 1)
    assert mode.report["Sequential.0.0"].calls == runs + 1


def test_clearing_the_counts_holds_and_a_used_mode_can_be_copied():
    with FlopCounterMode(display=False) as mode:
        square()(batch())
        mode.flop_counts.clear()
        square()(batch())
    assert mode.get_total_flops() == copy.deepcopy(mode).get_total_flops() == PRODUCT


@pytest.mark.parametrize("mode_class", [flop_counter.FlopCounterMode, FlopCounterMode])
def test_an_operator_that_is_taken_out_of_the_registry_is_free(mode_class):
    mode, x = mode_class(display=False), torch.ones(1, 4, 4)
    mode.flop_registry = {aten.bmm: mode.flop_registry[aten.bmm]}
    with mode:
        x[0].mm(x[0])
        x.bmm(x)
    assert mode.get_total_flops() == 2 * 4**3
