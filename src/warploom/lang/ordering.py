"""The builtins that put a tile's elements in order along an axis.

All rank by one rule: a NaN comes last in either direction, and among equals, -0.0 and 0.0 too, the lower index comes
first. They are written with reductions, so they work in any layout, and move data as reductions do.
"""

from __future__ import annotations

from typing import NamedTuple

from warploom import dtypes as t
from warploom.dtypes import DataType
from warploom.ir import operators as op
from warploom.ir.expr import bitcast
from warploom.lang.arithmetic import Out, coordinate, deliver, reduce_tile, wide_type
from warploom.lang.context import axis_of, constant_int, expect, one_of
from warploom.lang.values import RegisterTensor, elementwise, select

MAX_ROUNDS = 16  # to pick more elements than this, sorting is cheaper
LAST_TAG = t.uint32.limits[1]


class Ordered(NamedTuple):
    values: RegisterTensor
    indices: RegisterTensor  # int32 positions along the axis


class _Ranks(NamedTuple):
    """Unsigned pairs, all different, whose ascending order is the one that is wanted."""

    keys: RegisterTensor
    tags: RegisterTensor  # twice the index, plus the sign, which the key of a zero has lost


def _viewed(x: RegisterTensor, dtype: DataType) -> RegisterTensor:
    return elementwise(lambda value: bitcast(value, dtype), x)


def _ranks(x: RegisterTensor, axis: int, descending: bool) -> _Ranks:
    wide, key_type = x.to(wide_type(x.dtype)), t.unsigned(wide_type(x.dtype).bits)
    top = key_type.bits - 1
    keys, tags = _viewed(wide, key_type), coordinate(x.shape, axis).to(t.uint32) * 2
    if x.dtype.is_float:
        tags = tags + (keys >> top).to(t.uint32)
        keys = select(wide < 0, ~keys, keys | 1 << top)
    elif wide.dtype.kind == "int":
        keys = keys ^ 1 << top
    keys = ~keys if descending else keys
    return _Ranks(select(wide == wide, keys, key_type.limits[1]) if x.dtype.is_float else keys, tags)


def _ordered(ranks: _Ranks, dtype: DataType, descending: bool) -> Ordered:
    """The inverse of `_ranks`."""
    bits, top = ~ranks.keys if descending else ranks.keys, ranks.keys.dtype.bits - 1
    if dtype.is_float:
        bits = select(bits >> top, bits ^ 1 << top, ~bits) | (ranks.tags & 1).to(bits.dtype) << top
    elif wide_type(dtype).kind == "int":
        bits = bits ^ 1 << top
    return Ordered(_viewed(bits, wide_type(dtype)).to(dtype), (ranks.tags >> 1).to(t.int32))


def _first(ranks: _Ranks, axis: int) -> _Ranks:
    key = reduce_tile(op.MIN, ranks.keys, axis)
    return _Ranks(key, reduce_tile(op.MIN, select(ranks.keys == key, ranks.tags, LAST_TAG), axis))


def _resized(shape: tuple[int, ...], axis: int, *sizes: int) -> tuple[int, ...]:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def _stretch(axis: int, start: int, stop: int) -> tuple[slice, ...]:
    return (*[slice(None)] * axis, slice(start, stop))


def _by_rounds(x: RegisterTensor, axis: int, count: int, descending: bool) -> _Ranks:
    left = _ranks(x, axis, descending)
    result = _Ranks(*(RegisterTensor(part.dtype, _resized(x.shape, axis, count)) for part in left))
    for at in range(count):
        first = _first(left, axis)
        for part, found in zip(result, first, strict=True):
            part[_stretch(axis, at, at + 1)] = found
        left = _Ranks(*(select(left.tags == first.tags, part.dtype.limits[1], part) for part in left))
    return result


def _by_network(x: RegisterTensor, axis: int, count: int, descending: bool) -> _Ranks:
    """Batcher's bitonic sort, on an axis padded to a power of two."""
    levels = (x.shape[axis] - 1).bit_length()
    shape = _resized(x.shape, axis, 1 << levels)
    if shape == x.shape:
        ranks = _ranks(x, axis, descending)
    else:
        padded = RegisterTensor(x.dtype, shape)
        padded.assign(False)
        padded[_stretch(axis, 0, x.shape[axis])] = x
        keys, tags = _ranks(padded, axis, descending)
        ranks = _Ranks(select(tags < 2 * x.shape[axis], keys, keys.dtype.limits[1]), tags)
    for level in range(levels):
        for bit in reversed(range(level + 1)):
            pairs = _resized(shape, axis, 1 << levels - bit - 1, 2, 1 << bit)
            own = _Ranks(*(part.reshape(*pairs) for part in ranks))
            other = _Ranks(*(reduce_tile(op.XOR, part, axis + 1) ^ part for part in own))
            is_behind = (other.keys < own.keys) | (other.keys == own.keys) & (other.tags < own.tags)
            goes_first = coordinate(pairs, axis + 1) == coordinate(pairs, axis) // (1 << level - bit) % 2
            ranks = _Ranks(*select(is_behind == goes_first, other, own))
    return _Ranks(*(part.reshape(*shape)[_stretch(axis, 0, count)] for part in ranks))


def _position(x: RegisterTensor, dim: int | None, keepdim: bool, descending: bool) -> RegisterTensor:
    rank = len(expect(x, RegisterTensor, "x").shape)
    if dim is None:
        return _position(x.reshape(-1), 0, True, descending).reshape(*[1] * rank * keepdim)
    axis = axis_of(dim, rank)
    result = (_first(_ranks(x, axis, descending), axis).tags >> 1).to(t.int32)
    return result if keepdim else result.squeeze(axis)


class Ordering:
    def argmax(
        self, x: RegisterTensor, *, dim: int | None = None, keepdim: bool = False, out: Out = None
    ) -> RegisterTensor:
        """The int32 index of the first greatest element, or its row-major index without `dim`. NaNs are ignored."""
        return deliver(_position(x, dim, keepdim, descending=True), out)

    def argmin(
        self, x: RegisterTensor, *, dim: int | None = None, keepdim: bool = False, out: Out = None
    ) -> RegisterTensor:
        """The int32 index of the first least element, or its row-major index without `dim`. NaNs are ignored."""
        return deliver(_position(x, dim, keepdim, descending=False), out)

    def topk(self, x: RegisterTensor, k: int, *, dim: int = -1, largest: bool = True) -> Ordered:
        """The `k` greatest values, or the least, in order, and their indices: how a stable sort would begin."""
        axis = axis_of(dim, len(expect(x, RegisterTensor, "x").shape))
        method = _by_rounds if constant_int(k, "`k`", 1, x.shape[axis]) <= MAX_ROUNDS else _by_network
        return _ordered(method(x, axis, k, one_of(largest, "`largest`", (True, False))), x.dtype, largest)

    def sort(self, x: RegisterTensor, *, dim: int = -1, descending: bool = False) -> Ordered:
        """The values in order, and their indices. It is stable, and NaNs come last in either direction."""
        axis = axis_of(dim, len(expect(x, RegisterTensor, "x").shape))
        ranks = _by_network(x, axis, x.shape[axis], one_of(descending, "`descending`", (True, False)))
        return _ordered(ranks, x.dtype, descending)
