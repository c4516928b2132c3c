"""The `quantization_config` of a model that we quantised. To other tools, routers and experts are linear layers."""

import re
from typing import Any

from torch import nn

from warploom.nn.filing import Apart, Blocks
from warploom.nn.linear import Linear
from warploom.nn.mixtures import holds_experts, routers
from warploom.quant.config import Scheme
from warploom.quant.writers import describe


def description(model: nn.Module, widths: set[int]) -> dict[str, Any]:
    """`widths` are the Ks of its quantised weights."""
    layers: dict[str, Scheme] = {}
    experts: dict[str, Any] = {}
    ignore, skipped_blocks, choosing = [], [], routers(model)
    for name, module in model.named_modules(remove_duplicate=False):
        filing, inside = getattr(module, "filing", None), f"re:{re.escape(name)}[.]"
        if isinstance(filing, Apart):
            schemes = zip(filing.names, filing.schemes[:1] + filing.schemes)
            experts |= {rf"{inside}\d+[.]{layer}$": scheme for layer, scheme in schemes}
        elif isinstance(module, Linear) and module.scheme:
            layers[name] = module.scheme
        elif isinstance(module, nn.Linear) or name in choosing:
            ignore.append(name)
        elif holds_experts(module) and not isinstance(filing, Blocks):
            ignore.append(name)
            skipped_blocks.append(inside)
    if not layers and not experts:
        return {"quant_method": "mxfp4", "modules_to_not_convert": ignore}
    targets = _or_all("Linear", layers) | _or_all(r"re:.*experts[.]\d+[.]\w+$", experts)
    return describe(targets, widths, ignore + skipped_blocks)


def _or_all(target: str, schemes: dict[str, Scheme]) -> dict[str, Scheme]:
    """One target for all if they agree, which then holds whatever names another tool gives them."""
    return {target: next(iter(schemes.values()))} if len(set(schemes.values())) == 1 else schemes
