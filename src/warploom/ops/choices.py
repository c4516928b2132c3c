"""Which configuration a product uses: its cost model's favourite, unless `tuning` has measured a faster one."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

import torch

from warploom.runtime import cache, modes, timing
from warploom.runtime.tuner import clones

T = TypeVar("T")

SHORTLIST = 12  # how many of a model's favourites tuning tries

TUNING: ContextVar[bool] = ContextVar("tuning", default=False)
WANTED: ContextVar[str | None] = ContextVar("wanted", default=None)
_OFFERED: ContextVar[list[str]] = ContextVar("offered")


def pick(ranked: Sequence[T]) -> T:
    """`ranked` has the cost model's favourite first. A configuration is known by its `repr`."""
    if (offered := _OFFERED.get(None)) is not None:
        offered.extend(map(repr, ranked[:SHORTLIST]))
    wanted = WANTED.get()
    return next((choice for choice in ranked if repr(choice) == wanted), ranked[0]) if wanted else ranked[0]


def winner(implementation: Callable[..., object], tensors: Sequence[Any], options: Sequence[Hashable]) -> str | None:
    """The configuration measured fastest for this call on a GPU, if any was. While tuning, it measures if need be."""
    device = tensors[0].device
    inputs = [t if t is None else (tuple(t.shape), t.stride(), t.dtype) for t in tensors[:-1]]
    key = repr((implementation.__name__, torch.cuda.get_device_name(device), inputs, options))
    stored = cache.recall(key)
    if stored is None and TUNING.get() and not torch.cuda.is_current_stream_capturing():
        with torch.cuda.device(device):
            stored = {"choice": _fastest(lambda given: implementation(*given, *options), tensors)}
        cache.remember(key, stored)
    return stored["choice"] if stored else None


def _fastest(product: Callable[[Sequence[Any]], object], tensors: Sequence[Any]) -> str | None:
    sets = [tensors]

    def trial(choice: str | None, index: int) -> None:
        with modes.setting(WANTED, choice):
            product(sets[index])

    offered: list[str] = []
    with modes.precompile():
        with modes.setting(_OFFERED, offered):
            trial(None, 0)
        for choice in offered:
            trial(choice, 0)
    if len(offered) < 2:
        return None
    # As in a model, weights must come from memory and not from L2, so the trials walk over copies.
    given = {str(at): tensor for at, tensor in enumerate(tensors) if tensor is not None}
    size = sum(tensor.untyped_storage().nbytes() for tensor in given.values())
    for copies in (clones(given) for _ in range(min(timing.MAX_SETS, timing.COLD_BYTES // 4 // size))):
        sets.append([copies.get(str(at)) for at in range(len(tensors))])
    times = timing.compare({choice: partial(trial, choice) for choice in offered}, len(sets), rounds=5)
    return min(times, key=times.__getitem__)
