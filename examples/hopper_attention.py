"""Flash attention for Hopper, with the schedule of FlashAttention-3 (Shah and others, 2024).

Softmax must hide behind the products, and it does so in two ways. A consumer starts on one tile's scores while the
product of the last tile's weights is in flight. And two consumers take turns to start their products, so that one
computes exponentials while the other has the tensor cores.

Tensors are [batch, heads, length, head size], and heads may share keys and values.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

import warploom as wl
from warploom import GlobalTensor, float32, int32
from warploom.pipeline import Ring

TARGETS = ["sm_90a"]
TILE = 128  # queries of a job, and keys of a step
ROWS = 64  # queries of each of the two consumers


class Job(NamedTuple):
    batch: int32
    head: int32
    top: int32  # its first query
    keys: int32  # how many its last query sees


class Feed(wl.Class):
    """Tiles of one tensor on their way from the producer to the consumers. Each warp keeps its own place."""

    def __init__(self, source: GlobalTensor, head_size: int, heads: int32, stages: int):
        self.source, self.heads, self.ring = source, heads, Ring(stages, consumer_warps=8)
        self.tiles, self.cursor = self.ring.tiles(source.dtype, [TILE, head_size]), self.ring.cursor()

    def load(self, job: Job, row: int32) -> None:
        offsets = [job.batch, job.head * self.source.shape[1] // self.heads, row, 0]
        for stage, full in self.ring.fill(self.cursor):
            self.tma.global_to_shared(src=self.source, dst=self.tiles[stage], offsets=offsets, mbarrier=full)

    def take(self) -> int32:
        return self.ring.take(self.cursor)


class Turns(wl.Class):
    """Two warpgroups run the bodies of their `take` loops alternately."""

    def __init__(self) -> None:
        self.barriers = self.mbarrier.alloc([4, 4])
        self.taken: int32 = 0

    def take(self, me: int32) -> Iterator[None]:
        self.mbarrier.wait(self.barriers[me], (self.taken + 1 - me) % 2)  # only the first one's first wait passes
        yield
        with self.split_warps(1), self.single_thread():
            self.mbarrier.arrive(self.barriers[1 - me])
        self.taken += 1


class Softmax(wl.Class):
    """Weights are relative to each row's largest score so far. When that rises, earlier sums shrink by `decay`."""

    def __init__(self, head_size: int):
        self.scale = math.log2(math.e) / math.sqrt(head_size)  # so that powers of 2 serve for those of e
        self.peak = self.register_tensor(dtype=float32, shape=[ROWS, 1], init=-math.inf)
        # A row's weights are summed in 8 parts, which saves threads from exchanging them at every step.
        self.mass = self.register_tensor(dtype=float32, shape=[ROWS, 8], init=0)
        self.decay = self.register_tensor(dtype=float32, shape=[ROWS, 1], init=0)

    def weigh(self, scores: wl.RegisterTensor) -> wl.RegisterTensor:
        raised = self.maximum(self.peak, self.max(scores, dim=1, keepdim=True) * self.scale)
        weights = self.approx.exp2(scores * self.scale - raised)
        self.peak, self.decay = raised, self.approx.exp2(self.peak - raised)
        self.mass = self.mass * self.decay + self.sum(weights.reshape(ROWS, TILE // 8, 8), dim=1)
        return weights


class Attention(wl.Script):
    strict = True

    def __init__(self, head_size: int, causal: bool = False):
        self.head_size, self.causal = head_size, causal

    def __call__(self, q: GlobalTensor, k: GlobalTensor, v: GlobalTensor, out: GlobalTensor) -> None:
        self.assume(q.shape == out.shape and k.shape == v.shape and k.shape[0] == q.shape[0] and k.shape[2] > 0)
        self.assume(q.shape[3] == self.head_size and k.shape[3] == self.head_size)
        self.attrs.blocks, self.attrs.warps = self.target.sms, 12
        feeds = [Feed(x, self.head_size, q.shape[1], stages) for x, stages in ((q, 1), (k, 2), (v, 2))]
        staging, turns = self.shared_tensor(dtype=out.dtype, shape=[2, ROWS, self.head_size]), Turns()
        with self.warp_group(8, 4):
            self.set_registers(24)
            with self.single_warp():
                for job in self.jobs(q, k):
                    self.produce(job, *feeds)
        with self.warp_group(0, 8):
            self.set_registers(240)
            with self.split_warps(4) as me:
                for job in self.jobs(q, k):
                    result = self.consume(job, me, turns, *feeds)
                    self.send(result, staging[me], out[job.batch, job.head], job.top + me * ROWS)
                self.tma.wait_group(0, read=True)

    def jobs(self, q: GlobalTensor, k: GlobalTensor) -> Iterator[Job]:
        """A causal mask gives late queries more keys, so tiles then go in pairs from both ends, which cost the same."""
        batches, heads, queries, _ = q.shape
        tiles = wl.cdiv(queries, TILE)
        units = wl.cdiv(tiles, 2) if self.causal else tiles
        for index in range(self.blockIdx.x, batches * heads * units, self.gridDim.x):
            (batch, head), unit = divmod(index // units, heads), index % units
            for second in range(2 if self.causal and 2 * unit + 1 < tiles else 1):
                top = (unit if second else tiles - 1 - unit) * TILE
                yield Job(batch, head, top, min(k.shape[2], top + TILE) if self.causal else k.shape[2])

    def produce(self, job: Job, q: Feed, k: Feed, v: Feed) -> None:
        """Keys go backwards, so that the only tile that needs a mask comes first. Values go a step behind."""
        last = (job.keys - 1) // TILE * TILE
        k.load(job, last)
        q.load(job, job.top)
        for row in range(last, 0, -TILE):
            k.load(job, row - TILE)
            v.load(job, row)
        v.load(job, 0)

    def consume(self, job: Job, me: int32, turns: Turns, q: Feed, k: Feed, v: Feed) -> wl.RegisterTensor:
        scores, total = self.accumulator([ROWS, TILE]), self.accumulator([ROWS, self.head_size])
        softmax, last = Softmax(self.head_size), (job.keys - 1) // TILE * TILE
        queries = self.load_shared(q.tiles[q.take(), me * ROWS : (me + 1) * ROWS])
        q.ring.release(0)

        k_stage = k.take()
        self.gemm(queries, k.tiles[k_stage].transpose(), scores, accumulate=False)
        scores.wait()
        k.ring.release(k_stage)
        end = self.minimum(job.top + me * ROWS + self.arange(ROWS)[:, None] + 1, job.keys) if self.causal else job.keys
        weights = softmax.weigh(self.where(self.arange(TILE) < end - last, scores.read(), -math.inf)).to(v.tiles.dtype)

        for _ in range(last // TILE):
            k_stage, v_stage = k.take(), v.take()
            for _ in turns.take(me):
                self.gemm(queries, k.tiles[k_stage].transpose(), scores, accumulate=False)
                self.gemm(weights, v.tiles[v_stage], total)
            scores.wait(1)
            k.ring.release(k_stage)
            next_weights = softmax.weigh(scores.read())
            total.wait()
            v.ring.release(v_stage)
            total.scale(softmax.decay)
            weights = next_weights.to(weights.dtype)

        v_stage = v.take()
        self.gemm(weights, v.tiles[v_stage], total)
        total.wait()
        v.ring.release(v_stage)
        return total.read() * self.reciprocal(self.sum(softmax.mass, dim=1, keepdim=True))

    def send(self, result: wl.RegisterTensor, staging: wl.SharedTensor, out: GlobalTensor, top: int32) -> None:
        self.tma.wait_group(0, read=True)
        self.sync()
        self.store_shared(staging, result.to(out.dtype))
        self.fence.proxy_async()
        self.sync()
        self.tma.shared_to_global(staging, out, [top, 0])
        self.tma.commit_group()


def main(device: str) -> None:
    q, k, v = (torch.randn(1, heads, 300, 128, device=device).bfloat16() for heads in (2, 1, 1))
    out = torch.empty_like(q)
    Attention(head_size=128, causal=True)(q, k, v, out)
    expected = torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=True)
    torch.testing.assert_close(out.float(), expected, rtol=1e-2, atol=1e-2)


if __name__ == "__main__":
    with wl.simulate(TARGETS[0]):  # affects only CPU tensors
        main("cuda" if torch.cuda.is_available() else "cpu")
