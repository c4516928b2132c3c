"""`tcgen05.copy`, an operand in tensor memory, and block-scaled products."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from hazards import integers, report, twins
from library import assert_sound
from machines import Probe, script

import warploom as wl
from warploom import float16, float32, int32, uint8
from warploom.ir.expr import as_expr
from warploom.ir.tensor_memory import TensorScales
from warploom.isa import tcgen05
from warploom.layout import row_major

TARGET = "sm_100a"
CUTE = json.loads((Path(__file__).parents[1] / "data" / "isa" / "block_scales.json").read_text())
TYPES = {"e4m3": wl.float8_e4m3fn, "e5m2": wl.float8_e5m2, "e2m1": uint8, "e8m0": uint8}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def in_chunks(scales):
    """From [rows, blocks] to the order in which scales lie in memory."""
    rows, blocks = scales.shape
    return scales.view(rows // 128, 4, 32, blocks // 4, 4).permute(0, 3, 2, 1, 4).flatten()


def test_instruction_descriptors_are_cutes():
    for values, scales, m, n, k_major, a_byte, b_byte, bits in CUTE["descriptors"]:
        shape = tcgen05.Shape(TYPES[values], TYPES[values], m, n, k_major, k_major, TYPES[scales], a_byte, b_byte)
        assert shape.encode() == int(bits, 16)
        assert tcgen05.Shape.decode(shape.kind, int(bits, 16)) == shape


def test_scales_lie_where_cute_puts_them():
    for layout in CUTE["layouts"]:
        rows = layout["rows"]
        order, scales = in_chunks(torch.arange(rows * 8).view(rows, 8)), TensorScales(as_expr(0), uint8, (rows, 8))
        for row, block, offset, lane, column, byte in layout["samples"]:
            assert order[offset] == row * 8 + block
            assert scales.cell(row, block) == as_expr(column)
            assert divmod(offset % 512, 16) == (lane, column % 4 * 4 + byte)  # a copy moves a line to a lane


@dataclass
class Scaled(Probe):
    """Two steps of K, through one set of scales."""

    values: str
    scales: str
    m: int = 128
    n: int = 128
    cta_group: int = 1
    a_in_tensor_memory: bool = False

    def fetch(self, source, step, rows, first):
        tile = self.shared_tensor(dtype=source.dtype, shape=[rows, 128])
        self.copy_async(source, tile, [first, step * 128])
        return tile

    def fetch_scales(self, source, step, scales, first):
        shape = [scales.shape[0] * scales.shape[1]]
        tile = self.shared_tensor(dtype=source.dtype, shape=shape, layout=row_major(source.dtype, shape))
        self.copy_async(source, tile, [step, first * scales.shape[1]])
        return tile

    def __call__(
        self, a: wl.GlobalTensor, b: wl.GlobalTensor, sa: wl.GlobalTensor, sb: wl.GlobalTensor, y: wl.GlobalTensor
    ):
        group, blocks = self.cta_group, 4 if self.values != "e2m1" else 8 if self.scales == "e8m0" else 16
        self.begin(4, group)
        self.attrs.cluster_blocks = group
        rank, done = self.cluster.blockRank, self.mbarrier.alloc(counts=1)
        total = self.tcgen05.alloc(float32, [self.m, self.n], group)
        staged = self.tcgen05.alloc(a.dtype, [self.m, 2, 128], group) if self.a_in_tensor_memory else None
        b_scales = self.tcgen05.alloc_scales(sb.dtype, [wl.cdiv(self.n, 128) * 128, blocks], group)
        a_scales = self.tcgen05.alloc_scales(sa.dtype, [self.m, blocks], group)
        steps = [
            (
                self.fetch(a, step, self.m, rank * self.m),
                self.fetch(b, step, self.n // group, rank * self.n // group),
                self.fetch_scales(sa, step, a_scales, rank * self.m),
                self.fetch_scales(sb, step, b_scales, 0),
            )
            for step in self.static_range(2)
        ]
        self.copy_async_wait_all()
        self.fence.proxy_async()
        self.cluster.sync()
        if rank == 0:
            for step, (left, right, left_scales, right_scales) in enumerate(steps):
                self.tcgen05.copy(left_scales, a_scales)
                self.tcgen05.copy(right_scales, b_scales)
                if staged is not None:
                    self.tcgen05.copy(left, staged[:, step])
                operands = left if staged is None else staged[:, step], right.transpose(), total
                self.tcgen05.mma(*operands, step > 0, group, a_scales=a_scales, b_scales=b_scales)
            self.tcgen05.commit(done, group, multicast_mask=3 if group == 2 else None)
        self.mbarrier.wait(done, 0)
        for first in range(0, self.n, 8):
            self.store_global(y, self.tcgen05.load(total[:, first : first + 8]), offsets=[rank * self.m, first])
        self.cluster.sync()
        for tensor in (total, a_scales, b_scales, staged):
            if tensor is not None:
                self.tcgen05.dealloc(tensor)


def operand(case, rows, seed):
    """Its bytes, its scales for each step, and its exact values."""
    generator = torch.Generator().manual_seed(seed)
    codes = torch.randint(16, (rows, 512 if case.values == "e2m1" else 256), generator=generator)
    if case.values == "e2m1":
        stored = (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8)
    else:
        stored = E2M1[codes].to(torch.float8_e4m3fn if case.values == "e4m3" else torch.float8_e5m2)
    block = 32 if case.scales == "e8m0" else 16
    draws = torch.randint(4, (rows + -rows % 128, codes.shape[1] // block), generator=generator)
    factors = 2.0 ** (draws - 1) if case.scales == "e8m0" else (draws + 1) / 2
    scales = torch.stack([in_chunks(half) for half in (draws + 126 if block == 32 else factors).chunk(2, dim=1)])
    values = E2M1[codes] * factors[:rows].repeat_interleave(block, dim=1)
    return stored, scales.to(torch.uint8 if block == 32 else torch.float8_e4m3fn), values


@pytest.mark.parametrize(
    "case",
    [
        Scaled("e4m3", "e8m0"),
        Scaled("e5m2", "e8m0", m=256, n=40),
        Scaled("e2m1", "e8m0", n=192),
        Scaled("e2m1", "e4m3", n=256, cta_group=2),
        Scaled("e2m1", "e4m3", a_in_tensor_memory=True),
        Scaled("e4m3", "e8m0", cta_group=2, a_in_tensor_memory=True),
    ],
    ids=repr,
)
def test_block_scaled_products(case):
    (a, sa, left), (b, sb, right) = operand(case, case.m * case.cta_group, 1), operand(case, case.n, 2)
    y = torch.empty(len(a), len(b))
    with wl.simulate(TARGET) as simulation:
        case(a, b, sa, sb, y)
    assert torch.equal(y.double(), left.double() @ right.double().T)
    product = ("UTCOMMA" if case.values == "e2m1" else "UTCQMMA") + ".2CTA" * (case.cta_group == 2)
    assert_sound(simulation.launched[0], f"(?s)UTCCP.*{product}{'.4X' * (case.scales == 'e4m3')}")
    case.compile(a, b, sa, sb, y, target="sm_103a").build()


@dataclass
class Staged(Probe):
    """`x @ x[:32].T`, with `a` copied to tensor memory. The step named `omitted` is left out until `fixed`."""

    omitted: str

    def __call__(self, fixed: bool, x_ptr: ~float16, y_ptr: ~float32):
        self.begin(4)
        omitted = None if fixed else self.omitted
        x, done = self.shared_tensor(dtype=float16, shape=[128, 32]), self.mbarrier.alloc(counts=1)
        total, a = self.tcgen05.alloc(float32, [128, 32]), self.tcgen05.alloc(float16, [128, 32])
        self.store_shared(x, self.read(x_ptr, 128, 32))
        if omitted != "fence":
            self.fence.proxy_async()
        self.sync()
        if omitted != "copy":
            with self.single_warp(1 if omitted == "same thread" else 0):
                self.tcgen05.copy(x, a)
        if omitted == "wait before a load":
            self.write(y_ptr, self.tcgen05.load(a))
        self.tcgen05.mma(a, x[:32].transpose(), total, enable_input_d=False)
        if omitted == "wait before the next copy":
            self.tcgen05.copy(x, a)
        self.tcgen05.commit(done)
        self.mbarrier.wait(done, 0)
        self.write(y_ptr, self.tcgen05.load(total))
        self.sync()
        self.tcgen05.dealloc(total)
        self.tcgen05.dealloc(a)


@pytest.mark.parametrize(
    ("omitted", "error", "says"),
    [
        ("fence", wl.RaceError, ["race on `x`", "a tcgen05 copy", "`fence.proxy_async()`"]),
        ("copy", wl.MemoryAccessError, ["uninitialised", "`a` in tensor memory"]),
        ("same thread", wl.RaceError, ["`a` in tensor memory", "a tcgen05 copy of warp 1", "a tcgen05 product"]),
        ("wait before a load", wl.RaceError, ["`a` in tensor memory", "a tcgen05 copy", "`tcgen05.commit`"]),
        ("wait before the next copy", wl.RaceError, ["`a` in tensor memory", "a tcgen05 copy", "`tcgen05.commit`"]),
    ],
)
def test_each_hazard_of_a_copy_is_reported_and_its_twin_is_not(omitted, error, says):
    x = integers(128, 32)
    twins(error, Staged(omitted), x.half(), x @ x[:32].T, says=says, target=TARGET)


@pytest.mark.parametrize(("rows", "dtype"), [(128, float16), (64, float16), (128, wl.float8_e4m3fn)])
def test_threads_store_and_load_a_narrow_operand(rows, dtype):
    def body(self, x_ptr: ~float32, y_ptr: ~float32, z_ptr: ~float32):
        self.begin(4)
        b, done = self.shared_tensor(dtype=dtype, shape=[16, 64]), self.mbarrier.alloc(counts=1)
        total, a = self.tcgen05.alloc(float32, [rows, 16]), self.tcgen05.alloc(dtype, [rows, 64], init=1)
        self.store_shared(b, self.read(x_ptr, 16, 64).to(dtype))
        self.tcgen05.store(a[:, 32:], self.read(x_ptr, rows, 32).to(dtype))
        self.tcgen05.wait_store()
        self.fence.proxy_async()
        self.sync()
        self.tcgen05.mma(a, b.transpose(), total, enable_input_d=False)
        self.tcgen05.commit(done)
        self.write(z_ptr, self.tcgen05.load(a))
        self.mbarrier.wait(done, 0)
        self.write(y_ptr, self.tcgen05.load(total))
        self.sync()
        self.tcgen05.dealloc(total)
        self.tcgen05.dealloc(a)

    x, y, z = integers(rows, 32), torch.empty(rows, 16), torch.empty(rows, 64)
    with wl.simulate(TARGET) as simulation:
        script(body)(x, y, z)
    assert torch.equal(z, torch.cat([torch.ones(rows, 32), x], dim=1))
    assert torch.equal(y, z @ x[:32].view(16, 64).T)
    assert_sound(simulation.launched[0], r"UTC.MMA tmem")


def multiply(self, dtype=uint8, scale_type=uint8, blocks=4, rows=128, along_k=True):
    x = self.shared_tensor(dtype=dtype, shape=[128, 64] if along_k else [64, 128])
    x, scales = x if along_k else x.transpose(), self.tcgen05.alloc_scales(scale_type, [128, blocks])
    total = self.tcgen05.alloc(float32, [rows, 128])
    self.tcgen05.mma(x[:rows], x.transpose(), total, a_scales=scales, b_scales=scales)


def copy_scales(self, shape):
    self.tcgen05.copy(self.shared_tensor(dtype=uint8, shape=shape), self.tcgen05.alloc_scales(uint8, [128, 4]))


def copy_matrix(self, shape):
    self.tcgen05.copy(self.shared_tensor(dtype=float16, shape=shape), self.tcgen05.alloc(float16, shape))


@pytest.mark.parametrize(
    ("mistake", "says"),
    [
        (lambda self: multiply(self, dtype=float16), "takes fp8 or pairs of fp4"),
        (lambda self: multiply(self, scale_type=wl.float8_e4m3fn), "`a_scales` of shape [128, 8]"),
        (lambda self: multiply(self, blocks=2), "blocks in steps of 4"),
        (lambda self: multiply(self, rows=64), "rows in steps of 128"),
        (lambda self: multiply(self, along_k=False), "K-major fp4"),
        (lambda self: copy_scales(self, [8, 64]), "a row-major `layout`"),
        (lambda self: copy_scales(self, [256]), "their sizes differ"),
        (lambda self: copy_matrix(self, [64, 16]), "rows in steps of 128"),
        (lambda self: self.tcgen05.alloc(float16, [128, 32])[:, 1:17], "holds 2 columns"),
    ],
)
def test_mistakes_name_the_rule(mistake, says):
    def body(self, unused: ~int32):
        self.begin(4)
        mistake(self)

    assert says in report(wl.CompileError, script(body), torch.empty(1, dtype=torch.int32), target=TARGET)
