"""Memory, beside arithmetic, autograd's own account of what it saves, and the allocator's high-water mark."""

import contextlib
import gc
import itertools
import weakref

import hugging_face
import pytest
import torch
from support import ROWS, WIDTH, Block, Net, batch, counted, needs_torch, square
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import tch_flops

FLOAT = 4
BATCH = ROWS * WIDTH * FLOAT
LAYER = (WIDTH * WIDTH + WIDTH) * FLOAT
BLOCK = 1024


def block():
    return torch.ones(BLOCK, dtype=torch.uint8)


def memory_of(work):
    return counted(work, memory=True).memory


def trainer(name, reentrant):
    model = hugging_face.build(name, width=128, layers=3).train()
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    inputs, optimiser = hugging_face.batch_for(name, 96), torch.optim.AdamW(model.parameters(), foreach=False)

    def step():
        model(**inputs).loss.backward()
        optimiser.step()
        optimiser.zero_grad()

    step()
    return model, step


def high_water_mark(step):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profiler:
        step()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


@pytest.mark.parametrize("reentrant", [None, False, True], ids=["plain", "non-reentrant", "reentrant"])
@pytest.mark.parametrize("name", ["llama", "bert", "t5"])
def test_growth_is_the_allocators_high_water_mark_and_the_split_is_arithmetic(name, reentrant):
    model, step = trainer(name, reentrant)
    memory = counted(step, model, memory=True).memory
    assert memory.growth_bytes == pytest.approx(high_water_mark(step), rel=0.05)
    weights = FLOAT * sum(parameter.numel() for parameter in model.parameters())
    step_numbers = FLOAT * len(list(model.parameters()))
    assert (memory.at_peak.parameters, memory.at_peak.optimizer) == (weights, 2 * weights + step_numbers)
    assert max(bytes for _, bytes, _ in memory.devices[0].timeline) == memory.peak_bytes


@pytest.mark.parametrize("last", [nn.Tanh(), nn.Softmax(-1), nn.MaxPool1d(1), nn.ReLU(), nn.GELU()], ids=repr)
def test_a_recompute_that_stops_inside_its_last_operator_still_has_that_result(last):
    model = nn.Sequential(*[nn.Sequential(nn.Linear(64, 64), last) for _ in range(8)])
    x = torch.randn(4096, 64)

    def step():
        model.zero_grad()
        hidden = x
        for part in model:
            hidden = checkpoint(part, hidden, use_reentrant=False)
        # A kernel would copy the expanded gradient of a bare sum into a workspace.
        (2 * hidden).sum().backward()

    memory = counted(step, model, memory=True).memory
    assert memory.peak_bytes - memory.growth_bytes == x.nbytes + 8 * (64 * 64 + 64) * FLOAT
    model.zero_grad()
    assert memory.growth_bytes == pytest.approx(high_water_mark(step), rel=0.05)


@pytest.mark.parametrize("name", ["llama", "bert", "t5"])
def test_each_large_rows_activations_are_what_python_sees_it_allocate_and_keep(name):
    model, inputs = hugging_face.build(name, width=64).train(), hugging_face.batch_for(name, 48)
    running, made_in = [], []

    class Oracle(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            leaves = torch.utils._pytree.tree_leaves
            given = {id(leaf.untyped_storage()) for leaf in leaves(arguments) if isinstance(leaf, torch.Tensor)}
            result = operator(*arguments, **keywords or {})
            for storage in (leaf.untyped_storage() for leaf in leaves(result) if isinstance(leaf, torch.Tensor)):
                if id(storage) not in given:
                    made_in.append((weakref.ref(storage), list(running)))
            return result

    with contextlib.ExitStack() as hooks:
        for path, module in model.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(lambda *_, path=path: running.append(path)))
            hooks.enter_context(module.register_forward_hook(lambda *_: running.remove(running[-1])))
        with Oracle():
            loss = model(**inputs).loss
    expected = dict.fromkeys(dict(model.named_modules()), 0)
    for storage, paths in made_in:
        for path in paths if storage() is not None else []:
            expected[path] += storage().nbytes()
    del loss

    report = counted(lambda: model(**inputs).loss.backward(), model, memory=True)
    large = {path: bytes for path, bytes in expected.items() if bytes > expected[""] / 100 and path in report}
    assert len(large) > 15
    assert {path: report[path].activation_bytes for path in large} == pytest.approx(large, rel=0.02)


