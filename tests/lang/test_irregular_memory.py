"""Rows and elements chosen by a tile, masks, and rows whose length is no power of two."""

import math
import re
from random import Random

import pytest
import torch
from hazards import ramp, report
from machines import GPU, also_on_host, on, on_both, script

import warploom as wl
from warploom import bfloat16, cdiv, float16, float32, int8, int32, int64, void_p
from warploom.errors import RaceError
from warploom.pipeline import Ring
from warploom.runtime.arguments import FROM_TORCH

WILD = [3, -1, 0, 20, 19, 2**31 - 1, 7, -(2**31), 11, 5, -20, 1 << 26, 2, 18, 9, 4]


def rows_of(x, rows, fill=0):
    return torch.stack([x[row] if 0 <= row < len(x) else torch.full_like(x[0], fill) for row in rows])


def widths(kernel, *arguments):
    """The bytes in each kind of access that it makes to global memory."""
    source = script(kernel).compile(*arguments, target="sm_80").source
    return {f"{kind} {width}" for kind, width in re.findall(r"(load|store|copy)_(?:global|async)_(\d+)", source)}


@also_on_host
def test_rows_are_gathered_and_wild_ones_read_as_the_fill(machine):
    def kernel(self, rows_ptr: ~int32, x_ptr: ~float16, out: ~float16):
        self.begin()
        x = self.global_view(x_ptr + 3 * 72, shape=[20, 72])
        self.write(out, self.load_global(x, offsets=[0, 16], shape=[16, 64], rows=self.read(rows_ptr, 16), fill=-7))

    rows, x = torch.tensor(WILD, dtype=torch.int32), ramp(26, 72, dtype=torch.float16)
    expected = torch.nn.functional.pad(rows_of(x[3:23, 16:], WILD, -7), [0, 8], value=-7)
    assert torch.equal(machine.result(kernel, rows, x, shape=[16, 64], dtype=x.dtype), expected)
    assert widths(kernel, rows, x, x) == {"load 4", "load 16", "store 16"}


@also_on_host
def test_rows_are_scattered_and_wild_ones_skipped(machine):
    def kernel(self, rows_ptr: ~int32, x_ptr: ~float16, out: ~float16):
        self.begin()
        view = self.global_view(out + 3 * 64, shape=[20, 64])
        self.store_global(view, self.read(x_ptr, 16, 64), offsets=[0, 0], rows=self.read(rows_ptr, 16))

    rows, x = torch.tensor(WILD, dtype=torch.int32), ramp(16, 64, dtype=torch.float16)
    expected, inside = torch.zeros(26, 64, dtype=x.dtype), (rows >= 0) & (rows < 20)
    expected[3 + rows[inside]] = x[inside]
    assert torch.equal(machine.result(kernel, rows, x, shape=[26, 64], dtype=x.dtype), expected)
    assert widths(kernel, rows, x, x) == {"load 4", "load 16", "store 16"}


@pytest.mark.parametrize("columns", [64, 33], ids=["aligned", "unaligned"])
def test_rows_are_copied_to_shared_memory(machine, columns):
    def kernel(self, rows_ptr: ~int32, x_ptr: ~float16, out: ~float16):
        self.begin()
        x, tile = self.global_view(x_ptr, shape=[20, columns]), self.shared_tensor(dtype=float16, shape=[16, 64])
        self.copy_async(x, tile, [0, 0], rows=self.read(rows_ptr, 16), mask=self.arange(16)[:, None] != 2)
        self.copy_async_wait_all()
        self.sync()
        self.write(out, self.load_shared(tile))

    rows, x = torch.tensor(WILD, dtype=torch.int32), ramp(20, columns, dtype=torch.float16)
    expected = torch.nn.functional.pad(rows_of(x, WILD), [0, 64 - columns])
    expected[2] = 0
    assert torch.equal(machine.result(kernel, rows, x, shape=[16, 64], dtype=x.dtype), expected)
    built = script(kernel).compile(rows, x, x, target="sm_80")
    assert not built.kernel.conversions and ("copy_async_16" in built.source) == (columns == 64)


