import codecs
import json
import sys

import pytest
import torch
from checkpoints import FOLDER, NAMES, read_layer
from safetensors.torch import load_file
from tiny_models import TOKENS, edit_json, edit_tensors, logits, tiny_llama

from warploom.errors import ArgumentError, CheckpointError
from warploom.nn import Linear, convert_model, from_pretrained, quantize_model

UP = "model.layers.0.mlp.up_proj"


def ours(model):
    return {name.rpartition(".")[2] for name, module in model.named_modules() if isinstance(module, Linear)}


def write_checkpoint(folder, name):
    """A model whose up_proj is a layer written by the format's own tool. Returns that layer's weight."""
    layer, config, expected = read_layer(name)
    model = tiny_llama(intermediate_size=expected.shape[0], hidden_size=expected.shape[1])
    model.config.quantization_config = config
    model.save_pretrained(folder)

    def swap(tensors):
        del tensors[f"{UP}.weight"]
        tensors.update({f"{UP}.{key}": tensor for key, tensor in layer.items()})

    edit_tensors(folder, swap)
    return expected


def test_convert_keeps_values_and_ties(tmp_path):
    model = tiny_llama(tie_word_embeddings=True)
    before = logits(model)
    assert len(ours(convert_model(model))) == 8 and model.lm_head.weight is model.model.embed_tokens.weight
    torch.testing.assert_close(logits(model), before, atol=5e-3, rtol=0)
    model.save_pretrained(tmp_path)
    loaded = from_pretrained(tmp_path)
    assert ours(loaded) == ours(model) and torch.equal(logits(loaded), logits(model))


@pytest.mark.parametrize("kind", ["int4", "fp8"])
@pytest.mark.parametrize("include_head", [False, True])
def test_quantise_save_and_reload_in_shards(kind, include_head, tmp_path):
    model = tiny_llama(torch.bfloat16, hidden_size=192, attention_bias=True, tie_word_embeddings=True)
    before = logits(model)
    quantize_model(model, kind, skip=["k_proj", "layers.*.v_proj", "re:.*gate"], include_head=include_head)
    assert ours(model) - {"lm_head"} == {"q_proj", "o_proj", "up_proj", "down_proj"}
    assert ("lm_head" in ours(model)) == include_head
    assert 0 < (logits(model) - before).norm() < 0.25 * before.norm()

    model.save_pretrained(tmp_path, max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    loaded = from_pretrained(tmp_path)
    assert ours(loaded) == ours(model) and torch.equal(logits(loaded), logits(model))
    assert loaded.config.quantization_config == model.config.quantization_config
    assert loaded.generate(TOKENS, max_new_tokens=2, min_new_tokens=2).shape == (1, 8)


@pytest.mark.parametrize(
    ("widths", "sizes"),
    [([256, 384], [128, 128]), ([576, 1536], [64, 64]), ([96, 128], [32, 32]), ([40, 128], [-1, 128])],
)
def test_groups_shrink_until_they_divide_k(widths, sizes):
    model = torch.nn.Sequential(*(torch.nn.Linear(k, 8) for k in widths))
    assert [layer.weight.group_size for layer in quantize_model(model, "int4")] == sizes


def test_a_model_with_two_group_sizes_reloads(tmp_path):
    model = quantize_model(tiny_llama(intermediate_size=100), "int4")
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(from_pretrained(tmp_path)), logits(model))


def test_an_error_leaves_the_model_as_it_was():
    model = tiny_llama()
    with pytest.raises(ArgumentError, match="'dwon_proj' in `skip` names no module"):
        quantize_model(model, "int4", skip="dwon_proj")
    model.get_submodule(UP).weight.data[0, 0] = torch.nan
    with pytest.raises(ArgumentError, match=f"layer '{UP}': weight holds NaN"):
        quantize_model(model, "int4")
    assert not ours(model) and not hasattr(model.config, "quantization_config")
    with pytest.raises(ArgumentError, match="quantised already"):
        quantize_model(quantize_model(model, "fp8", skip="mlp"), "int4")


