"""A product to be computed, and a way to cut it into tiles."""

from __future__ import annotations

import math
from typing import Any, Literal, NamedTuple, TypeVar

from warploom.lang.views import GlobalTensor
from warploom.pipeline.epilogue import Activation, Gate
from warploom.runtime.program import View

T = TypeVar("T")

SLAB = 64  # rows of X in one wgmma


class Operand(NamedTuple):
    values: GlobalTensor
    scales: GlobalTensor | None = None
    factors: GlobalTensor | None = None  # one for each row, which multiplies its finished sums


class Functions(NamedTuple):
    """What an `Epilogue` applies."""

    activation: Activation | None = None
    gate: Gate | None = None
    then: Activation | None = None


class Problem(NamedTuple):
    """`out[..., M, N] = activation(a[..., M, K] @ b[..., N, K].T + bias)`. The format says how `b` and scales lie.

    With a `routing`, which is a `Routing` of views, `b`, its scales and the bias have a first axis of groups.
    """

    format: Any
    a: View
    b: View
    out: View
    bias: View | None = None
    activation: Activation | None = None
    a_scales: View | None = None
    b_scales: View | None = None
    gate: Gate | None = None
    residual: View | None = None
    then: Activation | None = None
    routing: Any = None
    a_factors: View | None = None
    b_factors: View | None = None
    out_scales: View | None = None  # with these, the result is quantised to FP8 by blocks
    unquantized: Any = None  # the `Operand` of views from which the step before the product makes `a`

    @property
    def functions(self) -> Functions:
        return Functions(self.activation, self.gate, self.then)

    @property
    def is_sorted(self) -> bool:
        """Whether its rows are sorted into groups."""
        return self.routing is not None and self.routing.tiles is not None

    @property
    def can_fetch_residual(self) -> bool:
        """Whether TMA can bring it into the buffers of the results."""
        return self.residual is not None and self.residual.dtype == self.out.dtype and suits_tma(self.residual)

    @property
    def has_long_epilogue(self) -> bool:
        """One that needs registers of its own."""
        return bool(self.activation or self.then or self.a_factors or (self.residual and not self.can_fetch_residual))

    @property
    def sizes(self) -> tuple[int, Any, int, int]:
        """The number of batches, M, N and K."""
        *batches, m, n = self.out.shape
        return math.prod(batches), m, n * (2 if self.gate else 1), self.a.shape[-1]


def suits_tma(matrices: View, along_rows: bool = True) -> bool:
    """Whether the copy engine can move it, by rows or else by either of its last two axes."""
    form = matrices.form
    axes = range(form.rank - (1 if along_rows else 2), form.rank)
    return form.contiguous in axes and form.alignment == 16 and not form.empty


class Tiling(NamedTuple):
    """A block sums `m` by `n` results, over `k` of K in each of its stages.

    Tensor cores have a side of fixed height, called X here, and a side of any multiple of 8, called Y. Usually X is M.
    With `swap` it is N, so that a small or ragged M costs no padding, and decoded weights can stay in registers.
    """

    m: int
    n: int
    k: int
    warps: int  # that multiply
    stages: int = 0
    swap: bool = False
    peers: int = 1  # blocks of a cluster along M, which share `b`
    splits: int = 1  # and along K
    blocks_per_sm: int = 1
    store: Literal["direct", "staged", "bulk", "deferred"] = "direct"
    piece: int = 32  # along Y, of what is stored at a time
    fetches: bool = False  # the residual comes by TMA

    def oriented(self, first: T, second: T) -> tuple[T, T]:
        """From (M, N) order to (X, Y) order, or back."""
        return (second, first) if self.swap else (first, second)

    @property
    def x(self) -> int:
        return self.n if self.swap else self.m

    @property
    def y(self) -> int:
        return self.m if self.swap else self.n

    @property
    def warpgroups(self) -> int:
        return self.warps // 4
