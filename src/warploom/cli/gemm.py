"""`warploom gemm`: one verified product, timed on the GPU or checked on the simulator."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

import warploom as wl
from warploom.cli import bench
from warploom.cli.contenders import SUITES
from warploom.cli.problems import Problem
from warploom.cli.results import BASELINE, OURS, Result
from warploom.cli.shapes import Shape
from warploom.errors import ArgumentError, Error
from warploom.runtime.driver import device_target
from warploom.targets import MAIN_TARGETS, find_target

GPU_SHAPE = 4096, 4096, 4096
SIMULATED_SHAPE = 100, 192, 256
SIMULATED_PRODUCTS_A_MINUTE = 10**9  # multiply-adds, roughly
_LEAST_TILE = 64  # a side shorter than this costs as much to simulate


def run(sizes: Sequence[int], target: str | None) -> Iterator[str]:
    """The lines to print. A target that is not this machine's GPU is simulated."""
    if sizes and (len(sizes) != 3 or min(sizes) < 1):
        raise ArgumentError(f"give M, N and K as three positive numbers, or none; got {' '.join(map(str, sizes))}")
    targets = [find_target(target).name] if target else MAIN_TARGETS
    if torch.cuda.is_available() and (target is None or target == device_target(torch.cuda.current_device()).name):
        return _timed(tuple(sizes) or GPU_SHAPE)
    return _simulated(tuple(sizes) or SIMULATED_SHAPE, targets)


def _timed(shape: Shape) -> Iterator[str]:
    result = Result("dense", "", list(shape))
    yield f"bf16 product, M x N x K = {result.label}, on {torch.cuda.get_device_name()}"
    bench.measure(Problem(shape, "cuda"), SUITES["dense"].contenders(peers=False), result)
    for name, time in result.microseconds.items():
        rate = 2 * math.prod(shape) / time / 1e6
        yield f"  {name:16}{time:10.1f} us {rate:7.1f} TFLOP/s   error {result.errors[name]:.2e}"
    if result.failures:
        raise Error("\n".join(f"{name} failed: {failure}" for name, failure in result.failures.items()))
    yield f"{result.speedup(OURS, over=BASELINE):.2f}x cuBLAS. Errors are relative, against an fp32 product."


def _simulated(shape: Shape, targets: Sequence[str]) -> Iterator[str]:
    label = "x".join(map(str, shape))
    minutes = len(targets) * math.prod(max(side, _LEAST_TILE) for side in shape) // SIMULATED_PRODUCTS_A_MINUTE
    if minutes >= 1:
        raise ArgumentError(
            f"{label} would take more than {minutes} min to simulate on {', '.join(targets)}. "
            "Try a smaller shape, such as 256 256 512, or run it on a GPU."
        )
    yield f"bf16 product, M x N x K = {label}, on the CPU simulator: no GPU is used and nothing is timed."
    yield "It is checked for races, deadlocks and bad accesses. Registers and bytes are those of the real binary.\n"
    problem = Problem(shape, "cpu")
    for target in targets:
        with wl.simulate(target) as simulator:
            error = problem.verify(wl.linear(problem.x, problem.w))
        yield f"{target:8} correct (error {error:.1e})  {'; '.join(map(_resources, simulator.launched))}"


def _resources(kernel: Any) -> str:
    memory = f"{kernel.shared_bytes} B shared, {kernel.spill_bytes} B spilled"
    return f"{kernel.name}: {kernel.registers} registers, {memory}"
