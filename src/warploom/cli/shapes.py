"""The benchmark's shapes, by suite and group. A shape is (M, N, K), (batch, M, N, K), or that of a `Mixture`."""

from __future__ import annotations

Shape = tuple[int, ...]

# Layers, as (N, K).
_LLAMA_8B = _QKV, _ATTENTION_OUT, _GATE_UP, _DOWN = (6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)
_LLAMA_70B = _GATE_UP_70B, _DOWN_70B = (57344, 8192), (8192, 28672)
_LLAMA_PREFILL = _QKV, _GATE_UP, _DOWN, _DOWN_70B
_DEEPSEEK_DECODE = (2112, 7168), (24576, 1536), (7168, 16384), (4096, 7168)
_DEEPSEEK = *_DEEPSEEK_DECODE, (32768, 512), (7168, 2048)

# Mixtures, as (experts, experts a token, width, hidden size): Qwen3-30B-A3B, Mixtral-8x7B, an eighth of DeepSeek-V3.
_MIXTURES = (128, 8, 768, 2048), (8, 2, 14336, 4096), (256, 8, 256, 7168)


def _rows(counts: tuple[int, ...], layers: tuple[Shape, ...]) -> list[Shape]:
    return [(m, *layer) for m in counts for layer in layers]


# Each is a suite, named as `wl.quantize` names it.
KINDS = "mxfp4", "nvfp4", "int8", "int8_weight_only", "fp8_weight_only", "int8_rowwise", "fp8_rowwise"

SHAPES: dict[str, dict[str, list[Shape]]] = {
    "dense": {
        "squares": [(side, side, side) for side in (1024, 2048, 4096, 8192)],
        "M <= 16": _rows((1, 16), _LLAMA_8B),
        "M = 128": _rows((128,), _LLAMA_8B),
        "M = 777": _rows((777,), _LLAMA_8B),
        "M = 4096": _rows((4096,), (_QKV, _GATE_UP, _DOWN)),
    },
    "w4a16": {
        "M <= 16": _rows((1, 16), _LLAMA_8B + _LLAMA_70B),
        "M = 64": _rows((64,), _LLAMA_PREFILL),
        "M >= 256": _rows((256, 2048), _LLAMA_PREFILL),
    },
    "fp8": {
        "M <= 128": _rows((4,), _DEEPSEEK_DECODE) + _rows((64, 128), _DEEPSEEK),
        "M = 4096": _rows((4096,), _DEEPSEEK),
    },
    "batched": {
        "all": [
            (4096, 32, 32, 64),
            (1024, 64, 64, 64),
            (140, 1024, 40, 32),
            (140, 32, 32, 1024),
            (256, 197, 197, 64),
            (64, 512, 512, 128),
            (32, 2048, 2048, 128),
            (8, 1024, 1024, 1024),
        ],
    },
    # The MLP of Qwen2.5-VL's vision tower, whose rows of 3420 start on 8 bytes; and with rows that start on 4.
    "unaligned": {
        "K = 3420": _rows((8, 2048), ((1280, 3420),)),
        "K = 3422": _rows((8, 2048), ((1280, 3422),)),
        "N = 3420": _rows((8, 2048), ((3420, 1280),)),
    },
    "moe": {
        f"{name}, M = {m}": [(bits, experts, k, m, *sizes) for experts, k, *sizes in _MIXTURES]
        for name, bits in (("bf16", 16), ("fp8", 8), ("int4", 4))
        for m in (1, 16, 128, 4096)
    },
    **{
        kind: {
            label: _rows(counts, (_QKV, _GATE_UP, _DOWN))
            for label, counts in (("M <= 16", (1, 16)), ("M = 128", (128,)), ("M = 4096", (4096,)))
        }
        for kind in KINDS
    },
}
