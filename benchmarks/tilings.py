"""How far the cost model's choice is from the best plan, on layers of other models. Needs an H100.

python benchmarks/tilings.py [KIND...] [--shapes 60] [--seed 0] [--within 2] [--suite] [--json FILE] [--target T]
python benchmarks/tilings.py [KIND...] --fit FILE... [--target T]

A kind is "dense", "fp8_linear" or one of `wl.quantize`. It times every plan that the model expects within a factor
`--within` of its choice. Several processes each compile and capture a share of the plans, and take turns on the GPU.
`--fit` needs no GPU: it prints the rates that best explain saved times. `warploom bench draw` takes none of these
models. With `--target sm_80` or `sm_89` the plans are that target's, built for the H100.
"""

import argparse
import json
import math
import multiprocessing
import os
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from older_targets import run_as, stand_in
from rich.progress import track
from scipy.optimize import least_squares

import warploom as wl
from warploom.cli.shapes import KINDS, SHAPES
from warploom.gemm.costs import FITTED, Rates
from warploom.gemm.plans import Layer, rounded
from warploom.ops.api import prepare_linear
from warploom.ops.products import FP8_LINEAR
from warploom.ops.routes import Prepared
from warploom.quant.fp4 import Mxfp4Weight, Nvfp4Weight
from warploom.quant.int4 import Int8Weight
from warploom.quant.rows import PackedRowsWeight, RowwiseWeight
from warploom.runtime.timing import COLD_BYTES
from warploom.targets import TARGETS

# Hidden size, width of the fused QKV, and width of the MLP.
MODELS = {
    "Qwen2.5-1.5B": (1536, 2048, 8960),
    "Qwen2.5-7B": (3584, 4608, 18944),
    "Qwen2.5-14B": (5120, 7168, 13824),
    "Gemma-2-2B": (2304, 4096, 9216),
    "Gemma-2-9B": (3584, 8192, 14336),
    "Phi-3-mini": (3072, 9216, 8192),
    "Llama-2-7B": (4096, 12288, 11008),
    "Qwen2.5-32B": (5120, 7168, 27648),
    "Llama-3.2-1B": (2048, 3072, 8192),
}
BF16, E4M3, WORD = torch.bfloat16, torch.float8_e4m3fn, torch.int32
WORKERS = min(os.cpu_count() or 1, 16)
GPU = multiprocessing.Lock()


