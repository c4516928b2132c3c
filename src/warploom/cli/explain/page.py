"""Gathers what the compiler and the simulator know of one kernel, and fills the page's template with it."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Any, NamedTuple

import jinja2

from warploom.cli.explain import pictures
from warploom.cli.explain.listings import Listings
from warploom.cli.scripts import settings
from warploom.codegen.binary import Binary
from warploom.compiler.banks import bank_conflicts
from warploom.compiler.launch import plan_launch
from warploom.compiler.occupancy import occupancy
from warploom.errors import SimulationError, Span, ToolchainError
from warploom.ir.kernel import Kernel
from warploom.ir.memory import BarrierMemory
from warploom.runtime.built import BuiltKernel
from warploom.runtime.call import Call
from warploom.sim.timeline import HORIZON, Timeline

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("warploom.cli.explain", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


class SharedAccess(NamedTuple):
    span: Span | None
    instruction: str
    ways: int
    in_loop: bool


def render(call: Call, built: BuiltKernel, timeline: Timeline | None, fault: SimulationError | None) -> str:
    kernel = built.kernel
    binary: Binary | None = None
    try:
        binary = built.build()
        notices = list(binary.notices)
    except ToolchainError as error:
        notices = [f"Registers and spills are unknown, since {error}"]
    births = [span for _, span in kernel.tiles] + [memory.span for memory in kernel.shared_memories]
    return _TEMPLATES.get_template("page.html.jinja").render(
        kernel=kernel,
        fixed=settings({**call.choices(built), **call.constants}),
        launch=plan_launch(kernel, call.arguments.scalars)[0],
        binary=binary,
        occupancy=binary and occupancy(kernel, binary.registers),
        notices=notices,
        fault=fault,
        timeline=timeline,
        horizon=HORIZON,
        listings=Listings(built.printed, births),
        accesses=_shared_accesses(kernel),
        register_layouts=_register_layouts(kernel),
        shared_tiles=[memory for memory in kernel.shared_memories if not isinstance(memory, BarrierMemory)],
        pictures=pictures,
    )


def _shared_accesses(kernel: Kernel) -> list[SharedAccess]:
    """One for each line and kind of instruction, the worst first."""
    worst: dict[Any, SharedAccess] = {}
    for statement, ways, in_loop in sorted(bank_conflicts(kernel), key=lambda found: (-found.ways, not found.in_loop)):
        instruction = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", type(statement).__name__).lower()
        worst.setdefault((statement.span, instruction), SharedAccess(statement.span, instruction, ways, in_loop))
    return list(worst.values())


def _register_layouts(kernel: Kernel) -> list[tuple[Any, list[tuple[Any, Span | None]]]]:
    """Each layout with the tiles that have it, the largest first. Of the tiles on one line, a named one is kept."""
    tiles: dict[Any, dict[Span | None, Any]] = defaultdict(dict)
    for tile, span in kernel.tiles:
        if tile.layout is not None and (tile.name or span not in tiles[tile.layout]):
            tiles[tile.layout][span] = tile
    layouts = sorted(tiles, key=lambda layout: -layout.num_registers)
    return [(layout, [(tile, span) for span, tile in tiles[layout].items()]) for layout in layouts]
