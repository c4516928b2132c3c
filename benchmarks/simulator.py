"""What the simulator costs: processor seconds for `wl.matmul` with every check on, as the work grows.

OMP_NUM_THREADS=1 python benchmarks/simulator.py
"""

import time

import torch

import warploom as wl
from warploom.targets import MAIN_TARGETS

SHAPES = ((256, 256, 512), (256, 256, 2048), (512, 512, 2048), (1024, 1024, 2048))


def seconds(target: str, m: int, n: int, k: int) -> float:
    """Lowering the kernel is included, if no earlier shape has used it."""
    a, b = torch.randn(m, k).half(), torch.randn(k, n).half()
    start = time.process_time()
    with wl.simulate(target):
        product = wl.matmul(a, b)
    elapsed = time.process_time() - start
    torch.testing.assert_close(product, (a.float() @ b.float()).half(), rtol=2e-3, atol=2e-3)
    return elapsed


if __name__ == "__main__":
    print(f"{'M x N x K':16}", *(f"{target:>8}" for target in MAIN_TARGETS))
    for shape in SHAPES:
        print(f"{'x'.join(map(str, shape)):16}", *(f"{seconds(t, *shape):8.1f}" for t in MAIN_TARGETS), flush=True)
