import copy

import pytest
import torch
from checkpoints import read_layer

from warploom.errors import ArgumentError, CheckpointError, Error
from warploom.nn import Linear
from warploom.quant import load_weight, quantize, save_weight

every_kind = pytest.mark.parametrize("kind", ["dense", "int4", "fp8", "act-order"])


def make(kind, seed=0):
    torch.manual_seed(seed)
    weight = torch.randn(128, 512).half()
    if kind == "act-order":
        tensors, config, _ = read_layer("gptq_v1_sym_g128_descact")
        weight = load_weight({**tensors, "g_idx": tensors["g_idx"][torch.randperm(512)]}, config)
    elif kind != "dense":
        weight = quantize(weight, kind)
    return Linear(weight, torch.randn(128).half())


X = torch.randn(3, 512, generator=torch.Generator().manual_seed(9)).half()


@every_kind
def test_forward_and_copies(kind):
    layer = make(kind)
    dense = layer.weight.float() if kind == "dense" else layer.weight.dequantize(torch.float32)
    torch.testing.assert_close(layer(X), (X.float() @ dense.T + layer.bias).half())
    twin = copy.deepcopy(layer)
    assert torch.equal(twin(X), layer(X))
    assert twin.to("meta").weight.device.type == "meta" and layer.weight.device.type == "cpu"


@pytest.mark.parametrize("kind", ["int4", "fp8", "act-order"])
def test_casts_change_the_bias_alone(kind):
    layer = make(kind)
    before = layer.weight.dequantize()
    for cast in layer.float, lambda: layer.type(torch.float16), lambda: layer.to("cpu", torch.bfloat16):
        torch.testing.assert_close(cast().weight.dequantize(), before, rtol=0, atol=0)
    assert layer.bias.dtype == torch.bfloat16


@every_kind
def test_state_loads_in_place(kind):
    source, target = make(kind), make(kind, seed=1)
    addresses = [buffer.data_ptr() for buffer in target.buffers()]
    target.load_state_dict(source.state_dict())
    assert torch.equal(target(X), source(X))
    assert [buffer.data_ptr() for buffer in target.buffers()] == addresses


@every_kind
def test_state_can_be_assigned_to_an_empty_layer(kind):
    source, target = make(kind), make(kind, seed=1).to("meta")
    target.load_state_dict(source.state_dict(), assign=True)
    assert torch.equal(target(X), source(X))


def test_state_is_a_standard_checkpoint():
    layer = make("int4")
    state = layer.state_dict()
    assert set(state) == {"weight_packed", "weight_scale", "weight_shape", "weight_zero_point", "bias"}
    assert torch.equal(load_weight(state, save_weight(layer.weight)[1]).dequantize(), layer.weight.dequantize())
    assert set(make("fp8").state_dict()) == {"weight", "weight_scale", "bias"}


def test_wrong_state_is_refused():
    model = torch.nn.Sequential(make("int4"))
    assert model.load_state_dict({}, strict=False).missing_keys == ["0.weight_packed", "0.bias"]
    other = torch.nn.Sequential(Linear(quantize(torch.ones(16, 128), "int4")))
    with pytest.raises(CheckpointError, match=r"layer '0'.* is \[16, 128\], but the model's is \[128, 512\]"):
        model.load_state_dict(other.state_dict())
    with pytest.raises(ArgumentError, match=r"bias has shape \[3\], expected \[4\]"):
        Linear(torch.ones(4, 8), torch.ones(3))


@pytest.mark.parametrize("kind", ["int4", "fp8"])
def test_a_quantised_weight_reads_as_a_tensor_of_the_layer_s_dtype(kind):
    weight = make(kind).half().weight
    dense = weight.dequantize(torch.float16)
    assert weight.dtype == torch.float16 and make(kind).bfloat16().weight.dtype == torch.bfloat16
    assert torch.equal(weight @ X.T, dense @ X.T) and torch.equal(X @ weight.T, X @ dense.T)
    assert torch.equal(torch.nn.functional.linear(X, weight), torch.nn.functional.linear(X, dense))
    assert torch.equal(weight[:, 3:9], dense[:, 3:9]) and torch.equal(weight.float(), dense.float())
    for write in lambda: weight.data, lambda: weight.mul_(2), lambda: torch.nn.init.normal_(weight):
        with pytest.raises(Error, match=r"read-only|cannot write"):
            write()
