"""Loads and stores by a thread, and the warp's 8x8 matrix loads and stores."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from warploom.dtypes import uint32
from warploom.ir.core import Run
from warploom.ir.expr import TRUE, Element, Expr, as_expr, cast
from warploom.ir.memory import BarrierRef
from warploom.isa.machine import Address, Instruction, Machine, Out, Writer


def width_of(operand: Run | Element) -> int:
    """In bytes. Less than a word travels as an element, and anything more as a run."""
    return operand.dtype.nbytes if isinstance(operand, Element) else operand.words * operand.registers.word_bits // 8


def _shape(operand: Run | Element) -> tuple[str, str]:
    """The type suffix of a PTX access, and its data operand."""
    if isinstance(operand, Element):
        return f"u{operand.dtype.bits}", "$data"
    bits = f"b{operand.registers.word_bits}"
    return (bits, "$data") if operand.words == 1 else (f"v{operand.words}.{bits}", "{$data}")


def _short(address: Address) -> str:
    return address.space.replace("shared::", "")


def hip_type(operand: Run | Element) -> str:
    width = width_of(operand)
    return f"u{8 * width}" if width <= 4 else f"u32x{width // 4}"


def _hip_pointer(address: Address, operand: Run | Element) -> str:
    """A pointer type for the access, in the right address space."""
    return f"{'GLOBAL' if address.pointer else 'LDS'} {hip_type(operand)}*"


@dataclass(eq=False)
class Load(Instruction):
    """Gives zero where the mask is false."""

    target: Run | Element
    address: Address
    mask: Expr = TRUE

    def text(self, c: Writer) -> str:
        name = f"load_{_short(self.address)}_{width_of(self.target)}"
        if c.target.vendor == "amd":
            return self._hip(c, name)
        suffix, data = _shape(self.target)
        load = f"@p ld.{self.address.space}.{suffix} {data}, [$source];"
        if isinstance(self.target, Element):
            load = "mov.b32 $result, 0; " * (self.mask != TRUE) + load.replace("$data", "$result")
            return c.assign(self.target, c.ptx(name, load, when=self.mask, returns=uint32, source=self.address))
        if self.mask != TRUE:
            load = "".join(f"mov.b{self.target.registers.word_bits} %{k}, 0; " for k in range(self.target.words)) + load
        return c.ptx(name, load, when=self.mask, data=Out(self.target), source=self.address)

    def _hip(self, c: Writer, name: str) -> str:
        value = f"*({_hip_pointer(self.address, self.target)})({c(self.address)})"
        if self.mask != TRUE:
            value = f"{c(self.mask)} ? {value} : 0"
        return (
            c.assign(self.target, f"({value})")
            if isinstance(self.target, Element)
            else f"unpack({c(self.target)}, {value})"
        )

    def run(self, warp: Machine) -> None:
        offsets = warp.spread(self.address.offset, self.count)
        data = warp.load(warp.memory(self.address), offsets, width_of(self.target), warp.value(self.mask))
        warp.put(self.target, self.count, data)


@dataclass(eq=False)
class Store(Instruction):
    source: Run | Element
    address: Address
    mask: Expr = TRUE

    def text(self, c: Writer) -> str:
        if c.target.vendor == "amd":
            value = (
                c(self.source)
                if isinstance(self.source, Element)
                else f"pack<{width_of(self.source)}>({c(self.source)})"
            )
            guard = "" if self.mask == TRUE else f"if ({c(self.mask)}) "
            return f"{guard}*({_hip_pointer(self.address, self.source)})({c(self.address)}) = {value}"
        suffix, data = _shape(self.source)
        return c.ptx(
            f"store_{_short(self.address)}_{width_of(self.source)}",
            f"@p st.{self.address.space}.{suffix} [$target], {data};",
            when=self.mask,
            target=self.address,
            data=cast(self.source, uint32) if isinstance(self.source, Element) else self.source,
        )

    def run(self, warp: Machine) -> None:
        offsets = warp.spread(self.address.offset, self.count)
        warp.store(warp.memory(self.address), offsets, warp.get(self.source, self.count), warp.value(self.mask))


@dataclass(eq=False)
class Piecemeal(Instruction):
    """Loads or stores a vector an element at a time, but only in lanes where it is `cut`, which are usually none."""

    kind: type[Load | Store]
    elements: tuple[Run | Element, ...]
    address: Address
    masks: tuple[Expr, ...]
    cut: Expr

    def text(self, c: Writer) -> str:
        moves = (
            self.kind(element, replace(self.address, offset=self.address.offset + at * width_of(element)), mask)
            for at, (element, mask) in enumerate(zip(self.elements, self.masks, strict=True))
        )
        return f"if ({c(self.cut)}) {{ {'; '.join(move.text(c) for move in moves)}; }}"

    def run(self, warp: Machine) -> None:
        memory, cut = warp.memory(self.address), warp.spread(self.cut, self.count)
        offsets = warp.spread(self.address.offset, self.count)
        for at, (element, mask) in enumerate(zip(self.elements, self.masks, strict=True)):
            held, width, taking = warp.get(element, self.count), width_of(element), cut & warp.value(mask)
            if self.kind is Store:
                warp.store(memory, offsets + at * width, held, taking)
            else:
                loaded = warp.load(memory, offsets + at * width, width, taking)
                warp.put(element, self.count, np.where(taking[..., None], loaded, held))


@dataclass(eq=False)
class StoreAsync(Instruction):
    """Stores to another block's shared memory, and counts the bytes on a barrier of that block."""

    source: Run
    address: Address
    mask: Expr
    barrier: BarrierRef

    def text(self, c: Writer) -> str:
        suffix, data = _shape(self.source)
        return c.ptx(
            f"send_{width_of(self.source)}",
            f"@p st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.{suffix} [$target], {data}, [$barrier];",
            when=self.mask,
            target=self.address,
            data=self.source,
            barrier=Address.of(self.barrier),
        )

    def run(self, warp: Machine) -> None:
        offsets, barrier = warp.spread(self.address.offset, self.count), warp.barrier(self.barrier)
        mask = warp.spread(self.mask, self.count) & warp.active[:, None]
        warp.store(
            warp.memory(self.address), offsets, warp.get(self.source, self.count), mask, barrier.stamp(engine=False)
        )
        barrier.deliver(warp, int(mask.sum()) * width_of(self.source))


