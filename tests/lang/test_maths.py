"""The functions of real numbers against float64, over every range of float32 and at its edges."""

import math

import pytest
import torch
from machines import Machine, also_on_host

import warploom as wl
from warploom import bfloat16, float32, float64, int32

ULP = 2.0**-23
TINY = torch.finfo(torch.float32).tiny
EDGES = [0.0, 1e-45, 1e-39, TINY, 0.5, 0.6, 1.0, 2.0, 3.0, 4.0, math.pi, math.pi / 2, 127.9, 128.0, 3e38, math.inf]
EDGES = torch.tensor([*EDGES, *(-edge for edge in EDGES), math.nan])
SIZE, BLOCK = 1 << 13, 512


def samples(seed):
    """The edges, then any bits, then the ranges where these functions bend."""
    generator = torch.Generator().manual_seed(seed)
    anything = torch.randint(-(2**31), 2**31, [SIZE // 4], generator=generator, dtype=torch.int32).view(torch.float32)
    ordinary = [torch.randn(SIZE // 4, generator=generator) * scale for scale in (1, 4, 40)]
    return torch.cat([EDGES, anything, *ordinary])[:SIZE]


def computed(formulas):
    def kernel(self, x_ptr: ~float32, y_ptr: ~float32, out: ~float32):
        self.begin(blocks=SIZE // BLOCK)
        at = self.blockIdx.x * BLOCK
        for slot, result in enumerate(formulas(self, self.read(x_ptr + at, BLOCK), self.read(y_ptr + at, BLOCK))):
            self.write(out + slot * SIZE + at, result)

    return kernel


def assert_near(name, x, found, exact, relative, absolute=1e-44):
    rounded = exact.float()
    near = (found - exact).abs() <= relative * exact.abs() + absolute
    same = (found == rounded) | (found.isnan() & exact.isnan())
    wrong = ~(same | (near & exact.isfinite()))
    assert not wrong.any(), f"{name}({x[wrong][:4]}) is {found[wrong][:4]}, not {exact[wrong][:4]}"


@also_on_host
def test_accurate_functions_are_within_four_units_in_the_last_place(machine):
    names = ["exp", "exp2", "log", "log2", "tanh", "erf", "sin", "cos", "sqrt", "rsqrt", "reciprocal", "sigmoid"]

    def formulas(self, x, y):
        return [*(getattr(self, name)(x) for name in names), self.pow(x, y), abs(x) ** y]

    x, y = samples(0), samples(1).flip(0)
    pairs = torch.cartesian_prod(EDGES, EDGES)
    x[-len(pairs) :], y[-len(pairs) :] = pairs.T
    *results, power, of_size = machine.result(computed(formulas), x, y, shape=[len(names) + 2, SIZE], dtype=x.dtype)
    for name, found in zip(names, results):
        exact = getattr(torch, name)(x.double())
        assert_near(name, x, found, exact, 4 * ULP, TINY if name == "sigmoid" else 1e-44)
        if name in ("tanh", "erf", "sin"):
            assert torch.equal(found[x == 0].signbit(), x[x == 0].signbit())
    assert_near("pow", torch.stack([x, y], 1), power, x.double() ** y.double(), 4 * ULP)
    assert_near("**", torch.stack([x, y], 1), of_size, x.double().abs() ** y.double(), 4 * ULP)


def flushed(x):
    return torch.where(x.abs() < TINY, x * 0, x)


@also_on_host
def test_approximations_keep_their_stated_bounds(machine):
    x = samples(2)
    if machine.name == "host":  # a CPU keeps subnormals
        x = torch.where((x.abs() > 80) & x.isfinite(), 1, flushed(x))
    wide = flushed(x).double()
    turns = 2.0**-20 + 1.5 * ULP * wide.abs()  # x becomes turns by a truncating product with a rounded 1 / 2π
    cases = {  # the exact value, and the relative and the absolute error
        "exp2": (wide.exp2(), 2 * ULP, 0),
        "exp": (wide.exp(), (2 + wide.abs().clip(max=100)) * ULP, 0),
        "log2": (wide.log2(), 2 * ULP, 2 * ULP),
        "rcp": (1 / wide, ULP, 0),
        "rsqrt": (wide.rsqrt(), 2 * ULP, 0),
        "tanh": (x.double().tanh(), 2.0**-11, 2 * ULP * (machine.target.vendor == "amd")),
        "sin": (wide.sin(), 0, turns),
        "cos": (wide.cos(), 0, turns),
    }

    def formulas(self, x, y):
        return [getattr(self.approx, name)(x) for name in cases]

    results = machine.result(computed(formulas), x, x, shape=[len(cases), SIZE], dtype=x.dtype)
    for (name, (exact, *errors)), found in zip(cases.items(), results):
        assert_near(name, x, found, exact if name == "tanh" else flushed(exact), *errors)


def test_narrow_floats_are_rounded_once_and_integers_become_float32():
    def kernel(self, n: int32, x_ptr: ~bfloat16, out: ~float32):
        self.begin()
        x = self.read(x_ptr, 64)
        results = [self.sigmoid(x), self.approx.exp(x), self.tanh(x), self.sigmoid(self.arange(64)), 1.5 ** (x * 0 + n)]
        assert [result.dtype for result in results] == [bfloat16, bfloat16, bfloat16, float32, bfloat16]
        for slot, result in enumerate([*results, x.to(float32) * math.log(n, 5)]):
            self.write(out, result, slot)

    x = torch.linspace(-4, 4, 64).bfloat16()
    expected = [x.sigmoid(), x.exp(), x.tanh(), torch.arange(64).sigmoid(), x * 0 + 1.5**3, x.float() * math.log(3, 5)]
    out = Machine("sm_90a").result(kernel, 3, x, shape=[6, 64], dtype=torch.float32)
    torch.testing.assert_close(out, torch.stack([each.float() for each in expected]))


def test_float64_has_no_approximations():
    def kernel(self, x: float64):
        self.begin()
        self.approx.exp(x)

    with pytest.raises(wl.CompileError, match="approximations are of float32"):
        Machine("sm_80").run(kernel, 1.0)
