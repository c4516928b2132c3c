"""Views of global and shared memory, and moving tiles through them."""

import pytest
import torch
from hazards import ramp
from machines import Machine, on_both, script

import warploom as wl
from warploom import float16, float32, int32, int64, uint8, uint32, void_p
from warploom.layout import strided


@pytest.mark.parametrize("start", [0, 1], ids=["aligned", "misaligned"])
def test_ragged_edges_read_as_zero_and_are_not_written(machine, start):
    def kernel(self, rows: int32, x_ptr: ~float16, out: ~float16):
        self.begin()
        x = self.global_view(x_ptr + start, shape=[rows, 24], strides=[32, 1])
        y = self.global_view(out + start, shape=[rows + 2, 40], strides=[48, 1])
        self.store_global(y, self.load_global(x, offsets=[-1, -8], shape=[16, 200]) + 100, offsets=[0, 0])

    x, expected = ramp(6, 32, dtype=torch.float16), torch.zeros(8, 48, dtype=torch.float16)
    expected[:7, start : start + 40] = 100
    expected[1:6, start + 8 : start + 32] += x[:5, start : start + 24]
    assert torch.equal(machine.result(kernel, 5, x, shape=[8, 48], dtype=x.dtype), expected)


def test_accesses_are_as_wide_as_what_is_known_allows():
    def kernel(self, promised: int, n: int32, x_ptr: ~float16):
        self.begin()
        self.assume(n % promised == 0)
        x = self.global_view(x_ptr, shape=[8, n])
        self.store_global(x, self.load_global(x, offsets=[0, 0], shape=[8, 64]) * 2, offsets=[0, 0])

    x = torch.zeros(520, dtype=torch.float16)
    for promised, start, width in (8, 0, 16), (2, 0, 4), (1, 0, 2), (8, 1, 2):
        source = script(kernel).compile(promised, 64, x[start:], target="sm_80").source
        assert f"load_global_{width}" in source and f"store_global_{width}" in source


@on_both
def test_dims_and_indices_choose_the_axes_of_a_tile(machine):
    def kernel(self, at: int32, x_ptr: ~float32, out: ~float32):
        self.begin()
        x, y = self.global_view(x_ptr, shape=[4, 4, 4]), self.global_view(out, shape=[4, 4, 4])
        self.write(out, self.load_global(x, offsets=[0, at, 0], shape=[4, 4], dims=[0, 2]))
        self.write(out, self.load_global(x[:, :, at].transpose(), offsets=[0, 0], shape=[4, 4]), 1)
        self.store_global(y, self.load_global(x[at], offsets=[0, 0], shape=[4, 4]), offsets=[2, 0, 0], dims=[2, 1])
        self.record(y[3, 0, 0].item_ptr(), x[1, at, 3].item())

    x = ramp(4, 4, 4)
    out = machine.result(kernel, 2, x, shape=[4, 4, 4], dtype=x.dtype)
    assert torch.equal(out[:3], torch.stack([x[:, 2], x[:, :, 2].T, x[2].T])) and out[3, 0, 0] == x[1, 2, 3]


@on_both
def test_an_untyped_pointer_takes_any_tensor(machine):
    def kernel(self, raw: void_p, out: ~int32):
        self.begin()
        self.write(out, self.load_global(self.global_view(6 + raw - 2, dtype=uint8, shape=[8]), offsets=[0], shape=[8]))

    x = torch.tensor([1.0, -2.5, 3e9])
    assert machine.result(kernel, x, shape=8).tolist() == x.view(torch.uint8)[4:].tolist()


@on_both
def test_gather_reads_each_element_from_its_own_place(machine):
    def kernel(self, x_ptr: ~float32, rows_ptr: ~int32, out: ~float32):
        self.begin()
        x = self.global_view(x_ptr, shape=[5, 8])
        self.write(out, self.gather(x, [self.read(rows_ptr, 4, 1), 7 - self.arange(8)]))

    x, rows = ramp(5, 8) + 1, torch.tensor([3, -1, 0, 5], dtype=torch.int32)
    expected = torch.stack([x[3], x[0] * 0, x[0], x[0] * 0]).flip(1)
    assert torch.equal(machine.result(kernel, x, rows, shape=[4, 8], dtype=x.dtype), expected)


@on_both
def test_views_of_a_shared_tile(machine):
    def kernel(self, stage: int32, x_ptr: ~float16, out: ~float16):
        self.begin()
        x, tiles = self.read(x_ptr, 32, 32), self.shared_tensor(dtype=float16, shape=[2, 32, 64])
        self.static_assert(tiles[stage].nbytes == 32 * 64 * 2)
        self.store_shared(tiles[stage, :, :32], x)
        self.store_shared(tiles, -x, offsets=[stage, 0, 32], dims=[2, 1])
        self.sync()
        self.write(out, self.load_shared(tiles[stage].transpose()) + tiles[stage, 3, 2].item())

    x = ramp(32, 32, dtype=torch.float16)
    assert torch.equal(machine.result(kernel, 1, x, shape=[64, 32], dtype=x.dtype), torch.cat([x.T, -x]) + x[3, 2])


