"""Tokens a second through transformers' `generate`, for models of published shapes with random weights.

Each figure is a whole greedy call at batch 1, its prompt included: the best of a few, after one to warm up. "bf16"
keeps transformers' own layers and experts, and gets the same `wl.speed_up`.
"""

import argparse
import gc
import time

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, Qwen3MoeConfig

import warploom as wl

LLAMA_3_8B = {
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "vocab_size": 128256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
QWEN3_30B_A3B = {
    "num_hidden_layers": 12,  # of 48
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "vocab_size": 151936,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
}
MODELS = {"Llama-3-8B": lambda: LlamaConfig(**LLAMA_3_8B), "Qwen3-30B-A3B": lambda: Qwen3MoeConfig(**QWEN3_30B_A3B)}
PROMPT = 32
EAGER_TOKENS, FAST_TOKENS = 32, 256  # an eager token costs the same at any length, and far more


def build(name, kind):
    gc.collect()  # the model before
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(MODELS[name](), dtype=torch.bfloat16).eval()
    model.generation_config.eos_token_id = None
    return model if kind == "bf16" else wl.quantize_model(model, kind, progress=False)


def seconds(model, tokens):
    prompt = torch.arange(PROMPT, device="cuda")[None]
    torch.cuda.synchronize()
    start = time.perf_counter()
    model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=tokens, do_sample=False)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def tokens_a_second(models, tokens, rounds):
    """The models take turns, so that the host's changes of pace fall on all alike."""
    for model in models:
        seconds(model, 3)
    times = [[seconds(model, tokens) for model in models] for _ in range(rounds)]
    return [tokens / min(own) for own in zip(*times)]


def sped_up(name, kind):
    """Tokens a second; the seconds that `speed_up` took; and the peak GB after it."""
    model, start = build(name, kind), time.perf_counter()
    wl.speed_up(model)
    setup = time.perf_counter() - start
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    return *tokens_a_second([model], FAST_TOKENS, rounds=2), setup, torch.cuda.max_memory_allocated() / 1e9


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=["int4", "fp8"], default=["int4", "fp8"], help="beside bf16")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("no GPU was found")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| Model | Weights | Eager | `speed_up` | Its seconds | Peak GB |\n|---|---|--:|--:|--:|--:|")
    for name in options.models:
        kinds, baseline = ["bf16", *options.only], None
        for kind, eager in zip(kinds, tokens_a_second([build(name, kind) for kind in kinds], EAGER_TOKENS, rounds=5)):
            fast, setup, memory = sped_up(name, kind)
            rates = eager, fast
            baseline = baseline or rates
            cells = " | ".join(f"{rate:.1f} ({rate / base:.2f}x)" for rate, base in zip(rates, baseline))
            print(f"| {name} | {kind} | {cells} | {setup:.1f} | {memory:.1f} |", flush=True)


if __name__ == "__main__":
    main()
