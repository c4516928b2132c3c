"""tcgen05: one thread starts a product, whose sum lives in tensor memory, as its first operand may.

Tensor memory has 128 lanes of 512 32-bit columns, and an address is `lane << 16 | column`. Handing it from one thread
to another takes a fence on each side of their barrier. Every instruction here carries its own, so none is ever missing.

Two neighbouring blocks can work as a pair. Each then holds half the rows of `a` and of the sum, and half the columns of
`b`, at the same addresses, and one thread of either starts the product of both.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from warploom import dtypes as t
from warploom.dtypes import DataType
from warploom.errors import SimulationError
from warploom.ir.core import Run
from warploom.ir.expr import Expr, as_expr, cast
from warploom.ir.memory import BarrierRef
from warploom.isa import block_scales
from warploom.isa.descriptors import Descriptor
from warploom.isa.machine import Address, Blocked, Instruction, Machine, Out, Stamp, Writer
from warploom.isa.mma import ACCUMULATOR_16X8, sum_type
from warploom.isa.tma import blocks_of, receivers
from warploom.layout.register import RegisterLayout, local, spatial

LANES, COLUMNS, MAX_N = 128, 512, 256
VERSION = 1 << 46  # the one bit in which a matrix descriptor differs from wgmma's
KINDS = {"f16": (t.float16, t.bfloat16), "f8f6f4": (t.float8_e4m3fn, t.float8_e5m2), "i8": (t.int8,)}
KIND_OF = {dtype: kind for kind, dtypes in KINDS.items() for dtype in dtypes}
FORMAT_OF = {t.float16: 0, t.bfloat16: 1, t.float8_e4m3fn: 0, t.float8_e5m2: 1, t.int8: 1, block_scales.E2M1_PAIRS: 1}
OPERAND_COLUMNS = 8  # of one product's `a` in tensor memory: a row's 32 bytes of K, packed low bits first
# The shapes of a load or store, and how a warp holds the lanes and columns of each.
FORMS = {"32x32b": spatial(32, 1), "16x256b": ACCUMULATOR_16X8, "16x128b": local(2, 1).spatial(8, 4)}

AFTER_SYNC, BEFORE_SYNC = "tcgen05.fence::after_thread_sync;", "tcgen05.fence::before_thread_sync;"


def allocation_size(columns: int) -> int:
    return max(32, 1 << (columns - 1).bit_length())


def accumulator_lanes(m: int) -> np.ndarray:
    """The lane of each row of a product's sum. Each warp's quarter of the lanes gets a quarter of the rows."""
    row = np.arange(m)
    return row // (m // 4) * 32 + row % (m // 4)


@cache
def fragment(form: str, repeats: int) -> RegisterLayout:
    """How a warp holds what one load or store moves."""
    return local(1, repeats) * FORMS[form]


class Shape(NamedTuple):
    """What the 32-bit instruction descriptor says, of a product that is summed in 32 bits."""

    a: DataType
    b: DataType
    m: int
    n: int
    a_k_major: bool
    b_k_major: bool
    scales: DataType | None = None
    a_byte: int = 0  # of a cell of scales, at which this product's begin
    b_byte: int = 0

    @property
    def kind(self) -> str:
        return KIND_OF[self.b] if self.scales is None else block_scales.SCALINGS[self.b, self.scales].kind

    def encode(self) -> int:
        types = FORMAT_OF[self.a] << 7 | FORMAT_OF[self.b] << 10
        majors = (not self.a_k_major) << 15 | (not self.b_k_major) << 16
        common = types | majors | self.n >> 3 << 17 | self.m >> 4 << 24
        if self.scales is None:
            return common | (2 if self.a is t.int8 else 1) << 4
        return common | self.b_byte << 4 | (self.scales is block_scales.E8M0) << 23 | self.a_byte << 29

    @staticmethod
    def decode(kind: str, bits: int) -> Shape:
        dtypes = KINDS.get(kind) or [dtype for (dtype, _), way in block_scales.SCALINGS.items() if way.kind == kind]
        a, b = ({FORMAT_OF[dtype]: dtype for dtype in dtypes}[bits >> shift & 7] for shift in (7, 10))
        shape = Shape(a, b, (bits >> 24 & 31) << 4, (bits >> 17 & 63) << 3, not bits >> 15 & 1, not bits >> 16 & 1)
        if kind in KINDS:
            return shape
        scales = block_scales.E8M0 if bits >> 23 & 1 else t.float8_e4m3fn
        return shape._replace(scales=scales, a_byte=bits >> 29 & 3, b_byte=bits >> 4 & 3)


@dataclass(eq=False)
class Spanning(Instruction):
    """Acts on one block, or on a pair. All those of a kernel must agree."""

    cta_group: int = field(default=1, kw_only=True)

    def opcode(self, name: str) -> str:
        return f"tcgen05.{name}.cta_group::{self.cta_group}"

    def together(self, warp: Machine, purpose: str) -> Iterator[Blocked]:
        """A warp of each block takes part."""
        return warp.tensor_memory().meet(warp, list(map(warp.tensor_memory, blocks_of(warp, self.cta_group))), purpose)


@dataclass(eq=False)
class Alloc(Spanning):
    """A warp waits for free columns, and writes their address to shared memory."""

    slot: Address
    columns: int
    name: str

    def text(self, c: Writer) -> str:
        alloc = f"{self.opcode('alloc')}.sync.aligned.shared::cta.b32 [$slot], {self.columns}; {BEFORE_SYNC}"
        return c.ptx(f"tcgen05_alloc_{self.columns}", alloc, slot=self.slot)

    def run(self, warp: Machine) -> Iterator[Blocked]:
        address = yield from warp.tensor_memory().allocate(warp, self.columns, self.name)
        yield from self.together(warp, f"allocate {self.columns} columns")
        word = np.full((warp.lanes, 1, 1), address, np.uint32).view(np.uint8)
        warp.store(warp.shared(), warp.spread(self.slot.offset, 1), word, np.arange(warp.lanes)[:, None] == 0)


@dataclass(eq=False)
class Dealloc(Spanning):
    address: Expr
    columns: int

    def text(self, c: Writer) -> str:
        dealloc = f"{AFTER_SYNC} {self.opcode('dealloc')}.sync.aligned.b32 $address, {self.columns};"
        return c.ptx(f"tcgen05_dealloc_{self.columns}", dealloc, address=self.address)

    def run(self, warp: Machine) -> Iterator[Blocked]:
        address = warp.uniform(self.address)
        for rank in blocks_of(warp, self.cta_group):
            warp.tensor_memory(rank).check_free(warp, address, self.columns)
        yield from self.together(warp, f"free {self.columns} columns at {address}")
        warp.tensor_memory().free(warp, address, self.columns)


class Relinquish(Spanning):
    """Promises that the block allocates no more, so that another block on the multiprocessor may."""

    def text(self, c: Writer) -> str:
        return c.ptx("tcgen05_relinquish", f"{self.opcode('relinquish_alloc_permit')}.sync.aligned;")

    def run(self, warp: Machine) -> Iterator[Blocked]:
        warp.tensor_memory().relinquish()
        return self.together(warp, "relinquish its permit")


@dataclass(eq=False)
class Copy(Spanning):
    """From shared memory, in each block of a pair: 32 bytes of each of 128 rows, or a chunk of scales."""

    source: Descriptor
    address: Expr
    scales: bool
    first: bool  # of a series, which one fence covers
    operation = "a tcgen05 copy"

    def text(self, c: Writer) -> str:
        copy = f"{self.opcode('cp')}.{'32x128b.warpx4' if self.scales else '128x256b'} [$address], $source;"
        name, fence = "tcgen05_copy" + "_first" * self.first, f"{AFTER_SYNC} " * self.first
        return c.ptx(name, fence + copy, address=self.address, source=self.source)

    def run(self, warp: Machine) -> None:
        stamp, pieces = warp.tensor_memory().product_stamp(warp), self.source.pieces(warp, LANES, 1)
        pieces = pieces[: block_scales.LINES, :1] if self.scales else pieces
        for rank in blocks_of(warp, self.cta_group):
            lines = warp.load(warp.shared(rank), pieces.ravel(), 16, by=stamp).reshape(len(pieces), -1)
            cells = np.tile(lines.view(np.uint32), (LANES // len(lines), 1))
            warp.tensor_memory(rank).copy(warp, warp.uniform(self.address), cells, self.scales, stamp)


@dataclass(eq=False)
class Mma(Spanning):
    kind: str
    shape: int  # the instruction descriptor
    a: Descriptor | Expr  # or its address in tensor memory
    b: Descriptor
    total: Expr
    accumulate: Expr
    first: bool  # of a series, which one fence covers
    scales: tuple[Expr, ...] = ()  # the addresses of those of `a` and `b`. Each block of a pair has all of `b`'s
    operation = "a tcgen05 product"

    def text(self, c: Writer) -> str:
        a = "$a" if isinstance(self.a, Descriptor) else "[$a]"
        scales: dict[str, Any] = dict(zip(("a_scales", "b_scales"), self.scales))
        places = "".join(f"[${name}], " for name in scales)
        return c.ptx(
            "tcgen05_mma" + "_first" * self.first,
            f".reg .pred keep; setp.ne.b32 keep, $accumulate, 0; {f'{AFTER_SYNC} ' * self.first}"
            f"{self.opcode('mma')}.kind::{self.kind} [$sum], {a}, $b, $shape, {places}keep;",
            sum=self.total,
            a=self.a,
            b=self.b,
            shape=as_expr(self.shape, t.uint32),
            accumulate=self.accumulate,
            **scales,
        )

    def run(self, warp: Machine) -> None:
        shape, ranks = Shape.decode(self.kind, self.shape), blocks_of(warp, self.cta_group)
        rows, columns = shape.m // len(ranks), shape.n // len(ranks)  # that each block brings
        legal = (rows == 128 or (rows, len(ranks)) == (64, 1)) and 8 <= shape.n <= MAX_N and columns % 8 == 0
        legal &= shape.b is not t.int8 or columns % 16 == 0 or (shape.n <= 32 and len(ranks) == 1)
        legal &= shape.b_k_major or columns * shape.b.bits % 128 == 0
        legal &= bool(self.a.rest & VERSION) if isinstance(self.a, Descriptor) else shape.a_k_major
        if not (legal and self.b.rest & VERSION):
            raise warp.fault(SimulationError, f"tcgen05 has no product with these descriptors: {shape}")
        stamp, lanes = warp.tensor_memory().product_stamp(warp), accumulator_lanes(rows)
        right = replace(self.b, k_major=shape.b_k_major)
        b = np.concatenate([right.read(warp, shape.b, columns, stamp, rank) for rank in ranks])
        address, accumulate = warp.uniform(self.total), bool(warp.uniform(self.accumulate))
        for rank in ranks:
            memory = warp.tensor_memory(rank)
            if isinstance(self.a, Descriptor):
                a = replace(self.a, k_major=shape.a_k_major).read(warp, shape.a, rows, stamp, rank)
            else:
                cells = memory.operand(warp, warp.uniform(self.a), lanes, OPERAND_COLUMNS, stamp)
                a = cells.view(shape.a.numpy).astype(sum_type(shape.a).numpy)
            product = self._scaled_product(warp, rank, shape, a, b, stamp) if self.scales else a @ b.T
            memory.add_product(warp, address, lanes, product, accumulate, stamp)

    def _scaled_product(self, warp: Machine, rank: int, shape: Shape, a: Any, b: Any, by: Stamp) -> np.ndarray:
        assert shape.scales is not None
        blocks, lines = 32 // block_scales.SCALINGS[shape.b, shape.scales].block_bytes, np.arange(block_scales.LINES)
        operands = []
        for operand, address, first in zip((a, b), self.scales, (shape.a_byte, shape.b_byte), strict=True):
            count = -(-len(operand) // len(lines))
            cells = warp.tensor_memory(rank).operand(warp, warp.uniform(address), lines, count, by)
            scales = cells.T.reshape(-1, 1).view(np.uint8)[: len(operand), first : first + blocks]
            operands.append(block_scales.scaled(operand, shape.b, scales, shape.scales))
        return (operands[0] @ operands[1].T).astype(np.float32)


@dataclass(eq=False)
class Commit(Spanning):
    """Arrives once, here or in each block of `multicast`, when the thread's products and copies are complete."""

    barrier: BarrierRef
    multicast: Expr | None = None

    def text(self, c: Writer) -> str:
        commit, barrier = f"{self.opcode('commit')}.mbarrier::arrive::one.shared::cluster", Address.of(self.barrier)
        if self.multicast is None:
            return c.ptx("tcgen05_commit", f"{commit}.b64 [$barrier];", barrier=barrier)
        commit += ".multicast::cluster.b64 [$barrier], $blocks;"
        return c.ptx("tcgen05_commit_multicast", commit, barrier=barrier, blocks=cast(self.multicast, t.uint16))

    def run(self, warp: Machine) -> None:
        finished = warp.tensor_memory().commit(warp)
        for rank in receivers(warp, self.multicast):
            warp.barrier(self.barrier, rank).arrive(warp, 1, also=finished)


