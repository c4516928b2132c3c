"""The kernel language's meaning in plain NumPy: a base class under which a kernel's source runs as ordinary Python.

It shares nothing with the compiler but the table of types, so it can judge the compiler.
"""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np

import warploom as wl


class Tile(np.ndarray):
    """An array with the value semantics of a register tile."""

    def __getitem__(self, key):
        return super().__getitem__(key).copy()

    def __setitem__(self, key, value):
        np.asarray(self)[key] = value

    def reshape(self, *shape):
        return super().reshape(*shape).copy()

    def item(self):
        return int(super().item())

    def permute(self, *order):
        return super().transpose(order).copy()


def tile(values) -> Tile:
    return np.array(values).view(Tile)


def overlap(view, offsets, shape):
    """The part of a tile that lies inside a view, as indices into the view and into the tile."""
    ends = [(max(at, 0), max(min(at + size, extent), at, 0)) for at, size, extent in zip(offsets, shape, view.shape)]
    return tuple(slice(*end) for end in ends), tuple(slice(a - at, b - at) for (a, b), at in zip(ends, offsets))


def reduction(function):
    def reduce(self, x, *, dim, keepdim):
        wide = x.astype(np.float32) if x.dtype in (wl.float16.numpy, wl.bfloat16.numpy) else x
        if function is np.add and x.dtype.kind in "biu" and x.itemsize < 4:
            return function.reduce(x, dim, np.int32, keepdims=keepdim)
        dtype = bool if function in (np.logical_or, np.logical_and) else x.dtype
        return function.reduce(wide, dim, keepdims=keepdim).astype(dtype)

    return reduce


class NumpyScript:
    num_threads, target = 1, SimpleNamespace(has=lambda feature: False)
    maximum, minimum, sqrt, round, floor = map(staticmethod, (np.fmax, np.fmin, np.sqrt, np.rint, np.floor))
    sum, max, min, any, all = map(reduction, (np.add, np.fmax, np.fmin, np.logical_or, np.logical_and))

    def __init__(self, block: int):
        self.attrs, self.blockIdx = SimpleNamespace(), SimpleNamespace(x=block)

    def _nothing(self, *arguments):
        return nullcontext()

    sync = single_warp = annotate_layout = copy_async_wait_all = _nothing

    def cast(self, x, dtype):
        values = np.asarray(x)
        if values.dtype == dtype.numpy and dtype.bits > 4:
            return tile(values)
        if (dtype.is_float and dtype.bits < 32) or values.dtype.kind not in "biuf" or values.itemsize == 1:
            values = values.astype(np.float32 if dtype.is_float or values.dtype.kind not in "biu" else np.int64)
        if dtype.is_float and dtype.bits == 8:
            values = values.clip(*dtype.limits)
        if dtype.bits == 4:
            values = (values.astype(np.int64) - dtype.limits[0]) % 16 + dtype.limits[0]
        return tile(values.astype(dtype.numpy))

    def view(self, x, *, dtype):
        bits = np.ascontiguousarray(x)
        if dtype.bits == 4:
            octets = bits.view(np.uint8)
            return self.cast(np.stack([octets & 15, octets >> 4], -1).reshape(*x.shape[:-1], -1), dtype)
        return tile(bits.view(dtype.numpy))

    def clip(self, x, low, high):
        return np.fmin(np.fmax(x, x.dtype.type(low)), x.dtype.type(high))

    def where(self, condition, x, y):
        return tile(np.where(condition, x, y))

    def dot(self, a, b):
        return tile(a.astype(np.float32) @ b.astype(np.float32)).astype(np.int32 if a.dtype == np.int8 else np.float32)

    def gemm(self, a, b, total, *, accumulate, policy):
        total[...] = self.dot(a, b) + total * accumulate

    def arange(self, size):
        return tile(np.arange(size, dtype=np.int32))

    def register_tensor(self, *, dtype, shape, init):
        return self.cast(init(*np.indices(shape, np.int32)), dtype)

    def global_view(self, memory, *, shape, strides):
        return np.lib.stride_tricks.as_strided(memory, shape, [stride * memory.itemsize for stride in strides])

    def load_global(self, view, *, offsets, shape):
        result, (inside, part) = np.zeros(shape, view.dtype), overlap(view, offsets, shape)
        result[part] = view[inside]
        return tile(result)

    def gather(self, view, indices):
        inside = np.all(np.broadcast_arrays(*((at >= 0) & (at < size) for at, size in zip(indices, view.shape))), 0)
        values = view[tuple(np.clip(at, 0, size - 1) for at, size in zip(indices, view.shape))]
        return tile(np.where(inside, values, np.zeros_like(values)))

    def store_global(self, view, x, *, offsets):
        inside, part = overlap(view, offsets, x.shape)
        view[inside] = x[part]

    def shared_tensor(self, *, dtype, shape):
        return tile(np.zeros(shape, dtype.numpy))

    def load_shared(self, shared):
        return shared.copy()

    def store_shared(self, shared, x):
        shared[...] = x

    def copy_async(self, view, shared, offsets):
        shared[...] = self.load_global(view, offsets=offsets, shape=shared.shape)
