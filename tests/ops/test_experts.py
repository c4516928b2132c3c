"""Grouped products and mixtures of experts."""

import pytest
import torch
import torch.nn.functional as F
from guards import Bands, aligned_rows, guarded
from library import whole_int4

import warploom as wl
from warploom.cli.mixtures import Mixture, by_torch, by_warploom
from warploom.gemm.routing import SortSlots, Table
from warploom.ops.api import _described
from warploom.ops.experts import MOE
from warploom.targets import MAIN_TARGETS

HALF, E4M3 = torch.float16, torch.float8_e4m3fn
KINDS = ["dense", "int4", "fp8"]
GPU = pytest.param("cuda", marks=pytest.mark.gpu)
on_all = pytest.mark.parametrize(
    "device", [*MAIN_TARGETS, GPU, pytest.param("cuda as sm_80", marks=pytest.mark.gpu)], indirect=True
)
on_hopper = pytest.mark.parametrize("device", ["sm_90a", GPU], indirect=True)


def integers(*shape):
    return torch.randint(-2, 3, shape).to(HALF)


def whole(kind, experts, n, k):
    """Weights whose products with whole numbers are exact."""
    if kind == "dense":
        return integers(experts, n, k)
    if kind == "int4":
        return wl.StackedWeight([whole_int4(n, k) for _ in range(experts)])
    blocks = wl.cdiv(n, 128), wl.cdiv(k, 128)
    return wl.StackedWeight(
        [wl.Fp8Weight(integers(n, k).to(E4M3), 2.0 ** integers(*blocks).float()) for _ in range(experts)]
    )


def exact(weights):
    return weights.double() if isinstance(weights, torch.Tensor) else weights.dequantize(torch.float32).double()


def tokens(m, k):
    x = integers(m, k)
    x[:, ::128] = 448  # so that each block's FP8 scale is 1, and quantising is exact
    return x


def by_group(x, weights, ends, bias=None, rest=0.0):
    out = torch.full((len(x), weights.shape[1]), rest, dtype=torch.float64)
    for group, (w, start, end) in enumerate(zip(exact(weights), [0, *ends], ends)):
        out[start:end] = x[start:end].double() @ w.T + (0 if bias is None else bias[group])
    return out.float()


def offsets(ends, device):
    return torch.tensor(ends, dtype=torch.int32, device=device)


def same(out, expected):
    torch.testing.assert_close(out.cpu(), expected, rtol=0, atol=0, equal_nan=True)


@on_all
@pytest.mark.parametrize("kind", KINDS)
def test_groups_may_be_empty_or_ragged_and_the_rest_of_out_is_left_alone(device, kind):
    x, weights, bias, ends = tokens(70, 256), whole(kind, 5, 72, 256), integers(5, 72), [0, 3, 3, 61, 66]
    x[66:] = torch.nan
    out = aligned_rows(70, 72, dtype=torch.float32, device=device)
    arguments = x.to(device), weights.to(device), offsets(ends, device), bias.to(device)
    same(
        guarded(wl.grouped_linear, *arguments, activation="relu", out=out),
        by_group(x, weights, ends, bias, torch.nan).relu(),
    )


@on_hopper
@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ([0, 0, 0], [0, 0, 0]),
        ([0, 40, 40], [0, 40, 40]),
        ([5, 2**31 - 1, 50], [5, 40, 40]),
        ([20, 7, 30], [20, 20, 20]),
        ([-(2**31), 7, 30], [0, 0, 0]),
    ],
)
def test_any_offsets_are_harmless_and_rows_in_no_group_are_zero(device, given, meant):
    x, weights, bands = tokens(40, 128), whole("dense", 3, 24, 128), Bands()
    arguments = (bands.around(part.to(device)) for part in (x, weights, offsets(given, device)))
    same(wl.grouped_linear(*arguments, out_dtype=torch.float32), by_group(x, weights, meant))
    bands.check(None)


@on_hopper
@pytest.mark.parametrize("form", ["x by columns", "weights by columns", "unaligned", "one group", "no k"])
def test_grouped_operands_of_other_forms(device, form):
    k, ends = {"unaligned": 75, "no k": 0}.get(form, 128), [37] if form == "one group" else [3, 37]
    x, weights = integers(40, k).to(device), integers(len(ends), 64, k).to(device)
    x = x.T.contiguous().T if form == "x by columns" else x
    weights = weights.mT.contiguous().mT if form == "weights by columns" else weights
    same(wl.grouped_linear(x, weights, offsets(ends, device)), by_group(x.cpu(), weights.cpu(), ends).half())


def gpt_oss(gate, up):
    gate = gate.clamp(max=7)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)


def in_fp8(x):
    """Rounded as an FP8 product rounds its input."""
    blocks = x.split(128, -1)
    scales = [block.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448 for block in blocks]
    return torch.cat([(block / scale).to(E4M3).double() * scale for block, scale in zip(blocks, scales)], -1)


