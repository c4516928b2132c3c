"""RMS norm with a residual, as in a transformer: `residual += x`, and `out` is the normalised residual."""

import torch

import warploom as wl
from warploom import GlobalTensor, float32


class RmsNorm(wl.Script):
    """A block holds a row in registers, so that each element is read once."""

    def __init__(self, width: int, epsilon: float = 1e-6):
        self.width, self.epsilon = width, epsilon

    def __call__(self, x: GlobalTensor, residual: GlobalTensor, weight: GlobalTensor, out: GlobalTensor) -> None:
        self.assume(x.shape == residual.shape == out.shape and x.shape[1] == weight.shape[0] == self.width)
        self.attrs.blocks, self.attrs.warps = x.shape[0], 4
        row = self.blockIdx.x

        def load(vector: GlobalTensor) -> wl.RegisterTensor:
            """The tile is a whole number of 16-byte pieces for each thread. Past the row's end it is zero."""
            return self.load_global(vector, offsets=[0], shape=[wl.cdiv(self.width, 1024) * 1024]).to(float32)

        total, gain = load(x[row]) + load(residual[row]), load(weight)
        self.store_global(residual[row], total.to(residual.dtype), offsets=[0])
        scale = self.rsqrt(self.sum(total * total) / self.width + self.epsilon)
        self.store_global(out[row], (total * scale * gain).to(out.dtype), offsets=[0])


def main(device: str) -> None:
    x, residual, out = torch.randn(3, 5, 896, device=device).bfloat16()
    weight, total = torch.randn(896, device=device).bfloat16(), x.float() + residual
    RmsNorm(width=896)(x, residual, weight, out)
    torch.testing.assert_close(residual, total.bfloat16())
    torch.testing.assert_close(out, torch.nn.functional.rms_norm(total, [896], weight.float(), 1e-6).bfloat16())


if __name__ == "__main__":
    with wl.simulate():  # affects only CPU tensors
        main("cuda" if torch.cuda.is_available() else "cpu")
