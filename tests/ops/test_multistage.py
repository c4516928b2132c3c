"""The multistage kernels: every tiling, and operands of every kind of stride."""

import re

import guards
import pytest
import torch
from library import assert_sound

import warploom as wl
from warploom.gemm.loops.multistage import Multistage
from warploom.ops.api import prepare_linear
from warploom.ops.products import MATMUL
from warploom.pipeline import StreamK, chiplet_order


def integers(*shape, device, dtype=torch.float16):
    """Small whole numbers, whose products sum exactly in any order."""
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(sum(shape))).to(device, dtype)


def check(a, b, out, product=guards.matmul):
    assert torch.equal(product(a, b.mT, out=out.fill_(torch.nan)), (a.float() @ b.float().mT).to(out.dtype))


@pytest.mark.parametrize("k", [264, 37])
def test_every_plan(device, k):
    a, b = integers(2, 70, k, device=device), integers(2, 40, k, device=device)
    plans = guards.Plans(MATMUL, (a, b.mT), (None,), guards.aligned_rows(2, 70, 40, dtype=torch.float32, device=device))
    for plan in plans.ranked:
        assert issubclass(plan.loop, Multistage) and torch.equal(plans.run(plan), a.float() @ b.float().mT), plan


@pytest.mark.parametrize(("k", "width"), [(268, 8), (266, 4), (265, None)])
@pytest.mark.parametrize(("target", "instruction"), [("sm_80", "HMMA"), ("sm_90a", "HGMMA")])
def test_rows_are_copied_as_widely_as_their_alignment_allows(target, instruction, k, width):
    x, w = integers(70, k, device="cpu"), integers(44, k, device="cpu")
    with wl.simulate(target) as simulation:
        plans = guards.Plans.of_linear(x, w, x.new_empty(70, 44))
        out = plans.run(max(plans.ranked, key=lambda plan: plan.tiling.m * plan.tiling.n))
    assert torch.equal(out, (x.float() @ w.float().T).half())
    (built,) = simulation.launched
    assert set(re.findall(r"copy_async_(\d+)", built.source)) == ({str(width)} if width else set())
    assert_sound(built, instruction if width else None)


def test_a_stream_of_k_gives_each_block_its_own_steps(device):
    x, w = integers(2, 9, 1040, device=device), integers(2, 70, 1040, device=device)
    with wl.simulate(sms=7):
        plans = guards.Plans(MATMUL, (x, w.mT), (None,), x.new_empty(2, 9, 70))
        out = plans.run(next(plan for plan in plans.ranked if plan.schedule is StreamK))
    assert torch.equal(out, (x.float() @ w.float().mT).half())


@pytest.mark.parametrize("kind", [None, "int4", "fp8"])
@pytest.mark.parametrize("target", ["sm_80", "sm_89", "gfx942"])
def test_few_rows_by_a_narrow_layer_divide_k(target, kind):
    w = torch.ones(256, 16384, dtype=torch.float16)
    with wl.simulate(target):
        layer = prepare_linear(w[:8], wl.quantize(w, kind) if kind else w).layer
    assert layer.choice(8).schedule is StreamK


def test_broadcast_batches_and_transposed_operands(device):
    a = integers(2, 1, 72, 24, device=device, dtype=torch.bfloat16).mT.expand(2, 3, 24, 72)
    b = integers(1, 3, 72, 40, device=device, dtype=torch.bfloat16).mT.expand(2, 3, 40, 72)
    check(a, b, a.new_empty(2, 3, 40, 24).mT)


def test_no_contiguous_axis_and_repeated_rows(device):
    a, b = integers(1, 2, 19, 50, device=device)[..., 1::2], integers(1, 2, 1, 25, device=device).expand(1, 2, 7, 25)
    check(a, b, a.new_empty(1, 2, 19, 14)[..., ::2])


def test_aligned_operands_with_an_odd_output(device):
    a, b = integers(1, 2, 33, 64, device=device), integers(1, 2, 37, 64, device=device)
    check(a, b, torch.empty(1, 2, 33, 37, device=device))


def test_an_empty_k_gives_the_bias(device):
    x, w, bias = integers(3, 2, 0, device=device), integers(8, 0, device=device), integers(8, device=device)
    assert torch.equal(guards.linear(x, w, bias, out=x.new_empty(2, 3, 8).transpose(0, 1)), bias.expand(3, 2, 8))


@pytest.mark.gpu
def test_many_batches_and_offsets_past_32_bits():
    a, b = integers(1, 70_000, 8, 8, device="cuda:0"), integers(1, 70_000, 8, 8, device="cuda:0")
    check(a, b, torch.empty_like(a))
    far = a.new_empty((1 << 31) + 80)
    for start in 0, 1:
        apart = far.as_strided((1, 2, 8, 8), (0, 1 << 31, 8, 1), start).copy_(a[:, :2])
        check(apart, b[:, :2], a.new_empty(1, 2, 8, 8), wl.matmul)
        check(a[:, :2], b[:, :2], apart, wl.matmul)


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
