"""Atomics and their edges, simulated and on a GPU, and what the checker makes of their orders."""

import math

import pytest
import torch
from hazards import ramp, report
from machines import GPU, also_on_host, on, on_both, script

import warploom as wl
from warploom import float32, int32, void_p
from warploom.errors import DeadlockError, RaceError
from warploom.runtime.arguments import FROM_TORCH
from warploom.targets import TARGETS, Target

EDGES = {
    torch.int32: [0, -1, 5, 2**31 - 1, -(2**31), 7, -9, 1],
    torch.uint32: [0, 1, 5, 2**32 - 1, 2**31, 7, 2**31 - 1, 9],
    torch.int64: [0, -1, 5, 2**63 - 1, -(2**63), 2**32, -(2**32), 1],
    torch.float32: [0.0, -1.5, 5.0, math.inf, -math.inf, 3e38, -2e-30, 1.0],
    torch.float64: [0.0, -1.5, 5.0, math.inf, -math.inf, 1e300, -5e-324, 1.0],
}
MEANINGS = {"min": min, "max": max, "exchange": lambda old, value: value}


def every_pair(values, dtype):
    table = torch.tensor([values] * len(values), dtype=dtype)
    return table, torch.tensor([[value] * len(values) for value in values], dtype=dtype)


def updated(machine, name, memory, *operands, order="relaxed"):
    """The old values that an atomic returns for a tile. It changes `memory` in place."""

    def kernel(self, memory_ptr: void_p, operands_ptr: void_p, out: ~FROM_TORCH[memory.dtype]):
        self.begin()
        view = self.global_view(memory_ptr, dtype=out.dtype, shape=memory.shape)
        given = self.global_view(operands_ptr, dtype=out.dtype, shape=[len(operands), *memory.shape])
        tiles = [self.load_global(given[at], offsets=[0, 0], shape=memory.shape) for at in range(len(operands))]
        self.write(out, getattr(self, name)(view, *tiles, offsets=[0, 0], order=order))

    return machine.result(kernel, memory, torch.stack(operands), shape=memory.shape, dtype=memory.dtype)


@on_both
@pytest.mark.parametrize("dtype", EDGES, ids=str)
@pytest.mark.parametrize("kind", MEANINGS)
def test_every_pair_of_edge_values(machine, kind, dtype):
    memory, values = every_pair(EDGES[dtype], dtype)
    before = memory.tolist()
    assert updated(machine, f"atomic_{kind}", memory, values).tolist() == before
    assert memory.tolist() == [list(map(MEANINGS[kind], *rows)) for rows in zip(before, values.tolist())]


@on("sm_80", "host", GPU)
def test_floats_are_ordered_by_their_bits_at_zero_and_nan(machine):
    def kept(name):
        memory = torch.tensor([[0.0, -0.0, 1.0, math.nan]])
        updated(machine, name, memory, torch.tensor([[-0.0, 0.0, math.nan, 1.0]]))
        return str(memory[0].tolist())

    assert (kept("atomic_min"), kept("atomic_max")) == ("[-0.0, -0.0, 1.0, 1.0]", "[0.0, 0.0, nan, nan]")


@also_on_host
@pytest.mark.parametrize("dtype", [torch.int64, torch.float32], ids=str)
def test_compare_and_swap(machine, dtype):
    memory, expected = every_pair(EDGES[dtype], dtype)
    before, values = memory.clone(), ramp(8, 8, dtype=dtype)
    assert torch.equal(updated(machine, "atomic_cas", memory, expected, values, order="acq_rel"), before)
    assert torch.equal(memory, torch.where(before == expected, values, before))


@also_on_host
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("columns", [7, 256], ids=["halves", "pairs"])
def test_16_bit_sums_round_to_even_and_keep_subnormals(machine, dtype, columns):
    limits = torch.finfo(dtype)
    edges = [1.0, limits.eps / 2, 1 + limits.eps, limits.tiny / 4, -limits.tiny, limits.max, -3.0]
    memory, values = (side.repeat(1, 37)[:, :columns].contiguous() for side in every_pair(edges, dtype))
    before = memory.clone()
    assert torch.equal(updated(machine, "atomic_add", memory, values), before)
    assert torch.equal(memory, before + values)


