"""Flash attention for every GPU. Tensors are [batch, heads, length, head size], and heads may share keys and values."""

import math

import torch

import warploom as wl
from warploom import GlobalTensor, float32
from warploom.pipeline import Load, pipelined


class Attention(wl.Script):
    def __init__(self, head_size: int, causal: bool = False):
        self.head_size, self.causal = head_size, causal

    def __call__(self, q: GlobalTensor, k: GlobalTensor, v: GlobalTensor, out: GlobalTensor) -> None:
        rows, size = 128, self.head_size
        columns = 128 if self.shared_bytes_left >= 5 * rows * size * q.dtype.nbytes else 64  # q, and two stages
        batches, heads, queries, _ = q.shape
        self.assume(q.shape == out.shape and k.shape == v.shape and k.shape[0] == batches and k.shape[2] > 0)
        self.assume(q.shape[3] == size and k.shape[3] == size)
        self.attrs.blocks, self.attrs.warps = [wl.cdiv(queries, rows), heads, batches], 8
        block, head, batch = self.blockIdx
        top = (self.gridDim.x - 1 - block) * rows  # a causal mask leaves the last rows most work, so they go first
        keys = min(k.shape[2], top + rows) if self.causal else k.shape[2]
        scale = math.log2(math.e) / math.sqrt(size)  # so that powers of 2 serve for those of e

        q_tile = self.shared_tensor(dtype=q.dtype, shape=[rows, size])
        self.store_shared(q_tile, self.load_global(q[batch, head], offsets=[top, 0], shape=[rows, size]))
        shared_head = head * k.shape[1] // heads
        loads = [Load(x[batch, shared_head], [columns, size], lambda step: [step * columns, 0]) for x in (k, v)]

        products, total = self.accumulator([rows, columns]), self.accumulator([rows, size])
        peak = self.register_tensor(dtype=float32, shape=[rows, 1], init=-math.inf)  # each row's largest score so far
        mass = self.register_tensor(dtype=float32, shape=[rows, 8], init=0)  # and its weights' sum, in 8 parts
        for step, (k_tile, v_tile) in enumerate(pipelined(wl.cdiv(keys, columns), *loads, stages=3)):
            self.gemm(q_tile, k_tile.transpose(), products, accumulate=False, policy="row")
            products.wait()
            scores, left = products.read(), step * columns
            if left + columns > (min(top, keys) if self.causal else keys):
                end = self.minimum(top + self.arange(rows)[:, None] + 1, keys) if self.causal else keys
                scores = self.where(self.arange(columns) < end - left, scores, -math.inf)
            raised = self.maximum(peak, self.max(scores, dim=1, keepdim=True) * scale)
            weights, decay = self.approx.exp2(scores * scale - raised), self.approx.exp2(peak - raised)
            peak, mass = raised, mass * decay + self.sum(weights.reshape(rows, columns // 8, 8), dim=1)
            total.scale(decay)
            self.gemm(weights.to(v.dtype), v_tile, total, policy="row")
        result = total.read() * self.reciprocal(self.sum(mass, dim=1, keepdim=True))
        self.store_global(out[batch, head], result.to(out.dtype), offsets=[top, 0])


def main(device: str) -> None:
    q, k, v = (torch.randn(1, heads, 150, 128, device=device).bfloat16() for heads in (2, 1, 1))
    out = torch.empty_like(q)
    Attention(head_size=128, causal=True)(q, k, v, out)
    expected = torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=True)
    torch.testing.assert_close(out.float(), expected, rtol=1e-2, atol=1e-2)


if __name__ == "__main__":
    with wl.simulate():  # affects only CPU tensors
        main("cuda" if torch.cuda.is_available() else "cpu")
