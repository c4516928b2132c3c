"""Joined layers, and `generate` after `speed_up`. Without a GPU there is no graph, but the same cache and masks."""

import copy
import io

import pytest
import safetensors.torch
import torch
import transformers
from checkpoints import read_layer
from tiny_models import TOKENS, logits, tiny_llama

import warploom as wl
from warploom.nn import fusing, joining
from warploom.nn.fusing import fused

every_kind = pytest.mark.parametrize("kind", ["dense", "int4", "fp8"])


def converted(model, kind):
    return wl.convert_model(model) if kind == "dense" else wl.quantize_model(model, kind, progress=False)


@pytest.fixture
def products(monkeypatch):
    """The N of each product that runs."""
    sizes, linear = [], wl.ops.linear
    monkeypatch.setattr(wl.ops, "linear", lambda x, w, bias: sizes.append(w.shape[0]) or linear(x, w, bias))
    gated = wl.ops.gated_linear
    monkeypatch.setattr(wl.ops, "gated_linear", lambda *given, **how: sizes.append("gated") or gated(*given, **how))
    return sizes


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=0)


@every_kind
def test_joined_layers_run_as_one_product_and_save_as_before(kind, products, tmp_path, monkeypatch):
    with monkeypatch.context() as apart:
        apart.setattr(joining, "_SIBLINGS", ())
        model = converted(tiny_llama(attention_bias=True, num_key_value_heads=2), kind)
    expected, state = logits(model), copy.deepcopy(model.state_dict())
    products.clear()
    assert_close(joined := logits(wl.nn.join_layers(model)), expected)
    assert products[:4] == [512, 256, "gated", 256]
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(wl.from_pretrained(tmp_path)), expected if kind == "dense" else joined)


def test_a_quantised_model_comes_joined_and_stays_so_when_cast(products, tmp_path):
    model = converted(tiny_llama(attention_bias=True, mlp_bias=True), "fp8")
    safetensors.torch.save_model(model, tmp_path / "model.safetensors")
    layer = model.bfloat16().model.layers[0]
    x = torch.randn(1, 3, 256).bfloat16()
    assert all(getattr(layer.self_attn, name)(x).is_contiguous() for name in ("q_proj", "k_proj", "v_proj"))
    fused_gate = layer.mlp(x)
    assert products == [sum(layer.self_attn.q_proj.joined.sizes), "gated", 256]
    layer.mlp.up_proj.register_forward_hook(lambda module, given, result: 0 * result)
    assert fused_gate.std() > 0 and torch.equal(layer.mlp(x), layer.mlp.down_proj.bias.expand_as(x))


@pytest.mark.parametrize(
    ("body", "fuses"),
    [
        (lambda m, x: m.w2(m.w3(x) * m.act(m.w1(x))), True),
        (lambda m, x: m.w2(m.w1(x) * m.act(m.w3(x))), False),
        (lambda m, x: m.w2(m.act(m.w1(x)) * m.w3(x)) * 2, False),
        (lambda m, x: m.w2(m.act(m.w1(x)) * m.w3(x)) + x, False),
        (lambda m, x: m.w2(m.act(m.w1(x).clamp(max=7)) * m.w3(x)), False),
        (lambda m, x: m.w2(m.act(m.act(m.w1(x)) * m.w3(x))), False),
    ],
)
def test_only_a_plain_gate_goes_into_the_epilogue(body, fuses):
    layers = {name: wl.nn.Linear(torch.ones(64, 64).half()) for name in ("w1", "w2", "w3")}
    mlp = type("Mlp", (torch.nn.ModuleDict,), {"forward": body})(layers | {"act": torch.nn.SiLU()})
    assert ("forward" in vars(wl.nn.join_layers(mlp))) == fuses


@every_kind
def test_joined_layers_follow_every_change(kind):
    model, other = wl.nn.join_layers(converted(tiny_llama(), kind)), tiny_llama()
    for own in other.parameters():
        own.data = own.data.flip(-1)
    converted(other, kind)
    for assign in True, False:
        twin = wl.nn.join_layers(converted(tiny_llama(), kind))
        twin.load_state_dict(other.state_dict(), assign=assign)
        assert_close(logits(twin), logits(other))
    assert_close(logits(copy.deepcopy(model)), logits(model))
    assert model.to("meta").model.layers[0].mlp.up_proj.joined.whole is None  # or it would keep the old memory


def test_a_part_is_taken_only_for_the_same_input():
    mlp = wl.nn.join_layers(converted(tiny_llama(), "int4")).model.layers[0].mlp
    x, up = torch.randn(3, 256).half(), wl.nn.Linear(mlp.up_proj.weight)
    mlp.gate_proj(x)
    assert_close(mlp.up_proj(-x), up(-x))
    mlp.gate_proj(x)
    assert_close(mlp.up_proj(x.neg_()), up(x))
    with torch.inference_mode():
        assert_close(mlp(x + 0), mlp.down_proj(mlp.act_fn(mlp.gate_proj(x + 0)) * up(x)))


