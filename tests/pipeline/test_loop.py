"""The pipelined loop, in each of its three forms."""

import pytest
import torch
from hazards import ramp
from machines import script

import warploom as wl
from warploom import float16, float32, int32
from warploom.pipeline import Load, PageTable, pipelined
from warploom.targets import MAIN_TARGETS


class SumOfTiles(wl.Script):
    """Sums `steps` tiles of [16, 32], `laps` times over."""

    def __init__(self, stages, transposed=False, row_stride=32, woven=False):
        self.stages, self.transposed, self.row_stride, self.woven = stages, transposed, row_stride, woven

    def __call__(self, laps: int32, steps: int32, x_ptr: ~float32, out_ptr: ~float32):
        self.attrs.blocks, self.attrs.warps = 1, 2
        strides = [16 * self.row_stride, *([1, 16] if self.transposed else [self.row_stride, 1])]
        x = self.global_view(x_ptr, shape=[8, 16, 32], strides=strides)
        total = self.register_tensor(dtype=float32, shape=[16, 32], init=0)
        for _ in range(laps):
            load = Load(x, [16, 32], lambda step: [step, 0, 0])
            for (tile,) in pipelined(steps, load, stages=self.stages, woven=self.woven):
                total += self.load_shared(tile)
        self.store_global(self.global_view(out_ptr, shape=[16, 32]), total, offsets=[0, 0])


@pytest.mark.parametrize(("target", "woven"), [("sm_80", False), ("sm_80", True), ("sm_90a", False), ("gfx942", False)])
@pytest.mark.parametrize("stages", [1, 2, 3])
def test_every_step_sees_its_own_tile_on_every_lap(target, woven, stages):
    x, out, kernel = torch.randint(99, (8, 16, 32)).float(), torch.empty(16, 32), SumOfTiles(stages, woven=woven)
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
        ("sm_90a", 33, False, True),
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


def test_the_steps_can_be_enumerated(machine):
    def kernel(self, steps: int32, x: wl.GlobalTensor, out: wl.GlobalTensor):
        self.begin()
        for first in range(0, 8, 4):
            load = Load(x, [16, 32], lambda step: [step, 0, 0])
            for step, (tile,) in enumerate(pipelined(steps, load, stages=2), first):
                self.store_global(out, self.load_shared(tile), offsets=[step, 0, 0])

    x = ramp(4, 16, 32)
    out = machine.result(kernel, 3, x, shape=[2 * 4, 16, 32], dtype=x.dtype).view(2, 4, 16, 32)
    assert (out[:, :3] == x[:3]).all() and not out[:, 3].any()


def test_the_view_may_come_from_the_block_and_from_device_memory(machine):
    def kernel(self, ends: wl.GlobalTensor, x_ptr: ~float32, out_ptr: ~float32):
        self.begin(blocks=3)
        first, end = ends[self.blockIdx.x - 1].item(), ends[self.blockIdx.x].item()
        x = self.global_view(x_ptr + first * 32, shape=[end - first, 32])
        total = self.register_tensor(dtype=float32, shape=[16, 32], init=0)
        for (tile,) in pipelined(wl.cdiv(end - first, 16), Load(x, [16, 32], lambda step: [step * 16, 0])):
            total += self.load_shared(tile)
        self.write(out_ptr, self.sum(total, dim=0), self.blockIdx.x)

    ends, x = torch.tensor([37, 37, 45], dtype=torch.int32), ramp(60, 32)
    expected = torch.stack([x[:37].sum(0), x[:0].sum(0), x[37:45].sum(0)])
    assert torch.equal(machine.result(kernel, ends, x, shape=[3, 32], dtype=x.dtype), expected)
    source = script(kernel).compile(ends, x, x, target=machine.target).source
    assert ("cp.async.bulk" in source) == machine.target.has("tma")


