"""Each public product: what it asks of its arguments, and the problem that they make."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from warploom.errors import ArgumentError
from warploom.gemm.formats.base import Format
from warploom.gemm.formats.fp8 import BlockFp8, Fp8Pairs, QuantizeActivations
from warploom.gemm.problem import Operand, Problem
from warploom.lang.values import cdiv
from warploom.ops import checks
from warploom.ops.operators import Operator
from warploom.ops.routes import Recipe, merged_axes
from warploom.pipeline.epilogue import ACTIVATIONS
from warploom.quant.fp8 import BLOCK
from warploom.runtime.program import Step, View

E4M3 = torch.float8_e4m3fn
_quantize = QuantizeActivations()


def dense(a: View, b: View, out: View, bias: View | None = None, activation: Any = None) -> Recipe:
    """`a` is [..., M, K] and `b` is [..., N, K], with leading axes that broadcast. They become the fewest batches."""
    *leading, m, n = out.shape
    if leading:

        def strides(view: View) -> list[int]:
            own = [stride * (size > 1) for size, stride in zip(view.shape[:-2], view.strides)]
            return [0] * (len(leading) - len(own)) + own

        # M is one more axis along which b does not move, so batches that share b merge into it.
        axes = merged_axes((*leading, m), [[*strides(a), a.strides[-2]], [*strides(b), 0], out.strides[:-1]])
        m, a_row, _, out_row = axes.pop() if axes and axes[-1][2] == 0 else (1, 0, 0, 0)
        sizes, of_a, of_b, of_out = ([axis[column] for axis in axes] for column in range(4))
        a = a._replace(shape=(*sizes, m, a.shape[-1]), strides=(*of_a, a_row, a.strides[-1]))
        b = b._replace(shape=(*sizes, *b.shape[-2:]), strides=(*of_b, *b.strides[-2:]))
        out = out._replace(shape=(*sizes, m, n), strides=(*of_out, out_row, out.strides[-1]))
    return [], Problem(Format(), a, b, out, bias, ACTIVATIONS.get(activation))


def sum_of_nothing(out: View, bias: View | None, activation: Any) -> Recipe:
    """With K = 0 only the bias and the activation are left."""
    a, b = (View(out.source, torch.float16, (rows, 0), (0, 0)) for rows in out.shape)
    return dense(a, b, out, bias, activation)


def _with_axis(view: View, at: int) -> View:
    shape, strides = ((*sizes[:at], new, *sizes[at:]) for sizes, new in ((view.shape, 1), (view.strides, 0)))
    return view._replace(shape=shape, strides=strides)


class Matmul(Operator):
    schema, takes_batches = "matmul(Tensor a, Tensor b, ScalarType? out_dtype)", True

    def shape(self, a: Tensor, b: Tensor, *_: Any) -> tuple[int, ...]:
        batches = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]) if b.dim() > 2 else a.shape[:-2]
        return (*batches, *a.shape[-2:-1], *(b.shape[-1:] if b.dim() > 1 else ()))

    def is_layer(self, tensors: Sequence[Any]) -> bool:
        return tensors[1].dim() == 2

    def check(self, a: Tensor, b: Tensor) -> None:
        checks.check_dtype("a", a.dtype, checks.HALVES)
        checks.check_dtype("b", b.dtype, [a.dtype], like="a")
        mismatch = not a.dim() or not b.dim() or a.shape[-1] != b.shape[-min(2, b.dim())]
        batches = itertools.zip_longest(a.shape[:-2][::-1], b.shape[:-2][::-1], fillvalue=1)
        if mismatch or any(x != y and x != 1 and y != 1 for x, y in batches):
            raise ArgumentError(
                f"cannot multiply `a` of shape {list(a.shape)} by `b` of shape {list(b.shape)}: "
                "they must be [..., M, K] and [..., K, N], with leading axes that broadcast"
            )

    def recipe(self, a: View, b: View, out: View) -> Recipe:
        if len(b.shape) == 1:
            b, out = _with_axis(b, 1), _with_axis(out, len(out.shape))
        if len(a.shape) == 1:
            a, out = _with_axis(a, 0), _with_axis(out, len(out.shape) - 1)
        return dense(a, b.transpose(), out)


class Linear(Operator):
    schema = "linear(Tensor x, Tensor weight, Tensor? bias, str? activation, ScalarType? out_dtype)"
    takes_batches = True

    def check(self, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> None:
        checks.check_dtype("x", x.dtype, checks.HALVES)
        checks.check_dtype("weight", weight.dtype, [x.dtype], like="x")
        checks.check_layer(x, weight.shape, bias, activation)

    def recipe(self, x: View, weight: View, bias: View | None, out: View, activation: str | None) -> Recipe:
        return dense(x, weight, out, bias, activation)


class Fp8Linear(Operator):
    schema, row_operands = "fp8_linear(Tensor x, Tensor x_scale, Tensor w, Tensor w_scale, ScalarType? out_dtype)", 2

    def check(self, x: Tensor, x_scale: Tensor, w: Tensor, w_scale: Tensor) -> None:
        checks.check_dtype("x", x.dtype, [E4M3])
        checks.check_layer(x, w.shape, None, None)
        checks.check_dtype("x_scale", x_scale.dtype, [torch.float32])
        if _by_rows(x_scale.shape, w.shape, w_scale.shape):
            checks.check_shape("x_scale", x_scale, (*x.shape[:-1], 1))
            checks.check_dtype("w", w.dtype, [E4M3])
            checks.check_dtype("w_scale", w_scale.dtype, [torch.float32])
        else:
            checks.check_shape("x_scale", x_scale, (*x.shape[:-1], cdiv(x.shape[-1], BLOCK)))
            _check_fp8(w, w_scale, "w", "w_scale")

    def recipe(self, x: View, x_scale: View, w: View, w_scale: View, out: View) -> Recipe:
        if x.shape[1] == 0:
            return sum_of_nothing(out, None, None)
        if _by_rows(x_scale.shape, w.shape, w_scale.shape):
            of_x = x_scale._replace(shape=x.shape[:1], strides=x_scale.strides[:1])
            of_w = w_scale._replace(
                shape=w.shape[:1], strides=w_scale.strides[:1] if math.prod(w_scale.shape) > 1 else (0,)
            )
            return [], Problem(Fp8Pairs(), x, w, out, a_factors=of_x, b_factors=of_w)
        return [], Problem(BlockFp8(), x, w, out, a_scales=x_scale, b_scales=w_scale)


class Fp8WeightLinear(Operator):
    schema = (
        "fp8_weight_linear(Tensor x, Tensor values, Tensor scales, Tensor? bias, str? activation, "
        "ScalarType? out_dtype)"
    )

    def check(self, x: Tensor, values: Tensor, scales: Tensor, bias: Tensor | None, activation: str | None) -> None:
        checks.check_dtype("x", x.dtype, checks.HALVES)
        checks.check_layer(x, values.shape, bias, activation)
        _check_fp8(values, scales, "values", "scales")

    def recipe(self, x: View, w: View, w_scale: View, bias: View | None, out: View, activation: Any) -> Recipe:
        m, k = x.shape
        if k == 0:
            return sum_of_nothing(out, bias, activation)
        codes = View.temporary(E4M3, m, cdiv(k, 16) * 16)  # both are padded to suit TMA
        scales = View.temporary(torch.float32, cdiv(k, BLOCK), (m + 3) // 4 * 4).transpose()
        scales = scales._replace(shape=(m, scales.shape[1]))
        a = codes._replace(shape=x.shape)
        problem = Problem(BlockFp8(), a, w, out, bias, ACTIVATIONS.get(activation), scales, w_scale)
        return [Step(_quantize, x, codes, scales)], problem._replace(unquantized=Operand._make([x, None, None]))


def _by_rows(x_scale: Sequence[int], w: Sequence[int], w_scale: Sequence[int]) -> bool:
    """Whether scales of these shapes are for whole rows. Where they could be for blocks too, the two agree."""
    return tuple(x_scale[-1:]) == (1,) and (tuple(w_scale) == (w[0], 1) or math.prod(w_scale) == 1)


def _check_fp8(values: Tensor, scales: Tensor, name: str, scales_name: str) -> None:
    checks.check_dtype(name, values.dtype, [E4M3])
    checks.check_dtype(scales_name, scales.dtype, [torch.float32])
    checks.check_shape(scales_name, scales, [cdiv(size, BLOCK) for size in values.shape])


MATMUL, LINEAR = Matmul(), Linear()
FP8_LINEAR, FP8_WEIGHT_LINEAR = Fp8Linear(), Fp8WeightLinear()
