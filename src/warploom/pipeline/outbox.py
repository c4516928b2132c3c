"""Sends finished tiles to global memory through shared memory and the copy engine."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from warploom.dtypes import int32
from warploom.lang.builtins import Class
from warploom.lang.values import Bool, RegisterTensor
from warploom.lang.views import GlobalTensor, SharedTensor

Finish = Callable[[RegisterTensor, Any], RegisterTensor]


def above(matrix: GlobalTensor, end: Any) -> GlobalTensor:
    """Its rows before `end`, or if that is None, all of them."""
    return (
        matrix
        if end is None
        else Class().global_view(matrix.pointer, shape=[end, matrix.shape[1]], strides=matrix.strides)
    )


class Outbox(Class):
    """Sends tiles of `shape` a piece at a time.

    `staging` is `[buffers, *piece]`, for this group alone. `out` is a matrix, or a batch of them.
    """

    def __init__(self, out: GlobalTensor, staging: SharedTensor, shape: Sequence[int]) -> None:
        self.out, self.staging = out, staging
        self.buffers, self.rows, self.columns = staging.shape
        self.corners = [(i, j) for i in range(0, shape[0], self.rows) for j in range(0, shape[1], self.columns)]
        self.buffer: int32 = 0

    def send(self, sums: RegisterTensor, finish: Finish, row: Any, column: Any, batch: Any = 0) -> None:
        """Each piece goes through `finish(piece, its first column)`, which so needs few registers."""
        for i, j in self.corners:
            self.store(finish(self._piece(sums, i, j), column + j), [batch, row + i, column + j])

    def close(self) -> None:
        """Shared memory must outlive the stores that read it."""
        self.tma.wait_group(0, read=True)

    def _piece(self, tile: RegisterTensor, i: int, j: int) -> RegisterTensor:
        return tile[i : min(i + self.rows, tile.shape[0]), j : j + self.columns]

    def store(self, piece: RegisterTensor, offsets: list[Any], end: Any = None) -> None:
        """Sends one finished piece, without the rows of a matrix from `end` on."""
        staging = self.staging[self.buffer, : piece.shape[0]]
        self.tma.wait_group(self.buffers - 1, read=True)
        self.sync()
        self.store_shared(staging, piece)
        self.fence.proxy_async()
        self.sync()
        with self.single_thread():
            self.tma.shared_to_global(staging, above(self.out, end), offsets[-len(self.out.shape) :])
            self.tma.commit_group()
        self.buffer = (self.buffer + 1) % self.buffers


class DeferredOutbox(Outbox):
    """Holds a finished tile in registers, so that it can leave while the next is summed."""

    def __init__(self, out: GlobalTensor, staging: SharedTensor, shape: Sequence[int], cut: bool = False) -> None:
        """With `cut`, each tile comes with an `end`, as in `store`."""
        Outbox.__init__(self, out, staging, shape)
        self.cut = cut
        if cut:
            self.end: int32 = 0
        self.tile = self.register_tensor(dtype=out.dtype, shape=shape, init=0)
        self.batch: int32 = 0
        self.row: int32 = 0
        self.column: int32 = 0
        self.sent: int32 = len(self.corners)

    def put(self, tile: RegisterTensor, row: Any, column: Any, batch: Any = 0, end: Any = None) -> None:
        """Takes a tile. The one before must have been sent."""
        self.tile, self.batch, self.row, self.column, self.sent = tile, batch, row, column, 0
        if self.cut:
            self.end = end

    def is_empty(self) -> Bool:
        return self.sent == len(self.corners)

    def send_next(self) -> None:
        if self.sent < len(self.corners):
            for piece, corner in enumerate(self.corners):  # registers have no run-time index
                if self.sent == piece:
                    self._send(*corner)
            self.sent += 1

    def send_rest(self) -> None:
        for piece, corner in enumerate(self.corners):
            if self.sent <= piece:
                self._send(*corner)
        self.sent = len(self.corners)

    def close(self) -> None:
        self.send_rest()
        Outbox.close(self)

    def _send(self, i: int, j: int) -> None:
        self.store(
            self._piece(self.tile, i, j), [self.batch, self.row + i, self.column + j], self.end if self.cut else None
        )
