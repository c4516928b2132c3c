"""A peer for the batched suite: the Triton kernel that anyone would write first, tuned over a few tiles."""

import torch
import triton
import triton.language as tl

_TILES = (32, 32, 64, 2), (32, 32, 256, 4), (64, 64, 32, 4), (64, 64, 64, 4), (128, 128, 64, 8), (128, 256, 64, 8)


@triton.autotune(
    [triton.Config({"TILE_M": m, "TILE_N": n, "TILE_K": k}, num_warps=warps) for m, n, k, warps in _TILES],
    key=["m", "n", "k"],
)
@triton.jit
def _kernel(
    x: tl.tensor,
    w: tl.tensor,
    out: tl.tensor,
    m: tl.constexpr,
    n: tl.constexpr,
    k: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    batch = tl.program_id(2).to(tl.int64)
    rows = tl.program_id(1) * TILE_M + tl.arange(0, TILE_M)[:, None]
    columns = tl.program_id(0) * TILE_N + tl.arange(0, TILE_N)[None, :]
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for start in range(0, k, TILE_K):
        depth = start + tl.arange(0, TILE_K)
        x_tile = tl.load(x + batch * m * k + rows * k + depth[None, :], (rows < m) & (depth[None, :] < k), 0.0)
        w_tile = tl.load(w + batch * n * k + columns * k + depth[:, None], (columns < n) & (depth[:, None] < k), 0.0)
        total = tl.dot(x_tile, w_tile, total)
    tl.store(out + batch * m * n + rows * n + columns, total, (rows < m) & (columns < n))


def batched_matmul(x: torch.Tensor, w: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    """`x @ w.mT` for contiguous tensors with one batch axis."""
    batch, m, n = out.shape
    launch = _kernel[lambda tile: (triton.cdiv(n, tile["TILE_N"]), triton.cdiv(m, tile["TILE_M"]), batch)]
    launch(x, w, out, m, n, x.shape[-1])
    return out
