"""Our quantizer for transformers, which does the downloading, and loads every tensor that is not quantised.

While the model is still on the meta device, each quantised layer gives way to an empty stand-in, which transformers
places on a device. `finish` then reads and packs the layers one at a time, so that none is ever in memory twice.
"""

import ctypes
import re
import tempfile
from typing import Any

import torch
from torch import Tensor, nn
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from warploom.errors import CheckpointError
from warploom.nn.leftovers import CALIBRATION, make_room
from warploom.nn.linear import Linear, VisitingLinear, read_layer
from warploom.nn.naming import mark_quantized, renamer
from warploom.nn.stored import Stored, naming, survey
from warploom.nn.surgery import is_plain_linear, matrix_of, with_progress
from warploom.quant.config import Config, layer_scheme

_METHOD = "warploom"  # transformers lets nobody take over "gptq" and the like


@register_quantization_config(_METHOD)
class StagingConfig(QuantizationConfigMixin):
    def __init__(self, checkpoint: Config, **_: Any) -> None:
        self.quant_method = _METHOD  # type: ignore[assignment]
        self.checkpoint = checkpoint


class _StandIn(nn.Module):
    def __init__(self, name: str, layer: Any, stored: Stored, config: Config) -> None:
        super().__init__()
        if layer is None or not is_plain_linear(layer):
            found = "nothing" if layer is None else f"a {type(layer).__name__}"
            why = "quantised experts are not supported" if "experts" in name else "not a plain linear layer"
            raise CheckpointError(f"layer {stored.name!r} is quantised, but the model has {found} there: {why}")
        try:
            self.scheme = layer_scheme(config, name, stored.name)
        except CheckpointError as error:
            raise CheckpointError(f"layer {stored.name!r}: {error}") from None
        self.stored = stored
        self.warploom_place = nn.Parameter(torch.empty(1, device="meta"))  # it goes where the layer is to go
        # Some models initialise their children's tensors by name.
        self.weight, self.bias = matrix_of(layer).detach(), None if layer.bias is None else layer.bias.detach()

    def load(self, offload_folder: str | None) -> Linear:
        name, (n, k), dtype = self.stored.name, self.weight.shape, self.weight.dtype
        offloaded = self.warploom_place.is_meta
        device = "cpu" if offloaded else self.warploom_place.device
        tensors = {leaf: self.stored.read(leaf, device) for leaf in self.stored.tensors}
        weight, bias = read_layer(name, tensors, self.scheme, (n, k), dtype), tensors.get("bias")
        if bias is not None and self.bias is None and not bias.any():
            bias = None  # auto-gptq gives every layer one
        if (bias is None and self.bias is not None) or (bias is not None and bias.shape != (n,)):
            found = "missing" if bias is None else f"of shape {list(bias.shape)}"
            raise CheckpointError(f"layer {name!r}: tensor 'bias' is {found}, expected [{n}]")
        bias = None if bias is None else bias.to(dtype)

        hook: Any = getattr(self, "_hf_hook", None)
        if hook is None:
            layer = Linear(weight, bias, scheme=self.scheme)
        else:
            weight = _on_disk(weight, offload_folder) if offloaded and offload_folder is not None else weight
            layer = VisitingLinear(weight, bias, scheme=self.scheme, device=hook.execution_device)
        for leaf in tensors.keys() - {"bias", *self.scheme.tensor_names}:
            if leaf in CALIBRATION:
                layer.register_buffer(leaf, tensors[leaf])
            elif leaf != "weight_zero_point" or tensors[leaf].float().any():
                raise CheckpointError(f"tensor '{name}.{leaf}' has no place in the {self.scheme.layout!r} format")
        return layer.eval()


@register_quantizer(_METHOD)
class _Stager(HfQuantizer):
    quantization_config: StagingConfig
    is_trainable = False

    def __init__(self, quantization_config: StagingConfig, **options: Any) -> None:
        super().__init__(quantization_config, **{**options, "pre_quantized": False})  # so it casts what it loads

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return False

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        """What `device_map="auto"` plans with."""
        owner = model.get_submodule(param_name.rpartition(".")[0])
        return owner.stored.nbytes if isinstance(owner, _StandIn) else param.element_size()

    def _process_model_before_weight_loading(self, model: Any, **context: Any) -> None:
        modules, stored = dict(model.named_modules()), survey(context["checkpoint_files"], renamer(model))
        unused = self.unused = list(model._keys_to_ignore_on_load_unexpected or ())  # such as a draft model's layers
        self.optional = list(model._keys_to_ignore_on_load_missing or ())
        quantized = {
            name: each
            for name, each in stored.items()
            if each.is_quantized and (name in modules or not any(re.search(pattern, f"{name}.") for pattern in unused))
        }
        _untie(model, quantized, stored)
        for name, each in quantized.items():
            with naming(each.files):
                model.set_submodule(name, _StandIn(name, modules.get(name), each, self.quantization_config.checkpoint))
        make_room(model, {name: each for name, each in stored.items() if name not in quantized})

        names = {*quantized, *(each.name for each in quantized.values())}
        ours = [rf"(^|\.){re.escape(name)}(\.weight)?\.\w+$" for name in names]  # a renaming may add `.weight`
        model._keys_to_ignore_on_load_unexpected = {*unused, *ours}
        model._keys_to_ignore_on_load_missing = {*self.optional, r"\.warploom_place$"}


def finish(model: Any, config: Config, offload_folder: str | None) -> Any:
    """Load the stand-ins' layers, and leave a model that knows only its checkpoint's own config."""
    names = [name for name, module in model.named_modules() if isinstance(module, _StandIn)]
    if not names:
        raise CheckpointError(f"the config says {config['quant_method']!r}, but no layer is quantised")
    on_disk = [f"{name}." for name, device in getattr(model, "hf_device_map", {}).items() if device == "disk"]
    for name in with_progress(names, "Loading quantised layers"):
        stand_in = model.get_submodule(name)
        to_disk = any(f"{name}.".startswith(prefix.lstrip(".")) for prefix in on_disk)
        with naming(stand_in.stored.files):
            model.set_submodule(name, stand_in.load((offload_folder or tempfile.gettempdir()) if to_disk else None))
        ctypes.CDLL(None).malloc_trim(0)  # or the holes that packing leaves in the heap add half again
    mark_quantized(model, names)
    model._keys_to_ignore_on_load_unexpected = set(model.hf_quantizer.unused)
    model._keys_to_ignore_on_load_missing = set(model.hf_quantizer.optional)
    del model.hf_quantizer, model.quantization_method
    model.is_quantized = False
    model.config.quantization_config = config
    return model.requires_grad_(False)


def _untie(model: Any, quantized: dict[str, Stored], stored: dict[str, Stored]) -> None:
    """A layer that is tied to a quantised one and not stored is read from the same tensors. Then no tie is left."""
    ties = model.all_tied_weights_keys
    for target, source in [[key.rpartition(".")[0] for key in pair] for pair in ties.items()]:
        if source in quantized and not (target in stored and stored[target].holds_a_weight):
            quantized[target] = quantized[source] | stored.get(target, Stored())
    for target, source in list(ties.items()):
        if target.rpartition(".")[0] in quantized or source.rpartition(".")[0] in quantized:
            del ties[target]
    head = model.get_output_embeddings()
    if any(module is head for name, module in model.named_modules() if name in quantized):
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False


def _on_disk(weight: Any, folder: str) -> Any:
    """The same weight, mapped from a file that lasts as long as it does."""
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        torch.save(weight, file.name)
        return torch.load(file.name, mmap=True, weights_only=False)
