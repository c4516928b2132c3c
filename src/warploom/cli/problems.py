"""The benchmark's operands, drawn from a normal distribution, and the check of a result against their fp32 product.

All of it is plain torch, so that the reference owes nothing to the code that it checks.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from warploom.cli.shapes import Shape
from warploom.errors import Error
from warploom.runtime import timing

GROUP = 128  # values of K that share a scale, in both quantised formats


class WrongResult(Error):
    """A product differs from the reference by more than rounding explains."""


def verify(out: Tensor, expected: Tensor, tolerance: float) -> float:
    """The relative error of a result that is right. One wrong element in millions is caught too."""
    difference, typical = out.float() - expected, _root_mean_square(expected)
    error, worst = _root_mean_square(difference) / typical, difference.abs().max().item() / typical
    if not (error <= tolerance and worst <= 20 * tolerance):
        raise WrongResult(f"wrong result: the relative error is {error:.1e}, and {worst:.1e} in the worst element")
    return error


def rotating(call: Callable[[], object], sets: int) -> Callable[[int], object]:
    copies = [copy.deepcopy(call) for _ in range(sets)]
    return lambda index: copies[index]()


class Problem:
    """`x @ w.mT`. The tensors `x` and `w` have 16 bits; a quantised problem has their quantised forms as well."""

    dtype = out_dtype = torch.bfloat16
    tolerance = 4e-3  # of the relative error; rounding to bf16 alone gives 1.7e-3
    x_bits = w_bits = 16
    rounds = 5  # of timing

    def __init__(self, shape: Shape, device: str) -> None:
        *batch, self.m, self.n, self.k = shape
        self.out_shape = (*batch, self.m, self.n)
        generator = torch.Generator(device).manual_seed(0)
        self.x, self.w = (
            torch.randn(*batch, rows, self.k, dtype=self.dtype, device=device, generator=generator)
            for rows in (self.m, self.n)
        )

    @property
    def nbytes(self) -> int:
        """What the leanest contender reads and writes."""
        inputs = (self.x.numel() * self.x_bits + self.w.numel() * self.w_bits) // 8
        return inputs + math.prod(self.out_shape) * self.out_dtype.itemsize

    @property
    def sets(self) -> int:
        return timing.sets_needed(self.nbytes)

    def rotating(self, call: Callable[..., object]) -> Callable[[int], object]:
        """The call on each of the `sets` of operands."""
        return rotating(call, self.sets)

    def output(self) -> Tensor:
        return torch.full(self.out_shape, torch.nan, dtype=self.out_dtype, device=self.x.device)

    def exact_operands(self) -> tuple[Tensor, Tensor]:
        return self.x.float(), self.w.float()

    @cached_property
    def expected(self) -> Tensor:
        x, w = self.exact_operands()
        return x @ w.mT

    def verify(self, out: Tensor, ours: bool = True) -> float:
        """A peer is allowed twice our error, since some round their scales and partial sums to 16 bits."""
        return verify(out, self.expected, self.tolerance * (1 if ours else 2))


class Batched(Problem):
    dtype, out_dtype = torch.float16, torch.float32
    tolerance = 1e-4


class W4A16(Problem):
    """Weights with a scale and a zero point to each group, as the tensors of a GPTQ checkpoint."""

    dtype = out_dtype = torch.float16
    tolerance = 1e-3
    w_bits = 4

    def __init__(self, shape: Shape, device: str) -> None:
        super().__init__(shape, device)
        groups = self.w.view(self.n, -1, GROUP)
        least, greatest = groups.aminmax(dim=-1, keepdim=True)
        self._scales = (greatest - least) / 15
        zeros = (-least / self._scales).round().clamp(0, 15)
        codes = ((groups / self._scales).round() + zeros).clamp(0, 15)
        self._levels = codes - zeros
        self.w = (self._levels * self._scales).flatten(1)
        self.gptq = {
            "qweight": pack_nibbles(codes.flatten(1)).T.contiguous(),
            "qzeros": pack_nibbles(zeros.flatten(1).T),
            "scales": self._scales.flatten(1).T.contiguous(),
        }
        self.gptq_config = {
            "quant_method": "gptq",
            "checkpoint_format": "gptq_v2",
            "bits": 4,
            "group_size": GROUP,
            "sym": False,
            "desc_act": False,
        }

    def exact_operands(self) -> tuple[Tensor, Tensor]:
        return self.x.float(), (self._levels * self._scales.float()).flatten(1)


class W4A16Bf16(W4A16):
    dtype = out_dtype = torch.bfloat16
    tolerance = Problem.tolerance


class Fp8(Problem):
    """Scales per 1x128 of x, with M innermost as cuBLAS and DeepGEMM need them, and per 128x128 of w."""

    tolerance = 6e-3
    x_bits = w_bits = 8

    def __init__(self, shape: Shape, device: str) -> None:
        super().__init__(shape, device)
        self.x8, x_scale = _quantize_blocks(self.x, rows=1)
        self.x_scale = x_scale.T.contiguous().T
        self.w8, self.w_scale = _quantize_blocks(self.w, rows=GROUP)
        # Quantising these again gives the same codes, so one reference serves those who start from bf16 too.
        self.x, self.w = (operand.to(self.dtype) for operand in self.exact_operands())

    def exact_operands(self) -> tuple[Tensor, Tensor]:
        return _dequantize_blocks(self.x8, self.x_scale, rows=1), _dequantize_blocks(self.w8, self.w_scale, rows=GROUP)


class Stored(Problem):
    """Random codes and scales of one kind, as the `tensors` and `config` of a compressed-tensors layer."""

    def __init__(self, kind: str, shape: Shape, device: str) -> None:
        super().__init__(shape, device)
        self.w_bits = 4 if "fp4" in kind else 8
        self._generator = torch.Generator(device).manual_seed(1)
        element = "int" if "int8" in kind else "float"
        weights = {"num_bits": self.w_bits, "type": element, "strategy": "channel"}
        group = {"weights": weights, "format": f"{element}-quantized", "targets": ["Linear"]}
        if self.w_bits == 4:
            weights |= {"strategy": "group", "group_size": (block := 32 if kind == "mxfp4" else 16)}
            group["format"] = f"{kind}-pack-quantized"
            self._levels, self._scales = self._fp4(block)
        elif kind == "int8":
            weights |= {"strategy": "group", "group_size": GROUP}
            group["format"] = "pack-quantized"
            self._levels, self._scales = _as_bytes(self.w, "int"), self._draw(64, 128, GROUP).bfloat16() / 4096
            packed = (self._levels.view(torch.uint8) ^ 0x80).view(torch.int32)
            self.tensors = {
                "weight_packed": packed,
                "weight_scale": self._scales,
                "weight_shape": torch.tensor(self.w.shape),
            }
        else:
            self._levels, self._scales = _as_bytes(self.w, element), self._draw(64, 128, self.k).float() / 4096
            self.tensors = {"weight": self._levels, "weight_scale": self._scales}
        if kind.endswith("rowwise"):  # x is made so that quantising it is exact, and one reference serves all
            group["input_activations"] = {**weights, "strategy": "token", "dynamic": True}
            self.x[:, 0] = 16
            self.x8, self.x_scale = _as_bytes(self.x, element), torch.full((self.m, 1), 1 / 32, device=device)
            self.x = self.x8.to(self.dtype) / 32
        self.config = {"quant_method": "compressed-tensors", "config_groups": {"all": group}}
        self.w = self.exact_operands()[1].to(self.dtype)

    def _draw(self, least: int, end: int, block: int) -> Tensor:
        """A byte for each block of each row of w."""
        shape, device = (self.n, self.k // block), self.w.device
        return torch.randint(least, end, shape, dtype=torch.uint8, device=device, generator=self._generator)

    def _fp4(self, block: int) -> tuple[Tensor, Tensor]:
        codes, sizes = self._draw(0, 16, 1), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]).to(self.w)
        if block == 32:
            stored = self._draw(124, 128, block)
            self.tensors, scales = {"weight_scale": stored}, (stored.float() - 127).exp2()
        else:
            stored = self._draw(0x68, 0x7F, block).view(torch.float8_e4m3fn)
            overall = torch.tensor([512.0], device=stored.device)
            self.tensors, scales = {"weight_scale": stored, "weight_global_scale": overall}, stored.float() / overall
        self.tensors["weight_packed"] = pack_nibbles(codes).view(torch.uint8)
        return torch.cat([sizes, -sizes])[codes.int()], scales

    def exact_operands(self) -> tuple[Tensor, Tensor]:
        blocks = self._levels.float().view(*self._scales.shape, -1)
        return self.x.float(), (blocks * self._scales.float()[..., None]).flatten(1)


def _as_bytes(normal: Tensor, element: str) -> Tensor:
    if element == "int":
        return (normal.float() * 32).round().clamp(-127, 127).to(torch.int8)
    return (normal.float() * 32).clamp(-448, 448).to(torch.float8_e4m3fn)


def _root_mean_square(values: Tensor) -> float:
    return values.square().mean().sqrt().item()


def pack_nibbles(codes: Tensor) -> Tensor:
    """Eight along the last axis to an int32, the first lowest."""
    codes = codes.to(torch.uint8)
    return (codes[:, ::2] | codes[:, 1::2] << 4).contiguous().view(torch.int32)


def _quantize_blocks(matrix: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    padded = torch.nn.functional.pad(matrix.float(), (0, 0, 0, -len(matrix) % rows))
    blocks = padded.view(len(padded) // rows, rows, -1, GROUP)
    scales = blocks.abs().amax((1, 3), keepdim=True) / torch.finfo(torch.float8_e4m3fn).max
    return (blocks / scales).view_as(padded)[: len(matrix)].to(torch.float8_e4m3fn), scales.squeeze((1, 3))


def _dequantize_blocks(codes: Tensor, scales: Tensor, rows: int) -> Tensor:
    row_scales = scales.repeat_interleave(rows, 0)[: len(codes), :, None]
    return (codes.float().view(len(codes), -1, GROUP) * row_scales).flatten(1)
