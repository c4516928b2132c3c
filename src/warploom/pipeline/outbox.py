"""Sends finished tiles to global memory through shared memory and the copy engine."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from warploom.dtypes import int32
from warploom.lang.builtins import Class
from warploom.lang.values import RegisterTensor
from warploom.lang.views import GlobalTensor, SharedTensor


class Outbox(Class):
    """Holds a tile of `shape` in registers, and sends it a piece at a time, so that it can leave during the next one.

    `staging` is `[buffers, *piece]`, for this group alone. `out` is a matrix, or a batch of them.
    """

    def __init__(self, out: GlobalTensor, staging: SharedTensor, shape: Sequence[int]) -> None:
        self.out, self.staging = out, staging
        self.buffers, self.rows, self.columns = staging.shape
        self.corners = [(i, j) for i in range(0, shape[0], self.rows) for j in range(0, shape[1], self.columns)]
        self.tile = self.register_tensor(dtype=out.dtype, shape=shape, init=0)
        self.batch: int32 = 0
        self.row: int32 = 0
        self.column: int32 = 0
        self.buffer: int32 = 0
        self.sent: int32 = len(self.corners)

    def put(self, tile: RegisterTensor, row: Any, column: Any, batch: Any = 0) -> None:
        """Takes a tile. The one before must have been sent."""
        self.tile, self.batch, self.row, self.column, self.sent = tile, batch, row, column, 0

    def send_next(self) -> None:
        if self.sent < len(self.corners):
            for piece in self.static_range(len(self.corners)):  # registers have no run-time index
                if self.sent == piece:
                    self._send(piece)
            self.sent += 1

    def send_rest(self) -> None:
        for piece in self.static_range(len(self.corners)):
            if self.sent <= piece:
                self._send(piece)
        self.sent = len(self.corners)

    def close(self) -> None:
        """Sends what is left. Shared memory must outlive the stores that read it."""
        self.send_rest()
        self.tma.wait_group(0, read=True)

    def _send(self, piece: int) -> None:
        i, j = self.corners[piece]
        rows = min(self.rows, self.tile.shape[0] - i)
        staging = self.staging[self.buffer, :rows]
        self.tma.wait_group(self.buffers - 1, read=True)
        self.sync()
        self.store_shared(staging, self.tile[i : i + rows, j : j + self.columns])
        self.fence.proxy_async()
        self.sync()
        offsets = [self.batch, self.row + i, self.column + j][-len(self.out.shape) :]
        with self.single_thread():
            self.tma.shared_to_global(staging, self.out, offsets)
            self.tma.commit_group()
        self.buffer = (self.buffer + 1) % self.buffers
