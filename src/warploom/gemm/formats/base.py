"""What a main loop asks of a format, answered for two matrices that tensor cores read as they are."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from warploom.dtypes import DataType, float32
from warploom.gemm.problem import Operand, Tiling
from warploom.lang.builtins import Class
from warploom.lang.products import Accumulator
from warploom.lang.values import Int, RegisterTensor
from warploom.lang.views import GlobalTensor, SharedTensor
from warploom.layout import row_major
from warploom.pipeline import Job, Load
from warploom.pipeline.epilogue import RUN, in_runs
from warploom.runtime.program import View

LINE_BYTES = 128  # of a row, in a swizzled strip
PREFETCH_BYTES = 4_000_000  # of weights, which come to L2 while the previous kernel ends

Stages = list[SharedTensor]  # for each part, [stages, *shape]


class Part(NamedTuple):
    """What each stage holds of one tensor: a box of `shape`, at `offsets(job, step)`."""

    view: GlobalTensor
    shape: list[int]
    offsets: Callable[[Job, Int], list[Int]]
    weights: bool = False  # they are prefetched, and shared by peers
    table: bool = False  # row-major, since no tensor core reads it
    by_threads: bool = False  # a table that TMA cannot read
    swizzle: int = 0  # where its shape would not get one
    box: tuple[int, ...] = ()  # by the view's axes, where it has others than `shape`: the tile, or one strip of it

    @property
    def row_axis(self) -> int | None:
        """The axis of the view that runs along M, if any."""
        moved = list(self.offsets(Job([], 1, 0, 0, 0), 0))
        return moved.index(1) if 1 in moved else None

    def landing(self, tiles: SharedTensor) -> SharedTensor:
        """A table's stages, which are row-major, as its view's boxes."""
        shape = [tiles.shape[0], *self.box]
        layout = row_major(tiles.dtype, shape)
        return Class().shared_tensor(dtype=tiles.dtype, shape=shape, layout=layout, alias=tiles) if self.box else tiles

    def stages(self, count: int) -> SharedTensor:
        """Shared memory for it, where threads copy it."""
        dtype, shape = self.view.dtype, [count, *self.shape]
        return Class().shared_tensor(dtype=dtype, shape=shape, layout=row_major(dtype, shape) if self.box else None)

    def halved(self) -> Part:
        """With half of its rows."""
        (rows, *rest), box = self.shape, self.box and (self.box[0] // 2, *self.box[1:])
        return self._replace(shape=[rows // 2, *rest], box=box)


@dataclass(frozen=True)
class Format(Class):
    """Both operands have elements of `size` bytes, and sums need no scaling.

    If it is `gated`, a tile's rows of `b` are `RUN` from its first half and `RUN` from its second, in turn, as an
    `Epilogue` wants them. A job's column is then that of the result, which is half as wide.
    """

    size: int = 2
    sum_dtype: DataType = field(default=float32, repr=False)
    gated: bool = False

    @property
    def weight_size(self) -> float:
        return self.size

    def stage_bytes(self, t: Tiling) -> int:
        return self.size * t.k * (t.m + t.n)

    def parts(self, t: Tiling, a: Operand, b: Operand) -> list[Part]:
        of_b = Part(b.values, [t.n, t.k], lambda job, step: job.at(b.values, job.column, step * t.k), weights=True)
        if self.gated:
            box = t.n // RUN // 2, 2, RUN, LINE_BYTES // self.size
            of_b = Part(
                in_runs(b.values, 0), [t.n, t.k], lambda job, step: [job.column // RUN, 0, 0, step * t.k], True, box=box
            )
        return [of_b, Part(a.values, [t.m, t.k], lambda job, step: job.at(a.values, job.row, step * t.k))]

    def can_gate(self, b: View, width: int) -> bool:
        """Whether it can be `gated`, if each half of `b` has `width` rows."""
        return width % RUN == 0 and b.strides[-1] == 1

    def prefetch_steps(self, t: Tiling, blocks: Int, out: GlobalTensor) -> Int:
        step_bytes = min(blocks, self.target.sms) * (t.n // t.peers * t.k * self.size)
        return min(2048 // (t.k * self.size), (PREFETCH_BYTES + step_bytes // 2) // step_bytes)

    def turned(self, sums: RegisterTensor) -> RegisterTensor:
        """From [N, M], as products with a swap leave them, to [M, N]."""
        return sums.transpose()

    # ---- For a loop that knows nothing of the hardware

    def loads(self, t: Tiling, a: Operand, b: Operand, job: Job) -> list[Load]:
        """Their steps count from the job's first."""

        def load(part: Part) -> Load:
            return Load(part.view, part.shape, lambda step: part.offsets(job, job.first + step))

        of_b, of_a = (load(part) for part in Format.parts(replace(self, gated=False), t, a, b))
        if self.gated:
            run, row = self.arange(t.n) // RUN, self.arange(t.n) % RUN
            of_b = of_b._replace(rows=run // 2 * RUN + row + run % 2 * (b.values.shape[0] // 2))
        return [of_b, of_a._replace(rows=job.rows(t.m))]

    def zeros(self, t: Tiling) -> Accumulator | RegisterTensor:
        return self.accumulator([t.m, t.n], dtype=self.sum_dtype)

    def multiply(self, tiles: Stages, total: Accumulator | RegisterTensor, a: Operand, b: Operand, at: Job) -> None:
        """Adds the product of step `at.first`, whose loads are in `tiles`."""
        self.gemm(tiles[1], tiles[0].transpose(), total)
