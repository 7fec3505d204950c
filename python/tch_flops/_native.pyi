"""The Rust crates, as Python sees them. Names that `tch_flops` does not export are private."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar, final

import torch

from ._checkpoints import AppliedPlan

_T = TypeVar("_T")
_Location = tuple[str, int]
_Measure = Literal["flops", "time", "bytes_moved", "memory"]
_Phase = Literal["forward", "backward", "recompute"]
_Path = str | os.PathLike[str]

__version__: str

@final
class Flops:
    """FLOPs by phase, at 2 a multiply-add."""

    def __new__(cls, forward: int = 0, backward: int = 0, recompute: int = 0) -> Flops: ...
    @property
    def forward(self) -> int: ...
    @property
    def backward(self) -> int: ...
    @property
    def recompute(self) -> int:
        """Forward work that ran again: under checkpointing, and inside fused attention's backward."""
    @property
    def model(self) -> int:
        """Forward and backward. MFU counts these."""
    @property
    def executed(self) -> int:
        """All three phases. HFU and `FlopCounterMode` count these."""
    def __add__(self, other: Flops, /) -> Flops: ...
    def __radd__(self, forward: int, /) -> Flops: ...

@final
class Parameters:
    """Numbers of elements. A tied parameter counts once."""

    @property
    def trainable(self) -> int: ...
    @property
    def frozen(self) -> int: ...
    @property
    def total(self) -> int: ...

@final
class OperatorCost:
    """The calls of one operator, in one dtype and one row."""

    @property
    def operator(self) -> str: ...
    @property
    def dtype(self) -> str: ...
    @property
    def calls(self) -> int: ...
    @property
    def flops(self) -> Flops: ...

@final
class Uncounted:
    """The calls of a heavy operator that has no formula, in one row."""

    @property
    def operator(self) -> str: ...
    @property
    def module(self) -> str: ...
    @property
    def calls(self) -> int: ...

@final
class Problem:
    """Something that may make a figure wrong. Its message gives the fix."""

    @property
    def kind(self) -> str: ...
    @property
    def message(self) -> str: ...
    @property
    def location(self) -> str | None: ...

@final
class Seconds:
    """Time in operators, by phase."""

    @property
    def forward(self) -> float: ...
    @property
    def backward(self) -> float: ...
    @property
    def recompute(self) -> float: ...
    @property
    def optimizer(self) -> float: ...
    @property
    def total(self) -> float: ...

@final
class OptimizerCost:
    """What one operator cost in the optimiser's steps, in one dtype."""

    @property
    def operator(self) -> str: ...
    @property
    def dtype(self) -> str: ...
    @property
    def calls(self) -> int: ...
    @property
    def flops(self) -> int | None:
        """`None` for a heavy operator with no formula."""

@final
class MeasuredOperator:
    """The calls of one operator in one row, whether or not it has FLOPs."""

    @property
    def operator(self) -> str: ...
    @property
    def calls(self) -> int: ...
    @property
    def seconds(self) -> Seconds | None: ...
    @property
    def bytes_moved(self) -> int: ...

@final
class MemorySplit:
    """Bytes by their use. They sum to the peak."""

    @property
    def parameters(self) -> int: ...
    @property
    def gradients(self) -> int: ...
    @property
    def optimizer(self) -> int:
        """What is computed from gradients and kept for the next step."""
    @property
    def activations(self) -> int:
        """What forward or a recompute allocated, with autocast's copies of weights."""
    @property
    def other(self) -> int:
        """Inputs, buffers, and the temporaries of backward and of the optimiser."""

@final
class PeakPlace:
    """The operator whose result took memory to its peak."""

    @property
    def module(self) -> str: ...
    @property
    def phase(self) -> _Phase: ...
    @property
    def operator(self) -> str: ...

@final
class DeviceMemory:
    """One device's memory over a step."""

    @property
    def device(self) -> str: ...
    @property
    def growth_bytes(self) -> int:
        """The most by which live tensor bytes exceeded their level at the start."""
    @property
    def peak_bytes(self) -> int:
        """The growth, plus the tensors that existed at the start and that the step read or wrote."""
    @property
    def at_peak(self) -> MemorySplit: ...
    @property
    def peak_place(self) -> PeakPlace | None:
        """`None` if memory never grew."""
    @property
    def timeline(self) -> list[tuple[int, int, _Phase]]:
        """How many operators had run, the bytes then, and the phase. The peak is among these few hundred points."""

