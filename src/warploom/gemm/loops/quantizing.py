"""Hopper, 8-bit weights and a few rows of 16-bit activations, which each block quantises for itself.

That repeats the work in every block, but it hides under the stream of weights, and spares a launch. Each stage has a
team of warps, which fills in its activations while TMA brings its weights. The consumers are those of `Promoted`.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce

from warploom.dtypes import float32, int32
from warploom.gemm.costs import Work
from warploom.gemm.formats.base import Format, Part
from warploom.gemm.formats.fp8 import RUN, BlockFp8, quantized_blocks
from warploom.gemm.formats.rowwise import encoded, magnitudes, row_scales
from warploom.gemm.loops.feed import Feed
from warploom.gemm.loops.promoted import Promoted
from warploom.gemm.loops.wgmma import SHARED_BYTES, filled, slabs
from warploom.gemm.problem import Operand, Problem, Tiling, suits_tma
from warploom.lang.values import Int, RegisterTensor, cdiv
from warploom.layout import row_major
from warploom.layout.register import coalesced
from warploom.pipeline import Job, Persistent, Tiles
from warploom.pipeline.outbox import above
from warploom.pipeline.ring import Cursor
from warploom.pipeline.schedule import Plane
from warploom.quant.fp8 import BLOCK
from warploom.targets import Target

HELD, PIECE = 2048, 1024  # values that a warp loads at one time, and that it quantises at one time
FEW_WARPS = 12  # two blocks of so many have registers enough on one multiprocessor

# As rows, warpgroups, depth, stages and splits.
SHAPES = (
    (8, 1, 256, 6, 1),
    (8, 2, 256, 5, 1),
    (8, 1, 512, 4, 2),
    (8, 1, 256, 4, 4),
    (16, 1, 256, 5, 1),
    (16, 2, 256, 5, 1),
    (16, 1, 256, 8, 2),
    (24, 1, 256, 5, 1),
    (24, 1, 256, 5, 2),
    (32, 1, 256, 4, 1),
    (32, 1, 256, 4, 2),
)


class WeightFeed(Feed):
    def _parts(self, b: Operand) -> list[Part]:
        return [part for part in Feed._parts(self, b) if part.row_axis is None]


class Quantizing(Promoted):
    """`a.factors`, if given, holds the static scale of every row."""

    quantizes, overlaps = True, False

    def other_warps(self) -> int:
        return 1 + _quantizers(self.tiling)

    def run(self) -> None:
        t, team = self.tiling, _quantizers(self.tiling) // self.tiling.stages
        self.feed, self.by_blocks = WeightFeed(self, t.warps), isinstance(self.format, BlockFp8)
        weights, *of_b = self.feed.stages
        self.codes = self.shared_tensor(dtype=weights.dtype, shape=[t.stages, t.m, t.k])
        shape = [t.stages, t.k // BLOCK, t.m] if self.by_blocks else [t.m]
        self.scales = self.shared_tensor(dtype=float32, shape=shape, layout=row_major(float32, shape))
        self.stages = [weights, self.codes, self.scales, *of_b]
        self.quantized = self.mbarrier.alloc(counts=[team] * t.stages)
        self.attrs.min_blocks_per_sm = self.work(t, self.format).fits  # the second is the next kernel's
        if self.routing is None:
            self.assume(self.a.values.shape[0] <= t.m)

        with self.single_warp(t.warps):
            self.feed.produce()
        with self.warp_group(t.warps + 1, _quantizers(t)):
            self.wait_for_previous_kernel()
            if not self.by_blocks:
                self.scale_rows()
            with self.split_warps(1) as warp:
                self.quantize(warp // team, warp % team, team)
        with self.warp_group(0, t.warps), self.split_warps(4) as group:
            self.consume(group)

    def take(self, cursor: Cursor) -> Int:
        self.mbarrier.wait(self.quantized[cursor.stage], cursor.phase)
        return self.feed.ring.take(cursor)

    def quantize(self, stage: Int, member: Int, team: int) -> None:
        """A warp loads its rows a lap ahead. Those that the job lacks keep junk, which reaches no result."""
        t, cursor = self.tiling, self.feed.ring.cursor()
        shape = [PIECE // t.k, t.k]
        tops = [member * shape[0] + top for top in self.static_range(0, t.m, team * shape[0])]
        for job in self.schedule:
            rows = self.a.values.shape[0] if job.group is None else 1
            x = above(self.a.values, None if job.group is None else job.row + rows)
            for step in self.range(job.first, job.end, unroll=1):
                if cursor.stage == stage:
                    pieces = [self.load_global(x, offsets=[job.row + top, step * t.k], shape=shape) for top in tops]
                    self.mbarrier.wait(self.feed.ring.empty[stage], cursor.phase ^ 1)
                    for top, values in zip(tops, pieces, strict=True):
                        self.annotate_layout(values, coalesced(shape, self.num_threads, RUN, [1, 0]))
                        if top < rows:
                            self.write(values, stage, top)
                    self.fence.proxy_async()
                    self.sync()
                    with self.single_thread():
                        self.mbarrier.arrive(self.quantized[stage])
                cursor.advance()

    def write(self, values: RegisterTensor, stage: Int, top: Int) -> None:
        if self.by_blocks:
            codes, scales = quantized_blocks(values)
            self.store_shared(self.scales[stage], scales.transpose(), offsets=[0, top])
        else:
            scales = self.load_shared(self.scales[top : top + len(values)])
            codes = encoded(values, scales.unsqueeze(1), self.codes.dtype)
        self.store_shared(self.codes[stage], codes, offsets=[top, 0])

    def scale_rows(self) -> None:
        """Finds each row's largest value, while the first weights arrive."""
        x, rows, warps = self.a.values, self.tiling.m, _quantizers(self.tiling)
        found = self.shared_tensor(dtype=int32, shape=[warps, rows], layout=row_major(int32, [warps, rows]))
        pieces = self.before_launch(cdiv(x.shape[1], HELD))
        with self.split_warps(1) as warp:
            peaks = self.register_tensor(dtype=int32, shape=[rows], init=0)
            for number in self.range(warp, x.shape[0] * pieces, warps, unroll=1):
                row, piece = self.fast_divmod(number, pieces)
                values = self.load_global(x[row], offsets=[piece * HELD], shape=[HELD])
                peak = self.max(magnitudes(values), dim=0, keepdim=True)
                peaks = self.where(self.arange(rows) == row, self.maximum(peaks, peak), peaks)
            self.store_shared(found[warp], peaks)
        self.sync()
        peaks = reduce(self.maximum, [self.load_shared(found[warp]) for warp in self.static_range(warps)])
        self.store_shared(self.scales, row_scales(peaks, self.a.factors, self.codes.dtype))
        self.sync()

    def row_factors(self, job: Job, down: Int, count: int) -> RegisterTensor | None:
        return None if self.by_blocks else self.load_shared(self.scales[down : down + count])

    @staticmethod
    def tilings(problem: Problem, target: Target) -> Iterator[Tiling]:
        """Of grouped products it takes those whose jobs have one row. With a scale for each row, every block first
        searches all of x, which pays only for few rows and few splits."""
        routing, by_blocks = problem.routing, isinstance(problem.format, BlockFp8)
        x = problem.unquantized and problem.unquantized.values
        if target.has("wgmma") and x and suits_tma(problem.b) and suits_tma(x) and x.form.row_alignment == 16:
            for rows, groups, depth, stages, splits in SHAPES:
                if (routing is None or routing.ids) if by_blocks else (routing is None and rows == 8 and splits <= 2):
                    t = slabs(groups, rows, depth, swap=True)._replace(splits=splits)
                    t = filled(t, problem, SHARED_BYTES, wide=False)
                    yield t._replace(stages=min(stages, t.stages))

    @staticmethod
    def schedules(t: Tiling) -> list[type[Tiles]]:
        return [Plane if t.splits > 1 else Persistent]

    @staticmethod
    def work(t: Tiling, format: Format) -> Work:
        work = Promoted.work(t, format)._replace(quantizes=True, searches=not isinstance(format, BlockFp8))
        return work if t.warps + 1 + _quantizers(t) <= FEW_WARPS else work._replace(fits=1, resident=1)


def _quantizers(t: Tiling) -> int:
    """Their number, in warps."""
    return t.stages * t.m * t.k // HELD
