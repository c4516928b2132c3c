"""From a product's tensors to its launches, at a cost that does not depend on having seen this many rows.

A first call is checked in full, and leaves a `Route`: a guard that knows such tensors again, whatever their rows, and
the layer that they make. With other rows, a call passes that guard and works out its launches from M. If that M comes
again soon, they are kept as a `Repeat`, which only puts in new addresses.
"""

from __future__ import annotations

import math
import operator
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple, cast

import torch
from torch import Tensor

from warploom.gemm.chain import Chain
from warploom.gemm.plans import Layer
from warploom.gemm.problem import Problem
from warploom.ops import checks
from warploom.ops.checks import Footprint
from warploom.runtime.arguments import check_memory, check_sizes, common_device, target_of
from warploom.runtime.modes import INTERCEPTOR, MODE, PRECOMPILING, TUNING, WARMING
from warploom.runtime.program import MOST_ROWS, ROWS, Run, Step, View, allocator
from warploom.targets import Target

Recipe = tuple[list[Step], Problem]  # the steps come first
Repeat = Callable[[Sequence[Tensor]], Tensor | None]
Geometry = tuple[tuple[Any, ...], tuple[Any, ...]]  # a shape, and strides

MOST_KEYS, MOST_ENTRIES = 512, 16  # of a table, and under one key
LOW_ADDRESS = 1 << 40  # freed storage starts at 0, so a view of it lies below this
_guard: Any = cast(Any, torch._C)._dynamo.guards.TensorGuards  # of class, dtype, device, sizes and dispatch keys
_STATIC = {"dynamic_dims_sizes": None, "dynamic_dims_strides": None}
_address = Tensor.data_ptr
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


class Table(OrderedDict[Any, list[Any]]):
    """Drops its oldest key for a new one, so that it never has to be emptied."""

    def add(self, key: Any, *entries: Any) -> None:
        self[key] = [*entries, *self.get(key, ())][:MOST_ENTRIES]
        if len(self) > MOST_KEYS:
            self.popitem(last=False)


class Prepared(NamedTuple):
    """A checked call. Tests and benchmarks walk its layer's plans."""

    layer: Any  # a `Layer` or a `Chain`; None if the result is empty, or must be computed a matrix at a time
    rows: int
    tensors: list[Tensor]  # those that were given, and last the result


class Product:
    """A call has tensors that end with `out`, and options that end with `out_dtype`. `out` and the first hold rows."""

    names: list[str]
    row_operands: ClassVar[int] = 1
    takes_batches: ClassVar[bool] = False  # leading axes that make no matrix
    check: Callable[..., None]  # takes the tensors, and the options but the last
    recipe: Callable[..., Recipe]  # takes their views, that of the result, and the same options

    def __init__(self) -> None:
        self.routes, self.repeats = Table(), Table()
        self.layer = lru_cache(maxsize=MOST_KEYS)(self._layer)

    def shape(self, *arguments: Any) -> tuple[int, ...]:
        return (*arguments[0].shape[:-1], arguments[self.row_operands].shape[0])

    def is_layer(self, tensors: Sequence[Any]) -> bool:
        """Whether all rows meet one matrix."""
        return True

    def repeat(self, tensors: tuple[Any, ...], options: tuple[Any, ...]) -> Tensor | None:
        """The result, if such a call has been checked before."""
        try:
            key = tensors[self.row_operands].shape, options, MODE.get(), tensors[0].shape
        except (AttributeError, RuntimeError):  # it is no plain tensor, as the checks will say
            return None
        for route, guard, repeat in (kept := self.repeats.get(key)) or ():
            if (given := route.given(tensors)) and guard(*given) and (result := repeat(given)) is not None:
                return result
        for route in self.routes.get(key[:3], ()):
            if (given := route.given(tensors)) and route.guard(*given) and (repeat := route.bind(given)):
                if kept is None:  # most lengths of prompt never come again
                    self.repeats.add(key)
                else:
                    self.repeats.add(key, (route, _guard(*given, **_STATIC).check, repeat))
                if (result := repeat(given)) is not None:
                    return result
        return None

    def launch(self, tensors: tuple[Any, ...], options: tuple[Any, ...]) -> Tensor:
        """Checks a call in full, and makes it."""
        layer, rows, given = self.prepare(tensors, options)
        result, held, mode = given[-1], self.row_operands, MODE.get()
        if layer is None:
            for at in range(len(result) if result.numel() else 0):
                parts = (*(tensor[at] for tensor in tensors[:held]), *tensors[held:-1], result[at])
                if self.repeat(parts, options) is None:
                    self.launch(parts, options)
            return result
        timed = TUNING.get() and PRECOMPILING.get() is None and INTERCEPTOR.get() is None and result.is_cuda
        if timed and not torch.cuda.is_current_stream_capturing():
            layer.tune(rows, given)
            self.repeats.clear()
        for plan in {layer.choice(m) for m in (rows, *WARMING.get())}:
            layer.program(plan).run(rows, given)
        if mode.direct:
            self.routes.add((tensors[held].shape, options, mode), Route(self, layer, tensors, given, mode.dependent))
        return result

    def prepare(self, call: tuple[Any, ...], options: tuple[Any, ...]) -> Prepared:
        named = {name: tensor for name, tensor in zip([*self.names, "out"], call) if tensor is not None}
        *tensors, out = call
        device = common_device(named)
        target = target_of(device)
        for name, tensor in named.items():
            check_sizes(name, tensor.shape)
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

    def _layer(
        self, views: tuple[View | None, ...], options: tuple[Any, ...], target: Target, card: str
    ) -> Layer | Chain:
        return Layer(*self.recipe(*views, *options), sum(view is not None for view in views), target, card)


