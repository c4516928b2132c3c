"""The layers in data/checkpoints, for any test that needs a real checkpoint."""

import json
from pathlib import Path

from safetensors.torch import load_file

FOLDER = Path(__file__).parent / "data" / "checkpoints"
NAMES = sorted(path.stem for path in FOLDER.glob("*.json"))
FP8_NAMES = [name for name in NAMES if "fp8" in name]
INT4_NAMES = [name for name in NAMES if "fp8" not in name]


def read_layer(name):
    """(tensors by bare name, quantization config, the expected weight)."""
    tensors = {key.removeprefix("layer."): value for key, value in load_file(FOLDER / f"{name}.safetensors").items()}
    expected = tensors.pop("expected.weight")
    return tensors, json.loads((FOLDER / f"{name}.json").read_text()), expected
