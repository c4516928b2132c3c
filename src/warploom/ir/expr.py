"""Expressions: what one thread computes, without side effects.

Every integer expression knows its range and a number that divides it, and simplifies as it is built. Sums of int32 and
int64 are kept in linear form and, as in C, are taken not to overflow. That is enough to reduce a swizzled address to a
part that depends on the thread plus a constant, to prove a vector aligned, and to drop a mask that cannot fail.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np

from warploom.dtypes import DataType, boolean, float32, int32, int64
from warploom.ir import operators as op
from warploom.ir.operators import Operator

MAX_DEPTH = 100  # passes recurse over expressions, so a longer chain is cut at a variable


class Expr:
    dtype: DataType

    @property
    def operands(self) -> tuple[Expr, ...]:
        return ()

    def rebuilt(self, operands: list[Expr]) -> Expr:
        return self

    @property
    def bounds(self) -> tuple[int, int]:
        return self.dtype.limits

    @property
    def multiple(self) -> int:
        """A number that divides every value; 0 if the value is 0."""
        return 1

    @cached_property
    def depth(self) -> int:
        """How deeply it nests, counting the definitions of its variables; a long sum counts as deep."""
        parts = [self.value] if isinstance(self, Var) and self.value else self.operands
        return max(len(parts), 1 + max((part.depth for part in parts), default=0))

    def walk(self) -> Iterator[Expr]:
        yield self
        for operand in self.operands:
            yield from operand.walk()

    def __add__(self, other: Expr | int) -> Expr:
        return apply(op.ADD, self, other)

    def __sub__(self, other: Expr | int) -> Expr:
        return apply(op.SUB, self, other)

    def __mul__(self, other: Expr | int) -> Expr:
        return apply(op.MUL, self, other)

    def __floordiv__(self, other: Expr | int) -> Expr:
        return apply(op.FLOOR_DIV, self, other)

    def __mod__(self, other: Expr | int) -> Expr:
        return apply(op.MOD, self, other)

    def __xor__(self, other: Expr | int) -> Expr:
        return apply(op.XOR, self, other)

    def __and__(self, other: Expr | int) -> Expr:
        return apply(op.AND, self, other)

    def __lt__(self, other: Expr | int) -> Expr:
        return apply(op.LT, self, other)

    def __ge__(self, other: Expr | int) -> Expr:
        return apply(op.LE, other, self)

    def equals(self, other: Expr | int) -> Expr:
        return apply(op.EQ, self, other)

    __radd__, __rmul__, __rxor__ = __add__, __mul__, __xor__


@dataclass(frozen=True)
class Const(Expr):
    value: Any
    dtype: DataType

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Const) or (self.value, self.dtype) != (other.value, other.dtype):
            return False
        return math.copysign(1, self.value) == math.copysign(1, other.value)  # -0.0 is not 0.0

    @property
    def bounds(self) -> tuple[int, int]:
        return self.value, self.value

    @property
    def multiple(self) -> int:
        return 1 if self.dtype.is_float else abs(int(self.value))


@dataclass(eq=False)
class Var(Expr):
    name: str
    dtype: DataType
    known: tuple[int, int] | None = None  # its range
    divisor: int = 1
    value: Expr | None = None  # its definition, if it is never assigned again

    @property
    def bounds(self) -> tuple[int, int]:
        return self.known or self.dtype.limits

    @property
    def multiple(self) -> int:
        return self.divisor

    @staticmethod
    def naming(name: str, value: Expr) -> Var:
        return Var(name, value.dtype, value.bounds, value.multiple, value if value.depth < MAX_DEPTH else None)


class Special(Var):
    """A variable that the machine provides: `lane`, `warp`, `elected`, `block_x`, `cluster_rank`, or the index `i`."""


@dataclass(eq=False)
class Registers:
    """An array that each thread holds. Elements narrower than 32 bits are packed into words."""

    name: str
    dtype: DataType
    size: int

    @property
    def word_bits(self) -> int:
        return max(32, self.dtype.bits)

    @property
    def words(self) -> int:
        return -(-self.size * self.dtype.bits // self.word_bits)

    def __getitem__(self, index: Expr | int) -> Element:
        return Element(self, as_expr(index), self.dtype)


@dataclass(frozen=True)
class Element(Expr):
    """Element `index` of an array whose bits are read as `dtype`. The index depends on nothing but `i`."""

    registers: Registers
    index: Expr
    dtype: DataType

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.index,)

    def rebuilt(self, operands: list[Expr]) -> Expr:
        return Element(self.registers, operands[0], self.dtype)


@dataclass(frozen=True)
class Sum(Expr):
    terms: tuple[tuple[Expr, int], ...]
    constant: int
    dtype: DataType

    @property
    def operands(self) -> tuple[Expr, ...]:
        return tuple(term for term, _ in self.terms)

    def rebuilt(self, operands: list[Expr]) -> Expr:
        scaled = ((operand, factor) for operand, (_, factor) in zip(operands, self.terms, strict=True))
        return _combine(self.dtype, (const(self.constant, self.dtype), 1), *scaled)

    @cached_property
    def bounds(self) -> tuple[int, int]:
        ends = [sorted(end * factor for end in term.bounds) for term, factor in self.terms]
        low, high = (self.constant + sum(side) for side in zip(*ends, strict=True))
        return _fitted(low, high, self.dtype)

    @cached_property
    def multiple(self) -> int:
        return math.gcd(self.constant, *(term.multiple * factor for term, factor in self.terms))


@dataclass(frozen=True)
class Apply(Expr):
    operator: Operator
    arguments: tuple[Expr, ...]
    dtype: DataType

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.arguments

    def rebuilt(self, operands: list[Expr]) -> Expr:
        if self.operator in (op.CAST, op.BITCAST):
            return (cast if self.operator is op.CAST else bitcast)(operands[0], self.dtype)
        return apply(self.operator, *operands)

    @cached_property
    def bounds(self) -> tuple[int, int]:
        if self.dtype.is_float or any(argument.dtype.is_float for argument in self.arguments):
            return self.dtype.limits
        (a, b), (c, d) = self.arguments[-min(2, len(self.arguments))].bounds, self.arguments[-1].bounds
        match self.operator:
            case op.MUL if self.dtype in LINEAR:
                return _fitted(min(a * c, a * d, b * c, b * d), max(a * c, a * d, b * c, b * d), self.dtype)
            case op.FLOOR_DIV if c >= 0 and d > 0:
                return min(a // max(c, 1), a // d), max(b // max(c, 1), b // d)
            case op.MOD if c >= 0 and d > 0:
                return 0, (d - 1 if a < 0 else min(b, d - 1))
            case op.AND if a >= 0 or c >= 0:
                return 0, min(high for low, high in ((a, b), (c, d)) if low >= 0)
            case op.XOR | op.OR if a >= 0 and c >= 0:
                return 0, (1 << int(max(b, d)).bit_length()) - 1
            case op.SHR if a >= 0:
                return 0, b
            case op.MIN:
                return min(a, c), min(b, d)
            case op.MAX:
                return max(a, c), max(b, d)
            case op.SELECT:
                return min(a, c), max(b, d)
            case op.CAST if self.dtype.limits[0] <= a and b <= self.dtype.limits[1]:
                return int(a), int(b)
        return self.dtype.limits

    @cached_property
    def multiple(self) -> int:
        if self.dtype not in LINEAR or any(argument.dtype not in LINEAR for argument in self.arguments[-2:]):
            return 1
        first, last = self.arguments[-min(2, len(self.arguments))], self.arguments[-1]
        common = math.gcd(first.multiple, last.multiple)
        match self.operator:
            case op.MUL:
                return first.multiple * last.multiple
            case op.FLOOR_DIV if isinstance(last, Const) and last.value and first.multiple % last.value == 0:
                return first.multiple // last.multiple
            case op.MOD | op.MIN | op.MAX | op.SELECT:
                return common
            case op.CAST if self.dtype is int64:
                return common
            case op.CAST | op.XOR | op.OR | op.AND:
                return common & -common
        return 1


LINEAR = (int32, int64)


def _fitted(low: int, high: int, dtype: DataType) -> tuple[int, int]:
    least, most = dtype.limits
    return min(max(low, least), most), max(min(high, most), least)


# ---- Building


def const(value: Any, dtype: DataType) -> Const:
    if dtype in LINEAR and isinstance(value, int) and dtype.limits[0] <= value <= dtype.limits[1]:
        return Const(int(value), dtype)
    with np.errstate(all="ignore"):
        rounded = op.convert(value, dtype)
    return Const(float(rounded) if dtype.is_float else int(rounded), dtype)


TRUE, FALSE = Const(1, boolean), Const(0, boolean)


def as_expr(value: Expr | float, dtype: DataType | None = None) -> Expr:
    if isinstance(value, Expr):
        return value
    return const(value, dtype or (float32 if isinstance(value, float) else int32))


@cache
def index(count: int) -> Expr:
    """The `i` of an instruction that is repeated `count` times."""
    return Special("i", int32, (0, count - 1)) if count > 1 else const(0, int32)


def cast(value: Expr, dtype: DataType) -> Expr:
    if value.dtype is dtype:
        return value
    return const(value.value, dtype) if isinstance(value, Const) else Apply(op.CAST, (value,), dtype)


def bitcast(value: Expr, dtype: DataType) -> Expr:
    return value if value.dtype is dtype else Apply(op.BITCAST, (value,), dtype)


def apply(operator: Operator, *operands: Expr | int) -> Expr:
    """Operands have one type, apart from a selection's condition. Plain numbers take that type."""
    dtype = next(operand.dtype for operand in reversed(operands) if isinstance(operand, Expr))
    arguments = tuple(as_expr(operand, dtype) for operand in operands)
    result = boolean if operator in op.COMPARISONS else dtype
    if all(isinstance(argument, Const) for argument in arguments) and not (dtype in LINEAR and operator in _AFFINE):
        return const(evaluate(Apply(operator, arguments, result), {}), result)
    simpler = _simplified(operator, arguments, dtype)
    if simpler is not None:
        return simpler
    node = Apply(operator, arguments, result)
    return const(node.bounds[0], result) if result in LINEAR and node.bounds[0] == node.bounds[1] else node


