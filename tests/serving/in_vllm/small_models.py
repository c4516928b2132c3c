"""A Qwen3-MoE of random weights in each format, with one plain layer and one of experts, that two ranks can share."""

import json
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from checkpoints import FOLDER
from safetensors.torch import save_file

import warploom as wl
from warploom.quant.int4 import Int4Codes
from warploom.quant.rows import PackedRowsWeight, RowwiseWeight

SIZE, EXPERTS = 256, 4  # every matrix is square
_scratch = tempfile.TemporaryDirectory(prefix="warploom-models-")


def integers(bits, group_size, zero_points=False):
    def make(matrix):
        shape = SIZE, 1 if group_size == -1 else SIZE // group_size
        zeros = torch.randint(1 << bits, shape) if zero_points else torch.full(shape, 1 << bits - 1)
        scales = (torch.rand(shape) + 0.5) * matrix.std() * 3 / (1 << bits)
        codes = torch.randint(1 << bits, matrix.shape, dtype=torch.uint8)
        return Int4Codes(codes, scales.bfloat16(), zeros.to(torch.uint8), group_size, bits=bits).pack()

    return make


def kind(name):
    return lambda matrix: wl.quantize(matrix, name)


def one_scale(dtype=torch.float8_e4m3fn, static=True):
    def make(matrix):
        scale = matrix.abs().max() / 127
        values = (matrix / scale).round().to(dtype)
        return RowwiseWeight(values, scale.expand(SIZE).clone(), torch.tensor([0.04]) if static else None, values.shape)

    return make


def multiplying_nvfp4(matrix):
    return wl.quantize(matrix, "nvfp4").replace(divisors=None)


def stored(name, weights=(), activations=(), **changes):
    """The config that the format's own tool wrote, with some changes."""
    config = json.loads((FOLDER / f"{name}.json").read_text()) | changes
    for group in config.get("config_groups", {}).values():
        group["weights"].update(weights)
        if activations is None:
            group["input_activations"] = None
        elif activations:
            group["input_activations"].update(activations)
    if config["quant_method"] == "gptq":
        config["modules_in_block_to_quantize"] = [["_proj", "mlp.experts"]]
    return config


class Format(NamedTuple):
    config: dict | None
    make: Callable
    kernel: str | None
    extra: dict = {}  # tensors that warploom does not write


FP8_STATIC = {"quant_method": "fp8", "activation_scheme": "static"}
INT8_STATIC = stored("layers/ct_w8a8", {"strategy": "tensor"}, {"dynamic": False, "strategy": "tensor"})
FORMATS = {
    "dense": Format(None, torch.Tensor.bfloat16, None),
    "awq": Format(stored("awq_g128"), integers(4, 128, zero_points=True), "WarploomIntegers"),
    "gptq": Format(stored("gptq_v1_sym_g128", group_size=32), integers(4, 32), "WarploomIntegers"),
    "gptq_by_row": Format(stored("gptq_v1_sym_channel"), integers(4, -1), "WarploomIntegers"),
    "gptq_int8": Format(stored("gptq_v1_sym_g128", bits=8), integers(8, 128), "WarploomIntegers"),
    "int4": Format(stored("ct_w4_sym_g128"), integers(4, 128), "WarploomIntegers"),
    "int4_zeros": Format(stored("ct_w4_asym_g128"), integers(4, 128, zero_points=True), "WarploomIntegers"),
    "int8": Format(stored("layers/ct_w8a16"), integers(8, 128), "WarploomIntegers"),
    "int8_rowwise": Format(stored("layers/ct_w8a8"), kind("int8_rowwise"), "WarploomInt8"),
    "fp8_rowwise": Format(stored("layers/ct_fp8_dynamic"), kind("fp8_rowwise"), "WarploomFp8"),
    "fp8_static": Format(FP8_STATIC, one_scale(), "WarploomFp8"),
    "ct_fp8_static": Format(stored("layers/ct_fp8"), one_scale(), "WarploomFp8"),
    "modelopt_fp8": Format(stored("layers/modelopt_fp8"), one_scale(), "WarploomFp8"),
    "fp8_block": Format(stored("fp8_block"), kind("fp8"), "WarploomBlockFp8"),
    "ct_fp8_block": Format(stored("ct_fp8_block"), kind("fp8"), "WarploomBlockFp8"),
    "mxfp4": Format(stored("layers/ct_mxfp4a16"), kind("mxfp4"), "WarploomMxfp4"),
    "nvfp4a16": Format(stored("layers/ct_nvfp4", activations=None), kind("nvfp4"), "WarploomNvfp4"),
    "nvfp4": Format(stored("layers/ct_nvfp4"), kind("nvfp4"), "WarploomNvfp4", {"input_global_scale": torch.ones(1)}),
    "modelopt_nvfp4": Format(
        stored("layers/modelopt_nvfp4"), multiplying_nvfp4, "WarploomNvfp4", {"input_scale": torch.ones(())}
    ),
}
DENSE_EXPERTS = {  # vLLM cannot load experts in these
    "int8_static": Format(INT8_STATIC, one_scale(torch.int8), "WarploomInt8"),
    "fp8_weight_only": Format(
        stored("layers/ct_fp8", activations=None),
        lambda matrix: PackedRowsWeight.of(one_scale(static=False)(matrix)),
        "WarploomFp8WeightOnly",
    ),
}
FORMATS |= DENSE_EXPERTS


