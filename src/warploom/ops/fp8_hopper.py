"""Chooses a tiling for the Hopper FP8 kernel by a cost model, and launches it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from warploom.kernels.fp8_hopper import SCALE_STAGES, HopperFp8Gemm, Tiling
from warploom.kernels.fp8_operands import BLOCK, Fp8Operands
from warploom.lang.values import cdiv

SHARED_BYTES = 227 << 10

_kernel = cache(HopperFp8Gemm)


def _filled(t: Tiling, operands: Fp8Operands, room: int = SHARED_BYTES) -> Tiling:
    """The tiling with its output staging chosen, and as many stages as then fit."""
    size = operands.out_dtype.nbytes
    piece = t.piece or max(p for p in range(8, 128 // size + 1, 8) if t.tile_y % p == 0)
    staging = 64 * t.consumers * (4 * (t.tile_y + 8 * t.split_k * t.push) if t.split_k > 1 else t.buffers * piece * size)
    scales = SCALE_STAGES * t.span * 4 * (t.tile_m + 8 + t.tile_n // t.run + 8)
    stages = (room - staging - scales - 1024) // (t.blocks * BLOCK * (t.tile_x + t.tile_y))
    return replace(t, stages=t.stages or min(12, stages), piece=piece)


def _jobs(t: Tiling, m: int, n: int) -> int:
    x, y = (n, m) if t.swap else (m, n)
    return cdiv(x, t.tile_x * t.cluster_x) * cdiv(y, t.tile_y * t.cluster_y)


def launch(t, operands, m, n, arguments, sms, prefetch, early, per_sm=1, band=None):
    jobs = _jobs(t, m, n)
    clusters = jobs if t.split_k > 1 else cdiv(jobs, cdiv(jobs, max(1, per_sm * sms // t.cluster)))
    tile_x, tile_y = t.tile_x * t.cluster_x, t.tile_y * t.cluster_y
    band = band or (1 if t.swap else max(1, round(math.sqrt(clusters * tile_y / tile_x))))
    _kernel(t, operands)(clusters, band, cdiv(prefetch, t.blocks), early, *arguments)
