"""`wl.fp8_linear`, and `wl.linear` with an `Fp8Weight`: the same tests on every target."""

import guards
import pytest
import torch
import torch.nn.functional as F
from checkpoints import FP8_NAMES, read_layer
from library import assert_matches

import warploom as wl
from warploom.gemm.formats.fp8 import QuantizeActivations
from warploom.targets import MAIN_TARGETS, TARGETS

E4M3 = torch.float8_e4m3fn


def operands(m, n, k, device="cpu"):
    """Small whole numbers and powers of two, whose products sum exactly in any order."""
    x, w = (torch.randint(-3, 4, (rows, k)).to(E4M3) for rows in (m, n))
    x_scale, w_scale = (2.0 ** torch.randint(-2, 2, (rows, wl.cdiv(k, 128))) for rows in (m, wl.cdiv(n, 128)))
    return [tensor.to(device) for tensor in (x, x_scale, w, w_scale)]


def scaled(codes, scales):
    return codes.double() * scales.double().repeat_interleave(128, -1)[..., : codes.shape[-1]]


def reference(x, x_scale, w, w_scale):
    return scaled(x, x_scale) @ scaled(w, w_scale.repeat_interleave(128, 0)[: len(w)]).T


def quantized(x):
    codes = torch.empty(x.shape, dtype=E4M3, device=x.device)
    scales = torch.empty(wl.cdiv(x.shape[1], 128), len(x), device=x.device).T
    QuantizeActivations()(x, codes, scales)
    return codes, scales


def check(*arguments, **options):
    out = guards.fp8_linear(*arguments, **options)
    assert torch.equal(out, reference(*arguments).to(out.dtype))
    return out


@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (1, 136, 1168), (17, 64, 128), (77, 264, 272), (140, 130, 144), (5, 3, 135)]
)
def test_any_sizes(device, shape):
    assert check(*operands(*shape, device)).dtype == torch.bfloat16


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_output_types(device, dtype):
    assert check(*operands(40, 72, 256, device), out_dtype=dtype).dtype == dtype


def test_ragged_rows_in_aligned_strides(device):
    x, x_scale, w, w_scale = operands(21, 133, 141, device)
    check(guards.in_aligned_rows(x), x_scale, guards.in_aligned_rows(w), w_scale)


def test_scales_with_any_strides(device):
    x, x_scale, w, w_scale = operands(21, 136, 384, device)
    check(x, x_scale.T.contiguous().T, w, w_scale.T.contiguous().T)
    check(x, x_scale.repeat_interleave(3, 1)[:, 1::3], w, w_scale.repeat(1, 2)[:, 3:])
    check(x, x_scale[:1].expand_as(x_scale), w, w_scale[:, :1].expand_as(w_scale))


def test_what_lies_beside_an_operand_is_neither_read_nor_written(device):
    x, x_scale, w, w_scale = operands(7, 40, 144, device)
    wide = torch.full((7, 256), torch.nan, device=device).to(E4M3)
    wide[:, :144] = x
    out = torch.zeros(7, 81, device=device)
    check(wide[:, :144], x_scale, w, w_scale, out=out[:, 1::2])
    assert not out[:, ::2].any()


def test_transposed_operands_and_leading_axes(device):
    x, x_scale, w, w_scale = operands(12, 24, 160, device)
    check(x.T.contiguous().T, x_scale, w.T.contiguous().T, w_scale)
    check(x.view(3, 4, 160).transpose(0, 1), x_scale.view(3, 4, 2).transpose(0, 1), w, w_scale)


@pytest.mark.parametrize("shape", [(0, 24, 128), (3, 0, 128), (3, 24, 0)])
def test_empty_sizes(device, shape):
    assert check(*operands(*shape, device)).shape == shape[:2]


def test_every_code_keeps_its_value(device):
    """Among them are the subnormals, the negative zero and the NaNs, which e4m3fnuz spells differently."""
    codes = torch.zeros(256, 16, dtype=torch.uint8, device=device)
    codes[:, 5] = torch.arange(256)
    codes, ones = codes.view(E4M3), torch.ones(256, 16, device=device)
    for x, w in (codes, ones[:8].to(E4M3)), (ones[:8].to(E4M3), codes):
        arguments = x, ones[: len(x), :1], w, ones[: wl.cdiv(len(w), 128), :1]
        out = guards.fp8_linear(*arguments, out_dtype=torch.float32)
        torch.testing.assert_close(out, reference(*arguments).float(), rtol=0, atol=0, equal_nan=True)


def test_a_nan_code_spoils_its_row_from_any_place(device):
    x, ones = torch.ones(64, 128, device=device), torch.ones(64, 1, device=device)
    w = x.to(E4M3)
    x[::2, :32].diagonal().fill_(torch.nan)
    out = guards.fp8_linear(x.to(E4M3), ones, w, ones[:1])
    assert out[::2].isnan().all() and out[1::2].eq(128).all()


def test_blocks_are_summed_in_fp32(device):
    x, w = torch.zeros(1, 384, device=device), torch.ones(8, 384, device=device)
    x[0, ::128] = torch.tensor([1.0, 1.0, -1.0])
    x_scale = torch.tensor([[2.0**22, 1.0, 2.0**22]], device=device)
    assert guards.fp8_linear(x.to(E4M3), x_scale, w.to(E4M3), torch.ones_like(x_scale)).eq(1).all()


