"""The launchers against mock drivers, and against the real one where there is a GPU."""

import _ctypes
import ctypes
import functools
import json
import shutil
import struct
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from cuda.pathfinder import find_nvidia_header_directory
from handwritten import source

import warploom as wl
from warploom.codegen import toolchain
from warploom.errors import ArgumentError, LaunchError, ToolchainError
from warploom.ir.launch import Launch, TensorMap
from warploom.runtime import cuda, driver, hip, workspace
from warploom.targets import TARGETS

BINARY = toolchain.Binary(b"\x7fELF\0rest", registers=8, spill_bytes=0)
MAP = TensorMap(1, offset=256, element_bytes=2, shape=(72, 5, 3), strides=(160, 1 << 33), box=(64, 8, 1), swizzle=128)
SCALARS = struct.pack("<qq", -7, -1 << 40)
A, B, STREAM = 0x7F00_0000_1000, 0x7F00_0000_2000, 0x5500_0000_0000

only_cuda = pytest.mark.parametrize("mock", ["cuda"], indirect=True)


class Mock:
    def __init__(self, library, maps):
        self.library, self.streams = library, {0: STREAM, 1: STREAM + 1}
        self.launch = Launch((70000, 3, 2), 384, (1, 1, 1), 60000, False, SCALARS, 2, maps)
        library.mock_log.restype = ctypes.c_char_p
        library.mock_set_device(0)

    def bind(self, device=0, **changes):
        launch = self.launch._replace(**changes)
        launcher = driver.Launcher(BINARY, "kernel", launch, device)
        return lambda addresses, **later: launcher.run(launch._replace(**later) if later else launch, addresses)

    def calls(self, name, *fields):
        calls = [call for call in map(json.loads, self.library.mock_log().splitlines()) if call["call"] == name]
        return [tuple(call[field] for field in fields) for call in calls]

    def set(self, variable, value):
        ctypes.c_int.in_dll(self.library, f"mock_{variable}").value = value


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mocks")
    for vendor in "cuda", "hip":
        mock = Path(__file__).with_name(f"mock_{vendor}.c")
        include = find_nvidia_header_directory("cudart")
        subprocess.run(["cc", "-shared", "-fPIC", "-I", include, mock, "-o", folder / vendor], check=True)
    return folder


@pytest.fixture(params=["cuda", "hip"])
def mock(request, libraries, tmp_path, monkeypatch):
    """A fresh copy of a mock driver, in place of the real one."""
    library = ctypes.CDLL(shutil.copy(libraries / request.param, tmp_path))
    if request.param == "cuda":
        mock = Mock(library, (MAP,))
        monkeypatch.setattr(cuda, "_driver", lambda: library)
        monkeypatch.setattr(cuda, "_functions", {})
        monkeypatch.setattr(cuda, "_primary_context", functools.cache(cuda._primary_context.__wrapped__))
    else:
        mock = Mock(library, ())
        library.hipGetErrorString.restype = ctypes.c_char_p
        monkeypatch.setattr(hip, "_runtime", lambda: library)
        monkeypatch.setattr(hip, "_load", functools.cache(hip._load.__wrapped__))
    monkeypatch.setattr(torch.version, "hip", "7.0" if request.param == "hip" else None)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", mock.streams.get, raising=False)
    return mock


def test_a_launch_carries_its_sizes_and_arguments(mock):
    run = mock.bind()
    run([A, B])
    run([B, A], grid=(5, 1, 1), scalars=struct.pack("<qq", 1, 2))
    run([B, A])
    assert mock.calls("launch", "grid", "block", "shared", "arguments") == [
        ([70000, 3, 2], [384, 1, 1], 60000, [-7, -1 << 40, A, B]),
        ([5, 1, 1], [384, 1, 1], 60000, [1, 2, B, A]),
        ([70000, 3, 2], [384, 1, 1], 60000, [-7, -1 << 40, B, A]),
    ]


def test_each_launch_goes_to_the_stream_that_is_current_then(mock):
    run = mock.bind()
    for stream in STREAM, 0, STREAM + 64:
        mock.streams[0] = stream
        run([A, B])
    assert mock.calls("launch", "stream") == [(STREAM,), (0,), (STREAM + 64,)]


def test_another_device_is_used_and_the_current_one_kept(mock):
    mock.bind(device=1)([A, B])
    assert mock.calls("launch", "device", "stream") == [(1, STREAM + 1)]
    assert mock.library.mock_device() == 0


def test_a_module_is_loaded_once_on_each_device(mock):
    for device in 0, 1, 0, 1:
        mock.bind(device, threads=64 << device)([A, B])
    assert mock.calls("load", "device") == [(0,), (1,)]


