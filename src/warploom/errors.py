"""The errors that warploom raises, and the source positions that they point at."""

from __future__ import annotations

import linecache
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath


@dataclass(frozen=True)
class Span:
    """A line of kernel source, with the chain of calls that inlined it."""

    file: str
    line: int
    caller: Span | None = None

    @property
    def place(self) -> str:
        return f"{PurePath(self.file).name}:{self.line}"

    @property
    def text(self) -> str:
        """The line and, if it leaves a bracket open, the few that continue it."""
        text = ""
        for line in range(self.line, self.line + 8):
            more = linecache.getline(self.file, line).strip()
            text += more if text.endswith(("(", "[")) or more.startswith((")", "]")) else f" {more}"
            if sum(map(text.count, "([")) <= sum(map(text.count, ")]")):
                return text.strip()
        return linecache.getline(self.file, self.line).strip()

    def __str__(self) -> str:
        here = f"  {self.file}:{self.line}\n    {self.text}"
        return here if self.caller is None else f"{here}\n  called from {str(self.caller).lstrip()}"


def call_chain(span: Span | None) -> Iterator[Span]:
    """The line, and then each line that called it."""
    while span is not None:
        yield span
        span = span.caller


class Error(Exception):
    """The base of every warploom error."""


class ArgumentError(Error, ValueError):
    """An argument has the wrong shape, device or value."""


class ArgumentTypeError(Error, TypeError):
    """An argument has the wrong type or dtype."""


class CheckpointError(ArgumentError):
    """A checkpoint is damaged, contradicts its config, or is in an unsupported format."""


class ToolchainError(Error):
    """The compiler or driver for a target is not installed."""


class LaunchError(Error):
    """The GPU driver refused a call."""


class CompileError(Error):
    """A mistake in a kernel. It picks up its line as it leaves the statement that caused it."""

    def __init__(self, message: str, span: Span | None = None) -> None:
        super().__init__(message)
        self.message, self.span = message, span

    def __str__(self) -> str:
        return self.message if self.span is None else f"{self.message}\n{self.span}"


class SimulationError(Error):
    """The simulator found a fault in a kernel."""


class RaceError(SimulationError):
    """Two operations conflict and nothing orders them."""


class DeadlockError(SimulationError):
    """Some threads can never go on."""


class MemoryAccessError(SimulationError):
    """An access is out of bounds or misaligned, or an uninitialised value reached global memory."""
