"""Thread groups: which threads run a body, whose tiles it has, and what `sync` covers."""

import pytest
import torch
from hazards import ramp
from machines import Machine, on_both, on_hopper, on_nvidia

import warploom as wl
from warploom import float32, int32
from warploom.layout import spatial


@on_both
@pytest.mark.parametrize(("begin", "size"), [(0, 1), (5, 1), (8, 12), (20, 50), (64, 128), (96, 64), (0, 256)])
def test_a_group_is_exactly_those_threads(machine, begin, size):
    """Each thread of the block keeps a private mark, which only the group's threads change."""

    def kernel(self, out: ~int32):
        self.begin(warps=256 // self.target.warp_size)
        mark = 0
        with self.thread_group(begin, size):
            mark = self.num_threads
        self.write(out, self.register_tensor(dtype=int32, shape=[256], init=mark, layout=spatial(256)))

    assert machine.result(kernel, shape=256).tolist() == [
        size * (begin <= thread < begin + size) for thread in range(256)
    ]


@on_both
def test_groups_nest_and_count_from_their_parent(machine):
    def kernel(self, out: ~int32):
        self.begin(warps=4)
        mark = 0
        with self.warp_group(2, 2):
            mark = 1
            with self.single_warp(1), self.single_thread(3):
                mark = 2
        with self.thread_group(group_index=1, group_size=self.target.warp_size):
            mark = 3
        threads = self.num_threads
        self.write(out, self.register_tensor(dtype=int32, shape=[threads], init=mark, layout=spatial(threads)))

    lanes = machine.target.warp_size
    expected = [0] * lanes + [3] * lanes + [1] * 2 * lanes
    expected[3 * lanes + 3] = 2
    assert machine.result(kernel, shape=4 * lanes).tolist() == expected


@on_nvidia
def test_each_group_has_its_own_tiles_and_its_own_barrier(machine):
    def kernel(self, x_ptr: ~float32, out: ~float32):
        self.begin(warps=7)
        tiles = self.shared_tensor(dtype=float32, shape=[4, 16, 16])

        def transposed(which):
            self.store_shared(tiles[which], self.read(x_ptr + 256 * which, 16, 16))
            self.sync()
            tile = self.load_shared(tiles[which].transpose())
            self.write(out, tile - self.max(tile), which)

        with self.warp_group(0, 4), self.split_warps(2) as which:
            transposed(which)
        with self.warp_group(4, 2):
            transposed(2)
        with self.thread_group(6 * 32 + 8, 16):
            transposed(3)

    x = ramp(4, 16, 16) * torch.arange(1, 5)[:, None, None]
    assert torch.equal(machine.result(kernel, x, shape=x.shape, dtype=x.dtype), x.mT - x.amax((1, 2), True))


@on_both
def test_a_tile_declared_for_the_block_belongs_to_the_group_that_uses_it(machine):
    def kernel(self, n: int32, out: ~int32):
        self.begin(warps=3)
        total = self.register_tensor(dtype=int32, shape=[512], init=5)
        for step in range(n):
            with self.single_warp(2):
                total += self.arange(512) * step
        with self.single_warp(2):
            self.write(out, total)

    assert machine.result(kernel, 3, shape=512).tolist() == [5 + 3 * i for i in range(512)]


@on_both
def test_a_warp_may_return_while_others_go_on(machine):
    def kernel(self, out: ~int32):
        self.begin(warps=2)
        with self.single_warp(0):
            return
        with self.single_warp(1):
            self.record(out, 7)

    assert machine.result(kernel, shape=1).item() == 7


def test_a_barrier_must_lie_between_a_conditional_write_and_everyones_read(machine):
    def kernel(self, synced: bool, x_ptr: ~float32, out: ~float32):
        self.begin(warps=512 // self.target.warp_size)
        first, second = [self.shared_tensor(dtype=float32, shape=[32]) for _ in range(2)]
        with self.thread_group(0, 32):
            self.store_shared(first, self.read(x_ptr, 32))
            self.store_shared(second, -self.read(x_ptr, 32))
        if synced:
            self.sync()
        rows = self.register_tensor(dtype=float32, shape=[16, 32], init=0, layout=spatial(16, 32))
        self.write(out, rows + self.load_shared(first))

    x = ramp(32) + 1
    assert torch.equal(machine.result(kernel, True, x, shape=[16, 32], dtype=x.dtype), x.expand(16, 32))
    with pytest.raises(wl.RaceError, match="`first`"):
        Machine(machine.target.name).result(kernel, False, x, shape=[16, 32], dtype=x.dtype)


@on_hopper
def test_warpgroups_trade_registers(machine):
    def kernel(self, x_ptr: ~float32, out: ~float32):
        self.begin(warps=12)
        with self.warp_group(8, 4):
            self.set_registers(24)
        with self.warp_group(0, 8):
            self.set_registers(240)
            x = self.read(x_ptr, 200, 256)
            self.write(out, x - self.max(x, dim=0))

    x = ramp(200, 256)
    assert torch.equal(machine.result(kernel, x, shape=x.shape, dtype=x.dtype), x - x.amax(0))
