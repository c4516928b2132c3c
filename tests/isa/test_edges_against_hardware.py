"""Each NVIDIA instruction at its edges: the least and the most that it takes, and the values that it treats apart.

One kernel has one expected result, which owes nothing to the simulator, and must give it simulated and on a GPU.
"""

import itertools
import math

import pytest
import torch
from instructions import box, check, fetch, send, whole_numbers
from machines import GPU, Machine, on, on_hopper, script

import warploom as wl
from warploom import float16, float32, int32, void_p
from warploom.layout import local, row_major, spatial
from warploom.runtime.arguments import FROM_TORCH

MOST_ARRIVALS = (1 << 20) - 1
INF, NAN = math.inf, math.nan
HALVES = [torch.float16, torch.bfloat16]
EIGHTHS = [torch.float8_e4m3fn, torch.float8_e5m2]


def assert_same_floats(found, expected):
    """Any NaN equals any other, and the two zeros differ."""
    found, expected = found.double(), expected.double()
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(found.signbit() & ~found.isnan(), expected.signbit() & ~expected.isnan())


def load(self, pointer, dtype, *shape):
    view = self.global_view(pointer, dtype=FROM_TORCH[dtype], shape=shape)
    return self.load_global(view, offsets=[0] * len(shape), shape=shape)


def store(self, pointer, tile):
    self.store_global(
        self.global_view(pointer, dtype=tile.dtype, shape=tile.shape), tile, offsets=[0] * len(tile.shape)
    )


# ---- Copies


@on("sm_80", GPU)
@pytest.mark.parametrize("columns", [8, 7, 6, 1])
def test_cp_async_from_views_that_are_empty_ragged_or_far_away(machine, columns):
    def kernel(self, rows: int32, top: int32, left: int32, x_ptr: ~float16, out: ~float16):
        self.begin()
        tile = self.shared_tensor(dtype=float16, shape=[8, 16])
        self.store_shared(tile, self.register_tensor(dtype=float16, shape=[8, 16], init=NAN))
        self.sync()
        self.copy_async_wait_group(0)  # for nothing
        self.copy_async(self.global_view(x_ptr, shape=[rows, columns], strides=[16, 1]), tile, [top, left * 8])
        for _ in self.static_range(9):  # all but the first are empty
            self.copy_async_commit_group()
        self.copy_async_wait_group(8)
        self.sync()
        self.write(out, self.load_shared(tile))

    kernel, x = script(kernel), whole_numbers(8, 16)
    for rows, top, left in (8, 0, 0), (0, 0, 0), (1, -7, -1), (8, 1 << 30, 0), (8, -(1 << 30), 0), (8, 0, 1 << 27):
        found = machine.result(kernel, rows, top, left, x, shape=[8, 16], dtype=x.dtype)
        assert torch.equal(found, box(x[:rows, :columns], [top, left * 8], [8, 16])), (rows, top, left)


@on_hopper
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.float32, torch.int64], ids=str)
def test_a_tma_load_at_any_corner_of_any_view(machine, dtype):
    piece = 16 // dtype.itemsize

    def kernel(self, rows: int32, columns: int32, top: int32, left: int32, x_ptr: void_p, out: void_p):
        self.begin()
        x = self.global_view(x_ptr, dtype=FROM_TORCH[dtype], shape=[rows, columns], strides=[4 * piece, 1])
        store(self, out, fetch(self, x, [8, 2 * piece], [top, left]))

    kernel, x, far = script(kernel), whole_numbers(9, 4 * piece, dtype=dtype), (1 << 31) - 256
    corners = [
        (0, 0),
        (-7, -piece),
        (8, 2 * piece),
        (-8, 0),
        (0, -2 * piece),
        (far + 255, 0),
        (0, far),
        (-far - 256,) * 2,
    ]
    for (rows, columns), corner in itertools.product([(1, 1), (9, piece - 1), (9, 3 * piece + 1)], corners):
        found = machine.result(kernel, rows, columns, *corner, x, shape=[8, 2 * piece], dtype=dtype)
        assert torch.equal(found, box(x[:rows, :columns], corner, found.shape)), (rows, columns, corner)