@on_both
def test_nvidia_takes_float32_subnormals_for_zero(machine):
    memory, values = torch.tensor([[1e-40, 0.0, 1.5e-38, 1.0]]), torch.tensor([[2e-38, 1e-40, -1.2e-38, 2.0]])
    expected = torch.tensor([[2e-38, 0.0, 0.0, 3.0]]) if machine.target.vendor == "nvidia" else memory + values
    updated(machine, "atomic_add", memory, values)
    assert torch.equal(memory, expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_blocks_add_to_rows_that_repeat(machine, dtype):
    def kernel(self, rows: wl.GlobalTensor, out: wl.GlobalTensor):
        self.begin(blocks=8)
        ones = self.register_tensor(dtype=out.dtype, shape=[16, 64], init=1)
        self.atomic_add(out, ones, offsets=[0, 0], rows=self.load_global(rows, offsets=[0], shape=[16]))

    rows = torch.tensor([0, 2, 2, -1, 3, 2, 0, 99] * 2)
    assert machine.result(kernel, rows, shape=[3, 40], dtype=dtype).tolist() == [[32] * 40, [0] * 40, [48] * 40]


def test_old_values_give_each_item_a_slot_of_its_own(machine):
    def kernel(self, ids_ptr: ~int32, counts: wl.GlobalTensor, out: ~int32):
        self.begin(blocks=4)
        ids = self.read(ids_ptr + self.blockIdx.x * 24, 24)
        self.write(out, self.atomic_add(counts, 1, offsets=[0], rows=ids, mask=ids != 3), self.blockIdx.x)

    ids, counts = (torch.arange(96, dtype=torch.int32) * 7) % 6 - 1, torch.zeros(4, dtype=torch.int32)
    slots = machine.result(kernel, ids, counts, shape=96)
    assert counts.tolist() == [16, 16, 16, 0]
    for id_ in range(-1, 5):
        assert sorted(slots[ids == id_].tolist()) == (list(range(16)) if 0 <= id_ < 3 else [0] * 16)


def test_an_unread_result_costs_no_barrier_and_no_wait():
    def kernel(self, count: wl.GlobalTensor):
        self.begin()
        self.atomic_add(count, 1, offsets=[0])

    built = script(kernel).compile(torch.zeros(1, dtype=torch.int32), target="sm_90a")
    assert "red." in built.source and "sync" not in built.source.replace("__shfl_sync", "") and not built.shared_bytes


class LastBlockAdds(wl.Script):
    def __init__(self, order):
        self.order = order

    def __call__(self, x: wl.GlobalTensor, out: wl.GlobalTensor):
        blocks = x.shape[0]
        self.attrs.blocks, self.attrs.warps = blocks, 2
        parts = self.global_tensor(float32, [blocks, 128], requires_clean=False)
        arrivals = self.global_tensor(int32, [1], requires_clean=True)
        corner = [self.blockIdx.x, 0]
        self.store_global(parts, 2 * self.load_global(x, offsets=corner, shape=[128]), offsets=corner)
        if self.atomic_add(arrivals, 1, offsets=[0], order=self.order) == blocks - 1:
            total = self.register_tensor(dtype=float32, shape=[128], init=0)
            for block in range(blocks):
                total += self.load_global(parts, offsets=[block, 0], shape=[128])
            self.store_global(out, total, offsets=[0])
            self.atomic_exchange(arrivals, 0, offsets=[0])


def test_the_last_block_to_arrive_adds_the_parts(machine):
    x = ramp(2000 if machine.name == "gpu" else 7, 128)
    assert torch.equal(machine.result(LastBlockAdds("acq_rel"), x, shape=128, dtype=x.dtype), 2 * x.sum(0))


@pytest.mark.parametrize("order", ["relaxed", "acquire", "release"])
@pytest.mark.parametrize("target", ["sm_90a", "gfx942"])
def test_it_needs_both_halves_of_the_order(order, target):
    text = report(RaceError, LastBlockAdds(order), ramp(3, 128), torch.zeros(128), target=target)
    assert "self.store_global(parts" in text and "total += self.load_global(parts" in text and '"release"' in text


def test_a_relaxed_update_passes_on_what_was_released(machine):
    """Block 0 waits for a later block, so its loop must let that run."""

    def kernel(self, flag: wl.GlobalTensor, out: ~int32):
        self.begin(blocks=3)
        if self.blockIdx.x == 0:
            while self.atomic_add(flag, 0, offsets=[0], order="acquire") != 2:
                pass
            self.write(out, self.read(out, 256) + 1)
        elif self.blockIdx.x == 1:
            self.write(out, self.arange(256))
            self.atomic_add(flag, 1, offsets=[0], order="release")
        else:
            self.atomic_add(flag, 1, offsets=[0])

    assert machine.result(kernel, torch.zeros(1, dtype=torch.int32), shape=256).tolist() == list(range(1, 257))


def locked_increment(self, unlock: bool, lock: wl.GlobalTensor, out: ~int32):
    self.begin(blocks=5)
    with self.split_warps(1):
        while self.atomic_cas(lock, 0, 1, offsets=[0], order="acquire") != 0:
            pass
        self.write(out, self.read(out, 64) + 1)
        if unlock:
            self.atomic_exchange(lock, 0, offsets=[0], order="release")


def test_a_lock_made_of_compare_and_swap(machine):
    assert (machine.result(locked_increment, True, torch.zeros(1, dtype=torch.int32), shape=64) == 10).all()


def test_a_lock_that_is_never_given_back_is_a_deadlock():
    lock, out = torch.zeros(1, dtype=torch.int32), torch.zeros(64, dtype=torch.int32)
    assert "in a loop for `lock`[0] to change" in report(DeadlockError, script(locked_increment), False, lock, out)


@pytest.mark.parametrize("target", TARGETS)
def test_every_target_builds_16_bit_sums(target):
    def kernel(self, half: wl.GlobalTensor, brain: wl.GlobalTensor):
        self.begin()
        for view in half, brain:
            self.atomic_add(view, self.atomic_add(view, 1, offsets=[0]), offsets=[1], order="release")
            self.atomic_add(view, self.arange(256).to(view.dtype), offsets=[0])

    assert script(kernel).compile(torch.zeros(256).half(), torch.zeros(256).bfloat16(), target=target).binary


@on(GPU)
@pytest.mark.parametrize("columns", [7, 64], ids=["halves", "pairs"])
def test_the_loop_that_adds_bfloat16_before_sm_90_loses_no_update(machine, monkeypatch, columns):
    def kernel(self, out: wl.GlobalTensor):
        self.begin(blocks=200)
        self.atomic_add(out, self.register_tensor(dtype=wl.bfloat16, shape=[256], init=1), offsets=[0])

    monkeypatch.setattr(Target, "has", lambda self, feature: feature in self.features - {"bf16_atomics"})
    assert "cas" in script(kernel).compile(torch.zeros(columns).bfloat16(), target=machine.target).source
    assert machine.result(kernel, shape=columns, dtype=torch.bfloat16).tolist() == [200] * columns


@pytest.mark.parametrize(
    ("keywords", "says"),
    [({"sem": "acq_rel"}, "'order', not 'sem'"), ({"order": "seq_cst"}, "'acq_rel', not 'seq_cst'")],
)
def test_a_wrong_order_is_refused(keywords, says):
    def kernel(self, count: wl.GlobalTensor):
        self.begin()
        self.atomic_add(count, 1, offsets=[0], **keywords)

    assert says in report(wl.CompileError, script(kernel), torch.zeros(1))
