"""Give an existing model our layers, dense or quantised, and compile their kernels ahead of use."""

import functools
import itertools
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from warploom import ops
from warploom.errors import ArgumentError, ArgumentTypeError
from warploom.nn.describing import description
from warploom.nn.experts import Experts
from warploom.nn.gating import GatedForward
from warploom.nn.joining import join_quantized
from warploom.nn.linear import Linear
from warploom.nn.mixtures import Mixture, experts_per_token, holds_experts, recognised, routers
from warploom.nn.parallel import RowParallelLinear
from warploom.nn.surgery import Model, is_plain_linear, is_tied, matrix_of, replace_modules, with_progress
from warploom.quant import Weight, quantize
from warploom.quant.int4 import STEPS, WHOLE_ROW
from warploom.quant.quantizers import GROUPED, check_recipe
from warploom.quant.settings import names_module

_HALVES = {torch.float16, torch.bfloat16}


def convert_model(model: Model, *, skip: str | Iterable[str] = ()) -> Model:
    """Swap every `torch.nn.Linear`, and transformers' experts, for ours over the same weights, in place.

    The model is frozen for inference.
    """
    skip = _listed(skip)
    layers = {name: layer for name, layer in _dense_layers(model, skip).items() if isinstance(layer, nn.Linear)}
    model.requires_grad_(False)
    mixtures = _mixtures(model, skip)
    copies = any(not (each.filing.is_plain or isinstance(each.module, Experts)) for each in mixtures.values())
    for name in with_progress(list(mixtures), "Rearranging experts", copies):
        mixture = mixtures.pop(name)  # so that its old weights go before the next are copied
        offloaded = next(mixture.module.parameters()).is_meta
        if not isinstance(mixture.module, Experts) and (mixture.filing.is_plain or not offloaded):
            replace_modules(model, {name: mixture.converted()})
    converted = {layer: Linear(layer.weight, layer.bias) for layer in layers.values()}  # one may go by several names
    return replace_modules(model, {name: converted[layer] for name, layer in layers.items()})


def quantize_model(
    model: Model,
    kind: str,
    *,
    group_size: int = 128,
    skip: str | Iterable[str] = (),
    include_head: bool = False,
    progress: bool = True,
) -> Model:
    """Quantise linear layers and experts to a `kind` of `wl.quantize`, in place. On an error the model is unchanged.

    Groups of integers shrink to 64 or 32 if `group_size` does not divide every layer's K.
    `skip` names modules to leave alone: "down_proj", "layers.0", "layers.*.mlp" or "re:" and a regular expression.
    The output head of a transformers model is left alone too, unless `include_head` is set, and so are its routers.
    Such a model's `save_pretrained` then writes a standard checkpoint.
    """
    check_recipe(kind, group_size)
    config = getattr(model, "config", None)
    if getattr(config, "quantization_config", None):
        raise ArgumentError("the model is quantised already")
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]
    skip = _listed(skip)
    dense, choosing = _dense_layers(model, skip), routers(model)
    layers = {
        name: layer
        for name, layer in dense.items()
        if (include_head or layer is not head) and not any(f"{name}.".startswith(f"{each}.") for each in choosing)
    }
    mixtures = _mixtures(model, skip)
    if not layers and not mixtures:
        raise ArgumentError(f"{type(model).__name__} has no torch.nn.Linear left to quantise")
    unties_head = head in layers.values() and is_tied(model, head)  # type: ignore[arg-type]
    _warn_of_other_matrices(model, [*skip, *choosing], {head, *layers.values(), *(m.module for m in mixtures.values())})

    widths = {matrix_of(layer).shape[1] for layer in layers.values()}
    widths |= {k for mixture in mixtures.values() for k in mixture.filing.sizes[1:]}
    sizes = _group_sizes(widths, group_size) if kind in GROUPED else dict.fromkeys(widths, group_size)
    weights: dict[tuple[Tensor, bool], Weight] = {}  # layers that shared a weight go on sharing it
    quantized: dict[Any, Linear] = {}  # by layer, as one may go by several names
    experts: dict[str, Experts] = {}
    names = None  # for gpt-oss's own files, which hold no other quantised layers
    if mixtures and (layers or kind != "mxfp4" or not _fit_gpt_oss_files(mixtures.values())):
        from warploom.nn.naming import expert_layer_names

        names = expert_layer_names(model)
    for name in with_progress([*layers, *mixtures], f"Quantising to {kind}", progress):
        try:
            if name in mixtures:
                experts[name] = mixtures[name].quantized(kind, sizes, names)
                continue
            layer = layers[name]
            matrix, key = matrix_of(layer), (layer.weight, isinstance(layer, nn.Linear))
            if key not in weights:
                weights[key] = quantize(matrix, kind, sizes[matrix.shape[1]]).replace(reads_as=matrix.dtype)
            quantized[layer] = Linear(weights[key], layer.bias)
        except (ArgumentError, ArgumentTypeError) as error:
            raise type(error)(f"{'experts' if name in mixtures else 'layer'} {name!r}: {error}") from None
    model.requires_grad_(False)
    for layer, new in quantized.items():
        new.bias = layer.bias  # the same parameter, for whatever is tied to it
    replace_modules(model, {name: quantized[layer] for name, layer in layers.items()} | experts)

    if config is not None and hasattr(config, "save_pretrained"):
        from warploom.nn.naming import mark_quantized

        config.quantization_config = description(model, widths)
        mark_quantized(model, layers)
        if unties_head:
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    return join_quantized(model)


