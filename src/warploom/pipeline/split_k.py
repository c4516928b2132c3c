"""Sums the partial products of a cluster whose blocks divided K among them."""

from __future__ import annotations

from typing import Any

from warploom.lang.builtins import Builtins
from warploom.lang.values import RegisterTensor
from warploom.lang.views import SharedTensor


def sum_over_cluster(kernel: Builtins, partial: SharedTensor, splits: int) -> tuple[RegisterTensor, Any]:
    """Each block has stored its part to `partial`. Returns this block's share of the columns, and the first of them.

    Every thread still running must call it. Parts add in rank order, so results repeat bit for bit. The block must
    outlive its peers' reads: end with `cluster.wait()`, after storing the share.
    """
    width = partial.shape[-1] // splits
    first = kernel.cluster.blockRank * width
    kernel.cluster.sync()
    share = partial[..., first : first + width]
    parts = [kernel.load_shared(kernel.cluster.map_shared_addr(share, rank)) for rank in range(splits)]
    total = sum(parts[1:], parts[0])
    kernel.cluster.arrive(relaxed=True)
    return total, first
