"""A 16-bit weight whose gate and up rows arrive interleaved, and the kernel that gates any other format's sums."""

from __future__ import annotations

from dataclasses import dataclass

from warploom.dtypes import float32
from warploom.gemm.formats.base import Format, Part
from warploom.gemm.problem import Operand, Tiling
from warploom.lang.builtins import Class
from warploom.lang.values import Int, RegisterTensor, cdiv
from warploom.lang.views import GlobalTensor
from warploom.pipeline.epilogue import RUN, Activation, Epilogue, Gate
from warploom.runtime.script import Script

_tiles = Class()


@dataclass(frozen=True)
class Interleaved(Format):
    """`b` is viewed as [I / RUN, 2, RUN, K], so that TMA brings a run of gate rows and then the same up rows."""

    def parts(self, t: Tiling, a: Operand, b: Operand) -> list[Part]:
        weights = Part(b.values, [t.n, t.k], lambda job, step: [job.column // RUN, 0, 0, step * t.k], weights=True)
        return [weights._replace(runs=(2, RUN)), Format.parts(self, t, a, b)[1]]


def gated(gate: Gate, sums: GlobalTensor, row: Int, column: Int, shape: list[int]) -> RegisterTensor:
    """A tile of the result, from `sums` as [M, 2, I]."""
    halves = (_tiles.load_global(sums[:, half], offsets=[row, column], shape=shape) for half in (0, 1))
    return gate(*(half.to(float32) for half in halves))


@dataclass
class ApplyGate(Script):
    gate: Gate
    then: Activation | None
    strict = True

    def __call__(self, sums: GlobalTensor, out: GlobalTensor) -> None:
        self.attrs.warps, (rows, columns) = 256 // self.target.warp_size, (8, 256)
        self.attrs.blocks = cdiv(out.shape[0], rows), cdiv(out.shape[1], columns)
        row, column = self.blockIdx.x * rows, self.blockIdx.y * columns

        self.allow_next_kernel()
        self.wait_for_previous_kernel()
        tile = gated(self.gate, sums, row, column, [rows, columns])
        self.store_global(out, Epilogue(out.dtype, then=self.then)(tile, column), offsets=[row, column])
