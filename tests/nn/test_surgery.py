"""A replaced layer keeps what it carried, and one that we cannot replace faithfully is left alone."""

import copy
import gc

import pytest
import torch
from tiny_models import TOKENS, logits, tiny_llama
from torch import nn
from torch.nn.utils import prune

import warploom as wl

X = torch.randn(3, 128, generator=torch.Generator().manual_seed(0)).half()


def layers(count=1):
    return nn.Sequential(*(nn.Linear(128, 128, dtype=torch.float16) for _ in range(count)))


@pytest.fixture(params=["dense", "int4", "fp8"])
def convert(request):
    kind = request.param
    return lambda model: wl.convert_model(model) if kind == "dense" else wl.quantize_model(model, kind, progress=False)


def test_hooks_stay_and_their_handles_still_remove_them(convert):
    model, loaded = layers(), []
    handles = [
        model[0].register_forward_pre_hook(lambda module, args, kwargs: ((args[0] * 2,), kwargs), with_kwargs=True),
        model[0].register_forward_hook(lambda module, args, output: output + module.offset),
    ]
    model[0].register_load_state_dict_pre_hook(lambda module, *_: loaded.append(module))
    model[0].register_buffer("offset", torch.ones(128).half())
    hooked = convert(model)(X)
    gc.collect()
    for handle in handles:
        handle.remove()
    assert isinstance(model[0], wl.nn.Linear) and torch.equal(hooked, model(X * 2) + 1)
    model.load_state_dict(model.state_dict())
    assert loaded == [model[0]] and "0.offset" in model.state_dict()


def test_attributes_children_and_the_training_flag_stay(convert):
    model = layers(2)
    model[0].eval()
    model[0].label, model[0].gain, model[0].observer = "first", nn.Parameter(torch.ones(1)), nn.Identity()
    convert(model)
    assert [layer.training for layer in model] == [False, True]
    assert model[0].label == "first" and {"0.gain", "0.observer"} <= {*model.state_dict(), *dict(model.named_modules())}


def test_shared_layers_and_weights_stay_shared(convert):
    model = layers(2)
    model[1].weight, model[1].bias = model[0].weight, model[0].bias
    convert(model.append(model[0]))
    assert model[2] is model[0] and model[1].bias is model[0].bias
    first, second = ({tensor.data_ptr() for tensor in (*each.buffers(), *each.parameters())} for each in model[:2])
    assert first == second


class Doubled(nn.Linear):
    def forward(self, x):
        return super().forward(x) * 2


def test_layers_that_do_more_are_left_with_a_warning():
    model = layers(4)
    model[1] = Doubled(128, 128, dtype=torch.float16)
    model[2].forward = lambda x: -x
    prune.l1_unstructured(model[3], "weight", 0.5)
    others = list(model)[1:]
    with pytest.warns(UserWarning, match="7.% of the model's bytes .* stay unquantised: 3 tensors"):
        wl.quantize_model(model, "int4", progress=False)
    assert isinstance(model[0], wl.nn.Linear) and list(model)[1:] == others


@pytest.mark.parametrize("kind", ["int4", "fp8"])
def test_a_lora_adapter_of_the_dense_model_runs_on_the_quantised_one(kind, tmp_path):
    peft = pytest.importorskip("peft")
    model, dense = wl.quantize_model(tiny_llama(), kind, progress=False), tiny_llama()
    for name, layer in model.named_modules():
        if isinstance(layer, wl.nn.Linear):
            dense.get_submodule(name).weight.data = layer.weight.dequantize(torch.float16)
    without = logits(dense)
    adapted = peft.get_peft_model(dense, peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
    adapted.save_pretrained(tmp_path)
    expected = logits(adapted.eval())
    assert (expected - without).norm() > 0.2 * expected.norm()

    own = copy.deepcopy(model)
    own.load_adapter(str(tmp_path))
    wrapped = peft.PeftModel.from_pretrained(model, tmp_path)
    for each in own, wrapped:
        torch.testing.assert_close(logits(each), expected, atol=5e-3, rtol=0)
    assert wrapped.generate(input_ids=TOKENS, max_new_tokens=2, min_new_tokens=2).shape == (1, 8)
    with pytest.raises(wl.Error, match="read-only"):
        wrapped.merge_and_unload()
