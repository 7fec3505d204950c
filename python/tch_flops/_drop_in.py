"""`FlopCounterMode` and `ModuleTracker`, with PyTorch's signatures and results."""

import collections
import functools
import warnings
from collections.abc import Mapping
from types import TracebackType
from typing import Any

import torch
from torch.utils import flop_counter

from . import _formulas
from ._counter import Counter
from ._errors import Error
from ._formulas import Formula
from ._native import Count, OperatorCost, Report, Row
from ._torch import private

FlopCounts = dict[str, dict[Any, int]]


class _DropInCounter(Counter):
    """A counter that can be asked about itself while it runs."""

    _keeps_callers_apart = True

    def __init__(self, formulas: Mapping[Any, Formula], eager: bool = False) -> None:
        super().__init__(eager=eager)
        self.formulas = formulas

    def _all_formulas(self) -> Mapping[Any, Formula]:
        return self.formulas

    @property
    def is_running(self) -> bool:
        return self._undo is not None

    def report_so_far(self) -> Report | None:
        return self._count.report_so_far() if self._count is not None and self.is_running else self._report

    def running_modules(self, path: str | None = None) -> set[str]:
        """PyTorch's names for the modules that run at a row, or with no path on this thread now."""
        return {"Global", *(() if self._count is None else self._count.running_modules(path))}


class ModuleTracker:
    """Says which modules are running, in forward, backward and recompute.

    with ModuleTracker() as tracker:
        model(x).sum().backward()  # a hook may read `tracker.parents` and `tracker.is_bw`
    """

    def __init__(self) -> None:
        self._counter = _DropInCounter({})

    @property
    def parents(self) -> set[str]:
        """The modules that run on this thread, or whose gradient is being computed, and always "Global"."""
        return self._counter.running_modules() if self._counter.is_running else {"Global"}

    @property
    def is_bw(self) -> bool:
        """Whether this thread is inside a backward pass."""
        return bool(private("torch:_C._current_graph_task_id")() != -1)

    def __enter__(self) -> "ModuleTracker":
        self._counter.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._counter.__exit__(None, None, None)


