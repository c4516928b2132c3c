"""The ways in which checkpoints hold a block of experts. Keys are those below the block's own name."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warploom.errors import ArgumentError, CheckpointError
from warploom.lang.values import cdiv
from warploom.nn.linear import read_layer
from warploom.nn.stored import read_whole_layer
from warploom.quant import Fp8Weight, StackedWeight, Weight
from warploom.quant.base import FLOATS
from warploom.quant.config import BLOCK_FP8, GPT_OSS, Scheme
from warploom.quant.fp8 import BLOCK
from warploom.quant.packing import pad_to_multiples
from warploom.quant.stacked import one_above_another
from warploom.quant.stored import Tensors, take
from warploom.quant.writers import write

Stack = Tensor | StackedWeight
PROJECTIONS = ("gate_up_proj", "down_proj")
LAYER_NAMES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"), ("fc1", "fc3", "fc2"))


class Weights(NamedTuple):
    """As `wl.moe` takes them: [E, 2I, H] with the gate's rows first, [E, H, I], and biases [E, 2I] and [E, H]."""

    gate_up: Stack
    down: Stack
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None


class Sizes(NamedTuple):
    experts: int
    hidden: int
    width: int


@dataclass(frozen=True)
class Filing:
    sizes: Sizes
    has_bias: bool

    @property
    def is_plain(self) -> bool:
        """Whether its tensors are the weights themselves."""
        return False

    def read(self, tensors: Tensors) -> Weights:
        raise NotImplementedError

    def write(self, weights: Weights) -> dict[str, Tensor]:
        raise NotImplementedError


@dataclass(frozen=True)
class Fused(Filing):
    """transformers' own 16-bit parameters, each with an axis of experts."""

    transposed: bool = False
    interleaved: bool = False  # rows of gate and up take turns

    @property
    def is_plain(self) -> bool:
        return not (self.transposed or self.interleaved)

    def read(self, tensors: Tensors) -> Weights:
        if self.is_plain:  # so the same parameters, which may be offloaded
            biases = [tensors[f"{name}_bias"] for name in PROJECTIONS if self.has_bias]
            return Weights(*(tensors[name] for name in PROJECTIONS), *biases)
        _, hidden, width = self.sizes
        gate_up = self._matrices(tensors, "gate_up_proj", FLOATS, 2 * width, hidden)
        down = self._matrices(tensors, "down_proj", FLOATS, hidden, width)
        return Weights(self._gate_first(gate_up).contiguous(), down.contiguous(), *self._read_biases(tensors))

    def write(self, weights: Weights) -> dict[str, Tensor]:
        matrices: list[Any] = [self._as_filed(weights.gate_up), weights.down]
        matrices = [(each.mT if self.transposed else each).detach().contiguous() for each in matrices]
        return dict(zip(PROJECTIONS, matrices)) | self._filed_biases(weights)

    def _matrices(self, tensors: Tensors, key: str, dtypes: Collection[torch.dtype], n: int, k: int) -> Tensor:
        if self.transposed:
            return take(tensors, key, dtypes, self.sizes.experts, k, n).mT
        return take(tensors, key, dtypes, self.sizes.experts, n, k)

    def _gate_first(self, rows: Tensor, axis: int = 1) -> Tensor:
        if not self.interleaved:
            return rows
        return rows.unflatten(axis, (-1, 2)).transpose(axis, axis + 1).flatten(axis, axis + 1)

    def _as_filed(self, rows: Any) -> Tensor:
        return torch.stack(rows.chunk(2, 1), 2).flatten(1, 2) if self.interleaved else rows

    def _read_biases(self, tensors: Tensors) -> list[Tensor]:
        if not self.has_bias:
            return []
        count, hidden, width = self.sizes
        first = take(tensors, "gate_up_proj_bias", FLOATS, count, 2 * width)
        return [self._gate_first(first).clone(), take(tensors, "down_proj_bias", FLOATS, count, hidden).clone()]

    def _filed_biases(self, weights: Weights) -> dict[str, Tensor]:
        if weights.down_bias is None:
            return {}
        return {"gate_up_proj_bias": self._as_filed(weights.gate_up_bias), "down_proj_bias": weights.down_bias.detach()}


