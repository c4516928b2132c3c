"""Stream-K: how it shares out steps, and how the parts of a tile meet."""

import numpy as np
import pytest
import torch
from guards import Plans
from hypothesis import given
from hypothesis import strategies as st
from library import assert_sound

import warploom as wl
from warploom.pipeline import StreamK


class Totals(wl.Script):
    """Adds up matrices, one in each step."""

    def __init__(self, tile=(16, 8), **options):
        self.tile, self.options = tile, options

    def __call__(self, x: wl.GlobalTensor, out: wl.GlobalTensor):
        self.attrs.warps = 1
        schedule = StreamK(out.shape, self.tile, x.shape[0], **self.options)
        for job in schedule:
            part = self.register_tensor(dtype=wl.float32, shape=self.tile, init=0)
            for step in range(job.first, job.end):
                part += self.load_global(x, offsets=[step, job.row, job.column], shape=self.tile)
            for total, _ in schedule.summed(part):
                self.store_global(out, total, offsets=[job.row, job.column])


@pytest.mark.parametrize(
    ("target", "options"), [("sm_80", {}), ("sm_90a", {"peers": 2}), ("sm_90a", {"tile": (3, 8)}), ("gfx942", {})]
)
def test_each_step_is_added_once(target, options):
    kernel = Totals(**options)
    # No steps, too few to divide, even parts, a stream, whole waves and a stream, and whole waves only.
    for steps, columns in (0, 8), (1, 24), (29, 8), (30, 32), (30, 80), (5, 48):
        x, out = torch.randint(-9, 9, (steps, 3, columns)).float(), torch.full((3, columns), torch.nan)
        with wl.simulate(target, sms=6 * options.get("peers", 1)):
            kernel(x, out)
        assert torch.equal(out, x.sum(0))


@given(st.integers(1, 304), st.data(), st.integers(1, 500), st.sampled_from([512, 8192, 32768]))
def test_the_lengths_cover_the_tiles_and_leave_no_part_empty(blocks, data, steps, area):
    tiles = data.draw(st.integers(0, blocks - 1))
    length, span = StreamK.lengths(tiles, steps, blocks, area)
    assert tiles * span <= blocks * length and length <= steps <= span < steps + length
    assert span == steps or span % length == 0
    assert StreamK.lengths(np.array([tiles]), steps, blocks, area, np.minimum, np.maximum) == (length, span)


@pytest.mark.parametrize(("m", "n", "rows", "columns"), [(9, 128, 16, 64), (100, 512, 128, 256)])
def test_a_main_loop_takes_it_unchanged(m, n, rows, columns):
    x, w = (torch.randint(-2, 3, (size, 1920 if m < 64 else 1024)).half() for size in (m, n))
    with wl.simulate(sms=3) as simulation:
        plans = Plans.of_linear(x, w, torch.empty(m, n).half())
        plan = next(p for p in plans.ranked if p.tiling[:2] == (rows, columns) and p.tiling.splits == 1)
        out = plans.run(plan._replace(schedule=StreamK))
    assert torch.equal(out, (x.float() @ w.float().T).half())
    assert_sound(simulation.launched[-1])
