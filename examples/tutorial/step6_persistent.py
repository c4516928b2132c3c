"""A block stays on each multiprocessor and takes tile after tile, so loads and stores overlap the products."""

from collections.abc import Iterator

import torch

import warploom as wl
from warploom.pipeline import DeferredOutbox, Ring, banded_tile

TARGETS = ["sm_90a"]


class Matmul(wl.Script):
    def __call__(self, a: wl.GlobalTensor, w: wl.GlobalTensor, out: wl.GlobalTensor) -> None:
        (m, n), k = out.shape, a.shape[1]
        block_m, block_n, block_k, stages = 128, 256, 64, 4
        rows, columns = wl.cdiv(m, block_m), wl.cdiv(n, block_n)
        self.attrs.blocks = min(rows * columns, self.target.sms)
        self.attrs.warps = 12

        ring = Ring(stages, consumer_warps=8)
        a_tiles, w_tiles = ring.tiles(a.dtype, [block_m, block_k]), ring.tiles(w.dtype, [block_n, block_k])
        staging = self.shared_tensor(dtype=out.dtype, shape=[2, 2, 64, 64])  # two buffers for each consumer

        def corners() -> Iterator[tuple[wl.int32, wl.int32]]:
            for tile in range(self.blockIdx.x, rows * columns, self.gridDim.x):
                row, column = banded_tile(tile, rows, columns, band=16)
                yield row * block_m, column * block_n

        with self.warp_group(8, 4):
            self.set_registers(40)
            with self.single_warp():
                cursor = ring.cursor()
                for top, left in corners():
                    for depth in range(0, k, block_k):
                        for stage, full in ring.fill(cursor):
                            self.tma.global_to_shared(src=a, dst=a_tiles[stage], offsets=[top, depth], mbarrier=full)
                            self.tma.global_to_shared(src=w, dst=w_tiles[stage], offsets=[left, depth], mbarrier=full)

        with self.warp_group(0, 8), self.split_warps(4) as consumer:
            self.set_registers(232)
            cursor, total = ring.cursor(), self.accumulator([64, block_n])
            outbox = DeferredOutbox(out, staging[consumer], total.shape)
            for top, left in corners():
                previous = 0
                for depth in range(0, k, block_k):
                    stage = ring.take(cursor)
                    own_rows = a_tiles[stage, consumer * 64 : consumer * 64 + 64]
                    self.gemm(own_rows, w_tiles[stage].transpose(), total, accumulate=depth > 0)
                    total.wait(1)
                    if depth > 0:
                        ring.release(previous)
                    previous = stage
                    with self.region("send"):
                        outbox.send_next()  # a piece of the last tile leaves while this product runs
                total.wait()
                ring.release(previous)
                with self.region("epilogue"):
                    outbox.send_rest()
                    outbox.put(total.read().to(out.dtype), top + consumer * 64, left)
            outbox.close()


def main(device: str) -> None:
    m, n, k = 150, 264, 328
    a, w = torch.randn(m, k, device=device).half(), torch.randn(n, k, device=device).half()
    out = torch.empty(m, n, dtype=torch.float16, device=device)
    Matmul()(a, w, out)
    torch.testing.assert_close(out, (a.float() @ w.float().T).half(), rtol=1e-3, atol=1e-3)


if __name__ == "__main__":
    with wl.simulate():  # affects only CPU tensors
        main("cuda" if torch.cuda.is_available() else "cpu")
