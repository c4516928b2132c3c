"""What the FP8 kernels know of their operands when compiling."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from warploom.dtypes import DataType
from warploom.lang.builtins import Builtins
from warploom.lang.views import GlobalTensor, Pointer


@dataclass(frozen=True)
class Fp8Operands:
    """A matrix is aligned if its rows are contiguous, and start and end on 16 bytes."""

    out_dtype: DataType
    x_aligned: bool = True
    w_aligned: bool = True
    out_aligned: bool = True
    x_scale_aligned: bool = True  # its columns are contiguous, and start on 16 bytes
    bias: DataType | None = None
    activation: str | None = None


def matrix(
    kernel: Builtins, pointer: Pointer, dtype: DataType, shape: Sequence[Any], strides: Sequence[Any], aligned: bool
) -> GlobalTensor:
    """A view with any strides or, if `aligned`, one that may be moved 16 bytes at a time."""
    if aligned:
        kernel.assume(shape[1] % (16 // dtype.nbytes) == 0)
        kernel.assume(strides[0] % (16 // dtype.nbytes) == 0)
    return kernel.global_view(pointer, dtype=dtype, shape=shape, strides=[strides[0], 1 if aligned else strides[1]])
