"""The scalar operators, each with its meaning in NumPy and its spelling in C++."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from warploom.dtypes import DataType, float8_e8m0fnu, float32
from warploom.ir.fma import fused_multiply_add


@dataclass(frozen=True, eq=False, repr=False)
class Operator:
    name: str
    meaning: Callable[..., Any]
    symbol: str = ""  # an infix or prefix spelling; without one it is a function
    precedence: int = 0  # C++'s

    def __repr__(self) -> str:
        return self.name


def _erf(x: Any) -> Any:
    return np.vectorize(math.erf, otypes=[np.float64])(x)


def flushed(x: Any) -> Any:
    x = convert(x, float32)
    return np.where(np.abs(x) < np.finfo(np.float32).tiny, np.copysign(np.float32(0), x), x)


def _approximate(name: str, exact: Callable[[Any], Any]) -> Operator:
    """The hardware's last bits are its own, but that it takes subnormals for zero is simulated."""
    return Operator(f"approx_{name}", lambda x: flushed(exact(flushed(x).astype(np.float64)))[()])


def _extreme(choose: np.ufunc, negative: bool) -> Callable[[Any, Any], Any]:
    """Like the hardware, it ignores a NaN, and takes -0 to be less than 0."""

    def meaning(a: Any, b: Any) -> Any:
        result = choose(a, b)
        if result.dtype.kind in "iub":
            return result
        return np.where(a == b, np.where(np.signbit(a) == negative, a, b), result)[()]

    return meaning


ADD = Operator("add", np.add, "+", 6)
SUB = Operator("sub", np.subtract, "-", 6)
MUL = Operator("mul", np.multiply, "*", 5)
DIV = Operator("div", np.true_divide, "/", 5)
FLOOR_DIV = Operator("floor_div", np.floor_divide)
MOD = Operator("floor_mod", np.mod)
AND = Operator("and", np.bitwise_and, "&", 11)
XOR = Operator("xor", np.bitwise_xor, "^", 12)
OR = Operator("or", np.bitwise_or, "|", 13)
SHL = Operator("shl", np.left_shift, "<<", 7)
SHR = Operator("shr", np.right_shift, ">>", 7)
LT = Operator("lt", np.less, "<", 9)
LE = Operator("le", np.less_equal, "<=", 9)
EQ = Operator("eq", np.equal, "==", 10)
NE = Operator("ne", np.not_equal, "!=", 10)
NOT = Operator("not", np.invert, "~", 3)
NEG = Operator("neg", np.negative, "-", 3)
MIN = Operator("min", _extreme(np.fmin, negative=True))
MAX = Operator("max", _extreme(np.fmax, negative=False))
ABS = Operator("abs", np.abs)
FMA = Operator("fma", fused_multiply_add)
EXP = Operator("exp", np.exp)
EXP2 = Operator("exp2", np.exp2)
LOG = Operator("log", np.log)
LOG2 = Operator("log2", np.log2)
POW = Operator("pow", np.power)
TANH = Operator("tanh", np.tanh)
ERF = Operator("erf", _erf)
SIN = Operator("sin", np.sin)
COS = Operator("cos", np.cos)
SQRT = Operator("sqrt", np.sqrt)
RECIPROCAL = Operator("reciprocal", np.reciprocal)  # the hardware's, to within a unit in the last place
APPROX_EXP2 = _approximate("exp2", np.exp2)
APPROX_LOG2 = _approximate("log2", np.log2)
APPROX_RCP = _approximate("rcp", np.reciprocal)
APPROX_RSQRT = _approximate("rsqrt", lambda x: 1 / np.sqrt(x))
APPROX_SIN = _approximate("sin", np.sin)
APPROX_COS = _approximate("cos", np.cos)
APPROX_TANH = Operator("approx_tanh", np.tanh)
FLOOR = Operator("floor", np.floor)
ROUND = Operator("rint", np.rint)
SELECT = Operator("select", np.where)
CAST = Operator("cast", lambda value: value)
BITCAST = Operator("bitcast", lambda value: value)

COMPARISONS = (LT, LE, EQ, NE)
TRANSCENDENTAL = (EXP, EXP2, LOG, LOG2, POW, TANH, ERF, SIN, COS)
APPROXIMATE = (APPROX_EXP2, APPROX_LOG2, APPROX_RCP, APPROX_RSQRT, APPROX_SIN, APPROX_COS, APPROX_TANH)


def convert(value: Any, dtype: DataType) -> Any:
    """Converts as the hardware does: floats of 8 bits or fewer saturate, and integers wrap."""
    value = np.asarray(value)
    if value.dtype != dtype.numpy:
        if dtype.is_float and dtype.bits <= 8:
            value = value.astype(np.float32).clip(*dtype.limits)
            if dtype.bits == 4:  # which has no NaN
                value = np.nan_to_num(value, nan=dtype.limits[1])
            elif dtype is float8_e8m0fnu:  # ml_dtypes rounds every subnormal up
                value = np.where(value < 1.5 * dtype.limits[0], np.float32(dtype.limits[0]), value)
        elif value.dtype.kind == "V" or (dtype.is_float and dtype.bits == 16):  # narrow floats go by way of fp32
            value = value.astype(float32.numpy)
        value = value.astype(dtype.numpy)
    return (from_nibbles(value, dtype) if dtype.bits == 4 else value)[()]


def from_nibbles(value: Any, dtype: DataType) -> Any:
    """The low four bits of each byte, as that type."""
    bits = np.asarray(value).view(np.int8 if dtype.kind == "int" else np.uint8)
    return np.asarray(bits << 4 >> 4).view(dtype.numpy)


def compute(operator: Operator, dtype: DataType, *values: Any) -> Any:
    if operator is BITCAST:
        return from_nibbles(values[0], dtype)[()] if dtype.bits == 4 else values[0].view(dtype.numpy)
    result = operator.meaning(*values)
    return result if result.dtype == dtype.numpy and dtype.bits > 4 else convert(result, dtype)
