"""Schedules and epilogues in a user's kernel, and new ones in the library's main loops."""

import itertools

import pytest
import torch
from guards import Plans
from machines import on_both

import warploom as wl
from warploom.gemm.loops.base import Plan
from warploom.pipeline import Epilogue, Persistent, Tiles, epilogue
from warploom.pipeline.outbox import above


class Visits(wl.Script):
    def __init__(self, schedule, **options):
        self.schedule, self.options = schedule, options

    def __call__(self, steps: wl.GlobalTensor):
        self.attrs.warps = 1
        for job in self.schedule(steps.shape, (2, 3), 7, **self.options):
            done = self.register_tensor(dtype=wl.int32, shape=[2, 3], init=job.end - job.first)
            self.atomic_add(steps, done, offsets=job.at(steps, job.row, job.column))


@pytest.mark.parametrize(
    ("target", "schedule", "options"),
    [
        *itertools.product(["sm_90a"], [Tiles, Persistent], [{}, {"swap": True}, {"peers": 2}]),
        ("sm_90a", Tiles, {"splits": 3}),
        ("sm_90a", Tiles, {"splits": 2, "peers": 2}),
        ("gfx942", Tiles, {}),
    ],
)
def test_a_schedule_covers_each_step_of_each_result_once(target, schedule, options):
    for shape in (19, 10), (2, 2, 3, 4):
        steps = torch.zeros(shape, dtype=torch.int32)
        with wl.simulate(target, sms=4):
            Visits(schedule, **options)(steps)
        assert steps.eq(7).all()


class Bottoms(wl.Script):
    def __call__(self, stores: wl.GlobalTensor):
        self.attrs.warps = 1
        for job in Persistent(stores.shape, (16, 4), 1, peers=2, overhang=9):
            ones = self.register_tensor(
                dtype=wl.int32, shape=[16, 4], init=1 if job.row + 16 < stores.shape[0] + 10 else 9
            )
            self.atomic_add(above(stores, job.bottom), ones, offsets=[job.row, job.column])


@pytest.mark.parametrize("m", [9, 16, 17, 23, 31, 33, 40, 48, 57])
def test_the_last_tile_moves_up_if_it_overhangs_too_far_and_each_row_is_stored_once(m):
    with wl.simulate(sms=2):
        Bottoms()(stores := torch.zeros(m, 4, dtype=torch.int32))
    assert stores.eq(1).all()


def cube(x):
    return x * x * x


class Finish(wl.Script):
    def __init__(self, activation):
        self.activation = activation

    def __call__(self, bias: wl.GlobalTensor, out: wl.GlobalTensor):
        self.attrs.blocks, self.attrs.warps = 1, 1
        total = self.register_tensor(dtype=wl.float32, shape=[2, 4], init=-2)
        self.store_global(out, Epilogue(out.dtype, bias, self.activation)(total, 0), offsets=[0, 0])


@on_both
def test_an_activation_is_a_name_or_a_function(machine):
    for activation, expected in ("relu", [0, 0, 0, 1]), (cube, [-8, -1, 0, 1]):
        assert machine.result(Finish(activation), torch.arange(4.0), shape=(2, 4))[1].tolist() == expected


def test_an_unknown_activation_is_refused():
    with wl.simulate(), pytest.raises(wl.CompileError, match=r"must be a function or one of relu, .* not 'swish'"):
        Finish("swish")(torch.ones(4), torch.ones(2, 4))


class Backwards(Persistent):
    def job(self, number):
        return Persistent.job(self, self.count - 1 - number)


@pytest.mark.parametrize(("target", "kind"), [("sm_90a", "dense"), ("sm_90a", "int4"), ("sm_100a", "dense")])
def test_a_new_schedule_and_a_new_activation_touch_no_main_loop(target, kind, monkeypatch):
    monkeypatch.setitem(epilogue.ACTIVATIONS, "cube", cube)
    generator = torch.Generator().manual_seed(0)
    x, w = (torch.randint(0, 2, (rows, 128), generator=generator).half() for rows in (40, 264))
    weight = w if kind == "dense" else wl.quantize(w * 15, "int4")
    with wl.simulate(target, sms=2):
        plans = Plans.of_linear(x, weight, torch.empty(40, 264), activation="cube")
        loop, tiling, _ = next(plan for plan in plans.ranked if plan.schedule is Persistent and plan.tiling.n <= 128)
        out = plans.run(Plan(loop, tiling, Backwards))
    sums = x.float() @ (w if kind == "dense" else weight.dequantize()).float().T
    assert torch.equal(out, sums * sums * sums)
