"""A user's kernels inside `torch.compile(fullgraph=True)`."""

import copy
from typing import NamedTuple

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import warploom as wl


class Rows(NamedTuple):
    values: wl.GlobalTensor
    bias: wl.GlobalTensor | None
    power: int = 1


@wl.autotune("block", [32, 64])
class Scale(wl.Script):
    def __init__(self, block, sums=wl.float32):
        self.block, self.sums = block, sums

    def __call__(self, x: Rows, out: wl.GlobalTensor, factor: wl.float32 = 1.0):
        self.attrs.blocks, self.attrs.warps = [out.shape[0], wl.cdiv(out.shape[1], self.block)], 1
        corner = [self.blockIdx.x, self.blockIdx.y * self.block]
        tile = self.load_global(x.values, offsets=corner, shape=[self.block]).to(self.sums) ** x.power * factor
        if x.bias is not None:
            tile += self.load_global(x.bias, offsets=corner[1:], shape=[self.block])
        self.store_global(out, tile.to(out.dtype), offsets=corner)


class Increment(wl.Script):
    """With pointers. It writes `copy` only if `both`."""

    def __init__(self, step=1):
        self.step = step

    def __call__(self, n: wl.int32, x: ~wl.float32, copy: ~wl.float32, both: bool):
        self.attrs.blocks, self.attrs.warps = 1, 1
        tile = self.load_global(self.global_view(x, shape=[n]), offsets=[0], shape=[32]) + self.step
        for pointer in [x, copy][: 1 + both]:
            self.store_global(self.global_view(pointer, shape=[n]), tile, offsets=[0])


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.compiler.reset()
    with wl.simulate():
        yield request.param


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_one_graph_serves_every_size(backend, device):
    scale, increment, counter = Scale(), Increment(), CompileCounterWithBackend(backend)

    def layer(x, bias, state):
        out = x.new_empty(x.shape[1], x.shape[0] + 2)
        scale(Rows(x.T, bias, 2), factor=1 / x.shape[0], out=out[:, 1:-1])
        increment(x.shape[1], state[1], bias, False)
        return out[:, 1:-1]

    compiled = torch.compile(layer, backend=counter, fullgraph=True, dynamic=True)
    for rows, columns in (40, 3), (17, 5), (64, 7):
        x, bias, state = (torch.rand(shape, device=device) for shape in [(rows, columns), (rows,), (2, 9)])
        expected = state.clone()
        expected[1, :columns] += 1
        torch.testing.assert_close(compiled(x, bias, state), x.T**2 / rows + bias)
        assert torch.equal(state, expected)
        assert state._version > 0 and x._version == bias._version == 0
    assert counter.frame_count == 1


def test_a_kernel_may_be_made_inside_and_its_constants_are_guarded(device):
    @torch.compile(backend="aot_eager", fullgraph=True)
    def twice(x, step, both):
        out, other = torch.empty_like(x), torch.zeros_like(x)
        Scale(wl.float16, block=16)(Rows(x, None), out, 2.0)
        Increment(step)(x.numel(), out, other, both=both)
        return out, other

    x = torch.full((2, 4), 1 + 2**-12, device=device)  # float16 rounds this to 1
    for step, both in (1, False), (2, True), (3, True):
        out, other = twice(x, step, both)
        assert out.eq(2 + step).all() and other.eq((2 + step) * both).all()


def test_a_changed_or_copied_instance_is_followed(device):
    run = torch.compile(lambda kernel, x: kernel(1, x, x.clone(), False), backend="aot_eager", fullgraph=True)
    kernel, x = Increment(), torch.zeros(1, device=device)
    run(kernel, x)
    kernel.step = 10
    run(kernel, x)
    run(copy.deepcopy(Increment(100)), x)
    assert x.item() == 111


def test_autograd_sees_what_was_written(device):
    weight, x = torch.ones(4, device=device, requires_grad=True), torch.ones(4, device=device)
    loss = (weight * x).sum()
    torch.compile(lambda: Increment()(4, x, weight, False), backend="aot_eager", fullgraph=True)()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_wrong_argument_is_named(device):
    x = torch.ones(4, dtype=torch.int32, device=device)
    with pytest.raises(Exception, match="`x` must be a tensor of float32"):
        torch.compile(lambda: Increment()(4, x, x, False), backend="aot_eager", fullgraph=True)()
