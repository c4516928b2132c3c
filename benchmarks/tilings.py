"""How far the cost model's choice is from the best tiling, on layers of other models. Needs an H100.

python benchmarks/tilings.py [dense] [int4] [fp8] [--shapes 60] [--seed 0] [--within 2] [--suite] [--json FILE]
python benchmarks/tilings.py [dense] [int4] [fp8] --fit FILE...

It times every tiling that the model expects within a factor `--within` of its choice. Several processes each compile
and capture a share of the tilings, and take turns on the GPU. `--fit` needs no GPU: it prints the rates that best
explain saved times.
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
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from rich.progress import track

import warploom as wl
from warploom.cli.shapes import SHAPES
from warploom.kernels import dense_common, fp8_operands, int4_common
from warploom.ops import fp8, fp8_tilings, hopper, int4, int4_tilings
from warploom.ops.costs import Menu, Rates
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
    "Llama-3.2-1B": (2048, 3072, 8192),
}
E4M3 = torch.float8_e4m3fn
H100 = TARGETS["sm_90a"]
WORKERS = min(os.cpu_count() or 1, 16)
GPU = multiprocessing.Lock()


class Memory:
    """Random values, lent out in turn so that no operand is found in L2."""

    def __init__(self) -> None:
        normal = torch.randn(COLD_BYTES // 2, device="cuda", dtype=torch.float16)
        codes = (normal * 64).to(torch.float8_e4m3fn).view(torch.uint8).repeat(2)
        scales = torch.rand(1 << 23, device="cuda")
        self.pools = {pool.dtype: pool for pool in (normal, scales, codes.view(torch.int32), codes.view(E4M3))}
        self.lent = defaultdict(int)

    def __call__(self, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        pool, count = self.pools[dtype], math.prod(shape)
        first = self.lent[dtype] if self.lent[dtype] + count <= len(pool) else 0
        self.lent[dtype] = first + wl.cdiv(count, 512) * 512
        return pool[first : first + count].view(shape)


def dense_call(take: Memory, m: int, n: int, k: int) -> Callable:
    a, b = take(torch.float16, 1, m, k), take(torch.float16, 1, n, k)
    return partial(hopper.hopper_product, a, b, None, a.new_empty(1, m, n), None, H100)


def int4_call(take: Memory, m: int, n: int, k: int) -> Callable:
    x, words = take(torch.float16, m, k), take(torch.int32, k // 128, n // 16, 256)
    return partial(
        int4.int4_product, x, words, take(torch.float16, k // 128, n, 2), None, None, x.new_empty(m, n), None
    )


def fp8_call(take: Memory, m: int, n: int, k: int) -> Callable:
    x_scale, w_scale = take(torch.float32, k // 128, m + -m % 4).T[:m], take(torch.float32, wl.cdiv(n, 128), k // 128)
    out = torch.empty(m, n, device="cuda", dtype=torch.bfloat16)
    return partial(fp8.fp8_product, take(E4M3, m, k), x_scale, take(E4M3, n, k), w_scale, None, out, None)


class Kind(NamedTuple):
    menu: Menu
    call: Callable  # binds new operands; the result takes a tiling
    suite: str


KINDS = {
    "dense": Kind(hopper.menu(dense_common.Operands(wl.float16, wl.float16)), dense_call, "dense"),
    "int4": Kind(
        int4_tilings.menu(int4_common.Operands(wl.float16, wl.float16, 128, wl.float16), H100), int4_call, "w4a16"
    ),
    "fp8": Kind(fp8_tilings.menu(fp8_operands.Fp8Operands(wl.bfloat16)), fp8_call, "fp8"),
}


def draw(count: int, seed: int) -> list[tuple[int, int, int]]:
    rng = random.Random(seed)
    layers = [nk for h, qkv, mlp in MODELS.values() for nk in ((qkv, h), (h, h), (2 * mlp, h), (h, mlp))]
    return [(round(math.exp(rng.uniform(0, math.log(8192)))), *rng.choice(layers)) for _ in range(count)]


def microseconds(calls: list[Callable], tiling: object) -> float:
    graph, marks = torch.cuda.CUDAGraph(), [torch.cuda.Event(enable_timing=True) for _ in range(3)]
    graph.capture_begin(capture_error_mode="relaxed")
    for call in calls:
        call(tiling)
    graph.capture_end()
    with GPU:
        for mark in marks:
            graph.replay()
            mark.record()
        marks[2].synchronize()
        milliseconds = min(marks[0].elapsed_time(marks[1]), marks[1].elapsed_time(marks[2]))
        time.sleep(milliseconds / 500 * (milliseconds > 0.6))  # long work would reach the power limit
    return 1000 * milliseconds / len(calls)


def measure(cases: list[tuple[str, tuple]], within: float, worker: int) -> list[dict]:
    torch.cuda.set_stream(torch.cuda.Stream())
    take, results = Memory(), []
    for name, (m, n, k) in track(cases, "Timing", disable=worker > 0):
        menu, bind, _ = KINDS[name]
        costs = menu.microseconds(1, m, n, k, H100.sms, menu.rates)
        own = [menu.tilings[at] for at in range(worker, len(costs), WORKERS) if costs[at] <= within * costs.min()]
        sets = max(2, min(96, math.ceil(COLD_BYTES / np.dot(menu.sizes, (m * k, n * k, m * n))), 600 // costs.min()))
        torch.cuda.empty_cache()
        calls = [bind(take, m, n, k) for _ in range(int(sets) if own else 0)]
        results += [{"kind": name, "shape": (m, n, k), "tiling": repr(t), "us": microseconds(calls, t)} for t in own]
        del calls
    return results


def samples(name: str, results: list[dict]) -> list[tuple[tuple, list[int], np.ndarray]]:
    """For each shape: the places in the menu of the tilings that were timed, and their times."""
    places = {repr(tiling): at for at, tiling in enumerate(KINDS[name].menu.tilings)}
    times = defaultdict(dict)
    for result in results:
        if result["kind"] == name and result["tiling"] in places:
            times[tuple(result["shape"])][places[result["tiling"]]] = result["us"]
    return [(shape, list(known), np.array(list(known.values()))) for shape, known in times.items()]


def fit(menu: Menu, measured: list[tuple]) -> Rates:
    """By Levenberg and Marquardt's method. The order of a shape's faster tilings matters more than their level."""

    def errors(logs: np.ndarray) -> np.ndarray:
        found = [0.02 * (logs - np.log(menu.rates))]
        for shape, which, times in measured:
            error = np.log(menu.microseconds(1, *shape, H100.sms, Rates(*np.exp(logs)))[which] / times)
            weights = (times.min() / times) ** 4
            found.append(3 * weights * (error - 0.8 * np.average(error, weights=weights)) / np.sqrt(weights.sum()))
        return np.concatenate(found)

    logs, damping, unit = np.log(menu.rates), 0.1, np.eye(len(menu.rates))
    for _ in track(range(30), "Fitting", transient=True):
        error = errors(logs)
        slopes = np.array([(errors(logs + 1e-4 * step) - error) / 1e-4 for step in unit])
        trial = logs - np.linalg.solve(slopes @ slopes.T + damping * unit, slopes @ error)
        logs, damping = (trial, damping / 3) if np.sum(errors(trial) ** 2) < np.sum(error**2) else (logs, damping * 10)
    return Rates(*(float(f"{rate:.3g}") for rate in np.exp(logs)))


def summary(menu: Menu, measured: list[tuple], rates: Rates) -> str:
    losses = [
        times[menu.microseconds(1, *shape, H100.sms, rates)[which].argmin()] / times.min()
        for shape, which, times in measured
    ]
    timed = statistics.mean(len(which) for _, which, _ in measured)
    return (
        f"chosen / best is {statistics.geometric_mean(losses):.3f}, at worst {max(losses):.2f}, "
        f"over {len(losses)} shapes with {timed:.0f} of {len(menu.tilings)} tilings timed for each"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kinds", nargs="*", default=list(KINDS))
    parser.add_argument("--shapes", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--within", type=float, default=2)
    parser.add_argument("--suite", action="store_true", help="time the benchmark's shapes too")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--fit", type=Path, nargs="+")
    options = parser.parse_args()
    if options.fit:
        results = [result for path in options.fit for result in json.loads(path.read_text())]
    else:
        cases = [(name, shape) for name in options.kinds for shape in draw(options.shapes, options.seed)]
        for name in options.kinds * options.suite:
            cases += [(name, shape) for group in SHAPES[KINDS[name].suite].values() for shape in group]
        with multiprocessing.get_context("fork").Pool(WORKERS) as pool:
            shares = pool.map(partial(measure, cases, options.within), range(WORKERS), chunksize=1)
        results = [result for share in shares for result in share]
    if options.json:
        options.json.write_text(json.dumps(results))
    for name in options.kinds:
        menu, measured = KINDS[name].menu, samples(name, results)
        print(f"{name}: {summary(menu, measured, menu.rates)}")
        if options.fit:
            rates = fit(menu, measured)
            print(f"{rates}\nwith which {summary(menu, measured, rates)}")


if __name__ == "__main__":
    main()
