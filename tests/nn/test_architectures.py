"""Models that are not plain Llamas. benchmarks/architectures.py tries every causal one; here are the awkward few."""

import architectures
import pytest
import torch
import transformers
from tiny_models import TOKENS, edit_json, edit_tensors, logits

import warploom as wl

SIZES = {"vocab_size": 96, "hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def build(config, auto_class=transformers.AutoModelForCausalLM):
    torch.manual_seed(0)
    return auto_class.from_config(config, dtype=torch.float16).eval()


def quantized_layers(model):
    return {name: layer for name, layer in model.named_modules() if getattr(layer, "scheme", None)}


@pytest.mark.parametrize(
    "model_type",
    [
        "falcon",  # a subclass of Linear
        "gpt2",  # transposed weights
        "jamba",  # reads a layer's weight, and has experts
        "zamba2",  # blocks that share weights
        "hrm_text",  # files that join layers
    ],
)
def test_quantise_save_and_reload(model_type):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers lacks it")
    outcome, details = architectures.examine(model_type)["saving"]
    assert outcome.startswith("pass"), details


def mixture():
    sizes = {"num_key_value_heads": 2, "moe_intermediate_size": 128, "num_experts": 2, "num_experts_per_tok": 2}
    return build(transformers.Qwen3MoeConfig(**SIZES, **sizes))


@pytest.mark.parametrize("config", [FP8, None])
def test_fused_fp8_experts_are_refused(config, tmp_path):
    model = mixture()
    model.save_pretrained(tmp_path, save_original_format=False)
    key = "model.layers.0.mlp.experts.down_proj"
    quantized = {key: model.state_dict()[key].to(torch.float8_e4m3fn), f"{key}_scale_inv": torch.ones(2, 1, 1)}
    edit_tensors(tmp_path, lambda tensors: tensors.update(quantized))
    edit_json(tmp_path / "config.json", lambda settings: settings.update(quantization_config=config))
    with pytest.raises(wl.CheckpointError, match=r"model\.layers\.0\.mlp\.experts"):
        wl.from_pretrained(tmp_path)


def test_awq_s_scaled_activation_is_applied_and_saved(tmp_path):
    model = wl.quantize_model(build(transformers.FalconConfig(**SIZES)), "int4", progress=False)
    model.save_pretrained(tmp_path)

    def as_awq(tensors):
        for name, layer in quantized_layers(model).items():
            for key in layer.state_dict():
                del tensors[f"{name}.{key}"]
            stored, _ = wl.save_weight(layer.weight, AWQ)
            stored["scales"] *= 4 if name.endswith("4h_to_h") else 1
            tensors.update({f"{name}.{key}": tensor for key, tensor in stored.items()})
        tensors["transformer.h.0.mlp.act.scales"] = torch.full([512], 4.0).half()

    edit_tensors(tmp_path, as_awq)
    edit_json(tmp_path / "config.json", lambda config: config.update(quantization_config=AWQ))
    wl.from_pretrained(tmp_path).save_pretrained(tmp_path / "again")
    torch.testing.assert_close(logits(wl.from_pretrained(tmp_path / "again")), logits(model), atol=2e-3, rtol=0)


def test_a_multimodal_model_reloads_with_patterns_in_either_set_of_names(tmp_path):
    text = {**SIZES, "intermediate_size": 128, "num_key_value_heads": 2, "head_dim": 64}
    vision = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(text_config=text, vision_config={**vision, "image_size": 28, "patch_size": 14})
    model = build(config, transformers.AutoModelForImageTextToText)
    wl.quantize_model(model, "int4", skip=["head", "multi_modal_projector"], progress=False).save_pretrained(tmp_path)
    assert torch.equal(logits(wl.from_pretrained(tmp_path)), logits(model))

    def target_by_stored_names(config):
        config["quantization_config"]["config_groups"]["group_0"]["targets"] = ["re:language_model.model", "re:vision"]

    edit_json(tmp_path / "config.json", target_by_stored_names)
    assert quantized_layers(wl.from_pretrained(tmp_path)).keys() == quantized_layers(model).keys()


def test_t5_keeps_its_fp32_layers_in_float16(tmp_path):
    config = transformers.T5Config(vocab_size=96, d_model=64, d_kv=32, d_ff=64, num_layers=1, num_heads=2)
    build(config, transformers.AutoModelForSeq2SeqLM).save_pretrained(tmp_path / "dense")
    model = wl.from_pretrained(tmp_path / "dense")
    layer = model.encoder.block[0].layer[1].DenseReluDense
    assert (type(layer.wi), type(layer.wo), layer.wo.weight.dtype) == (wl.nn.Linear, torch.nn.Linear, torch.float32)
    with pytest.warns(UserWarning, match=r"stay unquantised.*\.wo\.weight"):
        wl.quantize_model(model, "int4", progress=False).save_pretrained(tmp_path / "int4")
    found = [each(TOKENS, decoder_input_ids=TOKENS).logits for each in (model, wl.from_pretrained(tmp_path / "int4"))]
    torch.testing.assert_close(*found, atol=0.02, rtol=0)
