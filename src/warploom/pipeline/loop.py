"""The pipelined loop: the author declares what each step loads, and the `for` statement's body consumes it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from warploom.compiler.tensor_maps import can_describe
from warploom.compiler.transfers import within_reach
from warploom.errors import CompileError
from warploom.lang.builtins import Class
from warploom.lang.context import axis_of, builder, constant_int
from warploom.lang.memory import fit_stages
from warploom.lang.values import Bool, Int, RegisterTensor
from warploom.lang.views import GlobalTensor, SharedTensor
from warploom.pipeline.relay import Convert, Leg, Relay
from warploom.pipeline.ring import Ring

Tiles = list[SharedTensor]
Matrix = TypeVar("Matrix", SharedTensor, RegisterTensor)
BARRIER_BYTES = 16  # for each stage
NARROWEST_COPY = 4  # bytes, by cp.async


class PageTable(NamedTuple):
    """Makes one sequence of `length` rows out of the pages along a view's first axis: those that `pages` lists."""

    pages: GlobalTensor
    length: Int


class Load(NamedTuple):
    """A matrix of this shape at `offsets(step)`, along the view's axes `dims`: by default the last two.

    `rows` chooses its rows, as in `load_global`: a tile of indices, or a function from the step to one. With a
    `PageTable`, `offsets` and `dims` leave out the axis of pages, and the offset of the rows counts along the sequence.
    `convert` changes each value on its way, which sends all of the loop's loads through registers.
    """

    view: GlobalTensor
    shape: Sequence[int]
    offsets: Callable[[Int], Sequence[Int]]
    dims: Sequence[int] | None = None
    rows: RegisterTensor | Callable[[Int], RegisterTensor] | PageTable | None = None
    convert: Convert | None = None


def pipelined(
    steps: Int, *loads: Load, stages: int = 4, dependent: bool = False, tma: bool = True, woven: bool = False
) -> Iterator[Tiles]:
    """Gives each step a shared tile for each load, while those of later steps are on their way.

    The body may read the tiles and start one `gemm` on them. After the loop all products are complete, the group is in
    step and the tiles' memory is free. `stages` is cut to what fits. With `dependent`, the loop begins with
    `wait_for_previous_kernel` and ends with `allow_next_kernel`. Without `tma` it does not use the copy engine, which
    takes longer to start than small tiles take to copy. With `woven`, threads issue their copies among the body's
    products, and so ask a `Load` for the offsets of a few steps past the end too.
    """
    yield from _Loop(steps, [_Operand(load) for load in loads], stages, dependent, tma, woven).run()


