"""The builtins that name NVIDIA's hardware: `self.mbarrier`, `self.tma`, `self.wgmma`, `self.cluster`, `self.fence`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar, final, overload

from warploom.dtypes import uint64
from warploom.errors import CompileError
from warploom.ir import tiles
from warploom.ir.expr import as_expr
from warploom.ir.memory import BarrierMemory, BarrierRef
from warploom.isa import mbarrier, sync, tma, wgmma
from warploom.isa.cp_async import EVICTIONS, CopyArrive
from warploom.lang.context import builder, constant_int, emit, expect, one_of
from warploom.lang.products import emit_gemm
from warploom.lang.values import Bool, Int, RegisterTensor, Scalar, index_expr, resolve_index
from warploom.lang.views import GlobalTensor, SharedTensor, same_type
from warploom.layout.shared import row_major

MAX_ARRIVALS = (1 << 20) - 1
MAX_BARRIERS = 1024  # one thread initialises them all


@final
@dataclass(frozen=True, repr=False)
class Barrier:
    ref: BarrierRef

    def __repr__(self) -> str:
        return "a barrier"


@dataclass(frozen=True, repr=False)
class Barriers:
    """An array of barriers, which takes run-time indices."""

    memory: BarrierMemory

    def __len__(self) -> int:
        return len(self.memory.counts)

    def __getitem__(self, index: Int) -> Barrier:
        if isinstance(index, slice):
            raise CompileError("barriers cannot be sliced: index them one at a time")
        return Barrier(BarrierRef(self.memory, resolve_index(index, len(self))[0]))

    def __iter__(self) -> Iterator[Barrier]:
        return iter(self.tolist())

    def tolist(self) -> list[Barrier]:
        """Its barriers, one by one."""
        return [self[index] for index in range(len(self))]

    def __repr__(self) -> str:
        return f"an array of {len(self)} barriers"


Mappable = TypeVar("Mappable", Barrier, SharedTensor)


def barrier_ref(barrier: Barrier | Barriers) -> BarrierRef:
    single = barrier[0] if isinstance(barrier, Barriers) and len(barrier) == 1 else barrier
    return expect(single, Barrier, "barrier").ref


def local_barrier(barrier: Barrier | Barriers) -> BarrierRef:
    ref = barrier_ref(barrier)
    if ref.rank is not None:
        raise CompileError("this needs one of the block's own barriers; another block's can only be arrived at")
    return ref


def check_cta_group(cta_group: int) -> int:
    if one_of(cta_group, "`cta_group`", (1, 2)) == 2:
        builder().require("tcgen05", "pairs of blocks")
        if builder().kernel.cluster[0] % 2:
            raise CompileError("`cta_group=2` pairs blocks along x: first set `attrs.cluster_blocks` to an even size")
    return cta_group


def _mask(mask: Any) -> int:
    blocks = builder().kernel.cluster_size
    return constant_int(mask, f"with {blocks} in `attrs.cluster_blocks`, `multicast_mask`", 1, (1 << blocks) - 1)


def _orders(sem: str, scope: str, strong: str) -> str:
    one_of(sem, "`sem`", (strong, "relaxed"))  # the strong form costs no more, and is what is emitted
    return one_of(scope, "`scope`", ("cta", "cluster"))


class MBarrier:
    """Barriers in shared memory. A phase ends when its arrivals and its announced bytes have all come."""

    producer_initial_phase = 1
    consumer_initial_phase = 0

    @overload
    def alloc(self, counts: int | None = None, *, count: int | None = None) -> Barrier: ...
    @overload
    def alloc(self, counts: Sequence[int] | None = None, *, count: Sequence[int] | None = None) -> Barriers: ...
    def alloc(
        self, counts: int | Sequence[int] | None = None, *, count: int | Sequence[int] | None = None
    ) -> Barrier | Barriers:
        """One barrier, or an array for a list, ready from kernel entry. Without `counts`, it also syncs the group."""
        b = builder()
        b.require("mbarrier", "mbarriers")
        given = next(value for value in (counts, count, b.group.size) if value is not None)
        each = given if isinstance(given, list | tuple) else [given]
        constant_int(len(each), "the number of barriers", 1, MAX_BARRIERS)
        arrivals = tuple(constant_int(n, "an arrival count", 1, MAX_ARRIVALS) for n in each)
        memory = BarrierMemory(uint64, row_major(uint64, [len(arrivals)]), b.span, counts=arrivals)
        b.kernel.shared_events.append(("allocate", memory))
        if counts is None:
            emit(tiles.Sync)
        return Barriers(memory) if each is given else Barriers(memory)[0]

    def wait(self, barrier: Barrier, phase: Int, sem: str = "acquire", scope: str = "cta") -> None:
        """Blocks until the phase of this parity is over. On a new barrier, 1 passes and 0 blocks."""
        b = builder()
        b.emit(mbarrier.BarrierWait(local_barrier(barrier), index_expr(phase), _orders(sem, scope, "acquire")))
        if b.group.is_whole(b.target.warp_size):
            # Without this, one lane could drive the barrier on before another has looked.
            b.emit(sync.SyncWarp(added="after a wait"))

    def arrive(self, barrier: Barrier, count: int = 1, sem: str = "release", scope: str = "cta") -> None:
        """Every thread of the group arrives."""
        ref = barrier_ref(barrier)
        arrivals = constant_int(count, "`count`", 1, max(ref.memory.counts))
        builder().emit(mbarrier.BarrierArrive(ref, arrivals, scope=_orders(sem, scope, "release")))

    def arrive_after_copies(self, barrier: Barrier) -> None:
        """Closes a batch of `copy_async` calls. Every thread arrives, without waiting, once its copies have landed."""
        builder().emit(CopyArrive(local_barrier(barrier)))

    def arrive_and_expect_tx(
        self, barrier: Barrier, transaction_bytes: Int, sem: str = "release", scope: str = "cta"
    ) -> None:
        """Every thread announces that many bytes, then arrives. Copies to this barrier then announce nothing."""
        builder().require("tma", "transaction barriers")
        ref = barrier_ref(barrier)
        ref.memory.announced = True
        builder().emit(mbarrier.BarrierArrive(ref, 1, index_expr(transaction_bytes), _orders(sem, scope, "release")))

    def arrive_and_expect_tx_remote(
        self, barrier: Barrier, transaction_bytes: Int, target_rank: Int, **orders: str
    ) -> None:
        """`arrive_and_expect_tx` on the same barrier of another block in the cluster."""
        self.arrive_and_expect_tx(Cluster().map_shared_addr(barrier, target_rank), transaction_bytes, **orders)

    def arrive_and_expect_tx_multicast(
        self, barrier: Barrier, transaction_bytes: Int, multicast_mask: int, **orders: str
    ) -> None:
        """The group as a whole arrives once in each block of the mask."""
        mask = _mask(multicast_mask)
        with builder().one_thread():
            for rank in (rank for rank in range(mask.bit_length()) if mask >> rank & 1):
                self.arrive_and_expect_tx_remote(barrier, transaction_bytes, rank, **orders)


class Fence:
    """Orders one kind of access before another."""

    def proxy_async(self, space: str = "shared") -> None:
        """Orders this thread's ordinary accesses before those of TMA and the tensor cores. A `sync()` must follow."""
        if builder().target.has("tma"):
            builder().emit(sync.FenceProxy(one_of(space, "`space`", ("shared", "global"))))

    def scheduling(self) -> None:
        """A hint, which changes no result: AMD's compiler is to move no load or store across it."""
        if builder().target.vendor == "amd":
            builder().emit(sync.FenceScheduling())


