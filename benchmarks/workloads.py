"""Small problems that between them take every example and library kernel through its synchronisation."""

from __future__ import annotations

import runpy
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

import warploom as wl
from warploom.gemm.chain import Chain
from warploom.gemm.loops.base import Plan
from warploom.gemm.plans import Layer
from warploom.gemm.problem import SLAB
from warploom.ops.api import _described, prepare_linear
from warploom.ops.experts import GROUPED_LINEAR, MOE
from warploom.ops.fused import FUSED_LINEAR, RESIDUAL_LINEAR
from warploom.ops.products import FP8_LINEAR, MATMUL
from warploom.ops.routes import Prepared
from warploom.pipeline import Persistent, StreamK
from warploom.pipeline.groups import PersistentGroups
from warploom.runtime.arguments import target_of
from warploom.runtime.program import Program
from warploom.targets import MAIN_TARGETS

EXAMPLES = Path(__file__).parents[1] / "examples"


class Workload(NamedTuple):
    name: str
    target: str
    sms: int
    run: Callable[[], object]


def examples() -> Iterator[Workload]:
    for path in sorted(EXAMPLES.rglob("*.py")):
        module, name = runpy.run_path(str(path)), str(path.relative_to(EXAMPLES.parent))
        for target in module.get("TARGETS", MAIN_TARGETS):
            yield Workload(name, target, 2, partial(module["main"], "cpu"))
            if longer := LONGER.get(path.name):
                yield Workload(name, target, 2, partial(longer, module))


def _long_epilogue(module: dict[str, Any]) -> None:
    module["SquaredRelu"]()(_halves(8, 648), _halves(648, 8), _halves(8, 8), _halves(8))


def _long_attention(module: dict[str, Any]) -> None:
    module["Attention"](32)(*(_halves(1, 1, rows, 32) for rows in (8, 700, 700, 8)))


# These examples' own inputs are too short to go round their stages.
LONGER = {"fused_epilogue.py": _long_epilogue, "flash_attention.py": _long_attention}


def _halves(*shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).half()


def _weight(kind: str, n: int, k: int) -> Any:
    if kind == "fp4":  # on both sides
        return _weight("nvfp4", n, k).replace(activation_scale=torch.ones(1))
    return _halves(n, k) if kind == "dense" else wl.quantize(_halves(n, k), kind)


def _experts(kind: str, n: int, k: int) -> Any:
    return (torch.stack if kind == "dense" else wl.StackedWeight)([_weight(kind, n, k)] * 2)


def plain(kind: str, m: int, n: int, k: int) -> Prepared:
    return prepare_linear(_halves(m, k), _weight(kind, n, k))


def unaligned(kind: str, m: int, n: int, k: int) -> Prepared:
    return plain(kind, m, n - 1, k - 1)


def batched(kind: str, m: int, n: int, k: int) -> Prepared:
    return MATMUL.prepare((_halves(2, m, k), _halves(2, k, n), None), (None,))


def narrow(kind: str, m: int, n: int, k: int) -> Prepared:
    return batched(kind, m, min(n, 40), k)


def quantized(kind: str, m: int, n: int, k: int) -> Prepared:
    """Each row of the scales of x lies together, so threads copy them."""
    x, w = (_halves(rows, k).to(torch.float8_e4m3fn) for rows in (m, n))
    tensors = x, torch.ones(m, wl.cdiv(k, 128)), w, torch.ones(wl.cdiv(n, 128), wl.cdiv(k, 128))
    return FP8_LINEAR.prepare((*tensors, None), (torch.bfloat16,))


def residual(kind: str, m: int, n: int, k: int) -> Prepared:
    name, parts = _described(_weight(kind, n, k))
    return RESIDUAL_LINEAR.prepare((_halves(m, k), _halves(m, n), *parts, None, None), (name, None, None, None))


