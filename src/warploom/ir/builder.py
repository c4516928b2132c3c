"""Appends statements to a kernel. The front end and the lowering both write through this."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from warploom.dtypes import DataType, int32
from warploom.errors import CompileError, Span
from warploom.ir.core import Block, Check, Group, Let, Scope, Statement
from warploom.ir.expr import TRUE, Const, Expr, Var, as_expr
from warploom.ir.kernel import ELECTED, Kernel
from warploom.ir.memory import SharedMemory
from warploom.layout.shared import SharedLayout

MAX_STATEMENTS = 50_000


class Builder:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.target = kernel, kernel.target
        self.block: Block = kernel.body
        self.span: Span | None = None
        self.groups: list[Group] = []
        self.emitted = 0

    @property
    def group(self) -> Group:
        if not self.kernel.warps:
            raise CompileError("the block's size is not known yet: set `self.attrs.warps` before this line")
        return self.groups[-1] if self.groups else self.kernel.whole_block()

    def emit(self, statement: Statement) -> None:
        self.emitted += 1
        if self.emitted > MAX_STATEMENTS:
            raise CompileError(f"the kernel unrolls to more than {MAX_STATEMENTS} statements: use a run-time loop")
        statement.span = statement.span or self.span
        self.block.append(statement)

    def require(self, feature: str, what: str) -> None:
        if not self.target.has(feature):
            raise CompileError(
                f"{self.target} has no {what}: branch on `self.target.has({feature!r})`, or use a portable operation"
            )

    def let(self, name: str, value: Expr) -> Expr:
        if isinstance(value, Const | Var):
            return value
        var = Var.naming(name, value)
        self.emit(Let(var, value))
        return var

    def check(self, condition: Expr, message: str, *values: Expr) -> None:
        if condition != TRUE:
            self.emit(Check(condition, message, values))

    def allocate_shared(self, dtype: DataType, layout: SharedLayout, name: str = "") -> SharedMemory:
        memory = SharedMemory(dtype, layout, self.span, name)
        self.kernel.shared_events.append(("allocate", memory))
        return memory

    @contextmanager
    def into(self, block: Block) -> Iterator[Block]:
        outer, self.block = self.block, block
        try:
            yield block
        finally:
            self.block = outer

    @contextmanager
    def _scope(self, member: Expr, size: int, starts: tuple[int, ...], thread: Expr, which: Expr) -> Iterator[Group]:
        """`thread` counts from the start of the group; inside the scope its range is known."""
        scope = Scope([], Group(size, starts, as_expr(0), which), member)
        self.emit(scope)
        lanes = self.target.warp_size
        with self.into(scope.body):
            if scope.group.is_whole(lanes):
                scope.group.thread = self._bounded("warp", thread // lanes, size // lanes) * lanes + self.kernel.lane
            else:
                scope.group.thread = self._bounded("thread", thread, size)
            self.groups.append(scope.group)
            try:
                yield scope.group
            finally:
                self.groups.pop()

    def _bounded(self, name: str, value: Expr, count: int) -> Expr:
        if count == 1 or (value.bounds[0] >= 0 and value.bounds[1] < count):
            return value if count > 1 else as_expr(0)
        var = Var(name, int32, (0, count - 1), value=value)
        self.emit(Let(var, value))
        return var

    @contextmanager
    def subgroup(self, begin: int, size: int) -> Iterator[Group]:
        parent, lanes = self.group, self.target.warp_size
        if not (begin >= 0 and size >= 1 and begin + size <= parent.size):
            raise CompileError(f"threads {begin} to {begin + size - 1} are not within the group of {parent.size}")
        if parent.is_whole(lanes) and begin % lanes == 0 and (size == 1 or size % lanes == 0):
            warp = parent.thread // lanes  # the same across a warp, which keeps branches and addresses uniform
            member = (warp >= begin // lanes) & (warp < -(-(begin + size) // lanes))
            member = member & ELECTED if size == 1 else member
        else:
            member = (parent.thread >= begin) & (parent.thread < begin + size)
        starts = tuple(start + begin for start in parent.starts)
        with self._scope(member, size, starts, parent.thread - begin, parent.which) as group:
            yield group

    @contextmanager
    def split_group(self, size: int) -> Iterator[Expr]:
        """Each slice of `size` threads becomes a group of its own. Gives a thread the number of its slice."""
        parent = self.group
        if size < 1 or parent.size % size:
            raise CompileError(f"the group's {parent.size} threads do not divide into groups of {size}")
        starts = tuple(start + offset for start in parent.starts for offset in range(0, parent.size, size))
        number = parent.thread // size
        with self._scope(TRUE, size, starts, parent.thread % size, parent.which * (parent.size // size) + number):
            yield number

    @contextmanager
    def one_thread(self) -> Iterator[None]:
        if self.group.size == 1:
            yield
        else:
            with self.subgroup(0, 1):
                yield
