"""`@autotune`: the space of candidates, and choosing among them. Without a GPU the simulator runs the trials."""

import contextlib
import threading
from types import SimpleNamespace

import pytest
import torch
from machines import Probe

import warploom as wl
from warploom import float32, int32
from warploom.codegen import toolchain
from warploom.runtime import built, candidate, script, tuner
from warploom.runtime.tuner import bucket
from warploom.targets import TARGETS


@wl.autotune("block", [64, 256, 128])
class Increment(Probe):
    def __init__(self, block, step=1):
        self.block, self.step = block, step

    def __call__(self, n: int32, x_ptr: ~float32, sum_ptr: ~float32):
        self.begin(blocks=wl.cdiv(n, self.block))
        x, at = self.global_view(x_ptr, shape=[n]), [self.blockIdx.x * self.block]
        tile = self.load_global(x, offsets=at, shape=[self.block])
        self.store_global(x, tile + self.step, offsets=at)
        self.atomic_add(self.global_view(sum_ptr, shape=[1]), self.sum(tile, keepdim=True), offsets=[0])


@wl.autotune("block", [1 << 20, 3, 96, 64])
class Fussy(Increment):
    def __init__(self, block):
        assert block % 2 == 0, "an odd block"
        super().__init__(block)

    def __call__(self, n: int32, x_ptr: ~float32, sum_ptr: ~float32):
        self.assume(n % self.block == 0)
        super().__call__(n, x_ptr, sum_ptr)


def space(kernel):
    return [each.choices for each in kernel._tuner.candidates]


@wl.autotune("warps", [4, 8])
@wl.autotune("rows,  columns", [[16, 64], [16, 32], (32, 32)])
class Tiled(Probe):
    def __init__(self, name, rows, columns, warps):
        self.name = name


def test_names_vary_together_and_decorators_multiply():
    tiles = [{"rows": rows, "columns": columns} for rows, columns in [(16, 64), (16, 32), (32, 32)]]
    assert space(Tiled("a")) == [{"warps": warps, **tile} for warps in (4, 8) for tile in tiles]
    assert isinstance(Tiled("a"), Tiled)


def test_a_keyword_or_debug_schedule_pins_a_parameter():
    class Pinned(Tiled):
        debug_schedule = {"rows": 8, "columns": 8, "warps": 1}

    assert space(Tiled("a", rows=16, warps=2)) == [{"columns": 64}, {"columns": 32}]
    assert space(Pinned("b")) == [{}] and Pinned("b").name == "b"


def test_a_subclass_leaves_its_parents_space_alone():
    assert [len(space(kernel)) for kernel in (Fussy(), Increment())] == [4, 3]


def test_a_bad_space_is_refused_where_it_is_declared():
    with pytest.raises(ValueError, match="candidates of 2 values each"):
        wl.autotune("a, b", [1, 2])
    with pytest.raises(ValueError, match=r"`depth` is tuned, but is not a parameter of Tiled.__init__"):
        wl.autotune("depth", [1])(Tiled)
    with pytest.raises(TypeError, match="pin a tuned parameter by keyword"):
        Tiled("a", 16)


def test_sizes_share_a_winner_with_the_next_of_the_series():
    assert sorted({bucket(n) for n in range(1, 50)}) == [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64]
    assert all(bucket(n) >= n for n in range(1000))


def test_the_simulator_takes_the_first_candidate_that_compiles():
    x, total = torch.full([96], 5.0), torch.zeros(1)
    with wl.simulate():
        Fussy()(96, x, total)
    assert (x == 6).all() and total == 5 * 96


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request, monkeypatch, tmp_path):
    """Lists the kernels timed. In the simulated form, CPU tensors pass for a GPU's, and the fewest blocks win."""
    monkeypatch.setenv("WARPLOOM_CACHE_DIR", str(tmp_path))
    timed, grids, seconds, real = [], [], tuner._seconds, request.param == "real"

    def simulate(kernel, arguments, device):
        candidate.run_simulated(kernel, arguments)
        return tuner.plan_launch(kernel.kernel, arguments.scalars)[0].grid[0]

    if not real:
        monkeypatch.setattr(script, "common_device", lambda tensors: torch.device("cuda", 0))
        monkeypatch.setattr(script, "target_of", lambda device: TARGETS["sm_80"])
        monkeypatch.setattr(script, "run", simulate)
        monkeypatch.setattr(torch.cuda, "get_device_name", str)
        monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", bool)
        monkeypatch.setattr(tuner, "run", lambda *call: grids.append(simulate(*call)))

    def measure(trial, sets):
        timed.append(trial)
        return seconds(trial, sets) if real else trial(sets[0]) or grids[-1]

    monkeypatch.setattr(tuner, "_seconds", measure)

    def call(kernel, n=256):
        x, total = torch.full([n], 5.0).to("cuda" if real else "cpu"), torch.zeros(1).to("cuda" if real else "cpu")
        before = len(timed)
        kernel(n, x, total)
        return SimpleNamespace(x=x.unique().tolist(), total=total.item(), trials=len(timed) - before)

    return call


