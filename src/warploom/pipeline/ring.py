"""A ring of shared-memory stages between a producer and consumers. It derives phases, arrivals and byte counts."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from warploom.dtypes import DataType
from warploom.isa.tma import ALIGNMENT
from warploom.lang.bindings import zero_at_entry
from warploom.lang.builtins import Class
from warploom.lang.values import cdiv
from warploom.lang.views import SharedTensor
from warploom.layout import SharedLayout, strided


class Cursor(Class):
    """One role's place in a ring."""

    def __init__(self, stages: int) -> None:
        self.stages = stages
        self.stage: Any = zero_at_entry("stage")
        self.phase: Any = zero_at_entry("phase")

    def advance(self) -> None:
        self.stage += 1
        if self.stage == self.stages:
            self.stage = 0
            self.phase ^= 1


class Ring(Class):
    """The copy engine fills a stage, and each of `consumer_warps` warps releases it.

    With `peers`, that many blocks multicast into each other's stages, so a stage is free only when all their consumers
    have released it. Unless they are the whole cluster, give their ranks, with this block's. With `copiers`, that many
    threads add to each stage by `copy_async`, and then call `mbarrier.arrive_after_copies` on its barrier in `full`.
    """

    cta_group = 1  # of the loads and products that use it

    def __init__(self, stages: int, consumer_warps: int, peers: int | Sequence[Any] = 1, copiers: int = 0) -> None:
        self.producers = self.static_range(peers) if isinstance(peers, int) else peers  # they wait for our releases
        self.stages, self.peers, self.copiers = stages, len(self.producers), copiers
        self.stage_bytes = 0
        self.full = self.mbarrier.alloc(counts=[1 + copiers] * stages)
        self.empty = self.mbarrier.alloc(counts=[consumer_warps * self.peers] * stages)

    def tiles(self, dtype: DataType, shape: Sequence[int], layout: SharedLayout | None = None) -> SharedTensor:
        """A tile of this shape in every stage, as `[stages, *shape]`. Each fill must load all of it."""
        tiles = self.shared_tensor(dtype=dtype, shape=[self.stages, *shape], layout=layout)
        self.stage_bytes += tiles.nbytes // self.stages
        return tiles

    def table(self, dtype: DataType, shape: Sequence[int]) -> SharedTensor:
        """Like `tiles`, for what is not a product's operand: row-major, with each stage aligned as TMA needs."""
        pitch = cdiv(math.prod(shape) * dtype.nbytes, ALIGNMENT) * ALIGNMENT // dtype.nbytes
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        return self.tiles(dtype, shape, strided(dtype, [self.stages, *shape], [pitch, *strides]))

    def cursor(self) -> Cursor:
        return Cursor(self.stages)

    def fill(self, cursor: Cursor) -> Iterator[tuple[Any, Any]]:
        """Waits for the next stage to be free, then runs the loop's body in one thread, with it and its barrier."""
        self.mbarrier.wait(self.empty[cursor.stage], cursor.phase ^ 1)  # passes at once on the first lap
        with self.single_thread():
            self.mbarrier.arrive_and_expect_tx(self.full[cursor.stage], self.stage_bytes)
            yield cursor.stage, self.full[cursor.stage]
        cursor.advance()

    def fill_by_products(self, cursor: Cursor) -> Iterator[Any]:
        """For a ring of sums in tensor memory: the stage is full once the body's `tcgen05.mma` calls are complete."""
        self.mbarrier.wait(self.empty[cursor.stage], cursor.phase ^ 1)
        yield cursor.stage
        self.tcgen05.commit(
            self.full[cursor.stage], self.cta_group, multicast_mask=0b11 if self.cta_group == 2 else None
        )
        cursor.advance()

    def drain(self, cursor: Cursor) -> None:
        """The producer's last call: it keeps the block alive until its peers have made their last releases, and its
        copiers until their copies have landed."""
        if self.peers > 1 or self.copiers:
            for _ in range(self.stages):
                self.mbarrier.wait(self.empty[cursor.stage], cursor.phase ^ 1)
                cursor.advance()

    def take(self, cursor: Cursor) -> Any:
        """Waits for the next stage to be full, and returns its number."""
        stage = cursor.stage
        self.mbarrier.wait(self.full[stage], cursor.phase)
        cursor.advance()
        return stage

    def release_after_products(self, stage: Any) -> None:
        """The tensor cores give the stage back, as one warp, once this warp's `tcgen05.mma` calls are complete."""
        peers = (1 << self.peers) - 1 if self.peers > 1 else None
        self.tcgen05.commit(self.empty[stage], self.cta_group, multicast_mask=peers)

    def release(self, stage: Any, when: Any = True) -> None:
        """Each warp of the group gives the stage back. Unlike an `if` around the call, `when` needs no branch, which
        would make ptxas serialise a wgmma whose register operand is in flight."""
        with self.split_warps(1):
            self.sync()
            for peer in self.producers:
                empty = self.empty[stage]
                if self.peers > 1:
                    empty = self.cluster.map_shared_addr(empty, peer)
                with self.single_thread():
                    if when:
                        self.mbarrier.arrive(empty)


class PairRing(Ring):
    """A ring in each block of a pair, for products that the first block starts for both.

    So that block's barriers count what is loaded into both, and all `consumer_warps` of the pair. Its products signal
    both blocks. The cluster is just the pair.
    """

    cta_group = 2

    def __init__(self, stages: int, consumer_warps: int) -> None:
        super().__init__(stages, consumer_warps)
        self.peers = 2

    def fill(self, cursor: Cursor) -> Iterator[tuple[Any, Any]]:
        self.mbarrier.wait(self.empty[cursor.stage], cursor.phase ^ 1)
        with self.single_thread():
            if self.cluster.blockRank == 0:
                self.mbarrier.arrive_and_expect_tx(self.full[cursor.stage], 2 * self.stage_bytes)
            yield cursor.stage, self.cluster.map_shared_addr(self.full[cursor.stage], 0)
        cursor.advance()
