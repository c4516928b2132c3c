"""Packed weights on AMD, where no copy is asynchronous: the next step's tiles wait in registers.

Warps lie as in the sliced loop. One stage is enough, which leaves room in LDS for a tile of 128 tokens.
"""

from __future__ import annotations

from collections.abc import Iterator

from warploom.dtypes import float32
from warploom.gemm.formats.base import Part
from warploom.gemm.formats.packed import PIECE, STRIP, Packed
from warploom.gemm.loops.sliced import Sliced
from warploom.gemm.problem import Problem, Tiling
from warploom.lang.values import RegisterTensor
from warploom.lang.views import SharedTensor
from warploom.layout import strided
from warploom.pipeline import Job
from warploom.pipeline.relay import Leg, Relay
from warploom.quant.packing import TILE_K
from warploom.targets import Target

# As (tokens, rows, warps along N, warps along K).
SHAPES = (
    (16, 32, 1, 4),
    (16, 64, 2, 2),
    (16, 128, 4, 1),
    (32, 64, 2, 2),
    (32, 128, 4, 1),
    (64, 64, 4, 1),
    (64, 128, 8, 1),
)
TALL = (128, 128, 8, 1)  # each weight is decoded for twice as many products
WIDE = (128, 256, 8, 1)  # and x is read for twice as many, but 8-bit codes or small groups would spill


def row_pitch(target: Target) -> int:
    """Of x. MFMA reads 8 bytes at a time, which conflicts under any swizzle of 16-byte pieces, so rows are padded."""
    return TILE_K + (16 if target.name == "gfx950" else 4)  # which reads 16, from twice the banks


class Relayed(Sliced):
    def multiply(self, job: Job) -> RegisterTensor:
        t, x = self.tiling, self.a.values
        slices, pitch, rows = t.k // TILE_K, row_pitch(self.target), job.rows(t.m)
        shape = [1, slices, t.m, TILE_K]
        padded = strided(x.dtype, shape, [slices * t.m * pitch, t.m * pitch, pitch, 1])
        x_tiles = self.shared_tensor(dtype=x.dtype, shape=shape, layout=padded)

        def of_weights(part: Part, tiles: SharedTensor) -> Leg:
            return Leg(
                part.landing(tiles), lambda step: {"src": part.view, "offsets": part.offsets(job, job.first + step)}
            )

        def of_x(k: int) -> Leg:
            """A strip at a time, so that the lanes that store together span two rows and all the banks."""
            strip = x_tiles[:, k // TILE_K, :, k % TILE_K : k % TILE_K + STRIP]
            return Leg(strip, lambda step: {"src": x, "offsets": [job.row, (job.first + step) * t.k + k], "rows": rows})

        parts = self.format.parts(t, self.a, self.b)[:-1]
        stages = [part.stages(1) for part in parts]
        weights = [of_weights(part, tiles) for part, tiles in zip(parts, stages, strict=True)]
        total = self.register_tensor(dtype=float32, shape=[slices, t.n, t.m], init=0)
        for _ in Relay(job.end - job.first, weights + [of_x(k) for k in self.static_range(0, t.k, STRIP)]):
            codes = self.format.read(*(tiles[0] for tiles in stages))
            for _ in codes.multiply(lambda k: self.load_shared(x_tiles[0, :, :, k : k + PIECE]), total):
                pass
        return total

    def joined(self, sums: RegisterTensor) -> RegisterTensor:
        return self.sum(sums, dim=0)

    @staticmethod
    def tilings(problem: Problem, target: Target) -> Iterator[Tiling]:
        return (t for t in relayed_tilings(problem, target) if not is_direct(t, problem, target))


def relayed_tilings(problem: Problem, target: Target, any_format: bool = False) -> Iterator[Tiling]:
    if target.vendor == "amd" and isinstance(problem.format, Packed):
        light = problem.format.bits == 4 and problem.format.steps <= 1
        for tokens, rows, across, slices in [*SHAPES, TALL] + [WIDE] * (light or any_format):
            t = Tiling(tokens, rows, slices * TILE_K, across * slices, stages=2, swap=True)  # one is in registers
            padding = 2 * (row_pitch(target) - TILE_K) * slices * tokens
            if problem.format.stage_bytes(t) + padding <= target.shared_bytes:
                yield t


def is_direct(t: Tiling, problem: Problem, target: Target) -> bool:
    """A direct load reaches 2 GiB, which gathered rows or the weights of two slices may lie further apart than."""
    gathers = problem.routing is not None and problem.routing.sources is not None
    return target.has("direct_loads") and t.k == TILE_K and not gathers and problem.a.form.compact
