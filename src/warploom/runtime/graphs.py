"""Kernel calls inside `torch.compile`. Each becomes `torch.ops.warploom.launch`, which says what it reads and writes.

Dynamo traces `Traced` and `_outline`. The functions that are marked as constant run for real while it does, so they
take only constants, and an `Outline` stands in for the arguments. This module imports dynamo, which is slow, so it is
itself imported only by a call that is being traced.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar, statically_known_true

from warploom import dtypes
from warploom.errors import ArgumentError, CompileError
from warploom.lang.parameters import CONSTANT_TYPES, Maybe, Record, parameter_types
from warploom.runtime.arguments import Arguments, common_device, target_of
from warploom.runtime.handles import HANDLES
from warploom.runtime.tuner import first_that_compiles

Outline: TypeAlias = tuple[Any, ...]  # a word for what an argument is, and then what is known of it

# ---- Traced


class Traced:
    """What a Script is to dynamo."""

    def __init__(self, handle: str) -> None:
        self.handle = handle

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        if not torch.compiler.is_dynamo_compiling():  # it has left the function that made it
            return HANDLES[self.handle].script(*args, **kwargs)
        tensors: list[torch.Tensor] = []
        numbers: list[Any] = []
        outline = _outline((args, kwargs), "", _constants(self.handle), tensors, numbers)
        name = _prepare(self.handle, outline, tensors[0].device if tensors else None)
        writes = _writes(name)
        read = [tensor for at, tensor in enumerate(tensors) if at not in writes]
        torch.ops.warploom.launch(name, read, [tensors[at] for at in writes], numbers)


def traced_instance(cls: type, args: Sequence[Any], kwargs: dict[str, Any]) -> Traced:
    """A Script that the compiled function makes is made once, while tracing."""
    return Traced(_construct(cls, _outline((args, kwargs), "", None, [], [])))


def _outline(value: Any, path: str, constants: Any, tensors: list[torch.Tensor], numbers: list[Any]) -> Outline:
    """Moves the tensors and the run-time numbers to their lists. `constants` has the others' paths; None is all."""
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        ones = tuple([statically_known_true(size == 1) for size in value.shape])
        return "tensor", value.dtype, ones, tuple([statically_known_true(stride == 1) for stride in value.stride()])
    if isinstance(value, (tuple, list, dict)):
        keyed = list(value.items() if isinstance(value, dict) else enumerate(value))
        parts = [_outline(part, f"{path}/{key}", constants, tensors, numbers) for key, part in keyed]
        return "several", type(value), tuple([key for key, _ in keyed]), tuple(parts)
    if isinstance(value, (int, float)):
        if constants is None or path in constants:
            return "constant", guard_scalar(value)
        numbers.append(value)
        return "number", 1.0 if isinstance(value, float) else 1
    return ("dtype", value.name) if isinstance(value, dtypes.DataType) else ("constant", value)


# ---- Run while tracing


class _Launch(NamedTuple):
    script: Any
    outline: Outline
    writes: tuple[int, ...]  # places among the tensors of the outline


_LAUNCHES: dict[str, _Launch] = {}
_CONSTRUCTED: list[Any] = []  # nothing else keeps them alive


@torch.compiler.assume_constant_result
def _construct(cls: type, outline: Outline) -> str:
    def refuse(_: Outline) -> None:
        raise ArgumentError(f"`{cls.__name__}(...)` is given a tensor: make it outside the compiled function")

    args, kwargs = _filled(outline, refuse)
    _CONSTRUCTED.append(script := cls(*args, **kwargs))
    return script._handle.name


