"""The attention and norm examples, against torch in fp64, on ragged sizes."""

import math
import re
import runpy
from functools import cache
from pathlib import Path

import pytest
import torch
from library import assert_sound
from machines import GPU, on
from torch.nn.functional import rms_norm, scaled_dot_product_attention

import warploom as wl
from warploom.codegen.toolchain import disassemble
from warploom.targets import MAIN_TARGETS

EXAMPLES = Path(__file__).parents[1] / "examples"
pytestmark = pytest.mark.filterwarnings("error:.*stay in registers")
PRODUCTS = {"sm_80": r"\bHMMA", "sm_90a": "HGMMA", "sm_100a": "UTCHMMA", "gfx942": "v_mfma"}
PREFILLS = [*(("flash_attention", target) for target in MAIN_TARGETS), ("hopper_attention", "sm_90a")]
everywhere = pytest.mark.parametrize(
    ("file", "machine"),
    [*PREFILLS, *(pytest.param(file, "gpu", marks=GPU.marks) for file in ("flash_attention", "hopper_attention"))],
    indirect=["machine"],
)


@cache
def example(file):
    return runpy.run_path(str(EXAMPLES / f"{file}.py"))


@cache
def attention(file, head_size, causal):
    return example(file)["Attention"](head_size, causal)


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def run(machine, kernel, *tensors):
    """On two simulated multiprocessors, so that a persistent block has several jobs."""
    with wl.simulate(machine.target, sms=2):
        return kernel(*tensors)


def device(machine):
    return "cuda" if machine.name == "gpu" else "cpu"


def assert_rows_match(out, expected):
    """Row by row, since one wrong row of many would hide in a norm. The weights and the result are each rounded."""
    error = (out.to(expected) - expected).norm(dim=-1)
    assert (error <= torch.finfo(out.dtype).eps * expected.norm(dim=-1)).all()


def check_attention(machine, file, q, k, v, causal):
    if file == "hopper_attention" and not machine.target.has("wgmma"):
        pytest.skip("needs Hopper")
    q, k, v = (x.to(device(machine)) for x in (q, k, v))
    out = torch.full_like(q, math.nan)
    run(machine, attention(file, q.shape[3], causal), q, k, v, out)
    expected = scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=causal, enable_gqa=True)
    assert_rows_match(out, expected)


@everywhere
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(270, 270), (1, 1), (130, 65), (20, 256)])
def test_any_lengths(machine, file, causal, queries, keys):
    check_attention(machine, file, 3 * normal(1, 1, queries, 128), *normal(2, 1, 1, keys, 128), causal)


@everywhere
def test_shared_heads_in_a_batch_of_views(machine, file):
    q, k, v = normal(2, 70, 8, 64, dtype=torch.float16).transpose(1, 2).split([4, 2, 2], dim=1)
    check_attention(machine, file, q, k, v, causal=True)


@everywhere
def test_scores_beyond_the_range_of_exp(machine, file):
    q, (k, v) = normal(1, 1, 16, 128).abs() * 8, normal(2, 1, 1, 200, 128)
    check_attention(machine, file, q * (torch.arange(16) % 2 * 2 - 1)[:, None], k + 4, v, causal=False)


@on(GPU)
@pytest.mark.parametrize("file", ["flash_attention", "hopper_attention"])
@pytest.mark.parametrize("causal", [False, True])
def test_more_tiles_than_multiprocessors(machine, file, causal):
    check_attention(machine, file, normal(3, 16, 1100, 128), *normal(2, 3, 4, 1100, 128), causal)


@pytest.mark.parametrize("file", ["flash_attention", "hopper_attention"])
def test_values_must_match_their_keys(file):
    q, k, v = (normal(1, 1, length, 128) for length in (8, 8, 7))
    with wl.simulate("sm_90a"), pytest.raises(ValueError, match=r"k\.shape == v\.shape"):
        attention(file, 128, False)(q, k, v, q)


