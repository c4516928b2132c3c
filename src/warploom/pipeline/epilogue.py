"""What happens to a finished fp32 sum on its way out."""

from __future__ import annotations

from typing import Any

from warploom.dtypes import DataType, float32
from warploom.lang.builtins import Class
from warploom.lang.values import RegisterTensor
from warploom.lang.views import GlobalTensor

ACTIVATIONS = ("relu", "gelu", "silu")


class Epilogue(Class):
    """Adds a bias along the output's columns, applies an activation, and rounds once to `dtype`."""

    def __init__(self, dtype: DataType, bias: GlobalTensor | None = None, activation: str | None = None) -> None:
        self.dtype, self.bias, self.activation = dtype, bias, activation

    def __call__(self, total: RegisterTensor, first_column: Any) -> RegisterTensor:
        if self.bias is not None:
            total = total + self.load_global(self.bias, offsets=[first_column], shape=total.shape[-1:]).to(float32)
        if self.activation == "relu":
            total = self.where(total < 0, 0.0, total)  # unlike `maximum`, this keeps a NaN
        elif self.activation == "silu":
            total = total * self.reciprocal(1 + self.exp(-total))
        elif self.activation == "gelu":
            total = total * self._normal_cdf(total)
        return total.to(self.dtype)

    def _normal_cdf(self, x: RegisterTensor) -> RegisterTensor:
        """By formula 7.1.26 of Abramowitz and Stegun, to within 1e-7."""
        t = self.reciprocal(1 + abs(x) * (0.3275911 / 2**0.5))
        series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
        tail = 0.5 * series * self.exp(-0.5 * x * x)
        return self.where(x < 0, tail, 1 - tail)
