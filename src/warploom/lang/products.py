"""Matrix products, and the accumulator that an asynchronous one sums into."""

from __future__ import annotations

from warploom.dtypes import DataType, boolean
from warploom.errors import CompileError
from warploom.ir import tiles
from warploom.isa.mma import sum_type
from warploom.lang.context import constant_int, emit, expect, one_of
from warploom.lang.values import Bool, Operand, RegisterTensor, common_shape, to_expr, wanted_as
from warploom.lang.views import Shaped, SharedTensor

Factor = RegisterTensor | SharedTensor
POLICIES = ("square", "row", "column")


class Accumulator:
    """The sum of asynchronous products, kept wherever the target's tensor cores want it. It starts as zeros."""

    def __init__(self, dtype: DataType, shape: tuple[int, ...]) -> None:
        self.dtype, self.shape = dtype, shape
        self.tile = RegisterTensor(dtype, shape)
        self.tile.assign(0)

    def __repr__(self) -> str:
        return f"a {self.dtype}{list(self.shape)} accumulator"

    def wait(self, pending: int = 0) -> None:
        """Waits until at most `pending` of the group's latest `gemm` calls, on any accumulator, are unfinished."""
        emit(tiles.GemmWait, constant_int(pending, "`pending`"))

    def read(self, columns: slice | None = None) -> RegisterTensor:
        """A copy of the sum, or of a slice of its columns, as a register tile. Wait first."""
        return self.tile.copy() if columns is None else self.tile[..., expect(columns, slice, "columns")]

    def scale(self, factors: Operand) -> None:
        """Multiplies the sum by a number, or by a tile that broadcasts to it. Wait first."""
        if not self.dtype.is_float or common_shape(self.tile, factors) != self.shape:
            raise CompileError(f"cannot scale {self!r} by {factors!r}: it takes a sum of floats, and keeps its shape")
        emit(tiles.Compute, self.tile.expr, self.tile.expr * to_expr(factors, self.dtype))


def check_operands(a: Shaped, b: Shaped, total: Shaped) -> None:
    shapes = [tuple(operand.shape) for operand in (a, b, total)]
    if {len(shape) for shape in shapes} not in ({2}, {3}):
        raise CompileError(f"a product takes three matrices, or three batches of them, not {a!r}, {b!r} and {total!r}")
    (*batch, m, k), n = shapes[0], shapes[1][-1]
    if shapes[1:] != [(*batch, k, n), (*batch, m, n)]:
        raise CompileError(
            f"cannot add {list(shapes[0])} @ {list(shapes[1])} to {list(shapes[2])}: the shapes must be [M, K], [K, N] "
            "and [M, N]; pass `b.transpose()` if it is stored as [N, K]"
        )
    if a.dtype is not b.dtype:
        raise CompileError(f"the operands of a product must have one type, not {a.dtype} and {b.dtype}")


def check_product(a: Shaped, b: Shaped, total: Shaped) -> None:
    check_operands(a, b, total)
    if total.dtype is not sum_type(a.dtype):
        raise CompileError(f"products of {a.dtype} are summed in {sum_type(a.dtype)}, not {total.dtype}")


def emit_gemm(a: Factor, b: Factor, total: RegisterTensor, accumulate: Bool, policy: str, mode: str) -> None:
    operands = [expect(operand, (RegisterTensor, SharedTensor), name) for operand, name in ((a, "a"), (b, "b"))]
    narrow = min(a.dtype, b.dtype, key=lambda dtype: dtype.bits)
    operands = [wanted_as(narrow, operand) for operand in operands]
    check_product(operands[0], operands[1], total)
    operands = [operand.copy() if operand is total else operand for operand in operands]
    left, right = (operand.whole if isinstance(operand, SharedTensor) else operand.expr for operand in operands)
    emit(tiles.Gemm, total.expr, left, right, to_expr(accumulate, boolean), one_of(policy, "`policy`", POLICIES), mode)
