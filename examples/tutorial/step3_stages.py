"""Asynchronous copies fill the next stages of shared memory while the tensor cores work on this one."""

import torch

import warploom as wl


class Matmul(wl.Script):
    def __call__(self, a: wl.GlobalTensor, w: wl.GlobalTensor, out: wl.GlobalTensor) -> None:
        (m, n), k = out.shape, a.shape[1]
        block_m, block_n, block_k, stages = 128, 128, 32, 4
        self.attrs.blocks = [wl.cdiv(m, block_m), wl.cdiv(n, block_n)]
        self.attrs.warps = 4
        top, left = self.blockIdx.x * block_m, self.blockIdx.y * block_n

        a_tiles = self.shared_tensor(dtype=a.dtype, shape=[stages, block_m, block_k])
        w_tiles = self.shared_tensor(dtype=w.dtype, shape=[stages, block_n, block_k])

        def start_copy(step: wl.int32) -> None:
            self.copy_async(a, a_tiles[step % stages], [top, step * block_k])  # past the end of K it reads nothing
            self.copy_async(w, w_tiles[step % stages], [left, step * block_k])
            self.copy_async_commit_group()

        total = self.register_tensor(dtype=wl.float32, shape=[block_m, block_n], init=0)
        for step in range(stages - 1):
            start_copy(step)
        for step in range(wl.cdiv(k, block_k)):
            self.copy_async_wait_group(stages - 2)
            self.sync()  # this step's stage is full, and the last step's is free
            start_copy(step + stages - 1)
            self.gemm(a_tiles[step % stages], w_tiles[step % stages].transpose(), total)
        self.store_global(out, total.to(out.dtype), offsets=[top, left])


def main(device: str) -> None:
    m, n, k = 150, 136, 200
    a, w = torch.randn(m, k, device=device).half(), torch.randn(n, k, device=device).half()
    out = torch.empty(m, n, dtype=torch.float16, device=device)
    Matmul()(a, w, out)
    torch.testing.assert_close(out, (a.float() @ w.float().T).half(), rtol=1e-3, atol=1e-3)


if __name__ == "__main__":
    with wl.simulate():  # affects only CPU tensors
        main("cuda" if torch.cuda.is_available() else "cpu")
