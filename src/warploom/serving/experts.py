"""`wl.moe` as the experts of vLLM's modular kernel, which brings the exchange of tokens between ranks."""

from __future__ import annotations

from enum import Enum
from functools import cache
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import modular_kernel as mk
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP
from vllm.model_executor.layers.quantization.utils import quant_utils as keys
from vllm.model_executor.utils import replace_parameter, retire_parameter

from warploom import ops
from warploom.lang.values import cdiv
from warploom.quant import StackedWeight
from warploom.serving import server
from warploom.serving.expert_formats import Format, format_of
from warploom.serving.weights import Held

GATES = {
    MoEActivation.SILU: "silu",
    MoEActivation.GELU: "gelu",
    MoEActivation.GELU_TANH: "gelu_tanh",
    MoEActivation.SWIGLUOAI: "gpt_oss",
}
ACTIVATIONS = {  # how they are quantised beside each kind of weight
    keys.kFp8Static128BlockSym: keys.kFp8Dynamic128Sym,
    keys.kFp8StaticChannelSym: keys.kFp8DynamicTokenSym,
    keys.kInt8StaticChannelSym: keys.kInt8DynamicTokenSym,
    **dict.fromkeys([None, keys.kInt4Static, keys.kMxfp4Static, keys.kNvfp4Static]),
}
LAYERS = ("RoutedExperts", "GptOssRoutedExperts", "TransformersRoutedExperts")  # others run experts in their own ways


class WarploomExperts(mk.FusedMoEExpertsModular):
    @staticmethod
    def activation_format() -> Any:
        return mk.FusedMoEActivationFormat.Standard

    @staticmethod
    def _supports_current_device() -> bool:
        return server.objection(WarploomExperts) is None

    @staticmethod
    def _supports_no_act_and_mul() -> bool:
        return False

    @staticmethod
    def _supports_activation(activation: Any) -> bool:
        return activation in GATES

    @staticmethod
    def _supports_quant_scheme(weight_key: Any, activation_key: Any) -> bool:
        return weight_key in ACTIVATIONS

    @staticmethod
    def executed_activation_key(weight_key: Any, activation_key: Any) -> Any:
        return ACTIVATIONS.get(weight_key)

    @staticmethod
    def _supports_parallel_config(parallel: Any) -> bool:
        return parallel.use_ag_rs_all2all_kernels or not parallel.use_all2all_kernels

    @staticmethod
    def _supports_expert_bias() -> bool:
        return True

    @property
    def expects_unquantized_inputs(self) -> bool:
        return True

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(self, M: int, N: int, K: int, *_: Any) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (M, K)

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        w1: Any,
        w2: Any,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        apply_router_weight_on_input: bool,
        **_: Any,
    ) -> None:
        if expert_map is not None:  # it gives -1 for another rank's expert, and -1 also marks a token of padding
            topk_ids = expert_map[topk_ids].masked_fill_(topk_ids < 0, -1)
        if apply_router_weight_on_input:
            topk_weights = torch.ones_like(topk_weights)
        options = {"gate_up_bias": self.w1_bias, "down_bias": self.w2_bias, "out": output}
        ops.moe(hidden_states, w1, w2, topk_ids, topk_weights, activation=GATES[self.moe_config.activation], **options)


