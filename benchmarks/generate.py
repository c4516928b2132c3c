"""Tokens a second through transformers' `generate`, for a model shaped like Llama-3-8B with random weights.

Each figure is a whole greedy call at batch 1, its prompt included: the best of two, after one to warm up. "bf16" keeps
torch's own layers, and gets the same `wl.speed_up`.
"""

import argparse
import gc
import time

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import warploom as wl

LLAMA_3_8B = {
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "vocab_size": 128256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
PROMPT = 32
EAGER_TOKENS, FAST_TOKENS = 32, 256  # an eager token costs the same at any length, and far more


def build(kind, sizes=LLAMA_3_8B):
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**sizes), dtype=torch.bfloat16).eval()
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


def measure(kind):
    """Tokens a second as loaded, joined and sped up; the seconds that `speed_up` took; and the peak GB after it."""
    model = build(kind)
    eager = tokens_a_second(model, EAGER_TOKENS)
    joined = eager if kind == "bf16" else tokens_a_second(wl.nn.join_layers(model), EAGER_TOKENS)
    start = time.perf_counter()
    wl.speed_up(model)
    setup = time.perf_counter() - start
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    return (eager, joined, tokens_a_second(model, FAST_TOKENS)), setup, torch.cuda.max_memory_allocated() / 1e9


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=["int4", "fp8"], default=["int4", "fp8"], help="beside bf16")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("no GPU was found")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| Weights | Eager | `join_layers` | `speed_up` | Its seconds | Peak GB |\n|---|--:|--:|--:|--:|--:|")
    baseline = None
    for kind in "bf16", *options.only:
        rates, setup, memory = measure(kind)
        baseline = baseline or rates
        cells = " | ".join(f"{rate:.1f} ({rate / base:.2f}x)" for rate, base in zip(rates, baseline))
        print(f"| {kind} | {cells} | {setup:.1f} | {memory:.1f} |", flush=True)


if __name__ == "__main__":
    main()
