"""What Python's own operators and functions mean when an operand is a run-time value."""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from warploom import dtypes as t
from warploom.ir import operators as op
from warploom.lang.control import Range
from warploom.lang.values import Operand, Scalar, Value, operate


def _compared(relation: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    """`==` or `!=`. Python would want a constant of each pair in two sequences, such as shapes."""
    alike = any(isinstance(left, kind) and isinstance(right, kind) for kind in (tuple, list))
    if not (alike and any(isinstance(item, Scalar) for item in (*left, *right))):
        return relation(left, right)
    if len(left) != len(right):
        return relation is operator.ne
    return reduce(operator.and_ if relation is operator.eq else operator.or_, map(relation, left, right))


def _contains(item: Any, items: Any) -> Any:
    return reduce(operator.or_, (item == one for one in items), False) if isinstance(item, Value) else item in items


OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: operator.pow, ast.MatMult: operator.matmul,
    ast.LShift: operator.lshift, ast.RShift: operator.rshift, ast.BitAnd: operator.and_, ast.BitOr: operator.or_,
    ast.BitXor: operator.xor, ast.USub: operator.neg, ast.UAdd: operator.pos, ast.Invert: operator.invert,
    ast.Eq: partial(_compared, operator.eq), ast.NotEq: partial(_compared, operator.ne),
    ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge,
    ast.Is: operator.is_, ast.IsNot: operator.is_not,
    ast.In: _contains,
    ast.NotIn: lambda item, items: _contains(item, items) == 0,
    ast.Not: lambda value: value == 0 if isinstance(value, Value) else not value,
}  # fmt: skip


def _extreme(which: Any) -> Callable[..., Any]:
    return lambda *values: reduce(lambda a, b: operate(which, a, b), values[0] if len(values) == 1 else values)


def _log(x: Operand, base: Operand | None = None) -> Any:
    return operate(op.LOG, x) if base is None else operate(op.LOG, x) / operate(op.LOG, base)


RUN_TIME_BUILTINS: dict[Any, Any] = {
    min: _extreme(op.MIN),
    max: _extreme(op.MAX),
    any: lambda values: reduce(operator.or_, (value != 0 for value in values)),
    all: lambda values: reduce(operator.and_, (value != 0 for value in values)),
    range: Range.of,
    int: lambda value: value.to(t.int32 if value.dtype.is_float else t.promote(value.dtype, t.int32)),
    float: lambda value: value.to(t.promote(value.dtype, t.float32)),
    bool: lambda value: value.to(t.boolean),
    math.exp: partial(operate, op.EXP),
    math.exp2: partial(operate, op.EXP2),
    math.log: _log,
    math.log2: partial(operate, op.LOG2),
    math.pow: partial(operate, op.POW),
    math.tanh: partial(operate, op.TANH),
    math.erf: partial(operate, op.ERF),
    math.sin: partial(operate, op.SIN),
    math.cos: partial(operate, op.COS),
    math.sqrt: partial(operate, op.SQRT),
}
