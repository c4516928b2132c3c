"""The places where a test's kernel can run, and a base class that keeps such kernels short."""

import ctypes
import itertools
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

import warploom as wl
from warploom.codegen.dialects import TYPES
from warploom.compiler.launch import plan_launch
from warploom.runtime.arguments import target_of
from warploom.targets import MAIN_TARGETS, find_target

GPU = pytest.param("gpu", marks=pytest.mark.gpu)
BUILT = ("sm_90a", "gfx942")  # on these, what was simulated also goes through NVRTC or clang


def on(*names):
    """Runs a test on these machines in place of the usual ones."""
    return pytest.mark.parametrize("machine", names, indirect=True)


also_on_host = on(*MAIN_TARGETS, "host", GPU)
on_both = on("sm_90a", "gfx942", GPU)  # one target from each vendor
on_nvidia = on("sm_80", "sm_90a", "sm_100a", GPU)
on_hopper = on("sm_90a", GPU)


class Probe(wl.Script):
    def begin(self, warps=2, blocks=1):
        self.attrs.blocks, self.attrs.warps = blocks, warps

    def read(self, pointer, *shape):
        return self.load_global(self.global_view(pointer, shape=shape), offsets=[0] * len(shape), shape=shape)

    def write(self, pointer, tile, slot=0):
        view = self.global_view(pointer, shape=[slot + 1, *tile.shape])
        self.store_global(view, tile.to(view.dtype), offsets=[slot, *[0] * len(tile.shape)])

    def record(self, pointer, *scalars):
        for slot, value in enumerate(scalars):
            self.write(pointer, self.register_tensor(dtype=pointer.dtype, shape=[1], init=value), slot)


def script(body) -> wl.Script:
    return body if isinstance(body, wl.Script) else type(body.__name__, (Probe,), {"__call__": body})()


class Machine:
    """A simulated target, "gpu", or "host": the C++ printed for AMD, run on the CPU."""

    def __init__(self, name: str):
        self.name = name
        self.target = (
            target_of(torch.device("cuda", 0)) if name == "gpu" else find_target(name.replace("host", "gfx942"))
        )

    def run(self, body, *arguments):
        """Runs a Script, or a function that serves as a Probe's `__call__`. CPU tensors are changed in place."""
        kernel = script(body)
        if self.name == "host":
            _run_on_host(kernel.compile(*arguments, target=self.target), arguments)
        elif self.name == "gpu":
            moved = [x.cuda() if isinstance(x, torch.Tensor) else x for x in arguments]
            kernel(*moved)
            for original, copy in zip(arguments, moved):
                if isinstance(original, torch.Tensor):
                    original.copy_(copy)
        else:
            with wl.simulate(self.target) as simulation:
                kernel(*arguments)
            if self.name in BUILT:
                simulation.launched[0].build()

    def result(self, body, *arguments, shape, dtype=torch.int32) -> torch.Tensor:
        """What a kernel leaves in a tensor of zeros, which it takes last."""
        out = torch.zeros(shape, dtype=dtype)
        self.run(body, *arguments, out)
        return out


def _run_on_host(built, arguments):
    """Scalars must come first, then tensors, with no constants among them."""
    kernel, count = built.kernel, len(built.kernel.scalars)
    launch, _ = plan_launch(kernel, arguments[:count])
    values = [f"{TYPES[var.dtype]}({value + 0})" for var, value in zip(kernel.scalars, arguments)]
    values += [f"(char*){tensor.data_ptr()}" for tensor in arguments[count:]]
    source = f"{built.source}static void host_call() {{ {built.printed.entry}({', '.join(values)}); }}\n"
    with tempfile.TemporaryDirectory() as folder:
        file, library = Path(folder, "kernel.cpp"), Path(folder, "kernel.so")
        file.write_text(Path(__file__).with_name("on_host.h").read_text() + source)
        flags = ["-std=c++17", "-O1", "-w", "-fno-strict-aliasing", "-fno-exceptions", "-shared", "-fPIC", "-s"]
        subprocess.run([sys.executable, "-m", "ziglang", "cc", *flags, file, "-o", library], check=True)
        run_block = ctypes.CDLL(library).host_run_block
    for block in itertools.product(*map(range, launch.grid)):
        run_block(launch.threads, *block)
