"""What every library kernel must be like, and how its results are judged."""

import re

import torch

from warploom.codegen.toolchain import disassemble
from warploom.quant.int4 import Int4Codes, group_count

MATRIX_INSTRUCTIONS = ("HMMA", "QMMA", "HGMMA", "QGMMA", "UTCHMMA", "UTCQMMA", "v_mfma")

# The relative error that rounding a result to its type explains.
ROUNDING = {torch.float16: 3e-4, torch.bfloat16: 2.4e-3, torch.float32: 1e-5}


def assert_sound(built, instruction=None):
    """Its machine code holds the intended matrix instruction (a pattern; by default, any) and spills nothing."""
    listing = disassemble(built.build(), built.target)
    assert re.search(instruction or "|".join(MATRIX_INSTRUCTIONS), listing), f"{built.name} lacks {instruction}"
    assert built.spill_bytes == 0


def assert_matches(out, expected):
    """`expected` is an fp64 product of the same operands."""
    assert out.shape == expected.shape
    error = (out.double() - expected).norm()
    assert error <= ROUNDING[out.dtype] * expected.norm(), f"relative error {error / expected.norm():.2e}"


def whole_int4(n, k, group=128, dtype=torch.float16):
    """A random weight whose scales are powers of two, so that its products with whole numbers are exact."""
    codes, zeros = (torch.randint(16, (n, columns), dtype=torch.uint8) for columns in (k, group_count(k, group)))
    return Int4Codes(codes, (2.0 ** torch.randint(-1, 2, zeros.shape)).to(dtype), zeros, group).pack()
