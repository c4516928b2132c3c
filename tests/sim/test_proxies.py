"""The proxy fences that the compiler adds: where they go, and that the checker reports a kernel without them."""

from itertools import pairwise

import pytest
import torch
from hazards import ramp
from machines import on_hopper
from mutations import mutated

import warploom as wl
from warploom import RaceError, float16, float32, int32
from warploom.ir.core import walk
from warploom.isa.sync import FenceProxy
from warploom.isa.wgmma import WgmmaWait
from warploom.runtime import modes
from warploom.runtime.built import BuiltKernel


def fences(kernel, *arguments):
    """The source line of each fence, and the report on the kernel without that one, if there is any."""
    found = []

    def without_each(call):
        built = call.lower()
        call.cloned().simulate(built)
        for fence in (statement for statement in walk(built.kernel.body) if isinstance(statement, FenceProxy)):
            found.append((fence.span.text, None))
            try:
                call.cloned().simulate(BuiltKernel(mutated(built.kernel, {fence: None}), strict=False))
            except RaceError as error:
                found[-1] = fence.span.text, str(error)

    with wl.simulate("sm_90a"), modes.setting(modes.INTERCEPTOR, without_each):
        kernel(*arguments)
    return found


class RingOfSums(wl.Script):
    """TMA fills a ring. A warpgroup reads each stage in the given way, and releases it if it is to be refilled."""

    def __init__(self, reader):
        self.reader = reader

    def __call__(self, laps: int32, x: ~float16, y: ~float32):
        self.attrs.blocks, self.attrs.warps = 1, 5
        source, ring = self.global_view(x, shape=[laps, 64, 64]), wl.pipeline.Ring(2, 4)
        tiles = ring.tiles(float16, [64, 64])
        with self.single_warp(4):
            cursor = ring.cursor()
            for lap in range(laps):
                for stage, full in ring.fill(cursor):
                    self.tma.global_to_shared(src=source, dst=tiles[stage], offsets=[lap, 0, 0], mbarrier=full)
        with self.warp_group(0, 4):
            cursor, total = ring.cursor(), self.register_tensor(dtype=float32, shape=[64, 64], init=0)
            for lap in range(laps):
                stage = ring.take(cursor)
                if self.reader == "tensor cores":
                    self.gemm(tiles[stage], tiles[stage].transpose(), total)
                else:
                    total += self.load_shared(tiles[stage]).to(float32)
                if self.reader == "threads that fence":
                    self.fence.proxy_async()
                if lap + 2 < laps:
                    ring.release(stage)
            self.sync()  # from here no signal leads to the producer
            self.store_global(self.global_view(y, shape=[64, 64]), total, offsets=[0, 0])


def ring_fences(reader):
    return fences(RingOfSums(reader), 5, ramp(5, 64, 64, dtype=torch.float16), torch.zeros(64, 64))


def test_threads_that_read_a_stage_fence_before_they_release_it():
    [(line, report)] = ring_fences("threads")
    assert line == "self.sync()"
    for words in "self.load_shared(tiles[stage])", "written by a TMA load", "`fence.proxy_async()` in the reader":
        assert words in report


def test_a_stage_that_only_tensor_cores_read_gets_no_fence():
    assert not ring_fences("tensor cores")


def test_a_fence_hides_under_the_product_that_a_release_waits_for():
    x, weight = torch.ones(128, 2048, dtype=torch.float16), wl.quantize(torch.ones(64, 2048), "fp8")
    with wl.simulate(sms=1), modes.precompile() as launched:
        wl.linear(x, weight)
    statements = list(walk(list(launched)[-1].kernel.body))
    [after] = [after for fence, after in pairwise(statements) if isinstance(fence, FenceProxy) and fence.added]
    assert isinstance(after, WgmmaWait)


def test_the_authors_fence_is_not_doubled():
    assert [line for line, _ in ring_fences("threads that fence")] == ["self.fence.proxy_async()"]


@on_hopper
def test_many_laps_of_a_ring_agree_bit_for_bit(machine):
    laps, runs = (4096, 20) if machine.name == "gpu" else (9, 1)
    x = torch.randint(-9, 10, [laps, 64, 64], generator=torch.Generator().manual_seed(0)).half()
    kernel, expected = RingOfSums("threads"), x.float().sum(0)
    for _ in range(runs):
        assert torch.equal(machine.result(kernel, laps, x, shape=[64, 64], dtype=torch.float32), expected)


