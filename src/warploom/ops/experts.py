"""Products whose rows meet different matrices: sorted groups, and the whole block of a mixture of experts."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from warploom.errors import ArgumentError
from warploom.gemm.chain import Chain, Way
from warploom.gemm.formats.fp8 import BlockFp8
from warploom.gemm.formats.packed import ArrangeActivations
from warploom.gemm.loops.base import Plan
from warploom.gemm.plans import plans, rounded
from warploom.gemm.routing import ListTiles, SortSlots, Table, WeightedSum
from warploom.ops import checks
from warploom.ops.checks import Footprint
from warploom.ops.fused import EPILOGUES, PARTS, Composite, Pieces, Projection, Setting, padded, weight_schema
from warploom.pipeline.groups import ENTRY, LINE, Routing
from warploom.runtime.program import Step, Temporary, View
from warploom.targets import Target

MOST_REPEATS = 0.04  # the share of slots whose expert is read a second time, at which a sort costs as much

_list, _sort, _sum, _arrange = cache(ListTiles), cache(SortSlots), cache(WeightedSum), ArrangeActivations()
_routing: Any = Routing  # these hold views
_table: Any = Table


def _integers(*shape: Any) -> View:
    count = shape[0] * shape[-1] if len(shape) > 1 else shape[0]
    return View(Temporary(count, torch.int32), torch.int32, shape, (*shape[1:], 1))


def _by_rows(x: View) -> tuple[list[Step], View]:
    """A group starts at any row, and the copy engine cannot start at any place along a contiguous axis."""
    if x.form.contiguous == 1 or x.form.empty:
        return [], x
    copy = padded(x.dtype, *x.shape)
    return [Step(_arrange, x, None, copy)], copy


def _as_lines(weights: View) -> View | None:
    """As `Routing.lines`, if each expert's bytes lie together."""
    size = math.prod(weights.shape[1:])
    span = Footprint(weights.shape[1:], weights.strides[1:], 1).span
    lines, rest = divmod(size * weights.dtype.itemsize, 4 * LINE)
    if not size == span == weights.strides[0] or rest or weights.remainder:
        return None
    return View(weights.source, torch.uint32, (weights.shape[0], lines, LINE), (lines * LINE, LINE, 1))


class GroupedLinear(Composite):
    schema = (
        f"grouped_linear(Tensor x, {weight_schema('weights')}, Tensor offsets, str kind, str? activation, "
        "str? epilogue, bool clear, ScalarType? out_dtype)"
    )

    def shape(self, x: Tensor, *rest: Any) -> tuple[int, ...]:
        *parts, _, kind, _, _, _, _ = rest
        return x.shape[0], Projection(kind, parts, stacked=True).rows(x)

    def check(self, x: Tensor, *rest: Any) -> None:
        *parts, offsets, kind, activation, _, _ = rest
        if x.dim() != 2:
            raise ArgumentError(f"`x` must have shape [M, K], not {list(x.shape)}")
        Projection(kind, parts, stacked=True).check("weights", x, activation)
        checks.check_dtype("offsets", offsets.dtype, [torch.int32])
        checks.check_shape("offsets", offsets, parts[0].shape[:1])

    def delivered(self, result: Tensor, tensors: Sequence[Any]) -> Tensor:
        """The rows past the last group stay as they are."""
        offsets, out = tensors[-2:]
        return result.where(torch.arange(len(out), device=out.device)[:, None] < offsets[-1], out)

    def build(self, setting: Setting, x: View, *rest: Any) -> Chain:
        *parts, offsets, out, kind, activation, epilogue, clear = rest
        (copying, x), tiles = _by_rows(x), _integers(x.shape[0] + 1, ENTRY)
        weights = Projection(kind, parts, stacked=True)
        layer = weights.pieces(x, out, activation, then=EPILOGUES[epilogue], routing=_routing(tiles)).layer(*setting)

        def first(plan: Plan) -> list[Step]:
            return [*copying, Step(_list(offsets.shape[0], clear), offsets, out, _table(tiles, plan.tiling.m))]

        return Chain(Way((layer,), first))


