"""Weights that are decoded in registers, beside 16-bit activations, and the kernel that puts those in order.

The product is transposed, `weights @ x.T`, because tensor cores take their left operand from registers and allow a
narrow right one. So a "row" here is one of N, and a "token" is one of M.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from warploom.dtypes import DataType, bfloat16, float16, float32, uint16, uint32
from warploom.gemm.costs import MMA_WIDTH, Work
from warploom.gemm.formats.base import PREFETCH_BYTES, Format, Part, Stages
from warploom.gemm.problem import Operand, Tiling
from warploom.lang.builtins import Class
from warploom.lang.values import Int, RegisterTensor, cdiv
from warploom.lang.views import GlobalTensor, SharedTensor
from warploom.pipeline.epilogue import RUN, in_runs
from warploom.quant.packing import TILE_K, TILE_N, TILE_WORDS
from warploom.runtime.program import View
from warploom.runtime.script import Script
from warploom.targets import Target

PIECE = 32  # of K, decoded at a time
STRIP = 64  # of K: one swizzled line of x
HALF_LINE = TILE_WORDS // 2  # what a warp loads at a time: the words of a tile's rows, in order
BOTH_HALVES = 0x0001_0001
USUAL_INSTRUCTIONS = 3.25  # for a register of weights, in the cost model's unit of arithmetic
RESERVED_BYTES = 1536  # of a block's shared memory: the driver's part, barriers and alignment


class Codes(Class):
    """Tiles of weights in registers, from `words` as [..., lines, 256]. A format's subclass decodes them.

    No layout is named here or there. `gemm` says which lane needs which weight, and that flows backward through the
    reshapes to the loads. Axes are named as in `quant/packing.py`.
    """

    paired = False  # each two tiles lie with their half lines in turn, as those of a gated format land

    def __init__(self, dtype: DataType, words: SharedTensor, bits: int) -> None:
        *self.batch, lines, _ = words.shape
        self.dtype, self.bits, self.tiles = dtype, bits, lines * 4 // bits
        self.rows = self.tiles * TILE_N
        self.words = self.load_shared(words).reshape(*self.batch, self.tiles, bits // 2, 8, 4, 4)

    def words_of(self, k: int) -> RegisterTensor:
        """Those of the piece that starts at `k`, as [..., tiles, g, t, s, c, r, 1]. Axes within a word have size 1."""
        per_step, words = self.bits // 4, self.words
        if self.paired:
            pairs = words.reshape(math.prod(self.batch) * self.tiles // 2, self.bits // 2, 2, HALF_LINE)
            words = pairs.permute(0, 2, 1, 3).reshape(*words.shape)
        load, first = divmod(k // 16 * per_step, 4)
        words = words[..., load : load + 1, :, :, first : first + PIECE // 16 * per_step]
        return words.reshape(*self.batch, self.tiles, 8, 4, PIECE // 16, per_step, 1, 1)

    def as_matrix(self, values: RegisterTensor) -> RegisterTensor:
        """From [..., tiles, g, t, s, c, r, e] to [..., rows, PIECE]."""
        *batch, tile, g, t, s, c, r, e = self.static_range(len(values.shape))
        return values.permute(*batch, tile, r, g, s, c, t, e).reshape(*self.batch, self.rows, PIECE)

    def truncated(self, wide: RegisterTensor) -> RegisterTensor:
        """The upper halves of 32-bit values, as bfloat16."""
        return self.view((self.view(wide, dtype=uint32) >> 16).to(uint16), dtype=bfloat16)

    def exact_product(self, values: RegisterTensor, factors: RegisterTensor | float) -> RegisterTensor:
        """AMD multiplies bfloat16 in fp32, and this spares it the rounding."""
        if self.dtype is bfloat16 and self.target.vendor == "amd":
            return self.truncated(values.to(float32) * factors)
        return values * factors

    def scaled(self, k: int) -> RegisterTensor:
        """The weights of the piece that starts at `k`, in the type of x, but for their rows' factors."""
        raise NotImplementedError

    def multiply(self, x: Callable[[int], RegisterTensor], total: RegisterTensor) -> Iterator[int]:
        """Adds the product with `x(k)`, which is [..., tokens, PIECE], to `total`. Yields each piece's number."""
        for k in self.static_range(0, TILE_K, PIECE):
            self.gemm(self.scaled(k), x(k).transpose(), total, policy="row")
            yield k // PIECE


