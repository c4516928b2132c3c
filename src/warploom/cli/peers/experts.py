"""The expert block with each peer's grouped products. Where a peer has several ways, it runs in its fastest."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from warploom.cli.mixtures import Mixture
from warploom.cli.peers.glue import Sort, add_up, prepare
from warploom.cli.problems import GROUP, pack_nibbles
from warploom.runtime import timing

# Takes the product's number, its input and that input's scales, its output, and the routing's ids and weights.
Product = Callable[[int, Tensor, Tensor | None, Tensor, Tensor, Tensor], object]


def _block(
    p: Mixture,
    product: Product,
    sorts: Sequence[Sort],
    sorted_rows: bool = False,
    scales_by_column: bool = False,
    gates: bool = False,
) -> partial[Tensor]:
    """Products take `sorted_rows`, or else gather tokens and write by slot. The first may apply the gate itself."""
    places, rows = (sorts[0].places, sorts[0].rows) if sorted_rows else (None, p.slots)

    def operand(count: int, k: int) -> tuple[Tensor, Tensor | None]:
        if p.w_bits != 8:
            return p.x.new_zeros(count, k), None
        scales = torch.ones(count, k // GROUP, device=p.x.device)
        return p.x.new_zeros(count, k).to(torch.float8_e4m3fn), scales.T.contiguous().T if scales_by_column else scales

    first = operand(rows if sorted_rows else len(p.x), p.hidden) if sorted_rows or p.w_bits == 8 else (p.x, None)
    second = operand(sorts[0].rows if gates else rows, p.width)
    sums, results, out = p.x.new_zeros(rows, 2 * p.width), p.x.new_zeros(rows, p.hidden), p.output()

    def run(expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        for sort in sorts:
            sort(expert_ids)
        if first[0] is not p.x:
            prepare(p.x, *first, places)
        product(0, *first, second[0] if gates else sums, expert_ids, expert_weights)
        if not gates:
            prepare(sums, *second, places)
        product(1, *second, results, expert_ids, expert_weights)
        return add_up(results, expert_weights, places, out)

    return partial(run, **p.routings[0])


def _fastest(p: Mixture, ways: Sequence[partial[Tensor]]) -> partial[Tensor]:
    if len(ways) == 1:
        return ways[0]
    times = timing.compare({str(at): p.rotating(way) for at, way in enumerate(ways)}, 2 if p.crowded else p.sets, 1)
    return ways[int(min(times, key=times.__getitem__))]


def by_sglang(p: Mixture) -> partial[Tensor] | None:
    """Its int4 kernel is left out: that takes over four times as long as Humming's."""
    if p.w_bits == 4:
        return None
    from sglang.kernels.ops.moe.fused_moe_triton_kernels import invoke_fused_moe_kernel

    fp8 = p.w_bits == 8
    if fp8:
        weights = [(weight.parts["values"], weight.parts["scales"]) for weight in p.weights]
    else:  # it gates in its epilogue if gate and up rows take turns
        weights = [(p.weights[0].unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2), None), (p.weights[1], None)]

    def way(*tilings: tuple[int, ...]) -> partial[Tensor]:
        sort, tma = Sort(p.ids, p.experts, tilings[0][0]), p.crowded and not fp8
        names = "BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages"

        def product(at: int, x: Tensor, scales: Tensor | None, out: Tensor, ids: Tensor, shares: Tensor) -> None:
            operands = x, weights[at][0], None, out, scales, weights[at][1], None
            routing = shares, ids, sort.sources, sort.experts, sort.total, False, 1 if at else p.chosen
            invoke_fused_moe_kernel(
                *operands,
                *routing,
                dict(zip(names, tilings[at])),
                compute_type=tl.bfloat16,
                use_fp8_w8a8=fp8,
                use_int8_w8a8=False,
                use_int8_w8a16=False,
                use_int4_w4a16=False,
                per_channel_quant=False,
                block_shape=[GROUP, GROUP] if fp8 else None,
                filter_expert=False,
                fuse_swiglu=not (at or fp8),
                c_sorted=tma and not at,
                a_use_tma=tma and at == 1,
                b_use_tma=tma,
            )

        return _block(p, product, [sort], gates=not fp8)

    if p.crowded and not fp8:
        pairs = [[(128, 256, 64, 16, 8, 4)] * 2, [(128, 128, 64, 1, 8, 3), (128, 128, 64, 1, 4, 3)]]
    elif p.slots > 16 * p.experts:
        pairs = [[(64, 128, 128, 16, 4 if fp8 else 8, stages)] * 2 for stages in (3, 4)]
    else:
        usual, narrow = (16, 64, 128, 1, 4, 5 if fp8 else 4), (16, 32, 128 if fp8 else 256, 1, 4, 5)
        pairs = [[usual, usual], [narrow, usual], [usual, (16, 64, 128, 1, 4, 3) if fp8 else (16, 128, 128, 16, 4, 2)]]
    return _fastest(p, [way(*pair) for pair in pairs])


