"""`warploom explain`: a page for each kernel that a script calls."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from warploom.cli.explain.page import render
from warploom.cli.scripts import UserScript, each_kernel, watching
from warploom.errors import SimulationError
from warploom.runtime.built import BuiltKernel
from warploom.runtime.call import Call
from warploom.sim.timeline import Timeline


def run(
    script: UserScript, target: str | None, only: str | None, dry: bool, folder: Path, say: Callable[[str], None]
) -> None:
    folder = folder.resolve()  # the script may change directory

    def visit(call: Call, built: BuiltKernel, name: str) -> None:
        timeline, fault = None if dry else Timeline(), None
        if timeline is not None:
            try:
                with watching(call.name, timeline) as observer:
                    call.simulate(built, observer)
            except SimulationError as error:
                fault = error  # the page shows how far each warp came
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / f"{name}.{call.target}.html"
        path.write_text(render(call, built, timeline, fault), encoding="utf-8", errors="replace")
        say(f"Wrote {path}")
        if fault is not None:
            raise fault

    each_kernel(script, target, only, dry, visit)