_AFFINE = (op.ADD, op.SUB, op.MUL)


def _simplified(operator: Operator, arguments: tuple[Expr, ...], dtype: DataType) -> Expr | None:
    a, b = arguments[0], arguments[-1]
    if operator is op.SELECT:
        return arguments[2 - a.value] if isinstance(a, Const) else None
    if dtype is boolean and operator in (op.AND, op.OR):
        neutral = TRUE if operator is op.AND else FALSE
        for one, other in (a, b), (b, a):
            if isinstance(one, Const):
                return other if one == neutral else one
    if dtype not in LINEAR:
        return None
    (low, high), (least, most) = a.bounds, b.bounds
    match operator:
        case op.ADD | op.SUB:
            return _combine(dtype, (a, 1), (b, 1 if operator is op.ADD else -1))
        case op.NEG:
            return _combine(dtype, (a, -1))
        case op.MUL if isinstance(b, Const):
            return _combine(dtype, (a, b.value))
        case op.MUL if isinstance(a, Const):
            return _combine(dtype, (b, a.value))
        case op.FLOOR_DIV if isinstance(b, Const) and b.value > 0:
            return _quotient(a, b.value)
        case op.MOD if isinstance(b, Const) and b.value > 0:
            return _remainder(a, b.value)
        case op.XOR | op.OR if a.multiple == 0 or b.multiple == 0:
            return b if a.multiple == 0 else a
        case op.LT if high < least or low >= most:
            return TRUE if high < least else FALSE
        case op.LE if high <= least or low > most:
            return TRUE if high <= least else FALSE
        case op.EQ | op.NE if high < least or low > most:
            return FALSE if operator is op.EQ else TRUE
        case op.MIN | op.MAX if high <= least or most <= low:
            return a if (high <= least) == (operator is op.MIN) else b
    return None


