"""8-bit products that quantise a few rows themselves. They must equal the quantiser followed by the same tiling."""

from dataclasses import replace

import pytest
import torch
from guards import Plans, aligned_rows
from library import assert_sound

import warploom as wl
from warploom.gemm.loops.promoted import Promoted
from warploom.gemm.loops.quantizing import Quantizing
from warploom.runtime.modes import precompile

KINDS = ["fp8", "fp8_rowwise", "int8_rowwise"]


def operands(kind, m, n, k, device, form="plain"):
    """Rows of very different sizes, and a block of zeros."""
    torch.manual_seed(0)
    x = (torch.randn(m, k + 8) * torch.logspace(-2, 2, m)[:, None]).to(device, torch.bfloat16)
    x[0, :200] = 0
    weight = wl.quantize(torch.randn(n, k) / 32, kind)
    if form == "plain":
        return x[:, 8:].contiguous(), weight.to(device), None
    weight = weight if kind == "fp8" else replace(weight, input_scale=torch.tensor([0.3]))
    return x.half()[:, 8:], weight.to(device), torch.randn(n).half().to(device)


def compared(kind, m, k, device, form):
    x, weight, bias = operands(kind, m, 136, k, device, form)
    out = aligned_rows(m, 136, dtype=x.dtype, device=device)
    plans = Plans.of_linear(x, weight, out, bias, None if bias is None else "silu")

    def check(plan):
        expected = plans.run(plan._replace(loop=Promoted)).clone()
        assert torch.equal(plans.run(plan), expected), plan

    return [plan for plan in plans.ranked if plan.loop is Quantizing], check


@pytest.mark.parametrize(
    ("kind", "m", "splits", "form"),
    [
        ("fp8", 13, 1, "plain"),
        ("fp8", 3, 2, "strided"),
        ("fp8_rowwise", 3, 2, "plain"),
        ("int8_rowwise", 2, 1, "strided"),
    ],
)
def test_a_sample_of_plans_on_a_small_hopper(kind, m, splits, form):
    with wl.simulate(sms=2) as simulation:
        plans, check = compared(kind, m, 2320, "cpu", form)
        check(next(plan for plan in plans if plan.tiling.splits == splits))
    assert_sound(simulation.launched[-1], "[QI]GMMA")


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["plain", "strided"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_plan(kind, form):
    plans, check = compared(kind, 7, 4096 + 144, "cuda", form)
    assert plans
    for plan in plans:
        check(plan)


@pytest.mark.parametrize("kind", KINDS)
def test_a_token_takes_one_launch_and_many_take_two(kind):
    x, weight, _ = operands(kind, 200, 2048, 1024, "cpu")
    calls = [
        lambda x: wl.linear(x, weight),
        lambda x: wl.gated_linear(x, weight),
        lambda x: wl.linear(x, weight, residual=x.new_empty(len(x), 2048)),
    ]
    for call, rows, launches in *((call, 1, 1) for call in calls), (calls[0], 200, 2):
        with wl.simulate(), precompile() as launched:
            call(x[:rows])
        assert len(launched) == launches and not any(built.spill_bytes for built in launched)
