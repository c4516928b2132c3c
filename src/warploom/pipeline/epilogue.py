"""What happens to a finished fp32 sum on its way out."""

from __future__ import annotations

from collections.abc import Callable

from warploom.dtypes import DataType, float32
from warploom.errors import CompileError
from warploom.lang.builtins import Class
from warploom.lang.values import Int, RegisterTensor
from warploom.lang.views import GlobalTensor

Activation = Callable[[RegisterTensor], RegisterTensor]
_maths = Class()


def relu(x: RegisterTensor) -> RegisterTensor:
    return _maths.where(x < 0, 0.0, x)  # unlike `maximum`, this keeps a NaN


def gelu(x: RegisterTensor) -> RegisterTensor:
    """The normal distribution's tail is by formula 7.1.26 of Abramowitz and Stegun, to within 1e-7."""
    t = _maths.approx.rcp(1 + abs(x) * (0.3275911 / 2**0.5))
    series = t * (0.127414796 + t * (-0.142248368 + t * (0.7107068705 + t * (-0.7265760135 + t * 0.5307027145))))
    tail = series * _maths.approx.exp(-0.5 * x * x)
    return x * _maths.where(x < 0, tail, 1 - tail)


def silu(x: RegisterTensor) -> RegisterTensor:
    return x * _maths.approx.rcp(1 + _maths.approx.exp(-x))


ACTIVATIONS: dict[str, Activation] = {function.__name__: function for function in (relu, gelu, silu)}


class Epilogue(Class):
    """Adds a bias along the output's columns, applies an activation, and rounds once to `dtype`.

    The activation is a function of an fp32 tile, or the name of one of the library's.
    """

    def __init__(
        self, dtype: DataType, bias: GlobalTensor | None = None, activation: str | Activation | None = None
    ) -> None:
        if not (activation is None or callable(activation) or activation in ACTIVATIONS):
            raise CompileError(
                f"`activation` must be a function or one of {', '.join(ACTIVATIONS)}, not {activation!r}"
            )
        self.dtype, self.bias = dtype, bias
        self.activation = ACTIVATIONS[activation] if isinstance(activation, str) else activation

    def __call__(self, total: RegisterTensor, first_column: Int) -> RegisterTensor:
        if self.bias is not None:
            total = total + self.load_global(self.bias, offsets=[first_column], shape=total.shape[-1:]).to(float32)
        return (total if self.activation is None else self.activation(total)).to(self.dtype)
