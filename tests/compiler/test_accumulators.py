"""Accumulators: scaling them, moving them to tensor memory, and the warning when they cannot go."""

import re
from dataclasses import dataclass

import pytest
import torch
from hazards import integers, report
from library import assert_sound
from machines import Probe, on, script

import warploom as wl
from warploom import float16, float32, int32, void_p
from warploom.codegen.toolchain import disassemble
from warploom.compiler import accumulators
from warploom.runtime.arguments import FROM_TORCH

TARGET = "sm_100a"
pytestmark = pytest.mark.filterwarnings("error:.*stay in registers")


def run(body, *arguments):
    with wl.simulate(TARGET) as simulation:
        script(body)(*arguments)
    return simulation.launched[0]


@dataclass
class Sums(Probe):
    """Each warpgroup adds `x @ x[:n].T` to an accumulator of its own, `steps` times."""

    m: int = 128
    n: int = 32
    groups: int = 1
    waits: bool = True

    def __call__(self, steps: int32, x_ptr: ~float16, out_ptr: ~float32):
        self.begin(4 * self.groups)
        x = self.shared_tensor(dtype=float16, shape=[self.m * self.groups, 16])
        self.store_shared(x, self.read(x_ptr, *x.shape))
        self.sync()
        with self.split_warps(4) as group:
            total = self.accumulator([self.m, self.n])
            for _ in range(steps):
                self.gemm(x[group * self.m : (group + 1) * self.m], x[: self.n].transpose(), total)
            if self.waits:
                total.wait()
            out = self.global_view(out_ptr, shape=[self.m * self.groups, 16])
            self.store_global(out, total.read(slice(16, 32)), offsets=[group * self.m, 0])


@pytest.mark.parametrize("sums", [Sums(), Sums(m=64, groups=2)], ids=["one", "one for each group"])
def test_accumulators_move_to_tensor_memory(sums):
    x = integers(sums.m * sums.groups, 16)
    for steps in 0, 1, 11:
        built = run(sums, steps, x.half(), out := torch.ones_like(x))
        assert torch.equal(out, steps * x @ x[16:32].T)
    assert_sound(built, "UTCHMMA")


def test_an_accumulator_read_without_a_wait_is_reported():
    x = integers(128, 16)
    assert "`acc.wait()`" in report(wl.RaceError, Sums(waits=False), 2, x.half(), x, target=TARGET)


def test_a_block_that_returns_early_frees_its_accumulator():
    def body(self, x_ptr: ~float16, out_ptr: ~float32):
        self.begin(4, blocks=2)
        if self.blockIdx.x == 1:
            return
        x, total = self.shared_tensor(dtype=float16, shape=[64, 16]), self.accumulator([64, 64])
        self.store_shared(x, self.read(x_ptr, 64, 16))
        self.sync()
        self.gemm(x, x.transpose(), total)
        total.wait()
        self.write(out_ptr, total.read())

    x, out = integers(64, 16), torch.empty(64, 64)
    assert "tcgen05.mma" in run(body, x.half(), out).source
    assert torch.equal(out, x @ x.T)


@dataclass
class Chain(Probe):
    """The shape of attention: one product feeds the next, whose sum is scaled by row, by column and as a whole."""

    m: int = 128
    warps: int = 4
    dtype: torch.dtype = torch.float16
    waits: bool = True
    strict = True

    def __call__(self, steps: int32, factor: float32, x_ptr: void_p, out_ptr: ~float32):
        self.begin(self.warps)
        dtype = FROM_TORCH[self.dtype]
        x = self.shared_tensor(dtype=dtype, shape=[256, 64])
        view = self.global_view(x_ptr, dtype=dtype, shape=x.shape)
        self.store_shared(x, self.load_global(view, offsets=[0, 0], shape=x.shape))
        self.sync()
        inner, total = self.accumulator([self.m, 64]), self.accumulator([self.m, 32])
        for step in range(steps):
            self.gemm(x[: self.m], x[:64].transpose(), inner, accumulate=False, policy="row")
            inner.wait()
            total.scale(self.arange(self.m)[:, None] % 3 - 1)
            self.gemm(self.clip(inner.read(), -4, step).to(dtype), x[64:96].transpose(), total, policy="row")
        if self.waits:
            total.wait()
        total.scale(self.arange(32) % 5)
        total.scale(factor)
        self.write(out_ptr, total.read())

    def check(self, machine, steps):
        x, total = integers(256, 64), torch.zeros(self.m, 32)
        for step in range(steps):
            total = total * (torch.arange(self.m)[:, None] % 3 - 1)
            total += (x[: self.m] @ x[:64].T).clip(-4, step) @ x[64:96].T
        out = machine.result(self, steps, 0.5, x.to(self.dtype), shape=total.shape, dtype=torch.float32)
        assert torch.equal(out, total * (torch.arange(32) % 5) * 0.5)


@pytest.mark.parametrize("steps", [0, 3])
def test_a_sum_is_scaled_between_products(machine, steps):
    Chain().check(machine, steps)


