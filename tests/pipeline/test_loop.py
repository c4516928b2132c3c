"""The pipelined loop, in each of its three forms."""

import pytest
import torch

import warploom as wl
from warploom import float32, int32
from warploom.pipeline import Load, pipelined
from warploom.targets import MAIN_TARGETS


class SumOfTiles(wl.Script):
    """Sums `steps` tiles of [16, 32], `laps` times over."""

    def __init__(self, stages, transposed=False, row_stride=32):
        self.stages, self.transposed, self.row_stride = stages, transposed, row_stride

    def __call__(self, laps: int32, steps: int32, x_ptr: ~float32, out_ptr: ~float32):
        self.attrs.blocks, self.attrs.warps = 1, 2
        strides = [16 * self.row_stride, *([1, 16] if self.transposed else [self.row_stride, 1])]
        x = self.global_view(x_ptr, shape=[8, 16, 32], strides=strides)
        total = self.register_tensor(dtype=float32, shape=[16, 32], init=0)
        for _ in range(laps):
            for (tile,) in pipelined(steps, Load(x, [16, 32], lambda step: [step, 0, 0]), stages=self.stages):
                total += self.load_shared(tile)
        self.store_global(self.global_view(out_ptr, shape=[16, 32]), total, offsets=[0, 0])


@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "gfx942"])
@pytest.mark.parametrize("stages", [1, 2, 3])
def test_every_step_sees_its_own_tile_on_every_lap(target, stages):
    x, out, kernel = torch.randint(99, (8, 16, 32)).float(), torch.empty(16, 32), SumOfTiles(stages)
    for laps, steps in (1, 0), (1, 1), (3, 2), (2, 7):
        with wl.simulate(target):
            kernel(laps, steps, x, out)
        assert torch.equal(out, laps * x[:steps].sum(0))


@pytest.mark.parametrize("target", MAIN_TARGETS)
def test_transposed_and_unaligned_views(target):
    x, out = torch.randint(99, (8, 16, 33)).float(), torch.empty(16, 32)
    with wl.simulate(target):
        SumOfTiles(3, row_stride=33)(1, 5, x, out)
        assert torch.equal(out, x[:5, :, :32].sum(0))
        SumOfTiles(3, transposed=True)(1, 5, x[..., :32].mT.contiguous(), out.zero_())
        assert torch.equal(out, x[:5, :, :32].sum(0))


@pytest.mark.parametrize(
    ("target", "row_stride", "copy_engine", "asynchronous"),
    [
        ("sm_90a", 32, True, True),
        ("sm_80", 32, False, True),
        ("sm_90a", 33, False, False),
        ("gfx942", 32, False, False),
    ],
)
def test_the_form_follows_target_and_alignment(target, row_stride, copy_engine, asynchronous):
    built = SumOfTiles(3, row_stride=row_stride).compile(1, 1, torch.empty(1), torch.empty(1), target=target)
    assert ("cp.async.bulk" in built.source, "cp.async" in built.source) == (copy_engine, asynchronous)


def test_stages_are_cut_to_what_fits():
    built = SumOfTiles(1000).compile(1, 1, torch.empty(1), torch.empty(1), target="sm_86")
    assert built.shared_bytes == 49 * 16 * 32 * 4


class AddThenOverwrite(wl.Script):
    def __init__(self, stages):
        self.stages = stages

    def __call__(self, x_ptr: ~float32, out_ptr: ~float32):
        self.attrs.blocks, self.attrs.warps = 1, 2
        x = self.global_view(x_ptr, shape=[4, 16, 32])
        kept = self.shared_tensor(dtype=float32, shape=[16, 32])
        total = self.register_tensor(dtype=float32, shape=[16, 32], init=0)
        self.store_shared(kept, total + 1)
        for (tile,) in pipelined(4, Load(x, [16, 32], lambda step: [step, 0, 0]), stages=self.stages):
            self.sync()
            total += self.load_shared(kept)
            self.sync()
            self.store_shared(kept, self.load_shared(tile))
        self.store_global(self.global_view(out_ptr, shape=[16, 32]), total, offsets=[0, 0])


@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "gfx942"])
@pytest.mark.parametrize("stages", [1, 2, 3])
def test_loads_that_run_ahead_do_not_reach_a_tile_read_before_them(target, stages):
    x, out = torch.arange(2.0, 6.0).repeat_interleave(16 * 32), torch.empty(16, 32)
    with wl.simulate(target):
        AddThenOverwrite(stages)(x, out)
    assert (out == 1 + 2 + 3 + 4).all()