@final
class Memory:
    """The bytes of a step's tensors on its fullest device. A storage counts once, however many views it has."""

    @property
    def growth_bytes(self) -> int:
        """The most by which live tensor bytes exceeded their level at the start."""
    @property
    def peak_bytes(self) -> int:
        """The growth, plus the tensors that existed at the start and that the step read or wrote."""
    @property
    def at_peak(self) -> MemorySplit: ...
    @property
    def peak_place(self) -> PeakPlace | None:
        """`None` if memory never grew."""
    @property
    def devices(self) -> list[DeviceMemory]:
        """The fullest is first."""

@final
class Bound:
    """What bounds some operators on a device, and how near they come to its limits."""

    @property
    def kind(self) -> Literal["compute", "memory", "small operators"]: ...
    @property
    def ideal_seconds(self) -> float:
        """For each operator, the longer of its FLOPs at the peak and its bytes at the bandwidth, summed."""
    @property
    def efficiency(self) -> float:
        """Ideal time over measured time. It can pass 1 if the data stayed in a cache."""

@final
class Bottleneck:
    """One operator in one module, or in like modules together, where time could be won."""

    @property
    def module(self) -> str: ...
    @property
    def paths(self) -> list[str]:
        """The rows that it stands for."""
    @property
    def operator(self) -> str: ...
    @property
    def calls(self) -> int: ...
    @property
    def seconds(self) -> float: ...
    @property
    def seconds_to_win(self) -> float:
        """Measured less ideal time. With no peak it is the measured time."""
    @property
    def bound(self) -> Bound | None: ...

@final
class Row:
    """One module or scope. Its figures include its children's, unless they say otherwise."""

    @property
    def path(self) -> str:
        """Dotted. The root's is empty."""
    @property
    def name(self) -> str:
        """The last level of the path."""
    @property
    def depth(self) -> int: ...
    @property
    def flops(self) -> Flops: ...
    @property
    def own(self) -> Flops:
        """Without the children's."""
    @property
    def inferred(self) -> Flops:
        """The part whose place in this row is a guess."""
    @property
    def calls(self) -> int:
        """How often its forward ran, without recomputes."""
    @property
    def parameters(self) -> Parameters: ...
    @property
    def operators(self) -> list[OperatorCost]:
        """Its own work."""
    @property
    def seconds(self) -> Seconds | None:
        """The time in its operators, all of them. `None` unless time was measured."""
    @property
    def bytes_moved(self) -> int | None:
        """What its operators read and wrote. `None` unless time or memory was measured."""
    @property
    def flops_per_second(self) -> float | None: ...
    @property
    def bytes_per_second(self) -> float | None: ...
    @property
    def activation_bytes(self) -> int | None:
        """What its forward allocated that was alive when backward started: the most over micro-batches."""
    @property
    def measured_operators(self) -> list[MeasuredOperator]:
        """Every operator that it ran itself, if time or memory was measured."""

@final
class Change:
    """A row that differs between two reports. `None` is a side that lacks the row."""

    @property
    def path(self) -> str: ...
    @property
    def old(self) -> Flops | None: ...
    @property
    def new(self) -> Flops | None: ...

@final
class Diff:
    """What differs between two reports. It prints as a table."""

    @property
    def changes(self) -> list[Change]: ...
    @property
    def growth(self) -> float:
        """By how much the executed total grew, as a fraction."""
    @property
    def time_growth(self) -> float | None:
        """The same for time, if both reports have it."""
    @property
    def peak_memory_growth(self) -> float | None:
        """The same for peak memory, if both reports have it."""

