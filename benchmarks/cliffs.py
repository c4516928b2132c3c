"""W4A16 on both sides of each edge between tiles, from 1 to 512 rows, in fp16 and bf16.

python benchmarks/cliffs.py        (needs a GPU)
"""

import copy
import itertools
import statistics

import torch

import warploom as wl
from warploom.runtime import timing
from warploom.runtime.modes import precompile

ROWS = [*(edge + step for edge in (1, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384) for step in (0, 1)), 512]
LAYERS = {"Llama-3-8B QKV": (6144, 4096), "Qwen2.5-7B down": (3584, 18944), "Gemma-2-2B gate and up": (18432, 2304)}


def measure(n: int, k: int) -> dict:
    """Microseconds by (contender, M)."""
    sets = timing.sets_needed(n * k // 2)
    calls = {}
    for name, dtype in ("fp16", torch.float16), ("bf16", torch.bfloat16), ("cuBLAS", torch.float16):
        w = torch.randn(n, k, device="cuda", dtype=dtype)
        product, weight = (torch.nn.functional.linear, w) if name == "cuBLAS" else (wl.linear, wl.quantize(w, "int4"))
        weights = [copy.deepcopy(weight) for _ in range(sets)]
        for m in ROWS:
            x = torch.randn(m, k, device="cuda", dtype=dtype)
            calls[name, m] = lambda i, product=product, x=x, weights=weights: product(x, weights[i])
    with precompile():
        for call in calls.values():
            call(0)
    return timing.compare(calls, sets, rounds=3)


def main() -> None:
    print(torch.cuda.get_device_name())
    for layer, (n, k) in LAYERS.items():
        times = measure(n, k)
        print(f"{layer}, N = {n}, K = {k}. M: fp16 us, bf16 us, fp16 cuBLAS us")
        print(*(f"{m}: {times['fp16', m]:.1f} {times['bf16', m]:.1f} {times['cuBLAS', m]:.1f}" for m in ROWS), sep=", ")
        step, at = max((times["fp16", b] / times["fp16", a], b) for a, b in itertools.pairwise(ROWS) if b == a + 1)
        slowest, where = min((times["cuBLAS", m] / times["fp16", m], m) for m in ROWS)
        ratios = [times["bf16", m] / times["fp16", m] for m in ROWS]
        print(
            f"  one more row costs at most {step:.2f}x (M = {at}); the least speed-up is {slowest:.2f}x (M = {where}); "
            f"bf16 / fp16 is {statistics.geometric_mean(ratios):.3f}, at most {max(ratios):.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
