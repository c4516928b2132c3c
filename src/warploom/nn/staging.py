"""Our quantizer for transformers, which does the downloading, renaming and placing of tensors.

While the model is still on the meta device, each quantised layer gives way to a stand-in whose buffers have the names,
shapes and dtypes in the checkpoint. transformers fills them, and `finish` repacks them a layer at a time.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from warploom.errors import CheckpointError
from warploom.nn.linear import Linear, read_layer
from warploom.nn.surgery import with_progress
from warploom.quant.config import TENSOR_NAMES, Config, layer_scheme

_METHOD = "warploom"  # transformers lets nobody take over "gptq" and the like

# Names that only a quantised layer uses.
_TELLTALES = {name for names in TENSOR_NAMES.values() for name in names} - {"weight", "scale", "scales"}


@register_quantization_config(_METHOD)
class StagingConfig(QuantizationConfigMixin):
    def __init__(self, checkpoint: Config, **_: Any) -> None:
        self.quant_method = _METHOD  # type: ignore[assignment]
        self.checkpoint = checkpoint


class _Stored:
    """The tensors of one module as the checkpoint holds them, without their data, and the files that they are in."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.files: set[str] = set()

    @property
    def is_quantized(self) -> bool:
        weight = self.tensors.get("weight")
        return bool(self.tensors.keys() & _TELLTALES) or (weight is not None and weight.element_size() == 1)


class _StandIn(nn.Module):
    def __init__(self, name: str, layer: nn.Module | None, stored: _Stored, config: Config) -> None:
        super().__init__()
        if not isinstance(layer, nn.Linear):
            found = "nothing" if layer is None else f"a {type(layer).__name__}"
            raise CheckpointError(f"layer {name!r} is quantised, but the model has {found} there, not a linear layer")
        try:
            self.scheme = layer_scheme(config, name)
        except CheckpointError as error:
            raise CheckpointError(f"layer {name!r}: {error}") from None
        self.files, self.dtype, self.has_bias = stored.files, layer.weight.dtype, layer.bias is not None
        self.shape = (layer.out_features, layer.in_features)
        for key in stored.tensors.keys() & {"bias", *TENSOR_NAMES[self.scheme.layout]}:
            self.register_buffer(key, stored.tensors[key])
        if "weight" not in stored.tensors:
            self.weight = torch.empty(0, device="meta")  # some models initialise their children's weights by name

    def repack(self, name: str) -> Linear:
        tensors = dict(self.named_buffers())
        weight, bias = read_layer(name, tensors, self.scheme, self.shape), tensors.get("bias")
        if bias is not None and not self.has_bias and not bias.any():
            bias = None  # auto-gptq gives every layer one
        if (bias is None and self.has_bias) or (bias is not None and bias.shape != self.shape[:1]):
            found = "missing" if bias is None else f"of shape {list(bias.shape)}"
            raise CheckpointError(f"layer {name!r}: tensor 'bias' is {found}, expected [{self.shape[0]}]")
        return Linear(weight, None if bias is None else bias.to(self.dtype), scheme=self.scheme).eval()


@register_quantizer(_METHOD)
class _Stager(HfQuantizer):
    quantization_config: StagingConfig
    is_trainable = False

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return False

    def _process_model_before_weight_loading(self, model: Any, **context: Any) -> None:
        modules = dict(model.named_modules())
        unused = model._keys_to_ignore_on_load_unexpected or ()  # such as a draft model's layers
        for name, stored in _survey(model, context["checkpoint_files"]).items():
            if stored.is_quantized and (name in modules or not any(re.search(each, f"{name}.") for each in unused)):
                with _naming(stored.files):
                    stand_in = _StandIn(name, modules.get(name), stored, self.quantization_config.checkpoint)
                model.set_submodule(name, stand_in)


def finish(model: Any, config: Config) -> Any:
    """Repack the stand-ins, and leave a model that knows only its checkpoint's own config."""
    names = [name for name, module in model.named_modules() if isinstance(module, _StandIn)]
    if not names:
        raise CheckpointError(f"the config says {config['quant_method']!r}, but no layer is quantised")
    for name in with_progress(names, "Packing weights"):
        stand_in = model.get_submodule(name)
        with _naming(stand_in.files):
            model.set_submodule(name, stand_in.repack(name))
    del model.hf_quantizer, model.quantization_method
    model.is_quantized = False
    model.config.quantization_config = config
    vars(model.config).pop("transformers_weights", None)
    return model.requires_grad_(False)


def _survey(model: Any, files: list[str]) -> dict[str, _Stored]:
    """What the files hold for each module, by the name that the module has in `model`."""
    renamings = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightRenaming)]
    modules, prefix = dict(model.named_modules()), f"{model.base_model_prefix}."
    survey: dict[str, _Stored] = defaultdict(_Stored)
    for file in files:
        with _naming({Path(file).name}), safe_open(file, "pt") as reader:
            for stored_key in reader.keys():  # noqa: SIM118
                key = stored_key
                for renaming in renamings:
                    key, _ = renaming.rename_source_key(key)
                name, _, leaf = key.rpartition(".")
                name = next(
                    (each for each in (name, prefix + name, name.removeprefix(prefix)) if each in modules), name
                )
                survey[name].tensors[leaf] = reader.get_tensor(stored_key).to("meta")  # mapped, so never read
                survey[name].files.add(Path(file).name)
    return survey


@contextmanager
def _naming(files: set[str]) -> Iterator[None]:
    where = " and ".join(sorted(files))
    try:
        yield
    except SafetensorError as error:
        raise CheckpointError(f"{where} is truncated or is not a safetensors file: {error}") from None
    except CheckpointError as error:
        raise CheckpointError(f"in {where}, {error}") from None
