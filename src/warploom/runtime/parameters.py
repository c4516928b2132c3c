"""A launch's arguments as both GPU drivers take them: an array of pointers, one to each value."""

from __future__ import annotations

import ctypes
import struct
from functools import partial

from warploom.ir.launch import SLOT, Launch

_TENSOR_MAP_BYTES = 128  # and its alignment


class Parameters:
    """Room for one kernel's arguments. The driver copies them all during a launch, so the next may overwrite them."""

    def __init__(self, launch: Launch) -> None:
        self.scalars = ctypes.create_string_buffer(len(launch.scalars))
        self._pointers = (ctypes.c_uint64 * launch.pointers)()
        self.point_at = partial(struct.Struct(f"<{launch.pointers}Q").pack_into, self._pointers, 0)
        self._maps = ctypes.create_string_buffer(_TENSOR_MAP_BYTES * (len(launch.maps) + 1))
        first = ctypes.addressof(self._maps) + -ctypes.addressof(self._maps) % _TENSOR_MAP_BYTES
        self.maps = [first + _TENSOR_MAP_BYTES * at for at in range(len(launch.maps))]  # where to encode each
        slots = (
            ctypes.addressof(part) + offset
            for part in (self.scalars, self._pointers)
            for offset in range(0, ctypes.sizeof(part), SLOT)
        )
        places = [*slots, *self.maps]
        self.array = (ctypes.c_void_p * len(places))(*places)
