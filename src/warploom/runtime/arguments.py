"""Sorts a kernel call's arguments into constants, scalars and tensors, and checks them."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from warploom import dtypes
from warploom.dtypes import DataType, PointerType
from warploom.errors import ArgumentError, ArgumentTypeError
from warploom.lang.trace import Scalars
from warploom.runtime.driver import device_target
from warploom.runtime.modes import SIMULATION
from warploom.sim.grid import Buffer
from warploom.targets import Target

FROM_TORCH: dict[torch.dtype, DataType] = {
    getattr(torch, name.replace("boolean", "bool")): dtype for name, dtype in dtypes.BY_NAME.items() if dtype.bits >= 8
}
_ACCEPTED: dict[Any, Any] = {int: numbers.Integral, float: numbers.Real, bool: (bool, np.bool_), str: str}


class Arguments(NamedTuple):
    known: tuple[Any, ...]  # what the kernel is specialised on
    scalars: tuple[Any, ...]
    tensors: dict[str, torch.Tensor]


def sort_arguments(types: Mapping[str, Any], values: tuple[Any, ...]) -> Arguments:
    known: list[Any] = []
    scalars: list[Any] = []
    tensors = {}
    for (name, kind), value in zip(types.items(), values, strict=True):
        if isinstance(kind, PointerType):
            if not isinstance(value, torch.Tensor):
                raise ArgumentTypeError(f"`{name}` must be a tensor, not {type(value).__name__}")
            if kind.element is not None and FROM_TORCH.get(value.dtype) is not kind.element:
                raise ArgumentTypeError(f"`{name}` must be a tensor of {kind.element}, not of {value.dtype}")
            known.append(16 if value.data_ptr() % 16 == 0 else value.element_size())
            tensors[name] = value
        elif isinstance(kind, Scalars):
            if not isinstance(value, tuple | list):
                raise ArgumentTypeError(f"`{name}` must be a tuple, not {type(value).__name__} ({value!r})")
            known.append(len(value))
            scalars += [_plain(f"{name}[{at}]", kind.dtype, item) for at, item in enumerate(value)]
        elif isinstance(kind, DataType):
            known.append(None)
            scalars.append(_plain(name, kind, value))
        else:
            known.append(_plain(name, kind, value))
    return Arguments(tuple(known), tuple(scalars), tensors)


def _plain(name: str, kind: DataType | type, value: Any) -> Any:
    plain = kind if isinstance(kind, type) else float if kind.is_float else int
    if not isinstance(value, _ACCEPTED[plain]):
        raise ArgumentTypeError(f"`{name}` must be {plain.__name__}, not {type(value).__name__} ({value!r})")
    return plain(value)


def common_device(tensors: Mapping[str, torch.Tensor]) -> torch.device:
    if not tensors:
        return torch.device(
            "cpu" if SIMULATION.get() or not torch.cuda.is_available() else f"cuda:{torch.cuda.current_device()}"
        )
    (first, device), *others = ((name, tensor.device) for name, tensor in tensors.items())
    for name, other in others:
        if other != device:
            raise ArgumentError(f"`{name}` is on {other}, but `{first}` is on {device}")
    return device


def target_of(device: torch.device) -> Target:
    """The GPU, real or simulated, that runs kernels on this device's tensors."""
    if device.type == "cuda":
        return device_target(device.index)
    simulation = SIMULATION.get()
    if device.type != "cpu" or simulation is None:
        raise ArgumentError(
            f"the tensors are on {device}: move them to a GPU, "
            "or give CPU tensors to a call inside `with wl.simulate():`"
        )
    return simulation.target


def as_buffer(name: str, tensor: torch.Tensor) -> Buffer:
    size, axes = tensor.element_size(), list(zip(tensor.shape, tensor.stride(), strict=True))
    nbytes = size * (1 + sum((length - 1) * stride for length, stride in axes)) if math.prod(tensor.shape) else 0
    data = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(
        tensor.untyped_storage(), tensor.storage_offset() * size, (nbytes,), (1,)
    )
    owned = None
    if tensor.numel() * size < nbytes:
        owned = np.zeros(nbytes, np.uint8)
        torch.from_numpy(owned).as_strided((*tensor.shape, size), (*(s * size for s in tensor.stride()), 1)).fill_(1)

    def describe(offset: int) -> str:
        if not 0 <= offset < nbytes or (owned is not None and not owned[offset]):
            form = f"shape {list(tensor.shape)}, strides {list(tensor.stride())}"
            return f"element {offset // size} of `{name}` ({form})"
        position, rest = [0] * len(axes), offset // size
        for axis in sorted(range(len(axes)), key=lambda axis: -axes[axis][1]):
            if axes[axis][0] > 1 and axes[axis][1]:
                position[axis], rest = divmod(rest, axes[axis][1])
        return f"`{name}`{position}"

    return Buffer(tensor.data_ptr(), data.numpy(), describe, owned=owned)
