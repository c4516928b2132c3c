"""A kernel's Python and C++ as highlighted lines that name each other."""

from __future__ import annotations

import ast
import linecache
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import NamedTuple

from pygments.lexers import get_lexer_by_name
from pygments.token import Token

from warploom.codegen.printer import Source
from warploom.errors import Span, call_chain

_STYLES = {Token.Comment: "comment", Token.Keyword: "keyword", Token.String: "string", Token.Number: "number"}


class Line(NamedTuple):
    number: int
    tokens: list[tuple[str, str]]  # (style, text)
    keys: str  # of the Python lines that it is, or comes from


def _highlighted(text: str, language: str) -> list[list[tuple[str, str]]]:
    lines: list[list[tuple[str, str]]] = [[]]
    for kind, token in get_lexer_by_name(language, stripnl=False).get_tokens(text):
        style = next((style for family, style in _STYLES.items() if kind in family), "")
        for at, part in enumerate(token.split("\n")):
            lines += [[]] if at else []
            lines[-1].append((style, part))
    return lines


class Listings:
    def __init__(self, source: Source, others: Iterable[Span | None]) -> None:
        """`others` are further lines that the page points at."""
        self.source = source
        self.lines: dict[str, set[int]] = defaultdict(set)  # by file, the kernel's own first
        for span in *source.origins, *others:
            for link in reversed(list(call_chain(span))):
                self.lines[link.file].add(link.line)

    def keys(self, span: Span | None) -> str:
        return " ".join(f"{list(self.lines).index(link.file)}-{link.line}" for link in call_chain(span))

    def cpp(self) -> tuple[list[Line], list[Line]]:
        """The helpers, and the kernel."""
        tokens = _highlighted(self.source.text, "cpp")
        lines = [Line(at + 1, tokens[at], self.keys(span)) for at, span in enumerate(self.source.origins)]
        entry = next(at for at, text in enumerate(self.source.text.split("\n")) if text.startswith('extern "C"'))
        return lines[:entry], lines[entry:]

    def python(self) -> Iterator[tuple[str, list[Line]]]:
        """Each function that has a part in the kernel, with its file's name."""
        for file, used in self.lines.items():
            text = "".join(linecache.getlines(file))
            tokens = _highlighted(text, "python")
            for extent in _functions(ast.parse(text)):
                if used.intersection(extent):
                    keys = (self.keys(Span(file, line)) if line in used else "" for line in extent)
                    yield PurePath(file).name, [Line(at, tokens[at - 1], key) for at, key in zip(extent, keys)]


def _functions(node: ast.AST) -> Iterator[range]:
    """The lines of each outermost function."""
    if isinstance(node, ast.FunctionDef | ast.Lambda):
        yield range(node.lineno, (node.end_lineno or node.lineno) + 1)
    else:
        for child in ast.iter_child_nodes(node):
            yield from _functions(child)
