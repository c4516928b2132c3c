"""What the Hopper kernels share beyond their feed: the division of warps and registers, and the way out for sums."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from warploom.kernels.inbox import Inbox
from warploom.kernels.persistent import SLAB, Tiling
from warploom.lang.builtins import Builtins, Class
from warploom.lang.values import RegisterTensor, cdiv
from warploom.lang.views import GlobalTensor
from warploom.pipeline import DeferredOutbox, Epilogue, Outbox

REGISTERS = {2: (40, 232), 3: (32, 160)}  # of the producer's warpgroup and of each consumer, by the number of those


def run_roles(kernel: Builtins, t: Tiling, produce: Callable[[], None], consume: Callable[[Any], None]) -> None:
    lend = producer_warps(t) == 4
    with kernel.warp_group(4 * t.consumers, producer_warps(t)):
        if lend:
            kernel.set_registers(REGISTERS[t.consumers][0])
        with kernel.single_warp():
            produce()
    with kernel.warp_group(0, 4 * t.consumers):
        if lend:
            kernel.set_registers(REGISTERS[t.consumers][1])
        with kernel.split_warps(4) as consumer:
            consume(consumer)


def producer_warps(t: Tiling) -> int:
    """Wide sums need the producer's registers. Those move between whole warpgroups, so it brings three idle warps."""
    return 4 if t.consumers in REGISTERS and t.slabs * t.tile_y > 64 else 1


class Results(Class):
    """Takes a consumer's sums to `out[..., M, N]`: by TMA if that is `aligned`, unless the cluster must add them."""

    def __init__(self, t: Tiling, out: GlobalTensor, aligned: bool, epilogue: Epilogue, consumer: Any) -> None:
        self.tiling, self.out, self.epilogue = t, out, epilogue
        self.outbox: Outbox | None = None
        if t.split_k > 1:
            self.inbox = Inbox(t.split_k - 1, SLAB, cdiv(t.tile_y, t.split_k), t.split_k, t.consumers, consumer)
        elif aligned:
            staging = self.shared_tensor(dtype=out.dtype, shape=[t.consumers, t.buffers, *t.oriented(SLAB, t.piece)])
            kind = DeferredOutbox if t.defer else Outbox
            self.outbox = kind(out, staging[consumer], t.oriented(SLAB, t.tile_y))

    def put(self, sums: RegisterTensor, batch: Any, x: Any, y: Any) -> None:
        """`sums` is a slab, whose corner is at those rows of X and Y."""
        t = self.tiling
        if t.split_k > 1:  # such a cluster has one job
            for share, first in self.inbox.exchange(sums):
                self._store(share, batch, x, y + first)
        elif self.outbox is None:
            self._store(sums, batch, x, y)
        else:
            tile, row, column = self._turned(sums, x, y)
            if isinstance(self.outbox, DeferredOutbox):
                self.outbox.send_rest()
                self.outbox.put(self.epilogue(tile, column), row, column, batch)
            else:
                self.outbox.send(tile, self.epilogue, row, column, batch)

    def _turned(self, sums: RegisterTensor, x: Any, y: Any) -> tuple[RegisterTensor, Any, Any]:
        """The sums and their corner, with the output's axes."""
        return sums.transpose() if self.tiling.swap else sums, *self.tiling.oriented(x, y)

    def _store(self, sums: RegisterTensor, batch: Any, x: Any, y: Any) -> None:
        """A branch round each piece stops ptxas from starting on all of them at once, and spilling."""
        _, end = self.tiling.oriented(*self.out.shape[-2:])
        for first in self.static_range(0, sums.shape[1], 32):
            if y + first < end:
                piece, row, column = self._turned(sums[:, first : min(first + 32, sums.shape[1])], x, y + first)
                offsets = [batch, row, column][-len(self.out.shape) :]
                self.store_global(self.out, self.epilogue(piece, column), offsets=offsets)

    def send_deferred_piece(self) -> None:
        if isinstance(self.outbox, DeferredOutbox):
            self.outbox.send_next()

    def close(self) -> None:
        if self.outbox is not None:
            self.outbox.close()