@on_hopper
@pytest.mark.parametrize("shape", [[16], [256], [256, 16], [256, 256], [2, 3, 2, 3, 16]], ids=str)
def test_tma_moves_the_smallest_and_the_largest_boxes(machine, shape):
    def kernel(self, x_ptr: ~wl.uint8, out: ~wl.uint8):
        self.begin()
        tile = self.shared_tensor(dtype=wl.uint8, shape=shape, layout=row_major(wl.uint8, shape))
        full, corner = self.mbarrier.alloc(1), [0] * len(shape)
        with self.single_thread():
            self.mbarrier.arrive_and_expect_tx(full, tile.nbytes)
            self.tma.global_to_shared(src=self.global_view(x_ptr, shape=shape), dst=tile, offsets=corner, mbarrier=full)
            self.mbarrier.wait(full, 0)
            self.tma.commit_group()  # empty
            self.tma.shared_to_global(tile, self.global_view(out, shape=shape), corner)
            self.tma.commit_group()
            self.tma.wait_group(0)

    x = whole_numbers(*shape, dtype=torch.uint8)
    assert [parameter.box for parameter in script(kernel).compile(x, x, target="sm_90a").kernel.maps] == [
        tuple(shape[::-1])
    ] * 2
    check(machine, kernel, x, expected=x, uses=[f"cp.async.bulk.tensor.{len(shape)}d"])


@on_hopper
@pytest.mark.parametrize("stride", [0, 8])
def test_a_tma_load_of_rows_that_overlap_keeps_every_bit(machine, stride):
    def kernel(self, x_ptr: ~float16, out: ~float16):
        self.begin()
        self.write(out, fetch(self, self.global_view(x_ptr, shape=[8, 64], strides=[stride, 1]), [8, 64], [0, 0]))

    nans = torch.arange(0x7C00, 0x7C00 + 128, dtype=torch.int16)
    found = machine.result(kernel, nans.view(torch.float16), shape=[8, 64], dtype=torch.float16)
    assert torch.equal(found.view(torch.int16), nans.as_strided([8, 64], [stride, 1]))


def stores_at(self, top: int32, left: int32, x_ptr: ~float16, out: ~float16):
    self.begin()
    send(self, self.read(x_ptr, 8, 16), self.global_view(out + 16 * 32, shape=[9, 24], strides=[32, 1]), [top, left])


@on_hopper
def test_a_tma_store_beyond_its_view_writes_nothing(machine):
    kernel, x, far = script(stores_at), whole_numbers(8, 16), (1 << 31) - 256
    for top, left in (8, 16), (9, 0), (0, 24), (far, 0), (0, far):
        expected = torch.zeros(40, 32, dtype=x.dtype)
        expected[16:25, :24] = box(x, [-top, -left], [9, 24])
        assert torch.equal(machine.result(kernel, top, left, x, shape=[40, 32], dtype=x.dtype), expected), (top, left)


@pytest.mark.parametrize(("top", "left", "says"), [(-2, 0, "negative"), (0, -8, "negative"), (0, 3, "on 16 bytes")])
def test_corners_at_which_the_copy_engine_traps_are_reported(top, left, says):
    """An H100 stops with an illegal instruction, which no later test in the process would survive."""
    with pytest.raises(wl.errors.MemoryAccessError, match=says):
        Machine("sm_90a").result(stores_at, top, left, whole_numbers(8, 16), shape=[40, 32], dtype=torch.float16)


