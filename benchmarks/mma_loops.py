"""What the library's main loops hold where they use mma.sync, read from their machine code. It needs no GPU.

python benchmarks/mma_loops.py [TARGET...]
"""

import argparse
import re
from typing import NamedTuple

import torch

import warploom as wl
from warploom.codegen.toolchain import disassemble
from warploom.runtime.built import BuiltKernel
from warploom.runtime.modes import precompile

TARGETS = "sm_80", "sm_89", "sm_120"
SIZE, DEPTH = 4096, 1024  # N and K

# The kind of weight, if it is quantised, and M.
PRODUCTS = {
    "16-bit": (None, SIZE),
    "int8_rowwise": ("int8_rowwise", SIZE),
    "fp8": ("fp8", SIZE),
    "int4": ("int4", SIZE),
    "int4, 16 rows": ("int4", 16),
}


class Loop(NamedTuple):
    operations: list[str]

    @property
    def products(self) -> int:
        return sum(name.endswith("MMA") for name in self.operations)

    @property
    def others(self) -> float:
        """For each product."""
        return len(self.operations) / self.products - 1


def main_loop(listing: str) -> Loop:
    """The shortest stretch with products, from a label to a branch back to it, with both sides of each branch."""
    operations: list[str] = []
    labels, loops = {}, []
    for line in listing.splitlines():
        if label := re.match(r"(\.L\w+):", line):
            labels[label[1]] = len(operations)
        elif re.search(r"@!U?PT |NOP", line):
            continue  # it only passes time
        elif instruction := re.search(r"/\*[0-9a-f]+\*/\s+(?:@\S+\s+)?(\w+)(?:.*`\((\.L\w+)\))?", line):
            operations.append(instruction[1])
            if instruction[1] == "BRA" and instruction[2] in labels:
                loops.append(Loop(operations[labels[instruction[2]] :]))
    return min((loop for loop in loops if loop.products), key=lambda loop: len(loop.operations))


def product_kernel(name: str, target: str) -> BuiltKernel:
    (kind, m), weight = PRODUCTS[name], torch.ones(SIZE, DEPTH, dtype=torch.float16)
    with wl.simulate(target), precompile() as launched:
        wl.linear(weight.new_empty(m, DEPTH), wl.quantize(weight, kind) if kind else weight)
    return list(launched)[-1]


def loop_of(built: BuiltKernel) -> Loop:
    return main_loop(disassemble(built.build(), built.target))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("targets", nargs="*", default=TARGETS)
    targets = parser.parse_args().targets
    print(f"| Other instructions for each product | {' | '.join(targets)} |\n|---|{'--:|' * len(targets)}")
    for name in PRODUCTS:
        loops = [loop_of(product_kernel(name, target)) for target in targets]
        print(f"| {name} | {' | '.join(f'{loop.others:.1f} ({loop.products})' for loop in loops)} |")


if __name__ == "__main__":
    main()