@pytest.mark.parametrize("name", NAMES)
def test_every_format_loads_exactly_and_saves_as_itself(name, tmp_path):
    expected = write_checkpoint(tmp_path / "first", name)
    model = from_pretrained(tmp_path / "first", dtype=torch.bfloat16)
    layer = model.get_submodule(UP)
    assert ours(model) == {"up_proj"} and model.dtype == torch.bfloat16
    assert torch.equal(layer.weight.dequantize(expected.dtype), expected)
    assert (layer.bias is not None) == (name == "awq_g32_bias")

    model.save_pretrained(tmp_path / "second")
    assert json.loads((tmp_path / "second/config.json").read_text())["quantization_config"] == read_layer(name)[1]
    assert torch.equal(logits(from_pretrained(tmp_path / "second")), logits(model))


def test_an_old_gptq_folder(tmp_path):
    expected = write_checkpoint(tmp_path, "gptq_v1_sym_g128")
    edit_json(tmp_path / "config.json", lambda config: config.pop("quantization_config"))
    settings = {"bits": 4, "group_size": 128, "desc_act": False, "model_file_base_name": "gptq_model-4bit-128g"}
    (tmp_path / "quantize_config.json").write_text(json.dumps(settings))
    (tmp_path / "model.safetensors").rename(tmp_path / "gptq_model-4bit-128g.safetensors")
    model = from_pretrained(tmp_path, attn_implementation="eager", use_cache=False, local_files_only=True)
    assert torch.equal(model.get_submodule(UP).weight.dequantize(), expected)
    assert (model.config._attn_implementation, model.config.use_cache) == ("eager", False)


def truncate(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])


def configure(**changes):
    return lambda folder: edit_json(
        folder / "config.json", lambda config: config["quantization_config"].update(changes)
    )


def tensors_changed(change):
    return lambda folder: edit_tensors(folder, change)


def added(*keys):
    return tensors_changed(lambda tensors: tensors.update({key: torch.full([1], 0.25) for key in keys}))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (truncate, "model.safetensors is truncated"),
        (configure(bits=8), f"model.safetensors, layer '{UP}': config key 'bits' is 8"),
        (configure(group_size=64), f"model.safetensors, layer '{UP}': tensor 'scales' has shape"),
        (configure(quant_method="hqq"), "'quant_method' is 'hqq'"),
        (configure(modules_to_not_convert=["mlp"]), f"layer '{UP}'.* not quantised"),
        (tensors_changed(lambda tensors: tensors.pop(f"{UP}.qzeros")), f"layer '{UP}': tensor 'qzeros' is missing"),
        (tensors_changed(lambda tensors: tensors.pop("model.norm.weight")), "missing.*model.norm.weight"),
        (added(f"{UP}.pre_quant_scale"), f"'{UP}.pre_quant_scale' has no place in the 'awq' format"),
        (added("model.layers.0.self_attn.q_norm.weight"), "no place for 'model.layers.0.self_attn.q_norm.weight'"),
        (added("model.layers.0.self_attn.q_proj.bias"), "no place for 'model.layers.0.self_attn.q_proj.bias'"),
        (added("model.layers.1.input_layernorm.weight"), "no place for 'model.layers.1.input_layernorm.weight'"),
        (
            tensors_changed(lambda tensors: tensors.update({"model.experts.0.qweight": torch.zeros(1).int()})),
            "'model.experts.0' is quantised, but the model has nothing there, which are not experts",
        ),
    ],
)
def test_a_bad_checkpoint_is_named(damage, message, tmp_path):
    write_checkpoint(tmp_path, "awq_g128")
    damage(tmp_path)
    with pytest.raises(CheckpointError, match=message) as caught:
        from_pretrained(tmp_path)
    assert str(tmp_path) in str(caught.value)


def test_a_missing_shard_is_named(tmp_path):
    quantize_model(tiny_llama(), "int4").save_pretrained(tmp_path, max_shard_size="200KB")
    shard = max(tmp_path.glob("*.safetensors"))
    shard.unlink()
    with pytest.raises(CheckpointError, match=shard.name):
        from_pretrained(tmp_path)


def test_a_truncated_shard_of_a_dense_model_is_named(tmp_path):
    tiny_llama().save_pretrained(tmp_path, max_shard_size="400KB")
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(CheckpointError, match=shard.name):
        from_pretrained(tmp_path)


