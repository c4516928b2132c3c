"""The builtins that divide a block's threads into groups, and that order threads, blocks and kernels."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from warploom import dtypes as t
from warploom.errors import CompileError
from warploom.ir import tiles
from warploom.ir.core import Declare
from warploom.ir.expr import Registers, as_expr, cast
from warploom.isa import sync
from warploom.isa.clock import RegionMark
from warploom.isa.machine import Address
from warploom.isa.wgmma import WARPGROUP
from warploom.lang.context import builder, constant_int, emit, expect
from warploom.lang.control import Region, ThreadGroup
from warploom.lang.values import Int, Scalar, index_expr
from warploom.lang.views import Pointer


@contextmanager
def _marked(name: str) -> Iterator[None]:
    b = builder()
    marks = b.block if b.target.has("regions") else []
    marks.append(RegionMark(name, span=b.span))
    try:
        yield
    finally:  # a `return` or `break` that is settled while compiling leaves by an exception
        marks.append(RegionMark(None, span=b.span))


class Threads:
    @property
    def num_threads(self) -> int:
        """The size of the current thread group."""
        return builder().group.size

    # ---- Thread groups. Entering or leaving one is not a barrier.

    def thread_group(
        self,
        thread_begin: int = 0,
        num_threads: int | None = None,
        *,
        group_index: int = 0,
        group_size: int | None = None,
    ) -> ThreadGroup:
        """Only these threads of the current group run the body, renumbered from 0."""
        size = constant_int(num_threads if group_size is None else group_size, "a group's size", 1)
        if group_size is not None and self.num_threads % size:
            raise CompileError(f"`group_size` {size} does not divide the enclosing group's {self.num_threads} threads")
        begin = constant_int(thread_begin, "`thread_begin`") + constant_int(group_index, "`group_index`") * size
        return ThreadGroup(lambda: builder().subgroup(begin, size))

    def single_thread(self, thread: int = -1) -> ThreadGroup:
        """Only that thread of the current group runs the body; by default, the first."""
        return self.thread_group(max(thread, 0), 1)

    def single_warp(self, warp: int = 0) -> ThreadGroup:
        """Only that warp of the current group runs the body."""
        return self.warp_group(constant_int(warp, "`warp`"), 1)

    def warp_group(self, warp_begin: int, num_warps: int) -> ThreadGroup:
        """`thread_group`, counted in warps."""
        return self.thread_group(warp_begin * builder().target.warp_size, num_warps * builder().target.warp_size)

    def split_warps(self, num_warps: int) -> ThreadGroup:
        """Every `num_warps` warps run the body as a group of their own: `with self.split_warps(4) as which:`."""
        size = constant_int(num_warps, "`num_warps`", 1) * builder().target.warp_size
        return ThreadGroup(lambda: builder().split_group(size))

    def region(self, name: str) -> Region:
        """Names the body of a `with` statement for `warploom profile`. Anywhere else it changes nothing."""
        expect(name, str, "name")
        return Region(lambda: _marked(name))

    def sync(self) -> None:
        """A barrier for the current group. It waits for no asynchronous copy or product."""
        emit(tiles.Sync)

    def set_registers(self, count: int) -> None:
        """Gives each thread of these warpgroups this many registers, from or to the block's other warpgroups."""
        b = builder()
        b.require("setmaxnreg", "register reallocation")
        if constant_int(count, "a register count", 24) % 8 or count > 256 or not b.group.is_whole(WARPGROUP):
            raise CompileError("`set_registers` takes a multiple of 8 from 24 to 256, in whole warpgroups")
        b.emit(sync.SetRegisters(count))

    # ---- Between kernels

    def wait_for_previous_kernel(self) -> None:
        """Lets the launch overlap the previous kernel's end. No global memory may be touched before it returns."""
        if builder().target.has("dependent_launch"):
            builder().kernel.dependent = True
            builder().emit(sync.WaitPreviousKernel())

    def peek(self, pointer: Pointer) -> Scalar:
        """The int32 there, as a hint, since it may be stale. The simulator gives junk, which must change no result."""
        b, word = builder(), Registers("peeked", t.uint32, 1)
        b.require("dependent_launch", "dependent launch")
        b.emit(Declare(word))
        b.emit(sync.Peek(word[as_expr(0)], Address(expect(pointer, Pointer, "pointer").offset, pointer.base)))
        return Scalar(b.let("peeked", cast(word[as_expr(0)], t.int32)))

    def allow_next_kernel(self) -> None:
        """Once every block has called this or ended, the next kernel may run up to its `wait_for_previous_kernel`."""
        if builder().target.has("dependent_launch"):
            builder().emit(sync.AllowNextKernel())

    # ---- Between blocks

    def lock_semaphore(self, semaphore: Pointer, value: Int) -> None:
        """The group waits until an int32 in global memory equals `value`, and then sees what preceded its release."""
        address, wanted = self._semaphore(semaphore), index_expr(value)
        with builder().one_thread():
            builder().emit(sync.Acquire(address, wanted))
        self.sync()

    def release_semaphore(self, semaphore: Pointer, value: Int) -> None:
        """One thread stores `value`. Call `sync()` first, so that it covers the whole group's work."""
        address, given = self._semaphore(semaphore), index_expr(value)
        with builder().one_thread():
            builder().emit(sync.Release(address, given))

    def _semaphore(self, pointer: Pointer) -> Address:
        if expect(pointer, Pointer, "semaphore").dtype not in (t.int32, None):
            raise CompileError(f"a semaphore is an int32, not a {pointer.dtype}")
        return Address(pointer.offset, pointer.base)
