"""Who runs in each suite of the benchmark, and how each is called.

A contender turns a problem into a `partial` that returns the product. Every tensor that it touches is among the
partial's arguments, so a deep copy is the same call on other memory. A peer that sits a problem out gives None.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

import warploom as wl
from warploom.cli.mixtures import Mixture, by_torch, by_warploom
from warploom.cli.problems import GROUP, W4A16, Batched, Fp8, Problem, Stored, W4A16Bf16
from warploom.cli.results import BASELINE, OURS, baseline_of
from warploom.cli.shapes import KINDS, Shape
from warploom.gemm.formats.rowwise import Int8Pairs
from warploom.ops.products import FP8_LINEAR
from warploom.ops.routes import Product, Recipe
from warploom.runtime.program import View

Ours = Callable[[Any], "partial[Tensor]"]
Contender = Callable[[Any], "partial[Tensor] | None"]


@dataclass(frozen=True)
class Suite:
    problem: Callable[[Shape, str], Problem]
    ours: dict[str, Ours]
    vendor: dict[str, Contender]  # through torch; the first is the baseline, always the 16-bit product
    optional: dict[str, dict[str, Contender]] = field(default_factory=dict)  # by the module that they need

    def installed(self) -> dict[str, Contender]:
        return {
            name: peer for module, peers in self.optional.items() if find_spec(module) for name, peer in peers.items()
        }

    def contenders(self, peers: bool) -> dict[str, Contender]:
        return {**self.ours, **(self.vendor | self.installed() if peers else dict([*self.vendor.items()][:1]))}


def _dense(p: Problem) -> partial[Tensor]:
    return partial(wl.linear, p.x, p.w, out=p.output())


def _w4a16(p: W4A16) -> partial[Tensor]:
    return partial(wl.linear, p.x, wl.load_weight(p.gptq, p.gptq_config), out=p.output())


def _fp8(p: Fp8) -> partial[Tensor]:
    return partial(wl.fp8_linear, p.x8, p.x_scale, p.w8, p.w_scale, out=p.output())


def _fp8_from_bf16(p: Fp8) -> partial[Tensor]:
    return partial(wl.linear, p.x, wl.quantize(p.w, "fp8"), out=p.output())


def _stored(p: Stored) -> partial[Tensor]:
    return partial(wl.linear, p.x, wl.load_weight(p.tensors, p.config), out=p.output())


def _fp8_rows(p: Stored) -> partial[Tensor]:
    return partial(wl.fp8_linear, p.x8, p.x_scale, p.tensors["weight"], p.tensors["weight_scale"], out=p.output())


def _int8_rows(p: Stored) -> partial[Tensor]:
    """No public call takes int8 activations. This is the product of `wl.linear`, without its quantiser."""

    def run(x: Tensor, x_scale: Tensor, w: Tensor, w_scale: Tensor, out: Tensor) -> Tensor:
        return _INT8_PRODUCT.launch((x, x_scale, w, w_scale, out), (out.dtype,))

    return partial(run, p.x8, p.x_scale, p.tensors["weight"], p.tensors["weight_scale"], out=p.output())


class _Int8Product(Product):
    names, row_operands = ["x", "x_scale", "w", "w_scale"], 2

    def check(self, *_: Tensor) -> None:
        """The benchmark made them."""

    def recipe(self, *views: View) -> Recipe:
        steps, problem = FP8_LINEAR.recipe(*views)
        return steps, problem._replace(format=Int8Pairs())


_INT8_PRODUCT = _Int8Product()


def _batched(p: Batched) -> partial[Tensor]:
    return partial(wl.matmul, p.x, p.w.mT, out=p.output(), out_dtype=p.out_dtype)


def _ours(contender: Ours) -> dict[str, Ours]:
    """With default settings, and without dependent launch."""

    def serial(p: Problem) -> partial[Tensor]:
        call = contender(p)
        return partial(_without_dependent_launch, call.func, *call.args, **call.keywords)

    return {OURS: contender, f"{OURS}-no-pdl": serial}


def _without_dependent_launch(function: Callable[..., Tensor], *args: Any, **keywords: Any) -> Tensor:
    with wl.dependent_launch(False):
        return function(*args, **keywords)


def _cublas(p: Problem) -> partial[Tensor]:
    return partial(torch.matmul, p.x, p.w.T, out=p.output())


def _cublas_batched(p: Batched) -> partial[Tensor]:
    return partial(torch.bmm, p.x, p.w.mT, out_dtype=p.out_dtype, out=p.output())


def _scaled_mm(p: Fp8) -> partial[Tensor]:
    return partial(torch._scaled_mm, p.x8, p.w8.T, p.x_scale, p.w_scale.T, out_dtype=p.out_dtype, out=p.output())


def _scaled_mm_rows(p: Stored, fast: bool) -> partial[Tensor]:
    operands = p.x8, p.tensors["weight"].T, p.x_scale, p.tensors["weight_scale"].T
    return partial(torch._scaled_mm, *operands, out_dtype=p.out_dtype, use_fast_accum=fast, out=p.output())


def _deepgemm(p: Problem, pdl: bool) -> partial[Tensor]:
    import deep_gemm

    gemm = deep_gemm.fp8_gemm_nt if isinstance(p, Fp8) else deep_gemm.bf16_gemm_nt
    x, w = ((p.x8, p.x_scale), (p.w8, p.w_scale)) if isinstance(p, Fp8) else (p.x, p.w)

    def run(x: object, w: object, out: Tensor) -> Tensor:
        deep_gemm.set_pdl(pdl)
        gemm(x, w, out, compiled_dims="nk")
        return out

    return partial(run, x, w, out=p.output())


def _humming_w4a16(p: W4A16, pdl: bool) -> partial[Tensor]:
    layer = _humming_layer(p, p.gptq, weight_config=p.gptq_config)
    return _humming_call(p, layer, pdl, inputs=p.x)


def _humming_fp8(p: Fp8, pdl: bool) -> partial[Tensor]:
    layer = _humming_layer(
        p,
        {"weight": p.w8.view(torch.int32), "weight_scale": p.w_scale[: p.n // GROUP]},
        weight_config={"dtype": "float8e4m3", "group_size": GROUP, "group_size_n": GROUP},
        input_config={"dtype": "float8e4m3", "group_size": GROUP},
        pad_n_to_multiple=GROUP,
    )
    if p.n % GROUP:  # it loads no scale for the last, partial block
        layer.weight_scale.data.copy_(p.w_scale.T)
    return _humming_call(p, layer, pdl, inputs=p.x8, input_scale=p.x_scale.contiguous())


def _humming_stored(p: Stored, pdl: bool) -> partial[Tensor]:
    """With 8-bit activations, the product alone."""
    if p.w_bits == 4:
        group = p.k // p.tensors["weight_scale"].shape[1]
        weights = {"dtype": "float4e2m1", "group_size": group, "scale_dtype": "float8e8m0"}
        tensors = {"weight": p.tensors["weight_packed"], "weight_scale": p.tensors["weight_scale"]}
        if "weight_global_scale" in p.tensors:
            weights |= {"scale_dtype": "float8e4m3", "scale_2_type": "tensor"}
            tensors["weight_scale_2"] = 1 / p.tensors["weight_global_scale"]
        else:
            tensors["weight_scale"] = tensors["weight_scale"].view(torch.float8_e8m0fnu)
    elif "weight_packed" in p.tensors:
        weights = {"dtype": "int8", "group_size": GROUP}
        tensors = {"weight": p.tensors["weight_packed"], "weight_scale": p.tensors["weight_scale"]}
    else:
        floats = (codes := p.tensors["weight"]).is_floating_point()
        weights = {"dtype": "float8e4m3" if floats else "int8"}
        tensors = p.tensors | {"weight": codes if floats else codes.view(torch.uint8) ^ 0x80}
    tensors["weight"] = tensors["weight"].view(torch.int32)
    if not hasattr(p, "x8"):
        return _humming_call(p, _humming_layer(p, tensors, weight_config=weights), pdl, inputs=p.x)
    layer = _humming_layer(p, tensors, weight_config=weights, input_config=dict(weights))
    return _humming_call(p, layer, pdl, inputs=p.x8, input_scale=p.x_scale)


def _humming_layer(p: Problem, tensors: dict[str, Tensor], **options: Any) -> Any:
    from humming.layer import HummingLayer

    layer = HummingLayer(p.n, p.k, torch_dtype=p.dtype, **options).cuda()
    layer.load_from_tensors(tensors)
    layer.transform()
    return layer


def _humming_call(p: Problem, layer: Any, pdl: bool, **inputs: Tensor) -> partial[Tensor]:
    from humming.forward import humming_forward
    from humming.tune import get_heuristics_config

    config = layer.humming_config
    tuning = json.dumps(get_heuristics_config(config, shape_m=p.m) | {"use_pdl": pdl})

    def run(out: Tensor, **tensors: Tensor) -> Tensor:
        humming_forward(config, outputs=out, tuning_config=tuning, **tensors)
        return out

    return partial(run, out=p.output(), **inputs, **layer.state_dict())


def _triton(p: Batched) -> partial[Tensor]:
    from warploom.cli.peers.batched import batched_matmul

    return partial(batched_matmul, p.x, p.w, out=p.output())


def _with_and_without_pdl(name: str, peer: Callable[..., partial[Tensor]]) -> dict[str, Contender]:
    return {name: partial(peer, pdl=False), f"{name}-pdl": partial(peer, pdl=True)}


def _experts(peer: str) -> dict[str, Contender]:
    return {peer: lambda p: getattr(import_module("warploom.cli.peers.experts"), f"by_{peer}")(p)}


_EXPERTS = {"sglang": _experts("sglang"), "humming": _experts("humming"), "deep_gemm": _experts("deepgemm")}
_HUMMING_STORED = {"humming": _with_and_without_pdl("humming", _humming_stored)}
_DEEPGEMM = _with_and_without_pdl("deepgemm", _deepgemm)

SUITES = {
    "dense": Suite(Problem, _ours(_dense), {BASELINE: _cublas}, {"deep_gemm": _DEEPGEMM}),
    "w4a16": Suite(
        W4A16, _ours(_w4a16), {BASELINE: _cublas}, {"humming": _with_and_without_pdl("humming", _humming_w4a16)}
    ),
    "fp8": Suite(
        Fp8,
        _ours(_fp8) | {f"{OURS}-from-bf16": _fp8_from_bf16},
        {BASELINE: _cublas, "scaled-mm": _scaled_mm},
        {"deep_gemm": _DEEPGEMM, "humming": _with_and_without_pdl("humming", _humming_fp8)},
    ),
    "batched": Suite(Batched, _ours(_batched), {BASELINE: _cublas_batched}, {"triton": {"triton": _triton}}),
    "unaligned": Suite(Problem, {OURS: _dense}, {BASELINE: _cublas}),
    "moe": Suite(Mixture, {OURS: by_warploom}, {baseline_of("moe"): by_torch}, _EXPERTS),
    **{kind: Suite(partial(Stored, kind), {OURS: _stored}, {BASELINE: _cublas}, _HUMMING_STORED) for kind in KINDS},
    "draw-dense": Suite(Problem, {OURS: _dense}, {BASELINE: _cublas}),
    "draw-int4": Suite(W4A16Bf16, {OURS: _w4a16}, {BASELINE: _cublas}),
    "draw-fp8": Suite(Fp8, {OURS: _fp8_from_bf16}, {BASELINE: _cublas}),
    "draw-moe": Suite(partial(Mixture, skew=1), {OURS: by_warploom}, {baseline_of("moe"): by_torch}, _EXPERTS),
}
SUITES["int8_rowwise"].ours[f"{OURS}-product-alone"] = _int8_rows
SUITES["fp8_rowwise"].ours[f"{OURS}-product-alone"] = _fp8_rows
SUITES["fp8_rowwise"].vendor.update(
    {"scaled-mm": partial(_scaled_mm_rows, fast=False), "scaled-mm-fast": partial(_scaled_mm_rows, fast=True)}
)
