"""`warploom export`: each kernel that a script calls, as files that a C++ program builds without Python."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from warploom.cli.scripts import UserScript, each_kernel, settings, watching
from warploom.codegen.launcher import Axes, Parameter, print_launcher
from warploom.dtypes import DataType, PointerType, int64
from warploom.errors import ArgumentError
from warploom.ir.expr import Var
from warploom.lang.parameters import Form, Scalars, leaves
from warploom.lang.views import GlobalTensor
from warploom.runtime.built import BuiltKernel
from warploom.runtime.call import Call


def run(
    script: UserScript,
    target: str | None,
    only: str | None,
    dry: bool,
    prefix: str,
    folder: Path,
    say: Callable[[str], None],
) -> None:
    if not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", prefix):
        raise ArgumentError(f"--prefix starts a C function's name, so it is like `my_engine`; got {prefix!r}")
    folder = folder.resolve()  # the script may change directory
    files: dict[str, str] = {}

    def visit(call: Call, built: BuiltKernel, name: str) -> None:
        built.build()
        snake_case = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()
        files.update(print_launcher(built.kernel, f"{prefix}_{snake_case}", [*_parameters(call, built)], _notes(call)))
        if not dry:
            with watching(call.name) as observer:
                call.simulate(built, observer)

    each_kernel(script, target, only, dry, visit)
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")
        say(f"Wrote {folder / name}")


def _notes(call: Call) -> list[str]:
    fixed = {**call.choices(call.lower()), **call.constants}
    notes = [f"Fixed when it was exported: {settings(fixed)}."] * bool(fixed)
    return [*notes, f"Where it asks for the number of multiprocessors, it was told {call.target.sms}."]


def _parameters(call: Call, built: BuiltKernel) -> Iterator[Parameter]:
    """In the order of `__call__`, less the constants and Nones, and with one for each item of a tuple."""
    kernel = built.kernel
    scalars, pointers = zip(kernel.scalars, call.arguments.scalars, strict=False), enumerate(kernel.pointers)
    for name, kind, known in leaves(call.types, call.arguments.known):
        if isinstance(kind, PointerType) or kind is GlobalTensor:
            (position, pointer), tensor = next(pointers), call.arguments.tensors[name]
            dtype = str(tensor.dtype).removeprefix("torch.")
            note = f"{dtype}, aligned to {pointer.divisor} bytes; in the script, {list(tensor.shape)}"
            note += "" if tensor.is_contiguous() else f" with strides {list(tensor.stride())}"
            axes = _axes(name, known, scalars) if kind is GlobalTensor and known.rank else None
            yield Parameter(pointer, note, position in built.written, axes)
        elif isinstance(kind, DataType | Scalars):
            for _ in range(known if isinstance(kind, Scalars) else 1):
                var, value = next(scalars)
                bits = f"the bits of a {var.dtype}; " * (var.dtype.is_float and var.dtype.bits < 32)
                yield Parameter(var, f"{bits}in the script, {value}")


def _axes(name: str, form: Form, scalars: Iterator[tuple[Var, Any]]) -> Axes:
    sizes = [next(scalars)[0] for _ in range(form.rank)]
    strides = [None if axis == form.contiguous else next(scalars)[0] for axis in range(form.rank)]
    return Axes(Var(f"{name}_shape", int64), Var(f"{name}_strides", int64), sizes, strides)
