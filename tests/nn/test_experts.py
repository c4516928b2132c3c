"""Models with experts. A torch product stands in for the kernels, which test_with_kernels.py puts back."""

import copy
import json
import re
from pathlib import Path

import pytest
import torch
import transformers
from architectures import with_values_of
from checkpoints import FOLDER
from safetensors.torch import load_file
from tiny_models import FAMILIES, edit_json, edit_tensors, logits, tiny_mixture

import warploom as wl
from warploom.nn.experts import Experts
from warploom.quant.kinds import KINDS

BLOCK = "model.layers.0.mlp.experts"
every_family = pytest.mark.parametrize("family", FAMILIES)


def quantized(family, kind, **options):
    return wl.quantize_model(tiny_mixture(family), kind, progress=False, **options)


def assert_near(found, expected):
    assert (found.float() - expected).norm() < 0.004 * expected.float().norm()


def assert_same_files(first, second):
    first, second = (load_file(folder / "model.safetensors") for folder in (first, second))
    assert first.keys() == second.keys()
    for key, tensor in first.items():
        assert torch.equal(tensor.to(second[key].dtype).double(), second[key].double()), key


def resident_share(file):
    """How much of a file this process has in memory, through all its mappings."""
    mappings = re.findall(rf"(?s){re.escape(str(file))}\n.*?Rss: +(\d+) kB", Path("/proc/self/smaps").read_text())
    assert mappings, "tensors that need no copy should stay mapped"
    return 1024 * sum(map(int, mappings)) / file.stat().st_size


@pytest.mark.skipif(not Path("/proc/self/smaps").exists(), reason="needs Linux's account of mappings")
@pytest.mark.parametrize(("family", "kind"), [("mixtral", None), ("gpt_oss", None), ("mixtral", "int4")])
def test_copied_experts_leave_no_pages_of_their_file_in_memory(family, kind, tmp_path):
    model = tiny_mixture(family, intermediate_size=8192)
    (wl.quantize_model(model, kind, skip="experts", progress=False) if kind else model).save_pretrained(tmp_path)
    loaded = wl.from_pretrained(tmp_path)
    assert resident_share(tmp_path / "model.safetensors") < 0.5
    assert isinstance(loaded.get_submodule(BLOCK), Experts) == (kind is None)
    assert torch.equal(loaded.state_dict()[f"{BLOCK}.gate_up_proj"], model.state_dict()[f"{BLOCK}.gate_up_proj"])


@every_family
def test_16_bit_experts_load_as_transformers_loads_them(family, tmp_path):
    tiny_mixture(family).save_pretrained(tmp_path / "in", max_shard_size="200KB")
    ours = wl.from_pretrained(tmp_path / "in", dtype=torch.bfloat16)
    theirs = wl.convert_model(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "in", dtype=torch.bfloat16))
    assert repr(ours) == repr(theirs) and vars(ours.config).keys() == vars(theirs.config).keys()
    assert torch.equal(logits(ours), logits(theirs))
    for name, model in ("ours", ours), ("theirs", theirs):
        wl.quantize_model(model, "int4", progress=False).save_pretrained(tmp_path / name)
    assert_same_files(tmp_path / "theirs", tmp_path / "ours")


def test_16_bit_experts_load_from_a_pickle_and_with_other_mathematics(tmp_path):
    (model := tiny_mixture("qwen3_moe")).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="stay as they are: their gate is none of silu"):
        assert not isinstance(wl.from_pretrained(tmp_path, hidden_act="tanh").get_submodule(BLOCK), Experts)
    torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
    assert torch.equal(logits(wl.from_pretrained(tmp_path, use_safetensors=False)), logits(wl.convert_model(model)))


@every_family
def test_converted_experts_keep_their_logits_and_their_files(family, tmp_path):
    dense = tiny_mixture(family)
    model = wl.convert_model(copy.deepcopy(dense))
    assert isinstance(model.get_submodule(BLOCK), Experts)
    assert_near(logits(model), logits(dense))
    dense.save_pretrained(tmp_path / "theirs")
    wl.from_pretrained(tmp_path / "theirs").save_pretrained(tmp_path / "ours")
    assert_same_files(tmp_path / "theirs", tmp_path / "ours")
    expected = logits(wl.convert_model(quantized(family, "int4")))  # torch's own head may differ in its last bit
    assert torch.equal(logits(wl.quantize_model(model, "int4", progress=False)), expected)