class _Operand(Class):
    """A load, turned if need be so that rows in shared memory run along the view's contiguous axis."""

    def __init__(self, load: Load) -> None:
        view, shape, paged = load.view, load.shape, isinstance(load.rows, PageTable)
        if len(shape) != 2:
            raise CompileError(f"a pipelined load is a matrix, not a tile of shape {list(shape)}")
        dims = [paged + axis_of(dim, len(view.shape) - paged) for dim in load.dims or (-2, -1)]
        self.load, self.source, self.turned = load, view, load.rows is None and view.contiguous_axis == dims[0]
        self.dims = dims[::-1] if self.turned else dims
        self.shape = list(shape[::-1] if self.turned else shape)
        self.dtype = view.dtype
        if load.convert:
            self.dtype = load.convert(self.register_tensor(dtype=view.dtype, shape=shape)).dtype
        self.nbytes = math.prod(shape) * self.dtype.nbytes
        box = view.window([0] * len(view.shape), self.shape, self.dims)
        in_rows = view.contiguous_axis == self.dims[-1] and not load.convert
        self.copyable = in_rows and box.vector_length() * view.dtype.nbytes >= NARROWEST_COPY
        aligned = in_rows and view.aligned and self.shape[1] * view.dtype.nbytes % 16 == 0
        described, words = can_describe(builder().kernel, box), view.dtype.bits == 32 and not load.convert
        self.direct = (aligned or words) and load.rows is None and within_reach(box)
        self.suits_tma = aligned and view.suits_tma and described and self.nbytes % 128 == 0 and load.rows is None

    def as_declared(self, tile: Matrix) -> Matrix:
        return tile.transpose() if self.turned else tile

    def converted(self, values: RegisterTensor) -> RegisterTensor:
        return self.as_declared(self.load.convert(self.as_declared(values))) if self.load.convert else values

    def place(self, step: Int) -> dict[str, Any]:
        """The arguments that say where the step's tile lies."""
        rows, offsets = self.load.rows, self.load.offsets(step)
        place = {"src": self.source, "offsets": offsets, "dims": self.dims}
        if rows is None:
            return place
        if isinstance(rows, PageTable):
            return {**place, **self._paged(rows, offsets)}
        return {**place, "rows": rows if isinstance(rows, RegisterTensor) else rows(step)}

    def _paged(self, table: PageTable, offsets: Sequence[Int]) -> dict[str, Any]:
        if len(table.pages.shape) != 1 or len(offsets) != len(self.source.shape) - 1:
            raise CompileError(
                "a paged load takes one row of a page table, and an offset for each axis of its view but the first"
            )
        axis, page_size = self.dims[0] - 1, self.source.shape[self.dims[0]]
        positions = offsets[axis] + self.arange(self.shape[0])
        pages = self.gather(table.pages, [positions // page_size])
        listed = (positions >= 0) & (positions < table.length) & (positions // page_size < table.pages.shape[0])
        slots = self.where(listed, positions % page_size, -1)
        return {"offsets": [pages, *offsets[:axis], 0, *offsets[axis + 1 :]], "rows": slots}


class _Loop(Class):
    def __init__(
        self, steps: Int, operands: list[_Operand], stages: int, dependent: bool, tma: bool, woven: bool
    ) -> None:
        if not operands:
            raise CompileError("a pipelined loop needs at least one `Load`")
        self.steps, self.operands, self.dependent, self.woven = steps, operands, dependent, woven
        self.direct = self.target.has("direct_loads") and all(operand.direct for operand in operands)
        copyable = self.direct or (self.target.has("cp.async") and all(operand.copyable for operand in operands))
        whole_warps = self.num_threads % self.target.warp_size == 0
        self.bulk = tma and whole_warps and self.target.has("tma") and all(operand.suits_tma for operand in operands)
        stage_bytes = sum(operand.nbytes for operand in operands) + BARRIER_BYTES * self.bulk
        wanted = min(constant_int(stages, "`stages`", 1), stages if self.bulk or copyable else 2)
        self.stages = fit_stages(wanted, stage_bytes, self.shared_bytes_left)
        self.asynchronous = copyable and self.stages > 1

    def run(self) -> Iterator[Tiles]:
        if self.bulk:
            ring = Ring(self.stages, self.num_threads // self.target.warp_size)
            self.tiles = [ring.tiles(operand.dtype, operand.shape) for operand in self.operands]
        else:
            self.tiles = [self.shared_tensor(dtype=o.dtype, shape=[self.stages, *o.shape]) for o in self.operands]
        if self.dependent:
            self._follow_previous_kernel()
        self.fence.proxy_async()  # the memory may just have held other tiles
        self.sync()
        if self.bulk:
            yield from self._by_copy_engine(ring)
        elif self.asynchronous:
            yield from self._by_direct_loads() if self.direct else self._by_async_copies()
        else:
            yield from self._through_registers()
        if self.dependent:
            self.allow_next_kernel()
        self.sync()
        for tiles in self.tiles:
            self.free_shared(tiles)

    def _stage(self, stage: Int) -> list[tuple[_Operand, SharedTensor]]:
        return [(operand, tiles[stage]) for operand, tiles in zip(self.operands, self.tiles, strict=True)]

    def _consumed(self, stage: Int) -> Tiles:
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

        def fill(step: Int) -> None:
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

        def copy(step: Int, wanted: Bool | None = None) -> None:
            for operand, tile in self._stage(step % self.stages):
                self.copy_async(dst=tile, mask=wanted, **operand.place(step))

        def fill(step: Int) -> None:
            if step < self.steps:
                copy(step)
            self.copy_async_commit_group()

        for step in range(self.stages - 1):
            fill(step)
        for step in range(self.steps):
            self.copy_async_wait_group(self.stages - 2)
            self.sync()
            later = step + self.stages - 1
            if not self.woven:
                fill(later)
            yield self._consumed(step % self.stages)
            if self.woven:  # ptxas moves nothing across a branch, or a copy across a read of shared memory
                copy(later, later < self.steps)
                self.copy_async_commit_group()
            self.gemm_wait(0)
        if self.woven:
            self.copy_async_wait_group(0)

    def _by_direct_loads(self) -> Iterator[Tiles]:
        """The same, but waits count loads, so every step makes as many. Those past the end read nothing."""

        def fill(step: Int) -> None:
            for operand, tile in self._stage(step % self.stages):
                self.copy_async(dst=tile, mask=step < self.steps, **operand.place(max(0, min(step, self.steps - 1))))
            self.copy_async_commit_group()

        for step in range(self.stages - 1):
            fill(step)
        for step in range(self.steps):
            self.copy_async_wait_group(self.stages - 2)
            self.sync()
            fill(step + self.stages - 1)
            yield self._consumed(step % self.stages)
        self.copy_async_wait_group(0)

    def _through_registers(self) -> Iterator[Tiles]:
        legs = [Leg(tiles, o.place, o.converted) for o, tiles in zip(self.operands, self.tiles, strict=True)]
        for stage in Relay(self.steps, legs):
            yield self._consumed(stage)
