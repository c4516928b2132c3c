"""What the main loops of the library's kernels hold on AMD, read from their machine code. It needs no GPU.

python benchmarks/cdna_loops.py [TARGET]
"""

import argparse
import re
from functools import partial
from typing import NamedTuple

import torch

import warploom as wl
from warploom.runtime.built import BuiltKernel
from warploom.runtime.modes import precompile

SIZE, DEPTH = 4096, 1024  # M and N; K
HALVES = {"fp16": torch.float16, "bf16": torch.bfloat16}
PACKED = ["int4", "int8", "mxfp4", "nvfp4", "fp8_weight_only", "int8_weight_only"]


class Loop(NamedTuple):
    instructions: list[str]

    @property
    def products(self) -> int:
        return sum(line.startswith("v_mfma") for line in self.instructions)

    @property
    def vector(self) -> int:
        """The vector unit's other instructions: arithmetic and moves, but not accesses to memory."""
        return sum(line.startswith("v_") for line in self.instructions) - self.products

    @property
    def covered(self) -> int:
        """The products that start while a load from global memory has not been waited for."""
        in_flight = covered = 0
        for _ in range(2):  # the first turn leaves the loads that the next one inherits
            covered = 0
            for line in self.instructions:
                if re.match(r"(buffer|global)_load", line):
                    in_flight += 1
                elif wait := re.search(r"vmcnt\((\d+)\)", line):
                    in_flight = min(in_flight, int(wait[1]))
                elif line.startswith("v_mfma"):
                    covered += in_flight > 0
        return covered


def main_loop(listing: str) -> Loop:
    """The loop with the most products, from its header on, with both sides of each branch. clang names each block's."""
    loops: dict[str, list[str]] = {}
    starts = {}
    for block in re.split(r"^(?=\.LBB\w+:|; %bb\.\d+:)", listing, flags=re.MULTILINE):
        if header := re.match(r"\.L(BB\w+):(?:\s*;.*)*Loop Header", block):
            starts[header[1]] = len(loops.get(header[1], []))
        if loop := header or re.search(r"in Loop: Header=(BB\w+)", block):
            loops.setdefault(loop[1], []).extend(re.findall(r"^\t([a-z].*)", block, flags=re.MULTILINE))
    turns = (Loop(lines[starts[name] :] + lines[: starts[name]]) for name, lines in loops.items())
    return max(turns, key=lambda loop: loop.products)


def operand(dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(SIZE, DEPTH, dtype=dtype)


def quantised(kind: str, dtype: torch.dtype, target: str, **options: int) -> None:
    wl.linear(operand(dtype), wl.quantize(torch.ones(SIZE, DEPTH, dtype=dtype), kind, **options))


def fp8(target: str) -> None:
    codes, blocks = operand(torch.float8_e4m3fn), DEPTH // 128
    wl.fp8_linear(codes, torch.empty(blocks, SIZE).T, codes, torch.empty(SIZE // 128, blocks))


def flatmm(target: str) -> None:
    codes, blocks = operand(torch.float8_e4m3fnuz if target == "gfx942" else torch.float8_e4m3fn), DEPTH // 128
    scales = torch.empty(blocks, SIZE), torch.empty(blocks, SIZE // 128)
    wl.compat.flatmm_a8w8_blockscale(codes, codes, *scales, torch.empty(SIZE, SIZE, dtype=torch.float16))


PRODUCTS = {
    "fp16": lambda target: wl.linear(operand(torch.float16), operand(torch.float16)),
    "bf16": lambda target: wl.linear(operand(torch.bfloat16), operand(torch.bfloat16)),
    "fp8": fp8,
    "flatmm": flatmm,
    **{kind: partial(quantised, kind, torch.float16) for kind in ("fp8_rowwise", "int8_rowwise")},
    **{f"{kind}-{name}": partial(quantised, kind, HALVES[name]) for kind in PACKED for name in HALVES},
    **{f"int4_group_32-{name}": partial(quantised, "int4", HALVES[name], group_size=32) for name in HALVES},
}


def product_kernel(name: str, target: str) -> BuiltKernel:
    with wl.simulate(target), precompile() as launched:
        PRODUCTS[name](target)
    return list(launched)[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", nargs="?", default="gfx942", choices=["gfx90a", "gfx942", "gfx950"])
    target = parser.parse_args().target
    print("| Product | MFMA | Vector instructions | For each MFMA | MFMA with loads in flight |\n|---|--:|--:|--:|--:|")
    for name in PRODUCTS:
        loop = main_loop(product_kernel(name, target).build().listing)
        print(f"| {name} | {loop.products} | {loop.vector} | {loop.vector / loop.products:.2f} | {loop.covered} |")


if __name__ == "__main__":
    main()
