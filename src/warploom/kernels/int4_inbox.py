"""Adds partial sums from the warps and blocks that divided K: in fp32, in a fixed order, with no global scratch."""

from __future__ import annotations

from typing import Any

from warploom.dtypes import float32
from warploom.lang.builtins import Class
from warploom.lang.values import RegisterTensor
from warploom.layout import local
from warploom.layout.register import coalesced

VECTOR = 4


class Inbox(Class):
    """Each of a cluster's `blocks` owns sums [rows, tokens], and has a place for the part from each of `sources`.

    Parts are pushed and counted in on a barrier, which spares the round trip and the cluster barriers of pulling them.
    """

    def __init__(self, sources: int, rows: int, tokens: int, blocks: int) -> None:
        self.blocks = blocks
        self.parts = self.shared_tensor(dtype=float32, shape=[sources, rows, tokens])
        self.delivered = self.mbarrier.alloc(counts=1) if blocks > 1 else None

    def send(self, part: RegisterTensor, owner: Any, source: Any, row: Any = 0, token: Any = 0) -> None:
        parts = self.cluster.map_shared_addr(self.parts, owner) if self.blocks > 1 else self.parts
        self.store_shared(parts, part, offsets=[source, row, token], mbarrier=self.delivered)

    def total(self, tokens_sent: Any) -> RegisterTensor:
        """Waits for parts that are that wide, and adds them. Lanes run along the rows, as the output's memory does."""
        sources, rows, tokens = self.parts.shape
        if self.delivered is None:
            self.sync()
        else:
            with self.single_thread():
                self.mbarrier.arrive_and_expect_tx(self.delivered, sources * rows * tokens_sent * float32.nbytes)
            self.mbarrier.wait(self.delivered, 0)
        layout = coalesced([rows, tokens // VECTOR], self.num_threads, 1, [0, 1]) * local(1, VECTOR)
        parts = [self.load_shared(self.parts[source], layout=layout) for source in self.static_range(sources)]
        return sum(parts[1:], parts[0])
