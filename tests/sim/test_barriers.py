"""Deadlocks and phase overruns. Each report says who waits on what, in which phase, and what is owed."""

import pytest
import torch
from hazards import ramp, report, twins

import warploom as wl
from warploom import DeadlockError, RaceError, float32, int32


class Pipeline(wl.Script):
    """A producer warp and two consumer warps sum five tiles through two stages, with one mistake."""

    def __init__(self, mistake):
        self.mistake = mistake

    def __call__(self, fixed: bool, x: ~float32, y: ~float32):
        self.attrs.blocks, self.attrs.warps = 1, 3
        mistake = None if fixed else self.mistake
        source = self.global_view(x, shape=[40, 32])
        tiles = self.shared_tensor(dtype=float32, shape=[2, 8, 32])
        full = self.mbarrier.alloc(counts=[1, 1])
        empty = self.mbarrier.alloc(counts=[{"count too high": 65, "count too low": 32}.get(mistake, 64)] * 2)
        nbytes = {"too many bytes": 1040, "too few bytes": 512}.get(mistake, 1024)
        with self.single_warp(2):
            for step in range(5):
                if mistake != "no wait for room":
                    self.mbarrier.wait(empty[step % 2], step // 2 % 2 ^ (0 if mistake == "first phase" else 1))
                with self.single_thread():
                    self.mbarrier.arrive_and_expect_tx(full[step % 2], nbytes)
                    self.tma.global_to_shared(
                        src=source, dst=tiles[step % 2], offsets=[step * 8, 0], mbarrier=full[step % 2]
                    )
        with self.warp_group(0, 2):
            total = self.register_tensor(dtype=float32, shape=[8, 32], init=0)
            for step in range(6 if mistake == "one lap more" else 5):
                if mistake == "wrong parity":
                    self.mbarrier.wait(full[step % 2], step // 2 % 2 ^ 1)
                elif mistake != "no wait for data":
                    self.mbarrier.wait(full[step % 2], 0 if mistake == "no flip" else step // 2 % 2)
                if mistake == "early release":
                    self.mbarrier.arrive(empty[step % 2])
                total += self.load_shared(tiles[step % 2])
                if mistake not in ("early release", "no release"):
                    self.mbarrier.arrive(empty[step % 2])
            self.store_global(self.global_view(y, shape=[8, 32]), total, offsets=[0, 0])


@pytest.mark.parametrize(
    ("mistake", "error", "says"),
    [
        (
            "count too high",
            DeadlockError,
            ["threads 64-95", "`empty[0]`", "phase 0", "1 of 65", "64 from test_barriers"],
        ),
        ("no release", DeadlockError, ["`empty[0]`", "64 of 64 arrivals", "self.mbarrier.wait(empty["]),
        ("first phase", DeadlockError, ["`empty[0]`", "`full[0]`", "warps 0-1 of block (0, 0, 0)"]),
        ("too many bytes", DeadlockError, ["threads 0-63", "`full[0]`", "phase 0", "owed 16 bytes"]),
        ("too few bytes", DeadlockError, ["`full[0]`", "512 bytes came that nobody announced"]),
        ("one lap more", DeadlockError, ["`full[1]`", "phase 2", "1 of 1 arrivals", "exited: warp 2"]),
        ("count too low", RaceError, ["`empty[0]`", "count (32)"]),
        ("no wait for room", RaceError, ["`full[0]`", "phase 1", "arrive_and_expect_tx"]),
        ("no wait for data", RaceError, ["`tiles`[0, ", "a TMA load", "a wait on barrier `full[0]`", "parity is 0"]),
        ("wrong parity", RaceError, ["`full[0]`", "% 2 ^ 1)", "global_to_shared", "passes at once"]),
        ("no flip", RaceError, ["passed twice for the same phase of barrier `full[0]`", "0 if mistake =="]),
        ("early release", RaceError, ["`tiles`[", "self.load_shared(", "self.tma.global_to_shared("]),
    ],
)
def test_pipeline_with(mistake, error, says):
    x = ramp(40, 32)
    twins(error, Pipeline(mistake), x, x.view(5, 8, 32).sum(0), says=says)


class Signals(wl.Script):
    """Nothing but `seen` keeps the signalling warp from getting two phases ahead, which would hang the other."""

    def __call__(self, fixed: bool, x: ~float32, y: ~float32):
        self.attrs.blocks, self.attrs.warps = 1, 2
        signal, seen = self.mbarrier.alloc(counts=[32, 32])
        with self.single_warp(0):
            self.mbarrier.wait(signal, 0)
            self.mbarrier.arrive(seen)
        with self.single_warp(1):
            self.mbarrier.arrive(signal)
            self.mbarrier.wait(signal, 0)
            if fixed:
                self.mbarrier.wait(seen, 0)
            self.mbarrier.arrive(signal)


def test_phase_overrun():
    twins(
        RaceError,
        Signals(),
        ramp(1),
        ramp(1),
        says=["threads 0-31", "threads 32-63", "self.mbarrier.wait(signal, 0)", "hang"],
    )


class Divergent(wl.Script):
    def __call__(self, fixed: bool, x: ~float32, y: ~float32):
        self.attrs.blocks, self.attrs.warps = 1, 2
        done = self.mbarrier.alloc(counts=32)
        with self.single_warp(0):
            if not fixed:
                self.mbarrier.wait(done, 0)
        self.sync()
        with self.single_warp(1):
            self.mbarrier.arrive(done)


def test_sync_and_mbarrier_that_wait_for_each_other():
    says = ["warp 1 of block (0, 0, 0) waits at a `sync()` for warp 0", "`done`", "32 of 32 arrivals"]
    twins(DeadlockError, Divergent(), ramp(1), ramp(1), says=says)


class Relay(wl.Script):
    """The blocks take turns from the last to the first, so all must be resident at once."""

    def __call__(self, turn: ~int32):
        self.attrs.blocks, self.attrs.warps = 3, 1
        self.attrs.max_blocks_per_sm = 1
        self.lock_semaphore(turn, 2 - self.blockIdx.x)
        self.release_semaphore(turn, 3 - self.blockIdx.x)


def test_wait_for_a_block_that_cannot_be_resident():
    turn = torch.zeros(1, dtype=torch.int32)
    text = report(DeadlockError, Relay(), turn, sms=2)
    assert "block (0, 0, 0)" in text and "`turn`[0] to be 2, and it is 0" in text
    assert "block (1, 0, 0)" in text and "all 2 multiprocessors" in text
    with wl.simulate(sms=3):
        Relay()(turn)
    assert turn.item() == 3


class Abandoned(wl.Script):
    def __call__(self, fixed: bool, x: ~float32, y: ~float32):
        self.attrs.blocks, self.attrs.warps = 1, 1
        tile, full = self.shared_tensor(dtype=float32, shape=[8, 32]), self.mbarrier.alloc(counts=1)
        with self.single_thread():
            self.tma.global_to_shared(src=self.global_view(x, shape=[8, 32]), dst=tile, offsets=[0, 0], mbarrier=full)
            self.mbarrier.arrive(full)
        if fixed:
            self.mbarrier.wait(full, 0)


def test_exit_with_a_load_in_flight():
    twins(RaceError, Abandoned(), ramp(8, 32), ramp(1), says=["may exit", "`tile`[0, 0]", "a wait on barrier `full`"])


class Knock(wl.Script):
    def __call__(self, fixed: bool, x: ~float32, y: ~float32):
        self.attrs.blocks, self.attrs.cluster_blocks, self.attrs.warps = 2, 2, 1
        door = self.mbarrier.alloc(counts=32)
        self.mbarrier.arrive(self.cluster.map_shared_addr(door, 1 - self.cluster.blockRank))
        if fixed:
            self.mbarrier.wait(door, 0)


def test_arrival_at_a_block_that_may_have_exited():
    twins(RaceError, Knock(), ramp(1), ramp(1), says=["may exit", "`door`", "map_shared_addr"])


class Endless(wl.Script):
    def __call__(self, fixed: bool, x: ~float32, y: ~float32):
        self.attrs.blocks, self.attrs.warps = 1, 1
        left: int32 = 5
        while left != 0:
            left -= 1 if fixed else 0


def test_loop_that_never_ends(monkeypatch):
    monkeypatch.setattr("warploom.sim.execution.MAX_LAPS", 100)
    twins(DeadlockError, Endless(), ramp(1), ramp(1), says=["after 100 laps", "while left != 0"])
