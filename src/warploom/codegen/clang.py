"""HIP C++ to an AMD code object, by the clang in the ziglang wheel or the one that WARPLOOM_CLANG names."""

from __future__ import annotations

import functools
import os
import re
import subprocess
import tempfile
from importlib.util import find_spec
from pathlib import Path

from warploom.codegen.binary import Binary
from warploom.errors import CompileError, ToolchainError
from warploom.targets import Target

_FLAGS = (
    *("-x", "hip", "--offload-device-only", "--no-gpu-bundle-output", "-nogpulib", "-nogpuinc", "-nostdinc"),
    *("-O3", "-std=c++17", "-mcode-object-version=5"),
    "-fno-strict-aliasing",  # one memory is read under many types
    "-fno-slp-vectorize",  # it pairs sums that lie apart, and spends more on moving them than the pairs save
    "-fuse-cuid=none",  # the same source gives the same bytes
)


def build(source: str, target: Target) -> Binary:
    clang, linker = _tools(os.environ.get("WARPLOOM_CLANG"))
    flags = _FLAGS + ("-gline-tables-only",) * ("\n#line " in source)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "kernel.hip").write_text(source, encoding="utf-8")
        for step in (  # in one step, clang would look for a linker that the wheel has only as a subcommand
            (*clang, *flags, f"--offload-arch={target.name}", "-S", "kernel.hip", "-o", "kernel.s"),
            (*clang, "--target=amdgcn-amd-amdhsa", f"-mcpu={target.name}", "-c", "kernel.s", "-o", "kernel.o"),
            (*linker, "-shared", "--no-undefined", "kernel.o", "-o", "kernel.hsaco"),
        ):
            result = _run(*step, folder=folder)
            if result.returncode:
                raise CompileError(f"clang rejected the source for {target}:\n{result.stderr.rstrip()}")
        image, listing = (folder / "kernel.hsaco").read_bytes(), (folder / "kernel.s").read_text(encoding="utf-8")

    def largest(field: str) -> int:
        return max(map(int, re.findall(rf"\.{field}: +(\d+)", listing)), default=0)

    return Binary(image, largest("vgpr_count"), largest("private_segment_fixed_size"), listing=listing)


def version(target: Target) -> str:
    clang, _ = _tools(os.environ.get("WARPLOOM_CLANG"))
    return " ".join([_banner(clang), *_FLAGS, f"--offload-arch={target.name}"])


@functools.cache
def _banner(clang: tuple[str, ...]) -> str:
    return _run(*clang, "--version").stdout.partition("\n")[0]


@functools.cache
def _tools(named_clang: str | None) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The commands that compile and that link."""
    if named_clang:
        return (named_clang,), (_run(named_clang, "-print-prog-name=ld.lld").stdout.strip(),)
    wheel = find_spec("ziglang")
    if wheel is None or wheel.origin is None:
        raise ToolchainError(
            "building for AMD needs clang: install the extra, pip install '.[amd]', or name one in WARPLOOM_CLANG"
        )
    zig = str(Path(wheel.origin).with_name("zig"))
    return (zig, "clang"), (zig, "ld.lld")


def _run(*command: str, folder: Path | None = None) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(command, cwd=folder, capture_output=True, text=True)
    except OSError as error:
        raise ToolchainError(
            f"cannot run {command[0]!r} ({error.strerror}). WARPLOOM_CLANG is the absolute path of a clang with ld.lld;"
            " unset it to use the extra, pip install '.[amd]'"
        ) from None
