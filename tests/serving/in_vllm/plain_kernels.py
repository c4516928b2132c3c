"""Plain torch in the place of vLLM's own compiled kernels, which need a real GPU. None of them is a product."""

import torch
from vllm import _custom_ops
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl


class Backend(AttentionBackend):
    get_name = staticmethod(lambda: "CUSTOM")
    get_impl_cls = staticmethod(lambda: Attention)
    get_builder_cls = staticmethod(lambda: None)


class Attention(AttentionImpl):
    """Causal, over one whole sequence, with no cache."""

    def __init__(self, heads, head_size, scale, *args, sinks=None, **kwargs):
        self.scale, self.sinks = scale, sinks

    def forward(self, layer, query, key, value, *args, output, **kwargs):
        key, value = (part.float().repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
        scores = torch.einsum("qhd,khd->hqk", query.float(), key) * self.scale
        scores += torch.full_like(scores, -torch.inf).triu(1)
        sinks = torch.full([len(scores)], -torch.inf) if self.sinks is None else self.sinks.float()
        shares = torch.cat([scores, sinks[:, None, None].expand(-1, len(query), 1)], -1).softmax(-1)[..., :-1]
        return output.copy_(torch.einsum("hqk,khd->qhd", shares, value))


class Communicator(CpuCommunicator):
    """For ranks with equal numbers of tokens."""

    def all_gatherv(self, tensors, dim, sizes):
        return [self.all_gather(tensor, dim) for tensor in tensors]

    def reduce_scatterv(self, tensor, dim, sizes):
        return self.all_reduce(tensor.clone()).split(sizes, dim)[self.rank_in_group]


def topk_softmax(weights, ids, _, logits, renormalize=False, **options):
    shares, chosen = logits.float().softmax(-1).topk(ids.shape[1])
    weights.copy_(shares / shares.sum(-1, keepdim=True) if renormalize else shares)
    ids.copy_(chosen)


def vocab_parallel_embedding(ids, table, first, end, *added):
    return table[(ids - first).clamp(0, len(table) - 1)] * ((first <= ids) & (ids < end))[:, None]


def scaled_fp8_quant(values, scale):
    return (values.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


for kernel in topk_softmax, vocab_parallel_embedding, scaled_fp8_quant:
    setattr(_custom_ops, kernel.__name__, kernel)
torch.library.define("_C::silu_and_mul", "(Tensor! out, Tensor x) -> ()")  # layers look it up, and then do without
for format, least in ("fp8", 89), ("block_fp8", 90), ("fp4", 100):
    setattr(torch.ops._C, f"cutlass_scaled_mm_supports_{format}", least.__le__)
torch.accelerator.empty_cache = torch.accelerator.max_memory_allocated = lambda *device: 0