def reference(x, gate_up, down, ids, weights, gate=lambda gate, up: F.silu(gate) * up, biases=None):
    out = torch.zeros(x.shape, dtype=torch.float64)
    taken = in_fp8 if isinstance(gate_up[0], wl.Fp8Weight) else lambda rows: rows
    for expert, (first, second) in enumerate(zip(exact(gate_up), exact(down), strict=True)):
        token, slot = (ids == expert).nonzero().T
        before, after = (0, 0) if biases is None else (bias[expert] for bias in biases)
        rows = taken(gate(*(taken(x[token].double()) @ first.T + before).chunk(2, -1))) @ second.T + after
        out.index_add_(0, token, rows * weights[token, slot, None])
    return out


def block(kind, count, experts=4, k=2, hidden=128, width=128):
    gate_up, down = (
        torch.randn(experts, n, depth).div(depth**0.5).to(HALF) for n, depth in [(2 * width, hidden), (hidden, width)]
    )
    if kind != "dense":
        gate_up, down = wl.quantize(gate_up, kind), wl.quantize(down, kind)
    weights, ids = torch.rand(count, experts).topk(k)
    return [torch.randn(count, hidden).to(HALF), gate_up, down, ids, weights]


def assert_near(out, expected, kind, note=None):
    """In each token. 16-bit values are rounded up to five times, which may tip an FP8 input to its neighbour."""
    errors, sizes = (out.cpu().double() - expected).norm(dim=-1), expected.norm(dim=-1)
    assert (errors <= (0.06 if kind == "fp8" else 1.2e-3) * sizes).all(), (errors / sizes, note)


def moe(device, *arguments, **options):
    out = aligned_rows(*arguments[0].shape, dtype=HALF, device=device)
    options = {name: value.to(device) if isinstance(value, torch.Tensor) else value for name, value in options.items()}
    return guarded(wl.moe, *(argument.to(device) for argument in arguments), out=out, **options).cpu()


@on_all
@pytest.mark.parametrize("count", [1, 21], ids=["unsorted", "sorted"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_mixture_with_biases_and_a_clamped_gate(device, kind, count):
    arguments, biases = block(kind, count, k=3), [4 * torch.randn(4, 256), torch.randn(4, 128)]
    arguments[3][0, 1] = 2**32 + 1  # no expert's, though its low bits are
    out = moe(device, *arguments, activation="gpt_oss", gate_up_bias=biases[0], down_bias=biases[1])
    assert_near(out, reference(*arguments, gpt_oss, biases), kind)


@on_hopper
def test_a_skipped_slot_is_neither_read_nor_multiplied_by_zero(device):
    x, gate_up, down, _, weights = block("dense", 4)
    ids = torch.tensor([[0, -1], [-1, -1], [2, 0], [-1, 2]], dtype=torch.int32)
    weights[ids < 0] = gate_up[1::2] = down[1::2] = torch.nan
    expected = reference(x, gate_up, down, ids, weights)
    for chosen in slice(None), slice(1), slice(1, 2):
        assert_near(moe(device, x[chosen], gate_up, down, ids[chosen], weights[chosen]), expected[chosen], "dense")
    assert not moe(device, x, gate_up, down, torch.full_like(ids, -1), weights).any()
    assert moe(device, x[:0], gate_up, down, ids[:0], weights[:0]).shape == (0, 128)


@on_hopper
@pytest.mark.parametrize("kind", KINDS)
def test_a_nan_stays_in_its_token_and_a_token_may_repeat_an_expert(device, kind):
    arguments = block(kind, 9, hidden=200, width=76)
    arguments[0][4, 7], arguments[3][2] = torch.nan, 1
    out, others = moe(device, *arguments), torch.arange(9) != 4
    assert out[4].isnan().all()
    assert_near(out[others], reference(*arguments)[others], kind)


def check_plans(kind, device, count, pick):
    """Each product's plans, in turn, beside the other's favourite. A tiling that has gathered and gated in the first
    product is not built again for the second, which asks less of it."""
    torch.manual_seed(0)
    hidden = 512 if device == "cpu" else 1024  # enough for the deepest steps of a divided K
    x, gate_up, down, ids, weights = arguments = block(kind, count, experts=3, hidden=hidden, width=256)
    (first_kind, first), (second_kind, second) = (_described(w.to(device), stacked=True) for w in (gate_up, down))
    tensors = *(part.to(device) for part in (x, ids, weights)), *first, None, *second, None, None
    chain, rows, given = MOE.prepare(tensors, (first_kind, second_kind, "silu", None))
    expected, trials = reference(*arguments), {}
    for way in chain.ways[:1] if count == 1 else chain.ways[1:]:
        favourites = [layer.choice(rows) for layer in way.layers]
        for at, layer in enumerate(way.layers):
            for plan in layer.ranked(rows):
                key = plan.loop, plan.tiling._replace(stages=0, piece=0), layer.problem.out_scales is None
                trials.setdefault(key, (plan, (way, (*favourites[:at], plan, *favourites[at + 1 :]))))
    for plan, choice in pick(list(trials.values())):
        given[-1].fill_(torch.nan)
        chain.program(choice).run(rows, given)
        assert_near(given[-1], expected, kind, plan)


@pytest.mark.parametrize("kind", KINDS)
def test_a_plan_of_each_family(kind):
    def one_of_each(trials):
        def family(plan, choice):
            quantizes = choice[0].layers[0].problem.out_scales is not None
            return plan.loop, plan.schedule, plan.tiling.splits > 1, plan.tiling.store, quantizes

        return {family(*trial): trial for trial in trials[::-1]}.values()

    with wl.simulate(sms=4) as simulation:
        check_plans(kind, "cpu", 3, one_of_each)
    assert not any(built.spill_bytes for built in simulation.launched)


@pytest.mark.gpu
@pytest.mark.parametrize(("count", "share"), [(1, slice(None)), *((500, slice(at, None, 4)) for at in range(4))])
@pytest.mark.parametrize("kind", KINDS)
def test_every_plan(kind, count, share):
    check_plans(kind, "cuda", count, lambda trials: trials[share])


@on_hopper
def test_a_sort_places_every_slot_once_and_lists_every_row(device):
    torch.manual_seed(0)
    ids = (torch.rand(400, 3) ** 3 * 7 - 1).floor().long().T.contiguous().T.to(device)  # skewed, and some -1 and 5
    sources, places, *tables = (
        torch.full(shape, -7, dtype=torch.int32, device=device) for shape in [(1200,), (400, 3), (1201, 4), (1201, 4)]
    )
    for _ in range(2):  # the second finds the tallies as the first left them
        SortSlots(3, 5)(ids, sources, places, Table(tables[0], 8), Table(tables[1], 128))
    chosen = (ids >= 0) & (ids < 5)
    rows, order = places[chosen].sort()
    assert rows.tolist() == list(range(len(rows))) and (ids[chosen][order].diff() >= 0).all()
    assert torch.equal(sources[rows], chosen.nonzero()[order, 0].int())
    ends = ids[chosen].bincount().cumsum(0).tolist()
    for table, height in zip(tables, (8, 128), strict=True):
        entries = table[1 : 1 + table[0, 0]].tolist()
        found = [(group, top + (at - first) * height, end) for at, (group, first, top, end) in enumerate(entries)]
        wanted = [(e, row, end) for e, end in enumerate(ends) for row in range([0, *ends][e], end, height)]
        assert sorted(found) == wanted


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 300])
def test_a_mixture_is_no_less_accurate_than_torchs(tokens):
    mixture = Mixture((16, 8, 2, tokens, 256, 512), "cuda")
    ours, torchs = ((make(mixture)().float() - mixture.expected).norm() for make in (by_warploom, by_torch))
    assert ours <= torchs


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_one_graph_serves_any_routing_and_repeats_bit_for_bit(kind):
    arguments = [part.to("cuda") for part in block(kind, 3000, experts=40, k=4)]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = wl.moe(*arguments)
    for experts in 40, 1:
        arguments[3].random_(experts)
        graph.replay()
        assert torch.equal(out, wl.moe(*arguments))
        assert_near(out, reference(*(part.to("cpu") for part in arguments)), kind)


