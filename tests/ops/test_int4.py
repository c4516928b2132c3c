"""`wl.linear` with an `Int4Weight`: the same tests on every target."""

import guards
import pytest
import torch
import torch.nn.functional as F
from checkpoints import INT4_NAMES, read_layer
from library import assert_matches, whole_int4

import warploom as wl
from warploom.quant.int4 import Int4Codes
from warploom.targets import MAIN_TARGETS, TARGETS


def integers(*shape, device, dtype=torch.float16):
    return torch.randint(-2, 3, shape).to(device, dtype)


def check(x, weight, **options):
    out = guards.linear(x, weight, **options)
    assert torch.equal(out, (x.double() @ weight.dequantize(torch.float64).T).to(out.dtype))


@pytest.mark.parametrize(
    ("m", "n", "k", "group"),
    [(3, 32, 192, 64), (5, 64, 128, 64), (1, 1, 1, 32), (17, 40, 200, 32), (70, 133, 328, 128), (9, 24, 300, -1)],
)
def test_any_sizes_and_groups(device, m, n, k, group):
    check(integers(m, k, device=device), whole_int4(n, k, group).to(device))


def test_a_weight_that_is_a_cut_of_a_wider_one(device):
    whole = whole_int4(80, 256, 64).to(device)
    cut = wl.Int4Weight(whole.words[:, 2:4], whole.scales[:, 32:64], None, (32, 256), 64, 64)
    for m in 3, 40:
        x = integers(m, 256, device=device)
        assert torch.equal(guards.linear(x, cut), guards.linear(x, whole)[:, 32:64])


def test_ragged_rows_in_aligned_strides(device):
    check(guards.in_aligned_rows(integers(37, 131, device=device)), whole_int4(77, 131).to(device))


@pytest.mark.gpu
def test_a_real_layer_off_the_usual_tiles():
    check(integers(1, 10944, device="cuda"), whole_int4(2048, 10944, 64).to("cuda"))


@pytest.mark.parametrize("m", [2, 40])
@pytest.mark.parametrize(
    ("dtype", "scale_dtype", "out_dtype"),
    [(torch.bfloat16, torch.float16, None), (torch.float16, torch.float32, torch.float32)],
)
def test_types(device, m, dtype, scale_dtype, out_dtype):
    weight = whole_int4(48, 256, dtype=scale_dtype).to(device)
    check(integers(m, 256, device=device, dtype=dtype), weight, out_dtype=out_dtype)


@pytest.mark.parametrize("rows", [(0,), (2, 0)])
def test_no_rows(device, rows):
    out = wl.linear(integers(*rows, 256, device=device), whole_int4(48, 256).to(device))
    assert (out.shape, out.dtype, out.device.type) == ((*rows, 48), torch.float16, device)


@pytest.mark.parametrize("window", [slice(0, 512), slice(1, 513)], ids=["padded", "misaligned"])
def test_what_lies_beside_an_operand_is_neither_read_nor_written(device, window):
    buffer, out = torch.full((7, 576), torch.nan, device=device).half(), torch.zeros(7, 256, device=device)
    check(buffer[:, window].copy_(integers(7, 512, device=device)), whole_int4(128, 512).to(device), out=out[:, ::2])
    assert not out[:, 1::2].any()


def test_partial_sums_stay_in_fp32_however_k_is_divided(device):
    """They pass fp16's range, and cancel to 1."""
    codes = torch.where(torch.arange(4096) < 2048, 9, 7).to(torch.uint8).expand(64, -1)
    weight = Int4Codes(codes, torch.ones(64, 32).half(), torch.full((64, 32), 8).byte(), 128).pack().to(device)
    x, out = torch.full((1, 4096), 256, device=device).half(), torch.empty(1, 64, device=device).half()
    x[0, -1] = 255
    plans = guards.Plans.of_linear(x, weight, out)
    for plan in {(p.loop, p.tiling.k, p.tiling.splits): p for p in reversed(plans.ranked)}.values():
        assert plans.run(plan).eq(1).all(), plan


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("m", [3, 40])
def test_bfloat16_scales_far_from_one(device, bits, m):
    """Codes pass through subnormals, and come out times a power of two."""
    codes, zeros = (torch.randint(1 << bits, (16, columns), dtype=torch.uint8) for columns in (128, 1))
    scales = (2.0 ** torch.tensor([-110, -110, 110, 110])).repeat(4)[:, None].bfloat16()
    weight = Int4Codes(codes, scales, zeros, 128, bits=bits).pack().to(device)
    check(torch.eye(m, 128, dtype=torch.bfloat16, device=device), weight)


@pytest.mark.parametrize("name", INT4_NAMES)
def test_checkpoints_times_the_identity(device, name):
    tensors, config, expected = read_layer(name)
    weight, bias = wl.load_weight(tensors, config).to(device), tensors.get("bias")
    rows = slice(None, None, 1 if device == "cuda" or "zero0" in name or "bias" in name else 23)
    x = torch.eye(weight.shape[1], dtype=expected.dtype, device=device)[rows]
    assert torch.equal(guards.linear(x, weight).cpu(), expected.T[rows])
    if bias is not None:
        assert_matches(guards.linear(x[:5], weight, bias.to(device)).cpu(), expected.double().T[rows][:5] + bias)


@pytest.mark.parametrize(("m", "activation"), [(3, "silu"), (70, "gelu")])
def test_bias_and_activation(device, m, activation):
    x, bias = torch.randn(m, 256, device=device).half() / 64, torch.randn(136, device=device).half()
    weight = whole_int4(136, 256).to(device)
    expected = getattr(F, activation)(x.double() @ weight.dequantize(torch.float64).T + bias)
    assert_matches(guards.linear(x, weight, bias, activation=activation), expected)


@pytest.mark.parametrize("target", sorted(set(TARGETS) - set(MAIN_TARGETS)))
def test_other_targets(target):
    with wl.simulate(target):
        for m in 3, 70:
            check(integers(m, 256, device="cpu"), whole_int4(40, 256))


@pytest.mark.gpu
def test_two_streams_share_nothing():
    weight = wl.quantize(torch.randn(4096, 4096, device="cuda").half(), "int4")
    inputs = [torch.randn(m, 4096, device="cuda").half() for m in (1, 16)]
    streams, results = [torch.cuda.Stream() for _ in inputs], ([], [])
    torch.cuda.synchronize()
    for _ in range(1000):
        for x, stream, outs in zip(inputs, streams, results):
            with torch.cuda.stream(stream):
                outs.append(wl.linear(x, weight))
    torch.cuda.synchronize()
    for x, outs in zip(inputs, results):
        assert_matches(outs[0], x.double() @ weight.dequantize(torch.float64).T)
        assert torch.stack(outs).eq(outs[0]).all()
