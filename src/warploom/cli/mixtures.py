"""The benchmark's mixture of experts: a whole block, with its routing given, and that block as torch computes it."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

import warploom as wl
from warploom.cli.problems import Problem
from warploom.cli.shapes import Shape

ROUTINGS = 16
KINDS = {16: None, 8: "fp8", 4: "int4"}


class Mixture(Problem):
    """Its shape is (bits of a weight, experts, experts a token, tokens, width of an expert, hidden size)."""

    def __init__(self, shape: Shape, device: str) -> None:
        self.w_bits, experts, chosen, tokens, width, hidden = shape
        self.tolerance = 6e-2 if self.w_bits == 8 else 1e-2  # the reference quantises no activations
        random = partial(torch.randn, device=device, generator=torch.Generator(device).manual_seed(0))
        self.x, self.out_shape = random(tokens, hidden, dtype=self.dtype), (tokens, hidden)
        self.weights: list[Any] = [
            random(experts, n, k, dtype=self.dtype).mul_(k**-0.5) for n, k in [(2 * width, hidden), (hidden, width)]
        ]
        if kind := KINDS[self.w_bits]:
            self.weights = [wl.quantize(weight, kind) for weight in self.weights]
        best = (random(tokens, experts).topk(chosen) for _ in range(ROUTINGS))
        self.routings: list[dict[str, Any]] = [
            {"expert_ids": ids.int(), "expert_weights": scores.softmax(-1)} for scores, ids in best
        ]

    @property
    def sets(self) -> int:
        return ROUTINGS

    def rotating(self, call: Callable[..., object]) -> Callable[[int], object]:
        """Routings take turns, so that weights do not come from L2."""
        return lambda index: call(**self.routings[index])

    @cached_property
    def expected(self) -> Tensor:
        ids, shares = self.routings[0].values()
        out = torch.zeros_like(self.x, dtype=torch.float32)
        for expert in ids.unique().tolist():
            token, slot = (ids == expert).nonzero().T
            gate_up, down = (_dense(weights[expert], torch.float32) for weights in self.weights)
            gate, up = (self.x[token].float() @ gate_up.T).chunk(2, -1)
            out.index_add_(0, token, (silu(gate) * up) @ down.T * shares[token, slot, None])
        return out


def _dense(weight: Any, dtype: torch.dtype) -> Tensor:
    return weight.to(dtype) if isinstance(weight, Tensor) else weight.dequantize(dtype)


def by_warploom(p: Mixture) -> partial[Tensor]:
    return partial(wl.moe, p.x, *p.weights, **p.routings[0], out=p.output())


def by_torch(p: Mixture) -> partial[Tensor]:
    return partial(_torch_moe, p.x, *(_dense(weight, p.dtype) for weight in p.weights), **p.routings[0])


def _torch_moe(x: Tensor, gate_up: Tensor, down: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
    in_order, slots = expert_ids.flatten().sort()
    ends = torch.searchsorted(in_order, torch.arange(len(down), device=x.device), right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[slots // expert_ids.shape[1]], gate_up.mT, ends).chunk(2, -1)
    rows = torch._grouped_mm(silu(gate) * up, down.mT, ends)
    by_slot = torch.empty_like(rows).index_copy_(0, slots, rows).view(*expert_ids.shape, -1)
    return (by_slot * expert_weights[..., None].to(x.dtype)).sum(1)
