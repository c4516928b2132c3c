"""Writes this folder's files with the warploom that is imported: `PYTHONPATH=CHECKOUT/src:tests python write.py`."""

import inspect
import json
import re
import shutil
from pathlib import Path

import torch
from public_names import commands, find, parameters
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

import warploom as wl
from warploom.cli.results import Report, Result

HERE, CHECKOUT = Path(__file__).parent, Path(wl.__file__).parents[2]
OPERATORS = ("matmul", "linear", "int4_linear", "fp8_weight_linear", "fp8_linear")
MADE_BY_KERNELS = ("RegisterTensor", "SharedTensor", "GlobalTensor", "Script", "Class")  # no constructor is public


def public_names():
    """Every exported name, and those members of its classes that the manual or the examples mention."""
    pages = [CHECKOUT / "README.md", *CHECKOUT.glob("docs/*.md"), *CHECKOUT.glob("examples/**/*.py")]
    words = set(re.findall(r"\w+", " ".join(page.read_text() for page in pages)))
    paths = [name for name in dir(wl) if name[0] != "_" and not inspect.ismodule(find(name))]
    paths += [f"{module}.{name}" for module in ("nn", "pipeline", "layout", "compat") for name in find(module).__all__]
    owners = [path for path in paths if inspect.isclass(find(path)) and not issubclass(find(path), Exception)]
    owners += [f"Script.{name}" for name in ("mbarrier", "tma", "wgmma", "tcgen05", "cluster", "fence")]
    for owner in owners:
        kind = find(owner) if inspect.isclass(find(owner)) else type(find(owner))
        own = [base for base in kind.__mro__ if base.__module__.startswith("warploom")]
        if owner.startswith("pipeline"):  # what they inherit is listed under `Class`
            own = [base for base in own if base not in wl.Class.__mro__]
        paths += sorted({f"{owner}.{name}" for base in own for name in vars(base) if name[0] != "_" and name in words})

    def signature(path):
        found = find(path)
        is_made = inspect.isclass(found) and path in owners and path not in MADE_BY_KERNELS
        return parameters(found) if inspect.isfunction(found) or inspect.ismethod(found) or is_made else None

    return {path: signature(path) for path in paths}


def write_surface():
    surface = {
        "names": public_names(),
        "operators": {name: str(getattr(torch.ops.warploom, name).default._schema) for name in OPERATORS},
        "commands": commands(),
    }
    sections = [
        f'"{title}": {{\n' + ",\n".join(f" {json.dumps(key)}: {json.dumps(rows[key])}" for key in rows) + "\n}"
        for title, rows in surface.items()
    ]
    (HERE / "surface.json").write_text("{" + ",\n".join(sections) + "}\n")


def write_layers():
    dense, bias, x = torch.randn(16, 160).half(), torch.randn(16).half(), torch.randn(3, 160).half()
    gptq = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}
    tensors, _ = wl.save_weight(wl.quantize(dense, "int4", 32), gptq)
    weights = {
        "dense": dense,
        "int4": wl.quantize(dense, "int4", 64),
        "act-order": wl.load_weight({**tensors, "g_idx": tensors["g_idx"][torch.randperm(160)]}, gptq),
        "fp8": wl.quantize(dense, "fp8"),
    }
    layers = {kind: wl.nn.Linear(weight, bias) for kind, weight in weights.items()}
    torch.save(weights, HERE / "weights.pt")
    torch.save(layers, HERE / "layers.pt")
    torch.save({kind: layer.state_dict() for kind, layer in layers.items()}, HERE / "states.pt")
    expected = {"x": x, "bias": bias}
    for kind, layer in layers.items():
        expected[f"{kind}.output"] = layer(x)
        expected[f"{kind}.weight"] = dense if kind == "dense" else layer.weight.dequantize(torch.float32)
    save_file(expected, HERE / "expected.safetensors")


def write_models():
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    tokens, logits = torch.tensor([[3, 14, 15]]), {}
    for kind in "int4", "fp8":
        model = wl.quantize_model(LlamaForCausalLM(LlamaConfig(vocab_size=16, **sizes)).half(), kind)
        model.save_pretrained(HERE / kind)
        logits[kind] = wl.from_pretrained(HERE / kind)(tokens).logits
    save_file({"tokens": tokens, **logits}, HERE / "logits.safetensors")


def write_bench():
    times, errors = {"warploom": 10.0, "cublas": 30.0}, {"warploom": 0.001, "cublas": 0.002}
    result = Result("w4a16", "M = 1", [1, 4096, 4096], times, errors, {"humming": "RuntimeError: made up"})
    Report({"gpu": "Made-up card", "runtime": "CUDA 13.0"}, [result]).save(HERE / "bench.json")


if __name__ == "__main__":
    torch.manual_seed(0)
    shutil.copytree(CHECKOUT / "examples", HERE / "examples", ignore=lambda *_: ["__pycache__"], dirs_exist_ok=True)
    write_surface()
    write_bench()
    with wl.simulate(), torch.no_grad():
        write_layers()
        write_models()
