"""Runs the statements in a kernel's source: constant control flow at once, and run-time control flow into the IR."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from warploom import dtypes as t
from warploom.dtypes import DataType
from warploom.errors import CompileError
from warploom.ir import core
from warploom.ir import operators as op
from warploom.ir.core import Block
from warploom.ir.expr import Const, Expr, Var, apply, cast
from warploom.lang import mistakes
from warploom.lang.bindings import Cell, Frame, ScalarCell, TileCell, detached, named, scalar
from warploom.lang.control import Attributes, Range, Region, ThreadGroup
from warploom.lang.evaluator import Call, Evaluator
from warploom.lang.python_operators import OPERATORS
from warploom.lang.source import assigned_names, require_definition, rewrapped
from warploom.lang.values import RegisterTensor, Scalar, Value, coerce, index_expr, to_expr


class Leave(BaseException):
    """A `return`, `break` or `continue` that is settled while compiling."""

    def __init__(self, kind: type, value: Any = None) -> None:
        self.kind, self.value = kind, value


def _copies(loop: core.For) -> int:
    """How many times the C++ compiler is asked to repeat the body."""
    if loop.unroll != "all":
        return int(loop.unroll or 1)
    trips = (loop.stop - loop.start) // loop.step
    return max(1, trips.value) if isinstance(trips, Const) else 1


class Interpreter(Evaluator):
    def run_kernel(self, function: Any, arguments: Sequence[Any]) -> None:
        """Runs a Script's `__call__`, inside its decorators, on a value for each parameter after `self`."""
        require_definition(inspect.unwrap(function))
        body = self.inlinable(inspect.unwrap(function))
        assert body is not None
        ends: list[int] = []

        def outermost(*args: Any, **kwargs: Any) -> None:
            caller, self.builder.span = self.builder.span, None
            self.inline(body, mistakes.bind("__call__", body.signature, args, kwargs), None)
            self.builder.span = caller
            ends.append(self.builder.emitted)

        bound = body.signature.bind_partial()
        bound.arguments.update(zip(body.signature.parameters, [self.script, *arguments], strict=True))
        self.frame = Frame(body.file, {})
        with self.at(body.node):
            self.call(rewrapped(function, outermost), *bound.args, **bound.kwargs)
            went_on = ends and ends[0] != self.builder.emitted
            if went_on and any(isinstance(statement, core.Return) for statement in core.walk(self.builder.kernel.body)):
                raise CompileError("its decorator goes on after this kernel, which `return` ends: use an `if`")

    def run_body(self, body: list[ast.stmt]) -> Any:
        try:
            self.statements(body)
        except Leave as leave:
            return leave.value
        return None

    def statements(self, body: list[ast.stmt]) -> None:
        for node in body:
            with self.at(node):
                self.statement(node)

    def statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Expr(ast.YieldFrom(items)):
                self.iterate(self.value(items), self.frame.on_yield)
            case ast.Expr(ast.Name() | ast.Attribute() as expression) if callable(self.value(expression)):
                raise CompileError(f"this does nothing: call it, as `{ast.unparse(expression)}()`")
            case ast.Expr(expression):
                if isinstance(self.value(expression), Call | ThreadGroup | Range):
                    raise CompileError("this call has no effect by itself: it belongs in a `for` or `with` statement")
            case ast.Assign(targets, expression):
                value = self.assigned_value(expression, unpacked=isinstance(targets[0], ast.Tuple))
                for position, target in enumerate(targets):
                    self.bind(target, value.copy() if position and isinstance(value, RegisterTensor) else value)
            case ast.AnnAssign(target, annotation, expression) if expression is not None:
                self.declare(target, annotation, self.assigned_value(expression))
            case ast.AugAssign(target, kind, expression):
                self.update(target, OPERATORS[type(kind)], expression)
            case ast.If():
                self.branch(node)
            case ast.For(orelse=[]):
                self.for_loop(node)
            case ast.While(orelse=[]):
                self.while_loop(node)
            case ast.With():
                self.thread_groups(node)
            case ast.Break() | ast.Continue():
                self.leave_loop(node)
            case ast.Return(expression):
                self.leave_function(expression and self.value(expression))
            case ast.FunctionDef(name, decorator_list=[]):
                self.frame.write(name, self.closure(node))
            case ast.Assert(test, message):
                self.assertion(
                    self.value(test), str(self.value(message)) if message else f"`{ast.unparse(test)}` is false"
                )
            case ast.Raise() if len(self.frame.scopes) > 1:
                raise CompileError("a kernel cannot raise at run time: use `assert`, which the simulator checks")
            case ast.Raise(error) if error is not None:
                raise self.value(error)
            case ast.Pass() | ast.AnnAssign():
                pass
            case _:
                word = ast.unparse(node).split()[0].rstrip(":") + " ... else" * isinstance(node, ast.For | ast.While)
                raise CompileError(f"a kernel cannot use `{word}` here: move it to `__init__` or to module level")

    def assertion(self, test: Any, message: str) -> None:
        if isinstance(test, Value):
            self.builder.check(self.condition(test), message.replace("{", "{{").replace("}", "}}"))
        elif not test:
            raise CompileError(message)

    # ---- Assignment

    def assigned_value(self, node: ast.expr, unpacked: bool = False) -> Any:
        """Giving a tile a second name copies it."""
        if unpacked and isinstance(node, ast.Tuple) and not any(isinstance(item, ast.Starred) for item in node.elts):
            return tuple(self.assigned_value(item) for item in node.elts)
        value = self.value(node)
        return value.copy() if isinstance(node, ast.Name) and isinstance(value, RegisterTensor) else detached(value)

    def bind(self, target: ast.expr, value: Any, local: bool = False) -> None:
        match target:
            case ast.Name(name):
                if not local and name in self.frame.types and isinstance(value, Scalar | int | float):
                    value = Scalar(coerce(value, self.frame.types[name]))
                self.frame.write(name, value, local)
            case ast.Tuple(targets) | ast.List(targets):
                self.unpack(targets, list(value), local)
            case ast.Attribute(owner, name):
                self.set_attribute(self.value(owner), name, value)
            case ast.Subscript(owner, key):
                self.set_item(self.value(owner), self.value(key), value)

    def unpack(self, targets: list[ast.expr], items: list[Any], local: bool) -> None:
        for at, target in enumerate(targets):
            if isinstance(target, ast.Starred) and len(items) >= len(targets) - 1:
                end = len(items) - (len(targets) - 1 - at)
                targets, items = (
                    [*targets[:at], target.value, *targets[at + 1 :]],
                    [*items[:at], items[at:end], *items[end:]],
                )
        if len(items) != len(targets):
            raise CompileError(f"cannot unpack {len(items)} values into {len(targets)} names")
        for target, item in zip(targets, items, strict=True):
            self.bind(target, item, local)

    def declare(self, target: ast.expr, annotation: ast.expr, value: Any) -> None:
        dtype = self.value(annotation) if isinstance(annotation, ast.Name | ast.Attribute) else None
        if not isinstance(dtype, DataType):
            self.bind(target, value)
        elif isinstance(target, ast.Attribute):
            self.set_attribute(self.value(target.value), target.attr, value, dtype)
        else:
            if isinstance(target, ast.Name):
                self.frame.types[target.id] = dtype
            self.bind(target, Scalar(to_expr(scalar(value), dtype)))

    def update(self, target: ast.expr, operator: Any, expression: ast.expr) -> None:
        match target:
            case ast.Attribute(owner_node, name):
                owner = self.value(owner_node)
                self.set_attribute(owner, name, operator(self.attribute(owner, name), self.value(expression)))
            case ast.Subscript(owner_node, key_node):
                owner, key = self.value(owner_node), self.value(key_node)
                self.set_item(owner, key, operator(self.item(owner, key), self.value(expression)))
            case _:
                old, operand = self.value(target), self.value(expression)
                if type(old) is list and operator is OPERATORS[ast.Add] and (id(old), "") in self.births:
                    self.call(old.extend, operand)  # as in Python, its other names see the change
                else:
                    self.bind(target, detached(operator(old, operand)))

    def set_attribute(self, owner: Any, name: str, value: Any, dtype: DataType | None = None) -> None:
        held = vars(owner).get(name)
        if isinstance(owner, Attributes):
            setattr(owner, name, value)
        elif isinstance(held, Cell):
            held.write(value)
        elif hasattr(owner, name) and self.is_outer(owner, name if name in vars(owner) else ""):
            raise CompileError(
                f"`{name}` was set outside this run-time loop, branch or thread group, and is not a variable: "
                f"declare it with a type, as in `self.{name}: int32 = 0`"
            )
        else:
            if dtype is not None:
                value = ScalarCell(name, value, dtype)
            elif isinstance(value, RegisterTensor):
                value = TileCell(name, named(name, value))
            setattr(owner, name, named(name, value))
            self.births[id(owner), name] = owner, self.builder.block

    def set_item(self, owner: Any, key: Any, value: Any) -> None:
        if isinstance(owner, list | dict):
            self.check_mutation(owner)
        if self.special(owner, "__setitem__", key, value) is NotImplemented:
            owner[key] = value

    # ---- Control flow

    def condition(self, test: Any) -> Expr:
        if isinstance(test, RegisterTensor) and any(size > 1 for size in test.shape):
            raise CompileError(f"{test!r} is not one truth value: use `self.where`, `self.any` or `self.all`")
        return to_expr(scalar(test), t.boolean)

    @contextmanager
    def scope(self, block: Block, loop: str | None = None) -> Iterator[None]:
        """A run-time block. The names that it defines end with it."""
        frame = self.frame
        frame.scopes.append({})
        frame.loops.append(loop)
        with self.builder.into(block), suppress(Leave):  # it was emitted as a jump, and the rest of the block is dead
            yield
        frame.loops.pop()
        frame.end_scope()

    def branch(self, node: ast.If) -> None:
        test = self.value(node.test)
        if not isinstance(test, Value):
            return self.statements(node.body if test else node.orelse)
        branch = core.If(self.condition(test), [], [])
        self.frame.carry(assigned_names(node.body + node.orelse))
        self.builder.emit(branch)
        for body, block in zip((node.body, node.orelse), branch.blocks, strict=True):
            with self.scope(block):
                self.statements(body)

    def while_loop(self, node: ast.While) -> None:
        self.frame.carry(assigned_names(node.body))
        loop = core.Loop([])
        self.builder.emit(loop)
        with self.scope(loop.body, "run-time"):
            finished = apply(op.NOT, self.condition(self.value(node.test)))
            self.builder.emit(core.If(finished, [core.Break()]))
            self.statements(node.body)

    def for_loop(self, node: ast.For) -> None:
        items = self.value(node.iter)
        if isinstance(items, range):
            items = Range(items.start, items.stop, items.step)
        if (inlined := self.special(items, "__iter__")) is not NotImplemented:
            items = inlined
        if isinstance(items, Range | Call):
            self.frame.carry(assigned_names(node.body))
            frame, caller = self.frame, self.caller

            def body(item: Any) -> None:
                with (
                    self.inside(frame, caller),
                    self.scope(self.builder.block, "run-time" if isinstance(items, Range) else "generator"),
                ):
                    self.bind(node.target, item, local=True)
                    self.statements(node.body)

            return self.iterate(items, body)
        with self.unrolling(items) as values:
            self.unrolled_loop(node, values)

    def unrolled_loop(self, node: ast.For, items: list[Any]) -> None:
        self.frame.loops.append("unrolled")
        try:
            for item in items:
                self.bind(node.target, item, local=True)
                try:
                    self.statements(node.body)
                except Leave as leave:
                    if leave.kind is ast.Break:
                        break
                    if leave.kind is not ast.Continue:
                        raise
        finally:
            self.frame.loops.pop()

    def iterate(self, items: Any, body: Any) -> None:
        if isinstance(items, Call):
            items.run(body)
        elif isinstance(items, Range):
            loop = self.counted_loop(items)
            self.builder.emit(loop)
            with self.builder.into(loop.body), self.repeating(_copies(loop)):
                body(Scalar(loop.var))
        else:
            with self.unrolling(items) as values:
                for item in values:
                    body(item)

    def counted_loop(self, items: Range) -> core.For:
        bounds = [index_expr(bound, wide=True) for bound in (items.start, items.stop, items.step)]
        dtype = t.int64 if any(bound.dtype is t.int64 for bound in bounds) else t.int32
        start, stop, step = (cast(bound, dtype) for bound in bounds)
        if step == Const(0, dtype):
            raise CompileError("a range's step cannot be 0")
        self.builder.check(apply(op.NE, step, 0), "a range's step cannot be 0")
        low = start.bounds[0] if step.bounds[0] >= 0 else min(start.bounds[0], stop.bounds[0] + 1)
        high = start.bounds[1] if step.bounds[1] <= 0 else stop.bounds[1] - 1
        high = high if step.bounds[0] >= 0 else max(high, start.bounds[1])
        index = Var("index", dtype, (low, max(low, high)), (start + step * Var("trip", dtype)).multiple)
        return core.For([], index, start, stop, step, items.unroll)

    def thread_groups(self, node: ast.With) -> None:
        with ExitStack() as stack:
            for item in node.items:
                group = self.value(item.context_expr)
                if not isinstance(group, ThreadGroup):
                    raise CompileError(f"in a kernel `with` takes a thread group or a region, not {group!r}")
                if isinstance(group, Region):
                    stack.enter_context(group.enter())
                    continue
                self.frame.carry(assigned_names(node.body))
                entered = stack.enter_context(group.enter())
                stack.enter_context(self.scope(self.builder.block, "group"))
                if item.optional_vars is not None:
                    self.bind(item.optional_vars, Scalar(entered) if isinstance(entered, Expr) else None, local=True)
            self.statements(node.body)

    def leave_loop(self, node: ast.Break | ast.Continue) -> None:
        enclosing = [kind for kind in self.frame.loops if kind is not None]
        word = type(node).__name__.lower()
        if enclosing[-1] == "run-time":
            self.builder.emit(core.Break() if isinstance(node, ast.Break) else core.Continue())
            raise Leave(core.Break)
        if self.frame.loops[-1] == "unrolled":
            raise Leave(type(node))
        what = {"group": "a thread group", "generator": "a loop over a generator"}.get(
            enclosing[-1], "an unrolled loop at run time"
        )
        raise CompileError(f"`{word}` cannot leave {what}: put the rest of the body under an `if`")

    def leave_function(self, value: Any) -> None:
        b = self.builder
        if self.caller is None and value is not None:
            raise CompileError("a kernel returns nothing: store the result to a global view")
        if len(self.frame.scopes) > 1:
            if self.caller is not None:
                raise CompileError(
                    "an inlined function cannot return from inside a run-time block: "
                    "assign the result, and return it at the end"
                )
            if not b.group.is_whole(b.target.warp_size):
                raise CompileError(f"only whole warps can `return`, not {b.group}: put the rest under an `if`")
            b.emit(core.Return())
        raise Leave(ast.Return, value)
