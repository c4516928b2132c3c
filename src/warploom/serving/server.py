"""What the linear kernels and the experts both ask of the server: its GPU, its settings, and its log."""

from __future__ import annotations

from collections.abc import Callable

import torch
from vllm import envs
from vllm.config import get_current_vllm_config, get_current_vllm_config_or_none
from vllm.logger import init_logger
from vllm.platforms import current_platform

from warploom import ops
from warploom.errors import ArgumentError
from warploom.ops.checks import HALVES
from warploom.runtime.arguments import target_of
from warploom.targets import Target

log = init_logger("vllm.warploom")  # vLLM shows only the loggers under its own name


def target() -> Target:
    kind = current_platform.device_type
    return target_of(torch.device(kind, torch.cuda.current_device()) if kind == "cuda" else torch.device(kind))


def objection(kernel: type) -> str | None:
    """Why the kernel can take no layer of this server."""
    config = get_current_vllm_config_or_none()
    if config is None or config.model_config is None:
        return "no model is being loaded"
    if kernel.__name__ in envs.VLLM_DISABLED_KERNELS:
        return "VLLM_DISABLED_KERNELS names it"
    if not current_platform.is_cuda():
        return "the plug-in is for NVIDIA GPUs"
    if config.model_config.dtype not in HALVES:
        return f"activations are {config.model_config.dtype}, not 16-bit"
    if envs.VLLM_BATCH_INVARIANT:
        return "VLLM_BATCH_INVARIANT is set, and the order of its sums depends on the number of tokens"
    if config.load_config.load_format == "ipc_cache":
        return "weights come from another process, already packed"
    try:
        target()
    except ArgumentError as error:
        return str(error)
    return None


def activations_objection(key: object) -> str | None:
    """Why vLLM's own kernels suit activations of this `QuantKey` better, on this GPU."""
    dtype = getattr(key, "dtype", None)
    if dtype == torch.float8_e4m3fn and not target().has("fp8"):
        return f"{target()} has no FP8 tensor cores"
    if dtype == torch.uint8 and current_platform.has_device_capability(100):
        return f"the checkpoint asks for 4-bit activations, which {target()} can multiply"
    return None


def verdict(kernel: type, reason: str | None) -> tuple[bool, str | None]:
    """As vLLM wants it. It tells nobody of a refusal if another kernel is found, so that is logged here."""
    if reason:
        log.info_once("%s leaves layers to vLLM: %s", kernel.__name__, reason)
    return reason is None, reason


class Warmer:
    """Compiles a layer's kernels as it loads, so that no request waits for the compiler."""

    def __init__(self, gathers: int = 1) -> None:
        config = get_current_vllm_config()
        self.enabled, self.dtype = config.kernel_config.enable_jit_warmup, config.model_config.dtype
        self.most_tokens = config.scheduler_config.max_num_batched_tokens * gathers

    def __call__(self, run: Callable[[torch.Tensor], object], width: int, device: torch.device) -> None:
        if self.enabled:
            x = torch.empty(2, width, dtype=self.dtype, device=device)
            ops.warm_up_calls(lambda: run(x[:1]), 1)  # a lone row may have kernels of its own
            ops.warm_up_calls(lambda: run(x), self.most_tokens)
