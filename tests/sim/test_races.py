"""Races in shared memory, global memory and registers. Each report has both lines, both groups and the remedy."""

import pytest
import torch
from hazards import ramp, report, twins

import warploom as wl
from warploom import DeadlockError, RaceError, float16, float32, int32

any_vendor = pytest.mark.parametrize("target", ["sm_80", "gfx942"])


class Broadcast(wl.Script):
    def __call__(self, fixed: bool, x: ~float32, y: ~float32):
        self.attrs.blocks, self.attrs.warps = 1, 512 // self.target.warp_size
        first = self.shared_tensor(dtype=float32, shape=[32])
        second = self.shared_tensor(dtype=float32, shape=[32])
        with self.thread_group(0, 32):
            values = self.load_global(self.global_view(x, shape=[32]), offsets=[0], shape=[32])
            self.store_shared(first, values)
            self.store_shared(second, -values)
        if fixed:
            self.sync()
        rows = self.load_shared(first) + self.register_tensor(dtype=float32, shape=[16, 32], init=0)
        self.store_global(self.global_view(y, shape=[16, 32]), rows, offsets=[0, 0])


@any_vendor
def test_read_of_what_one_warp_wrote(target):
    says = ["`first`[", "self.store_shared(first, values)", "self.load_shared(first)", "threads 0-31", "threads 0-511"]
    twins(RaceError, Broadcast(), ramp(32), ramp(32).repeat(16, 1), says=[*says, "holds both"], target=target)


class Transposes(wl.Script):
    def __init__(self, warps):
        self.warps = warps

    def __call__(self, fixed: bool, x: ~float32, y: ~float32):
        self.attrs.blocks, self.attrs.warps = 1, self.warps
        source, result = self.global_view(x, shape=[2, 16, 16]), self.global_view(y, shape=[2, 16, 16])
        tile = self.shared_tensor(dtype=float32, shape=[16, 16])
        for lap in range(2):
            self.store_shared(tile, self.load_global(source, offsets=[lap, 0, 0], shape=[16, 16]))
            self.sync()
            turned = self.load_shared(tile.transpose(), layout=wl.layout.local(2, 1).spatial(8, 16))
            self.store_global(result, turned, offsets=[lap, 0, 0])
            if fixed:
                self.sync()


def test_overwrite_of_what_the_last_lap_still_reads():
    x = ramp(2, 16, 16)
    twins(RaceError, Transposes(4), x, x.mT.contiguous(), says=["`tile`[", "It is read by", "and written by"])


class LaneSwap(wl.Script):
    def __call__(self, fixed: bool, x: ~float32, y: ~float32):
        self.attrs.blocks, self.attrs.warps = 1, 1
        tile = self.shared_tensor(dtype=float32, shape=[8, 4])
        values = self.load_global(self.global_view(x, shape=[8, 4]), offsets=[0, 0], shape=[8, 4])
        self.annotate_layout(values, wl.layout.spatial(8, 4))
        self.store_shared(tile, values)
        if fixed:
            self.sync()
        swapped = self.load_shared(tile, layout=wl.layout.column_spatial(8, 4))
        self.store_global(self.global_view(y, shape=[8, 4]), swapped, offsets=[0, 0])


def test_lanes_of_one_warp_are_not_in_lockstep():
    twins(RaceError, LaneSwap(), ramp(8, 4), ramp(8, 4), says=["`tile`[", "different lanes"])


class Reuse(wl.Script):
    def __call__(self, fixed: bool, x: ~float32, y: ~float32):
        self.attrs.blocks, self.attrs.warps = 1, 2
        values = self.load_global(self.global_view(x, shape=[64]), offsets=[0], shape=[64])
        old = self.shared_tensor(dtype=float32, shape=[64])
        self.store_shared(old, values)
        self.free_shared(old)
        if fixed:
            self.sync()
        new = self.shared_tensor(dtype=float32, shape=[64])
        with self.single_warp(1):
            self.store_shared(new, self.register_tensor(dtype=float32, shape=[64], init=7))
        self.sync()
        self.store_global(self.global_view(y, shape=[64]), self.load_shared(new), offsets=[0])