@pytest.mark.parametrize("reentrant", [None, False, True], ids=["plain", "non-reentrant", "reentrant"])
@pytest.mark.parametrize(
    "shapes_alone",
    # AdamW itself fails on the meta device in torch 2.4.
    [pytest.param(lambda: torch.device("meta"), marks=needs_torch("2.5")), FakeTensorMode],
    ids=["meta", "fake"],
)
def test_shapes_alone_give_the_real_figures_and_no_time(shapes_alone, reentrant):
    model, step = trainer("t5", reentrant)
    real = counted(step, model, memory=True)
    with shapes_alone():
        model, step = trainer("t5", reentrant)
        dry = counted(step, model, memory=True, time=True)

    def figures(report):
        memory = report.memory
        return memory.growth_bytes, memory.peak_bytes, memory.at_peak.optimizer, report["encoder"].activation_bytes

    assert figures(dry) == pytest.approx(figures(real), rel=0.05)
    assert (dry.wall_seconds, dry[""].seconds, [problem.kind for problem in dry.problems]) == (None, None, ["no_time"])


def test_views_and_writes_in_place_allocate_nothing():
    old = block()
    memory = memory_of(lambda: (old.view(2, -1).t()[1:].add_(1), old.unsqueeze(0).expand(9, -1), old.detach()))
    assert (memory.growth_bytes, memory.peak_bytes, memory.at_peak.other, memory.peak_place) == (0, BLOCK, BLOCK, None)


def test_a_freed_tensor_makes_room_for_the_next():
    def work():
        for _ in range(3):
            block() + 1

    memory = memory_of(work)
    assert (memory.growth_bytes, memory.peak_bytes, memory.peak_place.operator) == (2 * BLOCK, 2 * BLOCK, "aten::add")


@pytest.mark.parametrize(
    "resize",
    [lambda tensor, size: tensor.resize_(size), lambda tensor, size: tensor.untyped_storage().resize_(size)],
    ids=["tensor", "storage"],
)
def test_a_resized_storage_grows_from_its_size_at_the_start(resize):
    old = block()

    def work():
        resize(old, 3 * BLOCK)
        old.zero_()

    memory = memory_of(work)
    assert (memory.growth_bytes, memory.peak_bytes) == (2 * BLOCK, 3 * BLOCK)


def test_tied_weights_and_their_gradient_count_once_and_frozen_ones_are_parameters():
    model, x = nn.Sequential(square(), square(), square().requires_grad_(False)), batch()
    model[1].weight, model[1].bias = model[0].weight, model[0].bias
    model(x).sum().backward()
    at_peak = counted(lambda: model(x).sum().backward(), model, memory=True).memory.at_peak
    assert (at_peak.parameters, at_peak.gradients) == (2 * LAYER, LAYER + BATCH)


def test_autocasts_copies_are_their_modules_activations():
    model, x = nn.Sequential(square()), batch()
    with tch_flops.count(model, memory=True) as counter:
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(x).sum()
        loss.backward()
    # Backward needs the cast input and the cast weight, at two bytes an element.
    assert counter.report["0"].activation_bytes == 2 * (ROWS * WIDTH + WIDTH * WIDTH)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpointed_module_leaves_only_its_output(is_reentrant):
    model = Net(lambda net, x: net.b(checkpoint(net.a, x, use_reentrant=is_reentrant)), a=Block(), b=Block())
    report = counted(lambda: model(batch()).sum().backward(), model, memory=True)
    # The plain block keeps the results of `up`, of its own product and of `tanh`.
    assert [report[path].activation_bytes for path in ("a", "a.up", "b", "b.up")] == [BATCH, 0, 3 * BATCH, BATCH]


def test_activations_are_the_most_over_micro_batches():
    model = nn.Sequential(Block())

    def step():
        for rows in (1, 5, 2):
            model(torch.randn(rows * ROWS, WIDTH)).sum().backward()

    assert counted(step, model, memory=True)["0"].activation_bytes == 5 * 3 * BATCH


@pytest.mark.parametrize(
    ("make", "copies", "scalars"),
    [
        (lambda weights: torch.optim.SGD(weights, lr=0.1), 0, 0),
        (lambda weights: torch.optim.SGD(weights, lr=0.1, momentum=0.9), 1, 0),
        (lambda weights: torch.optim.Adam(weights, foreach=True), 2, 1),
        (lambda weights: torch.optim.ASGD(weights), 1, 3),
    ],
)
@pytest.mark.parametrize("earlier_steps", [0, 1])
def test_an_optimisers_state_is_known_also_in_the_step_that_makes_it(make, copies, scalars, earlier_steps):
    model = square()
    optimiser = make(model.parameters())

    def step():
        model(torch.ones(WIDTH)).sum().backward()
        optimiser.step()
        # The peak is here, when all state exists.
        torch.ones(100 * BLOCK)

    for _ in range(earlier_steps):
        step()
    at_peak = counted(step, model, memory=True).memory.at_peak
    # The weight and the bias each have their scalars, such as a step's number.
    state = copies * LAYER + 2 * scalars * FLOAT
    assert (at_peak.parameters, at_peak.gradients, at_peak.optimizer) == (LAYER, LAYER, state)


