"""The benchmark's mixture of experts: a whole block, with its routing given, and that block as torch computes it."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

import warploom as wl
from warploom.cli.problems import Problem
from warploom.cli.shapes import Shape
from warploom.errors import ArgumentError

ROUTINGS = 16
KINDS = {16: None, 8: "fp8", 4: "int4"}


@lru_cache(1)  # one layer serves several counts of tokens
def _weights(bits: int, experts: int, width: int, hidden: int, device: str) -> list[Any]:
    random = partial(torch.randn, dtype=Problem.dtype, device=device, generator=torch.Generator(device).manual_seed(1))
    dense = (random(experts, n, k).mul_(k**-0.5) for n, k in [(2 * width, hidden), (hidden, width)])
    return [wl.quantize(weight, kind) if (kind := KINDS[bits]) else weight for weight in dense]


class Mixture(Problem):
    """Its shape is (bits of a weight, experts, experts a token, tokens, width of an expert, hidden size).

    With `skew`, all tokens favour the same experts: it is the spread of that liking, over that of a token's own.
    """

    rounds = 3  # a graph of all routings can take a tenth of a second

    def __init__(self, shape: Shape, device: str, skew: float = 0) -> None:
        self.w_bits, self.experts, self.chosen, tokens, self.width, self.hidden = shape
        if self.w_bits not in KINDS or self.chosen > self.experts:
            raise ArgumentError(f"weights have 16, 8 or 4 bits, and a token has at most every expert: got {shape}")
        self.tolerance = 6e-2 if self.w_bits == 8 else 1e-2  # the reference quantises no activations
        random = partial(torch.randn, device=device, generator=torch.Generator(device).manual_seed(0))
        self.x, self.out_shape = random(tokens, self.hidden, dtype=self.dtype), (tokens, self.hidden)
        self.weights = _weights(self.w_bits, self.experts, self.width, self.hidden, device)
        best = ((random(tokens, self.experts) + skew * random(self.experts)).topk(self.chosen) for _ in range(ROUTINGS))
        self.routings: list[dict[str, Any]] = [
            {"expert_ids": ids.int(), "expert_weights": scores.softmax(-1)} for scores, ids in best
        ]
        self.ids, self.slots = self.routings[0]["expert_ids"], tokens * self.chosen
        self.crowded = self.slots >= 64 * self.experts  # so that arithmetic is the limit, and not reading weights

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
