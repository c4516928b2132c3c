import pytest
import torch
from checkpoints import INT4_NAMES, NAMES, read_layer

from warploom.errors import ArgumentError, CheckpointError
from warploom.quant import load_weight, quantize, save_weight

GPTQ, ACT_ORDER, CT = "gptq_v1_sym_g128", "gptq_v1_sym_g128_descact", "ct_w4_asym_g128"


def edited(name, changes):
    """A layer with tensors or config keys replaced. None deletes, and a function transforms."""
    tensors, config, expected = read_layer(name)
    group = config.get("config_groups", {}).get("group_0", {})
    for key, change in changes.items():
        place = next((place for place in (tensors, group.get("weights", {}), group) if key in place), config)
        if change is None:
            del place[key]
        else:
            place[key] = change(place[key]) if callable(change) else change
    return tensors, config, expected


def assert_loads(tensors, config, expected, **options):
    assert torch.equal(load_weight(tensors, config, **options).dequantize(expected.dtype), expected)


@pytest.mark.parametrize("name", NAMES)
def test_every_layer_is_exact(name):
    assert_loads(*read_layer(name))
    assert_loads(*read_layer(name), name="model.layers.0.mlp.up_proj")


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_every_layer_is_exact_on_a_gpu(name):
    tensors, config, expected = read_layer(name)
    assert_loads({key: tensor.cuda() for key, tensor in tensors.items()}, config, expected.cuda())


@pytest.mark.parametrize("name", INT4_NAMES)
def test_writing_gives_back_the_tools_own_tensors(name):
    tensors, config, _ = read_layer(name)
    tensors.pop("bias", None)
    torch.testing.assert_close(save_weight(load_weight(tensors, config), config)[0], tensors, rtol=0, atol=0)


@pytest.mark.parametrize("name", NAMES)
def test_the_default_format_holds_every_layer(name):
    tensors, config, expected = read_layer(name)
    assert_loads(*save_weight(load_weight(tensors, config)), expected)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("awq_g128", {"bits": None, "w_bit": 4, "group_size": None, "q_group_size": 128, "quant_method": None}),
        ("awq_g128", {"version": "GEMM", "backend": "autoawq"}),
        ("awq_g128", {"version": None, "format": "gemm"}),
        (GPTQ, {"quant_method": None, "g_idx": None}),
        (ACT_ORDER, {"desc_act": False}),
        ("gptq_v2_asym_g64", {"checkpoint_format": None, "quant_method": None}),
        (CT, {"format": None, "strategy": None}),
        ("ct_w4_sym_g128_actorder_group", {"actorder": True}),
        ("fp8_block_ue8m0", {"weight_scale_inv": lambda scales: scales.view(torch.uint8)}),
        ("fp8_block", {"weight_block_size": (128, 128), "fmt": "e4m3", "scale_fmt": None}),
    ],
)
def test_other_spellings(name, changes):
    assert_loads(*edited(name, changes))


def test_a_whole_model_config_and_a_scale_named_scale():
    tensors, config, expected = read_layer("fp8_block")
    tensors["scale"] = tensors.pop("weight_scale_inv")
    assert_loads(tensors, {"hidden_size": 256, "compression_config": config}, expected)


def test_a_shard_of_a_reordered_k():
    half = {"qweight": lambda words: words[32:], "g_idx": lambda groups: groups[256:]}
    tensors, config, expected = edited(ACT_ORDER, half)
    assert_loads(tensors, config, expected[:, 256:])


def test_a_short_last_group():
    short = {"qweight": lambda words: words[:56], "g_idx": lambda groups: groups[:448]}
    tensors, config, expected = edited(GPTQ, short)
    assert_loads(tensors, config, expected[:, :448])


