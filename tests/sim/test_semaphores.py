"""Order that passes from block to block, and what it costs the simulator."""

import pytest
import torch
from hazards import ramp, report

import warploom as wl
from warploom import RaceError, float32, int32
from warploom.sim.grid import Resident
from warploom.sim.order import Event


class RunningSum(wl.Script):
    """Blocks take turns to add their row of `x` to row 0 of `y`, and each keeps the sum so far in a row of its own."""

    def __init__(self, backwards=False, flag_each=False):
        self.backwards, self.flag_each = backwards, flag_each

    def __call__(self, blocks: int32, flags: ~int32, x: ~float32, y: ~float32):
        self.attrs.blocks, self.attrs.warps = blocks, 2
        turn = blocks - 1 - self.blockIdx.x if self.backwards else self.blockIdx.x
        sums = self.global_view(y, shape=[blocks + 1, 64])
        self.lock_semaphore(flags + turn * self.flag_each, turn)
        total = self.load_global(self.global_view(x, shape=[blocks, 64]), offsets=[turn, 0], shape=[64])
        total += self.load_global(sums, offsets=[0, 0], shape=[64])
        for row in 0, turn + 1:
            self.store_global(sums, total, offsets=[row, 0])
        self.sync()
        self.release_semaphore(flags + (turn + 1) * self.flag_each, turn + 1)


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("flag_each", [False, True])
def test_a_chain_costs_the_same_for_each_link(monkeypatch, backwards, flag_each):
    work = []

    def counting(method, size):
        return lambda *arguments: (work.append(size(*arguments)), method(*arguments))[1]

    monkeypatch.setattr(Event, "precedes", counting(Event.precedes, lambda event, clock: len(clock)))
    monkeypatch.setattr(Resident, "advance", counting(Resident.advance, lambda resident: 10))

    def cost(blocks):
        work.clear()
        x, y = ramp(blocks, 64), torch.zeros(blocks + 1, 64)
        with wl.simulate():
            RunningSum(backwards, flag_each)(blocks, torch.zeros(blocks + 1, dtype=torch.int32), x, y)
        assert torch.equal(y[1:], x.cumsum(0))
        return sum(work)

    assert cost(128) < 4.4 * cost(32)


class Relay(wl.Script):
    """Block 0 writes `y`, and block 2 doubles it. Block 1 passes the word on, perhaps before it has heard it."""

    def __call__(self, fixed: bool, first: ~int32, x: ~float32, y: ~float32):
        self.attrs.blocks, self.attrs.warps = 3, 1
        second, view = first + 1, self.global_view(y, shape=[32])
        if self.blockIdx.x == 0:
            self.store_global(
                view, self.load_global(self.global_view(x, shape=[32]), offsets=[0], shape=[32]), offsets=[0]
            )
            self.sync()
            self.release_semaphore(first, 1)
        elif self.blockIdx.x == 1:
            if fixed:
                self.lock_semaphore(first, 1)
            self.release_semaphore(second, 1)
            self.lock_semaphore(first, 1)
        else:
            self.lock_semaphore(second, 1)
            self.store_global(view, 2 * self.load_global(view, offsets=[0], shape=[32]), offsets=[0])


def test_a_release_passes_on_only_what_came_before_it():
    y = torch.zeros(32)
    text = report(RaceError, Relay(), False, torch.zeros(2, dtype=torch.int32), ramp(32), y)
    assert "`y`[0]" in text and "block (0, 0, 0)" in text and "block (2, 0, 0)" in text
    with wl.simulate():
        Relay()(True, torch.zeros(2, dtype=torch.int32), ramp(32), y)
    assert torch.equal(y, 2 * ramp(32))


class Forwards(wl.Script):
    """Block 1 loads by TMA what block 0 stored."""

    def __call__(self, fencing_block: int32, flag: ~int32, between: ~float32, y: ~float32):
        self.attrs.blocks, self.attrs.warps = 2, 1
        view, tile = self.global_view(between, shape=[32]), self.shared_tensor(dtype=float32, shape=[32])
        full = self.mbarrier.alloc(1)
        self.lock_semaphore(flag, self.blockIdx.x)
        if self.blockIdx.x == 0:
            self.store_global(view, self.arange(32).to(float32), offsets=[0])
        if self.blockIdx.x == fencing_block:
            self.fence.proxy_async(space="global")
        self.sync()
        if self.blockIdx.x == 1:
            with self.single_thread():
                self.tma.global_to_shared(src=view, dst=tile, offsets=[0], mbarrier=full)
                self.mbarrier.arrive(full)
            self.mbarrier.wait(full, 0)
            self.store_global(self.global_view(y, shape=[32]), self.load_shared(tile), offsets=[0])
        self.release_semaphore(flag, 1 - self.blockIdx.x)


def test_a_proxy_fence_serves_on_either_side_of_a_semaphore():
    for fencing_block in 0, 1:
        y = torch.zeros(32)
        with wl.simulate():
            Forwards()(fencing_block, torch.zeros(1, dtype=torch.int32), torch.zeros(32), y)
        assert torch.equal(y, ramp(32))
    text = report(RaceError, Forwards(), -1, torch.zeros(1, dtype=torch.int32), torch.zeros(32), y)
    assert '`fence.proxy_async(space="global")`' in text
