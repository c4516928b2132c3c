"""The functions of real numbers in C++: the accurate ones, and the hardware's approximations.

NVRTC brings a maths library. A bare clang has only what AMD's back end can expand, so the rest is written out here.
Its polynomials interpolate at Chebyshev points.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from warploom import dtypes as t
from warploom.codegen.dialects import math_function
from warploom.dtypes import DataType
from warploom.ir import operators as op
from warploom.ir.operators import Operator
from warploom.isa.machine import Writer

_PTX = {
    op.APPROX_EXP2: "ex2.approx.ftz",
    op.APPROX_LOG2: "lg2.approx.ftz",
    op.APPROX_RCP: "rcp.approx.ftz",
    op.APPROX_RSQRT: "rsqrt.approx.ftz",
    op.APPROX_TANH: "tanh.approx",
    op.APPROX_SIN: "sin.approx.ftz",
    op.APPROX_COS: "cos.approx.ftz",
    op.RECIPROCAL: "rcp.approx",
}


def _polynomial(x: str, coefficients: Sequence[float], suffix: str = "f") -> str:
    first, *rest = coefficients
    if not rest:
        return f"{first}{suffix}"
    return f"__builtin_fma{suffix}({_polynomial(x, rest, suffix)}, {x}, {first}{suffix})"


_TANH_NEAR = (-0.333333303, 0.133329154, -0.0538739489, 0.0211109591, -0.00626911973)  # (tanh(x) / x - 1) / x², in x²
_ERF_NEAR = (0.128379166, -0.376126267, 0.112835947, -0.026854212, 0.00518908742, -0.000801686428, 7.87587504e-05)
_ERF_FAR = (  # log2(erfc(x)), in x - 1, up to x = 4
    *(-2.66841669, -3.80722561, -1.21634303, -0.0599811144, 0.0145392037),
    *(-0.00296372981, 0.000462008037, -4.75524286e-05, 2.36191028e-06),
)
_SINE = (3.14159265, -5.16771276, 2.55016332, -0.599252186, 0.08205035, -0.00702830365)  # sin(πx) / x, in x²
_ONE_OVER_PI = "517cc1b 727220a 94fe13a be8fa9a 6ee06db 14acc9e 21c820f"  # a float times a piece is exact in a double


def _wave(phase: float, sign: str) -> str:
    """sin(|x| + π phase), times a sign."""
    pieces = ", ".join(f"0x{piece}p-{28 * (at + 1)}" for at, piece in enumerate(_ONE_OVER_PI.split()))
    return f"""constexpr double pieces[] = {{{pieces}}};
  double angle = {phase}, sign = {sign};  // in half turns
  UNROLL for (double piece : pieces) {{
    const double part = __builtin_fabsf(x) * piece;
    angle += part - 2 * __builtin_rint(part / 2);
    const double whole = __builtin_rint(angle);
    angle -= whole, sign = __builtin_fabs(whole) == 1 ? -sign : sign;
  }}
  const double square = angle * angle;
  return sign * angle * {_polynomial("square", _SINE, "")};"""


_AMD = {
    op.APPROX_EXP2: "return __builtin_amdgcn_exp2f(x);",
    op.APPROX_LOG2: "return __builtin_amdgcn_logf(x);",
    op.APPROX_RCP: "return __builtin_amdgcn_rcpf(x);",
    op.APPROX_RSQRT: "return __builtin_amdgcn_rsqf(x);",
    op.APPROX_TANH: f"return 1 - 2 * __builtin_amdgcn_rcpf(__builtin_amdgcn_exp2f(x * {2 / math.log(2)}f) + 1);",
    op.APPROX_SIN: f"return __builtin_amdgcn_sinf(x * {1 / math.tau}f);",
    op.APPROX_COS: f"return __builtin_amdgcn_cosf(x * {1 / math.tau}f);",
    op.RECIPROCAL: "return 1 / x;",
    op.SIN: _wave(0.0, "__builtin_copysignf(1, x)"),
    op.COS: _wave(0.5, "1"),
    op.TANH: f"""const float size = __builtin_fabsf(x), square = x * x;
  const float near = __builtin_fmaf(square * {_polynomial("square", _TANH_NEAR)}, size, size);
  return __builtin_copysignf(size < 0.6f ? near : 1 - 2 / (__builtin_expf(2 * size) + 1), x);""",
    op.ERF: f"""const float size = __builtin_fabsf(x), square = x * x, past = size > 4 ? 3 : size - 1;
  const float near = __builtin_fmaf({_polynomial("square", _ERF_NEAR)}, size, size);
  return __builtin_copysignf(size < 1 ? near : 1 - __builtin_exp2f({_polynomial("past", _ERF_FAR)}), x);""",
    op.POW: f"""const float size = __builtin_fabsf(x), infinity = __builtin_inff();
  const bool whole = __builtin_rintf(y) == y, odd = whole && __builtin_rintf(y / 2) != y / 2;
  if (y == 0 || x == 1 || (x == -1 && whole)) return odd ? x : 1;
  if (x != x || y != y || (x < 0 && size < infinity && !whole)) return __builtin_nanf("");
  const float rough = __builtin_rintf(__builtin_log2f(size));
  double power = y * rough;
  if (size > 0 && size < infinity) {{  // the logarithm needs more bits than a float has
    const double mantissa = __builtin_ldexp(size, -int(rough)), s = (mantissa - 1) / (mantissa + 1), square = s * s;
    power = y * (rough + s * {_polynomial("square", [2 / math.log(2) / n for n in range(1, 15, 2)], "")});
  }}
  power = __builtin_fmin(__builtin_fmax(power, -200), 200);
  const double exponent = __builtin_rint(power);
  const float result = __builtin_ldexpf(__builtin_exp2f(power - exponent), int(exponent));
  return odd ? __builtin_copysignf(result, x) : result;""",
}


def function(c: Writer, operator: Operator, dtype: DataType) -> str:
    """The name of the function that computes an operator in float32 or float64."""
    if dtype is t.float32 and c.target.vendor == "amd" and operator in _AMD:
        parameters = "float x, float y" if operator is op.POW else "float x"
        return c.define(f"float_{operator}", f"DEVICE float $name({parameters}) {{\n  {_AMD[operator]}\n}}")
    if dtype is t.float32 and operator in _PTX:
        body = f'float y; asm("{_PTX[operator]}.f32 %0, %1;" : "=f"(y) : "f"(x)); return y;'
        return c.define(operator.name, f"DEVICE float $name(float x) {{ {body} }}")
    return math_function(c.target, operator.name, dtype)
