"""Hopper, for FP8 that is scaled by whole rows: the widest tiles, which have no registers for a promotion.

The tensor cores' own sums drop low bits. With terms of both signs that loses about as much as rounding the result to
16 bits does, but with terms of one sign the loss grows with K.
"""

from __future__ import annotations

from collections.abc import Iterator

from warploom.gemm.loops.promoted import Promoted, may_skip_promotion
from warploom.gemm.loops.wgmma import SHARED_BYTES, Wgmma, filled, slabs
from warploom.gemm.problem import Problem, Tiling, suits_tma
from warploom.quant.fp8 import BLOCK
from warploom.targets import Target


class Unpromoted(Wgmma):
    rates = Promoted.rates

    @staticmethod
    def tilings(problem: Problem, target: Target) -> Iterator[Tiling]:
        if target.has("wgmma") and may_skip_promotion(problem) and all(map(suits_tma, (problem.a, problem.b))):
            for width in 224, 256:
                yield filled(slabs(2, width, BLOCK), problem, SHARED_BYTES, wide=True)
