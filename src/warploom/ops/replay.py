"""Makes a repeated call cheap: the first call with a given signature is recorded, and later ones only launch.

A product's implementation may check arguments, ask for temporaries and call kernels, but must not compute with torch.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch

from warploom.ops import choices
from warploom.runtime import modes

MAX_RECORDINGS = 16384
_TEMPORARIES: ContextVar[list[torch.Tensor]] = ContextVar("temporaries")


class _Recording(NamedTuple):
    temporaries: list[Callable[[], torch.Tensor]]
    launches: list[tuple[Callable[[Sequence[int]], None], list[tuple[int, int]]]]  # (which tensor, bytes into it)
    result: int


_RECORDINGS: dict[Hashable, _Recording] = {}


def temporary(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A new contiguous tensor for each call: its result, or memory between its kernels."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    _TEMPORARIES.get([]).append(tensor)
    return tensor


def replayed(
    implementation: Callable[..., torch.Tensor], tensors: Sequence[torch.Tensor | None], *options: Hashable
) -> torch.Tensor:
    """`implementation(*tensors, *options)`, which must return one of the tensors or a temporary."""
    first: Any = tensors[0]
    if not first.is_cuda or modes.PRECOMPILING.get() is not None:
        return implementation(*tensors, *options)
    given, addresses, signature = [], [], [implementation, options, modes.DEPENDENT.get()]
    for tensor in tensors:
        if tensor is None:
            signature.append(None)
        else:
            given.append(tensor)
            addresses.append(address := tensor.data_ptr())
            signature += tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device(), address & 15
    recording = _RECORDINGS.get(key := tuple(signature))
    if recording is None:
        with modes.setting(choices.WANTED, choices.winner(implementation, tensors, options)):
            return _record(key, implementation, tensors, options)
    for allocate in recording.temporaries:
        given.append(tensor := allocate())
        addresses.append(tensor.data_ptr())
    for launch, places in recording.launches:
        launch([addresses[which] + offset for which, offset in places])
    return given[recording.result]


def forget() -> None:
    _RECORDINGS.clear()


def _allocator(like: torch.Tensor) -> Callable[[], torch.Tensor]:
    """This spelling takes half the time of `new_empty` with a `torch.Size`."""
    return partial(torch.empty_strided, tuple(like.shape), like.stride(), dtype=like.dtype, device=like.device)


def _record(
    key: Hashable,
    implementation: Callable[..., torch.Tensor],
    tensors: Sequence[torch.Tensor | None],
    options: tuple[Hashable, ...],
) -> torch.Tensor:
    launches: list[Any] = []
    temporaries: list[torch.Tensor] = []
    with modes.setting(modes.RECORDING, launches), modes.setting(_TEMPORARIES, temporaries):
        result = implementation(*tensors, *options)
    known = [*(tensor for tensor in tensors if tensor is not None), *temporaries]

    def owners(tensor: torch.Tensor) -> list[int]:
        same = [at for at, other in enumerate(known) if other is tensor]
        storage = tensor.untyped_storage().data_ptr()
        return same or [at for at, other in enumerate(known) if other.untyped_storage().data_ptr() == storage]

    # If arguments share memory, it may be unclear which of them a kernel was given. Such a call is not recorded.
    if all(len(owners(tensor)) == 1 for _, used in [*launches, (None, [result])] for tensor in used):
        if len(_RECORDINGS) == MAX_RECORDINGS:
            forget()
        steps = [
            (launch, [(owners(t)[0], t.data_ptr() - known[owners(t)[0]].data_ptr()) for t in used])
            for launch, used in launches
        ]
        _RECORDINGS[key] = _Recording([*map(_allocator, temporaries)], steps, owners(result)[0])
    return result
