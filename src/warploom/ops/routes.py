"""From a product's tensors to its launches, at a cost that does not depend on having seen this many rows.

A first call is checked in full, and leaves a `Route`: a guard that knows such tensors again, whatever their rows, and
the layer that they make. A later call passes the guard, works out its launches from M, and puts in its addresses.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from warploom.gemm.plans import Layer
from warploom.gemm.problem import Problem
from warploom.ops import checks
from warploom.ops.checks import Footprint
from warploom.runtime.arguments import check_memory, check_sizes, common_device, target_of
from warploom.runtime.modes import DEPENDENT, INTERCEPTOR, PRECOMPILING, SIMULATION
from warploom.runtime.program import MOST_ROWS, ROWS, Run, Step, View, allocator
from warploom.targets import Target

Recipe = tuple[list[Step], Problem]  # the steps come first
Geometry = tuple[tuple[Any, ...], tuple[Any, ...]]  # a shape, and strides

MOST_WEIGHTS, MOST_ROUTES, MOST_SHAPES = 1024, 16, 512  # each table drops its oldest entry for a new one
TUNING: ContextVar[bool] = ContextVar("tuning", default=False)
_PADDED_ROWS = (ROWS + 3) // 4 * 4  # as between the columns of FP8 scales


def merged_axes(sizes: Sequence[int], strides: Sequence[Sequence[int]]) -> list[tuple[int, ...]]:
    """The fewest axes that cover the same elements of several tensors, each as (size, *strides)."""
    axes: list[tuple[int, ...]] = []
    for size, *steps in zip(sizes, *strides, strict=True):
        if axes and size > 1 and list(axes[-1][1:]) == [step * size for step in steps]:
            axes[-1] = (axes[-1][0] * size, *steps)
        elif size > 1:
            axes.append((size, *steps))
    return axes


def as_matrices(geometries: Sequence[Geometry]) -> tuple[int, list[Geometry]] | None:
    """M, and each tensor as a matrix, if their leading axes agree and can be merged.

    The matrices have `ROWS` rows, unless the first or the last lies by columns, where M decides what is aligned.
    """
    leading = geometries[0][0][:-1]
    m, matrices = math.prod(leading), []
    rows = ROWS if m <= MOST_ROWS and geometries[0][1][-1] == geometries[-1][1][-1] == 1 else m
    for shape, strides in geometries:
        axes = merged_axes(leading, [strides[:-1]]) if len(leading) > 1 and shape[:-1] == leading else [(m, strides[0])]
        if shape[:-1] != leading or len(axes) > 1 or not m:
            return None
        width, step = shape[-1], strides[-1]
        pitch = axes[0][1] if m > 1 else 1 if step > 1 else width + -width % 16  # a lone row's spoils no alignment
        padded = rows is ROWS and pitch == 1 and step == m + -m % 4
        matrices.append(((rows, width), (pitch, _PADDED_ROWS if padded else step)))
    return m if rows is ROWS else 1, matrices


class Prepared(NamedTuple):
    """A checked call. Tests and benchmarks walk its layer's plans."""

    layer: Layer | None  # none if the result is empty, or must be computed a matrix at a time
    rows: int
    tensors: list[Tensor]  # those that were given, and last the result


