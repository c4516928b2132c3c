"""What every product asks of its arguments. All of it is checked before anything is launched."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from warploom.errors import ArgumentError, ArgumentTypeError
from warploom.pipeline.epilogue import ACTIVATIONS

HALVES = (torch.float16, torch.bfloat16)
OUTPUTS = (*HALVES, torch.float32)


def check_dtype(name: str, dtype: torch.dtype, allowed: Sequence[torch.dtype], like: str = "") -> None:
    if dtype not in allowed:
        wanted = " or ".join(map(str, allowed))
        raise ArgumentTypeError(f"`{name}` must be {wanted}{like and f', as `{like}` is'}, not {dtype}")


def check_shape(name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    if tuple(tensor.shape) != tuple(shape):
        raise ArgumentError(f"`{name}` must have shape {list(shape)}, not {list(tensor.shape)}")


def check_packed(name: str, tensor: Tensor, dtypes: Sequence[torch.dtype], shape: Sequence[int]) -> None:
    check_dtype(name, tensor.dtype, dtypes)
    check_shape(name, tensor, shape)
    if not tensor.is_contiguous():
        raise ArgumentError(f"`{name}` must be contiguous, but has strides {list(tensor.stride())}")


def check_layer(x: Tensor, weight: Sequence[int], bias: Tensor | None, activation: str | None) -> None:
    if len(weight) != 2:
        raise ArgumentError(f"`weight` must have shape [N, K], not {list(weight)}")
    if x.dim() == 0 or x.shape[-1] != weight[1]:
        raise ArgumentError(f"`x` has shape {list(x.shape)} and `weight` {list(weight)}: their last sizes must agree")
    if bias is not None:
        check_dtype("bias", bias.dtype, OUTPUTS)
        check_shape("bias", bias, weight[:1])
    if activation not in (None, *ACTIVATIONS):
        raise ArgumentError(f"`activation` must be None or one of {', '.join(ACTIVATIONS)}, not {activation!r}")


def check_output(out: Tensor | None, shape: Sequence[int], dtype: torch.dtype | None) -> None:
    if dtype is not None:
        check_dtype("out_dtype", dtype, OUTPUTS)
    if out is not None:
        check_dtype("out", out.dtype, [dtype] if dtype else OUTPUTS, "out_dtype" * bool(dtype))
        check_shape("out", out, shape)
        if not out.is_contiguous() and Footprint.of(out).overlaps_itself():
            raise ArgumentError(f"`out` has strides {list(out.stride())}, so several results would share an address")


class Footprint(NamedTuple):
    """The bytes that a tensor takes, counted from its address."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    @staticmethod
    def of(tensor: Tensor) -> Footprint:
        return Footprint(tuple(tensor.shape), tensor.stride(), tensor.itemsize)

    @property
    def span(self) -> int:
        last = sum(map(operator.mul, self.shape, self.strides)) - sum(self.strides)
        return 0 if 0 in self.shape else (last + 1) * self.itemsize

    def overlaps_itself(self) -> bool:
        """Interleaved axes count as overlapping unless that is cheap to disprove."""
        reach = 0
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride <= reach and self.span:
                axes = (np.arange(size) * stride for size, stride in zip(self.shape, self.strides, strict=True))
                count = np.prod(self.shape)
                return bool(count > 1 << 24 or len(np.unique(sum(np.ix_(*axes)))) < count)
            reach += (size - 1) * stride
        return False

    def at(self, address: int) -> np.ndarray:
        """An array that is never read."""
        strides = tuple(stride * self.itemsize for stride in self.strides)
        array = {
            "shape": tuple(self.shape),
            "strides": strides,
            "typestr": f"V{self.itemsize}",
            "data": (address, True),
        }
        return np.asarray(SimpleNamespace(__array_interface__=array))


@lru_cache(maxsize=1024)
def check_apart(name: str, operand: Footprint, out: Footprint, distance: int) -> None:
    """`out` starts `distance` bytes after the operand. Slices of one buffer may interleave, but not meet."""
    if np.shares_memory(operand.at(1 << 60), out.at((1 << 60) + distance)):
        raise ArgumentError(f"`out` shares memory with `{name}`, and a product cannot work in place")


def check_all_apart(operands: Mapping[str, Tensor], out: Tensor) -> None:
    for name, tensor in operands.items():
        check_apart(name, Footprint.of(tensor), Footprint.of(out), out.data_ptr() - tensor.data_ptr())
