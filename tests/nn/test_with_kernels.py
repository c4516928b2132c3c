"""Modules and models with the real kernels beneath them, on the simulator and on a GPU."""

import pytest
import torch
from tiny_models import TOKENS, logits, reference_linear, tiny_llama

import warploom as wl
from warploom.ops import api
from warploom.runtime.modes import PRECOMPILING, setting

GPU = pytest.param("cuda", marks=pytest.mark.gpu)
every_kind = pytest.mark.parametrize("kind", ["dense", "int4", "fp8"])


def converted(model, kind):
    return wl.convert_model(model) if kind == "dense" else wl.quantize_model(model, kind, progress=False)


@every_kind
@pytest.mark.parametrize("device", ["cpu", GPU])
def test_a_saved_model_gives_the_logits_of_its_dequantised_weights(kind, device, tmp_path, monkeypatch):
    converted(tiny_llama(), kind).save_pretrained(tmp_path)
    model = wl.from_pretrained(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(wl.ops, "linear", reference_linear)
        expected = logits(model).float()
    with wl.simulate(), torch.no_grad():
        found = model.to(device)(TOKENS.to(device)).logits.cpu()
    # FP8 rounds the activations to three bits, and the reference does not.
    assert (found - expected).norm() < (0.08 if kind == "fp8" else 0.003) * expected.norm()


@every_kind
@pytest.mark.parametrize("device", ["cpu", GPU])
def test_a_layer_compiles_as_one_graph(kind, device):
    layer = converted(torch.nn.Sequential(torch.nn.Linear(128, 64, dtype=torch.float16)), kind).to(device)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    with wl.simulate(), torch.no_grad():
        for m in 3, 20:
            x = torch.randn(m, 128, device=device).half()
            assert torch.equal(compiled(x), layer(x))


@every_kind
def test_warm_up_finds_the_kernels_of_every_row_count(kind, monkeypatch):
    model = converted(torch.nn.Sequential(torch.nn.Linear(512, 256, dtype=torch.float16)), kind)
    warmed, needed = {}, {}
    monkeypatch.setattr(api, "precompile", lambda: setting(PRECOMPILING, warmed))  # lists kernels, and builds none
    with wl.simulate(), torch.no_grad():
        wl.warm_up(model)
        with setting(PRECOMPILING, needed):
            for m in [*range(1, 300), 777, 4097, 16383]:
                model(torch.empty(m, 512, dtype=torch.float16))
    assert needed and needed.keys() <= warmed.keys()


def test_warm_up_needs_our_layers():
    with pytest.raises(ValueError, match="no warploom layers"):
        wl.warm_up(tiny_llama())


@every_kind
@pytest.mark.parametrize("device", ["cpu", GPU])
def test_joined_layers_give_the_same_result_eagerly_and_compiled(kind, device):
    mlp = converted(tiny_llama(hidden_size=128, intermediate_size=128), kind).model.layers[0].mlp.to(device)
    x = torch.randn(3, 128, device=device).half()
    torch.compiler.reset()
    with wl.simulate("sm_80"), torch.no_grad():
        expected, up = mlp(x), mlp.up_proj(x)
        compiled = torch.compile(wl.nn.join_layers(mlp), fullgraph=True, backend="aot_eager")
        torch.testing.assert_close([mlp(x), compiled(x), compiled(x)], [expected] * 3)
        torch.testing.assert_close(wl.linear(x, mlp.up_proj.weight), up)


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_a_lora_adapter_runs_compiled(device):
    peft = pytest.importorskip("peft")
    layers = torch.nn.Sequential(*(torch.nn.Linear(128, 128, dtype=torch.float16) for _ in range(2)))
    config = peft.LoraConfig(r=4, target_modules=["0", "1"], init_lora_weights=False)
    model = peft.inject_adapter_in_model(config, converted(layers, "int4")).to(device)
    x = torch.randn(3, 128, device=device).half()
    torch.compiler.reset()
    with wl.simulate("sm_80"):  # the adapter is trainable, and only a backward pass is refused
        assert torch.equal(torch.compile(model, fullgraph=True, backend="aot_eager")(x), model(x))


@every_kind
def test_a_converted_layer_follows_autocast(kind):
    model = torch.nn.Sequential(torch.nn.Linear(128, 32, dtype=torch.bfloat16))
    x = torch.randn(3, 128)
    with wl.simulate("sm_80"), torch.no_grad():
        with torch.autocast("cpu", torch.bfloat16):
            expected, found = model(x), converted(model, kind)(x)
        assert found.dtype == torch.bfloat16 and torch.equal(found, model(x.bfloat16()))
        assert (found - expected).norm() < 0.15 * expected.norm()
        with pytest.raises(TypeError, match="float32"):
            model(x)
