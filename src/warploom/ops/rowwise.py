"""The product with an 8-bit weight that has a scale for each row, for which x is first quantised likewise."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch import Tensor

from warploom.errors import ArgumentError
from warploom.gemm.formats.fp8 import Fp8Pairs
from warploom.gemm.formats.rowwise import LONGEST_INT8, Int8Pairs, QuantizeRows
from warploom.gemm.problem import Operand, Problem
from warploom.lang.values import cdiv
from warploom.ops import checks
from warploom.ops.operators import Operator
from warploom.ops.products import E4M3, sum_of_nothing
from warploom.ops.routes import Recipe
from warploom.pipeline.epilogue import ACTIVATIONS
from warploom.runtime.program import Step, Temporary, View

_quantizer = cache(QuantizeRows)


class RowwiseLinear(Operator):
    schema = (
        "rowwise_linear(Tensor x, Tensor values, Tensor scales, Tensor? input_scale, Tensor? bias, str? activation, "
        "ScalarType? out_dtype)"
    )

    def check(self, x: Tensor, values: Tensor, scales: Tensor, input_scale: Tensor | None, *rest: Any) -> None:
        checks.check_dtype("x", x.dtype, checks.HALVES)
        checks.check_layer(x, values.shape, *rest)
        checks.check_dtype("values", values.dtype, [E4M3, torch.int8])
        checks.check_packed("scales", scales, [torch.float32], values.shape[:1])
        if input_scale is not None:
            checks.check_packed("input_scale", input_scale, [torch.float32], (1,))
        if values.dtype == torch.int8 and x.shape[-1] > LONGEST_INT8:
            raise ArgumentError(
                f"K is {x.shape[-1]}, but int8 products are summed in int32, which allows {LONGEST_INT8}"
            )

    def recipe(self, x: View, values: View, scales: View, input_scale: View | None, *rest: Any) -> Recipe:
        (bias, out, activation), (m, k) = rest, x.shape
        if k == 0:
            return sum_of_nothing(out, bias, activation)
        codes = View.temporary(values.dtype, m, cdiv(k, 16) * 16)  # padded to suit TMA
        factors = View(Temporary(m, torch.float32), torch.float32, (m,), (1,))
        format, a = Fp8Pairs() if values.dtype == E4M3 else Int8Pairs(), codes._replace(shape=x.shape)
        problem = Problem(
            format, a, values, out, bias, ACTIVATIONS.get(activation), a_factors=factors, b_factors=scales
        )
        unquantized = Operand._make([x, None, input_scale])
        return [Step(_quantizer(k), x, input_scale, codes, factors)], problem._replace(unquantized=unquantized)


ROWWISE_LINEAR = RowwiseLinear()
