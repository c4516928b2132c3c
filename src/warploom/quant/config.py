"""What a checkpoint's `quantization_config` says about one layer, whichever tool and version spelled it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from warploom.errors import CheckpointError
from warploom.quant.fp8 import BLOCK
from warploom.quant.int4 import WHOLE_ROW, is_group_size
from warploom.quant.settings import (
    Config,
    find,
    flag,
    matches,
    names_module,
    patterns,
    plain,
    plain_keys,
    setting,
    table,
    tables,
)

Names = Collection[str]  # of one layer: the model and its files may name it differently

# The tensors of a layer in each layout, besides its bias.
TENSOR_NAMES = {
    "awq": ("qweight", "qzeros", "scales"),
    "gptq": ("qweight", "qzeros", "scales", "g_idx"),
    "gptq_v2": ("qweight", "qzeros", "scales", "g_idx"),
    "pack-quantized": ("weight_packed", "weight_scale", "weight_shape", "weight_zero_point", "weight_g_idx"),
    "float-quantized": ("weight", "weight_scale"),
    "fp8": ("weight", "weight_scale_inv", "scale"),
    "modelopt-blocks": ("weight", "weight_scale"),
    "scalar-fp8": ("weight", "weight_scale"),
    "transformers-scalar-fp8": ("weight", "weight_scale_inv"),
    "vector-fp8": ("weight", "weight_scale"),
    "vector-int8": ("weight", "weight_scale"),
    "int-quantized": ("weight", "weight_scale"),
    "mxfp4-pack-quantized": ("weight_packed", "weight_scale"),
    "nvfp4-pack-quantized": ("weight_packed", "weight_scale", "weight_global_scale"),
    "modelopt-nvfp4": ("weight", "weight_scale", "weight_scale_2"),
    "modelopt-mxfp4": ("weight", "weight_scale"),
    "mxfp4-blocks": ("blocks", "scales"),
}
_FP4_KINDS = {
    "mxfp4-pack-quantized": "mxfp4",
    "nvfp4-pack-quantized": "nvfp4",
    "modelopt-nvfp4": "nvfp4",
    "modelopt-mxfp4": "mxfp4",
    "mxfp4-blocks": "mxfp4",
}
_STATIC_SCALES = {"nvfp4-pack-quantized": "input_global_scale", "transformers-scalar-fp8": "activation_scale"}
# Such a model must rotate its activations too, and no tensor need show that.
_ROTATIONS = ("transform_config", "rotation", "rotation_config", "spinquant_config")


@dataclass(frozen=True)
class Scheme:
    """How one layer is stored."""

    layout: str  # a key of TENSOR_NAMES
    group_size: int = BLOCK
    symmetric: bool = False  # every zero point is the `middle`
    reordered: bool = False  # groups are scattered over K, so the tensor that lists them is required
    bits: int = 4  # of integers
    activations: str = ""  # their scale: "token", "static" or for MXFP4 "block". With none they keep 16 bits
    per_tensor: bool = False  # all rows have one scale
    lists_groups: bool = True  # GPTQ's `g_idx` is written even if the groups are in order

    @property
    def kind(self) -> str:
        """That of the weight which it is read as."""
        if self.layout in _FP4_KINDS:
            return _FP4_KINDS[self.layout]
        element = "fp8" if self.layout.endswith(("fp8", "float-quantized", "modelopt-blocks")) else f"int{self.bits}"
        if self.group_size != WHOLE_ROW or element == "int4" or not self.symmetric:
            return element
        return f"{element}_rowwise" if self.activations else f"{element}_weight_only"

    @property
    def middle(self) -> int:
        return 1 << self.bits - 1

    @property
    def tensor_names(self) -> tuple[str, ...]:
        static = _STATIC_SCALES.get(self.layout, "input_scale")
        return TENSOR_NAMES[self.layout] + (static,) * (self.activations == "static")

    def as_stored(self, names: Collection[str]) -> Scheme:
        """Two tools give one config to FP8 with a scale for the tensor, and only their tensors' names differ."""
        if self.layout == "scalar-fp8" and "weight_scale_inv" in names:
            return replace(self, layout="transformers-scalar-fp8")
        return self


GPT_OSS = Scheme("mxfp4-blocks", 32, symmetric=True)
BLOCK_FP8 = Scheme("fp8")


def _by_rows(layout: str, activations: str = "") -> Scheme:
    return Scheme(layout, WHOLE_ROW, True, bits=8, activations=activations, per_tensor=layout == "scalar-fp8")


