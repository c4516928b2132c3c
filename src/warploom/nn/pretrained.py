"""Load a transformers checkpoint straight into our layers."""

import os
import tempfile
import weakref
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from warploom.errors import CheckpointError
from warploom.nn.convert import convert_model
from warploom.nn.joining import join_quantized
from warploom.nn.leftovers import refuse_leftovers
from warploom.nn.mixtures import experts_per_token
from warploom.nn.stored import survey

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_WAYS_OF_LOADING = ("disable_mmap", "distributed_config", "gguf_file", "key_mapping", "quantization_config", "tp_plan")


def from_pretrained(
    name_or_folder: str | os.PathLike[str], *, ignore_tensors: str | Iterable[str] = (), **options: Any
) -> Any:
    """Load a quantised or 16-bit transformers model, frozen for inference.

    `options` go to transformers' own `from_pretrained`. Quantised layers never exist in 16 bits. A tensor that the
    model has no place for is an error, unless `ignore_tensors` names it, as `skip` names a layer in `quantize_model`.
    """
    try:
        from warploom.nn.folders import mirror_in_utf8
    except ModuleNotFoundError as error:
        error.add_note("from_pretrained needs transformers: pip install 'warploom[hf]'")
        raise

    source = os.fspath(name_or_folder)
    ignore = [ignore_tensors] if isinstance(ignore_tensors, str) else list(ignore_tensors)
    mirror = tempfile.TemporaryDirectory()
    try:
        if not mirror_in_utf8(Path(source, options.get("subfolder") or ""), Path(mirror.name)):
            mirror.cleanup()
            return _load(source, ignore, options)
        model = _load(mirror.name, ignore, {**options, "subfolder": ""})
    except (CheckpointError, FileNotFoundError) as error:
        raise CheckpointError(f"cannot load {source}: {error}") from None
    weakref.finalize(model, mirror.cleanup)  # offloaded tensors go on being read from it
    model.name_or_path = model.config.name_or_path = source
    return model


def _load(source: str, ignore: list[str], options: dict[str, Any]) -> Any:
    from transformers import AutoConfig

    from warploom.nn import staging
    from warploom.nn.folders import MODELOPT_SETTINGS, Folder

    folder = Folder(source, {key: options[key] for key in _HUB_OPTIONS if key in options})
    dtype = options.pop("dtype", None) or options.pop("torch_dtype", None)
    config, unused = AutoConfig.from_pretrained(source, return_unused_kwargs=True, **options)
    if dtype in (None, "auto"):  # the kernels take 16-bit activations
        dtype = torch.float16 if config.dtype == torch.float16 else torch.bfloat16
    kept = (*unused, *folder.hub, "trust_remote_code", "code_revision")
    shortened = any("layer" in key for key in options.keys() - kept)
    options = {key: value for key, value in options.items() if key in kept}

    quantization = folder.quantization_config(config)
    dense_experts = bool(experts_per_token(config.get_text_config())) and _loads_plainly(folder, options)
    if staged := quantization is not None or dense_experts:
        config.quantization_config = staging.StagingConfig(quantization, dense_experts).to_dict()
    else:
        vars(config).pop("quantization_config", None)  # a null or an empty one
    if quantization is not None and (name := folder.weights_name(quantization)):
        config.transformers_weights = name
    try:
        model, report = _model_class(config, options.get("trust_remote_code")).from_pretrained(
            source, config=config, dtype=dtype, output_loading_info=True, **options
        )
    except SafetensorError as error:
        survey(map(str, folder.at_hand("*.safetensors")))  # which names the damaged file
        raise CheckpointError(str(error)) from None
    if report["missing_keys"]:
        raise CheckpointError(f"tensors are missing: {sorted(report['missing_keys'])[:8]}")
    refuse_leftovers(model, report["unexpected_keys"], ignore, shortened)
    if staged:
        staging.finish(model, quantization, options.get("offload_folder"))
    if quantization is None:
        return convert_model(model)
    vars(model.config).pop("transformers_weights", None)
    if quantization["quant_method"] == "modelopt" and (path := folder.find(MODELOPT_SETTINGS)):
        vars(model)["save_pretrained"] = partial(_save_with_file, model, path.name, path.read_bytes())
    return join_quantized(model)


def _loads_plainly(folder: Any, options: dict[str, Any]) -> bool:
    """Whether transformers would only read 16-bit experts. To place, shard or adapt them, it must load them itself."""
    asked = any(options.get(key) for key in _WAYS_OF_LOADING)
    return options.get("device_map") in (None, "cpu") and not asked and not folder.find("adapter_config.json")


def _save_with_file(model: Any, name: str, content: bytes, save_directory: Any, *args: Any, **options: Any) -> None:
    """Some engines know a ModelOpt checkpoint only by its own file of settings."""
    type(model).save_pretrained(model, save_directory, *args, **options)
    Path(save_directory, name).write_bytes(content)


def _model_class(config: Any, trust_remote_code: bool | None) -> Any:
    """The class that the config names: in the checkpoint's own code if that is trusted, or else in transformers."""
    import transformers

    architecture = (config.architectures or [""])[0]
    for auto_class, reference in (getattr(config, "auto_map", None) or {}).items():
        if auto_class.startswith("AutoModel") and reference.endswith(f".{architecture}"):
            if trust_remote_code or not hasattr(transformers, architecture):
                return getattr(transformers, auto_class)
    return getattr(transformers, architecture, transformers.AutoModelForCausalLM)
