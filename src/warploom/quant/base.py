"""What quantised weights share: checks of their tensors, and standing in for a matrix in a model's own code."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from warploom.errors import ArgumentError, ArgumentTypeError, Error

FLOATS = (torch.float16, torch.bfloat16, torch.float32)

# Listed, since the rest (`data`, `copy_`, ...) would let code change a copy and believe that it had written.
_READS = {
    *("T", "mT", "t", "transpose", "permute", "view", "reshape", "unsqueeze", "chunk", "split", "contiguous"),
    *("float", "half", "bfloat16", "type", "type_as"),
}


class _ReadOnlyError(Error, AttributeError):
    pass


class QuantizedWeight:
    """A matrix [N, K] in fewer bits. To code that reads it as a tensor, it gives a dequantised copy."""

    shape: tuple[int, int]
    reads_as: torch.dtype | None = None
    ndim = 2

    kind: ClassVar[str]  # as `quantize` names it
    row_axes: ClassVar[dict[str, int | None]]  # its fields that are tensors, and the axis of each that runs along N
    settings: ClassVar[tuple[str, ...]] = ()  # its other fields, but for `shape` and `reads_as`
    row_unit: ClassVar[int]  # weights can be joined at multiples of this N

    def tensors(self) -> dict[str, Tensor]:
        return {name: part for name in self.row_axes if (part := getattr(self, name)) is not None}

    @property
    def device(self) -> torch.device:
        return getattr(self, next(iter(self.row_axes))).device

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.tensors().values())

    def to(self, device: torch.device | str | int) -> Self:
        return self.replace(**{name: part.to(device=device) for name, part in self.tensors().items()})

    def replace(self, **fields: Any) -> Self:
        return replace(self, **fields)  # type: ignore[type-var]

    @property
    def dtype(self) -> torch.dtype:
        """The type that it is read in. A layer's weight has that of the layer's activations."""
        return self.reads_as or torch.bfloat16

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        raise NotImplementedError

    def section(self, rows: slice, columns: slice) -> Self:
        """The same values as `self.dequantize()[rows, columns]`."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={self.shape}, kind={self.kind!r}, device='{self.device}')"

    def __post_init__(self) -> None:
        """Checks the tensors against each other."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()

    def __getattr__(self, name: str) -> Any:
        if name not in _READS:
            raise _ReadOnlyError(
                f"{type(self).__name__} has no {name!r}: it is read-only; `dequantize()` gives a tensor"
            )
        return getattr(self._dense(), name)

    def __getitem__(self, index: Any) -> Tensor:
        return self._dense()[index]

    def __matmul__(self, other: Tensor) -> Tensor:
        return self._dense() @ other

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        in_place = name.endswith("_") and not name.endswith("__") and not (args and isinstance(args[0], Tensor))
        if in_place or isinstance(kwargs.get("out"), QuantizedWeight):
            raise ArgumentTypeError(f"`{name}` cannot write to a quantised weight")
        args, kwargs = tree_map_only(QuantizedWeight, QuantizedWeight._dense, (args, kwargs))
        return function(*args, **kwargs)

    def _dense(self) -> Tensor:
        return self.dequantize(self.dtype)


def check_part(name: str, part: Tensor, dtypes: Collection[torch.dtype], shape: tuple[int, ...], first: Tensor) -> None:
    """One of a weight's tensors, which lies on the device of the `first`."""
    if not isinstance(part, Tensor) or part.dtype not in dtypes:
        found = part.dtype if isinstance(part, Tensor) else type(part).__name__
        raise ArgumentTypeError(f"the weight's `{name}` must be {' or '.join(map(str, dtypes))}, not {found}")
    if part.shape != shape:
        raise ArgumentError(f"the weight's `{name}` must have shape {list(shape)}, not {list(part.shape)}")
    if part.device != first.device:
        raise ArgumentError(f"the weight's `{name}` is on {part.device}, but its values are on {first.device}")


def only_value(weight: QuantizedWeight, scales: Tensor) -> Tensor:
    """The rows' one scale, as [1], for a format that holds no more."""
    if not scales.is_meta and (scales != scales[0]).any():
        raise ArgumentError(f"the rows of {weight} have different scales, so it cannot be saved with one for all")
    return scales[:1].clone()
