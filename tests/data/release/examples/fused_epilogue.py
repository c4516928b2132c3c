"""The portable GEMM with an epilogue of its own: `c = residual + relu(a @ b + bias) ** 2`, rounded once."""

import torch

import warploom as wl
from warploom import float16, float32, int32
from warploom.pipeline import Load, pipelined


class SquaredRelu(wl.Script):
    def __call__(self, m: int32, n: int, k: int, a_ptr: ~float16, b_ptr: ~float16, bias_ptr: ~float16, c_ptr: ~float16):
        block_m, block_n, block_k = 128, 128, 64
        self.attrs.blocks, self.attrs.warps = [wl.cdiv(m, block_m), wl.cdiv(n, block_n)], 8
        top, left = self.blockIdx.x * block_m, self.blockIdx.y * block_n

        a = Load(self.global_view(a_ptr, shape=[m, k]), [block_m, block_k], lambda step: [top, step * block_k])
        b = Load(self.global_view(b_ptr, shape=[k, n]), [block_k, block_n], lambda step: [step * block_k, left])
        total = self.accumulator([block_m, block_n])
        for a_tile, b_tile in pipelined(wl.cdiv(k, block_k), a, b):
            self.gemm(a_tile, b_tile, total)

        # The epilogue is ordinary tile code. Its loads take whatever layout the tensor cores gave the sum.
        bias = self.load_global(self.global_view(bias_ptr, shape=[n]), offsets=[left], shape=[block_n])
        c = self.global_view(c_ptr, shape=[m, n])
        residual = self.load_global(c, offsets=[top, left], shape=[block_m, block_n])
        active = self.maximum(total.read() + bias.to(float32), 0.0)
        self.store_global(c, (residual.to(float32) + active * active).to(float16), offsets=[top, left])


def main(device: str) -> None:
    m, n, k = 150, 136, 200
    a, b, bias, c = (torch.randn(shape, device=device).half() for shape in [(m, k), (k, n), (n,), (m, n)])
    expected = c + (a.float() @ b.float() + bias).relu() ** 2
    SquaredRelu()(m, n, k, a, b, bias, c)  # `c` holds the residual, and then the result
    torch.testing.assert_close(c, expected.half(), rtol=1e-3, atol=1e-3)


if __name__ == "__main__":
    with wl.simulate():  # affects only CPU tensors
        main("cuda" if torch.cuda.is_available() else "cpu")
