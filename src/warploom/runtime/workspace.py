"""Scratch memory that outlives a launch, so that the next need neither allocate it nor clear it.

Launches may share it only if they never overlap. Those of one stream do not, nor do those that one stream gave to one
graph, wherever that is replayed. A dependent launch overlaps, but may not touch memory before its wait.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from warploom.ir.kernel import Scratch
from warploom.runtime.driver import vendor

ALIGNMENT = 256
LEAST_ZEROS = 4096

Found = tuple[list[int], Any]  # addresses, and what keeps them alive

_private: Any = torch._C
_zeros: dict[tuple[int, int, int], tuple[int, int]] = {}  # an address and a size, by device, stream and capture
_spares: dict[tuple[int, int], torch.Tensor] = {}  # by device and stream


def finder(declared: Sequence[Scratch], sizes: Sequence[int], device: torch.device) -> Callable[[], Found]:
    """A function that gives a kernel's scratch tensors for a launch on the current stream."""
    index, current_stream, current_device = device.index, _private._cuda_getCurrentRawStream, _private._cuda_getDevice
    ends = dict.fromkeys(itertools.product((False, True), repeat=2), 0)
    places, by_stream = [], dict[int, Found]()
    for scratch, size in zip(declared, sizes, strict=True):
        places.append((kind := (scratch.clean, scratch.reused), ends[kind]))
        ends[kind] += size + -size % ALIGNMENT
    keeps = all(scratch.reused for scratch in declared)

    def find() -> Found:
        stream = current_stream(index)
        # The default stream cannot be captured. Torch answers sooner than the driver, but only for the current device.
        perhaps = stream and (current_device() != index or _private._cuda_isCurrentStreamCapturing())
        capture = vendor().capture_of(stream, index) if perhaps else 0
        if not capture and stream in by_stream:
            return by_stream[stream]
        memory = {kind: _memory(*kind, ends[kind], device, stream, capture) for kind in {kind for kind, _ in places}}
        found = [memory[kind][0] + offset for kind, offset in places], memory
        if keeps and not capture:
            by_stream[stream] = found
        return found

    return find


def _memory(clean: bool, reused: bool, nbytes: int, device: torch.device, stream: int, capture: int) -> tuple[int, Any]:
    if reused and clean:
        return _lasting_zeros(nbytes, device.index, stream, capture), None
    if reused and not capture:
        tensor = _spare(nbytes, device, stream)
    else:  # in a capture it comes from the graph's pool, which lends it to later nodes too
        tensor = (torch.zeros if clean else torch.empty)(nbytes, dtype=torch.uint8, device=device)
    return tensor.data_ptr(), tensor


def _lasting_zeros(nbytes: int, *key: int) -> int:
    """They are few, and never freed, since nothing says when a graph is. They are cleared now, and not by the graph."""
    device, stream, capture = key
    address, size = _zeros.get((device, stream, capture), (0, 0))
    if size < max(nbytes, 1):
        size = max(nbytes, 2 * size, LEAST_ZEROS)
        _zeros[device, stream, capture] = (address := vendor().zeros(size, device)), size
    return address


def _spare(nbytes: int, device: torch.device, stream: int) -> torch.Tensor:
    """Another thread allocates it, because while torch.compile warms a graph up, this one's memory is the graph's."""
    tensor = _spares.get((device.index, stream))
    if tensor is None or len(tensor) < nbytes:
        current, size = torch.cuda.current_stream(device), max(nbytes, 0 if tensor is None else 2 * len(tensor))

        def allocate() -> torch.Tensor:
            with torch.cuda.stream(current):
                return torch.empty(size, dtype=torch.uint8, device=device)

        with ThreadPoolExecutor(1) as thread:
            tensor = _spares[device.index, stream] = thread.submit(allocate).result()
    return tensor
