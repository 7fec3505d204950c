"""Small models whose cost can be checked with a pencil."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from torch import nn

import tch_flops
from tch_flops import Flops

ROOT = Path(__file__).parents[2]
ROWS, WIDTH = 4, 8
PRODUCT = 2 * ROWS * WIDTH * WIDTH
"""One `square()` layer on one `batch()`."""

TRAINED = Flops(PRODUCT, 2 * PRODUCT)
RECOMPUTED = Flops(PRODUCT, 2 * PRODUCT, PRODUCT)

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def needs_torch(version):
    return pytest.mark.skipif(torch.__version__ < version, reason=f"needs torch {version}")


def square():
    return nn.Linear(WIDTH, WIDTH)


def batch(**options):
    return torch.randn(ROWS, WIDTH, requires_grad=True, **options)


def times(count, flops):
    return Flops(count * flops.forward, count * flops.backward, count * flops.recompute)


class Net(nn.Module):
    """Has the given children, and runs `forward(self, x)`."""

    def __init__(self, forward, **children):
        super().__init__()
        self._forward = forward
        for name, child in children.items():
            setattr(self, name, child)

    def forward(self, *inputs):
        return self._forward(self, *inputs)


class Block(nn.Module):
    """Two layers, and a product of its own between them. `tanh` comes last, so that a recompute runs them all."""

    def __init__(self):
        super().__init__()
        self.up, self.down = square(), square()
        self.mix = nn.Parameter(torch.randn(WIDTH, WIDTH))

    def forward(self, x):
        return self.down(self.up(x) @ self.mix).tanh()


def block_rows(path, flops):
    return {path: flops, f"{path}.up": flops, f"{path}.down": flops}


def own_flops(report):
    """The rows that have work of their own."""
    return {row.path: row.own for row in report if row.own.executed}


def counted(work, model=None, **options):
    with tch_flops.count(model, **options) as counter:
        work()
    return counter.report


def trained(model, x=None, **options):
    """The report of one forward and backward, which must have no caveat."""
    report = counted(lambda: model(batch() if x is None else x).sum().backward(), model, **options)
    assert (report.problems, report.uncounted) == ([], [])
    return report


def python(program, check=True, **variables):
    """Runs a program in a process of its own."""
    command = [sys.executable, "-c", textwrap.dedent(program)]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0 or not check, result.stderr
    return result


def next_line():
    """`file:line` of the line after the caller's."""
    frame = sys._getframe(1)
    return f"{frame.f_code.co_filename}:{frame.f_lineno + 1}"


def module_call():
    """A running count changes one or the other."""
    return torch.nn.Module._call_impl, torch.nn.Module._call_impl.__code__
