"""Takes the tensors of a stored layer, with errors that name them."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from warploom.errors import CheckpointError
from warploom.quant.base import FLOATS

Tensors = Mapping[str, Tensor]


def take(tensors: Tensors, key: str, dtypes: Collection[torch.dtype], *shape: int | None, why: str = "") -> Tensor:
    """`tensors[key]`, checked. None in `shape` allows any size but 0."""
    if key not in tensors:
        raise CheckpointError(f"tensor {key!r} is missing; found {sorted(tensors)[:12]}")
    tensor = tensors[key]
    if not isinstance(tensor, Tensor) or tensor.dtype not in dtypes:
        found = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
        raise CheckpointError(f"tensor {key!r} is {found}, expected {' or '.join(map(str, dtypes))}")
    fits = tensor.ndim == len(shape) and all(want in (None, size) for want, size in zip(shape, tensor.shape))
    if not fits or tensor.numel() == 0:
        expected = ", ".join("1 or more" if size is None else str(size) for size in shape)
        reason = f" because {why}" if why else ""
        raise CheckpointError(f"tensor {key!r} has shape {list(tensor.shape)}, expected [{expected}]{reason}")
    if tensor.is_meta:
        raise CheckpointError(f"tensor {key!r} has no data: it is on the meta device, or offloaded")
    return tensor.detach()


def finite(key: str, scales: Tensor) -> Tensor:
    if not scales.isfinite().all():
        raise CheckpointError(f"tensor {key!r} holds NaN or infinity")
    return scales


def positive_scalar(tensors: Tensors, key: str) -> Tensor:
    """As fp32 [1], whichever of the shapes with one element it has."""
    scalar = finite(key, take(tensors, key, FLOATS, *[1] * getattr(tensors.get(key), "ndim", 1)))
    if scalar <= 0:
        raise CheckpointError(f"tensor {key!r} is {scalar.item()}, but a scale must be positive")
    return scalar.reshape(1).float()
