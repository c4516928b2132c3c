"""Builds a tiny model of every causal architecture in transformers, then quantises, saves, reloads and compares it.

The quantised model must give the logits of transformers' own model over the dequantised weights, and the reloaded one
must give the same again. The surgery and the files are in question, so a torch product stands in for the kernels.
Then `speed_up` must leave the logits of `generate` as they were; its CUDA graph is tried only if there is a GPU.
"""

import argparse
import copy
import multiprocessing
import tempfile
import traceback
import warnings
from collections import defaultdict

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import warploom as wl
from warploom.nn.experts import Experts
from warploom.nn.mixtures import GATES
from warploom.nn.surgery import matrix_of

TOKENS = torch.tensor([[5, 9, 12, 7]])
MAX_PARAMETERS = 30_000_000

# A config takes each of these that it has. Architectures spell one size in many ways.
SMALL = {
    128: "vocab_size vocab_size_per_layer_input text_vocab_size unpadded_vocab_size hidden_size d_model "
    "n_embd n_embed emb_dim embed_dim "
    "embedding_size embedding_dim word_embed_proj_dim intermediate_size ffn_dim ffn_hidden_size n_inner d_inner d_ff "
    "dff decoder_ffn_dim encoder_ffn_dim intermediate_size_mlp dense_intermediate_size shared_intermediate_size "
    "lru_width attention_hidden_size input_embedding_size output_embedding_size",
    64: "head_dim d_head kv_channels global_head_dim swa_head_dim qk_head_dim moe_intermediate_size "
    "shared_expert_intermediate_size expert_ffn_hidden_size moe_shared_expert_intermediate_size mamba_d_head "
    "mamba_head_dim",
    32: "kv_lora_rank q_lora_rank qk_rope_head_dim qk_nope_head_dim rotary_dim linear_key_head_dim "
    "linear_value_head_dim hidden_size_per_layer_input mamba_d_state ssm_state_size state_size mamba_chunk_size "
    "chunk_size",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num mamba_n_heads mamba_num_heads",
    2: "num_attention_heads num_key_value_heads n_head n_heads num_heads attention_heads decoder_attention_heads "
    "encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads linear_num_key_heads "
    "linear_num_value_heads num_experts_per_tok num_experts_per_token moe_k moe_topk "
    "swa_num_attention_heads swa_num_key_value_heads index_num_heads",
    1: "n_group num_expert_group n_shared_experts topk_group n_groups mamba_n_groups first_k_dense_replace",
    0: "num_kv_shared_layers",
}
SIZES = {key: size for size, keys in SMALL.items() for key in keys.split()} | {"v_head_dim": 64}
UNSET = ("head_dim", "num_key_value_heads", "moe_intermediate_size")  # None by default, yet needed
DEPTHS = (
    *("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers", "depth"),
    *("num_decoder_layers", "num_encoder_layers", "num_blocks"),
)

