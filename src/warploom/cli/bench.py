"""`warploom bench`: checks each contender's product on each shape, then times them side by side."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from importlib import metadata
from pathlib import Path

import torch

from warploom.cli import draws
from warploom.cli.contenders import SUITES, Contender
from warploom.cli.problems import Problem
from warploom.cli.results import OURS, Report, Result
from warploom.cli.shapes import SHAPES
from warploom.errors import ArgumentError
from warploom.runtime import timing

_PACKAGES = "warploom", "torch", "nvidia-cublas", "triton", "sgl-deep-gemm", "deep-gemm", "humming-kernels", "sglang"
_WORKER_BYTES = 5 << 30  # of GPU memory, for a process that holds the largest operands


def run(suites: Sequence[str], rows: Collection[int], peers: bool, path: Path, seed: int = 0) -> Report:
    """Measures the shapes whose M is in `rows`, or all of them, saving to `path` after each."""
    results = select(suites, rows, seed)
    if not torch.cuda.is_available():
        raise ArgumentError("the benchmark needs a GPU, and torch sees none; `warploom gemm` runs on the simulator")
    report = Report(setting() | ({"seed": str(seed)} if any(r.suite.startswith("draw") for r in results) else {}))
    by_layer = sorted(results, key=lambda r: (list(SUITES).index(r.suite), r.shape[:-3], r.shape[-2:]))
    report.save(path)
    with _compiling_peers(by_layer if peers else []):
        _compile_ours(by_layer)
    for number, result in enumerate(by_layer, 1):
        suite = SUITES[result.suite]
        measure(suite.problem(tuple(result.shape), "cuda"), suite.contenders(peers), result)
        report.results = [result for result in results if result.microseconds or result.failures]
        report.save(path)
        speedup = result.speedup(OURS)
        _say(f"[{number}/{len(results)}] {result.suite} {result.label}" + (f" {speedup:.2f}x" if speedup else ""))
        for name, failure in result.failures.items():
            _say(f"  {name} failed: {failure.splitlines()[0][:200]}")
    return report


def select(suites: Sequence[str], rows: Collection[int], seed: int = 0) -> list[Result]:
    """An empty result for each shape that is asked for."""
    every = SHAPES | draws.draw(seed)
    suites = [suite for name in suites for suite in (draws.SUITES if name == "draw" else [name])]
    if unknown := [suite for suite in suites if suite not in every]:
        raise ArgumentError(f"unknown suite {unknown[0]!r}; the suites are {', '.join(every)}, and draw")
    results = [
        Result(suite, group, list(shape))
        for suite in dict.fromkeys(suites or SHAPES)
        for group, shapes in every[suite].items()
        for shape in shapes
    ]
    known = sorted({result.shape[-3] for result in results})
    if absent := [m for m in rows if m not in known]:
        raise ArgumentError(f"no shape has M = {absent[0]}; choose from {', '.join(map(str, known))}")
    return [result for result in results if not rows or result.shape[-3] in rows]


def measure(problem: Problem, contenders: Mapping[str, Contender], result: Result) -> None:
    """Fills in `result`. A contender that raises, or whose product is wrong, is not timed."""
    sound = {}
    for name, contender in contenders.items():
        try:
            if call := contender(problem):
                error = problem.verify(call(), ours=name.startswith(OURS))
                sound[name], result.errors[name] = problem.rotating(call), error
        except Exception as failure:
            result.failures[name] = f"{type(failure).__name__}: {failure}"
    result.microseconds = timing.compare(sound, problem.sets, problem.rounds)


def _compile_ours(results: Sequence[Result]) -> None:
    """Compiles every shape's kernels in parallel. What fails here fails again when measured, and is reported then."""
    from warploom.runtime.modes import precompile

    _say(f"compiling for {len(results)} shapes")
    with contextlib.suppress(Exception), precompile():
        for result in results:
            _call_once(result, SUITES[result.suite].ours)


@contextlib.contextmanager
def _compiling_peers(results: Sequence[Result]) -> Iterator[None]:
    """Peers compile for seconds at a first call, one at a time. Other processes fill their disk caches meanwhile."""
    jobs = [result for result in results if SUITES[result.suite].installed()]
    if not jobs:
        yield
        return
    workers = max(1, min(len(jobs), os.cpu_count() or 1, torch.cuda.mem_get_info()[0] // _WORKER_BYTES - 2))
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        futures = [pool.submit(_call_peers_once, result) for result in jobs]
        yield
        for done, _ in enumerate(as_completed(futures), 1):
            if done % workers == 0 or done == len(jobs):
                _say(f"peers have compiled for {done} of {len(jobs)} shapes")


def _call_peers_once(result: Result) -> None:
    _call_once(result, SUITES[result.suite].installed())
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


def _call_once(result: Result, contenders: Mapping[str, Contender]) -> None:
    problem = SUITES[result.suite].problem(tuple(result.shape), "cuda")
    for contender in contenders.values():
        with contextlib.suppress(Exception):
            if call := contender(problem):
                call()


def setting() -> dict[str, str]:
    setting = {"gpu": torch.cuda.get_device_name(), "runtime": torch.version.hip or f"CUDA {torch.version.cuda}"}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            setting[package] = metadata.version(package)
    return setting


def _say(progress: str) -> None:
    print(progress, file=sys.stderr, flush=True)
