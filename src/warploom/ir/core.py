"""Statements and thread groups. A statement declares its operands as dataclass fields, and traversal follows."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, replace
from typing import Any

from warploom.errors import Span
from warploom.ir.expr import Element, Expr, Registers, Var


@dataclass(eq=False)
class Group:
    """A contiguous range of a block's threads, or several equal ranges that each run the same code."""

    size: int
    starts: tuple[int, ...]  # the first thread of each range
    thread: Expr  # a thread's number within its range
    which: Expr  # the position in `starts` of a thread's range

    @property
    def key(self) -> tuple[int, tuple[int, ...]]:
        return self.size, self.starts

    def is_whole(self, threads: int) -> bool:
        """Whether it consists of whole aligned units of that many threads, such as warps."""
        return self.size % threads == 0 and all(start % threads == 0 for start in self.starts)

    def warps(self, lanes: int) -> list[int]:
        """Those with a thread in it."""
        return sorted({w for start in self.starts for w in range(start // lanes, (start + self.size - 1) // lanes + 1)})

    def __str__(self) -> str:
        first, last = self.starts[0], self.starts[-1] + self.size - 1
        if len(self.starts) > 1:
            return f"{len(self.starts)} groups of {self.size} among threads {first}-{last}"
        return f"thread {first}" if first == last else f"threads {first}-{last}"


class Composite:
    """A frozen dataclass among a statement's operands, whose own fields are operands too."""


@dataclass(frozen=True)
class Run(Composite):
    """Consecutive words of a register array: how an instruction takes or gives a vector."""

    registers: Registers
    start: Expr
    words: int


@dataclass(eq=False)
class Statement:
    span: Span | None = field(default=None, kw_only=True, repr=False)
    added: str = field(default="", kw_only=True, repr=False)  # why, if it synchronises and the author did not ask

    @property
    def blocks(self) -> tuple[Block, ...]:
        return ()

    def operands(self) -> Iterator[Any]:
        """Every value in its fields, and every part of those, apart from nested statements."""
        for declared in fields(self):
            yield from _parts(getattr(self, declared.name))

    def rewrite(self, change: Callable[[Expr], Expr]) -> None:
        for declared in fields(self):
            setattr(self, declared.name, _rewritten(getattr(self, declared.name), change))

    def registers(self) -> frozenset[Registers]:
        return frozenset(part.registers for part in self.operands() if isinstance(part, Element | Run))

    def variables(self) -> set[Var]:
        """Those that its operands are made of. Shared tiles may share addresses, but each has a base of its own."""
        found: set[Var] = set()
        pending = list(self.operands())
        while pending:
            if isinstance(var := pending.pop(), Var) and var not in found:
                found.add(var)
                pending += var.value.walk() if var.value else ()
        return found


Block = list[Statement]


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, Expr):
        yield from value.walk()
    elif isinstance(value, tuple):
        for item in value:
            yield from _parts(item)
    elif not isinstance(value, list):
        yield value
        if isinstance(value, Composite):
            yield from _parts(tuple(vars(value).values()))


def _rewritten(value: Any, change: Callable[[Expr], Expr]) -> Any:
    if isinstance(value, Expr):
        return change(value)
    if type(value) is tuple:
        return tuple(_rewritten(item, change) for item in value)
    if isinstance(value, Composite):
        composite: Any = value
        return replace(composite, **{name: _rewritten(item, change) for name, item in vars(value).items()})
    return value


def walk(block: Block) -> Iterator[Statement]:
    for statement in block:
        yield statement
        for nested in statement.blocks:
            yield from walk(nested)


def all_blocks(block: Block) -> list[Block]:
    return [block, *(nested for statement in walk(block) for nested in statement.blocks)]


@dataclass(eq=False)
class Let(Statement):
    """Declares a variable, which only an `Assign` changes."""

    var: Var
    value: Expr


@dataclass(eq=False)
class Assign(Statement):
    var: Var
    value: Expr


@dataclass(eq=False)
class If(Statement):
    """The condition agrees across the thread group."""

    condition: Expr
    then: Block
    otherwise: Block = field(default_factory=list)

    @property
    def blocks(self) -> tuple[Block, ...]:
        return self.then, self.otherwise


@dataclass(eq=False)
class Nested(Statement):
    body: Block

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (self.body,)


@dataclass(eq=False)
class For(Nested):
    var: Var
    start: Expr
    stop: Expr
    step: Expr  # its sign is known
    unroll: int | str | None = None


@dataclass(eq=False)
class Loop(Nested):
    """Repeats until a `Break`."""


@dataclass(eq=False)
class Scope(Nested):
    """Only the threads of `group`, for which `member` holds, run the body."""

    group: Group
    member: Expr


class Break(Statement):
    pass


class Continue(Statement):
    pass


class Return(Statement):
    pass


@dataclass(eq=False)
class Declare(Statement):
    array: Registers


@dataclass(eq=False)
class Map(Statement):
    """`target = value` for each `i` below `count`. No step reads what another writes."""

    target: Element
    value: Expr
    count: int


@dataclass(eq=False)
class Check(Statement):
    """A condition that the simulator tests and the GPU assumes. The message has a `{}` for each value."""

    condition: Expr
    message: str
    values: tuple[Expr, ...] = ()
