"""Launches through the HIP runtime that a ROCm build of torch has loaded."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path

import torch

from warploom.errors import LaunchError, ToolchainError
from warploom.ir.launch import Launch
from warploom.runtime.parameters import Parameters

STREAM_CAPTURE_MODE_RELAXED = 2
STREAM_NON_BLOCKING = 1

_loading = threading.Lock()


def pack(image: bytes, name: str, first: Launch, device: int) -> Callable[[Launch, Sequence[int]], None]:
    """A function that launches the kernel on the tensors at some addresses, for one thread to use."""
    with _loading:
        function = _load(image, name, device)
    runtime, current_stream = _runtime(), torch._C._cuda_getCurrentRawStream
    parameters, stream, current = Parameters(first), c_void_p(), c_int()
    rest = (first.threads, 1, 1, first.shared_bytes, stream, parameters.array, None)

    def run(launch: Launch, addresses: Sequence[int]) -> None:
        if 0 in launch.grid:
            return
        parameters.scalars.raw = launch.scalars
        parameters.point_at(*addresses)
        stream.value = current_stream(device)
        runtime.hipGetDevice(byref(current))
        if current.value == device:
            status = runtime.hipModuleLaunchKernel(function, *launch.grid, *rest)
        else:
            with _on(device):
                status = runtime.hipModuleLaunchKernel(function, *launch.grid, *rest)
        if status:
            _check(status, f"launch {name} on cuda:{device} as {launch}")

    return run


def capture_of(stream: int, device: int) -> int:
    """The number of the graph capture that the stream is in, or 0."""
    capturing, number = c_int(), c_uint64()
    status = _runtime().hipStreamGetCaptureInfo(c_void_p(stream), byref(capturing), byref(number))
    _check(status, "say whether a stream is being captured")
    return capturing.value and number.value + 1


def zeros(nbytes: int, device: int) -> int:
    """The address of new memory. It is cleared by the time of return, even during a capture."""
    runtime, address, stream = _runtime(), c_uint64(), c_void_p()
    with _on(device), _relaxed_capture():
        _check(runtime.hipMalloc(byref(address), c_size_t(nbytes)), f"allocate a workspace of {nbytes} bytes")
        _check(runtime.hipStreamCreateWithFlags(byref(stream), STREAM_NON_BLOCKING), "create a stream")
        _check(runtime.hipMemsetAsync(address, 0, c_size_t(nbytes), stream), "clear a workspace")
        _check(runtime.hipStreamSynchronize(stream), "clear a workspace")
        _check(runtime.hipStreamDestroy(stream), "destroy a stream")
    return address.value


@functools.cache  # which also keeps the image alive, as the runtime may read it later
def _load(image: bytes, name: str, device: int) -> c_void_p:
    runtime, module, function = _runtime(), c_void_p(), c_void_p()
    with _relaxed_capture(), _on(device):
        _check(runtime.hipModuleLoadData(byref(module), image), f"load {name} on cuda:{device}")
        _check(runtime.hipModuleGetFunction(byref(function), module, name.encode()), f"find {name} in its binary")
    return function


@contextlib.contextmanager
def _relaxed_capture() -> Iterator[None]:
    """Lets this thread allocate, as loading code does, without spoiling a graph capture that is under way."""
    mode = c_int(STREAM_CAPTURE_MODE_RELAXED)
    _check(_runtime().hipThreadExchangeStreamCaptureMode(byref(mode)), "relax the capture mode")
    try:
        yield
    finally:
        _runtime().hipThreadExchangeStreamCaptureMode(byref(mode))


@contextlib.contextmanager
def _on(device: int) -> Iterator[None]:
    previous = c_int()
    _check(_runtime().hipGetDevice(byref(previous)), "find the current device")
    _check(_runtime().hipSetDevice(device), f"switch to cuda:{device}")
    try:
        yield
    finally:
        _runtime().hipSetDevice(previous)


@functools.cache
def _runtime() -> ctypes.CDLL:
    """The very copy that torch uses: a second one would know none of its streams or memory.

    Its file may be named as libamdhip64.so, libamdhip64-1a2b3c4d.so.6 or libamdhip64.so.7.1.25445-7484b05b13 is.
    """
    mapped = re.search(r"/.*libamdhip64[^/\n]*\.so(\.[-.\w]+)?$", Path("/proc/self/maps").read_text(), re.MULTILINE)
    if mapped is None:
        raise ToolchainError("the HIP runtime is not loaded: running on an AMD GPU needs a ROCm build of torch")
    runtime = ctypes.CDLL(mapped[0])
    runtime.hipGetErrorString.restype = ctypes.c_char_p
    return runtime


def _check(status: int, attempt: str) -> None:
    if status:
        raise LaunchError(f"HIP could not {attempt}: {_runtime().hipGetErrorString(status).decode()} (error {status})")
