"""How far the dense cost model's choice is from the best tiling, on layers of other models. Needs an H100.

python benchmarks/tilings.py [--shapes 60] [--seed 0] [--within 1.5] [--suite] [--json FILE]
python benchmarks/tilings.py --fit FILE...

Every tiling that the model expects within a factor `--within` of its choice is checked and timed. `--fit` needs no GPU:
it prints the model's rates that best explain saved times.
"""

import argparse
import json
import math
import multiprocessing
import random
import statistics
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch

import warploom as wl
from warploom.cli import shapes
from warploom.runtime import timing
from warploom.kernels.hopper import Operands, Tiling
from warploom.ops import hopper
from warploom.ops.hopper_tilings import Rates, microseconds, tilings
from warploom.runtime.arguments import target_of
from warploom.runtime.modes import precompile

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
OPERANDS = Operands(wl.bfloat16, wl.bfloat16)


def draw(count: int, seed: int) -> list[tuple[int, int, int]]:
    rng = random.Random(seed)
    layers = [nk for h, qkv, mlp in MODELS.values() for nk in ((qkv, h), (h, h), (2 * mlp, h), (h, mlp))]
    return [(round(math.exp(rng.uniform(0, math.log(8192)))), *rng.choice(layers)) for _ in range(count)]


def compile_tiling(tiling) -> None:
    x = torch.empty(1, 64, 4096, dtype=torch.bfloat16)
    with wl.simulate() as chip, precompile():
        hopper.hopper_product(x, x, None, x.new_empty(1, 64, 64), None, chip.target, tiling)


def measure(m: int, n: int, k: int, within: float, most: int) -> dict:
    target = target_of(torch.device("cuda", 0))
    sets = min(24, timing.sets_needed(2 * (m * k + n * k + m * n)))
    a, b = (torch.randn(1, rows, k, device="cuda", dtype=torch.bfloat16) for rows in (m, n))
    operands = [(a.clone(), b.clone(), None, a.new_empty(1, m, n)) for _ in range(sets)]
    expected = a @ b.mT
    costs = dict(zip(tilings(OPERANDS), microseconds(OPERANDS, 1, m, n, k, target.sms)))
    ranked = [t for t in sorted(costs, key=costs.get) if costs[t] <= within * min(costs.values())][:most]
    calls = {"cublas": lambda i: torch.matmul(operands[i][0], operands[i][1].mT, out=operands[i][3])}
    for tiling in ranked:
        calls[tiling] = lambda i, tiling=tiling: hopper.hopper_product(*operands[i], None, target, tiling)
        operands[0][3].fill_(torch.nan)
        calls[tiling](0)
        assert (operands[0][3] - expected).float().norm() < 4e-3 * expected.float().norm(), (m, n, k, tiling)
    times = timing.compare(calls, sets, rounds=3)
    return {"shape": [m, n, k], "cublas": times["cublas"], "tilings": [[asdict(t), times[t]] for t in ranked]}


def fit(results: list[dict], sms: int = 132) -> Rates:
    """By Levenberg and Marquardt's method. The order of a shape's faster tilings matters more than their level."""
    position = {tiling: at for at, tiling in enumerate(tilings(OPERANDS))}
    samples = []
    for result in results:
        known = {position[t]: time for fields, time in result["tilings"] if (t := Tiling(**fields)) in position}
        samples.append((result["shape"], list(known), np.array(list(known.values()))))

    def errors(logs: np.ndarray) -> np.ndarray:
        found = [0.02 * (logs - np.log(Rates()))]
        for shape, which, times in samples:
            error = np.log(microseconds(OPERANDS, 1, *shape, sms, Rates(*np.exp(logs)))[which] / times)
            weights = (times.min() / times) ** 3
            found.append(weights * (error - 0.7 * np.average(error, weights=weights)))
        return np.concatenate(found)

    logs, damping = np.log(Rates()), 0.1
    unit = np.eye(len(logs))
    for _ in range(30):
        error = errors(logs)
        slopes = np.array([(errors(logs + 1e-4 * step) - error) / 1e-4 for step in unit])
        trial = logs - np.linalg.solve(slopes @ slopes.T + damping * unit, slopes @ error)
        logs, damping = (trial, damping / 3) if np.sum(errors(trial) ** 2) < np.sum(error**2) else (logs, damping * 10)
    return Rates(*(float(f"{rate:.3g}") for rate in np.exp(logs)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--within", type=float, default=1.5)
    parser.add_argument("--most", type=int, default=32, help="tilings a shape")
    parser.add_argument("--suite", action="store_true", help="time the dense suite's shapes too")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--fit", type=Path, nargs="+")
    options = parser.parse_args()
    if options.fit:
        print(fit([result for path in options.fit for result in json.loads(path.read_text())]))
        return
    with multiprocessing.Pool() as pool:
        pool.map(compile_tiling, tilings(OPERANDS), chunksize=1)

    results, losses, speedups = [], [], []
    suite = [shape for group in shapes.SHAPES["dense"].values() for shape in group] if options.suite else []
    for shape in suite + draw(options.shapes, options.seed):
        results.append(result := measure(*shape, options.within, options.most))
        times = [time for _, time in result["tilings"]]
        losses.append(times[0] / min(times))
        speedups.append(result["cublas"] / times[0])
        print(*shape, f"cuBLAS {result['cublas']:.1f} us, chosen {times[0]:.1f}, best {min(times):.1f}", flush=True)
        if options.json:
            options.json.write_text(json.dumps(results))
    print(f"chosen / best: {statistics.geometric_mean(losses):.3f}, at worst {max(losses):.3f}")
    print(f"speed-up over cuBLAS: {statistics.geometric_mean(speedups):.3f}, at worst {min(speedups):.3f}")


if __name__ == "__main__":
    main()
