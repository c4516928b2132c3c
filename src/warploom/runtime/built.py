"""A kernel compiled for one target and one set of constants."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import TypeVar

from rich.console import Console
from rich.markup import escape
from rich.progress import track

from warploom.codegen.binary import Binary
from warploom.codegen.lines import located_source
from warploom.codegen.printer import Source, print_kernel
from warploom.errors import CompileError
from warploom.ir.kernel import Kernel
from warploom.ir.launch import Launch
from warploom.runtime.cache import build_cached
from warploom.runtime.driver import Launcher
from warploom.sim.program import program_of

T = TypeVar("T")


class BuiltKernel:
    """The source and the machine code are made when first asked for, so simulating needs no toolchain."""

    def __init__(self, kernel: Kernel, strict: bool) -> None:
        self.kernel, self.name, self.target, self.strict = kernel, kernel.name, kernel.target, strict
        self._built: Binary | None = None
        self.launchers: dict[int, Launcher] = {}  # by device
        if strict and kernel.conversions:
            raise CompileError(f"{self.name} is strict, and {kernel.conversions[0].text}", kernel.conversions[0].span)

    @cached_property
    def printed(self) -> Source:
        return print_kernel(self.kernel)

    @cached_property
    def written(self) -> list[int]:
        """Which of the call's tensors it may write, by their places among them."""
        given = self.kernel.pointers[: len(self.kernel.pointers) - len(self.kernel.scratch)]
        return [at for at, pointer in enumerate(given) if pointer in program_of(self.kernel).outputs]

    def build(self) -> Binary:
        if self._built is None:
            source = located_source(self.kernel) if os.environ.get("WARPLOOM_LINE_INFO") == "1" else self.source
            built = build_cached(self.name, source, self.target)
            if self.strict and (built.spill_bytes or built.notices):
                faults = [f"it spills {built.spill_bytes} bytes"] * bool(built.spill_bytes) + list(built.notices)
                # Not an error: another release of the vendor's compiler must not stop a correct kernel from running.
                warnings.warn(f"{self.name} is strict, and on {self.target} {'; '.join(faults)}", stacklevel=1)
            self._built = built
        return self._built

    def load(self, first: Launch, device: int) -> Launcher:
        return Launcher(self.build(), self.printed.entry, first, device)

    @property
    def source(self) -> str:
        return self.printed.text

    @property
    def binary(self) -> bytes:
        return self.build().image

    @property
    def registers(self) -> int:
        return self.build().registers

    @property
    def spill_bytes(self) -> int:
        return self.build().spill_bytes

    @property
    def shared_bytes(self) -> int:
        return self.kernel.shared_bytes


def build_all(kernels: Sequence[BuiltKernel]) -> list[CompileError | None]:
    """Builds in parallel, and returns each kernel's error."""

    def attempt(kernel: BuiltKernel) -> CompileError | None:
        try:
            kernel.build()
        except CompileError as error:
            return error
        return None

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(with_progress(pool.map(attempt, kernels), "Compiling", len(kernels)))


def with_progress(items: Iterable[T], label: str, count: int) -> Iterable[T]:
    """Shows a bar on a terminal, and nothing in a log."""
    console = Console(stderr=True)
    return track(items, escape(label), count, console=console, transient=True, disable=not console.is_terminal)
