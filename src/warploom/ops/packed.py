"""The product with weights that are decoded in registers, whatever their format."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warploom.errors import ArgumentError
from warploom.gemm.formats.floats import E2m1, E4m3
from warploom.gemm.formats.integers import Int4, Int8
from warploom.gemm.formats.packed import STRIP, ArrangeActivations, Packed
from warploom.gemm.problem import Problem, suits_tma
from warploom.lang.values import cdiv
from warploom.ops import checks
from warploom.ops.operators import Operator
from warploom.ops.products import sum_of_nothing
from warploom.ops.routes import Recipe
from warploom.pipeline.epilogue import ACTIVATIONS
from warploom.quant.packing import TILE_K, TILE_N, TILE_WORDS
from warploom.runtime.arguments import FROM_TORCH
from warploom.runtime.program import Step, View


class Encoding(NamedTuple):
    """A format, and the `scales` [K / 128 * steps, N, width] that it reads. With none, it needs `factors`."""

    format: Callable[..., Packed]
    steps: tuple[int, ...] = ()
    width: int = 0
    dtypes: tuple[torch.dtype, ...] = ()


ENCODINGS = {
    "int4": Encoding(Int4, (1, 2, 4), 2, checks.OUTPUTS),
    "int8": Encoding(Int8, (1, 2, 4), 2, checks.OUTPUTS),
    "int8_rows": Encoding(Int8),
    "fp8_rows": Encoding(E4m3),
    "mxfp4": Encoding(E2m1, (1,), 4, (torch.uint8,)),
    "nvfp4": Encoding(E2m1, (1,), 8, (torch.uint8,)),
}
_arrange = ArrangeActivations()


class PackedLinear(Operator):
    schema = (
        "packed_linear(Tensor x, Tensor words, Tensor? scales, Tensor? factors, Tensor? columns, Tensor? bias, "
        "int n, int k, str encoding, str? activation, ScalarType? out_dtype)"
    )

    def shape(self, x: Tensor, *rest: Any) -> tuple[int, ...]:
        return (*x.shape[:-1], rest[len(self.names) - 1])

    def check(self, x: Tensor, words: Tensor, scales: Any, *rest: Any) -> None:
        factors, columns, bias, n, k, name, activation = rest
        checks.check_dtype("x", x.dtype, checks.HALVES)
        checks.check_layer(x, (n, k), bias, activation)
        if name not in ENCODINGS:
            raise ArgumentError(f"`encoding` must be one of {', '.join(ENCODINGS)}, not {name!r}")
        format, steps, width, dtypes = ENCODINGS[name]
        if (scales is not None) != bool(steps):
            raise ArgumentError(f"the encoding {name!r} takes {'' if steps else 'no '}`scales`")
        groups, tiles = cdiv(k if columns is None else columns.numel(), TILE_K), cdiv(n, TILE_N)
        _check_tiles("words", words, (torch.int32,), (groups, tiles * format().bits // 4, TILE_WORDS))
        if scales is not None:
            count = next((groups * each for each in steps if scales.shape[:1] == (groups * each,)), groups)
            _check_tiles("scales", scales, dtypes, (count, tiles * TILE_N, width))
        if factors is not None:
            checks.check_packed("factors", factors, [torch.float32], (n,))
        if columns is not None:
            checks.check_packed("columns", columns, [torch.int32], (groups * TILE_K,))

    def recipe(self, x: View, words: View, scales: Any, *rest: Any) -> Recipe:
        (factors, columns, bias, out, _, k, name, activation), groups, before = rest, words.shape[0], []
        if k == 0:
            return sum_of_nothing(out, bias, activation)
        if columns is not None or k % STRIP or not suits_tma(x):
            given, x = x, View.temporary(x.dtype, x.shape[0], groups * TILE_K)
            before = [Step(_arrange, given, columns, x)]
        settings: dict[str, Any] = {"dtype": FROM_TORCH[x.dtype]}
        if scales is not None:
            (count, rows, width), size = scales.shape, scales.dtype.itemsize
            steps, unit, pitch = count // groups, width * size // 4, scales.strides[0] * size // 4
            settings |= {"steps": steps, "scale_words": unit, "scale_dtype": FROM_TORCH[scales.dtype]}
            scales = View(scales.source, torch.uint32, (groups, steps, rows * unit), (steps * pitch, pitch, 1))
        format, words = ENCODINGS[name].format(**settings), words._replace(dtype=torch.uint32)
        problem = Problem(format, x, words, out, bias, ACTIVATIONS.get(activation), b_scales=scales, b_factors=factors)
        return before, problem


class Int4Linear(PackedLinear):
    """The same, with the encoding "int4"."""

    schema = (
        "int4_linear(Tensor x, Tensor words, Tensor scales, Tensor? columns, Tensor? bias, int n, int k, "
        "str? activation, ScalarType? out_dtype)"
    )

    def check(self, x: Tensor, words: Tensor, scales: Any, *rest: Any) -> None:
        super().check(x, words, scales, None, *rest[:-1], "int4", rest[-1])

    def recipe(self, x: View, words: View, scales: Any, *rest: Any) -> Recipe:
        return super().recipe(x, words, scales, None, *rest[:-1], "int4", rest[-1])


def _check_tiles(name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...], shape: tuple[int, ...]) -> None:
    checks.check_dtype(name, tensor.dtype, dtypes)
    checks.check_shape(name, tensor, shape)
    starts = math.gcd(tensor.data_ptr(), tensor.stride(0) * tensor.itemsize)
    if tensor.numel() and (starts % 16 or not tensor[0].is_contiguous()):
        raise ArgumentError(f"`{name}` must be contiguous and start on 16 bytes, unless it is only cut along N")


PACKED_LINEAR, INT4_LINEAR = PackedLinear(), Int4Linear()
