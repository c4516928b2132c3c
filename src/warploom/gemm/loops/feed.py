"""The warp that brings a format's parts into a ring by TMA, for every job of the schedule."""

from __future__ import annotations

import math
from collections.abc import Iterator

from warploom.gemm.formats.base import Part
from warploom.gemm.loops.base import MainLoop
from warploom.lang.builtins import Class
from warploom.lang.values import Int
from warploom.lang.views import SharedTensor
from warploom.layout import row_major, swizzled
from warploom.pipeline import Job, Ring

REGISTERS = {2: (40, 232), 3: (32, 160)}  # of the producer's warpgroup and of each consumer, by the number of those


class Feed(Class):
    """`stages` has the tiles of each part. Each of `reading_warps` releases every stage."""

    def __init__(self, loop: MainLoop, reading_warps: int, evict: str | None = None) -> None:
        self.loop, self.tiling, self.evict = loop, loop.tiling, evict
        self.parts = loop.format.parts(loop.tiling, loop.a, loop.b)
        copied = max([0] + [math.prod(part.shape) for part in self.parts if part.by_threads])
        self.copiers = self.target.warp_size if copied > 8 else min(copied, 1)
        self.ring = Ring(self.tiling.stages, reading_warps, self.tiling.peers, self.copiers)
        # ptxas forms wgmma's descriptors in fewer instructions if X comes before Y in memory.
        later = [(part.table, part.weights != self.tiling.swap) for part in self.parts]
        places = sorted(range(len(self.parts)), key=later.__getitem__)
        tiles = {at: self._stages(self.parts[at]) for at in places}
        self.stages = [tiles[at] for at in sorted(tiles)]
        self.prefetch_steps = self.before_launch(loop.format.prefetch_steps(loop.tiling, self.gridDim.x, loop.out))

    def _stages(self, part: Part) -> SharedTensor:
        dtype, shape = part.view.dtype, [self.tiling.stages, *part.shape]
        if part.by_threads:
            return self.shared_tensor(dtype=dtype, shape=shape, layout=row_major(dtype, shape))
        if part.table:
            return self.ring.table(dtype, part.shape)
        if part.view.contiguous_axis == len(part.view.shape) - 2:  # it lies in shared memory as it does in global
            return self.ring.tiles(dtype, part.shape[::-1]).transpose()
        return self.ring.tiles(dtype, part.shape, swizzled(dtype, shape, part.swizzle) if part.swizzle else None)

    def _boxes(self, job: Job, step: Int, stage: Int) -> list[tuple[Part, SharedTensor, list[Int]]]:
        """What this block loads by TMA. Peers load a share each of the weights, for all."""
        boxes = []
        for part, tiles in zip(self.parts, self.stages, strict=True):
            tile, at = tiles[stage], part.offsets(job, step)
            if part.weights and self.tiling.peers > 1:
                share = part.shape[0] // self.tiling.peers
                first = self.cluster.blockRank * share
                tile, at = tile[first : first + share], [*at[:-2], at[-2] + first, at[-1]]
            boxes += [] if part.by_threads else [(part, tile, at)]
        return boxes

    def produce(self) -> None:
        ring, schedule, peers = self.ring, self.loop.schedule, self.tiling.peers
        first = schedule.first()
        for step in range(first.first, min(first.first + self.prefetch_steps, first.end)):
            for part, tile, at in self._boxes(first, step, 0):
                if part.weights:
                    self.tma.prefetch(src=part.view, like=tile, offsets=at)
        self.wait_for_previous_kernel()  # all that the consumers do follows these loads, so they need no wait

        cursor = ring.cursor()
        for job in schedule:
            for step in range(job.first, job.end):
                filled = cursor.stage
                for stage, full in ring.fill(cursor):
                    for part, tile, at in self._boxes(job, step, stage):
                        mask = (1 << peers) - 1 if part.weights and peers > 1 else None
                        evict = self.evict if part.weights else None
                        self.tma.global_to_shared(
                            src=part.view, dst=tile, offsets=at, mbarrier=full, multicast_mask=mask, evict=evict
                        )
                if self.copiers:
                    with self.thread_group(0, self.copiers):
                        self._copy(job, step, filled)
        self.allow_next_kernel()
        ring.drain(cursor)

    def _copy(self, job: Job, step: Int, stage: Int) -> None:
        for part, tiles in zip(self.parts, self.stages, strict=True):
            if part.by_threads:
                *outer, start = part.offsets(job, step)
                width = math.gcd(part.shape[-1], 32)  # at a time: this warp has few registers
                for first in self.range(0, part.shape[-1], width, unroll=1):
                    self.copy_async(part.view, tiles[stage, :, first : first + width], [*outer, start + first])
        self.mbarrier.arrive_after_copies(self.ring.full[stage])

    def warpgroups(self) -> Iterator[Int]:
        """Runs the producer in the block's last warps, and the loop's body in each warpgroup before those.

        Registers move only between whole warpgroups, so a producer that has one lends most of its own.
        """
        t, lending = self.tiling, self.num_threads % 128 == 0
        with self.thread_group(32 * t.warps, self.num_threads - 32 * t.warps):
            if lending:
                self.set_registers(REGISTERS[t.warpgroups][0])
            with self.single_warp():
                self.produce()
        with self.warp_group(0, t.warps):
            if lending:
                self.set_registers(REGISTERS[t.warpgroups][1])
            with self.split_warps(4) as warpgroup:
                yield warpgroup
