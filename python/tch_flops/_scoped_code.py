"""A copy of the code of torch's `Module._call_impl`, which opens a scope around what the original does.

To give a function other code changes no class. A change to `nn.Module` makes Python forget all that it has learned of
every module's class, and from Python 3.13 a class that has changed 1,000 times stays slow.
"""

import ast
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType

from torch.nn.modules import module as torch_module

from . import _native

_PLACEHOLDER = "tch_flops._native"
"""A constant that is swapped for the module, since a global would have to be added to torch."""

_OUTPUT = "_tch_flops_output"

_AROUND_THE_BODY = f"""
{_OUTPUT} = None
_tch_flops_keywords = kwargs
try:
    {_PLACEHOLDER!r}.begin_call(self, args, kwargs)
finally:
    {_PLACEHOLDER!r}.end_call(_tch_flops_keywords, {_OUTPUT})
"""


def scoped_code(function: object) -> CodeType | None:
    """It has the original's lines, and adds no frame. `None` unless the function is as torch's source has it."""
    if not isinstance(function, FunctionType) or function.__code__.co_varnames[:3] != ("self", "args", "kwargs"):
        return None
    original = function.__code__
    try:
        source = ast.parse(inspect.getsource(torch_module))
    except OSError:
        return None
    if _compiled_like(original, source) != original:
        return None
    definitions = (node for node in ast.walk(source) if isinstance(node, ast.FunctionDef))
    _put_in_a_scope(next(node for node in definitions if node.lineno == original.co_firstlineno))
    code = _compiled_like(original, source)
    return code and code.replace(co_consts=tuple(_native if one == _PLACEHOLDER else one for one in code.co_consts))


def _compiled_like(original: CodeType, source: ast.Module) -> CodeType | None:
    """The code in `source` that has the original's name and first line."""
    codes = _with_inner_codes(compile(source, original.co_filename, "exec", dont_inherit=True))
    place = original.co_name, original.co_firstlineno
    return next((code for code in codes if (code.co_name, code.co_firstlineno) == place), None)


def _with_inner_codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner_codes(constant)


def _put_in_a_scope(definition: ast.FunctionDef) -> None:
    around = ast.parse(_AROUND_THE_BODY)
    for node in ast.walk(around):
        ast.copy_location(node, definition.body[0])
    for node in ast.walk(around):
        if isinstance(node, ast.Try):
            node.body += [_OutputKeeper().visit(statement) for statement in definition.body]
            break
    definition.body = around.body
    ast.fix_missing_locations(definition)


class _OutputKeeper(ast.NodeTransformer):
    """Keeps what the function returns, for the end of its scope."""

    def visit_Return(self, node: ast.Return) -> ast.Return:
        node.value = node.value and ast.NamedExpr(ast.Name(_OUTPUT, ast.Store()), node.value)
        return node

    def visit_FunctionDef(self, inner: ast.FunctionDef) -> ast.FunctionDef:
        return inner
