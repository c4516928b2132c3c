"""How long a kernel takes whose blocks each stream operands through a ring of stages into one tile of sums."""

from __future__ import annotations

import tomllib
from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from statistics import NormalDist
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from warploom.gemm.problem import Tiling
from warploom.pipeline.schedule import ROW_STEP, SHORT, clusters_at_once
from warploom.pipeline.stream_k import StreamK

UNIT = 64 * 64 * 16  # multiply-adds
MMA_WIDTH = 8  # of the narrowest product
# Of groups, as fitted to three models' experts on an H100.
WARP_GATHER, L2_GATHER = 0.018, 0.075  # microseconds for a KiB of chosen rows by one warp, and for a megabyte in L2
GROUP_REREAD = 0.08  # as `Rates.reread`
QUANTILES = [NormalDist().inv_cdf((at + 0.5) / 16) for at in range(16)]
FITTED = tomllib.loads(Path(__file__).with_name("rates.toml").read_text(encoding="utf-8"))


class Work(NamedTuple):
    """What a main loop asks of one block in a step, beyond what its tiling says."""

    reads: float  # KiB from shared memory
    arithmetic: float = 0  # in 1024s of values decoded or scaled
    fits: int = 1  # blocks on a multiprocessor
    resident: int = 1  # of those, how many come from one launch
    hidden_store: bool = False  # a tile leaves during the next one's steps
    speed: float = 1  # of its products, over that of the type which its rates are for
    narrow: bool = False  # it uses mma.sync, with K sliced over warps
    streamed: bool = False  # its schedule is `StreamK`
    overhang: float = np.inf  # rows past M, beyond which its last tile moves up
    quantizes: bool = False  # it does the quantiser's work too, for no more rows than one tile has
    searches: bool = False  # and first reads those rows whole, for their largest values


class Rates(NamedTuple):
    """Microseconds for each unit of work."""

    launch: float = 0
    alone: float = 0  # more, if the next kernel cannot start beside this one
    head_start: float = 0.01  # less, if there is room for all of the next kernel's blocks
    crowding: float = (
        0  # if it can, and few multiprocessors are free, some get two of its blocks: the share that this adds
    )
    cluster: float = 0
    relaunch: float = 0.001  # for each later wave of clusters that divide K, which start with empty rings
    step: float = 0
    multiply: float = 0
    narrow_multiply: float = 0
    arithmetic: float = 0  # when other warps fill the gaps
    serial_multiply: float = 0  # these two, for a warpgroup by itself
    serial_arithmetic: float = 0
    read: float = 0
    load: float = 0  # a KiB, into one multiprocessor
    missing: float = 0  # more, when it is out of range
    l2: float = 0  # a megabyte, for the whole chip
    neighbours: float = 1  # other blocks whose loads of `a` can merge with a block's
    sharers: float = 0.1  # and of `b`
    memory: float = 0
    sparse: float = 0.01  # the share that memory costs more, times that of the multiprocessors that are idle
    reread: float = 0  # the share that `b` costs again when several clusters want it at once
    latency: float = 0  # of a load
    held: float = 0.05  # more, as a share of the time of a step's products, before their stage is free for it
    tile: float = 0
    store: float = 0  # 64 x 64 results, while the tensor cores idle
    last_store: float = 0
    reduce: float = 0
    reduce_area: float = 0
    publish: float = 1.5  # of stream-K: to store a part and count it in
    gather: float = 0.2  # to fetch another's part
    gather_area: float = 0.2  # more, for each 64 x 64 sums that a block stores or fetches
    quantizer: float = 2.0  # as a launch of its own
    quantize: float = 0.04  # 1024 values, within a product
    search: float = 0.6  # for rows' largest values
    search_area: float = 0.045  # more, for each 1024 values
    sharpness: float = 1  # of the maximum over limits, which overlap imperfectly
    steepness: float = 1  # how many times sharper it is for those within a multiprocessor

    @staticmethod
    def fitted(name: str) -> Rates:
        return Rates(**FITTED[name])


