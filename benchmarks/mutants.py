"""The checker's mutation test: breaks each piece of synchronisation in the examples and the library, one at a time.

    python benchmarks/mutants.py [--only TEXT] [--share FRACTION]

A mutant is one change at one line of one kernel, made in every launch that reaches the line. It must be reported in
some launch, or else leave every result as it was and be reported in a witness: one from `harmless.py`, or another
kernel that comes to the same line by the same calls. Otherwise the test fails.
"""

from __future__ import annotations

import argparse
import multiprocessing
import re
import time
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import harmless
import torch
from harmless import WITNESSES, Witness
from mutations import mutated, mutations
from rich.console import Console
from rich.progress import track
from workloads import Workload, examples, library

import warploom as wl
from warploom.errors import Span, call_chain
from warploom.ir.core import Statement, walk
from warploom.isa.mbarrier import BarrierWait
from warploom.runtime import modes
from warploom.runtime.arguments import as_buffer
from warploom.runtime.built import BuiltKernel
from warploom.runtime.call import Call

FAILURES = ("missed", "unexplained")
IN_THE_LANGUAGE = ("pipeline", "gemm")
SYNCHRONISES = re.compile(r"^[^`#]*\.(sync|arrive\w*|\w*wait\w*|\w*commit\w*|proxy_async|fence|\w+_semaphore|alloc)\(")


class Mutant(NamedTuple):
    kernel: str
    span: Span | None
    change: str
    added: str = ""  # why the compiler added the statement, if it did

    def __str__(self) -> str:
        lines = [f"{span.place} `{span.text}`" for span in call_chain(self.span)]
        return f"{self.kernel}: {self.change} {self.added}{' ' * bool(self.added)}at {' from '.join(lines) or 'entry'}"


class Trial(NamedTuple):
    """A mutant in one launch."""

    before: Call
    digest: int  # of the tensors, as the kernel itself leaves them
    changes: dict[Statement, Statement | None]
    seconds: float


def collect(workloads: Iterable[Workload]) -> tuple[dict[Mutant, list[Trial]], list[str]]:
    """Runs the kernels as they are. Returns their mutants, and the errors of any that fail even so."""
    errors = []
    trials: dict[Mutant, list[Trial]] = defaultdict(list)

    def on_call(call: Call) -> None:
        built, before, start = call.lower(), call.cloned(), time.process_time()
        executed: dict[Statement, list[int]] = {}

        def observe(warp: Any, instruction: Statement) -> None:
            parities = executed.setdefault(instruction, [])
            parities += [warp.uniform(instruction.parity)] if isinstance(instruction, BarrierWait) else []

        call.simulate(built, observe)
        changes: dict[Mutant, dict[Statement, Statement | None]] = defaultdict(dict)
        name = workload.name if workload.name.endswith(".py") else call.name
        for statement in filter(executed.__contains__, walk(built.kernel.body)):
            for change, new in mutations(statement, executed[statement]):
                changes[Mutant(name, statement.span, change, statement.added)][statement] = new
        digest, seconds = _digest(call), time.process_time() - start
        for mutant, own in changes.items():
            trials[mutant].append(Trial(before, digest, own, seconds))

    torch.manual_seed(0)
    for workload in workloads:
        with wl.simulate(workload.target, sms=workload.sms), modes.setting(modes.INTERCEPTOR, on_call):
            try:
                workload.run()
            except wl.Error as error:
                errors.append(f"{workload.name} on {workload.target} with sms={workload.sms}: {error}")
    return trials, errors


def outcome(trials: list[Trial]) -> str:
    """The class of the error that reports a mutant or, if none does, "unchanged" or "missed"."""
    same = True
    for before, digest, changes, _ in sorted(trials, key=lambda trial: trial.seconds):
        call = before.cloned()
        try:
            call.simulate(BuiltKernel(mutated(call.lower().kernel, changes), strict=False))
        except wl.SimulationError as error:
            return type(error).__name__
        same &= _digest(call) == digest
    return "unchanged" if same else "missed"


def judge(mutant: Mutant, found: str, reported: Iterable[Mutant] = ()) -> str:
    """An outcome as it is, but "unchanged" becomes "harmless" or "unexplained"."""
    return found if found != "unchanged" else "harmless" if excuse(mutant, reported) else "unexplained"


def excuse(mutant: Mutant, reported: Iterable[Mutant]) -> str | None:
    """Where the mutant's line is needed. A loop that derives from another shares its lines, but not all its needs."""
    if witness := witness_for(mutant):
        return witness.need
    twins = (other for other in reported if mutant.span and other._replace(kernel=mutant.kernel) == mutant)
    return "a related loop runs the same line" if any(twins) else None