class Method(FusedMoEMethodBase):
    """Mixed in before one of vLLM's methods, which then only makes the parameters that its loaders fill."""

    format: Format
    warm_up: server.Warmer
    supports_eplb = True  # each parameter has an axis of experts, and vLLM moves them along that
    accepts_quantized_input = has_unpadded_output = skip_forward_padding = False

    def maybe_roundup_sizes(self, hidden_size: int, width: int, *rest: Any) -> tuple[int, int]:
        unit = self.format.width_unit
        return FusedMoEMethodBase.maybe_roundup_sizes(self, hidden_size, cdiv(width, unit) * unit, *rest)

    def process_weights_after_loading(self, layer: Any) -> None:
        width, hidden = self.moe.intermediate_size_per_partition, self.moe.hidden_dim
        self.gate_up, self.down = self._adopt(layer, "w13_", [width, width]), self._adopt(layer, "w2_", [hidden])
        self.moe_quant_config = self.get_fused_moe_quant_config(layer)
        self.moe_kernel = make_moe_kernel(self.moe_quant_config, self.moe, WarploomExperts)
        server.log.info_once("WarploomExperts runs experts of %d by %d", hidden, width)

        def run(x: Tensor) -> None:
            ids = x.new_zeros(len(x), self.moe.experts_per_token, dtype=torch.int32)
            weights = self.gate_up(layer), self.down(layer)
            self.moe_kernel.fused_experts.apply(torch.empty_like(x), x, *weights, ids.float(), ids, None, False)

        self.warm_up(run, hidden, self.down(layer).device)

    def _adopt(self, layer: Any, prefix: str, widths: list[int]) -> Any:
        loaded = {name.removeprefix(prefix): p.data for name, p in layer.named_parameters() if name.startswith(prefix)}
        if self.moe.activation == MoEActivation.SWIGLUOAI and len(widths) == 2:  # gate and up rows alternate
            for name, part in loaded.items():
                replace_parameter(layer, prefix + name, torch.cat([part[:, 0::2], part[:, 1::2]], 1))
        if self.format.read is None:
            return lambda layer: getattr(layer, f"{prefix}weight")
        experts = ({name: part[at] for name, part in loaded.items()} for at in range(len(loaded[self.format.codes])))
        stack = StackedWeight([self.format.read(tensors, widths) for tensors in experts])
        held = Held(layer, stack, self.format.codes, self.format.scales, prefix)
        for name in {prefix + name for name in loaded if name != "bias"} - {*held.names.values()}:
            retire_parameter(layer, name)
        return held

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        """It names no type, so vLLM leaves activations for our kernels to quantise."""
        biases = self.moe.has_bias or layer._loaded_expert_biases
        first, second = (getattr(layer, name, None) if biases else None for name in ("w13_bias", "w2_bias"))
        return FusedMoEQuantConfig.make(w1_bias=first, w2_bias=second)

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared: Any) -> Tensor:
        routing = layer.global_num_experts, layer.expert_map, layer.apply_router_weight_on_input
        weights = self.gate_up(layer), self.down(layer)
        return self.moe_kernel.apply(x, *weights, topk_weights, topk_ids, layer.activation, *routing, **shared)


def take_over(layer: Any, method: Any) -> None:
    """Puts our experts in the place of those that vLLM chose for a layer, unless they cannot run it."""
    moe, format = method.moe, format_of(method)
    if server.verdict(WarploomExperts, _objection(layer, moe, format))[0]:
        method.__class__ = _mixed_with(method.__class__)
        for name, value in vars(method).items():
            if name.endswith("backend") and isinstance(value, Enum):  # models ask it how the weights lie
                setattr(method, name, None)
        method.experts_cls, method.format = WarploomExperts, format
        method.warm_up = server.Warmer(moe.dp_size * moe.pcp_size)


@cache
def _mixed_with(theirs: type) -> type:
    return type(theirs.__name__, (Method, theirs), {})  # vLLM's loaders go by that name


def _objection(layer: Any, moe: Any, format: Format) -> str | None:
    if reason := server.objection(WarploomExperts) or format.objection:
        return reason
    if moe.moe_backend != "auto":
        return f"--moe-backend asks for {moe.moe_backend}"
    if type(layer).__name__ not in LAYERS:
        return f"the model has a layer of its own, {type(layer).__name__}"
    constants = moe.swiglu_limit, moe.swiglu_alpha, moe.swiglu_beta
    usual = (7, 1.702, 1) if moe.activation == MoEActivation.SWIGLUOAI else (None, 1, 0)
    if any(given not in (None, ours) for given, ours in zip(constants, usual)):
        return f"the gate's limit, alpha and beta are {constants}"
    if moe.activation == MoEActivation.SWIGLUOAI and format.weight_key not in (None, keys.kMxfp4Static):
        return "gate and up rows alternate, in weights that are neither dense nor MXFP4"
    scheme = format.weight_key, format.activation_key, moe.activation_format
    return (
        server.activations_objection(format.activation_key)
        or WarploomExperts.is_supported_config(WarploomExperts, moe, *scheme)[1]
    )