@on_both
def test_wide_indices_and_an_offset_do_not_wrap_into_the_view(machine):
    def kernel(self, first: int32, rows_ptr: ~int64, x_ptr: ~float32, out: ~float32):
        self.begin()
        x, rows = self.global_view(x_ptr, shape=[6, 3, 8]), self.read(rows_ptr, 4)
        for slot, chosen in enumerate([rows, rows.to(int32)]):
            self.write(out, self.load_global(x, offsets=[first, 1, 0], shape=[4, 8], dims=[0, 2], rows=chosen), slot)

    x, rows = ramp(6, 3, 8) + 1, torch.tensor([-2, (1 << 32) + 1, 3, -(2**31)])
    out = machine.result(kernel, 2, rows, x, shape=[2, 4, 8], dtype=x.dtype)
    assert torch.equal(out, torch.stack([rows_of(x[:, 1], [0, -1, 5, -1]), rows_of(x[:, 1], [0, 3, 5, -1])]))
    assert not machine.result(kernel, -(2**31), rows, x, shape=[2, 4, 8], dtype=x.dtype).any()


class GatheredProduct(wl.Script):
    """`out = x[rows] @ w.T`, as an expert's first product loads it: `producers` warps gather, and TMA brings `w`."""

    strict = True

    def __init__(self, producers):
        self.producers = producers

    def __call__(self, rows: wl.GlobalTensor, x: wl.GlobalTensor, w: wl.GlobalTensor, out: wl.GlobalTensor):
        self.attrs.blocks, self.attrs.warps = 1, 4 + self.producers
        steps, ring = wl.cdiv(x.shape[1], 64), Ring(2, consumer_warps=4, copiers=32 * self.producers)
        x_tiles, w_tiles = self.shared_tensor(dtype=bfloat16, shape=[2, 64, 64]), ring.tiles(bfloat16, [32, 64])
        with self.warp_group(4, self.producers):
            cursor, chosen = ring.cursor(), self.load_global(rows, offsets=[0], shape=[64], fill=-1)
            for step in range(steps):
                stage = cursor.stage
                for _, full in ring.fill(cursor):
                    self.tma.global_to_shared(src=w, dst=w_tiles[stage], offsets=[0, step * 64], mbarrier=full)
                self.copy_async(x, x_tiles[stage], [0, step * 64], rows=chosen)
                self.mbarrier.arrive_after_copies(ring.full[stage])
            ring.drain(cursor)
        with self.warp_group(0, 4):
            cursor, total = ring.cursor(), self.accumulator([64, 32])
            for _ in range(steps):
                stage = ring.take(cursor)
                self.gemm(x_tiles[stage], w_tiles[stage].transpose(), total)
                total.wait()
                ring.release(stage)
            self.store_global(
                out, total.read(), offsets=[0, 0], rows=self.load_global(rows, offsets=[0], shape=[64], fill=-1)
            )


@on("sm_90a", "sm_100a", GPU)
@pytest.mark.parametrize("producers", [1, 4])
def test_producer_warps_gather_rows_for_the_tensor_cores(machine, producers):
    torch.manual_seed(0)
    rows = torch.randperm(80)[:50].int()
    x, w = (torch.randint(-3, 4, (size, 328)).bfloat16() for size in (80, 32))
    expected = torch.zeros(80, 32)
    expected[rows] = x[rows].float() @ w.float().T
    assert torch.equal(
        machine.result(GatheredProduct(producers), rows, x, w, shape=[80, 32], dtype=torch.float32), expected
    )


@also_on_host
def test_elements_are_scattered(machine):
    def kernel(self, rows_ptr: ~int32, x_ptr: ~float32, out: ~float32):
        self.begin()
        x, view = self.read(x_ptr, 16, 8), self.global_view(out, shape=[2, 20, 8])
        self.scatter(view, x, [1, self.read(rows_ptr, 16, 1), 7 - self.arange(8)], mask=x != 5)

    rows, x = torch.tensor(WILD, dtype=torch.int32), ramp(16, 8)
    expected, inside = torch.zeros(2, 20, 8), (rows >= 0) & (rows < 20)
    expected[1, rows[inside]] = (x * (x != 5))[inside].flip(1)
    assert torch.equal(machine.result(kernel, rows, x, shape=[2, 20, 8], dtype=x.dtype), expected)