# What the general rules get wrong.
ZAMBA = {"attention_hidden_size": 256, "attention_head_dim": 128, "kv_channels": 128}
GLOBAL = {"hidden_size_global": 128}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [12, 10, 10]}
DOTS = {"shared_experts_intermediate_size": 64, "index_n_heads": 2, "per_layer_config": {}, "head_dim": 64}
QWEN4 = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 64, "indexer_budget": 8}
QWEN4 |= {"indexer_compress_ratio": 2, "hc_lowrank": 32}
SPECIAL = {
    "blt": {"encoder_hash_byte_group_vocab": 128, "encoder_config": GLOBAL, "decoder_config": GLOBAL},
    "cohere_compass_text": {"rope_parameters": {"full_attention": ROPE, "sliding_attention": ROPE}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"ffn_hidden_size": 128}},
    "dots3_note": {
        "text_config": DOTS,
        "vision_config": {"adapter_in_dim": 128, "adapter_out_dim": 128, "per_layer_config": {}},
        "audio_config": {"adapter_input_size": 128, "adapter_out_dim": 128, "downsample_hidden_size": 32},
    },
    "dots3_note_text": DOTS,
    "falcon_h1": {"mamba_d_ssm": 256},
    "gemma4_text": {"enable_moe_block": True, "top_k_experts": 2},
    "kolibri1_1": {"index_num_heads": 1, "index_layers": None, "kv_source_layers": None},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "musicgen": {"num_codebooks": 1},
    "musicgen_melody": {"num_codebooks": 1},
    "qwen4_exp": {"text_config": QWEN4},
    "qwen4_exp_text": QWEN4,
    "reformer": {"is_decoder": True, "axial_pos_embds_dim": [64, 64], "attn_layers": ["local", "local"]},
    "xmod": {"default_language": "en_XX"},
    "zamba": {**ZAMBA, "num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]},
    "zamba2": {**ZAMBA, "num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]},
    "zaya": {"num_experts_per_tok": 1},
}


def shrunk(config, depth):
    """The arguments for a small copy of a config."""
    stored = config.to_dict()
    layers = getattr(config, "num_hidden_layers", None)
    arguments = {}
    for key, value in stored.items():
        if isinstance(inner := vars(config).get(key), transformers.PreTrainedConfig):
            arguments[key] = {"model_type": inner.model_type, **shrunk(inner, depth)}
        elif key in DEPTHS and isinstance(value, int):
            arguments[key] = min(value, depth)
        elif isinstance(value, list) and len(value) == layers and layers > depth:
            others = [each for each in value if each not in value[: depth - 1]]  # so that both kinds of layer occur
            arguments[key] = value[: depth - 1] + (others or value[depth - 1 :])[:1]
        elif key in SIZES and (isinstance(value, int) or (value is None and ("expert" in key or key in UNSET))):
            arguments[key] = SIZES[key]
        elif key.endswith("token_id") and isinstance(value, int | list):
            arguments[key] = value if isinstance(value, int) and value < 4 else 3
    if "qk_rope_head_dim" in stored and "head_dim" in arguments:  # latent attention means its rotary part by this
        arguments["head_dim"] = SIZES["qk_rope_head_dim"]
    return arguments


def reference_model(model_type, folder):
    """transformers' own model, as it loads it from a file."""
    kind = transformers.CONFIG_MAPPING[model_type]
    model_class = getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type])
    build = transformers.AutoModelForCausalLM.from_config
    if model_type.startswith("musicgen"):  # its causal model is only the decoder
        kind, build = model_class.config_class, model_class._from_config
    arguments = shrunk(kind(), 2)
    for key, value in SPECIAL.get(model_type, {}).items():
        arguments[key] = arguments[key] | value if isinstance(arguments.get(key), dict) else value
    config = kind(**arguments)
    with torch.device("meta"):
        size = build(copy.deepcopy(config)).num_parameters()
    if size > MAX_PARAMETERS:
        raise MemoryError(f"it still has {size} parameters")
    torch.manual_seed(0)
    built = build(config, dtype=torch.bfloat16)
    built.save_pretrained(folder)
    model = type(built).from_pretrained(folder, dtype=torch.bfloat16)
    if not logits(model).isfinite().all():
        raise ArithmeticError("its logits are not finite")
    return model


def logits(model):
    torch.manual_seed(0)
    return model(input_ids=TOKENS, use_cache=False).logits.float()


def dequantized_gate(x, gate_up, bias=None, *, activation):
    return GATES[activation](*dequantized_product(x, gate_up, bias).chunk(2, -1))


def dequantized_product(x, weight, bias=None):
    if x.dtype != torch.bfloat16:
        raise TypeError(f"the kernels would refuse activations in {x.dtype}")
    return torch.nn.functional.linear(x, dense_form(weight, x.dtype), None if bias is None else bias.to(x.dtype))


def dense_form(weight, dtype):
    return weight.to(dtype) if isinstance(weight, torch.Tensor) else weight.dequantize(dtype)


def dequantized_moe(x, gate_up, down, ids, shares, *, activation, gate_up_bias, down_bias, out):
    if x.dtype == torch.float32 or x.dim() != 2 or ids.shape != shares.shape:
        raise TypeError(f"the kernels would refuse {x.dtype} {list(x.shape)}, with ids {list(ids.shape)}")
    total = torch.zeros_like(x, dtype=torch.float32)
    for at in range(len(down)):
        first, second = (None if bias is None else bias[at] for bias in (gate_up_bias, down_bias))
        sums = torch.nn.functional.linear(x, dense_form(gate_up[at], x.dtype), first)
        rows = torch.nn.functional.linear(GATES[activation](*sums.chunk(2, -1)), dense_form(down[at], x.dtype), second)
        total += rows * (shares * (ids == at)).sum(-1, keepdim=True)
    return total.to(x.dtype) if out is None else out.copy_(total)


@torch.no_grad()
def with_values_of(model, reference):
    """transformers' own `reference`, given the dequantised weights of `model`."""
    for name, module in model.named_modules():
        if isinstance(module, wl.nn.Linear):
            own = matrix_of(reference.get_submodule(name))
            own.copy_(dense_form(module.weight, own.dtype))
        elif isinstance(module, Experts):
            theirs, width = reference.get_submodule(name), module.filing.sizes.width
            gate_up, down = (dense_form(each, theirs.down_proj.dtype) for each in module.weights[:2])
            halves = [half[:, :width] for half in gate_up.chunk(2, 1)]
            gate_up = torch.stack(halves, 1 if theirs.is_concatenated else 2).flatten(1, 2)
            for own, values in (theirs.gate_up_proj, gate_up), (theirs.down_proj, down[..., :width]):
                own.copy_(values.mT if theirs.is_transposed else values)
    return reference


