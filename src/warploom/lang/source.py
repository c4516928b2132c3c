"""Finds the syntax tree of a Python function, and answers questions about trees."""

from __future__ import annotations

import ast
import inspect
import linecache
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from types import CellType, CodeType, FunctionType
from typing import Any

from warploom.errors import CompileError

# Functions from the standard library and from these packages run as ordinary Python. All others are inlined.
_NATIVE = ("numpy", "torch")
_CORE = ("warploom.lang", "warploom.layout", "warploom.ir", "warploom.dtypes", "warploom.targets", "warploom.runtime")
_STANDARD_LIBRARY = os.path.dirname(os.__file__)


def _is_inlined(function: Any) -> bool:
    if not isinstance(function, FunctionType):
        return False
    module, file = function.__globals__.get("__name__", ""), function.__globals__.get("__file__") or ""
    package = module.partition(".")[0]
    is_standard = package in sys.stdlib_module_names and file.startswith(os.path.join(_STANDARD_LIBRARY, package))
    return not (is_standard or package in _NATIVE or module.startswith(_CORE))


# ---- The text that was imported. Python does not keep it, and a file may be edited while a program runs.

_STARTED = time.time()
_TEXTS: dict[str, dict[str, None]] = defaultdict(dict)  # each file's versions, the latest last


def _read(function: FunctionType) -> str:
    file = function.__code__.co_filename
    linecache.checkcache(file)
    text = "".join(linecache.getlines(file, function.__globals__))
    _TEXTS[file].pop(text, None)
    _TEXTS[file][text] = None
    return text


def remember(members: Iterable[Any]) -> None:
    """Keeps the present text of the files of a new class's methods, and of the functions that their modules name."""
    methods = [member for member in members if isinstance(member, FunctionType)]
    methods = [method for method in map(inspect.unwrap, methods) if _is_inlined(method)]
    modules = {id(method.__globals__): method.__globals__ for method in methods}.values()
    helpers = [value for names in modules for value in names.values() if type(value) is FunctionType]
    for function in {one.__code__.co_filename: one for one in filter(_is_inlined, helpers + methods)}.values():
        _read(function)


def _may_have_changed(file: str, present: str) -> bool:
    try:
        return os.stat(file).st_ctime > _STARTED
    except OSError:  # it was deleted, or is a notebook's cell, which never changes
        return not present and any(_TEXTS[file])


@lru_cache(maxsize=64)
def _compiled(text: str) -> frozenset[CodeType]:
    def nested(code: CodeType) -> list[CodeType]:
        return [code, *(inner for part in code.co_consts if isinstance(part, CodeType) for inner in nested(part))]

    try:
        return frozenset(nested(compile(text, "", "exec", dont_inherit=True)))
    except SyntaxError:
        return frozenset()


def _imported_text(function: FunctionType) -> str:
    code, present = function.__code__, _read(function)
    if not _may_have_changed(code.co_filename, present):  # import hooks, such as pytest's, would fail the next test
        return present
    for text in reversed(list(_TEXTS[code.co_filename])):
        if code in _compiled(text):
            return text
    raise CompileError(
        f"{code.co_filename} has changed since `{function.__qualname__}` was imported from it: "
        "reload the module, or start again"
    )


# ---- Trees


def _mangle(node: ast.AST, owner: str = "") -> None:
    """Renames `__private` within a class, as Python's compiler does."""
    for field in ("id", "attr", "arg", "name") if owner and not isinstance(node, ast.keyword) else ():
        name = getattr(node, field, None)
        if isinstance(name, str) and name.startswith("__") and not name.endswith("__"):
            setattr(node, field, f"_{owner}{name}")
    for child in ast.iter_child_nodes(node):
        _mangle(child, node.name.lstrip("_") if isinstance(node, ast.ClassDef) else owner)


@lru_cache(maxsize=64)
def _definitions(text: str) -> dict[tuple[str, int], ast.FunctionDef]:
    tree = ast.parse(text)
    found = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    starts = {(node.name, min((d.lineno for d in node.decorator_list), default=node.lineno)): node for node in found}
    _mangle(tree)
    return starts


def definition(function: Any) -> ast.FunctionDef | None:
    """The tree of a function that should be inlined. Lambdas and generated functions have none, and simply run."""
    if not _is_inlined(function) or function.__code__.co_name == "<lambda>":
        return None
    return _definition(function, function.__code__)


@lru_cache(maxsize=1024)
def _definition(function: FunctionType, code: CodeType) -> ast.FunctionDef | None:
    """A notebook that reloads a module gives old functions new code, so both are the key."""
    return _definitions(_imported_text(function)).get((code.co_name, code.co_firstlineno))


def require_definition(function: Any) -> ast.FunctionDef:
    node = definition(function)
    if node is None:
        raise CompileError(
            f"cannot find the source of {function.__qualname__}: define the kernel in a file or a notebook"
        )
    return node


def rewrapped(decorated: Any, core: Callable[..., Any]) -> Any:
    """The same decorators, around `core` in place of the function that they were given."""
    inner = getattr(decorated, "__wrapped__", None)
    if inner is None:
        return core
    cells = getattr(decorated, "__closure__", None) or ()
    if not any(cell.cell_contents is inner for cell in cells):
        name = decorated.__code__.co_qualname if isinstance(decorated, FunctionType) else type(decorated).__name__
        raise CompileError(
            f"a kernel cannot see through `{name}`, which decorates `{inner.__qualname__}`: "
            "a decorator must return a function that calls the one it was given"
        )
    closure = tuple(CellType(rewrapped(inner, core)) if cell.cell_contents is inner else cell for cell in cells)
    wrapper = FunctionType(decorated.__code__, decorated.__globals__, None, decorated.__defaults__, closure)
    wrapper.__kwdefaults__ = decorated.__kwdefaults__
    return wrapper


def _own_nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """The nodes that belong to this function, and not to one nested in it."""
    for node in nodes:
        yield node
        if not isinstance(node, ast.FunctionDef | ast.Lambda | ast.ClassDef):
            yield from _own_nodes(ast.iter_child_nodes(node))


def assigned_names(body: Iterable[ast.AST]) -> list[str]:
    """The names that these statements assign. Loop indices do not count, being local to their loops."""
    targets: list[ast.AST] = []
    for node in _own_nodes(body):
        if isinstance(node, ast.Assign):
            targets += node.targets
        elif isinstance(node, ast.AugAssign | ast.AnnAssign):
            targets.append(node.target)
    names = (node for node in _own_nodes(targets) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
    return list(dict.fromkeys(name.id for name in names))


def is_generator(node: ast.FunctionDef | ast.Lambda) -> bool:
    body = node.body if isinstance(node.body, list) else [node.body]
    return any(isinstance(part, ast.Yield | ast.YieldFrom) for part in _own_nodes(body))
