"""Global and shared memory, and windows onto them."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

from warploom.dtypes import DataType, int32, int64
from warploom.errors import Span
from warploom.ir.core import Composite
from warploom.ir.expr import TRUE, Const, Expr, Var, as_expr, cast
from warploom.layout.register import NO_AXIS
from warploom.layout.shared import SharedLayout


@dataclass(frozen=True)
class GlobalMemory(Composite):
    """A strided tensor that starts `offset` bytes past a pointer parameter."""

    pointer: Var
    offset: Expr
    dtype: DataType
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]  # int64, in elements

    def distance(self, position: Sequence[Expr | int]) -> Expr:
        """Bytes from the first element to the one at `position`."""
        steps = (cast(as_expr(at), int64) * stride for at, stride in zip(position, self.strides, strict=True))
        return sum(steps, as_expr(0, int64)) * self.dtype.nbytes


@dataclass(eq=False)
class SharedMemory:
    """One allocation. Placement gives `base` its value."""

    dtype: DataType
    layout: SharedLayout
    span: Span | None
    name: str = ""
    alias_of: SharedMemory | None = None
    pinned: bool = field(init=False, default=False)  # the author chose its layout
    freed: bool = field(init=False, default=False)
    base: Var = field(init=False)
    start: int = field(init=False, default=0)

    def __post_init__(self) -> None:
        self.base = Var("shared", int32, (0, 1 << 18), self.layout.alignment)

    @property
    def root(self) -> SharedMemory:
        """The allocation whose bytes it uses."""
        return self if self.alias_of is None else self.alias_of.root

    @property
    def shape(self) -> tuple[Expr, ...]:
        return tuple(as_expr(size) for size in self.layout.shape)


@dataclass(eq=False)
class BarrierMemory(SharedMemory):
    counts: tuple[int, ...] = ()
    announced: bool = False  # the kernel announces transaction bytes itself, so its copies do not

    def __post_init__(self) -> None:
        self.base = Var("barriers", int32, (0, 1 << 18), 8)


@dataclass(frozen=True)
class BarrierRef(Composite):
    memory: BarrierMemory
    index: Expr
    rank: Expr | None = None  # of another block in the cluster

    @property
    def address(self) -> Expr:
        return self.memory.base + self.index * 8


@dataclass(frozen=True)
class Window(Composite):
    """A box of memory, seen as a tile: axis `d` of the tile runs along axis `axes[d]` of the memory.

    In global memory, `origin` and `where` may hold register tiles that broadcast to `shape`, and so differ from one
    element to the next. That is how rows or elements are gathered: their axes of the tile run along `NO_AXIS`.
    """

    memory: GlobalMemory | SharedMemory
    origin: tuple[Expr, ...]
    axes: tuple[int, ...]
    shape: tuple[int, ...]
    rank: Expr | None = None  # shared memory of another block in the cluster
    masked: bool = True  # global memory is read as 0, and not written, outside its shape
    where: Expr = TRUE  # and likewise where this is false

    @property
    def dtype(self) -> DataType:
        return self.memory.dtype

    def along_memory(self, position: Sequence[Expr | int]) -> list[Expr]:
        """A step in the tile as a step in the memory."""
        return [as_expr(position[self.axes.index(a)] if a in self.axes else 0) for a in range(len(self.origin))]

    def locate(self, position: Sequence[Expr | int]) -> list[Expr]:
        return [
            start + cast(step, start.dtype)
            for start, step in zip(self.origin, self.along_memory(position), strict=True)
        ]

    def part(self, position: Sequence[Expr | int], shape: Sequence[int]) -> Window:
        return replace(self, origin=tuple(self.locate(position)), shape=tuple(shape))

    def with_extent(self, axis: int, size: Expr) -> Window:
        """The same box, of global memory that ends at `size` along that axis."""
        assert isinstance(self.memory, GlobalMemory)
        shape = (*self.memory.shape[:axis], size, *self.memory.shape[axis + 1 :])
        return replace(self, memory=replace(self.memory, shape=shape))

    def permute(self, order: Sequence[int]) -> Window:
        return replace(self, axes=tuple(self.axes[d] for d in order), shape=tuple(self.shape[d] for d in order))

    def address(self, position: Sequence[Expr | int], step: Sequence[Expr | int] | None = None) -> Expr:
        """Bytes into shared memory, or past the pointer. A constant `step` stays a term of its own."""
        step = step or [0] * len(position)
        if isinstance(self.memory, SharedMemory):
            moved = [as_expr(at) + by for at, by in zip(position, step, strict=True)]
            return self.memory.base + self.memory.layout.offset(self.locate(moved))
        distances = (self.memory.distance(part) for part in (self.locate(position), self.along_memory(step)))
        return sum(distances, self.memory.offset)

    def contains(self, position: Sequence[Expr | int]) -> Expr:
        if isinstance(self.memory, SharedMemory) or not self.masked:
            return self.where
        tests: list[Expr] = []
        for at, size in zip(self.locate(position), self.memory.shape, strict=True):
            dtype = int64 if int64 in (at.dtype, size.dtype) else int32
            tests[:0] = [at >= 0, cast(at, dtype) < cast(size, dtype)]  # so that rows share the test of a column
        return reduce(operator.and_, tests, self.where)

    @property
    def contiguous_axis(self) -> int | None:
        """The tile axis along which elements are neighbours in memory."""
        if isinstance(self.memory, SharedMemory):
            unit = [stride == self.dtype.nbytes for stride in self.memory.layout.strides]
        else:
            unit = [stride == Const(1, int64) for stride in self.memory.strides]
        candidates = [d for d, axis in enumerate(self.axes) if axis != NO_AXIS and unit[axis]]
        return max(candidates, key=lambda d: self.shape[d], default=None)

    def vector_length(self, most_bytes: int = 16) -> int:
        """The most elements, from any multiple of that many along the contiguous axis, that one access can move."""
        tile_axis = self.contiguous_axis
        if tile_axis is None:
            return 1
        axis, size = self.axes[tile_axis], self.dtype.nbytes
        divisors = [self.shape[tile_axis] * size, self.origin[axis].multiple * size]
        if isinstance(self.memory, SharedMemory):
            strides = list(self.memory.layout.strides)
        else:
            strides = [stride.multiple * size for stride in self.memory.strides]
            divisors += [self.memory.pointer.multiple, self.memory.offset.multiple]
            divisors += [self.memory.shape[axis].multiple * size] * self.masked
        divisors += [stride for other, stride in enumerate(strides) if other != axis]
        return max(1, math.gcd(most_bytes, *divisors) // size)
