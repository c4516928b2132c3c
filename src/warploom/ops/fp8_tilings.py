"""The tilings of the Hopper FP8 kernel that are worth having."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from warploom.kernels.fp8_operands import BLOCK, Fp8Operands
from warploom.kernels.persistent import Tiling
from warploom.ops.costs import Menu, Rates
from warploom.ops.persistent import SHARED_BYTES, filled, work

RATES = Rates(
    launch=0.88,
    alone=0.114,
    cluster=0.0131,
    step=0.0163,
    multiply=0.00226,
    narrow_multiply=0.03,
    arithmetic=0.000829,
    serial_multiply=0.355,
    serial_arithmetic=0.00165,
    read=0.00522,
    load=0.00797,
    missing=0.00523,
    l2=0.0559,
    memory=0.321,
    latency=0.543,
    tile=0.277,
    store=0.148,
    last_store=0.0247,
    reduce=0.625,
    reduce_area=0.703,
    sharpness=2.55,
)


def _shapes() -> Iterator[Tiling]:
    for width in 8, 16, 32:
        for consumers, blocks in (1, 2), (1, 4), (2, 2):
            yield from (Tiling(consumers, width, blocks * BLOCK, swap=True, split_k=splits) for splits in (1, 2))
    for consumers, width in (1, 48), (1, 64), (1, 96), (2, 48), (2, 64), (2, 96):
        yield from (Tiling(consumers, width, 2 * BLOCK, swap=True, split_k=splits) for splits in (1, 2))
    for width in 32, 56, 64, 96, 128:
        t = Tiling(1, width, 2 * BLOCK)
        yield from (t, replace(t, peers=2), replace(t, split_k=2)) if width % 16 == 0 else [t]
    for consumers, slabs, width in (
        (2, 1, 96),
        (2, 1, 128),
        (2, 1, 160),
        (2, 1, 192),
        (2, 2, 96),
        (2, 2, 128),
        (3, 1, 128),
    ):
        yield from (Tiling(consumers, width, BLOCK, slabs=slabs, peers=peers) for peers in (1, 2))


def _completed(t: Tiling, operands: Fp8Operands) -> Tiling:
    tile_m, _ = t.oriented(t.tile_x, t.tile_y)
    scales = t.depth // BLOCK * 4 * (tile_m + 2) + 128
    stage = t.depth * (t.tile_x + t.tile_y) + scales
    # A shallow ring streams better, and half of the memory lets the next kernel in.
    room = SHARED_BYTES if t.tile_y > 16 or not t.swap else SHARED_BYTES // 2 if t.depth <= 256 else 170 << 10
    return filled(t, stage, operands.out_dtype.nbytes, room)


@cache
def menu(operands: Fp8Operands) -> Menu[Tiling]:
    tilings = [_completed(t, operands) for t in _shapes()]
    works = {t: work(t, 1, scaled=t.tile_x * t.tile_y * t.depth / BLOCK) for t in tilings}
    return Menu(works, (1, 1, operands.out_dtype.nbytes), RATES)
