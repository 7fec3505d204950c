"""Opens a scope around each call of a module. Hooks would be slower, and would switch torch's fast paths off."""

import functools
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import CodeType, FunctionType
from typing import Any

import torch

from . import _native
from ._native import CompiledCallAttribute, Patch, Replacements
from ._replace import Replacement, between
from ._scoped_code import scoped_code
from ._torch import private, require_use


class _CodeSwap:
    """Gives a function other code, inside a `with` block."""

    def __init__(self, function: FunctionType, code: CodeType) -> None:
        self._function, self._original, self._code = function, function.__code__, code

    def is_for(self, function: object) -> bool:
        code = self._function.__code__
        return function is self._function and (code is self._original or code is self._code)

    def __enter__(self) -> None:
        self._function.__code__ = self._code

    def __exit__(self, *_: object) -> None:
        if self._function.__code__ is self._code:
            self._function.__code__ = self._original


class ModuleCalls:
    """It swaps the code of `_call_impl`, which is the quicker way, or else patches the class.

    The class is patched if another library has replaced `_call_impl`, and once the process has compiled: dynamo must
    never run the swapped code, and `Module.compile` goes around it.
    """

    def __init__(self) -> None:
        call: Callable[..., Any] = private("torch.nn:Module._call_impl")
        private("torch.nn:Module._compiled_call_impl")
        require_use("torch.nn:Module._wrapped_call_impl", "_call_impl", "`_call_impl`")
        code = scoped_code(call)
        self._code_swap = _CodeSwap(call, code) if code and isinstance(call, FunctionType) else None
        self._class_patches = Replacements(
            Replacement(torch.nn.Module, "_call_impl", functools.partial(Patch, "module_call")),
            Replacement(torch.nn.Module, "_compiled_call_impl", lambda _: CompiledCallAttribute()),
            # `Module.compile` keeps the `_call_impl` that it finds.
            Replacement(torch.nn.Module, "compile", functools.partial(between, self.pause, self.resume)),
        )
        # Its `patch` runs once, when the first compiler is set up. Unlike dynamo's caches, no reset makes it forget.
        self._patcher = private("torch._dynamo.eval_frame:TorchPatcher")
        private("torch._dynamo.eval_frame:TorchPatcher.patch.cache_parameters")
        self._lock = threading.Lock()
        self._applied: AbstractContextManager[None] | None = None
        self._is_wanted = self.has_compiled = False
        self._pauses = 0

    def __enter__(self) -> None:
        self.has_compiled = self.has_compiled or self._patcher.patch.cache_info().currsize > 0
        self._update(is_wanted=True)

    def __exit__(self, *_: object) -> None:
        self._update(is_wanted=False)

    def note_compiler(self) -> None:
        """A compiler is being set up, or what it has made is about to run."""
        if not self.has_compiled:
            self.has_compiled = True
            _native.note_compile()
            self._update()

    def pause(self) -> None:
        """A compiler must find torch as it is with no count, or what it makes would depend on the count."""
        self._update(pauses=1)

    def resume(self) -> None:
        self._update(pauses=-1)

    def _update(self, is_wanted: bool | None = None, pauses: int = 0) -> None:
        with self._lock:
            self._is_wanted = self._is_wanted if is_wanted is None else is_wanted
            self._pauses += pauses
            old, new = self._applied, self._way() if self._is_wanted and self._pauses == 0 else None
            if old is not None and new is not old:
                old.__exit__(None, None, None)
            if new is not None and new is not old:
                new.__enter__()
            self._applied = new

    def _way(self) -> AbstractContextManager[None]:
        if self._code_swap and not self.has_compiled and self._code_swap.is_for(torch.nn.Module._call_impl):
            return self._code_swap
        return self._class_patches
