"""Hopper, with both operands in shared memory: one warp loads by TMA, and one to three warpgroups multiply."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from warploom.dtypes import float32, int32
from warploom.gemm.costs import Rates, Work
from warploom.gemm.formats.base import Format
from warploom.gemm.formats.rowwise import Int8Pairs
from warploom.gemm.loops.base import MainLoop
from warploom.gemm.loops.feed import Feed
from warploom.gemm.outlet import Outlet
from warploom.gemm.problem import SLAB, Problem, Tiling, suits_tma
from warploom.lang.values import cdiv
from warploom.pipeline.epilogue import RUN
from warploom.targets import Target

SHARED_BYTES = 226 << 10  # what barriers and alignment leave
MOST_STAGES = 12

# Widths of Y, by the height of X and whether the operands swap, and then by a cluster's peers and splits. They are
# many because most layers fill the chip only once, and so take as long as one tile does.
WIDTHS: dict[tuple[int, bool], dict[tuple[int, int], Sequence[int]]] = {
    (64, False): {(1, 1): (80, 96), (2, 1): (48, 64, 80, 96)},
    (128, False): {(1, 1): (96, 128, 144, 192, 224, 256), (2, 1): (80, 256)},
    (192, False): {(2, 1): (80,)},
    (64, True): {
        (1, 1): (16, 32, *range(48, 113, 8), 128, 160),
        (2, 1): (144,),
        (1, 2): (16, 24, 32, 48, 64, 80, 96),
        (1, 3): (8, 48),
    },
    (128, True): {
        (1, 1): (32, 48, *range(64, 113, 8), 128, 136, *range(144, 225, 16), 256),
        (2, 1): (80, 88, 96, 128, 184, 200, 240),
        (1, 2): (32, 160, 192),
        (2, 2): (96, 128),
        (1, 3): (128,),
    },
    (192, True): {(1, 1): (80, 112), (2, 1): (80, 144, 160, 176, 200)},
    (256, True): {(1, 1): (136, 144, 152, 160)},
}
# As width, depth and splits: for a few rows, and for groups of one or two.
DEEP, LONE = [(8, 256, 2), (16, 256, 2)], [(8, 128, 1), (8, 256, 1)]


class Wgmma(MainLoop):
    rates = Rates.fitted("wgmma")
    overlaps = advances = True

    def other_warps(self) -> int:
        return self.producer_warps(is_wide(self.tiling))

    def run(self) -> None:
        t = self.tiling
        height = t.x // t.warpgroups
        feed = Feed(self, t.warps)
        ring, (y_tiles, x_tiles) = feed.ring, t.oriented(*feed.stages)
        spare = SHARED_BYTES - t.stages * self.format.stage_bytes(t) - staging_bytes(t, self.out.dtype.nbytes)
        over = feed.stages if inbox_bytes(t) > spare else ()
        for group in feed.warpgroups():
            outlet = Outlet(t, self.out, self.epilogue, t.oriented(SLAB, t.piece), t.warpgroups, group, cut=self.cuts)
            cursor = ring.cursor()
            for job in self.schedule:
                acc = self.accumulator([height, t.y], dtype=self.format.sum_dtype)
                previous: int32 = 0
                for step in range(job.first, job.end):
                    stage = ring.take(cursor)
                    rows = x_tiles[stage, group * height : (group + 1) * height]
                    self.gemm(rows, y_tiles[stage].transpose(), acc)
                    acc.wait(1)  # this step stays in flight while the next is issued
                    if step > job.first:
                        ring.release(previous)
                    previous = stage
                    self.advance(outlet, job, step, group * height)
                # With registers to spare, factors are loaded under the last products.
                corner, shape = t.oriented(group * height, 0), t.oriented(height, t.y)
                factors = self.factors_of(job, *corner, shape) if t.warpgroups == 2 and is_wide(t) else []
                acc.wait()
                ring.release(previous)
                total = math.prod([f.transpose() if t.swap else f for f in factors], start=acc.read().to(float32))
                for sums, y in self.schedule.summed(total, t.warpgroups, group, over):
                    self.put(outlet, sums, job, group * height, y, scaled=bool(factors))
            outlet.close()

    @staticmethod
    def tilings(problem: Problem, target: Target) -> Iterator[Tiling]:
        integers = isinstance(problem.format, Int8Pairs) and suits_tma(problem.b)
        if not (target.has("wgmma") and (integers or is_large(problem))):
            return
        a, b = problem.a.form, problem.b.form
        for t in _shapes(grouped=problem.routing is not None):
            share = t.n // t.peers
            if (a.contiguous != a.rank - 1 and t.m % 64) or (b.contiguous != b.rank - 1 and share % 64):
                continue  # such an operand is loaded in strips of 64 rows
            if integers and t.y > 24 and t.y % 16:
                continue  # no such instruction
            t = t._replace(k=t.k * 2 // problem.format.size)
            small = problem.format.stage_bytes(t) <= 20 << 10 and t.y <= 16  # half lets the next kernel in
            yield _completed(t, problem, SHARED_BYTES // (2 if small else 1))

    @staticmethod
    def gates(t: Tiling, format: Format) -> bool:
        return t.n // t.peers % (2 * RUN) == 0

    @staticmethod
    def work(t: Tiling, format: Format) -> Work:
        fits = 2 if t.stages * t.k * format.size * (t.m + t.n) <= SHARED_BYTES // 2 else 1
        reads = (t.x + t.y * t.x / SLAB) * t.k * format.size / 1024
        speed, hidden = 2 if isinstance(format, Int8Pairs) else 1, t.store == "deferred"
        return Work(reads, speed=speed, fits=fits, resident=fits if t.splits > 1 else 1, hidden_store=hidden)


def _shapes(grouped: bool) -> Iterator[Tiling]:
    for (height, swap), by_cluster in WIDTHS.items():
        each = 2 if height == 4 * SLAB else 1
        for (peers, splits), widths in by_cluster.items():
            for width in widths:
                t = slabs(height // SLAB // each, width, 128 if height * width <= SLAB * 128 else 64, swap, each)
                yield t._replace(peers=peers, splits=splits)
    for width, depth, splits in DEEP + LONE * grouped:
        yield slabs(1, width, depth, swap=True)._replace(splits=splits)


def _completed(t: Tiling, problem: Problem, room: int) -> Tiling:
    """With its stages and its way out. Parts of a divided K land over the stages only if those would be too few
    otherwise, since the cluster must then meet first."""
    if t.splits > 1:
        if t.warpgroups > 1 and t.y % (32 * t.splits) == 0 and suits_tma(problem.out) and problem.residual is None:
            t = t._replace(store="bulk", piece=32)
        room -= staging_bytes(t, problem.out.dtype.itemsize)
        beside, over = ((room - parts) // problem.format.stage_bytes(t) for parts in (inbox_bytes(t), 0))
        return t._replace(stages=min(MOST_STAGES, beside if beside >= 4 else over))
    # A tile held back takes half as many registers again, which a bias or an activation may need.
    out, most = problem.out.form, 128 * (128 if problem.has_long_epilogue else 192 if problem.bias else 256)
    defer = t.warpgroups == 2 and out.dtype.nbytes == 2 and out.row_alignment == 16 and t.m * t.n <= most
    t = filled(t, problem, room, wide=not defer)
    return t._replace(store="deferred") if defer and t.store == "bulk" else t


def slabs(warpgroups: int, y: int, k: int, swap: bool = False, each: int = 1) -> Tiling:
    x = SLAB * each * warpgroups
    return Tiling(y, x, k, 4 * warpgroups, swap=True) if swap else Tiling(x, y, k, 4 * warpgroups)


def is_large(problem: Problem) -> bool:
    """Whether it is 16-bit matrices that TMA can load, and not a batch of small ones."""
    batches, m, n, k = problem.sizes
    loadable = len(problem.out.shape) <= 3 and all(suits_tma(view, along_rows=False) for view in (problem.a, problem.b))
    return type(problem.format) is Format and loadable and (batches == 1 or (min(m, n) >= 128 and k > 128))


def inbox_bytes(t: Tiling) -> int:
    """For the other blocks' parts of this one's share of the sums."""
    return 4 * t.x * cdiv(t.y, 8 * t.splits) * 8 * (t.splits - 1)


def staging_bytes(t: Tiling, size: int) -> int:
    return 0 if t.store == "direct" else t.warpgroups * 2 * SLAB * t.piece * size


def is_wide(t: Tiling) -> bool:
    """Whether its sums need the producer's registers."""
    return t.warpgroups > 1 and t.x * t.y // t.warpgroups > SLAB * 64