@dataclass(frozen=True)
class Blocks(Fused):
    """gpt-oss's MXFP4: `_blocks` [E, N, K/32, 16] and `_scales` [E, N, K/32] for each of those, never transposed."""

    @property
    def is_plain(self) -> bool:
        return False

    def read(self, tensors: Tensors) -> Weights:
        (count, hidden, width), leaves = self.sizes, (*GPT_OSS.tensor_names, *["bias"] * self.has_bias)
        if others := tensors.keys() - {f"{name}_{leaf}" for name in PROJECTIONS for leaf in leaves}:
            raise CheckpointError(f"tensor {min(others)!r} has no place in the {GPT_OSS.layout!r} format")

        def stack(name: str, n: int, k: int) -> StackedWeight:
            blocks = take(tensors, f"{name}_blocks", [torch.uint8], count, n, k // GPT_OSS.group_size, 16)
            scales = take(tensors, f"{name}_scales", [torch.uint8, torch.float8_e8m0fnu], *blocks.shape[:3])

            def expert(*parts: Tensor) -> Any:
                ordered = (self._gate_first(part, 0) if name == "gate_up_proj" else part for part in parts)
                return read_layer(name, dict(zip(GPT_OSS.tensor_names, ordered)), GPT_OSS, (n, k))

            return StackedWeight([*map(expert, blocks, scales)])

        stacks = stack("gate_up_proj", 2 * width, hidden), stack("down_proj", hidden, width)
        return Weights(*stacks, *self._read_biases(tensors))

    def write(self, weights: Weights) -> dict[str, Tensor]:
        tensors = self._filed_biases(weights)
        for name, stack in zip(PROJECTIONS, weights[:2]):
            assert isinstance(stack, StackedWeight)
            experts = [write(stack[at], GPT_OSS) for at in range(len(stack))]
            for leaf in GPT_OSS.tensor_names:
                rows = torch.stack([expert[leaf] for expert in experts])
                tensors[f"{name}_{leaf}"] = self._as_filed(rows) if name == "gate_up_proj" else rows
        return tensors


@dataclass(frozen=True)
class FusedFp8(Fused):
    """transformers' own parameters in FP8, each with a `_scale_inv` for its blocks, which is transposed if it is."""

    @property
    def is_plain(self) -> bool:
        return False

    def read(self, tensors: Tensors) -> Weights:
        (_, hidden, width), ends = self.sizes, ("", "_scale_inv", *["_bias"] * self.has_bias)
        if others := tensors.keys() - {name + end for name in PROJECTIONS for end in ends}:
            raise CheckpointError(f"tensor {min(others)!r} has no place in the {BLOCK_FP8.layout!r} format")
        if self.interleaved or width % BLOCK:
            raise CheckpointError(f"gate and up share blocks of {BLOCK} rows in 'gate_up_proj', which is not supported")

        def stack(name: str, n: int, k: int) -> StackedWeight:
            values = self._matrices(tensors, name, [torch.float8_e4m3fn], n, k)
            scales = self._matrices(tensors, f"{name}_scale_inv", FLOATS, cdiv(n, BLOCK), cdiv(k, BLOCK))
            experts = (dict(zip(BLOCK_FP8.tensor_names, parts)) for parts in zip(values, scales))
            return StackedWeight([read_layer(name, expert, BLOCK_FP8, (n, k)) for expert in experts])

        stacks = stack("gate_up_proj", 2 * width, hidden), stack("down_proj", hidden, width)
        return Weights(*stacks, *self._read_biases(tensors))

    def write(self, weights: Weights) -> dict[str, Tensor]:
        tensors = self._filed_biases(weights)
        for name, stack in zip(PROJECTIONS, weights[:2]):
            assert isinstance(stack, StackedWeight)
            for key, part in (name, stack.parts["values"]), (f"{name}_scale_inv", stack.parts["scales"]):
                tensors[key] = (part.mT if self.transposed else part).contiguous()
        return tensors


@dataclass(frozen=True)
class Apart(Filing):
    """Three linear layers for each expert, such as `7.up_proj`, in any format of a layer.

    FP8 experts are widened with zeros to whole blocks, so that no block holds rows of both gate and up.
    """

    names: tuple[str, str, str]  # of gate, up and down
    schemes: tuple[Scheme | None, Scheme | None]  # of gate and up, and of down. None is for 16 bits
    calibration: dict[str, Tensor] = field(default_factory=dict, compare=False)  # unused, but saved again

    def read(self, tensors: Tensors) -> Weights:
        layers: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key in tensors:
            name, _, leaf = key.rpartition(".")
            layers[name][leaf] = tensors[key]
        count, hidden, width = self.sizes
        if others := layers.keys() - {f"{at}.{name}" for at in range(count) for name in self.names}:
            raise CheckpointError(f"the model has no place for {min(others)!r} among its {count} experts")
        unit = BLOCK if any(scheme and scheme.kind == "fp8" for scheme in self.schemes) else 1
        schemes = [_as_calibrated(scheme, layers) for scheme in self.schemes]

        def layer(name: str, scheme: Scheme | None, shape: tuple[int, int], *units: int) -> tuple[Any, Any]:
            weight, bias, others = read_whole_layer(name, layers[name], scheme, shape, self.has_bias)
            if bias is not None and not self.has_bias:
                raise CheckpointError(f"tensor '{name}.bias' has no place in experts without biases")
            self.calibration.update({f"{name}.{leaf}": tensor.clone() for leaf, tensor in others.items()})
            return _widened(weight, *units), None if bias is None else pad_to_multiples(bias[None], 1, units[0])[0]

        def gate_up(at: int) -> tuple[Any, Any]:
            halves = (layer(f"{at}.{name}", schemes[0], (width, hidden), unit, 1) for name in self.names[:2])
            weights, biases = zip(*halves)
            return one_above_another(weights), torch.cat(biases) if self.has_bias else None

        def down(at: int) -> tuple[Any, Any]:
            return layer(f"{at}.{self.names[2]}", schemes[1], (hidden, width), 1, unit)

        try:
            first, second = ([*map(stacked, zip(*map(read, range(count))))] for read in (gate_up, down))
        except ArgumentError as error:
            raise CheckpointError(str(error)) from None
        return Weights(first[0], second[0], first[1], second[1])

    def write(self, weights: Weights) -> dict[str, Tensor]:
        width, up, whole = self.sizes.width, weights.down.shape[2], slice(None)
        parts = [
            (weights.gate_up, weights.gate_up_bias, self.schemes[0], slice(width), whole),
            (weights.gate_up, weights.gate_up_bias, self.schemes[0], slice(up, up + width), whole),
            (weights.down, weights.down_bias, self.schemes[1], whole, slice(width)),
        ]
        tensors = dict(self.calibration)
        for at in range(self.sizes.experts):
            for name, (stack, bias, scheme, rows, columns) in zip(self.names, parts):
                weight: Any = section(stack[at], rows, columns)
                layer = {"weight": weight} if scheme is None else write(weight, scheme)
                layer |= {} if bias is None else {"bias": bias[at, rows].clone()}
                tensors |= {f"{at}.{name}.{leaf}": tensor for leaf, tensor in layer.items()}
        return tensors


def _as_calibrated(scheme: Scheme | None, layers: dict[str, dict[str, Tensor]]) -> Scheme | None:
    """Calibration may never reach an expert, which then has no static scale. All keep 16-bit activations if so."""
    if scheme is None or scheme.activations != "static":
        return scheme
    scales = [layer.get(scheme.tensor_names[-1]) for layer in layers.values()]
    usable = all(scale is not None and ((scale > 0) & scale.isfinite()).all() for scale in scales)
    return scheme if usable else replace(scheme, activations="")


def stacked(experts: Any) -> Any:
    if experts[0] is None:
        return None
    return torch.stack(experts) if isinstance(experts[0], Tensor) else StackedWeight(experts)


def section(weight: Weight, rows: slice, columns: slice) -> Weight:
    """A copy of that part."""
    if isinstance(weight, Tensor):
        return weight.detach()[rows, columns].clone(memory_format=torch.contiguous_format)
    return weight.section(rows, columns)


def _widened(weight: Weight, rows: int, columns: int) -> Weight:
    """With zeros appended, up to multiples of `rows` and `columns`."""
    if isinstance(weight, Tensor):
        return pad_to_multiples(weight, rows, columns)
    if weight.shape[0] % rows == weight.shape[1] % columns == 0:
        return weight
    if not isinstance(weight, Fp8Weight):
        raise ArgumentError(f"{weight} cannot be widened to the blocks of its expert's FP8 layers")
    values = pad_to_multiples(weight.values.view(torch.uint8), rows, columns)
    return weight.replace(values=values.view(weight.values.dtype))