@cache
def evidence(witness: Witness) -> list[Mutant]:
    """The mutants that the witness speaks for, and that are reported in it."""
    trials, errors = collect([Workload(witness.need, witness.target, 2, witness.run)])
    assert not errors, errors[0]

    def is_meant(mutant: Mutant) -> bool:
        texts = [span.text for span in call_chain(mutant.span)]
        starts = len(texts) >= len(witness.lines) and all(map(str.startswith, texts, witness.lines))
        return starts and mutant.added == witness.added

    return [mutant for mutant in filter(is_meant, trials) if outcome(trials[mutant]).endswith("Error")]


def witness_for(mutant: Mutant) -> Witness | None:
    lines = [(span.file, span.line) for span in call_chain(mutant.span)]
    for witness in (witness for witness in WITNESSES if witness.added == mutant.added):
        for reported in evidence(witness):
            borrowed = [(span.file, span.line) for span in call_chain(reported.span) if span.file != harmless.__file__]
            same_place = bool(mutant.added) or (borrowed and lines[: len(borrowed)] == borrowed)
            if same_place and reported.change == mutant.change:
                return witness
    return None


def _digest(call: Call) -> int:
    return hash(tuple(bytes(as_buffer(*named).data) for named in call.arguments.tensors.items()))


def unreached(mutants: Iterable[Mutant]) -> Iterator[Span]:
    """The lines of the library that synchronise, and that no launch ran."""
    reached = {(span.file, span.line) for mutant in mutants for span in call_chain(mutant.span)}
    package = Path(wl.__file__).parent
    for path in sorted(path for folder in IN_THE_LANGUAGE for path in (package / folder).rglob("*.py")):
        for number, line in enumerate(path.read_text().splitlines(), 1):
            if SYNCHRONISES.search(line) and (str(path), number) not in reached:
                yield Span(str(path), number)


@cache
def _workloads(only: str) -> list[Workload]:
    return [workload for workload in (*examples(), *library()) if only in workload.name]


def _mutate(
    number: int, only: str, share: float, reported: dict[Mutant, str]
) -> tuple[dict[Mutant, str], list[str], int]:
    """One workload's outcomes, its errors when unmutated, and its launches. Processes share `reported`."""
    trials, errors = collect([_workloads(only)[number]])
    outcomes = {}
    for mutant in trials:
        if zlib.crc32(str(mutant).encode()) < share * 2**32 and mutant not in reported:
            outcomes[mutant] = found = outcome(trials[mutant])
            if found.endswith("Error"):
                reported.setdefault(mutant, found)
    return outcomes, errors, len({id(trial.before) for own in trials.values() for trial in own})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="the workloads whose name has this, such as Wgmma, int4 or examples")
    parser.add_argument("--share", type=float, default=1.0, help="this share of the mutants, always the same ones")
    options, console = parser.parse_args(), Console(stderr=True)
    torch.set_num_threads(1)
    numbers, found, errors, launches = range(len(_workloads(options.only))), {}, [], 0
    with multiprocessing.Manager() as manager, multiprocessing.Pool() as pool:
        shared = manager.dict()
        results = pool.imap_unordered(partial(_mutate, **vars(options), reported=shared), numbers)
        for outcomes, own_errors, count in track(results, "Mutating", len(numbers), console=console, transient=True):
            found |= {mutant: result for mutant, result in outcomes.items() if found.get(mutant) != "missed"}
            errors, launches = errors + own_errors, launches + count
        found |= (reported := shared.copy())

    counts: dict[str, Counter[str]] = defaultdict(Counter)
    needs: Counter[str] = Counter()
    for error in errors:
        print(f"unmutated   {error}")
    for mutant in sorted(found, key=str):
        verdict = judge(mutant, found[mutant], reported)
        counts[mutant.kernel][verdict] += 1
        if verdict == "harmless":
            needs[excuse(mutant, reported)] += 1
        if not verdict.endswith("Error"):
            print(f"{verdict:12}{mutant}")
    counts["all"] = sum(counts.values(), Counter())
    for kernel, verdicts in counts.items():
        print(f"{kernel:40}{verdicts.total():5}  {', '.join(f'{n} {name}' for name, n in sorted(verdicts.items()))}")
    print(f"in {launches} launches")
    for span in () if options.only or options.share < 1 else unreached(found):
        print(f"not reached: {span.place} `{span.text}`")
    for need, count in needs.most_common():
        print(f"{count:5} harmless, and reported where {need}")
    raise SystemExit(bool(errors) or any(counts["all"][verdict] for verdict in FAILURES))


if __name__ == "__main__":
    main()
