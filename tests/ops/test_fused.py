"""Gates, residuals and users' epilogues, and the operators that carry those and the experts."""

import pytest
import torch
import torch.nn.functional as F
from guards import Plans, aligned_rows, guarded
from library import whole_int4

import warploom as wl
from warploom.gemm.loops.streaming import Streaming
from warploom.gemm.plans import can_gather
from warploom.ops.api import _described
from warploom.ops.fused import FUSED_LINEAR, RESIDUAL_LINEAR
from warploom.pipeline import StreamK
from warploom.runtime import modes
from warploom.targets import MAIN_TARGETS

HALF = torch.float16
KINDS = ["dense", "int4", "fp8"]
GPU = pytest.param("cuda", marks=pytest.mark.gpu)
on_all = pytest.mark.parametrize("device", [*MAIN_TARGETS, GPU], indirect=True)
on_hopper = pytest.mark.parametrize("device", ["sm_90a", GPU], indirect=True)


def integers(*shape):
    return torch.randint(-2, 3, shape).to(HALF)


def operands(kind, m, n, k=256):
    """`x`, a weight, and their exact product."""
    x, weight = integers(m, k), integers(n, k)
    if kind == "int4":
        weight = whole_int4(n, k)
    elif kind == "fp8":
        x[:, ::128] = 448  # so that each block's scale is 1, and quantising is exact
        weight[:, ::128] = 0
        weight = wl.Fp8Weight(weight.to(torch.float8_e4m3fn), 2.0 ** integers(wl.cdiv(n, 128), k // 128).float())
    return x, weight, x.float() @ (weight.float() if kind == "dense" else weight.dequantize(torch.float32)).T


def doubled(tile):
    return 2 * tile


def run(device, product, width, *arguments, **options):
    out = aligned_rows(*arguments[0].shape[:-1], width, dtype=torch.float32, device=device)
    return guarded(product, *(argument.to(device) for argument in arguments), out=out, **options).cpu()


@on_all
@pytest.mark.parametrize("kind", KINDS)
def test_the_order_is_bias_activation_residual_epilogue(device, kind):
    (x, weight, sums), bias, residual = operands(kind, 19, 76), integers(76), integers(19, 76)

    def linear(x, weight, bias, residual, out):
        return wl.linear(x, weight, bias, activation="relu2", residual=residual, epilogue=doubled, out=out)

    assert torch.equal(run(device, linear, 76, x, weight, bias, residual), 2 * ((sums + bias).relu() ** 2 + residual))


@on_hopper
def test_a_residual_may_have_any_strides_and_serves_each_call(device):
    x, weight, sums = operands("dense", 6, 32)
    x, weight, sums = x.view(2, 3, -1).to(device), weight.to(device), sums.view(2, 3, -1).to(device)
    for residual in *torch.randint(9, (2, 2, 3, 32)).float(), integers(3, 2, 32).transpose(0, 1), integers(32):
        residual = residual.to(device).expand(2, 3, 32)
        assert torch.equal(wl.linear(x, weight, residual=residual), (sums + residual).half())


@on_all
@pytest.mark.parametrize("kind", KINDS)
def test_a_gate(device, kind):
    width = {"dense": 72, "int4": 80, "fp8": 128}[kind]
    (x, weight, sums), bias = operands(kind, 19, 2 * width), integers(2 * width)
    gate, up = (sums + bias).chunk(2, -1)
    out = run(device, wl.gated_linear, width, x, weight, bias, activation="relu", epilogue=doubled)
    assert torch.equal(out, 2 * gate.relu() * up)


@pytest.mark.parametrize("kind", ["int4", "int8", "mxfp4", "nvfp4", "fp8", "fp8_rowwise", "int8_rowwise", None])
def test_hopper_and_ampere_need_no_second_kernel_for_a_gate(kind):
    x, weight = integers(2, 256), integers(256, 256)
    name, parts = _described(wl.quantize(weight, kind) if kind else weight)
    for target in "sm_80", "sm_90a":
        with wl.simulate(target):
            assert not FUSED_LINEAR.prepare((x, *parts, None, None), (name, "silu", True, None, None)).layer.after


def test_each_block_of_a_blackwell_pair_loads_half_of_a_gates_weights():
    x, weight, sums = operands("dense", 500, 464, 512)
    with wl.simulate("sm_100a", sms=2) as simulation:
        out = wl.gated_linear(x, weight, activation="relu", out_dtype=torch.float32)
    gate, up = sums.chunk(2, -1)
    assert simulation.launched[0].kernel.cta_group == 2 and torch.equal(out, gate.relu() * up)


@on_hopper
@pytest.mark.parametrize(("activation", "width"), [("silu", 24), ("gelu_tanh", 21)])
def test_smooth_gates(device, activation, width):
    x, weight, sums = operands("dense", 9, 2 * width)
    gate, up = (sums.double() / 16).chunk(2, -1)
    expected = (F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")) * up
    out = run(device, wl.gated_linear, width, x / 16, weight, activation=activation)
    torch.testing.assert_close(out.double(), expected, rtol=1e-5, atol=1e-9)


def check_plans(kind, device, m, k, pick, gated):
    """With a gate and a bias, or else with a residual."""
    torch.manual_seed(0)
    width = 384 if kind == "fp8" else 272
    x, weight, sums = operands(kind, m, 2 * width if gated else width, k)
    (name, parts), out = _described(weight.to(device)), aligned_rows(m, width, dtype=HALF, device=device)
    if gated:
        gate, up = (sums + (bias := integers(2 * width))).chunk(2, -1)
        expected, tensors = gate.relu() * up, (x.to(device), *parts, bias.to(device))
        plans = Plans(FUSED_LINEAR, tensors, (name, "relu", True, None, None), out)
    else:
        expected = sums + (residual := integers(m, width))
        plans = Plans(RESIDUAL_LINEAR, (x.to(device), residual.to(device), *parts, None), (name, None, None, None), out)
    assert not plans.layer.after
    for plan in pick(plans.ranked):
        assert torch.equal(plans.run(plan).cpu(), expected.half()), plan


@pytest.mark.parametrize("kind", KINDS)
def test_each_family_of_plans_gates(kind):
    def one_of_each(plans):
        return {(p.loop, p.tiling.swap, p.tiling.splits > 1 and p.tiling.swap): p for p in plans[::-1]}.values()

    with wl.simulate(sms=4):
        check_plans(kind, "cpu", 40, 512, one_of_each, gated=True)


@pytest.mark.parametrize(("kind", "k"), [("dense", 64), ("dense", 1024), ("int4", 384), ("fp8", 384)])
def test_a_residual_is_fetched_for_one_job_after_another(kind, k):
    def largest(plans):
        fetching = sorted((p for p in plans if p.tiling.fetches), key=lambda p: p.tiling.m * p.tiling.n)
        return {p.tiling.store: p for p in fetching if p.tiling.peers == 1}.values()

    with wl.simulate(sms=1) as simulation:
        check_plans(kind, "cpu", 72, k, largest, gated=False)
    assert simulation.launched and not any(built.spill_bytes for built in simulation.launched)


@pytest.mark.parametrize("gated", [False, True])
def test_the_block_that_finishes_a_tile_of_packed_weights_applies_the_epilogue(gated):
    def streamed(plans):
        return [next(plan for plan in plans if plan.schedule is StreamK and plan.tiling.m >= 104)]

    with wl.simulate(sms=5):
        check_plans("int4", "cpu", 100, 1536, streamed, gated)


@pytest.mark.gpu
@pytest.mark.parametrize("share", range(3))
@pytest.mark.parametrize("kind", KINDS)
def test_every_gated_plan_that_experts_lack(kind, share):
    def others(plans):
        def is_for_experts(loop, t, schedule):
            plain = t.peers == 1 and t.splits <= 2 and schedule is not StreamK
            return plain and (t.m == 1 if loop is Streaming else can_gather(t))

        return [plan for plan in plans if not is_for_experts(*plan)][share::3]

    check_plans(kind, "cuda", 264, 1152, others, gated=True)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_every_plan_that_fetches_a_residual(kind):
    check_plans(kind, "cuda", 9000, 1152, lambda plans: [plan for plan in plans if plan.tiling.fetches], gated=False)


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"residual": torch.zeros(3, 8, dtype=HALF)}, r"`residual` must have shape \[3, 16\]"),
        ({"residual": torch.zeros(3, 16, dtype=torch.int32)}, "`residual` must be torch.float16"),
        ({"residual": 1.0}, "`residual` must be a tensor"),
        ({"epilogue": "relu"}, "`epilogue` must be a function"),
        ({"epilogue": lambda tile: tile[0]}, "must return a tile of the shape"),
    ],
)
def test_mistakes(options, says):
    with wl.simulate(), pytest.raises(wl.Error, match=says):
        wl.linear(*operands("dense", 3, 16)[:2], **options)


