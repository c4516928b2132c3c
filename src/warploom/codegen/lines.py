"""A kernel's source with `#line` directives, from which the vendor's profiler learns each instruction's Python line."""

from __future__ import annotations

import os
import re
from itertools import pairwise

from warploom.codegen.printer import Printer
from warploom.codegen.writer import Writer
from warploom.errors import Span
from warploom.ir.kernel import Kernel


def located_source(kernel: Kernel) -> str:
    printer = Printer(kernel)
    printer.c = _LocatingWriter(printer)
    source = printer.source()
    span = next((span for span in source.origins if span), None)
    lines: list[str] = []
    for (previous, line), origin in zip(pairwise(["", *source.text.split("\n")]), source.origins, strict=False):
        span = origin or span  # what the compiler added goes with the line before it
        located = line.startswith("#line ") or previous.startswith("#line ")
        lines.append(line if located else _located(line, span))
    return "\n".join(lines) + "\n"


def _located(text: str, span: Span | None) -> str:
    """Every line of the text counts as that one line of Python."""
    if span is None:
        return text
    path = re.sub(r'[^ -~]|["\\]', "_", os.path.abspath(span.file))  # ptxas reads no escapes in a file's name
    literal = path.replace("$", r"\044")  # which a device function's definition would expand
    return "\n".join(f'#line {span.line} "{literal}"\n{line}' for line in text.split("\n"))


class _LocatingWriter(Writer):
    """An inlined instruction is credited to the function that holds it, so each line gets functions of its own."""

    def __init__(self, printer: Printer) -> None:
        super().__init__(printer.kernel.target)
        self.printer = printer

    def define(self, name: str, definition: str) -> str:
        return super().define(name, _located(definition, self.printer.span))
