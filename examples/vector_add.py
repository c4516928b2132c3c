"""The smallest kernel: each block adds one tile of two vectors."""

import torch

import warploom as wl


class VectorAdd(wl.Script):
    def __init__(self, block: int = 1024) -> None:
        super().__init__()
        self.block = block

    def __call__(self, a: wl.GlobalTensor, b: wl.GlobalTensor, c: wl.GlobalTensor) -> None:
        self.attrs.blocks = wl.cdiv(c.shape[0], self.block)
        self.attrs.warps = 4
        start = self.blockIdx.x * self.block
        x = self.load_global(a, offsets=[start], shape=[self.block])
        y = self.load_global(b, offsets=[start], shape=[self.block])
        self.store_global(c, x + y, offsets=[start])


def main(device: str) -> None:
    a, b = torch.randn(2, 5000, device=device)
    c = torch.empty_like(a)
    VectorAdd()(a, b, c)
    torch.testing.assert_close(c, a + b)


if __name__ == "__main__":
    with wl.simulate():  # affects only CPU tensors
        main("cuda" if torch.cuda.is_available() else "cpu")
