"""One launch, with every size worked out. The GPU drivers and the simulator all start from this."""

from __future__ import annotations

from typing import NamedTuple

SLOT = 8  # bytes that each scalar takes in a launch


class TensorMap(NamedTuple):
    """A kernel argument that describes boxes of a tensor to the copy engine. Axes go innermost first."""

    tensor: int  # position among the pointers
    offset: int  # bytes from the tensor's address
    element_bytes: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # bytes, for every axis but the innermost
    box: tuple[int, ...]
    swizzle: int  # 0, 32, 64 or 128 bytes


class Launch(NamedTuple):
    """A kernel's arguments are its scalars, then its pointers, then its tensor maps."""

    grid: tuple[int, int, int]
    threads: int
    cluster: tuple[int, int, int]
    shared_bytes: int  # all of it is dynamic
    dependent: bool  # may start before the previous kernel in the stream has finished
    scalars: bytes  # each is little-endian, at the start of its slot
    pointers: int  # how many
    maps: tuple[TensorMap, ...] = ()
