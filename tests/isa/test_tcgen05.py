"""Tensor memory: `self.tcgen05` in both spellings, and its hazards."""

from dataclasses import dataclass

import pytest
import torch
from hazards import integers, ramp, report, twins
from library import assert_sound
from machines import Probe, script

import warploom as wl
from warploom import float16, float32, int32, uint32, void_p
from warploom.runtime.arguments import FROM_TORCH

TARGET = "sm_100a"


def run(body, *arguments):
    with wl.simulate(TARGET) as simulation:
        script(body)(*arguments)
    return simulation.launched[0]


@dataclass
class Product(Probe):
    m: int = 128
    n: int = 64
    dtype: torch.dtype = torch.float16
    along_k: bool = True
    warps: int = 4

    def operand(self, pointer, rows):
        shape = [rows, 64] if self.along_k else [64, rows]
        tile = self.shared_tensor(dtype=FROM_TORCH[self.dtype], shape=shape)
        self.copy_async(self.global_view(pointer, dtype=tile.dtype, shape=shape), tile, [0, 0])
        return tile if self.along_k else tile.transpose()

    def __call__(self, a_ptr: void_p, b_ptr: void_p, out_ptr: ~float32):
        self.begin(self.warps)
        a, b = self.operand(a_ptr, self.m), self.operand(b_ptr, self.n)
        done = self.mbarrier.alloc(counts=1)
        self.copy_async_wait_all()
        self.fence.proxy_async()
        total = self.tcgen05.alloc(float32, [self.m, self.n], init=5.0)
        self.tcgen05.mma(a, b.transpose(), total)
        self.tcgen05.commit(done)
        self.mbarrier.wait(done, 0)
        self.write(out_ptr, self.tcgen05.load(total))
        self.sync()
        self.tcgen05.dealloc(total)


@pytest.mark.parametrize(
    "product",
    [
        Product(),
        Product(dtype=torch.bfloat16, along_k=False),
        Product(dtype=torch.float8_e4m3fn),
        Product(dtype=torch.float8_e5m2, along_k=False),
        Product(m=64, n=24),
        Product(m=192, n=16),
        Product(m=256, n=40, warps=8),
        Product(n=288, warps=8),
    ],
    ids=repr,
)
def test_types_orders_and_shapes(product):
    a, b, out = integers(product.m, 64), integers(product.n, 64), torch.empty(product.m, product.n)
    built = run(product, *((x if product.along_k else x.T).contiguous().to(product.dtype) for x in (a, b)), out)
    assert torch.equal(out, a @ b.T + 5)
    assert_sound(built, "UTCHMMA" if product.dtype.itemsize == 2 else "UTCQMMA")


def there_and_back(rows, stored, loaded):
    def body(self, x_ptr: ~int32, out_ptr: ~int32):
        self.begin(4)
        cells = self.tcgen05.alloc(int32, [rows, 16])
        self.tcgen05.store(cells, self.read(x_ptr, rows, 16), form=stored)
        self.tcgen05.wait_store()
        self.sync()
        self.write(out_ptr, self.tcgen05.load(cells, form=loaded))
        self.sync()
        self.tcgen05.dealloc(cells)

    x, out = torch.arange(rows * 16).int().reshape(rows, 16), torch.empty(rows, 16, dtype=torch.int32)
    built = run(body, x, out)
    assert torch.equal(out, x)
    return built


def test_the_forms_agree_on_where_a_cell_lies():
    assert_sound(there_and_back(256, "16x128b", "32x32b"), "STTM.16dp128bit")
    assert_sound(there_and_back(128, "32x32b", "16x256b"), "LDTM.16dp256bit")
    with pytest.raises(wl.CompileError, match="64 rows of tensor memory move as 16x256b or 16x128b, not as '32x32b'"):
        there_and_back(64, "32x32b", None)


