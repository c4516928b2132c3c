"""Loops and branches. Most cases are plain functions, so that Python itself gives the expected answer."""

import pytest
import torch
from machines import Machine, on_both

import warploom as wl
from warploom import float32, int32


def test_values_carried_round_a_loop(machine):
    def kernel(self, trips: int32, out: ~float32):
        self.begin()
        n, d, r = 1.0, 12.0, 12.0
        for _ in range(trips):
            r = n / d
        p, q = 0, 1
        for _ in range(10):
            p, q = q, p + q
        self.record(out, r, p, q)

    for trips in range(4):
        out = machine.result(kernel, trips, shape=3, dtype=torch.float32)
        assert torch.equal(out, torch.tensor([1 / 12 if trips else 12, 55, 89]))


def ranges(n):
    digits = []
    for bounds in [(n,), (2, n), (n, -3, -2), (-5, n, 3), (n, 0, n - 10), (5, 5)]:
        total = 0
        for i in range(*bounds):
            total = total * 3 + i // 2
        digits.append(total)
    return digits


def jumps(n):
    total, steps = 0, 0
    for i in range(20):
        if i % 3 == 0:
            continue
        if i > n:
            break
        for j in range(i):
            if j == 2:
                break
            total += i
    while True:
        steps += 1
        if n <= 1:
            break
        n = 3 * n + 1 if n % 2 else n // 2
    return [total, steps]


def branches(n):
    if n < 0:
        sign, size = -1, -n
    elif n == 0:
        sign, size = 0, 0
    else:
        sign, size = 1, n
    return [sign, size]


def snapshots(n):
    x, before, pair = 1, 0, (0, 1)
    for _ in range(n):
        before = x
        x += 2
        pair = pair[1], pair[0] + before
    return [x, before, *pair]


def unrolled(n):
    total = n
    for position, weight in enumerate([3, 5, 7, 11]):
        if position == 1:
            continue
        if weight > 7:
            break
        if n > position:
            total += weight
    return [total]


def evens(n):
    yield -1
    for i in range(n):
        if i % 2 == 0:
            yield i


def generators(n):
    total = 0
    for item in evens(n):
        total = total * 2 + item
    return [total]


def choices(n):
    low, high = (n, 4) if n < 4 else (4, n)
    return [low, high, 12 // n if n else -1]


def bounds_are_read_once(n):
    total, stop = 0, n
    for i in range(stop):
        stop -= 1
        i *= 2
        total += i + stop
    return [total, stop]


def lists(n):
    items = [n]
    alias = items
    items += [n - 1]
    return [len(alias), any(alias), all(item > 0 for item in alias)]


@on_both
@pytest.mark.parametrize(
    "function", [ranges, jumps, snapshots, unrolled, generators, choices, bounds_are_read_once, lists]
)
def test_control_flow_is_pythons(machine, function):
    def kernel(self, n: int32, out: ~int32):
        self.begin()
        self.record(out, *function(n))

    for n in 0, 1, 7:
        assert machine.result(kernel, n, shape=len(function(n))).tolist() == function(n)


def test_a_constant_condition_keeps_one_branch():
    def kernel(self, n: int, out: ~int32):
        self.begin()
        self.record(out, *branches(n))
        if n > 100:
            self.never_defined()

    for n in -4, 0, 3:
        assert Machine("sm_80").result(kernel, n, shape=2).tolist() == branches(n)


@on_both
def test_unrolling_is_a_hint_and_static_range_a_promise(machine):
    def kernel(self, n: int32, out: ~int32):
        self.begin()
        hinted, whole, constant = 0, 0, 0
        for i in self.range(1, n, step=2, unroll=4):
            hinted += i
        for i in self.range(5, unroll="all"):
            whole += i
        for i in self.static_range(3):
            constant += [10, 20, n][i]
        self.record(out, hinted, whole, constant)

    assert machine.result(kernel, 14, shape=3).tolist() == [49, 10, 44]


@on_both
def test_blocks_know_their_place_and_may_return_early(machine):
    def kernel(self, n: int32, out: ~int32):
        self.begin(blocks=[n, 2, wl.cdiv(n, 2)])
        x, y, z = self.blockIdx
        if x == 1:
            return
        self.record(out + (z * self.gridDim.y + y) * self.gridDim.x + x, 100 * z + 10 * y + x + 1)

    expected = [[[0 if x == 1 else 100 * z + 10 * y + x + 1 for x in range(3)] for y in range(2)] for z in range(2)]
    assert machine.result(kernel, 3, shape=[2, 2, 3]).tolist() == expected


def test_a_run_time_assertion_is_checked_by_the_simulator():
    def kernel(self, n: int32, out: ~int32):
        self.begin()
        assert n < 4, "n is {too} large"

    Machine("sm_80").result(kernel, 3, shape=1)
    with pytest.raises(wl.SimulationError, match=r"(?s)n is \{too\} large.*assert n < 4"):
        Machine("sm_80").result(kernel, 4, shape=1)


def test_a_long_unrolled_chain_of_scalars():
    def chain(x):
        for i in tuple(range(1000)):
            x = (x * x + x + i) % 1009
        return x

    def kernel(self, n: int32, out: ~int32):
        self.begin(warps=1)
        self.record(out, chain(n))

    assert Machine("sm_80").result(kernel, 3, shape=1).item() == chain(3)
