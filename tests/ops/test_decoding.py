"""Hopper's loop for packed weights: what decoding costs, and how results leave."""

import pytest
import torch
from mma_loops import loop_of

import warploom as wl
from warploom.gemm.formats.packed import USUAL_INSTRUCTIONS
from warploom.gemm.loops.decoding import Decoding
from warploom.gemm.loops.wgmma import staging_bytes
from warploom.ops.api import prepare_linear
from warploom.runtime.modes import precompile

ARITHMETIC = "LOP3", "SHF", "PRMT", "IMAD", "HADD2", "HMUL2", "HFMA2", "F2FP"
BOOKKEEPING = 12  # such instructions in a step, for addresses, phases and a group's scale


def prepared(kind, dtype=torch.bfloat16):
    weight = wl.quantize(torch.ones(128, 128, dtype=dtype), kind)
    with wl.simulate("sm_90a"):
        return prepare_linear(torch.empty(128, 128, dtype=dtype), weight)


@pytest.mark.parametrize("kind", ["int4", "int8", "int8_weight_only", "fp8_weight_only", "mxfp4", "nvfp4"])
def test_a_format_says_how_many_instructions_decode_it(kind):
    layer, rows, tensors = prepared(kind)
    plan = next(plan for plan in layer.plans if plan.tiling[:2] == (128, 128) and plan.tiling.splits == 1)
    with wl.simulate("sm_90a"), precompile() as launched:
        layer.program(plan).run(rows, tensors)
    loop = loop_of(*launched)
    said = 4 * loop.products * layer.problem.format.instructions  # a product takes four registers of weights
    assert said <= sum(name in ARITHMETIC for name in loop.operations) <= said + BOOKKEEPING


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_cost_models_unit_is_int4(dtype):
    assert prepared("int4", dtype).layer.problem.format.instructions == USUAL_INSTRUCTIONS


@pytest.mark.parametrize("kind", ["int4", "int8"])
def test_the_fullest_plans_fit_in_shared_memory(kind):
    layer, rows, tensors = prepared(kind)

    def fullness(plan):
        t = plan.tiling
        return t.blocks_per_sm * (t.stages * layer.problem.format.stage_bytes(t) + staging_bytes(t, 2))

    for plan in sorted(layer.plans, key=fullness)[-2:]:
        with wl.simulate("sm_90a") as simulation, precompile() as launched:
            layer.program(plan).run(rows, tensors)
        assert all(built.shared_bytes <= simulation.target.shared_bytes for built in launched)


def test_results_leave_in_few_pieces_and_that_leaves_three_stages():
    tilings = [plan.tiling for plan in prepared("int4").layer.plans if plan.loop is Decoding]
    assert all(t.stages >= 3 for t in tilings)
    for t in (t for t in tilings if t.splits == 1):
        assert t.store == "bulk" and wl.cdiv(t.m, t.piece) * t.n // t.warpgroups // 64 <= 4, t
