"""The kernel language's meaning in plain NumPy: a base class under which a kernel's source runs as ordinary Python.

It shares nothing with the compiler but the table of types, so it can judge the compiler.
"""

import math
from contextlib import nullcontext
from fractions import Fraction
from types import SimpleNamespace

import numpy as np

import warploom as wl


def fma(*operands):
    """`a * b + c` with one rounding: exact arithmetic chooses among the neighbours of a close guess."""
    kind = operands[0].dtype.type

    def one(a, b, c):
        guess = kind(np.longdouble(a) * np.longdouble(b) + np.longdouble(c))
        if not np.isfinite(guess):
            return guess
        exact = Fraction(float(a)) * Fraction(float(b)) + Fraction(float(c))
        guess = kind(float(exact))
        near = filter(np.isfinite, [guess, np.nextafter(guess, kind(np.inf)), np.nextafter(guess, kind(-np.inf))])
        return min(near, key=lambda it: (abs(Fraction(float(it)) - exact), it.view(f"u{it.itemsize}") & 1))

    return tile(np.vectorize(one, otypes=[kind])(*map(np.asarray, operands)))


class Tile(np.ndarray):
    """An array with the value semantics of a register tile. A product, but no copy of one, fuses with a sum."""

    factors = None

    def __mul__(self, other):
        product = super().__mul__(other)
        if product.dtype in (np.float32, np.float64):
            product.factors = self, other
        return product

    def __add__(self, other):
        return fma(*self.factors, other) if self.factors else super().__add__(other)

    def __sub__(self, other):
        return fma(*self.factors, -other) if self.factors else super().__sub__(other)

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


def box(offsets, shape, rows):
    """The index of each element of a tile, along each axis."""
    steps = [np.arange(size) if axis or rows is None else np.asarray(rows) for axis, size in enumerate(shape)]
    return np.ix_(*(step + at for step, at in zip(steps, offsets)))


def reached(view, indices, mask, shape=()):
    """Which elements of a tile lie inside a view and are not masked, and their indices into the view."""
    inside, *indices = np.broadcast_arrays(True if mask is None else mask, *indices, np.zeros(shape))[:-1]
    inside = inside & np.all([(at >= 0) & (at < size) for at, size in zip(indices, view.shape)], 0)
    return inside, tuple(at[inside] for at in indices)


def atomic(update):
    def one_at_a_time(self, view, *values, offsets, rows, mask, order=None):
        shape = values[-1].shape
        inside, places = reached(view, box(offsets, shape, rows), mask)
        old, operands = np.zeros(shape, view.dtype), [np.broadcast_to(value, shape)[inside] for value in values]
        found = []
        for place, *given in zip(zip(*places), *operands):
            found.append(view[place])
            view[place] = update(view[place], *given)
        old[inside] = found
        return tile(old)

    return one_at_a_time


def real(function):
    return staticmethod(lambda x, *more: tile(np.vectorize(function)(x.astype(np.float64), *more).astype(x.dtype)))


class Functions:
    exp, exp2, log, log2, pow = map(real, (math.exp, math.exp2, math.log, math.log2, math.pow))
    tanh, erf, sin, cos = map(real, (math.tanh, math.erf, math.sin, math.cos))
    sigmoid, rsqrt = real(lambda x: 1 / (1 + math.exp(-x))), real(lambda x: x**-0.5)
    reciprocal = rcp = real(lambda x: 1 / x)


def reduction(function):
    def reduce(self, x, *, dim, keepdim):
        wide = x.astype(np.float32) if x.dtype in (wl.float16.numpy, wl.bfloat16.numpy) else x
        if function is np.add and x.dtype.kind in "biu" and x.itemsize < 4:
            return function.reduce(x, dim, np.int32, keepdims=keepdim)
        dtype = bool if function in (np.logical_or, np.logical_and) else x.dtype
        return function.reduce(wide, dim, keepdims=keepdim).astype(dtype)

    return reduce


class NumpyScript(Functions):
    approx, fma = Functions, staticmethod(fma)
    num_threads, target = 1, SimpleNamespace(has=lambda feature: False)
    maximum, minimum, sqrt, round, floor = map(staticmethod, (np.fmax, np.fmin, np.sqrt, np.rint, np.floor))
    sum, max, min, any, all = map(reduction, (np.add, np.fmax, np.fmin, np.logical_or, np.logical_and))
    atomic_add, atomic_min, atomic_max = map(atomic, (np.add, np.minimum, np.maximum))
    atomic_exchange = atomic(lambda old, new: new)
    atomic_cas = atomic(lambda old, expected, new: new if old.tobytes() == expected.tobytes() else old)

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

    def cumsum(self, x, *, dim, exclusive):
        is_integer = x.dtype.kind in "biu"
        wide = x.astype(x.dtype if x.itemsize >= 4 else np.int32 if is_integer else np.float32)
        sums = np.cumsum(wide, dim, wide.dtype)
        return (sums - wide if exclusive else sums).astype(wide.dtype if is_integer else x.dtype)

    def sort(self, x, *, dim, descending):
        keys = x if x.dtype.kind in "biu" else x.astype(np.float64)
        order = np.argsort((~keys if x.dtype.kind in "biu" else -keys) if descending else keys, dim, kind="stable")
        return tile(np.take_along_axis(x, order, dim)), tile(order.astype(np.int32))

    def topk(self, x, k, *, dim, largest):
        return [part.take(range(k), dim) for part in self.sort(x, dim=dim, descending=largest)]

    def argmax(self, x, *, dim, keepdim):
        return self.topk(x, 1, dim=dim, largest=True)[1]

    def argmin(self, x, *, dim, keepdim):
        return self.topk(x, 1, dim=dim, largest=False)[1]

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

    def gather(self, view, indices, *, mask=None, fill=0):
        inside, places = reached(view, indices, mask)
        result = np.array(np.broadcast_to(fill, inside.shape), view.dtype)
        result[inside] = view[places]
        return tile(result)

    def scatter(self, view, x, indices, *, mask=None):
        inside, places = reached(view, indices, mask, x.shape)
        view[places] = np.asarray(x)[inside]

    def load_global(self, view, *, offsets, shape, rows=None, **options):
        return self.gather(view, box(offsets, shape, rows), **options)

    def store_global(self, view, x, *, offsets, rows=None, mask=None):
        self.scatter(view, x, box(offsets, x.shape, rows), mask=mask)

    def shared_tensor(self, *, dtype, shape):
        return tile(np.zeros(shape, dtype.numpy))

    def load_shared(self, shared):
        return shared.copy()

    def store_shared(self, shared, x):
        shared[...] = x

    def copy_async(self, view, shared, offsets, **choice):
        shared[...] = self.load_global(view, offsets=offsets, shape=shared.shape, **choice)
