"""The evidence on which the mutation test excuses a mutant that is not reported.

A building block, or a rule of the compiler, synchronises for all who may use it, so some of that is needless in any
one kernel. Each witness is a kernel built to need one such line. A mutant is harmless only if the same change, to the
same line by way of the same calls, is reported in a witness.
"""

from __future__ import annotations

import runpy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from workloads import EXAMPLES, plain, run_plan

import warploom as wl
from warploom import float16, float32
from warploom.gemm.loops.base import Plan
from warploom.gemm.loops.sliced import Sliced
from warploom.gemm.problem import Tiling
from warploom.lang.control import Attributes
from warploom.pipeline import Load, Outbox, Persistent, Ring, Tiles, pipelined

SIDE, STEPS = 64, 5


class Witness(NamedTuple):
    """It speaks for the statements that the compiler adds for the reason `added`, or else for the author's statements
    whose lines, from the innermost out, start with `lines`."""

    need: str
    kernel: Callable[[], Callable[..., object]]
    lines: tuple[str, ...] = ()
    added: str = ""
    target: str = "sm_90a"

    def run(self) -> None:
        x, w = torch.ones(SIDE, SIDE * STEPS).half(), torch.ones(SIDE, SIDE * STEPS).half()
        self.kernel()(x, w, torch.zeros(SIDE, SIDE))


class Built(wl.Script):
    warps, blocks = 4, 1

    def __call__(self, x: wl.GlobalTensor, w: wl.GlobalTensor, out: wl.GlobalTensor) -> None:
        self.attrs.blocks, self.attrs.cluster_blocks, self.attrs.warps = self.blocks, self.blocks, self.warps
        self.x, self.w = x, w
        self.store_global(out, self.work(), offsets=[self.blockIdx.x * SIDE, 0])

    def zeros(self) -> wl.RegisterTensor:
        return self.register_tensor(dtype=float32, shape=[SIDE, SIDE], init=0)


class OneLaneGoesOn(Built):
    warps = 1

    def work(self) -> wl.RegisterTensor:
        barrier = self.mbarrier.alloc(1)
        for lap in range(3):
            with self.single_thread():
                self.mbarrier.arrive(barrier)
            self.mbarrier.wait(barrier, lap % 2)
        return self.zeros()


class ThreadsReadRing(Built):
    warps = 2

    def work(self) -> wl.RegisterTensor:
        ring = Ring(2, 2)
        tiles, writer, reader, total = ring.tiles(float16, [SIDE, SIDE]), ring.cursor(), ring.cursor(), self.zeros()
        for step in range(STEPS):
            with self.single_warp(1):
                for stage, full in ring.fill(writer):
                    self.tma.global_to_shared(src=self.x, dst=tiles[stage], offsets=[0, step * SIDE], mbarrier=full)
            stage = ring.take(reader)
            total += self.load_shared(tiles[stage]).to(float32)
            ring.release(stage)
        return total


class PeersShareRing(Built):
    """Each of two blocks also releases its peer's stages, so neither may exit early."""

    warps, blocks = 1, 2

    def work(self) -> wl.RegisterTensor:
        ring = Ring(2, 1, peers=2)
        writer, reader = ring.cursor(), ring.cursor()
        for _ in range(ring.stages):
            for _ in ring.fill(writer):
                pass
            ring.release(ring.take(reader))
        ring.drain(writer)
        return self.zeros()


class PartsLandOverTile(wl.Script):
    """Two blocks add their sums in the memory of a tile that their warps have only just read."""

    def __call__(self, x: wl.GlobalTensor, w: wl.GlobalTensor, out: wl.GlobalTensor) -> None:
        self.attrs.warps = 4
        schedule = Tiles(out.shape, [SIDE, SIDE], STEPS, splits=2)
        tile = self.shared_tensor(dtype=float32, shape=[SIDE, SIDE])
        self.store_shared(tile, self.load_global(x, offsets=[0, 0], shape=[SIDE, SIDE]).to(float32))
        self.sync()
        for share, first in schedule.summed(self.load_shared(tile), over=[tile]):
            self.store_global(out, share, offsets=[0, first])


class OutboxReused(Built):
    def work(self) -> wl.RegisterTensor:
        outbox = Outbox(self.w, self.shared_tensor(dtype=float16, shape=[2, SIDE, SIDE]), [SIDE, SIDE])
        for step in range(STEPS):
            outbox.store(self.zeros().to(float16), [0, step * SIDE])
        outbox.close()
        return self.zeros()


class LoopAmongOthers(Built):
    """A pipelined loop that is entered twice, and whose memory other tiles hold before and after it."""

    def __init__(self, tma: bool = True, aligned: bool = True, warps: int = 8) -> None:
        self.tma_allowed, self.aligned, self.warps = tma, aligned, warps

    def work(self) -> wl.RegisterTensor:
        total, shift = self.accumulator([SIDE, SIDE]), 0 if self.aligned else 1
        views = [self.global_view(t[0, shift].item_ptr(), shape=[SIDE, SIDE * STEPS - shift]) for t in (self.x, self.w)]
        loads = [Load(view, [SIDE, SIDE], lambda step: [0, step * SIDE]) for view in views]
        for _ in range(2):
            self.scribble()
            for x, w in pipelined(STEPS, *loads, stages=2, tma=self.tma_allowed):
                self.gemm(x, w.transpose(), total)
            self.scribble()
            self.sync()
        return total.read()

    def scribble(self) -> None:
        tiles = self.shared_tensor(dtype=float32, shape=[2, SIDE, SIDE])
        for at in self.static_range(2):
            self.store_shared(tiles[at], self.zeros())
        self.free_shared(tiles)


