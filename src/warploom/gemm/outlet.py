"""The one way out for a finished sum: through the epilogue, and to global memory as the tiling says."""

from __future__ import annotations

import itertools
from collections.abc import Callable

from warploom.gemm.formats.fp8 import quantized_blocks
from warploom.gemm.inlet import Inlet
from warploom.gemm.problem import Tiling
from warploom.lang.builtins import Class
from warploom.lang.values import Bool, Int, RegisterTensor, cdiv
from warploom.lang.views import GlobalTensor
from warploom.layout import row_major
from warploom.pipeline import DeferredOutbox, Epilogue, Job, Outbox
from warploom.pipeline.outbox import above
from warploom.quant.fp8 import BLOCK

Scaling = Callable[[RegisterTensor, Job, Int, Int], RegisterTensor]


def as_they_are(sums: RegisterTensor, *_: object) -> RegisterTensor:
    return sums


def can_quantize(t: Tiling) -> bool:
    """Whether each gated piece has whole blocks of its rows."""
    return t.store == "bulk" and not t.swap and t.piece % (2 * BLOCK) == 0


class Outlet(Class):
    """Takes tiles with the output's axes, and stores a `piece` at a time.

    Stores are "direct" from registers, or "staged" through shared memory, which joins threads' scraps into whole lines.
    From there TMA can take them: in "bulk", or "deferred" until the next job's steps. Thread groups that share this
    code say which of `groups` they are. A deferred way must be told if jobs are `cut` short by a `bottom` or a group.
    """

    def __init__(
        self,
        t: Tiling,
        out: GlobalTensor,
        epilogue: Epilogue,
        piece: tuple[int, int],
        groups: int = 1,
        group: Int = 0,
        cut: bool = False,
    ) -> None:
        self.way, self.out, self.epilogue, self.piece, self.tiling = t.store, out, epilogue, piece, t
        self.fold = 1 if epilogue.gate is None else 2  # columns of sums for each of the output
        rows, columns = t.oriented(t.x // groups, t.y)
        buffers, piece = 1 if piece == (t.m, t.n) else 2, (piece[0], piece[1] // self.fold)
        if t.fetches and t.store == "bulk":
            buffers = cdiv(rows, piece[0]) * cdiv(columns, piece[1])
        if t.store != "direct":
            shape, line = [groups, buffers, *piece], piece[1] * out.dtype.nbytes
            layout = row_major(out.dtype, shape) if line > 64 and line % 64 else None  # a swizzle would cut each line
            self.staging = self.shared_tensor(dtype=out.dtype, shape=shape, layout=layout)[group]
        if t.store == "bulk":
            self.outbox = Outbox(out, self.staging, piece)
        elif t.store == "deferred":
            self.outbox = self.deferred = DeferredOutbox(out, self.staging, (rows, columns // self.fold), cut)
        if t.fetches:
            assert epilogue.residual is not None
            landing = self.staging if t.store == "bulk" else self.staging[:1]
            self.inlet = Inlet(epilogue.residual, landing, (rows, columns), t.swap, groups, group)

    def put(
        self,
        sums: RegisterTensor,
        job: Job,
        down: Int,
        across: Int,
        scaled: Scaling = as_they_are,
        scales: GlobalTensor | None = None,
    ) -> None:
        """The sums start that far into the job's tile. They are `scaled` a piece at a time, which spares registers.

        With `scales`, results are quantised by blocks, whose scales go there.
        """
        index, top, end = (0, job.row, job.bottom) if job.group is None else job.group[:3]
        row, column, out = top + down, job.column + across // self.fold, above(self.out, end)
        if self.way == "deferred":
            self.deferred.send_rest()
            tile = self.epilogue(scaled(sums, job, down, across), column, row, index, self._held_residual(row, column))
            self.deferred.put(tile, row, column, (job.batch or [0])[0], end)
            return
        (rows, columns), (height, width), (m, n) = sums.shape, self.piece, out.shape[-2:]
        if self.tiling.fetches:
            while self.inlet.asked < self.inlet.pieces:
                self.inlet.ask(row, column)
        starts = self.tiling.oriented(self.static_range(0, rows, height), self.static_range(0, columns, width))
        for i, j in [self.tiling.oriented(x, y) for x, y in itertools.product(*starts)]:
            left = column + j // self.fold
            # A branch round each direct piece stops ptxas from starting on all of them at once, and spilling.
            if self.way != "direct" or ((rows <= height or row + i < m) and (columns <= width or left < n)):
                piece = scaled(sums[i : min(i + height, rows), j : min(j + width, columns)], job, down + i, across + j)
                residual = self.inlet.take(len(piece)) if self.tiling.fetches else None
                piece = self.epilogue(piece, left, row + i, index, residual)
                if scales is not None:
                    piece, of_blocks = quantized_blocks(piece)
                    self.store_global(above(scales, end), of_blocks, offsets=[row + i, left // BLOCK])
                self._store(piece, job.at(out, row + i, left), end)
        if self.tiling.fetches and self.inlet.cursor.stage == 0:  # the group's whole tile has left
            self.inlet.asked = 0

    def _held_residual(self, row: Int, column: Int) -> RegisterTensor | None:
        if not self.tiling.fetches:
            return None
        while self.inlet.asked <= self.inlet.pieces:
            self._collect(row, column)
        self.inlet.asked = 0
        return self.deferred.tile

    def _collect(self, row: Int, column: Int) -> None:
        """Moves a piece of the residual into the registers that the deferred tile has left, and asks for the next."""
        inlet, height = self.inlet, len(self.deferred.tile)
        for piece in self.static_range(inlet.pieces):  # registers have no run-time index
            if inlet.asked == piece + 1:
                i, j = inlet.corner(piece)
                rows = min(inlet.height, height - i)
                self.deferred.tile[i : i + rows, j : j + inlet.width] = inlet.take(rows)
        if inlet.asked < inlet.pieces:
            self.sync()
            inlet.ask(row, column)
        else:
            inlet.asked += 1

    def _store(self, piece: RegisterTensor, offsets: list[Int], end: Int | None) -> None:
        if self.way == "bulk":
            self.outbox.store(piece, offsets, end)
        elif self.way == "staged":
            self.store_shared(self.staging[0], piece)
            self.sync()
            self.store_global(above(self.out, end), self.load_shared(self.staging[0]), offsets=offsets)
        else:
            self.store_global(above(self.out, end), piece, offsets=offsets)

    def advance(self, row: Int, column: Int, steps_left: Int, sure: Bool) -> None:
        """A main loop calls this at each step, with the corner of the group's sums. It may be `sure` to `put` them."""
        if self.way == "deferred":
            self.deferred.send_next()
            if self.tiling.fetches and sure and self.deferred.is_empty() and self.inlet.is_due(steps_left - 1):
                self._collect(row, column)
        elif self.tiling.fetches and sure and self.inlet.is_due(steps_left):
            self.inlet.ask(row, column)

    def close(self) -> None:
        if self.way in ("bulk", "deferred"):
            self.outbox.close()
