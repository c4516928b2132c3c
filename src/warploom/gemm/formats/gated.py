"""The kernel that gates finished sums, for a weight whose gate and up rows cannot be loaded in turn."""

from __future__ import annotations

from dataclasses import dataclass

from warploom.dtypes import float32
from warploom.lang.builtins import Class
from warploom.lang.values import Int, RegisterTensor, cdiv
from warploom.lang.views import GlobalTensor
from warploom.pipeline.epilogue import Activation, Epilogue, Gate
from warploom.runtime.script import Script

_tiles = Class()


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
