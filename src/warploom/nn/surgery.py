"""Finding and replacing the linear layers of a model."""

import ctypes
import re
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from rich.console import Console
from rich.progress import track
from torch import Tensor, nn

from warploom.nn.linear import Linear

Model = TypeVar("Model", bound=nn.Module)
Item = TypeVar("Item")

# transformers' own spellings of a linear layer. Other subclasses may compute something else.
_FALCON = "transformers.models.falcon.modeling_falcon.FalconLinear"
_TRANSPOSED = "transformers.pytorch_utils.Conv1D"

# Calls of the module itself: from accelerate, `Module.compile` and `join_layers`.
_WEIGHTS = re.compile(r"weight|bias|(gate_up|down)(_proj)?(_bias)?")  # of a layer, and of experts
_BOUND = ("_hf_hook", "_old_forward", "forward", "_compiled_call_impl", "joined", "part", "_weight")


def is_plain_linear(module: nn.Module) -> bool:
    """Whether the module computes `x @ weight.T + bias` and no more, from a weight that is only data."""
    if type(module) not in (nn.Linear, Linear) and _class_of(module) not in (_FALCON, _TRANSPOSED):
        return False
    own_forward = "forward" in vars(module) and "_hf_hook" not in vars(module)
    # Pruning and weight_norm compute the weight in a hook, and sharded or quantised tensors have classes of their own.
    only_data = type(module._parameters.get("weight")) is nn.Parameter or getattr(module, "scheme", None) is not None
    return only_data and not own_forward


def matrix_of(layer: Any) -> Tensor:
    """A dense layer's weight as [N, K]."""
    return layer.weight.T if _class_of(layer) == _TRANSPOSED else layer.weight


def is_tied(model: nn.Module, layer: nn.Module) -> bool:
    weight = layer.weight
    return any(own is weight for other in model.modules() if other is not layer for own in other.parameters(False))


def replace_modules(model: Model, replacements: Mapping[str, nn.Module]) -> Model:
    """Callers build every replacement before this, so that an error leaves the model as it was."""
    for name, module in replacements.items():
        _hand_over(model.get_submodule(name), module)
        model.set_submodule(name, module)
    return model.requires_grad_(False)


def with_progress(items: Iterable[Item], description: str, show: bool = True) -> Iterable[Item]:
    console = Console(stderr=True)
    return track(items, description, console=console, disable=not show)


def trim_heap() -> None:
    """Gives back the holes that copying weights leaves in glibc's heap, which would add half to a model's memory."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _class_of(module: nn.Module) -> str:
    return f"{type(module).__module__}.{type(module).__name__}"


def _hand_over(old: nn.Module, new: nn.Module) -> None:
    """Gives `new` whatever `old` carries besides its weight and bias."""
    for key, value in vars(old).items():
        # The tables of hooks are shared, so that their handles still remove them.
        if key not in _BOUND and (key not in vars(new) or "hook" in key or key == "training"):
            vars(new)[key] = value
    for hook in new._load_state_dict_pre_hooks.values():
        if getattr(hook, "with_module", False):
            vars(hook)["module"] = weakref.ref(new)

    for key, child in old._modules.items():
        new.add_module(key, child)
    for key, parameter in old._parameters.items():
        if not _WEIGHTS.fullmatch(key):
            new.register_parameter(key, parameter)
    for key, buffer in old._buffers.items():
        if key not in new._buffers:
            new.register_buffer(key, buffer, persistent=key not in old._non_persistent_buffers_set)

    if "_hf_hook" in vars(old):
        from accelerate.hooks import add_hook_to_module  # type: ignore[import-untyped]

        add_hook_to_module(new, old._hf_hook)
