"""Spells expressions and instruction operands in C++, and collects the device functions that they call."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from string import Template
from typing import Any

import numpy as np

from warploom import dtypes as t
from warploom.codegen import floats, maths
from warploom.codegen.dialects import TYPES, is_narrow_float
from warploom.codegen.names import Names
from warploom.dtypes import DataType
from warploom.ir import operators as op
from warploom.ir.core import Run
from warploom.ir.expr import TRUE, Apply, Const, Element, Expr, Registers, Special, Sum, Var, apply, cast
from warploom.ir.kernel import ELECTED, MapParameter
from warploom.isa.machine import Address, Out
from warploom.targets import Target

Text = tuple[str, int]  # with the precedence of its outermost operator
PRIMARY, UNARY, PRODUCT, ADDITIVE, CONDITIONAL = 0, 3, 5, 6, 16
CONSTRAINTS = {"float": "f", "double": "d", "u64": "l", "i64": "l", "u16": "h", "i16": "h"}

FUNCTIONS = {
    op.FLOOR_DIV: "T q = a / b; return q - (q * b != a && (a < 0) != (b < 0));",
    op.MOD: "T r = a % b; return r != 0 && (r < 0) != (b < 0) ? r + b : r;",
    op.MIN: "return a < b ? a : b;",
    op.MAX: "return a < b ? b : a;",
}


def word_type(registers: Registers) -> DataType:
    return registers.dtype if registers.dtype.bits >= 32 else t.uint32


class Writer:
    def __init__(self, target: Target, on_host: bool = False) -> None:
        self.target, self.on_host = target, on_host
        self.names = Names()
        self.functions: dict[tuple[str, str], str] = {}
        self.specials: set[str] = set()

    def __call__(self, operand: Any) -> str:
        match operand:
            case Expr():
                return self.expression(operand)[0]
            case Run(registers, start):
                name = self.names.of(registers)
                return name if start.multiple == 0 else f"{name} + {self.within(start, PRODUCT)}"
            case MapParameter():
                return f"u64(&{self.names.of(operand)})"
            case Address(offset, pointer, rank):
                if pointer is None:
                    self.specials.add("shared")
                base = "shared" if pointer is None else self.names.of(pointer)
                text = base if offset.multiple == 0 else f"{base} + {self.within(offset, ADDITIVE)}"
                if rank is None:
                    return text
                mapa = 'asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));'
                in_block = f"DEVICE u32 $name(u32 address, int rank) {{ {mapa} return address; }}"
                return f"{self.define('in_block', in_block)}({text}, {self(rank)})"
        self.specials.add("shared")
        return operand.text(self)

    # ---- Device functions

    def define(self, name: str, definition: str) -> str:
        if (name, definition) not in self.functions:
            self.functions[name, definition] = self.names.function(name)
        return self.functions[name, definition]

    def definitions(self) -> list[str]:
        return [definition.replace("$name", name) for (_, definition), name in self.functions.items()]

    def ptx(
        self,
        name: str,
        template: str,
        *,
        when: Expr = TRUE,
        returns: DataType | None = None,
        pure: bool = False,
        **operands: Any,
    ) -> str:
        if when == TRUE:
            template = template.replace("@p ", "")
        else:
            name, operands = f"{name}_if", {"when": when, **operands}
            template = f".reg .pred p; setp.ne.b32 p, $when, 0; {template}"
        parameters, outputs = [], []
        inputs: list[tuple[str, list[str]]] = []
        if returns is not None:
            outputs.append(("result", [f'"={CONSTRAINTS.get(TYPES[returns], "r")}"(result)']))
        for key, operand in operands.items():
            run = operand.run if isinstance(operand, Out) else operand
            kind = self._operand_type(run)
            letter = "l" if kind == "char*" else CONSTRAINTS.get(kind, "r")
            if isinstance(run, Run):
                mark = ("+" if operand.also_read else "=") if isinstance(operand, Out) else ""
                parameters.append(f"{'' if mark else 'const '}{kind}* {key}")
                (outputs if mark else inputs).append((key, [f'"{mark}{letter}"({key}[{k}])' for k in range(run.words)]))
            else:
                parameters.append(f"{kind} {key}")
                inputs.append((key, [f'"{letter}"({key})']))
        numbers = iter(range(1 << 16))
        places = {key: ", ".join(f"%{next(numbers)}" for _ in bound) for key, bound in outputs + inputs}
        code = Template(f"{{ {template} }}" if ".reg" in template else template).substitute(places)
        sides = [", ".join(item for _, bound in side for item in bound) for side in (outputs, inputs)]
        sides += [] if pure else ['"memory"']
        statement = f'asm{"" if pure else " volatile"}("{code}"\n      : {" : ".join(sides)});'
        body = statement if returns is None else f"{TYPES[returns]} result;\n  {statement}\n  return result;"
        function = self.define(
            name, f"DEVICE {TYPES[returns] if returns else 'void'} $name({', '.join(parameters)}) {{\n  {body}\n}}"
        )
        return f"{function}({', '.join(self(x.run if isinstance(x, Out) else x) for x in operands.values())})"

    def _operand_type(self, operand: Any) -> str:
        match operand:
            case Run():
                return TYPES[word_type(operand.registers)]
            case Address():
                return "char*" if operand.pointer else "u32"
            case Expr():
                return "int" if operand.dtype.bits <= 8 else TYPES[operand.dtype]
        return "u64"  # a tensor map's address, or a descriptor

    # ---- Registers

    def assign(self, target: Element, value: str) -> str:
        name, word = self.names.of(target.registers), word_type(target.registers)
        if target.dtype.bits >= 32:
            if TYPES[word] != TYPES[target.dtype]:
                value = f"bit_cast<{TYPES[word]}>({TYPES[target.dtype]}({value}))"
            return f"{name}[{self(target.index)}] = {value}"
        put = (
            "template <int Bits> DEVICE void $name(u32* words, int index, u32 value) {\n"
            "  const u32 shift = index % (32 / Bits) * Bits, mask = (1u << Bits) - 1;\n"
            "  words[index / (32 / Bits)] = words[index / (32 / Bits)] & ~(mask << shift) | (value & mask) << shift;\n}"
        )
        return f"{self.define('put', put)}<{target.dtype.bits}>({name}, {self(target.index)}, {value})"

    def _element(self, element: Element) -> Text:
        name, word, dtype = self.names.of(element.registers), word_type(element.registers), element.dtype
        if dtype.bits >= 32:
            text = f"{name}[{self(element.index)}]"
            return text if TYPES[word] == TYPES[dtype] else f"bit_cast<{TYPES[dtype]}>({text})", PRIMARY
        per_word = 32 // dtype.bits
        bits: Expr = apply(
            op.SHR,
            Element(element.registers, element.index // per_word, t.uint32),
            cast(element.index % per_word * dtype.bits, t.uint32),
        )
        return self._narrowed(self(bits), dtype, is_bits=True), PRIMARY

    def _narrowed(self, text: str, dtype: DataType, is_bits: bool = False) -> str:
        if dtype.bits == 4:
            return f"{TYPES[dtype]}({TYPES[dtype]}(u8({text}) << 4) >> 4)"
        return f"bool(u8({text}))" if dtype is t.boolean and is_bits else f"{TYPES[dtype]}({text})"

    def word(self, parts: Sequence[Expr]) -> str:
        """Narrow values packed side by side, first in the low bits, with as few instructions as the target allows."""
        first, dtype = parts[0], parts[0].dtype
        if isinstance(first, Element) and first.index.multiple % len(parts) == 0:
            if all(part == Element(first.registers, first.index + k, dtype) for k, part in enumerate(parts)):
                return self(Element(first.registers, first.index // len(parts), t.unsigned(dtype.bits * len(parts))))
        if all(isinstance(part, Const) for part in parts):
            fields = (self._bits(part) & (1 << dtype.bits) - 1 for part in parts)
            return f"{sum(field << k * dtype.bits for k, field in enumerate(fields)):#x}u"
        if isinstance(first, Element) and dtype.bits == 16 and parts[1] == first and self.target.vendor == "nvidia":
            both = Element(first.registers, first.index // 2, t.uint32)
            return f"{floats.repeat_half(self)}({self(both)}, {self(first.index % 2)})"
        calls = [
            part
            for part in parts
            if isinstance(part, Apply) and isinstance(first, Apply) and part.operator is first.operator
        ]
        if len(parts) == len(calls) == 2 and is_narrow_float(dtype):
            operator = calls[0].operator
            if function := floats.pair_operation(self, operator, dtype):
                pairs = zip(calls[0].arguments, calls[1].arguments, strict=True)
                return f"{function}({', '.join(self.word(pair) for pair in pairs)})"
            sources = [call.arguments[0] for call in calls]
            if operator is op.CAST and (function := floats.widen_pair(self, sources[0].dtype, dtype)):
                return f"{function}({self.word(sources)})"
            if operator is op.CAST and (function := floats.narrow_pair(self, dtype)):
                return f"{function}({', '.join(self(cast(call.arguments[0], t.float32)) for call in calls)})"
        half, bits = len(parts) // 2, len(parts) // 2 * dtype.bits
        low, high = (self.word(side) if half > 1 else self(side[0]) for side in (parts[:half], parts[half:]))
        if bits == 16:
            return f"{floats.join_halves(self)}({low}, {high})"
        return f"((u32({low}) & {(1 << bits) - 1:#x}) | (u32({high}) & {(1 << bits) - 1:#x}) << {bits})"

    # ---- Expressions

    def within(self, value: Expr, precedence: int) -> str:
        text, own = self.expression(value)
        return f"({text})" if own > precedence else text

    def expression(self, value: Expr) -> Text:
        match value:
            case Const():
                return self._constant(value)
            case Special() if value is ELECTED:
                if not self.target.has("elect"):
                    self.specials.add("lane")
                    return "lane == 0", op.EQ.precedence
                elect = ".reg .pred p; elect.sync _|p, -1; selp.u32 $result, 1, 0, p;"
                return self.ptx("elect_one", elect, returns=t.int32), PRIMARY
            case Special():
                self.specials.add(value.name)
                return value.name, PRIMARY
            case Var():
                return self.names.of(value), PRIMARY
            case Element():
                return self._element(value)
            case Sum():
                return self._sum(value)
            case Apply(op.CAST, (source,), dtype):
                return self._cast(source, dtype), PRIMARY
            case Apply(op.BITCAST, (source,), dtype):
                narrow = self._narrowed(self(source), dtype)
                return narrow if dtype.bits < 32 else f"bit_cast<{TYPES[dtype]}>({self(source)})", PRIMARY
            case Apply(op.SELECT, (test, then, otherwise)):
                parts = (self.within(part, CONDITIONAL - 1) for part in (test, then, otherwise))
                return "{} ? {} : {}".format(*parts), CONDITIONAL
            case Apply(op.FMA, arguments, dtype) if pair := floats.pair_operation(self, op.FMA, dtype):
                return (
                    f"u16({pair}({', '.join(map(self, arguments))}))",
                    PRIMARY,
                )  # by way of float it would round twice
            case Apply(operator, arguments, dtype) if is_narrow_float(arguments[0].dtype):
                return self.expression(cast(apply(operator, *(cast(x, t.float32) for x in arguments)), dtype))
            case Apply():
                text, precedence = self._operation(value)
                if value.dtype.bits < 32 and value.dtype is not t.boolean:  # C++ has widened it to an int
                    return self._narrowed(text, value.dtype), PRIMARY
                return text, precedence
        raise TypeError(f"{value} was not lowered")

    def _bits(self, value: Expr) -> int:
        assert isinstance(value, Const)
        return int(np.array(value.value, value.dtype.numpy).view(f"u{max(1, value.dtype.nbytes)}"))

    def _constant(self, constant: Const) -> Text:
        value, dtype = constant.value, constant.dtype
        if dtype is t.boolean:
            return str(bool(value)).lower(), PRIMARY
        if is_narrow_float(dtype):
            return f"{TYPES[dtype]}({self._bits(constant):#x})", PRIMARY
        if (dtype.is_float and not math.isfinite(value)) or (
            dtype.kind == "int" and dtype.bits >= 32 and value == dtype.limits[0]
        ):
            return f"bit_cast<{TYPES[dtype]}>({self._bits(constant):#x}{'u' if dtype.bits == 32 else 'ull'})", PRIMARY
        if dtype.is_float:
            text = f"{dtype.numpy(value)}" + "f" * (dtype is t.float32)
        else:
            text = f"{value:#x}" if dtype.kind == "uint" and value > 255 else str(value)
            text += {t.uint32: "u", t.int64: "ll", t.uint64: "ull"}.get(dtype, "")
        return text, UNARY if text.startswith("-") else PRIMARY

    def _sum(self, value: Sum) -> Text:
        terms = [
            (factor, self.within(term, PRODUCT) + f" * {abs(factor)}" * (abs(factor) != 1))
            for term, factor in value.terms
        ]
        terms += [(value.constant, str(abs(value.constant)))] * (value.constant != 0)
        text = " ".join(f"{'-' if factor < 0 else '+'} {term}" for factor, term in terms)
        return re.sub(r"^\+ ", "", text), ADDITIVE

    def _cast(self, source: Expr, dtype: DataType) -> str:
        if is_narrow_float(dtype):
            return f"{floats.narrow(self, dtype)}({self(cast(source, t.float32))})"
        if is_narrow_float(source.dtype):
            text = f"{floats.widen(self, source.dtype)}({self(source)})"
            return text if dtype is t.float32 else self._narrowed(text if dtype.bits > 4 else f"int({text})", dtype)
        return self._narrowed(self(cast(source, t.int32) if dtype.bits == 4 else source), dtype)

    def _infix(self, a: Expr, symbol: str, b: Expr, precedence: int) -> Text:
        # Beyond arithmetic, C's precedences surprise readers, so nested operators get brackets.
        comparing = symbol in ("<", "<=", "==", "!=")
        left = min(precedence, ADDITIVE) if comparing or precedence <= ADDITIVE else UNARY
        return f"{self.within(a, left)} {symbol} {self.within(b, min(left, precedence - 1))}", precedence

    def _operation(self, value: Apply) -> Text:
        operator, a, b = value.operator, value.arguments[0], value.arguments[-1]
        dtype = a.dtype
        if dtype is t.boolean and operator in (op.AND, op.OR):
            symbol, precedence = ("&&", 14) if operator is op.AND else ("||", 15)
            return f"{self.within(a, 14)} {symbol} {self.within(b, 14)}", precedence
        match value:
            case Apply(op.OR, (Apply(op.AND, (bits, mask)), ones), t.uint32) if self.target.vendor == "nvidia":
                # ptxas would make two instructions of it if both turn out to be immediates.
                lop3 = "lop3.b32 $result, $bits, $mask, $ones, 0xea;"
                return self.ptx("and_or", lop3, returns=dtype, pure=True, bits=bits, mask=mask, ones=ones), PRIMARY
            case Apply(op.SHR, (_, Const(0))):
                return self.expression(a)
            case Apply(op.DIV, (_, Const(by))) if abs(math.frexp(by)[0]) == 0.5 and 2**-126 <= abs(by) <= 2**126:
                return self.expression(apply(op.MUL, a, Const(1 / by, dtype)))  # or NVRTC would, and then fuse it
            case Apply(op.MUL) if dtype.is_float and self.target.vendor == "nvidia" and not self.on_host:
                # Unlike `*`, this is never fused with a sum.
                return f"__{TYPES[dtype][0]}mul_rn({self(a)}, {self(b)})", PRIMARY
        if operator.symbol and len(value.arguments) == 1:
            return ("!" if dtype is t.boolean else operator.symbol) + self.within(a, PRIMARY), UNARY
        if operator.symbol:
            return self._infix(a, operator.symbol, b, operator.precedence)
        if operator is op.RECIPROCAL and dtype is t.float64:
            return self.expression(apply(op.DIV, 1, a))
        if dtype.is_float and operator in (op.FLOOR_DIV, op.MOD):
            return f"{floats.floor_division(self, operator, dtype)}({self(a)}, {self(b)})", PRIMARY
        if dtype.is_float:
            return f"{maths.function(self, operator, dtype)}({', '.join(map(self, value.arguments))})", PRIMARY
        if operator is op.ABS:
            return self.expression(apply(op.SELECT, a < 0, apply(op.NEG, a), a))
        if operator in (op.FLOOR_DIV, op.MOD):
            dividing = operator is op.FLOOR_DIV
            if isinstance(b, Const) and b.value > 0 and b.value.bit_count() == 1:  # a shift rounds down, as Python does
                shifted = Const(b.value.bit_length() - 1 if dividing else b.value - 1, dtype)
                return self._infix(a, *((">>", shifted, 7) if dividing else ("&", shifted, 11)))
            if a.bounds[0] >= 0 and b.bounds[0] >= 0:
                plain = t.unsigned(max(32, dtype.bits))
                text, _ = self._infix(cast(a, plain), "/" if dividing else "%", cast(b, plain), PRODUCT)
                return f"{TYPES[dtype]}({text})", PRIMARY
        function = self.define(
            f"int_{operator.name}", f"template <class T> DEVICE T $name(T a, T b) {{ {FUNCTIONS[operator]} }}"
        )
        return f"{function}<{TYPES[dtype]}>({self(a)}, {self(b)})", PRIMARY