@dataclass(eq=False)
class MatrixMove(Instruction):
    """Moves 1, 2 or 4 matrices of 8x8 16-bit values. Lane `8 j + r` addresses row `r` of matrix `j`.

    Word `j` of lane `4 r + c` is columns `2 c` and `2 c + 1` of that row, or the same of the transposed matrix.
    """

    data: Run
    address: Address
    transpose: bool

    @property
    def form(self) -> str:
        return f"x{self.data.words}" + ".trans" * self.transpose

    def rows(self, warp: Machine) -> tuple[np.ndarray, np.ndarray]:
        return warp.spread(self.address.offset, self.count), np.arange(32)[:, None] < 8 * self.data.words


class LoadMatrix(MatrixMove):
    def text(self, c: Writer) -> str:
        load = f"ldmatrix.sync.aligned.m8n8.{self.form}.shared.b16 {{$data}}, [$source];"
        return c.ptx(f"ldmatrix_{self.form}", load, data=Out(self.data), source=self.address)

    def run(self, warp: Machine) -> None:
        offsets, used = self.rows(warp)
        rows = warp.load(warp.shared(), offsets, 16, used).view(np.uint16)
        matrices = rows.reshape(4, 8, self.count, 8)[: self.data.words]
        matrices = matrices.swapaxes(1, 3) if self.transpose else matrices
        words = matrices.reshape(-1, 8, self.count, 4, 2).transpose(1, 3, 2, 0, 4)
        warp.put(self.data, self.count, np.ascontiguousarray(words).reshape(32, self.count, -1).view(np.uint8))


class StoreMatrix(MatrixMove):
    def text(self, c: Writer) -> str:
        store = f"stmatrix.sync.aligned.m8n8.{self.form}.shared.b16 [$target], {{$data}};"
        return c.ptx(f"stmatrix_{self.form}", store, target=self.address, data=self.data)

    def run(self, warp: Machine) -> None:
        offsets, used = self.rows(warp)
        words = warp.get(self.data, self.count).view(np.uint16).reshape(8, 4, self.count, -1, 2)
        matrices = words.transpose(3, 0, 2, 1, 4).reshape(-1, 8, self.count, 8)
        rows = np.zeros((4, 8, self.count, 8), np.uint16)
        rows[: self.data.words] = matrices.swapaxes(1, 3) if self.transpose else matrices
        warp.store(warp.shared(), offsets, rows.reshape(32, self.count, 8).view(np.uint8), used)


@dataclass(eq=False)
class ShuffleXor(Instruction):
    """Each lane takes a word from the lane whose number differs from its own by the bits of `lanes`."""

    target: Element
    source: Element
    lanes: int

    def text(self, c: Writer) -> str:
        if c.target.vendor == "amd":
            return c.assign(self.target, f"__builtin_amdgcn_ds_bpermute((lane ^ {self.lanes}) * 4, {c(self.source)})")
        shuffle = "shfl.sync.bfly.b32 $result, $value, $lanes, 31, -1;"
        return c.assign(
            self.target, c.ptx("shuffle_xor", shuffle, returns=uint32, value=self.source, lanes=as_expr(self.lanes))
        )

    def run(self, warp: Machine) -> None:
        warp.put(self.target, self.count, warp.get(self.source, self.count)[np.arange(warp.lanes) ^ self.lanes])
