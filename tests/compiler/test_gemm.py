"""`self.gemm`: every form of operand, on every target."""

import contextlib
import itertools
import re
from dataclasses import dataclass

import pytest
import torch
from machines import Probe, on

import warploom as wl
from warploom import void_p
from warploom.codegen.toolchain import disassemble
from warploom.compiler.banks import bank_conflicts
from warploom.runtime.arguments import FROM_TORCH
from warploom.targets import MAIN_TARGETS, TARGETS

FORMS = ("ss", "sr", "rs", "rr")


@dataclass
class Product(Probe):
    """Twice `a @ b`. `form` says whether each operand is in shared memory or registers."""

    m: int = 64
    n: int = 32
    k: int = 64
    form: str = "ss"
    transposed: tuple[bool, bool] = (False, True)
    dtype: torch.dtype = torch.float16
    policy: str = "square"
    warps: int = 4
    batch: tuple[int, ...] = ()
    opaque: bool = False

    def operand(self, pointer, rows, columns, side):
        shape = [*self.batch, *([columns, rows] if self.transposed[side] else [rows, columns])]
        view = self.global_view(pointer, dtype=FROM_TORCH[self.dtype], shape=shape)
        tile = self.load_global(view, offsets=[0] * len(shape), shape=shape)
        if self.form[side] == "s":
            shared = self.shared_tensor(dtype=view.dtype, shape=shape)
            self.store_shared(shared, tile)
            tile = shared
        return tile.transpose() if self.transposed[side] else tile

    def __call__(self, a_ptr: void_p, b_ptr: void_p, out_ptr: ~wl.float32):
        self.begin(self.warps)
        a, b = self.operand(a_ptr, self.m, self.k, 0), self.operand(b_ptr, self.k, self.n, 1)
        self.sync()
        kind, shape = wl.float32 if a.dtype.is_float else wl.int32, [*self.batch, self.m, self.n]
        total = self.accumulator(shape, kind) if self.opaque else self.register_tensor(dtype=kind, shape=shape, init=7)
        self.gemm(a, b, total, accumulate=False, policy=self.policy)
        self.gemm(a, b, total, policy=self.policy)
        if self.opaque:
            total.wait()
        self.write(out_ptr, total.read() if self.opaque else total)

    def stored(self):
        """Small whole numbers, whose products sum exactly in any order: as matrices, and as the kernel reads them."""
        generator = torch.Generator().manual_seed(0)
        shapes = (self.m, self.k), (self.k, self.n)
        matrices = [torch.randint(-3, 4, (*self.batch, *shape), generator=generator).float() for shape in shapes]
        return matrices, [
            (x.mT if flip else x).contiguous().to(self.dtype) for x, flip in zip(matrices, self.transposed)
        ]

    def check(self, machine):
        (a, b), operands = self.stored()
        out = machine.result(self, *operands, shape=(*self.batch, self.m, self.n), dtype=torch.float32)
        assert torch.equal(out, 2 * a @ b), self

    def built(self, target):
        return self.compile(*self.stored()[1], torch.empty(1), target=target)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_with_either_operand_transposed(machine, form):
    for transposed in itertools.product([False, True], repeat=2):
        Product(n=64, k=32, form=form, transposed=transposed).check(machine)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_into_an_accumulator(machine, form):
    falls_back = machine.target.has("tcgen05") and form != "ss"
    with pytest.warns(UserWarning, match="stay in registers") if falls_back else contextlib.nullcontext():
        Product(m=128, form=form, opaque=True).check(machine)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "int8", "float32"])
def test_every_type(machine, dtype):
    dtype, k = getattr(torch, dtype), 8 if dtype == "float32" else 64
    Product(k=k, dtype=dtype).check(machine)
    Product(k=k, dtype=dtype, form="rs", transposed=(False, False)).check(machine)


@on("gfx942")
@pytest.mark.parametrize(
    ("dtype", "instruction"),
    [
        ("float16", "f32_16x16x16_f16"),
        ("bfloat16", "f32_16x16x16_bf16"),
        ("float8_e4m3fnuz", "f32_16x16x32_fp8_fp8"),
        ("float8_e5m2fnuz", "f32_16x16x32_bf8_bf8"),
        ("int8", "i32_16x16x32_i8"),
        ("float32", "f32_16x16x4_f32"),
    ],
)
def test_each_type_has_its_own_mfma(machine, dtype, instruction):
    product = Product(dtype=getattr(torch, dtype))
    product.check(machine)
    built = product.built(machine.target)
    assert f"v_mfma_{instruction}" in disassemble(built.build(), built.target)
    assert {conflicts.ways for conflicts in bank_conflicts(built.kernel)} == {1}


