"""What the tests of single instructions share."""

import torch
from machines import script


def whole_numbers(*shape, dtype=torch.float16, most=100):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randint(-most, most + 1, shape, generator=generator).to(dtype)


def box(x, corner, shape):
    """The part of `x` from that corner, with zeros outside."""
    result = x.new_zeros(shape)
    spans = [(max(at, 0), min(at + size, end), at) for at, size, end in zip(corner, shape, x.shape)]
    if all(low < high for low, high, _ in spans):
        inside = x[tuple(slice(low, high) for low, high, _ in spans)]
        result[tuple(slice(low - at, high - at) for low, high, at in spans)] = inside
    return result


def check(machine, kernel, *arguments, expected, uses):
    out = torch.zeros_like(expected).contiguous()
    source = script(kernel).compile(*arguments, out, target=machine.target).source
    assert [text for text in uses if text not in source] == []
    machine.run(kernel, *arguments, out)
    assert torch.equal(out, expected)


def send(self, tile, view, offsets):
    staging = self.shared_tensor(dtype=tile.dtype, shape=tile.shape)
    self.store_shared(staging, tile)
    self.fence.proxy_async()
    self.sync()
    self.tma.shared_to_global(staging, view, offsets)
    self.tma.commit_group()
    self.tma.wait_group(0)


def fetch(self, view, shape, offsets):
    tile, full = self.shared_tensor(dtype=view.dtype, shape=shape), self.mbarrier.alloc(1)
    with self.single_thread():
        self.mbarrier.arrive_and_expect_tx(full, tile.nbytes)
        self.tma.global_to_shared(src=view, dst=tile, offsets=offsets, mbarrier=full)
    self.mbarrier.wait(full, 0)
    return self.load_shared(tile)
