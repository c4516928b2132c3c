"""Barriers among threads, fences, semaphores, and the order of kernels in a stream."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from warploom.dtypes import uint32
from warploom.ir.core import Group
from warploom.ir.expr import Element, Expr
from warploom.ir.kernel import Kernel
from warploom.isa.machine import Address, Blocked, Instruction, Machine, Writer


def _hip_fenced(scope: str, barrier: str) -> str:
    release, acquire = (f'__builtin_amdgcn_fence(__ATOMIC_{order}, "{scope}");' for order in ("RELEASE", "ACQUIRE"))
    return f"DEVICE void $name() {{\n  {release}\n  __builtin_amdgcn_{barrier}();\n  {acquire}\n}}"


@dataclass(eq=False)
class SyncWarp(Instruction):
    lanes: int = -1  # a bit mask

    def text(self, c: Writer) -> str:
        if c.target.vendor == "amd":
            return c.define("sync_warp", _hip_fenced("wavefront", "wave_barrier")) + "()"
        return "__syncwarp()" if self.lanes == -1 else f"__syncwarp({self.lanes:#x})"

    def run(self, warp: Machine) -> None:
        warp.sync_warp()


@dataclass(eq=False)
class SyncWarps(Instruction):
    """A barrier for a group of whole warps. Without a `name` the group is the whole block."""

    group: Group
    name: Expr | None

    def text(self, c: Writer) -> str:
        if c.target.vendor == "amd":
            return c.define("sync_block", _hip_fenced("workgroup", "s_barrier")) + "()"
        if self.name is None:
            return "__syncthreads()"
        return c.ptx(f"sync_{self.group.size}_threads", f"bar.sync $barrier, {self.group.size};", barrier=self.name)

    def run(self, warp: Machine) -> Iterator[Blocked]:
        return warp.sync_group(self.group)


@dataclass(eq=False)
class ClusterArrive(Instruction):
    """The cluster's barrier counts the threads that have not exited. A relaxed arrival orders no memory."""

    release: bool = True

    def text(self, c: Writer) -> str:
        order = "" if self.release else ".relaxed"
        return c.ptx(f"cluster_arrive{order}", f"barrier.cluster.arrive{order};")

    def run(self, warp: Machine) -> None:
        warp.arrive_cluster(self.release)


class ClusterWait(Instruction):
    def text(self, c: Writer) -> str:
        return c.ptx("cluster_wait", "barrier.cluster.wait;")

    def run(self, warp: Machine) -> Iterator[Blocked]:
        return warp.wait_cluster()


@dataclass(eq=False)
class FenceProxy(Instruction):
    """Orders ordinary reads and writes before later accesses by the copy engine and the tensor cores."""

    space: str = "shared"

    def text(self, c: Writer) -> str:
        return c.ptx(f"fence_proxy_{self.space}", f"fence.proxy.async.{self.space.replace('shared', 'shared::cta')};")

    def run(self, warp: Machine) -> None:
        warp.fence_proxy(self.space)


@dataclass(eq=False)
class Acquire(Instruction):
    """Spins until an int32 in global memory has the given value."""

    address: Address
    value: Expr

    def text(self, c: Writer) -> str:
        if c.target.vendor == "amd":
            return f"while (__atomic_load_n((int*)({c(self.address)}), __ATOMIC_ACQUIRE) != {c(self.value)})"
        load = c.ptx(
            "load_acquire",
            "ld.acquire.gpu.global.b32 $result, [$source];",
            returns=self.value.dtype,
            source=self.address,
        )
        return f"while ({load} != ({c(self.value)})) {{}}"

    def run(self, warp: Machine) -> Iterator[Blocked]:
        return warp.acquire(self.address, warp.uniform(self.value))


@dataclass(eq=False)
class Release(Instruction):
    address: Address
    value: Expr

    def text(self, c: Writer) -> str:
        if c.target.vendor == "amd":
            return f"__atomic_store_n((int*)({c(self.address)}), {c(self.value)}, __ATOMIC_RELEASE)"
        return c.ptx(
            "store_release", "st.release.gpu.global.b32 [$target], $value;", target=self.address, value=self.value
        )

    def run(self, warp: Machine) -> None:
        warp.release(self.address, warp.uniform(self.value))


class WaitPreviousKernel(Instruction):
    def text(self, c: Writer) -> str:
        return c.ptx("wait_for_previous_kernel", "griddepcontrol.wait;")

    def run(self, warp: Machine) -> None:
        warp.wait_previous_kernel()


@dataclass(eq=False)
class Peek(Instruction):
    """Reads a word that the previous kernel may be writing. It goes past L1, where it would outlive the wait."""

    target: Element
    address: Address

    def text(self, c: Writer) -> str:
        load = "ld.relaxed.gpu.global.b32 $result, [$source];"
        return c.assign(self.target, c.ptx("peek", load, returns=uint32, source=self.address))

    def run(self, warp: Machine) -> None:
        junk = warp.spoil(np.zeros((warp.lanes, 1, 1), np.uint32), True, "a value from `peek`")
        warp.put(self.target, 1, junk.view(np.uint8))


class AllowNextKernel(Instruction):
    def text(self, c: Writer) -> str:
        return c.ptx("allow_next_kernel", "griddepcontrol.launch_dependents;")


class FenceScheduling(Instruction):
    """Tells clang's scheduler to move only arithmetic, products included, across it. It becomes no instruction."""

    def text(self, c: Writer) -> str:
        return "__builtin_amdgcn_sched_barrier(1)"


def registers_at_entry(kernel: Kernel) -> int:
    """What ptxas gives each thread of a kernel that moves registers. A quarter of a multiprocessor has 512 a lane."""
    warps_a_quarter = -(-kernel.warps * kernel.min_blocks_per_sm // 4)
    return min(256, 512 // warps_a_quarter // 8 * 8)


@dataclass(eq=False)
class SetRegisters(Instruction):
    """Moves registers between the warpgroups of a block."""

    number: int
    grow: bool = False  # settled once the whole kernel is known

    def text(self, c: Writer) -> str:
        change = "inc" if self.grow else "dec"
        return c.ptx(f"set_registers_{self.number}", f"setmaxnreg.{change}.sync.aligned.u32 {self.number};")

    def run(self, warp: Machine) -> Iterator[Blocked]:
        return warp.set_registers(self.number, self.grow)
