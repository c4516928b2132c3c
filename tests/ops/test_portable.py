"""The multistage kernel: every tiling, and operands of every kind of stride."""

import re

import pytest
import torch

import warploom as wl
from warploom.ops.portable import describe, portable_product, tilings
from warploom.pipeline import chiplet_order
from warploom.runtime.arguments import target_of


def integers(*shape, device, dtype=torch.float16):
    """Small whole numbers, whose products sum exactly in any order."""
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(sum(shape))).to(device, dtype)


def check(a, b, out, bias=None, tiling=None):
    portable_product(a, b, bias, out.fill_(torch.nan), None, target_of(out.device), tiling)
    expected = a.float() @ b.float().mT + (0 if bias is None else bias.float())
    assert torch.equal(out, expected.to(out.dtype)), tiling


@pytest.mark.parametrize("k", [264, 37])
def test_every_tiling(device, k):
    a, b, out = integers(1, 1, 70, k, device=device), integers(1, 1, 40, k, device=device), torch.empty(1, 1, 70, 40)
    out = out.to(device)
    for tiling in tilings(describe(a, b, None, out, None), 40, k, target_of(a.device)):
        check(a, b, out, tiling=tiling)


def test_broadcast_batches_and_transposed_operands(device):
    a = integers(2, 1, 72, 24, device=device, dtype=torch.bfloat16).mT.expand(2, 3, 24, 72)
    b = integers(1, 3, 72, 40, device=device, dtype=torch.bfloat16).mT.expand(2, 3, 40, 72)
    check(a, b, a.new_empty(2, 3, 40, 24).mT, bias=integers(40, device=device, dtype=torch.bfloat16))


def test_no_contiguous_axis_and_repeated_rows(device):
    a, b = integers(1, 2, 19, 50, device=device)[..., 1::2], integers(1, 2, 1, 25, device=device).expand(1, 2, 7, 25)
    check(a, b, a.new_empty(1, 2, 19, 14)[..., ::2])


def test_aligned_operands_with_an_odd_output(device):
    a, b = integers(1, 2, 33, 64, device=device), integers(1, 2, 37, 64, device=device)
    check(a, b, torch.empty(1, 2, 33, 37, device=device))


def test_an_empty_k_gives_the_bias(device):
    a, b = integers(1, 1, 5, 0, device=device), integers(1, 1, 8, 0, device=device)
    check(a, b, a.new_empty(1, 1, 5, 8), bias=integers(8, device=device))


@pytest.mark.gpu
def test_many_batches_and_offsets_past_32_bits():
    a, b = integers(1, 70_000, 8, 8, device="cuda:0"), integers(1, 70_000, 8, 8, device="cuda:0")
    check(a, b, torch.empty_like(a))
    far = a.new_empty((1 << 31) + 80)
    for start in 0, 1:
        apart = far.as_strided((1, 2, 8, 8), (0, 1 << 31, 8, 1), start).copy_(a[:, :2])
        check(apart, b[:, :2], a.new_empty(1, 2, 8, 8))
        check(a[:, :2], b[:, :2], apart)


def test_on_cdna_loads_pass_through_registers_and_blocks_follow_the_chiplets():
    x, w = integers(48, 128, device="cpu"), integers(160, 128, device="cpu")
    with wl.simulate("gfx942") as simulation:
        assert torch.equal(wl.linear(x, w), (x.float() @ w.float().T).half())
    (built,) = simulation.launched
    assert {"buffer_load_dwordx4", "ds_write_b128", "ds_read_b128"} <= set(built.build().listing.split())
    assert re.search(r"chiplet = block_x (% 8|& 7)", built.source)


@pytest.mark.parametrize("blocks", [1, 7, 8, 29])
def test_each_chiplet_gets_a_run_of_neighbouring_tiles(blocks):
    by_chiplet = sorted(range(blocks), key=lambda block: block % 8)
    assert [chiplet_order(block, blocks, 8) for block in by_chiplet] == list(range(blocks))
