"""The products, with every tensor inside a band of NaNs that must be neither read nor written."""

import dataclasses
from copy import copy as shallow_copy

import torch

import warploom as wl
from warploom.ops.api import as_product
from warploom.runtime.arguments import span_bytes

MARGIN = 256  # bytes
POISON = 0xFF  # a NaN in every float type


def aligned_rows(*shape, dtype, device):
    """NaNs whose rows start on 16 bytes and have a gap after them, however ragged they are."""
    step = 16 // dtype.itemsize
    pitch = (shape[-1] // step + 1) * step if shape else 1
    whole = torch.full((*shape[:-1], pitch * dtype.itemsize), POISON, dtype=torch.uint8, device=device).view(dtype)
    return whole[..., : shape[-1]] if shape else whole[0]


def in_aligned_rows(tensor):
    return aligned_rows(*tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


class Bands:
    def __init__(self):
        self.buffers = []

    def around(self, value):
        """A copy of a tensor or a weight, with the same strides and alignment."""
        if isinstance(value, wl.StackedWeight):
            stack = shallow_copy(value)
            stack.parts = {name: self.around(part) for name, part in value.parts.items()}
            return stack
        if dataclasses.is_dataclass(value):
            return dataclasses.replace(value, **{name: self.around(part) for name, part in vars(value).items()})
        if not isinstance(value, torch.Tensor):
            return value
        start, span = MARGIN + value.data_ptr() % 16, span_bytes(value)
        buffer = torch.full((start + span + MARGIN,), POISON, dtype=torch.uint8, device=value.device)
        copy = buffer[start : start + span].view(value.dtype).as_strided(value.shape, value.stride())
        distinct = tuple(slice(None) if stride else slice(1) for stride in value.stride())
        copy[distinct] = value[distinct]
        self.buffers.append((buffer, buffer.clone(), copy))
        return copy

    def check(self, out):
        for buffer, before, tensor in self.buffers:
            if tensor is out:
                before.view(out.dtype).as_strided(out.shape, out.stride(), out.storage_offset()).copy_(out)
            assert torch.equal(buffer, before), f"{int((buffer != before).sum())} bytes outside `out` were written"


def guarded(product, *arguments, out, **options):
    bands = Bands()
    inner = bands.around(out)
    assert product(*map(bands.around, arguments), out=inner, **options) is inner
    bands.check(inner)
    return out.copy_(inner)


def _result(like, shape, dtype):
    return aligned_rows(*shape, dtype=dtype or like.dtype, device=like.device)


def linear(x, weight, bias=None, *, out=None, **options):
    out = _result(x, (*x.shape[:-1], weight.shape[0]), options.get("out_dtype")) if out is None else out
    return guarded(wl.linear, x, weight, bias, out=out, **options)


def matmul(a, b, *, out=None, **options):
    shape = (a.to("meta") @ b.to("meta")).shape
    return guarded(wl.matmul, a, b, out=_result(a, shape, options.get("out_dtype")) if out is None else out, **options)


def fp8_linear(x, x_scale, w, w_scale, *, out=None, out_dtype=torch.bfloat16):
    out = _result(x, (*x.shape[:-1], len(w)), out_dtype) if out is None else out
    return guarded(wl.fp8_linear, x, x_scale, w, w_scale, out=out)


class Plans:
    """A product that runs with any of its plans. `ranked` has the cost model's favourite first."""

    def __init__(self, product, tensors, options, out):
        self.bands = Bands()
        self.out = self.bands.around(out)
        self.layer, self.rows, self.tensors = product.prepare((*map(self.bands.around, tensors), self.out), options)
        self.ranked = self.layer.ranked(self.rows)

    @staticmethod
    def of_linear(x, weight, out, bias=None, activation=None):
        product, tensors, options = as_product(x, weight, bias, activation=activation)
        return Plans(product, tensors[:-1], options, out)

    def run(self, plan):
        self.out.fill_(torch.nan)
        self.layer.program(plan).run(self.rows, self.tensors)
        self.bands.check(self.out)
        return self.out
