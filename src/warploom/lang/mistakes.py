"""Says what to do about the errors that Python itself raises while a kernel is traced."""

from __future__ import annotations

import difflib
import inspect
from typing import Any

from warploom.errors import CompileError, Error

# By the name of a class, which is all that Python's messages give.
_USES = {
    "Pointer": "a pointer has no shape, so describe its memory with `self.global_view`",
    "GlobalTensor": "a view's data moves by `self.load_global` and `self.store_global`, or `.item()` for one element",
    "SharedTensor": "a shared tile's data moves by `self.load_shared` and `self.store_shared`",
    "Accumulator": "`.read()` gives an accumulator's sum as a register tile",
    "RegisterTensor": "a register tile takes Python's arithmetic, and builtins such as `self.exp` and `self.dot`",
    "Scalar": "a run-time scalar is one number, which Python's arithmetic and `range` take",
    "Range": "a run-time range takes a start, a stop and a step, and only a `for` statement can walk it",
    "Barriers": "index it to get one barrier",
    "DataType": "convert a value with `.to(dtype)` or `self.cast`",
}
_ELSEWHERE = {
    "threadIdx": "a kernel describes a block, so use tiles, `self.arange` and thread groups",
    "cuda": "layouts are inferred, or built with `wl.layout`",
    "clc": "for a persistent kernel, step through the tiles by `self.gridDim.x`",
    "T": "use `.transpose()`",
    "astype": "use `.to(dtype)`",
    "program_id": "use `self.blockIdx.x`",
    "num_programs": "use `self.gridDim.x`",
    "load": "use `self.load_global`, `self.load_shared` or `self.gather`",
    "store": "use `self.store_global` or `self.store_shared`",
    **dict.fromkeys(("zeros", "zeros_like", "full"), "use `self.register_tensor(dtype=, shape=, init=)`"),
}


def refusal(wanted: str, value: Any) -> CompileError:
    """For a value of the wrong kind."""
    use = _USES.get(type(value).__name__)
    return CompileError(f"{wanted}, not {value!r}" + f": {use}" * bool(use))


def check_call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """After a builtin has raised a TypeError: if the arguments were the cause, shows what it takes."""
    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        return
    signature = inspect.signature(function)
    bind(function.__name__, signature, args, kwargs)


def bind(name: str, signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        plain = [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"]
        raise CompileError(f"{error}: the call is `{name}{inspect.Signature(plain)}`") from None
    bound.apply_defaults()
    return dict(bound.arguments)


def explained(error: Exception, builtins: Any) -> str:
    """`builtins` is the kernel's `self`."""
    if isinstance(error, Error):
        return str(error)
    if isinstance(error, AttributeError) and error.name and error.obj is not None:
        return missing(error.obj, error.name, builtins)
    text = f"{type(error).__name__}: {error}"
    use = next((use for kind, use in _USES.items() if isinstance(error, TypeError) and kind in text), None)
    return text + f"; {use}" * bool(use)


def _public(owner: Any) -> list[str]:
    return [name for name in dir(owner) if not name.startswith("_")]


def _calls(builtins: Any) -> list[str]:
    """Everything that a kernel can call on `self`, with the members of namespaces such as `tma`."""
    members = {name: inspect.getattr_static(builtins, name) for name in _public(builtins)}
    spaces = {name: space for name, space in members.items() if type(space).__module__.startswith("warploom.lang")}
    return [
        *(name for name, member in members.items() if inspect.isroutine(member)),
        *(f"{name}.{call}" for name, space in spaces.items() for call in _public(space)),
    ]


def _nearest(name: str, known: list[str], least: float) -> str | None:
    """The most alike of these names. Holding the other as a whole word, as `store_global` does `store`, counts too."""

    def likeness(candidate: str) -> float:
        last = candidate.rpartition(".")[2]
        ratio = max(difflib.SequenceMatcher(None, name, form).ratio() for form in (candidate, last))
        return ratio + 0.25 * (f"_{name}_" in f"_{last}_" or f"_{last}_" in f"_{name}_")

    best = max(known, key=likeness, default=None)
    return best if best and likeness(best) >= least else None


def missing(owner: Any, name: str, builtins: Any, is_called: bool = False) -> str:
    kind = owner.__name__ if inspect.ismodule(owner) else type(owner).__name__
    is_kernel = owner is builtins or hasattr(type(owner), "register_tensor")
    near = _nearest(name, _calls(owner), 0.5) if is_kernel and is_called else _nearest(name, _public(owner), 0.7)
    if name in _ELSEWHERE:
        remedy = _ELSEWHERE[name]
    elif kind in ("RegisterTensor", "Scalar", "warploom") and hasattr(type(builtins), name):
        remedy = f"use `self.{name}({'tile' if kind == 'RegisterTensor' else '...'})`"
    elif near:
        remedy = f"did you mean `{near}`?"
    elif is_kernel:
        remedy = "the language has no such call" if is_called else "set it in `__init__`"
    else:
        remedy = _USES.get(kind, "check its spelling and its kind")
    return f"{repr(owner) if kind in _USES else f'`{kind}`'} has no `{name}`: {remedy}"