def test_a_smaller_launch_does_not_take_shared_memory_from_a_larger(mock):
    runs = [mock.bind(shared_bytes=size) for size in (50000, 60000, 0)]
    for run in runs:
        run([A, B])
    assert mock.calls("launch", "shared") == [(50000,), (60000,), (0,)]


def test_a_first_load_is_allowed_during_capture(mock):
    mock.set("capturing", 1)
    mock.bind()([A, B])
    assert len(mock.calls("launch")) == 1
    assert mock.library.mock_capture_mode() == 0


def test_each_stream_and_each_capture_has_zeros_of_its_own_that_are_cleared_once(mock, monkeypatch):
    monkeypatch.setattr(workspace, "_zeros", {})
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: 1, raising=False)
    counters = SimpleNamespace(clean=True, reused=True)
    small, large = (workspace.finder([counters] * 2, [size, 4], torch.device("cuda", 0)) for size in (8, 5000))

    def addresses(find, stream, capture):
        mock.streams[0] = stream
        mock.set("capturing", capture)
        return find()[0]

    places = [(0, 0), (STREAM, 0), (STREAM + 64, 0), (STREAM, 1), (STREAM + 64, 1), (STREAM, 2)]
    found = [addresses(small, *place) for place in places]
    assert found == [addresses(small, *place) for place in places]
    assert found == [[start, start + 256] for start, _ in mock.calls("clear", "address", "size")]
    assert addresses(large, STREAM, 0)[1] + 4 <= sum(mock.calls("clear", "address", "size")[-1])
    assert mock.library.mock_capture_mode() == 0


def test_threads_with_no_context_keep_their_arguments_apart(mock):
    run, together = mock.bind(device=1), threading.Barrier(4)

    def work(thread):
        together.wait()
        for step in range(200):
            run([thread, A + 4096 * thread + 16 * step])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    expected = [([-7, -1 << 40, thread, A + 4096 * thread + 16 * step],) for thread in range(4) for step in range(200)]
    assert sorted(mock.calls("launch", "arguments")) == expected
    assert len(mock.calls("load")) == 1


def test_an_empty_grid_launches_nothing(mock):
    mock.bind(grid=(4, 0, 1))([A, B])
    assert mock.calls("launch") == []


def test_a_refusal_names_the_kernel_and_restores_the_device(mock):
    with pytest.raises(LaunchError, match="load kernel on cuda:1: the mock refuses"):
        driver.Launcher(replace(BINARY, image=b"junk"), "kernel", mock.launch, 1)
    with pytest.raises(LaunchError, match="find other"):
        driver.Launcher(BINARY, "other", mock.launch, 1)
    mock.set("launch_status", 701)
    with pytest.raises(LaunchError, match=r"launch kernel on cuda:1 .*384.*error 701"):
        mock.bind(device=1)([A, B])
    assert (mock.library.mock_device(), mock.library.mock_capture_mode()) == (0, 0)


@only_cuda
@pytest.mark.parametrize("cluster", [(1, 1, 1), (2, 3, 1), (4, 1, 2)])
@pytest.mark.parametrize("dependent", [False, True])
def test_launch_attributes(mock, cluster, dependent):
    run = mock.bind(cluster=cluster, dependent=dependent)
    run([A, B])
    run([A, B], dependent=not dependent)
    assert mock.calls("launch", "cluster", "dependent") == [(list(cluster), dependent), (list(cluster), not dependent)]


@only_cuda
@pytest.mark.parametrize(("element_bytes", "swizzle"), [(1, 0), (2, 32), (4, 64), (8, 128)])
def test_a_tensor_map_is_encoded_as_described(mock, element_bytes, swizzle):
    mock.bind(maps=(MAP._replace(element_bytes=element_bytes, swizzle=swizzle),))([A, B])
    assert mock.calls("encode", "element_bytes", "shape", "strides", "box", "swizzle") == [
        (element_bytes, [72, 5, 3], [160, 1 << 33], [64, 8, 1], swizzle)
    ]


@only_cuda
def test_a_tensor_map_is_repointed_only_when_its_tensor_moves(mock):
    run = mock.bind()
    for addresses in [A, B], [B, B], [B, A], [A, A]:
        run(addresses)
    assert mock.calls("launch", "map") == [(B + 256,), (B + 256,), (A + 256,), (A + 256,)]
    assert (len(mock.calls("encode")), len(mock.calls("replace"))) == (1, 1)


@only_cuda
def test_a_tensor_map_is_encoded_again_only_when_its_sizes_change(mock):
    run = mock.bind()
    for shape in MAP.shape, MAP.shape, (72, 9, 3), MAP.shape:
        run([A, B], maps=(MAP._replace(shape=shape),))
    assert mock.calls("encode", "shape") == [([72, 5, 3],), ([72, 9, 3],), ([72, 5, 3],)]