def test_freed_memory_is_reported_under_both_names():
    twins(RaceError, Reuse(), ramp(64), torch.full([64], 7.0), says=["`old`[", "also known as `new`["])


class SumOfBlocks(wl.Script):
    def __call__(self, fixed: bool, x: ~float32, y: ~float32):
        self.attrs.blocks, self.attrs.warps = 3, 1
        total = self.global_view(y, shape=[2, 64])
        part = self.load_global(self.global_view(x, shape=[3, 64]), offsets=[self.blockIdx.x, 0], shape=[64])
        if fixed:
            self.atomic_add(total, part, offsets=[1, 0])
        else:
            self.store_global(total, self.load_global(total, offsets=[1, 0], shape=[64]) + part, offsets=[1, 0])


@any_vendor
def test_blocks_that_update_one_element(target):
    x = ramp(3, 64)
    says = ["`y`[1, 0]", "block (0, 0, 0)", "block (1, 0, 0)", "`atomic_add`"]
    twins(RaceError, SumOfBlocks(), x, torch.stack([x[0] * 0, x.sum(0)]), says=says, target=target)


class Shift(wl.Script):
    def __call__(self, x: ~float32, y: ~float32):
        self.attrs.blocks, self.attrs.warps = 2, 1
        at = self.blockIdx.x * 32
        values = self.load_global(self.global_view(x, shape=[64]), offsets=[at], shape=[32])
        self.store_global(self.global_view(y, shape=[64]), values, offsets=[at])


def test_arguments_that_overlap():
    memory = ramp(128)
    assert "race on `x`[32]" in report(RaceError, Shift(), memory[:64], memory[32:96])
    with wl.simulate():
        Shift()(memory[:64], memory[64:])
    assert torch.equal(memory[:64], memory[64:])


class HandOver(wl.Script):
    def __call__(self, fixed: bool, x: ~float32, y: ~float32):
        self.attrs.blocks, self.attrs.warps = 2, 2
        turn = self.global_tensor(int32, [1], requires_clean=True)[0].item_ptr()
        total = self.global_view(y, shape=[64])
        part = self.load_global(self.global_view(x, shape=[2, 64]), offsets=[self.blockIdx.x, 0], shape=[64])
        self.lock_semaphore(turn, self.blockIdx.x)
        self.store_global(total, self.load_global(total, offsets=[0], shape=[64]) + part, offsets=[0])
        if fixed:
            self.sync()
        self.release_semaphore(turn, (self.blockIdx.x + 1) % 2)


def test_semaphore_released_before_the_whole_group_has_written():
    x = ramp(2, 64)
    twins(
        RaceError,
        HandOver(),
        x,
        x.sum(0),
        says=["`y`[", "of block (0, 0, 0)", "of block (1, 0, 0)", "released after a `self.sync()`"],
    )


class Square(wl.Script):
    """One bare wgmma, with one of its steps left out."""

    def __init__(self, without):
        self.without = without

    def __call__(self, fixed: bool, x: ~float16, y: ~float32):
        self.attrs.blocks, self.attrs.warps = 1, 4
        without = None if fixed else self.without
        tile = self.shared_tensor(dtype=float16, shape=[64, 64])
        self.store_shared(tile, self.load_global(self.global_view(x, shape=[64, 64]), offsets=[0, 0], shape=[64, 64]))
        if without != "proxy fence":
            self.fence.proxy_async()
        self.sync()
        total = self.register_tensor(dtype=float32, shape=[64, 64], init=0)
        if without != "fence":
            self.wgmma.fence()
        self.wgmma.mma(tile, tile.transpose(), total)
        if without != "commit":
            self.wgmma.commit_group()
        if without == "patience":
            self.store_shared(tile, self.register_tensor(dtype=float16, shape=[64, 64], init=0))
        if without != "wait":
            self.wgmma.wait_group(0)
        self.store_global(self.global_view(y, shape=[64, 64]), total, offsets=[0, 0])


