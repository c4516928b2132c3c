"""MXFP4, NVFP4 and 8-bit weights: quantising them, and their checkpoints."""

import io
import json

import pytest
import torch
from checkpoints import FOLDER, read_layer
from safetensors.torch import load_file
from tiny_models import tiny_llama

import warploom as wl
from warploom.quant.fp4 import nearest_codes
from warploom.quant.quantizers import quantize_symmetric

# The relative error that each has on normally distributed values.
ERRORS = {
    "mxfp4": 0.12,
    "nvfp4": 0.1,
    "int8": 0.007,
    "fp8_rowwise": 0.03,
    "fp8_weight_only": 0.03,
    "int8_rowwise": 0.008,
    "int8_weight_only": 0.008,
}
LAYERS = {
    "ct_fp8": "fp8_rowwise",
    "ct_fp8_dynamic": "fp8_rowwise",
    "ct_w8a8": "int8_rowwise",
    "ct_w8a16": "int8",
    "ct_mxfp4a16": "mxfp4",
    "ct_nvfp4": "nvfp4",
    "modelopt_fp8": "fp8_rowwise",
    "modelopt_nvfp4": "nvfp4",
    "modelopt_fp8_rows": "fp8_rowwise",
    "modelopt_fp8_blocks": "fp8",
    "modelopt_w8a16": "int8_weight_only",
    "modelopt_mxfp4": "mxfp4",
    "modelopt_nvfp4a16": "nvfp4",
    "gptq_w8": "int8",
    "autoround_gptqmodel": "int4",
    "autoround_fp8": "fp8_rowwise",
    "autoround_mxfp4": "mxfp4",
    "autoround_nvfp4": "nvfp4",
}


def values(weight):
    return weight.dequantize(torch.float32)


@pytest.mark.parametrize("kind", ERRORS)
def test_a_weight_is_near_its_matrix_and_survives_saving_pickling_and_cutting(kind):
    torch.manual_seed(0)
    matrix = torch.randn(37, 330)
    matrix[5], matrix[7, :64] = 0, 0
    weight = wl.quantize(matrix, kind)
    assert (values(weight) - matrix).norm() < ERRORS[kind] * matrix.norm()
    assert not values(weight)[5].any() and not values(weight)[7, :64].any()
    torch.save(weight, file := io.BytesIO())
    for again in wl.load_weight(*wl.save_weight(weight)), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        assert again.kind == kind and torch.equal(values(again), values(weight))
    assert torch.equal(values(weight.section(slice(3, 20), slice(64, 200))), values(weight)[3:20, 64:200])


@pytest.mark.parametrize("kind", ERRORS)
@pytest.mark.parametrize("size", [0, 1e-30, 1e38])
def test_the_smallest_and_largest_values_stay_finite(kind, size):
    found = values(wl.quantize(torch.full((2, 32), float(size)), kind)).double()
    assert (found - size).abs().max() <= 0.25 * size


@pytest.mark.parametrize("kind", ERRORS)
def test_a_weight_takes_no_more_memory_than_its_checkpoint(kind):
    weight = wl.quantize(torch.randn(64, 2048), kind)
    assert weight.nbytes <= 1.05 * sum(tensor.nbytes for tensor in wl.save_weight(weight)[0].values())


@pytest.mark.parametrize("kind", ["int4", "int8"])
def test_symmetric_integers_are_about_as_near_as_those_with_zero_points(kind):
    torch.manual_seed(0)
    matrix = torch.randn(64, 512)
    matrix[3] = 0
    weight = quantize_symmetric(matrix, kind, 128)
    assert (weight.unpack().zeros == 1 << weight.bits - 1).all() and not values(weight)[3].any()
    assert (values(weight) - matrix).norm() < 1.1 * (values(wl.quantize(matrix, kind)) - matrix).norm()


def test_ties_round_to_even():
    assert nearest_codes(torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 9, -2.5])).tolist() == [
        0,
        2,
        2,
        4,
        4,
        6,
        6,
        7,
        12,
    ]
    assert wl.quantize(torch.tensor([[127, 0.5, 1.5, -2.5]]), "int8_rowwise").values.tolist() == [[127, 0, 2, -2]]


@pytest.mark.parametrize("name", LAYERS)
def test_a_tools_layer_has_its_values_and_is_saved_as_it_came(name):
    tensors, config, expected = read_layer(f"layers/{name}")
    weight = wl.load_weight(tensors, config)
    assert weight.kind == LAYERS[name] and torch.equal(weight.dequantize(expected.dtype), expected)
    saved, _ = wl.save_weight(weight, config)
    assert tensors.keys() - saved.keys() <= {"bias"}
    for key, tensor in saved.items():
        assert torch.equal(tensor.double(), tensors[key].double()), key
    assert torch.equal(values(wl.load_weight(*wl.save_weight(weight))), values(weight))


@pytest.mark.parametrize("name", [name for name, kind in LAYERS.items() if kind.endswith("fp4")])
def test_fp4_activations_are_used_only_if_asked_for(name):
    weight = wl.load_weight(*read_layer(f"layers/{name}")[:2])
    for each in weight, wl.load_weight(*wl.save_weight(weight)):
        assert (each.activation_scale is None) == name.endswith("a16")


