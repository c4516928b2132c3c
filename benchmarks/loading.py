"""The host memory that `from_pretrained` peaks at, beside the size of the checkpoint. Give it a folder, or a kind."""

import argparse
import copy
import multiprocessing
import re
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import warploom as wl

SIZES = {"hidden_size": 2048, "intermediate_size": 8192, "num_key_value_heads": 8, "vocab_size": 32000}


def write(kind, blocks, folder):
    """A Llama with one random block, repeated."""
    model = AutoModelForCausalLM.from_config(LlamaConfig(num_hidden_layers=1, **SIZES), dtype=torch.bfloat16)
    layers = wl.quantize_model(model, kind).model.layers
    layers.extend(copy.deepcopy(layers[0]) for _ in range(blocks - 1))
    model.config.num_hidden_layers = blocks
    model.save_pretrained(folder)


def resident(key):
    return 1024 * int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(folder, small):
    wl.from_pretrained(small)  # so that imports are not counted
    before = resident("VmRSS")
    model = wl.from_pretrained(folder)
    for own in model.parameters():
        own.max()  # 16-bit tensors are mapped, and count only once they are read
    peak, size = resident("VmHWM") - before, sum(file.stat().st_size for file in Path(folder).glob("*.safetensors"))
    print(f"a checkpoint of {size / 1e6:.0f} MB peaks at {peak / 1e6:.0f} MB: {peak / size:.2f}x")


def in_a_new_process(function, *arguments):
    process = multiprocessing.get_context("spawn").Process(target=function, args=arguments)
    process.start()
    process.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="a checkpoint's folder, or int4 or fp8 for a random model of 1.1B parameters")
    source = parser.parse_args().source
    with tempfile.TemporaryDirectory() as scratch:
        if source in ("int4", "fp8"):
            write(source, 16, source := f"{scratch}/model")
        config = LlamaConfig(hidden_size=64, intermediate_size=64, num_hidden_layers=1, vocab_size=8)
        wl.quantize_model(AutoModelForCausalLM.from_config(config), "int4").save_pretrained(f"{scratch}/small")
        in_a_new_process(measure, source, f"{scratch}/small")


if __name__ == "__main__":
    main()