@only_cuda
def test_a_refused_address_is_never_launched(mock):
    run = mock.bind()
    run([A, B])
    for _ in range(2):
        with pytest.raises(LaunchError, match=f"{B + 2:#x}"):
            run([A, B + 2])
    run([A, A])
    assert mock.calls("launch", "map") == [(B + 256,), (A + 256,)]


@only_cuda
def test_only_a_small_tensor_has_the_faulty_bit_cleared(mock):
    for tensor_map in MAP, MAP._replace(strides=(160, 800)):
        mock.bind(maps=(tensor_map,))([A, B])
    assert mock.calls("launch", "bit85") == [(1,), (0,)]


@pytest.mark.skipif(torch.version.hip is not None, reason="the real runtime is loaded")
@pytest.mark.parametrize("name", ["64.so", "64.so.7.0.1", "64-1a2b3c4d.so.6", "64.so.7.1.25445-7484b05b13"])
def test_the_hip_runtime_is_the_copy_already_loaded(libraries, tmp_path, name):
    with pytest.raises(ToolchainError, match="ROCm build of torch"):
        hip._runtime.__wrapped__()
    loaded = ctypes.CDLL(shutil.copy(libraries / "hip", tmp_path / f"libamdhip{name}"))
    found = hip._runtime.__wrapped__()
    assert found._handle == loaded._handle and found.hipGetErrorString(1) == b"the mock refuses"
    for library in loaded, found:
        _ctypes.dlclose(library._handle)


def target_of(monkeypatch, **properties):
    gpu = SimpleNamespace(name="Card", multi_processor_count=114, **properties)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: gpu)
    monkeypatch.setattr(torch.version, "hip", "7.0" if "gcnArchName" in properties else None)
    return driver.device_target.__wrapped__(0)


def test_a_device_is_its_row_with_its_own_size(monkeypatch):
    assert target_of(monkeypatch, major=9, minor=0) == replace(TARGETS["sm_90a"], sms=114)
    assert target_of(monkeypatch, major=12, minor=0).name == "sm_120"
    assert target_of(monkeypatch, gcnArchName="gfx942:sramecc+:xnack-").name == "gfx942"
    with pytest.raises(ArgumentError, match=r"cuda:0 \(Card\) is sm_75, but the targets are sm_80"):
        target_of(monkeypatch, major=7, minor=5)


@pytest.mark.parametrize(("major", "minor", "name"), [(8, 8, "86"), (10, 7, "89"), (12, 5, "120"), (14, 0, "120")])
def test_an_unknown_newer_card_gets_ptx(monkeypatch, major, minor, name):
    with pytest.warns(UserWarning, match=f"is sm_{major}{minor}, which warploom does not know"):
        target = target_of(monkeypatch, major=major, minor=minor)
    binary = toolchain.build(source(target, "out[THREAD] += value;"), target)
    assert target.name == f"compute_{name}" and binary.image.endswith(b"\0") and binary.registers
    assert f".target sm_{name}\n" in toolchain.disassemble(binary, target)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [None, "int4", "fp8"])
def test_products_through_ptx_on_a_real_card(monkeypatch, kind):
    if torch.version.hip or torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs an NVIDIA card that can run Ada's PTX")
    x, w = (torch.randint(-2, 3, [rows, 384], device="cuda").half() for rows in (37, 264))
    weight = w if kind is None else wl.quantize(w, kind)
    expected = x.float() @ (w if kind is None else weight.dequantize()).float().T
    monkeypatch.setattr("warploom.runtime.arguments.device_target", lambda index: driver._through_ptx(8, 9))
    images, load = [], cuda.pack
    monkeypatch.setattr(cuda, "pack", lambda image, *rest: images.append(image) or load(image, *rest))
    torch.testing.assert_close(wl.linear(x, weight).float(), expected, rtol=2e-3, atol=2e-2)
    assert images and all(b".target sm_89" in image for image in images)


def bind_fill(value):
    """A kernel that no other test has loaded."""
    target = driver.device_target(0)
    binary = toolchain.build(source(target, f"out[THREAD] += value + {value};"), target)
    launch = Launch((1, 1, 1), 64, (1, 1, 1), 60000, False, bytes(8), 1)
    return functools.partial(driver.Launcher(binary, "fill", launch, 0).run, launch)


@pytest.mark.gpu
def test_a_real_launch_from_a_new_thread():
    out = torch.zeros(64, dtype=torch.int32, device="cuda:0")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: bind_fill(3)([out.data_ptr()])).result()
    assert out.tolist() == [3] * 64


@pytest.mark.gpu
def test_a_real_first_load_during_capture():
    out, graph = torch.zeros(64, dtype=torch.int32, device="cuda:0"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        bind_fill(5)([out.data_ptr()])
    assert out.tolist() == [0] * 64
    graph.replay()
    graph.replay()
    assert out.tolist() == [10] * 64
