"""Runs random tile programs on the simulator's four targets against NumPy, or on a GPU against the simulator."""

import argparse
import multiprocessing
import sys
import time
import traceback
from collections import Counter
from functools import partial

import torch
from random_programs import Program
from rich.progress import track

import warploom as wl
from warploom.runtime.arguments import target_of
from warploom.targets import MAIN_TARGETS


def check(seed: int, gpu: bool, build: bool) -> list[tuple[str, str]]:
    """For each target: "agreed", "refused" or "failed", and why."""
    program, outcomes = Program(seed), []
    for target in [target_of(torch.device("cuda", 0))] if gpu else MAIN_TARGETS:
        try:
            try:
                with wl.simulate(target) as simulation:
                    simulated = program.run("cpu")
            except wl.CompileError as error:
                outcomes.append(("refused", f"program {seed} on {target}: {error}"))
                continue
            program.compare(simulated, program.expected())
            if build:
                simulation.launched[0].build()
            if gpu:
                program.compare(program.run("cuda"), simulated)
            outcomes.append(("agreed", ""))
        except Exception:
            outcomes.append(("failed", f"program {seed} on {target}:\n{program.source}{traceback.format_exc(-4)}"))
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=2000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--workers", type=int, help="processes: by default 1, or 16 with --gpu")
    parser.add_argument("--build", action="store_true", help="also build each kernel with NVRTC or clang")
    parser.add_argument("--gpu", action="store_true")
    options = parser.parse_args()

    torch.set_num_threads(1)
    seeds, start = range(options.first, options.first + options.programs), time.perf_counter()
    counts: Counter[str] = Counter()
    with multiprocessing.get_context("fork").Pool(options.workers or (16 if options.gpu else 1)) as pool:
        results = pool.imap_unordered(partial(check, gpu=options.gpu, build=options.build), seeds)
        for outcomes in track(results, "Fuzzing", len(seeds), disable=not sys.stdout.isatty()):
            counts.update(outcome for outcome, _ in outcomes)
            if problems := [f"{outcome}: {why}" for outcome, why in outcomes if why]:
                print(min(problems), flush=True)  # one for a program, and a failure before a refusal
    print(
        f"{len(seeds)} programs, {counts.total()} runs in {time.perf_counter() - start:.0f} s: "
        f"{counts['agreed']} agreed, {counts['refused']} refused with a CompileError, {counts['failed']} failed"
    )
    sys.exit(bool(counts["failed"]))


if __name__ == "__main__":
    main()
