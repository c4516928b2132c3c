"""The grid of a persistent product: which tiles a block computes, and the ring that brings their operands by TMA.

The tensor cores have a side of fixed height, called X here, and a side of any multiple of 8, called Y. Usually X is
`a`; with `swap` it is `b`, so that a small or ragged M costs no padding. The blocks of a cluster either share an
operand by multicast, or divide K.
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
    cluster_x: int = 1  # blocks along X, which share Y
    cluster_y: int = 1  # blocks along Y, which share X
    split_k: int = 1
    slabs: int = 1  # of X, in each consumer
    piece: int = 32  # extent along Y of one output store
    buffers: int = 2  # for those stores, in each consumer
    defer: bool = False  # a tile leaves during the next one's main loop
    in_flight: int = 1
    rotate: bool = False
    evict: bool = False

    @property
    def tile_x(self) -> int:
        return SLAB * self.slabs * self.consumers

    @property
    def cluster(self) -> int:
        return self.cluster_x * self.cluster_y * self.split_k

    def oriented(self, first: Any, second: Any) -> tuple[Any, Any]:
        """From (M, N) order to (X, Y) order, or back."""
        return (second, first) if self.swap else (first, second)


class Feed(Class):
    """`a` is [M, K] and `b` is [N, K], or both are batches, where a batch of one serves all. A "job" is a tile."""

    def __init__(
        self, t: Tiling, ring: Ring, a: GlobalTensor, b: GlobalTensor, batches: Any, clusters: Any, band: Any
    ) -> None:
        self.tiling, self.ring, self.band = t, ring, band
        self.x, self.y = t.oriented(a, b)
        self.x_tiles, self.y_tiles = self._stages(self.x, t.tile_x), self._stages(self.y, t.tile_y)

        rank = self.cluster.blockRank
        self.rank_x, self.rank_y = rank % t.cluster_x, rank // t.cluster_x % t.cluster_y
        steps, split = cdiv(a.shape[-1], t.depth), rank % t.split_k
        self.first_step, self.end_step = steps * split // t.split_k, steps * (split + 1) // t.split_k
        self.steps = self.range(self.first_step, self.end_step)
        self.rows = cdiv(self.x.shape[-2], t.tile_x * t.cluster_x)
        self.columns = cdiv(self.y.shape[-2], t.tile_y * t.cluster_y)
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
        return batch, (row * t.cluster_x + self.rank_x) * t.tile_x, (column * t.cluster_y + self.rank_y) * t.tile_y

    def _shares(self, batch: Any, x: Any, y: Any) -> list[tuple[GlobalTensor, SharedTensor, list[Any], Any]]:
        """For X and for Y: the view, and the tiles, offsets and multicast mask of the rows that this block loads."""
        t, shares = self.tiling, []
        for view, tiles, first, sharers, rank in (
            (self.x, self.x_tiles, x, t.cluster_y, self.rank_y),
            (self.y, self.y_tiles, y, t.cluster_x, self.rank_x),
        ):
            rows = tiles.shape[1] // sharers
            offsets = [*[min(batch, size - 1) for size in view.shape[:-2]], first + rank * rows]
            mask = (1 << sharers) - 1 if sharers > 1 else None
            shares.append((view, tiles[:, rank * rows : (rank + 1) * rows], offsets, mask))
        return shares

    def load(self, prefetch_steps: Any) -> Iterator[tuple[Any, Any, Any, Any]]:
        """The producer warp's work. The loop's body may add to a stage: it gets that, the step, and M and N's offsets.

        The first `prefetch_steps` of `b` come to L2 while the previous kernel ends.
        """
        t = self.tiling
        _, (weights, tiles, offsets, _) = t.oriented(*self._shares(*self.place(self.first_job)))
        for step in range(self.first_step, min(self.first_step + prefetch_steps, self.end_step)):
            self.tma.prefetch(src=weights, like=tiles[0], offsets=[*offsets, step * t.depth])
        self.wait_for_previous_kernel()  # the consumers' stores follow these loads, so they need no wait of their own

        cursor = self.ring.cursor()
        for job in self.jobs:
            batch, x, y = self.place(job)
            shares = self._shares(batch, x, y)
            for step in self.steps:
                filled = cursor.stage
                for stage, full in self.ring.fill(cursor):
                    for view, share, at, mask in shares:
                        self.tma.global_to_shared(
                            src=view,
                            dst=share[stage],
                            offsets=[*at, step * t.depth],
                            mbarrier=full,
                            multicast_mask=mask,
                            evict="first" if t.evict and view is weights else None,
                        )
                yield filled, step, *t.oriented(x, y)
        self.allow_next_kernel()
        self.ring.drain(cursor)
