"""The plans that the cost model chooses among: a sample on the simulator, and all on a GPU."""

import random

import pytest
import torch
from guards import Plans, aligned_rows
from library import assert_sound, whole_int4

import warploom as wl
from warploom.compiler.banks import bank_conflicts
from warploom.gemm.plans import rounded, row_counts
from warploom.ops.api import prepare_linear
from warploom.ops.products import FP8_LINEAR

HALF, E4M3 = torch.float16, torch.float8_e4m3fn


def integers(*shape):
    """Small whole numbers, whose products sum exactly in any order."""
    return torch.randint(-2, 3, shape).to(torch.get_default_device(), HALF)


def dense(x, n, out, bias, activation, transposed=False):
    x, w = (operand.T.contiguous().T if transposed else operand for operand in (x, integers(n, x.shape[1])))
    return Plans.of_linear(x, w, out, bias, activation), x.float() @ w.float().T


def four_bit(x, n, out, bias, activation, group=128, scale_dtype=HALF):
    w = whole_int4(n, x.shape[1], group, scale_dtype).to(x.device)
    return Plans.of_linear(x, w, out, bias, activation), x.float() @ w.dequantize(torch.float32).T


def eight_bit(x, n, out, bias, activation, scales_by_rows=False):
    (m, k), blocks = x.shape, x.shape[1] // 128
    w = wl.Fp8Weight(integers(n, k).to(E4M3), 2.0 ** integers(wl.cdiv(n, 128), blocks).float())
    if activation:
        x[:, ::128] = 448  # so that each block's scale is 1, and quantising is exact
        return Plans.of_linear(x, w, out, bias, activation), x.float() @ w.dequantize().T
    x_scale = 2.0 ** (integers(m, blocks) if scales_by_rows else integers(blocks, m).T).float()
    expected = (x * x_scale.repeat_interleave(128, 1)) @ w.dequantize().T
    return Plans(FP8_LINEAR, (x.to(E4M3), x_scale, w.values, w.scales), (None,), out), expected


# Each asks something else of a kernel's registers or shared memory.
OUTPUTS = {
    "plain": {},
    "epilogue": {"activation": "relu"},
    "fp32": {"out_dtype": torch.float32},
    "ragged": {"n": 133},
    "unaligned": {"n": 133, "tight": True},
}
FORMS = {
    **{f"{kind.__name__} {name}": (kind, OUTPUTS[name]) for kind in (dense, four_bit, eight_bit) for name in OUTPUTS},
    "dense transposed": (dense, {"transposed": True}),
    "four_bit small groups": (four_bit, {"group": 32, "scale_dtype": torch.float32}),
    "eight_bit scales by rows": (eight_bit, {"scales_by_rows": True}),
}


def checker(kind, m, k, n=264, activation=None, out_dtype=HALF, tight=False, **options):
    torch.manual_seed(0)
    x, bias = integers(m, k), integers(n) if activation else None
    out = aligned_rows(m, n, dtype=out_dtype, device=x.device)
    plans, expected = kind(x, n, out.contiguous() if tight else out, bias, activation, **options)
    expected = ((expected + bias).relu() if activation else expected).to(out_dtype)

    def check(plan):
        assert torch.equal(plans.run(plan), expected), plan

    return plans.ranked, check


@pytest.mark.parametrize("form", FORMS)
def test_a_sample_on_a_small_hopper(form):
    kind, options = FORMS[form]
    with wl.simulate(sms=4) as simulation:
        plans, check = checker(kind, 40, 1152, **options)
        for plan in random.Random(form).sample(plans, 2):
            check(plan)
    assert not any(built.spill_bytes for built in simulation.launched)


@pytest.mark.gpu
@pytest.mark.parametrize("share", range(6))
@pytest.mark.parametrize("form", FORMS)
def test_every_plan(form, share):
    kind, options = FORMS[form]
    with torch.device("cuda"):
        plans, check = checker(kind, 264, 4096 + 128, **options)
    for plan in plans[share::6]:
        check(plan)


@pytest.mark.parametrize(
    "device", [pytest.param(f"cuda as {n}", marks=pytest.mark.gpu) for n in ("sm_80", "sm_89", "sm_120")], indirect=True
)
@pytest.mark.parametrize("form", [form for form in FORMS if "ragged" in form or "epilogue" in form])
def test_every_plan_of_other_targets(device, form):
    kind, options = FORMS[form]
    with torch.device("cuda"):
        plans, check = checker(kind, 264, 1024 + 128, **options)
    for plan in plans:
        if plan.loop.__name__ != "Streaming":  # which is Hopper's too
            check(plan)