only_simulated = pytest.mark.parametrize("gpu", ["simulated"], indirect=True)


def test_trials_leave_no_trace_in_the_callers_tensors(gpu):
    assert vars(gpu(Increment())) == {"x": [6], "total": 5 * 256, "trials": 3}


def test_winners_are_remembered_by_size_and_by_instance(gpu):
    kernel = Increment()
    assert [gpu(kernel, n).trials for n in (256, 256, 200, 257)] == [3, 0, 0, 3]
    assert [gpu(Increment(step=step)).trials for step in (1, 2, 1, 2)] == [0, 3, 0, 0]


@only_simulated
def test_the_fastest_wins_and_is_the_one_recalled(gpu):
    for kernel in Increment(), Increment():
        gpu(kernel)
        (winner,) = kernel._tuner.winners.values()
        assert winner in kernel._tuner.candidates[1].kernels.values()


def test_dropped_candidates_are_reported_with_their_reasons(gpu):
    with pytest.warns(UserWarning, match="3 of 4 candidates are dropped") as caught:
        assert vars(gpu(Fussy())) == {"x": [6], "total": 5 * 256, "trials": 1}
    (warning,) = caught
    reasons = [
        "{'block': 1048576}: a float32[1048576] register tile",
        "{'block': 3}: `__init__` refuses this candidate",
    ]
    assert [
        text for text in [*reasons, "{'block': 96}: `n` is 256, which breaks"] if text not in str(warning.message)
    ] == []
    assert warning.filename == __file__


def test_without_a_usable_candidate_the_call_fails(gpu):
    with pytest.raises(wl.CompileError, match=r"(?s)every candidate is dropped.*which breaks what Fussy assumes"):
        gpu(Fussy(), 100)


@only_simulated
def test_candidates_compile_at_the_same_time_behind_a_progress_bar(gpu, monkeypatch, capsys):
    together, build = threading.Barrier(3, timeout=30), toolchain.build
    monkeypatch.setattr(toolchain, "build", lambda *source: (together.wait(), build(*source))[1])
    monkeypatch.setattr(built.os, "cpu_count", lambda: 3)
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert gpu(Increment()).trials == 3
    shown = capsys.readouterr().err
    assert "Compiling" in shown and "Timing" in shown


@only_simulated
def test_nothing_is_timed_during_a_capture(gpu, monkeypatch):
    kernel = Increment()
    with monkeypatch.context() as capture:
        capture.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        assert vars(gpu(kernel)) == {"x": [6], "total": 5 * 256, "trials": 0}
    assert gpu(kernel).trials == 3


@pytest.mark.gpu
@pytest.mark.parametrize("warm", [True, False])
def test_a_graph_replays_a_tuned_kernel_with_new_input(warm, monkeypatch, tmp_path):
    monkeypatch.setenv("WARPLOOM_CACHE_DIR", str(tmp_path))
    kernel, graph, (x, total) = Increment(step=3), torch.cuda.CUDAGraph(), torch.zeros(2, 256, device="cuda")
    if warm:
        kernel(256, x, total)
    with torch.cuda.graph(graph):
        kernel(256, x, total)
    x.fill_(7)
    graph.replay()
    assert x.unique().tolist() == [10] and total[0] == 7 * 256


def test_clones_keep_strides_alignment_and_overlap():
    whole = torch.arange(24.0).reshape(4, 6)
    copies = dict(zip(["whole", "part"], tuner.clones([whole, whole[1:, 1::2]])))
    copies["part"].zero_()
    assert copies["part"].stride() == (6, 2) and copies["part"].data_ptr() % 16 == whole[1:, 1:].data_ptr() % 16
    assert copies["whole"].count_nonzero() == 23 - 9 and whole.count_nonzero() == 23