class Tma:
    """The copy engine. Whatever the group's size, its first thread issues each call."""

    def global_to_shared(
        self,
        *,
        src: GlobalTensor,
        dst: SharedTensor,
        offsets: Sequence[Int],
        mbarrier: Barrier,
        dims: Sequence[int] | None = None,
        multicast_mask: Int | None = None,
        evict: str | None = None,
        cta_group: int = 1,
    ) -> None:
        """Starts loading a box the shape of `dst`, zero outside the view. Its bytes are credited to the barrier,
        which with `cta_group=2` may be in the other block of the pair."""
        barrier = barrier_ref(mbarrier) if check_cta_group(cta_group) == 2 else local_barrier(mbarrier)
        multicast = None if multicast_mask is None else index_expr(multicast_mask)
        if isinstance(multicast_mask, int):
            _mask(multicast_mask)
        one_of(evict, "`evict`", (None, *EVICTIONS))
        self._copy("load", dst, src, offsets, dims, barrier, multicast, evict, cta_group)

    def shared_to_global(
        self, src: SharedTensor, dst: GlobalTensor, offsets: Sequence[Int], dims: Sequence[int] | None = None
    ) -> None:
        """Starts storing a tile, clipped to the view."""
        self._copy("store", src, dst, offsets, dims)

    def prefetch(
        self, *, src: GlobalTensor, like: SharedTensor, offsets: Sequence[Int], dims: Sequence[int] | None = None
    ) -> None:
        """Brings into L2 what a load into `like` would read. This is safe before `wait_for_previous_kernel`."""
        self._copy("prefetch", like, src, offsets, dims)

    def _copy(
        self, kind: str, tile: SharedTensor, view: GlobalTensor, offsets: Sequence[Int], dims: Any, *rest: Any
    ) -> None:
        builder().require("tma", "copy engine (TMA)")
        same_type(expect(tile, SharedTensor, "the shared operand"), expect(view, GlobalTensor, "the global operand"))
        if not view.aligned:
            raise CompileError(
                "TMA needs a contiguous axis and rows that start on 16 bytes: pass an aligned tensor and promise its "
                "strides with `self.assume(stride % 8 == 0)`, or use `copy_async`"
            )
        window = view.window(offsets, tile.shape, dims)
        with builder().one_thread():
            emit(tiles.BulkCopy, kind, tile.whole, window, *rest)

    def commit_group(self) -> None:
        """Closes a batch of stores."""
        builder().require("tma", "copy engine (TMA)")
        with builder().one_thread():
            builder().emit(tma.TmaCommit())

    def wait_group(self, n: int, read: bool = False) -> None:
        """The issuing thread waits until at most `n` batches are unfinished or, with `read`, still reading."""
        builder().require("tma", "copy engine (TMA)")
        with builder().one_thread():
            builder().emit(tma.TmaWait(constant_int(n, "`n`"), bool(read)))

    def fence_proxy_copy_async(self) -> None:
        """The older spelling of `fence.proxy_async()`."""
        Fence().proxy_async()


