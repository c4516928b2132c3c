"""Works out one launch of a compiled kernel from the values of its scalar arguments."""

from __future__ import annotations

import operator
import struct
from collections.abc import Sequence
from functools import lru_cache, partial, reduce
from typing import Any

import numpy as np

from warploom.compiler.host import host_function
from warploom.dtypes import DataType
from warploom.errors import ArgumentError
from warploom.ir import operators as op
from warploom.ir.expr import Var
from warploom.ir.kernel import Kernel
from warploom.ir.launch import SLOT, Launch, TensorMap

MAX_GRID = ((1 << 31) - 1, 65535, 65535)


# These skip the Python code in a NamedTuple's constructor.
_tensor_map: Any = partial(tuple.__new__, TensorMap)
_launch: Any = partial(tuple.__new__, Launch)


def _slot(dtype: DataType) -> str:
    """How `struct` packs a scalar. It refuses an integer that does not fit."""
    if dtype.kind in ("float", "bool"):
        return f"{SLOT}s"
    code = {8: "b", 16: "h", 32: "i", 64: "q"}[dtype.bits]
    return f"{code.upper() if dtype.kind == 'uint' else code}{SLOT - dtype.nbytes}x"


class Planner:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, variables = kernel, kernel.scalars
        given = [var for var in variables if var not in kernel.derived]
        self.converted = [(at, var.dtype) for at, var in enumerate(variables) if var.dtype.kind in ("float", "bool")]
        self.pack = struct.Struct("<" + "".join(_slot(var.dtype) for var in variables)).pack
        self.promises = host_function(given, [promise for promise, _ in kernel.assumptions], kernel.derived)
        maps = [
            (kernel.pointers.index(m.pointer), m.offset, m.element_bytes, m.shape, m.strides, m.box, m.swizzle)
            for m in kernel.maps
        ]
        scratch = [scratch.nbytes for scratch in kernel.scratch]
        tests = [size >= 0 for size in (*scratch, *(stride for m in kernel.maps for stride in m.strides))]
        tests += [size >= 1 for m in kernel.maps for size in m.shape]
        tests += [(size % cluster).equals(0) for size, cluster in zip(kernel.grid, kernel.cluster, strict=True)]
        sound = reduce(operator.and_, tests)  # for tensor parameters, most of it is known already
        self.sizes = host_function(given, (sound, variables, kernel.grid, maps, scratch), kernel.derived)
        self.fixed = kernel.threads, kernel.cluster, kernel.shared_bytes

    def __call__(self, scalars: Sequence[Any], dependent: bool) -> tuple[Launch, tuple[int, ...]]:
        """The launch, and the bytes of each scratch tensor."""
        if not all(kept := self.promises(*scalars)):
            self._check_ranges(scalars)
            raise self._broken_promise(kept.index(False), scalars)
        sound, values, grid, described, scratch = self.sizes(*scalars)
        packed, maps, (x, y, z) = self._packed(values), tuple(map(_tensor_map, described)), grid
        if not (sound and 0 <= x <= MAX_GRID[0] and 0 <= y <= MAX_GRID[1] and 0 <= z <= MAX_GRID[2]):
            self._check_sizes(grid, maps, scratch)
        dependent, pointers = dependent and self.kernel.dependent, len(self.kernel.pointers)
        return _launch((grid, *self.fixed, dependent, packed, pointers, maps)), scratch

    def _packed(self, values: Any) -> bytes:
        if self.converted:
            self._check_ranges(values := list(values))
            for at, dtype in self.converted:
                with np.errstate(all="ignore"):
                    values[at] = op.convert(values[at], dtype).tobytes()
        try:
            return self.pack(*values)
        except struct.error:
            self._check_ranges(values)
            raise

    def _check_ranges(self, values: Sequence[Any]) -> None:
        for var, value in zip(self.kernel.scalars, values):
            if not var.dtype.is_float and not var.dtype.limits[0] <= value <= var.dtype.limits[1]:
                raise ArgumentError(f"`{var.name}` is {value}, which does not fit {var.dtype}")

    def _check_sizes(self, grid: Sequence[int], maps: Sequence[TensorMap], scratch: Sequence[int]) -> None:
        kernel = self.kernel
        for axis, size, most, cluster in zip("xyz", grid, MAX_GRID, kernel.cluster, strict=True):
            if not 0 <= size <= most or size % cluster:
                raise ArgumentError(
                    f"the grid of {kernel.name} has {size} blocks along {axis}: it must be from 0 to {most}"
                    + f", and a multiple of the cluster's {cluster}" * (cluster > 1)
                )
        for found in maps if all(grid) else ():
            if min(found.shape) < 1 or min(found.strides, default=0) < 0:
                raise ArgumentError(
                    f"TMA cannot describe `{kernel.pointers[found.tensor].name}` "
                    f"with shape {list(found.shape[::-1])} and strides {list(found.strides[::-1])}"
                )
        if (least := min(scratch, default=0)) < 0:
            raise ArgumentError(f"these arguments give a `global_tensor` of {kernel.name} a size of {least} bytes")

    def _broken_promise(self, which: int, scalars: Sequence[Any]) -> ArgumentError:
        promise, span = self.kernel.assumptions[which]
        named = {part for part in promise.walk() if isinstance(part, Var)}
        given = [f"`{var.name}` is {value}" for var, value in zip(self.kernel.scalars, scalars) if var in named]
        return ArgumentError(f"{' and '.join(given)}, which breaks what {self.kernel.name} assumes:\n{span}")


planner = lru_cache(maxsize=4096)(Planner)


_recent = lru_cache(maxsize=1024)(Planner.__call__)


def plan_launch(kernel: Kernel, scalars: Sequence[Any], dependent: bool = True) -> tuple[Launch, tuple[int, ...]]:
    plan = planner(kernel)
    return plan(scalars, dependent) if plan.converted else _recent(plan, tuple(scalars), dependent)  # as 0.0 == -0.0