@pytest.mark.parametrize(("file", "target"), PREFILLS)
@pytest.mark.parametrize("causal", [False, True])
def test_each_target_gets_its_own_product(file, target, causal):
    built = attention(file, 128, causal).compile(*normal(4, 1, 1, 8, 128), target=target)
    assert_sound(built, PRODUCTS[target])
    assert target == "sm_80" or not re.search(PRODUCTS["sm_80"], disassemble(built.build(), built.target))
    assert not built.build().notices and not built.kernel.conversions


def test_the_portable_attention_is_short_and_names_no_vendor_instruction():
    text = (EXAMPLES / "flash_attention.py").read_text()
    assert len(text.splitlines()) <= 80
    assert not re.search(r"mma|tma\b|tcgen|mbarrier|copy_async|self\.target", text)


def check_decoding(machine, table, lengths, group, page_size, parts):
    """The cache has five pages, laid out with tokens before heads, and NaN in every slot that no sequence uses."""
    q, caches = 2 * normal(len(lengths), 2 * group, 64), normal(2, 5, page_size, 2, 64)
    used, expected = torch.zeros(5, page_size, dtype=torch.bool), torch.zeros(q.shape, dtype=torch.float64)
    for sequence, (pages, length) in enumerate(zip(table, lengths)):
        places = [(page, slot) for page in pages for slot in range(page_size)][: max(0, length)]
        tokens = torch.zeros(2, 2, len(places), 64, dtype=torch.float64)
        for token, (page, slot) in enumerate(places):
            if 0 <= page < 5:
                tokens[:, :, token], used[page, slot] = caches[:, page, slot], True
        if places:
            expected[sequence] = scaled_dot_product_attention(q[sequence].view(2, group, 64).double(), *tokens).view(
                -1, 64
            )
    caches[:, ~used] = math.nan
    tensors = q, *caches.transpose(2, 3), *(torch.tensor(x, dtype=torch.int32) for x in (table, lengths))
    kernel = example("paged_attention")["PagedAttention"](64, group, page_size, parts)
    assert_rows_match(run(machine, kernel, *(x.to(device(machine)) for x in tensors)), expected)


@pytest.mark.parametrize(("group", "page_size", "parts"), [(7, 16, 1), (1, 48, 3), (20, 5, 2)])
def test_decoding_over_pages(machine, group, page_size, parts):
    table = [[3, 0, 4], [1, -1, -1], [3, 2, -1]]
    check_decoding(machine, table, [2 * page_size + 3, 1, 2 * page_size], group, page_size, parts)


def test_bad_pages_read_as_zeros_and_bad_lengths_are_cut(machine):
    table = [[0, 5, -1], [2**31 - 1, 1, -(2**31)], [2, 3, 4], [0, 1, 2], [0, 1, 2]]
    check_decoding(machine, table, [40, 48, 2**31 - 1, 0, -(2**31)], group=4, page_size=16, parts=2)


@pytest.mark.parametrize("width", [896, 2880, 4096, 77])
def test_the_norm_and_its_residual(machine, width):
    (x, residual), weight = normal(2, 3, width), normal(width)
    total = x.double() + residual
    out = machine.result(example("rms_norm")["RmsNorm"](width), x, residual, weight, shape=x.shape, dtype=x.dtype)
    assert torch.equal(residual, total.bfloat16())
    torch.testing.assert_close(out.double(), rms_norm(total, [width], weight.double(), 1e-6), rtol=4e-3, atol=0)


@pytest.mark.parametrize("width", [896, 2880, 4096])
def test_the_norm_moves_16_bytes_at_a_time(width):
    x, residual, out = normal(3, 2, width)
    built = example("rms_norm")["RmsNorm"](width).compile(x, residual, normal(width), out, target="sm_90a")
    accesses = re.findall(r"\b(?:LDG|STG)\S*", disassemble(built.build(), built.target))
    assert accesses and all(".128" in access for access in accesses)


@pytest.mark.parametrize(
    ("file", "target"),
    [*PREFILLS, *((file, target) for file in ("paged_attention", "rms_norm") for target in MAIN_TARGETS)],
)
def test_each_example_checks_itself_and_builds(file, target):
    with wl.simulate(target) as simulation:
        example(file)["main"]("cpu")
    assert [built.spill_bytes for built in simulation.launched] in ([0], [0, 0])