def test_a_group_of_settings_for_attention_alone_changes_no_weight():
    tensors, config, expected = read_layer("layers/ct_fp8")
    rounding = {"num_bits": 8, "type": "float", "strategy": "attn_head"}
    config["config_groups"]["attention"] = {"targets": ["LlamaAttention"], "input_activations": rounding}
    assert torch.equal(wl.load_weight(tensors, config).dequantize(expected.dtype), expected)


def test_modelopt_may_give_each_layer_or_block_of_experts_its_own_kind():
    listed = {"attn.o": {"quant_algo": "FP8"}, "mlp.experts": {"quant_algo": "NVFP4", "group_size": 16}}
    config = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": listed}
    for name, kind in ("attn.o", "fp8"), ("mlp.experts.3.up_proj", "nvfp4"):
        tensors, _, expected = read_layer(f"layers/modelopt_{kind}")
        assert torch.equal(wl.load_weight(tensors, config, name=name).dequantize(), expected)
    for name, message in ("attn.out", "is not quantised"), (None, "pass the layer's name"):
        with pytest.raises(wl.CheckpointError, match=message):
            wl.load_weight(tensors, config, name=name)


@pytest.mark.parametrize(
    ("name", "key", "byte", "message"),
    [
        ("ct_mxfp4a16", "weight_scale", 0xFF, "'weight_scale' holds NaN"),
        ("ct_nvfp4", "weight_scale", 0x7F, "'weight_scale' holds NaN"),
        ("ct_nvfp4", "weight_global_scale", 0, "'weight_global_scale' is 0.0"),
        ("ct_fp8", "weight", 0xFF, "'weight' holds NaN"),
        ("ct_fp8", "input_scale", 0, "'input_scale' is 0.0"),
    ],
)
def test_a_tensor_without_a_value_is_named(name, key, byte, message):
    tensors, config, _ = read_layer(f"layers/{name}")
    tensors[key].view(torch.uint8).view(-1)[:4] = byte
    with pytest.raises(wl.CheckpointError, match=message):
        wl.load_weight(tensors, config)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("modelopt_fp8", '"FP8"', '"W4A8_AWQ"', "'quant_algo' is 'W4A8_AWQ'"),
        ("modelopt_fp8_blocks", "128", "64", "'group_size' is 64"),
        ("autoround_mxfp4", '"bits": 4', '"bits": 8', "'bits' is 8"),
        ("autoround_mxfp4", '"mx_fp"', '"mx_int"', "'data_type' is 'mx_int'"),
        ("ct_mxfp4a16", "mxfp4-pack-", "mxfp8-", "'format' is 'mxfp8-quantized'"),
        ("ct_w8a8", '"symmetric": true', '"symmetric": false', "'symmetric' is False"),
        ("ct_nvfp4", '"group_size": 16', '"group_size": 32', "'group_size' is 32"),
    ],
)
def test_other_formats_are_refused_by_name(name, old, new, message):
    config = json.loads(json.dumps(read_layer(f"layers/{name}")[1]).replace(old, new))
    with pytest.raises(wl.CheckpointError, match=message):
        wl.load_weight({}, config)


@pytest.mark.parametrize("value", [7, [7], True])
@pytest.mark.parametrize(
    "key", ["ignore", "config_groups", "sparsity_config", "targets", "weights", "input_activations"]
)
def test_a_setting_of_the_wrong_type_is_named(key, value):
    tensors, config, _ = read_layer("layers/ct_w8a8")
    group = config["config_groups"]["group_0"]
    (group if key in group else config)[key] = value
    with pytest.raises(wl.CheckpointError, match=f"'{key}' must hold a"):
        wl.load_weight(tensors, config, name="up_proj")


def test_saving_never_changes_a_value():
    for name, other, message in ("modelopt_nvfp4", "ct_nvfp4", "inverting"), ("ct_fp8_dynamic", "ct_fp8", "static"):
        weight = wl.load_weight(*read_layer(f"layers/{name}")[:2])
        with pytest.raises(wl.Error, match=message):
            wl.save_weight(weight, read_layer(f"layers/{other}")[1])


def test_a_tools_model_gives_its_logits_with_joined_layers():
    model, expected = (
        wl.nn.join_layers(wl.from_pretrained(FOLDER / "ct_llama_nvfp4a16")),
        load_file(FOLDER / "ct_llama_nvfp4a16" / "logits.safetensors"),
    )
    with wl.simulate(sms=2):
        logits = model(expected["ids"]).logits
    assert (logits - expected["logits"]).abs().max() < 0.02 * expected["logits"].abs().max()


@pytest.mark.parametrize("kind", ERRORS)
def test_a_quantised_model_is_saved_and_loaded(kind, tmp_path):
    model = wl.quantize_model(tiny_llama(), kind, progress=False)
    model.save_pretrained(tmp_path)
    ours, again = (each.model.layers[0].mlp.up_proj.weight for each in (model, wl.from_pretrained(tmp_path)))
    assert again.kind == kind and torch.equal(values(again), values(ours))
