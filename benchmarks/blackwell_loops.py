"""What Blackwell's loops spend on putting weights into tensor memory, read from their machine code. It needs no GPU.

python benchmarks/blackwell_loops.py
"""

import re

import torch
from cdna_loops import DEPTH, HALVES, PACKED, SIZE, operand

import warploom as wl
from warploom.codegen.toolchain import disassemble
from warploom.runtime.built import BuiltKernel
from warploom.runtime.modes import precompile

FP4 = "mxfp4", "nvfp4"


def product_kernel(kind: str, activations: str) -> BuiltKernel:
    """`activations` is "fp16", "bf16" or "fp4"."""
    dtype = HALVES.get(activations, torch.bfloat16)
    weight = wl.quantize(torch.ones(SIZE, DEPTH, dtype=dtype), kind)
    with wl.simulate("sm_100a"), precompile() as launched:
        wl.linear(operand(dtype), weight.replace(activation_scale=torch.ones(1)) if activations == "fp4" else weight)
    return list(launched)[-1]


def unpacking_loop(listing: str) -> list[str]:
    """The instructions of the shortest loop that holds every store to tensor memory."""
    lines = re.findall(r"^(\.L_\w+):|^\s+/\*\w+\*/\s+(.*?) *;", listing, re.MULTILINE)
    labels = {label: at for at, (label, _) in enumerate(lines) if label}
    first, *_, last = (at for at, (_, text) in enumerate(lines) if "STTM" in text)
    jumps = ((labels[to[1]], at) for at, (_, text) in enumerate(lines) if (to := re.search(r"BRA.*\((\.L_\w+)", text)))
    start, end = min(((to, at) for to, at in jumps if to < first and last < at), key=lambda span: span[1] - span[0])
    return [text for _, text in lines[start : end + 1] if text and "NOP" not in text]


def for_each_weight(kind: str, activations: str) -> float:
    """A thread unpacks 128 weights in a step, or for FP4 activations 256."""
    built = product_kernel(kind, activations)
    return len(unpacking_loop(disassemble(built.build(), built.target))) / (256 if activations == "fp4" else 128)


def main() -> None:
    print("| Weights | fp16 activations | bf16 activations | FP4 activations |\n|---|--:|--:|--:|")
    for kind in PACKED:
        counts = [f"{for_each_weight(kind, name):.1f}" for name in [*HALVES] + ["fp4"] * (kind in FP4)]
        print(f"| `{kind}` | {' | '.join(counts)} |" + " |" * (kind not in FP4))


if __name__ == "__main__":
    main()