@on_hopper
@pytest.mark.parametrize("mask", [0b1, 0b1000_0000, 0b0101_0110, 0b1111_1111])
def test_multicast_in_the_largest_cluster_reaches_just_the_blocks_named(machine, mask):
    def kernel(self, x_ptr: ~float16, out: ~float16):
        self.begin(warps=1, blocks=8)
        self.attrs.cluster_blocks = 8
        tile, full = self.shared_tensor(dtype=float16, shape=[64]), self.mbarrier.alloc(1)
        self.store_shared(tile, self.register_tensor(dtype=float16, shape=[64], init=0))
        self.fence.proxy_async()
        self.cluster.sync()
        with self.single_thread():
            self.mbarrier.arrive_and_expect_tx(full, (mask >> self.cluster.blockRank & 1) * tile.nbytes)
            if self.cluster.blockRank == 0:
                x = self.global_view(x_ptr, shape=[64])
                self.tma.global_to_shared(src=x, dst=tile, offsets=[0], mbarrier=full, multicast_mask=mask)
        self.mbarrier.wait(full, 0)
        self.write(out, self.load_shared(tile), self.blockIdx.x)
        self.cluster.sync()

    x = whole_numbers(64)
    expected = torch.stack([x * (mask >> rank & 1) for rank in range(8)])
    check(machine, kernel, x, expected=expected, uses=[".multicast::cluster"])


@on_hopper
@pytest.mark.parametrize("words", [1, 2, 4])
def test_st_async_of_each_width_to_a_peer_and_to_its_own_block(machine, words):
    def kernel(self, x_ptr: ~float32, out: ~float32):
        self.begin(warps=1, blocks=2)
        self.attrs.cluster_blocks = 2
        shape, rank = [2, 32 * words], self.cluster.blockRank
        tile = self.shared_tensor(dtype=float32, shape=shape, layout=row_major(float32, shape))
        full, x = self.mbarrier.alloc(1), self.read(x_ptr + rank * 32 * words, 32 * words)
        self.annotate_layout(x, spatial(32) * local(words))
        for owner in self.static_range(2):
            self.store_shared(self.cluster.map_shared_addr(tile, owner), x, offsets=[rank, 0], mbarrier=full)
        with self.single_thread():
            self.mbarrier.arrive_and_expect_tx(full, tile.nbytes)
        self.mbarrier.wait(full, 0)
        self.write(out, self.load_shared(tile), rank)
        self.cluster.sync()

    x = whole_numbers(2, 32 * words, dtype=torch.float32)
    check(machine, kernel, x, expected=x.repeat(2, 1, 1), uses=[f"send_{4 * words}"])


# ---- Barriers


@on("sm_80", "sm_90a", GPU)
def test_an_mbarrier_goes_through_many_phases(machine):
    def kernel(self, out: ~int32):
        self.begin()
        turns, count = self.mbarrier.alloc([32, 32]), self.shared_tensor(dtype=int32, shape=[32])
        with self.split_warps(1) as warp:
            for lap in range(67):
                self.mbarrier.wait(turns[warp], (lap + 1 - warp) % 2)  # the first passes on a new barrier
                before = self.where(lap + warp > 0, self.load_shared(count), 0)
                self.sync()
                self.store_shared(count, before * (1 + warp) % 1009 + lap)
                self.mbarrier.arrive(turns[1 - warp])
        self.sync()
        self.write(out, self.load_shared(count))

    expected = 0
    for lap, warp in itertools.product(range(67), range(2)):
        expected = expected * (1 + warp) % 1009 + lap
    assert machine.result(kernel, shape=32).tolist() == [expected] * 32


@on_hopper
def test_an_mbarrier_with_the_largest_count_waits_for_its_last_arrival(machine):
    def kernel(self, x_ptr: ~float32, out: ~float32):
        self.begin()
        done, tile = self.mbarrier.alloc(MOST_ARRIVALS), self.shared_tensor(dtype=float32, shape=[32])
        for lap in range(2):
            with self.single_warp(0):
                with self.single_thread():
                    self.mbarrier.arrive(done, MOST_ARRIVALS - 32)
                self.mbarrier.wait(done, lap)
                self.write(out, self.load_shared(tile), lap)
            with self.single_warp(1):
                self.store_shared(tile, self.read(x_ptr + lap * 32, 32))
                self.mbarrier.arrive(done)
            self.sync()

    x = whole_numbers(2, 32, dtype=torch.float32)
    check(machine, kernel, x, expected=x, uses=[f", {MOST_ARRIVALS - 32};"])


