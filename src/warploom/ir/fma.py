"""`a * b + c` rounded once, which NumPy lacks."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any

import numpy as np


def fused_multiply_add(a: Any, b: Any, c: Any) -> Any:
    """A float that rounds to the operands' type as the exact result does."""
    if a.dtype == np.float64:
        return np.vectorize(_of_doubles, otypes=[np.float64])(a, b, c)
    product, addend = np.float64(a) * np.float64(b), np.float64(c)  # the product is exact
    total = product + addend
    share = total - product
    total = _to_odd(total, product - (total - share) + (addend - share))
    if a.dtype == np.float32:
        return total
    single = total.astype(np.float32)  # narrow floats are converted from this
    return _to_odd(single, total - single)


def _to_odd(nearest: Any, error: Any) -> Any:
    """Of the two floats around an inexact value, the odd one. It is never a tie for a later, coarser rounding."""
    is_even = nearest.view(f"u{nearest.itemsize}") & 1 == 0
    beyond = np.copysign(np.inf, error).astype(nearest.dtype)
    return np.where(is_even & (np.abs(error) > 0), np.nextafter(nearest, beyond), nearest)[()]


def _of_doubles(a: float, b: float, c: float) -> float:
    if not (math.isfinite(a) and math.isfinite(b)):
        return a * b + c
    if not math.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact) if exact else a * b + c  # which gives a zero its sign
    except OverflowError:
        return math.inf if exact > 0 else -math.inf