@pytest.mark.parametrize(
    ("at", "change", "says"),
    [
        (0, lambda x: x[:, :64], "`gate_up`"),
        (1, lambda w: w[0], r"`gate_up` must have shape \[E, N, K\]"),
        (1, lambda w: w[:, 1:], "as many up rows as gate rows"),
        (1, lambda w: wl.quantize(w[0], "fp8"), r"must have shape \[E, N, K\]"),
        (2, lambda w: w[:3], r"`down` must have shape \[4, 128, 128\]"),
        (2, lambda w: w[..., :64], "the result of `gate_up`"),
        (2, torch.Tensor.bfloat16, "`down` must be torch.float16"),
        (3, lambda ids: ids[1:], "each token needs one or more ids"),
        (3, torch.Tensor.float, "`expert_ids` must be torch.int32 or torch.int64"),
        (4, lambda weights: weights[:, :1], "`expert_weights` must have shape"),
    ],
)
def test_arguments_that_disagree_launch_nothing(at, change, says):
    arguments = block("dense", 3)
    arguments[at] = change(arguments[at])
    with wl.simulate() as simulation, pytest.raises(wl.Error, match=says):
        wl.moe(*arguments)
    assert not simulation.launched


@pytest.mark.parametrize("kind", ["int4", "fp8"])
def test_a_stack_holds_what_each_expert_would_alone(kind):
    dense = torch.randn(3, 40, 200).to(HALF)
    stack, alone = wl.quantize(dense, kind), [wl.quantize(expert, kind) for expert in dense]
    assert stack.shape == (3, 40, 200) and stack.nbytes == 3 * alone[0].nbytes
    assert torch.equal(stack.to("cpu").dequantize(), torch.stack([expert.dequantize() for expert in alone]))
    with pytest.raises(wl.Error, match="expert 1"):
        wl.StackedWeight([alone[0], wl.quantize(dense[0, :8], kind)])
