"""The copy engine (TMA): one thread moves a whole box between global and shared memory."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from warploom.dtypes import uint16
from warploom.errors import MemoryAccessError
from warploom.ir.expr import Expr, cast
from warploom.ir.kernel import MapParameter
from warploom.ir.launch import TensorMap
from warploom.ir.memory import BarrierRef
from warploom.isa.cp_async import cache_hint
from warploom.isa.machine import Address, Blocked, Instruction, Machine, Writer
from warploom.layout.shared import apply_swizzle

MAX_RANK, MAX_BOX = 5, 256
ALIGNMENT = 128  # of a box in shared memory
PIECE = 16  # the bytes in which the engine addresses global memory


def receivers(warp: Machine, multicast: Expr | None) -> list[int]:
    """The ranks of the blocks in a multicast mask or, without one, the warp's own."""
    blocks = 1 << warp.rank if multicast is None else warp.uniform(multicast)
    return [rank for rank in range(16) if blocks >> rank & 1]


def blocks_of(warp: Machine, cta_group: int) -> range:
    """The ranks of the warp's own block, or of its pair."""
    first = warp.rank - warp.rank % cta_group
    return range(first, first + cta_group)


@dataclass(eq=False)
class BoxInstruction(Instruction):
    map: MapParameter
    position: tuple[Expr, ...]  # innermost first

    def spelling(self) -> tuple[str, dict[str, Any]]:
        """The box as an operand in PTX, and the operands that it names."""
        named = {f"at{axis}": value for axis, value in enumerate(self.position)}
        return f"[$map, {{{', '.join('$' + name for name in named)}}}]", {"map": self.map, **named}

    def elements(self, warp: Machine, box: TensorMap, width: int) -> tuple[np.ndarray, np.ndarray]:
        """The global offsets of the box's pieces of `width` bytes, in row-major order, and which start inside."""
        position = [warp.uniform(at) for at in self.position]
        if position[0] * box.element_bytes % PIECE:
            raise warp.fault(
                MemoryAccessError, f"a TMA box must start on 16 bytes, but this one starts at column {position[0]}"
            )
        offsets, inside = np.array(box.offset), np.array(True)
        for axis in reversed(range(len(position))):
            at = position[axis] + np.arange(0, box.box[axis], 1 if axis else width // box.element_bytes)
            offsets = np.add.outer(offsets, at * (box.element_bytes, *box.strides)[axis])
            inside = np.logical_and.outer(inside, (at >= 0) & (at < box.shape[axis]))
        return offsets.ravel(), inside.ravel()


@dataclass(eq=False)
class BoxCopy(BoxInstruction):
    shared: Expr

    def pieces(self, warp: Machine, box: TensorMap) -> np.ndarray:
        """The shared addresses of the box's 16-byte pieces."""
        start = warp.uniform(self.shared)
        if start % ALIGNMENT:
            raise warp.fault(MemoryAccessError, f"TMA needs a shared tile that starts on 128 bytes, not at {start}")
        return apply_swizzle(start + np.arange(0, math.prod(box.box) * box.element_bytes, 16), box.swizzle)


@dataclass(eq=False)
class TmaLoad(BoxCopy):
    """Zero-fills outside the tensor. With `multicast` it writes and signals the same places in each block named.

    With a `cta_group` of 2 the barrier may be in the pair's other block, and says which side of each pair is signalled.
    """

    barrier: BarrierRef
    multicast: Expr | None
    evict: str | None
    cta_group: int = 1
    operation = "a TMA load"

    def text(self, c: Writer) -> str:
        box, operands = self.spelling()
        policy, modifier, extra = cache_hint(self.evict)
        modifier = ".cta_group::2" * (self.cta_group == 2) + modifier
        if self.multicast is not None:
            modifier, extra = f".multicast::cluster{modifier}", f", $blocks{extra}"
            operands["blocks"] = cast(self.multicast, uint16)
        # Without multicast in hardware, ptxas makes the cluster's form a function call. The block's needs CUDA 12.8.
        space = "cluster" if c.target.has("multicast") or self.multicast is not None else "cta"
        form = f"{len(self.position)}d.shared::{space}.global.mbarrier::complete_tx::bytes{modifier}"
        return c.ptx(
            "tma_load" if self.multicast is None else "tma_multicast",
            f"{policy}cp.async.bulk.tensor.{form} [$target], {box}, [$barrier]{extra};",
            target=Address(self.shared),
            **operands,
            barrier=Address.of(self.barrier),
        )

    def run(self, warp: Machine) -> None:
        box, tensor = warp.tensor_map(self.map)
        width = math.gcd(PIECE, box.shape[0] * box.element_bytes)
        (offsets, inside), pieces = self.elements(warp, box, width), self.pieces(warp, box)
        ranks = receivers(warp, self.multicast)
        owner = warp.rank if self.barrier.rank is None else warp.uniform(self.barrier.rank)
        if owner not in blocks_of(warp, self.cta_group):
            raise warp.fault(MemoryAccessError, f"a TMA load signals only within its own pair, not at rank {owner}")
        same_place, side = replace(self.barrier, rank=None), owner % self.cta_group
        barriers = [warp.barrier(same_place, rank - rank % self.cta_group + side) for rank in ranks]
        for rank, barrier in zip(ranks, barriers, strict=True):
            data = warp.load(tensor, offsets, width, inside, barrier.stamp())
            warp.store(warp.shared(rank), pieces, data.reshape(-1, 16), by=barrier.stamp())
            barrier.deliver(warp, data.size)


@dataclass(eq=False)
class TmaStore(BoxCopy):
    """Drops what lies outside the tensor, but only in whole pieces: it fills out a row's last 16 bytes."""

    operation = "a TMA store"

    def text(self, c: Writer) -> str:
        box, operands = self.spelling()
        store = f"cp.async.bulk.tensor.{len(self.position)}d.global.shared::cta.bulk_group {box}, [$source];"
        return c.ptx("tma_store", store, **operands, source=Address(self.shared))

    def run(self, warp: Machine) -> None:
        box, tensor = warp.tensor_map(self.map)
        if min(warp.uniform(at) for at in self.position) < 0:
            raise warp.fault(MemoryAccessError, "a TMA store cannot start at a negative offset, as a load can")
        offsets, inside = self.elements(warp, box, PIECE)
        data = warp.load(warp.shared(), self.pieces(warp, box), 16, by=warp.batches("TMA read").stamp())
        warp.store(tensor, offsets, data, inside, warp.batches("TMA write").stamp())


class TmaPrefetch(BoxInstruction):
    """Warms L2, which is coherent, so it races with nothing."""

    def text(self, c: Writer) -> str:
        box, operands = self.spelling()
        return c.ptx(
            "tma_prefetch", f"cp.async.bulk.prefetch.tensor.{len(self.position)}d.L2.global {box};", **operands
        )


@dataclass(eq=False)
class PrefetchMap(Instruction):
    map: MapParameter

    def text(self, c: Writer) -> str:
        return c.ptx("prefetch_map", "prefetch.tensormap [$map];", map=self.map)


class TmaCommit(Instruction):
    def text(self, c: Writer) -> str:
        return c.ptx("tma_commit", "cp.async.bulk.commit_group;")

    def run(self, warp: Machine) -> None:
        warp.batches("TMA read").commit()
        warp.batches("TMA write").commit()


@dataclass(eq=False)
class TmaWait(Instruction):
    pending: int
    read: bool  # only until the stores have read their sources

    def text(self, c: Writer) -> str:
        form = ".read" * self.read
        return c.ptx(f"tma_wait{form}_{self.pending}", f"cp.async.bulk.wait_group{form} {self.pending};")

    def run(self, warp: Machine) -> Iterator[Blocked]:
        yield from warp.batches("TMA read").wait(self.pending)
        if not self.read:
            yield from warp.batches("TMA write").wait(self.pending)
