"""Finds the syntax tree of a Python function, and answers questions about trees."""

from __future__ import annotations

import ast
import linecache
import sys
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import FunctionType
from typing import Any

from warploom.errors import CompileError

# Functions from these packages run as ordinary Python; all others are inlined from their source.
_NATIVE = {*sys.stdlib_module_names, "numpy", "torch"}
_CORE = ("warploom.lang", "warploom.layout", "warploom.ir", "warploom.dtypes", "warploom.targets", "warploom.runtime")


@lru_cache(maxsize=64)
def _definitions(source: str) -> dict[tuple[str, int], ast.FunctionDef]:
    found = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef))
    return {(node.name, min((d.lineno for d in node.decorator_list), default=node.lineno)): node for node in found}


def definition(function: Any) -> ast.FunctionDef | None:
    """The tree of a function that should be inlined. Lambdas and generated functions have none, and simply run."""
    if not isinstance(function, FunctionType):
        return None
    module, code = function.__globals__.get("__name__", ""), function.__code__
    if module.partition(".")[0] in _NATIVE or module.startswith(_CORE):
        return None
    source = "".join(linecache.getlines(code.co_filename, function.__globals__))
    return _definitions(source).get((code.co_name, code.co_firstlineno))


def require_definition(function: Any) -> ast.FunctionDef:
    node = definition(function)
    if node is None:
        raise CompileError(
            f"cannot find the source of {function.__qualname__}: define the kernel in a file or a notebook"
        )
    return node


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
