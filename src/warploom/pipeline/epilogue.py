"""What happens to a finished fp32 sum on its way out."""

from __future__ import annotations

from collections.abc import Callable

from warploom.dtypes import DataType, float32
from warploom.errors import CompileError
from warploom.lang.builtins import Class
from warploom.lang.values import Int, RegisterTensor
from warploom.lang.views import GlobalTensor

Activation = Callable[[RegisterTensor], RegisterTensor]
Gate = Callable[[RegisterTensor, RegisterTensor], RegisterTensor]  # of the gate's sums and the up sums

RUN = 8  # tensor cores give one warp the sums that lie this far apart, along either axis
_maths = Class()


def relu(x: RegisterTensor) -> RegisterTensor:
    return _maths.where(x < 0, 0.0, x)  # unlike `maximum`, this keeps a NaN


def gelu(x: RegisterTensor) -> RegisterTensor:
    """The normal distribution's tail is by formula 7.1.26 of Abramowitz and Stegun, to within 1e-7."""
    t = _maths.approx.rcp(1 + abs(x) * (0.3275911 / 2**0.5))
    series = t * (0.127414796 + t * (-0.142248368 + t * (0.7107068705 + t * (-0.7265760135 + t * 0.5307027145))))
    tail = series * _maths.approx.exp(-0.5 * x * x)
    return x * _maths.where(x < 0, tail, 1 - tail)


def _sigmoid(x: RegisterTensor) -> RegisterTensor:
    return _maths.approx.rcp(1 + _maths.approx.exp(-x))


def silu(x: RegisterTensor) -> RegisterTensor:
    return x * _sigmoid(x)


def gelu_tanh(x: RegisterTensor) -> RegisterTensor:
    """`(1 + tanh(u)) / 2` is the sigmoid of `2 * u`, which keeps its relative accuracy in the tail."""
    return x * _sigmoid(x * (1.5957691216 + 0.0713548163 * x * x))


def relu2(x: RegisterTensor) -> RegisterTensor:
    return relu(x) ** 2


def gpt_oss(gate: RegisterTensor, up: RegisterTensor) -> RegisterTensor:
    gate, up = _maths.where(gate > 7, 7.0, gate), _maths.where(up > 7, 7.0, _maths.where(up < -7, -7.0, up))
    return gate * _sigmoid(1.702 * gate) * (up + 1)


def _times_up(activation: Activation) -> Gate:
    return lambda gate, up: activation(gate) * up


ACTIVATIONS: dict[str, Activation] = {function.__name__: function for function in (relu, gelu, silu, gelu_tanh, relu2)}
GATES: dict[str, Gate] = {**{name: _times_up(function) for name, function in ACTIVATIONS.items()}, "gpt_oss": gpt_oss}


def in_runs(view: GlobalTensor, axis: int, run: int = RUN) -> GlobalTensor:
    """That axis as three, [runs, 2, run]: a run from its first half, which is the gate's, and one from its second."""
    shape, strides = list(view.shape), list(view.strides)
    runs, stride = shape[axis] // (2 * run), strides[axis]
    shape[axis : axis + 1], strides[axis : axis + 1] = [runs, 2, run], [run * stride, runs * run * stride, stride]
    return view.as_strided(shape, strides)


def is_up(count: int) -> RegisterTensor:
    """Which of that many gated sums are not the gate's."""
    return _maths.arange(count) // RUN % 2 == 1


class Epilogue(Class):
    """Adds a bias along the output's columns, applies an activation, adds a residual, applies `then`, and rounds once.

    The activation is a function of an fp32 tile, or the name of one of the library's. A bias may have a row for each
    group. With a `gate`, the sums' columns are `RUN` of the gate's and then `RUN` of the up projection's, in turn, and
    the result has half as many.
    """

    def __init__(
        self,
        dtype: DataType,
        bias: GlobalTensor | None = None,
        activation: str | Activation | None = None,
        *,
        gate: Gate | None = None,
        residual: GlobalTensor | None = None,
        then: Activation | None = None,
    ) -> None:
        if not (activation is None or callable(activation) or activation in ACTIVATIONS):
            raise CompileError(
                f"`activation` must be a function or one of {', '.join(ACTIVATIONS)}, not {activation!r}"
            )
        self.dtype, self.bias, self.gate, self.residual, self.then = dtype, bias, gate, residual, then
        self.activation = ACTIVATIONS[activation] if isinstance(activation, str) else activation

    def __call__(
        self,
        total: RegisterTensor,
        first_column: Int,
        first_row: Int = 0,
        group: Int = 0,
        residual: RegisterTensor | None = None,
    ) -> RegisterTensor:
        """`residual` is the tile's, if the caller has loaded it."""
        bias = self.bias if self.bias is None or len(self.bias.shape) == 1 else self.bias[group]
        rows, columns = total.shape
        if bias is not None:
            total = total + self.of_columns(bias, first_column, columns).to(float32)
        if self.gate is not None:
            runs = total.reshape(rows, columns // RUN // 2, 2, RUN)
            total = self.gate(*runs.unbind(2)).reshape(rows, columns // 2)
        if self.activation is not None:
            total = self.activation(total)
        if self.residual is not None:
            if residual is None:
                residual = self.load_global(self.residual, offsets=[first_row, first_column], shape=total.shape)
            total = total + residual.to(float32)
        if self.then is not None:
            shape, total = total.shape, self.then(total)
            if not isinstance(total, RegisterTensor) or total.shape != shape:
                raise CompileError(f"an epilogue must return a tile of the shape that it is given, not {total!r}")
        return total.to(self.dtype)

    def of_columns(self, values: GlobalTensor, first_column: Int, count: int) -> RegisterTensor:
        """From a value for each row of the weight, those of `count` sums from that column of the result on."""
        if self.gate is None:
            return self.load_global(values, offsets=[first_column], shape=[count])
        shape = [count // RUN // 2, 2, RUN]
        return self.load_global(in_runs(values, 0), offsets=[first_column // RUN, 0, 0], shape=shape).reshape(count)
