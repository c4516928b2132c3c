"""Each NVIDIA instruction's model beside the real thing: one kernel, one expected result, simulated and on a GPU.

The compiler and the simulator share each instruction's table, so a wrong table would pass in simulation. Only the runs
on a GPU can show that. Each test also reads the source, to be sure that the instruction is the one being tested.
"""

import pytest
import torch
from instructions import box, check, whole_numbers
from machines import GPU, on, on_hopper, on_nvidia

from warploom import float16, float32, int32, void_p
from warploom.layout import local, row_major, swizzled
from warploom.runtime.arguments import FROM_TORCH

WITH_STMATRIX = on("sm_90a", "sm_100a", GPU)


@on_nvidia
@pytest.mark.parametrize(("columns", "width"), [(40, 16), (36, 8), (34, 4)])
def test_cp_async_fills_with_zeros_outside_the_view(machine, columns, width):
    def kernel(self, x_ptr: ~float16, out: ~float16):
        self.begin()
        x, tile = self.global_view(x_ptr, shape=[19, columns]), self.shared_tensor(dtype=float16, shape=[32, 64])
        self.copy_async(x, tile[:16], [-2, -8], evict="first")
        self.copy_async_commit_group()
        self.copy_async(x, tile[16:], [14, -8])
        self.copy_async_commit_group()
        for half in self.static_range(2):
            self.copy_async_wait_group(1 - half)
            self.sync()
            self.write(out, self.load_shared(tile[16 * half : 16 * half + 16]), half)

    x = whole_numbers(19, columns)
    check(machine, kernel, x, expected=box(x, [-2, -8], [32, 64]), uses=[f"copy_async_{width}"])


def fragments(matrices):
    """8x8 matrices side by side, as a warp holds them for the tensor cores."""
    return local(1, matrices).spatial(8, 4).local(1, 2)


@on_nvidia
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("matrices", [1, 2, 4])
def test_ldmatrix(machine, matrices, transposed):
    shape = [8 * matrices, 8] if transposed else [8, 8 * matrices]

    def kernel(self, x_ptr: ~float16, out: ~float16):
        self.begin(warps=1)
        tile = self.shared_tensor(dtype=float16, shape=shape)
        self.copy_async(self.global_view(x_ptr, shape=shape), tile, [0, 0])
        self.copy_async_wait_all()
        self.sync()
        self.write(out, self.load_shared(tile.transpose() if transposed else tile, layout=fragments(matrices)))

    x, form = whole_numbers(*shape), f"ldmatrix.sync.aligned.m8n8.x{matrices}{'.trans' * transposed}.shared"
    check(machine, kernel, x, expected=x.T if transposed else x, uses=[form])


@WITH_STMATRIX
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("matrices", [1, 2, 4])
def test_stmatrix(machine, matrices, transposed):
    shape = [8 * matrices, 8] if transposed else [8, 8 * matrices]

    def kernel(self, x_ptr: ~float16, out: ~float16):
        self.begin(warps=1)
        x, tile = self.read(x_ptr, 8, 8 * matrices), self.shared_tensor(dtype=float16, shape=shape)
        self.annotate_layout(x, fragments(matrices))
        self.store_shared(tile.transpose() if transposed else tile, x)
        self.fence.proxy_async()
        self.sync()
        self.tma.shared_to_global(tile, self.global_view(out, shape=shape), [0, 0])
        self.tma.commit_group()
        self.tma.wait_group(0)

    x, form = whole_numbers(8, 8 * matrices), f"stmatrix.sync.aligned.m8n8.x{matrices}{'.trans' * transposed}.shared"
    check(machine, kernel, x, expected=x.T if transposed else x, uses=[form])


@on("sm_89", GPU)
@pytest.mark.parametrize(
    ("dtype", "form"),
    [
        (torch.float16, "m16n8k16.row.col.f32.f16"),
        (torch.bfloat16, "m16n8k16.row.col.f32.bf16"),
        (torch.float8_e4m3fn, "m16n8k32.row.col.f32.e4m3"),
        (torch.int8, "m16n8k32.row.col.s32.s8"),
    ],
    ids=str,
)
def test_mma_sync(machine, dtype, form):
    def kernel(self, a_ptr: void_p, w_ptr: void_p, out: ~float32):
        self.begin(warps=2)
        a, w = [self.global_view(ptr, dtype=FROM_TORCH[dtype], shape=[32, 64]) for ptr in (a_ptr, w_ptr)]
        a, w = [self.load_global(view, offsets=[0, 0], shape=[32, 64]) for view in (a, w)]
        self.write(out, self.dot(a, w.transpose()))

    a, w = whole_numbers(2, 32, 64, dtype=dtype, most=4)
    check(machine, kernel, a, w, expected=a.float() @ w.float().T, uses=[f"mma.sync.aligned.{form}"])


def shared_layout(shape, swizzle):
    return swizzled(float16, shape, swizzle) if swizzle else row_major(float16, shape)


