"""Chooses an instruction and a division among warps for each product, and lowers it.

A plan derives the operands' layouts and the loop that issues the instructions from the same few numbers, so the two
cannot disagree.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from warploom.compiler import transfers
from warploom.compiler.context import Held, Lowering
from warploom.compiler.transfers import convert
from warploom.dtypes import float16
from warploom.errors import CompileError
from warploom.ir import operators
from warploom.ir.core import If
from warploom.ir.expr import FALSE, TRUE, Expr, apply, const, index
from warploom.ir.memory import SharedMemory, Window
from warploom.ir.tiles import Gemm, Tile
from warploom.isa import descriptors, wgmma
from warploom.isa.descriptors import Descriptor
from warploom.isa.mfma import amd_atom, deep_atom
from warploom.isa.mma import PTX_TYPES, Atom, Mma, nvidia_atom, operand_a
from warploom.layout.register import Digit, RegisterLayout, local, replicated, spatial
from warploom.targets import Target


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


@dataclass(frozen=True)
class Plan:
    op: Gemm

    @property
    def sizes(self) -> tuple[int, int, int]:
        return (*self.op.target.shape[-2:], self.op.a.shape[-1])  # type: ignore[return-value]

    def demands(self) -> list[tuple[Tile, RegisterLayout]]:
        """The layouts in which it wants its register operands."""
        raise NotImplementedError

    def lower(self, b: Lowering) -> None:
        raise NotImplementedError


# ---- Each warp by itself: mma.sync and MFMA


def _packed(layout: RegisterLayout, axis: int, pack: int) -> RegisterLayout:
    """The operands of `pack` instructions, with K renumbered so that each lane's run of neighbours is that much longer.

    Any order of K gives the same product, provided that both operands use it.
    """
    run = layout.registers[0].size if layout.registers else 1

    def stretched(digits: Sequence[Digit]) -> tuple[Digit, ...]:
        return tuple(d._replace(stride=d.stride * pack) if d.axis == axis and d.stride >= run else d for d in digits)

    shape = tuple(size * pack if along == axis else size for along, size in enumerate(layout.shape))
    return RegisterLayout(shape, stretched(layout.threads), (*stretched(layout.registers), Digit(axis, pack, run)))


@dataclass(frozen=True)
class WarpPlan(Plan):
    atom: Atom
    swapped: bool  # the instruction computes the transpose, which leaves each lane with neighbours along a row
    pack: int
    warps: RegisterLayout  # over the batch, M and N
    interleaved: tuple[int, int] = (1, 1)  # along M and N, how many of a warp's instructions take turns

    @property
    def fragments(self) -> tuple[RegisterLayout, RegisterLayout, RegisterLayout]:
        a, b, c = self.atom.a, self.atom.b, self.atom.c
        if self.swapped:
            a, b, c = (layout.permute([1, 0]) for layout in (b, a, c))
        return _packed(a, 1, self.pack), _packed(b, 0, self.pack), c

    @property
    def repeats(self) -> RegisterLayout:
        """A warp's instructions for one step of K."""
        covered = (self.warps * self.fragments[2]).shape
        return local(*(size // part for size, part in zip(self.op.target.shape, covered, strict=True)))

    @property
    def steps(self) -> int:
        return self.sizes[2] // self.fragments[0].shape[1]

    def operand(self, side: int, steps: int) -> RegisterLayout:
        """The layout of `a` (side 0) or `b` (side 1) for that many steps of K."""

        def without_other(layout: RegisterLayout) -> RegisterLayout:
            *batch, m, n = layout.shape
            return layout.collapse([*batch, 1, n] if side else [*batch, m, 1])

        along_k = local(steps, 1) if side else local(1, steps)
        layout = without_other(self.warps) * along_k * without_other(self.repeats) * self.fragments[side]
        return self._woven(layout, side)

    def _woven(self, layout: RegisterLayout, side: int) -> RegisterLayout:
        return layout.interleave(len(layout.shape) - 2 + side, self.fragments[2].shape[side], self.interleaved[side])

    @property
    def total(self) -> RegisterLayout:
        return self._woven(self._woven(self.warps * self.repeats * self.fragments[2], 0), 1)

    def demands(self) -> list[tuple[Tile, RegisterLayout]]:
        operands = [(tile, self.operand(side, self.steps)) for side, tile in enumerate((self.op.a, self.op.b))]
        return [(self.op.target, self.total), *((tile, layout) for tile, layout in operands if isinstance(tile, Tile))]

    def lower(self, b: Lowering) -> None:
        op, atom, target = self.op, self.atom, b.held(self.op.target)
        total = convert(b, target, self.total)
        if op.accumulate != TRUE:
            fresh = If(apply(operators.NOT, op.accumulate), [])
            with b.into(b.block if op.accumulate == FALSE else fresh.then):
                b.fill(total.registers, const(0, op.target.dtype))
            b.emit(fresh)

        def ready(held: Held, side: int, steps: int) -> Held:
            return transfers.recast(b, convert(b, held, self.operand(side, steps)), atom.dtype)

        operands = (op.a, op.b)
        whole = {side: ready(b.held(x), side, self.steps) for side, x in enumerate(operands) if isinstance(x, Tile)}
        *batch, rows, columns = self.repeats.shape
        count = self.repeats.num_registers
        i = index(count)
        numbers = (i // columns, i // (rows * columns) * columns + i % columns)
        for step in range(self.steps):
            sources: list[tuple[Held, Expr]] = []
            for side, operand in enumerate(operands):
                if isinstance(operand, Tile):
                    sources.append((whole[side], numbers[side] + step * math.prod(batch) * (rows, columns)[side]))
                    continue
                layout = self.operand(side, 1)
                corner = [0] * len(layout.shape)
                corner[-1 - side] = step * layout.shape[-1 - side]
                loaded = transfers.load(b, operand.part(corner, layout.shape), layout)
                loaded.registers.name = f"{'ab'[side]}_fragment"
                sources.append((ready(loaded, side, 1), numbers[side]))
            for part in range(self.pack):
                runs = [
                    held.run(number * self.pack + part, fragment.num_registers // self.pack)
                    for (held, number), fragment in zip(sources, self.fragments, strict=False)
                ]
                first, second = runs[::-1] if self.swapped else runs
                b.emit(Mma(atom, first, second, total.run(i, atom.c.num_registers), count=count))
        convert(b, total, target.layout, target)


def _warp_plan(op: Gemm, target: Target) -> WarpPlan:
    dtype, find = op.a.dtype, amd_atom if target.vendor == "amd" else nvidia_atom
    widened = dtype.is_float and dtype.bits == 8 and find(target, dtype) is None  # exactly, to float16
    atom = find(target, float16 if widened else dtype)
    if atom is None:
        raise CompileError(f"there is no product of {dtype}: convert to a 16-bit or 8-bit float, int8 or float32")
    if not op.group.is_whole(target.warp_size):
        raise CompileError(f"a product needs whole warps, not {op.group}")
    *batch, m, n = op.target.shape
    k, (atom_m, atom_k), atom_n = op.a.shape[-1], atom.a.shape, atom.b.shape[1]
    for name, size, unit in ("K", k, atom_k), ("M", m, atom_m), ("N", n, atom_n):
        if size % unit:
            raise CompileError(
                f"{name} is {size}, but for {dtype} on {target} it must be a multiple of {unit}: use a larger tile"
            )

    # Longer runs of K mean wider loads: up to a word for ldmatrix, and 16 bytes elsewhere. A 16-bit tile keeps
    # the instruction's own order, which is that of a sum, so that one product can feed the next.
    run_bytes = (atom.a.registers[0].size if atom.a.registers else 1) * dtype.nbytes
    repacked = dtype.bits == 8 or not any(isinstance(operand, Tile) for operand in (op.a, op.b))
    pack = math.gcd(k // atom_k, (4 if target.has("ldmatrix") else 16) // run_bytes) if repacked else 1
    if (deep := deep_atom(target, dtype, op.chained and not repacked)) and k % deep.a.shape[1] == 0:
        atom, pack = deep, 1

    warps = op.group.size // target.warp_size
    over_batch = [math.gcd(warps, size) for size in batch]
    warps //= math.prod(over_batch)

    def merit(grid: tuple[int, int]) -> tuple[int, int]:
        rows, columns = grid
        return rows * columns, {"row": rows, "column": columns, "square": -(m // rows + n // columns)}[op.policy]

    grids = itertools.product(divisors(m // atom_m), divisors(n // atom_n))
    rows, columns = max((grid for grid in grids if warps % math.prod(grid) == 0), key=merit)
    spread = replicated(warps // (rows * columns)) * spatial(*over_batch, rows, columns)
    if target.vendor == "nvidia":
        return WarpPlan(op, atom, False, pack, spread)

    def turns(operand: Tile | Window, side: int, repeats: int) -> int:
        """LDS cannot transpose, so if K is not contiguous, one wide load serves several instructions instead."""
        across = isinstance(operand, Window) and operand.contiguous_axis == len(batch) + side
        return math.gcd(repeats, 16 // dtype.nbytes) if across else 1

    interleaved = turns(op.a, 0, m // atom_m // rows), turns(op.b, 1, n // atom_n // columns)
    return WarpPlan(op, atom, True, pack, spread, interleaved)


# ---- Four warps together: wgmma


def describable(operand: Window, rows: int, transposable_bits: Sequence[int] = (16,)) -> bool:
    """Whether descriptors can address an [M or N, K] operand in pieces of that many rows."""
    assert isinstance(operand.memory, SharedMemory)
    layout, last = operand.memory.layout, len(operand.origin) - 1
    if not layout.swizzle or operand.rank is not None or sorted(operand.axes) != [last - 1, last]:
        return False
    line, column = (start.multiple for start in operand.origin[-2:])
    if operand.axes[1] == last:
        return line % 8 == 0 and column * layout.element_bytes % 32 == 0
    return operand.dtype.bits in transposable_bits and line % 8 == 0 and math.gcd(column, rows) % layout.strip == 0


def describe(operand: Window, row: Expr | int, k: int) -> Descriptor:
    assert isinstance(operand.memory, SharedMemory)
    layout, k_major = operand.memory.layout, operand.axes[1] > operand.axes[0]
    start = operand.memory.base + layout.unswizzled(operand.locate([row, k]))
    rest = descriptors.encode(0, 16 if k_major else layout.strip_bytes, 8 * layout.swizzle, layout.swizzle)
    return Descriptor(start // 16, rest, k_major)


@dataclass(frozen=True)
class WarpgroupPlan(Plan):
    groups: RegisterLayout  # warpgroups over M and N
    width: int  # N of one instruction

    @property
    def repeats(self) -> tuple[int, int, int]:
        (m, n, k), (rows, columns) = self.sizes, self.groups.shape
        return m // (64 * rows), n // (self.width * columns), k * self.op.a.dtype.nbytes // 32

    @property
    def total(self) -> RegisterLayout:
        return self.groups.local(*self.repeats[:2]).spatial(4, 1) * wgmma.warp_accumulator(self.width)

    @property
    def left(self) -> RegisterLayout:
        slabs, _, steps = self.repeats
        groups = self.groups.collapse([self.groups.shape[0], 1])
        return groups.column_local(slabs, steps).spatial(4, 1) * operand_a(self.op.a.dtype)

    def demands(self) -> list[tuple[Tile, RegisterLayout]]:
        return [(self.op.target, self.total), *([(self.op.a, self.left)] if isinstance(self.op.a, Tile) else [])]

    def lower(self, b: Lowering) -> None:
        op, target = self.op, b.held(self.op.target)
        assert isinstance(op.b, Window)
        if op.mode != "complete" and target.layout != self.total:
            raise CompileError(
                "registers in flight cannot change layout: give all products into this sum the same shapes and kinds "
                "of operand"
            )
        total = convert(b, target, self.total)
        left = convert(b, b.held(op.a), self.left) if isinstance(op.a, Tile) else None
        copied = left is not None and isinstance(op.a, Tile) and left != b.held(op.a)
        if left and copied:
            b.emit(wgmma.Pin(left.registers))
        if total != target:
            b.emit(wgmma.Pin(total.registers))
        if op.mode != "raw" or copied:
            b.emit(wgmma.WgmmaFence(added="before a product"))

        (slabs, parts, steps), depth = self.repeats, 32 // op.a.dtype.nbytes
        group_row, group_column = self.groups.thread_position(b.group.thread // wgmma.WARPGROUP)
        for step, slab, part in itertools.product(range(steps), range(slabs), range(parts)):
            if isinstance(op.a, Window):
                first = describe(op.a, (group_row * slabs + slab) * 64, step * depth)
            second = describe(op.b.permute([1, 0]), (group_column * parts + part) * self.width, step * depth)
            a = left.run(step * slabs + slab, depth // 2) if left else first
            sums = total.run(slab * parts + part, self.width // 2)
            b.emit(wgmma.Wgmma(op.a.dtype, self.width, a, second, sums, TRUE if step else op.accumulate))

        if op.mode != "raw":
            b.emit(wgmma.WgmmaCommit())
        if op.mode == "complete":
            b.emit(wgmma.WgmmaWait(0))
            b.emit(wgmma.Pin(total.registers))
            convert(b, total, target.layout, target)


def _warpgroup_plan(op: Gemm, target: Target) -> WarpgroupPlan | None:
    dtype = op.a.dtype
    if not (target.has("wgmma") and op.group.is_whole(wgmma.WARPGROUP) and isinstance(op.b, Window)):
        return None
    if len(op.target.shape) > 2 or dtype not in PTX_TYPES or dtype.bits > 16 or op.a.shape[1] * dtype.nbytes % 32:
        return None
    (m, n), count = op.target.shape, op.group.size // wgmma.WARPGROUP
    # Warpgroups go along M if they can, since each reads all of its b but only 64 rows of a.
    for rows in divisors(count)[:: 1 if op.policy == "column" else -1]:
        if m % (64 * rows) or n % (count // rows) or (isinstance(op.a, Window) and not describable(op.a, 64)):
            continue
        for width in reversed(divisors(n // (count // rows))):
            legal = width <= 256 and width % (8 if dtype.is_float or width <= 24 else 16) == 0
            if legal and describable(op.b.permute([1, 0]), width):
                return WarpgroupPlan(op, spatial(rows, count // rows), width)
    return None


def plan_product(op: Gemm, target: Target) -> Plan:
    try:
        plan = _warpgroup_plan(op, target)
        if plan is None and op.mode == "raw":
            raise CompileError(
                "wgmma needs whole warpgroups, 64 rows for each, N in steps of 8, K in steps of 32 bytes, and `b` in "
                "swizzled shared memory; `self.gemm` takes other operands too"
            )
        return plan or _warp_plan(op, target)
    except CompileError as error:
        error.span = op.span
        raise
