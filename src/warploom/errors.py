"""The errors that warploom raises, and the source positions that they point at."""

from __future__ import annotations

import linecache
from dataclasses import dataclass


@dataclass(frozen=True)
class Span:
    """A line of kernel source, with the chain of calls that inlined it."""

    file: str
    line: int
    caller: Span | None = None

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def __str__(self) -> str:
        here = f"  {self.file}:{self.line}\n    {self.text}"
        return here if self.caller is None else f"{here}\n  called from {str(self.caller).lstrip()}"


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
