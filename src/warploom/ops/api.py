"""The public products. They run on the tensors' GPU and current stream, or on the simulator inside `wl.simulate`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from warploom.errors import ArgumentTypeError
from warploom.gemm.plans import rounded, row_counts
from warploom.ops.experts import GROUPED_LINEAR, MOE
from warploom.ops.fp4 import FP4_LINEAR
from warploom.ops.fused import FUSED_LINEAR, PARTS, RESIDUAL_LINEAR, name_of
from warploom.ops.operators import Operator
from warploom.ops.packed import INT4_LINEAR, PACKED_LINEAR
from warploom.ops.products import FP8_LINEAR, FP8_WEIGHT_LINEAR, LINEAR, MATMUL
from warploom.ops.routes import Prepared
from warploom.ops.rowwise import ROWWISE_LINEAR
from warploom.pipeline.epilogue import Activation
from warploom.quant import Fp8Weight, Int4Weight, StackedWeight, Weight
from warploom.quant.base import QuantizedWeight
from warploom.quant.fp4 import Fp4Weight
from warploom.quant.rows import RowwiseWeight
from warploom.runtime.modes import TUNING, WARMING, precompile, setting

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
    residual: Tensor | None = None,
    epilogue: Activation | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`epilogue(activation(x @ weight.T + bias) + residual)`, rounded once. `epilogue` is a function of an fp32 tile,
    in the kernel language. Some kinds of quantised weight have `x` quantised first."""
    if torch._C._is_any_autocast_enabled():
        x, weight = _autocast(x), _autocast(weight)
    if residual is None and epilogue is None:
        product, tensors, options = as_product(x, weight, bias, out, activation, out_dtype)
        return product.call(tensors, options)
    (kind, parts), name = _described(weight), _named(epilogue)
    if residual is None:
        return FUSED_LINEAR.call((x, *parts, bias, out), (kind, activation, False, name, out_dtype))
    return RESIDUAL_LINEAR.call((x, residual, *parts, bias, out), (kind, activation, name, out_dtype))


