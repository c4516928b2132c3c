"""The pipelined loop: the author declares what each step loads, and the `for` statement's body consumes it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from warploom.errors import CompileError
from warploom.lang.builtins import Class
from warploom.lang.context import constant_int
from warploom.lang.views import GlobalTensor, SharedTensor
from warploom.pipeline.ring import Ring

Tiles = list[SharedTensor]
BARRIER_BYTES = 16  # for each stage


class Load(NamedTuple):
    """A matrix of this shape on the last two axes of a view, at `offsets(step)`."""

    view: GlobalTensor
    shape: Sequence[int]
    offsets: Callable[[Any], Sequence[Any]]


def pipelined(steps: Any, *loads: Load, stages: int = 4, dependent: bool = False, tma: bool = True) -> Iterator[Tiles]:
    """Gives each step a shared tile for each load, while those of later steps are on their way.

    The body may read the tiles and start one `gemm` on them. After the loop all products are complete, the group is in
    step and the tiles' memory is free. `stages` is cut to what fits. With `dependent`, the loop begins with
    `wait_for_previous_kernel` and ends with `allow_next_kernel`. Without `tma` it does not use the copy engine, which
    takes longer to start than small tiles take to copy.
    """
    yield from _Loop(steps, [_Operand(*load) for load in loads], stages, dependent, tma).run()


class _Operand(Class):
    """A load, turned if need be so that rows in shared memory run along the view's contiguous axis."""

    def __init__(self, view: GlobalTensor, shape: Sequence[int], offsets: Callable[[Any], Sequence[Any]]) -> None:
        if len(shape) != 2:
            raise CompileError(f"a pipelined load is a matrix, not a tile of shape {list(shape)}")
        contiguous, rank = view.contiguous_axis, len(view.shape)
        self.source, self.offsets, self.turned = view, offsets, contiguous == rank - 2
        self.dims = [rank - 1, rank - 2] if self.turned else [rank - 2, rank - 1]
        self.shape = list(shape[::-1] if self.turned else shape)
        self.nbytes = math.prod(shape) * view.dtype.nbytes
        whole_pieces = self.shape[1] * view.dtype.nbytes % 16 == 0
        self.aligned = view.aligned and contiguous == self.dims[1] and whole_pieces
        self.suits_tma = self.aligned and view.suits_tma and self.nbytes % 128 == 0

    def as_declared(self, tile: SharedTensor) -> SharedTensor:
        return tile.transpose() if self.turned else tile

    def place(self, step: Any) -> dict[str, Any]:
        return {"src": self.source, "offsets": self.offsets(step), "dims": self.dims}


class _Loop(Class):
    def __init__(self, steps: Any, operands: list[_Operand], stages: int, dependent: bool, tma: bool) -> None:
        if not operands:
            raise CompileError("a pipelined loop needs at least one `Load`")
        self.steps, self.operands, self.dependent = steps, operands, dependent
        aligned = all(operand.aligned for operand in operands)
        whole_warps = self.num_threads % self.target.warp_size == 0
        self.bulk = tma and whole_warps and self.target.has("tma") and all(operand.suits_tma for operand in operands)
        stage_bytes = sum(operand.nbytes for operand in operands) + BARRIER_BYTES * self.bulk
        stages = max(1, min(constant_int(stages, "`stages`", 1), self.shared_bytes_left // stage_bytes))
        self.asynchronous = aligned and self.target.has("cp.async") and stages > 1
        self.stages = stages if self.bulk or self.asynchronous else min(stages, 2)

    def run(self) -> Iterator[Tiles]:
        if self.bulk:
            ring = Ring(self.stages, self.num_threads // self.target.warp_size)
            self.tiles = [ring.tiles(operand.source.dtype, operand.shape) for operand in self.operands]
        else:
            self.tiles = [
                self.shared_tensor(dtype=o.source.dtype, shape=[self.stages, *o.shape]) for o in self.operands
            ]
        if self.dependent:
            self._follow_previous_kernel()
        self.fence.proxy_async()  # the memory may just have held other tiles
        self.sync()
        if self.bulk:
            yield from self._by_copy_engine(ring)
        elif self.asynchronous:
            yield from self._by_async_copies()
        else:
            yield from self._through_registers()
        if self.dependent:
            self.allow_next_kernel()
        self.sync()
        for tiles in self.tiles:
            self.free_shared(tiles)

    def _stage(self, stage: Any) -> list[tuple[_Operand, SharedTensor]]:
        return [(operand, tiles[stage]) for operand, tiles in zip(self.operands, self.tiles, strict=True)]

    def _consumed(self, stage: Any) -> Tiles:
        return [operand.as_declared(tile) for operand, tile in self._stage(stage)]

    def _follow_previous_kernel(self) -> None:
        """Only the first blocks start early enough to gain by warming L2."""
        block, grid = self.blockIdx, self.gridDim
        if self.bulk and block.z == 0 and block.y * grid.x + block.x < 2 * self.target.sms:
            for step in range(min(2, self.steps)):
                for operand, tile in self._stage(0):
                    self.tma.prefetch(like=tile, **operand.place(step))
        self.wait_for_previous_kernel()

    def _by_copy_engine(self, ring: Ring) -> Iterator[Tiles]:
        """The first warp also produces. A stage is refilled one step late, so that a product is always in flight."""
        writer, reader = ring.cursor(), ring.cursor()
        lag = min(1, self.stages - 1)

        def fill(step: Any) -> None:
            with self.single_warp():
                for stage, barrier in ring.fill(writer):
                    for operand, tile in self._stage(stage):
                        self.tma.global_to_shared(dst=tile, mbarrier=barrier, **operand.place(step))

        for step in range(min(self.stages, self.steps)):
            fill(step)
        previous = reader.stage
        for step in range(self.steps):
            stage = ring.take(reader)
            yield self._consumed(stage)
            self.gemm_wait(lag)
            if step >= lag:
                ring.release(previous if lag else stage)
                if step - lag + self.stages < self.steps:
                    fill(step - lag + self.stages)
            previous = stage
        self.gemm_wait(0)
        if lag and self.steps > 0:  # an enclosing loop may bring the group here again
            ring.release(previous)

    def _by_async_copies(self) -> Iterator[Tiles]:
        """One barrier a step says both that this stage is full and that the last one is free."""

        def fill(step: Any) -> None:
            if step < self.steps:
                for operand, tile in self._stage(step % self.stages):
                    self.copy_async(dst=tile, **operand.place(step))
            self.copy_async_commit_group()

        for step in range(self.stages - 1):
            fill(step)
        for step in range(self.steps):
            self.copy_async_wait_group(self.stages - 2)
            self.sync()
            fill(step + self.stages - 1)
            yield self._consumed(step % self.stages)
            self.gemm_wait(0)

    def _through_registers(self) -> Iterator[Tiles]:
        """The next step's loads are issued before this step's work, and not looked at until after it."""
        staged = [self.load_global(shape=operand.shape, **operand.place(0)) for operand in self.operands]
        for step in range(self.steps):
            stage = step % self.stages
            for (_, tile), values in zip(self._stage(stage), staged, strict=True):
                self.store_shared(tile, values)
            self.sync()
            if step + 1 < self.steps:
                for operand, values in zip(self.operands, staged, strict=True):
                    self.load_global(out=values, **operand.place(step + 1))
            yield self._consumed(stage)
            self.gemm_wait(0)
            if self.stages == 1:
                self.sync()
