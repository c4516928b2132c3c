"""Tokens a second through transformers' `generate`, for models of published shapes with random weights.

Each figure is a whole greedy call at batch 1, its prompt included: the best of two, after one to warm up. "bf16" keeps
transformers' own layers and experts, and gets the same `wl.speed_up`.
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


def tokens_a_second(model, tokens):
    prompt, times = torch.arange(PROMPT, device="cuda")[None], []
    for count in 3, tokens, tokens:
        torch.cuda.synchronize()
        start = time.perf_counter()
        model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count, do_sample=False)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return tokens / min(times[1:])


def measure(name, kind):
    """Tokens a second as loaded and sped up; the seconds that `speed_up` took; and the peak GB after it."""
    model = build(name, kind)
    eager = tokens_a_second(model, EAGER_TOKENS)
    start = time.perf_counter()
    wl.speed_up(model)
    setup = time.perf_counter() - start
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    return (eager, tokens_a_second(model, FAST_TOKENS)), setup, torch.cuda.max_memory_allocated() / 1e9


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
        baseline = None
        for kind in "bf16", *options.only:
            rates, setup, memory = measure(name, kind)
            baseline = baseline or rates
            cells = " | ".join(f"{rate:.1f} ({rate / base:.2f}x)" for rate, base in zip(rates, baseline))
            print(f"| {name} | {kind} | {cells} | {setup:.1f} | {memory:.1f} |", flush=True)


if __name__ == "__main__":
    main()