@pytest.mark.parametrize(
    ("family", "kind"),
    [*(("qwen3_moe", kind) for kind in KINDS), *((f, k) for f in FAMILIES[1:] for k in ("int4", "fp8"))],
)
def test_quantise_save_and_reload(family, kind, tmp_path, recwarn):
    model = quantized(family, kind)
    assert model.get_submodule(BLOCK).weights.down.first.kind == kind
    assert not [each for each in recwarn if "experts" in str(each.message)]
    assert_near(logits(model), logits(with_values_of(model, tiny_mixture(family))))
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(wl.from_pretrained(tmp_path)), logits(model))


def test_mixtral_is_saved_under_its_own_names(tmp_path):
    quantized("mixtral", "int4").save_pretrained(tmp_path)
    keys = load_file(tmp_path / "model.safetensors").keys()
    assert {f"model.layers.0.block_sparse_moe.{end}" for end in ("experts.3.w2.weight_packed", "gate.weight")} <= keys


@pytest.mark.parametrize("name", sorted(path.parent.name for path in FOLDER.glob("*/config.json")))
def test_a_tool_s_checkpoint_is_saved_as_it_came(name, tmp_path):
    wl.from_pretrained(FOLDER / name).save_pretrained(tmp_path)
    assert_same_files(FOLDER / name, tmp_path)


def test_gpt_oss_is_saved_in_its_own_format_if_only_its_experts_are_quantised(tmp_path):
    model = quantized("gpt_oss", "mxfp4", skip="self_attn")
    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["quantization_config"]["quant_method"] == "mxfp4"
    assert load_file(tmp_path / "model.safetensors")[f"{BLOCK}.down_proj_blocks"].shape == (4, 128, 3, 16)
    assert torch.equal(logits(wl.from_pretrained(tmp_path)), logits(model))


@pytest.mark.parametrize(("family", "kind"), [("qwen3_moe", "nvfp4"), ("gpt_oss", "fp8"), ("gpt_oss", None)])
def test_a_state_loads_in_place_and_casts_leave_packed_tensors_alone(family, kind):
    model, other = (tiny_mixture(family, seed=seed) for seed in (0, 1))
    for each in model, other:
        wl.quantize_model(each, kind, progress=False) if kind else wl.convert_model(each)
    addresses = [each.data_ptr() for each in model.buffers()]
    model.load_state_dict(other.state_dict())
    assert torch.equal(logits(model), logits(other)) and addresses == [each.data_ptr() for each in model.buffers()]
    types = [each.dtype for each in model.get_submodule(BLOCK).buffers()]
    assert types == [each.dtype for each in model.bfloat16().get_submodule(BLOCK).buffers()]
    assert model.to("meta").get_submodule(BLOCK).weights.down.device.type == "meta"


def test_skipped_experts_stay_and_reload(tmp_path, recwarn):
    model = quantized("qwen3_moe", "int4", skip="experts")
    assert not isinstance(model.get_submodule(BLOCK), Experts) and not [w for w in recwarn if "stay" in str(w.message)]
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(wl.from_pretrained(tmp_path)), logits(model))


@pytest.mark.parametrize(("family", "changes"), [("qwen3_moe", {"hidden_act": "tanh"}), ("gpt_oss", {})])
def test_experts_with_other_mathematics_stay_with_a_warning(family, changes):
    model = tiny_mixture(family, **changes)
    model.get_submodule(BLOCK).limit = 7.5
    with pytest.warns(UserWarning, match=f"'{BLOCK}', stay as they are: their gate is none of silu"):
        assert not isinstance(wl.convert_model(model).get_submodule(BLOCK), Experts)


@pytest.mark.parametrize("name", ["gelu", "gelu_pytorch_tanh", "relu", "relu2"])
def test_activations_are_told_apart(name):
    block = wl.convert_model(tiny_mixture("qwen3_moe", hidden_act=name)).get_submodule(BLOCK)
    assert block.activation == name.replace("pytorch_", "")


