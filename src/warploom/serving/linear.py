"""Our products behind vLLM's interface for quantised linear layers. A layer that one declines goes to the next."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.kernels.linear import (
    LinearKernel,
    MPLinearKernel,
    MxFp4LinearKernel,
    NvFp4LinearKernel,
)
from vllm.model_executor.layers.linear import RowParallelLinear
from vllm.model_executor.layers.quantization.utils import quant_utils as keys
from vllm.model_executor.utils import replace_parameter, retire_parameter

from warploom import ops
from warploom.ops.checks import HALVES
from warploom.quant import Weight
from warploom.quant.packing import unpack_rows
from warploom.quant.rows import PackedRowsWeight
from warploom.serving import server, weights
from warploom.serving.weights import Held, by_row

Verdict = tuple[bool, str | None]
Reader = Callable[[Any], Weight]  # of a layer


class Kernel(LinearKernel):
    """A subclass says why it would decline a layer, and how it adopts one that is loaded."""

    weight: Reader

    def __init__(self, config: Any, layer_param_names: Sequence[str] = ()) -> None:
        self.config, self.warm_up = config, server.Warmer()

    @classmethod
    def objection(cls, config: Any) -> str | None:
        return None

    def adopt(self, layer: Any) -> Reader:
        raise NotImplementedError

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> Verdict:
        return server.verdict(cls, server.objection(cls))

    @classmethod
    def can_implement(cls, config: Any) -> Verdict:
        return server.verdict(cls, cls.objection(config))

    def process_weights_after_loading(self, layer: Any) -> None:
        self.weight = self.adopt(layer)
        weight = self.weight(layer)
        server.log.info_once("%s runs linear layers of %d by %d", type(self).__name__, *weight.shape)
        added_elsewhere = getattr(layer, "skip_bias_add", False) or (
            isinstance(layer, RowParallelLinear) and layer.tp_rank > 0
        )
        bias = None if added_elsewhere else getattr(layer, "bias", None)
        self.warm_up(lambda x: self.apply_weights(layer, x, bias), weight.shape[1], weight.device)

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return ops.linear(x, self.weight(layer), bias)


class WeightOnly(Kernel):
    @classmethod
    def executed_activation_key(cls, activation_quant_key: Any) -> None:
        return None


class WarploomIntegers(Kernel, MPLinearKernel):
    """int4 and int8 weights beside 16-bit activations."""

    def __init__(self, c: Any, w_q_param_name: str, w_s_param_name: str, w_zp_param_name: str | None = None) -> None:
        Kernel.__init__(self, c)
        MPLinearKernel.__init__(self, c, w_q_param_name, w_s_param_name, w_zp_param_name)

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @classmethod
    def objection(cls, config: Any) -> str | None:
        code, bits = config.weight_type, config.weight_type.size_bits
        if config.act_type not in HALVES or config.out_type not in (None, config.act_type):
            return f"activations are {config.act_type}"
        if not code.is_integer() or code.is_signed() or code.bias != (0 if config.zero_points else 1 << bits - 1):
            return f"the weights are {code}, {'with' if config.zero_points else 'without'} zero points"
        return weights.integers_objection(bits, config.group_size, config.partition_weight_shape[0])

    def adopt(self, layer: Any) -> Reader:
        (k, n), bits = self.config.partition_weight_shape, self.config.weight_type.size_bits
        words, scales, zeros = self._get_weight_params(layer)
        words, scales = (part.data if part.output_dim == 0 else part.data.T for part in (words, scales))
        zeros = weights.unpack_columns(zeros.data, bits)[:n] if self.config.zero_points else None
        weight = weights.integers(unpack_rows(words, bits)[:, :k], scales, zeros, bits, self.config.group_size)
        if zeros is not None:
            retire_parameter(layer, self.w_zp_name)
        return Held(layer, weight, self.w_q_name, self.w_s_name)


class WarploomFp8(Kernel):
    """FP8 with a scale for each row, part or tensor, beside activations scaled statically or by token."""

    scales: Tensor | None = None

    @classmethod
    def objection(cls, config: Any) -> str | None:
        return _rows_objection(config) or server.activations_objection(config.activation_quant_key)

    @classmethod
    def executed_activation_key(cls, activation_quant_key: Any) -> Any:
        return activation_quant_key if activation_quant_key.scale.static else keys.kFp8DynamicTokenSym

    def keep_parts_apart(self, layer: Any) -> None:
        """vLLM would round Q, K and V again, to the largest of their scales, unless only the first seems loaded."""
        if self.config.weight_quant_key.scale.group_shape.is_per_tensor():
            scales, unloaded = layer.weight_scale.data, torch.finfo(torch.float32).min
            self.scales = by_row(scales.where(scales != unloaded, scales.max()), layer.logical_widths)
            scales[1:] = unloaded

    def adopt(self, layer: Any) -> Reader:
        scales, self.scales = layer.weight_scale if self.scales is None else self.scales, None
        replace_parameter(layer, "row_scales", by_row(scales, layer.weight.shape[1:]))
        return self._static if self.config.activation_quant_key.scale.static else self._dynamic

    # Other parts of vLLM read `weight`, which is [K, N], and `weight_scale`, so those stay as they are.
    def _static(self, layer: Any) -> Weight:
        return weights.rowwise(layer.weight.T, layer.row_scales, layer.input_scale.reshape(1))

    def _dynamic(self, layer: Any) -> Weight:
        return weights.rowwise(layer.weight.T, layer.row_scales)


class WarploomFp8WeightOnly(WeightOnly):
    @classmethod
    def objection(cls, config: Any) -> str | None:
        return _rows_objection(config)

    def adopt(self, layer: Any) -> Reader:
        plain = weights.rowwise(layer.weight.data.T, by_row(layer.weight_scale, layer.weight.shape[1:]))
        return Held(layer, PackedRowsWeight.of(plain), "weight", "weight_scale")


class WarploomBlockFp8(Kernel):
    @classmethod
    def objection(cls, config: Any) -> str | None:
        weight, activations = config.weight_quant_key, config.activation_quant_key
        if (weight, activations) != (keys.kFp8Static128BlockSym, keys.kFp8Dynamic128Sym):
            return f"its blocks are 128 by 128, but the layer is {weight} by {activations}"
        if config.activation_scale_ue8m0:
            return "the scales of activations are to be powers of two"
        return _result_objection(config) or server.activations_objection(activations)

    def adopt(self, layer: Any) -> Reader:
        name = "weight_scale" if getattr(layer, "weight_scale_inv", None) is None else "weight_scale_inv"
        return Held(layer, weights.blocks(layer.weight.data, getattr(layer, name).data), "weight", name)


class WarploomInt8(Kernel):
    """int8 with a scale for each row, part or tensor, beside activations scaled statically or by token."""

    @classmethod
    def objection(cls, config: Any) -> str | None:
        return None if config.input_symmetric else "activations have zero points"

    def adopt(self, layer: Any) -> Reader:
        static = layer.input_scale.data.max().reshape(1) if self.config.is_static_input_scheme else None
        weight = weights.rowwise(layer.weight.data, by_row(layer.weight_scale, layer.logical_widths), static)
        return Held(layer, weight, "weight", "weight_scale")


class WarploomMxfp4(WeightOnly, MxFp4LinearKernel):
    @classmethod
    def objection(cls, config: Any) -> str | None:
        return server.activations_objection(config.activation_quant_key)

    def adopt(self, layer: Any) -> Reader:
        return Held(layer, weights.mxfp4(layer.weight.data, layer.weight_scale.data), "weight", "weight_scale")


class WarploomNvfp4(WeightOnly, NvFp4LinearKernel):
    overall: Tensor
    divides: bool

    def keep_parts_apart(self, layer: Any) -> None:
        """vLLM would give Q, K and V the largest of their overall scales, and leave their codes as they are."""
        self.divides = not hasattr(layer, "weight_scale_2")  # compressed-tensors divides, and ModelOpt multiplies
        scales = (layer.weight_global_scale if self.divides else layer.weight_scale_2).data
        self.overall = by_row(scales, layer.logical_widths)
        scales.fill_(scales.max())  # or it warns of a loss that there will not be

    def adopt(self, layer: Any) -> Reader:
        weight = weights.nvfp4(layer.weight.data, layer.weight_scale.data, self.overall, self.divides)
        return Held(layer, weight, "weight", "weight_scale")


def _rows_objection(config: Any) -> str | None:
    shape = config.weight_quant_key.scale.group_shape
    if not (shape.is_per_tensor() or shape.is_per_channel() or shape.is_per_token()):
        return f"the weights have a scale for each block of {shape.row} by {shape.col}"
    return _result_objection(config)


def _result_objection(config: Any) -> str | None:
    return None if config.out_dtype == config.input_dtype else f"results are to be {config.out_dtype}"
