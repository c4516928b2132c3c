"""Register tiles: element-wise builtins, reductions, indexing and reinterpretation."""

import pytest
import torch
from machines import Machine, on_both

from warploom import bfloat16, float8_e4m3fn, float16, float32, int4, int32, uint4, uint32
from warploom.layout import local, spatial


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@on_both
def test_element_wise_builtins(machine):
    def kernel(self, x_ptr: ~float32, y_ptr: ~float32, out: ~float32):
        self.begin()
        x, y = self.read(x_ptr, 6, 40), self.read(y_ptr, 40)
        size = self.abs(x) + 0.5
        results = [self.exp(x), self.exp2(x), self.log(size), self.sqrt(size), self.rsqrt(size), self.reciprocal(size)]
        results += [self.square(x), self.round(x * 4), self.floor(x), self.clip(x, -0.5, y), self.add(x, y)]
        results += [self.maximum(x, y), self.minimum(x, 0), self.where(x > y, x, 2), self.fma(x, y, 1), 2 - x / size]
        for slot, result in enumerate(results):
            self.write(out, result, slot)

    x, y = noise(6, 40), noise(40).abs()
    size = x.abs() + 0.5
    expected = [x.exp(), x.exp2(), size.log(), size.sqrt(), size.rsqrt(), 1 / size]
    expected += [x * x, (x * 4).round(), x.floor(), x.clip(min=-0.5).minimum(y), x + y]
    expected += [x.maximum(y), x.clip(max=0), torch.where(x > y, x, 2), x * y + 1, 2 - x / size]
    torch.testing.assert_close(machine.result(kernel, x, y, shape=[16, 6, 40], dtype=x.dtype), torch.stack(expected))


def test_out_and_assign_write_into_a_tile():
    def kernel(self, x_ptr: ~int32, out: ~int32):
        self.begin()
        tiles = [self.register_tensor(dtype=int32, shape=[4, 8]) for _ in range(3)]
        self.load_global(self.global_view(x_ptr, shape=[4, 8]), offsets=[0, 0], out=tiles[0])
        self.assign(tiles[1], self.arange(8))
        self.add(tiles[0], tiles[1], out=tiles[2])
        self.maximum(tiles[2], 9, out=tiles[2])
        self.write(out, tiles[2])

    x = torch.arange(32, dtype=torch.int32).reshape(4, 8)
    assert Machine("sm_80").result(kernel, x, shape=[4, 8]).tolist() == (x + torch.arange(8)).clip(min=9).tolist()


@on_both
@pytest.mark.parametrize("warps", [1, 3, 8])
def test_reductions_along_each_axis(machine, warps):
    def kernel(self, x_ptr: ~float16, out: ~float16):
        self.begin(warps)
        x = self.read(x_ptr, 24, 200)
        results = [self.sum(x, dim=0), self.max(x, dim=-1, keepdim=True), self.min(x)]
        results += [self.any(x > 8, dim=1, keepdim=True), self.all(x > -9, dim=0)]
        for slot, result in enumerate(results):
            self.write(out, result.broadcast_to(24, 200), slot)

    x = (noise(24, 200) * 4).round().half()
    expected = [x.sum(0), x.amax(1, True), x.min(), (x > 8).any(1, True), (x > -9).all(0)]
    out = machine.result(kernel, x, shape=[5, 24, 200], dtype=x.dtype)
    assert torch.equal(out, torch.stack([each.half().expand(24, 200) for each in expected]))


@on_both
def test_axes_and_slices(machine):
    def kernel(self, at: int32, out: ~int32):
        self.begin()
        x = self.register_tensor(dtype=int32, shape=[8, 32], init=lambda i, j: 32 * i + j)
        edited = x
        edited[2:4, 8:] = -x[0, :24]
        results = [self.transpose(x), x[:, None, at * 16 : at * 16 + 16], x[-1], x[..., 3], edited]
        results += [self.reshape(x, [4, -1, 2]).permute(2, 0, 1), self.squeeze(self.unsqueeze(x, dim=1), dim=1)]
        start = 0
        for result in results:
            flat = result.reshape(-1)
            self.write(out + start, flat)
            start += len(flat)

    x = torch.arange(256).reshape(8, 32)
    edited = x.clone()
    edited[2:4, 8:] = -x[0, :24]
    parts = [x.T, x[:, 16:], x[-1], x[:, 3], edited, x.reshape(4, -1, 2).permute(2, 0, 1), x]
    expected = torch.cat([part.flatten() for part in parts])
    assert machine.result(kernel, 1, shape=len(expected)).tolist() == expected.tolist()


def test_a_conditional_expression_broadcasts_its_sides():
    def kernel(self, n: int32, out: ~float32):
        self.begin()
        x = self.arange(4)
        self.write(out, x / 2 if n > 0 else x[:, None] + x)

    for n, expected in (1, [[0, 0.5, 1, 1.5]] * 4), (0, [[i + j for j in range(4)] for i in range(4)]):
        assert Machine("sm_80").result(kernel, n, shape=[4, 4], dtype=torch.float32).tolist() == expected


