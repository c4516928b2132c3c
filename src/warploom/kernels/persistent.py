"""The grid of a persistent product: which tiles a block computes, and the ring that brings their operands by TMA.

The tensor cores have a side of fixed height, called X here, and a side of any multiple of 8, called Y. Usually X is
`a`; with `swap` it is `b`, so that a small or ragged M costs no padding. The blocks of a cluster either share `b` by
multicast, or divide K.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from warploom.lang.builtins import Class
from warploom.lang.values import cdiv
from warploom.lang.views import GlobalTensor, SharedTensor
from warploom.pipeline import Ring, banded_tile

SLAB = 64  # rows of X in one wgmma


@dataclass(frozen=True)
class Tiling:
    consumers: int  # warpgroups
    tile_y: int
    depth: int  # of K in one stage
    stages: int = 0
    swap: bool = False
    peers: int = 1  # blocks along M, which share `b`
    split_k: int = 1
    slabs: int = 1  # of X, in each consumer
    piece: int = 32  # extent along Y of one output store
    buffers: int = 2  # for those stores, in each consumer
    defer: bool = False  # a tile leaves during the next one's main loop

    @property
    def tile_x(self) -> int:
        return SLAB * self.slabs * self.consumers

    @property
    def cluster(self) -> int:
        return self.peers * self.split_k

    @property
    def cluster_tile(self) -> tuple[int, int]:
        """What a cluster covers of X and of Y."""
        along_x, along_y = self.oriented(self.peers, 1)
        return self.tile_x * along_x, self.tile_y * along_y

    def oriented(self, first: Any, second: Any) -> tuple[Any, Any]:
        """From (M, N) order to (X, Y) order, or back."""
        return (second, first) if self.swap else (first, second)


class Feed(Class):
    """`a` is [M, K] and `b` is [N, K], or both are batches, where a batch of one serves all. A "job" is a tile."""

    def __init__(
        self, t: Tiling, ring: Ring, a: GlobalTensor, b: GlobalTensor, batches: Any, clusters: Any, band: Any
    ) -> None:
        self.tiling, self.ring, self.band = t, ring, band
        self.a, self.b, (x, y) = a, b, t.oriented(a, b)
        self.x_tiles, self.y_tiles = self._stages(x, t.tile_x), self._stages(y, t.tile_y)

        self.peer, split = self.cluster.blockRank % t.peers, self.cluster.blockRank % t.split_k
        steps = cdiv(a.shape[-1], t.depth)
        self.first_step, self.end_step = steps * split // t.split_k, steps * (split + 1) // t.split_k
        self.steps = self.range(self.first_step, self.end_step)
        self.rows, self.columns = cdiv(x.shape[-2], t.cluster_tile[0]), cdiv(y.shape[-2], t.cluster_tile[1])
        self.first_job = self.blockIdx.x // t.cluster
        self.jobs = self.range(self.first_job, batches * self.rows * self.columns, clusters)

    def _stages(self, view: GlobalTensor, rows: int) -> SharedTensor:
        """Tiles of [rows, depth], laid out as their operand is."""
        if view.contiguous_axis == len(view.shape) - 1:
            return self.ring.tiles(view.dtype, [rows, self.tiling.depth])
        return self.ring.tiles(view.dtype, [self.tiling.depth, rows]).transpose()

    def place(self, job: Any) -> tuple[Any, Any, Any]:
        """The batch, and the first rows of X and Y, of this block's tile."""
        t = self.tiling
        batch, index = divmod(job, self.rows * self.columns)
        row, column = banded_tile(index, self.rows, self.columns, self.band)
        (height, width), (below, beside) = t.cluster_tile, t.oriented(self.peer, 0)
        return batch, row * height + below * t.tile_x, column * width + beside * t.tile_y

    def load(self, prefetch_steps: Any) -> Iterator[tuple[Any, Any, Any, Any]]:
        """The producer warp's work. The loop's body may add to a stage: it gets that, the step, and M and N's offsets.

        The first `prefetch_steps` of `b` come to L2 while the previous kernel ends.
        """
        t = self.tiling
        a_tiles, b_tiles = t.oriented(self.x_tiles, self.y_tiles)
        share, mask = b_tiles.shape[1] // t.peers, (1 << t.peers) - 1 if t.peers > 1 else None
        b_share = b_tiles[:, self.peer * share : (self.peer + 1) * share]  # this block loads it for all

        def at(view: GlobalTensor, batch: Any, row: Any, step: Any) -> list[Any]:
            return [*[min(batch, size - 1) for size in view.shape[:-2]], row, step * t.depth]

        batch, x, y = self.place(self.first_job)
        for step in range(self.first_step, min(self.first_step + prefetch_steps, self.end_step)):
            first = t.oriented(x, y)[1] + self.peer * share
            self.tma.prefetch(src=self.b, like=b_share[0], offsets=at(self.b, batch, first, step))
        self.wait_for_previous_kernel()  # the consumers' stores follow these loads, so they need no wait of their own

        cursor = self.ring.cursor()
        for job in self.jobs:
            batch, x, y = self.place(job)
            row, column = t.oriented(x, y)
            for step in self.steps:
                filled = cursor.stage
                for stage, full in self.ring.fill(cursor):
                    a_at, b_at = at(self.a, batch, row, step), at(self.b, batch, column + self.peer * share, step)
                    self.tma.global_to_shared(
                        src=self.b, dst=b_share[stage], offsets=b_at, mbarrier=full, multicast_mask=mask
                    )
                    self.tma.global_to_shared(src=self.a, dst=a_tiles[stage], offsets=a_at, mbarrier=full)
                yield filled, step, row, column
        self.allow_next_kernel()
        self.ring.drain(cursor)