def test_tensors_that_do_not_matter_are_let_pass(tmp_path):
    model = tiny_llama(num_hidden_layers=2)
    model.save_pretrained(tmp_path)
    added("v_head.summary.weight", "model.layers.0.self_attn.rotary_emb.inv_freq", "model.norm.mine")(tmp_path)
    with pytest.raises(CheckpointError, match=r"no place for 'model.norm.mine', and"):
        from_pretrained(tmp_path)
    assert torch.equal(logits(from_pretrained(tmp_path, ignore_tensors="mine")), logits(convert_model(model)))
    assert len(from_pretrained(tmp_path, ignore_tensors=["norm.mine"], num_hidden_layers=1).model.layers) == 1


def test_scales_for_other_engines_are_saved_again(tmp_path):
    keys = ["model.layers.0.self_attn.k_scale", "model.layers.0.self_attn.v_proj.v_scale", f"{UP}.input_scale"]
    write_checkpoint(tmp_path / "first", "fp8_block")
    added(*keys)(tmp_path / "first")
    keys.append("model.layers.0.self_attn.q_zero_point")  # which llm-compressor writes in FP8
    edit_tensors(tmp_path / "first", lambda found: found.update({keys[-1]: found[keys[0]].to(torch.float8_e4m3fn)}))
    from_pretrained(tmp_path / "first").save_pretrained(tmp_path / "second")
    saved = load_file(tmp_path / "second/model.safetensors")
    assert [saved[key].item() for key in keys] == [0.25] * 4


def test_modelopt_s_own_settings_are_saved_again(tmp_path):
    from_pretrained(folder := FOLDER / "modelopt_llama_nvfp4").save_pretrained(tmp_path)
    assert (tmp_path / "hf_quant_config.json").read_bytes() == (folder / "hf_quant_config.json").read_bytes()


def test_fp8_with_one_scale_loads_under_transformers_names_and_keeps_them(tmp_path):
    from transformers.integrations.finegrained_fp8 import FP8Linear

    layer, _, expected = read_layer("layers/modelopt_fp8")
    model = tiny_llama(intermediate_size=expected.shape[0], hidden_size=expected.shape[1])
    model.set_submodule(UP, theirs := FP8Linear(*expected.shape[::-1], activation_scheme="static"))
    names = {"weight": "weight", "weight_scale_inv": "weight_scale", "activation_scale": "input_scale"}
    theirs.load_state_dict({key: layer[name] for key, name in names.items()})
    model.config.quantization_config = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    model.save_pretrained(tmp_path)
    (loaded := from_pretrained(tmp_path)).save_pretrained(tmp_path / "again")
    weight = loaded.get_submodule(UP).weight
    assert torch.equal(weight.dequantize(torch.float32), expected) and weight.input_scale == layer["input_scale"]
    saved = load_file(tmp_path / "again/model.safetensors")
    assert all(torch.equal(saved[f"{UP}.{key}"].float(), layer[name].float()) for key, name in names.items())


def test_an_old_modelopt_folder_is_never_taken_for_a_dense_one(tmp_path):
    tiny_llama().save_pretrained(tmp_path)
    weight = load_file(tmp_path / "model.safetensors")[f"{UP}.weight"].to(torch.float8_e4m3fn)
    edit_tensors(tmp_path, lambda tensors: tensors.update({f"{UP}.weight": weight}))
    added(f"{UP}.weight_scale")(tmp_path)
    with pytest.raises(CheckpointError, match=f"no place for '{UP}.weight_scale'"):
        from_pretrained(tmp_path)
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "W4A8_AWQ"}}')
    with pytest.raises(CheckpointError, match="'quant_algo' is 'W4A8_AWQ'"):
        from_pretrained(tmp_path)