def test_per_layer_overrides():
    dynamic = {r"-:.*\.o_proj": {}, r"+:.*\.up_proj": {"group_size": 128}, r".*\.down_proj": {"bits": 3}}
    tensors, config, expected = edited(GPTQ, {"group_size": 32, "dynamic": dynamic})
    assert_loads(tensors, config, expected, name="mlp.up_proj")
    for name, message in ("attn.o_proj", "not quantised"), ("mlp.down_proj", "'bits' is 3"):
        with pytest.raises(CheckpointError, match=f"layer '{name}': .*{message}"):
            load_weight(tensors, config, name=name)


def test_the_closest_config_group_wins():
    tensors, config, expected = read_layer(CT)
    ours = config["config_groups"]["group_0"]
    config["config_groups"] = {
        "rest": {**ours, "weights": {**ours["weights"], "group_size": 32}},
        "mlp": {**ours, "targets": ["re:.*up_proj$"]},
    }
    assert_loads(tensors, config, expected, name="mlp.up_proj")
    for name, message in (None, "pass the layer's name"), ("q_proj", "'group_size' is 32"), ("lm_head", "not quant"):
        with pytest.raises(CheckpointError, match=message):
            load_weight(tensors, config, name=name)


def test_leaving_gate_alone_does_not_mean_gate_proj():
    tensors, config, expected = edited("awq_g128", {"modules_to_not_convert": ["mlp.gate"]})
    assert_loads(tensors, config, expected, name="layers.0.mlp.gate_proj")
    with pytest.raises(CheckpointError, match="not quantised"):
        load_weight(tensors, config, name="layers.0.mlp.gate")


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("awq_g128", {"quant_method": "bitsandbytes"}, "'quant_method' is 'bitsandbytes'"),
        ("awq_g128", {"version": "GEMV"}, "'version' is 'GEMV'"),
        ("awq_g128", {"backend": "llm-awq"}, "'backend' is 'llm-awq'"),
        ("awq_g128", {"bits": 8}, "'bits' is 8"),
        ("awq_g128", {"qzeros": None}, "'qzeros' is missing"),
        ("awq_g128", {"group_size": 64}, r"'scales' has shape \[4, 128\], expected \[8, 128\].*'group_size' is 64"),
        ("awq_g128", {"group_size": 16}, "'group_size' is 16"),
        ("awq_g128", {"quant_method": "gptq", "version": None}, "'scales' has shape"),
        ("awq_g128", {"scales": lambda scales: scales / 0}, "'scales' holds NaN"),
        ("awq_g128", {"qweight": lambda words: words.long()}, "'qweight' is torch.int64"),
        (GPTQ, {"is_marlin_format": True}, "'is_marlin_format' is True"),
        (GPTQ, {"checkpoint_format": "bitblas"}, "'checkpoint_format' is 'bitblas'"),
        (GPTQ, {"rotation": "hadamard"}, "'rotation' is set"),
        ("layers/autoround_gptqmodel", {"rotation_config": {"block_size": 32}}, "'rotation_config' is set"),
        ("layers/autoround_mxfp4", {"spinquant_config": {"r4": True}}, "'spinquant_config' is set"),
        (GPTQ, {"pack_dtype": "int16"}, "'pack_dtype' is 'int16'"),
        (GPTQ, {"qzeros": lambda words: words + 0x11111111}, r"zero points \[9\].*'checkpoint_format'"),
        (GPTQ, {"checkpoint_format": "gptq_v2"}, r"zero points \[7\]"),
        (GPTQ, {"group_size": 256}, "'group_size' is 256"),
        (GPTQ, {"g_idx": lambda groups: groups + 1}, "'g_idx' names groups 1 to 4"),
        (GPTQ, {"qweight": lambda words: words[:-1]}, r"'g_idx' has shape \[512\], expected \[504\]"),
        (ACT_ORDER, {"g_idx": None}, "'g_idx' is missing"),
        (ACT_ORDER, {"group_size": 64}, "'group_size' is 64"),
        ("gptq_v2_asym_g64", {"format": "gptq"}, "contradict"),
        (CT, {"num_bits": 2}, "'num_bits' is 2"),
        (CT, {"type": "float"}, "'type' is 'float'"),
        (CT, {"format": "marlin-24"}, "'format' is 'marlin-24'"),
        (CT, {"input_activations": {"num_bits": 8}}, "'input_activations'"),
        (CT, {"transform_config": {"config_groups": {"u": {}}}}, "'transform_config'"),
        (CT, {"sparsity_config": {"format": "sparse-24-bitmask"}}, "'sparsity_config'"),
        (CT, {"weight_zero_point": None}, "'weight_zero_point' is missing"),
        (CT, {"symmetric": True}, "'symmetric' is true"),
        (CT, {"weight_shape": lambda shape: shape * 2}, "'weight_packed' has shape"),
        ("ct_w4_sym_g128_actorder_group", {"weight_g_idx": None}, "'weight_g_idx' is missing"),
        ("ct_fp8_block", {"strategy": "group"}, "'strategy' is 'group'"),
        ("fp8_block", {"weight_block_size": None}, r"'weight_scale_inv' has shape .*, expected \[1, 1\]"),
        ("fp8_block", {"weight_block_size": [64, 64]}, r"'weight_block_size' is \[64, 64\]"),
        ("fp8_block", {"activation_scheme": "static"}, "'activation_scheme' is 'static'"),
        ("fp8_block", {"weight": lambda values: values.view(torch.float8_e5m2)}, "'weight' is torch.float8_e5m2"),
        ("fp8_block_ragged_n", {"weight_scale_inv": lambda scales: scales.T}, r"\[3, 2\], expected \[2, 3\]"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(name, changes, message):
    with pytest.raises(CheckpointError, match=message):
        load_weight(*edited(name, changes)[:2])


@pytest.mark.parametrize(
    ("name", "message"), [(GPTQ, "symmetric"), ("awq_g32_bias", "group size of 32"), ("fp8_block", "'fp8' format")]
)
def test_a_format_that_would_lose_values_is_refused(name, message):
    with pytest.raises(ArgumentError, match=message):
        save_weight(quantize(torch.ones(16, 128), "int4"), read_layer(name)[1])


@pytest.mark.parametrize(("k", "declared"), [(256, True), (576, False)])
def test_fp8_activations_are_declared_only_in_whole_groups(k, declared):
    _, config = save_weight(quantize(torch.ones(16, k), "fp8"))
    assert (config["config_groups"]["group_0"]["input_activations"] is not None) == declared


@pytest.mark.parametrize(("packing", "name"), [("auto_gptq", "gptq_v1_sym_g128"), ("auto_awq", "awq_g128")])
def test_autoround_s_settings_for_one_layer_are_followed(packing, name):
    tensors, _, expected = read_layer(name)
    layers = {"mlp.up": {"bits": 4, "group_size": 128}, ".*down": {"bits": 16}, "attn.(q|k)": {"group_size": 128}}
    config = {"quant_method": "auto-round", "packing_format": f"auto_round:{packing}", "extra_config": layers}
    config |= {"bits": 4, "group_size": 32}
    assert torch.equal(load_weight(tensors, config, name="mlp.up").dequantize(), expected)
    assert torch.equal(load_weight(tensors, config, name="attn.k").dequantize(), expected)
    with pytest.raises(CheckpointError, match="'bits' is 16"):
        load_weight(tensors, config, name="mlp.down")


@pytest.mark.parametrize("key", ["modules_to_not_convert", "dynamic"])
def test_a_long_list_of_patterns_is_not_compiled_again_for_each_layer(key, monkeypatch):
    tensors, config, expected = read_layer(GPTQ if key == "dynamic" else "awq_g128")
    names = [f"layers.{number}.router" for number in range(1000)]
    config = config | {key: {f"-:{name}": {} for name in names} if key == "dynamic" else names}
    assert_loads(tensors, config, expected, name="layers.0.up")
    with monkeypatch.context() as patch:
        patch.setattr("re._compiler.compile", None)
        assert_loads(tensors, config, expected, name="layers.1.up")