def differ(found, expected):
    return not (found - expected).norm() <= 0.02 * expected.norm()


def experts_differ(ours, theirs):
    """Tiny experts add little to the logits, so they meet their model's own loop, on inputs that reach any clamp."""
    count, hidden, _ = ours.filing.sizes
    x, (shares, ids) = 16 * torch.randn(8, hidden).bfloat16(), torch.rand(8, count).bfloat16().topk(1)
    return differ(ours(x, ids, shares).float(), type(theirs).forward.__wrapped__(theirs, x, ids, shares).float())


def round_trip(dense, kind, folder):
    """The outcome, and its details."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = wl.quantize_model(copy.deepcopy(dense), kind, progress=False)
    reference = with_values_of(model, copy.deepcopy(dense))
    ours = [name for name, module in model.named_modules() if isinstance(module, Experts)]
    if any(experts_differ(model.get_submodule(name), reference.get_submodule(name)) for name in ours):
        return "wrong", f"{kind}, in its experts"
    if differ(found := logits(model), logits(reference)):
        return "wrong", f"{kind}, once quantised"
    model.save_pretrained(folder)
    if not torch.equal(logits(wl.from_pretrained(folder)), found):
        return "wrong", f"{kind}, once reloaded"
    left = [name for name, own in model.named_parameters() if own.ndim > 1 and name.rpartition(".")[0] not in ours]
    if not any("experts" in name for name in left):
        return "pass, experts too" if ours else "pass", ""
    if not any("unquantised" in str(each.message) for each in caught):
        return "wrong", "its experts stay in 16 bits without a warning"
    return "pass, with a warning that experts stay in 16 bits", str(caught[0].message)


def generated(model):
    """The logits of some steps of `generate`, which is given the same tokens whatever they are."""
    steps, tokens = [], TOKENS.to(model.device)

    def record(_, scores):
        steps.append(scores.clone())
        return torch.zeros_like(scores).index_fill_(1, tokens[0, len(steps) % 4], 1)

    plain = {"do_sample": False, "num_beams": 1, "eos_token_id": None, "forced_eos_token_id": None}
    model.generate(tokens, attention_mask=torch.ones_like(tokens), logits_processor=[record], max_new_tokens=5, **plain)
    return torch.stack(steps).nan_to_num(neginf=0)


def fast_generation(folder):
    model = wl.from_pretrained(folder).to("cuda" if torch.cuda.is_available() else "cpu")
    try:
        expected = generated(model)
    except Exception as error:
        return "not tried: `generate` fails without it", repr(error)
    found = generated(wl.speed_up(model, max_length=16, fuse=False))
    return "wrong" if differ(found, expected) else "pass", f"{(found - expected).norm() / expected.norm():.1e}"


def saving(dense, folder):
    if differ(logits(wl.from_pretrained(f"{folder}/dense")), logits(dense)):
        return "wrong", "in 16 bits"
    return max(round_trip(dense, kind, f"{folder}/{kind}") for kind in ("int4", "fp8"))


def outcome_of(trial, *arguments):
    try:
        return trial(*arguments)
    except wl.Error as error:
        return "refused", str(error)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return "crashed", f"{error!r} in {place.name}: {place.line}"


@torch.no_grad()
def examine(model_type):
    """The outcome and its details, for each trial that was reached."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        try:
            dense = reference_model(model_type, f"{folder}/dense")
        except Exception as error:
            return {"saving": ("not tried: no tiny model runs in transformers itself", repr(error))}
        outcomes = {"saving": outcome_of(saving, dense, folder)}
        if outcomes["saving"][0].startswith("pass"):
            outcomes["speed_up"] = outcome_of(fast_generation, f"{folder}/int4")
        return outcomes


def prepare():
    torch.set_num_threads(1)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    wl.ops.linear, wl.ops.moe = dequantized_product, dequantized_moe
    wl.ops.gated_linear = dequantized_gate


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES), help="by default all")
    parser.add_argument("--jobs", type=int, default=1, help="the number of processes")
    options = parser.parse_args()
    outcomes = defaultdict(list)
    with multiprocessing.Pool(options.jobs, prepare) as pool:
        for done, (model_type, trials) in enumerate(zip(options.types, pool.imap(examine, options.types)), 1):
            for trial, (outcome, details) in trials.items():
                outcomes[trial, outcome].append(model_type)
                print(f"[{done}/{len(options.types)}] {model_type}, {trial}: {outcome}  {details[:300]}", flush=True)
    print(f"\ntransformers {transformers.__version__}")
    for (trial, outcome), names in sorted(outcomes.items()):
        print(f"{trial}, {len(names)} {outcome}: {' '.join(names)}")
    return int(any(outcome in ("wrong", "crashed") for _, outcome in outcomes))


if __name__ == "__main__":
    raise SystemExit(main())