def gated(kind: str, m: int, n: int, k: int) -> Prepared:
    name, parts = _described(_weight(kind, n + -n % 256, k))
    return FUSED_LINEAR.prepare((_halves(m, k), *parts, None, None), (name, "relu", True, None, None))


def grouped(kind: str, m: int, n: int, k: int) -> Prepared:
    (name, parts), ends = _described(_experts(kind, n, k), stacked=True), torch.tensor([m, m], dtype=torch.int32)
    return GROUPED_LINEAR.prepare((_halves(m, k), *parts, None, ends, None), (name, None, None, True, None))


def gathered(kind: str, m: int, n: int, k: int, way: int = 1) -> Prepared:
    """The first product of a mixture of experts."""
    n += -n % 256
    (first, up), (second, down) = (_described(_experts(kind, *shape), stacked=True) for shape in ((n, k), (k, n // 2)))
    tensors = _halves(m, k), torch.ones(m, 1).int(), torch.ones(m, 1), *up, None, *down, None, None
    chain, rows, given = MOE.prepare(tensors, (first, second, "relu", None))
    return Prepared(Chain(chain.ways[way]), rows, given)


def by_ids(kind: str, m: int, n: int, k: int) -> Prepared:
    return gathered(kind, 1, n, k, way=0)


def flatmm(m: int, n: int, k: int) -> object:
    fnuz = target_of(torch.device("cpu")).has("fp8_fnuz")
    x, w = (_halves(rows, k).to(torch.float8_e4m3fnuz if fnuz else torch.float8_e4m3fn) for rows in (m, n))
    scales = torch.ones(k // 128, m), torch.ones(k // 128, n // 128)
    return wl.compat.flatmm_a8w8_blockscale(x, w, *scales, torch.empty(m, n, dtype=torch.float16))


def _whole_experts() -> None:
    """Its width is too odd for a gate in the epilogue."""
    experts = _experts("int4", 24, 32), _experts("int4", 32, 12)
    wl.moe(_halves(5, 32), *experts, torch.arange(10).reshape(5, 2) % 2, torch.ones(5, 2))


Product = Callable[[str, int, int, int], Prepared]

# As (product, kind of weight, target, loops). These run in the smallest plan of every kind.
BASIC = (
    (plain, "dense", "sm_90a", "Wgmma"),
    (plain, "int4", "sm_90a", "Decoding Streaming"),
    (plain, "fp8", "sm_90a", "Promoted Quantizing"),
    (batched, "dense", "sm_90a", "Multistage"),
    (unaligned, "dense", "sm_90a", "Multistage"),
    (unaligned, "fp8", "sm_90a", "Multistage"),
    (batched, "dense", "sm_100a", "Multistage"),
    (plain, "dense", "sm_80", "Staggered"),
    (plain, "int4", "sm_80", "Sliced"),
    (plain, "dense", "sm_100a", "Tcgen05"),
    (plain, "int4", "sm_100a", "Unpacking"),
    (plain, "fp8", "sm_100a", "Rescaling"),
    (plain, "fp4", "sm_100a", "BlockScaled"),
    (plain, "int4", "gfx942", "Relayed"),
    (plain, "int4", "gfx950", "Direct Stripwise"),
)
# These vary those loops, and run in one plan for each way out.
VARIED = (
    (plain, "fp8_rowwise", "sm_90a", "Quantizing"),
    (quantized, "fp8", "sm_90a", "Promoted"),
    (residual, "dense", "sm_90a", "Wgmma"),
    (residual, "fp8", "sm_90a", "Promoted"),
    (residual, "int4", "sm_90a", "Decoding"),
    (gated, "dense", "sm_90a", "Wgmma"),
    (grouped, "int4", "sm_90a", "Decoding GroupStreaming"),
    (gathered, "dense", "sm_90a", "Wgmma"),
    (gathered, "int4", "sm_90a", "GroupStreaming"),
    (by_ids, "fp8", "sm_90a", "Quantizing"),
    *((unaligned, "dense", target, "Multistage") for target in ("sm_80", "sm_100a", "gfx942")),
    (narrow, "dense", "sm_90a", "Multistage"),
    (plain, "int8_rowwise", "sm_120", "Staggered"),
    (plain, "int4", "sm_120", "Sliced"),
    (plain, "fp8", "sm_80", "Multistage"),
    *((plain, "dense", target, "Multistage") for target in ("gfx942", "gfx950")),
)
# The largest tiles take two products a step, or have no room for the parts of a divided K but over their stages.
LARGEST = (plain, "fp8", "sm_90a", "Promoted"), (plain, "int4", "sm_90a", "Decoding")


def _kind(plan: Plan) -> tuple[object, ...]:
    """Plans of one kind differ in their sizes, and not in how they synchronise."""
    t = plan.tiling
    return plan.schedule, t.store, t.splits > 1, t.peers > 1, t.warps > 4, t.x >= SLAB


def _way_out(plan: Plan) -> tuple[object, ...]:
    t = plan.tiling
    return t.store, t.fetches, t.fetches and t.store == "deferred" and t.y > t.piece


def _divides(plan: Plan) -> tuple[object, ...]:
    return (plan.tiling.splits > 1,)


def _size(plan: Plan) -> tuple[int, ...]:
    t = plan.tiling
    return t.m * t.n, t.blocks_per_sm * t.splits, t.stages * t.k


def _problems(plan: Plan) -> Iterator[tuple[int, int, int]]:
    """As tiles, steps and multiprocessors: the least that take a block round its stages, and on to further jobs."""
    t, streams = plan.tiling, plan.schedule is StreamK
    if streams:  # three blocks share two tiles, which are too long to pad
        yield 2 * t.blocks_per_sm, 12, 3
    if not issubclass(plan.schedule, Persistent | PersistentGroups):
        yield 1, t.stages + 2 if t.splits == 1 else 2 * t.splits, t.splits * t.peers
    elif not (streams and Persistent in plan.loop.schedules(t)):
        yield 3 * t.blocks_per_sm, t.stages // 2 + 1, t.peers


def library() -> Iterator[Workload]:
    for table, key, smallest in (BASIC, _kind, True), (VARIED, _way_out, True), (LARGEST, _divides, False):
        for product, kind, target, loops in table:
            with wl.simulate(target):
                offered = sorted(first_layer(product(kind, 120, 136, 512).layer).plans, key=_size, reverse=smallest)
            for loop in loops.split():
                chosen = {key(plan): plan for plan in offered if plan.loop.__name__ == loop}
                assert chosen, f"{loop} has no plan for {product.__name__} {kind} on {target}"
                for plan in chosen.values():
                    for tiles, steps, sms in _problems(plan):
                        t = plan.tiling
                        m, n, k = max(1, t.m * t.peers - 1), tiles * t.n, steps * t.k
                        name = f"{loop}, {product.__name__} {kind} {m}x{n}x{k}"
                        yield Workload(name, target, sms, partial(run_plan, plan, product, kind, m, n, k))
    yield Workload("a whole mixture of experts", "sm_90a", 2, _whole_experts)
    for target in "sm_90a", "gfx942":
        yield Workload("flatmm 24x128x1024", target, 2, partial(flatmm, 24, 128, 1024))


def first_layer(layers: Layer | Chain) -> Layer:
    return layers.ways[0].layers[0] if isinstance(layers, Chain) else layers


def run_plan(plan: Plan, product: Product, kind: str, m: int, n: int, k: int) -> torch.Tensor:
    """Of a chain, only as far as its first product."""
    layers, rows, tensors = product(kind, m, n, k)
    first = layers.ways[0].first(*[plan] * len(layers.ways[0].layers)) if isinstance(layers, Chain) else []
    Program([*first, *first_layer(layers).steps(plan)], len(tensors)).run(rows, tensors)
    return tensors[-1]
