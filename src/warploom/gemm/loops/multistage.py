"""Any target and any strides: all warps load and all multiply.

The pipelined loop makes it TMA, cp.async or, on AMD and for rows not aligned to 4 bytes, loads staged in registers.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from warploom.dtypes import float32
from warploom.gemm.costs import Rates, Work
from warploom.gemm.formats.base import Format, Stages
from warploom.gemm.formats.fp8 import Fp8Pairs
from warploom.gemm.loops.base import MainLoop
from warploom.gemm.outlet import Outlet
from warploom.gemm.problem import SLAB, Problem, Tiling, suits_tma
from warploom.lang.products import Accumulator
from warploom.lang.values import RegisterTensor, cdiv
from warploom.pipeline import Job, StreamK, Tiles, pipelined
from warploom.pipeline.epilogue import RUN
from warploom.pipeline.loop import NARROWEST_COPY
from warploom.quant.fp8 import BLOCK
from warploom.targets import Target

# As (M, N, K, threads). Unaligned operands pass through registers an element at a time, so their tiles are small.
SMALL = (16, 32, 128, 128), (16, 64, 128, 256), (32, 32, 64, 64), (32, 32, 128, 128), (64, 32, 64, 128)
LARGE = (64, 64, 64, 128), (64, 128, 64, 128), (128, 128, 64, 256)
CDNA = (256, 128, 64, 512), (256, 256, 32, 512)  # two waves on each SIMD, so one loads while the other multiplies
UNALIGNED = (16, 32, 64, 128), (32, 32, 32, 128), (64, 64, 32, 256)
# As (M, N, warps, stages). N divides a block, so that a tile has one scale of `b` for each step.
SCALED = (16, 64, 4, 6), (32, 64, 4, 6), (64, 64, 4, 4), (64, 128, 8, 3), (128, 128, 8, 3)
SCALED_CDNA = ((256, 128, 8, 3),)
SCALED_UNALIGNED = (16, 64, 8, 2), (64, 64, 8, 2)  # a byte on its way takes a whole register
STREAMED = (16, 64), (64, 64)
SHARED_BYTES = 227 << 10  # of a multiprocessor
MOST_WARPS = {2: 20, 1: 8}  # that its registers hold, by the size of an element


class Multistage(MainLoop):
    rates = Rates.fitted("multistage")

    def run(self) -> None:
        t, b = self.tiling, self.b
        whole_strips = t.n % 64 == 0 or b.values.contiguous_axis != len(b.values.shape) - 2
        suits_tcgen05 = t.m % 64 == 0 and t.warps % 4 == 0 and whole_strips and self.format.sum_dtype is float32
        self.attrs.tensor_memory = suits_tcgen05
        for job in self.schedule:
            for sums, y in self.schedule.summed(self.multiply(job).to(float32)):
                outlet = Outlet(t, self.out, self.epilogue, (t.m, t.n))
                self.put(outlet, sums, job, 0, y)
                outlet.close()

    def steps(self, job: Job, woven: bool) -> Iterator[Stages]:
        t, loads = self.tiling, self.format.loads(self.tiling, self.a, self.b, job)
        yield from pipelined(job.end - job.first, *loads, stages=t.stages, dependent=True, tma=by_tma(t), woven=woven)

    def multiply(self, job: Job) -> RegisterTensor:
        t, total = self.tiling, self.format.zeros(self.tiling)
        # Weaving pays on many steps of large tiles. It takes registers, which the two sums of FP8 need.
        woven = min(t.m, t.n) >= 64 and t.stages > 2 and self.format.size == 2
        for step, tiles in enumerate(self.steps(job, woven)):
            self.format.multiply(tiles, total, self.a, self.b, job._replace(first=job.first + step))
        return total.read() if isinstance(total, Accumulator) else total

    @staticmethod
    def tilings(problem: Problem, target: Target) -> Iterator[Tiling]:
        """Tiles are cut down to a small N or K, since in a batch of small matrices padding is most of the work."""
        (_, _, n, k), amd = problem.sizes, target.vendor == "amd"
        if problem.gate and amd:
            return  # its weights would be gathered, and buffer loads cannot do that
        aligned = all(suits_tma(view, False) and view.form.row_alignment == 16 for view in (problem.a, problem.b))
        if problem.format.size == 1:
            aligned = aligned and suits_tma(problem.a) and suits_tma(problem.b)
            for rows, columns, warps, stages in SCALED + SCALED_CDNA * amd if aligned else SCALED_UNALIGNED:
                yield Tiling(rows, columns, BLOCK, warps, stages)
            return
        copyable = aligned or in_words(problem, target)
        for rows, columns, depth, threads in SMALL + LARGE + CDNA * amd if copyable else UNALIGNED:
            t = Tiling(rows, columns, depth, threads // target.warp_size, store="direct" if amd else "staged")
            if copyable and not amd:
                if k <= 128 and t.m > 64:
                    continue  # writing is most of the work, and many small blocks keep more of it in flight
                t = t._replace(k=min(t.k, 32 if k <= 32 else 64 if k <= 64 else t.k))
                if 32 < n <= 56 < t.n and t.m == 16 * t.warps:
                    bulk = target.has("tma") and suits_tma(problem.out) and len(problem.out.shape) <= 5
                    t = t._replace(n=cdiv(n, 8) * 8, store="bulk" if bulk else t.store)
            least = 1 if aligned and by_tma(t) and target.has("tma") else 2
            yield t._replace(stages=min(4 if t.m + t.n <= 128 else 3, max(least, cdiv(k, t.k))))

    @staticmethod
    def schedules(t: Tiling) -> list[type[Tiles]]:
        return [Tiles, StreamK] if (t.m, t.n) in STREAMED else [Tiles]

    @staticmethod
    def gates(t: Tiling, format: Format) -> bool:
        """A warp needs whole pairs of runs, and beside two large sums has no registers for the weights' addresses."""
        crowded = isinstance(format, Fp8Pairs) and t.m > 64
        return t.n % (4 * RUN) == 0 and t.m * t.n >= t.warps * (2 * RUN) ** 2 and not crowded

    @staticmethod
    def work(t: Tiling, format: Format) -> Work:
        staged = max(t.stages * format.stage_bytes(t), 4 * t.m * t.n * (t.store != "direct"))
        blocks = max(1, min(SHARED_BYTES // staged, MOST_WARPS[format.size] // t.warps))
        return Work(fragment_reads(t, format), fits=blocks, resident=blocks, narrow=t.m < SLAB)


def fragment_reads(t: Tiling, format: Format) -> float:
    """KiB in a step, if each warp sums a square."""
    return 2 * math.sqrt(t.m * t.n * t.warps) * t.k * format.size / 1024


def in_words(problem: Problem, target: Target) -> bool:
    """Whether cp.async can copy both operands, if only 4 or 8 bytes at a time."""
    forms = problem.a.form, problem.b.form
    in_rows = all(form.contiguous in (form.rank - 2, form.rank - 1) and not form.empty for form in forms)
    return target.has("cp.async") and in_rows and all(form.row_alignment >= NARROWEST_COPY for form in forms)


def by_tma(t: Tiling) -> bool:
    """Smaller tiles arrive sooner by cp.async."""
    return min(t.m, t.n, t.k) >= 64
