"""The library's matrix products."""

from warploom.ops.api import fp8_linear, linear, matmul, tuning, warm_up

__all__ = ["fp8_linear", "linear", "matmul", "tuning", "warm_up"]
