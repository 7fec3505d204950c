"""What measuring memory needs from Python: which storages are what, and their sizes before a resize."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from . import _native, _optimizers
from ._native import Replacements
from ._replace import Replacement, Shared
from ._torch import private

NORM_WITH_STATISTICS = private("torch.nn.modules.batchnorm:_NormBase")
"""The base of the modules whose buffers a plan's recompute leaves as they were."""

STATELESS_MODULES = frozenset(
    getattr(torch.nn, name)
    for name in "Linear Embedding LayerNorm RMSNorm GroupNorm Conv1d Conv2d Dropout Identity ReLU GELU SiLU".split()
)
"""The most frequent of the classes whose calls change no object. A count need not look."""

UNREAD_ATTRIBUTES = frozenset(
    ["_parameters", "_modules", *(name for name in vars(torch.nn.Module()) if "_hook" in name)]
)
"""A call may change these and still be checkpointed. Hooks are no state, and sharded training swaps parameters."""

_LOCAL = "_local_tensor"
"""A DTensor's attribute for this rank's part."""


def storages_of(tensors: Iterable[torch.Tensor]) -> list[int]:
    """Their addresses."""
    addresses = []
    for tensor in tensors:
        try:
            addresses.append(getattr(tensor, _LOCAL, tensor).untyped_storage()._cdata)
        except (RuntimeError, ValueError):
            # A sparse or a lazy tensor has no storage.
            continue
    return addresses


def optimizer_state() -> list[int]:
    optimizers = [one for reference in list(_optimizers.stepped.values()) if (one := reference()) is not None]
    states = [state for optimizer in optimizers for state in optimizer.state.values()]
    return _native.storages_in(states) if states else []


def show_gradients(parameters: Iterable[torch.Tensor]) -> None:
    """The last step's gradients take memory until `zero_grad`, which frees them with no operator."""
    gradients = [getattr(grad, _LOCAL, grad) for one in parameters if one.is_leaf and (grad := one.grad) is not None]
    if gradients:
        torch.ops.tch_flops.gradients_at_start.default(gradients)


def _shown_first(original: Callable[..., Any]) -> Callable[..., Any]:
    """FSDP resizes storages with no operator. A count must meet one before that, to know its size at the start."""

    def resize_(storage: torch.UntypedStorage, size: int) -> Any:
        if not torch.compiler.is_compiling() and _native.is_observing():
            torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        return original(storage, size)

    return resize_


_resizes = Replacements(Replacement(torch.UntypedStorage, "resize_", _shown_first))

RESIZES = Shared(lambda: _resizes)
