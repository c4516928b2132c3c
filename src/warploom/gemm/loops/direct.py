"""Packed weights on gfx950, whose loads go straight to LDS: a ring of stages, and no registers spent on it."""

from __future__ import annotations

from collections.abc import Iterator

from warploom.dtypes import float32, int32
from warploom.gemm.formats.packed import PIECE
from warploom.gemm.loops.relayed import Relayed, is_direct, relayed_tilings
from warploom.gemm.problem import Problem, Tiling
from warploom.lang.values import Int, RegisterTensor
from warploom.pipeline import Job
from warploom.quant.packing import TILE_K
from warploom.targets import Target

MOST_STAGES = 3


class Direct(Relayed):
    def multiply(self, job: Job) -> RegisterTensor:
        t, x, parts = self.tiling, self.a.values, self.format.parts(self.tiling, self.a, self.b)[:-1]
        weights = [part.stages(t.stages) for part in parts]
        landings = [part.landing(tiles) for part, tiles in zip(parts, weights, strict=True)]
        x_tiles, ahead = self.shared_tensor(dtype=x.dtype, shape=[t.stages, 1, t.m, TILE_K]), t.stages - 1

        def fill(step: Int, stage: Int) -> None:
            """Waits count loads, so every step makes as many. Those past the end of the job read nothing."""
            at, wanted = job.first + step, job.first + step < job.end
            for part, tiles in zip(parts, landings, strict=True):
                self.copy_async(part.view, tiles[stage], part.offsets(job, at), mask=wanted)
            self.copy_async(x, x_tiles[stage, 0], [job.row, at * TILE_K], mask=wanted)
            self.copy_async_commit_group()

        for early in range(ahead):
            fill(early, early)
        total = self.register_tensor(dtype=float32, shape=[1, t.n, t.m], init=0)
        stage: int32 = 0  # with `%`, clang would keep a counter for each address
        for step in self.range(job.end - job.first, unroll=1):
            self.copy_async_wait_group(ahead - 1)
            self.sync()  # this stage has landed for all, and all have left the one that is refilled
            fill(step + ahead, ahead if stage == 0 else stage - 1)

            def piece(k: int, stage: Int = stage) -> RegisterTensor:
                return self.load_shared(x_tiles[stage, :, :, k : k + PIECE])

            for _ in self.format.read(*(tiles[stage] for tiles in weights)).multiply(piece, total):
                pass
            stage = 0 if stage == ahead else stage + 1
        self.copy_async_wait_group(0)
        self.sync()
        return total

    @staticmethod
    def tilings(problem: Problem, target: Target) -> Iterator[Tiling]:
        for t in relayed_tilings(problem, target, any_format=True):
            if is_direct(t, problem, target):
                yield t._replace(stages=problem.format.stages(t, target, MOST_STAGES, 0))
