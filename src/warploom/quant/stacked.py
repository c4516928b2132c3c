"""The quantised weights of several experts, side by side."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from warploom.errors import ArgumentError, ArgumentTypeError
from warploom.quant.base import QuantizedWeight


class StackedWeight:
    """A weight [E, N, K], from E quantised weights of one kind and shape. Each of their tensors gains a first axis."""

    ndim = 3

    def __init__(self, experts: Sequence[QuantizedWeight]) -> None:
        if not experts or not all(isinstance(expert, QuantizedWeight) for expert in experts):
            raise ArgumentTypeError("`experts` must be one or more quantised weights; `torch.stack` stacks tensors")
        for at, expert in enumerate(experts):
            if _description(expert) != _description(experts[0]):
                raise ArgumentError(f"expert {at}, {expert!r}, is not stored as expert 0, {experts[0]!r}, is")
            if vars(expert).get("columns") is not None:
                raise ArgumentError(f"expert {at} has its columns in an order of its own (act-order), so cannot stack")
            if vars(expert).get("input_scale") is not None:
                raise ArgumentError(f"expert {at} has a static scale for its activations, so cannot stack")
        names = [name for name, part in vars(experts[0]).items() if isinstance(part, Tensor)]
        self._hold(experts[0], {name: torch.stack([vars(expert)[name] for expert in experts]) for name in names})

    def _hold(self, like: Any, parts: Mapping[str, Tensor]) -> StackedWeight:
        self.parts, self.first = dict(parts), replace(like, **{name: part[0] for name, part in parts.items()})
        self.shape: tuple[int, ...] = (len(next(iter(parts.values()))), *like.shape)
        return self

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, expert: int) -> Any:
        """That expert's weight, in the same memory."""
        return replace(self.first, **{name: part[expert] for name, part in self.parts.items()})

    @property
    def device(self) -> torch.device:
        return self.first.device

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values())

    def to(self, device: torch.device | str | int) -> StackedWeight:
        return self.over({name: part.to(device=device) for name, part in self.parts.items()})

    def over(self, parts: Mapping[str, Tensor]) -> StackedWeight:
        """Experts of this kind and shape, in other tensors."""
        return object.__new__(StackedWeight)._hold(self.first, parts)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        return torch.stack([self[expert].dequantize(dtype) for expert in range(len(self))])

    def __repr__(self) -> str:
        return f"StackedWeight({len(self)} of {self.first!r})"


def one_above_another(weights: Sequence[Any]) -> Any:
    """`torch.cat`, for matrices of one kind and shape that may be quantised."""
    first = weights[0]
    if isinstance(first, Tensor):
        return torch.cat(list(weights))
    if any(vars(weight).get("columns") is not None for weight in weights):
        raise ArgumentError(f"{first!r} cannot be joined to another: columns are in orders of their own (act-order)")
    if first.shape[0] % first.row_unit or any(_description(weight) != _description(first) for weight in weights):
        raise ArgumentError(
            f"{list(weights)} must be stored alike, in multiples of {first.row_unit} rows, to be joined"
        )
    parts = {
        name: torch.cat([vars(each)[name] for each in weights], first.row_axes[name] or 0) for name in first.tensors()
    }
    if (scales := parts.get("activation_scale")) is not None:  # that with the widest range serves all
        parts["activation_scale"] = (scales.min() if first.divides else scales.max()).reshape(1)
    shape = {"shape": (len(weights) * first.shape[0], first.shape[1])} if "shape" in vars(first) else {}
    return first.replace(**parts, **shape)


def _description(weight: QuantizedWeight) -> list[object]:
    parts = vars(weight).values()
    return [type(weight), *((p.shape, p.dtype, p.device) if isinstance(p, Tensor) else p for p in parts)]
