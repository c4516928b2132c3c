"""Checks each step of the tutorial on a square fp16 product, and times it beside cuBLAS."""

import argparse
import runpy
from pathlib import Path

import torch

from warploom.runtime.modes import precompile
from warploom.runtime.timing import compare, sets_needed

STEPS = sorted((Path(__file__).parents[1] / "examples" / "tutorial").glob("step*.py"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", type=int, nargs="?", default=4096)
    size = parser.parse_args().size
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        parser.error("the last steps need a Hopper GPU")

    sets = sets_needed(3 * size * size * 2)
    a, w, out = torch.randn(3, sets, size, size, dtype=torch.float16, device="cuda")
    contenders = {}
    for path in STEPS:
        kernel = runpy.run_path(str(path))["Matmul"]()
        contenders[path.stem] = lambda i, kernel=kernel: kernel(a[i], w[i], out[i])
    with precompile():
        for call in contenders.values():
            call(0)
    contenders["cuBLAS"] = lambda i: torch.matmul(a[i], w[i].T, out=out[i])

    expected = a[0].double() @ w[0].double().T
    for name, call in contenders.items():
        out[0].zero_()
        call(0)
        error = (out[0] - expected).norm() / expected.norm()
        assert error < 3e-4, f"{name} is off by {error:.1e}, more than rounding to fp16 explains"

    times = compare(contenders, sets)
    print(f"{torch.cuda.get_device_name()}, M = N = K = {size}, fp16, normal random operands\n")
    print("| Step | us | TFLOP/s | Speed against cuBLAS |\n|---|--:|--:|--:|")
    for name, time in times.items():
        print(f"| {name} | {time:.1f} | {2 * size**3 / time / 1e6:.0f} | {times['cuBLAS'] / time:.2f}x |")


if __name__ == "__main__":
    main()
