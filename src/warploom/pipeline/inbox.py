"""Adds partial sums from the warps and blocks that divided K: in fp32, in a fixed order, with no global scratch."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from warploom.dtypes import float32
from warploom.lang.builtins import Class
from warploom.lang.values import RegisterTensor, cdiv
from warploom.layout import local, row_major
from warploom.layout.register import coalesced

ROWS, UNIT = 16, 8  # of the sums that a warp holds together, and that can be sent without moving between threads
QUAD = 4  # what a lane holds of those


def as_quads(sums: RegisterTensor) -> RegisterTensor:
    """In the order of lanes' registers, as [units, tiles of rows, the rest], so that each lane moves 16 bytes."""
    tiles, units = sums.shape[0] // ROWS, sums.shape[1] // UNIT
    return sums.reshape(tiles, 2, 8, units, 4, 2).permute(3, 0, 2, 4, 1, 5).reshape(units, tiles, ROWS * UNIT)


def from_quads(quads: RegisterTensor) -> RegisterTensor:
    units, tiles, _ = quads.shape
    return quads.reshape(units, tiles, 8, 4, 2, 2).permute(1, 4, 2, 0, 3, 5).reshape(tiles * ROWS, units * UNIT)


class Inbox(Class):
    """Each of a cluster's `blocks` owns sums [rows, columns], and has a place for the part from each of `sources`.

    Parts are pushed and counted in on a barrier, which spares the round trip and the cluster barriers of pulling them.
    Thread groups that share this code get an inbox each by saying which of `groups` they are. In a larger cluster, the
    blocks' ranks are that far `apart`.
    """

    def __init__(
        self, sources: int, rows: int, columns: int, blocks: int, groups: int = 1, group: Any = 0, apart: int = 1
    ) -> None:
        self.blocks, self.apart = blocks, apart
        shape = [groups, sources, cdiv(columns, UNIT), rows // ROWS, ROWS * UNIT]
        self.parts = self.shared_tensor(dtype=float32, shape=shape, layout=row_major(float32, shape))[group]
        self.delivered = self.mbarrier.alloc(counts=[1] * groups)[group] if blocks > 1 else None

    def rank_of(self, block: Any) -> Any:
        return block * self.apart + self.cluster.blockRank % self.apart

    def send(self, part: RegisterTensor, owner: Any, source: Any, tile: Any = 0) -> None:
        parts = self.cluster.map_shared_addr(self.parts, self.rank_of(owner)) if self.blocks > 1 else self.parts
        self.store_shared(parts, as_quads(part), offsets=[source, 0, tile, 0], mbarrier=self.delivered)

    def total(self, columns: int, own: RegisterTensor | None = None) -> RegisterTensor:
        """Waits for parts that are that wide, and adds them, to `own` if the block kept its part."""
        units, (sources, _, tiles, _) = columns // UNIT, self.parts.shape
        if self.delivered is None:
            self.sync()
        else:
            with self.single_thread():
                self.mbarrier.arrive_and_expect_tx(self.delivered, self.parts[:, :units].nbytes)
            self.mbarrier.wait(self.delivered, 0)
        spread = coalesced([units, tiles, ROWS * UNIT // QUAD], self.num_threads, 1, [2, 1, 0]) * local(1, 1, QUAD)
        layout = spread if own is None else None
        parts = [self.load_shared(self.parts[source, :units], layout=layout) for source in self.static_range(sources)]
        total = from_quads(sum(parts[1:], parts[0]))
        return total if own is None else own + total

    def exchange(self, sums: RegisterTensor) -> Iterator[tuple[RegisterTensor, int]]:
        """Deals the columns out among the blocks, which are the sources. Runs the loop's body with this block's share,
        summed, and its first column, if it has one."""
        rank = self.cluster.blockRank // self.apart
        edges = [sums.shape[1] // UNIT * owner // self.blocks * UNIT for owner in self.static_range(self.blocks + 1)]
        shares = [(owner, first, end) for owner, (first, end) in enumerate(itertools.pairwise(edges)) if end > first]
        for owner, first, end in shares:
            if rank != owner:
                self.send(sums[:, first:end], owner, rank if rank < owner else rank - 1)
        for owner, first, end in shares:
            if rank == owner:
                yield self.total(end - first, sums[:, first:end]), first
