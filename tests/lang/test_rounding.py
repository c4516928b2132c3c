"""Where a float is rounded: constants beside narrow values, and products beside sums."""

import math

import numpy as np
import pytest
import torch
from machines import Machine, also_on_host, on_both, script
from numpy_script import fma

from warploom import bfloat16, float8_e4m3fn, float16, float32, float64, int32
from warploom.codegen.toolchain import disassemble
from warploom.ir import operators as op


@pytest.mark.parametrize(
    ("dtype", "number", "expected"),
    [
        (float16, 65504, float16),
        (float16, 65536, float32),
        (float16, -1e6, float32),
        (float16, 1e-5, float16),
        (float16, 1e-8, float32),
        (float16, -math.inf, float16),
        (float16, math.nan, float16),
        (float16, 1e300, float64),
        (bfloat16, 1e30, bfloat16),
        (float32, -3.4028235e38, float32),
        (float32, 1e-50, float64),
        (float8_e4m3fn, 0.3, float8_e4m3fn),
        (float8_e4m3fn, 500, float32),
        (float8_e4m3fn, math.inf, float32),
        (int32, 1e300, float64),
    ],
    ids=str,
)
def test_a_constant_that_does_not_fit_widens(dtype, number, expected):
    def kernel(self, out: ~float64):
        self.begin()
        x = self.arange(2).to(dtype)
        chosen = self.where(x > 0, x, number)
        assert chosen.dtype is expected
        self.write(out, chosen)

    out = Machine("sm_90a").result(kernel, shape=[2], dtype=torch.float64)
    np.testing.assert_equal(out.tolist(), [float(expected.numpy(number)), 1])


@on_both
def test_arithmetic_with_large_constants(machine):
    def kernel(self, out: ~float64):
        self.begin()
        x = self.arange(4).to(float16)
        for slot, result in enumerate([x * 65536, (x + 1024) / 131072, self.where(x > 1, 0.1, 1e300)]):
            self.write(out, result, slot)

    expected = [[i * 65536 for i in range(4)], [(i + 1024) / 131072 for i in range(4)], [1e300, 1e300, 0.1, 0.1]]
    assert machine.result(kernel, shape=[3, 4], dtype=torch.float64).tolist() == expected


def test_what_a_constant_widened_is_rounded_back_where_its_own_type_is_needed():
    def kernel(self, steps: int32, out: ~float16):
        self.begin(warps=1)
        x = self.arange(16).to(float16).broadcast_to(16, 16)
        for _ in range(steps):
            x = x * 65536 / 32768
        masked = self.where(x < 30, x, -1e9).transpose()
        sums = self.dot(self.exp(masked - masked), x, self.register_tensor(dtype=float32, shape=[16, 16], init=0))
        view = self.global_view(out, shape=[2, 16])
        self.store_global(view, self.max(masked, dim=1) + 1, offsets=[0, 0])
        self.store_global(view, sums[0].to(float16), offsets=[1, 0])

    found = Machine("sm_80").result(kernel, 1, shape=[2, 16], dtype=torch.float16).tolist()
    assert found == [[*range(1, 30, 2), -math.inf], [32 * i for i in range(16)]]


def test_the_two_zeros_are_different_constants():
    def kernel(self, x: float32, out: ~int32):
        self.begin()
        self.record(out, (self.view(x * 0.0, dtype=int32) >> 31) - (self.view(x * -0.0, dtype=int32) >> 31))

    assert Machine("sm_80").result(kernel, 1.0, shape=[1]).item() == 1


def operands(dtype, count=256):
    """Half of the products are ties, which a tiny addend must break."""
    rng, bits = np.random.default_rng(0), round(-math.log2(np.finfo(dtype.numpy).eps))
    a, b, c = rng.normal(size=(3, count))
    a[::2], b[::2] = 1 + 2.0**-bits * rng.choice([1, 3, 5], count // 2), 1.5
    a[::2], c[::2] = a[::2] * 256, np.sign(c[::2]) * np.finfo(dtype.numpy).smallest_subnormal
    return [side.astype(dtype.numpy) for side in (a, b, c)]


@also_on_host
@pytest.mark.parametrize("dtype", [float32, float64], ids=str)
def test_a_product_is_fused_only_with_the_sum_that_it_is_written_in(machine, dtype):
    def kernel(self, x_ptr: ~dtype, out: ~dtype):
        self.begin()
        a, b, c = (self.read(x_ptr + 256 * at, 256) for at in range(3))
        total, named, shared = c, a * b, [a * b]
        total += a * b
        results = [a * b + c, c - a * b, a * b - self.read(x_ptr + 512, 256), a * b + c * a, total]
        for slot, result in enumerate([*results, named + c, shared[0] - shared[0]]):
            self.write(out, result, slot)

    a, b, c = operands(dtype)
    x, fused = torch.tensor(np.stack([a, b, c])), fma(a, b, c)
    expected = [fused, fma(-a, b, c), fma(a, b, -c), fma(a, b, c * a), fused, a * b + c, a - a]
    assert (fused != a * b + c).sum() > 64
    np.testing.assert_array_equal(machine.result(kernel, x, shape=[7, 256], dtype=x.dtype), expected)


@on_both
@pytest.mark.parametrize("size", [64, 256], ids=["single", "paired"])
def test_an_fma_of_float16_is_rounded_once(machine, size):
    def kernel(self, x_ptr: ~float16, out: ~float16):
        self.begin()
        self.write(out, self.fma(*(self.read(x_ptr + size * at, size) for at in range(3))))

    x = np.stack(operands(float16, size))
    np.testing.assert_array_equal(machine.result(kernel, torch.tensor(x), shape=size, dtype=torch.half), fma(*x))


@pytest.mark.parametrize("dtype", [float16, float32, float64], ids=str)
def test_the_special_cases_of_an_fma(dtype):
    most, inf, nan = dtype.limits[1], math.inf, math.nan
    cases = [
        (most, 2, -most, most),
        (most, 2, most, inf),
        (most, 2, -inf, -inf),
        (inf, 0, 1, nan),
        (-0.0, 1, -0.0, -0.0),
    ]
    *inputs, expected = np.array(cases, dtype.numpy).T
    with np.errstate(all="ignore"):
        assert repr(op.compute(op.FMA, dtype, *inputs).tolist()) == repr(expected.tolist())


def test_a_product_is_not_moved_past_a_write_to_its_factor():
    def kernel(self, out: ~float32):
        self.begin()
        x = self.arange(4).to(float32)
        self.write(out, x * 3 + self.add(x, 1, out=x))

    assert Machine("sm_80").result(kernel, shape=[4], dtype=torch.float32).tolist() == [1, 5, 9, 13]


@pytest.mark.parametrize(("target", "fma"), [("sm_90a", "FFMA"), ("gfx942", "v_fma")])
@pytest.mark.parametrize("inline", [False, True])
def test_the_vendor_compiler_fuses_nothing_more(target, fma, inline):
    def kernel(self, scale: float32, out: ~float32):
        self.begin(1)
        x = self.read(out, 32)
        product = x * x
        self.write(out, (x * x if inline else product) + (scale * scale + scale / 4))

    built = script(kernel).compile(1.0, torch.zeros(32), target=target)
    assert disassemble(built.build(), built.target).count(fma) == inline