@pytest.mark.parametrize(
    ("without", "says"),
    [
        ("proxy fence", ["`tile`[", "self.store_shared(tile", "self.wgmma.mma(", "`fence.proxy_async()`"]),
        ("fence", ["`total`", "total = self.register_tensor(", "`wgmma.fence()`", "self.wgmma.mma("]),
        ("commit", ["registers of `total`", "`wgmma.commit_group()`"]),
        ("wait", ["registers of `total`", "self.wgmma.mma(", "self.store_global(", "`wgmma.wait_group`"]),
        ("patience", ["`tile`[", "read by a wgmma", "init=0", "`wgmma.wait_group`"]),
    ],
)
def test_wgmma_without(without, says):
    x = ramp(64, 64, dtype=torch.float16)
    twins(RaceError, Square(without), x, x.float() @ x.float().T, says=says)


class Staged(wl.Script):
    def __init__(self, without):
        self.without = without

    def __call__(self, fixed: bool, x: ~float32, y: ~float32):
        self.attrs.blocks, self.attrs.warps = 1, 4
        without = None if fixed else self.without
        tile = self.shared_tensor(dtype=float32, shape=[32, 32])
        self.copy_async(self.global_view(x, shape=[32, 32]), tile, offsets=[0, 0])
        if without != "commit":
            self.copy_async_commit_group()
        self.copy_async_wait_group(1 if without == "wait" else 0)
        if without != "sync":
            self.sync()
        self.store_global(self.global_view(y, shape=[32, 32]), self.load_shared(tile.transpose()), offsets=[0, 0])


@pytest.mark.parametrize(
    ("without", "remedy"),
    [("commit", "`copy_async_wait_group`"), ("wait", "`copy_async_wait_group`"), ("sync", "`self.sync()`")],
)
def test_copy_async_without(without, remedy):
    x = ramp(32, 32)
    twins(RaceError, Staged(without), x, x.T.contiguous(), says=["self.copy_async(", remedy], target="sm_80")


class Stores(wl.Script):
    def __init__(self, without):
        self.without = without

    def __call__(self, fixed: bool, x: ~float32, y: ~float32):
        self.attrs.blocks, self.attrs.warps = 1, 4
        without = None if fixed else self.without
        source, result = self.global_view(x, shape=[64, 32]), self.global_view(y, shape=[64, 32])
        tile = self.shared_tensor(dtype=float32, shape=[32, 32])
        for row in self.static_range(0, 64, 32):
            self.store_shared(tile, self.load_global(source, offsets=[row, 0], shape=[32, 32]))
            if without != "proxy fence":
                self.fence.proxy_async()
            self.sync()
            if without == "proxy fence":
                self.fence.proxy_async(space="global")
            self.tma.shared_to_global(tile, result, offsets=[row, 0])
            self.tma.commit_group()
            if without != f"wait {row}":
                self.tma.wait_group(0, read=True)
            self.sync()


@pytest.mark.parametrize(
    ("without", "says"),
    [
        ("proxy fence", ["`tile`[", "read by a TMA store", "`fence.proxy_async()`"]),
        ("wait 0", ["`tile`[", "read by a TMA store", "self.store_shared(", "read=True"]),
        ("wait 32", ["may exit", "`tile`[", "self.tma.shared_to_global(", "read=True"]),
    ],
)
def test_tma_store_without(without, says):
    twins(RaceError, Stores(without), ramp(64, 32), ramp(64, 32), says=says)


class Dependent(wl.Script):
    def __call__(self, fixed: bool, x: ~float32, y: ~float32):
        self.attrs.blocks, self.attrs.warps = 1, 1
        if fixed:
            self.wait_for_previous_kernel()
        values = self.load_global(self.global_view(x, shape=[32]), offsets=[0], shape=[32])
        self.wait_for_previous_kernel()
        self.store_global(self.global_view(y, shape=[32]), values, offsets=[0])