class FlopCounterMode:
    """PyTorch's `FlopCounterMode`, with exact rows. Its figures are executed FLOPs, so recompute is in them.

    Args:
        mods: Not needed, and warns as in PyTorch.
        depth: How many levels the table shows.
        display: Whether to print the table at the end of the block.
        custom_mapping: Prices operators for this counter alone.
        skip_unsupported: Changes nothing, since no operator is refused.
        eager: Run compiled code eagerly inside the block. PyTorch's does so too.
    """

    def __init__(
        self,
        mods: torch.nn.Module | list[torch.nn.Module] | None = None,
        depth: int | None = 2,
        display: bool = True,
        custom_mapping: dict[Any, Any] | None = None,
        skip_unsupported: bool = False,
        *,
        eager: bool = False,
    ) -> None:
        if mods is not None:
            warnings.warn("mods argument is not needed anymore, you can stop passing it", stacklevel=2)
        self.depth, self.display, self.skip_unsupported = depth, display, skip_unsupported
        self._first_formulas = _formulas.with_registered(custom_mapping)
        self._counter = _DropInCounter(self._first_formulas, eager)
        self._flop_counts: FlopCounts = collections.defaultdict(lambda: collections.defaultdict(int))
        self._already_read: dict[tuple[str, Any], int] = {}
        self._has_unread_work = False

    @functools.cached_property
    def flop_registry(self) -> dict[Any, Formula]:
        """This counter's formulas. A change holds from the next block on, and a removed operator is free."""
        return dict(self._first_formulas)

    @functools.cached_property
    def mod_tracker(self) -> ModuleTracker:
        """Says which modules are running while this counter does."""
        tracker = ModuleTracker()
        tracker._counter = self._counter
        return tracker

    @property
    def report(self) -> Report:
        """The last block's report, which keeps forward, backward and recompute apart."""
        return Count.with_callers_joined(self._counter.report)

    @property
    def flop_counts(self) -> FlopCounts:
        """FLOPs by module and by operator. "Global" has them all. Each read brings it up to date."""
        if self._has_unread_work:
            self._has_unread_work = self._counter.is_running
            # Only what is new is added, so that a `clear()` of the user's holds.
            for key, flops in (so_far := self._read_counts()).items():
                if flops != self._already_read.get(key):
                    module, operator = key
                    self._flop_counts[module][operator] += flops - self._already_read.get(key, 0)
            self._already_read = so_far
        return self._flop_counts

    def get_total_flops(self) -> int:
        return sum(self.flop_counts.get("Global", {}).values())

    def get_flop_counts(self) -> FlopCounts:
        return {module: dict(by_operator) for module, by_operator in self.flop_counts.items()}

    def get_unsupported_ops(self) -> collections.Counter[str]:
        """How often each heavy operator with no formula ran."""
        report, calls = self._counter.report_so_far(), collections.Counter[str]()
        for entry in [] if report is None else report.uncounted:
            calls[entry.operator] += entry.calls
        for cost in [] if report is None else report.optimizer_operators:
            if cost.flops is None:
                calls[cost.operator] += cost.calls
        return calls

    def get_table(self, depth: int | None = None) -> str:
        """PyTorch's table, which PyTorch lays out."""
        theirs = flop_counter.FlopCounterMode(depth=self.depth, display=False)  # type: ignore[arg-type]
        theirs.flop_counts.update(self.get_flop_counts())
        return str(theirs.get_table(depth))

    def __enter__(self) -> "FlopCounterMode":
        if "flop_registry" in vars(self):
            removed = filter(_formulas.is_operator, self._first_formulas.keys() - self.flop_registry.keys())
            self._counter.formulas = dict.fromkeys(removed, _costs_nothing) | self.flop_registry
        self._counter.__enter__()
        self._flop_counts.clear()
        self._already_read, self._has_unread_work = {}, True
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None = None,
        exception: BaseException | None = None,
        traceback: TracebackType | None = None,
    ) -> None:
        try:
            self._counter.__exit__(kind, exception, traceback)
        except Error as error:
            error.report = error.report and Count.with_callers_joined(error.report)
            raise
        if self.display:
            print("\n".join([self.get_table(self.depth), *self._caveats()]))

    def _caveats(self) -> list[str]:
        """PyTorch's table has no place for what may be missing from it."""
        uncounted = ", ".join(self.get_unsupported_ops())
        return [*map(str, self.report.problems), *([f"not counted: {uncounted}"] if uncounted else [])]

    def _read_counts(self) -> dict[tuple[str, Any], int]:
        counts: dict[tuple[str, Any], int] = collections.defaultdict(int)
        targets = {_formulas.name_of(target): target for target in _formulas.needed(self._counter.formulas)}
        report = self._counter.report_so_far()
        work = [(row.path, cost.operator, cost.flops.executed) for row, cost in _in_running_order(report)]
        # PyTorch's totals have the optimiser's products in them.
        of_optimizer = [] if report is None else report.optimizer_operators
        work += [("", cost.operator, cost.flops) for cost in of_optimizer if cost.flops is not None]
        for path, name, flops in work:
            operator = targets[name] if name in targets else _operator_named(name)
            for module in self._counter.running_modules(path):
                counts[module, operator] += flops
        return counts


def _costs_nothing(*_arguments: object, **_keywords: object) -> int:
    return 0


def _in_running_order(report: Report | None) -> list[tuple[Row, OperatorCost]]:
    """PyTorch lists operators as they first ran: forward goes down the rows, and backward up again."""
    costs = [(row, cost) for row in report or [] for cost in row.operators]
    forward = [(row, cost) for row, cost in costs if cost.flops.forward]
    return forward + [(row, cost) for row, cost in reversed(costs) if not cost.flops.forward]


def _operator_named(name: str) -> Any:
    """Work from `add_flops` is no operator, and keeps its name."""
    namespace, _, operator = name.partition("::")
    return getattr(getattr(torch.ops, namespace), operator, name) if operator else name