class TensorMemoryReused(Built):
    """The second warpgroup reads a sum, scales it and adds to it again, with no barrier of its own."""

    warps = 8

    def work(self) -> wl.RegisterTensor:
        tile = self.shared_tensor(dtype=float16, shape=[SIDE, SIDE])
        self.store_shared(tile, self.load_global(self.x, offsets=[0, 0], shape=[SIDE, SIDE]))
        self.sync()
        with self.warp_group(4, 4):
            total = self.accumulator([SIDE, SIDE])
            for _ in range(STEPS):
                self.gemm(tile, tile.transpose(), total)
                total.wait()
                self.store_global(self.w, total.read().to(float16), offsets=[0, 0])
                self.gemm(tile, tile.transpose(), total)
                total.wait()
                total.scale(0.5)
        return self.zeros()


class WritesThenReads(Built):
    """Of two warpgroups that take turns, the first must be the first."""

    warps = 8

    def __init__(self) -> None:
        self.turns = _example("hopper_attention.py")["Turns"]

    def work(self) -> wl.RegisterTensor:
        turns, tile = self.turns(), self.shared_tensor(dtype=float32, shape=[SIDE, SIDE])
        with self.split_warps(4) as me:
            for _ in turns.take(me):
                if me == 0:
                    self.store_shared(tile, self.zeros())
                else:
                    self.store_global(self.w, self.load_shared(tile).to(float16), offsets=[0, 0])
                self.sync()
        return self.zeros()


class OneWarpEndsJob(Sliced):
    """In the library's tilings each thread happens to read, as a job ends, just the bytes that it copies to next."""

    def joined(self, sums: wl.RegisterTensor) -> wl.RegisterTensor:
        total, tile = Sliced.joined(self, sums), self.shared_tensor(dtype=float32, shape=[16, SIDE])
        with self.single_warp():
            self.store_shared(tile, self.register_tensor(dtype=float32, shape=tile.shape, init=0))
        return total


def _sliced_jobs(*_: torch.Tensor) -> None:
    plan = Plan(OneWarpEndsJob, Tiling(16, SIDE, 256, warps=4, stages=3, swap=True), Persistent)
    run_plan(plan, plain, "int4", 16, 4 * SIDE, 256)


def _example(name: str) -> dict[str, Any]:
    return runpy.run_path(str(EXAMPLES / name))


class _TwiceTheWarps(Attributes):
    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, 2 * value if name == "warps" else value)


def _wider(example: str) -> wl.Script:
    kernel = _example(example)["Matmul"]
    kernel.attrs = _TwiceTheWarps()
    return kernel()


COPYING, STAGING = partial(LoopAmongOthers, tma=False), partial(LoopAmongOthers, aligned=False)
IN_LOOP = "yield from _Loop("
WITNESSES = (
    Witness("one lane drives the barrier on", OneLaneGoesOn, added="after a wait"),
    Witness("another warp uses a new barrier at once", ThreadsReadRing, added="for new barriers"),
    Witness("threads read a stage that TMA refills", ThreadsReadRing, added="between proxies"),
    Witness("lanes read the stage that one of them releases", ThreadsReadRing, ("self.sync()", "ring.release(")),
    Witness("a peer releases the block's stages", PeersShareRing, ("self.mbarrier.wait(", "ring.drain(")),
    Witness("an outbox goes round its buffers", OutboxReused, ("self.tma.wait_group(", "outbox.store(")),
    Witness("an outbox goes round its buffers", OutboxReused, ("self.sync()", "outbox.store(")),
    Witness("threads read the memory that parts land in", PartsLandOverTile, ("self.sync()", "for share, first")),
    Witness("threads have just written a product's registers", LoopAmongOthers, added="before a product"),
    Witness("other tiles hold the loop's memory", LoopAmongOthers, ("self.sync()", IN_LOOP)),
    Witness("other tiles hold the loop's memory", partial(COPYING, warps=1), ("self.sync()", IN_LOOP)),
    Witness("other tiles hold the loop's memory", LoopAmongOthers, ("self.fence.proxy_async()", IN_LOOP)),
    Witness("other tiles hold the loop's memory", LoopAmongOthers, ("self.copy_async_wait_group(0)",), target="gfx950"),
    Witness("the loop is entered again", LoopAmongOthers, ("self.mbarrier.wait(", "for stage, barrier", "fill(step)")),
    Witness("the loop is entered again", LoopAmongOthers, ("self.mbarrier.arrive(", "ring.release(previous)")),
    *(
        Witness("the loop's body leaves a product in flight", kernel, ("self.gemm_wait(",))
        for kernel in (LoopAmongOthers, COPYING, STAGING)
    ),
    *(
        Witness("warps share tensor memory with no other barrier", TensorMemoryReused, added=added, target="sm_100a")
        for added in (
            "after products",
            *(f"{when} tensor memory" for when in ("after reading", "after writing", "before freeing")),
        )
    ),
    Witness("a job ends in another layout", lambda: _sliced_jobs, ("self.sync()  # the last job",), target="sm_80"),
    Witness("the order of turns matters", WritesThenReads, ("self.mbarrier.wait(", "for _ in turns.take(")),
    Witness("the block has two warpgroups", partial(_wider, "tutorial/step4_tma.py"), ("self.sync()",)),
)
