"""Each kernel that the library launches, on each target: the intended matrix instruction, no spill, and no bank
conflict in a loop."""

from functools import cache

import pytest
import torch
from library import assert_sound

import warploom as wl
from warploom.compiler.banks import bank_conflicts
from warploom.runtime.modes import precompile
from warploom.targets import MAIN_TARGETS, TARGETS

SIZE = 4096


def half(*shape):
    return torch.empty(shape, dtype=torch.float16)


@cache
def weight(kind):
    return wl.quantize(torch.ones(SIZE, 1024, dtype=torch.float16), kind)


def fp8_linear(m):
    x = torch.empty(m, 1024, dtype=torch.float8_e4m3fn)
    wl.fp8_linear(x, torch.ones(m, 8), x.new_empty(SIZE, 1024), torch.ones(SIZE // 128, 8))


# The call, and the kind of product in it. A "narrow" one has too few rows for the largest instructions.
CALLS = {
    "dense": (lambda: wl.linear(half(SIZE, SIZE), half(SIZE, SIZE), half(SIZE), activation="gelu"), "16-bit"),
    "dense decode": (lambda: wl.linear(half(16, SIZE), half(SIZE, SIZE)), "16-bit"),
    "transposed": (lambda: wl.matmul(half(SIZE, SIZE).T, half(SIZE, SIZE)), "16-bit"),
    "batched": (lambda: wl.matmul(half(512, 64, 64), half(512, 64, 64)), "16-bit"),
    "unaligned": (lambda: wl.linear(half(1000, 1001), half(1003, 1001)), "16-bit"),
    "int4": (lambda: wl.linear(half(SIZE, 1024), weight("int4")), "decoded"),
    "int4 decode": (lambda: wl.linear(half(1, 1024), weight("int4")), "narrow"),
    "fp8": (lambda: fp8_linear(SIZE), "8-bit"),
    "fp8 decode": (lambda: wl.linear(half(1, 1024), weight("fp8")), "narrow"),
}

# Patterns, by kind of product.
AMPERE = {"16-bit": r"\bHMMA", "decoded": r"\bHMMA", "8-bit": r"\bHMMA", "narrow": r"\bHMMA"}
ADA = AMPERE | {"8-bit": r"\bQMMA", "narrow": r"\b[HQ]MMA"}
BLACKWELL = AMPERE | {"16-bit": "UTCHMMA", "decoded": "UTCHMMA tmem", "8-bit": "UTCQMMA", "narrow": r"\bHMMA|UTCQMMA"}
CDNA2 = dict.fromkeys(AMPERE, r"v_mfma_f32_16x16x16_?f16")
CDNA3 = CDNA2 | {"8-bit": r"v_mfma_f32_16x16x32_fp8", "narrow": "v_mfma"}
CDNA4 = dict.fromkeys(AMPERE, "v_mfma_f32_16x16x32_f16") | {"8-bit": "v_mfma_f32_16x16x128_f8f6f4"}
INSTRUCTIONS = {
    "sm_80": AMPERE,
    "sm_86": AMPERE,
    "sm_87": AMPERE,
    "sm_89": ADA,
    "sm_90a": {"16-bit": "HGMMA", "decoded": "HGMMA", "8-bit": "QGMMA", "narrow": r"\b(H|HG|QG)MMA"},
    "sm_100a": BLACKWELL,
    "sm_103a": BLACKWELL,
    "sm_110a": BLACKWELL,
    "sm_120": ADA,
    "sm_121": ADA,
    "gfx90a": CDNA2,
    "gfx942": CDNA3,
    "gfx950": CDNA4,
}
CASES = [(t, call) for t in TARGETS for call in (CALLS if t in MAIN_TARGETS else ("dense", "int4 decode", "fp8"))]


def kernels(target, call):
    with wl.simulate(target), precompile() as launched:
        CALLS[call][0]()
    return list(launched)


@pytest.mark.parametrize(("target", "call"), CASES)
def test_the_intended_instruction_and_no_spill(target, call):
    *helpers, product = kernels(target, call)
    assert_sound(product, INSTRUCTIONS[target][CALLS[call][1]])
    assert not any(helper.spill_bytes for helper in helpers)


@pytest.mark.parametrize(("target", "call"), CASES)
def test_no_bank_conflicts_in_a_loop(target, call):
    accesses = [access for built in kernels(target, call) for access in bank_conflicts(built.kernel)]
    assert not {(str(access.statement.span), access.ways) for access in accesses if access.in_loop and access.ways > 1}
