"""Pairs of blocks (`cta_group=2`) and cluster launch control, with their hazards."""

from dataclasses import dataclass

import pytest
import torch
from hazards import integers, report, twins
from library import assert_sound
from machines import Probe, script

import warploom as wl
from warploom import float16, float32, int32

TARGET = "sm_100a"


@dataclass
class Gram(Probe):
    """`x @ x[:n].T`, for which each pair takes 256 rows. The step named `omitted` is left out until `fixed`."""

    omitted: str = ""
    n: int = 32
    pairs: int = 1

    def __call__(self, fixed: bool, x: wl.GlobalTensor, y: wl.GlobalTensor):
        self.begin(4, 2 * self.pairs)
        self.attrs.cluster_blocks = 2 * self.pairs
        omitted, rank, half = None if fixed else self.omitted, self.cluster.blockRank, self.n // 2
        a, b = self.shared_tensor(dtype=float16, shape=[128, 32]), self.shared_tensor(dtype=float16, shape=[half, 32])
        loaded, done = self.mbarrier.alloc(counts=[1, 1])
        total = self.tcgen05.alloc(float32, [128, self.n], cta_group=2)
        self.tcgen05.relinquish_alloc_permit(cta_group=2)

        counted = loaded
        if rank % 2 == 0 or omitted == "one barrier":
            with self.single_thread():
                self.mbarrier.arrive_and_expect_tx(
                    loaded, (a.nbytes + b.nbytes) * (1 if omitted == "one barrier" else 2)
                )
        else:
            counted = self.cluster.map_shared_addr(loaded, 0 if omitted == "own pair" else rank - 1)
        self.tma.global_to_shared(src=x, dst=a, offsets=[rank * 128, 0], mbarrier=counted, cta_group=2)
        if rank < 2:  # each half of `b` goes to the same side of every pair
            sides = None if self.pairs == 1 else 0b0101 << rank
            self.tma.global_to_shared(
                src=x, dst=b, offsets=[rank * half, 0], mbarrier=counted, multicast_mask=sides, cta_group=2
            )
        if rank % 2 == 0:
            self.mbarrier.wait(loaded, 0)
            self.tcgen05.mma(a, b.transpose(), total, enable_input_d=False, cta_group=2)
            self.tcgen05.commit(done, cta_group=2, multicast_mask=None if omitted == "multicast" else 3 << rank)
        if rank % 2 == 0 or omitted != "wait":
            self.mbarrier.wait(done, 0)
        for first in range(0, self.n, 16):
            self.store_global(y, self.tcgen05.load(total[:, first : first + 16]), offsets=[rank * 128, first])
        self.leave(omitted, total)

    def leave(self, omitted, total):
        if omitted == "cluster sync":
            self.sync()
        else:
            self.cluster.sync()
        if omitted == "same order" and self.cluster.blockRank == 0:
            self.cluster.sync()
        self.tcgen05.dealloc(total)
        if omitted == "same order" and self.cluster.blockRank == 1:
            self.cluster.sync()


@pytest.mark.parametrize("gram", [Gram(n=16), Gram(n=256), Gram(pairs=2)], ids=repr)
def test_a_pair_multiplies_both_blocks_rows_by_both_halves_of_b(gram):
    x, y = integers(256 * gram.pairs, 32), torch.empty(256 * gram.pairs, gram.n)
    with wl.simulate(TARGET) as simulation:
        gram(True, x.half(), y)
    assert torch.equal(y, x @ x[: gram.n].T)
    for instruction in "UTCHMMA.2CTA", "UTMALDG.2D.2CTA", "UTCBAR.2CTA.MULTICAST", "UTCATOMSWS.2CTA":
        assert_sound(simulation.launched[0], instruction)


@pytest.mark.parametrize(
    ("omitted", "error", "says"),
    [
        ("one barrier", wl.RaceError, ["race on `a`", "a TMA load of warp 0 of block (1, 0, 0)", "a tcgen05 product"]),
        ("own pair", wl.MemoryAccessError, ["only within its own pair", "block (3, 0, 0)"]),
        ("multicast", wl.DeadlockError, ["block (1, 0, 0)", "self.mbarrier.wait(done, 0)"]),
        ("wait", wl.RaceError, ["`total` in tensor memory", "a tcgen05 product of warp 0 of block (0, 0, 0)"]),
        ("cluster sync", wl.RaceError, ["`total` in tensor memory", "freed by", "`cluster.sync()`"]),
        ("same order", wl.DeadlockError, ["for its pair's other block to free 32 columns"]),
    ],
)
def test_each_hazard_of_a_pair_is_reported_and_its_twin_is_not(omitted, error, says):
    pairs = 2 if omitted == "own pair" else 1
    x = integers(256 * pairs, 32)
    twins(error, Gram(omitted, pairs=pairs), x.half(), x @ x[:32].T, says=says, target=TARGET)


