"""A kernel's parameters: what their annotations mean, and what is known of a tensor when compiling."""

from __future__ import annotations

import inspect
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from types import NoneType
from typing import Any, NamedTuple, get_args, get_origin, get_type_hints

from warploom.dtypes import DataType, PointerType
from warploom.errors import CompileError, Span
from warploom.ir.expr import Expr
from warploom.lang.source import require_definition
from warploom.lang.views import GlobalTensor

CONSTANT_TYPES = (int, float, bool, str)
MAX_SIZE = (1 << 31) - 1024  # of an axis, which rounded up to a tile is still an int32
COMPACT = 1 << 20  # with smaller strides, a tile lies within the reach of 32-bit offsets


class Scalars(NamedTuple):
    """A parameter declared `tuple[int32, ...]` or the like. Only its length is a constant."""

    dtype: DataType


class Maybe(NamedTuple):
    """A tensor or a NamedTuple that may be None."""

    kind: Any


class Record(NamedTuple):
    """A NamedTuple, each of whose fields is a parameter."""

    make: Any
    fields: dict[str, Any]


class Exact(float):
    """A constant as the key of a compiled kernel, under which -0.0 is not 0.0 and a NaN is itself."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, float) and self.hex() == other.hex()

    def __hash__(self) -> int:
        return hash(self.hex())


class Form(NamedTuple):
    """What a kernel is compiled for, of a tensor parameter. Its sizes and its other strides are run-time scalars."""

    dtype: DataType
    rank: int
    contiguous: int | None  # the axis of stride 1
    alignment: int  # up to 16 bytes that divide the address and the other strides
    row_alignment: int  # those that also divide the length of the contiguous axis
    compact: bool  # the last two strides are below COMPACT
    empty: bool


def form_of(dtype: DataType, shape: Sequence[Any], strides: Sequence[Any], address: int) -> tuple[Form, list[Any]]:
    """A tensor's form, and its scalars: the sizes, then the strides of all but the contiguous axis.

    A size or a stride may be an expression, and the form then holds for all its values.
    """
    used = [size not in (0, 1) for size in shape]  # other axes' strides never count, so they spoil no alignment
    units = [(used[axis], stride == 1, axis) for axis, stride in enumerate(strides) if stride == 1 or not used[axis]]
    contiguous = max(units)[2] if units and (max(units)[0] or max(units)[2] >= len(shape) - 2) else None
    steps = [stride if counts else 0 for stride, counts in zip(strides, used, strict=True)]
    compact = all((step.bounds[1] if isinstance(step, Expr) else step) < COMPACT for step in steps[-2:])
    alignment = row_alignment = dtype.nbytes
    if contiguous is not None:
        del steps[contiguous]
        *pitches, length = (n.multiple if isinstance(n, Expr) else n for n in (*steps, shape[contiguous]))
        alignment = math.gcd(16, address, math.gcd(*pitches) * dtype.nbytes)
        row_alignment = math.gcd(alignment, length * dtype.nbytes)
    return Form(dtype, len(shape), contiguous, alignment, row_alignment, compact, 0 in shape), [*shape, *steps]


def heading(function: Any) -> Span:
    function = inspect.unwrap(function)
    return Span(function.__code__.co_filename, require_definition(function).lineno)


@cache
def parameter_types(function: Any) -> dict[str, Any]:
    """For each parameter after `self`: `GlobalTensor`, a DataType, a PointerType, `Scalars`, `Maybe`, a `Record`, or
    the Python type of a constant."""
    function = inspect.unwrap(function)
    parameters = inspect.signature(function).parameters.values()
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
        raise CompileError(
            f"`{function.__qualname__}` must name each parameter. If it is a decorator's, use `functools.wraps`",
            heading(function),
        )
    try:
        annotations = inspect.get_annotations(function, eval_str=True)
        names = [parameter.name for parameter in parameters][1:]
        return {name: _kind(name, annotations.get(name), function) for name in names}
    except (NameError, AttributeError) as error:
        raise CompileError(f"cannot read the annotations: {error}", heading(function)) from error


def _kind(name: str, annotation: Any, function: Any) -> Any:
    match get_args(annotation):
        case (DataType() as dtype, rest) if get_origin(annotation) is tuple and rest is ... and dtype.bits >= 8:
            return Scalars(dtype)
        case (_, _) as options if NoneType in options:
            kind = _kind(name, options[options[0] is NoneType], function)
            if kind is GlobalTensor or isinstance(kind, Record):
                return Maybe(kind)
    if isinstance(annotation, type) and issubclass(annotation, tuple) and hasattr(annotation, "_fields"):
        home = getattr(sys.modules.get(annotation.__module__), "__dict__", {})
        hints = get_type_hints(annotation, function.__globals__, home)
        return Record(annotation, {f: _kind(f"{name}.{f}", hints.get(f), function) for f in annotation._fields})
    scalar = isinstance(annotation, DataType) and annotation.bits >= 8
    if scalar or isinstance(annotation, PointerType) or annotation in (GlobalTensor, *CONSTANT_TYPES):
        return annotation
    raise CompileError(
        f"parameter `{name}` needs a type: `wl.GlobalTensor` for a tensor, `wl.int32` or the like for a run-time "
        "scalar, `~wl.float16` for a pointer, `int`, `float`, `bool` or `str` for a constant, or a NamedTuple of these",
        heading(function),
    )


def leaves(types: Mapping[str, Any], known: Sequence[Any], prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Each parameter, or field of one, with its kind and what is known of it. A None is a constant of type NoneType."""
    for (name, kind), fact in zip(types.items(), known, strict=True):
        if isinstance(kind, Maybe):
            kind = NoneType if fact is None else kind.kind
        if isinstance(kind, Record):
            yield from leaves(kind.fields, fact, f"{prefix}{name}.")
        else:
            yield prefix + name, kind, fact
