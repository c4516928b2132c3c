"""Packed weights on gfx950, whose loads go straight to LDS: a ring of stages, and no registers spent on it."""

from __future__ import annotations

from collections.abc import Iterator

from warploom.dtypes import float32, int32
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


class Stripwise(Relayed):
    """A tile of 256 tokens, which decodes each weight for twice as many products.

    LDS has no room for two whole steps of it. So x comes in strips of half a step, and one stage serves the weights,
    which go to registers as their step starts.
    """

    def multiply(self, job: Job) -> RegisterTensor:
        t, x, parts = self.tiling, self.a.values, self.format.parts(self.tiling, self.a, self.b)[:-1]
        weights = [part.stages(1) for part in parts]
        landings = [part.landing(tiles) for part, tiles in zip(parts, weights, strict=True)]
        strips = self.shared_tensor(dtype=x.dtype, shape=[t.stages, 1, t.m, STRIP])

        def fetch_weights(step: Int) -> None:
            for part, tiles in zip(parts, landings, strict=True):
                self.copy_async(part.view, tiles[0], part.offsets(job, step), mask=step < job.end)
            self.copy_async_commit_group()

        def fetch_strip(step: Int, first: int, place: Int) -> None:
            self.copy_async(x, strips[place, 0], [job.row, step * TILE_K + first], mask=step < job.end)
            self.copy_async_commit_group()

        fetch_weights(job.first)
        for first in self.static_range(0, TILE_K, STRIP):
            fetch_strip(job.first, first, first // STRIP)
        total = self.register_tensor(dtype=float32, shape=[1, t.n, t.m], init=0)
        place: int32 = 0
        for step in self.range(job.first, job.end, unroll=1):
            for first in self.static_range(0, TILE_K, STRIP):
                self.copy_async_wait_group(1)  # all but the newest strip
                self.sync()
                if first == 0:
                    codes = self.format.read(*(tiles[0] for tiles in weights))
                else:
                    fetch_weights(step + 1)
                fetch_strip(step + 1, first, t.stages - 1 if place == 0 else place - 1)
                pieces = [codes.scaled(first + k) for k in self.static_range(0, STRIP, PIECE)]
                self.add_products(pieces, strips[place], total)
                place = 0 if place == t.stages - 1 else place + 1
        self.copy_async_wait_group(0)
        self.sync()
        return total

    def add_products(self, pieces: list[RegisterTensor], strip: SharedTensor, total: RegisterTensor) -> None:
        """A few tokens at a time, since the sums leave few registers for x."""
        for top in self.static_range(0, self.tiling.m, TOKENS_AT_ONCE):
            tokens = slice(top, top + TOKENS_AT_ONCE)
            sums = total[:, :, tokens]
            for at, weights in enumerate(pieces):
                x = self.load_shared(strip[:, tokens, at * PIECE : (at + 1) * PIECE])
                self.gemm(weights, x.transpose(), sums, policy="row")
            total[:, :, tokens] = sums
            with self.split_warps(1):
                self.sync()  # costs no instruction, and stops clang from reading the whole strip first

    @staticmethod
    def tilings(problem: Problem, target: Target) -> Iterator[Tiling]:
        if isinstance(problem.format, Packed) and is_direct(SQUARE, problem, target):
            yield SQUARE
