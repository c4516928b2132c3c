"""Warps take roles: one keeps a ring of stages full, and two warpgroups keep the tensor cores busy."""

import torch

import warploom as wl
from warploom.pipeline import Ring

TARGETS = ["sm_90a"]


class Matmul(wl.Script):
    def __call__(self, a: wl.GlobalTensor, w: wl.GlobalTensor, out: wl.GlobalTensor) -> None:
        (m, n), k = out.shape, a.shape[1]
        block_m, block_n, block_k, stages = 128, 256, 64, 4
        self.attrs.blocks = [wl.cdiv(m, block_m), wl.cdiv(n, block_n)]
        self.attrs.warps = 12
        top, left = self.blockIdx.x * block_m, self.blockIdx.y * block_n

        ring = Ring(stages, consumer_warps=8)
        a_tiles, w_tiles = ring.tiles(a.dtype, [block_m, block_k]), ring.tiles(w.dtype, [block_n, block_k])

        with self.warp_group(8, 4):
            self.set_registers(40)  # registers move between whole warpgroups, so the producer brings three idle warps
            with self.single_warp():
                cursor = ring.cursor()
                for depth in range(0, k, block_k):
                    for stage, full in ring.fill(cursor):
                        self.tma.global_to_shared(src=a, dst=a_tiles[stage], offsets=[top, depth], mbarrier=full)
                        self.tma.global_to_shared(src=w, dst=w_tiles[stage], offsets=[left, depth], mbarrier=full)

        with self.warp_group(0, 8):
            self.set_registers(232)
            cursor, total = ring.cursor(), self.accumulator([block_m, block_n])
            previous = 0
            for depth in range(0, k, block_k):
                stage = ring.take(cursor)
                self.gemm(a_tiles[stage], w_tiles[stage].transpose(), total)
                total.wait(1)  # this product stays in flight, and the one before has finished with its stage
                if depth > 0:
                    ring.release(previous)
                previous = stage
            total.wait()
            self.store_global(out, total.read().to(out.dtype), offsets=[top, left])


def main(device: str) -> None:
    m, n, k = 150, 264, 328
    a, w = torch.randn(m, k, device=device).half(), torch.randn(n, k, device=device).half()
    out = torch.empty(m, n, dtype=torch.float16, device=device)
    Matmul()(a, w, out)
    torch.testing.assert_close(out, (a.float() @ w.float().T).half(), rtol=1e-3, atol=1e-3)


if __name__ == "__main__":
    with wl.simulate():  # affects only CPU tensors
        main("cuda" if torch.cuda.is_available() else "cpu")