@on_both
def test_a_gather_takes_a_mask_and_a_tile_as_its_fill(machine):
    def kernel(self, rows_ptr: ~int32, x_ptr: ~float32, out: ~float32):
        self.begin()
        rows, x = self.read(rows_ptr, 16), self.global_view(x_ptr, shape=[20])
        self.write(out, self.gather(x, [rows], mask=rows != 7, fill=-self.arange(16)))

    out = machine.result(kernel, torch.tensor(WILD, dtype=torch.int32), ramp(20), shape=16, dtype=torch.float32)
    assert out.tolist() == [row if 0 <= row < 20 and row != 7 else -at for at, row in enumerate(WILD)]


def test_two_writes_to_one_row_are_a_race():
    def kernel(self, x_ptr: ~float32, out: ~float32):
        self.begin()
        self.store_global(
            self.global_view(out, shape=[4, 8]), self.read(x_ptr, 4, 8), offsets=[0, 0], rows=self.arange(4) // 2
        )

    assert "written twice" in report(RaceError, script(kernel), ramp(4, 8), ramp(4, 8))


@also_on_host
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.bfloat16, torch.float64], ids=str)
def test_a_mask_keeps_loads_and_stores_off_memory_that_the_view_overstates(machine, dtype):
    """The tensors end where the mask does, inside a vector, and the simulator reports any access beyond them."""

    def kernel(self, n: int32, x_ptr: void_p, copy_ptr: void_p, out: ~FROM_TORCH[dtype]):
        self.begin()
        x, copy = (self.global_view(p, dtype=FROM_TORCH[dtype], shape=[8, 256]) for p in (x_ptr, copy_ptr))
        at = self.arange(8)[:, None] * 256 + self.arange(256)
        tile = self.load_global(x, offsets=[0, 0], shape=[8, 256], mask=at < n, fill=-2)
        self.store_global(copy, tile, offsets=[0, 0], mask=(at < n) & (at % 37 != 0))
        self.write(out, tile)

    n = 1301
    x, copy = (ramp(n) % 15 + 1).to(dtype), torch.zeros(n).to(dtype)
    out = machine.result(kernel, n, x, copy, shape=2048, dtype=dtype)
    assert torch.equal(out.float(), torch.nn.functional.pad(x.float(), [0, 2048 - n], value=-2))
    assert torch.equal(copy.float(), x.float() * (torch.arange(n) % 37 != 0))
    assert {"load 16", "store 16"} <= widths(kernel, n, x, copy, out)


@on_both
def test_a_mask_may_be_one_boolean_or_have_another_layout(machine):
    def kernel(self, wanted: int32, x_ptr: ~float32, out: ~float32):
        self.begin()
        x = self.global_view(x_ptr, shape=[32, 32])
        tile = self.load_global(x, offsets=[0, 0], shape=[32, 32], mask=wanted > 0, fill=-math.inf)
        self.store_global(self.global_view(out, shape=[32, 32]), tile, offsets=[0, 0], mask=(tile > 30).transpose())

    x = ramp(32, 32)
    assert torch.equal(machine.result(kernel, 1, x, shape=[32, 32], dtype=x.dtype), x * (x > 30).T)
    assert not machine.result(kernel, 0, x, shape=[32, 32], dtype=x.dtype).any()


