"""The kernel being traced, which every builtin writes to."""

from __future__ import annotations

import math
from contextvars import ContextVar
from typing import Any

from warploom.dtypes import DataType
from warploom.errors import CompileError
from warploom.ir.builder import Builder
from warploom.ir.memory import SharedMemory, Window
from warploom.ir.tiles import TileOp
from warploom.lang.mistakes import refusal

TRACING: ContextVar[Builder] = ContextVar("tracing")


def builder() -> Builder:
    current = TRACING.get(None)
    if current is None:
        raise CompileError(
            "this is part of the kernel language: use it in a Script's `__call__`, or in what that calls"
        )
    return current


def emit(kind: type[TileOp], *operands: Any, **named: Any) -> None:
    """Adds a tile operation of the current thread group."""
    for memory in (operand.memory for operand in operands if isinstance(operand, Window)):
        if isinstance(memory, SharedMemory) and memory.freed:
            raise CompileError(f"`{memory.name or 'the tile'}` has been freed: call `free_shared` after its last use")
    builder().emit(kind(*operands, **named, group=builder().group))


def constant_int(value: Any, what: str, least: int = 0, most: float = math.inf) -> int:
    if not isinstance(value, int) or not least <= value <= most:
        limits = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise CompileError(f"{what} must be a constant integer {limits}, not {value!r}")
    return int(value)


def listed(value: Any, what: str) -> list[Any]:
    if not isinstance(value, list | tuple):
        raise CompileError(f"{what} must be a list with an entry for each axis, not {value!r}")
    return list(value)


def constant_shape(shape: Any) -> tuple[int, ...]:
    return tuple(constant_int(size, "a tile's size", 1) for size in listed(shape, "`shape`"))


def data_type(dtype: Any) -> DataType:
    if not isinstance(dtype, DataType):
        raise CompileError(f"expected an element type such as `wl.float16`, not {dtype!r}")
    return dtype


def one_of(value: Any, what: str, choices: tuple[Any, ...]) -> Any:
    if not isinstance(value, str | int | None) or value not in choices:
        raise CompileError(f"{what} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def expect(value: Any, kind: type[Any] | tuple[type[Any], ...], name: str) -> Any:
    if not isinstance(value, kind):
        wanted = " or ".join(one.__name__ for one in (kind if isinstance(kind, tuple) else (kind,)))
        raise refusal(f"`{name}` must be a {wanted}", value)
    return value


def last_two_swapped(rank: int) -> tuple[int, ...]:
    if rank < 2:
        raise CompileError(f"transposing swaps the last two axes, and this has {rank}: add one with `[None]`")
    return (*range(rank - 2), rank - 1, rank - 2)


def axis_of(dim: Any, rank: int) -> int:
    if not isinstance(dim, int) or not -rank <= dim < rank:
        raise CompileError(f"{dim!r} is not an axis of a tensor with {rank} axes")
    return dim % rank