def test_a_slice_may_start_at_a_variable():
    def kernel(self, n: int32, out: ~int32):
        self.begin()
        x, at = self.arange(16), 0
        for _ in range(n):
            at += 1
            x[at * 4 : at * 4 + 4] = x[at * 4 - 4 : at * 4] * 2
        self.write(out, x)

    assert Machine("sm_80").result(kernel, 2, shape=16).tolist() == [
        0,
        1,
        2,
        3,
        0,
        2,
        4,
        6,
        0,
        4,
        8,
        12,
        12,
        13,
        14,
        15,
    ]


@on_both
def test_a_small_tile_is_a_private_array(machine):
    def kernel(self, n: int32, out: ~int32):
        self.begin()
        phases = self.register_tensor(dtype=int32, shape=[3], init=0)
        for step in range(n):
            phases[step % 3] ^= 1
            phases[2] += phases[0] * 10
        with self.single_warp(1):
            self.record(out, *phases.tolist())

    assert machine.result(kernel, 5, shape=3).tolist() == [0, 0, 31]


@on_both
def test_conversions_round_to_even_and_saturate_in_eight_bits(machine):
    def kernel(self, x_ptr: ~float32, out: ~float32):
        self.begin()
        x = self.read(x_ptr, 6)
        for slot, dtype in enumerate([bfloat16, float8_e4m3fn, int32]):
            self.write(out, self.cast(x, dtype), slot)

    x = torch.tensor([257.0, 259.0, -1000.0, 17.0, 19.0, -2.75])
    expected = [[256, 260, -1000, 17, 19, -2.75], [256, 256, -448, 16, 20, -2.75], [257, 259, -1000, 17, 19, -2]]
    assert machine.result(kernel, x, shape=[3, 6], dtype=x.dtype).tolist() == expected


@on_both
def test_a_view_reads_the_same_bits(machine):
    def kernel(self, words_ptr: ~uint32, out: ~int32):
        self.begin(warps=1)
        threads = self.num_threads
        words = self.read(words_ptr, threads, 1)
        self.annotate_layout(words, spatial(threads, 1))
        self.write(out, self.view(words, dtype=uint4))
        self.write(out, self.view(words, dtype=int4, layout=local(8, 1).spatial(1, threads)).transpose(), 1)

    lanes = machine.target.warp_size
    nibbles = torch.randint(16, (lanes, 8), generator=torch.Generator().manual_seed(0))
    words = (nibbles << 4 * torch.arange(8)).sum(1).to(torch.uint32)
    out = machine.result(kernel, words, shape=[2, lanes, 8])
    assert out.tolist() == [nibbles.tolist(), ((nibbles ^ 8) - 8).tolist()]


@on_both
def test_dot(machine):
    def kernel(self, a_ptr: ~float16, b_ptr: ~float16, out: ~float32):
        self.begin()
        a, b = self.read(a_ptr, 32, 16), self.read(b_ptr, 16, 48)
        once = self.dot(a, b, acc_dtype=float32)
        twice = self.dot(a, b, once)
        self.dot(a, b, twice, out=twice)
        for slot, tile in enumerate([once, twice, self.dot(a, b, acc_dtype=float16)]):
            self.write(out, tile, slot)

    a, b = (noise(32, 16) * 2).round(), (noise(16, 48) * 2).round()
    out = machine.result(kernel, a.half(), b.half(), shape=[3, 32, 48], dtype=a.dtype)
    assert torch.equal(out, torch.stack([a @ b, 3 * a @ b, a @ b]))


def test_a_long_unnamed_expression():
    def kernel(self, out: ~int32):
        self.begin(warps=1)
        x = self.arange(8)
        self.write(out, sum((x ^ i) & 1 for i in self.static_range(600)).to(float32) + sum([x * 0.5] * 600))

    assert Machine("sm_80").result(kernel, shape=8).tolist() == [300 + 300 * i for i in range(8)]


@on_both
def test_a_reduction_across_warps_whose_threads_each_hold_several_rows(machine):
    """Its partial results go to shared memory, on Hopper by stmatrix, from an array that has room for more."""

    def kernel(self, x_ptr: ~float32, out: ~float32):
        self.begin(warps=2)
        x = self.read(x_ptr, 16, 32)
        self.annotate_layout(x, local(4, 1).spatial(self.num_threads // 32, 32).local(128 // self.num_threads, 1))
        self.write(out, self.sum(x, dim=0))

    x = (noise(16, 32) * 8).round()
    assert torch.equal(machine.result(kernel, x, shape=32, dtype=x.dtype), x.sum(0))


@on_both
@pytest.mark.parametrize("dim", [0, 1, 2])
def test_unbind_gives_tiles_that_combine_wherever_the_axis_lay(machine, dim):
    """Across warps, across lanes, and in registers."""

    def kernel(self, x_ptr: ~float32, out: ~float32):
        self.begin(2)
        x, lanes = self.read(x_ptr, 2, 4, 4, 64), self.target.warp_size // 4
        self.annotate_layout(x, spatial(2, 4, 1, lanes).local(1, 1, 4, 64 // lanes))
        self.write(out, sum(part * 2**at for at, part in enumerate(x.unbind(dim))))

    x = (noise(2, 4, 4, 64) * 9).round()
    expected = sum(part * 2**at for at, part in enumerate(x.unbind(dim)))
    assert torch.equal(machine.result(kernel, x, shape=expected.shape, dtype=x.dtype), expected)
