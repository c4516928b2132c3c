"""The warp that brings a format's parts into a ring by TMA, for every job of the schedule."""

from __future__ import annotations

import math
from collections.abc import Iterator

from warploom.gemm.formats.base import LINE_BYTES, Part
from warploom.gemm.loops.base import MainLoop
from warploom.gemm.problem import Operand
from warploom.isa.tma import MAX_BOX
from warploom.lang.builtins import Class
from warploom.lang.values import Int, RegisterTensor
from warploom.lang.views import SharedTensor
from warploom.layout import row_major, swizzled
from warploom.pipeline import Job, Ring
from warploom.pipeline.ring import PairRing

REGISTERS = {2: (40, 232), 3: (32, 160)}  # of the producer's warpgroup and of each consumer, by the number of those
GATHERING_REGISTERS = {2: (56, 224), 3: (56, 152)}  # the producer then holds the addresses of rows
SMALL_TILE = 2048  # results. A larger one's residual would hold up the operands


class Feed(Class):
    """`stages` has the tiles of each part. Each of `reading_warps` releases every stage.

    If the peers are `paired`, each keeps only its own half of the weights.
    """

    def __init__(self, loop: MainLoop, reading_warps: int, evict: str | None = None, paired: bool = False) -> None:
        self.loop, self.tiling, self.evict, self.paired = loop, loop.tiling, evict, paired
        self.parts = self._parts(loop.b)
        copied = max([0] + [math.prod(part.shape) for part in self.parts if part.by_threads])
        self.copiers = self.target.warp_size if copied > 8 else min(copied, 1)
        if loop.gathers:
            self.copiers = 128 if self.num_threads == 32 * self.tiling.warps + 128 else 32
        stages, count = self.tiling.stages, self.tiling.peers
        peers = [self.cluster.blockRank // count * count + peer for peer in self.static_range(count)]
        self.mask = ((1 << count) - 1) << peers[0] if count > 1 and not paired else None
        self.ring = PairRing(stages, reading_warps) if paired else Ring(stages, reading_warps, peers, self.copiers)
        # ptxas forms wgmma's descriptors in fewer instructions if X comes before Y in memory.
        later = [(part.table, part.weights != self.tiling.swap) for part in self.parts]
        places = sorted(range(len(self.parts)), key=later.__getitem__)
        tiles = {at: self._stages(self.parts[at]) for at in places}
        self.stages = [tiles[at] for at in sorted(tiles)]
        self.landings = [self._landing(part, tiles) for part, tiles in zip(self.parts, self.stages, strict=True)]
        wanted = loop.format.prefetch_steps(loop.tiling, self.gridDim.x, loop.out) if loop.routing is None else 0
        self.prefetch_steps = self.before_launch(wanted)

    def _parts(self, b: Operand) -> list[Part]:
        """TMA cannot gather rows, nor start a box at any place along its contiguous axis, as a group may."""
        parts = self.loop.format.parts(self.tiling, self.loop.a, b)
        if self.paired:
            return [p.halved() if p.weights else p for p in parts]
        if self.loop.routing is None:
            return parts
        awkward = [p.row_axis is not None and (self.loop.gathers or p.row_axis == len(p.shape) - 1) for p in parts]
        return [part._replace(by_threads=part.by_threads or copied) for part, copied in zip(parts, awkward)]

    def _stages(self, part: Part) -> SharedTensor:
        dtype, shape = part.view.dtype, [self.tiling.stages, *part.shape]
        layout = swizzled(dtype, shape, part.swizzle) if part.swizzle else None
        if part.by_threads:
            return self.shared_tensor(
                dtype=dtype, shape=shape, layout=row_major(dtype, shape) if part.table else layout
            )
        if part.table:
            return self.ring.table(dtype, part.shape)
        if part.view.contiguous_axis == len(part.view.shape) - 2:  # it lies in shared memory as it does in global
            return self.ring.tiles(dtype, part.shape[::-1]).transpose()
        return self.ring.tiles(dtype, part.shape, layout)

    def _landing(self, part: Part, tiles: SharedTensor) -> SharedTensor:
        """The stages as TMA sees them: with a `box`, as [stages, strips, *box]."""
        if not part.box:
            return tiles
        shape = [self.tiling.stages, math.prod(part.shape) // math.prod(part.box), *part.box]
        layout = row_major(tiles.dtype, shape) if part.table else None
        return self.shared_tensor(dtype=tiles.dtype, shape=shape, layout=layout, alias=tiles)

    def _boxes(self, job: Job, step: Int, stage: Int) -> list[tuple[Part, SharedTensor, list[Int]]]:
        """What this block loads by TMA. Peers load a share each of the weights."""
        boxes = []
        for part, tiles in zip(self._parts(self.loop.matrix(job)), self.landings, strict=True):
            for strip in self.static_range(0 if part.by_threads else tiles.shape[1] if part.box else 1):
                tile, at = tiles[stage, strip] if part.box else tiles[stage], part.offsets(job, step)
                at = [*at[:-1], at[-1] + strip * tile.shape[-1]]
                if part.weights and self.tiling.peers > 1:
                    share, axis = tile.shape[0] // (1 if self.paired else self.tiling.peers), -len(tile.shape)
                    first = self.cluster.blockRank % self.tiling.peers * share
                    tile = tile if self.paired else tile[first : first + share]
                    at = [*at[:axis], at[axis] + first, *at[axis + 1 :]]
                boxes += [(part, tile, at)]
        return boxes

    def produce(self) -> None:
        ring, schedule = self.ring, self.loop.schedule
        first = schedule.first()
        for step in range(first.first, min(first.first + self.prefetch_steps, first.end)):
            for part, tile, at in self._boxes(first, step, 0):
                if part.weights:
                    self.tma.prefetch(src=part.view, like=tile, offsets=at)
        self._prefetch_epilogue(first)
        self.wait_for_previous_kernel()  # all that the consumers do follows these loads, so they need no wait

        cursor = ring.cursor()
        for job in schedule:
            rows = [None if part.row_axis is None else job.rows(self.tiling.m) for part in self.parts]
            for step in range(job.first, job.end):
                filled = cursor.stage
                for stage, full in ring.fill(cursor):
                    for part, tile, at in self._boxes(job, step, stage):
                        evict = self.evict if part.weights else None
                        self.tma.global_to_shared(
                            src=part.view,
                            dst=tile,
                            offsets=at,
                            mbarrier=full,
                            multicast_mask=self.mask if part.weights else None,
                            evict=evict,
                            cta_group=ring.cta_group,
                        )
                if self.copiers:
                    with self.thread_group(0, self.copiers):
                        self._copy(job, step, filled, rows)
        self.allow_next_kernel()
        ring.drain(cursor)

    def _prefetch_epilogue(self, job: Job) -> None:
        """Its terms are read last, when nothing is left to hide a trip to memory."""
        t, factors, residual = self.tiling, self.loop.b.factors, self.loop.epilogue.residual
        small = t.m * t.n <= SMALL_TILE and t.n <= MAX_BOX
        if residual is not None and residual.aligned and residual.contiguous_axis == 1 and small:
            shape = [t.m, t.n]
            layout = row_major(residual.dtype, shape)
            like = self.shared_tensor(dtype=residual.dtype, shape=shape, layout=layout, alias=self.stages[0])
            self.tma.prefetch(src=residual, like=like, offsets=[job.row, job.column])
        if factors is not None and factors.aligned and job.group is None and not self.loop.format.gated:
            like = self.shared_tensor(dtype=factors.dtype, shape=[self.tiling.n], alias=self.stages[0])
            self.tma.prefetch(src=factors, like=like, offsets=[job.column])

    def _copy(self, job: Job, step: Int, stage: Int, rows: list[RegisterTensor | None]) -> None:
        for part, tiles, chosen in zip(self._parts(self.loop.matrix(job)), self.stages, rows, strict=True):
            if chosen is not None:
                self._gather(part, tiles[stage], part.offsets(job, step), chosen)
            elif part.by_threads:
                *outer, start = part.offsets(job, step)
                width = math.gcd(part.shape[-1], 32)  # at a time: this warp has few registers
                for first in self.range(0, part.shape[-1], width, unroll=1):
                    self.copy_async(part.view, tiles[stage, :, first : first + width], [*outer, start + first])
        self.mbarrier.arrive_after_copies(self.ring.full[stage])

    def _gather(self, part: Part, tile: SharedTensor, at: list[Int], rows: RegisterTensor) -> None:
        """A line of each row at a time, so that a thread keeps the addresses of few rows."""
        axis, line = part.row_axis, LINE_BYTES // tile.dtype.nbytes
        if axis == 0:
            for first in self.static_range(0, tile.shape[1], line):
                self.copy_async(
                    part.view, tile[:, first : min(first + line, tile.shape[1])], [at[0], at[1] + first], rows=rows
                )
        else:
            for outer in self.range(tile.shape[0], unroll=1 if len(tile.shape) > 2 and len(rows) > 32 else "all"):
                self.copy_async(part.view, tile[outer], [at[0] + outer, *at[1:]], rows=rows)

    def warpgroups(self) -> Iterator[Int]:
        """Runs the producer in the block's last warps, and the loop's body in each warpgroup before those.

        Registers move only between whole warpgroups, so a producer that has one lends most of its own, unless it
        has one only to gather, and an even share serves the others.
        """
        t, registers = self.tiling, GATHERING_REGISTERS if self.loop.gathers else REGISTERS
        lending = self.num_threads % 128 == 0 and t.warpgroups > (1 if self.loop.lends_registers else 2)
        with self.thread_group(32 * t.warps, self.num_threads - 32 * t.warps):
            if lending:
                self.set_registers(registers[t.warpgroups][0])
            with self.thread_group(0, max(32, self.copiers)):
                self.produce()
        with self.warp_group(0, t.warps):
            if lending:
                self.set_registers(registers[t.warpgroups][1])
            with self.split_warps(4) as warpgroup:
                yield warpgroup