def test_state_that_an_optimiser_keeps_in_lists_is_its_own():
    model = square()
    optimiser = torch.optim.LBFGS(model.parameters(), lr=0.01, max_iter=4)
    x = torch.linspace(-1, 1, ROWS * WIDTH).view(ROWS, WIDTH)

    def closure():
        optimiser.zero_grad()
        loss = model(x).square().sum()
        loss.backward()
        return loss

    def step():
        optimiser.step(closure)
        torch.ones(100 * BLOCK)

    step()
    at_peak = counted(step, model, memory=True).memory.at_peak
    [state] = optimiser.state.values()
    tensors = [leaf for leaf in tree_leaves(state) if isinstance(leaf, torch.Tensor)]
    assert len(state["old_dirs"]) > 1
    assert at_peak.optimizer == sum(tensor.nbytes for tensor in tensors)


def test_each_device_is_listed_and_the_fullest_gives_the_figures():
    memory = memory_of(lambda: (block(), torch.empty(3 * BLOCK, dtype=torch.uint8, device="meta")))
    assert [(one.device, one.peak_bytes) for one in memory.devices] == [("meta", 3 * BLOCK), ("cpu", BLOCK)]
    assert memory.peak_bytes == 3 * BLOCK


def test_vmap_is_measured_on_the_tensors_that_really_exist():
    old = torch.ones(5, BLOCK)
    assert memory_of(lambda: torch.func.vmap(torch.sin)(old)).growth_bytes == 5 * BLOCK * FLOAT


def test_a_step_that_runs_out_of_memory_has_its_report_so_far():
    model = nn.Sequential(Block(), Net(lambda net, x: torch.empty(2**60, dtype=torch.uint8)))
    with pytest.raises(RuntimeError, match="allocate"), tch_flops.count(model, memory=True, time=True) as counter:
        model(batch())
    assert counter.report["0"].activation_bytes == 3 * BATCH
    assert counter.report.memory.peak_place.module == "0"


def test_measuring_keeps_no_tensor_alive():
    gc.disable()
    try:
        with tch_flops.count(memory=True, time=True):
            tensor = block() + 1
            reference, storage = weakref.ref(tensor), StorageWeakRef(tensor.untyped_storage())
            del tensor
            assert reference() is None and storage.expired()
    finally:
        gc.enable()


def test_what_was_not_asked_for_is_absent():
    report = counted(lambda: square()(batch()))
    assert (report.memory, report.wall_seconds, report[""].bytes_moved, report[""].activation_bytes) == (None,) * 4
    assert "seconds" not in report.to_json() and "bytes" not in report.to_json()


@pytest.mark.parametrize("when", ["first", "after forward", "never"])
def test_the_last_steps_gradients_take_memory_until_they_are_freed(when):
    model, x, large = square(), torch.ones(WIDTH), 100 * BLOCK
    model(x).sum().backward()

    def work():
        if when == "first":
            model.zero_grad()
        torch.ones(large, dtype=torch.uint8)
        if when == "after forward":
            model.zero_grad()

    memory = counted(work, model, memory=True).memory
    expected = {"first": (large - LAYER, large), "after forward": (large, large + LAYER), "never": (large, large)}
    assert (memory.growth_bytes, memory.peak_bytes) == expected[when]


def test_the_gradient_of_a_reentrant_checkpoints_input_is_a_temporary():
    def forward(net, x):
        return checkpoint(
            torch.sin, checkpoint(lambda x: x.sin().sin(), net.a(x), use_reentrant=True), use_reentrant=True
        )

    model, x = Net(forward, a=square()), torch.ones(1000, WIDTH)
    assert counted(lambda: model(x).sum().backward(), model, memory=True).memory.at_peak.gradients <= LAYER


def test_attention_on_meta_keeps_what_the_fused_kernel_does():
    def growth(device):
        layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0, batch_first=True, device=device)
        x = torch.ones(2, 256, 32, device=device)
        return memory_of(lambda: layer(x).sum().backward()).growth_bytes

    assert growth("meta") == pytest.approx(growth("cpu"), rel=0.05)


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_fake_tensors_give_the_real_growth_of_models_that_do_not_run_on_meta(name):
    def growth():
        model, inputs = hugging_face.build(name, width=128).train(), hugging_face.batch_for(name, 96)
        # With no mask, BERT reads its input's values to look for padding.
        inputs |= {"attention_mask": torch.ones(2, 96)} if name == "bert" else {}
        return counted(lambda: model(**inputs).loss.backward(), model, memory=True).memory.growth_bytes

    real = growth()
    with FakeTensorMode():
        assert growth() == pytest.approx(real, rel=0.05)


@needs_torch("2.15")
def test_measuring_keeps_no_storages_python_object_alive():
    """On torch 2.4 that object outlives the data, until the count next looks."""
    with tch_flops.count(memory=True):
        tensor = block() + 1
        reference = weakref.ref(tensor.untyped_storage())
        del tensor
        assert reference() is None
