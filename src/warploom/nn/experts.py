"""A block of experts for inference, over dense or quantised weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from warploom import ops
from warploom.errors import CheckpointError
from warploom.nn.filing import Filing, Stack, Weights
from warploom.nn.linear import frozen, keeping_dtypes
from warploom.quant import StackedWeight


class Experts(nn.Module):
    """`wl.moe`, called as transformers calls its own experts. `filing` says how `state_dict` holds the weights.

    Quantised weights follow `.to()` between devices but never change dtype.
    """

    def __init__(self, weights: Weights, activation: str, filing: Filing) -> None:
        super().__init__()
        self.activation, self.filing = activation, filing
        # Adapters find parameters by transformers' names, so those go only to tensors that are arranged as its are.
        self.names = ("gate_up_proj", "down_proj") if filing.is_plain else ("gate_up", "down")
        self.stacks: dict[str, StackedWeight] = {}
        for name, weight, bias in zip(self.names, weights[:2], weights[2:]):
            self.register_parameter(f"{name}_bias", None if bias is None else frozen(bias))
            if isinstance(weight, Tensor):
                self.register_parameter(name, frozen(weight))
                continue
            self.stacks[name] = weight
            for key, part in weight.parts.items():
                self.register_buffer(f"{name}_{key}", part, persistent=False)

    @property
    def weights(self) -> Weights:
        (first, second), own = self.names, self._parameters
        return Weights(self._stack(first), self._stack(second), own[f"{first}_bias"], own[f"{second}_bias"])

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return self.share_of(hidden_states, top_k_index, top_k_weights)

    def share_of(self, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
        """What this process computes of the result."""
        return self._mixed(x, ids, shares, self.weights)

    def _mixed(self, x: Tensor, ids: Tensor, shares: Tensor, weights: Weights, out: Tensor | None = None) -> Tensor:
        gate_up, down, first, second = weights
        return ops.moe(
            x, gate_up, down, ids, shares, activation=self.activation, gate_up_bias=first, down_bias=second, out=out
        )

    def _stack(self, name: str) -> Stack:
        if (stack := self.stacks.get(name)) is None:
            return getattr(self, name)
        for key, part in stack.parts.items():
            if self._buffers[f"{name}_{key}"] is not part:  # it was moved
                stack = self.stacks[name] = stack.over({key: getattr(self, f"{name}_{key}") for key in stack.parts})
                break
        return stack

    def extra_repr(self) -> str:
        count, hidden, width = self.filing.sizes
        kinds = dict.fromkeys("dense" if isinstance(each, Tensor) else each.first.kind for each in self.weights[:2])
        return f"{count} experts, hidden={hidden}, width={width}, activation={self.activation}, {' and '.join(kinds)}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(keeping_dtypes(fn, self._buffers.values()), recurse)
        for name in self.stacks:
            self._stack(name)  # which lets go of the old tensors
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if self.filing.is_plain:
            return super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + key: tensor for key, tensor in self.filing.write(self.weights).items()})

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], strict: bool, missing: list[str], *rest: Any
    ) -> None:
        if self.filing.is_plain:
            return super()._load_from_state_dict(state, prefix, metadata, strict, missing, *rest)
        tensors = {key.removeprefix(prefix): state.pop(key) for key in list(state) if key.startswith(prefix)}
        if not tensors:
            return missing.append(prefix + "down_proj")
        if any("lora_" in key for key in tensors):
            raise CheckpointError(f"experts {prefix[:-1]!r} cannot take an adapter: leave them out, with `skip`")
        try:
            loaded = Experts(self.filing.read(tensors), self.activation, self.filing)
        except CheckpointError as error:
            raise CheckpointError(f"experts {prefix[:-1]!r}: {error}") from None
        for name, new in *loaded.named_parameters(), *loaded.named_buffers():
            old = getattr(self, name)
            if metadata.get("assign_to_params_buffers"):
                setattr(self, name, new)
            elif old.shape == new.shape and (isinstance(old, nn.Parameter) or old.dtype == new.dtype):
                old.detach().copy_(new)  # a captured CUDA graph goes on reading this memory
            else:
                setattr(self, name, new.to(old.device))


class VisitingExperts(Experts):
    """Experts that run on `device` wherever their weights are kept, for models that are spread out or offloaded."""

    def __init__(self, weights: Weights, activation: str, filing: Filing, device: torch.device | str | int) -> None:
        super().__init__(weights, activation, filing)
        self.device = device

    def share_of(self, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
        x, ids, shares = (each.to(self.device) for each in (x, ids, shares))
        weights: list[Any] = [None if each is None else each.to(self.device) for each in self.weights]
        return self._mixed(x, ids, shares, Weights(*weights))
