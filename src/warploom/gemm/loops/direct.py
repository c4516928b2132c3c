"""Packed weights on gfx950, whose loads go straight to LDS: a ring of stages, and no registers spent on it.

Waits count loads, so every step makes as many. Those past the end of the job read nothing.
"""

from __future__ import annotations

from collections.abc import Iterator

from warploom.dtypes import float32, int32
from warploom.gemm.formats.base import Stages
from warploom.gemm.formats.packed import PIECE, STRIP, Packed
from warploom.gemm.loops.relayed import Relayed, is_direct, relayed_tilings
from warploom.gemm.problem import Problem, Tiling
from warploom.lang.values import Int, RegisterTensor
from warploom.lang.views import SharedTensor
from warploom.pipeline import Job
from warploom.quant.packing import TILE_K
from warploom.targets import Target

MOST_STAGES = 3
SQUARE = Tiling(256, 256, TILE_K, warps=8, stages=3, swap=True)  # its stages are strips of x
TOKENS_AT_ONCE = 64


class Direct(Relayed):
    def multiply(self, job: Job) -> RegisterTensor:
        self.parts = self.format.parts(self.tiling, self.a, self.b)[:-1]
        total = self.register_tensor(dtype=float32, shape=[1, self.tiling.n, self.tiling.m], init=0)
        self.add_steps(job, total)
        self.copy_async_wait_group(0)
        self.sync()
        return total

    def add_steps(self, job: Job, total: RegisterTensor) -> None:
        t, x, ahead = self.tiling, self.a.values, self.tiling.stages - 1
        weights, landings = self.stages_of_weights(t.stages)
        x_tiles = self.shared_tensor(dtype=x.dtype, shape=[t.stages, 1, t.m, TILE_K])

        def fill(step: Int, stage: Int) -> None:
            self.fetch_weights(job, step, [tiles[stage] for tiles in landings])
            self.copy_async(x, x_tiles[stage, 0], [job.row, step * TILE_K], mask=step < job.end)
            self.copy_async_commit_group()

        for early in range(ahead):
            fill(job.first + early, early)
        stage: int32 = 0  # with `%`, clang would keep a counter for each address
        for step in self.range(job.first, job.end, unroll=1):
            self.copy_async_wait_group(ahead - 1)
            self.sync()  # this stage has landed for all, and all have left the one that is refilled
            fill(step + ahead, ahead if stage == 0 else stage - 1)

            def piece(k: int, stage: Int = stage) -> RegisterTensor:
                return self.load_shared(x_tiles[stage, :, :, k : k + PIECE])

            for _ in self.format.read(*(tiles[stage] for tiles in weights)).multiply(piece, total):
                pass
            stage = 0 if stage == ahead else stage + 1

    def stages_of_weights(self, count: int) -> tuple[Stages, Stages]:
        """As they are read, and as copies land in them."""
        weights = [part.stages(count) for part in self.parts]
        return weights, [part.landing(tiles) for part, tiles in zip(self.parts, weights, strict=True)]

    def fetch_weights(self, job: Job, step: Int, tiles: list[SharedTensor]) -> None:
        for part, tile in zip(self.parts, tiles, strict=True):
            self.copy_async(part.view, tile, part.offsets(job, step), mask=step < job.end)

    @staticmethod
    def tilings(problem: Problem, target: Target) -> Iterator[Tiling]:
        for t in relayed_tilings(problem, target, any_format=True):
            if is_direct(t, problem, target):
                yield t._replace(stages=problem.format.stages(t, target, MOST_STAGES, 0))


class Stripwise(Direct):
    """A tile of 256 tokens, which decodes each weight for twice as many products.

    LDS has no room for two whole steps of it. So x comes in strips of half a step, and one stage serves the weights,
    which go to registers as their step starts.
    """

    def add_steps(self, job: Job, total: RegisterTensor) -> None:
        t, x, last = self.tiling, self.a.values, self.tiling.stages - 1
        weights, landings = ([tiles[0] for tiles in stages] for stages in self.stages_of_weights(1))
        strips = self.shared_tensor(dtype=x.dtype, shape=[t.stages, 1, t.m, STRIP])

        def fetch_strip(step: Int, first: int, place: Int) -> None:
            self.copy_async(x, strips[place, 0], [job.row, step * TILE_K + first], mask=step < job.end)
            self.copy_async_commit_group()

        self.fetch_weights(job, job.first, landings)
        for first in self.static_range(0, TILE_K, STRIP):
            fetch_strip(job.first, first, first // STRIP)
        place: int32 = 0
        for step in self.range(job.first, job.end, unroll=1):
            for first in self.static_range(0, TILE_K, STRIP):
                self.copy_async_wait_group(1)  # all but the newest strip
                self.sync()
                if first == 0:
                    codes = self.format.read(*weights)
                else:
                    self.fetch_weights(job, step + 1, landings)
                    self.copy_async_commit_group()
                fetch_strip(step + 1, first, last if place == 0 else place - 1)
                pieces = [codes.scaled(first + k) for k in self.static_range(0, STRIP, PIECE)]
                self.add_products(pieces, strips[place], total)
                place = 0 if place == last else place + 1

    def add_products(self, pieces: list[RegisterTensor], strip: SharedTensor, total: RegisterTensor) -> None:
        """A few tokens at a time, since the sums leave few registers for x."""
        for top in self.static_range(0, self.tiling.m, TOKENS_AT_ONCE):
            tokens = slice(top, top + TOKENS_AT_ONCE)
            sums = total[:, :, tokens]
            for at, weights in enumerate(pieces):
                x = self.load_shared(strip[:, tokens, at * PIECE : (at + 1) * PIECE])
                self.gemm(weights, x.transpose(), sums, policy="row")
            total[:, :, tokens] = sums
            self.fence.scheduling()  # or clang would read the whole strip first

    @staticmethod
    def tilings(problem: Problem, target: Target) -> Iterator[Tiling]:
        if isinstance(problem.format, Packed) and is_direct(SQUARE, problem, target):
            yield SQUARE
