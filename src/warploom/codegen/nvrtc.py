"""CUDA C++ to a cubin by NVRTC or, for a target named `compute_*`, to PTX."""

from __future__ import annotations

import functools
import re
import subprocess
import tempfile
from typing import Any

from warploom.codegen.binary import Binary
from warploom.errors import CompileError, ToolchainError
from warploom.targets import Target


def build(source: str, target: Target) -> Binary:
    nvrtc = _library()
    options = [option.encode() for option in _options(target) + ["--generate-line-info"] * ("\n#line " in source)]
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)  # releases the GIL
        log = _read(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode().rstrip("\0\n")
        if status == nvrtc.nvrtcResult.NVRTC_ERROR_COMPILATION:
            raise CompileError(f"NVRTC rejected the source for {target}:\n{log}")
        if status:
            raise ToolchainError(f"NVRTC cannot build for {target} ({status.name}):\n{log}")
        if is_virtual := target.name.startswith("compute_"):
            image = _read(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
        else:
            image = _read(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return Binary(
        image,
        registers=max(map(int, re.findall(r"Used (\d+) registers", log)), default=0),
        spill_bytes=max(map(int, re.findall(r"(\d+) bytes (?:stack frame|spill stores)", log)), default=0),
        notices=tuple(re.findall(r"\(C75\d\d\).*", log)),
        listing=image.decode().rstrip("\0") if is_virtual else "",
    )


@functools.cache
def version(target: Target) -> str:
    _, major, minor = _library().nvrtcVersion()
    return " ".join([f"NVRTC {major}.{minor}", *_options(target)])


def disassemble(binary: Binary) -> str:
    _library()
    from cuda.pathfinder import find_nvidia_binary_utility

    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(binary.image)
        cubin.flush()
        command = [find_nvidia_binary_utility("nvdisasm") or "nvdisasm", "--print-code", cubin.name]
        try:
            return subprocess.run(command, capture_output=True, text=True, check=True).stdout
        except FileNotFoundError:
            raise ToolchainError("reading a cubin needs nvdisasm: pip install nvidia-cuda-nvdisasm") from None
        except subprocess.CalledProcessError as error:
            raise ToolchainError(f"nvdisasm cannot read the cubin:\n{error.stderr}") from None


def _options(target: Target) -> list[str]:
    # A hit in NVRTC's own cache, which came with 12.9, lacks the log that the resource counts are read from.
    uncached = ["--no-cache"] * (_library().nvrtcVersion()[1:] >= (12, 9))
    real = target.name.replace("compute_", "sm_")  # which gives the same PTX, and resource counts too
    return [f"--gpu-architecture={real}", "--std=c++17", "--ptxas-options=-v", *uncached]


@functools.cache
def _library() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # the first call is what loads libnvrtc
    except (ImportError, RuntimeError) as error:
        raise ToolchainError("building for NVIDIA needs NVRTC: install the extra, pip install '.[nvidia]'") from error
    return nvrtc


def _read(program: Any, get_size: Any, get: Any) -> bytes:
    buffer = bytearray(_checked(get_size(program)))
    _checked(get(program, buffer))
    return bytes(buffer)


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status:
        raise ToolchainError(f"NVRTC failed with {status.name}")
    return values[0] if values else None
