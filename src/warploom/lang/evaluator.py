"""Evaluates the expressions in a kernel's source, and inlines the functions that they call."""

from __future__ import annotations

import ast
import builtins
import inspect
import math
from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from types import FunctionType, MethodType
from typing import Any

from warploom import dtypes as t
from warploom.errors import CompileError, Span
from warploom.ir.builder import Builder
from warploom.ir.core import Block, If, Let
from warploom.lang import mistakes, source
from warploom.lang.bindings import CarriedList, Cell, Frame, ScalarCell, cell_for, named, scalar, stored
from warploom.lang.control import MAX_UNROLL, Range
from warploom.lang.python_operators import OPERATORS, RUN_TIME_BUILTINS
from warploom.lang.values import Value, select, to_expr

MAX_CALL_DEPTH = 40
MUTATORS = {"append", "extend", "insert", "pop", "remove", "clear", "update", "add", "sort", "reverse", "setdefault"}


@dataclass
class Function:
    """A function whose calls are inlined."""

    evaluator: Evaluator
    node: ast.FunctionDef | ast.Lambda
    signature: inspect.Signature
    file: str
    outer: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = Call(self, mistakes.bind(getattr(self.node, "name", "lambda"), self.signature, args, kwargs))
        return call if source.is_generator(self.node) else call.run()


@dataclass
class Call:
    """A generator runs when a `for` statement takes it: each `yield` becomes a copy of the loop's body."""

    function: Function
    arguments: dict[str, Any]

    def run(self, on_yield: Callable[[Any], None] | None = None) -> Any:
        return self.function.evaluator.inline(self.function, self.arguments, on_yield)

    def __iter__(self) -> Iterator[Any]:
        raise CompileError("in a kernel, a generator can only be the subject of a `for` statement")


@dataclass
class Enumerated(Call):
    """`enumerate` of a generator, whose items are counted at run time."""

    start: Any = 0

    def run(self, on_yield: Callable[[Any], None] | None = None) -> Any:
        count = ScalarCell("count", self.start)

        def counted(item: Any) -> None:
            assert on_yield is not None
            on_yield((count.read(), item))
            count.write(count.read() + 1)

        return super().run(counted)


