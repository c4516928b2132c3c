"""Operands pass through shared memory, so that a block reads each of them once, 16 bytes at a time."""

import torch

import warploom as wl


class Matmul(wl.Script):
    def __call__(self, a: wl.GlobalTensor, w: wl.GlobalTensor, out: wl.GlobalTensor) -> None:
        (m, n), k = out.shape, a.shape[1]
        block_m, block_n, block_k = 128, 128, 64
        self.attrs.blocks = [wl.cdiv(m, block_m), wl.cdiv(n, block_n)]
        self.attrs.warps = 4
        top, left = self.blockIdx.x * block_m, self.blockIdx.y * block_n

        a_tile = self.shared_tensor(dtype=a.dtype, shape=[block_m, block_k])
        w_tile = self.shared_tensor(dtype=w.dtype, shape=[block_n, block_k])
        total = self.register_tensor(dtype=wl.float32, shape=[block_m, block_n], init=0)
        for depth in range(0, k, block_k):
            self.store_shared(a_tile, self.load_global(a, offsets=[top, depth], shape=[block_m, block_k]))
            self.store_shared(w_tile, self.load_global(w, offsets=[left, depth], shape=[block_n, block_k]))
            self.sync()  # every thread's part has been written
            self.gemm(a_tile, w_tile.transpose(), total)
            self.sync()  # and read, before the next trip overwrites it
        self.store_global(out, total.to(out.dtype), offsets=[top, left])


def main(device: str) -> None:
    m, n, k = 150, 136, 136
    a, w = torch.randn(m, k, device=device).half(), torch.randn(n, k, device=device).half()
    out = torch.empty(m, n, dtype=torch.float16, device=device)
    Matmul()(a, w, out)
    torch.testing.assert_close(out, (a.float() @ w.float().T).half(), rtol=1e-3, atol=1e-3)


if __name__ == "__main__":
    with wl.simulate():  # affects only CPU tensors
        main("cuda" if torch.cuda.is_available() else "cpu")
