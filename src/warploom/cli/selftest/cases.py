"""Every product and format, through the public calls, beside the same sum in plain torch."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import warploom as wl
from warploom.cli.problems import verify
from warploom.gemm.flatmm import PATCH
from warploom.quant.fp8 import BLOCK
from warploom.quant.kinds import KINDS
from warploom.runtime.arguments import target_of

DENSE = {"bf16": torch.bfloat16, "fp16": torch.float16}
# FP4 weights that ask for FP4 activations. Under NVFP4's divisor, a power of two is the largest code times a scale.
ACTIVATION_SCALES = {"mxfp4_a4": 1.0, "nvfp4_a4": 96.0}
FORMATS = (*DENSE, *KINDS, *ACTIVATION_SCALES)
E4M3, EXPERTS = torch.float8_e4m3fn, 4
# M, N and K: decoding, a batch, sizes that fit no tile, and a prefill.
SHAPES = (1, 4096, 4096), (48, 6144, 4096), (333, 1000, 1408), (4096, 4096, 4096)
FEW_SHAPES = (1, 2048, 2048), (700, 1280, 1408)
TOLERANCE = 6e-3  # of the relative error; rounding the result to bf16 gives 1.7e-3, and the weights as much again


class Case(NamedTuple):
    product: str
    format: str
    shape: tuple[int, int, int]

    def __str__(self) -> str:
        return f"{self.product} {self.format} {'x'.join(map(str, self.shape))}"


class Operands:
    def __init__(self, case: Case, device: str) -> None:
        self.format, (self.m, self.n, self.k) = case.format, case.shape
        self.dtype, self.generator = DENSE.get(case.format, torch.bfloat16), torch.Generator(device).manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.dtype, device=self.generator.device, generator=self.generator)

    def powers(self, *shape: int) -> Tensor:
        """1 or 2."""
        return 1 + (self.normal(*shape) > 0).to(self.dtype)

    def x(self, *batch: int) -> Tensor:
        """Each row is one power of two with random signs. Quantising that loses nothing, so one tolerance fits all."""
        return torch.copysign(self.powers(*batch, self.m, 1), self.normal(*batch, self.m, self.k))

    def weight(self, *shape: int) -> Any:
        return self.stored(self.normal(*shape) * shape[-1] ** -0.5)

    def picker(self, *shape: int) -> Any:
        """A weight whose rows each pick one column of x, so that quantising the result loses nothing either."""
        draws, size = self.normal(*shape), 1 if "fp4" in self.format else 255 / 256  # which the format holds exactly
        picks = draws.abs().argmax(-1, keepdim=True)
        return self.stored(torch.zeros_like(draws).scatter_(-1, picks, size).copysign(draws))

    def stored(self, dense: Tensor) -> Any:
        if self.format in DENSE:
            return dense
        if dense.dim() > 2:
            return wl.StackedWeight([self.stored(expert) for expert in dense])
        if self.format not in ACTIVATION_SCALES:
            return wl.quantize(dense, self.format)
        scale = torch.tensor([ACTIVATION_SCALES[self.format]], device=dense.device)
        return wl.quantize(dense, self.format.removesuffix("_a4")).replace(activation_scale=scale)


class Product(NamedTuple):
    operands: Callable[[Operands], tuple[Any, ...]]
    ours: Callable[..., Tensor]
    in_torch: Callable[..., Tensor]  # takes the same operands, dequantised
    formats: tuple[str, ...] = FORMATS
    shapes: tuple[tuple[int, int, int], ...] = FEW_SHAPES


def _by_blocks(values: Tensor, scales: Tensor) -> Tensor:
    return values * scales.repeat_interleave(BLOCK, 1)[:, : values.shape[1]]


def _scaled_operands(make: Operands) -> tuple[Any, ...]:
    """With scales for blocks, or for rows."""
    scales = make.normal(make.m, -(-make.k // BLOCK) if make.format == "fp8" else 1).float().abs().clamp(0.5, 1.5)
    return make.x().sign().to(E4M3), scales, make.weight(make.n, make.k)


def _fp8_linear(x: Tensor, scales: Tensor, weight: Any) -> Tensor:
    return wl.fp8_linear(x, scales, weight.values, weight.scales.view(len(weight.scales), -1))


def _scaled_linear(x: Tensor, scales: Tensor, weight: Tensor) -> Tensor:
    return functional.linear(x * scales if scales.shape[1] == 1 else _by_blocks(x, scales), weight)


def _gated(x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: Any = functional.silu) -> Tensor:
    gate, up = functional.linear(x, weight, bias).chunk(2, -1)
    return activation(gate) * up


def _ends(rows: int) -> list[int]:
    """Of uneven groups, the second of them empty."""
    return [rows // 7, rows // 7, rows * 2 // 3, rows]


def _grouped_operands(make: Operands) -> tuple[Any, ...]:
    x = make.x()
    return x, make.weight(EXPERTS, make.n, make.k), x.new_tensor(_ends(make.m), dtype=torch.int32)


def _grouped(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    return torch.cat([*map(functional.linear, x.tensor_split(_ends(len(x))[:-1]), weights)])


def _moe_operands(make: Operands) -> tuple[Any, ...]:
    shares, ids = make.normal(make.m, EXPERTS).sigmoid().topk(2)
    return make.x(), make.picker(EXPERTS, 2 * make.n, make.k), make.weight(EXPERTS, make.k, make.n), ids, shares


def _moe(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
    """Every expert takes every token."""
    each = [functional.linear(_gated(x, first, None, torch.relu), second) for first, second in zip(gate_up, down)]
    return (torch.stack(each, 1).take_along_dim(ids[..., None], 1) * shares[..., None]).sum(1)


def _flatmm_operands(make: Operands) -> tuple[Any, ...]:
    dtype = torch.float8_e4m3fnuz if target_of(make.generator.device).has("fp8_fnuz") else E4M3
    scales = (make.powers(make.k // BLOCK, rows).float() for rows in (make.m, make.n // BLOCK))
    return make.x().to(dtype), make.normal(make.n, make.k).to(dtype), *scales


def _flatmm(x: Tensor, patches: Tensor, x_scales: Tensor, w_scales: Tensor) -> Tensor:
    out = x.new_empty(len(x), len(patches), dtype=torch.float16)
    return wl.compat.flatmm_a8w8_blockscale(x, patches, x_scales, w_scales, out)


def _unshuffled_linear(x: Tensor, patches: Tensor, x_scales: Tensor, w_scales: Tensor) -> Tensor:
    weight = patches.view(len(patches) // PATCH, -1, PATCH, PATCH).transpose(1, 2).reshape(patches.shape)
    return functional.linear(_by_blocks(x, x_scales.T), _by_blocks(weight, w_scales.T.repeat_interleave(BLOCK, 0)))


PRODUCTS = {
    "linear": Product(
        lambda make: (make.x(), make.weight(make.n, make.k)), wl.linear, functional.linear, shapes=SHAPES
    ),
    "linear+bias+silu+residual": Product(
        lambda make: (make.x(), make.weight(make.n, make.k), make.normal(make.n), make.normal(make.m, make.n)),
        lambda *operands: wl.linear(*operands[:3], activation="silu", residual=operands[3]),
        lambda *operands: functional.silu(functional.linear(*operands[:3])) + operands[3],
    ),
    "gated_linear": Product(  # the bias keeps any one result from dwarfing the rest
        lambda make: (make.x() / 4, make.weight(2 * make.n, make.k), make.powers(2 * make.n)), wl.gated_linear, _gated
    ),
    "grouped_linear": Product(_grouped_operands, wl.grouped_linear, _grouped),
    "moe": Product(_moe_operands, partial(wl.moe, activation="relu"), _moe),
    "matmul": Product(
        lambda make: (make.x(2), make.weight(2, make.k, make.n)), wl.matmul, torch.matmul, (*DENSE,), SHAPES
    ),
    "fp8_linear": Product(_scaled_operands, _fp8_linear, _scaled_linear, ("fp8", "fp8_rowwise")),
    "flatmm": Product(_flatmm_operands, _flatmm, _unshuffled_linear, ("fp8",)),
}


def every_case() -> list[Case]:
    return [Case(name, form, shape) for name, p in PRODUCTS.items() for form in p.formats for shape in p.shapes]


class Trial:
    def __init__(self, case: Case, device: str) -> None:
        self.product, make = PRODUCTS[case.product], Operands(case, device)
        self.operands, self.dtype = self.product.operands(make), make.dtype
        self.ours = partial(self.product.ours, *self.operands)

    def in_torch(self, dtype: torch.dtype) -> partial[Tensor]:
        plain = (each if isinstance(each, Tensor) else each.dequantize(torch.float32) for each in self.operands)
        return partial(self.product.in_torch, *(each.to(dtype) if each.is_floating_point() else each for each in plain))

    def verify(self) -> float:
        """The relative error against fp32, of a result that is right."""
        return verify(self.ours(), self.in_torch(torch.float32)(), TOLERANCE)
