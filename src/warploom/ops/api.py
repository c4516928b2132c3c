"""The public products. They run on the tensors' GPU and current stream, or on the simulator inside `wl.simulate`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from warploom.gemm.plans import rounded, row_counts
from warploom.ops.operators import Operator
from warploom.ops.products import FP8_LINEAR, FP8_WEIGHT_LINEAR, INT4_LINEAR, LINEAR, MATMUL
from warploom.ops.routes import Prepared
from warploom.quant import Fp8Weight, Int4Weight, Weight
from warploom.runtime.modes import TUNING, precompile, setting

Tensor = torch.Tensor


def matmul(a: Tensor, b: Tensor, *, out: Tensor | None = None, out_dtype: torch.dtype | None = None) -> Tensor:
    """`a @ b` in fp16 or bf16, summed in fp32, with `torch.matmul`'s shapes and any strides."""
    if torch._C._is_any_autocast_enabled():
        a, b = _autocast(a), _autocast(b)
    return MATMUL.call((a, b, out), (out_dtype,))


def linear(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`activation(x @ weight.T + bias)`, rounded once. With an `Fp8Weight`, `x` is first quantised per 1x128."""
    if torch._C._is_any_autocast_enabled():
        x, weight = _autocast(x), _autocast(weight)
    product, tensors, options = as_product(x, weight, bias, out, activation, out_dtype)
    return product.call(tensors, options)


def as_product(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Operator, tuple[Any, ...], tuple[Any, ...]]:
    """The product that takes this kind of weight, with its tensors and its options."""
    if isinstance(weight, Int4Weight):
        tensors = x, weight.words, weight.scales, weight.columns, bias, out
        return INT4_LINEAR, tensors, (*weight.shape, activation, out_dtype)
    if isinstance(weight, Fp8Weight):
        return FP8_WEIGHT_LINEAR, (x, weight.values, weight.scales, bias, out), (activation, out_dtype)
    return LINEAR, (x, weight, bias, out), (activation, out_dtype)


def prepare_linear(*arguments: Any, **keywords: Any) -> Prepared:
    product, tensors, options = as_product(*arguments, **keywords)
    return product.prepare(tensors, options)


def _autocast(operand: Any) -> Any:
    if isinstance(operand, Tensor) and operand.dtype in (torch.float32, torch.float16, torch.bfloat16):
        if (device := operand.device.type) != "meta" and torch.is_autocast_enabled(device):
            return operand.to(torch.get_autocast_dtype(device))
    return operand


def fp8_linear(
    x: Tensor,
    x_scale: Tensor,
    w: Tensor,
    w_scale: Tensor,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """`x @ w.T` for e4m3 operands with fp32 scales, per 1x128 of `x` and per 128x128 of `w`. `out` keeps its dtype."""
    return FP8_LINEAR.call((x, x_scale, w, w_scale, out), (out_dtype if out is None else None,))


@contextmanager
def tuning() -> Iterator[None]:
    """Inside, a product with shapes not yet tuned first times its likeliest configurations. The winner is kept in the
    cache, and serves those shapes from then on: outside the block too, and in later processes."""
    with setting(TUNING, True):
        yield


def warm_up(
    layers: Iterable[tuple[Weight, Tensor | None]],
    dtype: torch.dtype,
    out_dtype: torch.dtype | None = None,
    max_rows: int = 16384,
) -> None:
    """Compiles, in parallel, the kernels that these (weight, bias) pairs need for any M up to `max_rows`."""

    def kind(weight: Weight, bias: Tensor | None) -> tuple[object, ...]:
        parts = [weight, bias] if isinstance(weight, Tensor) else [*vars(weight).values(), bias]
        return tuple((part.shape, part.dtype, part.device) if isinstance(part, Tensor) else part for part in parts)

    counts = [
        m for octave in range((max_rows - 1).bit_length() + 1) for m in row_counts(octave) if m <= rounded(max_rows)
    ]
    with precompile(), torch.no_grad():
        for weight, bias in {kind(*layer): layer for layer in layers}.values():
            x = torch.empty(2, weight.shape[1], dtype=dtype, device=weight.device)
            for rows in x[:1], x:  # a lone row may be a layer of its own
                layer, _, given = prepare_linear(rows, weight, bias, out_dtype=out_dtype)
                if layer is not None:
                    for plan in {layer.choice(m) for m in (counts if len(rows) > 1 else [1])}:
                        layer.program(plan).run(len(rows), given)
