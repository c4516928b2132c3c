"""The multistage loop for mma.sync: each product lags one behind the reads of shared memory.

So a warp always holds a product that it can start. The last one of a step runs after the next step's barrier, while
that step's first reads are on their way.
"""

from __future__ import annotations

from collections.abc import Iterator

from warploom.gemm.costs import Rates, Work
from warploom.gemm.formats.base import Format
from warploom.gemm.formats.fp8 import Fp8Pairs
from warploom.gemm.formats.packed import RESERVED_BYTES, Packed
from warploom.gemm.loops.multistage import Multistage, fragment_reads, in_words
from warploom.gemm.problem import Problem, Tiling
from warploom.lang.values import RegisterTensor
from warploom.pipeline import Job, StreamK, Tiles
from warploom.targets import Target

MMA_BYTES = 32  # along K, in one product
LEAST_STAGES = 3

# As (M, N, bytes of K, warps, blocks on a multiprocessor). Where too few stages fit, they are half as deep.
SHAPES = (
    (16, 32, 256, 4, 2),
    (32, 32, 256, 4, 2),
    (64, 64, 256, 4, 1),
    (128, 64, 128, 4, 1),
    (64, 128, 128, 4, 2),
    (128, 128, 64, 4, 2),
    (256, 128, 128, 8, 1),
)
STREAMED = (16, 32), (64, 64), (64, 128)


class Staggered(Multistage):
    rates = Rates.fitted("staggered")

    def multiply(self, job: Job) -> RegisterTensor:
        t, dtype, depth = self.tiling, self.a.values.dtype, MMA_BYTES // self.format.size
        total = self.register_tensor(dtype=self.format.sum_dtype, shape=[t.m, t.n], init=0)
        left = self.register_tensor(dtype=dtype, shape=[t.m, depth], init=0)
        right = self.register_tensor(dtype=dtype, shape=[depth, t.n], init=0)
        for of_b, of_a in self.steps(job, woven=True):
            for k in self.static_range(0, t.k, depth):
                upcoming = (
                    self.load_shared(of_a[:, k : k + depth]),
                    self.load_shared(of_b[:, k : k + depth].transpose()),
                )
                self.gemm(left, right, total)
                left, right = upcoming
        self.gemm(left, right, total)
        return total

    @staticmethod
    def tilings(problem: Problem, target: Target) -> Iterator[Tiling]:
        format, (_, _, _, k), forms = problem.format, problem.sizes, (problem.a.form, problem.b.form)
        if target.features & {"wgmma", "tcgen05"} or isinstance(format, Fp8Pairs | Packed):
            return
        transposed = any(form.contiguous != form.rank - 1 for form in forms)
        if not in_words(problem, target) or k <= 128 or (transposed and format.size == 1):
            return
        # A thread holds the address of each row that it copies, and narrow copies or chosen rows make those many.
        plain = all(form.row_alignment == 16 for form in forms) and problem.routing is None and not problem.gate
        for rows, columns, nbytes, warps, blocks in SHAPES:
            if plain or rows * columns < warps * 64 * 64:
                room = (target.shared_bytes + 1024) // blocks - RESERVED_BYTES
                nbytes //= 1 if LEAST_STAGES * nbytes * (rows + columns) <= room else 2
                stages = min(6 if rows <= 32 else 4, room // (nbytes * (rows + columns)))
                t = Tiling(rows, columns, nbytes // format.size, warps, stages, blocks_per_sm=blocks)
                yield t._replace(store="staged") if rows * columns * problem.out.dtype.itemsize <= room else t

    @staticmethod
    def schedules(t: Tiling) -> list[type[Tiles]]:
        return [Tiles, StreamK] if (t.m, t.n) in STREAMED else [Tiles]

    @staticmethod
    def work(t: Tiling, format: Format) -> Work:
        return Work(fragment_reads(t, format), fits=t.blocks_per_sm, resident=t.blocks_per_sm, narrow=t.m < 64)
