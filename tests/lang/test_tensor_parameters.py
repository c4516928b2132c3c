"""Parameters that are tensors, optional tensors and NamedTuples."""

from __future__ import annotations

from typing import NamedTuple

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import warploom as wl
from warploom.codegen.toolchain import disassemble


class Rows(NamedTuple):
    values: wl.GlobalTensor
    scales: wl.GlobalTensor | None
    shift: wl.int32 = 0


class Scale(wl.Script):
    def __call__(self, x: Rows, out: wl.GlobalTensor, bias: wl.GlobalTensor | None = None):
        m, n = out.shape
        self.assume(x.values.shape[1] == n)
        self.attrs.blocks, self.attrs.warps = (wl.cdiv(m, 8), wl.cdiv(n, 64)), 1
        row, column = self.blockIdx.x * 8, self.blockIdx.y * 64
        tile = self.load_global(x.values, offsets=[row, column], shape=[8, 64]).to(wl.float32) + x.shift
        if x.scales is not None:
            tile = tile * self.load_global(x.scales, offsets=[row], shape=[8]).unsqueeze(1)
        if bias is not None:
            tile = tile + self.load_global(bias, offsets=[column], shape=[64])
        self.store_global(out, tile.to(out.dtype), offsets=[row, column])


VIEWS = {
    "contiguous": lambda whole: whole[:9],
    "ragged rows in aligned strides": lambda whole: whole[:9, :67],
    "misaligned": lambda whole: whole[:9, 1:65],
    "transposed": lambda whole: whole.T[:9],
    "no contiguous axis": lambda whole: whole[:18:2, ::2],
    "one row": lambda whole: whole[3:4, :5],
    "one column": lambda whole: whole[:9, 3:4],
    "empty": lambda whole: whole[:0],
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("place", ["sm_80", "gfx942", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_any_strides_and_nothing_beside_them(place, view):
    with wl.simulate("sm_80" if place == "cuda" else place), torch.device("cuda" if place == "cuda" else "cpu"):
        source, around = torch.randint(9, (72, 72)).half(), torch.full((72, 72), torch.nan).half()
        x, out = VIEWS[view](source), VIEWS[view](around)
        scales, bias = torch.randint(3, (len(x),)).float(), torch.ones(1).expand(x.shape[1])
        Scale()(Rows(x, scales, 2), out, bias)
    assert torch.equal(out, ((x + 2) * scales[:, None] + 1).half())
    assert around.isnan().sum() == around.numel() - out.numel()


def test_a_form_compiles_again_and_sizes_do_not():
    kernel, whole = Scale(), torch.ones(24, 128)
    with wl.simulate() as simulation:
        for x in whole, whole[:1], whole[:17, :64], whole[:, :65], whole[:, 1:65], whole.half(), whole[:, :24].T:
            kernel(Rows(x, None), torch.empty(24, x.shape[1] + -x.shape[1] % 4)[:, : x.shape[1]])
        kernel(Rows(whole, whole[:, 0]), torch.empty_like(whole))
    assert [simulation.launched.index(built) for built in simulation.launched] == [0, 0, 0, 3, 4, 5, 6, 7]


def test_aligned_rows_move_16_bytes_at_a_time_with_no_promise():
    x = torch.ones(8, 64).half()
    built = Scale().compile(Rows(x, None), x, target="sm_80")
    assert "LDG.E.128" in disassemble(built.build(), built.target)


def test_a_size_can_be_promised_a_larger_divisor_than_its_form_gives():
    class Whole(wl.Script):
        def __call__(self, x: wl.GlobalTensor):
            self.assume(x.shape[0] % 48 == 0)
            self.static_assert(x.shape[0].expr.multiple == 48)
            self.attrs.blocks, self.attrs.warps = 1, 1

    with wl.simulate():
        Whole()(torch.ones(96))
        with pytest.raises(ValueError, match=r"`x.shape\[0\]` is 64, which breaks"):
            Whole()(torch.ones(64))


def test_a_size_that_is_promised_becomes_a_constant():
    class Fixed(wl.Script):
        def __call__(self, x: wl.GlobalTensor):
            self.assume(x.shape[0] == 24)
            self.attrs.blocks, self.attrs.warps = 1, 1
            self.store_global(x, self.arange(x.shape[0]), offsets=[0])

    with wl.simulate():
        Fixed()(x := torch.zeros(24, dtype=torch.int32))
        with pytest.raises(ValueError, match=r"`x.shape\[0\]` is 16, which breaks"):
            Fixed()(x[:16])
    assert x.tolist() == list(range(24))


@pytest.mark.parametrize(("shape", "same"), [((2, 3), True), ((2, 4), False), ((1, 3), False), ((2, 3, 1), False)])
def test_shapes_compare_as_tuples_do(shape, same):
    class Compare(wl.Script):
        def __call__(self, x: wl.GlobalTensor, y: wl.GlobalTensor):
            self.attrs.blocks, self.attrs.warps = 1, 1
            for column, holds in enumerate([x.shape == y.shape, x.shape != y.shape, y.shape == (2, 3)]):
                self.store_global(x, self.register_tensor(dtype=x.dtype, shape=[1], init=holds), offsets=[0, column])

    with wl.simulate():
        Compare()(x := torch.zeros(2, 3), torch.zeros(shape))
    assert x[0].tolist() == [same, not same, same]


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (lambda t: t, TypeError, r"`x` must be a Rows\(values, scales, shift\), not Tensor"),
        (lambda t: Rows(None, None), TypeError, "`x.values` must be a tensor, not NoneType"),
        (lambda t: Rows(t.to(torch.complex64), None), TypeError, "`x.values` is a tensor of torch.complex64"),
        (lambda t: Rows(t[:, :3], None), ValueError, r"`x.values.shape\[1\]` is 3 and `out.shape\[1\]` is 4, which"),
        (lambda t: Rows(t[:1].expand(1 << 31, 4), None), ValueError, "no axis may be longer than"),
        (lambda t: Rows(t.to_sparse(), None), TypeError, "`x.values` must be a plain strided tensor"),
        (lambda t: Rows(TwoTensor(t, t), None), TypeError, "`x.values` is a TwoTensor"),
        (lambda t: Rows(torch._neg_view(t), None), ValueError, "`x.values` is a negated view"),
        (lambda t: Rows(freed(t[1:]), None), ValueError, "`x.values` needs 64 bytes, but its storage has been freed"),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_written(x, error, message):
    out = torch.zeros(4, 4)
    with wl.simulate(), pytest.raises(error, match=message):
        Scale()(x(torch.ones(4, 4)), out)
    assert not out.any()


def test_autograd_sees_what_was_written_and_only_that():
    x, out, scale = torch.ones(4, 4), torch.ones(4, 4), torch.ones(4, 4, requires_grad=True)
    read, written = (scale * x).sum(), (scale * out).sum()
    with wl.simulate():
        Scale()(Rows(x, None), out)
    read.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        written.backward()


def test_as_strided_keeps_the_indices_already_taken():
    class Halves(wl.Script):
        def __call__(self, x: wl.GlobalTensor, out: wl.GlobalTensor):
            self.attrs.blocks, self.attrs.warps = out.shape[0], 1
            pairs = x[self.blockIdx.x].as_strided([4, 2], [1, 4])
            self.store_global(
                out[self.blockIdx.x], self.load_global(pairs, offsets=[0, 0], shape=[4, 2]), offsets=[0, 0]
            )

    x, out = torch.arange(1.0, 17).view(2, 8), torch.empty(3, 4, 2)
    with wl.simulate():
        Halves()(x, out)
    assert torch.equal(out[:2], x.view(2, 2, 4).mT) and not out[2].any()
