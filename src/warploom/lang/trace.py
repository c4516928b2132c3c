"""From a Script and the kinds of its arguments to a kernel of tile operations."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

from warploom.dtypes import DataType, PointerType, int32, int64
from warploom.errors import CompileError
from warploom.ir.builder import Builder
from warploom.ir.expr import Expr, Var, as_expr
from warploom.ir.kernel import Kernel
from warploom.ir.memory import GlobalMemory
from warploom.lang.context import TRACING
from warploom.lang.interpreter import Interpreter
from warploom.lang.parameters import COMPACT, MAX_SIZE, Form, Maybe, Record, Scalars, heading, parameter_types
from warploom.lang.values import Scalar
from warploom.lang.views import GlobalTensor, Pointer
from warploom.targets import Target


def trace(
    function: Any, instance: Any, known: Sequence[Any], target: Target, stage_allowance: int | None = None
) -> Kernel:
    """`known` has a constant's value, a tensor's `Form`, a pointer's alignment in bytes, a tuple's length, None for a
    scalar, and a tuple of such for a NamedTuple."""
    kernel = Kernel(type(instance).__name__, target, stage_allowance=stage_allowance)
    parameters = zip(parameter_types(function).items(), known, strict=True)
    arguments = [_declare(kernel, name, kind, fact) for (name, kind), fact in parameters]

    builder = Builder(kernel)
    token = TRACING.set(builder)
    try:
        Interpreter(builder, copy.copy(instance)).run_kernel(function, arguments)
    finally:
        TRACING.reset(token)
    if not kernel.grid or not kernel.warps:
        raise CompileError("a kernel must set `self.attrs.blocks` and `self.attrs.warps`", heading(function))
    return kernel


def _declare(kernel: Kernel, name: str, kind: Any, fact: Any) -> Any:
    """Adds a parameter's scalars and pointers to the kernel, and returns what its name holds in the body."""
    match kind:
        case Maybe(given):
            return None if fact is None else _declare(kernel, name, given, fact)
        case Record(make, fields):
            parts = zip(fields.items(), fact, strict=True)
            return make(*(_declare(kernel, f"{name}.{field}", inner, part) for (field, inner), part in parts))
        case PointerType(element):
            return Pointer(kernel.add_pointer(name, int64, fact), as_expr(0, int64), element)
        case Scalars(dtype):
            return tuple(_declare(kernel, f"{name}_{at}", dtype, None) for at in range(fact))
        case DataType():
            kernel.scalars.append(Var(name, kind))
            return Scalar(kernel.scalars[-1])
    return _tensor(kernel, name, fact) if kind is GlobalTensor else kind(fact)


def _tensor(kernel: Kernel, name: str, form: Form) -> GlobalTensor:
    axes, size = range(form.rank), form.dtype.nbytes
    shape = [Var(f"{name}.shape[{axis}]", int32, (0 if form.empty else 1, MAX_SIZE)) for axis in axes]
    strides: list[Expr] = []
    kernel.scalars += shape
    for axis in axes:
        if axis == form.contiguous:
            shape[axis].divisor = max(1, form.row_alignment // size)
            strides.append(as_expr(1, int64))
        else:
            most = COMPACT - 1 if form.compact and axis >= form.rank - 2 else int64.limits[1]
            kernel.scalars.append(Var(f"{name}.strides[{axis}]", int64, (0, most), max(1, form.alignment // size)))
            strides.append(kernel.scalars[-1])
    pointer = kernel.add_pointer(name, int64, form.alignment)
    memory = GlobalMemory(pointer, as_expr(0, int64), form.dtype, tuple(shape), tuple(strides))
    return GlobalTensor(memory, (as_expr(0),) * form.rank, tuple(axes))
