"""`wl.linear` with MXFP4, NVFP4 and 8-bit weights: the same tests on every target."""

import random
from dataclasses import replace

import guards
import pytest
import torch
from library import assert_matches, assert_sound

import warploom as wl
from warploom.quant.fp4 import Mxfp4Weight, Nvfp4Weight
from warploom.quant.int4 import Int4Codes
from warploom.quant.rows import PackedRowsWeight, RowwiseWeight
from warploom.targets import MAIN_TARGETS

HALF, BRAIN, E4M3 = torch.float16, torch.bfloat16, torch.float8_e4m3fn
PACKED = ["int8", "mxfp4", "nvfp4", "fp8_weight_only", "int8_weight_only"]
ROWWISE = ["fp8_rowwise", "int8_rowwise"]

on_each_vendor = pytest.mark.parametrize(
    "device", ["sm_90a", "gfx942", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


def integers(*shape, dtype=BRAIN):
    return torch.randint(-2, 3, shape).to(dtype)


def powers(*shape):
    return 2.0 ** torch.randint(-1, 2, shape)


def whole(kind, n, k):
    """A random weight whose products with small whole numbers are exact, however they are summed."""
    if kind == "int8":
        codes, zeros = (torch.randint(256, (n, columns), dtype=torch.uint8) for columns in (k, wl.cdiv(k, 64)))
        return Int4Codes(codes, powers(*zeros.shape).half(), zeros, 64, bits=8).pack()
    codes = torch.randint(16, (n, k), dtype=torch.uint8)
    if kind == "mxfp4":
        return Mxfp4Weight.of(codes, torch.randint(125, 130, (n, wl.cdiv(k, 32)), dtype=torch.uint8))
    if kind == "nvfp4":
        return Nvfp4Weight.of(codes, torch.randint(-7, 8, (n, wl.cdiv(k, 16))).float(), powers(n), divides=True)
    values = integers(n, k).to(E4M3) if "fp8" in kind else torch.randint(-128, 128, (n, k), dtype=torch.int8)
    weight = RowwiseWeight(values, powers(n), torch.tensor([0.5]) if kind in ROWWISE else None, (n, k))
    return weight if kind in ROWWISE else PackedRowsWeight.of(weight)


def check(x, weight, device):
    out = guards.linear(x.to(device), weight.to(device), out_dtype=torch.float32)
    assert torch.equal(out.cpu(), (x.double() @ weight.dequantize(torch.float64).T).float())


@pytest.mark.parametrize("kind", PACKED + ROWWISE)
@pytest.mark.parametrize("device", [*MAIN_TARGETS, pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_any_sizes(device, kind):
    check(integers(3, 200, dtype=HALF), whole(kind, 40, 200), device)
    check(integers(70, 256), whole(kind, 133, 256), device)


def every_code(kind):
    """Each code that has a value, beside each of NVFP4's scales, or beside the extremes of zero points."""
    if kind in ("mxfp4", "nvfp4"):
        codes = (torch.arange(128) + torch.arange(127)[:, None]).to(torch.uint8) % 16
        if kind == "mxfp4":
            return Mxfp4Weight.of(codes, (torch.arange(127)[:, None] + 10 + 5 * torch.arange(4)).to(torch.uint8))
        scales = (torch.arange(127)[:, None] + 31 * torch.arange(8)) % 127
        return Nvfp4Weight.of(codes, scales.to(torch.uint8).view(E4M3), torch.ones(1), divides=False)
    codes = (torch.arange(128) + 15 * torch.arange(18)[:, None]).to(torch.uint8)
    if kind == "int8":
        zeros = torch.tensor([0, 255, 128], dtype=torch.uint8).repeat(6)[:, None]
        return Int4Codes(codes, torch.ones(18, 1), zeros, 128, bits=8).pack()
    values = codes.masked_fill(codes | 0x80 == 0xFF, 0).view(E4M3) if "fp8" in kind else codes.view(torch.int8)
    return PackedRowsWeight.of(RowwiseWeight(values, torch.ones(18), None, (18, 128)))


@on_each_vendor
@pytest.mark.parametrize("dtype", [HALF, BRAIN])
@pytest.mark.parametrize("kind", PACKED)
def test_every_code_times_the_identity(device, kind, dtype):
    check(torch.eye(128, dtype=dtype), every_code(kind), device)


@on_each_vendor
@pytest.mark.parametrize("dtype", [HALF, BRAIN])
def test_the_smallest_and_largest_powers_of_two(device, dtype):
    exponents = torch.tensor([0, 127, 134, 254], dtype=torch.uint8)[:, None].expand(4, 4)
    weight = Mxfp4Weight.of(torch.full((4, 128), 2, dtype=torch.uint8), exponents)
    assert weight.dequantize()[:, 0].tolist() == [2.0**-127, 1, 128, 2.0**127]
    check(torch.eye(128, dtype=dtype)[:3], weight, device)


@on_each_vendor
def test_joined_layers_keep_their_own_scales_for_the_tensor(device):
    ones = torch.full((128, 128), 2, dtype=torch.uint8), torch.ones(128, 8)
    model = torch.nn.Module()
    for name, scale in ("gate_proj", 2.0**-4), ("up_proj", 2.0**-7):
        model.add_module(name, wl.nn.Linear(Nvfp4Weight.of(*ones, torch.tensor([scale]), divides=False).to(device)))
    x = torch.ones(1, 128, dtype=BRAIN, device=device)
    assert wl.nn.join_layers(model).up_proj.joined
    assert model.gate_proj(x).eq(8).all() and model.up_proj(x).eq(1).all()


@on_each_vendor
@pytest.mark.parametrize("kind", ROWWISE)
def test_activations_are_quantised_per_token(device, kind):
    x, weight, bias = (
        torch.randn(5, 336).half() * 10.0 ** torch.arange(-2, 3)[:, None],
        whole(kind, 24, 336),
        powers(24),
    )
    x, weight = x.half().index_fill(0, torch.tensor(2), 0), replace(weight, input_scale=None)
    scales = (x.float().abs().amax(1, keepdim=True) / (448 if "fp8" in kind else 127)).clamp(min=2.0**-126)
    codes = (x * (1 / scales)).to(E4M3) if "fp8" in kind else (x * (1 / scales)).round()
    expected = (codes.double() * scales @ weight.dequantize(torch.float64).T + bias).relu()
    out = guards.linear(x.to(device), weight.to(device), bias.to(device), activation="relu", out_dtype=BRAIN)
    for row in range(5):
        assert torch.allclose(out[row].cpu().double(), expected[row], rtol=2**-8, atol=1e-3 * expected[row].max())


@on_each_vendor
def test_a_static_scale_rounds_ties_to_even_and_saturates_and_a_nan_spoils_only_its_row(device):
    x = torch.zeros(2, 128, dtype=HALF)
    x[0, :7], x[1, 100] = torch.tensor([0.5, 1.5, 2.5, -0.5, -3.5, 300, -300]), torch.nan
    weight = RowwiseWeight(torch.eye(7, 128, dtype=torch.int8), torch.ones(7), torch.ones(1), (7, 128))
    out = guards.linear(x.to(device), weight.to(device))
    assert out[0].tolist() == [0, 2, 2, 0, -4, 127, -128] and out[1].isnan().all()


@on_each_vendor
def test_int8_sums_beyond_sixteen_and_twenty_four_bits(device):
    x, signs = torch.ones(2, 4096, dtype=HALF, device=device), torch.tensor([1.0, -1.0]).repeat(8)
    weight = wl.quantize((signs / 8)[:, None].expand(16, 4096), "int8_rowwise")
    assert guards.linear(x, weight.to(device)).cpu().eq(512 * signs).all()
    lowest = replace(weight, values=torch.full_like(weight.values, -128), scales=torch.full((16,), 2.0**-7))
    assert guards.linear(x, lowest.to(device)).eq(-4096).all()


def test_a_sum_that_could_pass_int32_is_refused():
    with wl.simulate(), pytest.raises(wl.Error, match=r"K is 135168.*allows 131071"):
        wl.linear(torch.ones(2, 135168, dtype=HALF), wl.quantize(torch.ones(16, 135168), "int8_rowwise"))


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "k"), [("int8_rowwise", 131056), ("fp8_rowwise", 135168)])
def test_very_long_rows(kind, k):
    x, weight = torch.ones(2, k, dtype=HALF, device="cuda"), torch.full((16, k), 1 / 8, device="cuda")
    assert_matches(guards.linear(x, wl.quantize(weight, kind)), x.double() @ weight.double().T)


@on_each_vendor
@pytest.mark.parametrize(("x_shape", "w_shape"), [((2, 5, 1), (40, 1)), ((), (1,)), ((2, 5, 1), ())])
def test_fp8_linear_takes_scales_for_rows_or_tensors(device, x_shape, w_shape):
    x, w, x_scale, w_scale = integers(2, 5, 256), integers(40, 256), powers(*x_shape), powers(*w_shape)
    operands = (operand.to(device) for operand in (x.to(E4M3), x_scale, w.to(E4M3), w_scale))
    out = guards.fp8_linear(*operands, out_dtype=torch.float32)
    assert torch.equal(out.cpu(), (x.float() * x_scale) @ (w.float() * w_scale).T)


@on_each_vendor
@pytest.mark.parametrize("kind", ["mxfp4", "fp8_weight_only", *ROWWISE])
def test_experts(device, kind):
    """They agree with a plain product for each token and expert, whose rounding they share."""
    gate_up, down = (wl.quantize(torch.randn(4, n, k, device=device) / 8, kind) for n, k in ((128, 128), (128, 64)))
    x, ids = torch.randn(9, 128, device=device).bfloat16(), torch.randint(4, (9, 2), device=device)
    each = torch.stack([wl.linear(wl.gated_linear(x, gate_up[e]), down[e]) for e in range(4)], 1)
    expected = each.gather(1, ids[..., None].expand(-1, -1, 128)).double().sum(1)
    assert_matches(wl.moe(x, gate_up, down, ids, torch.ones(9, 2, device=device)), expected)


def test_experts_with_static_scales_are_refused():
    weights = [replace(whole("int8_rowwise", 24, 128), input_scale=torch.tensor([scale])) for scale in (0.5, 0.25)]
    with pytest.raises(wl.Error, match="static"):
        wl.StackedWeight(weights)


def plans_of(kind, m, k, device):
    torch.manual_seed(0)
    x, weight = integers(m, k), whole(kind, 264, k)
    out = guards.aligned_rows(m, 264, dtype=BRAIN, device=device)
    expected = (x.double() @ weight.dequantize(torch.float64).T).float().to(device, BRAIN)
    return guards.Plans.of_linear(x.to(device), weight.to(device), out), expected


@pytest.mark.parametrize("kind", PACKED + ROWWISE)
def test_a_plan_of_each_loop_on_a_small_hopper(kind):
    with wl.simulate(sms=4) as simulation:
        plans, expected = plans_of(kind, 24, 640, "cpu")
        for plan in {plan.loop: plan for plan in random.Random(kind).sample(plans.ranked, 20)}.values():
            assert torch.equal(plans.run(plan), expected), plan
            assert_sound(simulation.launched[-1], "MMA")


@pytest.mark.gpu
@pytest.mark.parametrize("kind", PACKED + ROWWISE)
def test_a_sample_of_plans(kind):
    plans, expected = plans_of(kind, 264, 2048 + 128, "cuda")
    for plan in random.Random(kind).sample(plans.ranked, 5):
        assert torch.equal(plans.run(plan), expected), plan


@pytest.mark.gpu
def test_a_long_fp8_sum_of_one_sign_keeps_its_low_bits():
    x, w = (torch.rand(4096, 14336, device="cuda").to(E4M3) for _ in range(2))
    ones, expected = torch.ones(4096, 1, device="cuda"), x.double() @ w.double().T
    assert (wl.fp8_linear(x, ones, w, ones) - expected).norm() <= 4e-3 * expected.norm()
