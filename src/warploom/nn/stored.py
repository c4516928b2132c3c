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
from warploom.quant.config import TENSOR_NAMES

# Names that only a quantised layer uses.
_TELLTALES = {name for names in TENSOR_NAMES.values() for name in names} - {"weight", "scale", "scales"}


@dataclass
class Stored:
    """What the files hold for one module, by bare name."""

    tensors: dict[str, Tensor] = field(default_factory=dict)  # without their data
    places: dict[str, tuple[str, str]] = field(default_factory=dict)  # the file, and the key in it

    @property
    def is_quantized(self) -> bool:
        narrow = any(each.is_floating_point() and each.element_size() == 1 for each in self.tensors.values())
        bytes_as_weight = "weight" in self.tensors and self.tensors["weight"].element_size() == 1
        return bool(self.tensors.keys() & _TELLTALES) or narrow or bytes_as_weight

    @property
    def holds_a_weight(self) -> bool:
        return bool(self.tensors.keys() & {"weight", "qweight", "weight_packed"})

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @property
    def name(self) -> str:
        """The module's name in the files."""
        return next(iter(self.places.values()))[1].rpartition(".")[0]

    @property
    def files(self) -> set[str]:
        return {file for file, _ in self.places.values()}

    def __or__(self, other: Stored) -> Stored:
        return Stored(self.tensors | other.tensors, self.places | other.places)

    def read(self, leaf: str, device: torch.device | str) -> Tensor:
        """A copy. The file is let go at once, so that its pages never add up."""
        file, key = self.places[leaf]
        with safe_open(file, "pt") as reader:
            return reader.get_tensor(key).to(device, copy=True)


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
