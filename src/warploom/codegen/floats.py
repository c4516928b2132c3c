"""Device functions for the floats that C++ lacks: conversions, and arithmetic on pairs of 16-bit values."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from warploom import dtypes as t
from warploom.codegen.dialects import TYPES, math_function
from warploom.dtypes import DataType
from warploom.ir import operators as op
from warploom.ir.operators import Operator
from warploom.isa.machine import Writer
from warploom.isa.mma import PTX_TYPES

# Of the two types that are no small IEEE floats: the body of the function to float, and of that from float.
_SPECIAL = {
    t.float4_e2m1fn: (
        "return bit_cast<float>(u32(x & 8) << 28 | u32(x & 7) << 22) * 0x1p126f;",
        "float s = x < 0 ? -x : x;\n  if (x != x) return 7;\n  return bit_cast<u32>(x) >> 28 & 8 | "
        "(s > .25f) + (s >= .75f) + (s > 1.25f) + (s >= 1.75f) + (s > 2.5f) + (s >= 3.5f) + (s > 5.f);",
    ),
    t.float8_e8m0fnu: (
        "return bit_cast<float>(x == 0 ? 0x00400000u : x == 255 ? 0x7fc00000u : u32(x) << 23);",
        "return x != x ? 255 : x < 0x1.8p-127f ? 0 : x > 0x1p127f ? 254 : bit_cast<u32>(x) + 0x00400000 >> 23;",
    ),
}


def _ptx(c: Writer, name: str, result: str, parameters: str, code: str, inputs: str) -> str:
    constraint = {"float": "f", "u16": "h", "u32": "r"}[result]
    body = f'{result} y; asm("{code}" : "={constraint}"(y) : {inputs}); return y;'
    return c.define(name, f"DEVICE {result} $name({parameters}) {{ {body} }}")


def _native_fp8(c: Writer, dtype: DataType) -> bool:
    return c.target.vendor == "nvidia" and c.target.has("fp8") and dtype in PTX_TYPES


def _fp8_format(dtype: DataType) -> tuple[int, int, str]:
    """Mantissa bits, exponent bias, and a test that the byte `x` is a NaN."""
    info = ml_dtypes.finfo(dtype.numpy)
    nan = {t.float8_e4m3fn: "(x & 0x7f) == 0x7f", t.float8_e5m2: "(x & 0x7f) > 0x7c"}.get(dtype, "x == 0x80")
    return info.nmant, 1 - info.minexp, nan


def widen(c: Writer, dtype: DataType) -> str:
    """The function from a narrow float's bits to float."""
    name = f"from_{dtype}"
    if dtype in _SPECIAL:
        return c.define(name, f"DEVICE float $name(u8 x) {{ {_SPECIAL[dtype][0]} }}")
    if dtype is t.bfloat16:
        return c.define(name, "DEVICE float $name(u16 x) { return bit_cast<float>(u32(x) << 16); }")
    if dtype is t.float16 and c.target.vendor == "amd":
        return c.define(name, "DEVICE float $name(u16 x) { return bit_cast<_Float16>(x); }")
    if dtype is t.float16:
        return _ptx(c, name, "float", "u16 x", "cvt.f32.f16 %0, %1;", '"h"(x)')
    half = widen(c, t.float16)
    if dtype is t.float8_e5m2:
        return c.define(name, f"DEVICE float $name(u8 x) {{ return {half}(x << 8); }}")
    mantissa, bias, nan = _fp8_format(dtype)
    # Placed in a float's fields, the bits read as the value times a power of two, subnormals included.
    value = f"bit_cast<float>(u32(x & 0x80) << 24 | u32(x & 0x7f) << {23 - mantissa}) * 0x1p{127 - bias}f"
    return c.define(name, f"DEVICE float $name(u8 x) {{ return {nan} ? bit_cast<float>(0x7fc00000) : {value}; }}")


