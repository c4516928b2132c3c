"""`Script`, the base of every kernel, and `autotune`."""

from __future__ import annotations

import inspect
import itertools
from abc import ABCMeta
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, TypeVar

from torch.compiler import is_dynamo_compiling

from warploom.errors import ArgumentError, ArgumentTypeError, CompileError
from warploom.lang.builtins import Builtins
from warploom.lang.parameters import parameter_types
from warploom.runtime.arguments import Arguments, check_memory, common_device, sort_arguments, target_of
from warploom.runtime.built import BuiltKernel
from warploom.runtime.call import Call
from warploom.runtime.candidate import Candidate, run
from warploom.runtime.handles import Handle
from warploom.runtime.modes import INTERCEPTOR
from warploom.runtime.tuner import Tuner, first_that_compiles
from warploom.targets import Target, find_target

S = TypeVar("S", bound="type[Script]")


class _ScriptType(ABCMeta):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        """`__init__` runs once for each candidate, with the tuned parameters filled in."""
        kind: Any = cls
        tuned = {name for axis in kind._space for name in axis[0]}
        given = [name for name in list(inspect.signature(kind.__init__).parameters)[1:] if name not in tuned]
        if tuned and len(args) > len(given):
            raise ArgumentTypeError(
                f"{cls.__name__} takes {len(given)} positional arguments: pin a tuned parameter by keyword"
            )
        if tuned:
            args, kwargs = (), {**dict(zip(given, args, strict=False)), **(kind.debug_schedule or {}), **kwargs}
        choices = _choices(kind._space, kwargs)
        if len(choices) == 1:
            script = type.__call__(cls, *args, **choices[0], **kwargs)
            candidates = [Candidate(lambda: script, choices[0])]
        else:
            script = object.__new__(kind)
            candidates = [Candidate(partial(_construct, cls, **choice, **kwargs), choice) for choice in choices]
        vars(script)["_tuner"] = Tuner(f"{cls.__module__}.{cls.__qualname__}", candidates)  # it may be frozen
        vars(script)["_handle"] = Handle(script)
        return script


def _construct(cls: type, /, **parameters: Any) -> Any:
    try:
        return type.__call__(cls, **parameters)
    except AssertionError as error:
        raise CompileError(f"`__init__` refuses this candidate: {error}") from error


def _choices(space: Sequence[list[dict[str, Any]]], pinned: dict[str, Any]) -> list[dict[str, Any]]:
    axes = []
    for axis in space:
        agreeing = [
            option for option in axis if all(pinned.get(name, value) == value for name, value in option.items())
        ]
        rest = [{name: value for name, value in option.items() if name not in pinned} for option in agreeing or axis]
        keys = [(option, repr(option)) for option in rest]  # 1, 1.0 and True are equal, but make different kernels
        axes.append([option for at, option in enumerate(rest) if keys[at] not in keys[:at]])
    return [
        {name: value for option in options for name, value in option.items()} for options in itertools.product(*axes)
    ]


class Script(Builtins, metaclass=_ScriptType):
    """A kernel. `__init__` is ordinary Python that sets constants; `__call__` is compiled, and describes one block."""

    debug_schedule: ClassVar[dict[str, Any] | None] = None
    """Pins tuned parameters."""
    strict: ClassVar[bool] = False
    """Makes a layout conversion a `CompileError`, and a spill or a serialised wgmma a warning."""

    _space: ClassVar[tuple[list[dict[str, Any]], ...]] = ()
    _body: ClassVar[Any]
    _tuner: Tuner
    _handle: Handle

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():  # which passes over the metaclass
            from warploom.runtime.graphs import traced_instance

            return traced_instance(cls, args, kwargs)
        return super().__new__(cls)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "__call__" in vars(cls):
            cls._body = staticmethod(vars(cls)["__call__"])
            del cls.__call__  # calls reach the launcher below

    def __setattr__(self, name: str, value: Any) -> None:
        """A constant that changes after `__init__` makes the next call compile again."""
        super().__setattr__(name, value)
        tuner = vars(self).get("_tuner")
        if tuner and len(tuner.candidates) == 1 and not name.startswith("_"):
            self._tuner = Tuner(tuner.name, [Candidate(lambda: self, tuner.candidates[0].choices)])
            self._handle = Handle(self)

    def _arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        types = parameter_types(self._body)
        if kwargs or len(args) != len(types):
            try:
                bound = inspect.signature(self._body).bind(self, *args, **kwargs)
            except TypeError as error:
                raise ArgumentTypeError(f"{type(self).__name__}({', '.join(types)}): {error}") from None
            bound.apply_defaults()
            args = tuple(bound.arguments.values())[1:]
        return sort_arguments(types, args)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        if is_dynamo_compiling():
            from warploom.runtime.graphs import Traced

            return Traced(self._handle.name)(*args, **kwargs)
        self._run(self._arguments(args, kwargs))

    def _run(self, arguments: Arguments) -> None:
        device = common_device(arguments.tensors)
        target = target_of(device)
        for name, tensor in arguments.tensors.items():
            check_memory(name, tensor)
        if (intercept := INTERCEPTOR.get()) is not None:
            return intercept(Call(type(self).__name__, parameter_types(self._body), self._tuner, arguments, target))
        run(self._tuner.choose(arguments, device, target), arguments, device)

    def compile(self, *args: Any, target: str | Target | None = None, **kwargs: Any) -> BuiltKernel:
        """Builds the first candidate that compiles for these arguments. With a `target` it needs no GPU."""
        arguments = self._arguments(args, kwargs)
        chip = target_of(common_device(arguments.tensors)) if target is None else find_target(target)
        built = first_that_compiles(self._tuner.candidates, arguments.known, chip)
        built.build()
        return built


def autotune(names: str, candidates: Sequence[Any]) -> Callable[[S], S]:
    """Candidate values for `__init__` parameters. Names listed together vary together; stacked decorators multiply."""
    keys = names.replace(",", " ").split()
    rows = [[candidate] if len(keys) == 1 else candidate for candidate in candidates]
    if not rows or any(not isinstance(row, Sequence) or len(row) != len(keys) for row in rows):
        raise ArgumentError(f"autotune({names!r}) needs candidates of {len(keys)} values each, not {list(candidates)}")

    def decorate(cls: S) -> S:
        parameters = inspect.signature(cls.__init__).parameters
        if unknown := [key for key in keys if key not in parameters]:
            raise ArgumentError(f"`{unknown[0]}` is tuned, but is not a parameter of {cls.__name__}.__init__")
        inherited = (axis for axis in cls._space if not set(keys) & set(axis[0]))
        cls._space = ([dict(zip(keys, row, strict=True)) for row in rows], *inherited)
        return cls

    return decorate