@final
class Report:
    """What a count found. It prints as a table, gives a row by its path, and iterates over its rows."""

    @staticmethod
    def from_json(text: str) -> Report:
        """Reads what `to_json` wrote, in either language and in any release."""
    @staticmethod
    def merge(reports: Iterable[Report]) -> Report:
        """Adds reports up, row by row."""
    @property
    def total(self) -> Flops: ...
    @property
    def optimizer_flops(self) -> int:
        """The products of the optimiser's steps, such as Muon's. They are in no row, in no total and in no MFU."""
    @property
    def optimizer_operators(self) -> list[OptimizerCost]: ...
    @property
    def rows(self) -> list[Row]:
        """Each parent comes before its children."""
    @property
    def uncounted(self) -> list[Uncounted]: ...
    @property
    def problems(self) -> list[Problem]: ...
    @property
    def causal(self) -> Literal["full", "unmasked"]: ...
    @property
    def by_dtype(self) -> dict[str, Flops]: ...
    @property
    def wall_seconds(self) -> float | None:
        """From the start of the count until its devices had finished. `None` unless time was measured."""
    @property
    def seconds_outside_operators(self) -> float | None:
        """What the operators leave of that: data loading, the interpreter, autograd's engine, an idle GPU."""
    @property
    def memory(self) -> Memory | None:
        """`None` unless memory was measured."""
    @property
    def bottlenecks(self) -> list[Bottleneck]:
        """The few places where the most time could be won. Empty unless time was measured."""
    def with_peak(self, peak: Peak) -> Report:
        """The same report with a device's limits, by which it says what bounds each row."""
    def bound(self, path: str) -> Bound | None:
        """`None` unless the report has time, and a peak with a bandwidth."""
    def get(self, path: str) -> Row | None: ...
    def __getitem__(self, path: str, /) -> Row: ...
    def __contains__(self, path: str, /) -> bool: ...
    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[Row]: ...
    def table(
        self,
        depth: int | None = None,
        *,
        filter: str | None = None,
        operators: bool = False,
        sort_by: _Measure | None = None,
        view: Literal["overview", "flops", "time"] = "overview",
        fold: bool = True,
        idle_rows: bool = False,
        unit: Literal["flops", "multiply_adds"] = "flops",
        style: Literal["unicode", "ascii", "markdown"] = "unicode",
        width: int | None = None,
        color: bool = False,
    ) -> str:
        """The table, with options.

        Args:
            depth: How many levels to show.
            filter: Show only the paths that match, such as `*.self_attn`.
            operators: Show each row's operators.
            sort_by: Put first the sibling with the most of this.
            view: Show all that was measured, FLOPs alone, or time by phase with its rates.
            fold: Show alike siblings as one line.
            idle_rows: Show rows that never ran.
        """
    def to_json(self) -> str: ...
    def to_csv(self) -> str: ...
    def to_html(self) -> str:
        """A whole web page, which needs no network."""
    def to_flame_graph(self, measure: _Measure = "flops") -> str:
        """An SVG file's text."""
    def to_dict(self, depth: int = 1) -> dict[str, float]:
        """Flat keys and numbers, for an experiment tracker."""
    def to_depth(self, depth: int) -> Report:
        """The same totals, with deeper rows folded into their parents."""
    def diff(self, new: Report) -> Diff: ...
    def plan(self, memory: float | str) -> Plan:
        """Chooses the checkpoints that make the step fit in so many bytes, or in a size such as `"24GB"`.

        The count needs `memory=True`. The plan adds as little time as it can if time was measured, and else as few
        FLOPs. It is empty if the step fits already. If nothing fits, this raises `PlanError`.
        """

@final
class TradeOff:
    """One peak that checkpoints can reach, and what that costs."""

    @property
    def peak_bytes(self) -> int: ...
    @property
    def recompute_flops(self) -> int: ...
    @property
    def recompute_seconds(self) -> float | None: ...

@final
class Plan:
    """Which modules to checkpoint so that a step fits. It prints as a short table."""

    @staticmethod
    def from_json(text: str) -> Plan:
        """Reads what `to_json` or the `plan` command wrote."""
    @property
    def modules(self) -> list[str]:
        """Their names in `named_modules()`, in the order in which they run. None is inside another."""
    @property
    def peak_bytes(self) -> int:
        """The peak that the step will have, on the scale of `Memory.peak_bytes`."""
    @property
    def plain_peak_bytes(self) -> int:
        """The peak with no checkpoint."""
    @property
    def budget_bytes(self) -> int: ...
    @property
    def recompute_flops(self) -> int:
        """What the checkpoints add to the step's executed FLOPs."""
    @property
    def recompute_seconds(self) -> float | None:
        """What they add to its time, if time was measured."""
    @property
    def trade_off(self) -> list[TradeOff]:
        """What other budgets would cost, from the plain step down to the lowest peak."""
    @property
    def notes(self) -> list[str]:
        """What is worth knowing before the plan is used."""
    def kept_products(self, path: str) -> list[tuple[str, int]]:
        """The products whose results a module's checkpoint keeps, each for so many of its first calls."""
    def apply(self, model: torch.nn.Module) -> AppliedPlan:
        """Puts PyTorch's checkpoints on the model that was counted, or on another like it."""
    def to_json(self) -> str: ...
    def __contains__(self, path: str, /) -> bool: ...