@on(TARGET)
@pytest.mark.parametrize(
    "chain",
    [Chain(), Chain(64), Chain(64, 8), Chain(128, 8), Chain(192), Chain(256, 8), Chain(dtype=torch.float8_e4m3fn)],
    ids=lambda chain: f"{chain.m} rows, {chain.warps} warps, {chain.dtype}",
)
def test_one_product_feeds_the_next_through_tensor_memory(machine, chain):
    chain.check(machine, steps=2)
    built = chain.compile(2, 0.5, torch.empty(8), torch.empty(8), target=TARGET)
    assert_sound(built, r"UTC[HQ]MMA tmem\[")
    assert " HMMA" not in disassemble(built.build(), built.target)


def test_an_operand_in_tensor_memory_outlives_its_product(monkeypatch):
    def body(self, x_ptr: ~float16, out_ptr: ~float32):
        self.begin(4)
        x, inner = self.shared_tensor(dtype=float16, shape=[64, 16]), self.accumulator([64, 64])
        self.store_shared(x, self.read(x_ptr, 64, 16))
        self.sync()
        self.gemm(x, x.transpose(), inner)
        inner.wait()
        total = self.accumulator([64, 16])
        for step in range(3):
            self.gemm((inner.read() + step).to(float16), x, total)
        total.wait()
        self.write(out_ptr, total.read())

    x, out = integers(64, 16), torch.empty(64, 16)
    run(body, x.half(), out)
    assert torch.equal(out, (3 * x @ x.T + 3) @ x)
    wait = accumulators._Mover.wait
    monkeypatch.setattr(accumulators._Mover, "wait", lambda mover, n: "inner.read" in mover.span.text or wait(mover, n))
    assert "a tcgen05 store" in report(wl.RaceError, script(body), x.half(), out, target=TARGET)


@pytest.mark.parametrize("target", ["sm_90a", TARGET])
def test_scaling_without_a_wait_is_reported(target):
    text = report(
        wl.RaceError, Chain(waits=False), 1, 1.0, integers(256, 64).half(), torch.empty(128, 32), target=target
    )
    assert "total.scale(" in text


def test_scaling_by_zero_starts_a_sum_again(machine):
    def body(self, x_ptr: ~float16, out_ptr: ~float32):
        self.begin(4)
        x, total = self.shared_tensor(dtype=float16, shape=[64, 16]), self.accumulator([64, 64])
        self.store_shared(x, self.read(x_ptr, 64, 16))
        self.sync()
        for _ in range(2):
            total.scale(0)
            self.gemm(x, x.transpose(), total)
            total.wait()
        self.write(out_ptr, total.read())

    x = integers(64, 16)
    assert torch.equal(machine.result(body, x.half(), shape=(64, 64), dtype=torch.float32), x @ x.T)


@pytest.mark.parametrize(("dtype", "rows"), [(int32, 1), (float32, 2)])
def test_scaling_keeps_a_sums_type_and_shape(dtype, rows):
    def body(self, unused: void_p):
        self.begin()
        self.accumulator([1, 8], dtype).scale(self.register_tensor(dtype=float32, shape=[rows, 8], init=0.5))

    assert "cannot scale" in report(wl.CompileError, script(body), torch.empty(1))


@dataclass
class Obstructed(Probe):
    obstacle: str
    meant: bool = False

    def __call__(self, x_ptr: ~float16, out_ptr: ~float32):
        self.begin(2 if self.obstacle == "two warps" else 4)
        self.attrs.tensor_memory = not self.meant
        self.attrs.min_blocks_per_sm = 9 if self.obstacle == "no room" else 1
        x = self.shared_tensor(dtype=float16, shape=[64, 16])
        self.store_shared(x, self.read(x_ptr, 64, 16))
        self.sync()
        if self.obstacle == "own allocation":
            self.tcgen05.dealloc(self.tcgen05.alloc(float32, [128, 32]))
        a = x[:32] if self.obstacle == "few rows" else self.load_shared(x) if self.obstacle == "a" else x
        b = self.load_shared(x) if self.obstacle == "b" else x
        total = self.accumulator([a.shape[0], 64])
        self.gemm(a, b.transpose(), total)
        total.wait()
        self.write(out_ptr, total.read()[:32])


@pytest.mark.parametrize(
    ("obstacle", "cause", "line"),
    [
        ("few rows", "rows in steps of 64, not float32[32, 64]", "self.gemm("),
        ("two warps", "whole warpgroups", "self.gemm("),
        ("a", "`a` is in registers", "self.gemm("),
        ("b", "`b` is in registers", "self.gemm("),
        ("own allocation", "allocates tensor memory itself", "self.tcgen05.alloc("),
        ("no room", "64 columns of tensor memory, and a block has 56", "self.accumulator("),
    ],
)
def test_falling_back_to_mma_sync_names_the_cause_and_the_line(obstacle, cause, line):
    x, out = integers(64, 16), torch.empty(32, 64)
    with pytest.warns(UserWarning, match=rf"(?s)mma.sync.*{re.escape(cause)}.*\.py:\d+.*{re.escape(line)}"):
        run(Obstructed(obstacle), x.half(), out)
    assert torch.equal(out, x[:32] @ x.T)


@pytest.mark.parametrize("obstacle", ["few rows", "none"])
def test_registers_can_be_asked_for(obstacle):
    x, out = integers(64, 16), torch.empty(32, 64)
    assert "tcgen05" not in run(Obstructed(obstacle, meant=True), x.half(), out).source
    assert torch.equal(out, x[:32] @ x.T)
