"""Which kernel vLLM takes for a layer. Its own need a GPU to load weights, so these models are only made."""

import pytest
from small_models import FORMATS, checkpoint, stored
from vllm import envs
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype
from worker import kernel_of, worker

import warploom as wl
from warploom import serving
from warploom.serving import hooks, server


@pytest.fixture
def chosen(monkeypatch):
    def choose(name, changes=None, environment=(), **options):
        """Whether ours are the linear kernel and the experts, and what was logged."""
        for variable, value in dict(environment).items():
            monkeypatch.setenv(variable, value)
        logged = []
        monkeypatch.setattr(server.log, "info_once", lambda text, *values: logged.append(text % values))
        with worker(checkpoint(name)[0], hf_overrides=changes or {}, **options) as config:
            with set_default_torch_dtype(config.model_config.dtype):
                layers = initialize_model(config).model.layers
        linear, experts = kernel_of(layers[0].mlp.down_proj), kernel_of(layers[1].mlp.experts.routed_experts)
        return type(linear).__name__.startswith("Warploom"), experts.__name__.startswith("Warploom"), "\n".join(logged)

    return choose


def with_weights(name, **changes):
    return {"quantization_config": stored(name, changes, ignore=["lm_head", "model.layers.1.mlp.gate"])}


STRICT = {"environment": {"VLLM_STRICT_QUANT_SCHEME": "1"}}


@pytest.mark.parametrize(
    ("name", "options", "linear", "experts", "reason"),
    [
        ("int4", {"target": "sm_80"}, True, True, ""),
        ("nvfp4a16", {"target": "sm_100a"}, True, True, ""),
        ("nvfp4", {"target": "sm_100a"}, False, False, "asks for 4-bit activations"),
        ("fp8_block", {"target": "sm_80"}, False, False, "no FP8 tensor cores"),
        (
            "ct_fp8_block",
            {"changes": with_weights("ct_fp8_block", block_structure=[64, 64])},
            False,
            False,
            "block of [64, 64]",
        ),
        ("int8_rowwise", {"dtype": "float32", "target": "sm_80"}, False, False, "not 16-bit"),
        ("fp8_static", STRICT, True, False, "VLLM_STRICT_QUANT_SCHEME"),
        ("fp8_block", {"environment": {"VLLM_BATCH_INVARIANT": "1"}}, False, False, "VLLM_BATCH_INVARIANT"),
        ("int4", {"environment": {"VLLM_DISABLED_KERNELS": "WarploomExperts"}}, True, False, "VLLM_DISABLED_KERNELS"),
        ("int4", {"environment": {"VLLM_DISABLED_KERNELS": "WarploomIntegers"}}, False, True, ""),
        ("int4", {"moe_backend": "marlin"}, True, False, "--moe-backend asks for marlin"),
        ("int4", {"linear_backend": "marlin"}, False, True, ""),
        ("nvfp4a16", {"linear_backend": "marlin"}, False, True, ""),
        ("int4", {"enable_lora": True}, True, False, "LoRA"),
    ],
)
def test_what_is_declined_goes_to_a_kernel_of_vllm(chosen, name, options, linear, experts, reason):
    *ours, logged = chosen(name, **options)
    assert ours == [linear, experts]
    assert reason in logged


@pytest.mark.parametrize(("changes", "reason"), [({"group_size": 16}, "groups of 16"), ({"num_bits": 2}, "2 bits")])
def test_our_reason_is_among_those_for_a_layer_that_no_kernel_takes(chosen, changes, reason):
    with pytest.raises(ValueError, match=f"WarploomIntegers cannot implement due to: .*{reason}"):
        chosen("int4", with_weights("ct_w4_sym_g128", **changes))


def test_vllm_itself_refuses_act_order():
    """If it takes act-order again, it will give kernels the order of columns, which ours must then read."""
    config = {"quantization_config": FORMATS["gptq"].config | {"desc_act": True}}
    with pytest.raises(ValueError, match="activation ordering"), worker(checkpoint("gptq")[0], hf_overrides=config):
        pass


def test_graphs_compiled_with_the_plug_in_are_cached_apart(monkeypatch):
    with worker(checkpoint("dense")[0]):
        factors = envs.compile_factors()
        monkeypatch.setenv("VLLM_USE_WARPLOOM", "0")
        assert envs.compile_factors() != factors


def test_nothing_is_changed_unless_the_setting_is_on(monkeypatch):
    monkeypatch.setattr(hooks, "install", lambda: pytest.fail("the plug-in is off"))
    monkeypatch.delenv("VLLM_USE_WARPLOOM")
    serving.register.__wrapped__()


def test_another_release_of_vllm_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(serving, "version", lambda package: "0.37.0")
    with pytest.raises(wl.Error, match=r"needs vLLM 0\.36, but 0\.37\.0 is installed"):
        serving.register.__wrapped__()
