"""The builtins that compute on register tiles. Binary ones broadcast and take scalars; `out=` overwrites a tile."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeVar

from warploom import dtypes as t
from warploom.dtypes import DataType
from warploom.errors import CompileError
from warploom.ir import operators as op
from warploom.ir import tiles
from warploom.ir.expr import bitcast
from warploom.ir.operators import Operator
from warploom.lang.context import axis_of, constant_int, data_type, emit, expect
from warploom.lang.values import (
    Either,
    Operand,
    RegisterTensor,
    Scalar,
    V,
    Value,
    common_type,
    elementwise,
    in_float32,
    made_from,
    operate,
    select,
    to_expr,
)
from warploom.lang.views import GlobalTensor, SharedTensor
from warploom.layout.register import RegisterLayout
from warploom.layout.shared import SharedLayout

Out = RegisterTensor | None
Tensor = TypeVar("Tensor", RegisterTensor, SharedTensor, GlobalTensor)
Dims = int | Sequence[int] | None


def deliver(value: Any, out: Out) -> Any:
    if out is None or out is value:
        return value
    expect(out, RegisterTensor, "out").assign(value)
    return out


def coordinate(shape: Sequence[int], axis: int) -> RegisterTensor:
    """A tile of each element's own index along an axis."""
    tile = RegisterTensor(t.int32, shape)
    emit(tiles.Compute, tile.expr, tiles.Coordinate(axis, t.int32))
    return tile


def wide_type(dtype: DataType) -> DataType:
    """Narrow values are combined in 32 bits, and rounded once."""
    return dtype if dtype.bits >= 32 else t.float32 if dtype.is_float else t.int32


def reduce_tile(operator: Operator, x: RegisterTensor, *axes: int) -> RegisterTensor:
    result = RegisterTensor(x.dtype, [1 if axis in axes else size for axis, size in enumerate(x.shape)])
    emit(tiles.Reduce, result.expr, x.expr, operator)
    return made_from(result, x)


def _reduce(operator: Operator, x: RegisterTensor, dim: Dims, keepdim: bool, out: Out) -> Any:
    rank = len(expect(x, RegisterTensor, "x").shape)
    axes = {axis_of(d, rank) for d in (range(rank) if dim is None else dim if isinstance(dim, Sequence) else [dim])}
    wide = x if x.dtype.bits >= 32 else x.to(wide_type(x.dtype))
    result = reduce_tile(operator, wide, *axes)
    if wide is not x and (x.dtype.is_float or operator is not op.ADD):
        result = result.to(x.dtype)
    return deliver(result if keepdim else result.reshape(*(s for a, s in enumerate(x.shape) if a not in axes)), out)


def _approximate(operator: Operator, x: Operand) -> Any:
    if common_type(x) is t.float64:
        raise CompileError("the approximations are of float32: convert with `.to(wl.float32)`, or drop `approx`")
    return operate(operator, x)


class Approximations:
    """The hardware's own functions of float32, good to about 22 bits. All but `tanh` take subnormals for zero."""

    def exp2(self, x: Either[V], out: Out = None) -> V:
        """`2 ** x`."""
        return deliver(_approximate(op.APPROX_EXP2, x), out)

    def exp(self, x: Either[V], out: Out = None) -> V:
        """`exp2` after a multiplication, whose rounding adds an error that grows with `x`."""
        return deliver(in_float32(lambda wide: self.exp2(wide * math.log2(math.e)), x), out)

    def log2(self, x: Either[V], out: Out = None) -> V:
        """Between 0.5 and 2, its error is absolute and not relative."""
        return deliver(_approximate(op.APPROX_LOG2, x), out)

    def rcp(self, x: Either[V], out: Out = None) -> V:
        """`1 / x`."""
        return deliver(_approximate(op.APPROX_RCP, x), out)

    def rsqrt(self, x: Either[V], out: Out = None) -> V:
        """`1 / sqrt(x)`."""
        return deliver(_approximate(op.APPROX_RSQRT, x), out)

    def tanh(self, x: Either[V], out: Out = None) -> V:
        """NVIDIA promises 11 bits. AMD has no such instruction, and takes several, with an absolute error."""
        return deliver(_approximate(op.APPROX_TANH, x), out)

    def sin(self, x: Either[V], out: Out = None) -> V:
        """Of radians. Its error is absolute, and grows with `x` beyond a turn."""
        return deliver(_approximate(op.APPROX_SIN, x), out)

    def cos(self, x: Either[V], out: Out = None) -> V:
        """Of radians. Its error is absolute, and grows with `x` beyond a turn."""
        return deliver(_approximate(op.APPROX_COS, x), out)