def layer(kind, device):
    """Each of the operators, one after another."""
    square, gate_up, experts, down = (
        torch.randn(shape).div(11).to(device, HALF) for shape in [(128, 128), (256, 128), (2, 256, 128), (2, 128, 128)]
    )
    if kind != "dense":
        square, gate_up, experts, down = (wl.quantize(weight, kind) for weight in (square, gate_up, experts, down))
    offsets = torch.tensor([1, 2], dtype=torch.int32, device=device)

    def forward(x):
        x = wl.linear(wl.gated_linear(x, gate_up), square, residual=x, epilogue=doubled)
        x = wl.grouped_linear(x, down, offsets, out=x.clone())
        weights, ids = x[:, :2].topk(2)
        return wl.moe(x, experts, down, ids, weights)

    return forward


@on_hopper
@pytest.mark.parametrize("kind", ["dense", "int4"])
def test_one_whole_graph_serves_every_count_of_tokens(device, kind):
    forward = layer(kind, device)
    torch.compiler.reset()
    compiled = torch.compile(forward, fullgraph=True, backend="aot_eager" if device == "cpu" else "inductor")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for m in 3, 5:
            x = torch.randn(m, 128).to(device, HALF)
            torch._dynamo.mark_dynamic(x, 0)
            assert torch.equal(compiled(x), forward(x))


