"""Products of any kind of weight with more in their epilogue: a gate, a residual, or a function of the user's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warploom.errors import ArgumentError, ArgumentTypeError
from warploom.gemm.chain import Chain
from warploom.gemm.formats.gated import ApplyGate
from warploom.gemm.plans import Layer, plans
from warploom.gemm.problem import Problem
from warploom.ops import checks
from warploom.ops.operators import OPERATORS, Operator
from warploom.pipeline.epilogue import GATES, Activation
from warploom.runtime.program import Step, View
from warploom.targets import Target

PARTS = 4  # the most tensors in a weight
_NAMES: dict[Activation, str] = {}
EPILOGUES: dict[str | None, Activation | None] = {None: None}


@torch.compiler.assume_constant_result
def name_of(epilogue: Activation) -> str:
    """A graph of torch's can hold a name, but not a function."""
    if not callable(epilogue):
        raise ArgumentTypeError(f"`epilogue` must be a function of a tile, not {type(epilogue).__name__}")
    if epilogue not in _NAMES:
        _NAMES[epilogue] = f"epilogue-{len(_NAMES)}"
        EPILOGUES[_NAMES[epilogue]] = epilogue
    return _NAMES[epilogue]


def weight_schema(name: str) -> str:
    return f"Tensor {name}, Tensor? {name}_1, Tensor? {name}_2, Tensor? {name}_3, Tensor? {name}_bias"


class Pieces(NamedTuple):
    """What a `Layer` is made of."""

    before: list[Step]
    problem: Problem
    after: list[Step]

    def layer(self, given: int, target: Target, card: str) -> Layer:
        return Layer(self.before, self.problem, given, target, card, self.after)


class Projection:
    """A weight and its bias, as tensors or as views. The plain product of its `kind` checks it and describes it.

    `kind` is that product's name, and then its options. If the weight is `stacked`, each part has an axis of groups.
    """

    def __init__(self, kind: str, parts: Sequence[Any], stacked: bool = False) -> None:
        name, *words = kind.split()
        self.product, self.options = OPERATORS[name], [int(word) if word.isdigit() else word for word in words]
        self.parts, self.stacked = [*parts[: len(self.product.names) - 2], parts[PARTS]], stacked

    def _plain(self) -> list[Any]:
        if not self.stacked:
            return self.parts
        return [part if part is None else part.first if isinstance(part, View) else part[0] for part in self.parts]

    def rows(self, x: Any) -> int:
        """N."""
        return self.product.shape(x, *self._plain(), *self.options)[-1]

    def check(self, name: str, x: Tensor, activation: str | None = None) -> None:
        values, *others, bias = self.parts
        if self.stacked:
            if not values.dim() or not len(values) or (self.product.name == "linear" and values.dim() != 3):
                raise ArgumentError(f"`{name}` must have shape [E, N, K], with E above 0, not {list(values.shape)}")
            for part in others:
                if part is not None and (
                    part.shape[:1] != values.shape[:1] or not (part.is_contiguous() and values.is_contiguous())
                ):
                    raise ArgumentError(f"the tensors of `{name}` must be contiguous, with {len(values)} groups each")
            if bias is not None and (bias.dim() != 2 or len(bias) != len(values)):
                raise ArgumentError(f"the bias of `{name}` must have shape [{len(values)}, N], not {list(bias.shape)}")
        try:
            self.product.check(x, *self._plain(), *self.options, activation)
        except (ArgumentError, ArgumentTypeError) as error:
            raise type(error)(str(error).replace("`weight`", f"`{name}`")) from None

    def check_gated(self, name: str, x: Tensor, activation: str | None) -> None:
        self.check(name, x)
        if activation not in GATES:
            raise ArgumentError(f"`activation` must be one of {', '.join(GATES)}, not {activation!r}")
        if self.rows(x) % 2:
            raise ArgumentError(f"`{name}` must have as many up rows as gate rows, but has {self.rows(x)} in all")

    def pieces(self, x: View, out: View, activation: str | None = None, **fields: Any) -> Pieces:
        before, problem = self.product.recipe(x, *self._plain(), out, *self.options, activation)
        if self.stacked:
            steps = {part.source: part.strides[0] * part.dtype.itemsize for part in self.parts if part}
            for name in "b", "b_scales", "b_factors", "bias":
                if view := getattr(problem, name):
                    step = steps.get(view.source, 0) // view.dtype.itemsize
                    fields[name] = view._replace(
                        shape=(self.parts[0].shape[0], *view.shape), strides=(step, *view.strides)
                    )
        return Pieces(before, problem._replace(**fields), [])

    def gated(
        self, x: View, out: View, activation: str, then: Activation | None, target: Target, **fields: Any
    ) -> Pieces:
        """The gate is in the epilogue, unless that would cost the product a main loop. Then it is a second kernel."""
        (m, width), gate = out.shape, GATES[activation]
        sums = padded(torch.float32 if out.dtype == torch.float32 else x.dtype, m, 2 * width)
        before, problem, _ = self.pieces(x, sums, **fields)
        fused = problem._replace(format=replace(problem.format, gated=True), out=out, gate=gate, then=then)
        if problem.format.can_gate(problem.b, width) and loops(fused, target) == loops(problem, target):
            return Pieces(before, fused, [])
        halves = sums._replace(shape=(m, 2, width), strides=(sums.strides[0], width, 1))
        return Pieces(before, problem, [Step(ApplyGate(gate, then), halves, out)])


