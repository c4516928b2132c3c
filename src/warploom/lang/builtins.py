"""The language: everything that a kernel calls on `self`."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from warploom import dtypes as t
from warploom.dtypes import DataType
from warploom.errors import CompileError
from warploom.ir import operators as op
from warploom.ir import tiles
from warploom.ir.expr import Apply, Const, Expr, Var, as_expr, cast, inlined
from warploom.ir.kernel import Scratch
from warploom.ir.memory import GlobalMemory, Window
from warploom.isa import cp_async, sync
from warploom.isa.debug import CONVERSION, Print
from warploom.isa.machine import Address
from warploom.isa.memory import ATOMIC_TYPES
from warploom.isa.mma import sum_type
from warploom.isa.wgmma import WARPGROUP
from warploom.lang import hardware
from warploom.lang.arithmetic import TileArithmetic, deliver
from warploom.lang.context import builder, constant_int, constant_shape, data_type, emit, one_of
from warploom.lang.control import Attributes, Dim3, Range, ThreadGroup, grid_size, static_range
from warploom.lang.products import Accumulator, emit_gemm
from warploom.lang.tensor_memory import Tcgen05
from warploom.lang.values import RegisterTensor, Scalar, index_expr, to_expr
from warploom.lang.views import GlobalTensor, Pointer, SharedTensor, expect, load, same_type
from warploom.layout.register import RegisterLayout
from warploom.layout.shared import SharedLayout, default_shared_layout
from warploom.targets import Target

REGISTER_FILE = 1 << 16


def _storable(dtype: Any) -> DataType:
    if data_type(dtype).bits < 8:
        raise CompileError(
            f"memory has no addresses for {dtype}: keep it as uint8 or uint32, and `view` it in registers"
        )
    return dtype


class Builtins(TileArithmetic):
    attrs = Attributes()
    mbarrier = hardware.MBarrier()
    tma = hardware.Tma()
    wgmma = hardware.Wgmma()
    tcgen05 = Tcgen05()
    cluster = hardware.Cluster()
    fence = hardware.Fence()

    # ---- Where the code runs

    @property
    def target(self) -> Target:
        """The GPU being compiled for: its `name`, `warp_size`, `shared_bytes` and `has(feature)`."""
        return builder().target

    @property
    def blockIdx(self) -> Dim3:
        return Dim3(*map(Scalar, builder().kernel.block))

    @property
    def gridDim(self) -> Dim3:
        return grid_size()

    @property
    def num_threads(self) -> int:
        """The size of the current thread group."""
        return builder().group.size

    @property
    def shared_bytes_left(self) -> int:
        """What the target's shared memory has beyond the tiles and barriers now allocated, each rounded up to 1 KiB."""
        events = builder().kernel.shared_events
        live = {memory for event, memory in events if event == "allocate" and memory.alias_of is None}
        live -= {memory for event, memory in events if event == "free"}
        return self.target.shared_bytes - builtins.sum(-(-memory.layout.nbytes // 1024) * 1024 for memory in live)

    @property
    def block_rank_in_cluster(self) -> Any:
        return self.cluster.blockRank

    # ---- Scalars and loops

    def range(self, *bounds: Any, unroll: int | str | None = None) -> Any:
        """Like `range`, a run-time loop. `unroll` is a factor or "all", and only a hint."""
        return Range.of(*bounds, unroll=unroll)

    def static_range(self, *bounds: int) -> tuple[int, ...]:
        """A loop that is unrolled when compiling, so that its index is a constant."""
        return static_range(*bounds)

    def assume(self, condition: Any) -> None:
        """Promises `n % c == 0`, or a bound such as `n > c`, of an integer parameter. Every launch checks it."""
        if not isinstance(condition, Scalar):
            return self.static_assert(condition, "this assumption is false")
        b, promise = builder(), inlined(condition.expr)
        if b.block is not b.kernel.body:
            raise CompileError("an assumption holds for the whole launch: state it outside loops, branches and groups")
        match promise:
            case Const(1):
                return None
            case Apply(op.AND | op.SELECT, (first, second, *rest), t.boolean) if rest in ([], [first]):  # `&`, `and`
                self.assume(Scalar(first))
                return self.assume(Scalar(second))
            case Apply(op.EQ, (Apply(op.MOD, (Var() as n, Const(c))), Const(0))) if n in b.kernel.scalars:
                n.divisor = math.lcm(n.divisor, c)
            case Apply(op.LE | op.LT as relation, (Const(c), Var() as n)) if n in b.kernel.scalars:
                n.known = (builtins.max(n.bounds[0], c + (relation is op.LT)), n.bounds[1])
            case Apply(op.LE | op.LT as relation, (Var() as n, Const(c))) if n in b.kernel.scalars:
                n.known = (n.bounds[0], builtins.min(n.bounds[1], c - (relation is op.LT)))
            case _:
                raise CompileError(
                    "`assume` takes `n % c == 0` or a bound such as `n > c`, for a parameter n and a constant c"
                )
        b.kernel.assumptions.append((promise, b.span))

    def static_assert(self, condition: Any, message: str = "static assertion failed") -> None:
        if not condition:
            raise CompileError(message)

    def fast_divmod(self, a: Any, b: Any) -> tuple[Any, Any]:
        """`divmod` for `a >= 0` and `b > 0`, which spares the signs."""
        x, y = index_expr(a), index_expr(b)
        builder().check((x >= 0) & (y >= 1), "fast_divmod({}, {}) needs a >= 0 and b > 0", x, y)
        quotient, remainder = divmod(Scalar(x).to(t.uint32), Scalar(y).to(t.uint32))
        return quotient.to(t.int32), remainder.to(t.int32)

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
        return self.thread_group(builtins.max(thread, 0), 1)

    def single_warp(self, warp: int = 0) -> ThreadGroup:
        return self.warp_group(warp, 1)

    def warp_group(self, warp_begin: int, num_warps: int) -> ThreadGroup:
        return self.thread_group(warp_begin * self.target.warp_size, num_warps * self.target.warp_size)

    def split_warps(self, num_warps: int) -> ThreadGroup:
        """Every `num_warps` warps run the body as a group of their own: `with self.split_warps(4) as which:`."""
        size = constant_int(num_warps, "`num_warps`", 1) * self.target.warp_size
        return ThreadGroup(lambda: builder().split_group(size))

    def sync(self) -> None:
        """A barrier for the current group. It waits for no asynchronous copy or product."""
        emit(tiles.Sync)

    def cluster_sync(self) -> None:
        self.cluster.sync()

    def set_registers(self, count: int) -> None:
        """Gives each thread of these warpgroups this many registers, from or to the block's other warpgroups."""
        b = builder()
        b.require("setmaxnreg", "register reallocation")
        if constant_int(count, "a register count", 24) % 8 or count > 256 or not b.group.is_whole(WARPGROUP):
            raise CompileError("`set_registers` takes a multiple of 8 from 24 to 256, in whole warpgroups")
        b.emit(sync.SetRegisters(count, count * b.kernel.threads * b.kernel.min_blocks_per_sm > REGISTER_FILE))

    def wait_for_previous_kernel(self) -> None:
        """Lets the launch overlap the previous kernel's end. No global memory may be touched before it returns."""
        if self.target.has("dependent_launch"):
            builder().kernel.dependent = True
            builder().emit(sync.WaitPreviousKernel())

    def allow_next_kernel(self) -> None:
        """Once every block has called this or ended, the next kernel may run up to its `wait_for_previous_kernel`."""
        if self.target.has("dependent_launch"):
            builder().emit(sync.AllowNextKernel())

    def lock_semaphore(self, semaphore: Pointer, value: Any) -> None:
        """The group waits until an int32 in global memory equals `value`, and then sees what preceded its release."""
        address, wanted = self._semaphore(semaphore), index_expr(value)
        with builder().one_thread():
            builder().emit(sync.Acquire(address, wanted))
        self.sync()

    def release_semaphore(self, semaphore: Pointer, value: Any) -> None:
        """One thread stores `value`. Call `sync()` first, so that it covers the whole group's work."""
        address, given = self._semaphore(semaphore), index_expr(value)
        with builder().one_thread():
            builder().emit(sync.Release(address, given))

    def _semaphore(self, pointer: Pointer) -> Address:
        if expect(pointer, Pointer, "semaphore").dtype not in (t.int32, None):
            raise CompileError(f"a semaphore is an int32, not a {pointer.dtype}")
        return Address(pointer.offset, pointer.base)

    # ---- Tensors

    def global_view(
        self, ptr: Pointer, *, shape: Sequence[Any], dtype: DataType | None = None, strides: Sequence[Any] | None = None
    ) -> GlobalTensor:
        """Describes global memory, row-major unless `strides` (in elements) says otherwise."""
        dtype = _storable(dtype or expect(ptr, Pointer, "ptr").dtype)
        sizes = tuple(index_expr(size, wide=True) for size in shape)
        if strides is None:
            wide = [cast(size, t.int64) for size in sizes]
            steps = tuple(math.prod(wide[axis + 1 :], start=as_expr(1, t.int64)) for axis in builtins.range(len(sizes)))
        else:
            steps = tuple(cast(index_expr(stride, wide=True), t.int64) for stride in strides)
        if len(steps) != len(sizes):
            raise CompileError(f"a view with {len(sizes)} axes needs {len(sizes)} strides, not {len(steps)}")
        memory = GlobalMemory(expect(ptr, Pointer, "ptr").base, ptr.offset, dtype, sizes, steps)
        return GlobalTensor(memory, (as_expr(0),) * len(sizes), tuple(builtins.range(len(sizes))))

    def global_tensor(self, dtype: DataType, shape: Sequence[Any], *, requires_clean: bool) -> GlobalTensor:
        """Scratch memory for one launch of the whole grid; zeros at first if `requires_clean`."""
        kernel = builder().kernel
        pointer = kernel.add_pointer("scratch", t.int64, 16)
        sizes = (cast(index_expr(size, wide=True), t.int64) for size in shape)
        nbytes = math.prod(sizes, start=as_expr(_storable(dtype).nbytes, t.int64))
        kernel.scratch.append(Scratch(pointer, nbytes, bool(requires_clean)))
        return self.global_view(Pointer(pointer, as_expr(0, t.int64), dtype), shape=shape)

    def shared_tensor(
        self,
        *,
        dtype: DataType,
        shape: Sequence[int],
        layout: SharedLayout | None = None,
        alias: SharedTensor | None = None,
    ) -> SharedTensor:
        """Uninitialised shared memory, swizzled where its shape allows. With `alias` it lies over another tile's bytes."""
        sizes, b = constant_shape(shape), builder()
        if not sizes or math.prod(sizes) * _storable(dtype).nbytes > b.target.shared_bytes:
            raise CompileError(
                f"a {dtype}{list(sizes)} tile does not fit the {b.target.shared_bytes} bytes of shared memory "
                f"on {b.target}: use smaller tiles or fewer stages"
            )
        memory = b.allocate_shared(dtype, default_shared_layout(dtype, sizes))
        memory.alias_of = None if alias is None else expect(alias, SharedTensor, "alias").memory
        tile = SharedTensor(Window(memory, (as_expr(0),) * len(sizes), tuple(builtins.range(len(sizes))), sizes))
        tile.lay_out(layout or memory.layout)
        memory.pinned = layout is not None
        return tile

    def free_shared(self, tensor: SharedTensor) -> None:
        """Lets later tiles reuse the memory. It adds no barrier."""
        expect(tensor, SharedTensor, "tensor").memory.freed = True
        builder().kernel.shared_events.append(("free", tensor.memory))

    def register_tensor(
        self,
        *,
        dtype: DataType,
        shape: Sequence[int],
        init: Any | Callable[..., Any] = None,
        layout: RegisterLayout | None = None,
    ) -> RegisterTensor:
        """A tile spread over the group. `init` is a number, or a function of the indices."""
        tile = RegisterTensor(data_type(dtype), constant_shape(shape))
        if layout is not None:
            self.annotate_layout(tile, layout)
        if callable(init):
            rank = len(tile.shape)
            axes = [self.arange(size).reshape(size, *[1] * (rank - 1 - axis)) for axis, size in enumerate(tile.shape)]
            value = init(*axes)
            tile.assign(value.to(dtype) if isinstance(value, RegisterTensor | Scalar) else value)
        elif init is not None:
            tile.assign(init if dtype.is_float or not isinstance(init, float) else int(init))
        else:
            builder().kernel.undefined.append(builder().span)
        return tile

    # ---- Moving tiles. `dims` names the axes of the view that the tile spans; by default the last ones.

    def load_global(
        self,
        src: GlobalTensor,
        *,
        offsets: Sequence[Any],
        shape: Sequence[int] | None = None,
        dims: Sequence[int] | None = None,
        out: RegisterTensor | None = None,
    ) -> RegisterTensor:
        """Reads a tile, with 0 outside the view."""
        sizes = constant_shape(out.shape if shape is None and out is not None else shape)
        return deliver(load(expect(src, GlobalTensor, "src").window(offsets, sizes, dims)), out)

    def gather(self, src: GlobalTensor, indices: Sequence[RegisterTensor]) -> RegisterTensor:
        """Reads `src[indices]`, with 0 outside the view. There is an int32 tile for each axis, and they broadcast."""
        rank = len(expect(src, GlobalTensor, "src").shape)
        if len(indices) != rank or any(expect(at, RegisterTensor, "indices").dtype is not t.int32 for at in indices):
            raise CompileError(f"the view has {rank} axes, so it needs {rank} int32 tiles, not {list(indices)}")
        tile = RegisterTensor(src.dtype, sum(indices[1:], indices[0]).shape)
        positions = tuple(at.broadcast_to(*tile.shape).expr for at in indices)
        emit(tiles.GatherTile, tile.expr, src.window([0] * rank, [1] * rank), positions)
        return tile

    def store_global(
        self, dst: GlobalTensor, src: RegisterTensor, *, offsets: Sequence[Any], dims: Sequence[int] | None = None
    ) -> None:
        """Writes a tile, skipping what lies outside the view."""
        same_type(expect(src, RegisterTensor, "src"), expect(dst, GlobalTensor, "dst"))
        emit(tiles.StoreTile, dst.window(offsets, src.shape, dims), src.expr)

    def atomic_add(
        self, dst: GlobalTensor, src: RegisterTensor, *, offsets: Sequence[Any], dims: Sequence[int] | None = None
    ) -> None:
        """Adds a tile to global memory, each element atomically."""
        same_type(expect(src, RegisterTensor, "src"), expect(dst, GlobalTensor, "dst"))
        if src.dtype not in ATOMIC_TYPES:
            raise CompileError(f"atomics take {', '.join(map(str, ATOMIC_TYPES))}, not {src.dtype}")
        emit(tiles.StoreTile, dst.window(offsets, src.shape, dims), src.expr, add=True)

    def load_shared(
        self, src: SharedTensor, *, layout: RegisterLayout | None = None, out: RegisterTensor | None = None
    ) -> RegisterTensor:
        tile = load(expect(src, SharedTensor, "src").whole)
        if layout is not None:
            self.annotate_layout(tile, layout)
        return deliver(tile, out)

    def store_shared(
        self,
        dst: SharedTensor,
        src: RegisterTensor,
        *,
        offsets: Sequence[Any] | None = None,
        dims: Sequence[int] | None = None,
        mbarrier: hardware.Barrier | None = None,
    ) -> None:
        """With `mbarrier`, `dst` is in another block, and the bytes are credited to that block's barrier."""
        same_type(expect(src, RegisterTensor, "src"), expect(dst, SharedTensor, "dst"))
        if offsets is None and src.shape != dst.shape:
            raise CompileError(f"cannot store {src!r} to {dst!r}: index the shared tile, or give `offsets`")
        window = dst.whole if offsets is None else dst.window(offsets, src.shape, dims)
        if mbarrier is not None and (window.rank is None or src.dtype.bits < 32):
            raise CompileError(
                "a store with `mbarrier` takes 32- or 64-bit values to a tile from `cluster.map_shared_addr`"
            )
        barrier = None if mbarrier is None else replace(hardware.barrier_ref(mbarrier), rank=window.rank)
        emit(tiles.StoreTile, window, src.expr, barrier=barrier)

    def copy_async(
        self,
        src: GlobalTensor,
        dst: SharedTensor,
        offsets: Sequence[Any],
        dims: Sequence[int] | None = None,
        evict: str | None = None,
        check_bounds: bool = True,
    ) -> None:
        """Starts a copy, zero outside the view. Commit it, wait for it and `sync()` before reading `dst`."""
        same_type(expect(src, GlobalTensor, "src"), expect(dst, SharedTensor, "dst"))
        evict = one_of(evict and evict.removeprefix("evict_"), "`evict`", (None, "normal", *cp_async.EVICTIONS))
        window = replace(src.window(offsets, dst.shape, dims), masked=bool(check_bounds))
        emit(tiles.CopyTile, dst.whole, window, None if evict == "normal" else evict)

    def copy_async_commit_group(self) -> None:
        """Closes a batch of copies."""
        if self.target.has("cp.async"):
            builder().emit(cp_async.CopyCommit())

    def copy_async_wait_group(self, n: int) -> None:
        """Waits until at most `n` of this thread's batches are unfinished."""
        if self.target.has("cp.async"):
            builder().emit(cp_async.CopyWait(constant_int(n, "`n`")))

    def copy_async_wait_all(self) -> None:
        self.copy_async_commit_group()
        self.copy_async_wait_group(0)

    # ---- Products

    def accumulator(self, shape: Sequence[int], dtype: DataType = t.float32) -> Accumulator:
        """A sum of zeros that `gemm` adds to asynchronously."""
        return Accumulator(data_type(dtype), constant_shape(shape))

    def gemm(
        self,
        a: RegisterTensor | SharedTensor,
        b: RegisterTensor | SharedTensor,
        acc: RegisterTensor | Accumulator,
        *,
        accumulate: Any = True,
        policy: str = "square",
    ) -> None:
        """`acc += a @ b`, or `acc = a @ b` without `accumulate`, on the target's best instruction.

        Into a register tile it is complete on return. Into an accumulator it has only started: leave `a` and `b` alone
        until `acc.wait`. `policy` lays the warps out as a "square", by "row" or by "column". With a leading batch
        axis, warps take batches first.
        """
        if isinstance(acc, Accumulator):
            emit_gemm(a, b, acc.tile, accumulate, policy, "batch")
        else:
            emit_gemm(a, b, expect(acc, RegisterTensor, "acc"), accumulate, policy, "complete")

    def gemm_wait(self, pending: int = 0) -> None:
        """Waits until at most `pending` of the group's latest products into accumulators are unfinished."""
        emit(tiles.GemmWait, constant_int(pending, "`pending`"))

    def dot(
        self,
        a: RegisterTensor,
        b: RegisterTensor,
        c: RegisterTensor | None = None,
        *,
        acc_dtype: DataType | None = None,
        out: RegisterTensor | None = None,
    ) -> RegisterTensor:
        """`a @ b + c` on register tiles."""
        dtype = sum_type(expect(a, RegisterTensor, "a").dtype)
        if c is None:
            total = RegisterTensor(dtype, (*a.shape[:-1], *expect(b, RegisterTensor, "b").shape[-1:]))
        else:
            total = c if c is out and c.dtype is dtype else expect(c, RegisterTensor, "c").to(dtype)
        self.gemm(a, b, total, accumulate=c is not None)
        wanted = acc_dtype or (dtype if c is None else c.dtype)
        return deliver(total if wanted is dtype else total.to(wanted), out)

    # ---- Debugging

    def printf(self, fmt: str, *values: Any) -> None:
        """C's printf for integers and floats, once for the group."""
        kinds = [found[2] for found in CONVERSION.finditer(fmt) if found[2] != "%"]
        if len(kinds) != len(values) or "%" in CONVERSION.sub("", fmt):
            raise CompileError(f"the format needs one of %d, %u, %x, %f, %e or %g for each of the {len(values)} values")
        scalars = (value.item() if isinstance(value, RegisterTensor) else value for value in values)
        wide: list[Expr] = [to_expr(v, t.int64 if kind in "diuxX" else t.float64) for v, kind in zip(scalars, kinds)]
        with builder().one_thread():
            builder().emit(Print(fmt, tuple(wide)))

    def print_tensor(self, msg: str, tensor: RegisterTensor | SharedTensor) -> None:
        """Prints a line for each element."""
        tile = (
            self.load_shared(tensor) if isinstance(tensor, SharedTensor) else expect(tensor, RegisterTensor, "tensor")
        )
        emit(tiles.PrintTile, expect(msg, str, "msg"), tile.expr)


class Class(Builtins):
    """A bundle of run-time variables, tiles and barriers with methods. An annotated attribute is a variable."""
