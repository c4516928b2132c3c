"""What an instruction may ask of the printer (`Writer`) and of the simulator (`Machine`)."""

from __future__ import annotations

from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from warploom.dtypes import DataType
from warploom.ir.core import Composite, Group, Run, Statement
from warploom.ir.expr import TRUE, Element, Expr, Registers, Var
from warploom.ir.kernel import MapParameter
from warploom.ir.launch import TensorMap
from warploom.ir.memory import BarrierRef
from warploom.targets import Target


@dataclass(frozen=True)
class Address(Composite):
    """Bytes past a pointer parameter or, without one, into the shared memory of this block or of block `rank`."""

    offset: Expr
    pointer: Var | None = None
    rank: Expr | None = None

    @staticmethod
    def of(barrier: BarrierRef) -> Address:
        return Address(barrier.address, rank=barrier.rank)

    @property
    def space(self) -> str:
        return "global" if self.pointer else "shared" if self.rank is None else "shared::cluster"


@dataclass(eq=False)
class Instruction(Statement):
    """Runs once for each `i` below `count`, on which its operands may depend."""

    count: int = field(default=1, kw_only=True)
    operation = "an asynchronous operation"  # what reports call the work that it sets going

    def text(self, c: Writer) -> str:
        """The C++ statement, without its semicolon; empty if the target needs none."""
        raise NotImplementedError

    def run(self, warp: Machine) -> Iterator[Blocked] | None:
        """Acts for all of a warp's active lanes and every `i` at once. A generator may yield to wait."""
        return None

    def claims(self) -> frozenset[Registers]:
        """The registers that must not be in use by an unfinished product."""
        return self.registers()


class Out(NamedTuple):
    """An operand of inline assembly that is written."""

    run: Run
    also_read: bool = False


class Writer(Protocol):
    target: Target

    def __call__(self, operand: Any) -> str:
        """An expression, run, address or tensor map as C++."""

    def assign(self, target: Element, value: str) -> str: ...

    def define(self, name: str, definition: str) -> str:
        """Adds a device function, in whose definition `$name` stands for its name, and returns that name."""

    def ptx(
        self,
        name: str,
        template: str,
        *,
        when: Expr = TRUE,
        returns: DataType | None = None,
        pure: bool = False,
        **operands: Any,
    ) -> str:
        """A call to a function of inline PTX. `$x` in the template is operand `x`, and `$result` what it returns.

        With `when`, the template's `@p` instructions run only where that holds.
        """


class Stamp(NamedTuple):
    """Marks an asynchronous access: it is over for whoever has seen `agent` reach `time`."""

    agent: Hashable
    time: int
    engine: bool = True  # made by a copy engine or tensor core, not by lanes, and through the asynchronous proxy


class Blocked(NamedTuple):
    ready: Callable[[], bool]
    reason: Callable[[], str]  # completes "it waits ..."


class Batches(Protocol):
    """Asynchronous work that is committed in batches and awaited in order."""

    def stamp(self, engine: bool = True) -> Stamp: ...
    def on_completion(self, action: Callable[[], object]) -> None: ...
    def commit(self) -> None: ...
    def wait(self, pending: int) -> Iterator[Blocked]: ...


class Barrier(Protocol):
    def arrive(self, warp: Any, count: int, also: Stamp | None = None) -> None: ...
    def expect(self, warp: Any, nbytes: int) -> None: ...
    def stamp(self, engine: bool = True) -> Stamp: ...
    def deliver(self, warp: Any, nbytes: int) -> None: ...
    def wait(self, warp: Any, parity: int) -> Iterator[Blocked]: ...