@pytest.mark.parametrize("marked_in", ["quantize_config.json", "capitals", "both, differently"])
def test_gptq_v2_is_never_read_as_v1(marked_in, tmp_path):
    expected = write_checkpoint(tmp_path, "gptq_v2_asym_g64")
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": False}
    said = {"capitals": {"CHECKPOINT_FORMAT": "GPTQ_V2"}, "both, differently": {"format": "gptq"}}.get(marked_in, {})
    edit_json(tmp_path / "config.json", lambda config: config.update(quantization_config=settings | said))
    if marked_in != "capitals":
        (tmp_path / "quantize_config.json").write_text(json.dumps({**settings, "checkpoint_format": "gptq_v2"}))
    if marked_in == "both, differently":
        with pytest.raises(CheckpointError, match=r"quantize_config.json.*'gptq_v2', but config.json as 'gptq'"):
            from_pretrained(tmp_path)
        return
    from_pretrained(tmp_path).save_pretrained(tmp_path / "again")
    assert torch.equal(from_pretrained(tmp_path / "again").get_submodule(UP).weight.dequantize(), expected)


@pytest.mark.parametrize("name", ["gptq_model-4bit-128g.safetensors", "llama-4bit.act-order.safetensors"])
def test_the_only_weights_in_a_folder_are_found(name, tmp_path):
    expected = write_checkpoint(tmp_path, "gptq_v1_sym_g128")
    (tmp_path / "model.safetensors").rename(tmp_path / name)
    assert torch.equal(from_pretrained(tmp_path).get_submodule(UP).weight.dequantize(), expected)


def test_json_with_byte_order_marks_loads(tmp_path):
    model = quantize_model(tiny_llama(), "int4")
    model.generation_config.eos_token_id = [7, 8]
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    for path in tmp_path.glob("*.json"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())
    loaded = from_pretrained(tmp_path)
    assert torch.equal(logits(loaded), logits(model)) and loaded.generation_config.eos_token_id == [7, 8]
    assert loaded.name_or_path == str(tmp_path)


def test_a_quantised_head_loads_although_the_config_ties_it(tmp_path):
    model = quantize_model(tiny_llama(tie_word_embeddings=True), "int4", include_head=True)
    model.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", lambda config: config.update(tie_word_embeddings=True))
    loaded = from_pretrained(tmp_path)
    loaded.tie_weights()
    assert torch.equal(logits(loaded), logits(model))


@pytest.mark.parametrize("kind", ["dense", "int4", "fp8"])
def test_offloaded_layers_run(kind, tmp_path):
    pytest.importorskip("accelerate")
    model = tiny_llama(num_hidden_layers=2, attention_bias=True)
    model = convert_model(model) if kind == "dense" else quantize_model(model, kind)
    model.save_pretrained(tmp_path / "first")
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    loaded = from_pretrained(
        tmp_path / "first", device_map=places | {"model.layers.1": "disk"}, offload_folder=tmp_path / "o"
    )
    assert loaded.model.layers[1].input_layernorm.weight.is_meta and ours(loaded) == ours(model)
    assert torch.equal(logits(loaded), logits(model))


def test_a_device_map_is_planned_with_the_packed_sizes(tmp_path):
    pytest.importorskip("accelerate")
    model = quantize_model(tiny_llama(num_hidden_layers=4), "int4")  # a block takes 0.35 MB, and 1.3 MB in fp16
    model.save_pretrained(tmp_path)
    loaded = from_pretrained(tmp_path, device_map="auto", max_memory={"cpu": "1200KB"}, offload_folder=tmp_path / "o")
    assert [block.input_layernorm.weight.is_meta for block in loaded.model.layers] == [False, False, True, True]
    assert torch.equal(logits(loaded), logits(model))


OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM
class OwnConfig(LlamaConfig):
    model_type = "own"
class {name}(LlamaForCausalLM):
    config_class = OwnConfig
"""


@pytest.mark.parametrize("name", ["OwnForCausalLM", "MistralForCausalLM"])
def test_a_checkpoint_s_own_code_is_used_if_trusted(name, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    for module in [module for module in sys.modules if module.startswith("transformers_modules")]:
        monkeypatch.delitem(sys.modules, module)
    model, folder = quantize_model(tiny_llama(), "int4"), tmp_path / name
    model.save_pretrained(folder)
    (folder / "own.py").write_text(OWN_CODE.format(name=name))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": f"own.{name}"}
    edit_json(
        folder / "config.json", lambda config: config.update(model_type="own", architectures=[name], auto_map=classes)
    )
    loaded = from_pretrained(folder, trust_remote_code=True)
    assert type(loaded).__module__.endswith(".own") and torch.equal(logits(loaded), logits(model))