@on("gfx950")
@pytest.mark.parametrize(
    ("dtype", "k", "form", "instruction"),
    [
        ("float16", 64, "ss", "f32_16x16x32_f16 "),
        ("float16", 48, "ss", "f32_16x16x16_f16 "),
        ("bfloat16", 64, "rs", "f32_16x16x32_bf16 "),
        ("int8", 64, "sr", "i32_16x16x64_i8 "),
        ("float8_e4m3fn", 128, "rr", r"f32_16x16x128_f8f6f4 [^c]*$"),
        ("float8_e5m2", 128, "ss", "f32_16x16x128_f8f6f4 .* cbsz:1 blgp:1"),
    ],
)
def test_gfx950_has_deeper_shapes_where_they_divide_k(machine, dtype, k, form, instruction):
    product = Product(k=k, form=form, dtype=getattr(torch, dtype))
    product.check(machine)
    assert re.search(f"v_mfma_{instruction}", product.built(machine.target).build().listing, re.MULTILINE)


@on(*(name for name in TARGETS if name not in MAIN_TARGETS))
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8], ids=str)
def test_8_bit_types_on_the_other_targets(machine, dtype):
    product = Product(dtype=dtype)
    product.check(machine)
    assert product.built(machine.target).spill_bytes == 0


@pytest.mark.parametrize("policy", ["square", "row", "column"])
def test_every_policy(machine, policy):
    Product(m=128, n=128, k=16, policy=policy, warps=8).check(machine)


@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
@pytest.mark.parametrize(("policy", "grid"), [("square", [2, 2]), ("row", [4, 1]), ("column", [1, 4])])
def test_the_policy_decides_the_grid_of_warps(target, policy, grid):
    built = Product(m=64, n=64, k=16, policy=policy).built(target)
    layout = next(tile.layout for tile, _ in built.kernel.tiles if tile.name == "total")
    corners = layout.table[:, :: built.target.warp_size, 0]
    assert [len(set(along)) for along in corners] == grid


def test_sides_and_warps_that_are_no_power_of_two(machine):
    Product(m=48, n=80, k=48, warps=3).check(machine)
    Product(m=16, n=96, k=16, warps=6, transposed=(True, False)).check(machine)


def test_spare_warps_repeat_the_work(machine):
    Product(m=16, n=16, k=16, warps=4).check(machine)


@pytest.mark.parametrize("form", ["ss", "rr"])
def test_a_batch_axis(machine, form):
    Product(m=16, n=32, k=32, form=form, batch=(2,), transposed=(False, False)).check(machine)


def test_a_batch_axis_puts_warps_along_k(machine):
    def body(self, a_ptr: ~wl.float16, b_ptr: ~wl.float16, out_ptr: ~wl.float32):
        self.begin(warps=4)
        a, b = self.read(a_ptr, 16, 4, 32).permute(1, 0, 2), self.read(b_ptr, 4, 32, 16)
        parts = self.register_tensor(dtype=wl.float32, shape=[4, 16, 16], init=0)
        self.gemm(a, b, parts)
        self.write(out_ptr, self.sum(parts, dim=0))

    (a, b), operands = Product(m=16, n=16, k=128, transposed=(False, False)).stored()
    assert torch.equal(machine.result(body, *operands, shape=(16, 16), dtype=torch.float32), a @ b)


def test_parts_of_shared_tiles_with_different_orders_into_one_sum(machine):
    def body(self, x_ptr: ~wl.float16, out_ptr: ~wl.float32):
        self.begin(warps=4)
        x = self.shared_tensor(dtype=wl.float16, shape=[128, 128])
        self.store_shared(x, self.read(x_ptr, 128, 128))
        self.sync()
        total = self.register_tensor(dtype=wl.float32, shape=[64, 64], init=0)
        self.gemm(x[64:, 32:64], x[:32, 64:], total)
        self.gemm(x[16:32, :64].transpose(), x[64:, 112:].transpose(), total)
        self.write(out_ptr, total)

    (x, _), (stored, _) = Product(m=128, k=128).stored()
    expected = x[64:, 32:64] @ x[:32, 64:] + x[16:32, :64].T @ x[64:, 112:].T
    assert torch.equal(machine.result(body, stored, shape=(64, 64), dtype=torch.float32), expected)


@pytest.mark.parametrize("target", MAIN_TARGETS)
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"k": 8}, "K is 8, but for float16 on .* it must be a multiple of 16"),
        ({"k": 8, "m": 128, "opaque": True}, "K is 8, but"),
        ({"k": 16, "dtype": torch.int8}, "K is 16, but for int8 on .* it must be a multiple of 32"),
        ({"m": 24}, "M is 24"),
        ({"policy": "diagonal"}, "`policy`.*square"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*stay in registers")  # tcgen05 cannot take such a product either
def test_mistakes_name_the_line_and_the_rule(target, changes, message):
    with pytest.raises(wl.CompileError, match=message) as caught:
        Product(**changes).built(target)
    assert "self.gemm(a, b, total" in str(caught.value)
