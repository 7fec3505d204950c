import functools

import pytest
import torch
from command_line import command  # noqa: F401

from tch_flops import _patches

torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def nothing_compiled_before():
    """Counts see modules in another way once a process has compiled, so each test starts as a new process does."""
    module_calls = _patches._Patches()._module_calls
    patcher = torch._dynamo.eval_frame.TorchPatcher
    if patcher.patch.cache_info().currsize > 0:
        torch._dynamo.reset()
        patcher.patch = staticmethod(functools.cache(lambda: None))
    module_calls.has_compiled = False