def narrow(c: Writer, dtype: DataType) -> str:
    """The function from float to a narrow float's bits. It rounds to nearest even; 8-bit floats saturate."""
    name = f"to_{dtype}"
    if dtype is t.float4_e2m1fn and c.target.has("tcgen05"):
        code = "{ .reg .b8 pair; cvt.rn.satfinite.e2m1x2.f32 pair, 0f00000000, %1; cvt.u32.u8 %0, pair; }"
        return _ptx(c, name, "u32", "float x", code, '"f"(x)')
    if dtype in _SPECIAL:
        return c.define(name, f"DEVICE u8 $name(float x) {{\n  {_SPECIAL[dtype][1]}\n}}")
    if dtype.bits == 16 and c.target.vendor == "amd":
        kind = "_Float16" if dtype is t.float16 else "__bf16"
        return c.define(name, f"DEVICE u16 $name(float x) {{ return bit_cast<u16>(({kind})x); }}")
    if dtype.bits == 16:
        return _ptx(c, name, "u16", "float x", f"cvt.rn.{PTX_TYPES[dtype]}.f32 %0, %1;", '"f"(x)')
    if pair := narrow_pair(c, dtype):
        return c.define(name, f"DEVICE u8 $name(float x) {{ return {pair}(x, 0); }}")
    mantissa, bias, _ = _fp8_format(dtype)
    shift, nan = 23 - mantissa, int(np.array(np.nan, dtype.numpy).view(np.uint8))
    subnormal = f"bit_cast<u32>(size + 0x1p{24 - bias - mantissa}f) & 0xff"
    normal = f"((bits + {(1 << shift - 1) - 1:#x} + (bits >> {shift} & 1)) >> {shift}) - {127 - bias << mantissa}"
    signed = "bits ? sign | bits : 0" if dtype.name.endswith("fnuz") else "sign | bits"
    return c.define(
        name,
        "DEVICE u8 $name(float x) {\n"
        f"  if (x != x) return {nan:#x};\n"
        "  u32 sign = bit_cast<u32>(x) >> 24 & 0x80, bits = bit_cast<u32>(x) & 0x7fffffff;\n"
        f"  float size = bit_cast<float>(bits) < {dtype.limits[1]}f ? bit_cast<float>(bits) : {dtype.limits[1]}f;\n"
        "  bits = bit_cast<u32>(size);\n"
        f"  if (size < 0x1p{1 - bias}f) bits = {subnormal};  // a subnormal\n"
        f"  else bits = {normal};\n"
        f"  return {signed};\n}}",
    )


def narrow_pair(c: Writer, dtype: DataType) -> str | None:
    """The function from two floats to two narrow ones side by side, if one instruction does that."""
    parameters, inputs = "float low, float high", '"f"(high), "f"(low)'
    if dtype.bits == 16 and c.target.vendor == "nvidia":
        return _ptx(c, f"to_{dtype}x2", "u32", parameters, f"cvt.rn.{PTX_TYPES[dtype]}x2.f32 %0, %1, %2;", inputs)
    if dtype.bits == 8 and _native_fp8(c, dtype):
        return _ptx(
            c, f"to_{dtype}x2", "u16", parameters, f"cvt.rn.satfinite.{PTX_TYPES[dtype]}x2.f32 %0, %1, %2;", inputs
        )
    return None


def widen_pair(c: Writer, source: DataType, dtype: DataType) -> str | None:
    """The function from two 8-bit floats side by side to two float16 ones, if that beats converting each."""
    if (source, dtype) != (t.float8_e4m3fn, t.float16):
        return None
    # Placed in a half's fields, the bits read as the value over 256. Only a NaN carries into the exponent's top bit.
    if c.target.vendor == "nvidia":  # one instruction extends both signs
        extend = _ptx(c, "extend_bytes", "u32", "u32 x", "prmt.b32 %0, %1, 0, 0x9180;", '"r"(x)')
        placed = f"  u32 halves = {extend}(x) << 7 & 0xbf80bf80;\n  halves |= halves + 0x00800080 & 0x40004000;\n"
    else:
        placed = (
            "  u32 bytes = (x | u32(x) << 8) & 0x00ff00ff, sizes = bytes << 7 & 0x3f803f80;\n"
            "  u32 halves = bytes << 8 & 0x80008000 | sizes | sizes + 0x00800080 & 0x40004000;\n"
        )
    return c.define(
        f"from_{source}x2",
        f"DEVICE u32 $name(u16 x) {{\n{placed}  return {pair_operation(c, op.MUL, dtype)}(halves, 0x5c005c00);\n}}",
    )


