"""Runs a user's script with its kernel calls handed to one of the workbench's commands."""

from __future__ import annotations

import itertools
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from torch.overrides import TorchFunctionMode

import warploom
from warploom.cli.written_calls import WrittenCall
from warploom.codegen.names import identifier
from warploom.errors import ArgumentError, Error
from warploom.runtime import modes
from warploom.runtime.built import BuiltKernel
from warploom.runtime.call import Call
from warploom.sim.grid import Observer


class ScriptError(Error):
    """The script failed in its own code."""


@dataclass(frozen=True)
class UserScript:
    path: Path
    arguments: Sequence[str] = ()
    sms: int | None = None
    calls: Sequence[str] = ()  # made in place of its own

    def run(self, target: str | None, on_call: Callable[[Call], None]) -> None:
        """With the tensors that it means for a GPU on the CPU."""

        def intercept(call: Call) -> None:
            for name, tensor in call.arguments.tensors.items():
                if tensor.device.type != "cpu":
                    raise ArgumentError(
                        f"`{name}` of {call.name} is on {tensor.device}: simulating needs it on the CPU"
                    )
            on_call(call)

        with (
            modes.simulate(target, sms=self.sms),
            patch.object(torch.cuda, "synchronize", lambda device=None: None),
            _CpuForGpu(),
        ):
            self.run_as_it_is(intercept)

    def run_as_it_is(self, on_call: Callable[[Call], None]) -> None:
        """As `python` would run it, but in this process."""
        calls = [WrittenCall(text) for text in self.calls]
        with (
            modes.setting(modes.INTERCEPTOR, on_call),
            patch.object(sys, "argv", [str(self.path), *self.arguments]),
            patch.object(sys, "path", [str(self.path.resolve().parent), *sys.path]),
        ):
            try:
                names = runpy.run_path(str(self.path), run_name="<script>" if calls else "__main__")
                for call in calls:
                    call.make(names)
            except Error:
                raise
            except SystemExit as ending:
                if ending.code:
                    raise ScriptError(f"{self.path} exited with {ending.code!r}") from None
            except Exception as error:
                raise ScriptError(f"{self.path} failed:\n{_users_traceback(error)}") from error


def nothing_launched(caller: Path | str) -> Error:
    return ArgumentError(f"{caller} calls no kernel: it must call each one when it is run, or `--call` must")


class _CpuForGpu(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def moved(value: Any) -> Any:
            return "cpu" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value

        if function is torch.Tensor.cuda:
            return args[0]
        named = {name: moved(value) if name == "device" else value for name, value in (kwargs or {}).items()}
        return function(*(map(moved, args) if function is torch.Tensor.to else args), **named)


def _users_traceback(error: Exception) -> str:
    report, ours = traceback.TracebackException.from_exception(error), str(Path(__file__).parent)
    while report.stack and (report.stack[0].filename.startswith(ours) or "runpy" in report.stack[0].filename):
        del report.stack[0]
    return "".join(report.format()).rstrip()


def call_site() -> str:
    """The innermost line of the user's that led here."""
    ours = tuple(str(Path(package.__file__ or "").parent) for package in (warploom, torch))
    frame = next(frame for frame in reversed(traceback.extract_stack()) if not frame.filename.startswith(ours))
    return f"{frame.filename}:{frame.lineno}"


def settings(values: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in values.items())


@contextmanager
def watching(title: str, also: Observer | None = None) -> Iterator[Observer]:
    """An observer that shows on a terminal how many blocks have finished."""
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(
        *columns, console=console, transient=True, redirect_stdout=sys.stdout.isatty(), disable=not console.is_terminal
    ) as progress:
        task, shown = progress.add_task(f"{title}: blocks", total=None), -1

        def observe(warp: Any, instruction: Any) -> None:
            nonlocal shown
            if warp.grid.finished_blocks != shown:
                shown = warp.grid.finished_blocks
                progress.update(task, completed=shown, total=warp.grid.blocks)
            if also is not None:
                also(warp, instruction)

        yield observe


class Kernels:
    """Names each different kernel that a script calls, or those of one class."""

    def __init__(self, only: str | None) -> None:
        self.only = only
        self.names: dict[str, str] = {}  # by source
        self.classes: dict[str, None] = {}

    def new_name(self, call: Call, built: BuiltKernel) -> str | None:
        """A name that no other has, at a wanted kernel's first call."""
        self.classes[call.name] = None
        if self.only not in (None, call.name) or built.source in self.names:
            return None
        base, taken = identifier(call.name), {name.lower() for name in self.names.values()}
        numbered = (f"{base}_{number}" if number > 1 else base for number in itertools.count(1))
        return self.names.setdefault(built.source, next(name for name in numbered if name.lower() not in taken))

    def require_some(self, caller: Path | str) -> None:
        if not self.classes:
            raise nothing_launched(caller)
        if not self.names:
            raise ArgumentError(f"{caller} calls no kernel named {self.only!r}, only {', '.join(self.classes)}")


def each_kernel(
    script: UserScript, target: str | None, only: str | None, dry: bool, visit: Callable[[Call, BuiltKernel, str], None]
) -> None:
    """Visits each different kernel that the script calls, or those of one class, with a name that no other has.

    The visitor sees the first call, which it must simulate unless the run is `dry`. Then nothing is computed, so the
    script may well end at an assertion of its own.
    """
    kernels = Kernels(only)

    def on_call(call: Call) -> None:
        built = call.lower()
        if name := kernels.new_name(call, built):
            visit(call, built, name)
        elif not dry:
            with watching(call.name) as observer:
                call.simulate(built, observer)

    try:
        script.run(target, on_call)
    except ScriptError as error:
        if not (dry and kernels.names and isinstance(error.__cause__, AssertionError)):
            raise
        print(f"{script.path} stopped at an assertion, since its kernels did not run.", file=sys.stderr)
    kernels.require_some(script.path)