class Refills(wl.Script):
    """TMA overwrites what threads have read, after the barrier that `between` names."""

    def __init__(self, between):
        self.between = between

    def __call__(self, x: ~float32, y: ~float32):
        self.attrs.blocks, self.attrs.warps = 1, 1 if self.between == "wait" else 2
        source, result = self.global_view(x, shape=[3, 64]), self.global_view(y, shape=[3, 64])
        tile, full = self.shared_tensor(dtype=float32, shape=[64]), self.mbarrier.alloc(counts=1)
        read = self.mbarrier.alloc(counts=self.num_threads)
        for lap in range(3):
            with self.single_thread():
                self.tma.global_to_shared(src=source, dst=tile, offsets=[lap, 0], mbarrier=full)
                self.mbarrier.arrive(full)
            self.mbarrier.wait(full, lap % 2)
            self.store_global(result, self.load_shared(tile), offsets=[lap, 0])
            if self.between == "sync":
                self.sync()
            elif self.between == "cluster":
                self.cluster.sync()
            elif self.between == "arrival":
                self.mbarrier.arrive(read)
                self.mbarrier.wait(read, lap % 2)
            else:
                self.mbarrier.wait(read, 1)  # passes at once, and leaves the warp in step


@pytest.mark.parametrize("between", ["sync", "cluster", "arrival", "wait"])
def test_any_barrier_before_a_refill_gets_the_fence(between):
    [(_, report)] = fences(Refills(between), ramp(3, 64), torch.zeros(3, 64))
    assert "in the reader" in report


class TakesTurns(wl.Script):
    """Two tiles share bytes. Threads read the one, and TMA fills the other."""

    def __call__(self, fill_last: bool, x: ~float32, y: ~float32):
        self.attrs.blocks, self.attrs.warps = 1, 2
        source, full = self.global_view(x, shape=[64]), self.mbarrier.alloc(counts=1)
        for by_engine in (not fill_last, fill_last):
            tile = self.shared_tensor(dtype=float32, shape=[64])
            if by_engine:
                with self.single_thread():
                    self.tma.global_to_shared(src=source, dst=tile, offsets=[0], mbarrier=full)
                    self.mbarrier.arrive(full)
                self.mbarrier.wait(full, 0)
            else:
                self.store_shared(tile, self.load_global(source, offsets=[0], shape=[64]))
                self.fence.proxy_async()
                self.sync()
                self.store_global(self.global_view(y, shape=[64]), self.load_shared(tile), offsets=[0])
            self.sync()
            self.free_shared(tile)


def test_freed_memory_gets_a_fence_only_if_the_engine_comes_second():
    _, (line, report) = fences(TakesTurns(), True, ramp(64), torch.zeros(64))
    assert line == "self.sync()" and "in the reader" in report
    assert len(fences(TakesTurns(), False, ramp(64), torch.zeros(64))) == 1


class CopiesForProduct(wl.Script):
    def __call__(self, x: ~float16, y: ~float32):
        self.attrs.blocks, self.attrs.warps = 1, 4
        tile, full = self.shared_tensor(dtype=float16, shape=[64, 64]), self.mbarrier.alloc(128)
        self.copy_async(self.global_view(x, shape=[64, 64]), tile, offsets=[0, 0])
        self.mbarrier.arrive_after_copies(full)
        self.mbarrier.wait(full, 0)
        total = self.register_tensor(dtype=float32, shape=[64, 64], init=0)
        self.gemm(tile, tile.transpose(), total)
        self.store_global(self.global_view(y, shape=[64, 64]), total, offsets=[0, 0])


class GiftsForStore(wl.Script):
    """Each block gives its peer a half of `x`, which that one stores by TMA."""

    def __call__(self, x: ~float32, y: ~float32):
        self.attrs.blocks, self.attrs.cluster_blocks, self.attrs.warps = 2, 2, 4
        tile, full = self.shared_tensor(dtype=float32, shape=[32, 64]), self.mbarrier.alloc(1)
        rank = self.cluster.blockRank
        values = self.load_global(self.global_view(x, shape=[64, 64]), offsets=[32 - 32 * rank, 0], shape=[32, 64])
        self.store_shared(self.cluster.map_shared_addr(tile, 1 - rank), values, mbarrier=full)
        with self.single_thread():
            self.mbarrier.arrive_and_expect_tx(full, tile.nbytes)
        self.mbarrier.wait(full, 0)
        self.tma.shared_to_global(tile, self.global_view(y, shape=[64, 64]), offsets=[32 * rank, 0])
        self.tma.commit_group()
        self.tma.wait_group(0)


@on_hopper
@pytest.mark.parametrize("product", [True, False], ids=["copy_async", "store to a peer"])
def test_a_waiter_fences_the_writes_that_were_counted_in(machine, product):
    kernel, x = (CopiesForProduct(), ramp(64, 64).half()) if product else (GiftsForStore(), ramp(64, 64))
    [(line, report)] = fences(kernel, x, torch.zeros(64, 64))
    assert line == "self.mbarrier.wait(full, 0)" and "`fence.proxy_async()` after the wait" in report
    y = machine.result(kernel, x, shape=[64, 64], dtype=torch.float32)
    assert torch.equal(y, x.float() @ x.float().T if product else x)
