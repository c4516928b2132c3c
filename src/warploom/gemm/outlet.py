"""The one way out for a finished sum: through the epilogue, and to global memory as the tiling says."""

from __future__ import annotations

from warploom.gemm.problem import Tiling
from warploom.lang.builtins import Class
from warploom.lang.values import Int, RegisterTensor
from warploom.lang.views import GlobalTensor
from warploom.layout import row_major
from warploom.pipeline import DeferredOutbox, Epilogue, Job, Outbox


class Outlet(Class):
    """Takes tiles with the output's axes, and stores a `piece` at a time.

    Stores are "direct" from registers, or "staged" through shared memory, which joins threads' scraps into whole lines.
    From there TMA can take them: in "bulk", or "deferred" until the next job's steps. Thread groups that share this
    code say which of `groups` they are.
    """

    def __init__(
        self, t: Tiling, out: GlobalTensor, epilogue: Epilogue, piece: tuple[int, int], groups: int = 1, group: Int = 0
    ) -> None:
        self.way, self.out, self.epilogue, self.piece = t.store, out, epilogue, piece
        if t.store != "direct":
            shape, line = [groups, 1 if piece == (t.m, t.n) else 2, *piece], piece[1] * out.dtype.nbytes
            layout = row_major(out.dtype, shape) if line > 64 and line % 64 else None  # a swizzle would cut each line
            self.staging = self.shared_tensor(dtype=out.dtype, shape=shape, layout=layout)[group]
        if t.store == "bulk":
            self.outbox = Outbox(out, self.staging, piece)
        elif t.store == "deferred":
            self.outbox = self.deferred = DeferredOutbox(out, self.staging, t.oriented(t.x // groups, t.y))

    def put(self, sums: RegisterTensor, job: Job, down: Int, across: Int) -> None:
        """The sums start that far into the job's tile."""
        row, column = job.row + down, job.column + across
        if self.way == "deferred":
            self.deferred.send_rest()
            self.deferred.put(self.epilogue(sums, column), row, column, *job.batch)
            return
        (rows, columns), (height, width), (m, n) = sums.shape, self.piece, self.out.shape[-2:]
        for i in self.static_range(0, rows, height):
            for j in self.static_range(0, columns, width):
                # A branch round each direct piece stops ptxas from starting on all of them at once, and spilling.
                if self.way != "direct" or ((rows <= height or row + i < m) and (columns <= width or column + j < n)):
                    piece = sums[i : min(i + height, rows), j : min(j + width, columns)]
                    self._store(self.epilogue(piece, column + j), job.at(self.out, row + i, column + j))

    def _store(self, piece: RegisterTensor, offsets: list[Int]) -> None:
        if self.way == "bulk":
            self.outbox.store(piece, offsets)
        elif self.way == "staged":
            self.store_shared(self.staging[0], piece)
            self.sync()
            self.store_global(self.out, self.load_shared(self.staging[0]), offsets=offsets)
        else:
            self.store_global(self.out, piece, offsets=offsets)

    def advance(self) -> None:
        """A main loop calls this at each step."""
        if self.way == "deferred":
            self.deferred.send_next()

    def close(self) -> None:
        if self.way in ("bulk", "deferred"):
            self.outbox.close()