def test_warming_a_function_finds_the_kernels_of_every_count_of_tokens(monkeypatch):
    wanted = []
    monkeypatch.setattr(modes, "build_all", lambda kernels: wanted.append(set(kernels)) or [])
    gate_up, down = torch.empty(2, 16, 72, dtype=HALF), torch.empty(2, 72, 8, dtype=HALF)

    def call(tokens):
        wl.moe(torch.empty(tokens, 72, dtype=HALF), gate_up, down, torch.empty(tokens, 2).int(), torch.empty(tokens, 2))

    with wl.simulate("sm_80") as simulation:
        wl.warm_up(lambda: (call(2), wl.matmul(gate_up, down)))
        with modes.precompile():
            for tokens in 3, 40, 5000:
                call(tokens)
    assert wanted[1] <= wanted[0] and not simulation.launched


@pytest.mark.parametrize("name", ["fused_linear", "residual_linear", "grouped_linear", "moe"])
def test_opcheck(name):
    x, ids, rest = integers(3, 16), torch.tensor([[0], [1], [1]]), [None] * 4
    gate_up, down = [integers(2, 32, 16), *rest], [integers(2, 16, 16), *rest]
    arguments = {
        "fused_linear": (x, gate_up[0][0], *rest, "linear", "relu", True, None, None),
        "residual_linear": (x, x, down[0][0], *rest, "linear", None, None, torch.float32),
        "grouped_linear": (x, *down, torch.tensor([1, 2]).int(), "linear", None, None, True, None),
        "moe": (x, ids, x[:, :1], *gate_up, *down, "linear", "linear", "relu", None),
    }
    with wl.simulate("sm_80", sms=2):
        results = torch.library.opcheck(getattr(torch.ops.warploom, name).default, arguments[name])
    assert set(results.values()) == {"SUCCESS"}
