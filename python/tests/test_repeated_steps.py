"""A count takes over what it can from the last one. No report may show that."""

import pytest
import torch
from support import PRODUCT, TRAINED, Net, batch, counted, own_flops, square, times, trained
from torch import nn
from torch.nn import functional

import tch_flops
from tch_flops import scope


def through(model, names):
    """Trains a `Net` whose forward calls the children with these names."""
    model._forward = lambda net, x: nn.Sequential(*(getattr(net, name) for name in names)).forward(x)
    return own_flops(trained(model))


def test_modules_that_run_in_another_order_keep_their_names():
    model = Net(None, a=square(), b=square(), c=square())
    for names in ["abc", "abc", "cba", "ab", "abb", "ca", "abc"]:
        assert through(model, names) == {name: times(names.count(name), TRAINED) for name in names}


def test_a_module_that_was_renamed_has_its_new_name():
    model = Net(None, a=square())
    assert through(model, "a") == through(model, "a") == {"a": TRAINED}
    model.b = model.a
    del model.a
    assert through(model, "b") == {"b": TRAINED}


def test_a_model_of_another_class_has_its_own_name():
    class Other(nn.Linear):
        pass

    for layer in [square(), square(), Other(*square().weight.shape)]:
        report = counted(lambda layer=layer: layer(batch()).sum().backward())
        assert own_flops(report) == {type(layer).__name__: TRAINED}


def test_one_model_is_named_otherwise_when_it_is_given():
    model = nn.Sequential(square())
    for given, path in [(None, "Sequential.0"), (model, "0"), (None, "Sequential.0")]:
        assert own_flops(counted(lambda: model(batch()).sum().backward(), given)) == {path: TRAINED}


def test_parameters_stand_where_their_module_first_runs_in_this_step():
    model = nn.Sequential(square())

    def step(names):
        for name in names:
            with scope(name):
                model(batch())

    for names in [["x", "y"], ["x", "y"], ["y"], ["y", "x"]]:
        report = counted(lambda names=names: step(names), model)
        assert [row.path for row in report if row.parameters.trainable] == ["", names[0], f"{names[0]}.0"]


def test_a_flag_alone_can_change_the_price():
    tokens, size = 4, 8
    x = torch.ones(1, 1, tokens, size)
    for is_causal in [False, False, True, False]:
        with tch_flops.count(causal="unmasked") as counter:
            functional.scaled_dot_product_attention(x, x, x, is_causal=is_causal)
        pairs = tokens * (tokens + 1) // 2 if is_causal else tokens * tokens
        assert counter.report.total.forward == 2 * 2 * pairs * size


@pytest.mark.parametrize("is_shared", [True, False], ids=["one_counter", "two_counters"])
def test_a_change_to_a_drop_ins_registry_is_its_own(is_shared):
    first = tch_flops.FlopCounterMode(display=False)
    second = first if is_shared else tch_flops.FlopCounterMode(display=False)
    first.flop_registry[torch.ops.aten.addmm] = lambda *_, **__: 7
    with second:
        square()(batch())
    assert second.get_total_flops() == (7 if is_shared else PRODUCT)
