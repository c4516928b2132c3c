"""The library's matrix products."""

from warploom.ops.api import fp8_linear, linear, matmul, warm_up

__all__ = ["fp8_linear", "linear", "matmul", "warm_up"]
