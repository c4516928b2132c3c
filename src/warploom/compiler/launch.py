"""Works out one launch of a compiled kernel from the values of its scalar arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from warploom.errors import ArgumentError
from warploom.ir.expr import Expr, Var, evaluate
from warploom.ir.kernel import Kernel, MapParameter
from warploom.ir.launch import Launch, Pointer, TensorMap

MAX_GRID = ((1 << 31) - 1, 65535, 65535)


def plan_launch(kernel: Kernel, scalars: Sequence[Any], dependent: bool = True) -> tuple[Launch, list[int]]:
    """The launch, and the bytes of each scratch tensor. Arguments go scalars first, then pointers, then tensor maps."""
    known = dict(zip(kernel.scalars, scalars, strict=True))
    for var, value in known.items():
        if not var.dtype.is_float and not var.dtype.limits[0] <= value <= var.dtype.limits[1]:
            raise ArgumentError(f"`{var.name}` is {value}, which does not fit {var.dtype}")
    for promise, span in kernel.assumptions:
        if not evaluate(promise, known):
            given = " and ".join({f"`{v.name}` is {known[v]}": 0 for v in promise.walk() if isinstance(v, Var)})
            raise ArgumentError(f"{given}, which breaks what {kernel.name} assumes:\n{span}")

    def number(value: Expr) -> int:
        return int(evaluate(value, known))

    def tensor_map(parameter: MapParameter) -> TensorMap:
        shape, strides = (tuple(map(number, sizes)) for sizes in (parameter.shape, parameter.strides))
        if min(grid) > 0 and (min(shape) < 1 or min(strides, default=0) < 0):
            raise ArgumentError(
                f"TMA cannot describe `{parameter.pointer.name}` "
                f"with shape {list(shape[::-1])} and strides {list(strides[::-1])}"
            )
        position = kernel.pointers.index(parameter.pointer)
        return TensorMap(
            position,
            number(parameter.offset),
            parameter.element_bytes,
            shape,
            strides,
            parameter.box,
            parameter.swizzle,
        )

    x, y, z = grid = tuple(map(number, kernel.grid))
    for axis, size, most, cluster in zip("xyz", grid, MAX_GRID, kernel.cluster, strict=True):
        if not 0 <= size <= most or size % cluster:
            raise ArgumentError(
                f"the grid of {kernel.name} has {size} blocks along {axis}: it must be from 0 to {most}"
                + f", and a multiple of the cluster's {cluster}" * (cluster > 1)
            )
    arguments: tuple[bytes | Pointer | TensorMap, ...] = (
        *(np.asarray(evaluate(var, known)).tobytes() for var in kernel.scalars),
        *map(Pointer, range(len(kernel.pointers))),
        *map(tensor_map, kernel.maps),
    )
    launch = Launch(
        (x, y, z), kernel.threads, kernel.cluster, kernel.shared_bytes, kernel.dependent and dependent, arguments
    )
    sizes = [number(scratch.nbytes) for scratch in kernel.scratch]
    if min(sizes, default=0) < 0:
        raise ArgumentError(f"these arguments give a `global_tensor` of {kernel.name} a size of {min(sizes)} bytes")
    return launch, sizes
