"""Blackwell, with packed weights: warpgroups decode them into tensor memory, where tcgen05 reads them.

A step passes through three hands. One warp loads its codes and x into a stage. Each warpgroup decodes 128 rows of the
codes into a slot of tensor memory. Another warp multiplies the slot by x, and the tensor cores give both back.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from warploom.dtypes import DataType, float32
from warploom.gemm.costs import Rates, Work
from warploom.gemm.formats.base import Stages
from warploom.gemm.formats.packed import PIECE, Packed
from warploom.gemm.loops.base import MainLoop
from warploom.gemm.loops.feed import Feed
from warploom.gemm.outlet import Outlet
from warploom.gemm.problem import Problem, Tiling, suits_tma
from warploom.lang.tensor_memory import TMemoryScales, TMemoryTensor
from warploom.lang.values import Bool, Int
from warploom.pipeline import StreamK, Tiles
from warploom.pipeline.ring import Cursor, Ring
from warploom.quant.packing import TILE_K, TILE_N
from warploom.targets import Target

ROWS = 128  # of a warpgroup: one for each lane of tensor memory
SLOTS = 4  # for all warpgroups together. They fill half of tensor memory, and the sums may fill the rest
MOST_STAGES = 8
MOST_TOKENS_TO_STREAM = 64  # with more, other blocks are likely to want the same weights from L2
STAGING_BYTES = 4096  # leave a warpgroup at a time
BARRIER_BYTES = 1024  # with alignment

# As tokens, warpgroups and splits.
SHAPES = (
    *itertools.product((32, 64), [1], (1, 2, 4)),
    *itertools.product([128], [1], (1, 2)),
    *itertools.product((192, 256), [1], [1]),
    *itertools.product((64, 96, 128), [2], [1]),
)


class Unpacking(MainLoop):
    rates = Rates.fitted("packed")  # nominal

    def other_warps(self) -> int:
        return 2

    def run(self) -> None:
        t = self.tiling
        self.feed = Feed(self, t.warps + 1, evict="first" if t.m <= MOST_TOKENS_TO_STREAM else None)
        self.depth = SLOTS // t.warpgroups
        self.unpacked = self.mbarrier.alloc(counts=[t.warps] * self.depth)
        self.used = self.mbarrier.alloc(counts=[1] * self.depth)
        self.sum_ring = Ring(1, t.warps)
        self.reserve(self.feed.stages[-1].dtype)
        self.tcgen05.relinquish_alloc_permit()
        with self.single_warp(t.warps):
            self.feed.produce()
        with self.single_warp(t.warps + 1):
            self.multiply()
        with self.warp_group(0, t.warps):
            with self.split_warps(4) as group:
                self.decode_and_store(group)
            self.sync()
            for tiles in self.reserved:
                self.tcgen05.dealloc(tiles)

    def reserve(self, dtype: DataType) -> None:
        t = self.tiling
        self.slots = self.tcgen05.alloc(dtype, [SLOTS, ROWS, t.k])
        self.sums = self.tcgen05.alloc(float32, [t.warpgroups, ROWS, t.m])
        self.reserved: list[TMemoryTensor | TMemoryScales] = [self.slots, self.sums]

    def decode_and_store(self, group: Int) -> None:
        t, ring = self.tiling, self.feed.ring
        outlet = Outlet(t, self.out, self.epilogue, (t.piece, ROWS), t.warpgroups, group)
        stages, slots, sums = ring.cursor(), Cursor(self.depth), self.sum_ring.cursor()
        width = t.m if t.splits > 1 else math.gcd(t.m, 64)  # of the sums that are in registers at a time
        for job in self.schedule:
            for _ in self.range(job.first, job.end, unroll=1):
                stage = ring.take(stages)
                self.mbarrier.wait(self.used[slots.stage], slots.phase ^ 1)  # passes at once on the first lap
                self.unpack(self.feed.stages, stage, slots.stage, group)
                self.tcgen05.wait_store()
                with self.split_warps(1):
                    self.sync()
                    with self.single_thread():
                        self.mbarrier.arrive(self.unpacked[slots.stage])
                ring.release(stage)
                slots.advance()
            which = self.sum_ring.take(sums)
            for first in self.static_range(0, t.m, width):
                part = self.tcgen05.load(self.sums[group, :, first : first + width], form="16x256b")
                if first + width == t.m:
                    self.sum_ring.release(which)
                for total, token in self.schedule.summed(part, t.warpgroups, group, over=self.feed.stages):
                    self.put(outlet, total, job, group * ROWS, first + token)
        outlet.close()

    def unpack(self, stages: Stages, stage: Int, slot: Int, group: Int) -> None:
        """Codes lie in the order of mma.sync's `a`, so in that form no weight changes threads."""
        codes = self.format.codes(stages, stage, 0, group * (ROWS // TILE_N), ROWS // TILE_N)
        for k in self.static_range(0, TILE_K, PIECE):
            self.tcgen05.store(self.weights(slot, group)[:, k : k + PIECE], codes.scaled(k), form="16x128b")

    def weights(self, slot: Int, group: Int) -> TMemoryTensor:
        return self.slots[slot * self.tiling.warpgroups + group]

    def multiply(self) -> None:
        ring = self.feed.ring
        stages, slots, sums = ring.cursor(), Cursor(self.depth), self.sum_ring.cursor()
        for job in self.schedule:
            for _ in self.sum_ring.fill_by_products(sums):
                for step in self.range(job.first, job.end, unroll=1):
                    stage = stages.stage  # those who unpack it have seen it full
                    self.mbarrier.wait(self.unpacked[slots.stage], slots.phase)
                    self.start(self.feed.stages, stage, slots.stage, step > job.first)
                    self.tcgen05.commit(self.used[slots.stage])
                    ring.release_after_products(stage)
                    stages.advance()
                    slots.advance()

    def start(self, stages: Stages, stage: Int, slot: Int, adding: Bool) -> None:
        for group, k in itertools.product(range(self.tiling.warpgroups), range(0, TILE_K, PIECE)):
            x = self.format.piece(stages, stage, 0, k).transpose()
            self.tcgen05.mma(self.weights(slot, group)[:, k : k + PIECE], x, self.sums[group], k > 0 or adding)

    @staticmethod
    def tilings(problem: Problem, target: Target) -> Iterator[Tiling]:
        if target.has("tcgen05") and isinstance(problem.format, Packed):
            for tokens, groups, splits in SHAPES:
                yield fitted(
                    Tiling(tokens, groups * ROWS, TILE_K, 4 * groups, swap=True, splits=splits), problem, target
                )

    @staticmethod
    def schedules(t: Tiling) -> list[type[Tiles]]:
        return MainLoop.schedules(t) + [StreamK] * (t.splits == 1 and t.m * t.n <= ROWS * ROWS)

    @staticmethod
    def gates(t: Tiling, format: Packed) -> bool:
        return True

    @staticmethod
    def work(t: Tiling, format: Packed) -> Work:
        return format.work(t, readers=t.warpgroups)


def fitted(t: Tiling, problem: Problem, target: Target, taken: int = 0) -> Tiling:
    """The tiling with its way out chosen, and as many stages as fit beside that and what is `taken`."""
    t = t._replace(piece=16)
    if t.splits == 1 and suits_tma(problem.out):
        t = t._replace(store="bulk", piece=STAGING_BYTES // (ROWS * problem.out.dtype.itemsize))
        taken += 2 * t.warpgroups * STAGING_BYTES
    room = target.shared_bytes - BARRIER_BYTES - taken
    return t._replace(stages=min(MOST_STAGES, room // problem.format.stage_bytes(t)))
