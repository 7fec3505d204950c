"""Plans for real models, held against the allocator, the counter and the plain step's gradients."""

import functools

import hugging_face
import pytest
import torch
from planned import Trainer, assert_equal, at_start, budget_for, lowest_plan
from support import Net
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import tch_flops


@functools.cache
def plain(name, attention="eager"):
    trainer = Trainer.of(name, attention=attention)
    return trainer, trainer.gradients(), trainer.report()


def assert_keeps_its_word(plan, trainer, report, gradients):
    with plan.apply(trainer.model):
        peak = at_start(report) + trainer.growth()
        assert_equal({name: one.grad for name, one in trainer.model.named_parameters()}, gradients)
        assert trainer.report().total.executed - report.total.executed == plan.recompute_flops
    assert peak <= plan.budget_bytes
    assert plan.peak_bytes - at_start(report) == pytest.approx(peak - at_start(report), rel=0.05)


@pytest.mark.parametrize("share", [0.75, 0.5, 0.3])
@pytest.mark.parametrize(("name", "attention"), [("llama", "eager"), ("llama", "sdpa"), ("bert", "sdpa")])
def test_a_plan_fits_as_predicted_and_recomputes_less_than_whole_blocks(name, attention, share):
    trainer, gradients, report = plain(name, attention)
    plan = report.plan(budget_for(report, share))
    assert_keeps_its_word(plan, trainer, report, gradients)

    # With fewer FLOPs than the plan's, whole blocks do not fit.
    try:
        trainer.checkpoint_blocks(1)
        cheaper_blocks = (plan.recompute_flops - 1) // (trainer.report().total.executed - report.total.executed)
        trainer.checkpoint_blocks(cheaper_blocks)
        assert plan.recompute_flops == 0 or at_start(report) + trainer.growth() > plan.budget_bytes
    finally:
        trainer.checkpoint_blocks(0)


@pytest.mark.parametrize("name", ["t5", "vit", "mixtral"])
def test_the_lowest_peak_of_other_models_is_as_predicted(name):
    torch.manual_seed(0)
    model, inputs = hugging_face.build(name, layers=3).train(), hugging_face.batch_for(name, 64)
    trainer = Trainer(model, lambda model: model(**inputs).loss)
    gradients, report = trainer.gradients(), trainer.report()
    plan = lowest_plan(report)
    with plan.apply(model):
        assert plan.peak_bytes - at_start(report) == pytest.approx(trainer.growth(), rel=0.05)
        assert_equal(trainer.gradients(), gradients)


def test_a_plan_from_shapes_alone_serves_the_real_model():
    with FakeTensorMode():
        on_shapes = Trainer.of("llama").report()
    trainer, gradients, report = plain("llama")
    saved = tch_flops.Report.from_json(on_shapes.to_json())
    assert_keeps_its_word(saved.plan(budget_for(report, 0.4)), trainer, report, gradients)


def mlps(blocks=6, width=32, between=nn.GELU):
    layers = [[nn.Linear(width, 4 * width), between(), nn.Linear(4 * width, width)] for _ in range(blocks)]
    return nn.Sequential(*[nn.Sequential(*block) for block in layers])


def trainer_of(model, rows=2048, width=32):
    x = torch.randn(rows, width)
    return Trainer(model, lambda model: model(x).square().mean())


class Accumulating(Trainer):
    def step(self):
        super().step()
        super().step()


def under_autocast(trainer):
    return Trainer(trainer.model, torch.autocast("cpu", torch.bfloat16)(trainer.loss))


def with_one_block_called_twice(trainer):
    trainer.model[3] = trainer.model[0]
    return trainer


@pytest.mark.parametrize(
    "vary", [under_autocast, with_one_block_called_twice, lambda one: Accumulating(one.model, one.loss)]
)
def test_other_kinds_of_step_fit_as_predicted(vary, monkeypatch):
    # On some CPUs, oneDNN's bf16 product has a workspace as large as one of these tensors. No peak has a workspace.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    trainer = vary(trainer_of(mlps()))
    report = trainer.report()
    assert_keeps_its_word(report.plan(budget_for(report, 0.6)), trainer, report, trainer.gradients())


def test_the_peak_has_the_generators_state_that_each_checkpoint_keeps():
    trainer = trainer_of(mlps(24, width=8), rows=512, width=8)
    report = trainer.report()
    plan = lowest_plan(report)
    assert len(plan.modules) * torch.get_rng_state().nbytes > 0.1 * (plan.peak_bytes - at_start(report))
    with plan.apply(trainer.model):
        assert plan.peak_bytes - at_start(report) == pytest.approx(trainer.growth(), rel=0.01)


