"""Source to machine code, by the compiler of the target's vendor. None of it needs a GPU."""

from __future__ import annotations

from warploom.codegen import clang, nvrtc
from warploom.codegen.binary import Binary
from warploom.targets import Target

__all__ = ["Binary", "build", "disassemble", "version"]


def build(source: str, target: Target) -> Binary:
    """Compiles a source that holds one kernel. Builds on several threads run in parallel."""
    return nvrtc.build(source, target) if target.vendor == "nvidia" else clang.build(source, target)


def version(target: Target) -> str:
    """The compiler and its flags: all but the source that decides a binary. It holds no path of this machine."""
    return nvrtc.version(target) if target.vendor == "nvidia" else clang.version(target)


def disassemble(binary: Binary, target: Target) -> str:
    return binary.listing or nvrtc.disassemble(binary)
