"""How each of vLLM's methods for experts lays out what it has loaded."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from vllm.model_executor.layers.quantization.utils import quant_utils as keys

from warploom.quant.base import QuantizedWeight
from warploom.quant.packing import unpack_rows, unpack_rows_awq
from warploom.serving import weights
from warploom.serving.weights import by_row, unpack_columns

Tensors = dict[str, Tensor]  # one expert's, of gate and up or of down, named without `w13_` or `w2_`


class Format(NamedTuple):
    read: Callable[[Tensors, list[int]], QuantizedWeight] | None  # also takes the rows of each part. None if dense
    codes: str = "weight"
    scales: str = "weight_scale"
    weight_key: Any = None
    activation_key: Any = None  # what the checkpoint asks for
    objection: str | None = None
    width_unit: int = 1  # of a rank's share of an expert


def format_of(method: Any) -> Format:
    """A model's own subclass of a method may lay things out differently, so only these very classes are known."""
    name = type(method).__name__
    return _FORMATS[name](method) if name in _FORMATS else Format(None, objection=f"it does not read {name}")


def _integers(
    method: Any, bits: int, group_size: int, unpack: Callable[[Tensors], tuple[Any, ...]], *names: str
) -> Format:
    def read(tensors: Tensors, widths: list[int]) -> QuantizedWeight:
        codes, scales, zeros = unpack(tensors)
        return weights.integers(codes, scales, zeros, bits, group_size)

    sizes = method.moe.hidden_dim, method.moe.intermediate_size_per_partition
    objections = (weights.integers_objection(bits, group_size, k) for k in sizes)
    return Format(read, names[0], names[1], keys.kInt4Static, objection=next(filter(None, objections), None))


def _compressed_integers(method: Any) -> Format:
    def unpack(tensors: Tensors) -> tuple[Any, ...]:
        zeros = None if method.symmetric else unpack_columns(tensors["weight_zero_point"], bits)
        return unpack_rows(tensors["weight_packed"], bits), tensors["weight_scale"], zeros

    bits = method.num_bits
    return _integers(method, bits, method.group_size, unpack, "weight_packed", "weight_scale")


def _gptq(method: Any) -> Format:
    def unpack(tensors: Tensors) -> tuple[Any, ...]:
        return unpack_rows(tensors["qweight"].T, config.weight_bits), tensors["scales"].T, None

    config = method.quant_config
    format = _integers(method, config.weight_bits, config.group_size, unpack, "qweight", "scales")
    return format if config.is_sym else format._replace(objection="GPTQ experts have zero points")


def _awq(method: Any) -> Format:
    def unpack(tensors: Tensors) -> tuple[Any, ...]:
        return unpack_rows_awq(tensors["qweight"]).T, tensors["scales"].T, unpack_rows_awq(tensors["qzeros"]).T

    config = method.quant_config
    format = _integers(method, config.weight_bits, config.group_size, unpack, "qweight", "scales")
    return format if config.zero_point else format._replace(objection="AWQ experts have no zero points")


def _rows(weight_key: Any, activation_key: Any) -> Format:
    def read(tensors: Tensors, widths: list[int]) -> QuantizedWeight:
        return weights.rowwise(tensors["weight"], by_row(tensors["weight_scale"], widths))

    return Format(read, weight_key=weight_key, activation_key=activation_key)


def _blocks(shape: list[int], scales: str) -> Format:
    def read(tensors: Tensors, widths: list[int]) -> QuantizedWeight:
        return weights.blocks(tensors["weight"], tensors[scales])

    objection = None if list(shape) == [128, 128] else f"the weights have a scale for each block of {shape}"
    return Format(read, "weight", scales, keys.kFp8Static128BlockSym, keys.kFp8Dynamic128Sym, objection)


def _fp8(method: Any) -> Format:
    if method.block_quant:
        return _blocks(method.moe_block_shape, "weight_scale_inv")
    static = method.quant_config.activation_scheme == "static"
    return _rows(keys.kFp8StaticChannelSym, keys.kFp8StaticTensorSym if static else keys.kFp8DynamicTensorSym)


def _compressed_fp8(method: Any) -> Format:
    if method.block_quant:
        return _blocks(method.weight_block_size, "weight_scale")
    dynamic = keys.kFp8DynamicTokenSym if method.input_quant.strategy == "token" else keys.kFp8DynamicTensorSym
    return _rows(keys.kFp8StaticChannelSym, keys.kFp8StaticTensorSym if method.static_input_scales else dynamic)


def _mxfp4(method: Any, codes: str = "weight") -> Format:
    def read(tensors: Tensors, widths: list[int]) -> QuantizedWeight:
        return weights.mxfp4(tensors[codes], tensors["weight_scale"])

    return Format(read, codes, "weight_scale", keys.kMxfp4Static, method.activation_key, width_unit=32)


def _nvfp4(method: Any, codes: str, overall: str, divides: bool) -> Format:
    def read(tensors: Tensors, widths: list[int]) -> QuantizedWeight:
        return weights.nvfp4(tensors[codes], tensors["weight_scale"], by_row(tensors[overall], widths), divides)

    return Format(read, codes, "weight_scale", keys.kNvfp4Static, None if method.use_a16 else keys.kNvfp4Dynamic)


_FORMATS: dict[str, Callable[[Any], Format]] = {
    "UnquantizedFusedMoEMethod": lambda method: Format(None),
    "CompressedTensorsWNA16MoEMethod": _compressed_integers,
    "AutoGPTQMoEMethod": _gptq,
    "AutoAWQMoEMethod": _awq,
    "Fp8MoEMethod": _fp8,
    "CompressedTensorsW8A8Fp8MoEMethod": _compressed_fp8,
    "ModelOptFp8MoEMethod": lambda method: _rows(keys.kFp8StaticChannelSym, keys.kFp8StaticTensorSym),
    "CompressedTensorsW8A8Int8MoEMethod": lambda method: _rows(keys.kInt8StaticChannelSym, keys.kInt8DynamicTokenSym),
    "GptOssMxfp4MoEMethod": _mxfp4,
    "PackedMxfp4MoEMethod": lambda method: _mxfp4(method, "weight_packed"),
    "CompressedTensorsW4A4Mxfp4MoEMethod": lambda method: _mxfp4(method, "weight_packed"),
    "CompressedTensorsW4A4Nvfp4MoEMethod": lambda method: _nvfp4(method, "weight_packed", "weight_global_scale", True),
    "ModelOptNvFp4FusedMoE": lambda method: _nvfp4(method, "weight", "weight_scale_2", False),
}
