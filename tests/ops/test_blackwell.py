"""Quantised products on tcgen05: packed weights decoded into tensor memory, and 4 or 8 bits on both sides."""

import guards
import pytest
import torch
from blackwell_loops import PACKED, for_each_weight
from library import assert_matches, assert_sound, whole_int4

import warploom as wl
from warploom.compiler.banks import bank_conflicts
from warploom.gemm.loops.block_scaled import BlockScaled
from warploom.gemm.loops.rescaling import Rescaling
from warploom.gemm.loops.tcgen05 import Tcgen05
from warploom.gemm.loops.unpacking import Unpacking
from warploom.quant.fp4 import E4M3, SIZES, Mxfp4Weight, Nvfp4Weight, nearest_codes
from warploom.quant.rows import RowwiseWeight

BRAIN = torch.bfloat16
FP4 = "mxfp4", "nvfp4"


@pytest.fixture(autouse=True)
def simulation():
    torch.manual_seed(0)
    with wl.simulate("sm_100a", sms=2) as simulation:
        yield simulation


def asking(weight, scale=2.0**-6):
    """The weight, as from a checkpoint that asks for 4-bit activations. This divisor is that scale."""
    return weight.replace(activation_scale=torch.tensor([1.0 if weight.kind == "mxfp4" else 1 / scale]))


def rounded(x, kind, scale=2.0**-6):
    """x as 4 bits leave it."""
    if kind == "mxfp4":
        return wl.quantize(x.float(), kind).dequantize(torch.float64)
    blocks = torch.nn.functional.pad(x.float(), (0, -x.shape[1] % 16)).unflatten(1, (-1, 16))
    scales = (blocks.abs().amax(2, keepdim=True) / scale / 6).clamp(max=448).to(E4M3).float() * scale
    codes = nearest_codes((blocks * (1 / scales)).nan_to_num(0, 0, 0))
    sizes = torch.tensor([*SIZES, *(-size for size in SIZES)])
    return (sizes[codes.int()] * scales).flatten(1)[:, : x.shape[1]].double()


def run(simulation, loop, shape, x, weight, expected, instruction, dtype=torch.float32):
    """`shape` is a tile's, and the schedule."""
    plans = guards.Plans.of_linear(x, weight, guards.aligned_rows(*expected.shape, dtype=dtype, device="cpu"))
    plan = next(p for p in plans.ranked if p.loop is loop and (*p.tiling[:2], p.schedule.__name__) == shape)
    assert_matches(plans.run(plan), expected)
    assert_sound(built := simulation.launched[-1], instruction)
    assert not [access for access in bank_conflicts(built.kernel) if access.in_loop and access.ways > 1]


@pytest.mark.parametrize(
    "shape", [(32, 128, "Tiles"), (128, 128, "StreamK"), (96, 256, "Persistent"), (256, 128, "Persistent")], ids=str
)
def test_each_kind_of_unpacking_tile(simulation, shape):
    """The slots go round more than once, and a block has several jobs."""
    x, weight = torch.randint(-2, 3, (40, 640)).to(BRAIN), whole_int4(264, 640)
    expected = x.double() @ weight.dequantize(torch.float64).T
    run(simulation, Unpacking, shape, x, weight, expected, r"UTCHMMA tmem\[\w+\], gdesc")


@pytest.mark.parametrize("kind", FP4)
@pytest.mark.parametrize("shape", [(32, 128, "Tiles"), (256, 128, "Persistent")], ids=str)
def test_each_kind_of_block_scaled_tile(simulation, kind, shape):
    x = (torch.randn(150 if shape[0] > 32 else 20, 1160) * torch.rand(1160) ** 4).to(BRAIN)
    weight = asking(wl.quantize(torch.randn(264, 1160) * torch.rand(264, 1), kind))
    expected = rounded(x, kind) @ weight.dequantize(torch.float64).T
    run(simulation, BlockScaled, shape, x, weight, expected, r"UTCOMMA\S* tmem\[\w+\], gdesc")


