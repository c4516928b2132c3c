"""The tilings of the dense Hopper kernel that are worth having, and its launch with the likeliest."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from torch import Tensor

from warploom.kernels.dense_common import Operands
from warploom.kernels.hopper import HopperGemm
from warploom.kernels.persistent import Tiling
from warploom.ops.choices import pick
from warploom.ops.costs import Menu, Rates
from warploom.ops.persistent import SHARED_BYTES, describe, filled, launch_persistent, work
from warploom.targets import Target

# Widths of Y for one, two and three consumers, without and with the swap.
WIDTHS = {
    False: {1: (32, 64, 96, 128), 2: (112, 128, 192, 224, 256)},
    True: {
        1: (8, 16, 24, 32, 48, 64, 80, 96, 112, 128),
        2: (32, 48, *range(64, 257, 16), 168, 200),
        3: (64, 128, 144, 160, 176, 200),
    },
}

RATES = Rates(
    launch=0.067, alone=0.034, crowding=0.0102, cluster=0.533, step=0.00713, multiply=0.0158, narrow_multiply=0.03,
    arithmetic=0.001, serial_multiply=0.19, serial_arithmetic=0.005, read=0.000674, load=0.00111, missing=0.0123,
    l2=0.0536, memory=0.291, reread=0.0178, latency=0.443, tile=2.03, store=0.0288, last_store=0.0562, reduce=0.909,
    reduce_area=1.09, sharpness=2.28,
)  # fmt: skip

_kernel = cache(HopperGemm)


def _shapes() -> Iterator[Tiling]:
    for swap, by_consumers in WIDTHS.items():
        for consumers, widths in by_consumers.items():
            for width in widths:
                area = consumers * width
                for depth in (128, 256) if area <= 16 else (128,) if area <= 128 else (64,):
                    t = Tiling(consumers, width, depth, swap=swap)
                    yield t
                    if width >= 64:
                        yield replace(t, peers=2)
                    if consumers == 1 and swap and (width > 16 or depth == 256):
                        yield from (replace(t, split_k=splits) for splits in ((2, 4) if width in (16, 64) else (2,)))


def _suits(t: Tiling, operands: Operands) -> bool:
    tile_m, tile_n = t.oriented(t.tile_x, t.tile_y)
    if (not operands.a_along_k and tile_m % 64) or (not operands.b_along_k and tile_n // t.peers % 64):
        return False  # such an operand is loaded in strips of 64 rows
    return t.depth == 64 or tile_n // t.peers % 8 == 0  # a share of several strips must be whole swizzle patterns


def _completed(t: Tiling, operands: Operands) -> Tiling:
    size, stage = operands.out_dtype.nbytes, 2 * t.depth * (t.tile_x + t.tile_y)
    room = SHARED_BYTES // 2 if stage <= 20 << 10 and t.tile_y <= 16 else SHARED_BYTES  # half lets the next kernel in
    # A tile held back takes half as many registers again, which a bias or an activation may need.
    widest = 128 if operands.activation else 192 if operands.bias else 256
    defer = t.consumers == 2 and size == 2 and operands.out_aligned and t.tile_y <= widest
    return filled(replace(t, defer=defer), stage, size, room, wide=not defer)


@cache
def menu(operands: Operands) -> Menu[Tiling]:
    tilings = [_completed(t, operands) for t in _shapes() if _suits(t, operands)]
    return Menu({t: work(t, 2) for t in tilings}, (2, 2, operands.out_dtype.nbytes), RATES)


def hopper_product(
    a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor, activation: str | None, target: Target,
    tiling: Tiling | None = None,
) -> None:  # fmt: skip
    operands = describe(a, b, bias, out, activation)
    (batches, m, n), k = out.shape, a.shape[2]
    tiling = tiling or pick(menu(operands).ranked(batches, m, n, k, target.sms))
    launch_persistent(_kernel(tiling, operands), target.sms, a, b, bias, out)
