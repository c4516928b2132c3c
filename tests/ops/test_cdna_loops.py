"""On AMD, large products keep their loads in flight, and spend little on anything but MFMA."""

import guards
import pytest
import torch
from cdna_loops import PRODUCTS, main_loop, product_kernel
from library import assert_matches, assert_sound, whole_int4
from workloads import first_layer, gated, grouped, residual, run_plan

import warploom as wl
from warploom.cli.selftest.cases import Case, Trial
from warploom.compiler.banks import bank_conflicts
from warploom.gemm.loops.direct import Direct, Stripwise
from warploom.pipeline import StreamK, Tiles

# The most vector instructions for each MFMA, where that is not 4.
LIMITS = {"fp16": 0.5, "bf16": 0.5, "int8_rowwise": 0.5, "flatmm": 2, "int4-fp16": 1.5}
# Where it is not 3. An FP8 product there gives each lane four sums of a whole block, and adding those alone takes 4.
GFX950_LIMITS = {"fp16": 0.5, "bf16": 0.5, "int8_rowwise": 1, "fp8": 6.5, "fp8_rowwise": 5.5, "flatmm": 8}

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


@pytest.mark.parametrize("name", PRODUCTS)
def test_gfx950_loads_straight_into_lds_and_never_drains(name):
    built = product_kernel(name, "gfx950")
    loop = main_loop(built.build().listing)
    assert loop.covered == loop.products and built.spill_bytes == 0
    assert loop.vector <= GFX950_LIMITS.get(name, 3) * loop.products
    assert "v_pk_fma_f32" not in built.build().listing  # one form of it is reported to give wrong sums there
    if name != "flatmm":  # whose weights go to registers
        loads = [line for line in loop.instructions if "_load" in line and not line.startswith("s_")]
        assert loads and all(line.endswith("lds") for line in loads) and "s_waitcnt vmcnt(0)" not in loop.instructions


@pytest.mark.parametrize(
    "wanted", [(Direct, 64, 128, StreamK), (Direct, 128, 256, Tiles), (Stripwise, 256, 256, Tiles)], ids=str
)
def test_packed_weights_by_direct_loads(wanted):
    torch.manual_seed(0)
    x, weight = torch.randint(-2, 3, (wanted[1] + 14, 640)).half(), whole_int4(136, 640, 32)
    with wl.simulate("gfx950", sms=2) as simulation:
        plans = guards.Plans.of_linear(x, weight, guards.aligned_rows(len(x), 136, dtype=torch.float32, device="cpu"))
        plan = next(p for p in plans.ranked if (p.loop, *p.tiling[:2], p.schedule) == wanted)
        assert torch.equal(plans.run(plan), x.float() @ weight.dequantize(torch.float32).T)
    assert {access.ways for access in bank_conflicts(simulation.launched[-1].kernel) if access.in_loop} == {1}


@pytest.mark.parametrize(("product", "kind"), [(residual, "int8"), (gated, "nvfp4"), (grouped, "fp8_weight_only")])
def test_the_tallest_tile_agrees_with_a_small_one_and_spills_on_no_way_out(product, kind):
    problem = kind, 270, 144, 384
    with wl.simulate("gfx950", sms=2) as simulation:
        offered = first_layer(product(*problem).layer).plans
        small, tall = (next(plan for plan in offered if plan.tiling.m == tokens) for tokens in (64, 256))
        expected, out = (run_plan(plan, product, *problem) for plan in (small, tall))
    assert_matches(out, expected.double())
    assert_sound(simulation.launched[-1])


@pytest.mark.parametrize("product", ["gated_linear", "grouped_linear", "moe"])
@pytest.mark.parametrize("format", ["bf16", "int4"])
def test_gates_and_experts_on_gfx950(product, format):
    with wl.simulate("gfx950", sms=2):
        assert Trial(Case(product, format, (40, 128, 256)), "cpu").verify() < 4e-3