@pytest.mark.parametrize(("kind", "x"), [*((kind, "bf16") for kind in PACKED), *((kind, "fp4") for kind in FP4)])
def test_a_large_product_unpacks_each_weight_in_few_instructions(kind, x):
    assert 1 < for_each_weight(kind, x) <= 3


def eight_bit(kind, m, n, k):
    """x, which quantising leaves as it is, a weight, and their product."""
    x, codes = torch.randint(-2, 3, (m, k)).float(), torch.randint(-2, 3, (n, k))
    x[:, ::128] = 127 if kind == "int8_rowwise" else 448
    if kind == "fp8":
        x *= 2.0 ** torch.randint(-2, 2, (m, k // 128)).repeat_interleave(128, 1)
        weight = wl.Fp8Weight(codes.to(E4M3), torch.rand(wl.cdiv(n, 128), k // 128))
    else:
        x *= 2.0 ** torch.randint(-2, 2, (m, 1))
        weight = RowwiseWeight(codes.to(torch.int8 if "int8" in kind else E4M3), torch.rand(n), None, (n, k))
    return x.half(), weight, x.double() @ weight.dequantize(torch.float64).T


@pytest.mark.parametrize(
    ("kind", "shape", "instruction"),
    [
        ("fp8", (128, 256, "Persistent"), "UTCQMMA"),
        ("fp8", (16, 128, "StreamK"), "UTCQMMA"),
        ("fp8", (64, 128, "Tiles"), "UTCQMMA"),
        ("fp8_rowwise", (128, 256, "Persistent"), "UTCQMMA"),
        ("int8_rowwise", (128, 256, "Persistent"), "UTCIMMA"),
        ("int8_rowwise", (32, 128, "Tiles"), "UTCIMMA"),
    ],
    ids=str,
)
def test_eight_bit_tiles(simulation, kind, shape, instruction):
    operands = eight_bit(kind, 8 + shape[0], 264, 640)
    run(simulation, Rescaling if kind == "fp8" else Tcgen05, shape, *operands, instruction, torch.float16)


@pytest.mark.parametrize("tokens", [3, 300])
@pytest.mark.parametrize("kind", ["fp8", "int8_rowwise"])
def test_eight_bit_gates(simulation, kind, tokens):
    x, weight, sums = eight_bit(kind, tokens, 512, 256)
    gate, up = sums.chunk(2, 1)
    assert_matches(wl.gated_linear(x, weight, activation="relu", out_dtype=torch.float32), gate.relu() * up)
    assert_sound(simulation.launched[-1], "UTC[QI]MMA")


def test_a_b300_has_no_tcgen05_for_int8():
    x, weight, expected = eight_bit("int8_rowwise", 3, 16, 128)
    with wl.simulate("sm_103a") as simulation:
        assert_matches(wl.linear(x, weight, out_dtype=torch.float32), expected)
    assert_sound(simulation.launched[-1], r"\bIMMA")


@pytest.mark.parametrize("kind", FP4)
def test_every_code_and_scale_of_a_weight(kind):
    codes = (torch.arange(128) + torch.arange(127)[:, None]).to(torch.uint8) % 16
    if kind == "mxfp4":
        weight = Mxfp4Weight.of(codes, (torch.arange(127)[:, None] + 10 + 25 * torch.arange(4)).to(torch.uint8))
    else:
        scales = ((torch.arange(127)[:, None] + 31 * torch.arange(8)) % 127).to(torch.uint8).view(E4M3)
        weight = Nvfp4Weight.of(codes, scales, torch.ones(1), divides=True)
    out = guards.linear(6 * torch.eye(128, dtype=BRAIN), asking(weight), out_dtype=torch.float32)
    assert torch.equal(out, 6 * weight.dequantize().T)


@pytest.mark.parametrize("kind", FP4)
def test_zeros_saturation_and_a_nan_that_spoils_only_its_row(kind):
    x, weight = torch.randn(5, 64).half(), asking(wl.quantize(torch.randn(16, 64), kind))
    x[0], x[1, 3], x[3, 40], x[4, 9] = 0, 6e4, torch.nan, -torch.inf
    out = guards.linear(x, weight, out_dtype=torch.float32)
    assert out[3:].isnan().all() and not out[0].any()
    for row, expected in zip(out[1:3], rounded(x[1:3], kind) @ weight.dequantize(torch.float64).T):
        assert_matches(row, expected)


def test_a_scale_that_multiplies_with_a_bias_and_a_residual():
    x, bias, residual = torch.randn(3, 200).half(), torch.randn(24), torch.randn(3, 24)
    codes, scales = torch.randint(16, (24, 200), dtype=torch.uint8), torch.randint(1, 8, (24, 13)).float()
    weight = Nvfp4Weight.of(codes, scales, torch.tensor([0.3]), divides=False)
    out = torch.empty(3, 24)
    wl.linear(x, weight.replace(activation_scale=torch.tensor([0.01])), bias, residual=residual, out=out)
    assert_matches(out, rounded(x, "nvfp4", 0.01) @ weight.dequantize(torch.float64).T + bias + residual)


@pytest.mark.parametrize("kind", ["int8", *FP4])
def test_the_gate_is_in_the_epilogue(simulation, kind):
    x, weight = torch.randn(150, 256).half(), wl.quantize(torch.randn(160, 256).half() / 16, kind)
    given, weight = (rounded(x, kind), asking(weight)) if kind in FP4 else (x.double(), weight)
    gate, up = (given @ weight.dequantize(torch.float64 if kind in FP4 else torch.float16).double().T).chunk(2, 1)
    assert_matches(wl.gated_linear(x, weight, activation="relu", out_dtype=torch.float32), gate.relu() * up)
    assert_sound(built := simulation.launched[-1], "UTC[HO]MMA")
    assert not [access for access in bank_conflicts(built.kernel) if access.in_loop and access.ways > 1]


def test_without_fp4_tensor_cores_activations_keep_16_bits():
    x, weight = torch.randn(3, 128).half(), wl.quantize(torch.randn(16, 128), "nvfp4")
    with wl.simulate("sm_90a"):
        assert torch.equal(wl.linear(x, asking(weight)), wl.linear(x, weight))


def test_experts_share_the_scale_with_the_widest_range():
    scales = 2.0**-13, 2.0**-6, 2.0**-12
    experts = [asking(wl.quantize(torch.randn(32, 256), "nvfp4"), scale) for scale in scales]
    x, ends = torch.randn(45, 256).half(), torch.tensor([3, 40, 45], dtype=torch.int32)
    out = wl.grouped_linear(x, wl.StackedWeight(experts), ends, out_dtype=torch.float32)
    parts = rounded(x, "nvfp4").tensor_split(ends[:-1].tolist())
    assert_matches(out, torch.cat([rows @ w.dequantize(torch.float64).T for rows, w in zip(parts, experts)]))


@pytest.mark.parametrize("tokens", [1, 9])
def test_a_mixture_of_experts_in_fp4(tokens):
    """It agrees with a plain product for each token and expert, whose rounding it shares."""
    gate_up, down = (
        wl.StackedWeight([asking(wl.quantize(torch.randn(n, k) / 8, "mxfp4")) for _ in range(3)])
        for n, k in ((128, 128), (128, 64))
    )
    x, ids = torch.randn(tokens, 128).to(BRAIN), torch.randint(3, (tokens, 2))
    each = torch.stack([wl.linear(wl.gated_linear(x, gate_up[e]), down[e]) for e in range(3)], 1)
    expected = each.gather(1, ids[..., None].expand(-1, -1, 128)).double().sum(1)
    assert_matches(wl.moe(x, gate_up, down, ids, torch.ones(tokens, 2)), expected)