@dataclass(frozen=True, kw_only=True)
class Packed(Format):
    """`b` is 32-bit words [K / 128, lines, 256], and its scales, if any, are [K / 128, steps, N * scale_words].

    A stage holds `t.k / 128` "slices" of K, for as many warps. The rows of `a` are whole, aligned strips.
    """

    bits: int
    dtype: DataType = float16  # of x
    steps: int = 0  # rows of scales for each tile
    scale_words: int = 0
    scale_dtype: DataType | None = None

    decode: ClassVar[Callable[..., Codes]]  # takes the type of x, and a stage's words and scales

    @property
    def instructions(self) -> float:
        """That decode a register of two weights, scales included, as counted in Hopper's machine code."""
        raise NotImplementedError

    @property
    def weight_size(self) -> float:
        return self.bits / 8 + 4 * self.scale_words * self.steps / TILE_K

    def stage_bytes(self, t: Tiling) -> int:
        return round(t.k * (self.size * t.m + self.weight_size * t.n))

    def stages(self, t: Tiling, target: Target, most: int, taken: int) -> int:
        """How many fit beside what is `taken`."""
        return min(
            most, ((target.shared_bytes + 1024) // t.blocks_per_sm - RESERVED_BYTES - taken) // self.stage_bytes(t)
        )

    def work(self, t: Tiling, readers: float) -> Work:
        """x is read by that many warps or warpgroups."""
        reads = t.k * (self.size * max(t.m, MMA_WIDTH) * readers + t.n * self.bits / 8) / 1024
        arithmetic = t.n * t.k / 1024 * self.instructions / USUAL_INSTRUCTIONS
        return Work(reads, arithmetic, fits=t.blocks_per_sm, resident=t.blocks_per_sm)

    def parts(self, t: Tiling, a: Operand, b: Operand) -> list[Part]:
        x, slices, strips, unit = a.values, t.k // TILE_K, t.k // STRIP, self.scale_words
        (m, k), pitch = x.shape, x.strides[0]
        x = self.global_view(x.pointer, shape=[k // STRIP, m, STRIP], strides=[STRIP, pitch, 1])
        words, scales = [slices, self.lines(t.n), TILE_WORDS], [slices, self.steps, t.n * unit]
        weights = [Part(b.values, words, lambda job, step: [step * slices, self.lines(job.column), 0])]
        if b.scales is not None:
            weights.append(Part(b.scales, scales, lambda job, step: [step * slices, 0, job.column * unit]))
        if self.gated:
            weights = self._interleaved(t, weights)
        return [
            *(part._replace(weights=True, table=True) for part in weights),
            Part(x, [strips, t.m, STRIP], lambda job, step: [step * strips, job.row, 0], swizzle=128 * (t.m > 1)),
        ]

    def _interleaved(self, t: Tiling, weights: list[Part]) -> list[Part]:
        """Each becomes a matrix whose rows run along N, and is cut into the runs that `RUN` rows of `b` take."""

        def cut(part: Part, lines: int, length: Int, pitch: Int, run: int) -> Part:
            """The matrix has that many `lines` for each tile of K."""
            view = in_runs(part.view.as_strided([part.view.shape[0] * lines, length], [pitch, 1]), 1, run)
            down = t.k // TILE_K * lines
            runs = math.prod(part.shape) // (down * 2 * run)
            return part._replace(
                view=view,
                offsets=lambda job, step: [step * down, job.column // RUN * (runs * 2 * RUN // t.n), 0, 0],
                box=(down, runs, 2, run),
            )

        words, *scales = weights
        return [
            cut(words, 1, words.view.shape[1] * TILE_WORDS, words.view.strides[0], HALF_LINE * RUN // TILE_N),
            *(
                cut(p, self.steps, p.view.shape[2], p.view.strides[self.steps > 1], RUN * self.scale_words)
                for p in scales
            ),
        ]

    def can_gate(self, b: View, width: int) -> bool:
        return width % TILE_N == 0

    def lines(self, rows: Any) -> Any:
        """Of words, for that many rows."""
        return rows // TILE_N * (self.bits // 4)

    def prefetch_steps(self, t: Tiling, blocks: Int, out: GlobalTensor) -> Int:
        """The more tokens, the more of the gap between kernels the last one's own work fills."""
        (m, n), room = out.shape, self.target.sms * t.blocks_per_sm
        step_bytes = min(cdiv(n, t.n) * t.splits, room) * (t.n * t.k * self.bits // 8)
        return cdiv(PREFETCH_BYTES if m <= 16 else PREFETCH_BYTES // 2, step_bytes)

    def codes(self, stages: Stages, stage: Int, slice_: Int, first_tile: Int, tiles: int) -> Codes:
        (words, *scales, _), units = stages, (self.bits // 4, TILE_N * self.scale_words)
        lines, columns = (slice(first_tile * unit, (first_tile + tiles) * unit) for unit in units)
        return self.read(words[stage, slice_, lines], *(each[stage, slice_, :, columns] for each in scales))

    def read(self, words: SharedTensor, *scales: SharedTensor) -> Codes:
        codes = self.decode(self.dtype, words, *scales)
        codes.paired = self.gated
        return codes

    def piece(self, stages: Stages, stage: Int, slice_: Int, k: int) -> SharedTensor:
        """x as [tokens, PIECE]."""
        return stages[-1][stage, slice_ * (TILE_K // STRIP) + k // STRIP, :, k % STRIP : k % STRIP + PIECE]

    def turned(self, sums: RegisterTensor) -> RegisterTensor:
        """Products leave a tile's even rows before its odd ones."""
        rows, tokens = sums.shape
        return sums.reshape(rows // TILE_N, 2, 8, tokens).permute(3, 0, 2, 1).reshape(tokens, rows)


class ArrangeActivations(Script):
    """`out[i, j] = x[i, columns[j]]`, or without `columns`, `x[i, j]`. Columns outside x give 0."""

    strict = True

    def __call__(self, x: GlobalTensor, columns: GlobalTensor | None, out: GlobalTensor) -> None:
        (m, k), width = out.shape, 8 * TILE_K
        self.attrs.blocks, self.attrs.warps = (min(m, 4 * self.target.sms), cdiv(k, width)), 4
        first = self.blockIdx.y * width

        self.allow_next_kernel()  # the product can prefetch its weights meanwhile
        self.wait_for_previous_kernel()
        order = first + self.arange(width)
        if columns is not None:
            order = self.load_global(columns, offsets=[first], shape=[width])
        for token in range(self.blockIdx.x, m, self.gridDim.x):
            self.store_global(out, self.gather(x[token], [order]), offsets=[token, first])
