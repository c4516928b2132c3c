"""Shared-memory layouts: strides, and optionally the XOR swizzle that tensor cores and copy engines understand.

A swizzled tile is cut along its last axis into strips `swizzle` bytes wide, and each strip holds all its rows before
the next begins. Within a row, 16-byte pieces are permuted by the address bits above 128 bytes, so that a column of
pieces falls in different banks. That suits every target's matrix loads, so it is the default wherever it fits.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from warploom.dtypes import DataType
from warploom.errors import CompileError

SWIZZLES = (128, 64, 32)
Flips = tuple[tuple[int, int], ...]  # of bits in an address: where the first is set, the second flips


def apply_swizzle(address: Any, width: int) -> Any:
    """Where the byte that would lie at `address` really lies."""
    if not width:
        return address
    return address // width * width + (address % width ^ address // 128 % (width // 16) * 16)


def apply_flips(address: Any, flips: Flips) -> Any:
    for source, bit in flips:
        span = 2 << bit  # what lies above it stays a term of its own, which can be an instruction's constant offset
        address = address // span * span + (address % span ^ address // (1 << source) % 2 * (1 << bit))
    return address


@dataclass(frozen=True)
class SharedLayout:
    shape: tuple[int, ...]
    element_bytes: int
    strides: tuple[int, ...]  # in bytes
    swizzle: int = 0
    flips: Flips = ()  # the compiler's own additions to the swizzle, which only threads can follow

    @property
    def strip(self) -> int:
        """Elements of the last axis in one strip."""
        return self.swizzle // self.element_bytes if self.swizzle else self.shape[-1]

    @property
    def strip_bytes(self) -> int:
        return self.shape[-2] * self.swizzle if self.swizzle else 0

    @property
    def nbytes(self) -> int:
        return self.unswizzled([size - 1 for size in self.shape]) + self.element_bytes

    @property
    def alignment(self) -> int:
        return 8 * self.swizzle or 128

    def unswizzled(self, position: Sequence[Any]) -> Any:
        """The byte offset before the swizzle, which is what descriptors and copy engines are given."""
        *outer, last = position
        if self.swizzle:
            inner = last // self.strip * self.strip_bytes + last % self.strip * self.element_bytes
        else:
            inner = last * self.strides[-1]
        return sum(index * stride for index, stride in zip(outer, self.strides, strict=False)) + inner

    def offset(self, position: Sequence[Any]) -> Any:
        """The byte offset of an element. Indices may be numbers, arrays or expressions."""
        return apply_flips(apply_swizzle(self.unswizzled(position), self.swizzle), self.flips)


def strided(dtype: DataType, shape: Sequence[int], strides: Sequence[int]) -> SharedLayout:
    """Plain strides, in elements: for padded or column-major tiles."""
    if len(strides) != len(shape) or min(strides) < 1:
        raise CompileError(f"shape {list(shape)} needs {len(shape)} positive strides, not {list(strides)}")
    return SharedLayout(tuple(shape), dtype.nbytes, tuple(stride * dtype.nbytes for stride in strides))


def row_major(dtype: DataType, shape: Sequence[int]) -> SharedLayout:
    return strided(dtype, shape, [math.prod(shape[axis + 1 :]) for axis in range(len(shape))])


def _can_swizzle(dtype: DataType, shape: Sequence[int], width: int) -> bool:
    return len(shape) >= 2 and shape[-2] % 8 == 0 and shape[-1] * dtype.nbytes % width == 0


def swizzled(dtype: DataType, shape: Sequence[int], width: int) -> SharedLayout:
    """Strips of `width` bytes: 32, 64 or 128."""
    stacks = len(shape) >= 2 and shape[-2] in (2, 4) and shape[-1] * dtype.nbytes == width  # several share a pattern
    if width not in SWIZZLES or not (stacks or _can_swizzle(dtype, shape, width)):
        raise CompileError(
            f"a {width}-byte swizzle does not fit {dtype}{list(shape)}: it takes a multiple of 8 rows, "
            "each a whole number of strips of 32, 64 or 128 bytes, or else 2 or 4 rows of one strip"
        )
    outer = row_major(dtype, shape).strides[:-2]
    return SharedLayout(tuple(shape), dtype.nbytes, (*outer, width, dtype.nbytes), width)


def default_shared_layout(dtype: DataType, shape: Sequence[int]) -> SharedLayout:
    width = next((width for width in SWIZZLES if _can_swizzle(dtype, shape, width)), 0)
    return swizzled(dtype, shape, width) if width else row_major(dtype, shape)
