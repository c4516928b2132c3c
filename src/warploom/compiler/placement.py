"""Gives each shared allocation its address: the first gap that fits, in the order of the source."""

from __future__ import annotations

from warploom.errors import CompileError
from warploom.ir.expr import as_expr
from warploom.ir.kernel import Kernel
from warploom.ir.memory import BarrierMemory, SharedMemory

RESERVED_A_BLOCK = 1024  # what NVIDIA's driver adds to each block's shared memory
FEW_BYTES = 64


def place_shared_memory(kernel: Kernel) -> None:
    sizes: dict[SharedMemory, int] = {}
    alignments: dict[SharedMemory, int] = {}
    for memory in kernel.shared_memories:
        root = memory.root
        sizes[root] = max(sizes.get(root, 0), memory.layout.nbytes)
        alignments[root] = max(alignments.get(root, 0), memory.base.divisor)

    # These are in use from entry to exit. At the end, their few bytes push no tile to its next alignment.
    last = [m for m in sizes if isinstance(m, BarrierMemory) or (m.name == "scratch" and sizes[m] <= FEW_BYTES)]
    live: dict[SharedMemory, range] = {}
    end = 0
    for event, memory in kernel.shared_events:
        if event == "free":
            live.pop(memory, None)
        elif memory in sizes and memory not in last:
            start = 0
            for taken in sorted(live.values(), key=lambda taken: taken.start):
                if start + sizes[memory] > taken.start:
                    start = max(start, -(-taken.stop // alignments[memory]) * alignments[memory])
            memory.start, live[memory] = start, range(start, start + sizes[memory])
            end = max(end, live[memory].stop)
    for memory in last:
        alignment = 8 if isinstance(memory, BarrierMemory) else alignments[memory]
        memory.start = -(-end // alignment) * alignment
        end = memory.start + sizes[memory]
    for memory in kernel.shared_memories:
        memory.start = memory.root.start
        memory.base.name, memory.base.value = memory.name or "shared_tile", as_expr(memory.start)

    limit = kernel.target.shared_bytes
    if end > limit:
        kernel.shared_bytes = end
        listed = ", ".join(f"{size} for `{memory.name or 'a tile'}`" for memory, size in sizes.items())
        raise CompileError(
            f"the kernel needs {end} bytes of shared memory and {kernel.target} has {limit} ({listed}): "
            "use smaller tiles or fewer stages, or `free_shared` what is no longer needed",
            max(sizes, key=sizes.__getitem__).span,
        )
    crowding = limit // (kernel.max_blocks_per_sm + 1) + RESERVED_A_BLOCK if kernel.max_blocks_per_sm else 0
    kernel.shared_bytes = max(end, crowding)
