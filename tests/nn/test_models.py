import json

import pytest
import torch
from checkpoints import NAMES, read_layer
from safetensors.torch import load_file, save_file
from tiny_models import TOKENS, logits, tiny_llama

from warploom.errors import ArgumentError, CheckpointError
from warploom.nn import Linear, convert_model, from_pretrained, quantize_model

UP = "model.layers.0.mlp.up_proj"


def ours(model):
    return {name.rpartition(".")[2] for name, module in model.named_modules() if isinstance(module, Linear)}


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def edit_tensors(folder, change):
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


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
        (
            tensors_changed(lambda tensors: tensors.update({"model.experts.0.qweight": torch.zeros(1).int()})),
            "'model.experts.0' is quantised, but the model has nothing there",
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
