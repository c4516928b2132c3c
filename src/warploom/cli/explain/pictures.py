"""Layouts as coloured patches, for the page to draw."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from warploom.ir.memory import SharedMemory
from warploom.layout.banks import WORD
from warploom.layout.register import RegisterLayout

CORNER = 16  # rows and columns that a close-up shows
BANKS = 32


class Patch(NamedTuple):
    row: int
    column: int
    rows: int
    columns: int
    hue: int
    label: str


def _hue(number: int) -> int:
    return (210 + number * 137) % 360  # by the golden angle, so that neighbours differ


def _runs(values: Sequence[Any]) -> Iterator[tuple[int, int, Any]]:
    """The start, length and value of each stretch of equal values."""
    start = 0
    for value, run in groupby(values):
        length = len(list(run))
        yield start, length, value
        start += length


def _holders(layout: RegisterLayout) -> tuple[np.ndarray, np.ndarray]:
    """The first thread that holds each element, and in which register, as matrices. Leading axes count as rows."""
    layout = layout.with_rank(max(2, len(layout.shape)))
    first = np.unique(np.ravel_multi_index(tuple(layout.table), layout.shape), return_index=True)[1]
    return np.divmod(first.reshape(-1, layout.shape[-1]), layout.num_registers)


def by_warp(layout: RegisterLayout, warp_size: int) -> list[Patch]:
    """The whole tile."""
    return [
        Patch(row, column, rows, columns, _hue(warp), f"warp {warp}")
        for row, rows, warps in _runs((_holders(layout)[0] // warp_size).tolist())
        for column, columns, warp in _runs(warps)
    ]


def by_thread(layout: RegisterLayout) -> list[Patch]:
    """Its first elements, each with its thread and its place among that thread's elements."""
    threads, registers = (matrix[:CORNER, :CORNER].tolist() for matrix in _holders(layout))
    patches = []
    for row, places in enumerate(registers):
        vectors = [(thread, place - column) for column, (thread, place) in enumerate(zip(threads[row], places))]
        for column, length, (thread, _) in _runs(vectors):
            held = f"{places[column]}" + f"-{places[column] + length - 1}" * (length > 1)
            patches.append(Patch(row, column, 1, length, _hue(thread), f"{thread}:{held}"))
    return patches


def piece_length(tiles: SharedMemory) -> int:
    """The elements that `by_bank` draws as one: 16 bytes, where every row is made of such pieces."""
    layout = tiles.layout
    whole = all(size % 16 == 0 for size in (*layout.strides[:-1], layout.shape[-1] * layout.element_bytes))
    return 16 // layout.element_bytes if whole and layout.strides[-1] == layout.element_bytes else 1


def by_bank(tiles: SharedMemory) -> list[Patch]:
    """The first pieces of its first rows, each with the banks that it lies in."""
    shape, length = tiles.layout.shape, piece_length(tiles)
    words = max(1, length * tiles.layout.element_bytes // WORD)
    patches = []
    for row in range(min(shape[-2] if len(shape) > 1 else 1, CORNER // 2)):
        for column in range(min(shape[-1] // length, CORNER)):
            position = [*[0] * len(shape), row, column * length][-len(shape) :]
            bank = (tiles.start + tiles.layout.offset(position)) // WORD % BANKS
            label = f"{bank}" + f"-{bank + words - 1}" * (words > 1)
            patches.append(Patch(row, column, 1, 1, _hue(bank // words), label))
    return patches
