"""Counted time over plain time in Python, on a Hugging Face Llama, with entering and leaving inside the timing."""

import functools
import random
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
import transformers
from reference import Work, seconds
from torch.distributed._tools.mem_tracker import MemTracker
from torch.utils import flop_counter

import tch_flops

Tool = Callable[[torch.nn.Module], AbstractContextManager[object]]

SIZES = [(32, 16), (256, 128)]
"""Width and tokens."""

SECONDS_PER_TARGET = 20
SECONDS_PER_PEER = 5

FRAMES_IN_A_BLOCK = 140
"""Of `call_at_depth`, in the 16 kB by which Python's stack grows."""


def memory_tracker(model: torch.nn.Module) -> AbstractContextManager[object]:
    tracker = MemTracker()
    tracker.track_external(model)
    return tracker


# Each of ours has a target for each size.
TOOLS: dict[str, tuple[Tool, list[float] | None]] = {
    "count": (tch_flops.count, [1.06, 1.02]),
    "our FlopCounterMode": (lambda _: tch_flops.FlopCounterMode(display=False), [1.06, 1.02]),
    "PyTorch's FlopCounterMode": (lambda _: flop_counter.FlopCounterMode(display=False), None),
    "time and memory": (lambda model: tch_flops.count(model, time=True, memory=True), [1.25, 1.05]),
    "torch.profiler with memory": (lambda _: torch.profiler.profile(profile_memory=True), None),
    "MemTracker": (memory_tracker, None),
}


def llama(width: int, tokens: int, has_mask: bool = False) -> tuple[torch.nn.Module, Work]:
    """Four layers, and a training step on two sequences. With no mask given, transformers builds one in Python."""
    sizes = dict(hidden_size=width, intermediate_size=4 * width, num_hidden_layers=4, num_attention_heads=4)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=256, use_cache=False))
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-4)
    inputs = torch.randint(256, (2, tokens))
    mask = torch.ones_like(inputs) if has_mask else None

    def step() -> None:
        optimiser.zero_grad()
        model(inputs, attention_mask=mask, labels=inputs).loss.backward()
        optimiser.step()

    return model, step


def call_at_depth(depth: int, measure: Callable[[], float]) -> float:
    return call_at_depth(depth - 1, measure) if depth else measure()


def overhead(tool: Tool, model: torch.nn.Module, step: Work, budget: float) -> float:
    """The median over pairs.

    Python maps its stack in blocks, and collects garbage every so many objects. At one depth and in a fixed order,
    either can fall on one side every time. So each pair has a depth and an order by chance.
    """

    def run_under(tool: Tool) -> None:
        with tool(model):
            step()

    plain, counted = functools.partial(run_under, nullcontext), functools.partial(run_under, tool)
    plain()
    counted()
    chance, ratios = random.Random(0), list[float]()
    end = time.perf_counter() + budget
    while len(ratios) < 5 or time.perf_counter() < end:
        depth, times = chance.randrange(FRAMES_IN_A_BLOCK), dict[Work, float]()
        for work in chance.sample([plain, counted], 2):
            times[work] = call_at_depth(depth, functools.partial(seconds, work))
        ratios.append(times[counted] / times[plain])
    return statistics.median(ratios)


def share_of_the_wall_in_rows() -> float:
    """On a step whose operators are large."""
    model, step = llama(width=512, tokens=512)
    step()
    with tch_flops.count(model, time=True) as counter:
        step()
    return 1 - (counter.report.seconds_outside_operators or 0) / (counter.report.wall_seconds or 1)


def main(wanted: list[str]) -> bool:
    """Times the tools with these names, or all. True if one has missed its target."""
    torch.set_num_threads(1)
    has_miss = False
    for index, (width, tokens) in enumerate(SIZES):
        model, step = llama(width, tokens)
        for name in wanted or TOOLS:
            tool, targets = TOOLS[name]
            figure = overhead(tool, model, step, SECONDS_PER_TARGET if targets else SECONDS_PER_PEER)
            is_miss = targets is not None and figure > targets[index]
            verdict = f"at most {targets[index]:<5} {'MISSED' if is_miss else 'ok'}" if targets else ""
            print(f"width {width:<4} {name:<32} {figure:>7.3f}  {verdict}", flush=True)
            has_miss |= is_miss
    model, step = llama(*SIZES[0], has_mask=True)
    for name in wanted or TOOLS:
        figure = overhead(TOOLS[name][0], model, step, SECONDS_PER_PEER)
        print(f"given mask {name:<32} {figure:>7.3f}", flush=True)
    share = share_of_the_wall_in_rows()
    print(f"width 512  share of the wall time in rows   {share:>7.3f}  from 0.8 to 1")
    return has_miss or not 0.8 <= share <= 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
