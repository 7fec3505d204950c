"""Recognises the steps of `torch.optim`'s optimisers, and of their subclasses.

torch runs each step inside a profiler's range. That ends also when the step raises, which no hook would hear of, and
compiled code does not depend on it, as it does on the list of hooks.
"""

import functools
import sys
import weakref
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from . import _native
from ._replace import Replacement
from ._torch import private

_RANGE_PREFIX = "Optimizer.step#"
_MODULE_OF_THE_WRAPPER = "torch.optim.optimizer"
_NO_CLOSURES = (torch.nn.Module, type)
"""Some optimisers are given the model itself, and read its attributes."""

_open_steps: dict[int, RemovableHandle | None] = {}
"""By the address of its range, each with the hook that wraps its closure."""

stepped: dict[int, weakref.ref[torch.optim.Optimizer]] = {}
"""Those that have taken a step since the first of the running counts began, by their addresses."""


def replacements() -> list[Replacement]:
    private("torch.optim:Optimizer.profile_hook_step")
    profiler_range = private("torch.autograd.profiler:record_function")
    return [Replacement(profiler_range, "__enter__", _begins_step), Replacement(profiler_range, "__exit__", _ends_step)]


def _begins_step(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def enter(profiler_range: Any) -> Any:
        entered = original(profiler_range)
        if profiler_range.name.startswith(_RANGE_PREFIX) and _native.is_observing():
            _open_steps[id(profiler_range)] = _note_step(sys._getframe(1))
            _native.begin_optimizer_step(id(profiler_range))
        return entered

    return enter


def _ends_step(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def leave(profiler_range: Any, *exception: Any) -> Any:
        if id(profiler_range) in _open_steps:
            _native.end_step_part(id(profiler_range))
            if hook := _open_steps.pop(id(profiler_range)):
                hook.remove()
        return original(profiler_range, *exception)

    return leave


def _note_step(frame: FrameType | None) -> RemovableHandle | None:
    """`frame` is at or inside torch's `step`.

    A closure runs the model, as for L-BFGS and in Lightning. If the step has one, this gives the hook that wraps it.
    """
    while frame is not None and frame.f_globals.get("__name__") != _MODULE_OF_THE_WRAPPER:
        frame = frame.f_back
    variables: Mapping[str, Any] = {} if frame is None else frame.f_locals
    if not variables.get("args"):
        return None
    optimizer, *given = variables["args"]
    given += variables.get("kwargs", {}).values()
    stepped[id(optimizer)] = weakref.ref(optimizer)
    has_closure = given and any(map(_is_closure, given))
    return optimizer.register_step_pre_hook(_with_closures_as_model) if has_closure else None


def _is_closure(argument: object) -> bool:
    return callable(argument) and not isinstance(argument, _NO_CLOSURES)


def _with_closures_as_model(_optimizer: object, arguments: Any, keywords: Any) -> tuple[Any, Any]:
    def wrapped(argument: Any) -> Any:
        return functools.partial(_native.call_as_model, argument) if _is_closure(argument) else argument

    return (arguments[0], *map(wrapped, arguments[1:])), {name: wrapped(value) for name, value in keywords.items()}