@on_both
def test_an_alias_shows_the_same_bytes_in_its_own_type_and_layout(machine):
    def kernel(self, x_ptr: ~float32, out: ~uint32):
        self.begin()
        padded = self.shared_tensor(dtype=float32, shape=[8, 7], layout=strided(float32, [8, 7], [9, 1]))
        bits = self.shared_tensor(dtype=uint32, shape=[7, 8], layout=strided(uint32, [7, 8], [1, 9]), alias=padded)
        self.store_shared(padded, self.read(x_ptr, 8, 7))
        self.sync()
        self.write(out, self.load_shared(bits))

    x = ramp(8, 7)
    assert torch.equal(machine.result(kernel, x, shape=[7, 8], dtype=torch.uint32).view(x.dtype), x.T)


def test_freed_memory_is_used_again():
    def kernel(self, free: bool):
        self.begin()
        for _ in self.static_range(3):
            tile = self.shared_tensor(dtype=float32, shape=[32, 32])
            self.static_assert(not free or self.shared_bytes_left == self.target.shared_bytes - 4096)
            if free:
                self.free_shared(tile)

    assert [script(kernel).compile(free, target="sm_80").shared_bytes for free in (True, False)] == [4096, 3 * 4096]


@pytest.mark.parametrize("columns", [32, 27], ids=["aligned", "misaligned"])
def test_a_copy_split_into_batches_between_products(machine, columns):
    def kernel(self, x_ptr: ~float16, out: ~float32):
        self.begin()
        x, tiles = self.global_view(x_ptr, shape=[3, 32, columns]), self.shared_tensor(dtype=float16, shape=[2, 32, 32])
        total = self.register_tensor(dtype=float32, shape=[32, 32], init=0)
        self.copy_async(x, tiles[0], [0, 0, 0])
        for step in range(3):
            self.copy_async_wait_all()
            self.sync()
            for k in self.static_range(0, 32, 16):
                self.copy_async(x, tiles[(step + 1) % 2, k : k + 16], [step + 1, k, 0])
                part = tiles[step % 2, :, k : k + 16]
                self.gemm(part, part.transpose(), total)
        self.write(out, total)

    x = ramp(3, 32, columns) % 7
    assert torch.equal(machine.result(kernel, x.half(), shape=[32, 32], dtype=x.dtype), (x @ x.mT).sum(0))


def test_an_unchecked_copy_is_the_authors_promise():
    def kernel(self, top: int32, x_ptr: ~float32, out: ~float32):
        self.begin()
        tile = self.shared_tensor(dtype=float32, shape=[8, 32])
        self.copy_async(self.global_view(x_ptr, shape=[16, 32]), tile, [top, 0], check_bounds=False)
        self.copy_async_wait_all()
        self.sync()
        self.write(out, self.load_shared(tile))

    x = ramp(16, 32)
    assert torch.equal(Machine("sm_80").result(kernel, 8, x, shape=[8, 32], dtype=x.dtype), x[8:])
    with pytest.raises(wl.MemoryAccessError, match="check_bounds=False"):
        Machine("sm_80").result(kernel, 9, x, shape=[8, 32], dtype=x.dtype)


@on_both
@pytest.mark.parametrize("dtype", [torch.float32, torch.int32, torch.int64], ids=str)
def test_atomics_count_each_block_once(machine, dtype):
    kind = {torch.float32: float32, torch.int32: int32, torch.int64: int64}[dtype]

    def kernel(self, out: void_p):
        self.begin(blocks=5)
        sums = self.global_view(out, dtype=kind, shape=[7])
        self.atomic_add(sums, (self.arange(8) - self.blockIdx.x).to(kind), offsets=[0])

    assert machine.result(kernel, shape=8, dtype=dtype).tolist() == [5 * i - 10 for i in range(7)] + [0]


@on_both
def test_a_semaphore_lets_blocks_take_turns(machine):
    def kernel(self, blocks: int32, out: ~int32):
        self.begin(blocks=blocks)
        turn = self.global_tensor(int32, [1], requires_clean=True)[0].item_ptr()
        digits = self.global_tensor(int32, [128], requires_clean=False)
        self.lock_semaphore(turn, self.blockIdx.x)
        value = self.arange(128)
        if self.blockIdx.x > 0:
            value = self.load_global(digits, offsets=[0], shape=[128]) * 10 + self.blockIdx.x
        self.store_global(digits, value, offsets=[0])
        self.write(out, value)
        self.sync()
        self.release_semaphore(turn, (self.blockIdx.x + 1) % blocks)

    assert machine.result(kernel, 4, shape=128).tolist() == [1000 * i + 123 for i in range(128)]


def test_a_tile_smaller_than_its_group_can_be_updated_in_place(machine):
    def kernel(self, x_ptr: ~int32):
        self.begin(warps=4)
        x = self.read(x_ptr, 8) + 1
        self.write(x_ptr, x)
        self.write(x_ptr + 8, x.broadcast_to(31, 8))

    assert (machine.result(kernel, shape=256) == 1).all()
