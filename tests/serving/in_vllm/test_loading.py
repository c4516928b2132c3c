"""What vLLM's loaders read reaches our kernels exactly."""

import pytest
import torch
from small_models import EXPERTS, FORMATS, checkpoint, dense
from vllm.model_executor.model_loader.reload.inplace import reload_weights
from worker import kernel_of, load, on_two_ranks, worker

LINEAR = {
    "self_attn.qkv_proj": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "self_attn.o_proj": ["self_attn.o_proj"],
    "mlp.gate_up_proj": ["mlp.gate_proj", "mlp.up_proj"],
    "mlp.down_proj": ["mlp.down_proj"],
}


def check_weights(model, name, matrices, rank=0, ranks=1):
    def shard(prefix, parts):
        return torch.cat([matrices[prefix + part].chunk(ranks, dim=0 if len(parts) > 1 else 1)[rank] for part in parts])

    def check(layer, weights, expected):
        assert all(torch.equal(dense(weight), each) for weight, each in zip(weights, expected, strict=True))
        storages = {p.untyped_storage().data_ptr(): p.untyped_storage().nbytes() for p in layer.parameters()}
        assert sum(storages.values()) < 1.07 * sum(weight.nbytes for weight in weights)  # the originals are gone

    for fused, parts in LINEAR.items() if FORMATS[name].kernel else ():
        layer = model.model.layers[0].get_submodule(fused)
        kernel = kernel_of(layer)
        assert type(kernel).__name__ == FORMATS[name].kernel
        check(layer, [kernel.weight(layer)], [shard("0.", parts)])
    layer = model.model.layers[1].mlp.experts.routed_experts
    assert kernel_of(layer).__name__ == "WarploomExperts"
    expected = (
        torch.stack([shard(f"1.mlp.experts.{expert}.", parts) for expert in range(EXPERTS)])
        for parts in (["gate_proj", "up_proj"], ["down_proj"])
    )
    check(layer, [layer.quant_method.gate_up(layer), layer.quant_method.down(layer)], expected)


@pytest.mark.parametrize("name", FORMATS)
def test_each_of_two_ranks_holds_its_shard_and_no_more(name):
    folder, matrices = checkpoint(name)
    on_two_ranks(lambda rank: check_weights(load(), name, matrices, rank, 2), folder, tensor_parallel_size=2)


@pytest.mark.parametrize("mode", ["direct", "layerwise"])
@pytest.mark.parametrize("name", ["awq", "int4", "fp8_static", "fp8_block", "int8_rowwise", "fp8_weight_only", "nvfp4"])
def test_new_weights_are_reloaded_where_cuda_graphs_read_the_old(name, mode, monkeypatch):
    if (name, mode) == ("fp8_static", "layerwise"):
        pytest.skip("vLLM miscounts the experts' input scales, and ends their layer before its last tensor has come")
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    folder, matrices = checkpoint(name, seed=1)
    with worker(checkpoint(name)[0]) as config:
        model = load()
        addresses = {key: parameter.data_ptr() for key, parameter in model.named_parameters()}
        reload_weights(config, model, None, str(folder), is_checkpoint_format=True)
        check_weights(model, name, matrices)
        assert {key: parameter.data_ptr() for key, parameter in model.named_parameters()} == addresses