@pytest.mark.parametrize(
    ("rows", "columns", "warps"), [(1, 896, 4), (1, 2880, 4), (3, 896, 2), (2, 2880, 8), (4, 200, 1)]
)
def test_rows_that_are_no_power_of_two_move_16_bytes_at_once(machine, rows, columns, warps):
    def kernel(self, x_ptr: ~float16, sums: ~float32):
        self.begin(warps)
        x = self.read(x_ptr, rows, columns)
        wide = x.to(float32)
        self.write(x_ptr, x + self.max(wide, dim=0, keepdim=True))
        self.write(sums, self.sum(wide, dim=1))

    x = ramp(rows, columns, dtype=torch.float16)
    given = x.clone()
    assert torch.equal(machine.result(kernel, x, shape=rows, dtype=torch.float32), given.float().sum(1))
    assert torch.equal(x, given + given.amax(0))
    assert {"load 16", "store 16"} <= widths(kernel, x, x.float()) <= {"load 16", "store 16", "store 4"}


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (lambda self: {"rows": self.arange(8)}, "an index for each row"),
        (lambda self: {"rows": self.arange(4) / 2}, "must be integers"),
        (lambda self: {"mask": self.arange(8)}, "must be boolean"),
        (lambda self: {"mask": self.arange(4) > 0}, "does not broadcast to [4, 8]"),
        (lambda self: {"fill": 0.5}, "cannot store 0.5"),
    ],
)
def test_mistakes(arguments, says):
    def kernel(self, x_ptr: ~int32):
        self.begin()
        self.load_global(self.global_view(x_ptr, shape=[4, 8]), offsets=[0, 0], shape=[4, 8], **arguments(self))

    assert says in report(wl.CompileError, script(kernel), ramp(4, 8, dtype=torch.int32))


def test_spare_threads_do_not_race_with_an_update_in_place(machine):
    def kernel(self, x_ptr: ~float16, same_ptr: ~float16):
        self.begin(warps=128 // self.target.warp_size)
        for _ in range(3):
            self.write(same_ptr, self.read(x_ptr, 896) + 1)

    x = ramp(896, dtype=torch.float16).to("cuda" if machine.name == "gpu" else "cpu")
    machine.run(kernel, x, x)
    assert torch.equal(x.cpu(), ramp(896, dtype=torch.float16) + 3)


@pytest.mark.parametrize("seed", range(6))
def test_random_moves_agree_with_torch(machine, seed):
    """Gathers a masked tile, works on it across threads, and scatters it under another mask."""
    random = Random(f"{seed} {machine.name}")
    torch.manual_seed(random.getrandbits(32))
    dtype = random.choice([torch.int8, torch.int16, torch.int32, torch.int64])
    height, width = random.choice([1, 2, 3, 4, 7, 12]), random.choice([1, 5, 24, 112, 200, 360, 896])
    warps, left, dim = random.choice([1, 2, 3, 4]), random.choice([0, 16, -16, 3]), random.choice([0, 1])
    work = random.choice(["amax", "cumsum", "sum", "row"])
    rows, targets = torch.randint(-2, 17, [height]), torch.randperm(19)[:height] - 2
    shapes = [[height, width], [height, 1], [1, width]]
    masks = [torch.rand(random.choice(shapes)) < random.choice([0.5, 0.97]) for _ in range(2)]
    x, rows, targets = torch.randint(-9, 9, [15, cdiv(width, 16) * 16]).to(dtype), rows.int(), targets.int()

    def kernel(
        self, rows: ~int32, targets: ~int32, first: ~int8, second: ~int8, x: wl.GlobalTensor, out: wl.GlobalTensor
    ):
        self.begin(warps)
        given, taken = self.read(first, *masks[0].shape) != 0, self.read(second, *masks[1].shape) != 0
        chosen = self.read(rows, height)
        tile = self.load_global(x, offsets=[0, left], shape=[height, width], rows=chosen, mask=given, fill=2)
        if work == "row":
            tile += tile[height - 1 :]
        elif work == "cumsum":
            tile += self.cumsum(tile, dim=dim).to(x.dtype)
        else:
            tile += (self.sum if work == "sum" else self.max)(tile, dim=dim, keepdim=True).to(x.dtype)
        self.store_global(out, tile, offsets=[0, 0], rows=self.read(targets, height), mask=taken)

    tile = torch.nn.functional.pad(x, [16, 16, 2, 2], value=2)[rows + 2, 16 + left : 16 + left + width]
    tile = tile.where(masks[0], 2)
    other = tile[-1] if work == "row" else getattr(tile, work)(dim)
    tile = tile + (other.unsqueeze(dim) if work in ("amax", "sum") else other).to(dtype)
    expected = torch.zeros(19, x.shape[1], dtype=dtype)
    expected[targets + 2, :width] = tile * masks[1]
    out = machine.result(kernel, rows, targets, *(mask.to(torch.int8) for mask in masks), x, shape=x.shape, dtype=dtype)
    assert torch.equal(out, expected[2:17])