# By `quant_algo`.
_MODELOPT = {
    "fp8": _by_rows("scalar-fp8", "static"),
    "w8a16_fp8": _by_rows("scalar-fp8"),
    "fp8_per_channel_per_token": _by_rows("vector-fp8", "token"),
    "fp8_pb_wo": Scheme("modelopt-blocks"),
    "w8a16": _by_rows("vector-int8"),
    "nvfp4": Scheme("modelopt-nvfp4", 16, True, activations="static"),
    "w4a16_nvfp4": Scheme("modelopt-nvfp4", 16, True),
    "mxfp4": Scheme("modelopt-mxfp4", 32, True, activations="block"),
    "w4a16_mxfp4": Scheme("modelopt-mxfp4", 32, True),
}


def layer_scheme(config: Config, *names: str | None) -> Scheme:
    """The scheme of the layer that goes by these names, or without a name, of layers in general."""
    if not isinstance(config, Mapping):
        raise CheckpointError(f"the quantization config must be a dict, not {type(config).__name__}")
    config = plain_keys(config.get("quantization_config") or config.get("compression_config") or config)
    if rotation := next(filter(config.get, _ROTATIONS), None):
        raise CheckpointError(f"config key {rotation!r} is set, but rotated weights are not supported")
    scheme = _PARSERS[quant_method(config)](config, [name for name in names if name])
    if scheme is None:
        raise CheckpointError("the quantization config says that this layer is not quantised")
    return scheme


def merged(config: Config, beside: Config) -> dict[str, Any]:
    """`config`, with what only the tool's own file says. Tensors do not show their format, so both must agree."""
    formats = [find(each, _GPTQ_FORMAT, default="")[1] for each in (config, beside)]
    if all(formats) and formats[0] != formats[1]:
        raise CheckpointError(f"it gives the format as {formats[1]!r}, but config.json as {formats[0]!r}")
    return {**beside, **{key: value for key, value in config.items() if value is not None or key not in beside}}


def quant_method(config: Config) -> str:
    """Old configs do not name their method, but their keys give it away."""
    implied = None
    if "quant_algo" in {**config, **table(config, "quantization")}:
        implied = "modelopt"
    elif "config_groups" in config:
        implied = "compressed-tensors"
    elif config.keys() & {"w_bit", "q_group_size", "zero_point"}:
        implied = "awq"
    elif "bits" in config:
        implied = "gptq"
    method = setting(config, "quant_method", "method", allowed=(*_PARSERS, *_UNDERSCORED), default=implied)
    return method.replace("_", "-")


def _awq(config: Config, names: Names) -> Scheme | None:
    if names_module(patterns(config, "modules_to_not_convert"), *names):
        return None
    setting(config, "bits", "w_bit", allowed=[4])
    setting(config, "version", "format", allowed=["gemm"], default="gemm")
    setting(config, "zero_point", allowed=[True], default=True)
    if plain(config.get("backend")) == "llm-awq":
        raise CheckpointError("config key 'backend' is 'llm-awq', whose layout is not supported")
    return Scheme("awq", _group_size(config, "group_size", "q_group_size"))


def _gptq(config: Config, names: Names) -> Scheme | None:
    for pattern, overrides in tables(config, "dynamic").items():
        if matches(pattern.removeprefix("-:").removeprefix("+:"), *names):
            if pattern.startswith("-:"):
                return None
            config = {**config, **plain_keys(overrides)}
            break
    bits = setting(config, "bits", allowed=[4, 8])
    setting(config, "is_marlin_format", allowed=[False], default=False)
    setting(config, "pack_dtype", allowed=["int32", "torch.int32"], default="int32")
    layout = setting(config, *_GPTQ_FORMAT, allowed=["gptq", "gptq_v2"], default="gptq")
    group_size = _group_size(config, "group_size")
    reordered = flag(config, "desc_act") and not flag(config, "static_groups") and group_size != WHOLE_ROW
    return Scheme(layout, group_size, flag(config, "sym"), reordered, bits)


