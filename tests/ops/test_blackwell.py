"""The Blackwell kernel's tilings, and the model that chooses among them."""

import pytest
import torch
from library import assert_sound

import warploom as wl
from warploom.compiler.banks import bank_conflicts
from warploom.kernels.dense_common import Operands
from warploom.ops.blackwell import blackwell_product, ranked, tilings
from warploom.ops.persistent import describe

# Keywords of `problem`. Each asks something else of the kernel's descriptors or of its way out.
FORMS = {
    "plain": {},
    "epilogue": {"activation": "relu"},
    "transposed": {"transposed": True},
    "fp32": {"out_dtype": torch.float32},
    "odd output": {"n": 133},
}


def problem(m=264, n=136, k=264, activation=None, transposed=False, out_dtype=torch.float16):
    """Small whole numbers, whose products sum exactly in any order."""
    generator = torch.Generator().manual_seed(0)
    a, b, bias = (torch.randint(-2, 3, shape, generator=generator).half() for shape in [(m, k), (n, k), [n]])
    a, b = (x.T.contiguous().T if transposed else x for x in (a, b))
    expected = a.float() @ b.float().T
    expected = (expected + bias).relu() if activation else expected
    out = torch.empty_like(expected, dtype=out_dtype)
    return (a[None], b[None], bias if activation else None, out[None], activation), expected.to(out_dtype)


def check(arguments, expected, tiling):
    out = arguments[3].fill_(torch.nan)
    with wl.simulate("sm_100a", sms=2) as simulation:
        blackwell_product(*arguments, simulation.target, tiling)
    assert torch.equal(out[0], expected), tiling
    return simulation.launched[0]


@pytest.mark.parametrize("form", FORMS)
def test_the_tilings_are_shared_out_among_the_forms(form):
    arguments, expected = problem(**FORMS[form])
    for tiling in tilings(describe(*arguments))[list(FORMS).index(form) :: len(FORMS)]:
        built = check(arguments, expected, tiling)
        assert_sound(built, "UTCHMMA")
        assert {access.ways for access in bank_conflicts(built.kernel)} == {1}, tiling


def test_a_pair_of_blocks_goes_round_both_rings():
    arguments, expected = problem(m=520, n=136, k=136)
    check(arguments, expected, next(t for t in tilings(describe(*arguments)) if t.peers == 2))


def test_few_rows_take_the_narrow_side_and_many_take_the_largest_tile():
    operands = Operands(wl.bfloat16, wl.bfloat16)
    decode, square = (ranked(operands, 1, m, 4096, 8192, 148)[0] for m in (3, 8192))
    assert (decode.swap, decode.tile_y, decode.split_k) == (True, 16, 4)
    assert (square.tile_y, square.peers) == (256, 2)


def test_k_is_never_divided_into_empty_parts():
    assert {t.split_k for t in ranked(Operands(wl.float16, wl.float16), 1, 1, 64, 130, 148)} == {1, 2}