class Moe(Composite):
    schema = (
        f"moe(Tensor x, Tensor expert_ids, Tensor expert_weights, {weight_schema('gate_up')}, {weight_schema('down')}, "
        "str gate_up_kind, str down_kind, str activation, ScalarType? out_dtype)"
    )
    row_operands = 3

    def shape(self, x: Tensor, *_: Any) -> tuple[int, ...]:
        return tuple(x.shape)

    def check(self, x: Tensor, ids: Tensor, weights: Tensor, *rest: Any) -> None:
        gate_up, down = _projections(rest[:-3], rest[-3:-1])
        gate_up.check_gated("gate_up", x, rest[-1])
        experts, hidden, width = len(gate_up.parts[0]), x.shape[-1], gate_up.rows(x) // 2
        try:
            down.check("down", between := x.new_empty(0, width))
        except ArgumentError as error:
            raise ArgumentError(str(error).replace("`x`", "the result of `gate_up`")) from None
        if (found := [len(down.parts[0]), down.rows(between), width]) != [experts, hidden, width] or not width:
            raise ArgumentError(f"`down` must have shape {[experts, hidden, width]}, not {found}, and a width above 0")
        checks.check_dtype("expert_ids", ids.dtype, [torch.int32, torch.int64])
        if ids.dim() != x.dim() or ids.shape[:-1] != x.shape[:-1] or not ids.shape[-1]:
            raise ArgumentError(
                f"`expert_ids` has shape {list(ids.shape)} and `x` {list(x.shape)}: each token needs one or more ids"
            )
        checks.check_dtype("expert_weights", weights.dtype, checks.OUTPUTS)
        checks.check_shape("expert_weights", weights, ids.shape)

    def build(self, setting: Setting, x: View, ids: View, weights: View, *rest: Any) -> Chain:
        *parts, out, gate_up_kind, down_kind, activation = rest
        gate_up, down = _projections(parts, (gate_up_kind, down_kind))
        (tokens, k), experts, (copying, x) = ids.shape, parts[0].shape[0], _by_rows(x)
        slots, width = tokens * k, gate_up.rows(x) // 2
        between, rows = padded(x.dtype, slots, width), padded(x.dtype, slots, x.shape[1])

        def products(into: Routing, back: Routing, places: View | None) -> tuple[Pieces, Pieces]:
            first = gate_up.gated(x, between, activation, None, setting[1], routing=into)
            second = down.pieces(between, rows, routing=back)
            second.after.append(Step(_sum(k, experts), rows, places, ids, weights, out))
            return first, second

        def way(pieces: Sequence[Pieces], first: Callable[..., list[Step]], most_rows: float = math.inf) -> Way:
            return Way(tuple(each.layer(*setting) for each in pieces), first, most_rows)

        sources, places = _integers(slots), _integers(tokens, k)
        tables = [_integers(slots + 1, ENTRY) for _ in range(2)]

        def sort(*chosen: Plan) -> list[Step]:
            wanted = (_table(table, plan.tiling.m) for table, plan in zip(tables, chosen, strict=True))
            return [*copying, Step(_sort(k, experts), ids, sources, places, *wanted)]

        unsorted = products(_routing(ids=ids), _routing(ids=ids, lines=_as_lines(down.parts[0])), None)
        in_order = products(_routing(tables[0], sources), _routing(tables[1]), places)
        ways = [way(unsorted, lambda *_: copying, 1 + 2 * MOST_REPEATS * experts / k), way(in_order, sort)]
        if quantizing := _quantizing_early(*in_order, setting[1]):
            ways.append(way(quantizing, sort))
        return Chain(*(way for way in ways if not isinstance(tokens, int) or rounded(tokens) <= way.most_rows))


def _quantizing_early(first: Pieces, second: Pieces, target: Target) -> tuple[Pieces, Pieces] | None:
    """The same products, if the first can quantise its results for the second in its epilogue."""
    given = second.problem
    problem = first.problem._replace(out=given.a, out_scales=given.a_scales)
    if isinstance(given.format, BlockFp8) and problem.gate and plans(problem, target):
        return first._replace(problem=problem), second._replace(before=[], problem=given._replace(unquantized=None))
    return None


def _projections(parts: Sequence[Any], kinds: Sequence[str]) -> list[Projection]:
    return [Projection(kind, parts[at * (PARTS + 1) :], stacked=True) for at, kind in enumerate(kinds)]


GROUPED_LINEAR, MOE = GroupedLinear(), Moe()
