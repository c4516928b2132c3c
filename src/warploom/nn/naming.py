"""transformers renames, splits and joins tensors between a model's files and its modules."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming

from warploom.nn.filing import LAYER_NAMES, FusedFp8

EXPERT_LAYER = re.compile(r"(.+)\.(\d+\.\w+)")  # a block of experts, and a layer of one of them


def renamer(model: Any) -> Callable[[str], str]:
    """From the key of a stored tensor to the key that it would have in `model`, if nothing splits or joins it."""
    renamings = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightRenaming)]
    modules, prefix = dict(model.named_modules(remove_duplicate=False)), f"{model.base_model_prefix}."

    def renamed(key: str) -> str:
        for renaming in renamings:
            key, _ = renaming.rename_source_key(key)
        return key

    def is_placed(name: str) -> bool:
        return name in modules or ((found := EXPERT_LAYER.fullmatch(name)) is not None and found[1] in modules)

    def rename(stored: str) -> str:
        # Some renamings know a layer only by its `weight`.
        name, _, leaf = stored.rpartition(".")
        keys = [renamed(stored), renamed(f"{name}.weight").removesuffix("weight") + leaf, stored]
        spellings = (each for key in keys for each in (key, prefix + key, key.removeprefix(prefix)))
        return next((key for key in spellings if is_placed(key.rpartition(".")[0])), keys[0])

    return rename


def expert_layer_names(model: Any) -> tuple[str, str, str]:
    """What this architecture's files call an expert's gate, up and down layers."""
    conversions = get_model_conversion_mapping(model) if isinstance(model, PreTrainedModel) else []
    patterns = [pattern for each in conversions for pattern in each.source_patterns if "experts" in pattern]
    return next((names for names in LAYER_NAMES if any(f"*.{names[0]}." in each for each in patterns)), LAYER_NAMES[0])


def mark_quantized(model: Any, layers: Iterable[str]) -> None:
    """Tells transformers of these quantised layers, whose tensors it cannot join or transpose as it saves them."""
    if not isinstance(model, PreTrainedModel):
        return
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            module.config._is_quantized = True  # some models then call a layer in place of reading its weight
    conversions = getattr(model, "_weight_conversions", None)
    if conversions is None:
        conversions = get_model_conversion_mapping(model, add_legacy=False)
    fused = {name for name, module in model.named_modules() if isinstance(getattr(module, "filing", None), FusedFp8)}
    keys = [f"{name}.{'gate_up_proj' if name in fused else 'weight'}" for name in layers]

    def needs_a_matrix(conversion: Any) -> bool:
        renamed = [found for found in map(conversion.reverse_transform().rename_source_key, keys) if found[1]]
        return any(isinstance(conversion, WeightConverter) or not key.endswith(".weight") for key, _ in renamed)

    saved_as_another_type = model.config.model_type != type(model.config).model_type
    if saved_as_another_type or any(map(needs_a_matrix, conversions)):
        vars(model)["_weight_conversions"] = []  # so tensors keep the model's names, which transformers loads too