def warm_up(model: nn.Module | Callable[[], object], dtype: torch.dtype | None = None) -> None:
    """Compile, in parallel, every kernel that the model's layers need for any number of tokens.

    `dtype` is that of the activations, by default that of the model's 16-bit parameters. In place of a model it takes a
    function without arguments, and compiles for the products that this calls, which launch nothing meanwhile.
    """
    if not isinstance(model, nn.Module):
        return ops.warm_up_calls(model)
    layers = [(each.joined and each.joined.whole) or each for each in model.modules() if isinstance(each, Linear)]
    blocks = [each for each in model.modules() if isinstance(each, Experts)]
    if not layers and not blocks:
        raise ArgumentError(f"{type(model).__name__} has no warploom layers; convert or quantise it first")
    dtypes = {dtype} if dtype else {own.dtype for own in model.parameters()} & _HALVES
    if len(dtypes) != 1:
        raise ArgumentError("the model's parameters do not show whether its activations are fp16 or bf16; pass `dtype`")
    (dtype,) = dtypes
    for forward in (vars(each).get("forward") for each in model.modules()):
        if isinstance(forward, GatedForward) and (product := forward.product()):
            gate = forward.mlp.get_submodule(forward.skipped[0])
            x = torch.empty(2, gate.in_features, dtype=dtype, device=gate.weight.device)
            ops.warm_up_calls(lambda: (product(x[:1]), product(x)))  # noqa: B023 (it is called at once)
            layers = [layer for layer in layers if layer is not gate.joined.whole]
    if whole := [(layer.weight, layer.bias) for layer in layers if not isinstance(layer, RowParallelLinear)]:
        ops.warm_up(whole, dtype)
    if partial := [(layer.weight, None) for layer in layers if isinstance(layer, RowParallelLinear)]:
        ops.warm_up(partial, dtype, out_dtype=torch.float32)
    for block in {repr(block): block for block in blocks}.values():
        ops.warm_up_calls(functools.partial(_try_experts, block, dtype))


