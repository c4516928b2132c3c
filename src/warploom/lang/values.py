"""Run-time scalars and register tiles, and their arithmetic, which means what it means in Python."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self, TypeAlias, TypeVar, overload

import numpy as np

from warploom import dtypes as t
from warploom.dtypes import DataType
from warploom.errors import CompileError
from warploom.ir import operators as op
from warploom.ir import tiles
from warploom.ir.core import If
from warploom.ir.expr import MAX_DEPTH, Const, Expr, Var, apply, as_expr, cast, const
from warploom.ir.operators import Operator
from warploom.ir.tiles import Tile
from warploom.lang.context import axis_of, builder, constant_int, data_type, emit, last_two_swapped
from warploom.lang.mistakes import refusal

MAX_TILE_ELEMENTS = 1 << 18  # the bytes in a multiprocessor's registers
MAX_PRIVATE_ARRAY = 256
MAX_EXPONENT = 64  # a constant power is multiplied out
_BITWISE = (op.AND, op.OR, op.XOR, op.NOT, op.SHL, op.SHR)
_REAL = (op.DIV, op.SQRT, op.RECIPROCAL, op.FMA, *op.TRANSCENDENTAL, *op.APPROXIMATE)


class _Binary(Protocol):
    """An operator's method, as type checkers see it: that of a tile gives a tile."""

    @overload
    def __get__(self, value: RegisterTensor, owner: type, /) -> Callable[[Any], RegisterTensor]: ...
    @overload
    def __get__(self, value: Any, owner: type, /) -> Callable[[Any], Any]: ...


def _binary(operator: Operator, reflected: bool = False) -> _Binary:
    return lambda self, other: operate(operator, *((other, self) if reflected else (self, other)))


class Value:
    """What scalars and tiles have in common."""

    expr: Expr
    widened_from: DataType | None = None
    __array_ufunc__ = None  # a NumPy number on the left defers to the operators below

    @property
    def dtype(self) -> DataType:
        return self.expr.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return ()

    def to(self, dtype: DataType) -> Self:
        """Converts the values. Floats round to nearest and saturate in 8 bits; to an integer they truncate."""
        return elementwise(lambda value: cast(value, data_type(dtype)), self)

    __add__, __radd__ = _binary(op.ADD), _binary(op.ADD, True)
    __sub__, __rsub__ = _binary(op.SUB), _binary(op.SUB, True)
    __mul__, __rmul__ = _binary(op.MUL), _binary(op.MUL, True)
    __truediv__, __rtruediv__ = _binary(op.DIV), _binary(op.DIV, True)
    __floordiv__, __rfloordiv__ = _binary(op.FLOOR_DIV), _binary(op.FLOOR_DIV, True)
    __mod__, __rmod__ = _binary(op.MOD), _binary(op.MOD, True)
    __and__, __rand__ = _binary(op.AND), _binary(op.AND, True)
    __or__, __ror__ = _binary(op.OR), _binary(op.OR, True)
    __xor__, __rxor__ = _binary(op.XOR), _binary(op.XOR, True)
    __lshift__, __rlshift__ = _binary(op.SHL), _binary(op.SHL, True)
    __rshift__, __rrshift__ = _binary(op.SHR), _binary(op.SHR, True)
    __lt__, __gt__ = _binary(op.LT), _binary(op.LT, True)
    __le__, __ge__ = _binary(op.LE), _binary(op.LE, True)

    def __eq__(self, other: object) -> Any:
        return operate(op.EQ, self, other)

    def __ne__(self, other: object) -> Any:
        return operate(op.NE, self, other)

    def __neg__(self) -> Self:
        return operate(op.NEG, self)

    def __pos__(self) -> Any:
        return self.to(self.dtype)

    def __invert__(self) -> Self:
        return operate(op.NOT, self)

    def __abs__(self) -> Self:
        return operate(op.ABS, self)

    def __round__(self) -> Any:
        return operate(op.ROUND, self).to(t.int32) if self.dtype.is_float else +self

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __pow__(self, power: Any) -> Any:
        if isinstance(power, int) and 0 <= power <= MAX_EXPONENT:
            return math.prod([self] * power)
        return _power(self, power)

    def __rpow__(self, base: Any) -> Any:
        return _power(base, self)

    def __bool__(self) -> bool:
        raise CompileError(f"{self!r} is not known when compiling, but a constant is needed here")

    def __float__(self) -> float:
        raise CompileError(f"this needs a Python number, not {self!r}: use `self.floor`, `self.exp` and the like")

    def __index__(self) -> int:
        raise CompileError(f"{self!r} cannot index a list or set a size: loop with `static_range` for a constant index")