def gated_linear(
    x: Tensor,
    gate_up: Weight,
    bias: Tensor | None = None,
    *,
    activation: str = "silu",
    epilogue: Activation | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`activation(gate) * up`, where those are the first and second halves of `x @ gate_up.T + bias`."""
    if torch._C._is_any_autocast_enabled():
        x, gate_up = _autocast(x), _autocast(gate_up)
    kind, parts = _described(gate_up)
    return FUSED_LINEAR.call((x, *parts, bias, out), (kind, activation, True, _named(epilogue), out_dtype))


def grouped_linear(
    x: Tensor,
    weights: Tensor | StackedWeight,
    offsets: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    epilogue: Activation | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`linear` with `weights[e]` and `bias[e]`, for the rows of `x` from `offsets[e - 1]` up to `offsets[e]`.

    The rows after those are zero, or in `out` stay as they are. Only the device reads `offsets`.
    """
    if torch._C._is_any_autocast_enabled():
        x, weights = _autocast(x), _autocast(weights)
    kind, parts = _described(weights, stacked=True)
    options = kind, activation, _named(epilogue), out is None, out_dtype
    return GROUPED_LINEAR.call((x, *parts, bias, offsets, out), options)


def moe(
    x: Tensor,
    gate_up: Tensor | StackedWeight,
    down: Tensor | StackedWeight,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    activation: str = "silu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """For each token, the weighted sum of `linear(gated_linear(x, gate_up[e]), down[e])` over its experts `e`.

    An id outside 0..E-1 adds nothing, whatever its weight. Only the device reads the ids.
    """
    if torch._C._is_any_autocast_enabled():
        x, gate_up, down = _autocast(x), _autocast(gate_up), _autocast(down)
    (first_kind, first), (second_kind, second) = _described(gate_up, stacked=True), _described(down, stacked=True)
    tensors = x, expert_ids, expert_weights, *first, gate_up_bias, *second, down_bias, out
    return MOE.call(tensors, (first_kind, second_kind, activation, None))


def _named(epilogue: Activation | None) -> str | None:
    return None if epilogue is None else name_of(epilogue)


def _described(weight: Any, stacked: bool = False) -> tuple[str, tuple[Any, ...]]:
    """The kind and the tensors of a `Projection`."""
    if isinstance(weight, Tensor):
        return LINEAR.name, (weight, None, None, None)
    if isinstance(weight, StackedWeight) != stacked:
        raise ArgumentTypeError(f"the weight must have shape {'[E, N, K]' if stacked else '[N, K]'}, but is {weight!r}")
    product, (_, *parts, _, _), (*options, _, _) = as_product(weight, weight.first if stacked else weight)
    if stacked:
        parts = [weight.parts.get(name) for name in product.names[1:-1]]
    return " ".join([product.name, *[f"{option}" for option in options]]), (*parts, *[None] * (PARTS - len(parts)))


def as_product(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Operator, tuple[Any, ...], tuple[Any, ...]]:
    """The product that takes this kind of weight, with its tensors and its options."""
    if not isinstance(weight, QuantizedWeight):
        return LINEAR, (x, weight, bias, out), (activation, out_dtype)
    if isinstance(weight, Int4Weight):
        tensors: tuple[Any, ...] = x, weight.words, weight.scales, weight.columns, bias, out
        return INT4_LINEAR, tensors, (*weight.shape, activation, out_dtype)
    if isinstance(weight, Fp8Weight):
        return FP8_WEIGHT_LINEAR, (x, weight.values, weight.scales, bias, out), (activation, out_dtype)
    if isinstance(weight, RowwiseWeight):
        return ROWWISE_LINEAR, (x, weight.values, weight.scales, weight.input_scale, bias, out), (activation, out_dtype)
    if isinstance(weight, Fp4Weight) and weight.activation_scale is not None:
        tensors = x, weight.words, weight.scales, weight.factors, weight.activation_scale, bias, out
        return FP4_LINEAR, tensors, (*weight.shape, weight.encoding, int(weight.divides), activation, out_dtype)
    tensors = x, weight.words, weight.scales, weight.factors, weight.columns, bias, out
    return PACKED_LINEAR, tensors, (*weight.shape, weight.encoding, activation, out_dtype)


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
    """`x @ w.T` for e4m3 operands with fp32 scales. `out` keeps its dtype.

    Scales are per 1x128 of `x` and per 128x128 of `w`, or else each is per row, as [M, 1] or [N, 1], or one element.
    """
    by_rows = isinstance(w_scale, Tensor) and w_scale.shape[-1:] in ((), (1,))
    if by_rows and isinstance(x_scale, Tensor) and x_scale.numel() == 1 and isinstance(x, Tensor):
        x_scale = x_scale.reshape(1).expand(*x.shape[:-1], 1)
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

    counts = _counts(max_rows)
    with precompile(), torch.no_grad():
        for weight, bias in {kind(*layer): layer for layer in layers}.values():
            x = torch.empty(2, weight.shape[1], dtype=dtype, device=weight.device)
            for rows in x[:1], x:  # a lone row may be a layer of its own
                layer, _, given = prepare_linear(rows, weight, bias, out_dtype=out_dtype)
                if layer is not None:
                    for plan in {layer.choice(m) for m in (counts if len(rows) > 1 else [1])}:
                        layer.program(plan).run(len(rows), given)


def warm_up_calls(calls: Callable[[], object], max_rows: int = 16384) -> None:
    """The same for the products that `calls()` makes. Nothing is launched, so their results hold no values."""
    with precompile(), setting(WARMING, _counts(max_rows)), torch.no_grad():
        calls()


def _counts(max_rows: int) -> list[int]:
    return [
        m for octave in range((max_rows - 1).bit_length() + 1) for m in row_counts(octave) if m <= rounded(max_rows)
    ]
