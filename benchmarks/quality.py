"""A real model's loss on a fixed text: as published, then quantised, saved and reloaded.

On a GPU the layers run our kernels. Without one they multiply by their dequantised weights in fp32, which leaves out
the rounding of activations to 8 bits.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import warploom as wl
from warploom.nn import Linear, from_pretrained, quantize_model
from warploom.quant.kinds import KINDS
from warploom.quant.quantizers import GROUPED

TEXT = """\
A loom holds one set of threads under tension so that another set can be passed between them. The threads that run the \
length of the cloth are called the warp, and those that cross them are called the weft. To weave a plain cloth, the \
weaver lifts every second warp thread, sends the shuttle through the gap, presses the new thread into place, and then \
lifts the other half. The work is simple, but it is repeated many thousands of times, and a small mistake made early \
on can be seen in the finished piece.

The town grew up beside the river because the mills needed water. In the spring, when the snow melted in the hills, \
the wheels turned day and night; in a dry summer the workers were sent home, and many of them went to help with the \
harvest. When the railway arrived, coal became cheap, and the owners built new mills closer to the station. Within \
twenty years the population had doubled, and the town had a school, a hospital and two newspapers that agreed about \
nothing.

To make bread, mix flour, water, salt and a little yeast, and leave the dough in a warm place until it has doubled in \
size. Shape it gently, let it rise again, and bake it in a very hot oven for about forty minutes. If the loaf sounds \
hollow when you tap the bottom, it is done. Let it cool before you cut it.

"Did you remember to lock the door?" she asked as the train pulled away. He thought about it for a moment. "I remember \
looking for the key," he said. She sighed, took out her phone, and called their neighbour.

A computer stores each number in a fixed amount of memory. Using fewer bits makes a program smaller and faster, but \
each value must then be rounded to the nearest one that can be represented. The following function returns the largest \
difference between two lists of numbers:

def largest_error(expected, actual):
    return max(abs(a - b) for a, b in zip(expected, actual))
"""

RECIPES = [("fp8", 128), ("int4", 64), ("int4", 32), ("int8", 64)]
RECIPES += [(kind, 128) for kind in KINDS if kind not in ("fp8", "int4", "int8")]


def dequantize_layers(model: nn.Module, targets: list[str]) -> None:
    """The layers of the first block also run on each simulated target, with the activations that reach them."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, Linear):
            dense = nn.Linear(layer.in_features, layer.out_features, device="meta")
            dense.weight, dense.bias = nn.Parameter(layer.weight.dequantize(torch.float32)), layer.bias
            model.set_submodule(name, dense)
            for target in targets if ".0." in name else ():
                dense.register_forward_hook(partial(simulate_layer, name, layer, target))


def simulate_layer(name: str, layer: Linear, target: str, dense: nn.Module, inputs: tuple, _: torch.Tensor) -> None:
    x = inputs[0][0, :24].bfloat16()
    with wl.simulate(target):
        out, expected = layer(x), dense.forward(x.float())
    print(f"{name}, {layer.weight} on {target}: relative error {(out - expected).norm() / expected.norm():.1e}")


@torch.no_grad()
def loss(model: nn.Module, tokens: torch.Tensor, targets: list[str]) -> float:
    if torch.cuda.is_available():
        model, tokens = model.cuda(), tokens.cuda()
    else:
        dequantize_layers(model.float(), targets)
    return model(tokens, labels=tokens).loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--simulate", nargs="+", default=[], metavar="TARGET", help="without a GPU, check real layers")
    options = parser.parse_args()
    name = options.model
    tokens = AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids

    rows = []
    for recipe in None, *RECIPES:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
        with tempfile.TemporaryDirectory() as folder:
            if recipe:
                quantize_model(model, recipe[0], group_size=recipe[1])
            model.save_pretrained(folder)
            size = sum(file.stat().st_size for file in Path(folder).glob("*.safetensors"))
            value = loss(from_pretrained(folder) if recipe else model, tokens, options.simulate)
        label = "bf16" if recipe is None else recipe[0] + f", `group_size={recipe[1]}`" * (recipe[0] in GROUPED)
        rows.append(f"| {label} | {size / 1e6:.0f} | {value:.3f} |")

    how = torch.cuda.get_device_name() if torch.cuda.is_available() else "dequantised weights on the CPU"
    print(f"\n{name}, {tokens.numel()} tokens, {how}\n")
    print("| Weights | Saved MB | Loss, nats a token |", "|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
