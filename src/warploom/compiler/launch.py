"""Works out one launch of a compiled kernel from the values of its scalar arguments."""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from warploom.compiler.host import host_function
from warploom.errors import ArgumentError
from warploom.ir import operators as op
from warploom.ir.expr import Var
from warploom.ir.kernel import Kernel
from warploom.ir.launch import SLOT, Launch, TensorMap

MAX_GRID = ((1 << 31) - 1, 65535, 65535)


class Planner:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, variables = kernel, kernel.scalars
        given = [var for var in variables if var not in kernel.derived]
        limits = [(-math.inf, math.inf) if var.dtype.is_float else var.dtype.limits for var in variables]
        self.least, self.most = [low for low, _ in limits], [high for _, high in limits]
        self.floats = [(at, var.dtype) for at, var in enumerate(variables) if var.dtype.is_float]
        codes = [f"{SLOT}s" if var.dtype.is_float else "Q" if var.dtype.kind == "uint" else "q" for var in variables]
        self.pack = struct.Struct(f"<{''.join(codes)}").pack

        self.promises = host_function(given, [promise for promise, _ in kernel.assumptions], kernel.derived)
        maps = [
            (kernel.pointers.index(m.pointer), m.offset, m.element_bytes, m.shape, m.strides, m.box, m.swizzle)
            for m in kernel.maps
        ]
        sizes = [scratch.nbytes for scratch in kernel.scratch]
        self.sizes = host_function(given, (variables, kernel.grid, maps, sizes), kernel.derived)

    def __call__(self, scalars: Sequence[Any], dependent: bool) -> tuple[Launch, tuple[int, ...]]:
        """The launch, and the bytes of each scratch tensor."""
        kernel = self.kernel
        self._check_ranges(scalars)
        if not all(kept := self.promises(*scalars)):
            raise self._broken_promise(kept.index(False), scalars)
        values, grid, described, scratch = self.sizes(*scalars)
        if kernel.derived:
            self._check_ranges(values)
        for axis, size, most, cluster in zip("xyz", grid, MAX_GRID, kernel.cluster):
            if not 0 <= size <= most or size % cluster:
                raise ArgumentError(
                    f"the grid of {kernel.name} has {size} blocks along {axis}: it must be from 0 to {most}"
                    + f", and a multiple of the cluster's {cluster}" * (cluster > 1)
                )
        maps = tuple(map(TensorMap._make, described))
        for found in maps if all(grid) else ():
            if min(found.shape) < 1 or min((0, *found.strides)) < 0:
                raise ArgumentError(
                    f"TMA cannot describe `{kernel.pointers[found.tensor].name}` "
                    f"with shape {list(found.shape[::-1])} and strides {list(found.strides[::-1])}"
                )
        if scratch and min(scratch) < 0:
            raise ArgumentError(
                f"these arguments give a `global_tensor` of {kernel.name} a size of {min(scratch)} bytes"
            )
        if self.floats:
            values = list(values)
            for at, dtype in self.floats:
                with np.errstate(all="ignore"):
                    values[at] = op.convert(values[at], dtype).tobytes()
        dependent, packed = dependent and kernel.dependent, self.pack(*values)
        return Launch(
            grid, kernel.threads, kernel.cluster, kernel.shared_bytes, dependent, packed, len(kernel.pointers), maps
        ), scratch

    def _check_ranges(self, values: Sequence[Any]) -> None:
        if any(map(operator.lt, values, self.least)) or any(map(operator.gt, values, self.most)):
            for var, value, least, most in zip(self.kernel.scalars, values, self.least, self.most):
                if value < least or value > most:
                    raise ArgumentError(f"`{var.name}` is {value}, which does not fit {var.dtype}")

    def _broken_promise(self, which: int, scalars: Sequence[Any]) -> ArgumentError:
        promise, span = self.kernel.assumptions[which]
        named = {part for part in promise.walk() if isinstance(part, Var)}
        given = [f"`{var.name}` is {value}" for var, value in zip(self.kernel.scalars, scalars) if var in named]
        return ArgumentError(f"{' and '.join(given)}, which breaks what {self.kernel.name} assumes:\n{span}")


planner = lru_cache(maxsize=4096)(Planner)


def plan_launch(kernel: Kernel, scalars: Sequence[Any], dependent: bool = True) -> tuple[Launch, tuple[int, ...]]:
    return planner(kernel)(scalars, dependent)
