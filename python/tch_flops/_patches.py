"""What a count replaces in torch, to see modules, recomputes, optimisers and compiled code."""

import contextlib
import functools

import torch

from . import _fake, _native, _optimizers
from ._module_calls import ModuleCalls
from ._native import Patch, Replacements
from ._outside_dispatcher import triton_replacements
from ._replace import Replacement, Shared, between, preceded_by
from ._torch import private, require_use


class _Compiling:
    """A compiler runs operators of its own, to trace and to tune. No count sees those."""

    def __init__(self, module_calls: ModuleCalls) -> None:
        self._module_calls = module_calls
        self._is_hidden_by_compile: list[bool] = []

    def begin(self) -> None:
        _native.note_compile()
        self._module_calls.pause()
        self._is_hidden_by_compile.append(_native.is_observing())
        if self._is_hidden_by_compile[-1]:
            _native.hide()

    def end(self) -> None:
        # A compile on a thread with no count may have begun before any count did.
        if self._is_hidden_by_compile:
            if self._is_hidden_by_compile.pop():
                _native.reveal()
            self._module_calls.resume()

    def end_all(self) -> None:
        """Such a compile may also outlast the last count, and its end is then not heard of."""
        while self._is_hidden_by_compile:
            self.end()


def _checkpoints() -> list[Replacement]:
    private("torch.utils.checkpoint:_CheckpointFrame.__init__", ("self", "recompute_fn"))
    require_use("torch.utils.checkpoint:CheckpointFunction.backward", "run_function", "`ctx.run_function`")
    reentrant = private("torch.utils.checkpoint:CheckpointFunction")
    frame = private("torch.utils.checkpoint:_CheckpointFrame")
    return [
        Replacement(frame, "__init__", functools.partial(Patch, "checkpoint_frame")),
        Replacement(reentrant, "backward", lambda original: staticmethod(Patch("reentrant_backward", original))),
    ]


def _compilers(module_calls: ModuleCalls, compiling: _Compiling) -> list[Replacement]:
    # The handler's own lists of callbacks would not do, since `torch.compiler.reset` empties them.
    handler = private("torch._dynamo:callback_handler")
    private("torch._dynamo:callback_handler.run_start_callbacks")
    private("torch._dynamo:callback_handler.run_end_callbacks")
    eval_frame = private("torch._dynamo.eval_frame:")
    switch = "_maybe_set_eval_frame" if hasattr(eval_frame, "_maybe_set_eval_frame") else "set_eval_frame"
    private(f"torch._dynamo.eval_frame:{switch}")
    private("torch._dynamo.eval_frame:_optimize_catch_errors")
    # Strict export and `aot_compile` run no callbacks. They share this function, in the versions that have it.
    frames = private("torch._dynamo.convert_frame:")
    as_a_compile = functools.partial(between, compiling.begin, compiling.end)
    tracers = [Replacement(frames, "compile_frame", as_a_compile)] if hasattr(frames, "compile_frame") else []
    return [
        *tracers,
        Replacement(handler, "run_start_callbacks", functools.partial(preceded_by, compiling.begin)),
        Replacement(handler, "run_end_callbacks", functools.partial(preceded_by, compiling.end)),
        Replacement(eval_frame, "_optimize_catch_errors", functools.partial(preceded_by, module_calls.note_compiler)),
        Replacement(eval_frame, switch, lambda original: Patch("set_eval_frame", original, module_calls.note_compiler)),
    ]


@functools.cache
class _Patches:
    """This imports dynamo, which must come before any patch: dynamo keeps the `_call_impl` that its import finds."""

    def __init__(self) -> None:
        self._module_calls = ModuleCalls()
        self._compiling = _Compiling(self._module_calls)
        compilers = _compilers(self._module_calls, self._compiling)
        self._others = Replacements(
            *compilers, *_checkpoints(), *_optimizers.replacements(), *_fake.replacements(), *triton_replacements()
        )

    def __enter__(self) -> None:
        self._module_calls.__enter__()
        self._others.__enter__()

    def __exit__(self, *_: object) -> None:
        self._module_calls.__exit__()
        self._others.__exit__()
        self._compiling.end_all()
        _optimizers.stepped.clear()


def _compiled_code_runs_eagerly() -> contextlib.AbstractContextManager[object]:
    # Before torch 2.6 there are no stances, and the patch of `set_eval_frame` keeps dynamo off.
    set_stance = getattr(torch.compiler, "set_stance", None)
    return contextlib.nullcontext() if set_stance is None else set_stance("force_eager")


PATCHES = Shared(_Patches)
EAGER_STANCE = Shared(_compiled_code_runs_eagerly)
