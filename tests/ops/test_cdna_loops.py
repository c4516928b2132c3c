"""On gfx942, large products keep their loads in flight, and spend little on anything but MFMA."""

import pytest
from cdna_loops import PRODUCTS, main_loop, product_kernel

# The most vector instructions for each MFMA, where that is not 4.
LIMITS = {"fp16": 0.5, "bf16": 0.5, "int8_rowwise": 0.5, "flatmm": 2.5, "int4-fp16": 1.5}

LISTING = """
; %bb.0:
\tv_mov_b32 v0, 0
.LBB0_1:  ;   in Loop: Header=BB0_2 Depth=1
\tv_mfma_f32_16x16x16_f16 v[0:3], v[4:5], v[6:7], v[0:3]
\ts_waitcnt vmcnt({left})
\tv_mfma_f32_16x16x16_f16 v[0:3], v[4:5], v[6:7], v[0:3]
.LBB0_2:  ; =>This Inner Loop Header: Depth=1
\tv_add_u32 v8, 16, v8
; %bb.3:  ;   in Loop: Header=BB0_2 Depth=1
\tbuffer_load_dword v9, v8, s[0:3], 0 offen
\ts_branch .LBB0_1
.LBB0_4:
\tv_mov_b32 v0, 0
"""


@pytest.mark.parametrize(("left", "covered"), [(0, 1), (1, 2)])
def test_a_loop_is_read_from_its_header_on(left, covered):
    loop = main_loop(LISTING.format(left=left))
    assert (loop.products, loop.vector, loop.covered) == (2, 1, covered)


@pytest.mark.parametrize("name", PRODUCTS)
def test_the_default_plan_for_4096_rows(name):
    built = product_kernel(name, "gfx942")
    loop = main_loop(built.build().listing)
    assert loop.covered == loop.products >= 64 and built.spill_bytes == 0
    assert loop.vector <= LIMITS.get(name, 4) * loop.products
