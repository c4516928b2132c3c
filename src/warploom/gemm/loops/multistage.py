"""Any target and any strides: all warps load and all multiply.

The pipelined loop makes it TMA, cp.async or, on AMD and for unaligned operands, loads staged in registers.
"""

from __future__ import annotations

from collections.abc import Iterator

from warploom.dtypes import float32
from warploom.gemm.costs import Rates, Work
from warploom.gemm.formats.base import Format
from warploom.gemm.loops.base import MainLoop
from warploom.gemm.outlet import Outlet
from warploom.gemm.problem import Problem, Tiling, suits_tma
from warploom.lang.products import Accumulator
from warploom.lang.values import cdiv
from warploom.pipeline import Tiles, pipelined
from warploom.pipeline.epilogue import RUN
from warploom.quant.fp8 import BLOCK
from warploom.targets import Target

# As (M, N, K, threads). Unaligned operands pass through registers an element at a time, so their tiles are small.
SMALL = (16, 32, 128, 128), (32, 32, 64, 64), (32, 32, 128, 128), (64, 32, 64, 128)
LARGE = (64, 64, 64, 128), (64, 128, 64, 128), (128, 128, 64, 256)
CDNA = (256, 128, 64, 512), (256, 256, 32, 512)  # two waves on each SIMD, so one loads while the other multiplies
UNALIGNED = (16, 32, 64, 128), (32, 32, 32, 128), (64, 64, 32, 256)
# As (M, N, warps, stages). N divides a block, so that a tile has one scale of `b` for each step.
SCALED = (16, 64, 4, 6), (32, 64, 4, 6), (64, 64, 4, 4), (64, 128, 4, 3), (128, 128, 8, 3)
SCALED_CDNA = ((256, 128, 8, 3),)
SCALED_UNALIGNED = (16, 64, 8, 2), (64, 64, 8, 2)  # a byte on its way takes a whole register


class Multistage(MainLoop):
    rates = Rates(load=0.004, store=0.064)  # nominal: the bytes that the busiest multiprocessor moves

    def run(self) -> None:
        t, a, b, job = self.tiling, self.a, self.b, self.schedule.first()
        whole_strips = t.n % 64 == 0 or b.values.contiguous_axis != len(b.values.shape) - 2
        suits_tcgen05 = t.m % 64 == 0 and t.warps % 4 == 0 and whole_strips and self.format.sum_dtype is float32
        self.attrs.tensor_memory = suits_tcgen05
        loads, total = self.format.loads(t, a, b, job), self.format.zeros(t)
        for step, tiles in enumerate(pipelined(job.end, *loads, stages=t.stages, dependent=True, tma=by_tma(t))):
            self.format.multiply(tiles, total, a, b, job._replace(first=step))
        outlet = Outlet(t, self.out, self.epilogue, (t.m, t.n))
        self.put(outlet, total.read().to(float32) if isinstance(total, Accumulator) else total, job, 0, 0)
        outlet.close()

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
        for rows, columns, depth, threads in SMALL + LARGE + CDNA * amd if aligned else UNALIGNED:
            t = Tiling(rows, columns, depth, threads // target.warp_size, store="direct" if amd else "staged")
            if aligned and not amd:
                if k <= 128 and t.m > 64:
                    continue  # writing is most of the work, and many small blocks keep more of it in flight
                t = t._replace(k=min(t.k, 32 if k <= 32 else 64 if k <= 64 else t.k))
                if 32 < n <= 56 < t.n and t.m == 16 * t.warps:
                    bulk = target.has("tma") and suits_tma(problem.out) and len(problem.out.shape) <= 5
                    t = t._replace(n=cdiv(n, 8) * 8, store="bulk" if bulk else t.store)
            least = 1 if by_tma(t) and target.has("tma") else 2
            yield t._replace(stages=min(4 if t.m <= 32 else 3, max(least, cdiv(k, t.k))))

    @staticmethod
    def schedules(t: Tiling) -> list[type[Tiles]]:
        return [Tiles]

    @staticmethod
    def gates(t: Tiling, format: Format) -> bool:
        """A warp needs whole pairs of runs."""
        return t.n % (4 * RUN) == 0 and t.m * t.n >= t.warps * (2 * RUN) ** 2

    @staticmethod
    def work(t: Tiling, format: Format) -> Work:
        return Work(format.stage_bytes(t) / 1024)


def by_tma(t: Tiling) -> bool:
    """Smaller tiles arrive sooner by cp.async."""
    return min(t.m, t.n, t.k) >= 64
