"""Times the GEMM of examples/matmul.py beside cuBLAS: `python benchmarks/short_gemm.py`."""

import runpy
from pathlib import Path

import torch

from warploom.runtime import timing

SIZES = 4096, 8192
Matmul = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "matmul.py"))["Matmul"]


def measure(size: int) -> dict[str, float]:
    kernel, sets = Matmul(), timing.sets_needed(3 * 2 * size * size)
    a, b, c = (torch.randn(sets, size, size, device="cuda", dtype=torch.float16) for _ in range(3))
    kernel(a[0], b[0], c[0])
    exact = a[0].float() @ b[0].float()
    assert (c[0] - exact).norm() < 3e-4 * exact.norm(), "the example's result is wrong"
    contenders = {
        "cuBLAS": lambda at: torch.matmul(a[at], b[at], out=c[at]),
        "example": lambda at: kernel(a[at], b[at], c[at]),
    }
    return timing.compare(contenders, sets)


if __name__ == "__main__":
    print(f"fp16, normally distributed, on {torch.cuda.get_device_name()} with torch {torch.__version__}")
    for size in SIZES:
        cublas, ours = measure(size).values()
        print(f"{size}^3: {ours:8.1f} us, cuBLAS {cublas:8.1f} us, {cublas / ours:.2f}x")
