"""Lowers moves between registers and memory to the widest accesses that the layouts and alignments allow."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from warploom.compiler.context import Held, Lowering
from warploom.dtypes import DataType, float16, int8, int32, unsigned
from warploom.ir.core import Run
from warploom.ir.expr import TRUE, Element, Expr, Var, apply, as_expr, cast, fit, index, substitute
from warploom.ir.memory import BarrierRef, GlobalMemory, Window
from warploom.ir.operators import AND, NOT, OR
from warploom.ir.tiles import CopyTile, Tile, tiles_in
from warploom.isa.buffer import REACH, BufferLoad
from warploom.isa.cp_async import CopyAsync
from warploom.isa.machine import Address
from warploom.isa.memory import Load, LoadMatrix, Piecemeal, Store, StoreAsync, StoreMatrix
from warploom.layout.register import RegisterLayout, coalesced, replicated
from warploom.targets import Target


def fastest_first(window: Window) -> list[int]:
    """The tile's axes, in the order in which neighbouring threads should spread over them."""
    return sorted(range(len(window.shape)), key=lambda d: (d == window.contiguous_axis, window.axes[d], d))[::-1]


def coalesced_for(window: Window, threads: int, vector: int | None = None) -> RegisterLayout:
    return coalesced(window.shape, threads, vector or window.vector_length(), fastest_first(window))


def _address(window: Window, position: Sequence[Expr | int], step: Sequence[Expr | int] | None = None) -> Address:
    pointer = window.memory.pointer if isinstance(window.memory, GlobalMemory) else None
    return Address(window.address(position, step), pointer, window.rank)


def corner(window: Window) -> Address:
    return _address(window, [0] * len(window.shape))


def reader(b: Lowering, value: Expr, layout: RegisterLayout) -> Callable[[np.ndarray], Expr]:
    """Reads an expression of tiles, which broadcast to the layout's shape, at the `i`-th of any list of registers."""

    def element(held: Held, registers: np.ndarray) -> Element | None:
        shape = held.layout.shape
        table = layout.table[len(layout.shape) - len(shape) :, :, registers]
        return element_at(held, table % np.array(shape, int).reshape(-1, 1, 1))

    def at_hand(tile: Tile) -> Held:
        held = b.held(tile)
        return held if element(held, np.arange(layout.num_registers)) else convert(b, held, layout.collapse(tile.shape))

    sources: dict[Expr, Held] = {tile: at_hand(tile) for tile in tiles_in(value)}
    return lambda registers: substitute(
        value, lambda part: element(sources[part], registers) if isinstance(part, Tile) else None
    )


def splits_vectors(window: Window) -> bool:
    """Whether its mask may differ between neighbours in memory."""
    axis, rank = window.contiguous_axis, len(window.shape)
    return axis is not None and any(((1,) * rank + mask.shape)[axis - rank] > 1 for mask in tiles_in(window.where))


class Places:
    """Where each thread's registers lie in a window, and which of them are inside its tensor and its mask."""

    def __init__(self, b: Lowering, window: Window, layout: RegisterLayout) -> None:
        self.window, self.layout, self.thread = window, layout, b.group.thread
        self.origin = [reader(b, start, layout) for start in window.origin]
        self.mask = reader(b, window.where, layout)
        self.busy = self.thread < layout.busy_threads if layout.busy_threads < layout.num_threads else TRUE

    def _masks(self, length: int) -> tuple[Expr, ...]:
        """Of the elements of the `i`-th vector; just one if they agree."""
        firsts = np.arange(0, self.layout.num_registers, length)
        return tuple(self.mask(firsts + step) for step in range(length if splits_vectors(self.window) else 1))

    def _locate(self, length: int, where: Expr) -> tuple[Address, Expr]:
        layout, firsts = self.layout, np.arange(0, self.layout.num_registers, length)
        window = replace(self.window, origin=tuple(start(firsts) for start in self.origin), where=where)
        register = index(len(firsts)) * length
        address = _address(window, layout.thread_position(self.thread), layout.register_position(register))
        return address, window.contains(layout.position(self.thread, register)) & self.busy

    def vectors(self, length: int) -> tuple[Address, Expr]:
        """For the `i`-th vector of that many registers. It must be inside as a whole."""
        return self._locate(length, reduce(partial(apply, AND), self._masks(length)))

    def stragglers(self, kind: type[Load | Store], held: Held, length: int, wanted: Expr = TRUE) -> Piecemeal:
        """Moves what is inside of the vectors that the mask cuts through."""
        masks, count = self._masks(length), self.layout.num_registers // length
        some, every = (reduce(partial(apply, joining), masks) for joining in (OR, AND))
        address, cut = self._locate(length, some & apply(NOT, every))
        elements = tuple(vector(held, index(count) * length + step, 1) for step in range(length))
        return Piecemeal(kind, elements, address, masks, wanted & cut, count=count)


