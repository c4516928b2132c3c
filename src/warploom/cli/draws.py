"""Shapes drawn at random from the layers of published models: a measure that no kernel was written for."""

from __future__ import annotations

import math
import random
from collections.abc import Iterable

from warploom.cli.shapes import Shape

# Hidden size, heads, heads of keys, size of a head, and width of the MLP.
MODELS = {
    "Llama-3.2-3B": (3072, 24, 8, 128, 8192),
    "Mistral-Nemo-12B": (5120, 32, 8, 128, 14336),
    "Mistral-Small-24B": (5120, 32, 8, 128, 32768),
    "Qwen3-1.7B": (2048, 16, 8, 128, 6144),
    "Qwen3-4B": (2560, 32, 8, 128, 9728),
    "Qwen3-8B": (4096, 32, 8, 128, 12288),
    "Qwen3-14B": (5120, 40, 8, 128, 17408),
    "Qwen3-32B": (5120, 64, 8, 128, 25600),
    "Gemma-3-4B": (2560, 8, 4, 256, 10240),
    "Gemma-3-12B": (3840, 16, 8, 256, 15360),
    "Gemma-3-27B": (5376, 32, 16, 128, 21504),
    "Phi-4": (5120, 40, 10, 128, 17920),
    "GLM-4-9B": (4096, 32, 2, 128, 13696),
    "SmolLM3-3B": (2048, 16, 4, 128, 11008),
}
# Experts, experts a token, width of an expert, and hidden size.
MIXTURES = {
    "OLMoE-1B-7B": (64, 8, 1024, 2048),
    "DeepSeek-V2-Lite": (64, 6, 1408, 2048),
    "Qwen1.5-MoE-A2.7B": (60, 4, 1408, 2048),
    "Qwen3-Next-80B-A3B": (512, 10, 512, 2048),
    "Phi-3.5-MoE": (16, 2, 6400, 4096),
}
BANDS = (1, 32), (33, 512), (513, 8192)
TOKEN_BANDS = (2, 15), (17, 127), (129, 700), (701, 4095)  # between the counts of the fixed suite
SUITES = "draw-dense", "draw-int4", "draw-fp8"


def draw(seed: int) -> dict[str, dict[str, list[Shape]]]:
    """By suite and group. Each band of M has one layer of every model, the same for each kind of weight."""
    rng = random.Random(seed)
    products: dict[str, list[Shape]] = {
        f"M {low}-{high}": [(_log_uniform(rng, low, high), *rng.choice(layers(*model))) for model in MODELS.values()]
        for low, high in BANDS
    }
    mixtures = {
        name: [_mixture(rng, bits, rng.choice(list(MIXTURES.values())), band) for band in TOKEN_BANDS]
        for name, bits in (("bf16", 16), ("fp8", 8), ("int4", 4))
    }
    return dict.fromkeys(SUITES, products) | {"draw-moe": mixtures}


def layers(hidden: int, heads: int, key_heads: int, head: int, mlp: int) -> list[tuple[int, int]]:
    """As (N, K): Q, K and V together; attention's output; gate and up together; and down."""
    return [((heads + 2 * key_heads) * head, hidden), (hidden, heads * head), (2 * mlp, hidden), (hidden, mlp)]


def _mixture(rng: random.Random, bits: int, layer: Iterable[int], band: tuple[int, int]) -> Shape:
    experts, chosen, *sizes = layer
    return bits, experts, chosen, _log_uniform(rng, *band), *sizes


def _log_uniform(rng: random.Random, low: int, high: int) -> int:
    return min(high, int(math.exp(rng.uniform(math.log(low), math.log(high + 1)))))
