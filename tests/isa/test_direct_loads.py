"""gfx950's loads straight into LDS: where their bytes land, and how many a wait leaves in flight."""

import re

import pytest
import torch
from hazards import ramp, report, twins
from machines import script

import warploom as wl
from warploom import float16, float32, int32
from warploom.compiler import direct_loads
from warploom.compiler.banks import bank_conflicts
from warploom.ir.core import walk
from warploom.isa.buffer import DirectLoad, DirectWait
from warploom.layout import strided

TARGET = "gfx950"


def run(body, *arguments):
    with wl.simulate(TARGET) as simulation:
        script(body)(*arguments)
    return simulation.launched[0]


def found(built, kind):
    return [statement for statement in walk(built.kernel.body) if isinstance(statement, kind)]


@pytest.mark.parametrize(
    ("shape", "pitch", "loads"),
    [
        ((32, 128), None, [(16, 4)]),  # two swizzled strips
        ((48, 32), None, [(16, 1), (16, 1)]),  # the second wave has no part in the last round
        ((8, 16), None, [(16, 1)]),  # nor have most lanes
        ((32, 6), None, [(4, 1)]),
        ((32, 64), 72, []),  # padding would be overwritten
    ],
)
def test_a_box_that_overhangs_its_tensor(shape, pitch, loads):
    def body(self, x_ptr: ~float16, out: ~float16):
        self.begin(2)
        tile = self.shared_tensor(dtype=float16, shape=shape, layout=pitch and strided(float16, shape, [pitch, 1]))
        self.copy_async(self.global_view(x_ptr, shape=[30, 104]), tile, [25, 16])
        self.copy_async_wait_all()
        self.sync()
        self.write(out, self.load_shared(tile))

    x, out = ramp(30, 104, dtype=torch.float16) + 1, torch.empty(shape, dtype=torch.float16)
    built = run(body, x, out)
    assert torch.equal(out, torch.nn.functional.pad(x, (0, 99, 0, 99))[25:, 16:][: shape[0], : shape[1]])
    assert [(load.width, load.count) for load in found(built, DirectLoad)] == loads
    assert len(re.findall(r"buffer_load_dword.* lds", built.build().listing)) == sum(count for _, count in loads)


def test_lanes_trade_their_reads_to_fit_the_swizzle_to_a_product():
    def body(self, x_ptr: ~float16, out: ~float32):
        self.begin(1)
        tile = self.shared_tensor(dtype=float16, shape=[64, 64])
        self.copy_async(self.global_view(x_ptr, shape=[64, 64]), tile, [0, 0])
        self.copy_async_wait_all()
        self.sync()
        total = self.register_tensor(dtype=float32, shape=[64, 64], init=0)
        self.gemm(tile[:, :16], tile[:, 16:32].transpose(), total)
        self.write(out, total)

    x, out = ramp(64, 64, dtype=torch.float16), torch.empty(64, 64)
    built = run(body, x, out)
    assert torch.equal(out, x[:, :16].float() @ x[:, 16:32].float().T) and built.kernel.shared_memories[0].layout.flips
    assert {access.ways for access in bank_conflicts(built.kernel)} == {1}


def ring(conditional):
    def body(self, pending: int, steps: int32, x_ptr: ~float32, out: ~float32):
        self.begin(2)
        x, tiles = self.global_view(x_ptr, shape=[steps, 1024]), self.shared_tensor(dtype=float32, shape=[3, 1024])
        total = self.register_tensor(dtype=float32, shape=[1024], init=0)
        for step in range(-2, steps):
            if step >= 0:
                self.copy_async_wait_group(pending)
            self.sync()
            if not conditional or step + 2 < steps:
                self.copy_async(x, tiles[(step + 2) % 3], [step + 2, 0])
            self.copy_async_commit_group()
            if step >= 0:
                total += self.load_shared(tiles[step % 3])
        self.write(out, total)

    return body


@pytest.mark.parametrize(("conditional", "left"), [(False, 2), (True, 0)])
def test_a_wait_leaves_the_loads_that_are_sure_to_have_followed_its_batch(conditional, left):
    x, out = ramp(5, 1024), torch.empty(1024)
    built = run(ring(conditional), 1, 5, x, out)
    assert torch.equal(out, x.sum(0)) and [wait.pending for wait in found(built, DirectWait)] == [left]
    assert f"s_waitcnt vmcnt({left})" in built.build().listing


def test_a_batch_too_many_is_a_race():
    text = report(wl.RaceError, script(ring(False)), 2, 5, ramp(5, 1024), torch.empty(1024), target=TARGET)
    assert "copy_async_wait_group" in text


def test_the_simulator_counts_loads_for_itself(monkeypatch):
    monkeypatch.setattr(direct_loads, "DirectWait", lambda pending, span: DirectWait(pending + 1, span=span))
    report(wl.RaceError, script(ring(False)), 1, 5, ramp(5, 1024), torch.empty(1024), target=TARGET)


def test_a_wave_waits_only_for_its_own_loads():
    def body(self, fixed: bool, x_ptr: ~float32, out: ~float32):
        self.begin(2)
        tile = self.shared_tensor(dtype=float32, shape=[512])
        self.copy_async(self.global_view(x_ptr, shape=[512]), tile, [0])
        if fixed:
            self.copy_async_wait_all()
        self.sync()
        self.copy_async_wait_all()
        self.write(out, self.load_shared(tile[256:]))

    twins(wl.RaceError, script(body), ramp(512), ramp(512)[256:], says=["copy_async"], target=TARGET)
