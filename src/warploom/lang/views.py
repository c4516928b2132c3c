"""Pointers, and tensors in global and shared memory. Indexing them moves nothing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import EllipsisType
from typing import Protocol

from warploom.dtypes import DataType, int64
from warploom.errors import CompileError
from warploom.ir import tiles
from warploom.ir.expr import Const, Expr, Var, as_expr, cast
from warploom.ir.memory import GlobalMemory, SharedMemory, Window
from warploom.isa.tma import MAX_RANK
from warploom.lang.context import axis_of, emit, expect, last_two_swapped, listed
from warploom.lang.values import Int, RegisterTensor, Scalar, expand_key, index_expr, resolve_index
from warploom.layout.shared import SharedLayout

Index = Int | RegisterTensor | slice | EllipsisType


@dataclass(frozen=True, repr=False)
class Pointer:
    """An address in global memory. Adding to it counts elements."""

    base: Var
    offset: Expr  # bytes
    dtype: DataType | None

    def __add__(self, elements: Int) -> Pointer:
        size = 1 if self.dtype is None else self.dtype.nbytes
        return replace(self, offset=self.offset + cast(index_expr(elements, wide=True), int64) * size)

    def __sub__(self, elements: Int) -> Pointer:
        return self + -Scalar(index_expr(elements, wide=True))

    __radd__ = __add__

    def __repr__(self) -> str:
        return f"the pointer `{self.base.name}`"


def load(window: Window) -> RegisterTensor:
    result = RegisterTensor(window.dtype, window.shape)
    emit(tiles.LoadTile, result.expr, window)
    return result


def _spanned(
    rank: int, shape: Sequence[int], offsets: Sequence[Int | RegisterTensor], dims: Sequence[int] | None
) -> list[int]:
    """The axes of a view that a tile runs along: by default the last ones."""
    if len(listed(offsets, "`offsets`")) != rank:
        raise CompileError(f"the view has {rank} axes, so it needs {rank} offsets, not {len(offsets)}")
    axes = list(range(rank - len(shape), rank)) if dims is None else [axis_of(dim, rank) for dim in dims]
    if len(shape) > rank or len(set(axes)) != len(shape):
        raise CompileError(f"a tile of shape {list(shape)} needs {len(shape)} different axes of the view's {rank}")
    return axes


def spanned_key(
    rank: int, offsets: Sequence[Int | RegisterTensor], shape: Sequence[int], dims: Sequence[int] | None
) -> tuple[Index, ...]:
    """The index that takes a tile of this shape at `offsets`."""
    sizes = dict(zip(_spanned(rank, shape, offsets, dims), shape, strict=True))
    return tuple(slice(at, at + sizes[dim]) if dim in sizes else at for dim, at in enumerate(offsets))


@dataclass(frozen=True, repr=False)
class GlobalTensor:
    """A strided view of global memory. Outside its shape, loads give 0 and stores are dropped.

    As a parameter's annotation it takes a torch tensor, and brings that tensor's shape and strides.
    """

    memory: GlobalMemory
    origin: tuple[Expr, ...]
    axes: tuple[int, ...]

    @property
    def dtype(self) -> DataType:
        """The type of its elements."""
        return self.memory.dtype

    @property
    def shape(self) -> tuple[Int, ...]:
        """A size is a Python integer if it is known when compiling."""
        return self._along_axes(self.memory.shape)

    @property
    def strides(self) -> tuple[Int, ...]:
        """In elements."""
        return self._along_axes(self.memory.strides)

    @property
    def pointer(self) -> Pointer:
        """To the first element, from which `global_view` can describe the same memory in another way."""
        return Pointer(self.memory.pointer, self.window([0] * len(self.axes), []).address([]), self.dtype)

    def _along_axes(self, values: Sequence[Expr]) -> tuple[Int, ...]:
        chosen = (values[axis] for axis in self.axes)
        return tuple(value.bounds[0] if value.bounds[0] == value.bounds[1] else Scalar(value) for value in chosen)

    @property
    def contiguous_axis(self) -> int | None:
        """The last axis whose stride is known to be 1."""
        unit = (dim for dim, axis in enumerate(self.axes) if self.memory.strides[axis] == Const(1, int64))
        return max(unit, default=None)

    @property
    def aligned(self) -> bool:
        """Whether it is known that one axis is contiguous and every row starts on 16 bytes, as TMA requires."""
        others = [stride for stride in self.memory.strides if stride != Const(1, int64)]
        starts = (self.memory.pointer.multiple, self.memory.offset.multiple)
        rows = (stride.multiple * self.dtype.nbytes for stride in others)
        return len(others) == len(self.memory.strides) - 1 and math.gcd(*starts, *rows) % 16 == 0

    @property
    def suits_tma(self) -> bool:
        """Whether it is `aligned`, and has no more axes than a tensor map."""
        return self.aligned and len(self.memory.shape) <= MAX_RANK

    def __repr__(self) -> str:
        return f"a global {self.dtype} view with {len(self.axes)} axes"

    def __getitem__(self, key: Index | tuple[Index, ...]) -> GlobalTensor:
        origin, axes = list(self.origin), []
        for axis, item in zip(self.axes, expand_key(key, len(self.axes)), strict=True):
            if not isinstance(item, slice):
                origin[axis] = index_expr(item, wide=True)
            elif item.start is None and item.stop is None and item.step is None:
                axes.append(axis)
            else:
                raise CompileError("a global view takes only indices and `:`; give the position as `offsets=`")
        return GlobalTensor(self.memory, tuple(origin), tuple(axes))

    def transpose(self) -> GlobalTensor:
        """Swaps the last two axes."""
        return replace(self, axes=tuple(self.axes[dim] for dim in last_two_swapped(len(self.axes))))

    def as_strided(self, shape: Sequence[Int], strides: Sequence[Int]) -> GlobalTensor:
        """Other axes from the same start. Indices already taken stay indices, so one tensor map serves them all."""
        if len(listed(shape, "`shape`")) != len(listed(strides, "`strides`")):
            raise CompileError(f"a view with {len(shape)} axes needs {len(shape)} strides, not {len(strides)}")
        old, taken = self.memory, [axis for axis in range(len(self.origin)) if axis not in self.axes]
        sizes = (*(old.shape[axis] for axis in taken), *(index_expr(size, wide=True) for size in shape))
        steps = (*(old.strides[axis] for axis in taken), *(cast(index_expr(s, wide=True), int64) for s in strides))
        origin = (*(self.origin[axis] for axis in taken), *[as_expr(0)] * len(shape))
        memory = GlobalMemory(old.pointer, old.offset, old.dtype, sizes, steps)
        return GlobalTensor(memory, origin, tuple(range(len(taken), len(origin))))

    def window(
        self, offsets: Sequence[Int | RegisterTensor], shape: Sequence[int], dims: Sequence[int] | None = None
    ) -> Window:
        spanned = _spanned(len(self.axes), shape, offsets, dims)
        origin = list(self.origin)
        for axis, offset in zip(self.axes, offsets, strict=True):
            origin[axis] = index_expr(offset, wide=True)
        return Window(self.memory, tuple(origin), tuple(self.axes[dim] for dim in spanned), tuple(shape))

    def _only_element(self) -> Window:
        if any(self.memory.shape[axis] != as_expr(1) for axis in self.axes):
            raise CompileError(f"expected one element, but this is {self!r}: index every axis")
        return self.window([0] * len(self.axes), [])

    def item(self) -> Scalar:
        """Loads its only element."""
        return load(self._only_element()).item()

    def item_ptr(self) -> Pointer:
        """The address of its only element."""
        return Pointer(self.memory.pointer, self._only_element().address([]), self.dtype)


@dataclass(frozen=True, repr=False)
class SharedTensor:
    """A tile in shared memory, or a part of one."""

    whole: Window

    @property
    def memory(self) -> SharedMemory:
        assert isinstance(self.whole.memory, SharedMemory)
        return self.whole.memory

    @property
    def dtype(self) -> DataType:
        """The type of its elements."""
        return self.whole.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """Its sizes, which are constants."""
        return self.whole.shape

    @property
    def nbytes(self) -> int:
        """What a copy to all of it moves, without any padding."""
        return math.prod(self.shape) * self.dtype.nbytes

    def __repr__(self) -> str:
        return f"a {self.dtype}{list(self.shape)} shared tile"

    def __getitem__(self, key: Index | tuple[Index, ...]) -> SharedTensor:
        items = expand_key(key, len(self.shape))
        if any(item is None for item in items):
            raise CompileError("a shared tile cannot gain an axis: load it first")
        starts, sizes = zip(
            *(resolve_index(item, size) for item, size in zip(items, self.shape, strict=True)), strict=True
        )
        axes = tuple(axis for axis, size in zip(self.whole.axes, sizes, strict=True) if size is not None)
        return SharedTensor(replace(self.whole.part(starts, [size for size in sizes if size is not None]), axes=axes))

    def transpose(self) -> SharedTensor:
        """Swaps the last two axes."""
        return self.permute(*last_two_swapped(len(self.shape)))

    def permute(self, *order: int) -> SharedTensor:
        """Axis `i` of the result is axis `order[i]` of this tile."""
        if sorted(order) != list(range(len(self.shape))):
            raise CompileError(f"{list(order)} is not an order of the axes of {self!r}")
        return SharedTensor(self.whole.permute(order))

    def window(
        self, offsets: Sequence[Int | RegisterTensor], shape: Sequence[int], dims: Sequence[int] | None = None
    ) -> Window:
        spanned = _spanned(len(self.shape), shape, offsets, dims)
        part = self[spanned_key(len(self.shape), offsets, shape, dims)]
        return part.whole.permute([sorted(spanned).index(dim) for dim in spanned])

    def item(self) -> Scalar:
        """Loads its only element."""
        return load(self.whole).item()

    def lay_out(self, layout: SharedLayout) -> None:
        memory, under = self.memory, self.memory.alias_of
        if self.shape != memory.layout.shape or list(self.whole.axes) != sorted(self.whole.axes):
            raise CompileError("a layout belongs to a whole shared tile: give it to the tile, and not to a view of it")
        if (expect(layout, SharedLayout, "layout").shape, layout.element_bytes) != (self.shape, self.dtype.nbytes):
            raise CompileError(f"the layout is not that of {self!r}: build it from the same type and shape")
        if under is not None and layout.nbytes > under.layout.nbytes:
            raise CompileError(
                f"{layout.nbytes} bytes cannot lie over a tile of {under.layout.nbytes}: alias a larger one"
            )
        memory.layout, memory.base.divisor, memory.pinned = layout, layout.alignment, True


class Shaped(Protocol):
    """A tensor in any kind of memory."""

    @property
    def dtype(self) -> DataType: ...
    @property
    def shape(self) -> tuple[Int, ...]: ...


def same_type(source: Shaped, target: Shaped) -> None:
    if source.dtype is not target.dtype:
        raise CompileError(f"cannot move {source!r} to {target!r}: convert it with `.to({target.dtype})` in registers")
