"""Running sums, and putting elements in order, against NumPy."""

import math

import numpy as np
import pytest
import torch
from machines import Machine, also_on_host, on_both, script
from random_source import random_layout

from warploom import float32, int32, int64
from warploom.layout import local, spatial
from warploom.runtime.arguments import FROM_TORCH

SPECIAL = [0.0, -0.0, math.inf, -math.inf, math.nan, -math.nan, 1e-40, -1e-40]


def crowded(shape, dtype):
    """Values with many ties, and with their type's extremes."""
    if dtype.is_floating_point:
        pool = torch.tensor([*SPECIAL, *np.linspace(-3, 3, 12)], dtype=torch.float64).to(dtype)
    elif dtype is torch.bool:
        pool = torch.tensor([False, True])
    else:
        pool = torch.tensor([torch.iinfo(dtype).min, torch.iinfo(dtype).max, 0, 1, 5, 100], dtype=dtype)
    return pool[torch.randint(len(pool), shape, generator=torch.Generator().manual_seed(0))]


def stable_order(x, dim, descending):
    values = x.double().numpy()
    return torch.tensor(np.argsort(-values if descending else values, dim, kind="stable"))


def bits(x):
    return torch.where(x.isnan(), math.nan, x.double()).view(torch.int64)


def check_order(machine, shape, dim, dtype, warps, descending, k=None, seed=None):
    kind, x = FROM_TORCH[dtype], crowded(shape, dtype)
    layout = None if seed is None else random_layout(seed, shape, warps * machine.target.warp_size)
    order = stable_order(x, dim, descending).narrow(dim, 0, k or shape[dim])
    values, indices, best = (torch.zeros(order.shape, dtype=each) for each in (dtype, torch.int32, torch.int32))

    def kernel(self, x_ptr: ~kind, values: ~kind, indices: ~int32, best: ~int32):
        self.begin(warps)
        x = self.read(x_ptr, *shape)
        if layout is not None:
            self.annotate_layout(x, layout)
        found = self.topk(x, k, dim=dim, largest=descending) if k else self.sort(x, dim=dim, descending=descending)
        self.write(values, found.values)
        self.write(indices, found.indices)
        first = (self.argmax if descending else self.argmin)(x, dim=dim, keepdim=True)
        self.write(best, first.broadcast_to(*order.shape))

    machine.run(kernel, x, values, indices, best)
    assert indices.tolist() == order.tolist()
    assert torch.equal(bits(values), bits(x.gather(dim, order)))
    assert best.tolist() == order.narrow(dim, 0, 1).expand(order.shape).tolist()


@also_on_host
@pytest.mark.parametrize("k", [None, 5], ids=["sort", "topk"])
def test_ties_go_to_the_lower_index_and_nans_come_last(machine, k):
    check_order(machine, (6, 24), 1, torch.float32, 2, True, k)


@on_both
@pytest.mark.parametrize(
    ("shape", "dim", "dtype", "warps", "descending", "k", "seed"),
    [
        ((256,), 0, torch.bfloat16, 2, False, None, None),
        ((7, 12), 0, torch.int64, 3, True, None, 1),
        ((2, 8, 3), 1, torch.float64, 1, False, 8, 2),
        ((4, 60), -1, torch.int8, 4, True, 20, None),
        ((3, 10), 1, torch.uint8, 1, False, 10, 3),
        ((5, 1), 1, torch.bool, 1, True, None, None),
    ],
    ids=str,
)
def test_any_size_type_and_layout_is_put_in_order(machine, shape, dim, dtype, warps, descending, k, seed):
    check_order(machine, shape, dim, dtype, warps, descending, k, seed)


def test_argmax_of_a_whole_tile_and_of_nans():
    def kernel(self, x_ptr: ~float32, out: ~int32):
        self.begin()
        x = self.read(x_ptr, 2, 3)
        self.record(out, self.argmax(x).item(), self.argmin(x, keepdim=True)[0, 0], *self.argmax(x, dim=1))

    x = torch.tensor([[math.nan] * 3, [math.nan, -math.inf, 7]])
    assert Machine("sm_80").result(kernel, x, shape=[4]).tolist() == [5, 4, 0, 2]


@on_both
@pytest.mark.parametrize(
    ("shape", "dim", "dtype", "warps", "seed"),
    [
        ((1024,), 0, torch.float32, 4, None),
        ((24, 40), 0, torch.float16, 3, None),
        ((6, 96), 1, torch.int64, 3, 4),
        ((3, 10, 8), 1, torch.float64, 5, 5),
        ((448,), 0, torch.int32, 4, None),
        ((37,), 0, torch.bool, 1, None),
        ((68, 2), 0, torch.int8, 2, 6),
    ],
    ids=str,
)
def test_running_sums(machine, shape, dim, dtype, warps, seed):
    kind = FROM_TORCH[dtype]
    layout = None if seed is None else random_layout(seed, shape, warps * machine.target.warp_size)

    def kernel(self, x_ptr: ~kind, out: ~int64):
        self.begin(warps)
        x = self.read(x_ptr, *shape)
        if layout is not None:
            self.annotate_layout(x, layout)
        self.write(out, self.cumsum(x, dim=dim))
        self.write(out, self.cumsum(x, dim=dim, exclusive=True), 1)

    x = torch.randint(-3, 80, shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    x = x << 33 | 1 << 31 if dtype is torch.int64 else x
    sums = x.long().cumsum(dim)
    assert torch.equal(
        machine.result(kernel, x, shape=[2, *shape], dtype=torch.int64), torch.stack([sums, sums - x.long()])
    )


@on_both
def test_an_infinity_reaches_only_the_sums_after_it(machine):
    def kernel(self, x_ptr: ~float32, out: ~float32):
        self.begin()
        self.write(out, self.cumsum(self.read(x_ptr, 256), exclusive=True))

    x = torch.ones(256)
    x[150] = math.inf
    out = machine.result(kernel, x, shape=[256], dtype=x.dtype)
    assert out.tolist() == [*range(151), *[math.inf] * 105] and not out.signbit().any()


def test_part_of_a_warp_scans_and_sorts():
    def kernel(self, out: ~int32):
        self.begin()
        with self.thread_group(8, 8):
            self.write(out, self.cumsum(self.sort(-self.arange(16)).indices))

    assert Machine("sm_90a").result(kernel, shape=[16]).tolist() == np.arange(16)[::-1].cumsum().tolist()


def test_rows_within_a_warp_need_no_shared_memory():
    def kernel(self, x_ptr: ~float32):
        self.begin(4)
        x = self.read(x_ptr, 4, 64)
        self.annotate_layout(x, spatial(4, 32) * local(1, 2))
        self.write(x_ptr, self.cumsum(self.sort(x).values) + self.sum(self.topk(x, 4).values, dim=1, keepdim=True))

    assert script(kernel).compile(torch.zeros(4, 64), target="sm_90a").shared_bytes == 0
