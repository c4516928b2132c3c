"""4-bit and 8-bit integer weights with a scale and a zero point for each group along K."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from warploom.errors import ArgumentError
from warploom.lang.values import cdiv
from warploom.quant.base import FLOATS, QuantizedWeight, check_part
from warploom.quant.packing import TILE_K, TILE_N, TILE_WORDS, pack_tiles, pad_to_multiples, unpack_tiles

WHOLE_ROW = -1  # the group size that means all of K
STEPS = (128, 64, 32)  # how often along K the kernels can change scale


def is_group_size(value: object) -> bool:
    return isinstance(value, int) and (value == WHOLE_ROW or (value > 0 and value % min(STEPS) == 0))


def group_count(k: int, group_size: int) -> int:
    return 1 if group_size == WHOLE_ROW else cdiv(k, group_size)


def group_of(positions: Tensor, group_size: int) -> Tensor:
    return torch.zeros_like(positions) if group_size == WHOLE_ROW else positions // group_size


@dataclass(frozen=True, eq=False, repr=False)
class IntegerWeight(QuantizedWeight):
    """A weight [N, K] in the form that the kernels read. `quantize` and `load_weight` make one.

    Np is N rounded up to 16. Kp is K, sorted by group and padded to whole steps, rounded up to 128.
    """

    words: Tensor  # int32 [Kp/128, Np/16 * bits/4, 256], ordered as `packing` describes
    scales: Tensor  # [Kp/step, Np, 2]: the scale, which is 0 for padding, and the zero point
    columns: Tensor | None  # int32 [Kp]: the column of x for each packed k, -1 for padding; None if they are in order
    shape: tuple[int, int]
    step: int
    group_size: int
    reads_as: torch.dtype | None = field(default=None, kw_only=True)

    bits: ClassVar[int]
    row_axes, row_unit = {"words": 1, "scales": 1, "columns": None}, TILE_N
    settings, factors = ("step", "group_size"), None

    def __post_init__(self) -> None:
        (n, k), step, words, columns = self.shape, self.step, self.words, self.columns
        if step not in STEPS or not (self.group_size == WHOLE_ROW or self.group_size % step == 0 < self.group_size):
            raise ArgumentError(f"`step` must be one of {STEPS} and divide `group_size` {self.group_size}, not {step}")
        packed = max(k, columns.numel()) if isinstance(columns, Tensor) else k
        k_tiles, n_tiles = -(-packed // TILE_K), -(-n // TILE_N)
        check_part("words", words, (torch.int32,), (k_tiles, n_tiles * self.bits // 4, TILE_WORDS), words)
        check_part("scales", self.scales, FLOATS, (k_tiles * TILE_K // step, n_tiles * TILE_N, 2), words)
        if columns is not None:
            check_part("columns", columns, (torch.int32,), (k_tiles * TILE_K,), words)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The matrix [N, K], computed in fp32 and rounded once to `dtype`, by default that of the scales."""
        scales, zeros = self.scales.float().permute(2, 1, 0)[..., None]
        values = self._codes().unflatten(1, (-1, self.step)).float().sub_(zeros).mul_(scales)
        return values.flatten(1)[: self.shape[0], self._positions()].to(dtype or self.scales.dtype).contiguous()

    def unpack(self) -> Int4Codes:
        n, k = self.shape
        positions = self._positions()
        if isinstance(positions, slice):
            groups, count = None, group_count(k, self.group_size)
        else:
            groups = group_of(positions, self.group_size)
            count = int(groups.max()) + 1
        steps_per_group = max(1, self.group_size // self.step)
        scales, zeros = self.scales[::steps_per_group][:count, :n].permute(2, 1, 0)
        codes = self._codes()[:n, positions]
        return Int4Codes(codes, scales, zeros.to(torch.uint8), self.group_size, groups, self.bits)

    def section(self, rows: slice, columns: slice) -> Any:
        """The same values as `self.dequantize()[rows, columns]`. The cut may pass through groups."""
        whole = self.unpack()
        parts = whole.codes[rows, columns], whole.scales[rows], whole.zeros[rows]
        codes = Int4Codes(*parts, self.group_size, whole.column_groups()[columns], self.bits)
        return replace(codes.pack(), reads_as=self.reads_as)

    def _codes(self) -> Tensor:
        return unpack_tiles(self.words, self.bits)

    def _positions(self) -> Tensor | slice:
        """Where each column of the matrix lies along packed K."""
        k = self.shape[1]
        return slice(k) if self.columns is None else self.columns.argsort()[-k:]

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={self.shape}, group_size={self.group_size}, device='{self.device}')"


class Int4Weight(IntegerWeight):
    """Codes from 0 to 15, with a scale and a zero point for each group."""

    kind, encoding, bits = "int4", "int4", 4


class Int8Weight(IntegerWeight):
    """Codes from 0 to 255."""

    kind, encoding, bits = "int8", "int8", 8


@dataclass(frozen=True, eq=False)
class Int4Codes:
    """Integers at a byte each, where all formats meet: `(codes - zeros[:, groups]) * scales[:, groups]`."""

    codes: Tensor  # uint8 [N, K]
    scales: Tensor  # [N, G]
    zeros: Tensor  # uint8 [N, G]
    group_size: int
    groups: Tensor | None = None  # int64 [K]; None means k // group_size
    bits: int = 4

    def column_groups(self) -> Tensor:
        if self.groups is not None:
            return self.groups
        return group_of(torch.arange(self.codes.shape[1], device=self.codes.device), self.group_size)

    def pack(self) -> IntegerWeight:
        n, k = self.codes.shape
        device = self.codes.device
        groups = self.column_groups().cpu()  # the bookkeeping is many tiny operations, which a GPU would only slow down
        step, group_size, steps_per_group, columns = _arrange(groups, self.group_size)

        step_groups = torch.repeat_interleave(steps_per_group).to(device)
        pairs = torch.stack([self.scales.T, self.zeros.T.to(self.scales.dtype)], dim=-1)[step_groups]
        scales = pad_to_multiples(pairs.flatten(1), TILE_K // step, 2 * TILE_N).unflatten(1, (-1, 2)).contiguous()

        kind, codes = Int4Weight if self.bits == 4 else Int8Weight, self.codes
        if columns is not None:
            columns = columns.to(device)
            codes = codes.index_select(1, columns.clamp(min=0))
        return kind(pack_tiles(codes, self.bits), scales, columns, (n, k), step, group_size)


def _arrange(groups: Tensor, group_size: int) -> tuple[int, int, Tensor, Tensor | None]:
    """Lay K out so that no step straddles two groups: (step, group size, steps in each group, `columns`)."""
    in_order = torch.arange(len(groups), device=groups.device)
    sorted_groups, order = groups.sort(stable=True)
    sizes = groups.bincount()
    if torch.equal(sorted_groups, group_of(in_order, group_size)):
        step = next(step for step in STEPS if group_size == WHOLE_ROW or group_size % step == 0)
    else:  # uneven groups, as in a shard: from here on, each step counts as a group
        step = group_size = next((step for step in STEPS if not (sizes[:-1] % step).any()), min(STEPS))

    padding = -sizes % step
    steps_per_group = (sizes + padding) // step
    positions = in_order + (padding.cumsum(0) - padding)[sorted_groups]
    if torch.equal(order, in_order) and torch.equal(positions, in_order):
        return step, group_size, steps_per_group, None
    columns = torch.full((cdiv(int(positions[-1]) + 1, TILE_K) * TILE_K,), -1, dtype=torch.int32, device="cpu")
    columns[positions] = order.int()
    return step, group_size, steps_per_group, columns
