"""Small models with random weights, plain torch stand-ins for the products, and ways to edit a checkpoint."""

import json

import torch
from safetensors.torch import load_file, save_file

from warploom.nn.mixtures import GATES

TOKENS = torch.tensor([[3, 14, 15, 92, 65, 35]])
_LATENT = {"q_lora_rank": 64, "kv_lora_rank": 64, "qk_rope_head_dim": 32, "qk_nope_head_dim": 32, "v_head_dim": 64}
_MIXTURES = {
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 128},
    "mixtral": {"num_local_experts": 4},
    "deepseek_v3": {
        **_LATENT,
        "n_routed_experts": 4,
        "moe_intermediate_size": 128,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 0,
    },
    "gpt_oss": {"num_local_experts": 4, "intermediate_size": 96, "head_dim": 64},
}
FAMILIES = list(_MIXTURES)


def reference_linear(x, weight, bias=None, *, out_dtype=None):
    dense = weight.float() if isinstance(weight, torch.Tensor) else weight.dequantize(torch.float32)
    return torch.nn.functional.linear(x.float(), dense, None if bias is None else bias.float()).to(out_dtype or x.dtype)


def reference_gated_linear(x, gate_up, bias=None, *, activation):
    return GATES[activation](*reference_linear(x, gate_up, bias).chunk(2, -1))


def tiny_llama(dtype=torch.float16, **changes):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 4}
    config = LlamaConfig(**{**sizes, "vocab_size": 96, "num_hidden_layers": 1, **changes})
    torch.manual_seed(0)
    model = LlamaForCausalLM(config)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.02)
        parameter.data = parameter.data.to(dtype)  # not the rotary table, which loading leaves in fp32
    return model.eval()


def tiny_mixture(family, seed=0, **changes):
    """Its experts give most of its logits."""
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2}
    sizes |= {"vocab_size": 96, "num_hidden_layers": 1, "num_experts_per_tok": 2}
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes | _MIXTURES[family] | changes))
    for name, parameter in model.named_parameters():
        if ".mlp." in name:
            parameter.data.normal_(std=0.25)
        parameter.data = parameter.data.half()
    return model.eval()


def logits(model):
    with torch.no_grad():
        return model(TOKENS).logits


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def edit_tensors(folder, change):
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
