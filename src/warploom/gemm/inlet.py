"""Brings a residual by TMA, during a job's last steps, into the buffers that the results will leave from.

Loads into registers would come too late, and in scraps. Asking for a whole tile at once would hold up the operands.
"""

from __future__ import annotations

from collections.abc import Sequence

from warploom.dtypes import int32
from warploom.gemm.problem import SLAB, Problem, Tiling
from warploom.lang.builtins import Class
from warploom.lang.values import Bool, Int, RegisterTensor, cdiv
from warploom.lang.views import GlobalTensor, SharedTensor
from warploom.pipeline.ring import Cursor

GAP = 4  # steps from one piece to the next
SHARED_BYTES = 226 << 10
LEAST_STAGES = 3


def fetching(t: Tiling, problem: Problem) -> Tiling:
    """The tiling with an inlet, if it can have one. Unless a deferred tile's registers hold them, pieces need room."""
    if not problem.can_fetch_residual or t.store not in ("bulk", "deferred") or t.splits > 1:
        return t
    if t.store == "deferred":
        return t._replace(fetches=True)
    size, stage = problem.out.dtype.itemsize, problem.format.stage_bytes(t)
    used = t.stages * stage + t.warpgroups * 2 * SLAB * t.piece * size
    room = (used if 2 * used <= SHARED_BYTES else SHARED_BYTES) - t.x * cdiv(t.y, t.piece) * t.piece * size
    stages = min(t.stages, room // stage)
    return t._replace(stages=stages, fetches=True) if stages >= LEAST_STAGES else t


class Inlet(Class):
    """Pieces of a thread group's tile take turns in `buffers`. They come by rows, or by columns if `swapped`."""

    def __init__(
        self,
        residual: GlobalTensor,
        buffers: SharedTensor,
        shape: Sequence[int],
        swapped: bool,
        groups: int,
        group: Int,
    ) -> None:
        self.residual, self.buffers, self.swapped = residual, buffers, swapped
        count, self.height, self.width = buffers.shape
        self.down, self.across = cdiv(shape[0], self.height), cdiv(shape[1], self.width)
        self.pieces, self.first, self.cursor = self.down * self.across, group * count, Cursor(count)
        self.full = self.mbarrier.alloc(counts=[1] * (groups * count))
        self.asked: int32 = 0

    def corner(self, piece: Int) -> tuple[Int, Int]:
        i, j = divmod(piece, self.down)[::-1] if self.swapped else divmod(piece, self.across)
        return i * self.height, j * self.width

    def is_due(self, steps_left: Int) -> Bool:
        return steps_left <= GAP * (self.pieces - self.asked)

    def ask(self, row: Int, column: Int) -> None:
        """For the next piece of the tile with that corner. No thread may still be reading its buffer."""
        (i, j), buffer = self.corner(self.asked), self.asked % self.buffers.shape[0]
        with self.single_thread():
            self.tma.wait_group(0, read=True)
            full, at = self.full[self.first + buffer], [row + i, column + j]
            self.mbarrier.arrive_and_expect_tx(full, self.buffers[0].nbytes)
            self.tma.global_to_shared(src=self.residual, dst=self.buffers[buffer], offsets=at, mbarrier=full)
        self.asked += 1

    def take(self, rows: int) -> RegisterTensor:
        buffer = self.cursor.stage
        self.mbarrier.wait(self.full[self.first + buffer], self.cursor.phase)
        self.cursor.advance()
        return self.load_shared(self.buffers[buffer, :rows])
