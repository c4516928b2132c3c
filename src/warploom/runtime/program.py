"""Kernel calls that are described once, on views without data, and then made for any number of rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import torch

from warploom.compiler.host import host_function
from warploom.compiler.launch import Planner, planner
from warploom.dtypes import int32
from warploom.ir.expr import Var
from warploom.lang.parameters import COMPACT, Form, form_of, parameter_types
from warploom.runtime.arguments import FROM_TORCH, Arguments, target_of
from warploom.runtime.driver import Launcher
from warploom.runtime.script import Script
from warploom.runtime.tuner import first_that_compiles
from warploom.runtime.workspace import finder

MOST_ROWS = COMPACT // 2
ROWS: Any = Var("rows", int32, (1, MOST_ROWS))

_private: Any = torch._C
_empty_here = _private._dynamo.guards._empty_strided_cuda

Run = Callable[[Sequence[torch.Tensor], list[int]], None]  # takes the call's tensors, and their addresses


@dataclass(frozen=True, eq=False)
class Temporary:
    """Memory between two kernels, which each call allocates anew."""

    count: Any
    dtype: torch.dtype


class View(NamedTuple):
    """A tensor that starts where one of the call's does. A size or a stride may be an expression of `ROWS`."""

    source: int | Temporary
    dtype: torch.dtype
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    remainder: int = 0  # of its address, by 16

    @staticmethod
    def temporary(dtype: torch.dtype, rows: Any, columns: Any) -> View:
        return View(Temporary(rows * columns, dtype), dtype, (rows, columns), (columns, 1))

    @property
    def form(self) -> Form:
        return form_of(FROM_TORCH[self.dtype], self.shape, self.strides, self.remainder)[0]

    @property
    def first(self) -> View:
        """As `tensor[0]`."""
        return self._replace(shape=self.shape[1:], strides=self.strides[1:])

    def transpose(self) -> View:
        shape, strides = ((*sizes[:-2], sizes[-1], sizes[-2]) for sizes in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)


def allocator(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
    """On the current GPU it allocates as compiled graphs do, in half the time of `torch.empty`."""
    index = device.index  # None on the CPU
    return lambda: (
        _empty_here(shape, strides, dtype)
        if index is not None and _private._cuda_getDevice() == index
        else torch.empty_strided(shape, strides, dtype=dtype, device=device)
    )


class Step:
    """A call of a kernel. Its arguments are views, run-time integers, None, and NamedTuples of those."""

    def __init__(self, kernel: Script, *arguments: Any) -> None:
        self.kernel, self.scalars, self.views = kernel, list[Any](), dict[str, View]()
        self.known = tuple(map(self._take, parameter_types(kernel._body), arguments))

    def _take(self, name: str, value: Any) -> Any:
        if isinstance(value, int):
            return self.scalars.append(value)
        if not isinstance(value, View):
            return value and tuple(self._take(f"{name}.{field}", part) for field, part in value._asdict().items())
        self.views[name] = value
        form, scalars = form_of(FROM_TORCH[value.dtype], value.shape, value.strides, value.remainder)
        self.scalars += scalars
        return form


class Program:
    """Steps on the `given` tensors of a call, and on temporaries, which are numbered after those."""

    def __init__(self, steps: Sequence[Step], given: int) -> None:
        sources = [view.source for step in steps for view in step.views.values()]
        self.steps = steps
        self.temporaries = [*dict.fromkeys(source for source in sources if isinstance(source, Temporary))]
        order = [*range(given), *self.temporaries]
        self.places = [[order.index(view.source) for view in step.views.values()] for step in steps]
        self.sizes = host_function([ROWS], ([step.scalars for step in steps], [t.count for t in self.temporaries]))
        # By device. It has launchers of its own, so that a weight's tensor map stays encoded.
        self.launchers: dict[int, list[tuple[Planner, Launcher, Any]]] = {}

    def run(self, rows: int, tensors: Sequence[torch.Tensor]) -> None:
        """As ordinary calls of the kernels, which may be simulated, intercepted or only compiled."""
        scalars, counts = self.sizes(rows)
        tensors = [*tensors, *(tensors[0].new_empty(n, dtype=t.dtype) for n, t in zip(counts, self.temporaries))]
        for step, numbers, places in zip(self.steps, scalars, self.places, strict=True):
            step.kernel._run(Arguments(step.known, numbers, dict(zip(step.views, map(tensors.__getitem__, places)))))

    def bind(self, rows: int, device: torch.device, dependent: bool) -> Run:
        """The same, with all worked out that does not depend on the addresses."""
        if device.type != "cuda":
            return lambda tensors, addresses: self.run(rows, tensors)
        (scalars, counts), index = self.sizes(rows), device.index
        if index not in self.launchers:
            self._load(scalars, device)
        launches = []
        for numbers, (plan, launcher, pick) in zip(scalars, self.launchers[index]):
            launch, sizes = plan(numbers, dependent)
            launches.append((launcher, launch, pick, finder(plan.kernel.scratch, sizes, device) if sizes else None))
        allocations = counts and [allocator((n,), (1,), t.dtype, device) for n, t in zip(counts, self.temporaries)]

        def run(tensors: Sequence[torch.Tensor], addresses: list[int]) -> None:
            if allocations:
                temporaries = [allocate() for allocate in allocations]  # they live until every launch is made
                addresses += map(torch.Tensor.data_ptr, temporaries)
            for launcher, launch, pick, find_scratch in launches:
                if find_scratch:
                    scratch, _alive = find_scratch()
                    launcher.run(launch, [*pick(addresses), *scratch])
                else:
                    launcher.run(launch, pick(addresses))

        return run

    def _load(self, scalars: Sequence[tuple[int, ...]], device: torch.device) -> None:
        loaded = []
        for step, numbers, places in zip(self.steps, scalars, self.places, strict=True):
            built = first_that_compiles(step.kernel._tuner.candidates, step.known, target_of(device))
            plan = planner(built.kernel)
            loaded.append((plan, built.load(plan(numbers, True)[0], device.index), itemgetter(*places)))
        self.launchers[device.index] = loaded
