"""Recognising the experts of a transformers model, by its experts interface, and putting ours in their place."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from warploom.errors import ArgumentError
from warploom.nn.experts import Experts
from warploom.nn.filing import PROJECTIONS, Apart, Blocks, Fused, Sizes, Weights, stacked
from warploom.quant import quantize
from warploom.quant.fp8 import BLOCK
from warploom.quant.int4 import WHOLE_ROW
from warploom.quant.packing import TILE_N, pad_to_multiples
from warploom.quant.quantizers import GROUPED, quantize_symmetric
from warploom.quant.writers import default_scheme

_INTERFACE = "transformers.integrations.moe"
_ROUTERS = ("gate", "router", "shared_expert_gate")
_TOP_K = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k")


def _gpt_oss(gate: Tensor, up: Tensor) -> Tensor:
    gate = gate.clamp(max=7)
    return gate * (1.702 * gate).sigmoid() * (up.clamp(-7, 7) + 1)


# What each `activation` of `wl.moe` computes.
GATES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "silu": lambda gate, up: functional.silu(gate) * up,
    "gelu": lambda gate, up: functional.gelu(gate) * up,
    "gelu_tanh": lambda gate, up: functional.gelu(gate, approximate="tanh") * up,
    "relu": lambda gate, up: gate.relu() * up,
    "relu2": lambda gate, up: gate.relu() ** 2 * up,
    "gpt_oss": _gpt_oss,
}


class Mixture(NamedTuple):
    """A module of 16-bit experts whose mathematics is that of `wl.moe`."""

    module: nn.Module
    activation: str
    filing: Fused

    @property
    def weights(self) -> Weights:
        if isinstance(self.module, Experts):
            return self.module.weights
        return self.filing.read(dict(self.module.named_parameters()))

    @property
    def dtype(self) -> torch.dtype:
        return next(self.module.parameters()).dtype

    def converted(self) -> Experts:
        return Experts(self.weights, self.activation, self.filing)

    def quantized(self, kind: str, group_sizes: Mapping[int, int], names: tuple[str, str, str] | None) -> Experts:
        """They will be saved as layers with these `names`, or without names in gpt-oss's blocks."""
        (gate_up, down, first_bias, second_bias), (_, hidden, width) = self.weights, self.filing.sizes
        unit = BLOCK if kind == "fp8" else 1
        if kind != "fp8" and width % TILE_N:
            raise ArgumentError(f"their width, {width}, must be a multiple of {TILE_N}")

        def halves(rows: Any) -> Tensor:
            return torch.cat([pad_to_multiples(half, unit, 1) for half in rows.chunk(2)])

        # Other tools read experts only without zero points. A scheme for whole rows would then be of another kind.
        symmetric = kind in GROUPED and WHOLE_ROW not in (group_sizes[hidden], group_sizes[width])
        rounded = quantize_symmetric if symmetric else quantize
        first = stacked([rounded(halves(gate_up[at]), kind, group_sizes[hidden]) for at in range(len(down))])
        second = stacked(
            [rounded(pad_to_multiples(down[at], 1, unit), kind, group_sizes[width]) for at in range(len(down))]
        )
        first_bias = None if first_bias is None else halves(first_bias.detach().T).T.contiguous()
        schemes: Any = tuple(default_scheme(each.first, symmetric) for each in (first, second))
        own = self.filing
        filing = Blocks(**vars(own)) if names is None else Apart(own.sizes, own.has_bias, names, schemes)
        return Experts(Weights(first, second, first_bias, second_bias), self.activation, filing)


def holds_experts(module: nn.Module) -> bool:
    """Whether it is ours, or its `forward` is that of transformers' interface."""
    return isinstance(module, Experts) or getattr(type(module).forward, "__globals__", {}).get("__name__") == _INTERFACE


def recognised(module: Any) -> Mixture | str:
    """The mixture that a module which holds experts is, or why it is none."""
    if isinstance(module, Experts):
        if type(module) is Experts and type(module.filing) is Fused:
            return Mixture(module, module.activation, module.filing)
        return "they are quantised or sharded"
    if not module.has_gate:
        return "they have no gate"
    if getattr(module, "has_post_expert_norm", False):
        return "each has a norm of its own"
    if "forward" in vars(module) and "_hf_hook" not in vars(module):
        return "they were given a `forward` of their own"
    own = dict(module.named_parameters())
    names = {*PROJECTIONS, *(f"{name}_bias" for name in PROJECTIONS if module.has_bias)}
    if module.state_dict().keys() != names or any(type(each) is not nn.Parameter for each in own.values()):
        return f"their tensors are not just the plain parameters {', '.join(sorted(names))}"
    if (activation := _activation(module)) is None:
        return f"their gate is none of {', '.join(GATES)}"
    sizes = Sizes(*(own["down_proj"].mT if module.is_transposed else own["down_proj"]).shape)
    return Mixture(module, activation, Fused(sizes, module.has_bias, module.is_transposed, not module.is_concatenated))


def _activation(module: Any) -> str | None:
    """Found by trying the gate on sums of every size, since configs leave out clamps and even name unused functions."""
    sizes = 2 ** torch.arange(-6, 17, 0.5, dtype=torch.float32, device="cpu")
    sums = torch.cat([-sizes, sizes])
    gate, up = torch.meshgrid(sums, sums, indexing="ij")
    both = torch.cat([gate, up], 1) if module.is_concatenated else torch.stack([gate, up], 2).flatten(1)
    found, scale = module._apply_gate(both), (1 + gate.abs()) * (1 + up.abs())
    close = (
        name for name, known in GATES.items() if torch.allclose(found / scale, known(gate, up) / scale, 1e-5, 1e-6)
    )
    return next(close, None)


def routers(model: nn.Module) -> list[str]:
    """The names of the modules that choose among experts. A small error there picks another expert."""
    blocks = {name.rpartition(".")[0] for name, module in model.named_modules() if holds_experts(module)}
    possible = {f"{block}.{router}".lstrip(".") for block in blocks for router in _ROUTERS}
    return [name for name, _ in model.named_modules() if name in possible]


def experts_per_token(config: Any) -> int | None:
    return next((k for name in _TOP_K if isinstance(k := getattr(config, name, None), int)), None)