class Memory:
    """Random values, lent out in turn so that no operand is found in L2."""

    def __init__(self) -> None:
        normal = torch.randn(COLD_BYTES // 2, device="cuda", dtype=BF16)
        codes = (normal * 64).to(torch.float8_e4m3fn).view(torch.uint8).repeat(2)
        scales = torch.rand(1 << 23, device="cuda")
        self.pools = {
            pool.dtype: pool for pool in (normal, scales, *map(codes.view, (torch.uint8, torch.int8, WORD, E4M3)))
        }
        self.lent = defaultdict(int)

    def __call__(self, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        pool, count = self.pools[dtype], math.prod(shape)
        first = self.lent[dtype] if self.lent[dtype] + count <= len(pool) else 0
        self.lent[dtype] = first + wl.cdiv(count, 512) * 512
        return pool[first : first + count].view(shape)


def weight(take: Callable, kind: str, n: int, k: int) -> wl.quant.Weight:
    def words(bits: int) -> torch.Tensor:
        return take(WORD, k // 128, n // 16 * bits // 4, 256)

    match kind:
        case "dense":
            return take(BF16, n, k)
        case "int4" | "int8":
            made = wl.Int4Weight if kind == "int4" else Int8Weight
            return made(words(made.bits), take(BF16, k // 128, n, 2), None, (n, k), 128, 128)
        case "mxfp4" | "nvfp4":
            made = Mxfp4Weight if kind == "mxfp4" else Nvfp4Weight
            return made(words(4), take(torch.uint8, k // 128, n, 128 // made.block), take(torch.float32, n), (n, k))
        case "fp8":
            return wl.Fp8Weight(take(E4M3, n, k), take(torch.float32, wl.cdiv(n, 128), k // 128))
        case "fp8_rowwise" | "int8_rowwise":
            values = take(E4M3 if kind == "fp8_rowwise" else torch.int8, n, k)
            return RowwiseWeight(values, take(torch.float32, n), None, (n, k))
    return PackedRowsWeight(words(8), take(torch.float32, n), (n, k), kind.replace("weight_only", "rows"))


def call(take: Callable, kind: str, m: int, n: int, k: int) -> Prepared:
    if kind != "fp8_linear":
        return prepare_linear(take(BF16, m, k), weight(take, kind, n, k))
    x_scale, w = take(torch.float32, k // 128, m + -m % 4).T[:m], weight(take, "fp8", n, k)
    return FP8_LINEAR.prepare((take(E4M3, m, k), x_scale, w.values, w.scales, None), (BF16,))


SUITES = {"dense": "dense", "int4": "w4a16", "fp8": "fp8", "fp8_linear": "fp8"} | {kind: kind for kind in KINDS}


class Sample(NamedTuple):
    layer: Layer
    m: int
    timed: list[int]  # places among the layer's plans
    times: np.ndarray

    def expected(self, rates: Rates) -> np.ndarray:
        _, _, n, k = self.layer.problem.sizes
        return self.layer.model.microseconds(1, rounded(self.m), n, k, rates)[self.timed]


def draw(count: int, seed: int) -> list[tuple[int, int, int]]:
    rng = random.Random(seed)
    layers = [nk for h, qkv, mlp in MODELS.values() for nk in ((qkv, h), (h, h), (2 * mlp, h), (h, mlp))]
    return [(round(math.exp(rng.uniform(0, math.log(8192)))), *rng.choice(layers)) for _ in range(count)]


def microseconds(calls: list[Prepared], plan: object) -> float:
    graph, marks = torch.cuda.CUDAGraph(), [torch.cuda.Event(enable_timing=True) for _ in range(3)]
    graph.capture_begin(capture_error_mode="relaxed")
    for layer, rows, tensors in calls:
        layer.program(plan).run(rows, tensors)
    graph.capture_end()
    with GPU:
        for mark in marks:
            graph.replay()
            mark.record()
        marks[2].synchronize()
        milliseconds = min(marks[0].elapsed_time(marks[1]), marks[1].elapsed_time(marks[2]))
        time.sleep(milliseconds / 500 * (milliseconds > 0.6))  # long work would reach the power limit
    return 1000 * milliseconds / len(calls)


def timings(take: Memory, kind: str, shape: tuple[int, int, int], within: float, worker: int) -> Iterator[dict]:
    (m, n, k), bind = shape, partial(call, take, kind, *shape)
    layer = bind().layer
    costs = layer.microseconds(rounded(m))
    own = [layer.plans[at] for at in range(worker, len(costs), WORKERS) if costs[at] <= within * costs.min()]
    nbytes = np.dot(layer.model.sizes, (m * k, n * k, m * n))
    calls = [bind() for _ in range(int(max(2, min(96, COLD_BYTES / nbytes, 400 / costs.min()))) if own else 0)]
    for plan in own:
        yield {"kind": kind, "shape": shape, "plan": repr(plan), "us": microseconds(calls, plan)}
    del calls
    torch.cuda.empty_cache()


def measure(cases: list[tuple[str, tuple]], within: float, target: str, worker: int) -> list[dict]:
    run_as(target)
    torch.cuda.set_stream(torch.cuda.Stream())
    take = Memory()
    return [row for case in track(cases, "Timing", disable=worker > 0) for row in timings(take, *case, within, worker)]


def samples(name: str, results: list[dict], target: str = "sm_90a") -> list[Sample]:
    times, found = defaultdict(dict), []
    for result in results:
        if result["kind"] == name:
            times[tuple(result["shape"])][result["plan"]] = result["us"]
    for shape, known in times.items():
        with wl.simulate(stand_in(TARGETS["sm_90a"], target)):
            layer = call(lambda dtype, *sizes: torch.empty(sizes, dtype=dtype), name, *shape).layer
        timed = {at: known[repr(plan)] for at, plan in enumerate(layer.plans) if repr(plan) in known}
        found.append(Sample(layer, shape[0], list(timed), np.array(list(timed.values()))))
    return found


def fit(start: Rates, measured: list[Sample]) -> Rates:
    """The order of a shape's faster plans matters more than their level."""

    def errors(logs: np.ndarray) -> np.ndarray:
        found = [0.02 * (logs - np.log(start))]
        for sample in measured:
            error = np.log(sample.expected(Rates(*np.exp(logs))) / sample.times)
            weights = (sample.times.min() / sample.times) ** 4
            found.append(3 * weights * (error - 0.8 * np.average(error, weights=weights)) / np.sqrt(weights.sum()))
        return np.concatenate(found)

    logs = least_squares(errors, np.log(start), max_nfev=40).x
    return Rates(*(float(f"{rate:.3g}") for rate in np.exp(logs)))


def summary(measured: list[Sample], rates: Rates) -> str:
    losses = [sample.times[sample.expected(rates).argmin()] / sample.times.min() for sample in measured]
    timed = statistics.mean(len(sample.timed) for sample in measured)
    return (
        f"chosen / best is {statistics.geometric_mean(losses):.3f}, at worst {max(losses):.2f}, "
        f"over {len(losses)} shapes with {timed:.0f} of {len(measured[0].layer.plans)} plans timed for each"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kinds", nargs="*", default=list(SUITES))
    parser.add_argument("--shapes", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--within", type=float, default=2)
    parser.add_argument("--suite", action="store_true", help="time the benchmark's shapes too")
    parser.add_argument("--target", default="sm_90a", choices=["sm_90a", "sm_80", "sm_89"])
    parser.add_argument("--json", type=Path)
    parser.add_argument("--fit", type=Path, nargs="+")
    options = parser.parse_args()
    if options.fit:
        results = [result for path in options.fit for result in json.loads(path.read_text())]
    else:
        cases = [(name, shape) for name in options.kinds for shape in draw(options.shapes, options.seed)]
        for name in options.kinds * options.suite:
            cases += [(name, shape) for group in SHAPES[SUITES[name]].values() for shape in group]
        with multiprocessing.get_context("fork").Pool(WORKERS) as pool:
            shares = pool.map(partial(measure, cases, options.within, options.target), range(WORKERS), chunksize=1)
        results = [result for share in shares for result in share]
    if options.json:
        options.json.write_text(json.dumps(results))
    by_kind = {kind: measured for kind in options.kinds if (measured := samples(kind, results, options.target))}
    for table in FITTED:
        rates = Rates.fitted(table)
        kinds = [kind for kind, measured in by_kind.items() if measured[0].layer.rates == rates]
        if options.fit and kinds:
            rates = fit(rates, [sample for kind in kinds for sample in by_kind[kind]])
            print(f"[{table}]", *(f"{key} = {rate}" for key, rate in rates._asdict().items()), sep="\n")
        for kind in kinds:
            print(f"# {kind}: {summary(by_kind[kind], rates)}")


if __name__ == "__main__":
    main()
