"""AMD's instructions. The layouts are checked against the output of AMD's Matrix Instruction Calculator."""

import json
import operator
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from machines import on, script

import warploom as wl
from warploom import float16, int32, int64
from warploom.compiler.banks import bank_conflicts
from warploom.isa.mfma import amd_atom, deep_atom
from warploom.layout.banks import conflict_ways
from warploom.layout.shared import default_shared_layout, row_major
from warploom.targets import find_target

VENDOR = json.loads((Path(__file__).parents[1] / "data" / "isa" / "mfma_layouts.json").read_text())
EVERYWHERE = (wl.float16, wl.bfloat16, wl.int8, wl.float32)


@pytest.mark.parametrize(
    ("architecture", "dtype"),
    [
        *(("cdna2", dtype) for dtype in EVERYWHERE),
        *(("cdna3", dtype) for dtype in (*EVERYWHERE, wl.float8_e4m3fnuz, wl.float8_e5m2fnuz)),
    ],
    ids=str,
)
def test_every_element_is_where_amd_says(architecture, dtype):
    atom = amd_atom(find_target(VENDOR["arch"][architecture]), dtype)
    instructions = VENDOR["instructions"][architecture].values()
    (entry,) = (entry for entry in instructions if entry["builtin"] == f"__builtin_amdgcn_{atom.name}")
    assert entry["in_bits"] == dtype.bits
    for operand, layout, bits in ("A", atom.a, dtype.bits), ("B", atom.b, dtype.bits), ("CD", atom.c, 32):
        lane, register, part = np.moveaxis(VENDOR["maps"][entry[operand]], -1, 0)
        assert layout.shape == lane.shape
        assert np.array_equal(layout.table[:, lane, register * (32 // bits) + part], np.indices(lane.shape))


@pytest.mark.parametrize(
    ("dtype", "depth", "run"),
    [(wl.float16, 32, 8), (wl.bfloat16, 32, 8), (wl.int8, 64, 16), (wl.float8_e4m3fn, 128, 16)],
    ids=str,
)
def test_the_deep_shapes_are_as_composable_kernel_has_them(dtype, depth, run):
    """The calculator has no gfx950. See `mfma_type` in AMD's xdlops_gemm.hpp, and the tables in mx_mfma_op.hpp."""
    atom = deep_atom(find_target("gfx950"), dtype, chained=False)
    lane, element = np.indices((64, depth // 4))
    k = element // run * 4 * run + lane // 16 * run + element % run
    assert np.array_equal(atom.a.table, [lane % 16, k]) and np.array_equal(atom.b.table, [k, lane % 16])
    assert atom.c == amd_atom(find_target("gfx942"), float16).c


@on("gfx950")
def test_a_sum_feeds_a_deep_product_from_where_it_is(machine):
    def body(self, x_ptr: ~float16, out_ptr: ~float16):
        self.begin(warps=1)
        x = self.read(x_ptr, 32, 32)
        square = self.dot(self.read(x_ptr, 32, 32), self.read(x_ptr, 32, 32))
        self.write(out_ptr, self.dot(square.to(float16), x))

    x = torch.randint(-1, 2, (32, 32), generator=torch.Generator().manual_seed(0)).half()
    assert torch.equal(machine.result(body, x, shape=(32, 32), dtype=x.dtype), x @ x @ x)
    built = script(body).compile(x, x, target="gfx950")
    assert built.shared_bytes == 0 and set(re.findall(r"v_mfma\w+", built.build().listing)) == {
        "v_mfma_f32_16x16x32_f16"
    }


@on("host")
@pytest.mark.parametrize("operation", [operator.add, operator.sub, operator.mul])
def test_pairs_of_bfloat16_round_as_torch_does(machine, operation):
    def body(self, a_ptr: ~wl.bfloat16, b_ptr: ~wl.bfloat16, out_ptr: ~wl.bfloat16):
        self.begin(warps=1, blocks=128)
        a, b, out = (self.global_view(pointer, shape=[1 << 16]) for pointer in (a_ptr, b_ptr, out_ptr))
        first = self.blockIdx.x * 512
        left, right = (self.load_global(view, offsets=[first], shape=[512]) for view in (a, b))
        self.store_global(out, operation(left, right), offsets=[first])

    bits, nearby = torch.arange(1 << 16), torch.randint(-999, 999, (1 << 16,), generator=torch.manual_seed(0))
    a, b = (x.to(torch.int16).view(torch.bfloat16) for x in (bits, bits + nearby))
    assert "amdgcn_perm" in script(body).compile(a, b, a, target="gfx942").source
    out = machine.result(body, a, b, shape=a.shape, dtype=a.dtype)
    torch.testing.assert_close(out, operation(a, b), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("target", "ways"), [("gfx942", [2, 4, 4]), ("gfx950", [2, 4, 8])])
def test_plain_rows_conflict_and_the_default_swizzle_does_not(target, ways):
    lane, chip = np.arange(64), find_target(target)
    fragment = [lane % 16, lane // 16 * 8]
    for columns, expected in zip((32, 64, 128), ways):
        plain, swizzled = (make(float16, [16, columns]) for make in (row_major, default_shared_layout))
        assert conflict_ways(chip, plain.offset(fragment), 16, reading=True) == expected
        assert conflict_ways(chip, swizzled.offset(fragment), 16, reading=True) == 1


def corner_of_rows(most_stride, dtype):
    def body(self, rows: int32, stride: int64, x_ptr: ~dtype, out_ptr: ~dtype):
        self.begin(warps=1)
        self.assume(stride >= 0)
        self.assume(stride <= most_stride)
        x = self.global_view(x_ptr, shape=[rows, 9], strides=[stride, 1])
        self.write(out_ptr, self.load_global(x, offsets=[-2, 3], shape=[16, 8]))

    return body


@on("gfx942", "host")
@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "int64"])
def test_buffer_loads_give_zero_outside_the_view(machine, dtype):
    x = torch.arange(1, 111).reshape(10, 11).to(getattr(torch, dtype))
    out = machine.result(corner_of_rows(11, getattr(wl, dtype)), 7, 11, x, shape=(16, 8), dtype=x.dtype)
    assert torch.equal(out, torch.nn.functional.pad(x[:7, 3:9], (0, 2, 2, 7)))


@pytest.mark.parametrize(("most_stride", "instruction"), [(1 << 26, "buffer_load"), (1 << 27, "global_load")])
def test_buffer_loads_are_used_only_where_offsets_provably_fit(most_stride, instruction):
    x = torch.empty(1, dtype=torch.float16)
    built = script(corner_of_rows(most_stride, float16)).compile(1, 1, x, x, target="gfx942")
    assert set(re.findall("buffer_load|global_load", built.build().listing)) == {instruction}


def test_a_broken_upper_bound_is_refused():
    x = torch.empty(128, dtype=torch.float16)
    with wl.simulate("gfx942"), pytest.raises(ValueError, match="`stride` is 12"):
        script(corner_of_rows(11, float16))(1, 12, x, x)


@pytest.mark.parametrize(("pinned", "ways"), [(False, 1), (True, 2)])
def test_the_swizzle_is_fitted_to_the_accesses_unless_the_author_chose_one(pinned, ways):
    eight_rows_apart = wl.layout.spatial(1, 2).spatial(2, 16).local(8, 2)

    def body(self, x_ptr: ~float16, out_ptr: ~float16):
        self.begin(warps=1)
        layout = default_shared_layout(float16, [16, 64]) if pinned else None
        tile = self.shared_tensor(dtype=float16, shape=[16, 64], layout=layout)
        self.store_shared(tile, self.read(x_ptr, 16, 64))
        self.sync()
        self.write(out_ptr, self.load_shared(tile, layout=eight_rows_apart))

    x, out = torch.arange(16 * 64).half(), torch.empty(16 * 64).half()
    with wl.simulate("gfx942") as simulation:
        script(body)(x, out)
    assert torch.equal(out, x)
    assert max(access.ways for access in bank_conflicts(simulation.launched[0].kernel)) == ways