@cache
def checkpoint(name, seed=0):
    """Its folder, and each matrix in fp32. Their magnitudes differ, and so do the scales of a fused layer's parts."""
    torch.manual_seed(seed)
    format, folder = FORMATS[name], Path(tempfile.mkdtemp(dir=_scratch.name))
    plain = {
        "model.embed_tokens": torch.randn(64, SIZE),
        "lm_head": torch.randn(64, SIZE),
        "model.norm": torch.ones(SIZE),
    }
    layers = []
    for block in "model.layers.0", "model.layers.1":
        plain |= {f"{block}.{norm}_layernorm": torch.ones(SIZE) for norm in ("input", "post_attention")}
        plain |= {f"{block}.self_attn.{part}_norm": torch.ones(64) for part in "qk"}
        layers += [f"{block}.self_attn.{part}_proj" for part in "qkvo"]
        mlps = [f"{block}.mlp"]
        if block.endswith("1"):
            plain[f"{block}.mlp.gate"] = torch.randn(EXPERTS, SIZE) / 16
            mlps = [f"{block}.mlp.experts.{expert}" for expert in range(EXPERTS)]
        layers += [f"{mlp}.{part}_proj" for mlp in mlps for part in ("gate", "up", "down")]

    tensors, matrices = {f"{layer}.weight": value.bfloat16() for layer, value in plain.items()}, {}
    for layer in layers:
        own = FORMATS["dense"] if name in DENSE_EXPERTS and "experts" in layer else format
        weight = own.make(torch.randn(SIZE, SIZE) * (0.5 + torch.rand(())) / 16)
        parts = wl.save_weight(weight, own.config)[0] | own.extra if own.config else {"weight": weight}
        tensors |= {f"{layer}.{key}": part.clone() for key, part in parts.items()}
        matrices[layer.removeprefix("model.layers.")] = dense(weight)
    save_file(tensors, folder / "model.safetensors")

    config = {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "dtype": "bfloat16"}
    config |= dict.fromkeys(["hidden_size", "intermediate_size", "moe_intermediate_size"], SIZE)
    config |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 4, "vocab_size": 64}
    config |= {"num_experts": EXPERTS, "num_experts_per_tok": 2, "mlp_only_layers": [0]}
    if format.config:
        left = ["lm_head", "model.layers.1.mlp.gate"] + ["re:.*experts.*"] * (name in DENSE_EXPERTS)
        config["quantization_config"] = format.config | dict.fromkeys(["ignore", "modules_to_not_convert"], left)
    (folder / "config.json").write_text(json.dumps(config))
    return folder, matrices


def dense(weight):
    return weight.float() if isinstance(weight, torch.Tensor) else weight.dequantize(torch.float32)