def loops(problem: Problem, target: Target) -> set[type]:
    return {plan.loop for plan in plans(problem, target)}


def padded(dtype: torch.dtype, rows: Any, columns: int) -> View:
    """A temporary whose rows start on 16 bytes."""
    return View.temporary(dtype, rows, columns + -columns % 8)._replace(shape=(rows, columns))


class Composite(Operator):
    """Its `build` takes the views and options that a `recipe` does, after what a `Layer` needs to know of the call."""

    build: Any

    def _layer(
        self, views: tuple[View | None, ...], options: tuple[Any, ...], target: Target, card: str
    ) -> Layer | Chain:
        return self.build((sum(view is not None for view in views), target, card), *views, *options)


Setting = tuple[int, Target, str]  # the number of tensors given, the target, and the card's name


class FusedLinear(Composite):
    schema = (
        f"fused_linear(Tensor x, {weight_schema('weight')}, str kind, str? activation, bool gated, str? epilogue, "
        "ScalarType? out_dtype)"
    )

    def shape(self, x: Tensor, *rest: Any) -> tuple[int, ...]:
        *parts, kind, _, gated, _, _ = rest
        return (*x.shape[:-1], Projection(kind, parts).rows(x) // (2 if gated else 1))

    def check(self, x: Tensor, *rest: Any) -> None:
        *parts, kind, activation, gated, _ = rest
        weight = Projection(kind, parts)
        weight.check_gated("gate_up", x, activation) if gated else weight.check("weight", x, activation)

    def build(self, setting: Setting, x: View, *rest: Any) -> Layer:
        *parts, out, kind, activation, gated, epilogue = rest
        weight, then = Projection(kind, parts), EPILOGUES[epilogue]
        pieces = (
            weight.gated(x, out, activation, then, setting[1])
            if gated
            else weight.pieces(x, out, activation, then=then)
        )
        return pieces.layer(*setting)


class ResidualLinear(Composite):
    schema = (
        f"residual_linear(Tensor x, Tensor residual, {weight_schema('weight')}, str kind, str? activation, "
        "str? epilogue, ScalarType? out_dtype)"
    )
    row_operands = 2

    def shape(self, x: Tensor, residual: Tensor, *_: Any) -> tuple[int, ...]:
        return tuple(residual.shape)

    def check(self, x: Tensor, residual: Tensor, *rest: Any) -> None:
        *parts, kind, activation, _ = rest
        (weight := Projection(kind, parts)).check("weight", x, activation)
        checks.check_dtype("residual", residual.dtype, checks.OUTPUTS)
        checks.check_shape("residual", residual, (*x.shape[:-1], weight.rows(x)))

    def build(self, setting: Setting, x: View, residual: View, *rest: Any) -> Layer:
        *parts, out, kind, activation, epilogue = rest
        pieces = Projection(kind, parts).pieces(x, out, activation, residual=residual, then=EPILOGUES[epilogue])
        return pieces.layer(*setting)


FUSED_LINEAR, RESIDUAL_LINEAR = FusedLinear(), ResidualLinear()
