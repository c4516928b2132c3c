"""Times the attention and norm examples: `python benchmarks/attention.py [prefill] [decode] [norm]`.

Prefill runs beside torch's cuDNN attention, and the norm beside a copy of as many bytes.
"""

import runpy
import sys
from functools import partial
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import rms_norm, scaled_dot_product_attention

from warploom.runtime import timing

HEAD_SIZE = 128
PREFILLS = (2, 16, 8192), (8, 16, 2048), (32, 16, 512)  # batch, heads, length
DECODES = (64, 4096, 4), (8, 8192, 16), (1, 32768, 64)  # sequences, length, parts
NORMS = [(rows, width) for rows in (16384, 2048) for width in (896, 2880, 4096)]

normal = partial(torch.randn, device="cuda", dtype=torch.bfloat16)


def example(file: str, name: str):
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{file}.py"))[name]


def check(out: torch.Tensor, expected: torch.Tensor) -> None:
    assert (out.float() - expected.float()).norm() < 5e-3 * expected.float().norm(), "the example's result is wrong"


def time_prefill(kernels: dict, batch: int, heads: int, length: int, causal: bool) -> None:
    sets = timing.sets_needed(4 * 2 * batch * heads * length * HEAD_SIZE)
    operands = [list(normal(4, batch, heads, length, HEAD_SIZE)) for _ in range(sets)]

    def cudnn(at):
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return scaled_dot_product_attention(*operands[at][:3], is_causal=causal)

    for kernel in kernels.values():
        operands[0][3].fill_(torch.nan)
        kernel(*operands[0])
        check(operands[0][3], cudnn(0))
    ours = {name: lambda at, kernel=kernel: kernel(*operands[at]) for name, kernel in kernels.items()}
    times = timing.compare({"cuDNN": cudnn} | ours, sets)
    operations = (2 if causal else 4) * batch * heads * length * length * HEAD_SIZE
    figures = (f"{name} {operations / us / 1e6:.0f} ({times['cuDNN'] / us:.2f}x)" for name, us in times.items())
    print(f"{'causal' if causal else 'full'}, {batch} x {heads} heads x {length}, TFLOP/s: {', '.join(figures)}")


def time_decode(sequences: int, length: int, parts: int, heads: int = 8, group: int = 4, page_size: int = 16) -> None:
    kernel = example("paged_attention", "PagedAttention")(HEAD_SIZE, group, page_size, parts)
    pages, nbytes = sequences * length // page_size, 2 * 2 * sequences * length * heads * HEAD_SIZE
    sets = timing.sets_needed(nbytes)
    q, (k, v) = normal(sequences, heads * group, HEAD_SIZE), normal(2, sets, pages, heads, page_size, HEAD_SIZE)
    table = torch.randperm(pages, device="cuda", dtype=torch.int32).view(sequences, -1)
    lengths = table.new_full([sequences], length)
    keys, values = (cache[0, table[0]].transpose(0, 1).flatten(1, 2).float() for cache in (k, v))
    expected = scaled_dot_product_attention(q[0].view(heads, group, -1).float(), keys, values).flatten(0, 1)
    check(kernel(q, k[0], v[0], table, lengths)[0], expected)
    (us,) = timing.compare({"ours": lambda at: kernel(q, k[at], v[at], table, lengths)}, sets).values()
    print(f"decoding {sequences} x {length} in {parts} parts: {us:.1f} us, {nbytes / us / 1e3:.0f} GB/s")


def time_norm(rows: int, width: int) -> None:
    kernel, sets = example("rms_norm", "RmsNorm")(width), timing.sets_needed(3 * 2 * rows * width)
    (x, residual, out), weight = normal(3, sets, rows, width), normal(width)
    expected = rms_norm(x[0].float() + residual[0], [width], weight.float(), 1e-6)
    kernel(x[0], residual[0], weight, out[0])
    check(out[0], expected)
    source, target = normal(2, sets, 2 * rows, width)  # the norm too reads two matrices and writes two
    contenders = {
        "ours": lambda at: kernel(x[at], residual[at], weight, out[at]),
        "copy": lambda at: target[at].copy_(source[at]),
    }
    us, copy = timing.compare(contenders, sets).values()
    print(f"norm {rows} x {width}: {us:.1f} us, {2 * source[0].nbytes / us / 1e3:.0f} GB/s, {copy / us:.0%} of a copy")


def prefill() -> None:
    for causal in False, True:
        files = {"Hopper": "hopper_attention", "portable": "flash_attention"}
        kernels = {name: example(file, "Attention")(HEAD_SIZE, causal) for name, file in files.items()}
        for shape in PREFILLS:
            time_prefill(kernels, *shape, causal)


def decode() -> None:
    for shape in DECODES:
        time_decode(*shape)


def norm() -> None:
    for shape in NORMS:
        time_norm(*shape)


if __name__ == "__main__":
    groups = {group.__name__: group for group in (prefill, decode, norm)}
    if not groups.keys() >= set(sys.argv[1:]) or not torch.cuda.is_available():
        sys.exit(f"{__doc__}It needs an H100 or an H200.")
    versions = f"torch {torch.__version__} and cuDNN {torch.backends.cudnn.version()}"
    print(f"bf16, normally distributed, on {torch.cuda.get_device_name()} with {versions}")
    for name in sys.argv[1:] or groups:
        groups[name]()
