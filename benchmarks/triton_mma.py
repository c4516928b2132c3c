"""The usual Triton product, autotuned, and held to the instructions of Ampere: cp.async and mma.sync."""

import os
from functools import partial

import torch
import triton
import triton.language as tl
from triton.testing import do_bench

os.environ["DISABLE_MMA_V3"] = "1"  # Triton reads it when compiling, and keys its cache on it

# As (M, N, K, warps, stages). All fit an A100.
TILES = [
    (16, 32, 256, 2, 4),
    (16, 64, 128, 4, 6),
    (64, 64, 64, 4, 5),
    (64, 128, 64, 4, 4),
    (128, 128, 32, 4, 4),
    (128, 128, 64, 4, 3),
    (128, 256, 64, 8, 3),
    (256, 128, 64, 8, 3),
]
BAND = tl.constexpr(8)  # rows of tiles that share the weights in L2


@triton.autotune(
    [triton.Config({"TILE_M": m, "TILE_N": n, "TILE_K": k}, num_warps=w, num_stages=s) for m, n, k, w, s in TILES],
    key=["m", "n", "k"],
    do_bench=partial(do_bench, warmup=1, rep=5),
)
@triton.jit(do_not_specialize=["m"])
def _kernel(x, w, out, m, n, k, TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr):
    per_band = BAND * tl.cdiv(n, TILE_N)
    top, within = tl.program_id(0) // per_band * BAND, tl.program_id(0) % per_band
    height = tl.minimum(tl.cdiv(m, TILE_M) - top, BAND)
    rows = (top + within % height) * TILE_M + tl.arange(0, TILE_M)[:, None]
    columns = within // height * TILE_N + tl.arange(0, TILE_N)[None, :]
    of_x = x + rows % m * k + tl.arange(0, TILE_K)[None, :]
    of_w = w + columns * k + tl.arange(0, TILE_K)[:, None]
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for _ in range(0, k, TILE_K):
        total = tl.dot(tl.load(of_x), tl.load(of_w), total)
        of_x += TILE_K
        of_w += TILE_K
    tl.store(out + rows * n + columns, total.to(out.dtype.element_ty), rows < m)


def compile_all(dtype: torch.dtype) -> None:
    """Launches nothing."""
    for kernel in _kernel.warmup(dtype, dtype, dtype, 256, 256, 256, grid=(1,)):
        assert "mma.sync" in kernel.asm["ptx"] and "wgmma" not in kernel.asm["ptx"]


def linear(x: torch.Tensor, w: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    """`x @ w.T` for contiguous matrices. N and K are multiples of 256, which spares it all masks on loads."""
    (m, n), k = out.shape, x.shape[1]
    assert n % 256 == k % 256 == 0
    kernel = _kernel[lambda tile: (triton.cdiv(m, tile["TILE_M"]) * (n // tile["TILE_N"]),)](x, w, out, m, n, k)
    assert "wgmma" not in kernel.asm["ptx"]
    return out
