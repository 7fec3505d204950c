"""What a count changes in torch when its model is on meta or fake tensors, so that a training loop needs no edit."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from . import _logged_numbers, _native
from ._native import Replacements
from ._replace import Replacement, Shared
from ._torch import private

_READS = ("item", "tolist", "cpu", "__float__")
"""The methods of a tensor by which a loop logs its loss."""

_META = torch.device("meta")
_FAKE_MODE = private("torch:_C._TorchDispatchModeKey.FAKE")


def changes_for(model: torch.nn.Module | None) -> tuple[Shared, ...]:
    """Nothing for a real model. With no model, the modes that are on say what it will be."""
    weight = None if model is None else _native.first_parameter(model)
    if weight is None:
        is_fake, is_meta = torch._C._get_dispatch_mode(_FAKE_MODE) is not None, _is_meta_the_default()
    else:
        is_fake, is_meta = isinstance(weight, private("torch._subclasses.fake_tensor:FakeTensor")), weight.is_meta
    if is_fake:
        return (CUDA_AUTOCAST,)
    return (CUDA_AUTOCAST, ON_META) if is_meta else ()


def _is_meta_the_default() -> bool:
    size = torch._C._len_torch_function_stack()
    return size > 0 and any(getattr(torch._C._get_function_stack_at(at), "device", None) == _META for at in range(size))


def note_autocast_if_on() -> None:
    if torch._C._is_any_autocast_enabled():
        _native.note_autocast_on_meta()


def _noted(original: Callable[..., Any]) -> Callable[..., Any]:
    def enter(autocast: torch.autocast) -> Any:
        entered = original(autocast)
        note_autocast_if_on()
        return entered

    return enter


def _on_meta() -> Replacements:
    return Replacements(
        *(Replacement(torch.Tensor, name, _logged_numbers.reads_meta_as_nan) for name in _READS),
        Replacement(torch.Tensor, "__format__", _logged_numbers.formats_as_nan),
        Replacement(torch.autocast, "__enter__", _noted),
    )


def _cuda_autocast() -> contextlib.AbstractContextManager[object]:
    """torch switches CUDA's autocast off on a machine with no GPU, though tensors without values need none."""
    if torch.cuda.is_available():
        return contextlib.nullcontext()
    private("torch.cuda.amp.common:amp_definitely_not_available")
    return Replacements(
        Replacement(private("torch.cuda.amp.common:"), "amp_definitely_not_available", lambda _: lambda: False),
        Replacement(torch.cuda, "is_bf16_supported", lambda _: lambda *_arguments, **_keywords: True),
    )


ON_META = Shared(_on_meta)
CUDA_AUTOCAST = Shared(_cuda_autocast)