def test_a_plan_from_a_first_step_leaves_room_for_the_optimisers_state():
    trainer = trainer_of(mlps(width=128), rows=512, width=128)
    optimiser = torch.optim.AdamW(trainer.model.parameters())

    def counted_step():
        with tch_flops.count(trainer.model, memory=True) as counter:
            trainer.step()
            optimiser.step()
            optimiser.zero_grad()
        return counter.report

    first, second = counted_step(), counted_step()
    plan = first.plan(budget_for(second, 0.7))
    assert plan.plain_peak_bytes == pytest.approx(second.memory.peak_bytes, rel=0.001)
    with plan.apply(trainer.model):
        assert counted_step().memory.peak_bytes == pytest.approx(plan.peak_bytes, rel=0.01)


def test_when_nothing_fits_the_error_gives_the_least_and_a_micro_batch_that_does():
    report = trainer_of(mlps()).report()
    budget = budget_for(report, 0.1)
    with pytest.raises(tch_flops.PlanError, match=r"the least that checkpoints can reach is .* activations") as refusal:
        report.plan(budget)
    assert report.plan(refusal.value.least_bytes).peak_bytes == refusal.value.least_bytes
    part = trainer_of(mlps(), rows=2048 // refusal.value.micro_batches)
    assert Accumulating(part.model, part.loss).report().plan(budget).peak_bytes <= budget


class Cache:
    def __init__(self):
        self.layers = [{"keys": None}]


def count_hook_calls(self, x, cache):
    self._num_hook_calls = getattr(self, "_num_hook_calls", 0) + 1


def count_calls(self, x, cache):
    self.calls = getattr(self, "calls", 0) + 1


def replace_a_buffer(self, x, cache):
    self.mean = 0.9 * self.mean + 0.1 * x.detach().mean(0)


def write_a_cache(self, x, cache):
    cache.layers[0]["keys"] = x.detach()


def draw_from_its_own_generator(self, x, cache):
    self.__dict__.setdefault("generator", torch.Generator())


@pytest.mark.parametrize(
    ("side_effect", "reason"),
    [
        (count_calls, "changes one of its attributes"),
        (count_hook_calls, "changes one of its attributes"),
        (replace_a_buffer, "changes one of its attributes"),
        (write_a_cache, "changes an argument"),
        (draw_from_its_own_generator, "generator of its own"),
        (lambda self, x, _: self.mean.add_(x.detach().mean(0)), "written in place"),
        (lambda self, x, _: nn.functional.batch_norm(x, self.mean, self.mean + 1, training=True), "running statistics"),
    ],
)
def test_a_module_that_is_unsafe_to_run_twice_is_never_chosen(side_effect, reason):
    def run_inner(self, x, cache):
        side_effect(self, x, cache)
        return self.mlp(x)

    inner, cache = Net(run_inner, mlp=mlps(1)[0]), Cache()
    inner.register_buffer("mean", torch.zeros(32))
    outer = Net(lambda self, x: self.inner(x.sin(), cache).sin().sin(), inner=inner)
    trainer = trainer_of(nn.Sequential(outer, *mlps(3)))
    trainer.step()
    plan = lowest_plan(trainer.report())
    assert plan.modules == ["0.inner.mlp", "1", "2"]
    assert any(note.startswith("`0.inner` cannot run twice") and reason in note for note in plan.notes), plan.notes


def test_a_hugging_face_cache_keeps_attention_out_of_a_plan():
    model, inputs = hugging_face.build("llama", layers=3).train(), hugging_face.batch_for("llama", 64)
    trainer = Trainer(model, lambda model: model(**inputs, use_cache=True).loss)
    plan, gradients = lowest_plan(trainer.report()), trainer.gradients()
    assert {path.split(".")[-1] for path in plan.modules} <= {
        "mlp",
        "input_layernorm",
        "post_attention_layernorm",
        "norm",
    }
    assert "pass `use_cache=False`" in " ".join(plan.notes)
    with plan.apply(model):
        assert_equal(trainer.gradients(), gradients)


def test_a_report_that_cannot_support_a_plan_is_refused_with_the_reason():
    trainer = trainer_of(mlps(), rows=256)
    with lowest_plan(trainer.report()).apply(trainer.model):
        checkpointed = trainer.report()
    assert checkpointed.plan(checkpointed.memory.peak_bytes).modules == []
    optimiser = torch.optim.SGD(trainer.model.parameters())
    steps = {
        "has no backward": lambda: trainer.loss(trainer.model),
        "too long to record": lambda: [(trainer.step(), optimiser.step()) for _ in range(3)],
    }
    reports = {"has checkpoints already": checkpointed}
    for reason, step in steps.items():
        with tch_flops.count(trainer.model, memory=True) as counter:
            step()
        reports[reason] = counter.report
    for reason, report in reports.items():
        with pytest.raises(tch_flops.PlanError, match=reason):
            report.plan(budget_for(report, 0.5))


def test_a_budget_is_bytes_or_a_size():
    report = trainer_of(mlps(1), rows=4).report()
    assert [report.plan(size).budget_bytes for size in (2**35, 24e9, "24 GiB")] == [2**35, 24 * 10**9, 24 * 2**30]
    for wrong in (-1, float("nan"), "plenty", None):
        with pytest.raises(tch_flops.UsageError, match="24GB"):
            report.plan(wrong)