def linear_form(value: Expr) -> tuple[tuple[tuple[Expr, int], ...], int]:
    if isinstance(value, Sum):
        return value.terms, value.constant
    return ((), value.value) if isinstance(value, Const) else (((value, 1),), 0)


def _combine(dtype: DataType, *parts: tuple[Expr, int]) -> Expr:
    factors: dict[Expr, int] = {}
    total = 0
    for part, scale in parts:
        terms, constant = linear_form(part)
        total += constant * scale
        for term, factor in terms:
            factors[term] = factors.get(term, 0) + factor * scale
    kept = tuple((term, factor) for term, factor in factors.items() if factor)
    if not kept:
        return const(total, dtype)
    return kept[0][0] if len(kept) == 1 and kept[0][1] == 1 and not total else Sum(kept, total, dtype)


def _divide(value: Expr, divisor: int) -> tuple[Expr, Expr]:
    """Some (q, r) with value = q * divisor + r, where r keeps only the terms that the divisor does not divide."""
    terms, constant = linear_form(value)
    whole, rest = ([(const(part, value.dtype), 1)] for part in divmod(constant, divisor))
    quotients: list[tuple[Expr, int]] = [*whole]
    remainders: list[tuple[Expr, int]] = [*rest]
    for term, factor in terms:
        common = math.gcd(factor, divisor)
        if term.multiple * factor % divisor:
            remainders.append((term, factor))
        else:
            quotients.append((_plain(op.FLOOR_DIV, term, divisor // common), factor // common))
    return _combine(value.dtype, *quotients), _combine(value.dtype, *remainders)


def _factor(value: Expr, divisor: int) -> tuple[int, Expr, Expr] | None:
    """Some (g, q, r) with value = q * g + r and 0 <= r < g, for a proper factor g of the divisor."""
    for common in sorted({math.gcd(divisor, term.multiple * factor) for term, factor in linear_form(value)[0]})[::-1]:
        if 1 < common < divisor:
            quotient, rest = _divide(value, common)
            if rest.bounds[0] >= 0 and rest.bounds[1] < common:
                return common, quotient, rest
    return None


def _plain(operator: Operator, value: Expr, divisor: int) -> Expr:
    return value if divisor == 1 else Apply(operator, (value, const(divisor, value.dtype)), value.dtype)


def _by_constant(value: Expr, operator: Operator) -> tuple[Expr, int] | None:
    match value:
        case Apply(found, (inner, Const(constant))) if found is operator and constant > 0:
            return inner, constant
    return None


def _quotient(value: Expr, divisor: int) -> Expr:
    whole, rest = _divide(value, divisor)
    low, high = rest.bounds
    if low // divisor == high // divisor:
        return whole + low // divisor
    if factored := _factor(rest, divisor):
        return whole + factored[1] // (divisor // factored[0])
    if (nested := _by_constant(rest, op.FLOOR_DIV)) and nested[1] * divisor <= value.dtype.limits[1]:
        return whole + _plain(op.FLOOR_DIV, nested[0], nested[1] * divisor)  # simplifying could split it again
    return whole + _plain(op.FLOOR_DIV, rest, divisor)


def _remainder(value: Expr, divisor: int) -> Expr:
    _, rest = _divide(value, divisor)
    low, high = rest.bounds
    if low // divisor == high // divisor:
        return rest - low // divisor * divisor
    if factored := _factor(rest, divisor):
        common, quotient, small = factored
        return quotient % (divisor // common) * common + small
    if (nested := _by_constant(rest, op.MOD)) and nested[1] % divisor == 0:
        return nested[0] % divisor
    return _plain(op.MOD, rest, divisor)


# ---- Using


def substitute(value: Expr, replace: Callable[[Expr], Expr | None]) -> Expr:
    replacement = replace(value)
    if replacement is not None:
        return replacement
    operands = [substitute(operand, replace) for operand in value.operands]
    return (
        value if all(new is old for new, old in zip(operands, value.operands, strict=True)) else value.rebuilt(operands)
    )


def inlined(value: Expr) -> Expr:
    """The same value with every named intermediate replaced by its definition."""
    return substitute(value, lambda part: inlined(part.value) if isinstance(part, Var) and part.value else None)


def evaluate(value: Expr, known: Mapping[Var, Any]) -> Any:
    """The value, given those of its free variables, which may be arrays."""
    match value:
        case Const():
            return value.dtype.numpy(value.value)
        case Var():
            return op.convert(known[value], value.dtype) if value.value is None else evaluate(value.value, known)
        case Sum():
            total = sum(evaluate(term, known).astype(np.int64) * factor for term, factor in value.terms)
            return op.convert(total + value.constant, value.dtype)
        case Apply():
            with np.errstate(all="ignore"):
                return op.compute(value.operator, value.dtype, *(evaluate(part, known) for part in value.arguments))
    raise TypeError(f"{value} has no value outside a thread")


def fit(values: np.ndarray) -> Expr | None:
    """An expression of `i` that takes these values in turn, if they are linear in some mixed-radix digits of `i`."""
    i = index(len(values))
    result, rest, place = as_expr(int(values[0])), values - values[0], 1
    while len(rest) > 1:
        sizes = (size for size in range(len(rest), 1, -1) if len(rest) % size == 0)
        for size in sizes:
            if np.array_equal(rest.reshape(-1, size), rest[::size, None] + np.arange(size) * rest[1]):
                break
        else:
            return None
        result += i // place % size * int(rest[1])
        rest, place = rest[::size], place * size
    return result