@pytest.mark.parametrize(("dtype", "k"), [(torch.bfloat16, 384), (torch.float16, 141)])
def test_quantised_activations(device, dtype, k):
    x = (torch.randn(19, k) * torch.logspace(-3, 3, 19)[:, None]).to(device, dtype)
    x[3, :128] = 0
    codes, scales = quantized(x)
    largest = F.pad(x.float(), (0, -k % 128)).view(19, -1, 128).abs().amax(-1)
    torch.testing.assert_close(scales, largest / 448, rtol=1e-6, atol=1e-37)
    # Half a step of e4m3, which is fixed among the subnormals.
    allowed = torch.maximum(x.double().abs() / 16, scaled(torch.ones_like(x), scales) / 1024) * (1 + 1e-6)
    assert ((scaled(codes, scales) - x).abs() <= allowed).all()


def test_blocks_of_zeros_stay_finite(device):
    x, w = torch.randn(4, 256, device=device).bfloat16(), torch.randn(136, 256, device=device)
    x[1], x[2, :128], w[128:] = 0, 0, 0
    out = guards.linear(x, wl.quantize(w, "fp8"))
    assert out.isfinite().all() and not out[1].any() and not out[:, 128:].any()


def test_a_nan_spoils_only_its_own_row(device):
    x = torch.randn(3, 256, device=device).bfloat16()
    x[1, 130] = torch.nan
    out = guards.linear(x, wl.quantize(torch.randn(16, 256, device=device), "fp8"))
    assert out[1].isnan().all() and out[::2].isfinite().all()


@pytest.mark.parametrize(("m", "activation"), [(3, "silu"), (70, "gelu")])
def test_bias_and_activation(device, m, activation):
    x, bias = torch.randn(m, 272, device=device).bfloat16(), torch.randn(136, device=device).bfloat16()
    weight = wl.quantize(torch.randn(136, 272, device=device) / 16, "fp8")
    product = reference(*quantized(x), weight.values, weight.scales)
    assert_matches(guards.linear(x, weight, bias, activation=activation), getattr(F, activation)(product + bias))


@pytest.mark.parametrize("name", FP8_NAMES)
def test_checkpoints(device, name):
    tensors, config, expected = read_layer(name)
    weight = wl.load_weight(tensors, config).to(device)
    x = torch.eye(weight.shape[1], dtype=torch.bfloat16, device=device)[::11]
    assert torch.equal(weight.dequantize(expected.dtype).cpu(), expected)
    assert_matches(guards.linear(x, weight, out_dtype=torch.float32), weight.dequantize(torch.float64).T[::11])


@pytest.mark.parametrize(
    ("position", "spoil", "error", "message"),
    [
        (1, lambda t: t.T, ValueError, r"`x_scale` must have shape \[5, 3\], not \[3, 5\]"),
        (3, lambda t: t.T, ValueError, r"`w_scale` must have shape \[2, 3\], not \[3, 2\]"),
        (3, lambda t: t[:1], ValueError, r"`w_scale` must have shape \[2, 3\], not \[1, 3\]"),
        (1, lambda t: t[0, 0], ValueError, r"`x_scale` must have shape \[5, 3\], not \[\]"),
        (1, lambda t: t.half(), TypeError, "`x_scale` must be torch.float32, not torch.float16"),
        (3, lambda t: 1.0, TypeError, "`w_scale` must be a tensor, not float"),
        (0, lambda t: t.view(torch.float8_e5m2), TypeError, "`x` must be torch.float8_e4m3fn"),
        (2, lambda t: t[:, :256], ValueError, "last sizes must agree"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(position, spoil, error, message):
    arguments, out = operands(5, 136, 272), torch.ones(5, 136)
    arguments[position] = spoil(arguments[position])
    with wl.simulate(), pytest.raises(error, match=message):
        wl.fp8_linear(*arguments, out=out)
    assert out.eq(1).all()


@pytest.mark.parametrize("target", sorted(set(TARGETS) - set(MAIN_TARGETS)))
def test_other_targets(target):
    x, weight = torch.randn(20, 272).bfloat16(), wl.quantize(torch.randn(136, 272), "fp8")
    with wl.simulate(target):
        assert_matches(guards.linear(x, weight), reference(*quantized(x), weight.values, weight.scales))


@pytest.mark.gpu
@pytest.mark.parametrize("m", [4, 128, 1024])
def test_error_is_that_of_scaled_mm(m):
    x, x_scale = quantized(torch.randn(m, 7168, device="cuda").bfloat16())
    weight = wl.quantize(torch.randn(2048, 7168, device="cuda"), "fp8")
    expected = reference(x, x_scale, weight.values, weight.scales)
    for dtype in torch.bfloat16, torch.float32:
        ours = guards.fp8_linear(x, x_scale, weight.values, weight.scales, out_dtype=dtype)
        theirs = torch._scaled_mm(x, weight.values.T, x_scale, weight.scales.T, out_dtype=dtype)
        assert (ours - expected).norm() <= 1.1 * (theirs - expected).norm()


@pytest.mark.gpu
def test_a_chain_of_layers_in_a_graph():
    """Each kernel starts before the last has ended, and must wait for what that one writes."""
    x = torch.randn(33, 2048, device="cuda").bfloat16()
    weights = [wl.quantize(torch.randn(2048, 2048, device="cuda") / 45, "fp8") for _ in range(6)]

    def chain():
        result = x
        for weight in weights:
            result = wl.linear(result, weight)
        return result

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = chain()
    for _ in range(3):
        x.normal_()
        graph.replay()
        with wl.dependent_launch(False):
            assert torch.equal(out, chain())


@pytest.mark.gpu
def test_offsets_past_32_bits():
    x, x_scale, w, w_scale = operands(3, 16, 128, "cuda")
    far = torch.empty((1 << 31) + 256, dtype=E4M3, device="cuda")
    for start in 0, 1:
        out = wl.fp8_linear(far.as_strided(x.shape, (1 << 30, 1), start).copy_(x), x_scale, w, w_scale)
        assert torch.equal(out, reference(x, x_scale, w, w_scale).to(out.dtype))
