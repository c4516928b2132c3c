"""The compiler's passes, in order. Each is a plain function that changes the kernel in place."""

from __future__ import annotations

from warploom.compiler.accumulators import move_accumulators
from warploom.compiler.atomics import drop_unread_results
from warploom.compiler.budgets import settle_register_budgets
from warploom.compiler.contraction import contract_products
from warploom.compiler.direct_loads import count_direct_loads
from warploom.compiler.inference import infer_layouts
from warploom.compiler.lowering import lower_tiles
from warploom.compiler.placement import place_shared_memory
from warploom.compiler.prologue import add_prologue
from warploom.compiler.proxies import add_proxy_fences
from warploom.compiler.swizzles import fit_swizzles
from warploom.compiler.tidy import forward_copies, fuse_elementwise, remove_dead_tiles, remove_dead_variables
from warploom.compiler.verify import verify_scopes, warn_of_lost_writes
from warploom.ir.kernel import Kernel

PASSES = (
    verify_scopes,
    warn_of_lost_writes,  # before they are removed as dead
    settle_register_budgets,
    drop_unread_results,
    remove_dead_tiles,
    move_accumulators,  # before fusion, while each read of an accumulator is an operation of its own
    contract_products,  # before fusion too, whose reach must not decide how a result is rounded
    fuse_elementwise,  # before inference, which then has fewer tiles to settle
    infer_layouts,
    lower_tiles,
    count_direct_loads,
    fit_swizzles,  # before placement, while addresses still count from each tile's start
    add_prologue,  # after lowering, which decides the tensor maps
    place_shared_memory,  # after lowering, which adds scratch for conversions and reductions
    add_proxy_fences,  # after placement, which decides the tiles that share bytes
    forward_copies,
    remove_dead_variables,
    verify_scopes,
)


def run_passes(kernel: Kernel) -> Kernel:
    for step in PASSES:
        step(kernel)
    return kernel
