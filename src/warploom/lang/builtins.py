"""The language: everything that a kernel calls on `self`, with what its base classes bring."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from warploom import dtypes as t
from warploom.dtypes import DataType
from warploom.errors import CompileError
from warploom.ir import operators as op
from warploom.ir import tiles
from warploom.ir.expr import Apply, Const, Expr, Var, cast, inlined
from warploom.isa.debug import CONVERSION, MAX_PRINTED, Print
from warploom.isa.mma import sum_type
from warploom.lang import hardware, source
from warploom.lang.arithmetic import deliver
from warploom.lang.context import builder, constant_int, constant_shape, data_type, emit, expect
from warploom.lang.control import Attributes, Dim3, Range, grid_size, static_range
from warploom.lang.launch_control import LaunchControl
from warploom.lang.memory import Memory
from warploom.lang.ordering import Ordering
from warploom.lang.products import Accumulator, emit_gemm
from warploom.lang.tensor_memory import Tcgen05
from warploom.lang.threads import Threads
from warploom.lang.values import Bool, Int, Operand, RegisterTensor, Scalar, index_expr, to_expr
from warploom.lang.views import SharedTensor
from warploom.targets import Target


def _printable(value: Operand, conversion: str) -> Expr:
    """The value in the widest type of its conversion."""
    number = value.item() if isinstance(value, RegisterTensor) else value
    if conversion in "uxX":
        bits = to_expr(number)
        return cast(cast(bits, t.unsigned(max(32, bits.dtype.bits))), t.uint64)
    return to_expr(number, t.int64 if conversion in "di" else t.float64)


def _as_remainder(value: Expr) -> tuple[Var, int] | None:
    """The n and c of `n % c`, which is spelled otherwise once some divisor of n is known."""
    n = next((part for part in value.walk() if isinstance(part, Var)), None)
    constants = [part.value for part in value.walk() if isinstance(part, Const) and part.value > 0]
    divisors = [*constants, value.bounds[1] + value.multiple]
    return next(((n, c) for c in divisors if n is not None and n.dtype is value.dtype and n % c == value), None)


class Builtins(Threads, Memory, Ordering):
    attrs = Attributes()
    mbarrier = hardware.MBarrier()
    tma = hardware.Tma()
    wgmma = hardware.Wgmma()
    tcgen05 = Tcgen05()
    clc = LaunchControl()
    cluster = hardware.Cluster()
    fence = hardware.Fence()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        source.remember(vars(cls).values())

    # ---- Where the code runs

    @property
    def target(self) -> Target:
        """The GPU being compiled for: its `name`, `warp_size`, `shared_bytes` and `has(feature)`."""
        return builder().target

    @property
    def blockIdx(self) -> Dim3:
        """This block's place in the grid."""
        return Dim3(*map(Scalar, builder().kernel.block))

    @property
    def gridDim(self) -> Dim3:
        """The grid's sizes."""
        return grid_size()

    @property
    def block_rank_in_cluster(self) -> Scalar:
        """The older spelling of `cluster.blockRank`."""
        return self.cluster.blockRank

    def cluster_sync(self) -> None:
        """The older spelling of `cluster.sync()`."""
        self.cluster.sync()

    # ---- Scalars and loops

    def range(self, start: Int, end: Int | None = None, step: Int = 1, *, unroll: int | str | None = None) -> Range:
        """Like `range`, a run-time loop. `unroll` is a factor or "all", and only a hint."""
        return Range.of(*([0, start] if end is None else [start, end]), step, unroll=unroll)

    def static_range(self, *bounds: int) -> tuple[int, ...]:
        """A loop that is unrolled when compiling, so that its index is a constant."""
        return static_range(*bounds)

    def assume(self, condition: Bool) -> None:
        """Promises `n % c == 0`, `n > c` or `n == m` of integer parameters or their sizes. Every launch checks it."""
        if not isinstance(condition, Scalar):
            return self.static_assert(condition, "this assumption is false")
        b, promise = builder(), inlined(condition.expr)
        if b.block is not b.kernel.body:
            raise CompileError("an assumption holds for the whole launch: state it outside loops, branches and groups")
        match promise:
            case Const(1):
                return None
            case Apply(op.AND | op.SELECT, (first, second, *rest), t.boolean) if rest in ([], [first]):  # `&`, `and`
                self.assume(Scalar(first))
                return self.assume(Scalar(second))
            case Apply(op.EQ, (left, Const(0))) if (found := _as_remainder(left)) and found[0] in b.kernel.scalars:
                found[0].divisor = math.lcm(found[0].divisor, found[1])
            case Apply(op.EQ, (Var() as n, Const(c))) if n in b.kernel.scalars:
                n.known = c, c
            case Apply(op.EQ, (Var() as n, Var())) if n in b.kernel.scalars:
                b.kernel.host_value(promise, "an assumption")
            case Apply(op.LE | op.LT as relation, (Const(c), Var() as n)) if n in b.kernel.scalars:
                n.known = (max(n.bounds[0], c + (relation is op.LT)), n.bounds[1])
            case Apply(op.LE | op.LT as relation, (Var() as n, Const(c))) if n in b.kernel.scalars:
                n.known = (n.bounds[0], min(n.bounds[1], c - (relation is op.LT)))
            case _:
                raise CompileError(
                    "`assume` takes `n % c == 0` or a bound such as `n > c`, or `n == m`, for parameters n and m "
                    "and a constant c"
                )
        b.kernel.assumptions.append((promise, b.span))

    def before_launch(self, value: Int) -> Int:
        """The same integer, which the host computes from the parameters, once, in place of every thread."""
        if not isinstance(value, Scalar):
            return value
        kernel, expr = builder().kernel, index_expr(value, wide=True)
        var = Var("derived", expr.dtype, expr.bounds, expr.multiple)
        kernel.derived[var] = kernel.host_value(expr, "the argument of `before_launch`")
        kernel.scalars.append(var)
        return Scalar(var)

    def static_assert(self, condition: object, message: str = "static assertion failed") -> None:
        """Refuses to compile unless a constant is true."""
        if not condition:
            raise CompileError(message)

    def fast_divmod(self, a: Int, b: Int) -> tuple[Scalar, Scalar]:
        """`divmod` for `a >= 0` and `b > 0`, which spares the signs."""
        x, y = index_expr(a), index_expr(b)
        builder().check((x >= 0) & (y >= 1), "fast_divmod({}, {}) needs a >= 0 and b > 0", x, y)
        quotient, remainder = divmod(Scalar(x).to(t.uint32), Scalar(y).to(t.uint32))
        return quotient.to(t.int32), remainder.to(t.int32)

    # ---- Products

    def accumulator(self, shape: Sequence[int], dtype: DataType = t.float32) -> Accumulator:
        """A sum of zeros that `gemm` adds to asynchronously."""
        return Accumulator(data_type(dtype), constant_shape(shape))

    def gemm(
        self,
        a: RegisterTensor | SharedTensor,
        b: RegisterTensor | SharedTensor,
        acc: RegisterTensor | Accumulator,
        *,
        accumulate: Bool = True,
        policy: str = "square",
    ) -> None:
        """`acc += a @ b`, or `acc = a @ b` without `accumulate`, on the target's best instruction.

        Into a register tile it is complete on return. Into an accumulator it has only started: leave `a` and `b` alone
        until `acc.wait`. `policy` lays the warps out as a "square", by "row" or by "column". With a leading batch
        axis, warps take batches first.
        """
        if isinstance(acc, Accumulator):
            emit_gemm(a, b, acc.tile, accumulate, policy, "batch")
        else:
            emit_gemm(a, b, expect(acc, RegisterTensor, "acc"), accumulate, policy, "complete")

    def gemm_wait(self, pending: int = 0) -> None:
        """Waits until at most `pending` of the group's latest products into accumulators are unfinished."""
        emit(tiles.GemmWait, constant_int(pending, "`pending`"))

    def dot(
        self,
        a: RegisterTensor,
        b: RegisterTensor,
        c: RegisterTensor | None = None,
        *,
        acc_dtype: DataType | None = None,
        out: RegisterTensor | None = None,
    ) -> RegisterTensor:
        """`a @ b + c` on register tiles."""
        dtype = sum_type(expect(a, RegisterTensor, "a").dtype)
        if c is None:
            total = RegisterTensor(dtype, (*a.shape[:-1], *expect(b, RegisterTensor, "b").shape[-1:]))
        else:
            total = c if c is out and c.dtype is dtype else expect(c, RegisterTensor, "c").to(dtype)
        self.gemm(a, b, total, accumulate=c is not None)
        wanted = acc_dtype or (dtype if c is None else c.dtype)
        return deliver(total if wanted is dtype else total.to(wanted), out)

    # ---- Debugging

    def printf(self, fmt: str, *values: Operand) -> None:
        """C's printf for integers and floats, once for the group."""
        kinds = [found[2] for found in CONVERSION.finditer(expect(fmt, str, "fmt")) if found[2] != "%"]
        if len(kinds) != len(values) or "%" in CONVERSION.sub("", fmt):
            raise CompileError(f"the format needs one of %d, %u, %x, %f, %e or %g for each of the {len(values)} values")
        constant_int(len(values), "the number of values", 0, MAX_PRINTED)
        wide = tuple(map(_printable, values, kinds))
        with builder().one_thread():
            builder().emit(Print(fmt, wide))

    def print_tensor(self, msg: str, tensor: RegisterTensor | SharedTensor) -> None:
        """Prints a line for each element."""
        tile = (
            self.load_shared(tensor) if isinstance(tensor, SharedTensor) else expect(tensor, RegisterTensor, "tensor")
        )
        emit(tiles.PrintTile, expect(msg, str, "msg"), tile.expr)


class Class(Builtins):
    """A bundle of run-time variables, tiles and barriers with methods. An annotated attribute is a variable."""
