"""Compiles expressions to closures over a warp. Lanes are NumPy's first axis, and the index `i` its second."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from warploom.ir import operators as op
from warploom.ir.expr import Apply, Const, Element, Expr, Special, Sum, Var

Closure = Callable[[Any], Any]
_SAME_IN_EVERY_BLOCK = ("lane", "warp", "i", "elected")


def is_static(value: Expr) -> bool:
    """Whether it depends only on a thread's place in its block, and so needs computing once a launch."""
    if isinstance(value, Special):
        return value.name in _SAME_IN_EVERY_BLOCK
    if isinstance(value, Var):
        return value.value is not None and is_static(value.value)
    return not isinstance(value, Element) and all(map(is_static, value.operands))


def compile_value(value: Expr) -> Closure:
    closure = _compile(value)
    if not is_static(value):
        return closure
    by_warp: dict[int, Any] = {}

    def remembered(warp: Any) -> Any:
        if warp.index not in by_warp:
            by_warp[warp.index] = closure(warp)
        return by_warp[warp.index]

    return remembered


def _compile(value: Expr) -> Closure:
    match value:
        case Const():
            constant = value.dtype.numpy(value.value)
            return lambda warp: constant
        case Special(name="i"):
            steps = np.arange(value.bounds[1] + 1, dtype=np.int32)[None, :]
            return lambda warp: steps
        case Special(name=name):
            return lambda warp: warp.specials[name]
        case Var(value=Expr() as definition) if is_static(definition):
            return _compile(definition)
        case Var():
            return lambda warp: warp.variables[value]
        case Element():
            return _element(value)
        case Sum():
            return _sum(value)
        case Apply(operator, arguments, dtype):
            operands = [compile_value(argument) for argument in arguments]
            return lambda warp: op.compute(operator, dtype, *[operand(warp) for operand in operands])
    raise TypeError(f"{value} was not lowered")


def _sum(value: Sum) -> Closure:
    fixed = tuple(term for term in value.terms if is_static(term[0]))
    terms = [
        (compile_value(term), factor)
        for term, factor in value.terms
        if len(fixed) == len(value.terms) or not is_static(term)
    ]
    whole = len(terms) == len(value.terms)
    start = compile_value(Const(value.constant, value.dtype) if whole else Sum(fixed, value.constant, value.dtype))

    def total(warp: Any) -> Any:
        result = start(warp)
        for term, factor in terms:
            result = result + (term(warp) if factor == 1 else term(warp) * factor)
        return result

    return total


def _element(element: Element) -> Closure:
    where, registers, dtype = compile_value(element.index), element.registers, element.dtype

    def read(warp: Any) -> Any:
        index = where(warp).ravel()
        if dtype.bits > 4:
            return warp.registers[registers].view(dtype.numpy).take(index, axis=1)
        nibbles = warp.registers[registers].take(index // 2, axis=1) >> (index % 2 * 4).astype(np.uint8)
        return op.convert(nibbles, dtype)

    return read
