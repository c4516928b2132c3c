"""Two real processes over gloo. This file is also the program that each of them runs."""

import os
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from architectures import dequantized_moe
from checkpoints import read_layer
from tiny_models import FAMILIES, logits, reference_gated_linear, reference_linear, tiny_llama, tiny_mixture
from torch.distributed.device_mesh import init_device_mesh

from warploom import ops
from warploom.errors import ArgumentError
from warploom.nn import ColumnParallelLinear, Linear, RowParallelLinear, parallelize_model, quantize_model, warm_up
from warploom.quant import load_weight


def whole_models_agree(mesh):
    for kind, changes in (None, {}), ("int4", {"intermediate_size": 576}), ("fp8", {"tie_word_embeddings": True}):
        model = tiny_llama(attention_bias=True, mlp_bias=True, **changes)
        if kind:
            quantize_model(model, kind, progress=False)
        expected = logits(model)
        block = parallelize_model(model, mesh).model.layers[0]
        assert block.self_attn.q_proj.weight.shape == (128, 256) and block.self_attn.o_proj.weight.shape == (256, 128)
        assert isinstance(model.lm_head, ColumnParallelLinear) != model.config.tie_word_embeddings
        torch.testing.assert_close(logits(model), expected, atol=3e-3, rtol=0)

    calls = []
    ops.warm_up = lambda weights, dtype, out_dtype=None: calls.append((len(weights), out_dtype))
    warm_up(model)
    assert calls == [(5, None), (2, torch.float32)]


def experts_agree(mesh):
    for family, kind in zip(FAMILIES, ["int4", None, "nvfp4", "mxfp4"]):
        for style, shape in ("by_expert", (2, 128, 128)), ("by_width", (4, 128, 64)):
            model = tiny_mixture(family, intermediate_size=128)
            expected = logits(quantize_model(model, kind, progress=False) if kind else model)
            block = parallelize_model(model, mesh, experts=style).model.layers[0].mlp.experts
            assert tuple(block.weights.down.shape) == shape
            torch.testing.assert_close(logits(model), expected, atol=3e-3, rtol=0)
    model = quantize_model(tiny_mixture("qwen3_moe"), "fp8", skip="self_attn", progress=False)
    with pytest.raises(ArgumentError, match=r"mlp.experts': shares of 64 columns .* not multiples of 128"):
        parallelize_model(model, mesh, experts="by_width")


def reordered_groups_are_sharded(mesh):
    layer = Linear(load_weight(*read_layer("gptq_v1_sym_g128_descact")[:2]), torch.arange(128.0))
    x = torch.randn(2, 3, 512, generator=torch.Generator().manual_seed(0))
    for shard in (
        RowParallelLinear(layer, mesh, split_input=True),
        ColumnParallelLinear(layer, mesh, gather_output=True),
    ):
        shard.load_state_dict(shard.state_dict())
        torch.testing.assert_close(shard(x), layer(x))


def impossible_cuts_are_refused_by_both(mesh):
    model = quantize_model(tiny_llama(intermediate_size=384), "fp8", progress=False)
    with pytest.raises(ArgumentError, match=r"'model.layers.0.mlp.gate_proj': shares of 192 .* FP8 blocks"):
        parallelize_model(model, mesh)
    assert type(model.model.layers[0].self_attn.q_proj) is Linear
    with pytest.raises(ArgumentError, match=r"1 heads \(num_key_value_heads\) do not divide among 2"):
        parallelize_model(tiny_llama(num_key_value_heads=1), mesh)
    with pytest.raises(ArgumentError, match="'fc' names no module"):
        parallelize_model(model, mesh, {"fc": "colwise"})


def test_two_processes(tmp_path):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, __file__, (tmp_path / "store").as_uri()]
    workers = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(2)]
    try:
        assert [worker.wait(timeout=300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()


if __name__ == "__main__":
    ops.linear, ops.moe = reference_linear, dequantized_moe
    ops.gated_linear = reference_gated_linear
    dist.init_process_group("gloo", sys.argv[1], timedelta(seconds=120), world_size=2, rank=int(sys.argv[2]))
    mesh = init_device_mesh("cpu", (2,))
    for check in whole_models_agree, experts_agree, reordered_groups_are_sharded, impossible_cuts_are_refused_by_both:
        check(mesh)
    dist.destroy_process_group()