def test_load_before_the_previous_kernel_has_ended():
    twins(RaceError, Dependent(), ramp(32), ramp(32), says=["`x`", "self.load_global(", "`wait_for_previous_kernel()`"])


class Exchange(wl.Script):
    def __init__(self, without):
        self.without = without

    def __call__(self, fixed: bool, x: ~float32, y: ~float32):
        self.attrs.blocks, self.attrs.cluster_blocks, self.attrs.warps = 2, 2, 1
        without, rank = None if fixed else self.without, self.cluster.blockRank
        mine = self.shared_tensor(dtype=float32, shape=[32])
        self.store_shared(mine, self.load_global(self.global_view(x, shape=[2, 32]), offsets=[rank, 0], shape=[32]))
        self.cluster.sync(relaxed=without == "release")
        theirs = self.load_shared(self.cluster.map_shared_addr(mine, 1 - rank))
        self.store_global(self.global_view(y, shape=[2, 32]), theirs, offsets=[rank, 0])
        if without == "arrival":
            self.cluster.wait()
        if without == "wait":
            self.cluster.arrive()
        if without != "farewell":
            self.cluster.sync(relaxed=True)


@pytest.mark.parametrize(("without", "says"), [("release", "race on `mine`[0]"), ("farewell", "may exit")])
def test_cluster_without(without, says):
    x = ramp(2, 32)
    twins(RaceError, Exchange(without), x, x.flip(0), says=[says, "map_shared_addr", "`cluster.sync()`"])


@pytest.mark.parametrize(
    ("without", "error", "says"),
    [("arrival", DeadlockError, "no `cluster.arrive()`"), ("wait", RaceError, "a second arrival")],
)
def test_halves_of_the_cluster_barrier_must_alternate(without, error, says):
    x = ramp(2, 32)
    twins(error, Exchange(without), x, x.flip(0), says=[says])


class Gift(wl.Script):
    def __call__(self, fixed: bool, x: ~float32, y: ~float32):
        self.attrs.blocks, self.attrs.cluster_blocks, self.attrs.warps = 2, 2, 1
        inbox, rank = self.shared_tensor(dtype=float32, shape=[32]), self.cluster.blockRank
        values = self.load_global(self.global_view(x, shape=[2, 32]), offsets=[rank, 0], shape=[32])
        if fixed:
            self.cluster.sync(relaxed=True)
        self.store_shared(self.cluster.map_shared_addr(inbox, 1 - rank), values)
        self.cluster.sync()
        self.store_global(self.global_view(y, shape=[2, 32]), self.load_shared(inbox), offsets=[rank, 0])


def test_store_to_a_block_that_may_not_have_started():
    x = ramp(2, 32)
    twins(RaceError, Gift(), x, x.flip(0), says=["block (1, 0, 0)", "may not have started", "map_shared_addr"])


class Overwrites(wl.Script):
    def __call__(self, fixed: bool, x: ~float32, y: ~float32):
        self.attrs.blocks, self.attrs.warps = 1, 1
        source, tile = self.global_view(x, shape=[128]), self.shared_tensor(dtype=float32, shape=[128])
        self.copy_async(source, tile, offsets=[0])
        if fixed:
            self.copy_async_wait_all()
        self.sync()
        self.store_global(source, self.register_tensor(dtype=float32, shape=[128], init=0), offsets=[0])
        self.copy_async_wait_all()
        self.sync()
        self.store_global(self.global_view(y, shape=[128]), self.load_shared(tile), offsets=[0])


def test_overwrite_of_what_a_pending_copy_reads():
    says = ["`x`[0]", "read by a `copy_async`", "`copy_async_wait_all`"]
    twins(RaceError, Overwrites(), ramp(128), ramp(128), says=says)
