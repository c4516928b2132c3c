"""What a gate and a residual cost, over the time of the bare product, on Llama-3-8B's layers from bf16.

python benchmarks/epilogues.py        (needs a GPU)
"""

import copy
import itertools
from collections.abc import Callable

import torch

import warploom as wl
from warploom.runtime import timing
from warploom.runtime.modes import precompile

CASES = ("gate", 28672, 4096), ("residual", 4096, 14336), ("residual", 4096, 4096)
KINDS, ROWS = (None, "fp8", "int4"), (16, 4096)
MEMORY_BYTES_A_MICROSECOND = 3.0e6  # what an H100 streams


def contenders(extra: str, m: int, n: int, k: int, kind: str | None) -> tuple[dict[str, Callable[[int], object]], int]:
    """The two calls, and how many sets of operands they take turns on."""

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16)

    x, out, weight = random(m, k), random(m, n), random(n, k) / k**0.5
    weight = wl.quantize(weight, kind) if kind else weight
    sets = timing.sets_needed(weight.nbytes + x.nbytes + out.nbytes)
    weights = [copy.deepcopy(weight) for _ in range(sets)]
    calls = {"bare": lambda at: wl.linear(x, weights[at], out=out)}
    if extra == "gate":
        half = random(m, n // 2)
        return calls | {extra: lambda at: wl.gated_linear(x, weights[at], out=half)}, sets
    residuals = [random(m, n) for _ in range(sets)]
    return calls | {extra: lambda at: wl.linear(x, weights[at], residual=residuals[at], out=out)}, sets


def main() -> None:
    print(torch.cuda.get_device_name())
    print("| Call, N x K | M | Weights | Bare, us | With it, us | Ratio | If its bytes were not hidden |")
    print("|---|--:|---|--:|--:|--:|--:|")
    for (extra, n, k), m, kind in itertools.product(CASES, ROWS, KINDS):
        calls, sets = contenders(extra, m, n, k, kind)
        with precompile():
            for call in calls.values():
                call(0)
        bare, fused = timing.compare(calls, sets, rounds=5).values()
        more_bytes = 2 * m * n if extra == "residual" else 0
        exposed = 1 + more_bytes / MEMORY_BYTES_A_MICROSECOND / bare
        figures = f"{bare:.1f} | {fused:.1f} | {fused / bare:.3f} | {exposed:.3f}"
        print(f"| {extra}, {n}x{k} | {m} | {kind or 'bf16'} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
