"""A launch's arguments as both GPU drivers take them: an array of pointers, one to each value."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

from warploom.ir.launch import Pointer, TensorMap

_TENSOR_MAP_BYTES = 128  # and its alignment


class Parameters:
    """Scalars are packed once. The driver copies every value during a launch, so the next may overwrite them."""

    def __init__(self, arguments: Sequence[bytes | Pointer | TensorMap]) -> None:
        self.pointers: list[tuple[ctypes.c_void_p, int]] = []  # a value to fill in, and its tensor
        self.tensor_maps: list[tuple[ctypes.c_void_p, TensorMap]] = []  # where to encode, and what
        self._values: list[object] = []  # owns the memory that `array` points at
        self.array = (ctypes.c_void_p * len(arguments))(*map(self._place, arguments))

    def _place(self, argument: bytes | Pointer | TensorMap) -> int:
        if isinstance(argument, Pointer):
            pointer = ctypes.c_void_p()
            self.pointers.append((pointer, argument.tensor))
            return ctypes.addressof(pointer)
        value = ctypes.create_string_buffer(argument if isinstance(argument, bytes) else bytes(2 * _TENSOR_MAP_BYTES))
        self._values.append(value)
        address = ctypes.addressof(value)
        if isinstance(argument, TensorMap):
            address += -address % _TENSOR_MAP_BYTES
            self.tensor_maps.append((ctypes.c_void_p(address), argument))
        return address
