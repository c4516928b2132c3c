import copy
import dataclasses
import itertools

import pytest
import torch
from checkpoints import read_layer
from hypothesis import given
from hypothesis import strategies as st

from warploom.errors import ArgumentError, ArgumentTypeError, Error
from warploom.quant import load_weight, quantize, save_weight
from warploom.quant.int4 import Int4Codes
from warploom.quant.packing import pack_tiles, unpack_tiles


def randn(*shape, dtype=torch.float16):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0)).to(dtype)


def as_the_kernels_see_it(weight):
    """Multiply the identity by the packed tensors, using nothing but their documented meaning."""
    n, k = weight.shape
    codes = unpack_tiles(weight.words).double()
    assert weight.scales.shape == (codes.shape[1] // weight.step, len(codes), 2)
    assert weight.words.is_contiguous() and weight.scales.is_contiguous()
    scales, zeros = weight.scales.double().repeat_interleave(weight.step, dim=0).permute(2, 1, 0)
    assert not scales[n:].any()
    columns = torch.arange(codes.shape[1]) if weight.columns is None else weight.columns
    assert columns.shape == codes.shape[1:]
    return (((codes - zeros) * scales) @ (columns[:, None] == torch.arange(k)).double())[:n]


def test_every_nibble_is_where_the_kernels_expect_it():
    codes = torch.randint(16, (32, 384), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    words = pack_tiles(codes)
    assert (words.shape, words.dtype) == ((3, 2, 256), torch.int32)
    for g, t, s, r, c, e in itertools.product(*map(range, (8, 4, 8, 2, 2, 2))):
        nibbles = words[:, :, 128 * (s // 4) + 4 * (4 * g + t) + s % 4] >> 4 * (r + 2 * c + 4 * e) & 15
        assert nibbles.T.tolist() == codes[2 * g + r :: 16, 16 * s + 8 * c + 2 * t + e :: 128].tolist()
    assert torch.equal(unpack_tiles(words), codes)


@given(
    n=st.integers(1, 40),
    k=st.integers(1, 600),
    group_size=st.sampled_from([32, 64, 96, 128, 256, -1]),
    shuffled=st.booleans(),
    cut=st.tuples(st.floats(0, 0.99), st.floats(0, 1)),
)
def test_any_shape_order_and_cut_keeps_its_values(n, k, group_size, shuffled, cut):
    torch.manual_seed(n * k)
    groups = torch.arange(k) // (k if group_size == -1 else group_size)
    groups = groups[torch.randperm(k)] if shuffled else groups
    codes, zeros = (torch.randint(16, (n, size), dtype=torch.uint8) for size in (k, int(groups.max()) + 1))
    scales = torch.rand(zeros.shape).half()
    expected = (codes.float() - zeros[:, groups]) * scales[:, groups]
    whole = Int4Codes(codes, scales, zeros, group_size, groups).pack()

    start = int(cut[0] * k)
    columns = slice(start, start + max(1, int(cut[1] * (k - start))))
    for weight, values in (whole, expected), (whole.section(slice(n // 2, n), columns), expected[n // 2 :, columns]):
        assert torch.equal(weight.dequantize(torch.float32), values)
        assert torch.equal(as_the_kernels_see_it(weight), values.double())
        assert torch.equal(load_weight(*save_weight(weight)).dequantize(torch.float32), values)


@pytest.mark.parametrize(("group_size", "step"), [(32, 32), (64, 64), (96, 32), (128, 128), (256, 128), (-1, 128)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_int4_is_within_half_a_scale(group_size, step, dtype):
    dense = randn(19, 300, dtype=dtype)
    dense[0], dense[1], dense[2], dense[3] = 0, dense[1].abs() + 5, dense[2] * 1e-6, dense[3] * 1e4
    before = dense.clone()
    weight = quantize(dense, "int4", group_size=group_size)
    assert (weight.shape, weight.step, weight.group_size, weight.columns) == ((19, 300), step, group_size, None)
    plain = weight.unpack()
    error = (weight.dequantize(torch.float32) - dense.float()).abs()
    assert (error <= 0.5001 * plain.scales.float()[:, plain.column_groups()]).all()
    assert error[4:].mean() < 0.12 and not error[0].any()
    assert torch.equal(dense, before)


def test_int4_takes_at_most_4_4_bits():
    for weight in quantize(randn(128, 512), "int4"), load_weight(*read_layer("awq_g128")[:2]):
        held = weight.words.untyped_storage().nbytes() + weight.scales.untyped_storage().nbytes()
        assert 8 * held / (128 * 512) == 4.25 and held == weight.nbytes


def test_a_cut_on_a_multiple_of_32_needs_no_gather():
    shard = quantize(randn(16, 576), "int4").section(slice(None), slice(288, 576))
    assert (shard.columns, shard.step) == (None, 32)


def test_fp8_is_within_half_a_unit_in_the_last_place():
    dense = randn(300, 200, dtype=torch.float32).T
    dense[:128, :128] = 0
    weight = quantize(dense, "fp8")
    assert weight.values.is_contiguous() and weight.scales.is_contiguous() and weight.scales.shape == (2, 3)
    assert weight.values.float().abs().max() == 448
    assert ((weight.dequantize() - dense).abs() <= dense.abs() / 16 + weight.scales.max() / 1024).all()


def test_fp8_is_cut_between_blocks_only():
    weight = quantize(randn(300, 300), "fp8")
    assert torch.equal(weight.section(slice(128, 300), slice(0, 200)).dequantize(), weight.dequantize()[128:, :200])
    with pytest.raises(ArgumentError, match="column 150 passes through an FP8 block"):
        weight.section(slice(None), slice(150, 300))


@pytest.mark.parametrize("kind", ["int4", "fp8"])
def test_to_moves_every_tensor(kind):
    moved = quantize(randn(16, 128), kind).to("meta")
    assert moved.device.type == moved.scales.device.type == "meta" and moved.shape == (16, 128)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((randn(4, 64), "int3"), ArgumentError, "not 'int3'"),
        ((randn(4, 64), "int4", 48), ArgumentError, "group_size .* not 48"),
        ((randn(4, 64), "fp8", 64), ArgumentError, "group_size cannot be 64"),
        ((randn(64), "int4"), ArgumentError, r"shape is \[64\]"),
        ((randn(4, 64) / 0, "fp8"), ArgumentError, "NaN or infinity"),
        ((torch.tensor([[1.0, torch.nan]]), "int4"), ArgumentError, "NaN or infinity"),
        ((randn(4, 64).to("meta"), "int4"), ArgumentError, "meta device"),
        ((randn(4, 64).int(), "int4"), ArgumentTypeError, "torch.int32"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        quantize(*arguments)


@pytest.mark.parametrize("kind", ["int4", "fp8"])
def test_the_default_device_does_not_matter(kind):
    weight = torch.randn(24, 200)
    with torch.device("meta"):
        elsewhere = quantize(weight, kind).dequantize()
    assert torch.equal(elsewhere, quantize(weight, kind).dequantize())


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("fp8", lambda w: {"scales": w.scales[:1]}, r"`scales` must have shape \[2, 3\], not \[1, 3\]"),
        ("fp8", lambda w: {"scales": w.scales.half()}, "`scales` must be torch.float32"),
        ("fp8", lambda w: {"scales": w.scales.to("meta")}, "`scales` is on meta"),
        ("fp8", lambda w: {"values": w.values.half()}, "`values` must be torch.float8_e4m3fn"),
        ("fp8", lambda w: {"values": w.values[0]}, "`values` must be a matrix"),
        ("int4", lambda w: {"words": w.words[:2]}, r"`words` must have shape \[3, 9, 256\]"),
        ("int4", lambda w: {"shape": (130, 400)}, r"`words` must have shape \[4, 9, 256\]"),
        ("int4", lambda w: {"scales": w.scales[:, :16]}, r"`scales` must have shape \[3, 144, 2\]"),
        ("int4", lambda w: {"scales": None}, "`scales` must be .* not NoneType"),
        ("int4", lambda w: {"step": 48}, "`step` must be one of"),
        ("int4", lambda w: {"columns": torch.arange(384)}, "`columns` must be torch.int32"),
        ("int4", lambda w: {"columns": torch.arange(300).int()}, r"`columns` must have shape \[384\]"),
    ],
)
def test_a_weight_whose_tensors_disagree_cannot_be_made_or_unpickled(kind, change, message):
    weight = quantize(torch.randn(130, 300), kind)
    with pytest.raises(Error, match=message):
        dataclasses.replace(weight, **change(weight))
    vars(weight).update(change(weight))
    with pytest.raises(Error, match=message):
        copy.copy(weight)  # by the way of a pickle
