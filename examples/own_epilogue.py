"""A library product with an epilogue of one's own: Gemma's soft cap on the logits, before they are rounded."""

import torch

import warploom as wl

CAP = 30.0
maths = wl.Class()  # has the builtins that a kernel finds on `self`


def soft_cap(logits: wl.RegisterTensor) -> wl.RegisterTensor:
    """Kernel code, which gets the fp32 sums a tile at a time."""
    return CAP * maths.tanh(logits / CAP)


def main(device: str) -> None:
    x, head = (torch.randn(rows, 256, device=device).half() for rows in (5, 320))
    packed = wl.quantize(head, "int4")
    for weight, values in (head, head.float()), (packed, packed.dequantize(torch.float32)):
        expected = CAP * torch.tanh(x.float() @ values.T / CAP)
        torch.testing.assert_close(wl.linear(x, weight, epilogue=soft_cap), expected.half(), rtol=2e-3, atol=2e-2)


if __name__ == "__main__":
    with wl.simulate():  # affects only CPU tensors
        main("cuda" if torch.cuda.is_available() else "cpu")
