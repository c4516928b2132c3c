"""What every product asks of its arguments. All of it is checked before anything is launched."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from warploom.errors import ArgumentError, ArgumentTypeError
from warploom.ops.replay import temporary
from warploom.pipeline.epilogue import ACTIVATIONS
from warploom.runtime.arguments import common_device, target_of
from warploom.targets import Target

HALVES = (torch.float16, torch.bfloat16)
OUTPUTS = (*HALVES, torch.float32)
MAX_SIZE = (1 << 31) - 1024  # sizes, rounded up to a tile, are int32


def check_dtype(name: str, dtype: torch.dtype, allowed: Sequence[torch.dtype], like: str = "") -> None:
    if dtype not in allowed:
        wanted = " or ".join(map(str, allowed))
        raise ArgumentTypeError(f"`{name}` must be {wanted}{like and f', as `{like}` is'}, not {dtype}")


def check_shape(name: str, tensor: torch.Tensor, shape: Sequence[int]) -> None:
    if tuple(tensor.shape) != tuple(shape):
        raise ArgumentError(f"`{name}` must have shape {list(shape)}, not {list(tensor.shape)}")


def check_layer(x: torch.Tensor, weight: Sequence[int], bias: torch.Tensor | None, activation: str | None) -> None:
    if len(weight) != 2:
        raise ArgumentError(f"`weight` must have shape [N, K], not {list(weight)}")
    if x.dim() == 0 or x.shape[-1] != weight[1]:
        raise ArgumentError(f"`x` has shape {list(x.shape)} and `weight` {list(weight)}: their last sizes must agree")
    if bias is not None:
        check_dtype("bias", bias.dtype, OUTPUTS)
        check_shape("bias", bias, weight[:1])
    if activation not in (None, *ACTIVATIONS):
        raise ArgumentError(f"`activation` must be None or one of {', '.join(ACTIVATIONS)}, not {activation!r}")


def find_target(**tensors: torch.Tensor | None) -> Target:
    given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    for name, tensor in given.items():
        if max(tensor.shape, default=0) > MAX_SIZE:
            raise ArgumentError(f"`{name}` has shape {list(tensor.shape)}: no axis may be longer than {MAX_SIZE}")
    return target_of(common_device(given))


def output(
    out: torch.Tensor | None, shape: Sequence[int], dtype: torch.dtype | None, like: torch.Tensor
) -> torch.Tensor:
    """The caller's `out`, checked, or a new tensor. Without `dtype` it keeps its own type, or takes that of `like`."""
    if dtype is not None:
        check_dtype("out_dtype", dtype, OUTPUTS)
    if out is None:
        return temporary(shape, dtype or like.dtype, like.device)
    check_dtype("out", out.dtype, [dtype] if dtype else OUTPUTS, "out_dtype" * bool(dtype))
    check_shape("out", out, shape)
    if out.numel() and any(size > 1 and stride == 0 for size, stride in zip(out.shape, out.stride(), strict=True)):
        raise ArgumentError(f"`out` has strides {list(out.stride())}, so several results would share an address")
    return out
