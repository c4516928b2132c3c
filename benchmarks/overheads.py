"""What costs time outside the kernels: the host's part of a call, a cold compile, and loading a 4-bit layer.

python benchmarks/overheads.py        (needs a GPU)
"""

import gc
import os
import random
import statistics
import tempfile
import time
from functools import partial

import torch

import warploom as wl
from warploom import ops
from warploom.cli.problems import W4A16
from warploom.ops.api import prepare_linear


def seconds(call, repeats: int = 1, wait: bool = True) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    if wait:
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


def at_new_row_counts(weight, most: int = 2048) -> list[float]:
    """Each M once, in random order, after calls that compile and load each of the layer's kernels."""
    x = torch.randn(most, weight.shape[1], device="cuda", dtype=torch.float16)
    layer = prepare_linear(x, weight).layer
    ops.warm_up([(weight, None)], x.dtype, max_rows=most)
    seen = [most, *{layer.choice(m): m for m in range(1, most + 1)}.values()]
    for m in seen * 2:
        wl.linear(x[:m], weight)
    inputs, times = [x[:m] for m in random.Random(0).sample(range(1, most), most - 1) if m not in seen], []
    gc.collect()  # of what compiling left
    for rows in inputs:
        start = time.perf_counter()
        wl.linear(rows, weight)
        times.append(time.perf_counter() - start)
    return times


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
    buffer = w[:2, :512].clone()
    for kind in "dense", "int4":
        weight = small if kind == "dense" else wl.quantize(small, kind)
        calls[f"{kind}, x and out interleaved in one buffer"] = partial(
            wl.linear, buffer[:, :256], weight, out=buffer[:, 256:]
        )
    stacked = w[:257, :256].clone()
    calls["dense, x and the weight in one buffer"] = partial(wl.linear, stacked[:1], stacked[1:])
    rounds = [[seconds(call, 500, wait=False) for call in calls.values()] for _ in range(15)]
    for name, times in zip(calls, zip(*rounds)):
        print(f"host time of a call, {name}: {statistics.median(times) * 1e6:.1f} us")

    for name, weight in ("dense", small), *((kind, wl.quantize(small, kind)) for kind in ("int4", "fp8")):
        times = at_new_row_counts(weight)
        print(
            f"host time at an M never seen, {name}: median {statistics.median(times) * 1e6:.1f} us, "
            f"mean {statistics.mean(times) * 1e6:.1f}, longest {max(times) * 1e6:.0f}, over {len(times)} calls"
        )

    layer = W4A16((1, 28672, 4096), "cuda")
    load = partial(wl.load_weight, layer.gptq, layer.gptq_config)
    first, again = seconds(load), seconds(load, 5)
    bits = 8 * load().nbytes / layer.w.numel()
    print(f"loading a 28672x4096 GPTQ layer: {first:.3f} s at first, then {again:.3f} s; {bits:.2f} bits an element")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["WARPLOOM_CACHE_DIR"]:
        main()
