"""A kernel's source with `#line` directives, from which the vendor's profiler learns each instruction's Python line."""

from __future__ import annotations

import os
import re

from warploom.codegen.printer import Printer
from warploom.codegen.writer import Writer
from warploom.errors import Span
from warploom.ir.kernel import Kernel


def located_source(kernel: Kernel) -> str:
    return _LocatingPrinter(kernel).source().text


def _located(text: str, span: Span | None) -> str:
    """Every line of the text counts as that one line of Python."""
    if span is None:
        return f'#line 1 "generated"\n{text}'
    path = re.sub(r'[^ -~]|["\\]', "_", os.path.abspath(span.file))  # ptxas reads no escapes in a file's name
    literal = path.replace("$", r"\044")  # which a device function's definition would expand
    return "\n".join(f'#line {span.line} "{literal}"\n{line}' for line in text.split("\n"))


class _LocatingPrinter(Printer):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.c = _LocatingWriter(self)

    def line(self, text: str) -> None:
        self.lines.append((_located("  " * self.depth + text, self.span), self.span))


class _LocatingWriter(Writer):
    """An inlined instruction is credited to the function that holds it, so each line gets functions of its own."""

    def __init__(self, printer: Printer) -> None:
        super().__init__(printer.kernel.target)
        self.printer = printer

    def define(self, name: str, definition: str) -> str:
        return super().define(name, _located(definition, self.printer.span))

    def definitions(self) -> list[str]:
        return [*super().definitions(), _located("", None)]