class Product:
    """A call takes tensors, `out`, and options that end with `out_dtype`. Its first tensors and `out` hold the rows."""

    names: list[str]
    row_operands: ClassVar[int] = 1
    takes_batches: ClassVar[bool] = False  # leading axes that make no matrix
    check: Callable[..., None]  # takes the tensors, and the options but the last
    recipe: Callable[..., Recipe]  # takes their views, that of the result, and the same options

    def __init__(self) -> None:
        self.routes: dict[Any, list[Route]] = {}
        self.layer = lru_cache(maxsize=MOST_WEIGHTS)(self._layer)

    def shape(self, *arguments: Any) -> tuple[int, ...]:
        return (*arguments[0].shape[:-1], arguments[self.row_operands].shape[0])

    def is_layer(self, tensors: Sequence[Any]) -> bool:
        """Whether all rows meet one matrix."""
        return True

    def repeat(self, tensors: tuple[Any, ...], out: Tensor | None, options: tuple[Any, ...]) -> Tensor | None:
        """The result, if a route takes the call."""
        if PRECOMPILING.get() is None and INTERCEPTOR.get() is None and not TUNING.get():
            key, given = self._sorted(tensors, out, options)
            for route in self.routes.get(key, ()):
                if route.guard(*given) and (result := route.run(given)) is not None:
                    return result
        return None

    def _sorted(self, tensors: tuple[Any, ...], out: Tensor | None, options: tuple[Any, ...]) -> tuple[Any, list[Any]]:
        """Where the call's routes are kept, and the tensors that it has."""
        given, present, simulation = [], 0, SIMULATION.get()
        for tensor in (*tensors, out):
            present += present + (tensor is not None)
            if tensor is not None:
                given.append(tensor)
        weight = getattr(tensors[self.row_operands], "shape", None)
        return (weight, options, present, simulation and simulation.target), given

    def launch(self, tensors: tuple[Any, ...], out: Tensor | None, options: tuple[Any, ...]) -> Tensor:
        """Checks a call in full, and makes it."""
        layer, rows, given = self.prepare(tensors, out, options)
        result, direct = given[-1], PRECOMPILING.get() is None and INTERCEPTOR.get() is None
        if layer is None:
            for at in range(len(result) if result.numel() else 0):
                parts = (*(tensor[at] for tensor in tensors[: self.row_operands]), *tensors[self.row_operands :])
                if self.repeat(parts, result[at], options) is None:
                    self.launch(parts, result[at], options)
            return result
        if direct and TUNING.get() and result.is_cuda and not torch.cuda.is_current_stream_capturing():
            layer.tune(rows, given)
            self.routes.clear()
        layer.program(layer.choice(rows)).run(rows, given)
        if direct:
            key, route = self._sorted(tensors, out, options)[0], Route(self, layer, tensors, given, out is None)
            self.routes[key] = [route, *self.routes.get(key, [])[: MOST_ROUTES - 1]]
            if len(self.routes) > MOST_WEIGHTS:
                self.routes.pop(next(iter(self.routes)), None)
        return result

    def prepare(self, tensors: tuple[Any, ...], out: Tensor | None, options: tuple[Any, ...]) -> Prepared:
        named = {name: tensor for name, tensor in zip([*self.names, "out"], (*tensors, out)) if tensor is not None}
        device = common_device(named)
        target = target_of(device)
        for name, tensor in named.items():
            check_sizes(name, tensor)
            check_memory(name, tensor)
        self.check(*tensors, *options[:-1])
        checks.check_output(out, shape := self.shape(*tensors, *options), options[-1])
        result = named.pop("out") if out is not None else tensors[0].new_empty(shape, dtype=options[-1])
        if out is not None:
            checks.check_all_apart(named, out)

        given = [*named.values(), result]
        views = [View(at, t.dtype, tuple(t.shape), t.stride(), t.data_ptr() % 16) for at, t in enumerate(given)]
        holding = [*range(self.row_operands), -1]
        found = self.presented([views[at][2:4] for at in holding], self.is_layer(tensors))
        if found is None or not result.numel():
            return Prepared(None, 0, given)
        for at, (sizes, strides) in zip(holding, found[1], strict=True):
            views[at] = views[at]._replace(shape=sizes, strides=strides)
        remaining = iter(views)
        arguments = tuple(None if tensor is None else next(remaining) for tensor in (*tensors, result))
        card = torch.cuda.get_device_name(device) if result.is_cuda else ""
        return Prepared(self.layer(arguments, options[:-1], target, card), found[0], given)

    def presented(self, geometries: list[Geometry], is_layer: bool) -> tuple[int, list[Geometry]] | None:
        """M, and the tensors that hold the rows as the recipe gets them."""
        return (is_layer and as_matrices(geometries)) or ((1, geometries) if self.takes_batches else None)

    def _layer(self, views: tuple[View | None, ...], options: tuple[Any, ...], target: Target, card: str) -> Layer:
        return Layer(*self.recipe(*views, *options), sum(view is not None for view in views), target, card)


