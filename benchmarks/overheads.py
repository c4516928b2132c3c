"""What costs time outside the kernels: the host's part of a call, a cold compile, and loading a 4-bit layer.

python benchmarks/overheads.py        (needs a GPU)
"""

import os
import statistics
import tempfile
import time
from functools import partial

import torch

import warploom as wl
from warploom.cli.problems import W4A16


def seconds(call, repeats: int = 1, wait: bool = True) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    if wait:
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


def main() -> None:
    w = torch.randn(4096, 4096, device="cuda", dtype=torch.float16)
    weights = {"dense": w, "int4": wl.quantize(w, "int4"), "fp8": wl.quantize(w, "fp8")}
    wl.linear(w[:3, :64], w[:8, :64])  # loads the toolchain
    print(torch.cuda.get_device_name())
    for name, weight in weights.items():
        times = [seconds(partial(wl.linear, w[:m].clone(), weight)) for m in (1, 64, 4096)]
        print(f"first call, {name}, M = 1, 64 and 4096: {', '.join(f'{value:.2f}' for value in times)} s")

    # The products are tiny, so the GPU keeps up and the queue of launches never fills.
    x, small = w[:1, :256].clone(), w[:256, :256].clone()
    calls = {"torch.matmul": partial(torch.matmul, x, small.T), "dense": partial(wl.linear, x, small)}
    calls |= {kind: partial(wl.linear, x, wl.quantize(small, kind)) for kind in ("int4", "fp8")}
    rounds = [[seconds(call, 500, wait=False) for call in calls.values()] for _ in range(15)]
    for name, times in zip(calls, zip(*rounds)):
        print(f"host time of a call, {name}: {statistics.median(times) * 1e6:.1f} us")

    layer = W4A16((1, 28672, 4096), "cuda")
    load = partial(wl.load_weight, layer.gptq, layer.gptq_config)
    first, again = seconds(load), seconds(load, 5)
    bits = 8 * load().nbytes / layer.w.numel()
    print(f"loading a 28672x4096 GPTQ layer: {first:.3f} s at first, then {again:.3f} s; {bits:.2f} bits an element")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["WARPLOOM_CACHE_DIR"]:
        main()