@on_hopper
def test_bytes_may_be_none_or_land_before_they_are_announced(machine):
    def kernel(self, x_ptr: ~float16, out: ~float16):
        self.begin(warps=1)
        x, tiles = self.global_view(x_ptr, shape=[2, 64]), self.shared_tensor(dtype=float16, shape=[2, 64])
        early, late = self.mbarrier.alloc(1), self.mbarrier.alloc(1)
        with self.single_thread():
            self.mbarrier.arrive_and_expect_tx(early, 0)
            self.mbarrier.wait(early, 0)
            self.tma.global_to_shared(src=x, dst=tiles[0], offsets=[0, 0], mbarrier=early)
            self.mbarrier.arrive_and_expect_tx(late, 128)
            self.tma.global_to_shared(src=x, dst=tiles[1], offsets=[1, 0], mbarrier=late)
            self.mbarrier.wait(late, 0)  # this gives the first copy time
            self.mbarrier.arrive_and_expect_tx(early, 128)
            self.mbarrier.wait(early, 1)
        self.sync()
        self.write(out, self.load_shared(tiles))

    x = whole_numbers(2, 64)
    check(machine, kernel, x, expected=x, uses=["expect_tx"])


@pytest.mark.parametrize("nbytes", [-16, 1 << 15])
def test_a_barrier_cannot_be_owed_any_number_of_bytes(nbytes):
    def kernel(self, nbytes: int32, out: ~int32):
        self.begin(warps=1)
        self.mbarrier.arrive_and_expect_tx(self.mbarrier.alloc(32), nbytes)

    with pytest.raises(wl.SimulationError, match="from 0 to 1048575 bytes"):
        Machine("sm_90a").result(kernel, nbytes, shape=1)


@on("sm_80", GPU)
def test_all_fifteen_named_barriers(machine):
    def kernel(self, x_ptr: ~float32, out: ~float32):
        self.begin(warps=30)
        tiles = self.shared_tensor(dtype=float32, shape=[15, 8, 8])
        with self.split_warps(2) as pair:
            self.store_shared(tiles[pair], self.read(x_ptr + pair * 64, 8, 8))
            self.sync()
            self.write(out, self.load_shared(tiles[pair].transpose(), layout=spatial(8, 8)), pair)

    x = whole_numbers(15, 8, 8, dtype=torch.float32)
    check(machine, kernel, x, expected=x.mT, uses=["sync_64_threads"])


@on_hopper
def test_the_clusters_barrier_does_not_wait_for_warps_that_have_exited(machine):
    def kernel(self, x_ptr: ~float32, out: ~float32):
        self.begin(warps=3, blocks=2)
        self.attrs.cluster_blocks = 2
        tile, rank = self.shared_tensor(dtype=float32, shape=[32]), self.cluster.blockRank
        with self.single_warp(1):
            self.store_shared(tile, self.read(x_ptr + rank * 32, 32))
            self.cluster.sync()
            self.write(out, self.load_shared(self.cluster.map_shared_addr(tile, 1 - rank)), rank)
            self.cluster.sync(relaxed=True)

    x = whole_numbers(2, 32, dtype=torch.float32)
    check(machine, kernel, x, expected=x.flip(0), uses=["barrier.cluster.arrive"])


@on_hopper
def test_the_least_and_the_most_registers(machine):
    def kernel(self, out: ~int32):
        self.begin(warps=12)
        with self.warp_group(4, 8):
            self.set_registers(24)
        with self.warp_group(0, 4):
            self.set_registers(256)
            self.write(out, self.arange(128))

    check(
        machine, kernel, expected=torch.arange(128).int(), uses=["dec.sync.aligned.u32 24", "inc.sync.aligned.u32 256"]
    )


# ---- Products


