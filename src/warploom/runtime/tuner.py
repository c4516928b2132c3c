"""Times alternatives on a GPU: a Script's candidates, or the library's plans."""

from __future__ import annotations

import hashlib
import statistics
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import torch

from warploom.compiler.launch import plan_launch
from warploom.errors import ArgumentError, CompileError, Error
from warploom.runtime import cache, modes
from warploom.runtime.arguments import Arguments
from warploom.runtime.built import BuiltKernel, build_all, with_progress
from warploom.runtime.candidate import Candidate, run
from warploom.targets import Target

T = TypeVar("T")
Trial = Callable[[Sequence[torch.Tensor]], None]

LAPS, MOST_SETS, COPIED_BYTES = 5, 32, 256 << 20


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

        def trial(built: BuiltKernel, tensors: Sequence[torch.Tensor]) -> None:
            run(built, arguments._replace(tensors=dict(zip(arguments.tensors, tensors, strict=True))), device)

        trials, written = {built: partial(trial, built) for built in usable}, {at for b in usable for at in b.written}
        with torch.cuda.device(device):
            winner = fastest(trials, list(arguments.tensors.values()), written)
        cache.remember(key, {"candidate": self.candidates.index(usable[winner]), "source": _digest(winner)})
        return winner


def _digest(built: BuiltKernel) -> str:
    return hashlib.sha256(built.source.encode()).hexdigest()


def fastest(trials: Mapping[T, Trial], tensors: Sequence[torch.Tensor], written: Collection[int]) -> T:
    """Times each trial on copies of the tensors: at least of those `written`, so that it leaves no trace, and of all
    where they are small enough that they would otherwise be found in L2."""
    size = sum(tensor.untyped_storage().nbytes() for tensor in tensors)
    sets = [clones(tensors, written)] + [clones(tensors) for _ in range(min(MOST_SETS, COPIED_BYTES // max(size, 1)))]
    times = {name: _seconds(trials[name], sets) for name in with_progress(trials, "Timing", len(trials))}
    return min(times, key=times.__getitem__)


def clones(tensors: Sequence[torch.Tensor], chosen: Collection[int] | None = None) -> list[torch.Tensor]:
    """The tensors, with the same strides, alignment and overlaps, on copies of all storage or of the chosen ones'."""
    storages = [tensor.untyped_storage() for tensor in tensors]
    distinct = {storage.data_ptr(): storage for at, storage in enumerate(storages) if chosen is None or at in chosen}
    copies = {address: storage.clone() for address, storage in distinct.items()}
    return [
        t.new_empty(0).set_(copies.get(storage.data_ptr(), storage), t.storage_offset(), t.shape, t.stride())
        for t, storage in zip(tensors, storages, strict=True)
    ]


def _seconds(trial: Trial, sets: Sequence[Sequence[torch.Tensor]]) -> float:
    trial(sets[0])
    event: Callable[..., Any] = torch.cuda.Event
    laps = [(event(enable_timing=True), event(enable_timing=True)) for _ in range(LAPS)]
    for start, end in laps:
        torch.cuda._sleep(400_000 * len(sets))  # the launches queue up meanwhile, so that the host is not what is timed
        start.record()
        for tensors in sets:
            trial(tensors)
        end.record()
    laps[-1][1].synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in laps) / 1e3 / len(sets)
