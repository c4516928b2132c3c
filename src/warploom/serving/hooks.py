"""Every place where the plug-in changes vLLM."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.quantization import fp8, modelopt
from vllm.model_executor.layers.quantization.compressed_tensors import schemes
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import compressed_tensors_w4a4_nvfp4
from vllm.model_executor.layers.quantization.utils import quant_utils as keys
from vllm.platforms import PlatformEnum

from warploom.serving import experts, linear, server


def install() -> None:
    # `register_linear_kernel` would put ours last, behind kernels that decline nothing.
    for candidates, ours in (
        (kernels._POSSIBLE_KERNELS, linear.WarploomIntegers),
        (kernels._POSSIBLE_FP8_KERNELS, linear.WarploomFp8),
        (kernels._POSSIBLE_WFP8A16_KERNELS, linear.WarploomFp8WeightOnly),
        (kernels._POSSIBLE_FP8_BLOCK_KERNELS, linear.WarploomBlockFp8),
        (kernels._POSSIBLE_INT8_KERNELS, linear.WarploomInt8),
        (kernels._POSSIBLE_MXFP4_KERNELS, linear.WarploomMxfp4),
    ):
        candidates[PlatformEnum.CUDA].insert(0, ours)
    for module in modelopt, compressed_tensors_w4a4_nvfp4:
        _wrap(module, "init_nvfp4_linear_kernel", _choose_nvfp4)
    for method in (
        fp8.Fp8LinearMethod,
        modelopt.ModelOptLinearMethod,
        schemes.CompressedTensorsW8A8Fp8,
        schemes.CompressedTensorsW4A4Fp4,
    ):
        _wrap(method, "process_weights_after_loading", _keep_parts_apart)
    _wrap(RoutedExperts, "_get_quant_method", _choose_experts)


def _wrap(owner: Any, name: str, ours: Callable[..., Any]) -> None:
    theirs = getattr(owner, name)
    setattr(owner, name, wraps(theirs)(lambda *args, **kwargs: ours(theirs, *args, **kwargs)))


def _choose_nvfp4(theirs: Callable[..., Any], use_a16: bool = False, **options: Any) -> Any:
    """For 16-bit activations vLLM considers only kernels that it names, and no list."""
    ours, activations = linear.WarploomNvfp4, None if use_a16 else keys.kNvfp4Dynamic
    backend = kernels._get_linear_backend(quantization="nvfp4_w4a16" if use_a16 else "nvfp4_w4a4")
    if backend == "auto" and not kernels.LinearKernelOracle.maybe_skip_for_requantization_source():
        reason = (
            server.objection(ours)
            or server.activations_objection(activations)
            or keys.check_activation_quant_fallback(ours.__name__, activations, None)
        )
        if server.verdict(ours, reason)[0]:
            return ours(kernels.NvFp4LinearLayerConfig())
    return theirs(use_a16, **options)


def _keep_parts_apart(theirs: Callable[..., None], method: Any, layer: Any) -> None:
    """A kernel is shown a fused layer only after vLLM has merged the scales of its parts."""
    for kernel in vars(method).values():
        if isinstance(kernel, linear.WarploomFp8 | linear.WarploomNvfp4):
            kernel.keep_parts_apart(layer)
    theirs(method, layer)


def _choose_experts(theirs: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> Any:
    """vLLM has a list of outside experts only for FP8, and only for a plug-in that brings a whole platform."""
    method = theirs(layer, *args, **kwargs)
    experts.take_over(layer, method)
    return method
