"""`count`, which puts a guard around a step."""

import weakref
from collections.abc import Mapping
from types import TracebackType
from typing import Any, Literal

import torch

from . import _dry_run, _fake, _formulas, _memory, _native, _outside_dispatcher
from ._build import load_observer
from ._errors import Error, UsageError
from ._formulas import Formula
from ._location import UNKNOWN, Location, shown, user_line
from ._native import Flops, Report
from ._patches import EAGER_STANCE, PATCHES
from ._replace import Shared

Causal = Literal["full", "unmasked"]


class Counter:
    """Counts all that its `with` block runs on this thread, and on autograd's threads for it. `count` makes one.

    It can be entered again, and each block gives a new report.
    """

    _keeps_callers_apart = False

    def __init__(
        self,
        model: torch.nn.Module | None = None,
        *,
        time: bool = False,
        memory: bool = False,
        strict: bool = False,
        causal: Causal = "full",
        eager: bool = False,
        formulas: Mapping[Any, Formula] | None = None,
    ) -> None:
        if model is not None and not isinstance(model, torch.nn.Module):
            raise UsageError(
                f"the model at {shown(user_line())} is a `{type(model).__name__}`; give a `torch.nn.Module`, or no "
                "model to have each outermost module under its class name"
            )
        for target in formulas or {}:
            _formulas.check_target(target)
        # A counter that is kept for its report must not keep the model's memory.
        self._model = None if model is None else weakref.ref(model)
        self._strict, self._causal, self._eager, self._formulas = strict, causal, eager, formulas
        self._time, self._memory = time, memory
        self._count: _native.Count | None = None
        self._started_at: Location = UNKNOWN
        self._undo: list[Shared] | None = None
        self._report: Report | None = None

    @property
    def report(self) -> Report:
        """What the last `with` block ran. If an exception ended the block, this is what ran until then."""
        if self._report is None:
            fact = "has not started" if self._undo is None else f"is still running (from {shown(self._started_at)})"
            raise UsageError(
                f"{shown(user_line())} reads the report of a count that {fact}; read it after the `with` block"
            )
        return self._report

    def __enter__(self) -> "Counter":
        if self._undo is not None:
            raise UsageError(
                f"{shown(user_line())} enters a counter that is running (from {shown(self._started_at)}); call "
                "`count` again for a second counter"
            )
        load_observer()
        self._started_at, self._report = user_line(), None
        formulas = _formulas.needed(self._all_formulas())
        changes = self._changes_to_torch(formulas)
        # `ExitStack` would be a tenth of what a small count costs.
        entered: list[Shared] = []
        try:
            for change in changes:
                change.__enter__()
                entered.append(change)
            self._count = self._start(formulas)
        except BaseException:
            _undo(entered)
            raise
        _outside_dispatcher.formulas_by_count[self._count], self._undo = formulas, entered
        if _dry_run.ON_META in entered:
            _dry_run.note_autocast_if_on()
        if self._memory:
            _memory.show_gradients(self._count.parameters())
        return self

    def __exit__(
        self, kind: type[BaseException] | None, exception: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._undo is None or self._count is None or not self._count.is_running_on_this_thread:
            raise UsageError(
                f"{shown(user_line())} ends a count that this thread has not started; enter and leave the `with` "
                "block on one thread"
            )
        entered, self._undo = self._undo, None
        try:
            if self._memory:
                self._count.name_storages(_memory.storages_of(self._count.parameters()), _memory.optimizer_state())
            self._report = self._count.finish()
        except Error as error:
            self._report = error.report
            # The block's own exception matters more.
            if exception is None:
                raise
        finally:
            del _outside_dispatcher.formulas_by_count[self._count]
            _undo(entered)

    def _set_model(self, model: torch.nn.Module) -> None:
        """For a running count that began before its model was made. It is too late once a module has run."""
        if self._count is not None:
            self._count.set_model(model)

    def _is_empty(self) -> bool:
        """Whether a running count has seen no module and no work yet."""
        report = None if self._count is None else self._count.report_so_far()
        return report is not None and not (report.total.executed or report.uncounted or any(row.path for row in report))

    def _all_formulas(self) -> Mapping[Any, Formula]:
        return _formulas.with_registered(self._formulas) if self._formulas else _formulas.registry()

    def _changes_to_torch(self, formulas: Mapping[Any, Formula]) -> list[Shared]:
        changes = [PATCHES]
        if formulas and any(map(_formulas.is_higher_order, formulas)):
            changes.append(_outside_dispatcher.HIGHER_ORDER_OPERATORS)
        changes += _dry_run.changes_for(None if self._model is None else self._model())
        if self._memory:
            changes.append(_memory.RESIZES)
        if self._eager:
            changes.append(EAGER_STANCE)
        return changes

    def _start(self, formulas: Mapping[Any, Formula]) -> _native.Count:
        prices = _formulas.prices(formulas) if formulas else []
        if prices:
            _fake.operators_with_formulas.update(name for name, _, _ in prices)
        model = None if self._model is None else self._model()
        return _native.Count(
            model,
            time=self._time,
            memory=self._memory,
            formulas=prices,
            causal=str(self._causal),
            strict=self._strict,
            eager=self._eager,
            keeps_callers_apart=self._keeps_callers_apart,
            at=self._started_at,
        )


def _undo(changes: list[Shared]) -> None:
    for change in reversed(changes):
        change.__exit__()


def count(
    model: torch.nn.Module | None = None,
    *,
    time: bool = False,
    memory: bool = False,
    strict: bool = False,
    causal: Causal = "full",
    eager: bool = False,
    formulas: Mapping[Any, Formula] | None = None,
) -> Counter:
    """Counts a `with` block. The counter's `report` then has a row for each module.

        with tch_flops.count(model) as counter:
            model(**batch).loss.backward()
        print(counter.report)

    Args:
        model: Rows get their paths from its `named_modules()`. With none, each outermost module stands under its
            class name.
        time: Also time every operator, so that rows have `seconds` and `bytes_moved`.
        memory: Also follow every tensor, so that rows have `activation_bytes` and the report has `memory`.
        strict: Raise `UncountedError` if heavy work has no formula, or if some may have been missed.
        causal: Charge causal attention in "full", or for its "unmasked" part alone.
        eager: Run compiled code eagerly inside the block, so that every module has its row.
        formulas: Prices operators for this counter alone. Each is written as for `register_flop_formula`.
    """
    return Counter(model, time=time, memory=memory, strict=strict, causal=causal, eager=eager, formulas=formulas)


def add_flops(name: str, flops: int | Flops, dtype: str = "fp32") -> None:
    """Charges work that went around torch, such as a kernel of your own, to the module that is running.

    A number goes to the phase that is running. In forward, a `Flops` can give the backward's share as well.
    """
    if not isinstance(flops, Flops):
        if isinstance(flops, str) or not 0 <= flops < 2**128:
            raise UsageError(f"{shown(user_line())} adds {flops!r} FLOPs; give a number from 0 to 2**128")
        flops = Flops(int(flops))
    _native.add_flops(name, dtype, flops, user_line())