@pytest.mark.parametrize("calibrated", [True, False])
def test_nvfp4_experts_ask_for_4_bit_activations_if_all_have_a_scale(tmp_path, calibrated):
    quantized("qwen3_moe", "nvfp4", skip="self_attn").save_pretrained(tmp_path / "in")

    def ask(config):
        group = config["quantization_config"]["config_groups"]["group_0"]
        group["input_activations"] = group["weights"] | {"dynamic": "local"}

    def with_scales(tensors):
        layers = [key.removesuffix("weight_scale") for key in tensors if key.endswith("weight_scale")]
        for layer in layers:
            tensors[f"{layer}input_global_scale"] = torch.tensor([2.0 * calibrated if "experts.1." in layer else 3.0])

    edit_json(tmp_path / "in/config.json", ask)
    edit_tensors(tmp_path / "in", with_scales)
    (loaded := wl.from_pretrained(tmp_path / "in")).save_pretrained(tmp_path / "out")
    scales = loaded.get_submodule(BLOCK).weights.gate_up.parts.get("activation_scale")
    assert scales.flatten().tolist() == [3, 2, 3, 3] if calibrated else scales is None
    assert_same_files(tmp_path / "in", tmp_path / "out")


def test_static_scales_of_experts_give_way_to_dynamic_ones_but_are_saved_again(tmp_path):
    model = quantized("qwen3_moe", "fp8_rowwise", skip="self_attn")
    model.save_pretrained(tmp_path / "in")

    def static(config):
        config["quantization_config"]["config_groups"]["group_0"]["input_activations"].update(
            dynamic=False, strategy="tensor"
        )

    def with_scales(tensors):
        layers = [key.removesuffix("weight_scale") for key in tensors if key.endswith("weight_scale")]
        tensors.update({f"{layer}input_scale": torch.rand(1) + 1 for layer in layers})

    edit_json(tmp_path / "in/config.json", static)
    edit_tensors(tmp_path / "in", with_scales)
    (loaded := wl.from_pretrained(tmp_path / "in")).save_pretrained(tmp_path / "out")
    assert torch.equal(logits(loaded), logits(model))
    assert_same_files(tmp_path / "in", tmp_path / "out")


@pytest.mark.parametrize(
    ("kind", "config", "names"),
    [
        ("int4", {"quant_method": "awq", "bits": 4, "group_size": 128}, ["w1", "w3", "w2"]),
        ("int4", {"quant_method": "gptq", "bits": 4, "group_size": 128}, ["gate_proj", "up_proj", "down_proj"]),
        ("fp8", {"quant_method": "fp8", "weight_block_size": [128, 128]}, ["w1", "w3", "w2"]),
    ],
)
def test_experts_load_from_any_format_of_a_layer_under_either_set_of_names(kind, config, names, tmp_path):
    model = quantized("mixtral", kind, skip="self_attn")
    model.save_pretrained(tmp_path / "in")
    gate_up, down, *_ = model.get_submodule(BLOCK).weights

    def rewrite(tensors):
        without(".experts.")(tensors)
        for at in range(4):
            halves = (gate_up[at].section(rows, slice(None)) for rows in (slice(128), slice(128, None)))
            for name, weight in zip(names, [*halves, down[at]]):
                for leaf, tensor in wl.save_weight(weight, config)[0].items():
                    tensors[f"model.layers.0.block_sparse_moe.experts.{at}.{name}.{leaf}"] = tensor.clone()

    edit_tensors(tmp_path / "in", rewrite)
    edit_json(tmp_path / "in/config.json", lambda settings: settings.update(quantization_config=config))
    (loaded := wl.from_pretrained(tmp_path / "in")).save_pretrained(tmp_path / "out")
    assert torch.equal(logits(loaded), logits(model))
    assert_same_files(tmp_path / "in", tmp_path / "out")


