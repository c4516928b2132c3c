"""Runs a kernel's statements for one warp, as a coroutine that yields whenever the warp must wait."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from typing import TypeVar

import numpy as np

from warploom.errors import DeadlockError, MemoryAccessError, SimulationError
from warploom.ir import core
from warploom.ir.core import Block, Statement
from warploom.isa.machine import Blocked, Instruction
from warploom.sim.order import race
from warploom.sim.warp import Warp

MAX_LAPS = 1 << 17  # of one `while` loop
Choice = TypeVar("Choice")


class Jump(Exception):
    def __init__(self, kind: type) -> None:
        self.kind = kind


def run_warp(warp: Warp) -> Iterator[Blocked]:
    with suppress(Jump):
        yield from _block(warp, warp.grid.kernel.body)
    warp.exited = True
    warp.registers.clear()


def _block(warp: Warp, block: Block) -> Iterator[Blocked]:
    for statement in block:
        warp.statement = statement
        match statement:
            case Instruction():
                _claim_registers(warp, statement)
                warp.touched.clear()
                if (waiting := statement.run(warp)) is not None:
                    yield from waiting
                if warp.observer is not None:
                    warp.observer(warp, statement)
            case core.Let(var, value):
                _claim_registers(warp, statement)
                warp.variables[var] = warp.value(value)
            case core.Map(target, value, count):
                _claim_registers(warp, statement)
                warp.map(target, value, count)
            case core.Declare(array):
                shape = warp.lanes, array.words * array.word_bits // 8
                warp.registers[array] = np.full(shape, warp.grid.poison, np.uint8)
            case core.Assign(var, value):
                warp.assign(var, warp.value(value))
            case core.If(condition, then, otherwise):
                yield from _block(warp, then if _agreed(warp, bool(warp.uniform(condition))) else otherwise)
            case core.Scope():
                yield from _scope(warp, statement)
            case core.For() | core.Loop():
                yield from _loop(warp, statement)
            case core.Check(condition, message, values):
                if not warp.uniform(condition):
                    raise warp.fault(MemoryAccessError, message.format(*map(warp.uniform, values)))
            case _:
                raise Jump(type(statement))


def _scope(warp: Warp, scope: core.Scope) -> Iterator[Blocked]:
    member = warp.value(scope.member)
    if not member.any():
        return
    active, group = warp.active, warp.group
    if member.ndim:
        if not (active & member[:, 0]).any():
            return
        warp.activate(active & member[:, 0])
    warp.group = scope.group
    yield from _block(warp, scope.body)
    warp.group = group
    if member.ndim:
        warp.activate(active)


def _agreed(warp: Warp, choice: Choice) -> Choice:
    """The first warp of a group to come to a branch or a loop sets the course for the others."""
    group, lanes = warp.group, warp.lanes
    if group.size <= lanes or not (len(group.starts) == 1 or group.is_whole(lanes)):
        return choice
    which = group.key, bisect_left(group.starts, (warp.index + 1) * lanes)
    course, position = warp.block.courses[which], warp.choices[which]
    warp.choices[which] += 1
    if position == len(course):
        course.append((choice, warp))
    elif (first := course[position])[0] != choice:
        raise warp.fault(
            SimulationError,
            f"the threads of a group must agree on a branch or a loop, but warp {first[1].index} has {first[0]} and "
            f"warp {warp.index} has {choice}: a variable that only some of them assigned differs from then on",
        )
    return choice


def _laps(warp: Warp, loop: core.For) -> range:
    laps, grid = _agreed(warp, range(*map(warp.uniform, (loop.start, loop.stop, loop.step)))), warp.grid
    grid.longest_loop = max(grid.longest_loop, len(laps))
    if grid.lap_limit is not None and len(laps) > grid.lap_limit:
        raise warp.fault(SimulationError, "junk reaches the bounds of this loop")
    least, most = loop.var.dtype.limits
    if laps and not least <= laps[-1] + laps.step <= most:
        raise warp.fault(SimulationError, f"the index overflows {loop.var.dtype} as it steps past the end of {laps}")
    return laps


def _loop(warp: Warp, loop: core.For | core.Loop) -> Iterator[Blocked]:
    counted = isinstance(loop, core.For)
    laps = _laps(warp, loop) if isinstance(loop, core.For) else range(MAX_LAPS)
    for lap in laps:
        if isinstance(loop, core.For):
            warp.variables[loop.var] = loop.var.dtype.numpy(lap)
        try:
            yield from _block(warp, loop.body)
        except Jump as jump:
            if jump.kind is core.Break:
                return
            if jump.kind is core.Return:
                raise
    if not counted:
        warp.statement = loop
        raise warp.fault(DeadlockError, f"this loop has not ended after {MAX_LAPS} laps")


def _claim_registers(warp: Warp, statement: Statement) -> None:
    touched = warp.program.claims(statement)
    if not touched:
        return
    warp.unfenced.update(dict.fromkeys(touched, statement))
    for registers in touched & warp.in_flight.keys():
        stamp, product = warp.in_flight.pop(registers)
        if not (event := warp.event(stamp, product)).precedes(warp.clock):
            raise race(f"the registers of `{registers.name}`", "in use", event, "touched", warp.event())
