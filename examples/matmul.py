"""One GEMM for every GPU: it becomes cp.async + mma.sync, TMA + wgmma, TMA + tcgen05, or MFMA."""

import torch

import warploom as wl
from warploom.pipeline import Load, banded_tile, pipelined


class Matmul(wl.Script):
    def __call__(self, a: wl.GlobalTensor, b: wl.GlobalTensor, c: wl.GlobalTensor) -> None:
        (m, n), k = c.shape, a.shape[1]
        block_m, block_n, block_k = 128, 256, 64
        rows, columns = wl.cdiv(m, block_m), wl.cdiv(n, block_n)
        self.attrs.blocks = rows * columns
        self.attrs.warps = 8
        row, column = banded_tile(self.blockIdx.x, rows, columns, band=16)
        top, left = row * block_m, column * block_n

        a_tiles = Load(a, [block_m, block_k], lambda step: [top, step * block_k])
        b_tiles = Load(b, [block_k, block_n], lambda step: [step * block_k, left])
        total = self.accumulator([block_m, block_n])
        for a_tile, b_tile in pipelined(wl.cdiv(k, block_k), a_tiles, b_tiles):
            self.gemm(a_tile, b_tile, total)
        c_tile = self.shared_tensor(dtype=c.dtype, shape=[block_m, block_n])  # joins threads' scraps into whole lines
        self.store_shared(c_tile, total.read().to(c.dtype))
        self.sync()
        self.store_global(c, self.load_shared(c_tile), offsets=[top, left])


def main(device: str) -> None:
    m, n, k = 150, 264, 328
    a, b = torch.randn(m, k, device=device).half(), torch.randn(k, n, device=device).half()
    c = torch.empty(m, n, dtype=torch.float16, device=device)
    Matmul()(a, b, c)
    torch.testing.assert_close(c, (a.float() @ b.float()).half(), rtol=1e-3, atol=1e-3)


if __name__ == "__main__":
    with wl.simulate():  # affects only CPU tensors
        main("cuda" if torch.cuda.is_available() else "cpu")
