"""What the language leaves undefined: integer results, branches that divide a group, and register budgets."""

import pytest
import torch
from hazards import report
from machines import on_hopper, script

import warploom as wl
from warploom import DeadlockError, SimulationError, float32, int32, int64

MOST = (1 << 31) - 1

# An expression of the scalars a and b and of a tile of 0 to 31, values that make it undefined, others, and the report.
UNDEFINED = {
    "product": (lambda a, b, i: a * b + i, (65536, 65536), (46340, 46340), "int32 overflow"),
    "product in one lane": (lambda a, b, i: i * a, (MOST // 31 + 1, 0), (MOST // 31, 0), "int32 overflow"),
    "sum": (lambda a, b, i: a + i, (MOST - 30, 0), (MOST - 31, 0), "int32 overflow"),
    "difference": (lambda a, b, i: a - b - i, (-MOST, 1), (-MOST, -30), "int32 overflow"),
    "multiple": (lambda a, b, i: a * 4096 + i, (1 << 19, 0), ((1 << 19) - 1, 0), "int32 overflow"),
    "negation": (lambda a, b, i: -a + i * 0, (-MOST - 1, 0), (-MOST, 0), "int32 overflow"),
    "abs": (lambda a, b, i: abs(a) - i, (-MOST - 1, 0), (-MOST, 0), "int32 overflow"),
    "wide": (lambda a, b, i: ((a + i * 0).to(int64) * a * b) >> 32, (MOST, 3), (MOST, 2), "int64 overflow"),
    "quotient": (lambda a, b, i: i // a, (0, 0), (3, 0), "division by zero"),
    "remainder": (lambda a, b, i: a % (i - b), (7, 31), (7, 32), "division by zero"),
    "least over -1": (lambda a, b, i: a // b - i, (-MOST - 1, -1), (-MOST, -1), "int32 overflow"),
    "shift": (lambda a, b, i: a >> (i + b), (5, 1), (5, 0), "a shift of int32"),
    "conversion": (lambda a, b, i: (i.to(float32) * a).to(int32), (1 << 27, 0), (1 << 26, 0), "conversion to int32"),
}


@pytest.mark.parametrize("case", UNDEFINED)
def test_an_undefined_result_is_reported_only_if_it_is_used(case):
    expression, bad, good, says = UNDEFINED[case]

    def kernel(self, a: int32, b: int32, used: int32, out: ~int32):
        self.begin(warps=1)
        self.write(out, self.where(used > 0, expression(a, b, self.arange(32)), 7))

    kernel, out = script(kernel), torch.zeros(32, dtype=torch.int32)
    text = report(SimulationError, kernel, *bad, 1, out)
    assert "an undefined value reaches `out`[" in text and says in text
    with wl.simulate():
        kernel(*good, 1, out)
        kernel(*bad, 0, out)
    assert out.tolist() == [7] * 32


def test_terms_may_overflow_where_the_authors_expression_does_not():
    def kernel(self, a: int32, b: int32, out: ~int32):
        self.begin(warps=1)
        self.record(out, (a - b) * 65536)

    out = torch.zeros(1, dtype=torch.int32)
    with wl.simulate():
        script(kernel)(1 << 20, (1 << 20) - 3, out)
    assert out.item() == 3 * 65536


def test_overflow_among_constants_is_reported_in_every_launch():
    def kernel(self, out: ~int32):
        self.begin(warps=1)
        self.write(out, self.arange(32) * (1 << 27))

    kernel = script(kernel)
    for _ in range(2):
        assert "int32 overflow" in report(SimulationError, kernel, torch.zeros(32, dtype=torch.int32))


def test_an_offset_that_wraps_back_into_the_tensor():
    def kernel(self, row: int32, pitch: int32, x: ~float32, out: ~float32):
        self.begin(warps=1)
        self.write(out, self.load_global(self.global_view(x, shape=[32]), offsets=[row * pitch], shape=[32]))

    text = report(SimulationError, script(kernel), 65536, 65536, torch.ones(32), torch.zeros(32))
    assert "int32 overflow" in text and "row * pitch" in text


@pytest.mark.parametrize(("stop", "divisor", "says"), [(5, 0, "division by zero"), (MOST, 1, "steps past the end")])
def test_a_loop_that_might_never_end(stop, divisor, says):
    def kernel(self, stop: int32, divisor: int32, out: ~int32):
        self.begin(warps=1)
        count = 0
        for _ in range(0, stop // divisor, 1 + (divisor << 30)):
            count += 1
        self.record(out, count)

    assert says in report(SimulationError, script(kernel), stop, divisor, torch.zeros(1, dtype=torch.int32))


@pytest.mark.parametrize("target", ["sm_90a", "gfx942"])
@pytest.mark.parametrize("looping", [False, True])
def test_warps_of_one_group_must_take_one_way(target, looping):
    def kernel(self, second: int32, out: ~int32):
        self.begin(warps=4)
        with self.split_warps(2) as pair:  # the pairs may differ from each other
            own = pair
            with self.single_warp(1):
                own += second
            if looping:
                for _ in range(own):
                    self.record(out + pair, 1)
            elif own > 0:
                self.record(out + pair, 1)

    kernel, out = script(kernel), torch.zeros(2, dtype=torch.int32)
    text = report(SimulationError, kernel, 1, out, target=target)
    assert "must agree" in text and "warp 0 has" in text and ("range(own)" if looping else "own > 0") in text
    with wl.simulate(target):
        kernel(0, out)
    assert out.tolist() == [0, 1]


class Budgets(wl.Script):
    """The last warpgroup takes each of `lean` in turn if `gives`, and the two before it each of `rich`."""

    def __init__(self, lean, rich):
        self.lean, self.rich = lean, rich

    def __call__(self, gives: int32, out: ~int32):
        self.attrs.blocks, self.attrs.warps = 1, 12
        with self.warp_group(8, 4):
            if gives:
                self.change(self.lean)
        with self.warp_group(0, 8):
            self.change(self.rich)
            self.store_global(self.global_view(out, shape=[256]), self.arange(256), offsets=[0])

    def change(self, counts):
        for count in counts:
            self.set_registers(count)
            self.sync()


@pytest.mark.parametrize(("lean", "rich"), [([40], [256]), ([48], [232]), ([], [176])])
def test_budgets_that_the_block_cannot_have_are_refused(lean, rich):
    text = report(wl.CompileError, Budgets(lean, rich), 1, torch.zeros(256, dtype=torch.int32))
    assert "the block has 64512 (168 for each of its 384 threads)" in text


def test_registers_that_nobody_gives_up():
    text = report(DeadlockError, Budgets([40], [232]), 0, torch.zeros(256, dtype=torch.int32))
    assert "for 64 more registers a thread" in text


@on_hopper
def test_a_budget_grows_or_shrinks_from_the_one_before(machine):
    kernel, out = Budgets([24, 40], [232, 200]), torch.zeros(256, dtype=torch.int32)
    source = kernel.compile(1, out, target=machine.target).source
    for change, count in ("dec", 24), ("inc", 40), ("inc", 232), ("dec", 200):
        assert f"setmaxnreg.{change}.sync.aligned.u32 {count}" in source
    machine.run(kernel, 1, out)
    assert out.tolist() == list(range(256))


@pytest.mark.parametrize("kept", [False, True])
def test_a_peek_may_come_before_the_wait_but_must_not_reach_a_result(kept):
    class Peeks(wl.Script):
        def __call__(self, x: wl.GlobalTensor):
            self.attrs.blocks, self.attrs.warps = 1, 1
            hint = self.peek(x[0].item_ptr())
            self.wait_for_previous_kernel()
            self.store_global(x, self.arange(4) + (hint if kept else 0), offsets=[0])

    x = torch.zeros(4, dtype=torch.int32)
    with wl.simulate("sm_90a"):
        if kept:
            with pytest.raises(wl.SimulationError, match="a value from `peek`"):
                Peeks()(x)
        else:
            Peeks()(x)
            assert x.tolist() == [0, 1, 2, 3]
