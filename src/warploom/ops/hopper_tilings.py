"""The tilings of the Hopper kernel that are worth having, and a model of how long each takes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from warploom.kernels.dense_common import Operands
from warploom.kernels.persistent import Tiling

SHARED_BYTES = 226 << 10  # what barriers and alignment leave

# Widths of Y for one, two and three consumers, without and with the swap.
WIDTHS = {
    False: {1: (32, 64, 96, 128), 2: (64, 96, 112, 128, 160, 192, 224, 256)},
    True: {
        1: (8, 16, 24, 32, 48, 64, 80, 96, 112, 128),
        2: (16, 32, 48, 64, 80, 96, 112, *range(128, 257, 8)),
        3: (32, 64, 96, *range(128, 201, 8)),
    },
}


def _shapes() -> Iterator[Tiling]:
    for swap, by_consumers in WIDTHS.items():
        for consumers, widths in by_consumers.items():
            for width in widths:
                area = 64 * consumers * width
                depths = (128, 256) if area <= 64 * 16 else (128,) if area <= 128 * 64 else (64,)
                if 128 * 64 < area <= 128 * 128:
                    depths = (64, 128)
                clusters = [(1, 1, 1)] + [(2, 1, 1), (1, 2, 1)] * (width >= 64)
                if area <= 128 * 128 and consumers < 3:
                    clusters += [(1, 1, 2)] + [(1, 1, 4)] * (consumers == 1 and width in (8, 16, 32, 64))
                for depth, cluster in itertools.product(depths, clusters):
                    yield Tiling(consumers, width, depth, 0, swap, *cluster)


def _suits(t: Tiling, operands: Operands) -> bool:
    x_along_k, y_along_k = (operands.a_along_k, operands.b_along_k)[:: -1 if t.swap else 1]
    if (not y_along_k and t.tile_y % (64 * t.cluster_x)) or (not x_along_k and t.consumers % t.cluster_y):
        return False  # such an operand is loaded in strips of 64 rows
    if t.depth > 64 and t.tile_y // t.cluster_x % 8:
        return False  # a share of several strips must be whole swizzle patterns
    roomy = t.consumers < 3 or t.tile_y <= 128
    return roomy or (operands.out_aligned and not operands.activation and not operands.bias)


def _filled(t: Tiling, operands: Operands) -> Tiling:
    """The tiling with its output staging chosen, and as many stages as then fit."""
    size = operands.out_dtype.nbytes
    stage = 2 * t.depth * (t.tile_x + t.tile_y)
    room = SHARED_BYTES // 2 if stage <= 20 << 10 and t.tile_y <= 16 else SHARED_BYTES  # half lets the next kernel in

    def stages(piece: int) -> int:
        staging = t.tile_x * (4 * t.tile_y if t.split_k > 1 else t.buffers * piece * size)
        return min(12, (room - staging) // stage)

    # A piece of rows may be cut short at the end of the tile. One of columns is swizzled, and may not.
    pieces = [min(p, t.tile_y) for p in (128 // size, 64 // size, 32 // size) if t.swap or t.tile_y % p == 0][:2]
    piece = max(pieces, key=stages)
    # A tile held back takes half as many registers again, and an activation needs some too.
    plain = operands.bias is None and operands.activation is None
    defer = t.consumers == 2 and size == 2 and operands.out_aligned and t.split_k == 1 and (plain or t.tile_y <= 192)
    return replace(t, stages=stages(piece), piece=piece, defer=defer)


@cache
def tilings(operands: Operands) -> list[Tiling]:
    return [_filled(t, operands) for t in _shapes() if _suits(t, operands)]


class Rates(NamedTuple):
    """Microseconds for each unit of work on an H100, fitted by `benchmarks/tilings.py --fit`."""

    launch: float = 1.3
    cluster: float = 0.1
    step: float = 0.005
    multiply: float = 0.0195  # a consumer's 64 x 64 x 16
    read: float = 0.008  # 64 x 16 values from shared memory
    write: float = 0.002  # the same, into it
    load: float = 0.014  # the same, by one multiprocessor from L2
    missing: float = 0.05  # the same, when out of range
    l2: float = 0.13  # a megabyte
    memory: float = 0.32  # a megabyte
    latency: float = 0.6
    tile: float = 0.2
    store: float = 0.1  # 64 x 64 results while the tensor cores idle
    last_store: float = 0.1
    reduce: float = 0.5
    reduce_area: float = 0.2
    sharpness: float = 8.0  # of the maximum over limits, which overlap imperfectly


@cache
def _columns(operands: Operands) -> dict[str, Any]:
    fields = "consumers", "tile_x", "tile_y", "depth", "stages", "swap", "cluster_x", "cluster_y", "split_k", "defer"
    return {name: np.array([getattr(t, name) for t in tilings(operands)]) for name in fields}


def microseconds(operands: Operands, batches: int, m: int, n: int, k: int, sms: int, r: Rates = Rates()) -> Any:  # noqa: B008
    """The expected time of each of `tilings(operands)`."""
    consumers, tile_x, tile_y, depth, stages, swap, along_x, along_y, split, defer = _columns(operands).values()
    x, y, cluster = np.where(swap, n, m), np.where(swap, m, n), along_x * along_y * split
    rows, columns = np.ceil(x / (tile_x * along_x)), np.ceil(y / (tile_y * along_y))
    jobs = batches * rows * columns
    waves = np.ceil(jobs / clusters_at_once(cluster, sms))
    blocks = np.ceil(jobs / waves) * cluster
    steps, slices, area = np.ceil(np.ceil(k / depth) / split), depth / 16, consumers * tile_y / 64

    def slowest(*limits: Any) -> Any:
        return sum(limit**r.sharpness for limit in limits) ** (1 / r.sharpness)

    # The block with the most rows out of range sets the pace, but only for as many waves as such blocks last.
    missing = sum(
        np.minimum(tiles * tile * along - size, tile) / shared * np.maximum(1 / tiles, 1 / waves)
        for tiles, tile, along, size, shared in (
            (rows, tile_x, along_x, x, along_y),
            (columns, tile_y, along_y, y, along_x),
        )
    )
    loaded = tile_x / along_y + tile_y / along_x
    step = r.step + slowest(
        slices * r.multiply * area,
        slices * (r.read * (consumers + area) + r.write * (tile_x + tile_y) / 64),
        slices * (r.load * (tile_x + tile_y) + r.missing * missing) / 64,
        r.l2 * blocks * loaded * depth * 2e-6,
        r.latency / (stages - 1),
    )
    finish = np.where(split > 1, r.reduce + r.reduce_area * area, r.tile + r.store * area * ~defer)
    memory = r.memory * batches * (2 * k * (m + n) + operands.out_dtype.nbytes * m * n) * 1e-6
    fixed = r.launch + r.cluster * (cluster > 1) + r.last_store * area + finish
    total = fixed + slowest(memory, waves * (steps * step + finish) - finish)
    return np.where(np.ceil(k / depth) < split, np.inf, total)


def clusters_at_once(cluster: Any, sms: int) -> Any:
    """Clusters of four strand some multiprocessors, which come in groups of 16 or 18."""
    return np.maximum(1, np.where(cluster <= 2, sms, sms * 10 // 11) // cluster)