class Route:
    def __init__(self, product: Product, layer: Layer, tensors: Sequence[Any], given: list[Tensor], new: bool) -> None:
        self.product, self.layer, self.new, self.is_layer = product, layer, new, product.is_layer(tensors)
        self.names = [name for name, tensor in zip(product.names, tensors) if tensor is not None]
        self.footprints, self.dtype, self.device = [*map(Footprint.of, given)], given[-1].dtype, given[-1].device
        self.holding = [*range(product.row_operands), *([] if new else [len(given) - 1])]
        held = [self.footprints[at][:2] for at in (*range(product.row_operands), -1)]
        self.presented = (product.presented(held, self.is_layer) or (0, []))[1]
        self.needs_gradient = any(tensor.requires_grad for tensor in (given if new else given[-1:]))

        # The guard of torch.compile: it compares class, dtype, device, sizes, strides and dispatch keys.
        given = given[: len(given) - new]
        sizes, strides = (
            [[None] * t.dim() if at in self.holding else list(get(t)) for at, t in enumerate(given)]
            for get in (Tensor.size, Tensor.stride)
        )
        guards: Any = torch._C._dynamo.guards
        self.guard = guards.TensorGuards(*given, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
        self.remainders = [tensor.data_ptr() % 16 for tensor in given]
        self.bind = lru_cache(maxsize=MOST_SHAPES)(self._bind)

    def run(self, given: list[Tensor]) -> Tensor | None:
        addresses = []
        for tensor, remainder in zip(given, self.remainders):
            addresses.append(address := tensor.data_ptr())
            if address & 15 != remainder or address <= 4 * tensor.storage_offset():  # freed storage starts at 0
                return None
        bound = self.bind(DEPENDENT.get(), *[(given[at].shape, given[at].stride()) for at in self.holding])
        if bound is None or (self.needs_gradient and torch.is_grad_enabled()):
            return None
        launch, allocate, reaches = bound
        if allocate is not None:
            given.append(result := allocate())
            addresses.append(result.data_ptr())
        else:
            result = given[-1]
            for address, (least, most, name, operand, out) in zip(addresses, reaches):
                if least < addresses[-1] - address < most:
                    checks.check_apart(name, operand, out, addresses[-1] - address)
            torch._C._increment_version((result,))
        launch(given, addresses)
        return result

    def _bind(self, dependent: bool, *geometries: Geometry) -> tuple[Run, Any, list[Any]] | None:
        """The launches, the result's allocator, and the distances within which `out` could meet each operand."""
        held, out, allocate, reaches = list(geometries), self.footprints[-1], None, []
        if self.new:
            shape = (*held[0][0][:-1], out.shape[-1]) if self.is_layer else out.shape
            held.append((shape, tuple(itertools.accumulate(shape[:0:-1], operator.mul, initial=1))[: len(shape)][::-1]))
            allocate = allocator(*held[-1], self.dtype, self.device)
        found = self.product.presented(held, self.is_layer)
        if found is None or found[1] != self.presented:
            return None
        if not self.new:
            if (out := Footprint(*held[-1], out.itemsize)).overlaps_itself():
                return None
            least = -out.span
            for at, (name, operand) in enumerate(zip(self.names, self.footprints)):
                operand = Footprint(*held[at], operand.itemsize) if at in self.holding else operand
                reaches.append((least, operand.span, name, operand, out))
        return self.layer.program(self.layer.choice(found[0])).bind(found[0], self.device, dependent), allocate, reaches
