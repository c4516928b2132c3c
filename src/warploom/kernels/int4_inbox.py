"""Adds partial sums from the warps and blocks that divided K: in fp32, in a fixed order, with no global scratch."""

from __future__ import annotations

from typing import Any

from warploom.dtypes import float32
from warploom.lang.builtins import Class
from warploom.lang.values import RegisterTensor
from warploom.layout import local, row_major
from warploom.layout.register import coalesced
from warploom.quant.packing import TILE_N

UNIT = 8  # tokens: sums divide into runs of this many without moving between threads
QUAD = 4  # what a lane holds of a tile's sums for a unit of tokens


class Inbox(Class):
    """Each of a cluster's `blocks` owns sums [rows, tokens], and has a place for the part from each of `sources`.

    Parts are pushed and counted in on a barrier, which spares the round trip and the cluster barriers of pulling them.
    """

    def __init__(self, sources: int, rows: int, tokens: int, blocks: int) -> None:
        self.blocks = blocks
        shape = [sources, tokens // UNIT, rows // TILE_N, TILE_N * UNIT]  # in the order of the lanes' registers
        self.parts = self.shared_tensor(dtype=float32, shape=shape, layout=row_major(float32, shape))
        self.delivered = self.mbarrier.alloc(counts=1) if blocks > 1 else None

    def send(self, part: RegisterTensor, owner: Any, source: Any, tile: Any = 0) -> None:
        tiles, units = part.shape[0] // TILE_N, part.shape[1] // UNIT
        quads = part.reshape(tiles, 2, 8, units, 4, 2).permute(3, 0, 2, 4, 1, 5).reshape(units, tiles, TILE_N * UNIT)
        parts = self.cluster.map_shared_addr(self.parts, owner) if self.blocks > 1 else self.parts
        self.store_shared(parts, quads, offsets=[source, 0, tile, 0], mbarrier=self.delivered)

    def total(self, tokens: int, own: RegisterTensor | None = None) -> RegisterTensor:
        """Waits for parts that are that wide, and adds them, to `own` if the block kept its part."""
        units, (sources, _, tiles, _) = tokens // UNIT, self.parts.shape
        if self.delivered is None:
            self.sync()
        else:
            with self.single_thread():
                self.mbarrier.arrive_and_expect_tx(self.delivered, self.parts[:, :units].nbytes)
            self.mbarrier.wait(self.delivered, 0)
        spread = coalesced([units, tiles, TILE_N * UNIT // QUAD], self.num_threads, 1, [2, 1, 0]) * local(1, 1, QUAD)
        layout = spread if own is None else None
        parts = [self.load_shared(self.parts[source, :units], layout=layout) for source in self.static_range(sources)]
        quads = sum(parts[1:], parts[0]).reshape(units, tiles, 8, 4, 2, 2)
        total = quads.permute(1, 4, 2, 0, 3, 5).reshape(tiles * TILE_N, tokens)
        return total if own is None else own + total
