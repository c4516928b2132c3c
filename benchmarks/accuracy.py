"""The greatest error of each function of real numbers on a GPU, over every float32, against torch's float64."""

import argparse
import math
from operator import attrgetter

import torch

import warploom as wl

TINY, MOST = torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).max
EVERYWHERE = (-MOST, MOST)
ACCURATE = ["exp", "exp2", "log", "log2", "sqrt", "rsqrt", "reciprocal", "tanh", "erf", "sigmoid", "sin", "cos"]

# A name, its domain, and whether its error is absolute.
CASES = [
    *((name, (-87, MOST) if name == "sigmoid" else EVERYWHERE, False) for name in ACCURATE),
    *((f"approx.{name}", EVERYWHERE, False) for name in ("exp2", "rcp", "rsqrt", "tanh")),
    ("approx.exp", (-10, 10), False),
    ("approx.exp", (-87, 87), False),
    ("approx.log2", (0.5, 2), True),
    ("approx.log2", (0, 0.5), False),
    ("approx.log2", (2, MOST), False),
    *((f"approx.{name}", (-end, end), True) for name in ("sin", "cos") for end in (math.pi, 100 * math.pi)),
]


class Apply(wl.Script):
    def __call__(self, name: str, x: wl.GlobalTensor, y: wl.GlobalTensor):
        self.attrs.blocks, self.attrs.warps = wl.cdiv(x.shape[0], 1024), 4
        start = [self.blockIdx.x * 1024]
        self.store_global(y, attrgetter(name)(self)(self.load_global(x, offsets=start, shape=[1024])), offsets=start)


def greatest_error(name: str, domain: tuple[float, float], absolute: bool, stride: int, device: str) -> float:
    """Where the input and the result are normal. A relative error is in units of the result's last place."""
    kernel, exact = Apply(), getattr(torch, name.removeprefix("approx.").replace("rcp", "reciprocal"))
    worst, chunk = torch.zeros((), dtype=torch.float64, device=device), stride << 25
    for first in range(-(2**31), 2**31, chunk):
        x = torch.arange(first, min(first + chunk, 2**31), stride, device=device).int().view(torch.float32)
        found, wanted = torch.empty_like(x), exact(x.double())
        kernel(name, x, found)
        counts = (x >= domain[0]) & (x <= domain[1]) & (x.abs() >= TINY) & (wanted.abs() <= MOST)
        error = (found - wanted).abs()
        if not absolute:
            counts &= wanted.abs() >= 2 * TINY
            error /= (wanted.abs().log2().floor() - 23).exp2()
        worst = worst.maximum(torch.where(counts, error, 0).max())
    return worst.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stride", type=int, default=1, help="take one float in this many")
    parser.add_argument("--device", default="cuda", help="`cpu` runs the simulator, and needs a large stride")
    options = parser.parse_args()
    for name, domain, absolute in CASES:
        with wl.simulate():
            error = greatest_error(name, domain, absolute, options.stride, options.device)
        print(f"{name:13} {domain[0]:9.3g} to {domain[1]:<9.3g} {error:9.3g} {'' if absolute else 'ulp'}", flush=True)


if __name__ == "__main__":
    main()
