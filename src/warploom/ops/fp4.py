"""The product with an e2m1 weight whose checkpoint asks for activations of 4 bits too."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from warploom.errors import ArgumentError
from warploom.gemm.formats.fp4 import Fp4Request
from warploom.ops import checks
from warploom.ops.packed import PackedLinear
from warploom.ops.routes import Recipe
from warploom.runtime.program import View


class Fp4Linear(PackedLinear):
    schema = (
        "fp4_linear(Tensor x, Tensor words, Tensor scales, Tensor factors, Tensor activation_scale, Tensor? bias, "
        "int n, int k, str encoding, int divides, str? activation, ScalarType? out_dtype)"
    )

    def check(self, x: Tensor, words: Tensor, scales: Any, *rest: Any) -> None:
        factors, activation_scale, bias, n, k, name, _, activation = rest
        if name not in ("mxfp4", "nvfp4"):
            raise ArgumentError(f"`encoding` must be mxfp4 or nvfp4, not {name!r}")
        super().check(x, words, scales, factors, None, bias, n, k, name, activation)
        checks.check_packed("activation_scale", activation_scale, [torch.float32], (1,))

    def recipe(self, x: View, words: View, scales: Any, *rest: Any) -> Recipe:
        factors, activation_scale, bias, out, n, k, name, divides, activation = rest
        before, problem = super().recipe(x, words, scales, factors, None, bias, out, n, k, name, activation)
        if k == 0:
            return before, problem
        request = Fp4Request(**vars(problem.format), divides=bool(divides))
        return before, problem._replace(format=request, a_scales=activation_scale)


FP4_LINEAR = Fp4Linear()