@final
class Peak:
    """One device's peak FLOP/s for each dtype."""

    @staticmethod
    def given(rates: dict[str, float]) -> Peak:
        """Your own figures: `{"bf16": 312e12}`."""
    @staticmethod
    def of_device(name: str) -> Peak:
        """The data sheet's dense figures, for a name such as "H100 SXM" or what `nvidia-smi` prints."""
    @property
    def memory_bytes(self) -> int | None:
        """The size of the device's memory, if the peak is from `of_device`."""
    @staticmethod
    def measure(device: Any, dtypes: Sequence[str]) -> Peak:
        """Times large matmuls on a torch device, for about a second a dtype. On CUDA, fp32 brings tf32 with it."""
    def with_bandwidth(self, bytes_per_second: float) -> Peak:
        """The same peaks, with the bandwidth of the device's memory."""
    def measure_bandwidth(self, device: Any) -> Peak:
        """The same peaks, with the bandwidth that large copies on a torch device reach."""
    @property
    def bytes_per_second(self) -> float | None: ...
    def flops_per_second(self, dtype: str) -> float | None: ...
    def mfu(self, report: Report, seconds: float, devices: int = 1) -> float | None:
        """Ideal time over measured time. `None` if a dtype with work has no peak."""

@final
class Rates:
    """Throughput over one step or several."""

    @property
    def seconds_per_step(self) -> float: ...
    @property
    def flops_per_second(self) -> float:
        """Of forward and backward."""
    @property
    def executed_flops_per_second(self) -> float:
        """With recompute."""
    @property
    def tokens_per_second(self) -> float | None: ...
    @property
    def samples_per_second(self) -> float | None: ...
    @property
    def flops_per_token(self) -> float | None: ...
    @property
    def flops_per_sample(self) -> float | None: ...
    @property
    def mfu(self) -> float | None: ...
    @property
    def hfu(self) -> float | None: ...

@final
class Step:
    """One counted step of a `Meter`. It prints as one line."""

    @property
    def number(self) -> int: ...
    @property
    def rank(self) -> int: ...
    @property
    def devices(self) -> int:
        """How many it is measured against: the GPUs that ran its products, or else 1."""
    @property
    def seconds(self) -> float: ...
    @property
    def mfu(self) -> float | None: ...
    @property
    def hfu(self) -> float | None: ...
    @property
    def is_warmup(self) -> bool: ...
    @property
    def rates(self) -> Rates | None: ...
    @property
    def report(self) -> Report: ...
    def to_json(self) -> str:
        """Its line of a log."""
    def to_dict(self, depth: int = 0) -> dict[str, float]:
        """Flat keys and numbers, for an experiment tracker."""

@final
class RankSummary:
    """One rank's part of a job."""

    @property
    def rank(self) -> int: ...
    @property
    def steps(self) -> int: ...
    @property
    def warmup_steps(self) -> int: ...
    @property
    def rates(self) -> Rates | None: ...

@final
class Summary:
    """Joins the reports and logs of a job. It prints each rank's rates."""

    def __new__(cls, *files: _Path) -> Summary: ...
    def read(self, file: _Path) -> None: ...
    def add_report(self, report: Report) -> None: ...
    def add_step(self, step: Step) -> None: ...
    @property
    def report(self) -> Report:
        """All steps of all ranks, added up."""
    @property
    def ranks(self) -> list[RankSummary]: ...
    @property
    def slowest_rank(self) -> int | None: ...
    @property
    def rates(self) -> Rates | None: ...
    def to_json(self, depth: int | None = None) -> str: ...

@final
class Count:
    def __new__(
        cls,
        model: object,
        *,
        time: bool,
        memory: bool,
        formulas: Sequence[tuple[str, Callable[[], int], _Location]],
        causal: str,
        strict: bool,
        eager: bool,
        keeps_callers_apart: bool,
        at: _Location,
    ) -> Count: ...
    @property
    def is_running_on_this_thread(self) -> bool: ...
    @property
    def sees_this_thread(self) -> bool: ...
    def run_unseen(self, function: Callable[[], _T]) -> _T: ...
    def add_call(self, operator: str, dtype: str, price: Callable[[], int], at: _Location) -> None: ...
    def add_uncounted(self, operator: str) -> None: ...
    def set_model(self, model: object) -> None: ...
    def parameters(self) -> list[Any]: ...
    def name_storages(self, parameters: Sequence[int], optimizer_state: Sequence[int]) -> None: ...
    def finish(self) -> Report: ...
    def report_so_far(self) -> Report | None: ...
    @staticmethod
    def with_callers_joined(report: Report) -> Report: ...
    def running_modules(self, path: str | None = None) -> list[str]: ...

