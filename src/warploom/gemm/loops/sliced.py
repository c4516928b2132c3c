"""Packed weights without wgmma: all warps copy and all multiply, over a ring of `copy_async` stages.

Warps lie along N, so that each weight is decoded once, and along K, so that a narrow layer still fills a block.
"""

from __future__ import annotations

from collections.abc import Iterator

from warploom.dtypes import float32
from warploom.gemm.costs import Rates, Work
from warploom.gemm.formats.packed import PIECE, Packed
from warploom.gemm.loops.base import MainLoop
from warploom.gemm.loops.streaming import Streaming
from warploom.gemm.outlet import Outlet
from warploom.gemm.problem import Problem, Tiling
from warploom.lang.values import Int, RegisterTensor
from warploom.pipeline import Job, StreamK, Tiles
from warploom.pipeline.inbox import Inbox, as_quads
from warploom.quant.packing import TILE_K
from warploom.targets import Target

# As (tokens, rows, warps along N, warps along K, blocks on a multiprocessor).
SHAPES = (
    (8, 32, 1, 4, 2),
    (16, 32, 1, 4, 2),
    (16, 64, 2, 2, 2),
    (16, 128, 4, 1, 3),
    (32, 64, 2, 4, 1),
    (64, 64, 2, 2, 1),
    (64, 128, 4, 1, 2),
    (64, 256, 8, 1, 1),
)
STREAMED = (16, 64), (32, 64), (64, 128)
LEAST_STAGES, MOST_STAGES = 3, 4
STORED_AT_ONCE = 64  # tokens: a taller tile has no registers for its whole residual


class Sliced(MainLoop):
    rates = Rates.fitted("sliced")

    def run(self) -> None:
        t = self.tiling
        self.wait_for_previous_kernel()
        for job in self.schedule:
            for sums, y in self.schedule.summed(self.joined(self.multiply(job))):
                self.put(Outlet(t, self.out, self.epilogue, (min(t.m, STORED_AT_ONCE), t.n)), sums, job, 0, y)

    def multiply(self, job: Job) -> RegisterTensor:
        """The sums of each slice."""
        t, dtype, parts = self.tiling, self.a.values.dtype, self.format.parts(self.tiling, self.a, self.b)
        slices, ahead, rows = t.k // TILE_K, t.stages - 1, job.rows(t.m)
        *weights, strips = stages = [part.stages(t.stages) for part in parts]
        landings = [part.landing(tiles) for part, tiles in zip(parts, stages, strict=True)]
        x_tiles = self.shared_tensor(dtype=dtype, shape=[t.stages, slices, t.m, TILE_K], alias=strips)

        def copy(number: int, step: Int) -> None:
            """Past the end of the job it reads nothing."""
            part, tile = parts[number], landings[number][step % t.stages]
            at, wanted = part.offsets(job, job.first + step), job.first + step < job.end
            if part.weights:  # one block of tokens reads each weight once
                self.copy_async(part.view, tile, at, evict="first" if t.m <= 16 else None, mask=wanted)
            else:  # x is the last part
                self.copy_async(part.view, tile.permute(1, 0, 2), at, [1, 0, 2], rows=rows, mask=wanted)
                self.copy_async_commit_group()

        self.sync()  # the last job is done with this memory
        for early in range(ahead):
            for number in self.static_range(len(parts)):
                copy(number, early)
        total = self.register_tensor(dtype=float32, shape=[slices, t.n, t.m], init=0)
        for step in self.range(job.end - job.first, unroll=1):
            stage = step % t.stages
            self.copy_async_wait_group(ahead - 1)
            self.sync()  # this stage has landed for all, and all have left the one that is refilled

            def piece(k: int, stage: Int = stage) -> RegisterTensor:
                return self.load_shared(x_tiles[stage, :, :, k : k + PIECE])

            codes = self.format.read(*(tiles[stage] for tiles in weights))
            for number in codes.multiply(piece, total):
                if number < len(parts):
                    copy(number, step + ahead)
        self.allow_next_kernel()
        self.copy_async_wait_group(0)
        self.sync()
        for tiles in stages:
            self.free_shared(tiles)
        return total

    def joined(self, sums: RegisterTensor) -> RegisterTensor:
        """Adds the slices, in the memory that the stages have left."""
        slices, rows, tokens = sums.shape
        sums = sums.reshape(slices * rows, tokens)
        if slices == 1:
            return sums
        inbox, quads = Inbox(slices, rows, tokens, 1), as_quads(sums)
        self.store_shared(inbox.parts.permute(1, 0, 2, 3), quads.reshape(len(quads), slices, *inbox.parts.shape[2:]))
        return inbox.total(tokens)

    @staticmethod
    def tilings(problem: Problem, target: Target) -> Iterator[Tiling]:
        """Where too few stages fit, a multiprocessor takes fewer blocks."""
        format = problem.format
        if not target.has("cp.async") or target.features & {"wgmma", "tcgen05"} or not isinstance(format, Packed):
            return
        for tokens, rows, across, slices, most in SHAPES:
            if tokens <= 16 and target.has("tma"):
                continue  # `Streaming` is faster
            for blocks in range(most, 0, -1):
                t = Tiling(tokens, rows, slices * TILE_K, across * slices, swap=True, blocks_per_sm=blocks)
                if (stages := format.stages(t, target, MOST_STAGES, 0)) >= LEAST_STAGES:
                    break
            lonely = tokens >= 64 and blocks < most  # it needs the warps of the block that did not fit
            yield t._replace(stages=stages, warps=t.warps * (2 if lonely else 1))

    @staticmethod
    def schedules(t: Tiling) -> list[type[Tiles]]:
        return [Tiles, StreamK] if (t.m, t.n) in STREAMED else [Tiles]

    @staticmethod
    def gates(t: Tiling, format: Packed) -> bool:
        return True

    @staticmethod
    def work(t: Tiling, format: Packed) -> Work:
        return Streaming.work(t, format)