def _try_experts(block: Experts, dtype: torch.dtype) -> None:
    """Calls them as a router may: with shares in either type, and for a lone token too."""
    if (k := experts_per_token(getattr(block, "config", None))) is not None:
        for tokens, shares in itertools.product((1, 2), (dtype, torch.float32)):
            x = torch.zeros(tokens, block.filing.sizes.hidden, dtype=dtype, device=block.weights.down.device)
            block.share_of(x, x.new_zeros(tokens, k, dtype=torch.int64), x.new_zeros(tokens, k, dtype=shares))


def _listed(skip: str | Iterable[str]) -> list[str]:
    return [skip] if isinstance(skip, str) else list(skip)


def _dense_layers(model: nn.Module, skip: list[str]) -> dict[str, Any]:
    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if is_plain_linear(model):
        raise ArgumentError("a lone layer cannot be replaced in place; build a warploom.nn.Linear from its weight")
    modules: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))
    for pattern in skip:
        if not names_module([pattern], *modules):
            raise ArgumentError(f"{pattern!r} in `skip` names no module of the model")
    dense = {name: each for name, each in modules.items() if is_plain_linear(each) and isinstance(each.weight, Tensor)}
    # A 16-bit model keeps a layer in fp32 because 16 bits would overflow there.
    mixed = any(layer.weight.dtype in _HALVES for layer in dense.values())
    return {
        name: layer
        for name, layer in dense.items()
        if not names_module(skip, name) and (layer.weight.dtype in _HALVES or not mixed)
    }


def _mixtures(model: nn.Module, skip: list[str]) -> dict[str, Mixture]:
    """The 16-bit experts that `wl.moe` can run. A warning says why it cannot run any others."""
    found = {
        name: recognised(module)
        for name, module in model.named_modules()
        if holds_experts(module) and not names_module(skip, name) and not getattr(module, "stacks", None)
    }
    if others := {name: why for name, why in found.items() if isinstance(why, str)}:
        name, why = next(iter(others.items()))
        warnings.warn(f"{len(others)} blocks of experts, such as {name!r}, stay as they are: {why}", stacklevel=3)
    mixtures = {name: each for name, each in found.items() if isinstance(each, Mixture)}
    mixed = any(own.dtype in _HALVES for own in model.parameters())  # then fp32 is for what would overflow
    return {name: each for name, each in mixtures.items() if each.dtype in _HALVES or not mixed}


def _fit_gpt_oss_files(mixtures: Iterable[Mixture]) -> bool:
    return all(each.filing.interleaved and not any(k % 32 for k in each.filing.sizes[1:]) for each in mixtures)


def _warn_of_other_matrices(model: nn.Module, skip: list[str], known: set[Any]) -> None:
    """Unknown experts, fp32 layers and unknown subclasses of Linear stay as they are, and can be most of a model."""
    expected = nn.Embedding | nn.modules.conv._ConvNd
    left = {
        f"{name}.{key}".lstrip("."): own.nbytes
        for name, module in model.named_modules()
        if not (module in known or isinstance(module, expected) or names_module(skip, name))
        for key, own in module.named_parameters(recurse=False)
        if own.ndim > 1
    }
    share = sum(left.values()) / sum(own.nbytes for own in model.parameters())
    if share > 0.05 or any("experts" in name for name in left):
        warnings.warn(
            f"{share:.0%} of the model's bytes are not in plain 16-bit linear layers and stay unquantised: "
            f"{len(left)} tensors, the largest being {max(left, key=left.__getitem__)!r}. "
            "Name their modules in `skip` to accept that",
            stacklevel=3,
        )


def _group_sizes(widths: set[int], wanted: int) -> dict[int, int]:
    """The group size for each K: the largest up to `wanted` that divides them all, or whole rows for an odd K.

    compressed-tensors cannot read a short last group, and transformers unpacks all layers with one group size.
    """
    even = {k for k in widths if k % min(STEPS) == 0}
    shared = next(size for size in (wanted, *STEPS) if size <= wanted and not any(k % size for k in even))
    return {k: shared if k in even else WHOLE_ROW for k in widths}
