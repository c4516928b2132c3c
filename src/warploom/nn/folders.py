"""The small files of a checkpoint: its settings, wherever its tool wrote them, and the name of its weights."""

import json
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from warploom.errors import CheckpointError
from warploom.quant.config import merged, quant_method
from warploom.quant.settings import plain_keys

MODELOPT_SETTINGS = "hf_quant_config.json"
_SETTINGS = ("quantize_config.json", "quant_config.json")
_READ_BY_TRANSFORMERS = ("config.json", "generation_config.json", "*.index.json")


class Folder:
    """A local folder, or a repository on the hub. `hub` holds the options that say which and how."""

    def __init__(self, source: str, hub: dict[str, Any]) -> None:
        self.source, self.hub = source, hub

    def find(self, name: str) -> Path | None:
        path = cached_file(self.source, name, _raise_exceptions_for_missing_entries=False, **self.hub)
        return None if path is None else Path(path)

    def at_hand(self, pattern: str) -> list[Path]:
        """The files that are on this machine already."""
        config = self.find("config.json")
        return sorted(config.parent.glob(pattern)) if config else []

    def quantization_config(self, config: Any) -> dict[str, Any] | None:
        """The settings from config.json and from the file that some tools keep beside it."""
        settings = (
            getattr(config, "quantization_config", None)
            or getattr(config.get_text_config(), "quantization_config", None)
            or getattr(config, "compression_config", None)
        )
        settings = settings and _with_method(settings)
        if not settings and (path := self.find(MODELOPT_SETTINGS)):
            if (described := _read(path).get("quantization", {})).get("quant_algo"):
                return {**described, "quant_method": "modelopt"}
        if settings and settings["quant_method"] != "gptq":
            return settings
        if (path := next(filter(None, map(self.find, _SETTINGS)), None)) is None:
            return settings or None
        beside = _read(path)
        try:
            return merged(settings, plain_keys(beside)) if settings else _with_method(beside)
        except CheckpointError as error:
            raise CheckpointError(f"in {path.name}, {error}") from None

    def weights_name(self, settings: dict[str, Any]) -> str | None:
        """The name of the weights' file or index, if it is not transformers' own. Older tools chose theirs."""
        own = settings.get("model_file_base_name")
        for stem in own, "model", f"gptq_model-{settings.get('bits')}bit-{settings.get('group_size')}g":
            for name in f"{stem}.safetensors", f"{stem}.safetensors.index.json":
                if stem and self.find(name):
                    return None if stem == "model" else name
        others = self.at_hand("*.safetensors")
        return others[0].name if len(others) == 1 else None


def mirror_in_utf8(folder: Path, mirror: Path) -> bool:
    """transformers reads JSON only as bare UTF-8. If the folder has other JSON, fills `mirror` with a plain copy."""
    texts = {path: _read(path) for pattern in _READ_BY_TRANSFORMERS for path in folder.glob(pattern)}
    if all(json.detect_encoding(path.read_bytes()) == "utf-8" for path in texts):
        return False
    for path in folder.iterdir():
        if path in texts:
            (mirror / path.name).write_text(json.dumps(texts[path]))
        else:
            (mirror / path.name).symlink_to(path.resolve())
    return True


def _with_method(settings: Any) -> dict[str, Any]:
    if not isinstance(settings, dict):
        raise CheckpointError(f"the quantization config must be a dict, not {type(settings).__name__}")
    settings = plain_keys(settings)
    return {**settings, "quant_method": quant_method(settings)}


def _read(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise CheckpointError(f"{path.name} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path.name} must hold a JSON object, not a {type(content).__name__}")
    return content
