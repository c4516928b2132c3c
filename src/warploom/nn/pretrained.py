"""Load a transformers checkpoint straight into our layers."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from warploom.errors import CheckpointError
from warploom.nn.convert import convert_model
from warploom.quant.config import quant_method

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


def from_pretrained(name_or_folder: str | os.PathLike[str], **options: Any) -> Any:
    """Load an AWQ, GPTQ, compressed-tensors, FP8 or 16-bit transformers model, frozen for inference.

    `options` go to transformers' own `from_pretrained`. Quantised layers never exist in 16 bits.
    """
    try:
        import transformers
    except ModuleNotFoundError as error:
        error.add_note("from_pretrained needs transformers: pip install 'warploom[hf]'")
        raise
    from warploom.nn import staging

    source = os.fspath(name_or_folder)
    hub = {key: options[key] for key in _HUB_OPTIONS if key in options}
    dtype = options.pop("dtype", None) or options.pop("torch_dtype", None)
    config, unused = transformers.AutoConfig.from_pretrained(source, return_unused_kwargs=True, **options)
    architecture = (config.architectures or [""])[0]
    model_class: Any = getattr(transformers, architecture, transformers.AutoModelForCausalLM)
    if dtype in (None, "auto"):  # the kernels take 16-bit activations
        dtype = torch.float16 if config.dtype == torch.float16 else torch.bfloat16
    options = {key: value for key, value in options.items() if key in (*unused, *hub, "trust_remote_code")}

    try:
        quantization = _quantization_config(config, source, hub)
        if quantization is not None:
            config.quantization_config = staging.StagingConfig(quantization).to_dict()
        model, report = model_class.from_pretrained(
            source, config=config, dtype=dtype, output_loading_info=True, **options
        )
        if report["missing_keys"]:
            raise CheckpointError(f"tensors are missing: {sorted(report['missing_keys'])[:8]}")
        return convert_model(model) if quantization is None else staging.finish(model, quantization)
    except (CheckpointError, SafetensorError, FileNotFoundError) as error:
        raise CheckpointError(f"cannot load {source}: {error}") from None


def _quantization_config(config: Any, source: str, hub: dict[str, Any]) -> dict[str, Any] | None:
    """The settings from config.json, or from the file beside it where older tools kept them."""
    from transformers.utils import cached_file

    def find(file: str) -> str | None:
        return cached_file(source, file, _raise_exceptions_for_missing_entries=False, **hub)

    settings = (
        getattr(config, "quantization_config", None)
        or getattr(config.get_text_config(), "quantization_config", None)
        or getattr(config, "compression_config", None)
    )
    if not settings:
        path = find("quantize_config.json") or find("quant_config.json")
        if path is None:
            return None
        try:
            settings = json.loads(Path(path).read_bytes())
        except ValueError as error:
            raise CheckpointError(f"{Path(path).name} is not valid JSON: {error}") from None
    if (stem := settings.get("model_file_base_name")) and find(f"{stem}.safetensors"):
        config.transformers_weights = f"{stem}.safetensors"
    return {**settings, "quant_method": quant_method(settings)}
