"""Chooses among a Script's candidates: the fastest on a GPU, and elsewhere the first that compiles."""

from __future__ import annotations

import hashlib
import statistics
import warnings
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch

from warploom.compiler.launch import plan_launch
from warploom.errors import ArgumentError, CompileError, Error
from warploom.runtime import cache, modes
from warploom.runtime.arguments import Arguments
from warploom.runtime.built import BuiltKernel, build_all, with_progress
from warploom.runtime.candidate import Candidate, run
from warploom.targets import Target

TIMED_RUNS = 7


def bucket(number: int) -> int:
    """Rounds up to the series 1, 2, 3, 4, 6, 8, 12, 16, 24, ..."""
    step = 1 << max(0, (number - 1).bit_length() - 2)
    return -(-number // step) * step


def first_that_compiles(candidates: list[Candidate], known: tuple[Any, ...], target: Target) -> BuiltKernel:
    errors = []
    for candidate in candidates:
        try:
            return candidate.lower(known, target)
        except CompileError as error:
            errors.append(error)
    raise errors[0]


class Tuner:
    def __init__(self, name: str, candidates: list[Candidate]) -> None:
        self.name, self.candidates = name, candidates
        self.winners: dict[tuple[Any, ...], BuiltKernel] = {}

    def choose(self, arguments: Arguments, device: torch.device, target: Target) -> BuiltKernel:
        if len(self.candidates) == 1 or device.type == "cpu" or modes.PRECOMPILING.get() is not None:
            return first_that_compiles(self.candidates, arguments.known, target)
        key = (target, arguments.known, tuple(bucket(n) for n in arguments.scalars if isinstance(n, int)))
        if key not in self.winners:
            # The default's source tells apart instances whose untuned parameters differ.
            default = first_that_compiles(self.candidates, arguments.known, target)
            choices = [candidate.choices for candidate in self.candidates]
            stored = repr((self.name, choices, _digest(default), torch.cuda.get_device_name(device), key))
            winner = self._recall(stored, arguments, target)
            if winner is None and torch.cuda.is_current_stream_capturing():  # timing would break the capture
                return default
            self.winners[key] = winner or self._tune(stored, arguments, device, target)
        return self.winners[key]

    def _recall(self, key: str, arguments: Arguments, target: Target) -> BuiltKernel | None:
        """The stored winner, unless the kernel has been edited since."""
        stored = cache.recall(key)
        if stored is None:
            return None
        try:
            built = self.candidates[stored["candidate"]].lower(arguments.known, target)
        except CompileError:
            return None
        return built if _digest(built) == stored["source"] else None

    def _usable(self, arguments: Arguments, target: Target) -> dict[BuiltKernel, Candidate]:
        """Builds every candidate, and reports those that do not compile or whose assumptions these arguments break."""
        usable: dict[BuiltKernel, Candidate] = {}
        dropped: dict[Candidate, Error] = {}
        for candidate in with_progress(self.candidates, f"Lowering {self.name}", len(self.candidates)):
            try:
                built = candidate.lower(arguments.known, target)
                plan_launch(built.kernel, arguments.scalars)
                usable[built] = candidate
            except (CompileError, ArgumentError) as error:
                dropped[candidate] = error
        for built, failure in zip(list(usable), build_all(list(usable)), strict=True):
            if failure is not None:
                dropped[usable.pop(built)] = failure
        report = "".join(f"\n{candidate.choices}: {error}" for candidate, error in dropped.items())
        if not usable:
            raise CompileError(f"{self.name}: every candidate is dropped:{report}")
        if dropped:
            count = f"{len(dropped)} of {len(self.candidates)}"
            warnings.warn(f"{self.name}: {count} candidates are dropped:{report}", stacklevel=6)
        return usable

    def _tune(self, key: str, arguments: Arguments, device: torch.device, target: Target) -> BuiltKernel:
        usable = self._usable(arguments, target)
        with torch.cuda.device(device), modes.setting(modes.RECORDING, None):
            times = {
                built: _seconds(built, arguments._replace(tensors=clones(arguments.tensors)), device)
                for built in with_progress(usable, f"Timing {self.name}", len(usable))
            }
        winner = min(times, key=times.__getitem__)
        cache.remember(key, {"candidate": self.candidates.index(usable[winner]), "source": _digest(winner)})
        return winner


def _digest(built: BuiltKernel) -> str:
    return hashlib.sha256(built.source.encode()).hexdigest()


def clones(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Copies with the same strides, alignment and overlaps, so that trials leave no trace in the originals."""
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors.values()}
    copies = {address: storage.clone() for address, storage in storages.items()}
    return {
        name: tensor.new_empty(0).set_(
            copies[tensor.untyped_storage().data_ptr()], tensor.storage_offset(), tensor.shape, tensor.stride()
        )
        for name, tensor in tensors.items()
    }


def _seconds(built: BuiltKernel, trial: Arguments, device: torch.device) -> float:
    run(built, trial, device)
    event: Callable[..., Any] = torch.cuda.Event
    events = [event(enable_timing=True) for _ in range(TIMED_RUNS + 1)]
    torch.cuda._sleep(1_000_000)  # the launches queue up meanwhile, so that the host's pace is not what is timed
    events[0].record()
    for end in events[1:]:
        run(built, trial, device)
        end.record()
    events[-1].synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in pairwise(events)) / 1e3