@pytest.mark.parametrize(
    ("blocks", "rows", "columns", "second", "says"),
    [
        (1, 128, 32, 2, "`attrs.cluster_blocks` to an even size"),
        (2, 128, 32, 1, "one `cta_group`, and this one began with 2"),
        (2, 128, 16, 2, "cannot add [128, 16] @ [16, 32] to [128, 16]"),
        (2, 64, 32, 2, "rows in steps of 128"),
    ],
)
def test_mistakes_with_pairs(blocks, rows, columns, second, says):
    def body(self, unused: ~int32):
        self.begin(4, 2)
        self.attrs.cluster_blocks = blocks
        x = self.shared_tensor(dtype=float16, shape=[rows, 16])
        self.tcgen05.mma(x, x[:16].transpose(), self.tcgen05.alloc(float32, [rows, columns], 2), cta_group=second)

    assert says in report(wl.CompileError, script(body), torch.empty(1, dtype=torch.int32), target=TARGET)


def test_the_blocks_of_a_pair_allocate_alike():
    def body(self, unused: ~int32):
        self.begin(4, 2)
        self.attrs.cluster_blocks = 2
        for rank in self.static_range(2):
            if self.cluster.blockRank == rank:
                self.tcgen05.dealloc(self.tcgen05.alloc(float32, [128, 32 << rank], cta_group=2))

    text = report(wl.MemoryAccessError, script(body), torch.empty(1, dtype=torch.int32), target=TARGET)
    assert "allocate 64 columns" in text and "allocate 32 columns" in text


@dataclass
class Thief(Probe):
    """Each block that starts writes its own number to every place of the grid whose work it does."""

    omitted: str = ""
    cluster_size: int = 1

    def __call__(self, fixed: bool, unused: ~int32, y: wl.GlobalTensor):
        self.begin(2, [4, 2])
        self.attrs.cluster_blocks = self.cluster_size
        omitted, rank = None if fixed else self.omitted, self.cluster.blockRank
        response, answered = self.shared_tensor(dtype=int32, shape=[4]), self.mbarrier.alloc(counts=1)
        number = self.register_tensor(dtype=int32, shape=[1, 1], init=self.blockIdx.y * 4 + self.blockIdx.x)
        place, phase, more = [self.blockIdx.y, self.blockIdx.x], 0, True
        while more:
            self.ask(response, answered)
            self.store_global(y, number, offsets=place)
            if omitted != "wait":
                self.mbarrier.wait(answered, phase)
            more, first = self.clc.query_response(response)
            place, phase = [first.y, first.x + rank], phase ^ 1
            if omitted != "sync":
                self.cluster.sync()
        if omitted == "stop":
            self.ask(response, answered)

    def ask(self, response, answered):
        with self.single_thread():
            self.mbarrier.arrive_and_expect_tx(answered, 16)
        if self.cluster.blockRank == 0:
            self.clc.try_cancel(response, answered, multicast=self.cluster_size > 1)


def test_a_cluster_takes_over_all_others_but_the_last():
    y = torch.empty(2, 4, dtype=torch.int32)
    with wl.simulate(TARGET) as simulation:
        Thief(cluster_size=2)(True, y.clone(), y)
    assert y.tolist() == [[0, 1, 0, 1], [0, 1, 6, 7]]
    assert_sound(simulation.launched[0], "UGETNEXTWORKID.BROADCAST")


@pytest.mark.parametrize(
    ("omitted", "error", "says"),
    [
        ("wait", wl.RaceError, ["race on `response`", "a response to `try_cancel`", "query_response"]),
        ("sync", wl.RaceError, ["race on `response`", "a `self.sync()`"]),
        ("stop", wl.SimulationError, ["undefined in a block that has seen one fail"]),
    ],
)
def test_each_hazard_of_launch_control_is_reported_and_its_twin_is_not(omitted, error, says):
    expected = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 7]], dtype=torch.int32)
    twins(error, Thief(omitted), expected.clone(), expected, says=says, target=TARGET)


def test_mistakes_with_launch_control():
    def body(self, unused: ~int32):
        self.begin()
        self.clc.query_response(self.shared_tensor(dtype=int32, shape=[8])[2:6])

    for target, says in (TARGET, "16 aligned bytes"), ("sm_90a", "sm_90a has no cluster launch control"):
        assert says in report(wl.CompileError, script(body), torch.empty(1, dtype=torch.int32), target=target)


def test_a_barrier_that_nobody_awaits_cannot_go_round():
    def body(self, fixed: bool, unused: ~int32, y: ~int32):
        self.begin()
        released = self.mbarrier.alloc(counts=64)
        for phase in range(2):
            self.mbarrier.arrive(released)
            if fixed:
                self.mbarrier.wait(released, phase)
            self.sync()

    zero = torch.zeros(1, dtype=torch.int32)
    twins(wl.RaceError, script(body), zero, zero, says=["after a wait that saw it end"], target=TARGET)
