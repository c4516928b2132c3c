"""`warploom check`: runs a script with its kernels on the simulator, and reports each launch."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from warploom.cli.scripts import UserScript, call_site, nothing_launched, settings, watching
from warploom.errors import CompileError, Error, SimulationError
from warploom.runtime.built import BuiltKernel
from warploom.runtime.call import Call
from warploom.targets import find_target

# Candidates sum in different orders, so they may differ by rounding. A wrong one differs by far more.
MOST_DIFFERENCE = 0.02


class _Reported(Error):
    """Ends the script, whose results mean nothing after a fault."""


class Check:
    def __init__(self, all_candidates: bool, say: Callable[[str], None]) -> None:
        self.all_candidates, self.say = all_candidates, say
        self.tally: Counter[str] = Counter()

    def run(self, script: UserScript, targets: Sequence[str]) -> bool:
        """Whether all was well. A fault ends the run on one target, but not those on the others."""
        for target in [find_target(name).name for name in dict.fromkeys(targets)]:
            before = self.tally.total()
            try:
                script.run(target, self._on_call)
            except _Reported:
                pass
            except Error as error:
                self._line("FAILED", target, f"{script.path}\n\n{error}\n")
            if self.tally.total() == before:
                raise nothing_launched(script.path)
        self.say(", ".join(f"{count} {verdict.lower()}" for verdict, count in self.tally.items()))
        return not self.tally["FAILED"]

    def _line(self, verdict: str, target: str, text: str) -> None:
        self.tally[verdict] += 1
        self.say(f"{verdict:8}{target:9}{text}")

    def _on_call(self, call: Call) -> None:
        first, others = call.lower(), []
        for candidate in call.candidates if self.all_candidates else ():
            try:
                others.append(call.lower(candidate))
            except CompileError as error:
                self._line("skipped", call.target.name, f"{call.name}({settings(candidate.choices)}): {error.message}")
        others = [built for built in others if built is not first]
        untouched = call.cloned() if others else call
        sound = self._launch(call, first)
        for built in others:
            self._launch(untouched.cloned(), built, call if sound else None)
        if not sound:
            raise _Reported

    def _launch(self, call: Call, built: BuiltKernel, reference: Call | None = None) -> bool:
        title = f"{call.name}({settings(call.choices(built))})".removesuffix("()")
        start = time.perf_counter()
        try:
            with watching(title) as observer:
                call.simulate(built, observer)
            if reference is not None:
                _compare(call, reference)
        except SimulationError as error:
            self._line("FAILED", call.target.name, f"{title} at {call_site()}\n\n{error}\n")
            return False
        self._line("passed", call.target.name, f"{title} at {call_site()}, in {time.perf_counter() - start:.1f} s")
        return True


def _compare(call: Call, reference: Call) -> None:
    for name, tensor in call.arguments.tensors.items():
        expected: Any = reference.arguments.tensors[name]
        got, wanted = tensor.double(), expected.double()
        finite = wanted[wanted.isfinite()].abs()
        margin = MOST_DIFFERENCE * float(finite.max()) if tensor.is_floating_point() and len(finite) else 0
        if len(wrong := (~torch.isclose(got, wanted, rtol=0, atol=margin, equal_nan=True)).nonzero()):
            at = tuple(wrong[0].tolist())
            raise SimulationError(
                f"this candidate leaves {got[at]:g} in `{name}`{list(at)}, where the first leaves {wanted[at]:g}; "
                f"{len(wrong)} elements differ by more than rounding."
            )
