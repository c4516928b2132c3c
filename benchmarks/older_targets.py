"""The default plans of Ampere, Ada and sm_120, built for a later card and timed on it. Needs an H100 and Triton.

python benchmarks/older_targets.py [dense] [w4a16] [--json FILE]

They keep their targets' instructions and shared memory, but the clocks, multiprocessors and bandwidth are this card's.
Beside them run cuBLAS, with all that the card has, and a Triton kernel that is held to mma.sync. Each contender
compiles in a process of its own, and they take turns on the GPU.
"""

import argparse
import dataclasses
import json
import multiprocessing
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import torch
from rich.progress import track

from warploom.cli.contenders import SUITES
from warploom.cli.results import BASELINE, OURS
from warploom.cli.shapes import SHAPES, Shape
from warploom.runtime import arguments, driver, timing
from warploom.runtime.modes import precompile
from warploom.targets import TARGETS, Target

OLDER = "sm_80", "sm_89", "sm_120"
CONTENDERS = {"dense": [BASELINE, *OLDER, "triton"], "w4a16": [BASELINE, *OLDER]}
GPU = multiprocessing.Lock()


def stand_in(real: Target, name: str) -> Target:
    """The real target, with no more than the named one has."""
    return dataclasses.replace(real, features=TARGETS[name].features, shared_bytes=TARGETS[name].shared_bytes)


def run_as(name: str) -> None:
    """From now on this process builds the kernels of that target."""
    target = stand_in(driver.device_target(0), name)
    arguments.device_target = lambda index: target


def microseconds(suite: str, name: str, shapes: list[Shape], gpu: AbstractContextManager = GPU) -> Iterator[float]:
    if name == "triton":
        import triton_mma

        triton_mma.compile_all(torch.bfloat16)
    elif name in OLDER:
        run_as(name)
    for shape in shapes:
        with gpu:
            problem = SUITES[suite].problem(shape, "cuda")
            if name == "triton":
                call = partial(triton_mma.linear, problem.x, problem.w, problem.output())
            else:
                call = SUITES[suite].contenders(peers=False)[OURS if name in OLDER else name](problem)
            torch.cuda.synchronize()
            torch.cuda.empty_cache()  # making a large weight takes gigabytes, which the others need
        if name in OLDER:
            with precompile():
                call()
        with gpu:
            problem.verify(call())
            time = timing.compare({name: problem.rotating(call)}, problem.sets, rounds=3)[name]
            del problem, call
            torch.cuda.empty_cache()
        yield time


def measure(job: tuple[str, str]) -> list[float]:
    suite, name = job
    shapes = [shape for group in SHAPES[suite].values() for shape in group]
    return list(microseconds(suite, name, shapes))


def report(suite: str, times: dict[str, list[float]]) -> Iterator[str]:
    """Microseconds for each shape, and then geometric means of the speed-up over cuBLAS."""
    shapes = [shape for group in SHAPES[suite].values() for shape in group]
    yield f"\n| {suite} | {' | '.join(times)} |\n|---|{'--:|' * len(times)}"
    for shape, *row in zip(shapes, *times.values(), strict=True):
        yield f"| {'x'.join(map(str, shape))} | {' | '.join(f'{time:.1f}' for time in row)} |"
    for label, group in (SHAPES[suite] | {"all": shapes}).items():
        places = [shapes.index(shape) for shape in group]
        means = (geometric_mean(times[BASELINE][at] / own[at] for at in places) for own in times.values())
        yield f"| {label} | {' | '.join(f'{mean:.2f}x' for mean in means)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", nargs="*", default=list(CONTENDERS))
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    if unknown := [suite for suite in options.suites if suite not in CONTENDERS]:
        parser.error(f"unknown suite {unknown[0]!r}; the suites are {', '.join(CONTENDERS)}")
    jobs = [(suite, name) for suite in options.suites for name in CONTENDERS[suite]]
    times: dict[str, dict[str, list[float]]] = {suite: {} for suite in options.suites}
    with multiprocessing.get_context("fork").Pool(len(jobs), maxtasksperchild=1) as pool:
        for (suite, name), found in zip(jobs, track(pool.imap(measure, jobs), "Timing", len(jobs)), strict=True):
            times[suite][name] = found
    if options.json:
        options.json.write_text(json.dumps(times))
    for suite in options.suites:
        print(*report(suite, times[suite]), sep="\n")


if __name__ == "__main__":
    main()
