"""Register layouts.

Write a thread's number, and a register's, in mixed radix. A layout says, for each digit, which axis of the tile it
moves along and by how much. The accumulator of a 16x8 tensor-core product, for one, is

    threads    (axis 1, 4 values, stride 2), (axis 0, 8 values, stride 1)
    registers  (axis 1, 2 values, stride 1), (axis 0, 2 values, stride 8)

A thread digit that moves along no axis makes copies. No size needs to be a power of two. Digits of size 1 are dropped
and neighbours that continue each other are merged, so two layouts that place every element alike are equal.

The last thread digit, if it makes copies, may have a fractional size. A row of 112 vectors over 128 threads is
(axis 0, 112 values), (no axis, 8/7 values). The 16 threads of the unfinished copy are spare: they compute like the
others, but on nothing, since they neither load nor store.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from warploom.errors import CompileError

NO_AXIS = -1


class Digit(NamedTuple):
    axis: int
    size: Any  # an int, but see above
    stride: int

    def copying(self) -> Digit:
        return Digit(NO_AXIS, self.size, 0)


def _exact(size: int | Fraction) -> int | Fraction:
    return int(size) if size.denominator == 1 else size


def _merged(digits: Iterable[Digit]) -> tuple[Digit, ...]:
    result: list[Digit] = []
    for digit in digits:
        if result and (last := result[-1]).axis == digit.axis and last.size * last.stride == digit.stride:
            result[-1] = last._replace(size=_exact(last.size * digit.size))
        elif digit.size > 1:
            result.append(digit)
    return tuple(result)


def _cut(digits: Iterable[Digit], axis: int, at: int) -> list[Digit] | None:
    """Splits digits so that none straddles the stride `at` of `axis`, if their sizes allow it."""
    result = []
    for digit in digits:
        if digit.axis == axis and digit.stride < at < digit.stride * digit.size:
            if at % digit.stride or digit.stride * digit.size % at:
                return None
            result += [digit._replace(size=at // digit.stride), Digit(axis, digit.stride * digit.size // at, at)]
        else:
            result.append(digit)
    return result


@dataclass(frozen=True)
class RegisterLayout:
    shape: tuple[int, ...]
    threads: tuple[Digit, ...] = ()  # least significant first
    registers: tuple[Digit, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "threads", _merged(self.threads))
        object.__setattr__(self, "registers", _merged(self.registers))

    @property
    def num_threads(self) -> int:
        return int(math.prod(digit.size for digit in self.threads))

    @property
    def num_registers(self) -> int:
        """Elements that each thread holds."""
        return math.prod(digit.size for digit in self.registers)

    @property
    def has_copies(self) -> bool:
        """Whether several threads hold each element."""
        return any(digit.axis == NO_AXIS for digit in self.threads)

    @property
    def busy_threads(self) -> int:
        """How many are not spare. They come first."""
        return math.prod(math.floor(digit.size) for digit in self.threads)

    @property
    def whole_copies(self) -> int:
        """How many busy threads hold each element."""
        return self.busy_threads * self.num_registers // math.prod(self.shape)

    # ---- Positions. Threads and registers may be numbers, arrays or expressions.

    def _position(self, digits: Sequence[Digit], number: Any) -> list[Any]:
        position: list[Any] = [0] * len(self.shape)
        place = 1
        for axis, size, stride in digits:
            if axis != NO_AXIS:
                position[axis] = position[axis] + number // place % size * stride
            place *= size
        return position

    def thread_position(self, thread: Any) -> list[Any]:
        return self._position(self.threads, thread)

    def register_position(self, register: Any) -> list[Any]:
        return self._position(self.registers, register)

    def position(self, thread: Any, register: Any) -> list[Any]:
        return [t + r for t, r in zip(self.thread_position(thread), self.register_position(register), strict=True)]

    def copy_number(self, thread: Any) -> Any:
        """Zero for exactly one of the threads that hold the same elements."""
        total, place = 0, 1
        for axis, size, _ in self.threads:
            if axis == NO_AXIS:
                total = total + thread // place % math.ceil(size)
            place *= size
        return total

    @cached_property
    def table(self) -> np.ndarray:
        """The position of every element, as [axis, thread, register]."""
        table = np.zeros((len(self.shape), self.num_threads, self.num_registers), np.int64)
        for axis, values in enumerate(self.position(*np.ogrid[: self.num_threads, : self.num_registers])):
            table[axis] = values
        return table

    def find(self, wanted: np.ndarray) -> np.ndarray | None:
        """Which register holds each column of a table, if every thread holds its own and all use the same one."""
        have, want = (np.tensordot(_strides(self.shape), table, 1) for table in (self.table, wanted))
        order = np.argsort(have[0])
        registers = order[np.searchsorted(have[0], want[0], sorter=order).clip(max=len(order) - 1)]
        return registers if np.array_equal(have[:, registers], want) else None

    # ---- Building

    def __mul__(self, inner: RegisterLayout) -> RegisterLayout:
        """Replaces each element by a whole `inner` tile."""
        rank = max(len(self.shape), len(inner.shape))
        outer, inner = self.with_rank(rank), inner.with_rank(rank)

        def scaled(digits: Sequence[Digit]) -> tuple[Digit, ...]:
            return tuple(d if d.axis == NO_AXIS else d._replace(stride=d.stride * inner.shape[d.axis]) for d in digits)

        shape = tuple(a * b for a, b in zip(outer.shape, inner.shape, strict=True))
        return RegisterLayout(shape, inner.threads + scaled(outer.threads), inner.registers + scaled(outer.registers))

    def spatial(self, *shape: int) -> RegisterLayout:
        return self * spatial(*shape)

    def local(self, *shape: int) -> RegisterLayout:
        return self * local(*shape)

    def column_spatial(self, *shape: int) -> RegisterLayout:
        return self * column_spatial(*shape)

    def column_local(self, *shape: int) -> RegisterLayout:
        return self * column_local(*shape)

    def replicated(self, copies: int) -> RegisterLayout:
        return self * replicated(copies)

    # ---- Deriving. None means that elements would have to change threads.

    def _relabelled(self, shape: Sequence[int], new_axis: dict[int, int]) -> RegisterLayout:
        def moved(digits: Sequence[Digit]) -> tuple[Digit, ...]:
            return tuple(digit._replace(axis=new_axis.get(digit.axis, NO_AXIS)) for digit in digits)

        return RegisterLayout(tuple(shape), moved(self.threads), moved(self.registers))

    def with_rank(self, rank: int) -> RegisterLayout:
        """Adds or drops leading axes of size 1."""
        added = rank - len(self.shape)
        shape = (1,) * added + self.shape[max(0, -added) :]
        return self._relabelled(shape, {axis: axis + added for axis in range(len(self.shape))})

    def permute(self, order: Sequence[int]) -> RegisterLayout:
        return self._relabelled([self.shape[axis] for axis in order], {old: new for new, old in enumerate(order)})

    def collapse(self, shape: Sequence[int]) -> RegisterLayout:
        """The layout of a tile of `shape` that broadcasts to this one, or of a reduction of this one."""
        padded = (1,) * (len(self.shape) - len(shape)) + tuple(shape)
        gone = {axis for axis, size in enumerate(padded) if size == 1}
        threads = tuple(digit.copying() if digit.axis in gone else digit for digit in self.threads)
        registers = tuple(digit for digit in self.registers if digit.axis not in gone)
        return RegisterLayout(padded, threads, registers).with_rank(len(shape))

    def resize(self, shape: Sequence[int]) -> RegisterLayout | None:
        """The layout of a slice of this tile, or of a tile that this is a slice of: only registers differ."""
        registers = list(self.registers)
        for axis, (old, new) in enumerate(zip(self.shape, shape, strict=True)):
            if new >= old:
                if new % old:
                    return None
                registers.append(Digit(axis, new // old, old))
                continue
            if any(digit.axis == axis and digit.stride * digit.size > new for digit in self.threads):
                return None
            for index, (along, size, stride) in enumerate(registers):
                if along == axis and stride * size > new:
                    if stride < new and new % stride:
                        return None
                    registers[index] = Digit(axis, max(1, new // stride), stride)
        result = RegisterLayout(tuple(shape), self.threads, tuple(registers))
        covered = math.prod(d.size for d in result.threads + result.registers if d.axis != NO_AXIS)
        return result if covered == math.prod(shape) else None

    def reshape(self, shape: Sequence[int]) -> RegisterLayout | None:
        old, new = _strides(self.shape).tolist(), _strides(shape).tolist()
        sides = []
        for digits in self.threads, self.registers:
            flat: Sequence[Digit] | None = _merged(
                d if d.axis == NO_AXIS else Digit(0, d.size, d.stride * old[d.axis]) for d in digits
            )
            for stride in new:
                flat = None if flat is None else _cut(flat, 0, stride)
            if flat is None:
                return None
            side = []
            for digit in flat:
                if digit.axis != NO_AXIS:
                    axis = next(axis for axis, stride in enumerate(new) if stride <= digit.stride)
                    if digit.stride % new[axis] or shape[axis] * new[axis] % (digit.stride * digit.size):
                        return None
                    digit = Digit(axis, digit.size, digit.stride // new[axis])
                side.append(digit)
            sides.append(tuple(side))
        return RegisterLayout(tuple(shape), *sides)

    def with_vector(self, axis: int, length: int) -> RegisterLayout | None:
        """The same elements in each thread, ordered so that `length` neighbours along `axis` come first."""
        digits = _cut(self.registers, axis, length)
        if digits is None:
            return None
        first = sorted((d for d in digits if d.axis == axis and d.stride < length), key=lambda d: d.stride)
        if math.prod(d.size for d in first) != length or any(d.stride * d.size > length for d in first):
            return None
        return RegisterLayout(self.shape, self.threads, (*first, *(d for d in digits if d not in first)))

    def trade(self, axis: int) -> tuple[int, RegisterLayout, RegisterLayout] | None:
        """A step toward having all of `axis` in each thread: two threads swap halves of their registers, so that one of
        its bits leaves the thread's number. Gives that bit, this layout in those halves, and the layout afterwards."""
        at = next((at for at, digit in enumerate(self.threads) if digit.axis == axis and digit.size % 2 == 0), None)
        other = next((digit for digit in self.registers if digit.axis != axis and digit.size % 2 == 0), None)
        if at is None or other is None:
            return None
        (wanted, staying), (given, kept) = (
            (d._replace(size=2), Digit(d.axis, d.size // 2, 2 * d.stride)) for d in (self.threads[at], other)
        )
        rest = tuple(kept if digit == other else digit for digit in self.registers)
        threads = (*self.threads[:at], given, staying, *self.threads[at + 1 :])
        return (
            math.prod(digit.size for digit in self.threads[:at]),
            RegisterLayout(self.shape, self.threads, (*rest, given)),
            RegisterLayout(self.shape, threads, (*rest, wanted)),
        )

    def localized(self, axis: int) -> RegisterLayout:
        """Each thread has all of `axis`: by trades while there are any, and then in copies."""
        if step := self.trade(axis):
            return step[2].localized(axis)
        threads = tuple(digit.copying() if digit.axis == axis else digit for digit in self.threads)
        return RegisterLayout(self.shape, threads, (*self.registers, *(d for d in self.threads if d.axis == axis)))

    def interleave(self, axis: int, width: int, ways: int) -> RegisterLayout:
        """Along `axis`, each `ways` neighbouring stretches of `width` elements take turns, an element at a time."""

        def woven(digits: Sequence[Digit]) -> tuple[Digit, ...]:
            narrow = _cut(digits, axis, width)
            parts = narrow and _cut(narrow, axis, width * ways)
            assert parts is not None, "the stretches must be whole digits"
            return tuple(
                d._replace(stride=d.stride * ways if d.stride < width else d.stride // width)
                if d.axis == axis and d.stride < width * ways
                else d
                for d in parts
            )

        return self if ways == 1 else RegisterLayout(self.shape, woven(self.threads), woven(self.registers))

    def repack(self, length: int) -> RegisterLayout | None:
        """The layout after the bits of each row of the last axis are read as `length` elements."""
        axis, old = len(self.shape) - 1, self.shape[-1]
        if length >= old:
            return self * local(length // old)
        ratio = old // length
        packed = self.with_vector(axis, ratio)
        if packed is None:
            return None

        def coarser(digits: Iterable[Digit]) -> tuple[Digit, ...]:
            kept = (d for d in digits if d.axis != axis or d.stride >= ratio)
            return tuple(d._replace(stride=d.stride // ratio) if d.axis == axis else d for d in kept)

        registers = _cut(packed.registers, axis, ratio) or []
        return RegisterLayout((*self.shape[:-1], length), coarser(packed.threads), coarser(registers))


def _strides(shape: Sequence[int]) -> np.ndarray:
    return np.array([math.prod(shape[axis + 1 :]) for axis in range(len(shape))], np.int64)


def _digits(shape: Sequence[int]) -> tuple[Digit, ...]:
    if not all(isinstance(size, int) and size > 0 for size in shape):
        raise CompileError(f"a layout's sizes must be positive constants, not {list(shape)}")
    return tuple(Digit(axis, size, 1) for axis, size in enumerate(shape))


def spatial(*shape: int) -> RegisterLayout:
    """One element a thread, in row-major order."""
    return RegisterLayout(shape, threads=_digits(shape)[::-1])


def local(*shape: int) -> RegisterLayout:
    """Every element in one thread, in row-major order."""
    return RegisterLayout(shape, registers=_digits(shape)[::-1])


def column_spatial(*shape: int) -> RegisterLayout:
    """One element a thread, in column-major order."""
    return RegisterLayout(shape, threads=_digits(shape))


def column_local(*shape: int) -> RegisterLayout:
    """Every element in one thread, in column-major order."""
    return RegisterLayout(shape, registers=_digits(shape))


def replicated(copies: int) -> RegisterLayout:
    """One element that `copies` threads all hold."""
    return RegisterLayout((), threads=(Digit(NO_AXIS, copies, 0),))


def coalesced(shape: Sequence[int], threads: int, vector: int, order: Sequence[int]) -> RegisterLayout:
    """Neighbouring threads take neighbouring vectors. `order` lists the axes to spread over, the contiguous first."""

    def spread(vector: int) -> RegisterLayout:
        left, covered = threads, [1] * len(shape)
        across, within = [], []
        for axis in order:
            if axis == order[0]:
                covered[axis] = math.gcd(vector, shape[axis])
                within.append(Digit(axis, covered[axis], 1))
            size = math.gcd(left, shape[axis] // covered[axis])
            across.append(Digit(axis, size, covered[axis]))
            left, covered[axis] = left // size, covered[axis] * size
        for axis in [*order, *(axis for axis in reversed(range(len(shape))) if axis not in order)]:
            within.append(Digit(axis, shape[axis] // covered[axis], covered[axis]))
        return RegisterLayout(tuple(shape), (*across, Digit(NO_AXIS, left, 0)), tuple(within))

    # A shorter vector is better than idle threads.
    return min((spread(vector >> shift) for shift in range(vector.bit_length())), key=lambda it: it.num_registers)


def widely_coalesced(shape: Sequence[int], threads: int, vector: int, order: Sequence[int]) -> RegisterLayout:
    """Like `coalesced`, but a few threads may be left spare if the others then move whole vectors."""
    even = coalesced(shape, threads, vector, order)
    if vector == 1 or (even.with_vector(order[0], vector) and not even.has_copies):
        return even
    vectors = math.prod(shape) // vector
    busy = max(count for count in range(1, threads + 1) if vectors % count == 0)
    wide = coalesced(shape, busy, vector, order)
    spare = Digit(NO_AXIS, _exact(Fraction(threads, busy)), 0)
    wide = RegisterLayout(wide.shape, (*wide.threads, spare), wide.registers)
    return wide if 2 * wide.num_registers <= 3 * even.num_registers else even
