"""The builtins that make tensors in global memory, shared memory and registers, and move tiles between them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from warploom import dtypes as t
from warploom.dtypes import DataType
from warploom.errors import CompileError
from warploom.ir import operators as op
from warploom.ir import tiles
from warploom.ir.expr import Expr, apply, as_expr, cast
from warploom.ir.kernel import Scratch
from warploom.ir.memory import GlobalMemory, Window
from warploom.isa import cp_async
from warploom.lang import hardware
from warploom.lang.arithmetic import TileArithmetic, deliver
from warploom.lang.atomics import Atomics
from warploom.lang.context import builder, constant_int, constant_shape, data_type, emit, expect, listed, one_of
from warploom.lang.places import Mask, Offsets, box, elements, must_broadcast
from warploom.lang.values import Int, Operand, RegisterTensor, Scalar, coerce, index_expr, wanted_as
from warploom.lang.views import GlobalTensor, Pointer, SharedTensor, load, same_type
from warploom.layout.register import RegisterLayout
from warploom.layout.shared import SharedLayout, default_shared_layout


def _storable(dtype: DataType | None) -> DataType:
    if (dtype := data_type(dtype)).bits < 8:
        raise CompileError(
            f"memory has no addresses for {dtype}: keep it as uint8 or uint32, and `view` it in registers"
        )
    return dtype


def _sizes(shape: Sequence[Int]) -> tuple[Expr, ...]:
    sizes = tuple(index_expr(size, wide=True) for size in listed(shape, "`shape`"))
    if any(size.bounds[1] < 0 for size in sizes):
        raise CompileError(f"a view's sizes cannot be negative, as in {shape}: pass the size as an argument")
    return sizes


def fit_stages(wanted: int, stage_bytes: int, room: int) -> int:
    """How many stages a loop may have. If they leave too little for what comes later, the kernel is traced again."""
    kernel = builder().kernel
    room = room if kernel.stage_allowance is None else min(room, kernel.stage_allowance)
    stages = max(1, min(wanted, room // stage_bytes))
    if stages > 1:
        kernel.stage_bytes = max(kernel.stage_bytes, stages * stage_bytes)
    return stages


def _filled(window: Window, fill: Operand | None) -> RegisterTensor:
    tile = load(window)
    if fill is None:
        return tile
    must_broadcast(fill, window.shape, "fill")
    inside = window.contains([tiles.Coordinate(axis, t.int32) for axis in range(len(window.shape))])
    result = RegisterTensor(window.dtype, window.shape)
    emit(tiles.Compute, result.expr, apply(op.SELECT, inside, tile.expr, coerce(fill, window.dtype)))
    return result


class Memory(TileArithmetic, Atomics):
    @property
    def shared_bytes_left(self) -> int:
        """What the target's shared memory has beyond the tiles and barriers now allocated, each rounded up to 1 KiB."""
        events = builder().kernel.shared_events
        live = {memory for event, memory in events if event == "allocate" and memory.alias_of is None}
        live -= {memory for event, memory in events if event == "free"}
        return builder().target.shared_bytes - sum(-(-memory.layout.nbytes // 1024) * 1024 for memory in live)

    # ---- Tensors

    def global_view(
        self, ptr: Pointer, *, shape: Sequence[Int], dtype: DataType | None = None, strides: Sequence[Int] | None = None
    ) -> GlobalTensor:
        """Describes global memory, row-major unless `strides` (in elements) says otherwise."""
        if expect(ptr, Pointer, "ptr").dtype is None and dtype is None:
            raise CompileError(f"{ptr!r} is a `void_p`, so its view needs `dtype=`")
        dtype, sizes = _storable(dtype or ptr.dtype), _sizes(shape)
        if strides is None:
            wide = [cast(size, t.int64) for size in sizes]
            steps = tuple(math.prod(wide[axis + 1 :], start=as_expr(1, t.int64)) for axis in range(len(sizes)))
        else:
            steps = tuple(cast(index_expr(stride, wide=True), t.int64) for stride in listed(strides, "`strides`"))
        if len(steps) != len(sizes):
            raise CompileError(f"a view with {len(sizes)} axes needs {len(sizes)} strides, not {len(steps)}")
        memory = GlobalMemory(ptr.base, ptr.offset, dtype, sizes, steps)
        return GlobalTensor(memory, (as_expr(0),) * len(sizes), tuple(range(len(sizes))))

    def global_tensor(
        self, dtype: DataType, shape: Sequence[Int], *, requires_clean: bool, reuse: bool = False
    ) -> GlobalTensor:
        """Scratch memory for one launch of the whole grid. If `requires_clean` it is zeros, and must be left so.

        With `reuse` it is part of the stream's workspace, which a launch neither allocates nor clears.
        """
        kernel = builder().kernel
        pointer = kernel.add_pointer("scratch", t.int64, 16)
        sizes = (cast(size, t.int64) for size in _sizes(shape))
        nbytes = math.prod(sizes, start=as_expr(_storable(dtype).nbytes, t.int64))
        kernel.host_value(nbytes, "the size of a `global_tensor`")
        kernel.scratch.append(Scratch(pointer, nbytes, bool(requires_clean), bool(reuse)))
        return self.global_view(Pointer(pointer, as_expr(0, t.int64), dtype), shape=shape)

    def shared_tensor(
        self,
        *,
        dtype: DataType,
        shape: Sequence[int],
        layout: SharedLayout | None = None,
        alias: SharedTensor | None = None,
    ) -> SharedTensor:
        """Uninitialised shared memory, swizzled where its shape allows. With `alias` it lies over another tile."""
        sizes, b = constant_shape(shape), builder()
        if not sizes:
            raise CompileError("a shared tile needs an axis: give one element the shape [1]")
        if math.prod(sizes) * _storable(dtype).nbytes > b.target.shared_bytes:
            raise CompileError(
                f"a {dtype}{list(sizes)} tile does not fit the {b.target.shared_bytes} bytes of shared memory "
                f"on {b.target}: use smaller tiles or fewer stages"
            )
        memory = b.allocate_shared(dtype, default_shared_layout(dtype, sizes))
        memory.alias_of = None if alias is None else expect(alias, SharedTensor, "alias").memory
        tile = SharedTensor(Window(memory, (as_expr(0),) * len(sizes), tuple(range(len(sizes))), sizes))
        tile.lay_out(layout or memory.layout)
        memory.pinned = layout is not None
        return tile

    def free_shared(self, tensor: SharedTensor) -> None:
        """Lets later tiles reuse the memory. It adds no barrier."""
        if expect(tensor, SharedTensor, "tensor").memory.freed or math.prod(tensor.shape) < math.prod(
            tensor.memory.layout.shape
        ):
            raise CompileError("`free_shared` takes a whole tile, once: pass what `shared_tensor` returned")
        tensor.memory.freed = True
        builder().kernel.shared_events.append(("free", tensor.memory))

    def register_tensor(
        self,
        *,
        dtype: DataType,
        shape: Sequence[int],
        init: Operand | Callable[..., Operand] | None = None,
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
        offsets: Offsets,
        shape: Sequence[int] | None = None,
        dims: Sequence[int] | None = None,
        rows: RegisterTensor | None = None,
        mask: Mask | None = None,
        fill: Operand | None = None,
        out: RegisterTensor | None = None,
    ) -> RegisterTensor:
        """Reads a tile, with `fill` (by default 0) outside the view and where `mask` is false.

        With `rows`, row `r` of the tile lies `rows[r]` past the offset along the first of `dims`.
        """
        sizes = constant_shape(out.shape if shape is None and out is not None else shape)
        window = box(expect(src, GlobalTensor, "src"), sizes, offsets, dims, rows, mask)
        return deliver(_filled(window, fill), out)

    def store_global(
        self,
        dst: GlobalTensor,
        src: RegisterTensor,
        *,
        offsets: Offsets,
        dims: Sequence[int] | None = None,
        rows: RegisterTensor | None = None,
        mask: Mask | None = None,
    ) -> None:
        """Writes a tile, but not outside the view or where `mask` is false. `rows` are as for `load_global`."""
        src = _in_type_of(src, expect(dst, GlobalTensor, "dst"))
        emit(tiles.StoreTile, box(dst, src.shape, offsets, dims, rows, mask), src.expr)

    def gather(
        self,
        src: GlobalTensor,
        indices: Offsets,
        *,
        mask: Mask | None = None,
        fill: Operand | None = None,
    ) -> RegisterTensor:
        """Reads `src[indices]`. There is an integer or a tile of them for each axis, and they broadcast."""
        return _filled(elements(expect(src, GlobalTensor, "src"), indices, mask), fill)

    def scatter(
        self,
        dst: GlobalTensor,
        src: RegisterTensor,
        indices: Offsets,
        *,
        mask: Mask | None = None,
    ) -> None:
        """Writes `dst[indices] = src`. The indices broadcast to `src`, and must not name an element twice."""
        src = _in_type_of(src, expect(dst, GlobalTensor, "dst"))
        emit(tiles.StoreTile, elements(dst, indices, mask, src.shape), src.expr)

    def load_shared(
        self, src: SharedTensor, *, layout: RegisterLayout | None = None, out: RegisterTensor | None = None
    ) -> RegisterTensor:
        """Reads a shared tile into registers. It is no barrier."""
        tile = load(expect(src, SharedTensor, "src").whole)
        if layout is not None:
            self.annotate_layout(tile, layout)
        return deliver(tile, out)

    def store_shared(
        self,
        dst: SharedTensor,
        src: RegisterTensor,
        *,
        offsets: Sequence[Int] | None = None,
        dims: Sequence[int] | None = None,
        mbarrier: hardware.Barrier | None = None,
    ) -> None:
        """Writes a shared tile. With `mbarrier`, `dst` is in another block, whose barrier is credited the bytes."""
        src = _in_type_of(src, expect(dst, SharedTensor, "dst"))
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
        offsets: Offsets,
        dims: Sequence[int] | None = None,
        evict: str | None = None,
        check_bounds: bool = True,
        *,
        rows: RegisterTensor | None = None,
        mask: Mask | None = None,
    ) -> None:
        """Starts a copy of what `load_global` would read. Commit it, wait for it and `sync()` before reading `dst`."""
        same_type(expect(src, GlobalTensor, "src"), expect(dst, SharedTensor, "dst"))
        evict = one_of(evict and str(evict).removeprefix("evict_"), "`evict`", (None, "normal", *cp_async.EVICTIONS))
        window = replace(box(src, dst.shape, offsets, dims, rows, mask), masked=bool(check_bounds))
        emit(tiles.CopyTile, dst.whole, window, None if evict == "normal" else evict)

    def copy_async_commit_group(self) -> None:
        """Closes a batch of copies."""
        if builder().target.copies_asynchronously:
            builder().emit(cp_async.CopyCommit())

    def copy_async_wait_group(self, n: int) -> None:
        """Waits until at most `n` of this thread's batches are unfinished."""
        if builder().target.copies_asynchronously:
            builder().emit(cp_async.CopyWait(constant_int(n, "`n`")))

    def copy_async_wait_all(self) -> None:
        """Closes a batch, and waits for all of this thread's copies."""
        self.copy_async_commit_group()
        self.copy_async_wait_group(0)


def _in_type_of(src: RegisterTensor, dst: GlobalTensor | SharedTensor) -> RegisterTensor:
    src = wanted_as(dst.dtype, expect(src, RegisterTensor, "src"))
    same_type(src, dst)
    return src
