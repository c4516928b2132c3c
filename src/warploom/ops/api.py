"""The public products. They run on the tensors' GPU and current stream, or on the simulator inside `wl.simulate`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

from warploom.ops import choices, operators, replay
from warploom.ops.costs import FEW_ROWS, ROW_STEP
from warploom.quant import Fp8Weight, Int4Weight
from warploom.runtime.modes import precompile, setting

Tensor = torch.Tensor
Weight = Tensor | Int4Weight | Fp8Weight


def matmul(a: Tensor, b: Tensor, *, out: Tensor | None = None, out_dtype: torch.dtype | None = None) -> Tensor:
    """`a @ b` in fp16 or bf16, summed in fp32, with `torch.matmul`'s shapes and any strides."""
    return operators.MATMUL((a, b), out, out_dtype)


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
    if isinstance(bias, Tensor):
        bias = bias.contiguous()
    if isinstance(weight, Int4Weight):
        tensors = (x, weight.words, weight.scales, weight.columns, bias)
        return operators.INT4_LINEAR(tensors, out, *weight.shape, activation, out_dtype)
    if isinstance(weight, Fp8Weight):
        return operators.FP8_WEIGHT_LINEAR((x, weight.values, weight.scales, bias), out, activation, out_dtype)
    return operators.LINEAR((x, weight, bias), out, activation, out_dtype)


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
    return operators.FP8_LINEAR((x, x_scale, w, w_scale), out, out_dtype if out is None else None)


@contextmanager
def tuning() -> Iterator[None]:
    """Inside, a product with shapes not yet tuned first times its likeliest configurations. The winner is kept in the
    cache, and serves those shapes from then on: outside the block too, and in later processes."""
    replay.forget()
    with setting(choices.TUNING, True):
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

    counts = [*range(1, FEW_ROWS), *range(FEW_ROWS, max_rows + ROW_STEP, ROW_STEP)]
    with precompile(), torch.no_grad():
        for weight, bias in {kind(*layer): layer for layer in layers}.values():
            n, k = weight.shape
            x = torch.empty(max(counts), k, dtype=dtype, device=weight.device)
            out = x.new_empty((len(x), n), dtype=out_dtype or dtype)
            for m in counts:
                linear(x[:m], weight, bias, out=out[:m])