def product(dtype, k, n, in_shared):
    """`a[64, k] @ w[n, k].T`, by wgmma if the operands are in shared memory, and otherwise by mma.sync."""

    def kernel(self, accumulate: int32, start: float32, a_ptr: void_p, w_ptr: void_p, out: void_p):
        self.begin(warps=4)
        operands = [load(self, a_ptr, dtype, 64, k), load(self, w_ptr, dtype, n, k)]
        if in_shared:
            taken = (64 + n) * k * dtype.itemsize
            self.shared_tensor(
                dtype=wl.uint8, shape=[(self.target.shared_bytes - taken) // 1024, 1024]
            )  # so, at the top
            tiles = [self.shared_tensor(dtype=values.dtype, shape=values.shape) for values in operands]
            for tile, values in zip(tiles, operands):
                self.store_shared(tile, values)
            self.sync()
        a, w = tiles if in_shared else operands
        total = self.register_tensor(dtype=float32, shape=[64, n], init=start)
        total = total.to(float32 if dtype.is_floating_point else int32)
        self.gemm(a, w.transpose(), total, accumulate=accumulate > 0)
        store(self, out, total)

    return script(kernel)


BOTH_PRODUCTS = pytest.mark.parametrize("in_shared", [False, True], ids=["mma.sync", "wgmma"])


@on_hopper
@BOTH_PRODUCTS
@pytest.mark.parametrize("dtype", [*HALVES, *EIGHTHS], ids=str)
def test_products_of_subnormals_extremes_infinities_and_nans(machine, dtype, in_shared):
    """Each sum has one term that is not zero, so the order and the width of the sums do not show."""
    info = torch.finfo(dtype)
    values = [0.0, 1.0, -0.5, info.smallest_normal * info.eps, -info.smallest_normal, info.max, info.min, NAN]
    values[0] = 0.0 if dtype is torch.float8_e4m3fn else INF
    a, w = torch.zeros(64, 32), torch.zeros(8, 32)
    a[:8, 5], w[:, 5] = torch.tensor(values), torch.tensor(values)
    found = machine.result(
        product(dtype, 32, 8, in_shared), 1, 0.0, a.to(dtype), w.to(dtype), shape=[64, 8], dtype=torch.float32
    )
    torch.testing.assert_close(found, a[:, 5:6] * w[:, 5], rtol=0, atol=0, equal_nan=True)


@on_hopper
@BOTH_PRODUCTS
@pytest.mark.parametrize("n", [8, 256])
def test_a_product_that_does_not_accumulate_drops_a_nan(machine, n, in_shared):
    a, w, kernel = whole_numbers(64, 16, most=8), whole_numbers(n, 16, most=7), product(torch.float16, 16, n, in_shared)
    check(
        machine, kernel, 0, NAN, a, w, expected=a.float() @ w.float().T, uses=[f"m64n{n}k16" if in_shared else "m16n8"]
    )


@on_hopper
@BOTH_PRODUCTS
def test_integer_products_take_minus_128_and_wrap(machine, in_shared):
    a, w = torch.full([64, 32], -128, dtype=torch.int8), torch.tensor([-128, 127] * 4, dtype=torch.int8)
    w, start = w[:, None].repeat(1, 32), (1 << 31) - 128
    expected = (a.long() @ w.long().T + start).int()
    check(machine, product(torch.int8, 32, 8, in_shared), 1, float(start), a, w, expected=expected, uses=["s32.s8.s8"])


# ---- Conversions


def converted(machine, x, dtype, each):
    """`each` values a thread at a time: NVIDIA converts two with one instruction."""

    def kernel(self, n: int32, x_ptr: void_p, out: void_p):
        self.begin(warps=8, blocks=wl.cdiv(n, 2048))
        source = self.global_view(x_ptr, dtype=FROM_TORCH[x.dtype], shape=[n])
        for part in range(8 // each):
            at = [self.blockIdx.x * 2048 + part * 256 * each]
            values = self.load_global(source, offsets=at, shape=[256 * each])
            self.annotate_layout(values, spatial(256) * local(each))
            target = self.global_view(out, dtype=FROM_TORCH[dtype], shape=[n])
            self.store_global(target, values.to(target.dtype), offsets=at)

    return machine.result(kernel, len(x), x, shape=len(x), dtype=dtype)


def every_value(dtype):
    bits = torch.arange(1 << 8 * dtype.itemsize, dtype=torch.int32)
    return bits.to(torch.uint8 if dtype.itemsize == 1 else torch.int16).view(dtype)


@on("sm_90a", GPU)
@pytest.mark.parametrize("each", [1, 8])
@pytest.mark.parametrize("dtype", [*HALVES, *EIGHTHS], ids=str)
def test_narrowing_at_ties_and_beyond_the_range(machine, dtype, each):
    steps = every_value(dtype).double()
    steps = steps[steps.isfinite() & (steps >= 0)].unique()
    steps = torch.cat([steps, 2 * steps[-1:] - steps[-2:-1]])  # the first that is too large
    ties = ((steps[:-1] + steps[1:]) / 2).float()
    ties = torch.cat([ties[:160], ties[-160:]])
    near = [ties, *(ties.nextafter(torch.tensor(towards)) for towards in (0.0, INF))]
    x = torch.cat([*near, torch.tensor([0, 1e-45, 3.4e38, INF, NAN])])
    x, most = torch.cat([x, -x]), torch.finfo(dtype).max if dtype in EIGHTHS else INF
    assert_same_floats(converted(machine, x, dtype, each), x.clamp(-most, most).to(dtype))


@on("sm_90a", GPU)
@pytest.mark.parametrize(
    ("source", "dtype"),
    [*((source, torch.float32) for source in (*HALVES, *EIGHTHS)), *itertools.product(EIGHTHS, HALVES)],
    ids=str,
)
def test_widening_every_value(machine, source, dtype):
    x = every_value(source)
    assert_same_floats(converted(machine, x, dtype, 8), x.float())


@on("sm_90a", GPU)
def test_conversions_at_the_ends_of_the_integers(machine):
    whole = torch.tensor([0, -1, (1 << 24) + 1, (1 << 24) + 3, 65519, 65520, (1 << 31) - 1, -(1 << 31)]).int()
    for dtype in torch.float32, torch.float16:
        assert_same_floats(converted(machine, whole, dtype, 1), whole.double().to(dtype))
    real = torch.tensor([-0.0, 0.99999994, -0.99999994, 1e-45, 2.5, -2.5, 2.0**31 - 128, -(2.0**31)])
    assert converted(machine, real, torch.int32, 1).tolist() == [0, 0, 0, 0, 2, -2, (1 << 31) - 128, -(1 << 31)]


@on("sm_90a", GPU)
@pytest.mark.parametrize("dtype", [*HALVES, torch.float32], ids=str)
def test_arithmetic_on_zeros_subnormals_infinities_and_nans(machine, dtype):
    def kernel(self, a_ptr: void_p, b_ptr: void_p, out: ~float32):
        self.begin()
        a, b = load(self, a_ptr, dtype, 256), load(self, b_ptr, dtype, 256)
        for slot, result in enumerate([a + b, a - b, a * b, a / b, self.minimum(a, b), self.maximum(a, b)]):
            self.write(out, result, slot)

    info = torch.finfo(dtype)
    values = torch.tensor([0, info.smallest_normal * info.eps, info.smallest_normal, 0.5, 3, info.max, INF, NAN])
    a, b = torch.cartesian_prod(*[torch.cat([values, -values])] * 2).T.contiguous()
    zeros = (a == 0) & (b == 0)  # of which the negative is the lesser
    least = torch.where(zeros, torch.where(a.signbit(), a, b), a.fmin(b))
    most = torch.where(zeros, torch.where(a.signbit(), b, a), a.fmax(b))
    found = machine.result(kernel, a.to(dtype), b.to(dtype), shape=[6, 256], dtype=torch.float32)
    for row, expected in zip(found, [a + b, a - b, a * b, a / b, least, most]):
        assert_same_floats(row, expected.to(dtype))
