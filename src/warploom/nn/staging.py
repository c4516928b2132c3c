"""Our quantizer for transformers, which does the downloading, and loads every tensor that is not quantised.

While the model is still on the meta device, each quantised layer gives way to an empty stand-in, which transformers
places on a device. `finish` then reads and packs the layers one at a time, so that none is ever in memory twice.
16-bit experts that must be copied go the same way, as transformers keeps every page of a file until it has read all.
"""

import re
import tempfile
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from warploom.errors import CheckpointError
from warploom.nn.experts import Experts, VisitingExperts
from warploom.nn.filing import LAYER_NAMES, PROJECTIONS, Apart, Blocks, Filing, Fused, FusedFp8, Weights
from warploom.nn.leftovers import is_in_later_block, make_room
from warploom.nn.linear import Linear, VisitingLinear
from warploom.nn.mixtures import Mixture, holds_experts, recognised
from warploom.nn.naming import EXPERT_LAYER, mark_quantized, renamer
from warploom.nn.stored import Stored, naming, read_whole_layer, survey
from warploom.nn.surgery import is_plain_linear, matrix_of, trim_heap, with_progress
from warploom.quant.config import BLOCK_FP8, Scheme, layer_scheme, quant_method
from warploom.quant.settings import Config

Device = torch.device | str
_METHOD = "warploom"  # transformers lets nobody take over "gptq" and the like


@register_quantization_config(_METHOD)
class StagingConfig(QuantizationConfigMixin):
    def __init__(self, checkpoint: Config | None, dense_experts: bool, **_: Any) -> None:
        self.quant_method = _METHOD  # type: ignore[assignment]
        self.checkpoint, self.dense_experts = checkpoint, dense_experts


class _StandIn(nn.Module):
    def __init__(self, stored: Stored) -> None:
        super().__init__()
        self.stored = stored
        self.warploom_place = nn.Parameter(torch.empty(1, device="meta"))  # it goes where the module is to go

    def load(self, offload_folder: str | None) -> nn.Module:
        offloaded, hook = self.warploom_place.is_meta, getattr(self, "_hf_hook", None)
        keep = partial(_on_disk, folder=offload_folder) if offloaded and offload_folder else lambda weight: weight
        return self.build(
            "cpu" if offloaded else self.warploom_place.device, hook and hook.execution_device, keep
        ).eval()

    def build(self, device: Device, visited: Device | None, keep: Callable[[Any], Any]) -> nn.Module:
        """The module, on `device`. If it runs on a `visited` one, `keep` puts its weights where they are to wait."""
        raise NotImplementedError


class _LayerStandIn(_StandIn):
    def __init__(self, name: str, layer: Any, stored: Stored, config: Config) -> None:
        super().__init__(stored)
        if layer is None or not is_plain_linear(layer):
            found = "nothing" if layer is None else f"a {type(layer).__name__}"
            why = "which are not experts that warploom knows" if "experts" in name else "not a plain linear layer"
            raise CheckpointError(f"layer {stored.name!r} is quantised, but the model has {found} there, {why}")
        self.scheme = _scheme(config, name, stored)
        # Some models initialise their children's tensors by name.
        self.weight, self.bias = matrix_of(layer).detach(), None if layer.bias is None else layer.bias.detach()

    def build(self, device: Device, visited: Device | None, keep: Callable[[Any], Any]) -> Linear:
        (n, k), dtype, tensors = self.weight.shape, self.weight.dtype, self.stored.read(device)
        read: Any = read_whole_layer(self.stored.name, tensors, self.scheme, (n, k), self.bias is not None)
        weight, bias = read[0].replace(reads_as=dtype), None if read[1] is None else read[1].to(dtype)
        if visited is None:
            layer = Linear(weight, bias, scheme=self.scheme)
        else:
            layer = VisitingLinear(keep(weight), bias, scheme=self.scheme, device=visited)
        for leaf, tensor in read[2].items():
            layer.register_buffer(leaf, tensor)
        return layer


