"""The edges of TMA and cp.async, simulated and on a GPU. Every tensor lies inside a larger one, which is checked."""

import re

import pytest
import torch
from instructions import fetch, send
from machines import Machine, on_hopper, on_nvidia, script

import warploom as wl
from warploom import float16, float32, int32, void_p
from warploom.codegen.toolchain import disassemble
from warploom.compiler import bulk
from warploom.pipeline import DeferredOutbox, Outbox
from warploom.runtime.arguments import FROM_TORCH
from warploom.targets import TARGETS

GUARD = 99


def numbers(*shape, dtype=torch.float16):
    return (torch.arange(torch.Size(shape).numel()) % 89 + 1).reshape(shape).to(dtype)


def ragged_store(dtype):
    """Stores [16, 64] at row 2 and column 16 of a [13, n] view of [20, 96]."""

    def kernel(self, n: int32, x_ptr: void_p, out: void_p):
        self.begin()
        x = self.global_view(x_ptr, dtype=FROM_TORCH[dtype], shape=[16, 64])
        view = self.global_view(out, dtype=x.dtype, shape=[13, n], strides=[96, 1])
        send(self, self.load_global(x, offsets=[0, 0], shape=[16, 64]), view, [2, 16])

    return script(kernel)


def stores_up_to(machine, kernel, dtype, n, end):
    x, out = numbers(16, 64, dtype=dtype), torch.full((20, 96), GUARD, dtype=dtype)
    expected = out.clone()
    expected[2:13, 16:end] = x[:11, : max(end - 16, 0)]
    machine.run(kernel, n, x, out)
    return torch.equal(out, expected)


@on_hopper
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.int64])
def test_the_bare_tma_store_fills_out_the_last_16_bytes_of_a_row(machine, monkeypatch, dtype):
    monkeypatch.setattr(bulk, "_store_ragged_rows", bulk._move_boxes)
    assert stores_up_to(machine, ragged_store(dtype), dtype, 49, 48 + 16 // dtype.itemsize)


@on_hopper
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.int64])
def test_a_tma_store_ends_where_a_ragged_row_does(machine, dtype):
    kernel = ragged_store(dtype)
    assert [
        n for n in (1, 15, 16, 17, 47, 48, 49, 79, 83) if not stores_up_to(machine, kernel, dtype, n, min(n, 80))
    ] == []


@on_hopper
@pytest.mark.parametrize("n", [3, 8, 21])
def test_a_tma_store_to_a_row_of_constant_length(machine, n):
    def kernel(self, x_ptr: ~float16, out: ~float16):
        self.begin()
        send(self, self.read(x_ptr, 64), self.global_view(out, shape=[n]), [0])

    out = machine.result(kernel, numbers(64), shape=64, dtype=torch.float16)
    assert out.tolist() == [*range(1, n + 1), *[0] * (64 - n)]


def test_rows_of_whole_pieces_are_left_to_the_engine():
    def kernel(self, promised: int, n: int32, out: ~float16):
        self.begin()
        self.assume(n % promised == 0)
        view = self.global_view(out, shape=[8, n], strides=[64, 1])
        send(self, self.register_tensor(dtype=float16, shape=[8, 64], init=1), view, [0, 0])

    sources = [script(kernel).compile(p, 8, numbers(8), target="sm_90a").source for p in (8, 4)]
    assert ["st.global" in source for source in sources] == [False, True]


@on_hopper
@pytest.mark.parametrize("deferred", [False, True])
def test_an_outbox_leaves_what_lies_beside_its_view(machine, deferred):
    def kernel(self, n: int32, x_ptr: ~float16, out: ~float16):
        self.begin(warps=4)
        view, tile = self.global_view(out, shape=[30, n], strides=[128, 1]), self.read(x_ptr, 32, 128)
        staging = self.shared_tensor(dtype=float16, shape=[2, 16, 64])
        outbox = (DeferredOutbox if deferred else Outbox)(view, staging, [32, 128])
        if deferred:
            outbox.put(tile, 0, 0)
        else:
            outbox.send(tile, lambda piece, column: piece, 0, 0)
        outbox.close()

    x, expected = numbers(32, 128), torch.zeros(32, 128, dtype=torch.float16)
    expected[:30, :75] = x[:30, :75]
    assert torch.equal(machine.result(kernel, 75, x, shape=[32, 128], dtype=x.dtype), expected)


@on_hopper
def test_a_ragged_store_needs_no_more_fences_than_a_whole_one(machine):
    """One thread sends a tile through `between`, and loads it back into the same shared memory."""

    def kernel(self, n: int32, x_ptr: ~float16, between: ~float16, out: ~float16):
        self.begin()
        tile, full = self.shared_tensor(dtype=float16, shape=[8, 64]), self.mbarrier.alloc(1)
        x, middle, result = (self.global_view(p, shape=[8, n], strides=[64, 1]) for p in (x_ptr, between, out))
        with self.single_thread():
            for phase, (source, target) in enumerate([(x, middle), (middle, result)]):
                self.mbarrier.arrive_and_expect_tx(full, tile.nbytes)
                self.tma.global_to_shared(src=source, dst=tile, offsets=[0, 0], mbarrier=full)
                self.mbarrier.wait(full, phase)
                self.tma.shared_to_global(tile, target, [0, 0])
                self.tma.commit_group()
                self.tma.wait_group(0)

    x = numbers(8, 64)
    out = machine.result(kernel, 35, x, torch.zeros_like(x), shape=[8, 64], dtype=x.dtype)
    assert torch.equal(out, x * (torch.arange(64) < 35))