def _auto_round(config: Config, names: Names) -> Scheme | None:
    """AutoRound writes integers in the tensors of GPTQ or of AWQ, and FP4 in those of compressed-tensors."""
    layers = table(config, "extra_config")  # a layer's own name comes before a pattern
    matching = (key for key in layers if matches(f"(?:{key})$", *names))
    if key := next(filter(layers.__contains__, names), None) or next(matching, None):
        config = {**config, **table(layers, key)}
    element = setting(config, "data_type", allowed=["int", "fp", "mx_fp", "mx_fp_rceil", "nv_fp"], default="int")
    if element != "int":
        return _auto_round_floats(config, element)
    setting(config, "act_bits", allowed=[16, 32], default=16)
    packing = setting(config, "packing_format", allowed=_AUTO_ROUND_PACKINGS)
    layout = _AUTO_ROUND_PACKINGS[packing]
    bits = setting(config, "bits", allowed=[4] if layout == "awq" else [4, 8])
    group_size = _group_size(config, "group_size")
    return Scheme(layout, group_size, flag(config, "sym"), bits=bits, lists_groups=packing.endswith("gptqmodel"))


def _auto_round_floats(config: Config, element: str) -> Scheme:
    setting(config, "bits", allowed=[8 if element == "fp" else 4])
    if element == "fp":
        setting(config, "packing_format", allowed=["auto_round:fp8_static"])
        setting(config, "group_size", allowed=[WHOLE_ROW])
        return _by_rows("vector-fp8", "static")
    setting(config, "packing_format", allowed=["auto_round:llm_compressor"])
    layout, activations = ("nvfp4", "static") if element == "nv_fp" else ("mxfp4", "block")
    block = setting(config, "group_size", allowed=[16 if element == "nv_fp" else 32])
    return Scheme(f"{layout}-pack-quantized", block, True, activations=activations * (config.get("act_bits") == 4))


def _fp8(config: Config, names: Names) -> Scheme | None:
    if names_module(patterns(config, "modules_to_not_convert") or patterns(config, "ignored_layers"), *names):
        return None
    setting(config, "fmt", allowed=["e4m3"], default="e4m3")
    if config.get("weight_block_size") is None:
        static = setting(config, "activation_scheme", allowed=["dynamic", "static"], default="dynamic") == "static"
        return _by_rows("scalar-fp8", "static" if static else "token")
    setting(config, "weight_block_size", allowed=[[BLOCK, BLOCK]])
    setting(config, "activation_scheme", allowed=["dynamic"], default="dynamic")
    setting(config, "scale_fmt", allowed=["float", "ue8m0"], default="float")
    return BLOCK_FP8


def _mxfp4(config: Config, names: Names) -> Scheme | None:
    return None if names_module(patterns(config, "modules_to_not_convert"), *names) else GPT_OSS


def _modelopt(config: Config, names: Names) -> Scheme | None:
    config = {**config, **table(config, "quantization")}  # as in hf_quant_config.json
    if names_module(patterns(config, "ignore") or patterns(config, "exclude_modules"), *names):
        return None
    if setting(config, "quant_algo", allowed=[*_MODELOPT, "mixed_precision"]) == "mixed_precision":
        if not names:
            raise CheckpointError("config key 'quant_algo' says that layers differ; pass the layer's name")
        layers = table(config, "quantized_layers")  # which may list a block of experts as one
        owners = (name.rsplit(".", up)[0] for name in names for up in range(1 + name.count(".")))
        if (listed := next(filter(layers.__contains__, owners), None)) is None:
            return None
        config = table(layers, listed)
    scheme = _MODELOPT[setting(config, "quant_algo", allowed=_MODELOPT)]
    if scheme.group_size != WHOLE_ROW:
        setting(config, "group_size", allowed=[scheme.group_size], default=scheme.group_size)
    return scheme


def _compressed_tensors(config: Config, names: Names) -> Scheme | None:
    if names and _closeness(patterns(config, "ignore"), names):
        return None
    if (sparsity := table(config, "sparsity_config").get("format", "dense")) != "dense":
        raise CheckpointError(f"config key 'sparsity_config' has format {sparsity!r}, but only 'dense' is supported")
    given = list(tables(config, "config_groups").values())
    if not (groups := [group for group in given if group.get("weights")]):  # others round attention's operands
        raise CheckpointError(f"config key 'config_groups' must describe 'weights', but it holds {given}")
    if names:
        groups = [max(groups, key=lambda group: _closeness(patterns(group, "targets"), names))]
        if not _closeness(patterns(groups[0], "targets"), names):
            return None
    schemes = {_config_group({**group, "format": group.get("format") or config.get("format")}) for group in groups}
    if len(schemes) > 1:
        raise CheckpointError("config key 'config_groups' holds several schemes; pass the layer's name to choose one")
    return schemes.pop()


