"""Prints a kernel for a C++ program: a C header, and a source file with the kernel and a function that launches it.

The function does at run time what `compiler.launch` and the drivers in `runtime` do in Python.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import NamedTuple

import jinja2

from warploom import dtypes as t
from warploom.codegen.dialects import TYPES
from warploom.codegen.names import comment
from warploom.codegen.printer import print_kernel
from warploom.codegen.writer import Writer
from warploom.compiler.launch import MAX_GRID
from warploom.errors import CompileError
from warploom.ir.expr import Expr, Var, inlined
from warploom.ir.kernel import Kernel

WORKSPACE_ALIGNMENT = 256
_OWN_NAMES = "workspace stream grid config attributes arguments status maps restrict size_t"
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("warploom.codegen"),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters["comment"] = comment
_TEMPLATES.globals["zip"] = zip


class Axes(NamedTuple):
    """A tensor's arrays in C, and the kernel's scalars that are read from them. The contiguous axis has no stride."""

    shape_array: Var
    strides_array: Var
    sizes: Sequence[Var]
    strides: Sequence[Var | None]


class Parameter(NamedTuple):
    var: Var  # one of the kernel's scalars or pointers
    note: str
    written: bool = False
    axes: Axes | None = None


def print_launcher(kernel: Kernel, name: str, parameters: Sequence[Parameter], notes: Sequence[str]) -> dict[str, str]:
    """The text of both files, by file name. `name` is the function's, and the notes go into the header."""
    amd = kernel.target.vendor == "amd"
    c = Writer(kernel.target, on_host=True)
    c.names.visible |= {name, *_OWN_NAMES.split()}

    def on_host(value: Expr) -> str:
        text = c(inlined(value))
        if any(word in code for word in ("asm", "bit_cast") for code in (text, *c.definitions())):
            raise CompileError(f"the launch of {kernel.name} depends on `{text}`, which only a GPU can compute")
        return text

    def numbers(parameter: Parameter) -> list[str]:
        """The declarations of a scalar, or of a tensor's shape and strides."""
        if axes := parameter.axes:
            return [f"const int64_t {c(array)}[{len(axes.sizes)}]" for array in (axes.shape_array, axes.strides_array)]
        return [f"{_c_type(parameter.var.dtype)} {c(parameter.var)}"] * (parameter.var in kernel.scalars)

    def declaration(parameter: Parameter) -> str:
        pointer = f"{'const ' * (not parameter.written)}void* {c(parameter.var)}"
        return ", ".join([pointer] * (parameter.var in kernel.pointers) + numbers(parameter))

    renamed = copy.copy(kernel)
    renamed.name = name.removeprefix("warploom_") + "_kernel"
    context = {
        "kernel": kernel,
        "name": name,
        "notes": notes,
        "source": print_kernel(renamed),
        "api": "hip" if amd else "cuda",
        "suffix": "hip" if amd else "cu",
        "parameters": [(declaration(parameter), parameter) for parameter in parameters],
        "scalars": [number for parameter in parameters for number in numbers(parameter)],
        "c": c,
        "on_host": on_host,
        "types": TYPES,
        "max_grid": MAX_GRID,
        "alignment": WORKSPACE_ALIGNMENT,
    }
    # The functions' bodies come first, because printing them collects the helpers that they call.
    functions = _TEMPLATES.get_template("functions.cpp.jinja").render(context)
    return {
        f"{name}.h": _TEMPLATES.get_template("header.h.jinja").render(context),
        f"{name}.{context['suffix']}": _TEMPLATES.get_template("source.cpp.jinja").render(context, functions=functions),
    }


def _c_type(dtype: t.DataType) -> str:
    if dtype in (t.boolean, t.float32, t.float64):
        return TYPES[dtype]
    return f"{'u' * (dtype.kind != 'int')}int{dtype.bits}_t"  # a narrow float travels as its bits
