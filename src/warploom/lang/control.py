"""What `for` and `with` statements act on, and the launch attributes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

from warploom.errors import CompileError
from warploom.ir import operators as op
from warploom.ir.expr import Const, apply
from warploom.lang.context import builder, constant_int
from warploom.lang.values import Int, Scalar, index_expr

MAX_UNROLL = 4096
MAX_THREADS = 1024
MAX_CLUSTER = 8
MAX_BLOCKS_AN_SM = 32


@dataclass(frozen=True)
class Range:
    """A run-time loop."""

    start: Int
    stop: Int
    step: Int = 1
    unroll: int | str | None = None

    @staticmethod
    def of(*bounds: Int, unroll: int | str | None = None) -> Range:
        if not 1 <= len(bounds) <= 3:
            raise CompileError(f"a range takes 1 to 3 bounds, not {len(bounds)}")
        if unroll not in (None, "all"):
            constant_int(unroll, '`unroll`, unless it is "all",', 1)
        start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
        return Range(start, stop, step, unroll)

    def __iter__(self) -> Iterator[Scalar]:
        raise CompileError(
            f"a range with run-time bounds, or of more than {MAX_UNROLL} values, can only be the subject of a `for` "
            "statement: compute what you need from its index"
        )


def static_range(*bounds: int) -> tuple[int, ...]:
    values = range(*bounds)
    if values[MAX_UNROLL:]:
        raise CompileError(f"cannot unroll more than {MAX_UNROLL} times: use `range` for a run-time loop")
    return tuple(values)


@dataclass(frozen=True)
class ThreadGroup:
    """The subject of a `with` statement whose body only some threads run."""

    enter: Callable[[], AbstractContextManager[Any]]

    def __enter__(self) -> Any:
        raise CompileError("a thread group can be entered only by a `with` statement in a kernel's source")

    def __exit__(self, *details: object) -> None: ...


class Region(ThreadGroup):
    """All the threads that were running: the body only gets a name, and is no block of its own."""


class Dim3(NamedTuple):
    x: Scalar
    y: Scalar
    z: Scalar


def _three(sizes: Any, what: str) -> list[Any]:
    given = list(sizes) if isinstance(sizes, list | tuple) else [sizes]
    if not 1 <= len(given) <= 3:
        raise CompileError(f"{what} takes 1 to 3 sizes, not {len(given)}")
    return given + [1] * (3 - len(given))


class Attributes:
    """How the kernel is launched."""

    blocks: Int | Sequence[Int]
    """The grid: 1 to 3 sizes, which may depend on run-time arguments."""
    warps: int
    """Warps in a block, of `target.warp_size` threads each."""
    cluster_blocks: int | Sequence[int]
    """The shape of a cluster: 1 to 3 constants."""
    min_blocks_per_sm: int
    """Limits registers so that this many blocks fit a multiprocessor."""
    max_blocks_per_sm: int
    """Pads shared memory so that no more than this many fit."""
    tensor_memory: bool
    """False keeps accumulators in registers, on a target that would move them."""

    def __getattr__(self, name: str) -> Any:
        if name != "warps" or not builder().kernel.warps:
            raise CompileError(f"cannot read `attrs.{name}`: keep its value in a variable")
        return builder().kernel.warps

    def __setattr__(self, name: str, value: Any) -> None:
        b = builder()
        kernel = b.kernel
        if b.block is not kernel.body:
            raise CompileError(f"`attrs.{name}` describes the whole launch: set it outside loops, branches and groups")
        if name == "blocks":
            if kernel.grid:
                raise CompileError("set `attrs.blocks` once: the lines since have been compiled for the first grid")
            kernel.grid = tuple(index_expr(size, wide=True) for size in _three(value, "the grid"))
            for position, size in zip(kernel.block, kernel.grid, strict=True):
                kernel.host_value(size, "the grid")
                position.known = (0, max(size.value - 1, 0)) if isinstance(size, Const) else position.known
        elif name == "warps":
            most = MAX_THREADS // b.target.warp_size
            if constant_int(value, "`attrs.warps`", 1) > most or kernel.warps:
                raise CompileError(f"set `attrs.warps` once, to at most {most} on {b.target}; it is given {value}")
            kernel.warps, kernel.warp.known = value, (0, value - 1)
        elif name == "cluster_blocks":
            x, y, z = (constant_int(size, "a cluster's size", 1) for size in _three(value, "a cluster"))
            if x * y * z > 1:
                b.require("cluster", "clusters")
            if x * y * z > MAX_CLUSTER:
                raise CompileError(f"a cluster holds at most {MAX_CLUSTER} blocks, not {x * y * z}")
            if kernel.cluster_rank.known:
                raise CompileError("set `attrs.cluster_blocks` once, and before reading `cluster.blockRank`")
            kernel.cluster, kernel.cluster_rank.known = (x, y, z), (0, x * y * z - 1)
        elif name in ("min_blocks_per_sm", "max_blocks_per_sm"):
            setattr(kernel, name, constant_int(value, f"`attrs.{name}`", 1, MAX_BLOCKS_AN_SM))
        elif name == "tensor_memory":
            kernel.tensor_memory = bool(value)
        else:
            raise CompileError(f"there is no `attrs.{name}`; there are {', '.join(self.__annotations__)}")


def grid_size() -> Dim3:
    grid = builder().kernel.grid
    if not grid:
        raise CompileError("the grid is not known yet: set `self.attrs.blocks` before this line")
    return Dim3(*(Scalar(apply(op.MAX, size, 1)) for size in grid))  # an empty grid never runs
