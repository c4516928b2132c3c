"""e2m1 and e8m0, against their tables."""

import math

import torch
from machines import also_on_host

import warploom as wl

SIZES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


@also_on_host
def test_every_code_widens(machine):
    def widen(self, codes: ~wl.uint8, out: ~wl.float32):
        self.begin()
        tile = self.read(codes, 256)
        self.write(out, self.view(tile, dtype=wl.float8_e8m0fnu), 0)
        self.write(out, self.view(tile & 15 | tile << 4, dtype=wl.float4_e2m1fn).reshape(256, 2)[:, 1] * 2, 1)

    powers, doubled = machine.result(widen, torch.arange(256).byte(), shape=[2, 256], dtype=torch.float32)
    assert powers[:255].tolist() == [2.0**exponent for exponent in range(-127, 128)] and powers[255].isnan()
    assert (doubled / 2).tolist() == [*SIZES, *(-size for size in SIZES)] * 16


@also_on_host
def test_narrowing_rounds_and_saturates(machine):
    def narrow(self, x: ~wl.float32, out: ~wl.float32):
        self.begin()
        tile = self.read(x, 16)
        self.write(out, tile.to(wl.float4_e2m1fn), 0)
        self.write(out, tile.to(wl.float8_e8m0fnu), 1)

    least = 2.0**-127
    x = [
        0.25,
        0.75,
        1.25,
        1.75,
        2.5,
        3.5,
        5,
        7,
        -2.5,
        0,
        1.25 * least,
        1.5 * least,
        3e38,
        math.inf,
        -math.inf,
        math.nan,
    ]
    e2m1, e8m0 = machine.result(narrow, torch.tensor(x), shape=[2, 16], dtype=torch.float32)
    assert e2m1.tolist() == [0, 1, 1, 2, 2, 4, 4, 6, -2, 0, 0, 0, 6, 6, -6, 6]
    assert e8m0[:15].tolist() == [0.25, 1, 1, 2, 2, 4, 4, 8, least, least, least, 2 * least, 2.0**127, 2.0**127, least]
    assert e8m0[15].isnan()
