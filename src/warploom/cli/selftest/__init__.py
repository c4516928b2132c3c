"""`warploom selftest`: checks and times the library on this machine's GPU, and writes a report to send to us."""

from __future__ import annotations

import json
import platform
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from warploom.cli import bench, problems
from warploom.cli.selftest.cases import PRODUCTS, Case, Trial, every_case
from warploom.cli.selftest.worker import JobFailed, Worker
from warploom.codegen import toolchain
from warploom.errors import ArgumentError, Error
from warploom.runtime import timing
from warploom.runtime.driver import device_target
from warploom.runtime.modes import precompile

COMPILING_SECONDS, CASE_SECONDS = 900, 120


def run(products: Sequence[str], path: Path, say: Callable[[str], None]) -> None:
    if unknown := [name for name in products if name not in PRODUCTS]:
        raise ArgumentError(f"unknown product {unknown[0]!r}; the products are {', '.join(PRODUCTS)}")
    if not torch.cuda.is_available():
        raise ArgumentError("the self-test needs a GPU, and torch sees none; `warploom gemm` runs on the simulator")
    cases = [case for case in every_case() if not products or case.product in products]
    results: dict[str, dict[str, Any]] = {str(case): {"verdict": "not run"} for case in cases}
    report = {"setting": _setting(), "cases": results}

    def save() -> None:
        path.write_text(json.dumps(report, indent=1), encoding="utf-8")

    save()
    say(f"Compiling {len(cases)} cases for {torch.cuda.get_device_name()}")
    with Worker() as worker:
        with suppress(JobFailed):  # what fails here fails again in its own case
            worker.run(partial(_compile, cases), COMPILING_SECONDS)
        for number, case in enumerate(cases, 1):
            try:
                result = {"verdict": "passed", **worker.run(partial(_measure, case), CASE_SECONDS)}
                detail = "error {error:.1e}, {us:.1f} us; in torch, {torch_us:.1f} us".format(**result)
            except JobFailed as failure:
                result = {"verdict": "FAILED", "failure": str(failure).replace(str(Path.home()), "~")}
                detail = str(failure).splitlines()[0]
            results[str(case)] = result
            save()
            say(f"[{number}/{len(cases)}] {result['verdict']} {case}: {detail}")
    say(f"Saved {path}")
    if failed := sum(result["verdict"] != "passed" for result in results.values()):
        raise Error(f"{failed} of {len(cases)} cases failed; the report has each message")


def _setting() -> dict[str, Any]:
    target = device_target(torch.cuda.current_device())
    chip = {"target": target.name, "multiprocessors": target.sms, "compiler": toolchain.version(target)}
    return bench.setting() | chip | {"python": platform.python_version(), "processor": platform.machine()}


def _compile(cases: Sequence[Case]) -> None:
    with warnings.catch_warnings(action="ignore"), precompile():
        for case in cases:
            with suppress(Error):
                Trial(case, "cuda").ours()


def _measure(case: Case) -> dict[str, Any]:
    trial = Trial(case, "cuda")
    error, sets = trial.verify(), timing.sets_needed(sum(operand.nbytes for operand in trial.operands))
    calls = {"us": trial.ours, "torch_us": trial.in_torch(trial.dtype)}
    return {
        "error": error,
        **timing.compare({name: problems.rotating(call, sets) for name, call in calls.items()}, sets),
    }
