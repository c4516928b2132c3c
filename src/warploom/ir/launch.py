"""One launch, with every size worked out. The GPU drivers, the simulator and the exporter all start from this."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Pointer:
    """A kernel argument that is the address of one of the call's tensors."""

    tensor: int  # position among the call's tensors


@dataclass(frozen=True)
class TensorMap:
    """A kernel argument that describes boxes of a tensor to the copy engine. Axes go innermost first."""

    tensor: int
    offset: int  # bytes from the tensor's address
    element_bytes: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # bytes, for every axis but the innermost
    box: tuple[int, ...]
    swizzle: int  # 0, 32, 64 or 128 bytes


@dataclass(frozen=True)
class Launch:
    grid: tuple[int, int, int]
    threads: int
    cluster: tuple[int, int, int]
    shared_bytes: int  # all of it is dynamic
    dependent: bool  # may start before the previous kernel in the stream has finished
    arguments: tuple[bytes | Pointer | TensorMap, ...]  # a scalar is its little-endian bytes
