"""One configuration of a Script: its compiled forms, and launching them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from warploom.compiler.launch import plan_launch
from warploom.compiler.passes import run_passes
from warploom.errors import CompileError, MemoryAccessError
from warploom.lang.trace import trace
from warploom.runtime import modes, workspace
from warploom.runtime.arguments import Arguments, as_buffer
from warploom.runtime.built import BuiltKernel
from warploom.sim.grid import Buffer, Observer, simulate_launch
from warploom.targets import Target


class Candidate:
    def __init__(self, make: Callable[[], Any], choices: dict[str, Any]) -> None:
        self.make, self.choices = make, choices
        self.kernels: dict[tuple[Any, ...], BuiltKernel] = {}

    def lower(self, known: tuple[Any, ...], target: Target) -> BuiltKernel:
        if (known, target) not in self.kernels:
            self.kernels[known, target] = self._fitted(known, target)
        return self.kernels[known, target]

    def _fitted(self, known: tuple[Any, ...], target: Target, stage_allowance: int | None = None) -> BuiltKernel:
        """A pipelined loop chooses its stages before the rest of the shared memory is known, so it may choose again."""
        script = self.make()
        kernel = trace(script._body, script, known, target, stage_allowance)
        try:
            return BuiltKernel(run_passes(kernel), script.strict)
        except CompileError:
            excess = kernel.shared_bytes - target.shared_bytes
            if excess <= 0 or not kernel.stage_bytes:
                raise
        return self._fitted(known, target, kernel.stage_bytes - excess)


def run(built: BuiltKernel, arguments: Arguments, device: torch.device) -> None:
    if (wanted := modes.PRECOMPILING.get()) is not None:
        wanted[built] = None
        return
    tensors = list(arguments.tensors.values())
    torch._C._increment_version([tensors[at] for at in built.written])  # so that autograd sees the change
    if device.type == "cpu":
        return run_simulated(built, arguments)
    launch, sizes = plan_launch(built.kernel, arguments.scalars, modes.DEPENDENT.get())
    if 0 not in launch.grid:
        if device.index not in built.launchers:
            built.launchers[device.index] = built.load(launch, device.index)
        scratch, _alive = workspace.finder(built.kernel.scratch, sizes, device)() if sizes else ([], None)
        built.launchers[device.index].run(launch, [tensor.data_ptr() for tensor in tensors] + scratch)


def run_simulated(built: BuiltKernel, arguments: Arguments, observer: Observer | None = None) -> None:
    launch, sizes = plan_launch(built.kernel, arguments.scalars)
    scratch = [
        ((torch.zeros if declared.clean else torch.empty)(size, dtype=torch.uint8, device="cpu"), declared)
        for size, declared in zip(sizes, built.kernel.scratch, strict=True)
    ]
    buffers = [as_buffer(name, tensor) for name, tensor in arguments.tensors.items()]
    buffers += [
        Buffer(tensor.data_ptr(), tensor.numpy(), "byte {} of a `global_tensor`".format, initialised=declared.clean)
        for tensor, declared in scratch
    ]
    if simulation := modes.SIMULATION.get():
        simulation.launched.append(built)
    simulate_launch(built.kernel, launch, buffers, observer)
    if any(declared.clean and tensor.any() for tensor, declared in scratch):
        raise MemoryAccessError(f"{built.name} must leave its `requires_clean` tensor as zeros, and does not")
