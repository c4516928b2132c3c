"""Sorts a kernel call's arguments into constants, scalars and tensors, and checks them."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from warploom import dtypes
from warploom.dtypes import DataType, PointerType
from warploom.errors import ArgumentError, ArgumentTypeError
from warploom.lang.parameters import MAX_SIZE, Exact, Form, Maybe, Record, Scalars, form_of
from warploom.lang.views import GlobalTensor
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
    tensors: dict[str, torch.Tensor]  # a NamedTuple's are named like `x.scales`


def sort_arguments(types: Mapping[str, Any], values: tuple[Any, ...]) -> Arguments:
    scalars: list[Any] = []
    tensors: dict[str, torch.Tensor] = {}

    def take(name: str, kind: Any, value: Any) -> Any:
        """Keeps what is needed at run time, and returns what is known of it when compiling."""
        if kind is GlobalTensor:
            tensors[name] = check_tensor(name, value)
            form, numbers = _described(name, value.dtype, value.shape, value.stride(), value.data_ptr() % 16)
            scalars.extend(numbers)
            return form
        match kind:
            case PointerType(element):
                tensors[name] = check_tensor(name, value)
                if element is not None and FROM_TORCH.get(value.dtype) is not element:
                    raise ArgumentTypeError(f"`{name}` must be a tensor of {element}, not of {value.dtype}")
                return 16 if value.data_ptr() % 16 == 0 else value.element_size()
            case DataType():
                return scalars.append(_plain(name, kind, value))
            case Maybe(given):
                return None if value is None else take(name, given, value)
            case Record(make, fields):
                if getattr(value, "_fields", None) != make._fields:
                    wanted = f"{make.__name__}({', '.join(fields)})"
                    raise ArgumentTypeError(f"`{name}` must be a {wanted}, not {type(value).__name__}")
                return tuple(
                    take(f"{name}.{field}", inner, part) for (field, inner), part in zip(fields.items(), value)
                )
            case Scalars(dtype):
                if not isinstance(value, tuple | list):
                    raise ArgumentTypeError(f"`{name}` must be a tuple, not {type(value).__name__} ({value!r})")
                scalars.extend(_plain(f"{name}[{at}]", dtype, item) for at, item in enumerate(value))
                return len(value)
        return Exact(_plain(name, kind, value)) if kind is float else _plain(name, kind, value)

    known = tuple([take(name, kind, value) for (name, kind), value in zip(types.items(), values, strict=True)])
    return Arguments(known, tuple(scalars), tensors)


@lru_cache(maxsize=1024)
def _described(name: str, dtype: torch.dtype, shape: Any, strides: Any, remainder: int) -> tuple[Form, list[Any]]:
    if dtype not in FROM_TORCH:
        raise ArgumentTypeError(f"`{name}` is a tensor of {dtype}, which kernels do not have")
    check_sizes(name, shape)
    return form_of(FROM_TORCH[dtype], shape, strides, remainder)


def check_tensor(name: str, value: Any) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        raise ArgumentTypeError(f"`{name}` must be a tensor, not {type(value).__name__}")
    if value.is_nested or not torch._C._has_storage(value):
        raise ArgumentTypeError(f"`{name}` must be a plain strided tensor, and not sparse, nested or under `vmap`")
    return value


def check_sizes(name: str, shape: Sequence[int]) -> None:
    if max(shape, default=0) > MAX_SIZE:
        raise ArgumentError(f"`{name}` has shape {list(shape)}: no axis may be longer than {MAX_SIZE}")


def check_memory(name: str, tensor: torch.Tensor) -> None:
    """That its values are the bytes at its address, which is all that a kernel sees."""
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise ArgumentTypeError(f"`{name}` is a {type(tensor).__name__}, which has no memory of its own: unwrap it")
    if tensor.is_neg():
        raise ArgumentError(f"`{name}` is a negated view of its memory: pass `{name}.resolve_neg()`")
    needed, held = tensor.storage_offset() * tensor.itemsize + span_bytes(tensor), tensor.untyped_storage().nbytes()
    if (needed > held or not tensor.data_ptr()) and tensor.numel():
        raise ArgumentError(f"`{name}` needs {needed} bytes, but its storage has been freed or shrunk, to {held}")


def span_bytes(tensor: torch.Tensor) -> int:
    """From the start of its first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    return tensor.itemsize * (1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride())))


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
    nbytes = span_bytes(tensor)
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
