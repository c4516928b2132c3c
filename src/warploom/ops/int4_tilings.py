"""The tilings of the W4A16 kernels that are worth having."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from warploom.kernels.int4_common import MMA_TOKENS, Int4Kernel, Operands, Tiling
from warploom.kernels.int4_decode import Int4Decode
from warploom.kernels.int4_portable import Int4Portable
from warploom.kernels.int4_prefill import STAGING_BYTES, Int4Prefill
from warploom.ops.costs import UNIT, Menu, Rates, Work
from warploom.quant.packing import TILE_K
from warploom.targets import Target

RATES = Rates(
    launch=0.107, alone=0.662, crowding=0.0403, cluster=0.00903, step=0.00879, multiply=0.0118, narrow_multiply=0.0144,
    arithmetic=0.00947, serial_multiply=0.148, serial_arithmetic=0.00114, read=0.00433, load=0.00154, missing=0.0137,
    l2=0.0618, memory=0.261, reread=0.553, latency=0.613, tile=1.38, store=0.22, last_store=0.0229, reduce=1.52,
    reduce_area=0.433, sharpness=2.84,
)  # fmt: skip

RESERVED_BYTES = 1536  # of a block's shared memory: the driver's part, barriers and alignment
RING_BYTES = 64 << 10  # of weights: a deeper ring streams worse

# As (tiles, warps, slices, splits), by how many blocks share a multiprocessor.
DECODE = {
    1: [(2, 1, 4, 1), (3, 1, 4, 1), (2, 2, 4, 1), (2, 2, 4, 2), (2, 4, 2, 1), (2, 4, 2, 2), (2, 5, 2, 1), (2, 6, 1, 1),
        (2, 7, 1, 1), (2, 9, 1, 1)],
    2: [(2, 1, 4, 1), (2, 1, 4, 2), (3, 1, 4, 1), (2, 2, 2, 2), (2, 2, 4, 1), (3, 2, 2, 1), (3, 2, 2, 2), (2, 4, 2, 1),
        (2, 4, 2, 2), (2, 7, 1, 1)],
}  # fmt: skip
# As (tokens, tiles, warps, slices).
PORTABLE = [(16, 2, 1, 4), (16, 2, 2, 2), (16, 2, 4, 1), (32, 2, 2, 2), (32, 2, 4, 1), (64, 1, 4, 1), (64, 1, 8, 1)]


class Choice(NamedTuple):
    kind: type[Int4Kernel]
    tiling: Tiling


def _stage_bytes(t: Tiling, operands: Operands) -> int:
    return t.slices * (2 * TILE_K * t.tokens + t.rows * (TILE_K // 2 + 4 * operands.steps * operands.pair_words))


def _parts_bytes(t: Tiling) -> int:
    """Where the warps and blocks that divided K add their sums."""
    return 4 * t.slices * t.rows * max(t.tokens, MMA_TOKENS) * (t.slices * t.splits > 1)


def _stages(t: Tiling, operands: Operands, target: Target, most: int, taken: int = 0) -> int:
    room = (target.shared_bytes + 1024) // t.blocks_per_sm - RESERVED_BYTES - taken
    return min(most, room // _stage_bytes(t, operands))


def _decode(operands: Operands, target: Target) -> Iterator[Tiling]:
    for tokens, (blocks, shapes) in itertools.product((1, 2, 4, 8, 16, 24), DECODE.items()):
        for tiles, warps, slices, splits in shapes:
            t = Tiling(tokens, tiles, warps, 0, slices, splits, blocks)
            if tokens > 16 if blocks == 2 else tokens < 16 and t.rows < 64:
                continue
            most = 2 if blocks == 2 and slices == 1 else round(RING_BYTES / (t.rows * slices * TILE_K // 2))
            yield replace(t, stages=_stages(t, operands, target, most, _parts_bytes(t)))


def _prefill(operands: Operands, target: Target) -> Iterator[Tiling]:
    shapes = [
        *itertools.product((32, 48, 64, 80, 96, 112, 128), [(1, 4), (1, 8), (1, 12), (2, 8)], (1, 2, 3, 4), [1]),
        *itertools.product((32, 48, 64), [(1, 4), (1, 8)], (1, 2, 4), [2]),
        *itertools.product((144, 160), [(1, 8), (1, 12)], (1, 2, 3, 4), [1]),
        *itertools.product([192], [(1, 8)], (1, 2, 4), [1]),
    ]
    for tokens, (tiles, warps), splits, blocks in shapes:
        if splits > 2 and tiles * warps > 8:
            continue
        t = Tiling(tokens, tiles, warps, 0, splits=splits, blocks_per_sm=blocks)
        alone = _stages(t, operands, target, 6)
        staged = _stages(t, operands, target, 6, warps // 4 * 2 * STAGING_BYTES)
        if splits == 1 and operands.out_aligned and staged >= min(alone, 3):
            yield replace(t, stages=staged, staged=True)
        else:
            yield replace(t, stages=alone)


def _portable(operands: Operands, target: Target) -> Iterator[Tiling]:
    for tokens, tiles, warps, slices in PORTABLE:
        t = Tiling(tokens, tiles, warps, 0, slices)
        padding = 4 * 8 * slices * tokens  # of x's rows, on AMD
        yield replace(t, stages=_stages(t, operands, target, 4, _parts_bytes(t) + padding))


def _work(kind: type[Int4Kernel], t: Tiling) -> Work:
    depth, width, narrow = TILE_K * t.slices, max(t.tokens, MMA_TOKENS), kind is not Int4Prefill
    readers = t.warps if narrow else t.rows / 64  # of x
    return Work(
        t.tokens, t.rows, depth, t.stages,
        multiplies=width * t.rows * depth / UNIT, arithmetic=t.rows * depth / 1024,
        reads=depth * (2 * width * readers + t.rows / 2) / 1024, warps=t.warps * t.slices,
        splits=t.splits, fits=t.blocks_per_sm, resident=t.blocks_per_sm, narrow=narrow,
    )  # fmt: skip


@cache
def menu(operands: Operands, target: Target) -> Menu[Choice]:
    wide = (Int4Prefill, _prefill) if target.has("wgmma") else (Int4Portable, _portable)
    kinds = [wide, (Int4Decode, _decode)] if target.has("tma") else [wide]
    choices = [Choice(kind, t) for kind, make in kinds for t in make(operands, target) if t.stages > 1]
    weight_size = 1 / 2 + 4 * operands.pair_words / operands.step
    return Menu({choice: _work(*choice) for choice in choices}, (2, weight_size, operands.out_dtype.nbytes), RATES)