def test_stages_and_slices_of_columns():
    def body(self, x_ptr: ~int32, out_ptr: ~int32):
        self.begin(4)
        x = self.read(x_ptr, 128, 16)
        first, second = self.tcgen05.alloc(int32, [2, 128, 16]), self.tcgen05.alloc(int32, [128, 2, 16])
        for stage in range(2):
            self.tcgen05.store(first[stage], x + stage)
            self.tcgen05.store(second, x * stage, offsets=[0, stage, 0])
        self.tcgen05.wait_store()
        left = self.tcgen05.load(self.tcgen05.slice(first, offsets=[1, 0, 8], dims=[1, 2], shape=[128, 8]))
        self.write(out_ptr, left + self.tcgen05.load(second[:, 1, :8]))
        self.tcgen05.wait_load()
        self.sync()
        self.tcgen05.dealloc(first)
        self.tcgen05.dealloc(second)

    x, out = ramp(128, 16, dtype=torch.int32), torch.empty(128, 8, dtype=torch.int32)
    run(body, x, out).build()
    assert torch.equal(out, x[:, 8:] + 1 + x[:, :8])


class TwoWarps(Probe):
    """The older spelling. The loading warp ends by waiting for `drained` stages, which is all that awaits the sum."""

    def __call__(self, drained: int32, k: int, a_ptr: ~float16, b_ptr: ~float16, out_ptr: ~float32):
        self.begin(4)
        views = [self.global_view(pointer, dtype=float16, shape=[128, k]) for pointer in (a_ptr, b_ptr)]
        tiles = self.shared_tensor(dtype=float16, shape=[2, 3, 128, 16])
        total = self.tcgen05.alloc(dtype=float32, shape=[128, 128], init=0.0)
        full, empty = self.mbarrier.alloc(count=[1] * 3), self.mbarrier.alloc(count=[1] * 3)
        steps = wl.cdiv(k, 16)
        with self.thread_group(group_index=0, group_size=32):
            phases = self.register_tensor(dtype=uint32, shape=[3], init=1)
            for step in range(steps + drained):
                self.mbarrier.wait(empty[step % 3], phase=phases[step % 3])
                phases[step % 3] ^= 1
                if step < steps:
                    with self.single_thread():
                        for side, view in enumerate(views):
                            tile, at = tiles[side, step % 3], [0, step * 16]
                            self.tma.global_to_shared(src=view, dst=tile, offsets=at, mbarrier=full[step % 3])
                        self.mbarrier.arrive(full[step % 3])
        with self.thread_group(group_index=1, group_size=32):
            for step in range(steps):
                self.mbarrier.wait(full[step % 3], phase=step // 3 % 2)
                with self.single_thread():
                    self.tcgen05.mma(tiles[0, step % 3], tiles[1, step % 3].transpose(), total)
                    self.tcgen05.commit(mbarrier=empty[step % 3])
        self.sync()
        self.write(out_ptr, self.tcgen05.load(total, offsets=[0, 32], shape=[128, 16]))
        self.sync()
        self.tcgen05.dealloc(total)


@pytest.mark.parametrize("k", [24, 72])
def test_a_pipeline_must_drain_every_stage_even_if_it_used_fewer(k):
    a, b, out = integers(128, k).half(), integers(129, k)[1:].half(), torch.empty(128, 16)
    run(TwoWarps(), 3, k, a, b, out)
    assert torch.equal(out, a.float() @ b[32:48].float().T)
    text = report(wl.RaceError, TwoWarps(), 2, k, a, b, out, target=TARGET)
    assert all(words in text for words in ("`total` in tensor memory", "tcgen05.mma(", "tcgen05.load(", "commit"))


class Square(Probe):
    """`x @ x.T + 1`, in which the step named `omitted` is left out until `fixed`."""

    def __init__(self, omitted):
        self.omitted = omitted

    def __call__(self, fixed: bool, x_ptr: ~float16, y_ptr: ~float32):
        self.begin(4)
        omitted = None if fixed else self.omitted
        x, done = self.shared_tensor(dtype=float16, shape=[128, 16]), self.mbarrier.alloc(counts=1)
        total = self.tcgen05.alloc(float32, [128, 32])
        self.store_shared(x, self.read(x_ptr, 128, 16))
        if omitted != "fence":
            self.fence.proxy_async()
        if omitted != "store":
            self.tcgen05.store(total, self.register_tensor(dtype=float32, shape=[128, 32], init=1))
        if omitted != "wait_store":
            self.tcgen05.wait_store()
        self.sync()
        self.tcgen05.mma(x, x[:32].transpose(), total)
        with self.single_warp(1 if omitted == "same thread" else 0):
            self.tcgen05.commit(done)
        if omitted == "wait before reuse":
            self.store_shared(x, self.read(x_ptr, 128, 16))
        if omitted != "wait":
            self.mbarrier.wait(done, 0)
        self.write(y_ptr, self.tcgen05.load(total))
        if omitted != "last sync":
            self.sync()
        if omitted != "dealloc":
            self.tcgen05.dealloc(total)
        if omitted == "order":
            self.sync()
            self.write(y_ptr, self.tcgen05.load(total))


@pytest.mark.parametrize(
    ("omitted", "error", "says"),
    [
        ("fence", wl.RaceError, ["race on `x`", "`fence.proxy_async()`"]),
        ("store", wl.MemoryAccessError, ["uninitialised", "`total` in tensor memory"]),
        ("wait_store", wl.RaceError, ["a tcgen05 store", "`tcgen05.wait_store()`"]),
        ("same thread", wl.RaceError, ["a tcgen05 product", "by the same thread"]),
        ("wait before reuse", wl.RaceError, ["race on `x`", "a tcgen05 product"]),
        ("wait", wl.RaceError, ["`total` in tensor memory", "`tcgen05.commit`"]),
        ("last sync", wl.RaceError, ["freed by", "`self.sync()`"]),
        ("dealloc", wl.MemoryAccessError, ["exits without `tcgen05.dealloc` of `total`", "tcgen05.alloc("]),
        ("order", wl.MemoryAccessError, ["not allocated, or no longer"]),
    ],
)
def test_each_hazard_is_reported_and_its_twin_is_not(omitted, error, says):
    x = integers(128, 16)
    twins(error, Square(omitted), x.half(), x @ x[:32].T + 1, says=says, target=TARGET)


class Allocations(Probe):
    def __call__(self, first: int, second: int, relinquish: bool, unused: void_p):
        self.begin(4)
        one = self.tcgen05.alloc(float32, [128, first])
        if relinquish:
            self.tcgen05.relinquish_alloc_permit()
        self.tcgen05.dealloc(self.tcgen05.alloc(float32, [128, second]))
        self.tcgen05.dealloc(one)


@pytest.mark.parametrize(
    ("arguments", "error", "says"),
    [
        ((32, 64, False), wl.MemoryAccessError, "more than an earlier one (32)"),
        ((64, 32, True), wl.MemoryAccessError, "after relinquishing"),
        ((300, 32, False), wl.DeadlockError, "for 32 free columns of tensor memory"),
        ((520, 32, False), wl.CompileError, "takes 520 columns"),
    ],
)
def test_the_rules_of_allocation(arguments, error, says):
    assert says in report(error, Allocations(), *arguments, torch.empty(1), target=TARGET)


def test_mistakes_name_the_line_and_the_rule():
    def two_warps(self, out_ptr: ~float32):
        self.begin(2)
        self.write(out_ptr, self.tcgen05.load(self.tcgen05.alloc(float32, [128, 32])))

    def some_rows(self, out_ptr: ~float32):
        self.begin(4)
        self.write(out_ptr, self.tcgen05.load(self.tcgen05.alloc(float32, [128, 32])[:64]))

    for body, target, says in (
        (two_warps, TARGET, "whole warpgroups"),
        (some_rows, TARGET, "tied to warps"),
        (two_warps, "sm_90a", "sm_90a has no tensor memory"),
    ):
        text = report(wl.CompileError, script(body), torch.empty(128, 32), target=target)
        assert says in text and "self.tcgen05.alloc" in text
