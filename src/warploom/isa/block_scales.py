"""The formats of tcgen05's block-scaled products, in which each 16 or 32 values along K share a scale of one byte.

Scales travel in chunks of 128 rows by 4 blocks. A chunk is 32 lines of 16 bytes in shared memory, and each line becomes
a lane's 4 columns in every quarter of tensor memory. Row `r` is in line `r % 32`, and its blocks fill word `r // 32`.
"""

from __future__ import annotations

from typing import NamedTuple

import ml_dtypes
import numpy as np

from warploom import dtypes as t
from warploom.dtypes import DataType

CHUNK_ROWS, CHUNK_BLOCKS, CHUNK_BYTES = 128, 4, 512
LINES = 32
E2M1_PAIRS, E8M0 = t.uint8, t.uint8  # memory holds both as plain bytes


class Scaling(NamedTuple):
    kind: str
    block_bytes: int  # of a row, that share a scale


SCALINGS = {  # by the types of the values and of the scales
    (t.float8_e4m3fn, E8M0): Scaling("mxf8f6f4.block_scale", 32),
    (t.float8_e5m2, E8M0): Scaling("mxf8f6f4.block_scale", 32),
    (E2M1_PAIRS, E8M0): Scaling("mxf4.block_scale", 16),
    (E2M1_PAIRS, t.float8_e4m3fn): Scaling("mxf4nvf4.block_scale.block16", 8),
}


def scaled(operand: np.ndarray, dtype: DataType, scales: np.ndarray, scale_type: DataType) -> np.ndarray:
    """The values of a [rows, k] operand, given the bytes of its [rows, blocks] scales."""
    if dtype is E2M1_PAIRS:
        codes = np.stack([operand & 15, operand >> 4], axis=-1).reshape(len(operand), -1)
        operand = codes.astype(np.uint8).view(ml_dtypes.float4_e2m1fn)
    factors = scales.view(ml_dtypes.float8_e8m0fnu) if scale_type is E8M0 else (scales & 127).view(scale_type.numpy)
    return operand.astype(np.float64) * factors.astype(np.float64).repeat(operand.shape[1] // scales.shape[1], axis=1)
