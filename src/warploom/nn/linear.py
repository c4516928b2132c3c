"""A linear layer for inference over a dense or quantised weight."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn

from warploom import ops
from warploom.errors import ArgumentError, ArgumentTypeError, CheckpointError
from warploom.quant import Fp8Weight, Weight
from warploom.quant.base import QuantizedWeight
from warploom.quant.config import Scheme
from warploom.quant.kinds import KINDS
from warploom.quant.readers import read
from warploom.quant.writers import default_scheme, write


class Linear(nn.Linear):
    """`x @ weight.T + bias`, where `weight` is a tensor [N, K] or a quantised weight.

    A quantised weight follows `.to()` between devices but never changes dtype. In `state_dict` it takes the
    checkpoint format `scheme`: by default compressed-tensors. Adapter libraries take it for the `torch.nn.Linear`
    that it derives from.
    """

    reads_as: torch.dtype | None = None  # a quantised weight's `dtype`, which follows casts as a parameter's would
    joined: Any = None  # the product that it shares with its siblings after `join_layers`, and which `part` is its own
    part = 0
    _weight: Any = None  # as last made from the buffers, which takes as long as a launch

    def __init__(self, weight: Weight, bias: Tensor | None = None, *, scheme: Scheme | None = None) -> None:
        nn.Module.__init__(self)
        if not isinstance(weight, Weight):
            raise ArgumentTypeError(f"weight must be a tensor or a quantised weight, not {type(weight).__name__}")
        if len(weight.shape) != 2:
            raise ArgumentError(f"weight must be a matrix [N, K], but its shape is {list(weight.shape)}")
        self.out_features, self.in_features = weight.shape
        if bias is not None and bias.shape != (self.out_features,):
            raise ArgumentError(f"bias has shape {list(bias.shape)}, expected [{self.out_features}]")

        self.scheme: Scheme | None = None
        if isinstance(weight, Tensor):
            self._parameters["weight"] = frozen(weight)
        else:
            self.scheme, self.reads_as = scheme or default_scheme(weight), weight.reads_as
            if self.scheme.kind != weight.kind:
                raise ArgumentError(f"{weight} is not of the scheme's kind, {self.scheme.kind!r}")
            self._hold(weight)
        self.register_parameter("bias", None if bias is None else frozen(bias))

    @property
    def weight(self) -> Weight:  # type: ignore[override]
        if self.scheme is None:
            return self._parameters["weight"]  # type: ignore[return-value]
        if torch.compiler.is_compiling():
            return self._from_buffers(self.scheme)
        if self._weight is None or not self._buffers_hold(self._weight):
            vars(self)["_weight"] = self._from_buffers(self.scheme)
        return self._weight

    def _buffers_hold(self, weight: QuantizedWeight) -> bool:
        parts, buffers = vars(weight), self._buffers
        return weight.reads_as is self.reads_as and all(parts[name] is buffers.get(name) for name in weight.row_axes)

    def _from_buffers(self, scheme: Scheme) -> QuantizedWeight:
        kind = KINDS[scheme.kind]
        fields: dict[str, Any] = {name: self._buffers.get(name) for name in kind.row_axes}  # a pickle may be older
        fields |= {name: getattr(self, name) for name in kind.settings}
        if kind is not Fp8Weight:
            fields["shape"] = self.out_features, self.in_features
        return kind(**fields, reads_as=self.reads_as)

    def forward(self, x: Tensor) -> Tensor:
        if (joined := self.joined) is not None and joined.holds(self.part):
            return joined.output(self.part, x)
        return ops.linear(x, self.weight, self._parameters["bias"])

    def extra_repr(self) -> str:
        kind = "dense" if self.scheme is None else self.scheme.kind
        kind += f" in groups of {self.group_size}" if hasattr(self, "group_size") else ""
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}, {kind}"

    def _hold(self, weight: QuantizedWeight) -> None:
        """Its tensors become buffers, which torch.compile knows to stay at one address."""
        vars(self).update({name: getattr(weight, name) for name in weight.settings}, _weight=None)
        for name in weight.row_axes:
            new, old = getattr(weight, name), self._buffers.get(name)
            if old is not None and new is not None and not old.is_meta and _alike(old, new):
                old.copy_(new)  # a captured CUDA graph goes on reading this memory
            else:
                self.register_buffer(name, new, persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if self.scheme is not None:
            self.reads_as = fn(torch.empty(0, dtype=self.weight.dtype, device=self.weight.device)).dtype
        super()._apply(keeping_dtypes(fn, self._buffers.values()), recurse)
        self._weight = None
        if self.joined is not None:
            self.joined.follow(self.part)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        state: dict[str, Tensor] = {}
        if self.scheme is not None and not isinstance(weight := self.weight, Tensor):
            state |= write(weight, self.scheme)
        super()._save_to_state_dict(state, "", keep_vars)
        for name, tensor in state.items():  # safetensors' `save_model` refuses a part of a joined tensor
            partial = (
                self.joined and self.scheme and not keep_vars and tensor.untyped_storage().nbytes() > tensor.nbytes
            )
            destination[prefix + name] = tensor.clone() if partial else tensor

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], strict: bool, missing: list[str], *rest: Any
    ) -> None:
        if self.scheme is not None:
            names = self.scheme.tensor_names
            tensors = {name: state.pop(prefix + name) for name in names if prefix + name in state}
            if tensors:
                weight = read_layer(
                    prefix.removesuffix("."), tensors, self.scheme, (self.out_features, self.in_features)
                )
                self._hold(weight if metadata.get("assign_to_params_buffers") else weight.to(self.weight.device))
            else:
                missing.append(prefix + names[0])
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, *rest)


class VisitingLinear(Linear):
    """A layer that runs on `device` wherever its weight is kept, for models that are spread out or offloaded."""

    def __init__(
        self, weight: Weight, bias: Tensor | None, *, scheme: Scheme, device: torch.device | str | int
    ) -> None:
        super().__init__(weight, bias, scheme=scheme)
        self.device = device

    def forward(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(self.device)
        return ops.linear(x.to(self.device), self.weight.to(self.device), bias)


def read_layer(
    name: str, tensors: dict[str, Tensor], scheme: Scheme, shape: tuple[int, int], dtype: torch.dtype | None = None
) -> QuantizedWeight:
    """Read a weight that has to be of `shape`, for activations of `dtype`."""
    try:
        weight = read(tensors, scheme)
        if weight.shape != shape:
            raise CheckpointError(f"the checkpoint's weight is {list(weight.shape)}, but the model's is {list(shape)}")
    except CheckpointError as error:
        raise CheckpointError(f"layer {name!r}: {error}") from None
    return weight.replace(reads_as=dtype)


def keeping_dtypes(fn: Callable[[Tensor], Tensor], packed: Iterable[Tensor | None]) -> Callable[[Tensor], Tensor]:
    """`fn`, but it only moves the `packed` tensors."""
    identities = set(map(id, packed))

    def convert(tensor: Tensor) -> Tensor:
        if id(tensor) not in identities:
            return fn(tensor)
        result = fn(torch.atleast_1d(tensor).view(torch.uint8))  # casts leave integers alone, but for Module.type
        return result.view(tensor.dtype).view_as(tensor) if result.dtype == torch.uint8 else tensor.to(result.device)

    return convert


def frozen(tensor: Tensor) -> nn.Parameter:
    """A parameter that is frozen already is kept as it is, so that tied weights stay tied."""
    if isinstance(tensor, nn.Parameter) and not tensor.requires_grad:
        return tensor
    return nn.Parameter(tensor.detach(), requires_grad=False)


def _alike(old: Tensor, new: Tensor) -> bool:
    return (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device)
