"""Cluster launch control: a running cluster cancels one that has not started, and does that one's work."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from warploom.ir.core import Run
from warploom.ir.memory import BarrierRef
from warploom.isa.machine import Address, Instruction, Machine, Out, Writer

RESPONSE_BYTES = 16


@dataclass(eq=False)
class TryCancel(Instruction):
    """The response lands like a TMA load: here or, with `multicast`, in every block of the cluster."""

    response: Address
    barrier: BarrierRef
    multicast: bool
    operation = "a response to `try_cancel`"

    def text(self, c: Writer) -> str:
        form = "async.shared::cta.mbarrier::complete_tx::bytes" + ".multicast::cluster::all" * self.multicast
        request = f"clusterlaunchcontrol.try_cancel.{form}.b128 [$response], [$barrier];"
        return c.ptx("try_cancel", request, response=self.response, barrier=Address.of(self.barrier))

    def run(self, warp: Machine) -> None:
        corner = warp.cancel_cluster(warp.barrier(self.barrier).stamp())
        words = np.array([[0, 0, 0, 0] if corner is None else [1, *corner]], np.int32)
        place = np.array([warp.uniform(self.response.offset)])
        for rank in range(warp.cluster_size) if self.multicast else [warp.rank]:
            barrier = warp.barrier(self.barrier, rank)
            warp.store(warp.shared(rank), place, words.view(np.uint8), by=barrier.stamp())
            barrier.deliver(warp, RESPONSE_BYTES)


@dataclass(eq=False)
class QueryResponse(Instruction):
    """Gives 1 and the position of the cancelled cluster's first block, or four zeros.

    It includes the proxy fence that must lie between this read and the next response.
    """

    values: Run
    response: Address

    def text(self, c: Writer) -> str:
        query = (
            ".reg .b128 handle; .reg .pred taken; .reg .b32 flag, x, y, z; ld.shared.b128 handle, [$response]; "
            "clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 taken, handle; selp.b32 flag, 1, 0, taken; "
            "mov.b32 x, 0; mov.b32 y, 0; mov.b32 z, 0; "
            "@taken clusterlaunchcontrol.query_cancel.get_first_ctaid.v4.b32.b128 {x, y, z, _}, handle; "
            "mov.b128 handle, {flag, x, y, z}; mov.b128 {$values}, handle; fence.proxy.async.shared::cta;"
        )
        return c.ptx("query_response", query, values=Out(self.values), response=self.response)

    def run(self, warp: Machine) -> None:
        warp.put(self.values, 1, warp.load(warp.shared(), warp.spread(self.response.offset, 1), RESPONSE_BYTES))
        warp.fence_proxy("shared")