def floor_division(c: Writer, operator: Operator, dtype: DataType) -> str:
    """Python's `//` or `%`. Both start from the exact remainder, since `a / b` may round up to a whole number."""
    kind, fmod, rint = TYPES[dtype], *(math_function(c.target, name, dtype) for name in ("fmod", "rint"))
    result = "crosses ? r + b : r" if operator is op.MOD else f"b == 0 ? a / b : {rint}((a - r) / b) - crosses"
    body = f"{kind} r = {fmod}(a, b);\n  bool crosses = r != 0 && (r < 0) != (b < 0);\n  return {result};"
    return c.define(f"{dtype}_{operator.name}", f"DEVICE {kind} $name({kind} a, {kind} b) {{\n  {body}\n}}")


def join_halves(c: Writer) -> str:
    if c.target.vendor == "amd":
        return c.define(
            "join", "DEVICE u32 $name(u16 low, u16 high) { return bit_cast<u32>(vector<u16, 2>{low, high}); }"
        )
    return _ptx(c, "join", "u32", "u16 low, u16 high", "mov.b32 %0, {%1, %2};", '"h"(low), "h"(high)')


def repeat_half(c: Writer) -> str:
    """Spelt so, it costs no instruction: ptxas makes it an operand's selector, as it does not for a shift."""
    split = 'u16 low, high; asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(x));'
    result = f"upper ? {join_halves(c)}(high, high) : {join_halves(c)}(low, low)"
    return c.define("repeat_half", f"DEVICE u32 $name(u32 x, int upper) {{\n  {split}\n  return {result};\n}}")


def _bfloat16_pairs(c: Writer, name: str, operator: Operator) -> str:
    """Through fp32, and rounded with integers. Unlike a conversion, this need not test for NaN: one that comes of such
    operands has no low bits to carry."""
    return c.define(
        name,
        "DEVICE u32 $name(u32 a, u32 b) {\n"
        "  auto wide = [](u32 x) { return bit_cast<vector<float, 2>>(u32x2{x << 16, x & 0xffff0000}); };\n"
        f"  u32x2 bits = bit_cast<u32x2>(wide(a) {operator.symbol} wide(b));\n"
        "  auto round = [](u32 x) { return x + 0x7fff + (x >> 16 & 1); };\n"
        "  return __builtin_amdgcn_perm(round(bits.y), round(bits.x), 0x07060302);\n}",
    )


def pair_operation(c: Writer, operator: Operator, dtype: DataType) -> str | None:
    """The function that applies an operator to both halves of words of 16-bit floats, if that beats doing each."""
    if operator not in (op.ADD, op.SUB, op.MUL, op.FMA) or dtype not in (t.float16, t.bfloat16):
        return None
    name, names = f"{operator.name}_{dtype}x2", "abc" if operator is op.FMA else "ab"
    parameters = ", ".join(f"u32 {x}" for x in names)
    if c.target.vendor == "amd":
        if dtype is t.bfloat16:
            return None if operator is op.FMA or c.target.has("bf16_rounding") else _bfloat16_pairs(c, name, operator)
        if operator is op.SUB:  # for gfx950 clang subtracts each half by itself
            add = pair_operation(c, op.ADD, dtype)
            return c.define(name, f"DEVICE u32 $name({parameters}) {{ return {add}(a, b ^ 0x80008000); }}")
        pairs = [f"bit_cast<vector<_Float16, 2>>({x})" for x in names]
        value = (
            f"__builtin_elementwise_fma({', '.join(pairs)})"
            if operator is op.FMA
            else f" {operator.symbol} ".join(pairs)
        )
        return c.define(name, f"DEVICE u32 $name({parameters}) {{ return bit_cast<u32>({value}); }}")
    if dtype is t.bfloat16 and operator is not op.FMA and not c.target.has("tma"):  # before Hopper it has only fma
        arguments = {op.ADD: "a, 0x3f803f80, b", op.SUB: "b, 0xbf80bf80, a", op.MUL: "a, b, 0x80008000"}[operator]
        return c.define(
            name, f"DEVICE u32 $name({parameters}) {{ return {pair_operation(c, op.FMA, dtype)}({arguments}); }}"
        )
    code = f"{operator.name}.rn.{PTX_TYPES[dtype]}x2 %0, {', '.join(f'%{k + 1}' for k in range(len(names)))};"
    return _ptx(c, name, "u32", parameters, code, ", ".join(f'"r"({x})' for x in names))
