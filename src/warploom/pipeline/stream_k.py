"""A schedule that shares out steps of K, and not only tiles, so that no block idles through the last wave."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from warploom.dtypes import float32, int32
from warploom.lang.bindings import zero_at_entry
from warploom.lang.values import Int, RegisterTensor, cdiv
from warploom.lang.views import GlobalTensor, SharedTensor
from warploom.pipeline.inbox import ROWS, UNIT, as_quads, from_quads
from warploom.pipeline.schedule import Job, Persistent

MOST_GATHERED = 1 << 16  # sums that one block reads to finish a tile
MOST_PARTS = 16
SLACK = 3  # about the steps that a block loses by ending one part and starting another
LOADING = 64  # registers for parts on their way in


class StreamK(Persistent):
    """Blocks do whole waves of tiles. The tiles left over are laid end to end, and each block takes an equal length.

    So a block has parts of at most two tiles. It does the later first: then all that begin a tile are at one place in
    K, and all that end one are at another, and they share operands in L2. Parts meet in global memory, where the last
    group to arrive adds them in a fixed order. Nothing waits, and results repeat bit for bit.
    """

    @staticmethod
    def lengths(tiles: Any, steps: Any, blocks: Any, area: Any, least: Any = min, most: Any = max) -> tuple[Any, Any]:
        """A block's length and a tile's, in steps. Where that costs little, tiles are padded so that no block has two.

        With NumPy's `least` and `most` it takes arrays.
        """
        parts = least(most(MOST_GATHERED // area, 3), MOST_PARTS)
        parts = least(parts, most(steps // 2, 1))
        even = -(-steps // least(parts, blocks // most(tiles, 1)))
        streamed = most(-(-tiles * steps // blocks), -(-steps // parts))
        pads = even <= streamed + SLACK
        return most(streamed + pads * (even - streamed), 1), steps + pads * (-steps % even)

    def grid(self) -> Any:
        room, self.depth = self.room(), self.all_steps
        self.waves, left = self.before_launch(self.count // room), self.count % room
        lengths = self.lengths(left, max(self.depth, 1), room, self.tile[0] * self.tile[1])
        self.length, self.span = self.before_launch(lengths[0]), self.before_launch(max(lengths[1], 1))
        self.streamed, sharers = self.before_launch(left * self.span), cdiv(left * self.span, self.length)
        self.clusters = self.before_launch(room if self.waves > 0 else sharers)
        self.slots = self.before_launch(sharers + left)  # a block's number plus a tile's names a part
        self.most_left, self.number = room, self.blockIdx.x // self.blocks
        self.divided: Any = zero_at_entry("divided")  # which of the tiles left over the job is a part of, or -1
        return self.clusters * self.blocks

    def first(self) -> Job:
        return self._turn(0)[1]

    def __iter__(self) -> Iterator[Job]:
        begin, end = self._share()
        parts = (end - 1) // self.span - begin // self.span + 1 if begin < end else 0
        for turn in self.range(self.waves + parts, unroll=1):
            tile, job = self._turn(turn)
            self.divided = tile if job.end - job.first < self.depth else -1
            yield job

    def _share(self) -> tuple[Int, Int]:
        begin = self.number * self.length
        return begin, min(begin + self.length, self.streamed)

    def _turn(self, turn: Int) -> tuple[Int, Job]:
        """Which of the tiles left over the job is in, if any, and the job."""
        (begin, end), whole = self._share(), turn < self.waves
        tile = max(end - 1, 0) // self.span - (turn - self.waves)
        job = self.job(turn * self.clusters + self.number if whole else self.waves * self.clusters + tile)
        first, last = max(begin - tile * self.span, 0), min(end - tile * self.span, self.depth)
        return tile, job._replace(first=0 if whole else first, end=self.depth if whole else last)

    def summed(
        self, sums: RegisterTensor, groups: int = 1, group: Int = 0, over: Sequence[SharedTensor] = ()
    ) -> Iterator[tuple[RegisterTensor, int]]:
        """Runs the loop's body with the whole sum, if this group is the last to bring a part of it."""
        by_lanes = self.target.warp_size == 32 and len(sums) % ROWS == 0 and sums.shape[1] % UNIT == 0
        total = as_quads(sums) if by_lanes else sums.copy()
        owners, owner = self.blocks * groups, self.cluster.blockRank * groups + group
        parts = self.global_tensor(float32, [owners, self.slots, *total.shape], requires_clean=False, reuse=True)
        arrivals = self.global_tensor(int32, [owners, self.most_left], requires_clean=True, reuse=True)
        missing: int32 = 0
        if self.divided >= 0:
            with self.region("parts"):
                missing = self._meet(total, parts[owner], arrivals[owner])
        if missing == 0:
            yield from_quads(total) if by_lanes else total, 0

    def _meet(self, total: RegisterTensor, parts: GlobalTensor, arrivals: GlobalTensor) -> Int:
        """Returns how many parts have yet to arrive. If none, `total` has become their sum."""
        tile, corner = self.divided, [0] * len(total.shape)
        begin = tile * self.span
        last = (begin + self.span - 1) // self.length
        others, own = last - begin // self.length, last - self.number  # parts count from the tile's end

        missing: int32 = others
        if own == 0 and others == 1 and (last - 1) * self.length < begin:  # the other began with its part
            missing = others - self.atomic_add(arrivals, 0, offsets=[tile], order="acquire")
        if missing > 0:
            self.store_global(parts, total, offsets=[self.number + tile, *corner])
            missing = others - self.atomic_add(arrivals, 1, offsets=[tile], order="acq_rel")
        if missing == 0:
            self.atomic_exchange(arrivals, 0, offsets=[tile])
            if own > 1:  # the first two may change places, so those start from their registers
                self.load_global(parts, offsets=[last + tile, *corner], out=total)
            batch = min(4, max(1, LOADING * self.num_threads // math.prod(total.shape)))
            for start in self.range(1, others + 1, batch, unroll=1):
                for ahead in self.static_range(batch):
                    part = 0 if start + ahead == 1 and own == 1 else start + ahead
                    offsets, wanted = [last + tile - part, *corner], part <= others if ahead else None
                    total.assign(total + self.load_global(parts, offsets=offsets, shape=total.shape, mask=wanted))
        return missing
