"""The host memory that `from_pretrained` peaks at, beside the size of the checkpoint. Give it a folder, or a kind."""

import argparse
import copy
import multiprocessing
import re
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig

import warploom as wl
from warploom.quant.kinds import KINDS

SIZES = {"hidden_size": 2048, "intermediate_size": 8192, "num_key_value_heads": 8, "vocab_size": 32000}
MIXTURES = {  # as Qwen3-30B-A3B and gpt-oss-20b, with fewer experts and words
    "qwen3_moe": {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 32, "vocab_size": 32000},
    "gpt_oss": {"num_local_experts": 8, "vocab_size": 8000},
}


def write(family, kind, blocks, folder):
    """A model with one random block, repeated."""
    config = AutoConfig.for_model(family, num_hidden_layers=1, **MIXTURES.get(family, SIZES))
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if kind != "bf16":
        wl.quantize_model(model, kind, skip="self_attn" if family == "gpt_oss" else ())
    layers = model.model.layers
    layers.extend(copy.deepcopy(layers[0]) for _ in range(blocks - 1))
    model.config.num_hidden_layers = blocks
    if family == "gpt_oss":
        model.config.layer_types *= blocks
    model.save_pretrained(folder)


def resident(key):
    return 1024 * int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(folder, small):
    wl.from_pretrained(small)  # so that imports are not counted
    before, mapped, start = resident("VmRSS"), resident("RssFile"), time.perf_counter()
    model = wl.from_pretrained(folder)
    seconds = time.perf_counter() - start
    for own in model.parameters():
        own.max()  # 16-bit tensors are mapped, and count only once they are read
    peak, size = resident("VmHWM") - before, sum(file.stat().st_size for file in Path(folder).glob("*.safetensors"))
    mapped = resident("RssFile") - mapped
    held = sum(own.nbytes for own in (*model.parameters(), *model.buffers()))
    print(f"a checkpoint of {size / 1e6:.0f} MB loads in {seconds:.0f} s, is held in {held / size:.3f}x, ", end="")
    print(f"and peaks at {peak / 1e6:.0f} MB: {peak / size:.2f}x. Mapped files end at {mapped / size:.2f}x")


def in_a_new_process(function, *arguments):
    process = multiprocessing.get_context("spawn").Process(target=function, args=arguments)
    process.start()
    process.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="a checkpoint's folder, or bf16 or a kind of weight for a random model")
    parser.add_argument("--family", choices=["llama", *MIXTURES], default="llama", help="that of the random model")
    parser.add_argument("--blocks", type=int, default=16, help="its depth")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if (source := options.source) in ("bf16", *KINDS):
            in_a_new_process(write, options.family, source, options.blocks, source := f"{scratch}/model")
        config = LlamaConfig(hidden_size=64, intermediate_size=64, num_hidden_layers=1, vocab_size=8)
        wl.quantize_model(AutoModelForCausalLM.from_config(config), "int4").save_pretrained(f"{scratch}/small")
        in_a_new_process(measure, source, f"{scratch}/small")


if __name__ == "__main__":
    main()
