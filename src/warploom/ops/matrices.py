"""How a matrix lies in memory, as the quantised kernels ask."""

from __future__ import annotations

import math

from torch import Tensor

from warploom.lang.values import cdiv


def strides(matrix: Tensor) -> tuple[int, int]:
    """That of a single row is never used, so it gets one that spoils no alignment."""
    return matrix.stride(0) if len(matrix) > 1 else cdiv(matrix.shape[1], 16) * 16, matrix.stride(1)


def aligned(matrix: Tensor) -> bool:
    """Whether its rows are whole, contiguous runs of 16 bytes."""
    (pitch, step), size = strides(matrix), matrix.element_size()
    return step == 1 and pitch > 0 and math.gcd(matrix.data_ptr(), matrix.shape[1] * size, pitch * size) % 16 == 0
