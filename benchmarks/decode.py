"""Decoding speed and memory of a model shaped like Llama-3-8B, with random weights, under CUDA graphs.

Contenders differ only in their linear layers. Each sequence attends to a full sliding window in a static cache, so
every step costs the same. A step runs from token to token, greedy sampling included.
"""

import argparse
import contextlib
import gc
import statistics
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import warploom as wl
from warploom.nn import Linear, warm_up
from warploom.quant import quantize

DTYPE = torch.bfloat16
MakeLinear = Callable[[Tensor], nn.Module]


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    vocabulary: int
    window: int

    @property
    def head_size(self) -> int:
        return self.hidden // self.heads


LLAMA_3_8B = Shape(layers=32, hidden=4096, intermediate=14336, heads=32, kv_heads=8, vocabulary=128256, window=512)
TINY = Shape(layers=1, hidden=128, intermediate=128, heads=4, kv_heads=2, vocabulary=128, window=8)


def torch_linear(weight: Tensor) -> nn.Module:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    return layer


def int4_linear(weight: Tensor) -> nn.Module:
    return Linear(quantize(weight, "int4"))


def fp8_linear(weight: Tensor) -> nn.Module:
    return Linear(quantize(weight, "fp8"))


# How each contender makes the layers of its blocks, and its output head.
CONTENDERS: dict[str, tuple[MakeLinear, MakeLinear]] = {
    "torch": (torch_linear, torch_linear),
    "dense": (Linear, Linear),
    "int4": (int4_linear, Linear),
    "fp8": (fp8_linear, Linear),
    "int4+head": (int4_linear, int4_linear),
}


def random(*size: int, device: str, std: float = 1.0) -> Tensor:
    return torch.empty(size, dtype=DTYPE, device=device).normal_(std=std)


class Block(nn.Module):
    """q, k and v are one product, as are gate and up, the way serving engines run them."""

    def __init__(self, shape: Shape, make: MakeLinear, device: str) -> None:
        super().__init__()

        def linear(n: int, k: int) -> nn.Module:
            return make(random(n, k, device=device, std=0.5 * k**-0.5))

        self.shape = shape
        self.qkv = linear((shape.heads + 2 * shape.kv_heads) * shape.head_size, shape.hidden)
        self.out = linear(shape.hidden, shape.hidden)
        self.gate_up = linear(2 * shape.intermediate, shape.hidden)
        self.down = linear(shape.hidden, shape.intermediate)
        self.attention_norm = nn.RMSNorm(shape.hidden, 1e-5, device=device, dtype=DTYPE)
        self.mlp_norm = nn.RMSNorm(shape.hidden, 1e-5, device=device, dtype=DTYPE)

    def forward(self, x: Tensor, cache: Tensor, slot: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        batch, heads, kv_heads, size = len(x), self.shape.heads, self.shape.kv_heads, self.shape.head_size
        qk, v = self.qkv(self.attention_norm(x)).view(batch, -1, 2, size // 2).split([heads + kv_heads, kv_heads], 1)
        q, k = torch.addcmul(qk * cos, qk.flip(2), sin).split([heads, kv_heads], 1)
        keys, values = cache
        keys.index_copy_(2, slot, k.reshape(batch, kv_heads, 1, size))
        values.index_copy_(2, slot, v.reshape(batch, kv_heads, 1, size))
        # The heads that share keys and values attend as the rows of one head.
        attended = F.scaled_dot_product_attention(q.reshape(batch, kv_heads, -1, size), keys, values)
        x = x + self.out(attended.reshape(batch, -1))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, dim=-1)
        return x + self.down(F.silu(gate) * up)


class Llama(nn.Module):
    def __init__(self, shape: Shape, contender: str, device: str) -> None:
        super().__init__()
        make, make_head = CONTENDERS[contender]
        torch.manual_seed(0)
        self.shape = shape
        self.embedding = random(shape.vocabulary, shape.hidden, device=device)
        self.head = make_head(random(shape.vocabulary, shape.hidden, device=device, std=shape.hidden**-0.5))
        self.blocks = nn.ModuleList(Block(shape, make, device) for _ in range(shape.layers))
        self.norm = nn.RMSNorm(shape.hidden, 1e-5, device=device, dtype=DTYPE)
        frequencies = 500_000.0 ** (-torch.arange(0, shape.head_size, 2, device=device) / shape.head_size)
        self.frequencies = torch.stack([-frequencies, frequencies])  # the sign that the first half's sine needs

    def forward(self, tokens: Tensor, position: Tensor, caches: Tensor) -> Tensor:
        angles = position * self.frequencies
        slot, cos, sin = position % self.shape.window, angles.cos().to(DTYPE), angles.sin().to(DTYPE)
        x = F.embedding(tokens, self.embedding)
        for block, cache in zip(self.blocks, caches):
            x = block(x, cache, slot, cos, sin)
        return self.head(self.norm(x))


def start_decoding(model: Llama, batch: int, device: str) -> tuple[Callable[[], object], Tensor]:
    """A function that decodes one more token of each sequence, and the logits of the first."""
    shape = model.shape
    torch.manual_seed(1)
    caches = random(shape.layers, 2, batch, shape.kv_heads, shape.window, shape.head_size, device=device)
    tokens, position = torch.arange(batch, device=device), torch.tensor([shape.window], device=device)

    def step() -> Tensor:
        logits = model(tokens, position, caches)
        tokens.copy_(logits.argmax(-1))
        position.add_(1)
        return logits

    first = step().float().cpu()  # compiles the kernels, too
    if device == "cpu":
        return step, first
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return lambda keep_alive=step: graph.replay(), first  # the graph reads tensors that only `step` refers to


def seconds_per_step(step: Callable[[], object], device: str) -> float:
    if device == "cpu":
        start = time.perf_counter()
        step()
        return time.perf_counter() - start
    steps, times = 10, []
    for _ in range(5):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            step()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / steps)
    return statistics.median(times)