class TileArithmetic:
    approx = Approximations()

    def arange(self, size: int) -> RegisterTensor:
        """The int32 tile 0, 1, ..., size - 1."""
        return coordinate([constant_int(size, "a tile's size", 1)], 0)

    def assign(self, dst: RegisterTensor, src: Operand) -> None:
        """Overwrites `dst` with a value that broadcasts to it."""
        deliver(src, dst)

    def cast(self, x: Either[V], dtype: DataType) -> V:
        """`x.to(dtype)`, for a Python number too."""
        converted: Any = x.to(dtype) if isinstance(x, Value) else Scalar(to_expr(x, data_type(dtype)))
        return converted

    def view(self, x: V, *, layout: RegisterLayout | None = None, dtype: DataType | None = None) -> V:
        """Reinterprets bits. Without `layout`, a type of another width changes the last axis, low bits first."""
        dtype = data_type(dtype or expect(x, Value, "x").dtype)
        if x.widened_from and x.widened_from.bits == dtype.bits:
            x = x.to(x.widened_from)
        if t.boolean in (dtype, x.dtype) or (64 in (dtype.bits, x.dtype.bits) and dtype.bits != x.dtype.bits):
            raise CompileError(f"cannot view {x.dtype} as {dtype}")
        if layout is None and dtype.bits == x.dtype.bits:
            return elementwise(lambda value: bitcast(value, dtype), x)
        if layout is not None:
            shape = expect(layout, RegisterLayout, "layout").shape
        elif expect(x, RegisterTensor, "x").shape and x.shape[-1] * x.dtype.bits % dtype.bits == 0:
            shape = (*x.shape[:-1], x.shape[-1] * x.dtype.bits // dtype.bits)
        else:
            raise CompileError(f"the last axis of {x!r} is not a whole number of {dtype} values")
        if math.prod(shape) * dtype.bits != math.prod(x.shape) * x.dtype.bits:
            raise CompileError(f"cannot view {x!r} as {dtype}{list(shape)}: the number of bits differs")
        result: Any = RegisterTensor(dtype, shape)
        result.expr.layout = layout
        emit(tiles.Reinterpret, result.expr, expect(x, RegisterTensor, "x").expr, layout is None)
        return result

    def annotate_layout(self, tensor: RegisterTensor | SharedTensor, layout: RegisterLayout | SharedLayout) -> None:
        """Pins a tile's layout, which is otherwise inferred."""
        if isinstance(tensor, SharedTensor):
            return tensor.lay_out(expect(layout, SharedLayout, "layout"))
        pinned = expect(layout, RegisterLayout, "layout")
        if pinned.shape != expect(tensor, RegisterTensor, "tensor").shape:
            raise CompileError(f"a layout of shape {list(pinned.shape)} does not fit {tensor!r}")
        tensor.expr.layout = pinned

    # ---- Axes. No data moves.

    def transpose(self, x: Tensor) -> Tensor:
        """Swaps the last two axes."""
        return x.transpose()

    def reshape(self, x: RegisterTensor, shape: Sequence[int]) -> RegisterTensor:
        """The same elements in row-major order. One size may be -1, for what is left."""
        return x.reshape(*shape)

    def squeeze(self, x: RegisterTensor, *, dim: int) -> RegisterTensor:
        """Drops an axis of size 1."""
        return x.squeeze(dim)

    def unsqueeze(self, x: RegisterTensor, *, dim: int) -> RegisterTensor:
        """Adds an axis of size 1."""
        return x.unsqueeze(dim)

    # ---- Element by element

    def add(self, lhs: Either[V], rhs: Either[V], out: Out = None) -> V:
        """`lhs + rhs`."""
        return deliver(lhs + rhs, out)

    def fma(self, a: Either[V], b: Either[V], c: Either[V], out: Out = None) -> V:
        """`a * b + c`, rounded once."""
        return deliver(operate(op.FMA, a, b, c), out)

    def maximum(self, lhs: Either[V], rhs: Either[V], out: Out = None) -> V:
        """The greater of each pair. It ignores a NaN."""
        return deliver(operate(op.MAX, lhs, rhs), out)

    def minimum(self, lhs: Either[V], rhs: Either[V], out: Out = None) -> V:
        """The lesser of each pair. It ignores a NaN."""
        return deliver(operate(op.MIN, lhs, rhs), out)

    def where(self, condition: Either[V], x: Either[V], y: Either[V], out: Out = None) -> V:
        """`x` where the condition holds, and elsewhere `y`."""
        return deliver(select(condition, x, y), out)

    def clip(self, x: Either[V], min: Either[V], max: Either[V], out: Out = None) -> V:
        """The nearest value from `min` to `max`. A NaN becomes `min`."""
        return self.minimum(self.maximum(x, min), max, out)

    def abs(self, x: Either[V], out: Out = None) -> V:
        """The absolute value."""
        return deliver(operate(op.ABS, x), out)

    def round(self, x: Either[V], out: Out = None) -> V:
        """To the nearest integer, ties to even."""
        return deliver(operate(op.ROUND, x), out)

    def floor(self, x: Either[V], out: Out = None) -> V:
        """Rounds down, and keeps the type."""
        return deliver(operate(op.FLOOR, x), out)

    def exp(self, x: Either[V], out: Out = None) -> V:
        """`e ** x`."""
        return deliver(operate(op.EXP, x), out)

    def exp2(self, x: Either[V], out: Out = None) -> V:
        """`2 ** x`."""
        return deliver(operate(op.EXP2, x), out)

    def log(self, x: Either[V], out: Out = None) -> V:
        """The natural logarithm."""
        return deliver(operate(op.LOG, x), out)

    def log2(self, x: Either[V], out: Out = None) -> V:
        """The logarithm to base 2."""
        return deliver(operate(op.LOG2, x), out)

    def pow(self, x: Either[V], y: Either[V], out: Out = None) -> V:
        """`x` to the power `y`, as a float. The special cases are C's: a negative `x` needs a whole `y`."""
        return deliver(operate(op.POW, x, y), out)

    def tanh(self, x: Either[V], out: Out = None) -> V:
        """The hyperbolic tangent."""
        return deliver(operate(op.TANH, x), out)

    def erf(self, x: Either[V], out: Out = None) -> V:
        """The error function."""
        return deliver(operate(op.ERF, x), out)

    def sigmoid(self, x: Either[V], out: Out = None) -> V:
        """`1 / (1 + exp(-x))`."""
        return deliver(in_float32(lambda wide: 1 / (1 + self.exp(-wide)), x), out)

    def sin(self, x: Either[V], out: Out = None) -> V:
        """Of radians, however many."""
        return deliver(operate(op.SIN, x), out)

    def cos(self, x: Either[V], out: Out = None) -> V:
        """Of radians, however many."""
        return deliver(operate(op.COS, x), out)

    def sqrt(self, x: Either[V], out: Out = None) -> V:
        """The square root, correctly rounded."""
        return deliver(operate(op.SQRT, x), out)

    def reciprocal(self, x: Either[V], out: Out = None) -> V:
        """`1 / x` in one instruction, to within a unit in the last place."""
        return deliver(operate(op.RECIPROCAL, x), out)

    def rsqrt(self, x: Either[V], out: Out = None) -> V:
        """`1 / sqrt(x)`."""
        return deliver(in_float32(lambda wide: 1 / self.sqrt(wide), x), out)

    def square(self, x: Either[V], out: Out = None) -> V:
        """`x * x`."""
        return deliver(x * x, out)

    # ---- Reductions, in a fixed order

    def sum(self, x: RegisterTensor, *, dim: Dims = None, keepdim: bool = False, out: Out = None) -> RegisterTensor:
        """Along one axis, several, or all. It adds in at least 32 bits, and sums of narrower integers are int32."""
        return _reduce(op.ADD, x, dim, keepdim, out)

    def cumsum(self, x: RegisterTensor, *, dim: int = -1, exclusive: bool = False, out: Out = None) -> RegisterTensor:
        """Running sums, of the type that `sum` gives. Each takes in its own element, unless `exclusive`."""
        wide = expect(x, RegisterTensor, "x").to(wide_type(x.dtype))
        before = RegisterTensor(wide.dtype, x.shape)
        emit(tiles.Scan, before.expr, wide.expr, axis_of(dim, len(x.shape)))
        result = before + (0 if exclusive else wide)  # a sum of nothing was -0.0
        return deliver(result.to(x.dtype) if x.dtype.is_float else result, out)

    def max(self, x: RegisterTensor, *, dim: Dims = None, keepdim: bool = False, out: Out = None) -> RegisterTensor:
        """The greatest element along one axis, several, or all. It ignores NaNs."""
        return _reduce(op.MAX, x, dim, keepdim, out)

    def min(self, x: RegisterTensor, *, dim: Dims = None, keepdim: bool = False, out: Out = None) -> RegisterTensor:
        """The least element along one axis, several, or all. It ignores NaNs."""
        return _reduce(op.MIN, x, dim, keepdim, out)

    def any(self, x: RegisterTensor, *, dim: Dims = None, keepdim: bool = False, out: Out = None) -> RegisterTensor:
        """Whether any element is not 0, along one axis, several, or all."""
        return _reduce(op.MAX, x.to(t.boolean), dim, keepdim, out)

    def all(self, x: RegisterTensor, *, dim: Dims = None, keepdim: bool = False, out: Out = None) -> RegisterTensor:
        """Whether no element is 0, along one axis, several, or all."""
        return _reduce(op.MIN, x.to(t.boolean), dim, keepdim, out)
