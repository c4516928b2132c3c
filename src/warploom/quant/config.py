"""What a checkpoint's `quantization_config` says about one layer, whichever tool and version spelled it."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from warploom.errors import CheckpointError
from warploom.quant.fp8 import BLOCK
from warploom.quant.int4 import WHOLE_ROW, is_group_size

Config = Mapping[str, Any]
Names = Collection[str]  # of one layer: the model and its files may name it differently

# The tensors of a layer in each layout, besides its bias.
TENSOR_NAMES = {
    "awq": ("qweight", "qzeros", "scales"),
    "gptq": ("qweight", "qzeros", "scales", "g_idx"),
    "gptq_v2": ("qweight", "qzeros", "scales", "g_idx"),
    "pack-quantized": ("weight_packed", "weight_scale", "weight_shape", "weight_zero_point", "weight_g_idx"),
    "float-quantized": ("weight", "weight_scale"),
    "fp8": ("weight", "weight_scale_inv", "scale"),
}


@dataclass(frozen=True)
class Scheme:
    """How one layer is stored."""

    layout: str  # a key of TENSOR_NAMES
    group_size: int = BLOCK
    symmetric: bool = False  # every zero point is 8
    reordered: bool = False  # groups are scattered over K, so the tensor that lists them is required

    @property
    def is_fp8(self) -> bool:
        return self.layout in ("fp8", "float-quantized")


def layer_scheme(config: Config, *names: str | None) -> Scheme:
    """The scheme of the layer that goes by these names, or without a name, of layers in general."""
    if not isinstance(config, Mapping):
        raise CheckpointError(f"the quantization config must be a dict, not {type(config).__name__}")
    config = plain_keys(config.get("quantization_config") or config.get("compression_config") or config)
    scheme = _PARSERS[quant_method(config)](config, [name for name in names if name])
    if scheme is None:
        raise CheckpointError("the quantization config says that this layer is not quantised")
    return scheme


def plain_keys(config: Config) -> dict[str, Any]:
    """The same settings, under keys in lower case."""
    return {key.strip().lower(): value for key, value in config.items()}


def merged(config: Config, beside: Config) -> dict[str, Any]:
    """`config`, with what only the tool's own file says. Tensors do not show their format, so both must agree."""
    formats = [_find(each, _GPTQ_FORMAT, default="")[1] for each in (config, beside)]
    if all(formats) and formats[0] != formats[1]:
        raise CheckpointError(f"it gives the format as {formats[1]!r}, but config.json as {formats[0]!r}")
    return {**beside, **{key: value for key, value in config.items() if value is not None or key not in beside}}


def quant_method(config: Config) -> str:
    """Old configs do not name their method, but their keys give it away."""
    implied = None
    if "config_groups" in config:
        implied = "compressed-tensors"
    elif config.keys() & {"w_bit", "q_group_size", "zero_point"}:
        implied = "awq"
    elif "bits" in config:
        implied = "gptq"
    method = _setting(config, "quant_method", "method", allowed=(*_PARSERS, *_UNDERSCORED), default=implied)
    return method.replace("_", "-")


def names_module(patterns: Iterable[str], *names: str) -> bool:
    """Whether a pattern is a run of the dotted parts of a name (`*` matches anything), or `re:` and a regex for it."""
    return any(
        _matches(pattern[3:], name)
        if pattern.startswith("re:")
        else re.search(r"\." + ".*".join(map(re.escape, pattern.split("*"))) + r"\.", f".{name}.")
        for pattern in patterns
        for name in names
    )


def _awq(config: Config, names: Names) -> Scheme | None:
    if names_module(config.get("modules_to_not_convert") or (), *names):
        return None
    _setting(config, "bits", "w_bit", allowed=[4])
    _setting(config, "version", "format", allowed=["gemm"], default="gemm")
    _setting(config, "zero_point", allowed=[True], default=True)
    if _plain(config.get("backend")) == "llm-awq":
        raise CheckpointError("config key 'backend' is 'llm-awq', whose layout is not supported")
    return Scheme("awq", _group_size(config, "group_size", "q_group_size"))


def _gptq(config: Config, names: Names) -> Scheme | None:
    for pattern, overrides in (config.get("dynamic") or {}).items():
        if any(_matches(pattern.removeprefix("-:").removeprefix("+:"), name) for name in names):
            if pattern.startswith("-:"):
                return None
            config = {**config, **plain_keys(overrides)}
            break
    _setting(config, "bits", allowed=[4])
    _setting(config, "is_marlin_format", allowed=[False], default=False)
    _setting(config, "pack_dtype", allowed=["int32", "torch.int32"], default="int32")
    layout = _setting(config, *_GPTQ_FORMAT, allowed=["gptq", "gptq_v2"], default="gptq")
    group_size = _group_size(config, "group_size")
    reordered = _flag(config, "desc_act") and not _flag(config, "static_groups") and group_size != WHOLE_ROW
    return Scheme(layout, group_size, _flag(config, "sym"), reordered)


def _auto_round(config: Config, names: Names) -> Scheme | None:
    """AutoRound writes the tensors of GPTQ v1 or of AWQ."""
    for pattern, overrides in (config.get("extra_config") or {}).items():
        if any(name == pattern or _matches(f"(?:{pattern})$", name) for name in names):
            config = {**config, **overrides}
            break
    _setting(config, "bits", allowed=[4])
    _setting(config, "act_bits", allowed=[16, 32], default=16)
    _setting(config, "data_type", allowed=["int"], default="int")
    layouts = {"auto_round:auto_gptq": "gptq", "auto_round:auto_awq": "awq"}
    layout = layouts[_setting(config, "packing_format", allowed=layouts)]
    return Scheme(layout, _group_size(config, "group_size"), _flag(config, "sym"))


