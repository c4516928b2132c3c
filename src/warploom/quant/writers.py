"""Turn weights back into the tensors and config of a standard checkpoint."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from warploom.errors import ArgumentError
from warploom.quant.base import QuantizedWeight
from warploom.quant.config import Scheme, layer_scheme
from warploom.quant.fp8 import BLOCK, Fp8Weight
from warploom.quant.int4 import WHOLE_ROW, Int4Codes, IntegerWeight
from warploom.quant.packing import pack_rows, pack_rows_awq
from warploom.quant.readers import GPTQ_V1_OFFSET
from warploom.quant.rows import PackedRowsWeight
from warploom.quant.settings import Config


def save_weight(
    weight: QuantizedWeight, quantization_config: Config | None = None, *, name: str | None = None
) -> tuple[dict[str, Tensor], Config]:
    """The tensors and the config from which `load_weight` gives `weight` back.

    Without a config, the format is compressed-tensors, unless only ModelOpt's holds the same values.
    """
    config = quantization_config or describe({"": default_scheme(weight)}, widths=[weight.shape[1]], ignore=[])
    return write(weight, layer_scheme(config, name)), config


def default_scheme(weight: QuantizedWeight, symmetric: bool = False) -> Scheme:
    """Integers are saved with their zero points, unless they are known to be `symmetric`."""
    if isinstance(weight, Fp8Weight):
        return Scheme("float-quantized")
    if isinstance(weight, IntegerWeight):
        return Scheme("pack-quantized", weight.group_size, symmetric, weight.columns is not None, weight.bits)
    return weight.scheme


def describe(layers: Mapping[str, Scheme], widths: Collection[int], ignore: Sequence[str]) -> dict[str, Any]:
    """The `quantization_config` for layers of one kind in their default schemes. `widths` are their Ks."""
    schemes = list(dict.fromkeys(layers.values()))
    if schemes[0].layout == "modelopt-nvfp4":
        algorithm = "NVFP4" if schemes[0].activations else "W4A16_NVFP4"
        return {"quant_method": "modelopt", "quant_algo": algorithm, "group_size": 16, "ignore": list(ignore)}
    groups = {
        f"group_{index}": {
            "targets": [name for name in layers if layers[name] == scheme] if len(schemes) > 1 else ["Linear"],
            "format": scheme.layout,
            **_arguments(scheme, widths),
        }
        for index, scheme in enumerate(schemes)
    }
    return {
        "quant_method": "compressed-tensors",
        "format": schemes[0].layout,
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": list(ignore),
    }


def _arguments(scheme: Scheme, widths: Collection[int]) -> dict[str, Any]:
    if scheme.kind == "fp8":
        fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
        activations = {**fp8, "strategy": "group", "group_size": BLOCK, "dynamic": True}
        return {
            "weights": {**fp8, "strategy": "block", "block_structure": [BLOCK, BLOCK]},
            # compressed-tensors cannot round activations in a short last group, so it is asked to leave them alone.
            "input_activations": None if any(k % BLOCK for k in widths) else activations,
        }
    if scheme.kind in ("mxfp4", "nvfp4"):
        strategy, scales = ("group", "uint8") if scheme.kind == "mxfp4" else ("tensor_group", "float8_e4m3fn")
        blocks = {"strategy": strategy, "group_size": scheme.group_size, "scale_dtype": f"torch.{scales}"}
        fp4 = {"num_bits": 4, "type": "float", "symmetric": True, **blocks}
        activations = {**fp4, "dynamic": True if scheme.kind == "mxfp4" else "local"}
        return {"weights": fp4} | ({"input_activations": activations} if scheme.activations else {})
    if scheme.layout != "pack-quantized":
        byte, dynamic = (
            {"num_bits": 8, "type": scheme.layout.split("-")[0], "symmetric": True},
            scheme.activations == "token",
        )
        activations = {**byte, "strategy": "token" if dynamic else "tensor", "dynamic": dynamic}
        return {
            "weights": {**byte, "strategy": "channel"},
            "input_activations": activations if scheme.activations else None,
        }
    grouped = scheme.group_size != WHOLE_ROW
    return {
        "weights": {
            "num_bits": scheme.bits,
            "type": "int",
            "symmetric": scheme.symmetric,
            "strategy": "group" if grouped else "channel",
            "group_size": scheme.group_size if grouped else None,
            "actorder": "group" if scheme.reordered else None,
        }
    }


def write(weight: QuantizedWeight, scheme: Scheme) -> dict[str, Tensor]:
    if scheme.kind != weight.kind:
        raise ArgumentError(f"{weight} cannot be saved in the {scheme.layout!r} format for {scheme.kind!r}")
    if isinstance(weight, Fp8Weight):
        scales = weight.scales[:, None, :, None] if scheme.layout == "modelopt-blocks" else weight.scales
        return dict(zip(scheme.tensor_names, (weight.values, scales)))
    writer = {"awq": _awq, "gptq": _gptq, "gptq_v2": _gptq, "pack-quantized": _pack_quantized}.get(scheme.layout)
    if writer is None:
        return weight.write(scheme)
    plain = weight.unpack()
    if isinstance(weight, PackedRowsWeight):
        codes = plain.values.view(torch.uint8) ^ 0x80
        plain = Int4Codes(codes, weight.factors[:, None], torch.full_like(codes[:, :1], 0x80), WHOLE_ROW, bits=8)
    if scheme.group_size != plain.group_size:
        raise ArgumentError(f"{weight} cannot be saved with a group size of {scheme.group_size}")
    if scheme.symmetric and (plain.zeros != scheme.middle).any():
        raise ArgumentError(f"{weight} has zero points, so it cannot be saved as symmetric")
    return {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in writer(plain, scheme).items()}


def _awq(plain: Int4Codes, scheme: Scheme) -> dict[str, Tensor]:
    if plain.groups is not None or len(plain.codes) % 8:
        raise ArgumentError("the 'awq' format needs groups in order along K, and N a multiple of 8")
    return {"qweight": pack_rows_awq(plain.codes.T), "qzeros": pack_rows_awq(plain.zeros.T), "scales": plain.scales.T}


def _gptq(plain: Int4Codes, scheme: Scheme) -> dict[str, Tensor]:
    zeros = pack_rows(plain.zeros.T, plain.bits)
    listed = scheme.lists_groups or plain.groups is not None
    return {
        "qweight": pack_rows(plain.codes, plain.bits).T,
        "qzeros": zeros - GPTQ_V1_OFFSET[plain.bits] if scheme.layout == "gptq" else zeros,
        "scales": plain.scales.T,
    } | ({"g_idx": plain.column_groups().int()} if listed else {})


def _pack_quantized(plain: Int4Codes, scheme: Scheme) -> dict[str, Tensor]:
    tensors = {
        "weight_packed": pack_rows(plain.codes, plain.bits),
        "weight_scale": plain.scales,
        "weight_shape": torch.tensor(plain.codes.shape),
    }
    if not scheme.symmetric:
        tensors["weight_zero_point"] = pack_rows(plain.zeros.T, plain.bits).T
    if scheme.reordered or plain.groups is not None:
        tensors["weight_g_idx"] = plain.column_groups().int()
    return tensors