def first_copy(b: Lowering, layout: RegisterLayout) -> Expr:
    return as_expr(layout.copy_number(b.group.thread)).equals(0)


def _vectorised(window: Window, layout: RegisterLayout) -> tuple[RegisterLayout, int]:
    axis, length = window.contiguous_axis, window.vector_length()
    while axis is not None and length > 1:
        if (ordered := layout.with_vector(axis, length)) is not None:
            return ordered, length
        length //= 2
    return layout, 1


def vector(held: Held, number: Expr, length: int) -> Run | Element:
    bits = length * held.registers.dtype.bits
    return held.run(number, length) if bits >= 32 else Element(held.registers, number, unsigned(bits))


def _matrix_form(b: Lowering, window: Window, layout: RegisterLayout) -> tuple[RegisterLayout, bool] | None:
    """If each warp holds whole 8x8 matrices of 16-bit pairs: their register order, and whether they are transposed."""
    axis, size = window.contiguous_axis, window.dtype.nbytes
    if isinstance(window.memory, GlobalMemory) or window.rank is not None or not b.group.is_whole(32):
        return None
    if axis is None or size > 4 or window.vector_length() * size != 16:
        return None
    thread = np.arange(layout.num_threads)

    def runs_along_row(ordered: RegisterLayout, lane_step: int, lanes: int, stride: int) -> bool:
        digit = thread // lane_step % lanes
        moved = ordered.table[:, :, 0] - ordered.table[:, thread - digit * lane_step, 0]
        return np.array_equal(moved, np.outer(np.arange(len(window.shape)) == axis, digit * stride))

    if (ordered := layout.with_vector(axis, 4 // size)) and runs_along_row(ordered, 1, 4, 4 // size):
        return ordered, False
    if size == 2 and layout.num_registers % 2 == 0 and runs_along_row(layout, 4, 8, 1):
        return layout, True
    return None


def _move_matrices(
    b: Lowering, kind: type[LoadMatrix | StoreMatrix], window: Window, held: Held, transpose: bool
) -> None:
    per_word = 4 // window.dtype.nbytes
    words = held.layout.num_registers // per_word  # a reduction's array has room for more
    matrices = math.gcd(words, 4)
    i, lane = index(words // matrices), b.kernel.lane
    word, row, first_thread = i * matrices + lane // 8 % matrices, lane % 8, b.group.thread - lane
    thread, register = (row // 2, word * 2 + row % 2) if transpose else (row * 4, word * per_word)
    address = _address(window, held.layout.position(first_thread + thread, register))
    b.emit(kind(held.run(i, matrices * per_word), address, transpose, count=words // matrices))


def within_reach(window: Window) -> bool:
    """Whether it is one box of global memory, whose strides are known to keep it within a buffer's reach."""
    if not isinstance(window.memory, GlobalMemory) or tiles_in(*window.origin):
        return False
    anywhere = [Var("", int32, (0, size - 1)) if size > 1 else 0 for size in window.shape]
    least, most = window.memory.distance(window.along_memory(anywhere)).bounds
    return 0 <= least <= most < REACH


def buffer_offset(window: Window, position: Sequence[Expr | int]) -> Expr:
    """Bytes from the window's corner."""
    assert isinstance(window.memory, GlobalMemory)
    return cast(window.memory.distance(window.along_memory(position)), int32)


def load(b: Lowering, window: Window, layout: RegisterLayout, into: Held | None = None) -> Held:
    """Gives each thread the elements that `layout` says, though perhaps in another order. Uses `into` if it can."""
    form = _matrix_form(b, window, layout) if b.target.has("ldmatrix") else None
    ordered, length = form or _vectorised(window, layout)
    fits = into is not None and (into.layout, into.registers.dtype) == (ordered, window.dtype)
    held = into if into and fits else b.declare("loaded", window.dtype, ordered)
    if form:
        _move_matrices(b, LoadMatrix, window, held, form[1])
    else:
        count = ordered.num_registers // length
        i = index(count)
        places = Places(b, window, ordered)
        address, inside = places.vectors(length)
        if b.target.has("buffer_loads") and within_reach(window):
            offset = buffer_offset(window, ordered.position(b.group.thread, i * length))
            b.emit(BufferLoad(vector(held, i, length), corner(window), offset, inside, count=count))
        else:
            b.emit(Load(vector(held, i, length), address, inside, count=count))
        if length > 1 and splits_vectors(window):
            b.emit(places.stragglers(Load, held, length))
    return held


def store(b: Lowering, window: Window, held: Held, barrier: BarrierRef | None = None) -> None:
    if b.target.has("stmatrix") and not held.layout.has_copies and (form := _matrix_form(b, window, held.layout)):
        return _move_matrices(b, StoreMatrix, window, convert(b, held, form[0]), form[1])
    ordered, length = _vectorised(window, held.layout)
    count = ordered.num_registers // length
    places = Places(b, window, ordered)
    address, inside = places.vectors(length)
    held, first = convert(b, held, ordered), first_copy(b, ordered)
    source = vector(held, index(count), length)
    if barrier is None:
        b.emit(Store(source, address, first & inside, count=count))
    else:
        assert isinstance(source, Run)
        b.emit(StoreAsync(source, address, first & inside, barrier, count=count))
    if length > 1 and splits_vectors(window):
        b.emit(places.stragglers(Store, held, length, first))


def plan_copy(op: CopyTile, target: Target) -> tuple[RegisterLayout, int | None]:
    """Which thread moves what, and how many elements in each cp.async. Without that they go through registers."""
    source, threads = op.source, op.group.size
    alike = source.contiguous_axis == op.target.contiguous_axis and not splits_vectors(source)
    length = min(source.vector_length(), op.target.vector_length()) if alike else 1
    if not target.has("cp.async") or length * source.dtype.nbytes < 4 or op.target.rank is not None:
        return coalesced_for(source, threads), None
    busy = math.gcd(threads, math.prod(source.shape) // length)
    layout = replicated(threads // busy) * coalesced_for(source, busy, length)
    layout, most = _vectorised(source, layout) if length > 1 else (layout, 1)
    return layout, min(most, op.target.vector_length())


def copy(b: Lowering, op: CopyTile) -> None:
    layout, length = plan_copy(op, b.target)
    if length is None:
        return store(b, op.target, load(b, op.source, layout))
    (to, _), (address, inside) = (Places(b, side, layout).vectors(length) for side in (op.target, op.source))
    width, count = length * op.source.dtype.nbytes, layout.num_registers // length
    b.emit(CopyAsync(to, address, width, inside, first_copy(b, layout), op.evict, count=count))


# ---- Between layouts


def element_at(held: Held, wanted: np.ndarray) -> Element | None:
    """The element at each `i` of a table of positions, if no thread needs another's."""
    registers = held.layout.find(wanted)
    where = None if registers is None else fit(registers)
    return None if where is None else held.registers[where]


def recast(b: Lowering, held: Held, dtype: DataType) -> Held:
    if held.registers.dtype is dtype:
        return held
    result = b.declare(held.registers.name, dtype, held.layout)
    b.fill(result.registers, cast(held.registers[index(held.registers.size)], dtype))
    return result


def spill(b: Lowering, held: Held, swizzle: bool = True) -> Window:
    """The tile in the group's scratch memory, ready to be read. 4-bit values are widened there."""
    if (dtype := held.registers.dtype).bits == 4:
        held = recast(b, held, float16 if dtype.is_float else int8)
    window = b.scratch(held.registers.dtype, held.layout.shape, swizzle)
    b.sync()
    store(b, window, held)
    b.sync()
    return window


def convert(b: Lowering, held: Held, layout: RegisterLayout, into: Held | None = None) -> Held:
    """The tile in exactly this layout, in `into` if that is given."""
    if held.layout == layout and into in (None, held):
        return held
    dtype = (into or held).registers.dtype
    value = element_at(held, layout.table)
    if value is None:
        b.remark(f"{dtype}{list(layout.shape)} changes layout through shared memory")
        return convert(b, recast(b, load(b, spill(b, held), layout, into), dtype), layout, into)
    result = into or b.declare(held.registers.name, dtype, layout)
    b.fill(result.registers, cast(value, dtype))
    return result