class TensorMemory(Protocol):
    """A block's. Addresses are `lane << 16 | column`, and cells are uint32."""

    def allocate(self, warp: Any, count: int, name: str) -> Generator[Blocked, None, int]: ...
    def relinquish(self) -> None: ...
    def meet(self, warp: Any, others: Sequence[Any], purpose: str) -> Iterator[Blocked]: ...
    def check_free(self, warp: Any, address: int, count: int) -> None: ...
    def free(self, warp: Any, address: int, count: int) -> None: ...
    def product_stamp(self, warp: Any) -> Stamp: ...
    def operand(self, warp: Any, address: int, lanes: np.ndarray, count: int, by: Stamp) -> np.ndarray: ...
    def copy(self, warp: Any, address: int, cells: np.ndarray, scales: bool, by: Stamp) -> None: ...
    def add_product(
        self, warp: Any, address: int, lanes: np.ndarray, product: np.ndarray, add: bool, by: Stamp
    ) -> None: ...
    def commit(self, warp: Any) -> Stamp: ...
    def load(self, warp: Any, address: int, shape: Sequence[int]) -> np.ndarray: ...
    def store(self, warp: Any, address: int, cells: np.ndarray) -> None: ...
    def wait_stores(self, warp: Any) -> None: ...


class Machine(Protocol):
    """One warp."""

    lanes: int
    index: int  # within its block
    rank: int  # of its block within the cluster
    cluster_size: int
    time: int  # grows whenever it synchronises
    active: np.ndarray  # by lane
    in_flight: dict[Registers, tuple[Stamp, Statement]]  # held by unfinished products
    unfenced: dict[Registers, Statement]  # touched since the last wgmma fence, and by what

    # Values are [lane, i] arrays, or anything that broadcasts to that; data is uint8 with a last axis of bytes.
    def value(self, value: Expr) -> Any: ...
    def spread(self, value: Expr, count: int) -> np.ndarray: ...
    def uniform(self, value: Expr) -> int: ...
    def get(self, operand: Run | Element, count: int) -> np.ndarray: ...
    def put(self, operand: Run | Element, count: int, data: np.ndarray) -> None: ...

    def tensor_memory(self, rank: int | None = None) -> TensorMemory: ...
    def shared(self, rank: int | None = None) -> Any: ...
    def memory(self, address: Address) -> Any: ...
    def tensor_map(self, parameter: MapParameter) -> tuple[TensorMap, Any]: ...
    def load(
        self, memory: Any, offsets: np.ndarray, width: int, mask: Any = True, by: Stamp | None = None
    ) -> np.ndarray: ...
    def store(
        self, memory: Any, offsets: np.ndarray, data: np.ndarray, mask: Any = True, by: Stamp | None = None
    ) -> None: ...
    def update(
        self,
        memory: Any,
        offsets: np.ndarray,
        operands: list[np.ndarray],
        mask: Any,
        combine: Callable[..., np.ndarray],
        acquire: bool,
        release: bool,
    ) -> Generator[Blocked, None, np.ndarray]:
        """Atomically replaces data by `combine(data, *operands)`, and returns what was there."""

    def batches(self, kind: str, warps: int = 1) -> Batches: ...
    def init_barrier(self, barrier: BarrierRef, arrivals: int) -> None: ...
    def publish_barriers(self) -> None: ...
    def barrier(self, barrier: BarrierRef, rank: int | None = None) -> Barrier: ...
    def sync_warp(self) -> None: ...
    def sync_group(self, group: Group) -> Iterator[Blocked]: ...
    def arrive_cluster(self, release: bool) -> None: ...
    def wait_cluster(self) -> Iterator[Blocked]: ...
    def cancel_cluster(self, response: Stamp) -> Sequence[int] | None: ...
    def fence_proxy(self, space: str) -> None: ...
    def set_registers(self, count: int, grow: bool) -> Iterator[Blocked]: ...
    def wait_previous_kernel(self) -> None: ...
    def spoil(self, result: Any, where: Any, cause: str) -> Any: ...
    def acquire(self, address: Address, value: int) -> Iterator[Blocked]: ...
    def release(self, address: Address, value: int) -> None: ...

    def print(self, text: str) -> None: ...
    def fault(self, kind: type[Exception], message: str) -> Exception:
        """An error that also says which threads were on which line."""