def report(contender: str, shape: Shape, device: str, compile_ahead: bool, baseline: dict[int, tuple]) -> None:
    model = Llama(shape, contender, device)
    if compile_ahead and contender != "torch":
        warm_up(model, DTYPE)
    for batch in 1, 16:
        for dependent in [False] if contender == "torch" else [True, False]:
            gc.collect()
            if device == "cuda":
                torch.cuda.reset_peak_memory_stats()
            with wl.dependent_launch(dependent):
                step, logits = start_decoding(model, batch, device)
                seconds = seconds_per_step(step, device)
            del step
            memory = torch.cuda.max_memory_allocated() if device == "cuda" else torch.nan
            torch_seconds, torch_memory, torch_logits = baseline.setdefault(batch, (seconds, memory, logits))
            cosine = F.cosine_similarity(logits.flatten(), torch_logits.flatten(), dim=0)
            speed = f"{seconds * 1e3:.3f} | {batch / seconds:.0f} | {torch_seconds / seconds:.2f}x"
            space = f"{memory / 1e9:.2f} | {memory / torch_memory:.1%}"
            launch = "yes" if dependent else "no"
            print(f"| {contender} | {batch} | {launch} | {speed} | {space} | {cosine:.4f} |", flush=True)


def print_profile(shape: Shape, device: str) -> None:
    """Dependent launch is off, since the times of kernels that overlap do not add up."""
    with wl.dependent_launch(False):
        step, _ = start_decoding(Llama(shape, "int4", device), 1, device)
    on_gpu = device == "cuda"
    steps, activity = (5, torch.profiler.ProfilerActivity.CUDA) if on_gpu else (1, torch.profiler.ProfilerActivity.CPU)
    with torch.profiler.profile(activities=[activity]) as profile:
        for _ in range(steps):
            step()
        if on_gpu:
            torch.cuda.synchronize()
    times = [
        (event.self_device_time_total if on_gpu else event.self_cpu_time_total, event.count, event.key)
        for event in profile.key_averages()
    ]
    total = sum(micros for micros, _, _ in times)
    print(f"\nint4 at batch 1, without dependent launch: {total / steps:.0f} us of kernels a step\n")
    print("| us a step | share | calls a step | kernel |\n|---|---|---|---|")
    for micros, calls, name in sorted(times, reverse=True)[:20]:
        if micros:
            name = name.replace("at::native::", "").replace("(anonymous namespace)::", "").removeprefix("void ")
            print(f"| {micros / steps:.0f} | {micros / total:.1%} | {calls / steps:g} | `{name[:110]}` |")


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    ours = list(CONTENDERS)[1:]
    parser.add_argument("--tiny", action="store_true", help="check the script on the simulator; times mean nothing")
    parser.add_argument("--only", nargs="+", choices=ours, default=ours, help="the contenders to run beside torch")
    parser.add_argument("--warm-up", action="store_true", help="compile for every M in parallel, not on first use")
    options = parser.parse_args(arguments)
    if not options.tiny and not torch.cuda.is_available():
        parser.error("no GPU was found; --tiny runs without one")
    shape, device = (TINY, "cpu") if options.tiny else (LLAMA_3_8B, "cuda")

    print(f"{'CPU' if options.tiny else torch.cuda.get_device_name()}, torch {torch.__version__}, {shape}\n")
    print("| layers | batch | dependent launch | ms a step | tokens/s | speed-up | peak GB | memory | logit cosine |")
    print("|---" * 9 + "|")
    baseline: dict[int, tuple] = {}
    failed = False
    simulator = wl.simulate() if options.tiny else contextlib.nullcontext()
    with torch.no_grad(), sdpa_kernel(SDPBackend.FLASH_ATTENTION), simulator:
        report("torch", shape, device, False, baseline)
        for contender in options.only:
            try:
                report(contender, shape, device, options.warm_up, baseline)
            except Exception:  # the other contenders' figures are still worth having
                traceback.print_exc()
                failed = True
        if "int4" in options.only:
            print_profile(shape, device)  # last, as the profiler slows whatever follows it
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
