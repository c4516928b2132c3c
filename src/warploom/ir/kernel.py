"""A whole kernel, from the front end's output to the printer's input."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from warploom.dtypes import DataType, boolean, int32
from warploom.errors import CompileError, Span
from warploom.ir.core import Block, Group
from warploom.ir.expr import Expr, Special, Var, as_expr, inlined
from warploom.ir.memory import SharedMemory
from warploom.targets import Target

ELECTED = Special("elected", boolean)  # true in one lane of a warp, always the same one


@dataclass(eq=False)
class MapParameter:
    """A tensor map that the launcher builds from the other parameters. Axes go innermost first."""

    name: str
    pointer: Var
    offset: Expr
    element_bytes: int
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]  # bytes, for every axis but the innermost
    box: tuple[int, ...]
    swizzle: int


@dataclass(frozen=True)
class Scratch:
    """Global memory that the launcher allocates for one launch."""

    pointer: Var
    nbytes: Expr
    clean: bool
    reused: bool  # by later launches


@dataclass(frozen=True)
class Remark:
    """Something costly that the compiler had to do, such as a layout conversion."""

    text: str
    span: Span | None


@dataclass(eq=False)
class Kernel:
    name: str
    target: Target
    scalars: list[Var] = field(default_factory=list)
    derived: dict[Var, Expr] = field(default_factory=dict)  # the last of the scalars, which the launcher computes
    pointers: list[Var] = field(default_factory=list)  # the call's tensors, then the scratch
    scratch: list[Scratch] = field(default_factory=list)
    maps: list[MapParameter] = field(default_factory=list)
    assumptions: list[tuple[Expr, Span | None]] = field(default_factory=list)
    body: Block = field(default_factory=list)

    grid: tuple[Expr, ...] = ()
    cluster: tuple[int, int, int] = (1, 1, 1)
    warps: int = 0
    min_blocks_per_sm: int = 1
    max_blocks_per_sm: int | None = None
    dependent: bool = False
    tensor_memory: bool = True  # whether accumulators move there
    cta_group: int = 1  # the blocks that each of its tcgen05 instructions spans

    shared_events: list[tuple[str, SharedMemory]] = field(default_factory=list)  # ("allocate" or "free", memory)
    shared_bytes: int = 0
    stage_allowance: int | None = None  # the most bytes that a pipelined loop's stages may take
    stage_bytes: int = 0  # the most that a loop took which could do with fewer stages
    threads_feed_gemm: bool = False  # tensor cores read, for a `gemm`, shared memory that threads wrote
    conversions: list[Remark] = field(default_factory=list)
    undefined: list[Span | None] = field(default_factory=list)  # register tiles that start without a value
    tiles: list[Any] = field(default_factory=list)  # (tile, span), kept for reports once lowering has removed them

    def __post_init__(self) -> None:
        self.lane = Special("lane", int32, (0, self.target.warp_size - 1))
        self.warp = Special("warp", int32, (0, 31))
        self.block = tuple(Special(f"block_{axis}", int32, (0, int32.limits[1])) for axis in "xyz")
        self.cluster_rank = Special("cluster_rank", int32)  # its range is known once it is set or read

    @property
    def threads(self) -> int:
        return self.warps * self.target.warp_size

    @property
    def cluster_size(self) -> int:
        return self.cluster[0] * self.cluster[1] * self.cluster[2]

    @property
    def shared_memories(self) -> list[SharedMemory]:
        return [memory for event, memory in self.shared_events if event == "allocate"]

    def whole_block(self) -> Group:
        warp = self.warp if self.warps > 1 else as_expr(0)
        return Group(self.threads, (0,), warp * self.target.warp_size + self.lane, as_expr(0))

    def host_value(self, value: Expr, what: str) -> Expr:
        """The value in terms of the parameters alone, so that the launcher can compute it."""
        value = inlined(value)
        for part in value.walk():
            if isinstance(part, Var) and part not in self.scalars:
                raise CompileError(
                    f"{what} is computed before the launch: it may use parameters, but not `{part.name}`"
                )
        return value

    def add_pointer(self, name: str, dtype: DataType, alignment: int) -> Var:
        self.pointers.append(Var(name, dtype, divisor=alignment))
        return self.pointers[-1]
