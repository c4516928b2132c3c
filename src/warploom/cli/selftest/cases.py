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

DENSE = {"bf16": torch.bfloat16, "fp16": torch.float16}
FORMATS = (*DENSE, "int4", "fp8")
# M, N and K: decoding, a batch, sizes that fit no tile, and a prefill.
SHAPES = (1, 4096, 4096), (48, 6144, 4096), (333, 1000, 1408), (4096, 4096, 4096)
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

    def x(self, *batch: int) -> Tensor:
        """Each row is one magnitude with random signs. Quantising that loses nothing, so one tolerance fits all."""
        return torch.copysign(self.normal(*batch, self.m, 1).abs() / 4 + 1, self.normal(*batch, self.m, self.k))

    def weight(self, *shape: int) -> Any:
        dense = self.normal(*shape) * shape[-1] ** -0.5
        return dense if self.format in DENSE else wl.quantize(dense, self.format)


class Product(NamedTuple):
    operands: Callable[[Operands], tuple[Any, ...]]
    ours: Callable[..., Tensor]
    in_torch: Callable[..., Tensor]  # takes the same operands, dequantised
    formats: tuple[str, ...] = FORMATS


def _scaled_operands(make: Operands) -> tuple[Any, ...]:
    signs, scales = make.x().sign(), make.normal(make.m, -(-make.k // 128)).float().abs()
    return signs.to(torch.float8_e4m3fn), scales, make.weight(make.n, make.k)


PRODUCTS = {
    "linear": Product(lambda make: (make.x(), make.weight(make.n, make.k)), wl.linear, functional.linear),
    "linear+bias+silu": Product(
        lambda make: (make.x(), make.weight(make.n, make.k), make.normal(make.n)),
        partial(wl.linear, activation="silu"),
        lambda *operands: functional.silu(functional.linear(*operands)),
    ),
    "matmul": Product(lambda make: (make.x(2), make.weight(2, make.k, make.n)), wl.matmul, torch.matmul, (*DENSE,)),
    "fp8_linear": Product(
        _scaled_operands,
        lambda x, scales, w: wl.fp8_linear(x, scales, w.values, w.scales),
        lambda x, scales, w: functional.linear(x * scales.repeat_interleave(128, 1)[:, : x.shape[1]], w),
        ("fp8",),
    ),
}


def every_case() -> list[Case]:
    return [
        Case(name, form, shape) for name, product in PRODUCTS.items() for form in product.formats for shape in SHAPES
    ]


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
