"""Clusters, whose blocks reach each other's shared memory and barriers; and kernels that overlap their predecessor."""

import pytest
import torch
from hazards import ramp
from machines import on_hopper, script

import warploom as wl
from warploom import float32, int32


@on_hopper
def test_ranks_count_along_x_first(machine):
    def kernel(self, out: ~int32):
        self.begin(blocks=[4, 3])
        self.attrs.cluster_blocks = [2, 3]
        self.record(
            out + 2 * (self.blockIdx.y * 4 + self.blockIdx.x), self.cluster.blockRank, self.block_rank_in_cluster
        )
        self.cluster_sync()

    expected = [[[2 * y + x % 2] * 2 for x in range(4)] for y in range(3)]
    assert machine.result(kernel, shape=[3, 4, 2]).tolist() == expected


def begin_in_threes(self, x_ptr):
    """This block's values, a tile, and the next block round its cluster."""
    self.begin(blocks=6)
    self.attrs.cluster_blocks = 3
    values = self.read(x_ptr + 256 * self.blockIdx.x, 8, 32)
    return values, self.shared_tensor(dtype=float32, shape=[8, 32]), (self.cluster.blockRank + 1) % 3


def passes_round(machine, kernel, steps):
    x = ramp(2, 3, 8, 32)
    assert torch.equal(machine.result(kernel, x, shape=x.shape, dtype=x.dtype), x.roll(steps, 1))


@on_hopper
def test_a_block_reads_its_neighbours_tile(machine):
    def kernel(self, x_ptr: ~float32, out: ~float32):
        values, tile, neighbour = begin_in_threes(self, x_ptr)
        self.store_shared(tile, values)
        self.cluster.sync()
        theirs = self.load_shared(self.cluster.map_shared_addr(tile, neighbour))
        self.cluster.arrive(relaxed=True)
        self.write(out, theirs, self.blockIdx.x)
        self.cluster.wait()

    passes_round(machine, kernel, -1)


@on_hopper
def test_a_block_writes_its_neighbours_tile_and_arrives_at_its_barrier(machine):
    def kernel(self, x_ptr: ~float32, out: ~float32):
        values, tile, neighbour = begin_in_threes(self, x_ptr)
        written = self.mbarrier.alloc(self.num_threads)
        self.store_shared(self.cluster.map_shared_addr(tile, neighbour), values)
        self.mbarrier.arrive(self.cluster.map_shared_addr(written, neighbour), scope="cluster")
        self.mbarrier.wait(written, 0, scope="cluster")
        self.write(out, self.load_shared(tile), self.blockIdx.x)

    passes_round(machine, kernel, 1)


@on_hopper
def test_a_store_counts_its_bytes_on_the_neighbours_barrier(machine):
    def kernel(self, x_ptr: ~float32, out: ~float32):
        values, tile, neighbour = begin_in_threes(self, x_ptr)
        full = self.mbarrier.alloc(1)
        with self.single_thread():
            self.mbarrier.arrive_and_expect_tx_remote(full, tile.nbytes, target_rank=neighbour)
        self.store_shared(self.cluster.map_shared_addr(tile, neighbour), values, mbarrier=full)
        self.mbarrier.wait(full, 0, scope="cluster")
        self.write(out, self.load_shared(tile), self.blockIdx.x)

    passes_round(machine, kernel, 1)


@on_hopper
def test_one_block_announces_and_loads_for_those_in_a_mask(machine):
    def kernel(self, x_ptr: ~float32, out: ~float32):
        _, tile, _ = begin_in_threes(self, x_ptr)
        x, full, rank = self.global_view(x_ptr, shape=[6, 8, 32]), self.mbarrier.alloc(1), self.cluster.blockRank
        if rank == 0:
            self.mbarrier.arrive_and_expect_tx_multicast(full, tile.nbytes, multicast_mask=0b101)
            offsets = [self.blockIdx.x, 0, 0]
            self.tma.global_to_shared(src=x, dst=tile, offsets=offsets, mbarrier=full, multicast_mask=0b101)
        if rank != 1:
            self.mbarrier.wait(full, 0)
            self.write(out, self.load_shared(tile), self.blockIdx.x)
        self.cluster.sync()

    x = ramp(2, 3, 8, 32)
    expected = x[:, :1] * torch.tensor([1, 0, 1])[:, None, None]
    assert torch.equal(machine.result(kernel, x, shape=x.shape, dtype=x.dtype), expected)


def increment(self, x_ptr: ~int32):
    self.begin()
    self.allow_next_kernel()
    self.wait_for_previous_kernel()
    self.write(x_ptr, self.read(x_ptr, 64) + 1)


def test_dependent_launch_is_accepted_on_every_target(machine):
    assert machine.result(increment, shape=64).tolist() == [1] * 64


@pytest.mark.gpu
@pytest.mark.parametrize("overlap", [True, False])
def test_each_kernel_of_a_chain_sees_the_last_ones_result(overlap):
    kernel, x = script(increment), torch.zeros(64, dtype=torch.int32, device="cuda")
    with wl.dependent_launch(overlap):
        for _ in range(1000):
            kernel(x)
    assert x.tolist() == [1000] * 64