class Evaluator:
    def __init__(self, builder: Builder, script: Any) -> None:
        self.builder, self.script = builder, script
        self.frame = Frame("", {})
        self.caller: Span | None = None
        self.depth = 0
        self.copies = 1  # of the current line, by the unrolled loops around it
        # The run-time block in which each list, object or attribute was made. Each entry keeps its owner alive.
        self.births: dict[tuple[int, str], tuple[Any, Block]] = {}

    def run_body(self, body: list[ast.stmt]) -> Any:
        raise NotImplementedError

    def bind(self, target: ast.expr, value: Any, local: bool = False) -> None:
        raise NotImplementedError

    @contextmanager
    def at(self, node: ast.stmt | ast.expr) -> Iterator[None]:
        """What is emitted, or goes wrong, inside belongs to this line."""
        outer, self.builder.span = self.builder.span, Span(self.frame.file, node.lineno, self.caller)
        try:
            yield
        except CompileError as error:
            error.span = error.span or self.builder.span
            raise
        except Exception as error:
            raise CompileError(mistakes.explained(error, self.script), self.builder.span) from error
        finally:
            self.builder.span = outer

    @contextmanager
    def inside(self, frame: Frame, caller: Span | None) -> Iterator[None]:
        outer, (self.frame, self.caller) = (self.frame, self.caller), (frame, caller)
        try:
            yield
        finally:
            self.frame, self.caller = outer

    # ---- Calls

    def inlinable(self, function: Any) -> Function | None:
        node = source.definition(function)
        if node is None:
            return None
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        names = ChainMap({name: cell.cell_contents for name, cell in cells}, function.__globals__, vars(builtins))
        signature = inspect.signature(function, follow_wrapped=False)
        return Function(self, node, signature, function.__code__.co_filename, names)

    def inline(self, function: Function, arguments: dict[str, Any], on_yield: Any) -> Any:
        if self.depth == MAX_CALL_DEPTH:
            raise CompileError(
                f"calls are inlined, and these nest more than {MAX_CALL_DEPTH} deep: is this recursion endless?"
            )
        frame = Frame(function.file, function.outer, on_yield=on_yield)
        frame.scopes[0].update({name: named(name, value) for name, value in arguments.items()})
        frame.scopes[0]["<first argument>"] = next(iter(arguments.values()), None)
        self.depth += 1
        with self.inside(frame, self.builder.span):
            body = function.node.body
            result = self.run_body(body) if isinstance(body, list) else self.value(body)
        self.depth -= 1
        return result

    def call(self, callee: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(callee, MethodType):
            return self.call(callee.__func__, callee.__self__, *args, **kwargs)
        if function := self.inlinable(callee):
            return function(*args, **kwargs)
        if isinstance(callee, FunctionType) and (function := self.inlinable(inspect.unwrap(callee))):
            return source.rewrapped(callee, function)(*args, **kwargs)  # under a library's decorator
        is_class = isinstance(callee, type) and not issubclass(callee, BaseException)
        if is_class and (function := self.inlinable(inspect.getattr_static(callee, "__init__"))):
            instance: Any = object.__new__(callee)
            self.births[id(instance), ""] = instance, self.builder.block
            function(instance, *args, **kwargs)
            return instance
        if function := self.inlinable(inspect.getattr_static(type(callee), "__call__", None)):
            return function(callee, *args, **kwargs)
        if callee is super and not args:
            return super(self.frame.read("__class__"), self.frame.read("<first argument>"))
        if callee is enumerate and args and type(args[0]) is Call:
            return Enumerated(args[0].function, args[0].arguments, *args[1:], **kwargs)
        if callee is print:
            raise CompileError("`print` would run only while compiling: use `self.printf` or `self.print_tensor`")
        owner = getattr(callee, "__self__", None)
        if mutating := isinstance(owner, list | dict | set) and callee.__name__ in MUTATORS:
            self.check_mutation(owner)
        # A class may keep its arguments. Those of `zip`, `list` and the like only pass through on their way to a name.
        if mutating or (isinstance(callee, type) and callee.__module__ not in ("builtins", "itertools")):
            args, kwargs = stored(args), stored(kwargs)
        flat = [
            item for arg in args for item in (arg if isinstance(arg, list | tuple) and callee is not bool else [arg])
        ]
        if any(callee is name for name in RUN_TIME_BUILTINS) and any(isinstance(item, Value) for item in flat):
            callee = RUN_TIME_BUILTINS[callee]
        try:
            result = callee(*args, **kwargs)
        except TypeError:
            mistakes.check_call(callee, args, kwargs)
            raise
        if isinstance(result, range) and result[MAX_UNROLL:]:  # too long to walk while compiling
            return Range(result.start, result.stop, result.step)
        return self.born(result)

    def special(self, owner: Any, method: str, *args: Any) -> Any:
        """The result of an inlined special method such as `__getitem__`, or NotImplemented if there is none."""
        function = self.inlinable(inspect.getattr_static(type(owner), method, None))
        return function(owner, *args) if function else NotImplemented

    def born(self, value: Any) -> Any:
        if isinstance(value, list | dict | set):
            self.births.setdefault((id(value), ""), (value, self.builder.block))
        return value

    def is_outer(self, owner: Any, attribute: str = "") -> bool:
        """Whether it was made outside the current run-time block, which may run any number of times."""
        return self.births.get((id(owner), attribute), (owner, self.builder.kernel.body))[1] is not self.builder.block

    def check_mutation(self, container: Any) -> None:
        if isinstance(container, CarriedList):
            raise CompileError("a list that a run-time block assigns cannot change in place: assign it a new list")
        if self.is_outer(container):
            raise CompileError(
                f"a {type(container).__name__} exists only while compiling, so it cannot change inside a run-time "
                "loop, branch or thread group: use a register tile, or `static_range`"
            )

    def attribute(self, owner: Any, name: str) -> Any:
        declared = inspect.getattr_static(type(owner), name, None)
        if isinstance(declared, property) and (getter := self.inlinable(declared.fget)):
            return getter(owner)
        if isinstance(owner, super) and name == "__call__" and hasattr(owner, "_body"):  # a parent's kernel
            return MethodType(owner._body, self.frame.read("<first argument>"))
        value = getattr(owner, name)
        return value.read() if isinstance(value, Cell) else value

    def item(self, owner: Any, key: Any) -> Any:
        value = self.special(owner, "__getitem__", key)
        return owner[key] if value is NotImplemented else value

    def signature(self, arguments: ast.arguments) -> inspect.Signature:
        parameter, positional = inspect.Parameter, arguments.posonlyargs + arguments.args
        defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
        groups: list[tuple[Any, Any]] = [
            (parameter.POSITIONAL_OR_KEYWORD, zip(positional, defaults, strict=True)),
            (parameter.VAR_POSITIONAL, [(arguments.vararg, None)]),
            (parameter.KEYWORD_ONLY, zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)),
            (parameter.VAR_KEYWORD, [(arguments.kwarg, None)]),
        ]
        return inspect.Signature(
            [
                parameter(name.arg, kind, default=parameter.empty if default is None else stored(self.value(default)))
                for kind, pairs in groups
                for name, default in pairs
                if name is not None
            ]
        )

    def closure(self, node: ast.FunctionDef | ast.Lambda) -> Function:
        return Function(self, node, self.signature(node.args), self.frame.file, self.frame)

    # ---- Expressions

    def value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self.frame.read(name)
            case ast.Attribute(owner, name):
                return self.attribute(self.value(owner), name)
            case ast.Subscript(owner, key):
                return self.item(self.value(owner), self.value(key))
            case ast.Slice(lower, upper, step):
                return slice(*(part and self.value(part) for part in (lower, upper, step)))
            case ast.BinOp(left, kind, right):
                return self.born(OPERATORS[type(kind)](self.value(left), self.value(right)))
            case ast.UnaryOp(kind, operand):
                return OPERATORS[type(kind)](self.value(operand))
            case ast.Compare(left, kinds, rights):
                return self.compare(self.value(left), kinds, rights)
            case ast.BoolOp(kind, [first, *others]):
                rest = others[0] if len(others) == 1 else ast.BoolOp(kind, others)
                return self.short_circuit(kind, self.value(first), lambda: self.value(rest))
            case ast.IfExp(test, then, otherwise):
                return self.choose(self.value(test), lambda: self.value(then), lambda: self.value(otherwise))
            case ast.Call(callee, args, keywords):
                with self.at(node):
                    function, values = self.callee(callee), self.values(args)
                    return self.call(function, *values, **self.mapping([(k.arg, k.value) for k in keywords]))
            case ast.Tuple(items):
                return tuple(self.values(items))
            case ast.List(items):
                return self.born(self.values(items))
            case ast.Dict(keys, items):
                return self.born(self.mapping([(key and self.value(key), item) for key, item in zip(keys, items)]))
            case ast.ListComp(element, clauses) | ast.GeneratorExp(element, clauses):
                return self.born(self.comprehension(element, clauses))
            case ast.DictComp(key, item, clauses):
                return self.born(dict(self.comprehension(ast.Tuple([key, item]), clauses)))
            case ast.Lambda():
                return self.closure(node)
            case ast.JoinedStr(parts):
                return "".join(self.value(part) for part in parts)
            case ast.FormattedValue(item, conversion, spec):
                shown = self.value(item)
                return format(repr(shown) if conversion == ord("r") else shown, self.value(spec) if spec else "")
            case ast.Yield(item) if self.frame.on_yield:
                return self.frame.on_yield(item and self.value(item))
        raise CompileError(
            f"a kernel cannot use `{ast.unparse(node)}`: compute it in `__init__`, or say it more plainly"
        )

    def callee(self, node: ast.expr) -> Any:
        if not isinstance(node, ast.Attribute):
            return self.value(node)
        owner = self.value(node.value)
        try:
            return self.attribute(owner, node.attr)
        except AttributeError:
            raise CompileError(mistakes.missing(owner, node.attr, self.script, is_called=True)) from None

    def values(self, nodes: list[ast.expr]) -> list[Any]:
        groups = (self.value(node.value) if isinstance(node, ast.Starred) else [self.value(node)] for node in nodes)
        return [item for group in groups for item in group]

    def mapping(self, pairs: list[tuple[Any, ast.expr]]) -> dict[Any, Any]:
        result: dict[Any, Any] = {}
        for key, node in pairs:
            result.update(self.value(node) if key is None else {key: self.value(node)})
        return result

    @contextmanager
    def repeating(self, copies: int) -> Iterator[None]:
        outer = self.copies
        if outer * copies > MAX_UNROLL:
            raise CompileError(
                f"this line would be unrolled more than {MAX_UNROLL} times, counting the loops around it: "
                "use a plain `range` for a run-time loop"
            )
        self.copies *= copies
        try:
            yield
        finally:
            self.copies = outer

    @contextmanager
    def unrolling(self, iterable: Any) -> Iterator[list[Any]]:
        items = list(islice(iterable, MAX_UNROLL + 1))
        with self.repeating(len(items)):
            yield items

    def comprehension(self, element: ast.expr, clauses: list[ast.comprehension]) -> list[Any]:
        if not clauses:
            return [self.value(element)]
        results = []
        with self.unrolling(self.value(clauses[0].iter)) as items:
            for item in items:
                with self.inside(Frame(self.frame.file, self.frame), self.caller):
                    self.bind(clauses[0].target, item, local=True)
                    if all(self.value(test) for test in clauses[0].ifs):
                        results += self.comprehension(element, clauses[1:])
        return results

    def compare(self, left: Any, kinds: list[ast.cmpop], rights: list[ast.expr]) -> Any:
        right = self.value(rights[0])
        holds = OPERATORS[type(kinds[0])](left, right)
        if len(kinds) == 1:
            return holds
        return self.short_circuit(ast.And(), holds, lambda: self.compare(right, kinds[1:], rights[1:]))

    def short_circuit(self, kind: ast.boolop, left: Any, right: Callable[[], Any]) -> Any:
        def later() -> Any:
            value = right()
            return False if value is None and _is_one_value(left) else value  # as a call that only stores gives

        sides = [later, lambda: left]
        return self.choose(left, *(sides if isinstance(kind, ast.And) else sides[::-1]))

    def choose(self, test: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        """`then() if test else otherwise()`. A side with effects runs only when it is chosen."""
        if not isinstance(test, Value):
            return then() if test else otherwise()
        if not _is_one_value(test):
            return select(test, then(), otherwise())
        b, condition = self.builder, scalar(test)
        branch = If(to_expr(condition, t.boolean), [], [])
        values = []
        for side, block in zip((then, otherwise), branch.blocks, strict=True):
            with b.into(block):
                values.append(side())
        if all(isinstance(statement, Let) for block in branch.blocks for statement in block):
            b.block += [*branch.then, *branch.otherwise]
            return select(test if test.shape else condition, *values)
        if values[0] is None and values[1] is None:
            return b.emit(branch)
        result = cell_for(values, test.shape)
        b.emit(branch)
        for value, block in zip(values, branch.blocks, strict=True):
            with b.into(block):
                result.write(value)
        return result.read()


def _is_one_value(test: Any) -> bool:
    return isinstance(test, Value) and math.prod(test.shape) == 1
