"""Launches through the CUDA driver API.

A launch is the hot path of every eager call, so all that can be is packed beforehand. The driver's functions get no
`argtypes`, which would slow each call: anything wider than a C int is passed as a ctypes object.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any

import torch

from warploom.errors import LaunchError, ToolchainError
from warploom.ir.launch import Launch, TensorMap
from warploom.runtime.parameters import Parameters

# From cuda.h, under their names there less the prefix.
FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION = 4
LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION = 6
STREAM_CAPTURE_MODE_RELAXED = 2
STREAM_NON_BLOCKING = 1
TENSOR_MAP_DATA_TYPE = {1: 0, 2: 1, 4: 2, 8: 4}  # the unsigned integer of so many bytes
TENSOR_MAP_SWIZZLE = {0: 0, 32: 1, 64: 2, 128: 3}
TENSOR_MAP_INTERLEAVE_NONE = 0
TENSOR_MAP_L2_PROMOTION_L2_256B = 3
TENSOR_MAP_FLOAT_OOB_FILL_NONE = 0  # zeros


class _LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("pad", c_int), ("value", c_uint * 16))


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_LaunchAttribute)),
        ("attribute_count", c_uint),
    )


@dataclass
class _Function:
    handle: c_void_p
    shared_bytes: int = 0  # the most that it has been allowed


_functions: dict[tuple[bytes, str, int], _Function] = {}
_loading = threading.Lock()


def pack(image: bytes, name: str, first: Launch, device: int) -> Callable[[Launch, Sequence[int]], None]:
    """A function that launches the kernel on the tensors at some addresses, for one thread to use."""
    function = _load(image, name, first, device)
    driver, context, current_stream = _driver(), _primary_context(device).value, torch._C._cuda_getCurrentRawStream
    get_context, launch_kernel = driver.cuCtxGetCurrent, driver.cuLaunchKernelEx
    config, parameters, current = _config(first), Parameters(first), c_void_p()
    config_ref, current_ref, point_at, array = byref(config), byref(current), parameters.point_at, parameters.array
    tensor_maps = [_EncodedMap(*entry) for entry in zip(parameters.maps, first.maps, strict=True)]
    attributes, packed = config.attribute_count, None

    def run(launch: Launch, addresses: Sequence[int]) -> None:
        nonlocal packed
        if launch is not packed:
            if 0 in launch.grid:
                return
            packed, config.grid, parameters.scalars.raw = launch, launch.grid, launch.scalars
            config.attribute_count = attributes + launch.dependent
            for tensor_map, spec in zip(tensor_maps, launch.maps):
                if spec != tensor_map.spec:
                    tensor_map.spec, tensor_map.address = spec, None
        get_context(current_ref)
        if current.value != context:  # another device is current, or this thread has not used CUDA yet
            with _on(device):
                return run(launch, addresses)
        point_at(*addresses)
        for tensor_map in tensor_maps:
            if addresses[tensor_map.tensor] != tensor_map.address:
                tensor_map.point_at(addresses[tensor_map.tensor])
        config.stream = current_stream(device)
        if status := launch_kernel(config_ref, function, array, None):
            _check(status, f"launch {name} on cuda:{device} as {launch}")

    return run


def capture_of(stream: int, device: int) -> int:
    """The number of the graph capture that the stream is in, or 0."""
    capturing, number = c_int(), c_uint64()
    arguments = c_void_p(stream), byref(capturing), byref(number), None, None, None
    if _driver().cuStreamGetCaptureInfo_v2(*arguments):  # this thread may have no context yet
        with _on(device):
            _check(_driver().cuStreamGetCaptureInfo_v2(*arguments), "say whether a stream is being captured")
    return capturing.value and number.value + 1


def zeros(nbytes: int, device: int) -> int:
    """The address of new memory. It is cleared by the time of return, even during a capture."""
    driver, address, stream = _driver(), c_uint64(), c_void_p()
    with _on(device), _relaxed_capture():
        _check(driver.cuMemAlloc_v2(byref(address), c_size_t(nbytes)), f"allocate a workspace of {nbytes} bytes")
        _check(driver.cuStreamCreate(byref(stream), STREAM_NON_BLOCKING), "create a stream")
        _check(driver.cuMemsetD8Async(address, 0, c_size_t(nbytes), stream), "clear a workspace")
        _check(driver.cuStreamSynchronize(stream), "clear a workspace")
        _check(driver.cuStreamDestroy_v2(stream), "destroy a stream")
    return address.value


def _config(launch: Launch) -> _LaunchConfig:
    """Its last attribute makes the launch dependent, and is not yet counted."""
    clustered = [_LaunchAttribute(LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, value=launch.cluster)] * (max(launch.cluster) > 1)
    dependent = _LaunchAttribute(LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, value=(1,))
    array = (_LaunchAttribute * 2)(*clustered, dependent)
    return _LaunchConfig(launch.grid, (launch.threads, 1, 1), launch.shared_bytes, None, array, len(clustered))


class _EncodedMap:
    """A tensor map in the driver's opaque form. It is encoded when its sizes change, and otherwise only re-pointed."""

    def __init__(self, storage: int, spec: TensorMap) -> None:
        self.spec, self.tensor, rank = spec, spec.tensor, len(spec.shape)
        self.address: int | None = None
        self._storage, self._start = (c_uint64 * 2).from_address(storage), c_void_p()
        self._shape: Any = (c_uint64 * rank)()
        self._strides: Any = (c_uint64 * rank)()
        self._replace_address = _driver().cuTensorMapReplaceAddress
        self._encode_tiled = functools.partial(
            _driver().cuTensorMapEncodeTiled,
            self._storage,
            TENSOR_MAP_DATA_TYPE[spec.element_bytes],
            rank,
            self._start,
            self._shape,
            self._strides,
            (c_uint * rank)(*spec.box),
            (c_uint * rank)(*[1] * rank),
            TENSOR_MAP_INTERLEAVE_NONE,
            TENSOR_MAP_SWIZZLE[spec.swizzle],
            TENSOR_MAP_L2_PROMOTION_L2_256B,
            TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        self._faulty_driver = _driver_version() <= 13010

    def point_at(self, address: int) -> None:
        self._start.value = address + self.spec.offset
        status = self._encode() if self.address is None else self._replace_address(self._storage, self._start)
        if status:
            self.address = None
            _check(status, f"encode {self.spec} at address {address:#x}")
        self.address = address

    def _encode(self) -> int:
        spec = self.spec
        self._shape[:], self._strides[:-1] = spec.shape, spec.strides
        status = self._encode_tiled()
        # Drivers up to 13.1 may set bit 85, which makes Blackwell fault on a tensor of under 128 KiB.
        # CUTLASS and Triton clear it likewise; Hopper ignores it.
        if self._faulty_driver and self._storage[1] & 1 << 85 - 64:
            steps = (spec.element_bytes, *spec.strides)
            if sum(map(operator.mul, spec.shape, steps)) - sum(steps) + 1 < 128 << 10:
                self._storage[1] ^= 1 << 85 - 64
        return status


def _load(image: bytes, name: str, launch: Launch, device: int) -> c_void_p:
    """The kernel on a device, loaded once, and allowed the shared memory of this launch."""
    driver = _driver()
    with _loading, _on(device), _relaxed_capture():
        if (image, name, device) not in _functions:
            module, handle = c_void_p(), c_void_p()
            _check(driver.cuModuleLoadData(byref(module), image), f"load {name} on cuda:{device}")
            _check(driver.cuModuleGetFunction(byref(handle), module, name.encode()), f"find {name} in its binary")
            _functions[image, name, device] = _Function(handle)
        function = _functions[image, name, device]
        if launch.shared_bytes > function.shared_bytes:
            attribute = FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            status = driver.cuFuncSetAttribute(function.handle, attribute, launch.shared_bytes)
            _check(status, f"give {name} {launch.shared_bytes} bytes of shared memory")
            function.shared_bytes = launch.shared_bytes
    return function.handle


@contextlib.contextmanager
def _on(device: int) -> Iterator[None]:
    _check(_driver().cuCtxPushCurrent_v2(_primary_context(device)), f"switch to cuda:{device}")
    try:
        yield
    finally:
        _driver().cuCtxPopCurrent_v2(byref(c_void_p()))


@contextlib.contextmanager
def _relaxed_capture() -> Iterator[None]:
    """Lets this thread load code, which allocates, without spoiling a graph capture that is under way."""
    mode = c_int(STREAM_CAPTURE_MODE_RELAXED)
    _check(_driver().cuThreadExchangeStreamCaptureMode(byref(mode)), "relax the capture mode")
    try:
        yield
    finally:
        _driver().cuThreadExchangeStreamCaptureMode(byref(mode))


@functools.cache
def _primary_context(device: int) -> c_void_p:
    """The context that torch uses on a device."""
    driver, handle, context = _driver(), c_int(), c_void_p()
    _check(driver.cuInit(0), "start")
    _check(driver.cuDeviceGet(byref(handle), device), f"find cuda:{device}")
    _check(driver.cuDevicePrimaryCtxRetain(byref(context), handle), f"open cuda:{device}")
    return context


@functools.cache
def _driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise ToolchainError(f"the NVIDIA driver is not installed: {error}") from None


def _driver_version() -> int:
    version = c_int()
    _check(_driver().cuDriverGetVersion(byref(version)), "give its version")
    return version.value


def _check(status: int, attempt: str) -> None:
    if status:
        reason = ctypes.c_char_p()
        _driver().cuGetErrorString(status, byref(reason))
        raise LaunchError(f"CUDA could not {attempt}: {(reason.value or b'unknown').decode()} (error {status})")
