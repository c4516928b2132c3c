"""Arithmetic means what it means in Python, on constants, on run-time scalars and on tile elements."""

import math

import pytest
import torch
from machines import Machine, also_on_host, on_both

import warploom as wl
from warploom import boolean, float16, float32, float64, int8, int32, int64, uint32

PAIRS = [(-7, 2), (7, -2), (-8, 2), (-36, 5), (-9, -4), (36, 5)]


def divisions(x, y):
    return [x // y, x % y, wl.cdiv(x, y)]


def test_division_of_constants_rounds_down():
    assert [divisions(*pair)[:2] for pair in PAIRS[:3]] == [[-4, 1], [-4, -1], [-4, 0]]
    assert wl.cdiv(-36, 5) == -7


@also_on_host
def test_division_rounds_down_in_every_form(machine):
    def kernel(self, zero: int32, pairs: ~int32, out: ~int32):
        self.begin()
        forms = [(x + a, y + b) for a in (0, zero) for b in (0, zero) for x, y in PAIRS]
        self.record(out, *[value for x, y in forms for value in divisions(x, y)])
        tile = self.read(pairs, len(PAIRS), 2)
        results = self.register_tensor(dtype=int32, shape=[len(PAIRS), 3], init=0)
        for column, value in enumerate(divisions(tile[:, 0], tile[:, 1])):
            results[:, column] = value
        self.write(out, results, 4)

    out = machine.result(kernel, 0, torch.tensor(PAIRS, dtype=torch.int32), shape=[5, len(PAIRS), 3])
    assert out.tolist() == [[divisions(*pair) for pair in PAIRS]] * 5


def integer_forms(a, b):
    return [
        *(a + b * 3 - 1, -a, +a, abs(a), a**3, *divmod(a, b), *divmod(100, b), a >> 1, b << 4, 1 << b),
        *(a & b, a | b, a ^ b, ~a, min(a, b, 0), max([a, b]), sum([a, b, a]), a if a > b else b, a and b, a or b),
        *(not a, a < b <= 3, a == b, a != b, (a < b) + (a < 0), 5 ^ (a < b), int(a / b), bool(a), a in (1, -7)),
        a not in (1, -7),
    ]


@on_both
def test_integer_operators(machine):
    def kernel(self, a: int32, b: int32, out: ~int32):
        self.begin()
        self.record(out, *integer_forms(a, b))

    for a, b in (-7, 3), (0, 5), (9, 2):
        assert machine.result(kernel, a, b, shape=32).tolist() == integer_forms(a, b)


def real_forms(x, n):
    return [x / 4, n / 2, x // 2, x % 2, x % -2, -x, abs(x), x * n, min(x, n), float(n), int(x), x**2, round(x)]


@on_both
def test_real_operators(machine):
    def kernel(self, x: float32, n: int32, out: ~float32):
        self.begin()
        self.record(out, *real_forms(x, n))

    for x in -7.5, 2.5:
        assert machine.result(kernel, x, 7, shape=13, dtype=torch.float32).tolist() == real_forms(x, 7)


def transcendentals(x):
    return [math.exp(x), math.exp2(x), math.log(x), math.sqrt(x)]


@on_both
def test_math_takes_run_time_values(machine):
    def kernel(self, x: float32, n: int32, out: ~float32):
        self.begin()
        self.record(out, *transcendentals(x), *transcendentals(n))

    out = machine.result(kernel, 2.5, 3, shape=8, dtype=torch.float32)
    assert out.tolist() == pytest.approx(transcendentals(2.5) + transcendentals(3))


@on_both
def test_every_kind_of_scalar_argument(machine):
    def kernel(self, a: int8, b: int64, c: uint32, d: float16, e: float64, f: boolean, out: ~float64):
        self.begin()
        self.record(out, a, int(b) + 1, c, d, float(e) * 0.1, f, c > -1, a < c - 9, a + (1 << 40))

    values = [-3, 1 << 45, (1 << 32) - 1, 0.5, 0.3, True]
    expected = [-3, (1 << 45) + 1, (1 << 32) - 1, 0.5, 0.3 * 0.1, 1, 1, 1, (1 << 40) - 3]
    assert machine.result(kernel, *values, shape=9, dtype=torch.float64).tolist() == expected


@on_both
def test_a_declared_variable_keeps_its_type(machine):
    def kernel(self, n: int32, out: ~int64):
        self.begin()
        wide: int64 = 1
        narrow: int8 = 0
        phase = 0
        for step in range(n):
            wide *= 1000
            narrow += 100
            phase ^= step == 1
        self.record(out, wide, narrow, phase, *self.fast_divmod(47, n))

    assert machine.result(kernel, 4, shape=5, dtype=torch.int64).tolist() == [10**12, 400 - 512, 1, 11, 3]


def test_an_assumption_is_checked_at_each_launch():
    def kernel(self, n: int32, out: ~int32):
        self.begin()
        self.assume(n % 8 == 0 and n > 0)
        self.static_assert(self.num_threads == 64)
        self.record(out, n % 4)

    machine = Machine("sm_80")
    assert machine.result(kernel, 16, shape=1).item() == 0
    for broken in 12, 0:
        with pytest.raises(ValueError, match=rf"(?s)`n` is {broken}, which breaks.*self.assume\(n % 8"):
            machine.result(kernel, broken, shape=1)
