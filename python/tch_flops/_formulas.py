"""Formulas that are written in Python, as PyTorch's are. They live in PyTorch's own registry."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils import flop_counter

from . import _native
from ._errors import FormulaError, UsageError
from ._location import Location, definition_of, shown, user_line
from ._torch import private

Formula = Callable[..., Any]
"""Takes an operator's arguments, and its result as `out_val`."""

_has_built_in_formula = functools.cache(_native.has_formula)

_last_registry: dict[Any, Formula] = {}
"""A copy that counts share. To compare it with the registry is quicker than to make a new one."""

_last_needed: tuple[Mapping[Any, Formula], dict[Any, Formula]] = {}, {}
"""The last argument and result of `needed`, which most counts share."""


def register_flop_formula(targets: Any, get_raw: bool = False) -> Callable[[Formula], Formula]:
    """A decorator that prices an operator, or a list of them, in every count from now on.

        @register_flop_formula(torch.ops.mylib.matmul)
        def matmul_flops(a_shape, b_shape, *, out_shape):
            return 2 * math.prod(out_shape) * a_shape[-1]

    The formula gets shapes in place of tensors. With `get_raw` it gets the tensors, and the result as `out_val`.
    """

    def register(formula: Formula) -> Formula:
        for target in targets if isinstance(targets, list | tuple) else [targets]:
            check_target(target)
            if target in registry():
                raise FormulaError(
                    f"duplicate registrations for {target} ({shown(user_line())}); to replace a formula for one "
                    "count, pass it in `formulas` or `custom_mapping`"
                )
        return flop_counter.register_flop_formula(targets, get_raw=get_raw)(formula)

    return register


def check_target(target: object) -> None:
    if not (is_operator(target) or is_higher_order(target) or is_triton_kernel(target)):
        raise UsageError(
            "expected each target to be OpOverloadPacket (such as `torch.ops.mylib.foo`, with no `.default`), "
            f"JitFunction, or HigherOrderOperator, and the formula at {shown(user_line())} is for {target!r}"
        )


def is_operator(target: object) -> bool:
    return isinstance(target, private("torch._ops:OpOverloadPacket"))


def is_higher_order(target: object) -> bool:
    return isinstance(target, private("torch._ops:HigherOrderOperator"))


def is_triton_kernel(target: object) -> bool:
    return any(kind.__name__ == "JITFunction" for kind in type(target).__mro__)


def name_of(target: Any) -> str:
    """What a report calls it."""
    if is_operator(target):
        return str(target._qualified_op_name)
    return f"higher_order::{target.name()}" if is_higher_order(target) else f"triton::{target.__name__}"


def registry() -> dict[Any, Formula]:
    formulas: dict[Any, Formula] = private("torch.utils.flop_counter:flop_registry")
    return formulas


def with_registered(own: Mapping[Any, Formula] | None) -> Mapping[Any, Formula]:
    """The registry as it is now, and over it the formulas of one count. It never changes."""
    global _last_registry
    if _last_registry != registry():
        _last_registry = registry().copy()
    if not own:
        return _last_registry
    wrap = private("torch.utils.flop_counter:shape_wrapper")
    return _last_registry | {target: f if getattr(f, "_get_raw", False) else wrap(f) for target, f in own.items()}


def needed(formulas: Mapping[Any, Formula]) -> dict[Any, Formula]:
    """Leaves out PyTorch's own formulas for the work that the core prices."""
    global _last_needed
    given, result = _last_needed
    if formulas != given:
        result = {_whole(target): f for target, f in formulas.items() if _is_needed(_whole(target), f)}
        _last_needed = dict(formulas), result
    return result


def _whole(target: Any) -> Any:
    """torch 2.4 registers a formula under each overload of its operator."""
    return target.overloadpacket if isinstance(target, private("torch._ops:OpOverload")) else target


def _is_needed(target: Any, formula: Formula) -> bool:
    if getattr(formula, "__module__", None) != flop_counter.__name__:
        return True
    return is_operator(target) and not _has_built_in_formula(target._qualified_op_name)


def prices(formulas: Mapping[Any, Formula]) -> list[tuple[str, Callable[[], int], Location]]:
    """For each operator that has a formula: its name, what prices a call of it, and where the formula is."""
    return [
        (name_of(target), functools.partial(_price_reported_call, target, formula), definition_of(formula))
        for target, formula in formulas.items()
        if is_operator(target)
    ]


def _price_reported_call(operator: Any, formula: Formula) -> int:
    """Prices the call that the observer is reporting on this thread."""
    overload, values, results = torch.ops.tch_flops.reported_call()
    schema = getattr(operator, overload or "default")._schema
    given = [
        (parameter, _as_given(parameter, value)) for parameter, value in zip(schema.arguments, values, strict=True)
    ]
    # PyTorch passes no argument that has its default value, unless a later positional one needs its place.
    positional = [(parameter, value) for parameter, value in given if not parameter.kwarg_only]
    while positional and _is_default(*positional[-1]):
        positional.pop()
    keywords = {one.name: value for one, value in given if one.kwarg_only and not _is_default(one, value)}
    result = None if not results else results[0] if len(results) == 1 else tuple(results)
    return whole_flops(formula(*(value for _, value in positional), **keywords, out_val=result))


def whole_flops(figure: Any) -> int:
    if figure is None or figure < 0:
        raise ValueError(f"a formula must return a number of FLOPs, and this one returned {figure!r}")
    return int(figure)


def _is_default(parameter: Any, value: object) -> bool:
    is_comparable = isinstance(value, bool | int | float | str | list | None)
    has_tensors = isinstance(value, list) and any(isinstance(item, torch.Tensor) for item in value)
    return parameter.has_default_value() and is_comparable and not has_tensors and value == parameter.default_value


def _as_given(parameter: Any, value: Any) -> Any:
    """The dispatcher keeps a dtype as a number."""
    return _dtypes()[value] if value is not None and "ScalarType" in str(parameter.real_type) else value


@functools.cache
def _dtypes() -> dict[int, torch.dtype]:
    dtypes = (value for value in vars(torch).values() if isinstance(value, torch.dtype))
    return {torch.ops.aten.promote_types(dtype, dtype): dtype for dtype in dtypes}
