"""Products with quantised operands: checks their arguments, and presents `x` and `out` to the kernels as matrices."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import torch

from warploom.lang.values import cdiv
from warploom.ops import checks, dense, fp8, int4
from warploom.quant.fp8 import BLOCK

Tensor = torch.Tensor


def _matrices(*tensors: Tensor) -> Iterator[list[Tensor]]:
    """Tensors with the same leading axes, as matrices: just one of each, unless the strides forbid it."""
    if all(tensor.numel() for tensor in tensors):
        axes = dense.merged_axes(tensors[0].shape[:-1], [tensor.stride()[:-1] for tensor in tensors])
        sizes, *strides = zip(*(axes or [(1, *(t.shape[-1] * t.stride(-1) for t in tensors))]), strict=True)
        views = [
            t.as_strided((*sizes, t.shape[-1]), (*own, t.stride(-1))) for t, own in zip(tensors, strides, strict=True)
        ]
        for at in itertools.product(*map(range, sizes[:-1])):
            yield [view[at] for view in views]


def _sum_of_nothing(out: Tensor, bias: Tensor | None, activation: str | None) -> None:
    """With K = 0 only the bias and the activation are left."""
    x, weight = (out.new_empty((*rows, 0), dtype=torch.float16) for rows in (out.shape[:-1], out.shape[-1:]))
    dense.linear(x, weight, bias, out, activation, None)


def int4_linear(
    x: Tensor, words: Tensor, scales: Tensor, columns: Tensor | None, bias: Tensor | None, out: Tensor | None,
    n: int, k: int, activation: str | None, out_dtype: torch.dtype | None,
) -> Tensor:  # fmt: skip
    checks.find_target(x=x, weight=words, bias=bias, out=out)
    checks.check_dtype("x", x.dtype, checks.HALVES)
    checks.check_layer(x, (n, k), bias, activation)
    result = checks.output(out, (*x.shape[:-1], n), out_dtype, x)
    for rows, results in _matrices(x, result):
        int4.int4_product(rows, words, scales, columns, bias, results, activation)
    if k == 0:
        _sum_of_nothing(result, bias, activation)
    return result


def fp8_weight_linear(
    x: Tensor, values: Tensor, scales: Tensor, bias: Tensor | None, out: Tensor | None,
    activation: str | None, out_dtype: torch.dtype | None,
) -> Tensor:  # fmt: skip
    checks.find_target(x=x, weight=values, bias=bias, out=out)
    checks.check_dtype("x", x.dtype, checks.HALVES)
    checks.check_layer(x, values.shape, bias, activation)
    result = checks.output(out, (*x.shape[:-1], len(values)), out_dtype, x)
    for rows, results in _matrices(x, result):
        fp8.fp8_product(*fp8.quantize_activations(rows), values, scales, bias, results, activation)
    if x.shape[-1] == 0:
        _sum_of_nothing(result, bias, activation)
    return result


def fp8_linear(
    x: Tensor, x_scale: Tensor, w: Tensor, w_scale: Tensor, out: Tensor | None, out_dtype: torch.dtype | None
) -> Tensor:
    checks.find_target(x=x, x_scale=x_scale, w=w, w_scale=w_scale, out=out)
    for name, values in ("x", x), ("w", w):
        checks.check_dtype(name, values.dtype, [torch.float8_e4m3fn])
    checks.check_layer(x, w.shape, None, None)
    n, k = w.shape
    for name, scale, rows in ("x_scale", x_scale, x.shape[:-1]), ("w_scale", w_scale, [cdiv(n, BLOCK)]):
        checks.check_dtype(name, scale.dtype, [torch.float32])
        checks.check_shape(name, scale, (*rows, cdiv(k, BLOCK)))
    result = checks.output(out, (*x.shape[:-1], n), out_dtype, x)
    for values, scales, results in _matrices(x, x_scale, result):
        fp8.fp8_product(values, scales, w, w_scale, None, results, None)
    if k == 0:
        _sum_of_nothing(result, None, None)
    return result
