"""mbarriers between a producer and its consumers, in both of the spellings that the language accepts."""

import torch
from hazards import ramp
from machines import on_hopper, on_nvidia

from warploom import float32, int32

STAGES = 2


def sums(machine, kernel):
    x = ramp(5, 8, 32)
    assert torch.equal(machine.result(kernel, len(x), x, shape=[8, 32], dtype=x.dtype), x.sum(0))


def consume(self, steps, tiles, full, empty, out):
    with self.warp_group(1, 2):
        total = self.register_tensor(dtype=float32, shape=[8, 32], init=0)
        phases = self.register_tensor(dtype=int32, shape=[STAGES], init=self.mbarrier.consumer_initial_phase)
        for step in range(steps):
            stage = step % STAGES
            self.mbarrier.wait(full[stage], phases[stage])
            phases[stage] ^= 1
            total += self.load_shared(tiles[stage])
            self.mbarrier.arrive(empty[stage])
        self.write(out, total)


def free_stages(self, steps, empty):
    for step in range(steps):
        lap, stage = divmod(step, STAGES)
        self.mbarrier.wait(empty[stage], lap % 2 ^ self.mbarrier.producer_initial_phase, sem="relaxed", scope="cta")
        yield step, stage


@on_nvidia
def test_every_thread_of_a_group_arrives(machine):
    def kernel(self, steps: int32, x_ptr: ~float32, out: ~float32):
        self.begin(warps=3)
        tiles = self.shared_tensor(dtype=float32, shape=[STAGES, 8, 32])
        full, empty = self.mbarrier.alloc([2 * 32] * STAGES), self.mbarrier.alloc([64] * STAGES)
        with self.single_warp():
            for step, stage in free_stages(self, steps, empty):
                self.store_shared(tiles[stage], self.read(x_ptr + 256 * step, 8, 32))
                self.mbarrier.arrive(full[stage], count=2)
        consume(self, steps, tiles, full, empty, out)

    sums(machine, kernel)


@on_hopper
def test_the_author_announces_a_loads_bytes(machine):
    def kernel(self, steps: int32, x_ptr: ~float32, out: ~float32):
        self.begin(warps=3)
        x, tiles = (
            self.global_view(x_ptr, shape=[steps, 8, 32]),
            self.shared_tensor(dtype=float32, shape=[STAGES, 8, 32]),
        )
        full, empty = self.mbarrier.alloc(counts=[1] * STAGES), self.mbarrier.alloc(counts=[64] * STAGES)
        with self.single_warp():
            for step, stage in free_stages(self, steps, empty):
                with self.single_thread():
                    self.mbarrier.arrive_and_expect_tx(full[stage], transaction_bytes=tiles[stage].nbytes)
                self.tma.global_to_shared(src=x, dst=tiles[stage], offsets=[step, 0, 0], mbarrier=full[stage])
        consume(self, steps, tiles, full, empty, out)

    sums(machine, kernel)


@on_hopper
def test_in_the_older_spelling_a_load_announces_its_own(machine):
    def kernel(self, steps: int32, x_ptr: ~float32, out: ~float32):
        self.begin(warps=3)
        x, tiles = (
            self.global_view(x_ptr, shape=[steps, 8, 32]),
            self.shared_tensor(dtype=float32, shape=[STAGES, 8, 32]),
        )
        full, empty = self.mbarrier.alloc(count=[32] * STAGES), self.mbarrier.alloc(count=[64] * STAGES)
        with self.thread_group(group_index=0, group_size=32):
            for step, stage in free_stages(self, steps, empty):
                self.tma.global_to_shared(src=x, dst=tiles[stage], offsets=[step, 0, 0], mbarrier=full[stage])
                self.mbarrier.arrive(full[stage])
        consume(self, steps, tiles, full, empty, out)

    sums(machine, kernel)


@on_hopper
def test_the_older_allocation_counts_and_syncs_the_group(machine):
    def kernel(self, x_ptr: ~float32, out: ~float32):
        self.begin()
        there, back = [self.shared_tensor(dtype=float32, shape=[32, 32]) for _ in range(2)]
        self.store_shared(there, self.read(x_ptr, 32, 32))
        written = self.mbarrier.alloc()
        self.store_shared(back, self.load_shared(there.transpose()))
        self.tma.fence_proxy_copy_async()
        self.mbarrier.arrive(written)
        self.mbarrier.wait(written, phase=0)
        self.tma.shared_to_global(back, self.global_view(out, shape=[32, 32]), offsets=[0, 0])
        self.tma.commit_group()
        self.tma.wait_group(0)

    x = ramp(32, 32)
    assert torch.equal(machine.result(kernel, x, shape=x.shape, dtype=x.dtype), x.T)