class Wgmma:
    """Hopper's tensor cores, bare. `self.gemm` on an accumulator issues the same, with the fence and commit."""

    def _emit(self, instruction: Any) -> None:
        b = builder()
        b.require("wgmma", "wgmma")
        if not b.group.is_whole(wgmma.WARPGROUP):
            raise CompileError(
                f"wgmma needs whole warpgroups of 128 threads that start on a multiple of 128, not {b.group}"
            )
        b.emit(instruction)

    def fence(self) -> None:
        """Comes before the first `mma`, and between other work on its registers and the next."""
        self._emit(wgmma.WgmmaFence())

    def mma(
        self, a: RegisterTensor | SharedTensor, b: SharedTensor, d: RegisterTensor, accumulate: Bool = True
    ) -> None:
        """Starts `d += a @ b`."""
        builder().require("wgmma", "wgmma")
        emit_gemm(a, b, expect(d, RegisterTensor, "d"), accumulate, "square", "raw")

    def commit_group(self) -> None:
        """Closes a batch of `mma` calls."""
        self._emit(wgmma.WgmmaCommit())

    def wait_group(self, n: int) -> None:
        """Waits until at most `n` batches are unfinished."""
        self._emit(wgmma.WgmmaWait(constant_int(n, "`n`")))


class Cluster:
    """The blocks that run together and can reach each other's shared memory."""

    @property
    def blockRank(self) -> Scalar:
        """This block's number within its cluster."""
        kernel = builder().kernel
        kernel.cluster_rank.known = 0, kernel.cluster_size - 1
        return Scalar(kernel.cluster_rank if kernel.cluster_size > 1 else as_expr(0))

    def arrive(self, relaxed: bool = False) -> None:
        """Half of `sync`. A relaxed arrival orders no memory, and serves to keep a block alive for its peers."""
        b = builder()
        b.require("cluster", "clusters")
        if not b.group.is_whole(b.target.warp_size):
            raise CompileError(f"the cluster's barrier needs whole warps, not {b.group}")
        b.emit(sync.ClusterArrive(not relaxed))

    def wait(self) -> None:
        """The other half of `sync`: waits until every thread of the cluster has arrived."""
        builder().require("cluster", "clusters")
        builder().emit(sync.ClusterWait())

    def sync(self, relaxed: bool = False) -> None:
        """A barrier for every thread of the cluster that has not exited."""
        self.arrive(relaxed)
        self.wait()

    def map_shared_addr(self, addr: Mappable, target_rank: Int) -> Mappable:
        """The same barrier or shared tile in another block."""
        builder().require("cluster", "clusters")
        blocks = builder().kernel.cluster_size
        if isinstance(target_rank, int):
            constant_int(target_rank, f"with {blocks} in `attrs.cluster_blocks`, a rank", 0, blocks - 1)
        rank = resolve_index(target_rank, blocks)[0]
        if isinstance(addr, SharedTensor):
            return SharedTensor(replace(addr.whole, rank=rank))
        return Barrier(replace(barrier_ref(addr), rank=rank))
