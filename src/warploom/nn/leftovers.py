"""Tensors of a checkpoint that a transformers model has no place for. One that may change the answer is an error."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from warploom.errors import CheckpointError
from warploom.nn.stored import CALIBRATION, Stored
from warploom.quant.settings import names_module

# Constants that older versions stored, heads for other tasks, and the towers that a model of text does without.
_HARMLESS = re.compile(
    r"\.(inv_freq|cos_cached|sin_cached|position_ids|masked_bias|causal_mask|(attn|attention)\.bias|_extra_state)$"
    r"|(^|\.)(pooler|seq_relationship|mtp|visual|vision_tower|vision_model|audio_tower|multi_modal_projector)\."
)


class ScaledActivation(nn.Module):
    """AWQ divides an activation's output by `scales`, having multiplied the next layer's weights by them."""

    scales: Tensor

    def __init__(self, act: nn.Module, scales: Tensor) -> None:
        super().__init__()
        self.act = act
        self.register_buffer("scales", scales)

    def forward(self, x: Tensor) -> Tensor:
        return (self.act(x) / self.scales).to(x.dtype)


def make_room(model: nn.Module, stored: Mapping[str, Stored]) -> None:
    """Gives a model on the meta device a place for each tensor that quantising tools add outside its linear layers."""
    modules = dict(model.named_modules())
    for name in stored.keys() & modules.keys():
        module, tensors = modules[name], stored[name].tensors
        for leaf in tensors.keys() & CALIBRATION:
            if not hasattr(module, leaf):
                module.register_buffer(leaf, tensors[leaf])
        if tensors.keys() == {"scales"} and _is_activation(module):
            model.set_submodule(name, ScaledActivation(module, tensors["scales"]))


def refuse_leftovers(model: Any, keys: Iterable[str], ignore: Collection[str], shortened: bool) -> None:
    """`keys` are what nothing consumed. If the caller `shortened` the model, the blocks past its end are expected."""
    modules = dict(model.named_modules(remove_duplicate=False))
    has_draft_blocks = bool(getattr(model.config.get_text_config(), "num_nextn_predict_layers", 0))

    def may_matter(key: str) -> bool:
        another_head = _owner(modules, key) == "" and "." in key
        later_block = is_in_later_block(modules, key) and (shortened or has_draft_blocks)
        return not (another_head or later_block or _HARMLESS.search(key) or names_module(ignore, key))

    if found := sorted(filter(may_matter, keys)):
        more = f" and {len(found) - 4} more" if len(found) > 4 else ""
        raise CheckpointError(
            f"{type(model).__name__} has no place for {', '.join(map(repr, found[:4]))}{more}, and may give wrong "
            "answers without them. If they do not matter, name them in `ignore_tensors`"
        )


def is_in_later_block(modules: Mapping[str, nn.Module], key: str) -> bool:
    """Whether a key that the model lacks lies past the end of a list of blocks."""
    return isinstance(modules[_owner(modules, key)], nn.ModuleList)


def _owner(modules: Mapping[str, nn.Module], key: str) -> str:
    while key not in modules:
        key = key.rpartition(".")[0]
    return key


def _is_activation(module: nn.Module) -> bool:
    named = re.search("activation|gelu|relu|silu", f"{type(module).__module__}.{type(module).__name__}".lower())
    return bool(named) and not module.state_dict()
