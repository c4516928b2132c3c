"""The safetensors files of a checkpoint, seen a module at a time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from warploom.errors import CheckpointError
from warploom.nn.linear import read_layer
from warploom.quant import Weight
from warploom.quant.base import FLOATS
from warploom.quant.config import TENSOR_NAMES, Scheme
from warploom.quant.stored import take

# Names that only a quantised layer uses.
_TELLTALES = {name for names in TENSOR_NAMES.values() for name in names} - {"weight", "scale", "scales", "blocks"}

# Scales with which another engine would round activations or the KV cache. We keep them, only to save them again.
CALIBRATION = {
    *("input_scale", "input_global_scale", "activation_scale", "input_zero_point", "output_scale"),
    *("q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale", "q_zero_point", "k_zero_point", "v_zero_point"),
}


@dataclass
class Stored:
    """What the files hold for one module, by bare name."""

    tensors: dict[str, Tensor] = field(default_factory=dict)  # without their data
    places: dict[str, tuple[str, str]] = field(default_factory=dict)  # the file, and the key in it

    @property
    def is_quantized(self) -> bool:
        own = (each for leaf, each in self.tensors.items() if leaf not in CALIBRATION)
        narrow = any(each.is_floating_point() and each.element_size() == 1 for each in own)
        bytes_as_weight = any(
            each.element_size() == 1 for leaf, each in self.tensors.items() if leaf.endswith(("weight", "_blocks"))
        )
        return any(key.rpartition(".")[2] in _TELLTALES for key in self.tensors) or narrow or bytes_as_weight

    @property
    def holds_a_weight(self) -> bool:
        return bool(self.tensors.keys() & {"weight", "qweight", "weight_packed"})

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @property
    def name(self) -> str:
        """The module's name in the files."""
        leaf, (_, key) = next(iter(self.places.items()))
        return key.rsplit(".", 1 + leaf.count("."))[0] if "." in key else ""

    @property
    def files(self) -> set[str]:
        return {file for file, _ in self.places.values()}

    def __or__(self, other: Stored) -> Stored:
        return Stored(self.tensors | other.tensors, self.places | other.places)

    def add(self, other: Stored, prefix: str = "") -> None:
        self.tensors.update({prefix + leaf: tensor for leaf, tensor in other.tensors.items()})
        self.places.update({prefix + leaf: place for leaf, place in other.places.items()})

    def by_layer(self) -> dict[str, Stored]:
        """What was added under each prefix."""
        layers: dict[str, Stored] = defaultdict(Stored)
        for key, tensor in self.tensors.items():
            name, _, leaf = key.rpartition(".")
            layers[name].add(Stored({leaf: tensor}, {leaf: self.places[key]}))
        return dict(layers)

    def read(self, device: torch.device | str, copy: bool = True) -> dict[str, Tensor]:
        """Its tensors. Those that are not copied keep their file mapped, and its pages add up until they are let go."""
        tensors: dict[str, Tensor] = {}
        for file in self.files:
            with safe_open(file, "pt") as reader:
                keys = {leaf: key for leaf, (place, key) in self.places.items() if place == file}
                tensors |= {leaf: reader.get_tensor(key).to(device, copy=copy) for leaf, key in keys.items()}
        return tensors


def read_whole_layer(
    name: str, tensors: dict[str, Tensor], scheme: Scheme | None, shape: tuple[int, int], has_bias: bool
) -> tuple[Weight, Tensor | None, dict[str, Tensor]]:
    """A layer's weight, its bias, and its tensors of calibration. It must have no others. No `scheme` is 16 bits."""
    if scheme is None:
        weight: Weight = take(
            {f"{name}.{leaf}": each for leaf, each in tensors.items()}, f"{name}.weight", FLOATS, *shape
        )
    else:
        weight = read_layer(name, tensors, scheme, shape)
    bias = tensors.get("bias")
    if bias is not None and not has_bias and not bias.any():
        bias = None  # auto-gptq gives every layer one
    if (bias is None and has_bias) or (bias is not None and bias.shape != shape[:1]):
        found = "missing" if bias is None else f"of shape {list(bias.shape)}"
        raise CheckpointError(f"layer {name!r}: tensor 'bias' is {found}, expected [{shape[0]}]")
    others = tensors.keys() - {"bias", *(scheme.tensor_names if scheme else ["weight"])}
    for leaf in others - CALIBRATION:
        if leaf != "weight_zero_point" or tensors[leaf].float().any():
            where = f"the {scheme.layout!r} format" if scheme else "a 16-bit layer"
            raise CheckpointError(f"tensor '{name}.{leaf}' has no place in {where}")
    return weight, bias, {leaf: tensors[leaf] for leaf in others & CALIBRATION}


def survey(files: Iterable[str], rename: Callable[[str], str] = str) -> dict[str, Stored]:
    """What the files hold for each module, by its name after `rename`."""
    modules: dict[str, Stored] = defaultdict(Stored)
    for file in files:
        with naming([file]), safe_open(file, "pt") as reader:
            for key in reader.keys():  # noqa: SIM118
                name, _, leaf = rename(key).rpartition(".")
                modules[name].tensors[leaf] = reader.get_tensor(key).to("meta")  # mapped, so never read
                modules[name].places[leaf] = file, key
    return dict(modules)


@contextmanager
def naming(files: Iterable[str]) -> Iterator[None]:
    """Adds the names of these files to an error."""
    where = " and ".join(sorted(Path(file).name for file in files))
    try:
        yield
    except SafetensorError as error:
        raise CheckpointError(f"{where} is truncated or is not a safetensors file: {error}") from None
    except CheckpointError as error:
        raise CheckpointError(f"in {where}, {error}") from None
