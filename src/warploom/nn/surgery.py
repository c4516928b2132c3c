"""Finding and replacing the linear layers of a model."""

from collections.abc import Iterable, Mapping
from typing import TypeGuard, TypeVar

from rich.console import Console
from rich.progress import track
from torch import nn

from warploom.nn.linear import Linear

Model = TypeVar("Model", bound=nn.Module)
Item = TypeVar("Item")


def is_plain_linear(module: nn.Module) -> TypeGuard[nn.Linear | Linear]:
    """Subclasses do not count: they may compute something else, or have an owner that reads their weight."""
    return type(module) in (nn.Linear, Linear)


def is_tied(model: nn.Module, layer: nn.Linear | Linear) -> bool:
    weight = layer.weight
    return any(own is weight for other in model.modules() if other is not layer for own in other.parameters(False))


def replace_modules(model: Model, replacements: Mapping[str, nn.Module]) -> Model:
    """Callers build every replacement before this, so that an error leaves the model as it was."""
    for name, module in replacements.items():
        model.set_submodule(name, module.train(model.get_submodule(name).training))
    return model.requires_grad_(False)


def with_progress(items: Iterable[Item], description: str, show: bool = True) -> Iterable[Item]:
    console = Console(stderr=True)
    return track(items, description, console=console, disable=not show)
