"""The library's matrix products."""

from warploom.ops.api import (
    fp8_linear,
    gated_linear,
    grouped_linear,
    linear,
    matmul,
    moe,
    tuning,
    warm_up,
    warm_up_calls,
)

__all__ = [
    "fp8_linear",
    "gated_linear",
    "grouped_linear",
    "linear",
    "matmul",
    "moe",
    "tuning",
    "warm_up",
    "warm_up_calls",
]