class Scalar(Value):
    """A number that is known only when the kernel runs. All threads of a group agree on it."""

    def __init__(self, expr: Expr) -> None:
        self.expr = expr

    def __repr__(self) -> str:
        return f"a run-time {self.dtype}"


class RegisterTensor(Value):
    """A tile spread over the registers of a thread group."""

    expr: Tile

    def __init__(self, dtype: DataType, shape: Sequence[int]) -> None:
        self.expr = Tile(dtype, tuple(shape))
        if math.prod(shape) > MAX_TILE_ELEMENTS:
            raise CompileError(f"{self!r} is more than any GPU's registers hold: use a smaller tile")
        self.references = 0  # how many names and containers have been given it
        self.rebindable = False  # a name that is assigned under run-time control flow lives in it
        emit(tiles.NewTile, self.expr)

    def __repr__(self) -> str:
        return f"a {self.expr} register tile"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.expr.shape

    def assign(self, value: Operand) -> None:
        """Overwrites the tile with a value that broadcasts to it."""
        if common_shape(self, value) != self.shape:
            raise CompileError(f"cannot assign {value!r} to {self!r}: it must broadcast to that shape")
        emit(tiles.Compute, self.expr, coerce(value, self.dtype))

    def copy(self) -> RegisterTensor:
        """A tile that later writes to this one do not reach."""
        return made_from(elementwise(lambda value: value, self), self)

    def _derive(self, kind: type[tiles.Producer], shape: Sequence[int], *operands: Any) -> RegisterTensor:
        result = RegisterTensor(self.dtype, shape)
        emit(kind, result.expr, self.expr, *operands)
        return made_from(result, self)

    def permute(self, *order: int) -> RegisterTensor:
        """Axis `i` of the result is axis `order[i]` of this tile."""
        if sorted(order) != list(range(len(self.shape))):
            raise CompileError(f"{list(order)} is not an order of the axes of {self!r}")
        return self._derive(tiles.Permute, [self.shape[axis] for axis in order], order)

    def transpose(self) -> RegisterTensor:
        """Swaps the last two axes."""
        return self.permute(*last_two_swapped(len(self.shape)))

    def reshape(self, *shape: int) -> RegisterTensor:
        """The same elements in row-major order. One size may be -1, for what is left."""
        given = math.prod(constant_int(size, "a tile's size", 1) for size in shape if size != -1)
        sizes = tuple(math.prod(self.shape) // given if size == -1 else size for size in shape)
        if math.prod(sizes) != math.prod(self.shape):
            raise CompileError(f"cannot reshape {self!r} to {list(shape)}: the number of elements must not change")
        return self.copy() if sizes == self.shape else self._reshaped(sizes)

    def _reshaped(self, shape: tuple[int, ...]) -> RegisterTensor:
        return self if shape == self.shape else self._derive(tiles.Reshape, shape)

    def unsqueeze(self, dim: int) -> RegisterTensor:
        """Adds an axis of size 1."""
        axis = axis_of(dim, len(self.shape) + 1)
        return self.reshape(*self.shape[:axis], 1, *self.shape[axis:])

    def squeeze(self, dim: int) -> RegisterTensor:
        """Drops an axis of size 1."""
        axis = axis_of(dim, len(self.shape))
        if self.shape[axis] != 1:
            raise CompileError(f"cannot squeeze axis {dim} of {self!r}: its size is not 1")
        return self.reshape(*self.shape[:axis], *self.shape[axis + 1 :])

    def unbind(self, dim: int) -> tuple[RegisterTensor, ...]:
        """The tiles along an axis, in one layout. Where a warp's lanes hold different ones, they trade by shuffles."""
        axis = axis_of(dim, len(self.shape))
        whole = self._derive(tiles.Localize, self.shape, axis)
        return tuple(whole[(*[slice(None)] * axis, at)] for at in range(self.shape[axis]))

    def broadcast_to(self, *shape: int) -> RegisterTensor:
        """Repeats it along new leading axes, and along those of size 1."""
        result = RegisterTensor(self.dtype, [constant_int(size, "a tile's size", 1) for size in shape])
        result.assign(self)
        return made_from(result, self)

    def item(self) -> Scalar:
        """Its only element."""
        if math.prod(self.shape) != 1:
            raise CompileError(f"expected one element, but this is {self!r}: index it or reduce it")
        var = Var(self.expr.name or "item", self.dtype)
        emit(tiles.Item, var, self.expr)
        return made_from(Scalar(var), self)

    def tolist(self) -> list[Any]:
        """Its elements as scalars, in a list that nests once for each axis."""
        if math.prod(self.shape) > MAX_PRIVATE_ARRAY:
            raise CompileError(f"{self!r} is too large to unpack: the limit is {MAX_PRIVATE_ARRAY} elements")
        return [self[i] if len(self.shape) == 1 else self[i].tolist() for i in range(len(self))]

    def __len__(self) -> int:
        if not self.shape:
            raise CompileError(f"{self!r} has no axes: `.item()` gives its value")
        return self.shape[0]

    def __iter__(self) -> Any:
        return iter(self.tolist())

    def __getitem__(self, key: Any) -> Any:
        offsets, box, shape = self._select(key)
        part = made_from(RegisterTensor(self.dtype, box), self) if box != self.shape else self.copy()
        if box != self.shape:
            self._for_offsets(offsets, box, lambda at: emit(tiles.Slice, part.expr, self.expr, at))
        return part._reshaped(shape) if shape else part.item()

    def __setitem__(self, key: Any, value: Any) -> None:
        offsets, box, shape = self._select(key)
        part = RegisterTensor(self.dtype, shape)
        part.assign(value)
        part = part._reshaped(box)
        self._for_offsets(offsets, box, lambda at: emit(tiles.Insert, self.expr, part.expr, at))

    def _select(self, key: Any) -> tuple[list[Expr], tuple[int, ...], tuple[int, ...]]:
        """The offsets and sizes of the box that an index names, and its shape without the indexed axes."""
        offsets, shape = [], []
        box: list[int] = []
        for item in expand_key(key, len(self.shape)):
            if item is None:
                shape.append(1)
                continue
            start, size = resolve_index(item, self.shape[len(box)])
            shape += [] if size is None else [size]
            if size is None:
                self.expr.private_axes.add(len(box))
            offsets.append(start)
            box.append(size or 1)
        return offsets, tuple(box), tuple(shape)

    def _for_offsets(self, offsets: list[Expr], box: Sequence[int], action: Callable[[tuple[int, ...]], None]) -> None:
        """Registers have no run-time addresses, so a run-time offset becomes a branch for each value it can take."""
        choices = {
            axis: range(0, self.shape[axis] - box[axis] + 1, offset.multiple)
            for axis, offset in enumerate(offsets)
            if not isinstance(offset, Const)
        }
        if not choices:
            return action(tuple(offset.bounds[0] for offset in offsets))
        if math.prod(map(len, choices.values())) > MAX_PRIVATE_ARRAY:
            raise CompileError(
                f"a run-time index into {self!r} may take at most {MAX_PRIVATE_ARRAY} values: index shared memory"
            )
        axis = min(choices)
        for choice in choices[axis]:
            branch = If(offsets[axis].equals(choice), [])
            builder().emit(branch)
            with builder().into(branch.then):
                self._for_offsets([*offsets[:axis], as_expr(choice), *offsets[axis + 1 :]], box, action)


# For the signatures of a kernel's helpers: a constant, or a value that is known only when the kernel runs.
Int: TypeAlias = int | Scalar
Float: TypeAlias = float | Scalar
Bool: TypeAlias = bool | Scalar
Operand: TypeAlias = float | Scalar | RegisterTensor  # of element-wise arithmetic

# An element-wise call takes `Either[V]` and gives `V`: a tile if any operand is one, and otherwise a scalar.
V = TypeVar("V", Scalar, RegisterTensor)
Either: TypeAlias = float | Scalar | V


# ---- Indices


def expand_key(key: Any, rank: int) -> list[Any]:
    """An index with an entry for every axis."""
    items = list(key) if isinstance(key, tuple) else [key]
    missing = rank - sum(item is not None and item is not ... for item in items)
    if missing < 0:
        raise CompileError(f"too many indices for a tensor with {rank} axes")
    at = next((at for at, item in enumerate(items) if item is ...), len(items))
    return [*items[:at], *[slice(None)] * missing, *items[at + 1 :]]


def resolve_index(item: Any, extent: int) -> tuple[Expr, int | None]:
    """The start of an index or slice and, for a slice, its constant length."""
    if isinstance(item, slice):
        if item.step is not None:
            raise CompileError("a slice cannot have a step: reshape first")
        ends = [default if end is None else end for end, default in ((item.start, 0), (item.stop, extent))]
        start, stop = (index_expr(end + extent if isinstance(end, int) and end < 0 else end) for end in ends)
        if not isinstance(length := stop - start, Const) or length.value < 1:
            raise CompileError("a slice needs a constant, positive length, as in `[start : start + 64]`")
        size = length.value
    else:
        start, size = index_expr(item + extent if isinstance(item, int) and item < 0 else item), None
    inside = (start >= 0) & (start < extent - (size or 1) + 1)
    if isinstance(inside, Const) and not inside.value:
        what = f"index {item}" if size is None else f"a slice of {size} from {item.start or 0}"
        raise CompileError(f"{what} is outside an axis of size {extent}")
    builder().check(inside, f"index {{}} is outside an axis of size {extent}", start + (size or 1) - 1)
    return start, size


def index_expr(value: Any, wide: bool = False) -> Expr:
    """An integer as int32 or, if `wide` and it may need it, int64."""
    expr = to_expr(value.item() if isinstance(value, RegisterTensor) else value)
    if expr.dtype.is_float:
        raise CompileError(f"expected an integer, not {value!r}: use `//` to divide")
    return cast(expr, t.int64 if wide and expr.dtype in (t.int64, t.uint64, t.uint32) else t.int32)


# ---- Arithmetic


def _number(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if not isinstance(value, Value | int | float):
        raise refusal("expected a number or a register tile", value)
    return value


def fits(number: float, dtype: DataType) -> bool:
    """A float may be rounded, but not to an infinity, nor to a zero or a subnormal that is over an eighth off."""
    if not dtype.is_float:
        return dtype is not t.boolean and dtype.limits[0] <= number <= dtype.limits[1]
    with np.errstate(all="ignore"):
        return math.isnan(number) or math.isclose(dtype.numpy(float(number)), number, rel_tol=1 / 8)


def common_type(*values: Any) -> DataType:
    """A Python number takes the type of the run-time values beside it, if it is of their kind and fits."""
    numbers = [_number(value) for value in values]
    dtype = t.boolean
    for value in numbers:
        dtype = t.promote(dtype, value.dtype) if isinstance(value, Value) else dtype
    for value in numbers:
        if isinstance(value, Value | bool):
            continue
        if dtype.is_float or isinstance(value, float):
            choices = [dtype] * dtype.is_float + [t.float32, t.float64]
        else:
            choices = [dtype, *(wider for wider in (t.int32, t.int64, t.uint64) if wider.bits > dtype.bits)]
        if (fitting := next((choice for choice in choices if fits(value, choice)), None)) is None:
            raise CompileError(
                f"{value} does not fit {'64 bits' if dtype is t.boolean else dtype}: write it as a float"
            )
        dtype = fitting
    return dtype


def made_from(result: Any, *operands: Any) -> Any:
    """Notes the narrower float that `result` would be if no constant had widened it, or its operands."""
    types = [operand.widened_from or operand.dtype for operand in operands if isinstance(operand, Value)]
    narrow = functools.reduce(t.promote, types, t.boolean)
    if narrow.is_float and result.dtype.is_float and 16 <= narrow.bits < result.dtype.bits:
        result.widened_from = narrow
    return result


def wanted_as(dtype: DataType, value: Any) -> Any:
    """Where only that type will do, a value that a constant widened from it is rounded back."""
    return value.to(dtype) if isinstance(value, Value) and value.widened_from is dtype else value


def to_expr(value: Any, dtype: DataType | None = None) -> Expr:
    value, dtype = _number(value), dtype or common_type(value)
    return cast(value.expr, dtype) if isinstance(value, Value) else const(value, dtype)


def coerce(value: Any, dtype: DataType) -> Expr:
    """A value for a variable or tile of this type. It never drops a fraction silently."""
    found = common_type(value)
    if (found.is_float and not dtype.is_float) or (dtype is t.boolean and found is not t.boolean):
        raise CompileError(
            f"cannot store {value!r} where the type is {dtype}: convert it with `.to({dtype})`, "
            f"or declare the variable as `name: {found} = ...`"
        )
    return to_expr(value, dtype)


def common_shape(*values: Any) -> tuple[int, ...]:
    shapes = [value.shape for value in values if isinstance(value, Value)]
    try:
        return tuple(np.broadcast_shapes(*shapes))
    except ValueError:
        found = " and ".join(str(list(shape)) for shape in shapes if shape)
        raise CompileError(
            f"shapes {found} do not broadcast: from the last axis on, sizes must be equal or 1"
        ) from None


def elementwise(function: Callable[..., Expr], *values: Any) -> Any:
    """Applies a function of expressions to scalars and tiles."""
    value = function(*(to_expr(value) for value in values))
    if not any(isinstance(operand, RegisterTensor) for operand in values):
        return Scalar(value if value.depth < MAX_DEPTH else builder().let("value", value))
    result = RegisterTensor(value.dtype, common_shape(*values))
    emit(tiles.Compute, result.expr, value)
    return result


def operate(operator: Operator, *values: Any) -> Any:
    dtype = common_type(*values)
    if operator in _BITWISE and dtype.is_float:
        raise CompileError(f"bit operations need integers, not {dtype}: reinterpret the bits with `self.view`")
    if (operator in _REAL and not dtype.is_float) or (dtype.is_float and dtype.bits <= 8):
        dtype = t.float32
    elif operator in op.COMPARISONS and dtype.kind == "uint" and any(to_expr(v).bounds[0] < 0 for v in values):
        dtype = dtype if dtype is t.uint64 else t.int64  # so that -1 is less than every unsigned value
    elif dtype.bits == 4:
        dtype = t.int8 if dtype is t.int4 else t.uint8
    elif dtype is t.boolean and operator not in (op.AND, op.OR, op.XOR, op.NOT, op.EQ, op.NE):
        dtype = t.int32
    operands = [to_expr(value, dtype) for value in values]
    if dtype is t.float64 and operator in op.TRANSCENDENTAL and builder().target.vendor == "amd":
        raise CompileError(f"{builder().target} has no `{operator}` in float64: convert with `.to(wl.float32)`")
    if isinstance(last := values[-1], int) and not dtype.is_float:
        if operator in (op.FLOOR_DIV, op.MOD) and last == 0:
            raise CompileError("this divides by a constant 0: guard it with an `if`")
        if operator in (op.SHL, op.SHR) and not 0 <= last < max(32, dtype.bits):
            raise CompileError(f"cannot shift {dtype} by {last} bits: widen it first, with `.to(wl.int64)`")
    if operator in (op.ROUND, op.FLOOR) and not dtype.is_float:
        return +values[0]
    return made_from(elementwise(lambda *_: apply(operator, *operands), *values), *values)


def _power(base: Value | float, exponent: Value | float) -> Any:
    if not common_type(base, exponent).is_float:
        raise CompileError(
            f"an integer's exponent must be a constant from 0 to {MAX_EXPONENT}, not {exponent!r}: "
            "use `<<` for a power of 2, or `self.pow` for a float"
        )
    return operate(op.POW, base, exponent)


def in_float32(function: Callable[[Any], Any], x: Operand) -> Any:
    """A formula of several steps, rounded once to a 16-bit float if that is what `x` is."""
    dtype = common_type(x)
    wide = t.float64 if dtype is t.float64 else t.float32
    result = function(x.to(wide) if isinstance(x, Value) and dtype is not wide else x)
    return result.to(dtype) if dtype in (t.float16, t.bfloat16) else made_from(result, x)


def select(condition: Any, then: Any, otherwise: Any) -> Any:
    if isinstance(then, tuple) and isinstance(otherwise, tuple):
        return tuple(select(condition, *pair) for pair in zip(then, otherwise, strict=True))
    dtype = common_type(then, otherwise)
    value = apply(op.SELECT, to_expr(condition, t.boolean), to_expr(then, dtype), to_expr(otherwise, dtype))
    return made_from(elementwise(lambda *_: value, condition, then, otherwise), then, otherwise)


def cdiv(a: Operand, b: Operand) -> Any:
    """`a / b` rounded up, for constants and run-time values alike."""
    if isinstance(a, Scalar) and (isinstance(b, int | Scalar) and to_expr(b).bounds[0] > 0):
        return (a - 1) // b + 1 if a.expr.bounds[0] > 0 else (a + (b - 1)) // b
    if isinstance(a, Value) or isinstance(b, Value):  # an unsigned value cannot be negated
        return a // b + (a % b != 0)
    return -(-a // b)
