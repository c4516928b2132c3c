"""Blocks that change what calling a kernel does: simulate it, only compile it, or launch it without overlap."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from warploom.errors import ArgumentError
from warploom.runtime.built import BuiltKernel, build_all
from warploom.targets import Target, find_target

T = TypeVar("T")


@dataclasses.dataclass
class Simulation:
    target: Target
    sms: int | None = None  # if the chip was shrunk
    launched: list[BuiltKernel] = dataclasses.field(default_factory=list)


SIMULATION: ContextVar[Simulation | None] = ContextVar("simulation", default=None)
PRECOMPILING: ContextVar[dict[BuiltKernel, None] | None] = ContextVar("precompiling", default=None)
INTERCEPTOR: ContextVar[Callable[[Any], None] | None] = ContextVar("interceptor", default=None)  # gets each `Call`
DEPENDENT: ContextVar[bool] = ContextVar("dependent", default=True)
TUNING: ContextVar[bool] = ContextVar("tuning", default=False)
WARMING: ContextVar[Sequence[int]] = ContextVar(
    "warming", default=()
)  # more numbers of rows to precompile products for


class Mode(NamedTuple):
    """All of the above in one, for calls that have no time to ask each."""

    direct: bool = True  # calls are neither intercepted, nor only compiled, nor tuned
    dependent: bool = True
    simulated: Target | None = None


_ORDINARY = Mode()
MODE: ContextVar[Mode] = ContextVar("mode", default=_ORDINARY)


@contextmanager
def setting(variable: ContextVar[Any], value: T) -> Iterator[T]:
    token, simulation = variable.set(value), SIMULATION.get()
    direct = PRECOMPILING.get() is None and INTERCEPTOR.get() is None and not TUNING.get()
    summary = MODE.set(Mode(direct, DEPENDENT.get(), simulation.target if simulation else None))
    try:
        yield value
    finally:
        MODE.reset(summary)
        variable.reset(token)


@contextmanager
def simulate(target: str | Target | None = None, *, sms: int | None = None) -> Iterator[Simulation]:
    """Inside, kernels given CPU tensors run on a simulated GPU with every check on. `sms` shrinks the chip.

    What is not given comes from an enclosing block, such as that of `warploom check`, or else is a whole `sm_90a`.
    """
    outer = SIMULATION.get() or Simulation(find_target("sm_90a"))
    chip, sms = find_target(outer.target if target is None else target), outer.sms if sms is None else sms
    if sms is not None and sms < 1:
        raise ArgumentError(f"`sms` must be at least 1, not {sms}")
    with setting(SIMULATION, Simulation(dataclasses.replace(chip, sms=sms or chip.sms), sms)) as simulation:
        yield simulation


@contextmanager
def dependent_launch(enabled: bool) -> Iterator[None]:
    """Whether kernels that call `wait_for_previous_kernel` may overlap the kernel before them. By default they may."""
    with setting(DEPENDENT, enabled):
        yield


@contextmanager
def precompile() -> Iterator[dict[BuiltKernel, None]]:
    """Inside, kernel calls launch nothing. On leaving, all that they need is compiled in parallel."""
    wanted: dict[BuiltKernel, None] = {}
    with setting(PRECOMPILING, wanted), setting(INTERCEPTOR, None):
        yield wanted
    for error in build_all(list(wanted)):
        if error is not None:
            raise error