DENSE_FORMS = [form for form in FORMS if form.startswith("dense")]


@pytest.mark.parametrize("form", DENSE_FORMS)
def test_blackwells_plans_are_shared_out_among_the_forms(form):
    with wl.simulate("sm_100a", sms=2) as simulation:
        plans, check = checker(dense, 264, 264, **{"n": 136} | FORMS[form][1])
        for plan in sorted(plans, key=repr)[DENSE_FORMS.index(form) :: len(DENSE_FORMS)]:
            check(plan)
            assert_sound(simulation.launched[-1], "UTCHMMA.2CTA" if plan.tiling.peers == 2 else "UTCHMMA")
            assert {access.ways for access in bank_conflicts(simulation.launched[-1].kernel)} == {1}, plan


def test_blackwell_pairs_its_blocks_for_large_products_only():
    large, small = (layer("sm_100a", torch.empty(8192, 8192, dtype=HALF)).choice(m).tiling for m in (8192, 100))
    assert (large.peers, small.peers) == (2, 1)


@pytest.mark.parametrize("form", DENSE_FORMS)
def test_a_pair_of_blackwell_blocks_goes_round_both_rings(form):
    with wl.simulate("sm_100a", sms=2):
        plans, check = checker(dense, 520, 200, **{"n": 136} | FORMS[form][1])
        check(next(plan for plan in plans if plan.tiling.peers == 2))


@pytest.mark.parametrize("tokens", [1, 4])
def test_tokens_that_are_repeated_to_fill_a_product_are_stored_once(tokens):
    with wl.simulate(sms=4) as simulation:
        plans, check = checker(four_bit, 7, 1152)
        check(next(plan for plan in plans if plan.tiling.m == tokens))
    assert all(access.ways == 1 for access in bank_conflicts(simulation.launched[0].kernel) if access.in_loop)


def layer(target, weight, activation=None):
    with wl.simulate(target):
        return prepare_linear(torch.empty(2, weight.shape[1], dtype=HALF), weight, activation=activation).layer


@pytest.mark.parametrize("target", ["sm_90a", "sm_100a"])
def test_few_rows_take_the_narrow_side_and_many_take_a_large_tile(target):
    decode, square = (layer(target, torch.empty(4096, 8192, dtype=HALF)).choice(m).tiling for m in (3, 8192))
    assert decode.swap and decode.m <= 16 and decode.splits > 1
    assert square.m * square.n >= 128 * 192


@pytest.mark.parametrize("target", ["sm_90a", "sm_100a"])
def test_k_is_never_divided_into_more_parts_than_it_has_steps(target):
    tilings = [plan.tiling for plan in layer(target, torch.empty(64, 264, dtype=HALF)).ranked(1)]
    assert any(t.splits > 1 for t in tilings) and all(t.splits <= wl.cdiv(264, t.k) for t in tilings)


def test_a_wide_piece_of_output_never_costs_a_stage():
    weight = wl.quantize(torch.ones(128, 128), "fp8")
    wide, narrow = ([plan.tiling for plan in layer("sm_90a", weight, name).plans] for name in (None, "relu"))
    assert [t.stages for t in wide] == [t.stages for t in narrow]
    assert any(t.piece > other.piece for t, other in zip(wide, narrow))


def test_the_table_of_choices_holds_each_m_and_agrees_with_the_ranking():
    assert all(m <= rounded(m) <= max(m + 7, 1.016 * m) for m in range(1, 20000))
    assert {rounded(m) for m in range(1, 1 + (1 << 14))} == {m for octave in range(15) for m in row_counts(octave)}
    found = layer("sm_90a", torch.empty(2560, 1024, dtype=HALF))
    assert all(found.choice(m) == found.ranked(m)[0] for m in (1, 2, 31, 33, 500, 1025, 5000))


CDNA_FORMS = [form for form in FORMS if not form.startswith("dense") and "fp32" not in form]


@pytest.mark.parametrize("form", CDNA_FORMS)
def test_cdnas_plans_are_shared_out_among_the_forms(form):
    kind, options = FORMS[form]
    sharers = [other for other in CDNA_FORMS if FORMS[other][0] is kind]
    with wl.simulate("gfx942") as simulation:
        plans, check = checker(kind, 136, 640, **{"n": 136} | options)
        for plan in sorted(plans, key=repr)[sharers.index(form) :: len(sharers)]:
            check(plan)
            assert_sound(built := simulation.launched[-1])
            assert {access.ways for access in bank_conflicts(built.kernel) if access.in_loop} == {1}, plan