class _ExpertsStandIn(_StandIn):
    """Its `stored` has the tensors of all its experts, by their keys below the block."""

    def __init__(self, name: str, module: Any, stored: Stored, config: Config) -> None:
        super().__init__(stored)
        if isinstance(mixture := recognised(module), str):
            raise CheckpointError(f"the experts {stored.name!r} are quantised, but warploom cannot run them: {mixture}")
        self.activation, self.dtype, self.config = mixture.activation, mixture.dtype, module.config
        self.filing = self._filing(name, mixture.filing, config)
        vars(self).update({key: own.detach() for key, own in module.named_parameters()})  # as for a layer

    def _filing(self, name: str, own: Fused, config: Config) -> Filing:
        stored, layers = self.stored, self.stored.by_layer()
        if quant_method(config) == "mxfp4" and _scheme(config, name, stored):
            return Blocks(**vars(own))
        if "gate_up_proj_scale_inv" in stored.tensors and _scheme(config, name, stored) == BLOCK_FP8:
            # Files do not say which way round they are, but both matrices cannot be square.
            shapes = [stored.tensors[key].shape[1:] for key in PROJECTIONS if key in stored.tensors]
            _, hidden, width = own.sizes
            transposed = shapes == [(hidden, 2 * width), (width, hidden)]
            return FusedFp8(own.sizes, own.has_bias, transposed, own.interleaved)
        found = {layer.partition(".")[2] for layer in layers}
        if (names := next((each for each in LAYER_NAMES if found & set(each)), None)) is None:
            raise CheckpointError(
                f"the experts {stored.name!r} are stored as {', '.join(sorted(stored.tensors)[:4])}, but only three "
                "layers for each expert, FP8 in blocks with a `_scale_inv`, or gpt-oss's blocks are supported"
            )

        def shared_scheme(*wanted: str) -> Scheme | None:
            schemes = {
                _scheme(config, f"{name}.{layer}", each) if each.is_quantized else None: each.name
                for layer, each in layers.items()
                if layer.partition(".")[2] in wanted
            }
            if len(schemes) > 1:
                raise CheckpointError(f"experts run together, but {sorted(schemes.values())} are quantised differently")
            scheme = next(iter(schemes), None)
            if scheme and scheme.reordered:
                raise CheckpointError(f"layer {schemes[scheme]!r} has act-order, which is not supported for experts")
            # A token is quantised once for all its experts, so to 8 bits by a scale of its own.
            return replace(scheme, activations="token") if scheme and scheme.kind.endswith("rowwise") else scheme

        return Apart(own.sizes, own.has_bias, names, (shared_scheme(*names[:2]), shared_scheme(names[2])))

    def build(self, device: Device, visited: Device | None, keep: Callable[[Any], Any]) -> Experts:
        try:
            read = self.filing.read(self.stored.read(device, copy=False))
        except CheckpointError as error:
            raise CheckpointError(f"experts {self.stored.name!r}: {error}") from None
        weights = Weights._make(each.to(self.dtype) if isinstance(each, Tensor) else each for each in read)
        if visited is None:
            experts = Experts(weights, self.activation, self.filing)
        else:
            experts = VisitingExperts(keep(weights), self.activation, self.filing, visited)
        experts.config = self.config
        return experts


class _DenseExpertsStandIn(_StandIn):
    """It fills transformers' own module from a mapping that nothing else uses, and so ends once it has been copied."""

    def __init__(self, mixture: Mixture, stored: Stored, filing: Filing) -> None:
        super().__init__(stored)
        self.mixture, self.filing = mixture, filing
        vars(self).update({key: own.detach() for key, own in mixture.module.named_parameters()})  # as for a layer

    def build(self, device: Device, visited: Device | None, keep: Callable[[Any], Any]) -> nn.Module:
        (module, _, own), dtype = self.mixture, self.mixture.dtype
        tensors = self.stored.read("cpu", copy=False)
        if self.filing is not own:
            tensors = own.write(self.filing.read(tensors))
        module.load_state_dict({key: tensor.to(device, dtype) for key, tensor in tensors.items()}, assign=True)
        return module


def _dense_stand_in(module: Any, stored: Stored) -> _DenseExpertsStandIn | None:
    """For experts that will be stacked or rearranged. transformers maps the others, or says what is wrong with them."""
    if isinstance(mixture := recognised(module), str):
        return None
    own, shapes = mixture.filing, {key: tensor.shape for key, tensor in stored.tensors.items()}
    if not own.is_plain:
        fits = shapes == {key: tensor.shape for key, tensor in module.named_parameters()}
        return _DenseExpertsStandIn(mixture, stored, own) if fits else None
    count, hidden, width = own.sizes
    for names in LAYER_NAMES:
        layers = dict(zip(names, [(width, hidden), (width, hidden), (hidden, width)]))
        if shapes == {f"{at}.{name}.weight": layers[name] for at in range(count) for name in names}:
            return _DenseExpertsStandIn(mixture, stored, Apart(own.sizes, own.has_bias, names, (None, None)))
    return None


