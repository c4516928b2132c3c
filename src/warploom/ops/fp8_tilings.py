"""The tilings of the Hopper FP8 kernel that are worth having."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from warploom.kernels.fp8_operands import Fp8Operands
from warploom.kernels.persistent import Tiling
from warploom.ops.costs import Menu, Rates
from warploom.ops.persistent import SHARED_BYTES, filled, work
from warploom.quant.fp8 import BLOCK

RATES = Rates(
    launch=1.18, alone=0.102, crowding=0.0178, cluster=0.00551, step=0.0548, multiply=0.00406, narrow_multiply=0.03,
    arithmetic=0.000821, serial_multiply=0.705, serial_arithmetic=0.00214, read=0.00409, load=0.00244, missing=0.00925,
    l2=0.0721, memory=0.29, reread=0.0377, latency=0.501, tile=0.311, store=0.188, last_store=0.00552, reduce=0.422,
    reduce_area=0.662, sharpness=2.3,
)  # fmt: skip


def _shapes() -> Iterator[Tiling]:
    for splits in 1, 2:
        yield Tiling(1, 8, 4 * BLOCK, swap=True, split_k=splits)
        for consumers, width in itertools.product((1, 2), (8, 16, 32, 48, 64, 96)):
            yield Tiling(consumers, width, 2 * BLOCK, swap=True, split_k=splits)
    for width in 32, 56, 64, 96, 128:
        t = Tiling(1, width, 2 * BLOCK)
        yield from (t, replace(t, peers=2), replace(t, split_k=2)) if width % 16 == 0 else [t]
    for consumers, slabs, width in (2, 1, 96), (2, 1, 128), (2, 1, 160), (2, 1, 192), (2, 2, 128), (3, 1, 128):
        yield Tiling(consumers, width, BLOCK, slabs=slabs)


def _completed(t: Tiling, operands: Fp8Operands) -> Tiling:
    tile_m, _ = t.oriented(t.tile_x, t.tile_y)
    scales = t.depth // BLOCK * 4 * (tile_m + 2) + 128
    stage = t.depth * (t.tile_x + t.tile_y) + scales
    # A shallow ring streams better, and half of the memory lets the next kernel in.
    room = SHARED_BYTES if t.tile_y > 16 or not t.swap else SHARED_BYTES // 2 if t.depth <= 256 else 170 << 10
    wide = not operands.activation  # which would need too many registers
    return filled(t, stage, operands.out_dtype.nbytes, room, wide, enough=3)


@cache
def menu(operands: Fp8Operands) -> Menu[Tiling]:
    tilings = [_completed(t, operands) for t in _shapes()]
    works = {t: work(t, 1, scaled=t.tile_x * t.tile_y * t.depth / BLOCK) for t in tilings}
    return Menu(works, (1, 1, operands.out_dtype.nbytes), RATES)
