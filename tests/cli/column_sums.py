"""A script whose kernel needs all that a launcher can do: an assumption, clusters, scratch and a dependent launch."""

import torch

import warploom as wl
from warploom import float32, int32


class ColumnSums(wl.Script):
    def __call__(self, x: ~float32, rows: int32, width: int, scale: float32, y: ~float32):
        self.assume(rows % 2 == 0)
        self.attrs.blocks, self.attrs.warps, row = rows, 1, self.blockIdx.x
        if self.target.has("cluster"):
            self.attrs.cluster_blocks = 2
        self.wait_for_previous_kernel()
        turn = self.global_tensor(int32, [1], requires_clean=True)[0].item_ptr()
        sums = self.global_tensor(float32, [rows, width], requires_clean=False)
        total = scale * self.load_global(self.global_view(x, shape=[rows, width]), offsets=[row, 0], shape=[width])
        self.lock_semaphore(turn, row)
        total += self.load_global(sums, offsets=[row - 1, 0], shape=[width])
        self.store_global(sums, total, offsets=[row, 0])
        if row == rows - 1:
            self.store_global(self.global_view(y, shape=[width]), total, offsets=[0])
        self.sync()
        self.release_semaphore(turn, (row + 1) % rows)


if __name__ == "__main__":
    x, y = torch.rand(4, 32, device="cuda"), torch.zeros(32).cuda()
    ColumnSums()(x, 4, 32, 2.0, y)
    torch.cuda.synchronize()
    torch.testing.assert_close(y, 2 * x.sum(0))
