"""The tilings that Hopper's cost model chooses among: a sample on the simulator, and all on a GPU."""

import random
from functools import partial

import pytest
import torch
from library import whole_int4

import warploom as wl
from warploom.compiler.banks import bank_conflicts
from warploom.ops import fp8, fp8_tilings, hopper, int4, int4_tilings, persistent
from warploom.runtime.arguments import target_of

HALF, E4M3 = torch.float16, torch.float8_e4m3fn
K = 4096 + 128


def integers(*shape):
    """Small whole numbers, whose products sum exactly in any order."""
    return torch.randint(-2, 3, shape).to(torch.get_default_device(), HALF)


def dense(x, n, bias, out, activation, transposed=False):
    w = integers(n, x.shape[1])
    a, b = (operand.T.contiguous().T[None] if transposed else operand[None] for operand in (x, w))
    arguments = a, b, bias, out[None], activation
    menu = hopper.menu(persistent.describe(*arguments))
    return menu, partial(hopper.hopper_product, *arguments, target_of(x.device)), x.float() @ w.float().T


def four_bit(x, n, bias, out, activation, group=128, scale_dtype=HALF):
    w = whole_int4(n, x.shape[1], group, scale_dtype).to(x.device)
    menu = int4_tilings.menu(int4.describe(x, w.words, w.scales, bias, out, activation), target_of(x.device))
    product = partial(int4.int4_product, x, w.words, w.scales, None, bias, out, activation)
    return menu, product, x.float() @ w.dequantize(torch.float32).T


def eight_bit(x, n, bias, out, activation, scales_by_rows=False):
    (m, k), blocks = x.shape, x.shape[1] // 128
    weight = wl.Fp8Weight(integers(n, k).to(E4M3), 2.0 ** integers(wl.cdiv(n, 128), blocks).float())
    x_scale = 2.0 ** (integers(m, blocks) if scales_by_rows else integers(blocks, m).T).float()
    arguments = x.to(E4M3), x_scale, weight.values
    menu = fp8_tilings.menu(fp8.describe(*arguments, bias, out, activation))
    expected = (x * x_scale.repeat_interleave(128, 1)) @ weight.dequantize().T
    return menu, partial(fp8.fp8_product, *arguments, weight.scales, bias, out, activation), expected


# Each asks something else of a kernel's registers or shared memory.
OUTPUTS = {"plain": {}, "epilogue": {"activation": "relu"}, "fp32": {"out_dtype": torch.float32}, "odd": {"n": 133}}
FORMS = {
    **{
        f"{kind.__name__} {name}": (kind, form)
        for kind in (dense, four_bit, eight_bit)
        for name, form in OUTPUTS.items()
    },
    "dense transposed": (dense, {"transposed": True}),
    "four_bit small groups": (four_bit, {"group": 32, "scale_dtype": torch.float32}),
    "eight_bit scales by rows": (eight_bit, {"scales_by_rows": True}),
}


def checker(kind, m, k, n=264, activation=None, out_dtype=HALF, **options):
    torch.manual_seed(0)
    bias, out = integers(n) if activation else None, torch.empty(m, n, dtype=out_dtype)
    menu, product, expected = kind(integers(m, k), n, bias, out, activation, **options)
    expected = ((expected + bias).relu() if activation else expected).to(out_dtype)

    def check(tiling):
        out.fill_(torch.nan)
        product(tiling)
        assert torch.equal(out, expected), tiling

    return menu.ranked(1, m, n, k, 132), check


@pytest.mark.parametrize("form", FORMS)
def test_a_sample_on_a_small_chip(form):
    kind, options = FORMS[form]
    with wl.simulate(sms=4) as simulation:
        tilings, check = checker(kind, 40, 1152, **options)
        for tiling in random.Random(form).sample(tilings, 2):
            check(tiling)
    assert not any(built.spill_bytes for built in simulation.launched)


@pytest.mark.gpu
@pytest.mark.parametrize("share", range(4))
@pytest.mark.parametrize("form", FORMS)
def test_every_tiling(form, share):
    kind, options = FORMS[form]
    with torch.device("cuda"):
        tilings, check = checker(kind, 264, K, **options)
    for tiling in tilings[share::4]:
        check(tiling)


@pytest.mark.parametrize("tokens", [1, 2, 4])
def test_tokens_that_are_repeated_to_fill_a_product_are_stored_once(tokens):
    with wl.simulate(sms=4) as simulation:
        tilings, check = checker(four_bit, 7, 1152)
        check(next(choice for choice in tilings if choice.tiling.tokens == tokens))
    assert all(access.ways == 1 for access in bank_conflicts(simulation.launched[0].kernel) if access.in_loop)


def test_few_rows_take_the_narrow_side_and_many_take_a_large_tile():
    menu = hopper.menu(persistent.Operands(wl.bfloat16, wl.bfloat16))
    decode, square = (menu.ranked(1, m, 8192, 8192, 132)[0] for m in (3, 8192))
    assert decode.swap and decode.tile_y <= 16
    assert square.tile_x * square.tile_y >= 128 * 192


def test_a_wide_piece_of_output_never_costs_a_stage():
    wide, narrow = (fp8_tilings.menu(fp8.Fp8Operands(wl.bfloat16, activation=name)).tilings for name in (None, "relu"))
    assert [t.stages for t in wide] == [t.stages for t in narrow]
    assert any(t.piece > other.piece for t, other in zip(wide, narrow))


def test_k_is_never_divided_into_more_parts_than_it_has_steps():
    menu = hopper.menu(persistent.Operands(wl.bfloat16, wl.bfloat16))
    assert all(t.split_k <= wl.cdiv(200, t.depth) for t in menu.ranked(1, 1, 64, 200, 132))
