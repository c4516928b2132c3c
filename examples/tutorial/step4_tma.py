"""One thread asks Hopper's copy engine for whole tiles, and a barrier for each stage counts the bytes in."""

import torch

import warploom as wl

TARGETS = ["sm_90a"]


class Matmul(wl.Script):
    def __call__(self, a: wl.GlobalTensor, w: wl.GlobalTensor, out: wl.GlobalTensor) -> None:
        (m, n), k = out.shape, a.shape[1]
        block_m, block_n, block_k, stages = 128, 128, 64, 3
        self.attrs.blocks = [wl.cdiv(m, block_m), wl.cdiv(n, block_n)]
        self.attrs.warps = 4
        top, left = self.blockIdx.x * block_m, self.blockIdx.y * block_n

        a_tiles = self.shared_tensor(dtype=a.dtype, shape=[stages, block_m, block_k])
        w_tiles = self.shared_tensor(dtype=w.dtype, shape=[stages, block_n, block_k])
        full = self.mbarrier.alloc(counts=[1] * stages)
        steps = wl.cdiv(k, block_k)

        def start_copy(step: wl.int32) -> None:
            stage, depth = step % stages, step * block_k
            with self.single_thread():
                self.mbarrier.arrive_and_expect_tx(full[stage], a_tiles[stage].nbytes + w_tiles[stage].nbytes)
                self.tma.global_to_shared(src=a, dst=a_tiles[stage], offsets=[top, depth], mbarrier=full[stage])
                self.tma.global_to_shared(src=w, dst=w_tiles[stage], offsets=[left, depth], mbarrier=full[stage])

        total = self.register_tensor(dtype=wl.float32, shape=[block_m, block_n], init=0)
        for step in range(min(stages, steps)):
            start_copy(step)
        for step in range(steps):
            lap, stage = divmod(step, stages)
            self.mbarrier.wait(full[stage], lap % 2)
            self.gemm(a_tiles[stage], w_tiles[stage].transpose(), total)
            self.sync()  # every warp is done with the stage, and has seen this phase of its barrier
            if step + stages < steps:
                start_copy(step + stages)
        self.store_global(out, total.to(out.dtype), offsets=[top, left])


def main(device: str) -> None:
    m, n, k = 150, 136, 328
    a, w = torch.randn(m, k, device=device).half(), torch.randn(n, k, device=device).half()
    out = torch.empty(m, n, dtype=torch.float16, device=device)
    Matmul()(a, w, out)
    torch.testing.assert_close(out, (a.float() @ w.float().T).half(), rtol=1e-3, atol=1e-3)


if __name__ == "__main__":
    with wl.simulate():  # affects only CPU tensors
        main("cuda" if torch.cuda.is_available() else "cpu")