@final
class StartedStep: ...

@final
class StepRecorder:
    def __new__(
        cls,
        *,
        rank: tuple[int, int] | None,
        peak: Peak | None,
        every: int | None,
        only: int | None,
        warmup: int | None,
        window: int | None,
        first_step: int | None,
        log: _Path | None,
        log_depth: int | None,
        causal: str,
    ) -> StepRecorder: ...
    @property
    def rank(self) -> tuple[int, int]: ...
    @property
    def window(self) -> Rates | None: ...
    def start_step(self) -> StartedStep | None: ...
    def finish_step(
        self, started: StartedStep, report: Report, seconds: float, gpus: int, tokens: int | None, samples: int | None
    ) -> Step: ...

@final
class StepTimer:
    def start(self, count: Count, device: str) -> None: ...
    def stop(self) -> tuple[float, int]: ...

@final
class Patch:
    def __new__(cls, role: str, original: object, before_compiled_code: Callable[[], None] | None = None) -> Patch: ...
    def __call__(self, *arguments: Any, **keywords: Any) -> Any: ...

@final
class Replacements:
    def __new__(cls, *replacements: tuple[object, str, Callable[[Any], object]]) -> Replacements: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...

@final
class CompiledCallAttribute: ...

@final
class CounterOptions:
    @property
    def time(self) -> bool: ...
    @property
    def memory(self) -> bool: ...
    @property
    def causal(self) -> Literal["full", "unmasked"]: ...
    @property
    def strict(self) -> bool: ...

@final
class RunOptions:
    @property
    def step(self) -> int | None: ...
    @property
    def stop(self) -> bool: ...
    @property
    def counter(self) -> CounterOptions: ...
    @property
    def eager(self) -> bool: ...
    @property
    def json(self) -> str | None: ...
    @property
    def html(self) -> str | None: ...
    @property
    def depth(self) -> int | None: ...
    @property
    def is_module(self) -> bool: ...
    @property
    def command(self) -> list[str]: ...
    def print(self, report: Report) -> None: ...

@final
class InputOption:
    @property
    def name(self) -> str | None: ...
    @property
    def shape(self) -> list[int]: ...
    @property
    def dtype(self) -> str | None: ...

@final
class CountOptions:
    @property
    def model(self) -> Path: ...
    @property
    def inputs(self) -> list[InputOption]: ...
    @property
    def backward(self) -> bool: ...
    @property
    def optimizer(self) -> str | None: ...
    @property
    def dtype(self) -> str | None: ...
    @property
    def counter(self) -> CounterOptions: ...
    @property
    def dry_run(self) -> bool: ...
    @property
    def imports(self) -> list[str]: ...
    @property
    def trust_remote_code(self) -> bool: ...
    def print(self, report: Report, *, is_dry_run: bool) -> None: ...

@final
class Progress:
    def __new__(cls, message: str) -> Progress: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...

def read_command(words: Sequence[str]) -> RunOptions | CountOptions | int: ...
def short_dtype_name(name: str) -> str: ...
def as_printable(text: str) -> str: ...
def launched_rank() -> int: ...
def as_cut_off(report: Report, message: str) -> Report: ...
def add_flops(operator: str, dtype: str, flops: Flops, at: _Location) -> None: ...
def has_formula(name: str) -> bool: ...
def is_free(name: str) -> bool: ...
def begin_call(module: object, arguments: tuple[Any, ...], keywords: dict[str, Any], /) -> None: ...
def end_call(keywords: dict[str, Any], output: object, /) -> None: ...
def storages_in(objects: Sequence[object]) -> list[int]: ...
def first_parameter(module: object) -> Any: ...
def is_observing() -> bool: ...
def record_failure(message: str) -> None: ...
def note_compile() -> None: ...
def note_read_as_nan() -> None: ...
def note_autocast_on_meta() -> None: ...
def hide() -> None: ...
def reveal() -> None: ...
def open_scope(owner: int, name: str, at: _Location) -> None: ...
def close_scope(owner: int) -> None: ...
def begin_optimizer_step(owner: int) -> None: ...
def begin_exclusion(owner: int) -> None: ...
def end_step_part(owner: int) -> None: ...
def call_as_model(closure: Callable[..., _T], /, *arguments: Any, **keywords: Any) -> _T: ...
def observer_sources() -> list[tuple[str, str]]: ...
def load_observer(library: _Path) -> None: ...
