"""vLLM's block of experts, with its router and its exchanges between ranks, against plain torch."""

import pytest
import torch
from small_models import EXPERTS, SIZE, checkpoint
from worker import difference, load, on_two_ranks, step, worker


def routed(matrices, x, ids, shares):
    def expert(at, token):
        if at < 0:
            return torch.zeros(SIZE)
        gate, up, down = (matrices[f"1.mlp.experts.{at}.{part}_proj"] for part in ("gate", "up", "down"))
        return down @ (torch.nn.functional.silu(gate @ token) * (up @ token))

    rows = zip(x.float(), ids.tolist(), shares)
    return torch.stack([sum(share * expert(at, token) for at, share in zip(*rest)) for token, *rest in rows])


def tokens(count, seed=0):
    return torch.randn(count, SIZE, generator=torch.Generator().manual_seed(seed)).bfloat16()


def error_of_block(matrices, x, block=None):
    block = block or load().model.layers[1].mlp
    shares, ids = block.gate(x)[0].float().softmax(-1).topk(2)
    expected = routed(matrices, x, ids, shares)
    with step(len(x)):
        return difference(block(x), expected)


@pytest.mark.parametrize(
    ("name", "tolerance"),
    [("dense", 0.01), ("modelopt_nvfp4", 0.01), ("int8_rowwise", 0.03), ("fp8_static", 0.08), ("fp8_block", 0.08)],
)
def test_experts_give_the_weighted_sum(name, tolerance):
    folder, matrices = checkpoint(name)
    with worker(folder):
        assert error_of_block(matrices, tokens(3)) < tolerance


@pytest.mark.parametrize("split", ["tensor", "expert", "data and expert"])
def test_two_ranks_share_the_experts(split):
    def test(rank):
        block = load().model.layers[1].mlp
        assert block.experts.routed_experts.local_num_experts == (EXPERTS if split == "tensor" else EXPERTS // 2)
        assert error_of_block(matrices, tokens(3, seed=rank * ("data" in split)), block) < 0.015

    folder, matrices = checkpoint("awq")
    ranks = {"data_parallel_size" if "data" in split else "tensor_parallel_size": 2}
    on_two_ranks(test, folder, enable_expert_parallel="expert" in split, **ranks)


def test_padding_and_the_experts_of_other_ranks_add_nothing():
    def test(rank):
        layer, x = load().model.layers[1].mlp.experts.routed_experts, tokens(3)
        ids, shares = torch.tensor([[0, 3], [-1, -1], [2, 1]], dtype=torch.int32), torch.full((3, 2), 0.5)
        found = layer.forward_modular(x, shares, ids)
        assert difference(found, routed(matrices, x, ids.where(ids // 2 == rank, -1), shares)) < 0.01
        assert not found[1].any()

    folder, matrices = checkpoint("awq")
    on_two_ranks(test, folder, tensor_parallel_size=2, enable_expert_parallel=True)


def test_a_router_may_weigh_the_input_and_not_the_output():
    folder, matrices = checkpoint("dense")
    with worker(folder):
        layer, x = load().model.layers[1].mlp.experts.routed_experts, tokens(2)
        ids, shares = torch.tensor([[3], [1]], dtype=torch.int32), torch.tensor([[0.5], [0.25]])
        layer.apply_router_weight_on_input = True
        assert difference(layer.forward_modular(x, shares, ids), routed(matrices, x * shares, ids, shares**0)) < 0.01


@pytest.mark.parametrize("name", ["awq", "fp8_static", "nvfp4"])
def test_the_load_balancer_can_move_whole_experts(name):
    with worker(checkpoint(name)[0]):
        layer = load().model.layers[1].mlp.experts.routed_experts
        readers = layer.quant_method.gate_up, layer.quant_method.down
        before = [reader(layer).dequantize() for reader in readers]
        for tensor in layer.get_expert_weights():
            tensor.view(torch.uint8).copy_(tensor.view(torch.uint8).roll(1, 0))
        assert all(torch.equal(reader(layer).dequantize(), old.roll(1, 0)) for reader, old in zip(readers, before))