class Model:
    """For several tilings of one product. `sizes` are the bytes in an element of `a`, `b` and the result."""

    def __init__(self, works: Sequence[tuple[Tiling, Work]], sizes: tuple[float, float, float], sms: int) -> None:
        rows = [t._asdict() | work._asdict() for t, work in works]
        self.columns = SimpleNamespace(**{name: np.array([row[name] for row in rows]) for name in rows[0]})
        self.sizes, self.sms = sizes, sms

    def microseconds(
        self, batches: Any, m: Any, n: int, k: int, r: Rates, spread: Any = None, gathers: bool = False
    ) -> Any:
        """Of each tiling, or infinity if it cannot do the product. `m` may be a column of values.

        If batches are groups, `m` is the mean of their rows and `spread` the standard deviation. It is 0 if unsorted.
        """
        w, sms, (a_size, b_size, out_size) = self.columns, self.sms, self.sizes

        def slowest(*limits: Any, sharpness: float = r.sharpness * r.steepness) -> Any:
            largest = np.maximum(reduce(np.maximum, limits), 1e-9)
            return largest * sum((limit / largest) ** sharpness for limit in limits) ** (1 / sharpness)

        rows, columns = np.ceil(m / (w.m * w.peers)), np.ceil(n / w.n)
        if spread is not None:
            rows = sum(np.ceil(np.maximum(1, m + z * spread) / w.m) for z in QUANTILES) / len(QUANTILES)
        jobs, cluster = batches * rows * columns, w.peers * w.splits
        room = np.maximum(1, clusters_at_once(cluster, sms))
        turns = np.ceil(jobs / room)  # tiles on the busiest multiprocessor
        waves = np.ceil(turns / w.resident)
        if spread is not None:
            # How many jobs sorted groups have is a matter of chance. Unsorted ones crowd where there is room first.
            mean = jobs / room
            turns = np.where(spread > 0, np.maximum(1, mean + 0.5), waves * w.resident)
            waves = np.where(spread > 0, np.maximum(1, mean / w.resident + 0.5), waves)
        steps, area = np.ceil(np.ceil(k / w.k) / w.splits), w.m * w.n / 4096

        # The block with the most rows out of range sets the pace, but only for as many turns as such blocks last.
        a_row, b_row = w.k * a_size / 1024, w.k * b_size / 1024
        overhang = rows * w.m * w.peers - m
        overhang = np.where(overhang > w.overhang, np.maximum(w.m - m, -m % ROW_STEP), np.minimum(overhang, w.m))
        missing_a = overhang * a_row / np.minimum(rows, turns)
        missing_a = missing_a if spread is None else 0  # a group's tile goes on into the next group
        missing_b = (columns * w.n - n) * b_row / w.peers / np.minimum(columns, turns)
        rate = np.where(w.narrow, r.narrow_multiply, r.multiply) / w.speed
        multiply = np.maximum(w.m, MMA_WIDTH) * w.n * w.k / UNIT * rate
        quantizing = w.quantizes * r.quantize * m * w.k / 1024
        throughput = slowest(
            multiply + r.arithmetic * w.arithmetic + quantizing,
            r.read * w.reads,
            r.load * (w.m * a_row + w.n * b_row) + r.missing * (missing_a + missing_b),
        )
        serial = (r.serial_multiply * multiply + r.serial_arithmetic * w.arithmetic) * 4 / w.warps + r.step + quantizing
        copying = gathers * WARP_GATHER * w.m * a_row / np.where((w.m > 32) & (w.blocks_per_sm == 1), 4, 1)
        finish = np.where(w.splits > 1, r.reduce + r.reduce_area * area, r.tile + r.store * area * (1 - w.hidden_store))
        between, blocks, meeting, straddles = (waves - 1) * finish, jobs * cluster / waves, 0, np.False_
        if w.streamed.any():
            usual: tuple[Any, ...] = turns, waves, between, blocks, meeting, straddles
            turns, waves, between, blocks, meeting, straddles = (
                np.where(w.streamed, *pair) for pair in zip(self._streamed(jobs, steps, finish, r), usual)
            )
        of_a, of_b = self._unshared(m, batches * rows, columns, blocks, straddles, r)
        fetched = jobs * cluster * steps * (w.m * a_row * of_a + w.n * b_row * of_b) / 1024
        chain = slowest(serial, copying, (r.latency + r.held * multiply) / np.maximum(1, w.stages - 1))
        reread = r.reread if spread is None else GROUP_REREAD
        moved = k * (m * a_size + n * b_size * (1 + reread * np.minimum(rows - 1, 1))) + out_size * m * n
        memory = r.memory * batches * moved / 1e6 * (1 + r.sparse * np.maximum(0, 1 - blocks / sms))
        busiest = slowest(turns * steps * throughput + between, waves * steps * chain + between)
        l2 = r.l2 * fetched + gathers * L2_GATHER * batches * m * columns * k * a_size / 1e6
        streaming = slowest(busiest, l2, memory, sharpness=r.sharpness)
        alone = w.fits == np.minimum(np.ceil(turns), w.resident)
        crowded = ~alone & (blocks > 0.85 * sms)
        streaming *= 1 + r.crowding * crowded
        fixed = r.launch + r.alone * alone + r.cluster * (cluster > 1) + r.last_store * area + finish
        fixed = fixed + r.relaunch * (w.splits > 1) * (w.fits == 1) * (waves - 1)
        if spread is None:  # a group's weights are not known until the kernel before has ended
            fixed = fixed - r.head_start * (2 * blocks <= room * cluster * w.fits)
        if w.quantizes.any():
            within = np.where(m > w.m, np.inf, w.searches * (r.search + r.search_area * m * k / 1024))
            fixed = fixed + np.where(w.quantizes, within, r.quantizer)
        return np.where(np.ceil(np.maximum(k, 1) / w.k) < w.splits, np.inf, fixed + streaming + meeting)

    def _unshared(self, m: Any, rows: Any, columns: Any, blocks: Any, straddles: Any, r: Rates) -> tuple[Any, Any]:
        """The shares of the loads of `a` and of `b` that reach L2. Blocks near each other that want one tile at one
        time share a load unasked: so for `a`, the fewer rows of tiles a wave has the better."""
        w = self.columns
        tiles = np.minimum(blocks, self.sms) / w.splits
        square = np.maximum(np.sqrt(tiles * w.n / w.m), tiles / columns)
        down = np.minimum(rows * w.peers, np.maximum(1, np.where(w.swap & (m <= SHORT), tiles, square)))
        of_a = 1 + ~straddles * r.neighbours / (down * w.splits)
        others = 1 - w.peers / np.maximum(down, w.peers)  # of the blocks that want a tile of `b`, outside the cluster
        of_b = w.peers + ~straddles * (w.splits == 1) * r.sharers * others / w.peers**2
        return 1 / of_a, 1 / of_b

    def _streamed(self, jobs: Any, steps: Any, finish: Any, r: Rates) -> tuple[Any, ...]:
        """Under stream-K: turns and waves, in tiles; the time between jobs; the blocks; the time to add parts; and
        whether blocks have parts of two tiles, and so differ in their places in K."""
        w, steps = self.columns, np.maximum(steps, 1)
        at_once = np.maximum(1, clusters_at_once(w.peers, self.sms))
        room = np.maximum(1, clusters_at_once(w.peers, self.sms * w.blocks_per_sm))
        whole, left = np.divmod(np.ceil(jobs), room)
        length, span = StreamK.lengths(left, steps, room, w.m * w.n, np.minimum, np.maximum)
        sharers, share = np.ceil(left * span / length), (left > 0) * length / steps
        straddles = (left > 0) & (span % length > 0)
        parts, area = np.ceil(span / length) + straddles / 2, w.m * w.n / 4096
        meeting = r.publish + r.gather * (parts - 1) + r.gather_area * area * (parts + straddles)
        return (
            whole * w.blocks_per_sm + np.ceil(sharers / at_once) * share,
            whole + share,
            (whole + (left > 0) - 1) * finish,
            np.where(whole > 0, room, sharers) * w.peers,
            meeting * (left > 0) * (length < steps) + r.publish / 16,  # a plain schedule wins a tie
            straddles,
        )
