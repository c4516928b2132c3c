"""Give an existing model our layers, dense or quantised, and compile their kernels ahead of use."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from warploom import ops
from warploom.errors import ArgumentError, ArgumentTypeError
from warploom.nn.linear import Linear
from warploom.nn.parallel import RowParallelLinear
from warploom.nn.surgery import Model, is_plain_linear, is_tied, matrix_of, replace_modules, with_progress
from warploom.quant import Weight, quantize
from warploom.quant.config import names_module
from warploom.quant.int4 import STEPS, WHOLE_ROW
from warploom.quant.quantizers import GROUPED, check_recipe
from warploom.quant.writers import describe

_HALVES = {torch.float16, torch.bfloat16}


def convert_model(model: Model, *, skip: str | Iterable[str] = ()) -> Model:
    """Swap every `torch.nn.Linear` for ours, in place, over the same weights. The model is frozen for inference."""
    layers = {
        name: layer for name, layer in _dense_layers(model, _listed(skip)).items() if isinstance(layer, nn.Linear)
    }
    model.requires_grad_(False)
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
    """Quantise the linear layers to a `kind` of `wl.quantize`, in place. On an error the model is unchanged.

    Groups of integers shrink to 64 or 32 if `group_size` does not divide every layer's K.
    `skip` names modules to leave alone: "down_proj", "layers.0", "layers.*.mlp" or "re:" and a regular expression.
    The output head of a transformers model is left alone too, unless `include_head` is set. Such a model's
    `save_pretrained` then writes a standard checkpoint.
    """
    check_recipe(kind, group_size)
    config = getattr(model, "config", None)
    if getattr(config, "quantization_config", None):
        raise ArgumentError("the model is quantised already")
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]
    skip = _listed(skip)
    layers = {name: layer for name, layer in _dense_layers(model, skip).items() if include_head or layer is not head}
    if not layers:
        raise ArgumentError(f"{type(model).__name__} has no torch.nn.Linear left to quantise")
    unties_head = head in layers.values() and is_tied(model, head)  # type: ignore[arg-type]
    _warn_of_other_matrices(model, skip, {head, *layers.values()})

    widths = {matrix_of(layer).shape[1] for layer in layers.values()}
    sizes = _group_sizes(widths, group_size) if kind in GROUPED else dict.fromkeys(widths, group_size)
    weights: dict[tuple[Tensor, bool], Weight] = {}  # layers that shared a weight go on sharing it
    quantized: dict[Any, Linear] = {}  # by layer, as one may go by several names
    for name, layer in with_progress(layers.items(), f"Quantising to {kind}", progress):
        matrix, key = matrix_of(layer), (layer.weight, isinstance(layer, nn.Linear))
        try:
            if key not in weights:
                weights[key] = quantize(matrix, kind, sizes[matrix.shape[1]]).replace(reads_as=matrix.dtype)
        except (ArgumentError, ArgumentTypeError) as error:
            raise type(error)(f"layer {name!r}: {error}") from None
        quantized[layer] = Linear(weights[key], layer.bias)
    model.requires_grad_(False)
    for layer, new in quantized.items():
        new.bias = layer.bias  # the same parameter, for whatever is tied to it
    replace_modules(model, {name: quantized[layer] for name, layer in layers.items()})

    if config is not None and hasattr(config, "save_pretrained"):
        from warploom.nn.naming import mark_quantized

        linears = {
            name: each for name, each in model.named_modules(remove_duplicate=False) if isinstance(each, nn.Linear)
        }
        schemes = {name: scheme for name, layer in linears.items() if (scheme := getattr(layer, "scheme", None))}
        config.quantization_config = describe(schemes, widths, [name for name in linears if name not in schemes])
        mark_quantized(model, layers)
        if unties_head:
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    return model


def warm_up(model: nn.Module | Callable[[], object], dtype: torch.dtype | None = None) -> None:
    """Compile, in parallel, every kernel that the model's layers need for any number of tokens.

    `dtype` is that of the activations, by default that of the model's 16-bit parameters. In place of a model it takes a
    function without arguments, and compiles for the products that this calls, which launch nothing meanwhile.
    """
    if not isinstance(model, nn.Module):
        return ops.warm_up_calls(model)
    layers = [each.joined.whole if each.joined else each for each in model.modules() if isinstance(each, Linear)]
    if not layers:
        raise ArgumentError(f"{type(model).__name__} has no warploom layers; convert or quantise it first")
    dtypes = {dtype} if dtype else {own.dtype for own in model.parameters()} & _HALVES
    if len(dtypes) != 1:
        raise ArgumentError("the model's parameters do not show whether its activations are fp16 or bf16; pass `dtype`")
    (dtype,) = dtypes
    if whole := [(layer.weight, layer.bias) for layer in layers if not isinstance(layer, RowParallelLinear)]:
        ops.warm_up(whole, dtype)
    if partial := [(layer.weight, None) for layer in layers if isinstance(layer, RowParallelLinear)]:
        ops.warm_up(partial, dtype, out_dtype=torch.float32)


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


def _warn_of_other_matrices(model: nn.Module, skip: list[str], known: set[Any]) -> None:
    """Fused experts, fp32 layers and unknown subclasses of Linear stay as they are, and can be most of a model."""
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
