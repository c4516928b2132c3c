"""vLLM's own model classes, on checkpoints that each format's tool wrote, against the logits of transformers."""

import shutil

import pytest
import torch
from checkpoints import FOLDER
from safetensors.torch import load_file
from small_models import SIZE, checkpoint
from vllm.compilation.counter import compilation_counter
from worker import OPTIONS, difference, load, logits, on_two_ranks, worker

from warploom.runtime.modes import SIMULATION

ROUNDED = 0.1  # of the largest logit, where activations are rounded to FP8. In bf16 they move by 0.01
TOLERANCES = {
    "autoround_llama_w4": 0.02,
    "gptq_llama_w8": 0.02,
    "ct_llama_w8a8": 0.03,
    "ct_llama_fp8": ROUNDED,
    "ct_llama_fp8_dynamic": ROUNDED,
    "modelopt_llama_fp8": ROUNDED,
    "ct_llama_mxfp4a16": 0.02,
    "ct_llama_nvfp4a16": 0.02,  # its fused layers' parts have scales of their own
    "modelopt_llama_nvfp4": 0.02,
    "ct_qwen3_moe_w4a16": 0.02,
    "gpt_oss_moe_mxfp4": 0.02,
}


@pytest.fixture
def stored(tmp_path):
    def without_logits(name):
        """vLLM reads every file of tensors in a folder."""
        return shutil.copytree(FOLDER / name, tmp_path / name, ignore=shutil.ignore_patterns("logits.*"))

    return without_logits


def check_logits(name, model, tokens=None):
    expected = load_file(FOLDER / name / "logits.safetensors")
    found = logits(model, expected["ids"][0, :tokens])
    assert difference(found, expected["logits"][0, :tokens]) < TOLERANCES[name]


@pytest.mark.parametrize("name", TOLERANCES)
def test_logits(stored, name):
    with worker(stored(name)):
        check_logits(name, load())


@pytest.mark.parametrize(
    ("name", "by_expert"), [("ct_llama_nvfp4a16", False), ("gpt_oss_moe_mxfp4", False), ("gpt_oss_moe_mxfp4", True)]
)
def test_logits_on_two_ranks(stored, name, by_expert):
    options = {"tensor_parallel_size": 2, "enable_expert_parallel": by_expert}
    on_two_ranks(lambda rank: check_logits(name, load()), stored(name), **options)


@pytest.mark.parametrize("name", ["ct_llama_fp8", "ct_qwen3_moe_w4a16"])
def test_vllm_compiles_one_graph_for_any_number_of_tokens(stored, name):
    compiling = OPTIONS["compilation_config"] | {"mode": 3, "backend": "eager", "compile_sizes": []}
    with worker(stored(name), compilation_config=compiling), compilation_counter.expect(num_graphs_seen=1):
        model = load()
        check_logits(name, model)
        check_logits(name, model, tokens=3)
    torch.compiler.reset()


@pytest.mark.parametrize("name", ["fp8_block", "fp8_weight_only"])
def test_linear_layers_of_the_formats_that_those_models_lack(name):
    folder, matrices = checkpoint(name)
    with worker(folder):
        x, layer = torch.randn(3, SIZE).bfloat16(), load().model.layers[0].mlp.down_proj
        tolerance = 0.05 if name == "fp8_block" else 0.01
        assert difference(layer(x)[0], x.float() @ matrices["0.mlp.down_proj"].T) < tolerance


def test_loading_compiles_what_any_step_needs(stored):
    options = {"kernel_config": {"enable_jit_warmup": True}, "max_model_len": 4, "max_num_batched_tokens": 4}
    with worker(stored("ct_qwen3_moe_w4a16"), dtype="float16", **options):
        model = load()
        for tokens in 1, 4:
            logits(model, torch.arange(tokens))
        launched = SIMULATION.get().launched
        assert launched and all(kernel._built for kernel in launched)
