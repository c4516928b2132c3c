"""From a Script and the kinds of its arguments to a kernel of tile operations."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple, get_args, get_origin

from warploom.dtypes import DataType, PointerType, int64
from warploom.errors import CompileError, Span
from warploom.ir.builder import Builder
from warploom.ir.expr import Var, as_expr
from warploom.ir.kernel import Kernel
from warploom.lang.context import TRACING
from warploom.lang.interpreter import Interpreter
from warploom.lang.source import require_definition
from warploom.lang.values import Scalar
from warploom.lang.views import Pointer
from warploom.targets import Target

CONSTANT_TYPES = (int, float, bool, str)


class Scalars(NamedTuple):
    """A parameter declared `tuple[int32, ...]` or the like. Only its length is a constant."""

    dtype: DataType


def _kind(annotation: Any) -> Any:
    match get_args(annotation):
        case (DataType() as dtype, rest) if get_origin(annotation) is tuple and rest is ... and dtype.bits >= 8:
            return Scalars(dtype)
    return annotation


def _heading(function: Any) -> Span:
    return Span(function.__code__.co_filename, require_definition(function).lineno)


@cache
def parameter_types(function: Any) -> dict[str, Any]:
    """For each parameter after `self`: a DataType, a PointerType, `Scalars`, or the Python type of a constant."""
    try:
        annotations = inspect.get_annotations(function, eval_str=True)
    except (NameError, AttributeError) as error:
        raise CompileError(f"cannot read the annotations: {error}", _heading(function)) from error
    types = {name: _kind(annotations.get(name)) for name in list(inspect.signature(function).parameters)[1:]}
    for name, kind in types.items():
        scalar = isinstance(kind, DataType) and kind.bits >= 8
        if not (scalar or isinstance(kind, PointerType | Scalars) or kind in CONSTANT_TYPES):
            raise CompileError(
                f"parameter `{name}` needs a type: `int32` or the like for a run-time scalar, `~float16` for a tensor, "
                "or `int`, `float`, `bool` or `str` for a constant",
                _heading(function),
            )
    return types


def trace(function: Any, instance: Any, known: Sequence[Any], target: Target) -> Kernel:
    """`known` has a constant's value, a pointer's alignment in bytes, a tuple's length, and None for a scalar."""
    heading = _heading(function)
    kernel = Kernel(type(instance).__name__, target)
    arguments: list[Any] = []
    for (name, kind), fact in zip(parameter_types(function).items(), known, strict=True):
        if isinstance(kind, PointerType):
            arguments.append(Pointer(kernel.add_pointer(name, int64, fact), as_expr(0, int64), kind.element))
        elif isinstance(kind, DataType):
            kernel.scalars.append(Var(name, kind))
            arguments.append(Scalar(kernel.scalars[-1]))
        elif isinstance(kind, Scalars):
            items = [Var(f"{name}_{at}", kind.dtype) for at in range(fact)]
            kernel.scalars += items
            arguments.append(tuple(map(Scalar, items)))
        else:
            arguments.append(fact)

    builder = Builder(kernel)
    token = TRACING.set(builder)
    try:
        interpreter = Interpreter(builder, copy.copy(instance))
        body = interpreter.inlinable(function)
        assert body is not None
        by_name = dict(zip(body.signature.parameters, [interpreter.script, *arguments], strict=True))
        interpreter.inline(body, by_name, None)
    finally:
        TRACING.reset(token)
    if not kernel.grid or not kernel.warps:
        raise CompileError("a kernel must set `self.attrs.blocks` and `self.attrs.warps`", heading)
    return kernel