def _fp8(config: Config, names: Names) -> Scheme | None:
    if names_module(config.get("modules_to_not_convert") or config.get("ignored_layers") or (), *names):
        return None
    _setting(config, "weight_block_size", allowed=[[BLOCK, BLOCK]])
    _setting(config, "activation_scheme", allowed=["dynamic"], default="dynamic")
    _setting(config, "fmt", allowed=["e4m3"], default="e4m3")
    _setting(config, "scale_fmt", allowed=["float", "ue8m0"], default="float")
    return Scheme("fp8")


def _compressed_tensors(config: Config, names: Names) -> Scheme | None:
    if names and _closeness(config.get("ignore") or (), names):
        return None
    if config.get("transform_config"):
        raise CheckpointError("config key 'transform_config' is set, but rotated weights are not supported")
    if (sparsity := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise CheckpointError(f"config key 'sparsity_config' has format {sparsity!r}, but only 'dense' is supported")
    groups = list((config.get("config_groups") or {}).values())
    if not groups or not all(isinstance(group, Mapping) and group.get("weights") for group in groups):
        raise CheckpointError(f"config key 'config_groups' must describe 'weights', but it holds {groups}")
    if names:
        groups = [max(groups, key=lambda group: _closeness(group.get("targets") or (), names))]
        if not _closeness(groups[0].get("targets") or (), names):
            return None
    schemes = {_config_group({**group, "format": group.get("format") or config.get("format")}) for group in groups}
    if len(schemes) > 1:
        raise CheckpointError("config key 'config_groups' holds several schemes; pass the layer's name to choose one")
    return schemes.pop()


def _config_group(group: Config) -> Scheme:
    weights, activations = group["weights"], group.get("input_activations")
    if _setting(group, "format", allowed=["pack-quantized", "float-quantized"]) == "float-quantized":
        _setting(weights, "num_bits", allowed=[8])
        _setting(weights, "type", allowed=["float"])
        _setting(weights, "strategy", allowed=["block"])
        _setting(weights, "block_structure", allowed=[[BLOCK, BLOCK], f"{BLOCK}x{BLOCK}"])
        _setting(weights, "symmetric", allowed=[True], default=True)
        if activations and not activations.get("dynamic"):
            raise CheckpointError("config key 'input_activations' has static scales, but only dynamic are supported")
        return Scheme("float-quantized")

    _setting(weights, "num_bits", allowed=[4])
    _setting(weights, "type", allowed=["int"], default="int")
    if activations:
        raise CheckpointError(f"config key 'input_activations' is {activations}, but int4 takes 16-bit activations")
    implied = "channel" if weights.get("group_size") == WHOLE_ROW else "group"
    by_channel = _setting(weights, "strategy", allowed=["group", "channel"], default=implied) == "channel"
    order = _setting(weights, "actorder", allowed=[False, "weight", "static", True, "group", "dynamic"], default=False)
    return Scheme(
        "pack-quantized",
        WHOLE_ROW if by_channel else _group_size(weights, "group_size"),
        symmetric=_setting(weights, "symmetric", allowed=[True, False], default=True),
        reordered=order in (True, "group", "dynamic"),
    )


_PARSERS: dict[str, Callable[[Config, Names], Scheme | None]] = {
    "awq": _awq,
    "gptq": _gptq,
    "auto-round": _auto_round,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
}
_UNDERSCORED = ("compressed_tensors", "auto_round")
_GPTQ_FORMAT = ("checkpoint_format", "format")


def _closeness(targets: Collection[str], names: Names) -> int:
    """compressed-tensors prefers a layer's name to a regex, and a regex to its class. 0 is no match."""
    by_regex = names_module((target for target in targets if target.startswith("re:")), *names)
    return 3 if any(name in targets for name in names) else 2 if by_regex else 1 if "Linear" in targets else 0


def _matches(pattern: str, name: str) -> bool:
    try:
        return re.match(pattern, name) is not None
    except re.error as error:
        raise CheckpointError(f"{pattern!r} is not a valid regular expression: {error}") from None


def _plain(value: Any) -> Any:
    """A value as JSON would hold it, in lower case."""
    value = getattr(value, "value", value)
    return value.lower() if isinstance(value, str) else list(value) if isinstance(value, tuple) else value


def _find(config: Config, spellings: tuple[str, ...], default: Any = None) -> tuple[str, Any]:
    """The key that is present and its value. Null counts as absent."""
    found = [(key, _plain(config[key])) for key in spellings if config.get(key) is not None]
    if any(value != found[0][1] for _, value in found):
        raise CheckpointError(f"config keys contradict each other: {dict(found)}")
    if not found and default is None:
        raise CheckpointError(f"config key {spellings[0]!r} is missing")
    return found[0] if found else (spellings[0], default)


def _setting(config: Config, *spellings: str, allowed: Collection[Any], default: Any = None) -> Any:
    key, value = _find(config, spellings, default)
    if value not in allowed:
        supported = " or ".join(map(repr, allowed))
        raise CheckpointError(f"config key {key!r} is {config[key]!r}, but only {supported} is supported")
    return value


def _flag(config: Config, key: str) -> bool:
    return bool(_setting(config, key, allowed=[True, False], default=False))


def _group_size(config: Config, *spellings: str) -> int:
    key, value = _find(config, spellings)
    if not is_group_size(value):
        raise CheckpointError(f"config key {key!r} is {value!r}, but only -1 or a multiple of 32 is supported")
    return value
