"""Calling a Script: its arguments, what it is specialised on, and the disk cache as several processes see it."""

import multiprocessing
import runpy

import numpy as np
import pytest
import torch
from machines import Probe

import warploom as wl
from warploom import float32, int32
from warploom.codegen import toolchain
from warploom.runtime import cache


class Scale(Probe):
    def __call__(self, n: int32, x_ptr: ~float32, out: ~float32, factor: float = 2.0, negate: bool = False):
        self.begin(blocks=n)
        self.write(out, self.read(x_ptr, 4) * (-self.cast(factor, float32) if negate else factor), self.blockIdx.x)


def test_constants_and_alignment_compile_again_and_scalars_do_not():
    kernel, x, out = Scale(), torch.ones(5), torch.zeros(2, 4)
    with wl.simulate() as simulation:
        kernel(1, x, out)
        kernel(np.int64(2), out=out, x_ptr=x, factor=2)
        kernel(1, x[1:], out)
        kernel(1, x, out, 3.0, negate=True)
    assert [simulation.launched.index(built) for built in simulation.launched] == [0, 0, 2, 3]
    assert out[:, 0].tolist() == [-3, 2]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x_ptr": torch.ones(4).half()}, TypeError, "`x_ptr` must be a tensor of float32, not of torch.float16"),
        ({"x_ptr": [1.0]}, TypeError, "`x_ptr` must be a tensor, not list"),
        ({"x_ptr": torch.ones(4, device="meta")}, ValueError, "`out` is on cpu, but `x_ptr` is on meta"),
        ({"n": 1.0}, TypeError, "`n` must be int, not float"),
        ({"n": 1 << 31}, ValueError, "`n` is 2147483648, which does not fit int32"),
        ({"n": -1}, ValueError, "-1 blocks along x: it must be from 0 to"),
        ({"negate": "no"}, TypeError, "`negate` must be bool, not str"),
        ({"colour": 1}, TypeError, "unexpected keyword argument 'colour'"),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_written(changes, error, message):
    out = torch.zeros(4)
    with wl.simulate(), pytest.raises(error, match=message) as caught:
        Scale()(**{"n": 1, "x_ptr": torch.ones(4), "out": out} | changes)
    assert isinstance(caught.value, wl.Error) and not out.any()


def test_a_cpu_tensor_outside_the_simulator_names_both_ways_out():
    with pytest.raises(ValueError, match=r"move them to a GPU, or .*wl.simulate"):
        Scale()(1, torch.ones(4), torch.zeros(4))


def test_an_empty_grid_does_nothing(machine):
    assert not machine.result(Scale(), 0, torch.ones(4), shape=4, dtype=torch.float32).any()


MODULE = """
import warploom as wl

VALUE = {constant}

def adjusted(x):
    return x + {offset}

class Store(wl.Script):
    def __call__(self, out: ~wl.int32):
        self.attrs.blocks, self.attrs.warps = 1, 1
        self.store_global(self.global_view(out, shape=[1]), adjusted(self.arange(1) + VALUE), offsets=[0])
"""


def in_new_processes(count, file):
    """What each stored, whether it compiled, and its binary. Fresh interpreters would take seconds to import torch."""
    context = multiprocessing.get_context("fork")
    start, results = context.Barrier(count), context.SimpleQueue()

    def work():
        builds, build = [], toolchain.build
        toolchain.build = lambda *source: builds.append(source) or build(*source)
        kernel, out = runpy.run_path(str(file))["Store"](), torch.zeros(1, dtype=torch.int32)
        start.wait()
        with wl.simulate("sm_80") as simulation:
            kernel(out)
        binary = simulation.launched[0].binary
        results.put((out.item(), bool(builds), hash(binary)))

    processes = [context.Process(target=work) for _ in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * count
    return [results.get() for _ in processes]


@pytest.fixture
def module(tmp_path, monkeypatch):
    monkeypatch.setenv("WARPLOOM_CACHE_DIR", str(tmp_path / "cache"))

    def write(constant, offset):
        (tmp_path / "store.py").write_text(MODULE.format(constant=constant, offset=offset))
        return tmp_path / "store.py"

    return write


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_an_edited_constant_or_function_is_compiled_again_and_nothing_else_is(module):
    edits = [(123, 0), (123, 0), (1234, 0), (1234, 1), (1234, 1)]
    values, compiled, binaries = zip(*(in_new_processes(1, module(*edit))[0] for edit in edits))
    assert values == (123, 123, 1234, 1235, 1235) and compiled == (True, False, True, True, False)
    assert [binaries.index(binary) for binary in binaries] == [0, 0, 2, 3, 3]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_eight_processes_agree_on_an_empty_cache_and_on_a_damaged_one(module):
    file = module(123, 0)
    first = in_new_processes(8, file)
    (entry,) = cache.kernels()
    image = entry.folder / "kernel.cubin"
    image.write_bytes(image.read_bytes()[: image.stat().st_size // 2])
    (entry.folder / "kernel.cu").write_bytes(b"")
    second = in_new_processes(8, file)
    assert {(value, binary) for value, _, binary in first + second} == {(123, hash(image.read_bytes()))}
    assert any(compiled for _, compiled, _ in second)


@pytest.mark.gpu
def test_a_gpu_tensor_beside_a_cpu_tensor_is_refused():
    with pytest.raises(ValueError, match="`out` is on cpu, but `x_ptr` is on cuda:0"):
        Scale()(1, torch.ones(4, device="cuda:0"), torch.zeros(4))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_kernel_runs_on_its_tensors_device_and_keeps_the_current_one():
    out = torch.zeros(4, device="cuda:1")
    with torch.cuda.device(0):
        Scale()(1, torch.ones(4, device="cuda:1"), out)
        assert torch.cuda.current_device() == 0
    assert out.tolist() == [2] * 4


def test_the_host_computes_a_value_for_the_grid_and_the_threads(machine):
    def kernel(self, n: int32, each: int32, out: ~int32):
        parts = self.before_launch(wl.cdiv(n, each))
        self.begin(blocks=self.before_launch(parts + 1))
        self.write(out, self.arange(1) + parts, self.blockIdx.x)

    assert machine.result(kernel, 7, 3, shape=5).tolist() == [3, 3, 3, 3, 0]


def test_a_value_that_the_host_computes_must_fit_its_type():
    class Square(Probe):
        def __call__(self, n: int32):
            self.begin(blocks=min(self.before_launch(n * n), 1))

    with wl.simulate(), pytest.raises(ValueError, match="is 4294967296, which does not fit int32"):
        Square()(1 << 16)
