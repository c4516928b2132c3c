"""Attention for decoding: one new token of each sequence looks at keys and values that lie in scattered pages.

There is little arithmetic, so the aim is to keep many loads in flight. Each sequence is cut into parts, a warp takes
one part for all the heads that share its keys, and a second kernel joins the parts. The host reads no length or page
number, so a CUDA graph can hold the call.
"""

import math

import torch
from torch import Tensor

import warploom as wl
from warploom import GlobalTensor, float32
from warploom.pipeline import Load, PageTable, pipelined

TOKENS = 16  # of one step
LOWEST = float32.limits[0]  # unlike minus infinity, it can be taken from itself


class AttendToPart(wl.Script):
    def __init__(self, head_size: int, group: int, page_size: int):
        self.head_size, self.group, self.page_size = head_size, group, page_size

    def __call__(
        self,
        q: GlobalTensor,  # [sequences, shared heads, group, head size]
        k: GlobalTensor,  # [pages, shared heads, page size, head size]
        v: GlobalTensor,
        table: GlobalTensor,  # [sequences, most pages]
        lengths: GlobalTensor,  # [sequences]
        means: GlobalTensor,  # [sequences, shared heads, parts, group, head size]
        log_masses: GlobalTensor,  # [sequences, shared heads, parts, group]
    ) -> None:
        rows, size = wl.cdiv(self.group, 16) * 16, self.head_size
        sequences, heads, parts, _ = log_masses.shape
        for cache in k, v:
            self.assume(cache.shape[1:] == (heads, self.page_size, size))
        self.assume(q.shape == (sequences, heads, self.group, size) and table.shape[0] == lengths.shape[0] == sequences)
        self.attrs.blocks, self.attrs.warps = [sequences, heads, parts], 1
        sequence, head, part = self.blockIdx
        length = self.clip(lengths[sequence].item(), 0, table.shape[1] * self.page_size)
        share = wl.cdiv(length, self.gridDim.z * TOKENS) * TOKENS
        start, end = part * share, min((part + 1) * share, length)
        scale = math.log2(math.e) / math.sqrt(size)

        q_tile = self.load_global(q[sequence, head], offsets=[0, 0], shape=[rows, size])
        total = self.register_tensor(dtype=float32, shape=[rows, size], init=0)
        peak = self.register_tensor(dtype=float32, shape=[rows, 1], init=LOWEST)
        mass = self.register_tensor(dtype=float32, shape=[rows, 1], init=0)
        pages = PageTable(table[sequence], end)  # tokens past the end, and pages that the cache lacks, read as zeros
        loads = [Load(x, [TOKENS, size], lambda step: [head, start + step * TOKENS, 0], rows=pages) for x in (k, v)]
        for step, (k_tile, v_tile) in enumerate(pipelined(max(0, wl.cdiv(end - start, TOKENS)), *loads, stages=3)):
            scores = self.dot(q_tile, self.load_shared(k_tile.transpose()))
            scores = self.where(start + step * TOKENS + self.arange(TOKENS) < end, scores, -math.inf)
            raised = self.maximum(peak, self.max(scores, dim=1, keepdim=True) * scale)
            weights, decay = self.approx.exp2(scores * scale - raised), self.approx.exp2(peak - raised)
            peak, mass = raised, mass * decay + self.sum(weights, dim=1, keepdim=True)
            total = self.dot(weights.to(v.dtype), self.load_shared(v_tile), total * decay)
        mass = self.where(mass == 0, 1, mass)  # an empty part gives zeros, with the lowest weight
        self.store_global(means[sequence, head, part], total * self.reciprocal(mass), offsets=[0, 0])
        self.store_global(log_masses[sequence, head, part], (peak + self.log2(mass))[:, 0], offsets=[0])


class JoinParts(wl.Script):
    def __call__(self, means: GlobalTensor, log_masses: GlobalTensor, out: GlobalTensor, parts: int, size: int) -> None:
        sequences, heads, group, _ = out.shape
        self.attrs.blocks, self.attrs.warps = [sequences, heads, group], 1
        sequence, head, member = self.blockIdx
        logs = self.load_global(log_masses[sequence, head], offsets=[0, member], shape=[parts, 1])
        tile = self.load_global(means[sequence, head, :, member], offsets=[0, 0], shape=[parts, size])
        weights = self.exp2(logs - self.max(logs, dim=0))
        mean = self.sum(tile * weights, dim=0) / self.sum(weights, dim=0)
        self.store_global(out[sequence, head, member], mean.to(out.dtype), offsets=[0])


class PagedAttention:
    """`q` is [sequences, heads, head size], and the caches are [pages, shared heads, page size, head size] with any
    strides. `table` lists each sequence's pages in int32, and `lengths` its tokens. An empty sequence gives zeros."""

    def __init__(self, head_size: int, group: int, page_size: int, parts: int = 8):
        self.attend, self.join = AttendToPart(head_size, group, page_size), JoinParts()
        self.parts = parts

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, table: Tensor, lengths: Tensor) -> Tensor:
        grouped = q.view(len(q), k.shape[1], q.shape[1] // k.shape[1], q.shape[2])
        sequences, heads, group, size = grouped.shape
        means = q.new_empty(sequences, heads, self.parts, group, size, dtype=torch.float32)
        log_masses, out = means.new_empty(means.shape[:-1]), q.new_empty(grouped.shape)
        self.attend(grouped, k, v, table, lengths, means, log_masses)
        self.join(means, log_masses, out, self.parts, size)
        return out.flatten(1, 2)


def main(device: str) -> None:
    q = torch.randn(2, 8, 128, device=device).bfloat16()
    k, v = torch.randn(2, 6, 2, 32, 128, device=device).bfloat16()
    table = torch.tensor([[4, 0, 2], [5, -1, -1]], dtype=torch.int32, device=device)
    lengths = torch.tensor([90, 7], dtype=torch.int32, device=device)
    out = PagedAttention(head_size=128, group=4, page_size=32, parts=2)(q, k, v, table, lengths)
    for sequence, length in enumerate(lengths):
        keys, values = (cache[table[sequence]].transpose(0, 1).flatten(1, 2)[:, :length].float() for cache in (k, v))
        expected = torch.nn.functional.scaled_dot_product_attention(q[sequence].view(2, 4, 128).float(), keys, values)
        torch.testing.assert_close(out[sequence].float(), expected.flatten(0, 1), rtol=1e-2, atol=1e-2)


if __name__ == "__main__":
    with wl.simulate():  # affects only CPU tensors
        main("cuda" if torch.cuda.is_available() else "cpu")