def _scheme(config: Config, name: str, stored: Stored) -> Scheme:
    try:
        return layer_scheme(config, name, stored.name).as_stored(stored.tensors)
    except CheckpointError as error:
        raise CheckpointError(f"layer {stored.name!r}: {error}") from None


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

    def postprocess_model(self, model: Any, **_: Any) -> None:
        """`finish` marks the model as quantised, if it is."""

    def _process_model_before_weight_loading(self, model: Any, **context: Any) -> None:
        settings, files = self.quantization_config, context["checkpoint_files"]
        blocks = {name: module for name, module in model.named_modules() if holds_experts(module)}
        files = [file for file in files if settings.checkpoint or file.endswith(".safetensors")]
        stored = _by_block(survey(files, renamer(model)), set(blocks))
        self.unused = list(model._keys_to_ignore_on_load_unexpected or ())  # such as a draft model's layers
        self.optional = list(model._keys_to_ignore_on_load_missing or ())

        if settings.checkpoint:
            self._stage_quantized(model, stored, settings.checkpoint)
        for name, module in blocks.items() if settings.dense_experts else ():
            if name in stored and not stored[name].is_quantized and (new := _dense_stand_in(module, stored[name])):
                model.set_submodule(name, new)

        names = {each for name, stand_in in _stand_ins(model).items() for each in (name, stand_in.stored.name)}
        ours = [rf"(^|\.){re.escape(name)}(\.\d+\.\w+)?(\.weight)?\.\w+$" for name in names]  # renaming adds `.weight`
        model._keys_to_ignore_on_load_unexpected = {*self.unused, *ours}
        model._keys_to_ignore_on_load_missing = {*self.optional, r"\.warploom_place$"}

    def _stage_quantized(self, model: Any, stored: dict[str, Stored], config: Config) -> None:
        modules = dict(model.named_modules())

        def is_wanted(name: str) -> bool:
            left_out = is_in_later_block(modules, name) or any(re.search(each, f"{name}.") for each in self.unused)
            return name in modules or not left_out

        quantized = {name: each for name, each in stored.items() if each.is_quantized and is_wanted(name)}
        _untie(model, quantized, stored)
        for name, each in quantized.items():
            with naming(each.files):
                kind = _ExpertsStandIn if name in modules and holds_experts(modules[name]) else _LayerStandIn
                model.set_submodule(name, kind(name, modules.get(name), each, config))
        make_room(model, {name: each for name, each in stored.items() if name not in quantized})


def finish(model: Any, config: Config | None, offload_folder: str | None) -> Any:
    """Load the stand-ins' layers, and leave a model that knows only its checkpoint's own config."""
    kinds = {name: type(stand_in) for name, stand_in in _stand_ins(model).items()}
    quantized = [name for name, kind in kinds.items() if kind is not _DenseExpertsStandIn]
    if config and not quantized:
        raise CheckpointError(f"the config says {config['quant_method']!r}, but no layer is quantised")
    on_disk = [f"{name}." for name, device in getattr(model, "hf_device_map", {}).items() if device == "disk"]
    for name in with_progress(kinds, "Loading quantised layers" if config else "Loading experts", bool(kinds)):
        stand_in = model.get_submodule(name)
        to_disk = any(f"{name}.".startswith(prefix.lstrip(".")) for prefix in on_disk)
        with naming(stand_in.stored.files):
            model.set_submodule(name, stand_in.load((offload_folder or tempfile.gettempdir()) if to_disk else None))
        trim_heap()
    model._keys_to_ignore_on_load_unexpected = set(model.hf_quantizer.unused)
    model._keys_to_ignore_on_load_missing = set(model.hf_quantizer.optional)
    del model.hf_quantizer, model.quantization_method, model.config.quantization_config
    model.is_quantized = False
    if config:
        mark_quantized(model, quantized)
        model.config.quantization_config = config
    return model.requires_grad_(False)


def _stand_ins(model: nn.Module) -> dict[str, _StandIn]:
    return {name: module for name, module in model.named_modules() if isinstance(module, _StandIn)}


def _by_block(stored: dict[str, Stored], blocks: set[str]) -> dict[str, Stored]:
    """The same, but the layers of experts count as their block's."""
    gathered: dict[str, Stored] = defaultdict(Stored)
    for name, each in stored.items():
        found = EXPERT_LAYER.fullmatch(name)
        owner, below = (found[1], f"{found[2]}.") if found and found[1] in blocks else (name, "")
        gathered[owner].add(each, below)
    return dict(gathered)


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
