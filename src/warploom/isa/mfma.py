"""AMD's matrix instructions (MFMA), in their 16x16 shapes."""

from __future__ import annotations

from dataclasses import dataclass, replace

from warploom import dtypes as t
from warploom.dtypes import DataType
from warploom.ir.core import Run
from warploom.isa.machine import Writer
from warploom.isa.mma import Atom, sum_type
from warploom.layout.register import column_spatial, local, spatial
from warploom.targets import Target


@dataclass(frozen=True)
class Mfma(Atom):
    operand: str  # the C++ type in which the builtin takes a lane's share of a or b
    modifiers: str = "0, 0, 0"

    def text(self, c: Writer, a: Run, b: Run, total: Run) -> str:
        word, out = "float" if self.dtype is t.float32 else "u32", "float" if sum_type(self.dtype).is_float else "int"
        a_bits, b_bits = (f"bit_cast<{self.operand}>(pack<{4 * a.words}>({name}))" for name in "ab")
        definition = (
            f"DEVICE void $name({out}* c, const {word}* a, const {word}* b) {{\n"
            f"  auto sum = bit_cast<vector<{out}, 4>>(pack<16>(c));\n"
            f"  unpack(c, __builtin_amdgcn_{self.name}({a_bits}, {b_bits}, sum, {self.modifiers}));\n}}"
        )
        return f"{c.define(self.name, definition)}({c(total)}, {c(a)}, {c(b)})"


def _atom(name: str, dtype: DataType, k: int, operand: str) -> Mfma:
    a, b = column_spatial(16, 4).local(1, k // 4), spatial(4, 16).local(k // 4, 1)
    return Mfma(f"mfma_{name}", dtype, a, b, spatial(4, 16).local(4, 1), operand)


def amd_atom(target: Target, dtype: DataType) -> Atom | None:
    atoms = [
        _atom("f32_16x16x16f16", t.float16, 16, "vector<_Float16, 4>"),
        _atom("f32_16x16x16bf16_1k", t.bfloat16, 16, "vector<short, 4>"),
        _atom("f32_16x16x4f32", t.float32, 4, "float"),
    ]
    if target.has("fp8") or target.has("fp8_fnuz"):
        # The same opcodes read OCP's 8-bit floats on one chip and the fnuz kinds on another.
        e4m3, e5m2 = (t.float8_e4m3fn, t.float8_e5m2) if target.has("fp8") else (t.float8_e4m3fnuz, t.float8_e5m2fnuz)
        atoms += [
            _atom("f32_16x16x32_fp8_fp8", e4m3, 32, "long"),
            _atom("f32_16x16x32_bf8_bf8", e5m2, 32, "long"),
            _atom("i32_16x16x32_i8", t.int8, 32, "long"),
        ]
    else:
        atoms.append(_atom("i32_16x16x16i8", t.int8, 16, "int"))
    return next((atom for atom in atoms if atom.dtype is dtype), None)


def deep_atom(target: Target, dtype: DataType, chained: bool) -> Atom | None:
    """gfx950's instruction for two or four times as much of K. Any order of K will do, if both operands have it.

    So a `chained` one takes the operands of two shallow instructions side by side, which is how a sum holds them.
    """
    if target.name != "gfx950" or dtype not in _DEEP:
        return None
    deep, shallow = _DEEP[dtype], amd_atom(target, dtype)
    return _doubled(deep, shallow) if chained and shallow else deep


def _doubled(atom: Mfma, half: Atom) -> Mfma:
    return replace(atom, a=local(1, 2) * half.a, b=local(2, 1) * half.b)


def _eight_bit(dtype: DataType, kind: int) -> Mfma:
    """The operands' kinds are modifiers. With constant scales of 0, clang chooses the form that has no scales."""
    half = _atom("scale_f32_16x16x128_f8f6f4", dtype, 64, "vector<int, 8>")
    return replace(_doubled(half, half), modifiers=f"{kind}, {kind}, 0, 0, 0, 0")


_DEEP = {
    t.float16: _atom("f32_16x16x32_f16", t.float16, 32, "vector<_Float16, 8>"),
    t.bfloat16: _atom("f32_16x16x32_bf16", t.bfloat16, 32, "vector<__bf16, 8>"),
    t.int8: _atom("i32_16x16x64_i8", t.int8, 64, "vector<int, 4>"),
    t.float8_e4m3fn: _eight_bit(t.float8_e4m3fn, 0),
    t.float8_e5m2: _eight_bit(t.float8_e5m2, 1),
}