@torch.compiler.assume_constant_result
def _constants(handle: str) -> tuple[str, ...]:
    """The paths, by position and by keyword, of the arguments that the kernel is compiled for."""

    def within(kind: Any, path: str) -> Iterator[str]:
        kind = kind.kind if isinstance(kind, Maybe) else kind
        if isinstance(kind, Record):
            for at, field in enumerate(kind.fields.values()):
                yield from within(field, f"{path}/{at}")
        elif kind in CONSTANT_TYPES:
            yield path

    types = enumerate(parameter_types(HANDLES[handle].script._body).items())
    return tuple(path for at, (name, kind) in types for way in (f"/0/{at}", f"/1/{name}") for path in within(kind, way))


@torch.compiler.assume_constant_result
def _prepare(handle: str, outline: Outline, device: torch.device | None) -> str:
    """Finds what any candidate may write, if the tensors are aligned. The name also keys torch's caches."""
    script, examples = HANDLES[handle].script, []

    def example(leaf: Outline) -> Any:
        if leaf[0] == "number":
            return leaf[1]
        _, dtype, ones, units = leaf
        shape, strides = [1 if one else 16 for one in ones], [1 if unit else 16 for unit in units]
        examples.append(torch.empty_strided(shape, strides, dtype=dtype, device="meta"))
        return examples[-1]

    arguments: Arguments = script._arguments(*_filled(outline, example))
    candidates, target = script._tuner.candidates, target_of(device or common_device({}))
    first, given = first_that_compiles(candidates, arguments.known, target), list(arguments.tensors.values())
    written = set()
    for candidate in candidates:
        with suppress(CompileError):
            written |= {id(given[at]) for at in candidate.lower(arguments.known, target).written}
    name = f"{handle}-{hashlib.sha256(repr((outline, first.source)).encode()).hexdigest()[:16]}"
    _LAUNCHES[name] = _Launch(script, outline, tuple(at for at, tensor in enumerate(examples) if id(tensor) in written))
    return name


@torch.compiler.assume_constant_result
def _writes(name: str) -> tuple[int, ...]:
    return _LAUNCHES[name].writes


def _filled(outline: Outline, fill: Callable[[Outline], Any]) -> Any:
    """The arguments again, with what `fill` gives for each tensor and number."""
    match outline:
        case "several", kind, keys, parts:
            values = [_filled(part, fill) for part in parts]
            make: Any = getattr(kind, "_make", kind)
            return make(zip(keys, values, strict=True) if issubclass(kind, dict) else values)
        case "dtype", name:
            return dtypes.BY_NAME[name]
        case "constant", value:
            return value
    return fill(outline)


# ---- Run by the graph


def _launch(name: str, read: list[torch.Tensor], written: list[torch.Tensor], numbers: list[Any]) -> None:
    if name not in _LAUNCHES:
        raise ArgumentError(f"the graph calls {name}, which another process traced: compile the function in this one")
    script, outline, writes = _LAUNCHES[name]
    tensors = list(read)
    for at, tensor in zip(writes, written, strict=True):
        tensors.insert(at, tensor)
    queues = {"tensor": iter(tensors), "number": iter(numbers)}
    arguments: Arguments = script._arguments(*_filled(outline, lambda leaf: next(queues[leaf[0]])))

    device, given = common_device(arguments.tensors), list(arguments.tensors.items())
    for at in script._tuner.choose(arguments, device, target_of(device)).written:
        if not any(given[at][1] is tensor for tensor in written):
            raise ArgumentError(f"{name} writes `{given[at][0]}` only for some alignments, which a graph cannot know")
    script._run(arguments)


_LIBRARY = torch.library.Library("warploom", "FRAGMENT")
_LIBRARY.define(
    "launch(str name, Tensor[] read, Tensor(a!)[] written, Scalar[] numbers) -> ()",
    tags=[torch.Tag.needs_exact_strides],
)
_LIBRARY.impl("launch", _launch, "CompositeExplicitAutograd")
_LIBRARY.impl("launch", torch.library.fallthrough_kernel, "Autograd")  # as outside a graph, there is no gradient
torch.library.register_fake("warploom::launch", lambda *_: None, lib=_LIBRARY)