class Route:
    def __init__(
        self, product: Product, layer: Any, tensors: Sequence[Any], given: list[Tensor], dependent: bool
    ) -> None:
        self.product, self.layer, self.dependent, self.is_layer = product, layer, dependent, product.is_layer(tensors)
        self.absent = [at for at, tensor in enumerate(tensors) if tensor is None]
        self.present = operator.itemgetter(*(at for at, tensor in enumerate(tensors) if tensor is not None))
        self.names = [name for name, tensor in zip(product.names, tensors) if tensor is not None]
        self.footprints, self.dtype, self.device = [*map(Footprint.of, given)], given[-1].dtype, given[-1].device
        self.new = tensors[-1] is None
        self.holding = [*range(product.row_operands), *([] if self.new else [len(given) - 1])]
        held = [self.footprints[at][:2] for at in (*range(product.row_operands), -1)]
        self.presented = (product.presented(held, self.is_layer) or (0, []))[1]
        self.needs_gradient = any(tensor.requires_grad for tensor in (given if self.new else given[-1:]))

        given = given[: len(given) - self.new]
        sizes, strides = (
            [[None] * t.dim() if at in self.holding else list(get(t)) for at, t in enumerate(given)]
            for get in (Tensor.size, Tensor.stride)
        )
        self.guard = _guard(*given, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
        self.remainders = [tensor.data_ptr() % 16 for tensor in given]
        self.usual = not (any(self.remainders) or self.needs_gradient)

    def given(self, tensors: tuple[Any, ...]) -> tuple[Tensor, ...]:
        """The tensors that it needs, unless there are others."""
        for at in self.absent:
            if tensors[at] is not None:
                return ()
        return self.present(tensors)

    def addresses(self, given: Sequence[Tensor]) -> list[int] | None:
        """Unless they differ in what no guard sees: alignment, freed storage, or the need for a gradient."""
        addresses = [*map(_address, given)]
        if self.usual and not math.gcd(16, *addresses) & 15 and min(addresses) > LOW_ADDRESS:
            return addresses
        for tensor, address, remainder in zip(given, addresses, self.remainders):
            if address % 16 != remainder or address <= tensor.storage_offset() * tensor.itemsize:
                return None
        return None if self.needs_gradient and torch.is_grad_enabled() else addresses

    def bind(self, given: Sequence[Tensor]) -> Repeat | None:
        held: list[Geometry] = [(tuple(given[at].shape), given[at].stride()) for at in self.holding]
        if self.new:
            shape = (*held[0][0][:-1], self.footprints[-1].shape[-1]) if self.is_layer else self.footprints[-1].shape
            held.append((shape, (shape[1], 1) if len(shape) == 2 else _contiguous(shape)))
        found = self.product.presented(held, self.is_layer)
        if found is None or found[1] != self.presented or self.addresses(given) is None:
            return None
        launch = self.layer.program(self.layer.choice(found[0])).bind(found[0], self.device, self.dependent)
        return self._allocating(launch, held[-1]) if self.new else self._writing(launch, held)

    def _allocating(self, launch: Run, result: Geometry) -> Repeat:
        allocate = allocator(*result, self.dtype, self.device)

        def repeat(given: Sequence[Tensor]) -> Tensor | None:
            if (addresses := self.addresses(given)) is None:
                return None
            addresses.append(_address(out := allocate()))
            launch((*given, out), addresses)
            return out

        return repeat

    def _writing(self, launch: Run, held: list[Geometry]) -> Repeat | None:
        footprints = self.footprints.copy()
        for at, geometry in zip(self.holding, held, strict=True):
            footprints[at] = Footprint(*geometry, footprints[at].itemsize)
        if (out := footprints.pop()).overlaps_itself():
            return None
        least, spans, apart = -out.span, [footprint.span for footprint in footprints], dict[int, int]()

        def repeat(given: Sequence[Tensor]) -> Tensor | None:
            if (addresses := self.addresses(given)) is None:
                return None
            for at, span in enumerate(spans):
                if least < (distance := addresses[-1] - addresses[at]) < span and distance != apart.get(at):
                    checks.check_apart(self.names[at], footprints[at], out, distance)
                    apart[at] = distance
            torch._C._increment_version(given[-1:])
            launch(given, addresses)
            return given[-1]

        return repeat


def _contiguous(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
