"""The Hopper kernel's tilings, and the cost model that chooses among them."""

import random

import pytest
import torch
from library import assert_sound

import warploom as wl
from warploom.compiler.banks import bank_conflicts
from warploom.kernels.hopper import Operands
from warploom.ops.hopper import describe, hopper_product, ranked
from warploom.ops.hopper_tilings import tilings
from warploom.runtime.arguments import target_of
from warploom.runtime.modes import precompile

# Keywords of `problem`. Each asks something else of the kernel's registers or shared memory.
FORMS = {
    "plain": {},
    "epilogue": {"activation": "relu"},
    "transposed": {"transposed": True},
    "fp32": {"out_dtype": torch.float32},
    "odd output": {"n": 133},
}


def problem(device, n=136, activation=None, transposed=False, out_dtype=torch.float16):
    """Small whole numbers, whose products sum exactly in any order."""
    generator = torch.Generator().manual_seed(0)
    a, b, bias = (torch.randint(-2, 3, s, generator=generator).to(device).half() for s in [(264, 1032), (n, 1032), [n]])
    a, b = (x.T.contiguous().T if transposed else x for x in (a, b))
    expected = a.float() @ b.float().T
    expected = (expected + bias).relu() if activation else expected
    out = torch.empty_like(expected, dtype=out_dtype)
    return (a[None], b[None], bias if activation else None, out[None], activation), expected.to(out_dtype)


def check(arguments, expected, tiling):
    out = arguments[3].fill_(torch.nan)
    hopper_product(*arguments, target_of(out.device), tiling)
    assert torch.equal(out[0], expected), tiling


@pytest.mark.parametrize("form", FORMS)
def test_a_sample_of_tilings_on_a_small_chip(form):
    arguments, expected = problem("cpu", **FORMS[form])
    for tiling in random.Random(form).sample(tilings(describe(*arguments)), 2):
        with wl.simulate(sms=4) as simulation:
            check(arguments, expected, tiling)
        assert_sound(*simulation.launched, "HGMMA")


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS)
def test_every_tiling(form):
    arguments, expected = problem("cuda", **FORMS[form])
    with precompile():
        for tiling in tilings(describe(*arguments)):
            hopper_product(*arguments, target_of(expected.device), tiling)
    for tiling in tilings(describe(*arguments)):
        check(arguments, expected, tiling)


@pytest.mark.parametrize("m", [16, 777, 4096])
def test_no_bank_conflicts(m):
    x, w = torch.empty(m, 4096, dtype=torch.float16), torch.empty(28672, 4096, dtype=torch.float16)
    with wl.simulate(), precompile() as kernels:
        wl.linear(x, w)
    assert {access.ways for built in kernels for access in bank_conflicts(built.kernel)} == {1}


def test_few_rows_take_the_narrow_side_and_many_take_the_largest_tile():
    operands = Operands(wl.bfloat16, wl.bfloat16)
    decode, square = (ranked(operands, 1, m, 8192, 8192, 132)[0] for m in (3, 8192))
    assert decode.swap
    assert decode.tile_y <= 16
    assert square.tile_x * square.tile_y >= 128 * 256
