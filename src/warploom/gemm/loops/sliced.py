"""Packed weights without wgmma: all warps copy and all multiply, over a ring of `copy_async` stages.

Warps lie along N, so that each weight is decoded once, and along K, so that a narrow layer still fills a block.
"""

from __future__ import annotations

from collections.abc import Iterator

from warploom.dtypes import float32
from warploom.gemm.costs import Rates, Work
from warploom.gemm.formats.packed import PIECE, STRIP, Packed
from warploom.gemm.loops.base import MainLoop
from warploom.gemm.loops.streaming import Streaming
from warploom.gemm.outlet import Outlet
from warploom.gemm.problem import Problem, Tiling
from warploom.lang.values import Int, RegisterTensor
from warploom.pipeline import Tiles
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
SPARE = 32  # bytes for each row of x, beside the stages and the sums of slices


class Sliced(MainLoop):
    rates = Rates.fitted("packed")

    def run(self) -> None:
        t, x = self.tiling, self.a.values
        slices, ahead = t.k // TILE_K, t.stages - 1
        job, parts = self.schedule.first(), self.format.parts(t, self.a, self.b)[:-1]
        x_tiles = self.shared_tensor(dtype=x.dtype, shape=[t.stages, slices, t.m, TILE_K])
        weights = [self.shared_tensor(dtype=part.view.dtype, shape=[t.stages, *part.shape]) for part in parts]
        evict = "first" if t.m <= 16 else None  # one block of tokens reads each weight once
        rows = job.rows(t.m)

        def copy(step: Int, stage: Int, quarter: int) -> None:
            """Past the end of K it reads nothing."""
            if quarter < len(parts):
                self.copy_async(
                    parts[quarter].view, weights[quarter][stage], parts[quarter].offsets(job, step), evict=evict
                )
            elif quarter >= 2:
                k = (quarter - 2) * STRIP
                for slice_ in self.static_range(slices):
                    self.copy_async(
                        x,
                        x_tiles[stage, slice_, :, k : k + STRIP],
                        [job.row, step * t.k + slice_ * TILE_K + k],
                        rows=rows,
                    )
            if quarter == 3:
                self.copy_async_commit_group()

        self.wait_for_previous_kernel()
        for early in range(ahead):
            for quarter in self.static_range(4):
                copy(early, early, quarter)
        total = self.register_tensor(dtype=float32, shape=[slices, t.n, t.m], init=0)
        for step in self.range(job.end, unroll=1):
            stage = step % t.stages
            self.copy_async_wait_group(ahead - 1)
            self.sync()  # this stage has landed for all, and all have left the one that is refilled

            def piece(k: int, stage: Int = stage) -> RegisterTensor:
                return self.load_shared(x_tiles[stage, :, :, k : k + PIECE])

            codes = self.format.decode(x.dtype, *(tiles[stage] for tiles in weights))
            for quarter in codes.multiply(piece, total):
                copy(step + ahead, (step + ahead) % t.stages, quarter)
        self.allow_next_kernel()
        self.put(Outlet(t, self.out, self.epilogue, (t.m, t.n)), self.sum(total, dim=0), job, 0, 0)

    @staticmethod
    def tilings(problem: Problem, target: Target) -> Iterator[Tiling]:
        if target.has("cp.async") and not target.features & {"wgmma", "tcgen05"} and isinstance(problem.format, Packed):
            for tokens, rows, across, slices in SHAPES:
                t = Tiling(tokens, rows, slices * TILE_K, across * slices, swap=True)
                taken = slices * tokens * (4 * rows * (slices > 1) + SPARE)
                yield t._replace(stages=problem.format.stages(t, target, 4, taken))

    @staticmethod
    def schedules(t: Tiling) -> list[type[Tiles]]:
        return [Tiles]

    @staticmethod
    def work(t: Tiling, format: Packed) -> Work:
        return Streaming.work(t, format)