@dataclass(eq=False)
class Transfer(Instruction):
    """A warp moves part of its own quarter of the lanes."""

    values: Run
    address: Expr
    form: str

    @property
    def repeats(self) -> int:
        return self.values.words // FORMS[self.form].num_registers

    @property
    def suffix(self) -> str:
        return f"sync.aligned.{self.form}.x{self.repeats}.b32"

    @property
    def layout(self) -> RegisterLayout:
        return fragment(self.form, self.repeats)


class Load(Transfer):
    """Includes its wait: threads that drop what they load would otherwise not be ordered before an overwrite."""

    def text(self, c: Writer) -> str:
        load = f"tcgen05.ld.{self.suffix} {{$values}}, [$address]; tcgen05.wait::ld.sync.aligned;"
        return c.ptx(
            "tcgen05_load", f"{AFTER_SYNC} {load} {BEFORE_SYNC}", values=Out(self.values), address=self.address
        )

    def run(self, warp: Machine) -> None:
        cells = warp.tensor_memory().load(warp, warp.uniform(self.address), self.layout.shape)
        warp.put(self.values, 1, np.ascontiguousarray(cells[*self.layout.table])[:, None].view(np.uint8))


class Store(Transfer):
    operation = "a tcgen05 store"

    def text(self, c: Writer) -> str:
        store = f"{AFTER_SYNC} tcgen05.st.{self.suffix} [$address], {{$values}};"
        return c.ptx("tcgen05_store", store, values=self.values, address=self.address)

    def run(self, warp: Machine) -> None:
        cells = np.empty(self.layout.shape, np.uint32)
        cells[*self.layout.table] = warp.get(self.values, 1).view(np.uint32)[:, 0]
        warp.tensor_memory().store(warp, warp.uniform(self.address), cells)


class WaitStore(Instruction):
    def text(self, c: Writer) -> str:
        return c.ptx("tcgen05_wait_store", f"tcgen05.wait::st.sync.aligned; {BEFORE_SYNC}")

    def run(self, warp: Machine) -> None:
        warp.tensor_memory().wait_stores(warp)
