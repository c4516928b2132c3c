"""Fewer kernels between a decoding step's products.

transformers spells a norm, a router or the rotary embedding as up to ten kernels. Compiling just those takes
seconds, where compiling the whole model takes minutes, since every layer shares the one result.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from types import MethodType
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn


@contextmanager
def fused(model: nn.Module, enabled: bool) -> Iterator[None]:
    """Inside, the model's small functions are compiled ones. It lasts for a recording, and leaves nothing behind."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    with ExitStack() as patches:
        patches.enter_context(mock.patch.dict(ALL_ATTENTION_FUNCTIONS._local_mapping, sdpa=_grouped_attention))
        for module in model.modules() if enabled else ():
            if type(module).__name__.endswith(("RMSNorm", "TopKRouter")) and "forward" not in vars(module):
                forward = MethodType(_compiled(type(module).forward), module)
                patches.enter_context(mock.patch.dict(vars(module), forward=forward))
        for source in {sys.modules[type(module).__module__] for module in model.modules()} if enabled else ():
            if rotate := getattr(source, "apply_rotary_pos_emb", None):
                patches.enter_context(mock.patch.object(source, "apply_rotary_pos_emb", _compiled(rotate)))
        yield


@cache
def _compiled(function: Any) -> Any:
    return torch.compile(function)


def _grouped_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """For one token, the heads that share keys attend as the rows of one head, so the cache is not repeated."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    (batch, heads, tokens, size), mask = query.shape, attention_mask
    plain = all(options.get(name) is None for name in ("position_bias", "softcap", "s_aux")) and not options.get(
        "dropout"
    )
    if tokens > 1 or mask is None or mask.shape[1] > 1 or not plain:
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    rows = query.reshape(batch, key.shape[1], -1, size)
    return _attend(rows, key, value, mask, options.get("scaling") or size**-0.5).reshape(batch, 1, heads, -1), None


def _attend(rows: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    return nn.functional.scaled_dot_product_attention(rows, key, value, mask, scale=scale)