@pytest.mark.parametrize("same_order", [True, False])
def test_act_order_layers_are_joined_only_in_one_order(same_order):
    tensors, config, _ = read_layer("gptq_v1_sym_g128_descact")
    orders = {"gate_proj": tensors["g_idx"], "up_proj": tensors["g_idx"] if same_order else tensors["g_idx"].flip(0)}
    mlp = torch.nn.ModuleDict(
        {name: wl.nn.Linear(wl.load_weight({**tensors, "g_idx": order}, config)) for name, order in orders.items()}
    )
    x = torch.randn(3, 512).half()
    expected = [layer(x) for layer in mlp.values()]
    assert_close([layer(x) for layer in wl.nn.join_layers(mlp).values()], expected)
    assert (mlp["up_proj"].joined is not None) == same_order


def windowed():
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.MistralConfig(vocab_size=96, num_hidden_layers=2, sliding_window=4, **sizes)
    torch.manual_seed(0)
    return transformers.MistralForCausalLM(config).eval()


def scores(model, tokens, **options):
    """The logits of each step."""
    seen = []
    keep = [lambda _, step: seen.append(step.clone()) or step]
    mask = (tokens != 0).long()
    model.generate(tokens, attention_mask=mask, logits_processor=keep, max_new_tokens=8, eos_token_id=None, **options)
    return torch.stack(seen)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"return_dict_in_generate": True}])
def test_generate_gives_what_it_gave(options):
    model, padded = windowed(), torch.cat([TOKENS, TOKENS * (TOKENS > 14).cummax(1).values])
    expected = [scores(model, tokens, **options) for tokens in (TOKENS, padded, TOKENS[:, :2], TOKENS)]
    wl.speed_up(model)
    with fused(model, False):
        found = [scores(model, tokens, **options) for tokens in (TOKENS, padded, TOKENS[:, :2], TOKENS)]
    torch.testing.assert_close(found, expected)
    assert (model.generate.__self__.cache is not None) == (not options)


def test_a_recording_is_kept_until_the_model_changes():
    peft = pytest.importorskip("peft")
    model = wl.speed_up(peft.get_peft_model(windowed(), peft.LoraConfig(target_modules=["q_proj"])).eval())

    def cache():
        scores(model, TOKENS)
        return model.get_base_model().generate.__self__.cache

    first = cache()
    assert cache() is first
    with model.disable_adapter():
        assert (without := cache()) is not first
    assert (last := cache()) is not without
    model.lm_head.register_forward_hook(lambda *_: None)
    assert cache() is not last


def test_a_fast_model_can_be_copied_and_saved(tmp_path):
    model = wl.speed_up(windowed())
    expected, twin = scores(model, TOKENS), copy.deepcopy(model)
    assert twin.generate.__self__.model is twin and torch.equal(scores(twin, TOKENS), expected)
    torch.save(model.state_dict(), io.BytesIO())
    model.save_pretrained(tmp_path)
    assert transformers.GenerationConfig.from_pretrained(tmp_path).cache_implementation is None


def test_models_that_a_graph_cannot_follow_are_refused():
    with pytest.raises(TypeError, match="not Linear"):
        wl.speed_up(torch.nn.Linear(8, 8))
    mamba = transformers.MambaForCausalLM(transformers.MambaConfig(vocab_size=8, hidden_size=16, num_hidden_layers=1))
    with pytest.raises(ValueError, match="keeps more than keys and values"):
        wl.speed_up(mamba)


@pytest.mark.gpu
@pytest.mark.parametrize("fuse", [False, True])
def test_a_replayed_step_gives_the_logits_of_an_eager_one(fuse):
    model, tokens = windowed().cuda(), TOKENS.cuda()
    prompts = tokens, tokens[:, :3], torch.cat([tokens, tokens * (tokens > 14).cummax(1).values])
    expected = [scores(model, each) for each in prompts]
    wl.speed_up(model, fuse=fuse)
    torch.testing.assert_close([scores(model, each) for each in prompts], expected, atol=1e-4, rtol=0)
    assert model.generate.__self__.graph is not None


def test_fusing_compiles_each_function_once_and_leaves_nothing_behind(monkeypatch):
    graphs = []
    backend = lambda graph, _: graphs.append(graph) or graph  # noqa: E731
    monkeypatch.setattr(fusing, "_compiled", lambda function: torch.compile(function, backend=backend))
    torch.compiler.reset()
    model, source = windowed(), transformers.models.mistral.modeling_mistral
    expected, rotate = logits(model), source.apply_rotary_pos_emb
    with fused(model, True):
        torch.testing.assert_close(logits(model), expected)
    assert len(graphs) == 2
    assert source.apply_rotary_pos_emb is rotate and not any("forward" in vars(each) for each in model.modules())