@pytest.mark.parametrize("each_step", [False, True])
def test_a_load_may_choose_its_rows(machine, each_step):
    def kernel(self, rows: wl.GlobalTensor, x: wl.GlobalTensor, w: wl.GlobalTensor, out: wl.GlobalTensor):
        self.begin(warps=4)

        def chosen(step):
            return self.load_global(rows, offsets=[step, 0], shape=[64])

        a = Load(x, [64, 32], lambda step: [0, step * 32], rows=chosen if each_step else chosen(0))
        total = self.accumulator([64, 32])
        for a_tile, b_tile in pipelined(5, a, Load(w.transpose(), [32, 32], lambda step: [step * 32, 0]), stages=3):
            self.gemm(a_tile, b_tile, total)
        self.store_global(out, total.read(), offsets=[0, 0])

    torch.manual_seed(0)
    rows, x, w = torch.randint(-2, 42, (5, 64)), *(torch.randint(-3, 4, (n, 160)).half() for n in (40, 32))
    padded = torch.nn.functional.pad(x, [0, 0, 0, 4]).float()
    gathered = torch.cat([padded[rows[step * each_step], 32 * step : 32 * step + 32] for step in range(5)], dim=1)
    assert torch.equal(machine.result(kernel, rows, x, w, shape=[64, 32], dtype=torch.float32), gathered @ w.float().T)


@pytest.mark.parametrize("heads_first", [False, True])
def test_a_page_table_makes_one_sequence_of_scattered_pages(machine, heads_first):
    def kernel(self, length: int32, table: wl.GlobalTensor, cache: wl.GlobalTensor, out: wl.GlobalTensor):
        self.begin()
        if heads_first:
            load = Load(cache, [32, 64], lambda step: [1, step * 32, 0], rows=PageTable(table[1], length))
        else:
            load = Load(cache, [32, 64], lambda step: [step * 32, 1, 0], dims=[0, 2], rows=PageTable(table[1], length))
        for step, (tile,) in enumerate(pipelined(3, load, stages=2)):
            self.store_global(out, self.load_shared(tile), offsets=[step * 32, 0])

    cache, pages = ramp(7, 12, 2, 64, dtype=torch.float16) + 1, [4, 0, -1, 6, 7, 2]
    table = torch.tensor([[0] * 6, pages], dtype=torch.int32)
    sequence = torch.cat([cache[page, :, 1] if 0 <= page < 7 else cache[0, :, 1] * 0 for page in [*pages, -1, -1]])
    given = cache.transpose(1, 2).contiguous() if heads_first else cache
    for length in 67, 90:
        out = machine.result(kernel, length, table, given, shape=[96, 64], dtype=cache.dtype)
        assert torch.equal(out, sequence * (torch.arange(96) < length)[:, None])
    assert not script(kernel).compile(1, table, given, out, target=machine.target).kernel.conversions


@pytest.mark.parametrize("target", MAIN_TARGETS)
def test_stages_leave_room_for_the_compilers_scratch(target):
    def kernel(self, x_ptr: ~float16, out_ptr: ~float16):
        self.begin(warps=4)
        x = self.global_view(x_ptr, shape=[3, 128, 128])
        total = self.register_tensor(dtype=float16, shape=[128, 128], init=0)
        for (tile,) in pipelined(3, Load(x, [128, 128], lambda step: [step, 0, 0]), stages=16):
            values = self.load_shared(tile)
            total += values + values.transpose()
        self.write(out_ptr, total)

    x, out = ramp(3, 128, 128, dtype=torch.float16), torch.zeros(128, 128, dtype=torch.float16)
    with wl.simulate(target) as simulation:
        script(kernel)(x, out)
    built = simulation.launched[0]
    assert torch.equal(out, (x + x.mT).sum(0))
    assert built.kernel.conversions and 0 <= built.target.shared_bytes - built.shared_bytes < out.nbytes


def test_a_load_may_convert_its_values(machine):
    def body(self, x_ptr: ~wl.int8, out_ptr: ~wl.float32):
        self.begin()
        x = self.global_view(x_ptr, shape=[48, 64])
        total = self.register_tensor(dtype=wl.float32, shape=[16, 64], init=0)
        for (tile,) in pipelined(
            3, Load(x, [16, 64], lambda step: [16 * step, 0], convert=lambda codes: codes.to(wl.float32) / 2)
        ):
            total = total + self.load_shared(tile)
        self.write(out_ptr, total)

    x = torch.arange(48 * 64).to(torch.int8).view(3, 16, 64)
    assert torch.equal(machine.result(body, x, shape=(16, 64), dtype=torch.float32), x.sum(0) / 2)