def _config_group(group: Config) -> Scheme:
    formats = ["pack-quantized", "float-quantized", "int-quantized", "naive-quantized", *list(_FP4_KINDS)[:2]]
    layout = setting(group, "format", allowed=formats)
    parse = _integer_group if layout == "pack-quantized" else _fp4_group if layout in _FP4_KINDS else _byte_group
    return parse(layout, table(group, "weights"), table(group, "input_activations"))


def _fp4_group(layout: str, weights: Config, activations: Config | None) -> Scheme:
    """Activations keep their 16 bits, unless they are asked to be like the weights."""
    setting(weights, "num_bits", allowed=[4])
    setting(weights, "type", allowed=["float"])
    setting(weights, "actorder", allowed=[False, "weight", "static"], default=False)
    block = setting(weights, "group_size", allowed=[32 if layout.startswith("mx") else 16])
    symmetric = setting(weights, "symmetric", allowed=[True], default=True)
    alike = [plain((activations or {}).get(key)) for key in ("num_bits", "type", "group_size")] == [4, "float", block]
    return Scheme(layout, block, symmetric, activations=("block" if block == 32 else "static") * alike)


def _byte_group(layout: str, weights: Config, activations: Config | None) -> Scheme:
    setting(weights, "num_bits", allowed=[8])
    setting(weights, "symmetric", allowed=[True], default=True)
    element = setting(
        weights, "type", allowed=["int", "float"] if layout == "naive-quantized" else layout.split("-")[:1]
    )
    strategy = setting(weights, "strategy", allowed=["tensor", "channel", *["block"] * (element == "float")])
    if strategy == "block":
        setting(weights, "block_structure", allowed=[[BLOCK, BLOCK], f"{BLOCK}x{BLOCK}"])
        if activations and not activations.get("dynamic"):
            raise CheckpointError("config key 'input_activations' has static scales, but only dynamic are supported")
        return Scheme("float-quantized")
    scale = ""
    if activations:
        try:
            setting(activations, "num_bits", allowed=[8])
            setting(activations, "type", allowed=[element])
            setting(activations, "symmetric", allowed=[True], default=True)
            scale = "token" if flag(activations, "dynamic") else "static"
            setting(activations, "strategy", allowed=["tensor", *["token"] * (scale == "token")], default="tensor")
        except CheckpointError as error:
            raise CheckpointError(f"in 'input_activations', {error}") from None
    return Scheme(f"{element}-quantized", WHOLE_ROW, True, bits=8, activations=scale, per_tensor=strategy == "tensor")


def _integer_group(layout: str, weights: Config, activations: Config | None) -> Scheme:
    bits = setting(weights, "num_bits", allowed=[4, 8])
    setting(weights, "type", allowed=["int"], default="int")
    if activations:
        raise CheckpointError(
            f"config key 'input_activations' is {activations}, but {layout!r} takes 16-bit activations"
        )
    implied = "channel" if weights.get("group_size") == WHOLE_ROW else "group"
    by_channel = setting(weights, "strategy", allowed=["group", "channel"], default=implied) == "channel"
    order = setting(weights, "actorder", allowed=[False, "weight", "static", True, "group", "dynamic"], default=False)
    return Scheme(
        layout,
        WHOLE_ROW if by_channel else _group_size(weights, "group_size"),
        symmetric=setting(weights, "symmetric", allowed=[True, False], default=True),
        reordered=order in (True, "group", "dynamic"),
        bits=bits,
    )


_PARSERS: dict[str, Callable[[Config, Names], Scheme | None]] = {
    "awq": _awq,
    "gptq": _gptq,
    "auto-round": _auto_round,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
}
_UNDERSCORED = ("compressed_tensors", "auto_round")
_AUTO_ROUND_PACKINGS = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
}
_GPTQ_FORMAT = ("checkpoint_format", "format")


def _closeness(targets: Collection[str], names: Names) -> int:
    """compressed-tensors prefers a layer's name to a regex, and a regex to its class. 0 is no match."""
    by_regex = names_module((target for target in targets if target.startswith("re:")), *names)
    return 3 if any(name in targets for name in names) else 2 if by_regex else 1 if "Linear" in targets else 0


def _group_size(config: Config, *spellings: str) -> int:
    key, value = find(config, spellings)
    if not is_group_size(value):
        raise CheckpointError(f"config key {key!r} is {value!r}, but only -1 or a multiple of 32 is supported")
    return value