@on_hopper
@pytest.mark.parametrize("swizzle", [0, 32, 64, 128])
def test_a_tma_load_swizzles_and_fills_with_zeros(machine, swizzle):
    layout = shared_layout([24, 128], swizzle)

    def kernel(self, top: int32, x_ptr: ~float16, out: ~float16):
        self.begin()
        x, tile = self.global_view(x_ptr, shape=[3, 19, 104]), self.shared_tensor(dtype=float16, shape=[24, 128])
        self.annotate_layout(tile, layout)
        full = self.mbarrier.alloc(1)
        with self.single_thread():
            self.tma.prefetch(src=x, like=tile, offsets=[1, top, -8])
            self.mbarrier.arrive_and_expect_tx(full, tile.nbytes)
            self.tma.global_to_shared(src=x, dst=tile, offsets=[1, top, -8], mbarrier=full, evict="last")
        self.mbarrier.wait(full, 0)
        self.write(out, self.load_shared(tile))

    x = whole_numbers(3, 19, 104)
    check(machine, kernel, -3, x, expected=box(x[1], [-3, -8], [24, 128]), uses=["cp.async.bulk.tensor.3d.shared"])


@on_hopper
@pytest.mark.parametrize("swizzle", [0, 32, 64, 128])
def test_a_tma_store_is_clipped_to_its_view(machine, swizzle):
    layout = shared_layout([24, 128], swizzle)

    def kernel(self, x_ptr: ~float16, out: ~float16):
        self.begin()
        tile = self.shared_tensor(dtype=float16, shape=[24, 128], layout=layout)
        self.store_shared(tile, self.read(x_ptr, 24, 128))
        self.fence.proxy_async()
        self.sync()
        self.tma.shared_to_global(tile, self.global_view(out, shape=[20, 104], strides=[160, 1]), [2, 8])
        self.tma.commit_group()
        self.tma.wait_group(0, read=True)

    x, expected = whole_numbers(24, 128), torch.zeros(32, 160, dtype=torch.float16)
    expected[2:20, 8:104] = x[:18, :96]
    check(machine, kernel, x, expected=expected, uses=["cp.async.bulk.tensor.2d.global"])


@on_hopper
@pytest.mark.parametrize("blocks", [2, 4])
def test_multicast_gives_each_block_every_part(machine, blocks):
    def kernel(self, x_ptr: ~float16, out: ~float16):
        self.begin(blocks=2 * blocks)
        self.attrs.cluster_blocks = blocks
        x = self.global_view(x_ptr, shape=[2 * blocks * 8, 64])
        tile, full = self.shared_tensor(dtype=float16, shape=[blocks * 8, 64]), self.mbarrier.alloc(1)
        part, everyone = tile[self.cluster.blockRank * 8 : self.cluster.blockRank * 8 + 8], (1 << blocks) - 1
        with self.single_thread():
            self.mbarrier.arrive_and_expect_tx(full, tile.nbytes)
            offsets = [self.blockIdx.x * 8, 0]
            self.tma.global_to_shared(src=x, dst=part, offsets=offsets, mbarrier=full, multicast_mask=everyone)
        self.mbarrier.wait(full, 0)
        self.write(out, self.load_shared(tile), self.blockIdx.x)
        self.cluster.sync()

    x = whole_numbers(2, blocks * 8, 64)
    check(machine, kernel, x, expected=x.repeat_interleave(blocks, 0), uses=[".multicast::cluster"])


@on_hopper
@pytest.mark.parametrize(
    ("a_in", "k_major", "swizzle", "n"),
    [
        *(("shared", k_major, swizzle, 64) for k_major in (True, False) for swizzle in (32, 64, 128)),
        ("shared", True, 128, 200),
        ("registers", True, 128, 8),
        ("registers", False, 64, 96),
    ],
)
def test_wgmma_reads_each_layout_through_its_descriptor(machine, a_in, k_major, swizzle, n):
    def kernel(self, a_ptr: ~float16, w_ptr: ~float16, out: ~float32):
        def staged(values):
            values = values if k_major else values.transpose()
            tile = self.shared_tensor(dtype=float16, shape=values.shape, layout=shared_layout(values.shape, swizzle))
            self.store_shared(tile, values)
            return tile if k_major else tile.transpose()

        self.begin(warps=4)
        a, w = self.read(a_ptr, 64, 64), staged(self.read(w_ptr, n, 64))
        a = staged(a) if a_in == "shared" else a
        total = self.register_tensor(dtype=float32, shape=[64, n], init=1)
        self.fence.proxy_async()
        self.sync()
        self.wgmma.fence()
        self.wgmma.mma(a, w.transpose(), total)
        self.wgmma.commit_group()
        self.wgmma.wait_group(0)
        self.write(out, total)

    a, w = whole_numbers(64, 64, most=8), whole_numbers(n, 64, most=7)
    check(
        machine, kernel, a, w, expected=a.float() @ w.float().T + 1, uses=[f"wgmma.mma_async.sync.aligned.m64n{n}k16"]
    )