def filled(t: Tiling, problem: Problem, room: int, wide: bool, enough: int = MOST_STAGES) -> Tiling:
    """The tiling with its way out chosen, and as many stages as then fit. Smaller pieces leave more slowly, so they
    are taken only for the sake of stages, and only until there are `enough` of those. A `wide` piece of two strips
    halves the fences that the tensor cores wait through, but is not worth a stage."""
    size, fold = problem.out.dtype.itemsize, 2 if problem.gate else 1

    def stages(piece: int) -> int:
        staging = 4 * t.y if t.splits > 1 else 2 * piece * size // fold
        return min(MOST_STAGES, (room - t.warpgroups * SLAB * staging) // problem.format.stage_bytes(t))

    # A piece of rows may be cut short at the end of the tile. One of columns is swizzled, and may not.
    lengths = [nbytes // size * (1 if t.swap else fold) for nbytes in (128, 64, 32, 16)]
    pieces = [min(p, t.y) for p in lengths if t.swap or (t.y % p == 0 and (p > RUN or not problem.gate))][:2] or [t.y]
    piece, double = max(pieces, key=lambda p: min(stages(p), enough)), 2 * lengths[0]
    if wide and t.y % double == 0 and stages(double) == stages(piece):
        piece = double
    t = t._replace(stages=stages(piece))
    return t._replace(store="bulk", piece=piece) if t.splits == 1 and suits_tma(problem.out) else t
