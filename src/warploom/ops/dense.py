"""16-bit products: reduces any shapes and strides to batches of matrices, and sends those to the best kernel."""

from __future__ import annotations

import itertools
import math

import torch

from warploom.errors import ArgumentError
from warploom.ops import blackwell, checks, hopper, portable
from warploom.targets import Target

Tensor = torch.Tensor


def matmul(a: Tensor, b: Tensor, out: Tensor | None, out_dtype: torch.dtype | None) -> Tensor:
    target = checks.find_target(a=a, b=b, out=out)
    result = checks.output(out, matmul_shape(a, b), out_dtype, a)
    left, right = a if a.dim() > 1 else a[None], b.mT if b.dim() > 1 else b[None]
    matrices = result if b.dim() > 1 else result.unsqueeze(-1)
    _product(left, right, None, matrices if a.dim() > 1 else matrices.unsqueeze(-2), None, target)
    return result


def matmul_shape(a: Tensor, b: Tensor) -> tuple[int, ...]:
    checks.check_dtype("a", a.dtype, checks.HALVES)
    checks.check_dtype("b", b.dtype, [a.dtype], like="a")
    mismatch = not a.dim() or not b.dim() or a.shape[-1] != b.shape[-min(2, b.dim())]
    batches = itertools.zip_longest(a.shape[:-2][::-1], b.shape[:-2][::-1], fillvalue=1)
    if mismatch or any(x != y and x != 1 and y != 1 for x, y in batches):
        raise ArgumentError(
            f"cannot multiply `a` of shape {list(a.shape)} by `b` of shape {list(b.shape)}: "
            "they must be [..., M, K] and [..., K, N], with leading axes that broadcast"
        )
    columns = b.shape[-1:] if b.dim() > 1 else ()
    return (*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *columns)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    out: Tensor | None,
    activation: str | None,
    out_dtype: torch.dtype | None,
) -> Tensor:
    target = checks.find_target(x=x, weight=weight, bias=bias, out=out)
    checks.check_dtype("x", x.dtype, checks.HALVES)
    checks.check_dtype("weight", weight.dtype, [x.dtype], like="x")
    checks.check_layer(x, weight.shape, bias, activation)
    result = checks.output(out, (*x.shape[:-1], len(weight)), out_dtype, x)
    _product(torch.atleast_2d(x), weight, bias, torch.atleast_2d(result), activation, target)
    return result


def merged_axes(sizes: tuple[int, ...], strides: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """The fewest axes that cover the same elements of several tensors, each as (size, *strides)."""
    axes: list[tuple[int, ...]] = []
    for size, *steps in zip(sizes, *strides, strict=True):
        if axes and size > 1 and list(axes[-1][1:]) == [step * size for step in steps]:
            axes[-1] = (axes[-1][0] * size, *steps)
        elif size > 1:
            axes.append((size, *steps))
    return axes


def _product(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor, activation: str | None, target: Target) -> None:
    """`a` is [..., M, K] and `b` is [..., N, K]; their leading axes broadcast to those of `out`."""
    if out.numel() == 0:
        return
    *leading, m, n = out.shape
    k = a.shape[-1]
    a, b = a.expand(*leading, m, k), b.expand(*leading, n, k)
    # M is one more axis along which b does not move, so batches that share b merge into it.
    axes = merged_axes((*leading, m), [a.stride()[:-1], (*b.stride()[:-2], 0), out.stride()[:-1]])
    m, a_row, _, out_row = axes.pop() if axes and axes[-1][2] == 0 else (1, 0, 0, 0)
    sizes, *strides = zip(*(axes or [(1, 0, 0, 0)]), strict=True)
    a = _strided(a, (*sizes, m, k), (*strides[0], a_row, a.stride(-1)))
    b = _strided(b, (*sizes, n, k), (*strides[1], *b.stride()[-2:]))
    out = _strided(out, (*sizes, m, n), (*strides[2], out_row, out.stride(-1)))
    _dispatch(a, b, bias, out, activation, target)


def _strided(tensor: Tensor, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    """The stride of an axis of size 1 is never used, so it gets one that spoils no alignment."""
    *outer, rows, columns = (stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True))
    if shape[-1] == 1 and rows != 1:
        columns = 1
    if shape[-2] == 1:
        rows = -(-shape[-1] // 8) * 8 if columns == 1 else 1
    return tensor.as_strided(shape, (*outer, rows, columns))


def _loadable(tensor: Tensor) -> bool:
    """Whether TMA can read it."""
    batch, *matrix = tensor.stride()[-3:]
    pitch = max(matrix)
    return min(matrix) == 1 and pitch > 1 and math.gcd(tensor.data_ptr(), 2 * batch, 2 * pitch) % 16 == 0


def _dispatch(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor, activation: str | None, target: Target) -> None:
    (*outer, batches, m, n), k = out.shape, a.shape[-1]
    large = k > 0 and (batches == 1 or (min(m, n) >= 128 and k > 128))
    persistent = large and not outer and _loadable(a) and _loadable(b)
    if persistent and target.has("wgmma"):
        hopper.hopper_product(a, b, bias, out, activation, target)
    elif persistent and target.has("tcgen05"):
        blackwell.blackwell_product(a, b, bias, out, activation, target)
    else:
        portable.portable_product(a, b, bias, out, activation, target)