def by_humming(p: Mixture) -> partial[Tensor] | None:
    if p.w_bits == 16:
        return None
    from humming.tune import get_heuristics_config

    layers = [_humming_layer(p, weight) for weight in p.weights]

    def way(layout: str) -> partial[Tensor]:
        tunings = [get_heuristics_config(layer.humming_config, shape_m=p.slots, gemm_type=layout) for layer in layers]
        heights = [tuning["block_shape"][0] if layout == "indexed" else 1 for tuning in tunings]
        sorts = {height: Sort(p.ids, p.experts, height, ends=height == 1) for height in heights}

        def product(at: int, x: Tensor, scales: Tensor | None, out: Tensor, *_: Tensor) -> None:
            sort = sorts[heights[at]]
            lists = {"sorted_ids": sort.sources, "expert_ids": sort.experts, "num_tokens_padded": sort.total}
            layers[at](
                x,
                outputs=out,
                input_scale=scales,
                **(lists | {"top_k": 1 if at else p.chosen} if layout == "indexed" else {"expert_layout": sort.ends}),
                valid_shape_m=p.slots,
                compute_config=json.dumps({"gemm_type": layout}),
                tuning_config=json.dumps(tunings[at] | {"use_pdl": True}),
            )

        return _block(p, product, list(sorts.values()), sorted_rows=layout != "indexed")

    return _fastest(p, [way(layout) for layout in ["indexed"] + ["grouped_contiguous"] * (p.slots > 16 * p.experts)])


def _humming_layer(p: Mixture, weight: Any) -> Any:
    from humming.layer import HummingLayer

    if p.w_bits == 8:
        activations = {"dtype": "float8e4m3", "group_size": GROUP}
        options = {"weight_config": activations | {"group_size_n": GROUP}, "input_config": activations}
        tensors = {"weight": weight.parts["values"].view(torch.int32), "weight_scale": weight.parts["scales"]}
    else:
        options = {"weight_config": {"dtype": "uint4", "group_size": GROUP, "has_zero_point": True}}
        each = (weight[expert].unpack() for expert in range(p.experts))
        parts = zip(*((pack_nibbles(one.codes), one.scales, pack_nibbles(one.zeros.T).T) for one in each))
        tensors = dict(zip(("weight", "weight_scale", "zero_point"), map(torch.stack, parts)))
    with p.x.device:
        layer = HummingLayer(*weight.shape[1:], num_experts=p.experts, torch_dtype=p.dtype, **options)
    layer.load_from_tensors(tensors)
    layer.transform()
    return layer


def by_deepgemm(p: Mixture) -> partial[Tensor] | None:
    """Only with FP8 weights and many rows for each expert is it ever the fastest peer."""
    if p.w_bits != 8 or not p.crowded:
        return None
    import deep_gemm

    sort = Sort(p.ids, p.experts, 128, ends=True)

    def product(at: int, x: Tensor, scales: Tensor | None, out: Tensor, *_: Tensor) -> None:
        deep_gemm.set_pdl(True)
        deep_gemm.set_mk_alignment_for_contiguous_layout(sort.height)
        weight = p.weights[at].parts["values"], p.weights[at].parts["scales"]
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous((x, scales), weight, out, sort.ends[1:], use_psum_layout=True)

    return _block(p, product, [sort], sorted_rows=True, scales_by_column=True)