def save_with_fused_fp8(folder, transposed, width=256):
    """A Qwen3-VL whose experts alone are quantised. Returns transformers' model over the values that they stand for."""
    text = {"hidden_size": 256, "head_dim": 128, "num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 96}
    text |= {"num_hidden_layers": 1, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": width}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "deepstack_visual_indexes": []}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision | {"out_hidden_size": 256})
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float16).eval()
    model.save_pretrained(folder)

    def quantise(tensors):
        for key, own in model.state_dict().items():
            if ".experts." in key:
                values = torch.randn(own.shape).to(torch.float8_e4m3fn)
                scales = 2.0 ** -torch.randint(3, 8, (4, own.shape[1] // 128, -(-own.shape[2] // 128)))
                own.copy_(values.float() * torch.kron(scales, torch.ones(1, 128, 128))[..., : own.shape[2]])
                for name, part in (key, values), (f"{key}_scale_inv", scales):
                    tensors[name] = (part.mT if transposed else part).contiguous()

    edit_tensors(folder, quantise)
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    edit_json(folder / "config.json", lambda config: config.update(quantization_config=settings))
    return model


@pytest.mark.parametrize("width", [128, 256])  # so each of the matrices is square once
@pytest.mark.parametrize("transposed", [False, True])
def test_fused_fp8_experts_load_and_are_saved_as_they_came(transposed, width, tmp_path):
    dense = save_with_fused_fp8(tmp_path / "in", transposed, width)
    (loaded := wl.from_pretrained(tmp_path / "in")).save_pretrained(tmp_path / "out")
    assert loaded.model.language_model.layers[0].mlp.experts.weights.down.first.kind == "fp8"
    assert_near(logits(loaded), logits(dense))
    assert_same_files(tmp_path / "in", tmp_path / "out")


def test_fused_fp8_experts_need_their_scales_and_whole_blocks(tmp_path):
    save_with_fused_fp8(tmp_path, True, width=64)
    with pytest.raises(wl.CheckpointError, match="gate and up share blocks"):
        wl.from_pretrained(tmp_path)
    save_with_fused_fp8(tmp_path, True)
    edit_tensors(tmp_path, without("down_proj_scale_inv"))
    with pytest.raises(wl.CheckpointError, match="'down_proj_scale_inv' is missing"):
        wl.from_pretrained(tmp_path)


def test_later_blocks_are_left_out_only_on_request(tmp_path):
    wl.quantize_model(tiny_mixture("qwen3_moe", num_hidden_layers=2), "int4", progress=False).save_pretrained(tmp_path)
    assert len(wl.from_pretrained(tmp_path, num_hidden_layers=1).model.layers) == 1
    edit_json(tmp_path / "config.json", lambda settings: settings.update(num_hidden_layers=1))
    with pytest.raises(wl.CheckpointError, match=r"no place for 'model\.layers\.1\."):
        wl.from_pretrained(tmp_path)


def test_a_format_that_we_do_not_read_is_refused_before_any_weight_is_read(tmp_path, monkeypatch):
    quantized("qwen3_moe", "int4", skip="self_attn").save_pretrained(tmp_path)
    monkeypatch.setattr(transformers.PreTrainedModel, "_load_pretrained_model", None)
    for key, value, message in ("actorder", "group", "act-order"), ("num_bits", 3, "'num_bits' is 3"):

        def change(settings, key=key, value=value):
            settings["quantization_config"]["config_groups"]["group_0"]["weights"][key] = value

        edit_json(tmp_path / "config.json", change)
        with pytest.raises(wl.CheckpointError, match=message):
            wl.from_pretrained(tmp_path)


def without(*parts):
    return lambda tensors: [tensors.pop(key) for key in list(tensors) if any(part in key for part in parts)]


def adding(end, tensor):
    return lambda tensors: tensors.update({f"{BLOCK}.{end}": tensor})


def in_16_bits(tensors):
    without("1.up_proj")(tensors)
    tensors[f"{BLOCK}.1.up_proj.weight"] = torch.zeros(256, 128).half()


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (
            "ct_qwen3_moe_w4a16",
            without("2.up_proj.weight_scale"),
            "layer '2.up_proj': tensor 'weight_scale' is missing",
        ),
        ("ct_qwen3_moe_w4a16", without("experts.3."), "layer '3.gate_proj'.* is missing"),
        ("ct_qwen3_moe_w4a16", adding("4.up_proj.weight_shape", torch.ones(2).long()), "no place for '4.up_proj'"),
        ("ct_qwen3_moe_w4a16", adding("0.up_proj.bias", torch.ones(256)), "'0.up_proj.bias' has no place"),
        ("ct_qwen3_moe_w4a16", adding("0.up_proj.weight_g_idx", torch.arange(128)[:5]), "'weight_g_idx' has shape"),
        ("ct_qwen3_moe_w4a16", in_16_bits, r"1\.up_proj'.* are quantised differently"),
        ("gpt_oss_moe_mxfp4", without("down_proj_scales"), "'down_proj_scales' is missing"),
        ("gpt_oss_moe_mxfp4", without("gate_up_proj_bias"), "'gate_up_proj_bias' is missing"),
        ("gpt_oss_moe_mxfp4", adding("down_proj_scales", torch.full([4, 128, 5], 255).byte()), "NaN"),
        (
            "gpt_oss_moe_mxfp4",
            adding("down_proj_blocks", torch.zeros(4, 128, 4, 16).byte()),
            r"expected \[4, 128, 5, 16",
        ),
    ],
)
def test_damaged_experts_are_named(name, change, message, tmp_path):
    for file in "config.json", "model.safetensors":
        (tmp_path / file).write_bytes((FOLDER / name / file).read_bytes())
    edit_tensors(tmp_path, change)
    with pytest.raises(wl.CheckpointError, match=f"model.safetensors.*{BLOCK}") as caught:
        wl.from_pretrained(tmp_path)
    caught.match(message)


def test_quantised_experts_with_other_mathematics_are_refused():
    with pytest.raises(wl.CheckpointError, match="cannot run them: their gate is none of"):
        wl.from_pretrained(FOLDER / "ct_qwen3_moe_w4a16", hidden_act="tanh")


@pytest.mark.parametrize("kind", ["int4", None])
def test_offloaded_experts_run(kind, tmp_path):
    pytest.importorskip("accelerate")
    model = tiny_mixture("qwen3_moe", num_hidden_layers=2)
    (wl.quantize_model(model, kind) if kind else wl.convert_model(model)).save_pretrained(tmp_path / "in")
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    places["model.layers.1"] = "disk"
    loaded = wl.from_pretrained(tmp_path / "in", device_map=places, offload_folder=tmp_path / "aside")
    assert isinstance(loaded.model.layers[1].mlp.experts, Experts) and torch.equal(logits(loaded), logits(model))


def test_an_adapter_of_experts_runs_on_16_bit_ones_and_is_refused_by_quantised_ones(tmp_path):
    peft = pytest.importorskip("peft")
    targets = {"target_modules": ["q_proj"], "target_parameters": ["mlp.experts.down_proj"]}
    adapted = peft.get_peft_model(tiny_mixture("qwen3_moe"), peft.LoraConfig(r=4, init_lora_weights=False, **targets))
    adapted.save_pretrained(tmp_path)
    ours = peft.PeftModel.from_pretrained(wl.convert_model(tiny_mixture("qwen3_moe")), tmp_path)
    assert_near(logits(ours), logits(adapted))
    with pytest.raises(wl.CheckpointError, match="cannot take an adapter"), pytest.warns(match="no parameter"):
        peft.PeftModel.from_pretrained(quantized("qwen3_moe", "int4"), tmp_path)


def test_a_router_that_is_a_linear_layer_stays_in_16_bits():
    sizes = {"vocab_size": 96, "hidden_size": 128, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.Qwen2MoeConfig(
        **sizes,
        num_key_value_heads=2,
        num_hidden_layers=1,
        num_experts=4,
        moe_intermediate_size=64,
        shared_expert_intermediate_size=64,
    )
    model = wl.quantize_model(transformers.Qwen2MoeForCausalLM(config).half(), "int4", progress=False)
    assert type(model.model.layers[0].mlp.shared_expert_gate) is torch.nn.Linear
    assert "model.layers.0.mlp.gate" in model.config.quantization_config["ignore"]