@on_hopper
def test_a_tma_load_stops_inside_a_piece(machine):
    def kernel(self, n: int32, x_ptr: ~float16, out: ~float16):
        self.begin()
        self.write(out, fetch(self, self.global_view(x_ptr, shape=[8, n], strides=[64, 1]), [8, 64], [0, 0]))

    x = numbers(8, 64)
    assert torch.equal(machine.result(kernel, 35, x, shape=[8, 64], dtype=x.dtype), x * (torch.arange(64) < 35))


def group_of_rows(self, table_ptr, ptr, columns):
    """A view of [rows, columns] that starts at a row and a piece of a matrix 128 wide, all named by device memory."""
    table = self.global_view(table_ptr, shape=[4])
    first, rows, piece = table[0].item(), table[1].item(), table[2].item()
    return self.global_view(ptr + first * 128 + piece * 8, shape=[rows, columns(table[3].item())], strides=[128, 1])


@on_hopper
def test_tma_loads_from_a_view_that_device_memory_describes(machine):
    def kernel(self, top: int32, table_ptr: ~int32, x_ptr: ~float16, out: ~float16):
        self.begin()
        self.write(out, fetch(self, group_of_rows(self, table_ptr, x_ptr, lambda n: n * 8), [16, 128], [top, 0]))

    x, kernel = numbers(64, 128), script(kernel)
    for first, rows, top in (
        (5, 40, 3),
        (5, 9, 0),
        (48, 16, 0),
        (7, 20, -4),
        (9, 0, 0),
        (9, -3, 0),
        (3, 5, 5),
        (3, 5, -90),
    ):
        table = torch.tensor([first, rows, 2, 11], dtype=torch.int32)
        expected = torch.zeros(16, 128, dtype=x.dtype)
        for row in range(max(top, 0), min(top + 16, rows)):
            expected[row - top, :88] = x[first + row, 16:104]
        assert torch.equal(machine.result(kernel, top, table, x, shape=[16, 128], dtype=x.dtype), expected)


@on_hopper
def test_tma_stores_to_a_view_that_device_memory_describes(machine):
    def kernel(self, top: int32, table_ptr: ~int32, x_ptr: ~float16, out: ~float16):
        self.begin()
        send(self, self.read(x_ptr, 16, 128), group_of_rows(self, table_ptr, out, lambda n: n), [top, 0])

    x, kernel = numbers(16, 128), script(kernel)
    for first, rows, top, columns in (
        (5, 40, 3, 83),
        (5, 9, 0, 64),
        (9, 0, 0, 83),
        (9, -3, 0, 83),
        (3, 5, 5, 8),
        (0, 3, 0, 5),
    ):
        table = torch.tensor([first, rows, 2, columns], dtype=torch.int32)
        expected = torch.zeros(64, 128, dtype=x.dtype)
        for row in range(top, min(top + 16, rows)):
            expected[first + row, 16 : 16 + columns] = x[row - top, :columns]
        assert torch.equal(machine.result(kernel, top, table, x, shape=[64, 128], dtype=x.dtype), expected)


@on_hopper
def test_tma_on_a_view_that_starts_where_the_block_says(machine):
    def kernel(self, x_ptr: ~float32, out: ~float32):
        self.begin(blocks=3)
        x = self.global_view(x_ptr + self.blockIdx.x * 256, shape=[2, 4, 32])
        self.write(out + self.blockIdx.x * 128, fetch(self, x, [4, 32], [self.blockIdx.x, 0, 0]))

    x = numbers(3, 2, 4, 32, dtype=torch.float32)
    expected = torch.stack([x[0, 0], x[1, 1], x[2, 0] * 0])
    assert torch.equal(machine.result(kernel, x, shape=[3, 4, 32], dtype=x.dtype), expected)


def test_what_tma_cannot_do_on_such_a_view_is_reported():
    def kernel(self, piece: int, table_ptr: ~int32, x_ptr: ~float16):
        self.begin()
        fetch(self, group_of_rows(self, table_ptr, x_ptr, lambda n: n * piece), [16, 64], [-2, 0])

    arguments = torch.tensor([4, 5, 0, 8], dtype=torch.int32), numbers(64, 128)
    with pytest.raises(wl.CompileError, match="known multiple of 16 bytes"):
        Machine("sm_100a").run(kernel, 1, *arguments)
    with pytest.raises(wl.errors.MemoryAccessError, match="overhang both ends"):
        Machine("sm_100a").run(kernel, 8, *arguments)


def stream(self, steps: int32, x_ptr: ~float16, out: ~float16):
    """A stage chosen at run time puts a uniform register in the copy's shared address."""
    self.begin(warps=4)
    x, stages = self.global_view(x_ptr, shape=[steps * 32, 64]), self.shared_tensor(dtype=float16, shape=[4, 32, 64])
    for step in range(steps):
        self.copy_async(x, stages[step % 4], [step * 32, 0], evict="first")
        self.copy_async_wait_all()
        self.sync()
        self.write(out, self.load_shared(stages[step % 4]), step)


@on_nvidia
def test_a_copy_with_an_eviction_hint_runs(machine):
    x = numbers(6 * 32, 64)
    assert torch.equal(machine.result(stream, 6, x, shape=x.shape, dtype=x.dtype), x)


@pytest.mark.parametrize("target", [name for name, target in TARGETS.items() if target.has("cp.async")])
def test_a_copy_with_an_eviction_hint_names_only_registers_that_were_set(target):
    built = script(stream).compile(1, numbers(8), numbers(8), target=target)
    listing = disassemble(built.build(), built.target)
    named = {name for line in re.findall(r"LDGSTS.*", listing) for name in re.findall(r"UR\d+", line)}
    assert "LDGSTS" in listing and named <= set(re.findall(r"\s[\w.]+ (UR\d+),", listing))
    assert ("evict_first" in built.source) == (target in ("sm_80", "sm_86", "sm_87", "sm_89"))
