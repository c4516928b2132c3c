"""The portable GEMM with an epilogue of its own: `c += relu(a @ b + bias) ** 2`, rounded once."""

import torch

import warploom as wl
from warploom.pipeline import Load, pipelined


class SquaredRelu(wl.Script):
    def __call__(
        self, a: wl.GlobalTensor, b: wl.GlobalTensor, c: wl.GlobalTensor, bias: wl.GlobalTensor | None
    ) -> None:
        block_m, block_n, block_k = 128, 128, 64
        self.attrs.blocks, self.attrs.warps = [wl.cdiv(c.shape[0], block_m), wl.cdiv(c.shape[1], block_n)], 8
        top, left = self.blockIdx.x * block_m, self.blockIdx.y * block_n

        a_tiles = Load(a, [block_m, block_k], lambda step: [top, step * block_k])
        b_tiles = Load(b, [block_k, block_n], lambda step: [step * block_k, left])
        total = self.accumulator([block_m, block_n])
        for a_tile, b_tile in pipelined(wl.cdiv(a.shape[1], block_k), a_tiles, b_tiles):
            self.gemm(a_tile, b_tile, total)

        # The epilogue is ordinary tile code. Its loads take whatever layout the tensor cores gave the sum.
        shift = 0.0 if bias is None else self.load_global(bias, offsets=[left], shape=[block_n]).to(wl.float32)
        residual = self.load_global(c, offsets=[top, left], shape=[block_m, block_n])
        active = self.maximum(total.read() + shift, 0.0)
        self.store_global(c, (residual.to(wl.float32) + active * active).to(c.dtype), offsets=[top, left])


def main(device: str) -> None:
    m, n, k = 150, 136, 200
    a, b, bias, c = (torch.randn(shape, device=device).half() for shape in [(m, k), (k, n), (n,), (m, n)])
    expected = c + (a.float() @ b.float() + bias).relu() ** 2
    SquaredRelu()(a, b, c, bias)  # `c` holds the residual, and then the result
    torch.testing.assert_close(c, expected.half(), rtol=1e-3, atol=1e-3)


if __name__ == "__main__":
    with wl.simulate():  # affects only CPU tensors
        main("cuda" if torch.cuda.is_available() else "cpu")
