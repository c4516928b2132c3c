"""How long a kernel takes whose blocks each stream operands through a ring of stages into one tile of sums."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

T = TypeVar("T")

FEW_ROWS, ROW_STEP = 32, 8  # beyond a few, M counts in steps, so that `warm_up` can find every choice
UNIT = 64 * 64 * 16  # multiply-adds


class Work(NamedTuple):
    """What a tiling asks of one block. A "step" is one stage's worth of K."""

    tile_m: int
    tile_n: int
    depth: int
    stages: int
    multiplies: float  # a step's work for the tensor cores, in `UNIT`s
    arithmetic: float  # and for the other units, in 1024s of values decoded or scaled
    reads: float  # KiB that it reads from shared memory
    warps: int  # that share all this
    peers: int = 1  # blocks along M, which share `b`
    splits: int = 1
    fits: int = 1  # blocks on a multiprocessor
    resident: int = 1  # of those, how many come from one launch
    hidden_store: bool = False  # a tile leaves during the next one's steps
    narrow: bool = False  # it uses mma.sync, with K sliced over warps


class Rates(NamedTuple):
    """Microseconds for each unit of work. `benchmarks/tilings.py --fit` fits them to a card."""

    launch: float
    alone: float  # more, if the next kernel cannot start beside this one
    crowding: float  # if it can, and few multiprocessors are free, some get two of its blocks: the share that this adds
    cluster: float
    step: float
    multiply: float
    narrow_multiply: float
    arithmetic: float  # when other warps fill the gaps
    serial_multiply: float  # these two, for a warpgroup by itself
    serial_arithmetic: float
    read: float
    load: float  # a KiB, into one multiprocessor
    missing: float  # more, when it is out of range
    l2: float  # a megabyte, for the whole chip
    memory: float
    reread: float  # the share that `b` costs again when several clusters want it at once
    latency: float  # of a load
    tile: float
    store: float  # 64 x 64 results, while the tensor cores idle
    last_store: float
    reduce: float
    reduce_area: float
    sharpness: float  # of the maximum over limits, which overlap imperfectly


def clusters_at_once(cluster: Any, sms: int) -> Any:
    """Clusters of more than two strand some multiprocessors, which come in groups of 16 or 18."""
    return np.maximum(1, np.where(cluster <= 2, sms, sms * 10 // 11) // cluster)


class Menu(Generic[T]):
    """The tilings of one kind of product. `sizes` are the bytes in an element of `a`, `b` and the result."""

    def __init__(self, works: Mapping[T, Work], sizes: tuple[float, float, float], rates: Rates) -> None:
        self.tilings, self.sizes, self.rates = list(works), sizes, rates
        self.columns = Work(*np.array(list(works.values()), dtype=float).T)

    def ranked(self, batches: int, m: int, n: int, k: int, sms: int) -> list[T]:
        """Those that can do the product, with the fastest first."""
        times = self.microseconds(batches, m, n, k, sms, self.rates)
        return [self.tilings[at] for at in times.argsort() if times[at] < np.inf]

    def microseconds(self, batches: int, m: int, n: int, k: int, sms: int, r: Rates) -> Any:
        w: Any = self.columns
        m = m if m <= FEW_ROWS else m + -m % ROW_STEP
        a_size, b_size, out_size = self.sizes

        def slowest(*limits: Any) -> Any:
            return sum(limit**r.sharpness for limit in limits) ** (1 / r.sharpness)

        rows, columns = np.ceil(m / (w.tile_m * w.peers)), np.ceil(n / w.tile_n)
        jobs, cluster = batches * rows * columns, w.peers * w.splits
        turns = np.ceil(jobs / clusters_at_once(cluster, sms))  # tiles on the busiest multiprocessor
        waves = np.ceil(turns / w.resident)
        steps, area = np.ceil(np.ceil(k / w.depth) / w.splits), w.tile_m * w.tile_n / 4096

        # The block with the most rows out of range sets the pace, but only for as many turns as such blocks last.
        a_row, b_row = w.depth * a_size / 1024, w.depth * b_size / 1024
        missing_a = np.minimum(rows * w.tile_m * w.peers - m, w.tile_m) * a_row / np.minimum(rows, turns)
        missing_b = (columns * w.tile_n - n) * b_row / w.peers / np.minimum(columns, turns)
        multiply = w.multiplies * np.where(w.narrow, r.narrow_multiply, r.multiply)
        throughput = slowest(
            multiply + r.arithmetic * w.arithmetic,
            r.read * w.reads,
            r.load * (w.tile_m * a_row + w.tile_n * b_row) + r.missing * (missing_a + missing_b),
        )
        serial = (r.serial_multiply * multiply + r.serial_arithmetic * w.arithmetic) * 4 / w.warps + r.step
        finish = np.where(w.splits > 1, r.reduce + r.reduce_area * area, r.tile + r.store * area * (1 - w.hidden_store))
        between = (waves - 1) * finish
        fetched = jobs * cluster * steps * (w.tile_m * a_row + w.tile_n * b_row / w.peers) / 1024
        streaming = slowest(
            turns * steps * throughput + between,
            waves * steps * slowest(serial, r.latency / (w.stages - 1)) + between,
            r.l2 * fetched,
            r.memory * batches * (k * (m * a_size + n * b_size * (1 + r.reread * (rows > 1))) + out_size * m * n) / 1e6,
        )
        alone = w.fits == np.minimum(turns, w.resident)
        crowded = ~alone & (jobs * cluster > 0.85 * sms * waves)
        streaming *= 1 + r.crowding * crowded
        fixed = r.launch + r.alone * alone + r.cluster * (cluster > 1) + r.last_store * area + finish
        return np.where(np.ceil(k / w.depth) < w.splits, np.inf, fixed + streaming)
