"""e4m3 operands, perhaps with a scale for each 1x128 of `a` and 128x128 of `b`, and the kernel that quantises `a`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from warploom.dtypes import float8_e4m3fn, float8_e4m3fnuz, float16, float32, uint32
from warploom.gemm.formats.base import Format, Part, Stages
from warploom.gemm.problem import Operand, Tiling
from warploom.lang.builtins import Class
from warploom.lang.values import RegisterTensor, cdiv
from warploom.lang.views import GlobalTensor
from warploom.layout import spatial
from warploom.layout.register import coalesced
from warploom.pipeline import Job, Load
from warploom.pipeline.epilogue import in_runs, is_up
from warploom.quant.fp8 import BLOCK
from warploom.runtime.program import View
from warploom.runtime.script import Script

LARGEST = float8_e4m3fn.limits[1]
SMALLEST_SCALE = float(np.finfo(np.float32).tiny)  # keeps a block of zeros finite
RUN = 16  # values in each thread of the quantiser, which leave in one store
_tiles = Class()


@dataclass(frozen=True)
class Fp8Pairs(Format):
    """Tensor cores sum FP8 products with few bits, so each block of K is multiplied alone, and added in fp32."""

    size: int = 1

    def loads(self, t: Tiling, a: Operand, b: Operand, job: Job) -> list[Load]:
        """What the tensor cores cannot read is converted as it loads, and so once for all the warps that read it."""
        loads = Format.loads(self, t, a, b, job)

        def in_whole_runs(load: Load) -> bool:
            box = load.view.window(load.offsets(0), load.shape, [-2, -1])
            whole_runs = box.contiguous_axis == 1 and box.vector_length() == RUN
            return whole_runs and load.shape[0] * t.k >= RUN * self.num_threads

        if self.target.has("fp8_fnuz"):
            return [load._replace(convert=self.halved) if in_whole_runs(load) else load for load in loads]
        if self.target.has("mma") and not self.target.has("fp8") and t.m >= 64 and all(map(in_whole_runs, loads)):
            return [load._replace(convert=self.widened) for load in loads]
        return loads

    def widened(self, tile: RegisterTensor) -> RegisterTensor:
        """Threads take half a run each, so that their stores fall in different banks."""
        self.annotate_layout(tile, coalesced(tile.shape, self.num_threads, RUN // 2, [1, 0]))
        return tile.to(float16)

    def zeros(self, t: Tiling) -> RegisterTensor:
        return self.register_tensor(dtype=float32, shape=[t.m, t.n], init=0)

    def multiply(self, tiles: Stages, total: Any, a: Operand, b: Operand, at: Job) -> None:
        self.promote(tiles, total, 1.0)

    def promote(self, tiles: Stages, total: RegisterTensor, scales: RegisterTensor | float) -> None:
        product = self.accumulator(total.shape)
        operands: list[Any] = tiles[:2]
        if self.target.has("fp8_fnuz"):
            operands = [self.halved(self.load_shared(x)) if x.dtype is float8_e4m3fn else x for x in operands]
            scales = scales * 4
        self.gemm(operands[1], operands[0].transpose(), product, accumulate=False)
        product.wait()
        self.fma(product.read(), scales, total, out=total)

    def halved(self, tile: RegisterTensor) -> RegisterTensor:
        """Exactly half of each e4m3fn value, as e4m3fnuz.

        The bits stay as they are, except that the negative zero 0x80 becomes 0. There 0x80 is the NaN. Any NaN along K
        spoils the same sums, so one test serves a run of 16 values, and marks its first word.
        """
        words = self.view(tile, dtype=uint32).reshape(len(tile), tile.shape[1] // RUN, 4)
        sizes = words & 0x7F7F7F7F
        numbers = words & (sizes + 0x7F7F7F7F) | sizes  # the sum carries into the top bit unless the size is 0
        over = sizes + 0x01010101  # and this one only for a NaN
        nans = (over[..., :1] | over[..., 1:2] | over[..., 2:3] | over[..., 3:]) & 0x80808080
        marked = self.where((nans != 0) & (self.arange(4) == 0), nans, numbers)
        return self.view(marked.reshape(len(tile), tile.shape[1] // 4), dtype=float8_e4m3fnuz)


@dataclass(frozen=True)
class BlockFp8(Fp8Pairs):
    """Each block's product is scaled as it is added. A tile touches at most two blocks of N."""

    def stage_bytes(self, t: Tiling) -> int:
        return Format.stage_bytes(self, t) + t.k // BLOCK * 4 * (t.m + 2) + 128

    def parts(self, t: Tiling, a: Operand, b: Operand) -> list[Part]:
        assert b.scales is not None
        blocks, touched, parts = t.k // BLOCK, 1 if BLOCK % t.n == 0 else 2, Format.parts(self, t, a, b)
        if a.scales is not None:  # else the loop quantises `a` itself
            of_a = Part(a.scales.transpose(), [blocks, t.m], lambda job, step: [step * blocks, job.row], table=True)
            parts += [of_a._replace(by_threads=not of_a.view.aligned or of_a.view.contiguous_axis != 1)]
        if self.gated:  # a scale for the gate's rows, and one for the up rows
            pairs = in_runs(b.scales, 0, 1)[:, :, 0].transpose()
            of_b = Part(pairs, [blocks, 2], lambda job, step: [job.column // BLOCK, step * blocks, 0])
        else:
            of_b = Part(b.scales.transpose(), [blocks, touched], lambda job, step: [step * blocks, job.column // BLOCK])
        return [*parts, of_b._replace(table=True, by_threads=True)]

    def can_gate(self, b: View, width: int) -> bool:
        return width % BLOCK == 0 and Format.can_gate(self, b, width)

    def loads(self, t: Tiling, a: Operand, b: Operand, job: Job) -> list[Load]:
        """Scales come with the tiles, unless TMA brings those. A step that fetched its own would hold their addresses,
        and on AMD, whose loads return in order, wait for the next one's tiles."""
        assert a.scales is not None and b.scales is not None
        loads = Fp8Pairs.loads(self, t, a, b, job)
        if self.target.has("tma") or self.gated:
            return loads
        of_a = Load(a.scales, [t.m, 1], lambda step: [job.row, job.first + step], rows=loads[1].rows)
        return [*loads, of_a, Load(b.scales, [1, 1], lambda step: [job.column // BLOCK, job.first + step])]

    def multiply(self, tiles: Stages, total: Any, a: Operand, b: Operand, at: Job) -> None:
        assert a.scales is not None and b.scales is not None
        if tiles[2:]:
            scales = self.load_shared(tiles[2]) * self.load_shared(tiles[3])
        else:
            rows = at.rows(len(total))
            scales = self.load_global(a.scales, offsets=[at.row, at.first], shape=[len(total), 1], rows=rows)
            of_b: Any = b.scales[at.column // BLOCK, at.first].item()
            if self.gated:
                of_up = b.scales[at.column // BLOCK + b.scales.shape[0] // 2, at.first].item()
                of_b = self.where(is_up(total.shape[1]), of_up, of_b)
            scales = scales * of_b
        self.promote(tiles, total, scales)


def quantized_blocks(values: RegisterTensor) -> tuple[RegisterTensor, RegisterTensor]:
    """The codes of a tile [rows, blocks * 128], and their scales [rows, blocks]."""
    blocks = values.to(float32).reshape(len(values), values.shape[1] // BLOCK, BLOCK)
    scales = _tiles.maximum(_tiles.max(abs(blocks), dim=2) * (1 / LARGEST), SMALLEST_SCALE)
    return (blocks * (1 / scales).unsqueeze(2)).to(float8_e4m3fn).reshape(*values.shape), scales


class QuantizeActivations(Script):
    """`x[M, K] ~ codes[M, K] * scales[M, K / 128]`. Columns of `codes` past K get zeros."""

    strict = True

    def __call__(self, x: GlobalTensor, codes: GlobalTensor, scales: GlobalTensor) -> None:
        self.attrs.warps = 4
        rows, blocks = self.num_threads * RUN // BLOCK, scales.shape[1]
        self.attrs.blocks = cdiv(x.shape[0], rows) * blocks
        band, block = divmod(self.gridDim.x - 1 - self.blockIdx.x, blocks)  # what is written last is then wanted first

        self.allow_next_kernel()  # the product that follows can already fetch its weights
        self.wait_for_previous_kernel()
        values = self.load_global(x, offsets=[band * rows, block * BLOCK], shape=[rows, BLOCK])
        self.annotate_layout(values, spatial(rows, BLOCK // RUN).local(1, RUN))
        tile, scale = quantized_blocks(values)
        self.store_global(codes, tile, offsets=[band * rows, block * BLOCK])
        self.store_global(scales, scale, offsets=[band * rows, block])
