"""Small problems that between them take every example and library kernel through its synchronisation."""

from __future__ import annotations

import runpy
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

import warploom as wl
from warploom.gemm.loops.base import Plan
from warploom.ops.api import prepare_linear
from warploom.ops.products import FP8_LINEAR, MATMUL
from warploom.ops.routes import Prepared
from warploom.runtime.arguments import target_of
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


def dense(m: int, n: int, k: int) -> Prepared:
    return prepare_linear(_halves(m, k), _halves(n, k))


def batched(m: int, n: int, k: int) -> Prepared:
    return MATMUL.prepare((_halves(2, m, k), _halves(2, k, n), None), (None,))


def batched_along_k(m: int, n: int, k: int) -> Prepared:
    return MATMUL.prepare((_halves(2, m, k), _halves(2, n, k).mT, None), (None,))


def int4(m: int, n: int, k: int) -> Prepared:
    return prepare_linear(_halves(m, k), wl.quantize(_halves(n, k), "int4", group_size=128))


def fp8(m: int, n: int, k: int) -> Prepared:
    return prepare_linear(_halves(m, k), wl.quantize(_halves(n, k), "fp8"))


def fp8_scaled_by_rows(m: int, n: int, k: int) -> Prepared:
    x, w = (_halves(rows, k).to(torch.float8_e4m3fn) for rows in (m, n))
    tensors = x, torch.ones(m, k // 128), w, torch.ones(n // 128, k // 128)
    return FP8_LINEAR.prepare((*tensors, None), (torch.bfloat16,))


def flatmm(m: int, n: int, k: int) -> object:
    fnuz = target_of(torch.device("cpu")).has("fp8_fnuz")
    x, w = (_halves(rows, k).to(torch.float8_e4m3fnuz if fnuz else torch.float8_e4m3fn) for rows in (m, n))
    scales = torch.ones(k // 128, m), torch.ones(k // 128, n // 128)
    return wl.compat.flatmm_a8w8_blockscale(x, w, *scales, torch.empty(m, n, dtype=torch.float16))


# (product, M, N, K, target, multiprocessors). A small chip makes blocks persist, and a large one makes them split K.
PRODUCTS = (
    (dense, 264, 520, 520, "sm_90a", 2),
    (dense, 520, 776, 328, "sm_90a", 4),
    (dense, 8, 520, 2056, "sm_90a", 2),
    (dense, 136, 131, 261, "sm_90a", 2),
    (dense, 8, 128, 4096, "sm_90a", 132),
    (dense, 264, 520, 520, "sm_100a", 2),
    (dense, 8, 520, 2056, "sm_100a", 2),
    (dense, 8, 256, 200, "sm_100a", 2),
    *((batched, 120, 136, 520, target, 2) for target in MAIN_TARGETS),
    (batched, 120, 40, 520, "sm_90a", 2),
    (batched_along_k, 120, 40, 520, "sm_90a", 2),
    *((dense, 20, 35, 261, target, 2) for target in MAIN_TARGETS),
    (int4, 3, 136, 8192, "sm_90a", 2),
    (int4, 3, 128, 4096, "sm_90a", 132),
    (int4, 3, 64, 260, "sm_90a", 2),
    (int4, 136, 392, 1024, "sm_90a", 2),
    (int4, 40, 128, 4096, "sm_90a", 132),
    *((int4, 24, 136, 1024, target, 2) for target in ("sm_80", "sm_100a", "gfx942")),
    (fp8, 136, 520, 1024, "sm_90a", 2),
    (fp8, 8, 520, 2048, "sm_90a", 2),
    (fp8, 8, 128, 4096, "sm_90a", 132),
    *((fp8, 24, 72, 1024, target, 2) for target in ("sm_80", "sm_100a", "gfx942")),
    (fp8_scaled_by_rows, 72, 128, 2048, "sm_90a", 2),
)


def _kind(plan: Plan) -> tuple[object, ...]:
    """Plans of one kind differ in their sizes, and not in how they synchronise."""
    t = plan.tiling
    return plan.loop, plan.schedule, t.store, t.splits > 1, t.peers > 1, t.warps > 4


def library(every_kind: bool) -> Iterator[Workload]:
    """With `every_kind`, in the cost model's favourite plan of each kind, and not only in its favourite of all."""
    for product, m, n, k, target, sms in PRODUCTS:
        with wl.simulate(target, sms=sms):
            layer, rows, _ = product(m, n, k)
        favourites: dict[object, Plan] = {}
        for plan in layer.ranked(rows):
            favourites.setdefault(every_kind and _kind(plan), plan)
        for plan in favourites.values():
            yield Workload(f"{product.__name__} {m}x{n}x{k}", target, sms, partial(_run, plan, product, m, n, k))
    for target in "sm_90a", "gfx942":
        yield Workload("flatmm 24x128x1024", target, 2, partial(flatmm, 24, 128, 1024))


def _run(plan: Plan, product: Callable[..., Prepared], *sizes: int) -> None:
    layer, rows, tensors = product(*sizes)
    layer.program(plan).run(rows, tensors)
