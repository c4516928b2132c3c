"""Modules and models with the real kernels beneath them, on the simulator and on a GPU."""

import pytest
import torch
from architectures import differ, generated, with_values_of
from checkpoints import FOLDER
from safetensors.torch import load_file
from tiny_models import FAMILIES, TOKENS, logits, reference_gated_linear, reference_linear, tiny_llama, tiny_mixture

import warploom as wl
from warploom.nn.experts import Experts
from warploom.nn.filing import LAYER_NAMES, Apart, Sizes
from warploom.ops import api
from warploom.quant.config import Scheme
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
        patch.setattr(wl.ops, "gated_linear", reference_gated_linear)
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
    mlp = tiny_llama(hidden_size=512, intermediate_size=128, mlp_bias=True).model.layers[0].mlp
    model = converted(torch.nn.Sequential(mlp if kind == "fp8" else torch.nn.Linear(512, 256).half()), kind)
    warmed, needed = {}, {}
    monkeypatch.setattr(api, "precompile", lambda: setting(PRECOMPILING, warmed))  # lists kernels, and builds none
    with wl.simulate(), torch.no_grad():
        wl.warm_up(model)
        with setting(PRECOMPILING, needed):
            for m in [*range(1, 300), 777, 4097, 16383]:
                model(torch.empty(m, 512, dtype=torch.float16))
    assert needed and needed.keys() <= warmed.keys()


def test_warm_up_finds_the_kernels_of_experts(monkeypatch):
    block = converted(tiny_mixture("qwen3_moe"), "int4").model.layers[0].mlp
    warmed, needed = {}, {}
    monkeypatch.setattr(api, "precompile", lambda: setting(PRECOMPILING, warmed))
    with wl.simulate(), torch.no_grad():
        wl.warm_up(block)
        with setting(PRECOMPILING, needed):
            for m in 1, 2, 7, 100, 777:
                block(torch.zeros(1, m, 128, dtype=torch.float16))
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
        assert torch.equal(compiled(x), mlp(x)) and torch.equal(compiled(x), mlp(x))
        assert (mlp(x) - expected).norm() < 1e-3 * expected.norm()  # the fused gate is rounded once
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


# As shares of the largest logit: bf16 moves them by 0.01, activations in int8 by 0.02, and in FP8 by up to 0.09.
TOLERANCES = {"fp8": 0.1, "w8a8": 0.035}
# This one rounds to FP8 twice after attention, whose last bits differ by device. Done in plain torch, that alone moves
# it by 0.09 to 0.12. So a GPU's logits are held to the simulator's, which round too, and those to the expected ones.
TIPPED_BY_ATTENTION = "ct_qwen3_moe_fp8_block"


@pytest.mark.parametrize("name", sorted(path.parent.name for path in FOLDER.glob("*/config.json")))
@pytest.mark.parametrize("device", ["cpu", GPU])
def test_a_model_from_another_tool_gives_its_logits(name, device):
    model, expected = wl.from_pretrained(FOLDER / name).to(device), load_file(FOLDER / name / "logits.safetensors")
    with wl.simulate("sm_90a"):
        found = model(expected["ids"].to(device)).logits.cpu()
        if (name, device) == (TIPPED_BY_ATTENTION, "cuda"):
            expected["logits"] = model.cpu()(expected["ids"]).logits.float()
    tolerance = next((share for word, share in TOLERANCES.items() if word in name), 0.02)
    assert (found - expected["logits"]).abs().max() < tolerance * expected["logits"].abs().max()


@pytest.mark.parametrize(("family", "kind"), list(zip(FAMILIES, ["int4", "dense", "fp8", "mxfp4"])))
@pytest.mark.parametrize("device", ["cpu", GPU])
def test_experts_give_the_result_of_transformers_own_eagerly_and_compiled(family, kind, device):
    model = converted(tiny_mixture(family), kind)
    theirs, ours = (each.model.layers[0].mlp.experts for each in (with_values_of(model, tiny_mixture(family)), model))
    x, (shares, ids) = torch.randn(3, 128).half(), torch.rand(3, 4).half().topk(2)
    torch.compiler.reset()
    with wl.simulate("sm_90a"), torch.no_grad():
        expected, given = theirs(x, ids, shares).float(), [each.to(device) for each in (x, ids, shares)]
        found = ours.to(device)(*given)
        assert torch.equal(torch.compile(ours, fullgraph=True, backend="aot_eager")(*given), found)
    assert (found.cpu() - expected).norm() < (0.08 if kind == "fp8" else 0.003) * expected.norm()


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "kind"), list(zip(FAMILIES, ["int4", "fp8", "dense", "mxfp4"])))
def test_a_model_with_experts_generates_the_same_as_a_graph(family, kind):
    model = converted(tiny_mixture(family), kind).cuda()
    expected = generated(model)
    assert not differ(generated(wl.speed_up(model, max_length=16, fuse=False)), expected)


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_gate_and_up_of_an_nvfp4_expert_keep_their_own_global_scales(device):
    scheme, names, tensors = Scheme("modelopt-nvfp4", 16, symmetric=True), LAYER_NAMES[0], {}
    for name, power in zip(names, (-4, -7, -7)):
        tensors[f"0.{name}.weight"] = torch.full([128, 64], 0x22, dtype=torch.uint8)  # ones
        tensors[f"0.{name}.weight_scale"] = torch.ones(128, 8).to(torch.float8_e4m3fn)
        tensors[f"0.{name}.weight_scale_2"] = torch.tensor(2.0**power)
    filing = Apart(Sizes(1, 128, 128), False, names, (scheme, scheme))
    experts, x = Experts(filing.read(tensors), "silu", filing).to(device), torch.ones(1, 128, device=device).bfloat16()
    with wl.simulate("sm_90a"):
        assert (experts(x, x.new_zeros(1, 1, dtype=torch.int64), x[:, :1]) == 8).all()  # silu(8) * 1
