"""Compiles expressions to closures over a warp. Lanes are NumPy's first axis, and the index `i` its second.

An integer result that the language leaves undefined becomes junk, and is judged as uninitialised memory is. Operations
whose operands' ranges rule that out are not checked.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import compress
from typing import Any

import numpy as np

from warploom.dtypes import boolean
from warploom.ir import operators as op
from warploom.ir.expr import LINEAR, Apply, Const, Element, Expr, Special, Sum, Var

Closure = Callable[[Any], Any]
Hazard = tuple[str, Callable[..., Any]]  # its name, and where it strikes, given the operands
_SAME_IN_EVERY_BLOCK = ("lane", "warp", "i", "elected")


def is_static(value: Expr) -> bool:
    """Whether it depends only on a thread's place in its block, and so needs computing once a launch."""
    if isinstance(value, Special):
        return value.name in _SAME_IN_EVERY_BLOCK
    if isinstance(value, Var):
        return value.value is not None and is_static(value.value)
    return not isinstance(value, Element) and all(map(is_static, value.operands))


def compile_value(value: Expr) -> Closure:
    return _remembered(_compile(value)) if is_static(value) else _compile(value)


def _remembered(closure: Closure) -> Closure:
    """Computes once for each warp of a block, unless junk goes into the result."""
    by_warp: dict[int, Any] = {}

    def remembered(warp: Any) -> Any:
        if warp.index in by_warp:
            return by_warp[warp.index]
        junk, result = warp.junk_results, closure(warp)
        return by_warp.setdefault(warp.index, result) if warp.junk_results == junk else result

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
        case Apply():
            return _apply(value)
    raise TypeError(f"{value} was not lowered")


def _may_overflow(value: Expr) -> bool:
    """Ranges are cut to their type's, so one that reaches its end may have passed it."""
    (low, high), (least, most) = value.bounds, value.dtype.limits
    return value.dtype in LINEAR and (low == least or high == most)


def _wrapped(result: Any, estimate: Any) -> Any:
    """Where a result has wrapped round, given the true one to the precision of a double."""
    return abs(estimate - result) > 2.0 ** (8 * result.itemsize - 1)


def _hazards(value: Apply) -> list[Hazard]:
    dtype, last = value.dtype, value.arguments[-1]
    if dtype.is_float or dtype is boolean:
        return []
    (least, most), overflow = dtype.limits, f"{dtype} overflow"
    match value.operator:
        case op.MUL if _may_overflow(value):
            return [(overflow, lambda a, b: _wrapped(a * b, a.astype(np.float64) * b))]
        case op.ABS if dtype in LINEAR:
            return [(overflow, lambda a: a == least)]
        case op.FLOOR_DIV | op.MOD if last.bounds[0] <= 0:
            by_zero: Hazard = "an integer division by zero", lambda a, b: b == 0
            return [by_zero] + [(overflow, lambda a, b: (a == least) & (b == -1))] * (dtype in LINEAR)
        case op.SHL | op.SHR if not 0 <= last.bounds[0] <= last.bounds[1] < dtype.bits:
            return [
                (f"a shift of {dtype} by {dtype.bits} or more, or below 0", lambda a, b: (b < 0) | (b >= dtype.bits))
            ]
        case op.CAST if last.dtype.is_float:

            def misfits(a: Any) -> Any:
                whole = np.trunc(a.astype(np.float64))
                return ~((whole >= least) & (whole < most + 1.0))

            return [(f"the conversion to {dtype} of a float beyond it", misfits)]
    return []


def _apply(value: Apply) -> Closure:
    operator, dtype, hazards = value.operator, value.dtype, _hazards(value)
    operands = [compile_value(argument) for argument in value.arguments]
    if not hazards:
        return lambda warp: op.compute(operator, dtype, *[operand(warp) for operand in operands])

    def checked(warp: Any) -> Any:
        values = [operand(warp) for operand in operands]
        result = op.compute(operator, dtype, *values)
        for name, strikes in hazards:
            if (struck := strikes(*values)).any():
                result = warp.spoil(result, struck, name)
        return result

    return checked


def _sum(value: Sum) -> Closure:
    """Only the total is checked, since the compiler has chosen the terms and their order."""
    terms = [(compile_value(term), factor, _wrap(factor, value)) for term, factor in value.terms]
    fixed = [is_static(term) for term, _ in value.terms]
    varying = [term for term, is_fixed in zip(terms, fixed, strict=True) if not is_fixed]
    checked, (least, most) = _may_overflow(value), value.dtype.limits

    def begin(warp: Any) -> tuple[Any, Any, float, float]:
        """The sum of the fixed terms, as it wraps and as a double, and the range of the second."""
        result, estimate = _wrap(value.constant, value), np.float64(value.constant)
        for term, factor, narrow in compress(terms, fixed):
            result, estimate = result + term(warp) * narrow, estimate + term(warp) * np.float64(factor)
        return result, estimate, float(estimate.min()), float(estimate.max())

    start = _remembered(begin)

    def total(warp: Any) -> Any:
        result, estimate, low, high = start(warp)
        shift, spread = 0, False  # what the terms that are the same in all lanes add, and whether there are others
        for term, factor, narrow in varying:
            part = term(warp)
            if not part.ndim:
                shift += int(part) * factor
                continue
            result, spread = result + (part if factor == 1 else part * narrow), True
            estimate = estimate + part * np.float64(factor) if checked else estimate
        result = result + (shift if least <= shift <= most else _wrap(shift, value))
        if checked and (spread or not least < low + shift <= high + shift < most):
            if (struck := _wrapped(result, estimate + float(shift))).any():
                return warp.spoil(result, struck, f"{value.dtype} overflow")
        return result

    return total


def _wrap(number: int, like: Expr) -> Any:
    least, most = like.dtype.limits
    return like.dtype.numpy((number - least) % (most - least + 1) + least)


def _element(element: Element) -> Closure:
    where, registers, dtype = compile_value(element.index), element.registers, element.dtype

    def read(warp: Any) -> Any:
        index = where(warp).ravel()
        if dtype.bits > 4:
            return warp.registers[registers].view(dtype.numpy).take(index, axis=1)
        nibbles = warp.registers[registers].take(index // 2, axis=1) >> (index % 2 * 4).astype(np.uint8)
        return op.from_nibbles(nibbles, dtype)

    return read
