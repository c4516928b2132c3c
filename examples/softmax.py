"""Softmax over rows of any length, in two passes: the first keeps a running maximum and a sum scaled to it."""

import torch

import warploom as wl


class Softmax(wl.Script):
    def __init__(self, block_rows: int = 4, block_columns: int = 512) -> None:
        super().__init__()
        self.shape = [block_rows, block_columns]

    def __call__(self, x: wl.GlobalTensor, y: wl.GlobalTensor) -> None:
        (rows, columns), (block_rows, block_columns) = x.shape, self.shape
        self.attrs.blocks = wl.cdiv(rows, block_rows)
        self.attrs.warps = 4
        top = self.blockIdx.x * block_rows

        def scores(left: wl.int32) -> wl.RegisterTensor:
            """Loads give 0 past the end of a row, where softmax needs minus infinity."""
            tile = self.load_global(x, offsets=[top, left], shape=self.shape).to(wl.float32)
            return self.where(left + self.arange(block_columns) < columns, tile, -float("inf"))

        largest = self.register_tensor(dtype=wl.float32, shape=[block_rows, 1], init=x.dtype.limits[0])
        total = self.register_tensor(dtype=wl.float32, shape=[block_rows, 1], init=0)
        for left in range(0, columns, block_columns):
            tile = scores(left)
            raised = self.maximum(largest, self.max(tile, dim=1, keepdim=True))
            total = total * self.exp(largest - raised) + self.sum(self.exp(tile - raised), dim=1, keepdim=True)
            largest = raised
        for left in range(0, columns, block_columns):
            self.store_global(y, (self.exp(scores(left) - largest) / total).to(y.dtype), offsets=[top, left])


def main(device: str) -> None:
    x = 4 * torch.randn(7, 1100, device=device).half()
    x[0, :600] = -float("inf")  # a masked prefix
    y = torch.empty_like(x)
    Softmax()(x, y)
    torch.testing.assert_close(y, x.float().softmax(dim=1).half())


if __name__ == "__main__":
    with wl.simulate():  # affects only CPU tensors
        main("cuda" if torch.cuda.is_available() else "cpu")
