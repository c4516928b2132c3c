"""The kernel being traced, which every builtin writes to."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

from warploom.dtypes import DataType
from warploom.errors import CompileError
from warploom.ir.builder import Builder
from warploom.ir.memory import SharedMemory, Window
from warploom.ir.tiles import TileOp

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


def constant_int(value: Any, what: str, least: int = 0) -> int:
    if not isinstance(value, int) or value < least:
        raise CompileError(f"{what} must be a constant integer of at least {least}, not {value!r}")
    return int(value)


def constant_shape(shape: Any) -> tuple[int, ...]:
    if not isinstance(shape, list | tuple):
        raise CompileError(f"a shape is a list of sizes, not {shape!r}")
    return tuple(constant_int(size, "a tile's size", 1) for size in shape)


def data_type(dtype: Any) -> DataType:
    if not isinstance(dtype, DataType):
        raise CompileError(f"expected an element type such as `wl.float16`, not {dtype!r}")
    return dtype


def one_of(value: Any, what: str, choices: tuple[Any, ...]) -> Any:
    if not isinstance(value, str | int | None) or value not in choices:
        raise CompileError(f"{what} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def axis_of(dim: Any, rank: int) -> int:
    if not isinstance(dim, int) or not -rank <= dim < rank:
        raise CompileError(f"{dim!r} is not an axis of a tensor with {rank} axes")
    return dim % rank
