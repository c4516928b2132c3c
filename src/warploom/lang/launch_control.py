"""Blackwell's cluster launch control: `self.clc`."""

from __future__ import annotations

from warploom.dtypes import int32
from warploom.errors import CompileError
from warploom.ir.core import Declare, Let, Run
from warploom.ir.expr import Registers, Var, as_expr
from warploom.isa.launch_control import RESPONSE_BYTES, QueryResponse, TryCancel
from warploom.isa.machine import Address
from warploom.lang.context import builder, expect, one_of
from warploom.lang.control import Dim3
from warploom.lang.hardware import Barrier, local_barrier
from warploom.lang.values import Scalar
from warploom.lang.views import SharedTensor


def _place(response: SharedTensor) -> Address:
    builder().require("launch_control", "cluster launch control")
    window = expect(response, SharedTensor, "response").whole
    in_one_piece = window.vector_length(RESPONSE_BYTES) * window.dtype.nbytes == RESPONSE_BYTES
    if response.nbytes != RESPONSE_BYTES or not in_one_piece or window.rank is not None:
        raise CompileError(f"a response takes 16 aligned bytes of this block, such as an int32[4], not {response!r}")
    return Address(window.address([0] * len(window.shape)))


class LaunchControl:
    """Lets a running cluster take over the work of one that has not started."""

    def try_cancel(self, response: SharedTensor, mbarrier: Barrier, multicast: bool = False) -> None:
        """The group's first thread asks. The 16 bytes of the response, which the author announces, are credited to the
        barrier: here or, with `multicast`, in every block of the cluster."""
        everywhere = bool(one_of(multicast, "`multicast`", (False, True)))
        with builder().one_thread():
            builder().emit(TryCancel(_place(response), local_barrier(mbarrier), everywhere))

    def query_response(self, response: SharedTensor) -> tuple[Scalar, Dim3]:
        """Whether a cluster was cancelled, and the `blockIdx` of its first block, or zeros."""
        b, words = builder(), Registers("response", int32, 4)
        b.emit(Declare(words))
        b.emit(QueryResponse(Run(words, as_expr(0), 4), _place(response)))
        parts = [Var(name, int32, (0, int32.limits[1])) for name in ("cancelled", "next_x", "next_y", "next_z")]
        for at, part in enumerate(parts):
            b.emit(Let(part, words[as_expr(at)]))
        cancelled, *corner = map(Scalar, parts)
        return cancelled > 0, Dim3(*corner)
