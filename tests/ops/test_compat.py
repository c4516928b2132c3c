"""`wl.compat`: other libraries' contracts."""

import importlib
import json
from pathlib import Path

import guards
import pytest
import torch
from library import assert_matches, assert_sound

import warploom as wl
from warploom.compiler.banks import bank_conflicts
from warploom.gemm.flatmm import flatmm_tile
from warploom.runtime.arguments import target_of

SHUFFLE = json.loads((Path(__file__).parents[1] / "data" / "isa" / "flatmm_shuffle.json").read_text())


def test_batched_takes_n_from_b(device):
    a, b = torch.randn(2, 3, 20, 40, device=device).half(), torch.randn(2, 3, 9, 40, device=device).half()
    result, out = wl.compat.gemm_batched_fp16(a, b), torch.empty(2, 3, 20, 9, device=device)
    assert result.dtype == torch.float32
    assert_matches(result, a.double() @ b.double().mT)
    assert torch.equal(guards.guarded(wl.compat.gemm_batched_fp16, a, b, out=out), result)


def test_batched_refuses_bad_arguments():
    a, b = torch.zeros(2, 5, 16).half(), torch.zeros(2, 7, 16).half()
    for arguments, error, message in [
        ((a.bfloat16(), b.bfloat16()), TypeError, "`a` must be torch.float16"),
        ((a, None), TypeError, "`b` must be a tensor"),
        ((a, b[0, 0]), ValueError, "`b` must have at least two axes"),
        ((a, b.mT), ValueError, r"`b` \[2, 16, 7\]: their last sizes must agree"),
        ((a, b, torch.zeros(2, 5, 5)), ValueError, r"`out` must have shape \[2, 5, 7\]"),
        ((a, b, torch.zeros(2, 5, 7).half()), TypeError, "`out` must be torch.float32"),
    ]:
        with wl.simulate(), pytest.raises(error, match=message):
            wl.compat.gemm_batched_fp16(*arguments)


def shuffled(w):
    n, k = w.shape
    return w.view(n // 16, 16, k // 16, 16).transpose(1, 2).reshape(n, k)


def test_the_shuffle_here_is_aiters():
    positions = torch.arange(SHUFFLE["N"] * SHUFFLE["K"]).view(SHUFFLE["N"], SHUFFLE["K"])
    assert shuffled(positions).flatten()[::16].tolist() == SHUFFLE["chunk_src"]


CPU = torch.device("cpu")


def flatmm_case(m, n, k, device=CPU):
    """The arguments and the result. Whole numbers and powers of two make it exact."""
    fp8 = (
        torch.float8_e4m3fnuz
        if target_of(torch.empty(0, device=device).device).name == "gfx942"
        else torch.float8_e4m3fn
    )
    x, w = (torch.randint(-3, 4, (rows, k)).float() for rows in (m, n))
    x_scale, w_scale = (2.0 ** torch.randint(-2, 2, (k // 128, rows)) for rows in (m, n // 128))
    expected = (x * x_scale.T.repeat_interleave(128, 1)) @ (w * torch.kron(w_scale, torch.ones(128, 128)).T).T
    arguments = x.to(fp8), shuffled(w).to(fp8), x_scale, w_scale, torch.full((m, n), torch.nan).half()
    return [tensor.to(device) for tensor in arguments], expected.half().to(device)


@pytest.mark.parametrize("shape", [(1, 256, 128), (20, 256, 256), (70, 256, 384), (0, 256, 128)])
def test_flatmm(device, shape):
    arguments, expected = flatmm_case(*shape, device)
    assert torch.equal(guards.guarded(wl.compat.flatmm_a8w8_blockscale, *arguments[:-1], out=arguments[-1]), expected)


@pytest.mark.parametrize(
    ("target", "m", "sms", "tile"),
    [
        ("gfx942", 1, 6, (16, 64)),
        ("gfx942", 20, 6, (32, 64)),
        ("gfx942", 40, 6, (64, 64)),
        ("gfx942", 70, 6, (64, 128)),
        ("gfx942", 70, 3, (128, 128)),
        *((target, 70, 2, (128, 256)) for target in ("gfx90a", "gfx942", "gfx950")),
    ],
)
def test_flatmm_is_one_kernel_with_the_largest_tile_that_fills_the_chip(target, m, sms, tile):
    with wl.simulate(target, sms=sms) as simulation:
        (xq, wq, *rest), expected = flatmm_case(m, 384, 256)
        assert torch.equal(wl.compat.flatmm_a8w8_blockscale(xq, wq.view(2, -1), *rest), expected)
    (built,) = simulation.launched
    assert flatmm_tile(m, 384, built.target) == tile
    assert_sound(built, {"gfx90a": "f16", "gfx942": "fp8_fp8", "gfx950": "f8f6f4"}[target])
    assert all(access.ways == 1 for access in bank_conflicts(built.kernel))


@pytest.mark.parametrize(
    ("position", "spoil", "error", "message"),
    [
        (0, lambda t: t.view(torch.float8_e4m3fn), TypeError, "`xq` must be torch.float8_e4m3fnuz"),
        (0, lambda t: t[:, :200], ValueError, "multiples of 128"),
        (1, lambda t: t[:128], ValueError, r"`wq` must have shape \[256, 384\], not \[128, 384\]"),
        (2, lambda t: t.T, ValueError, r"`x_scale` must have shape \[3, 5\], not \[5, 3\]"),
        (2, lambda t: t.T.contiguous().T, ValueError, "`x_scale` must be contiguous"),
        (3, lambda t: t.T, ValueError, r"`w_scale` must have shape \[3, 2\], not \[2, 3\]"),
        (4, lambda t: t.bfloat16(), TypeError, "`out` must be torch.float16"),
    ],
)
def test_flatmm_refuses_bad_arguments(position, spoil, error, message):
    with wl.simulate("gfx942") as simulation:
        arguments, _ = flatmm_case(5, 256, 384)
        arguments[position] = spoil(arguments[position])
        with pytest.raises(error, match=message):
            wl.compat.flatmm_a8w8_blockscale(*arguments)
    assert not simulation.launched


def test_it_is_a_module_that_can_be_imported():
    assert importlib.import_module("warploom.compat") is wl.compat
