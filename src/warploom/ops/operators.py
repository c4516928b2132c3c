"""The products as torch operators, `torch.ops.warploom.*`, for torch.compile and for autograd to see.

An ordinary eager call goes round the dispatcher, which would cost more than the launch does.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from warploom.errors import ArgumentError, ArgumentTypeError, Error
from warploom.ops import dense, quantized
from warploom.ops.replay import replayed

_LIBRARY = torch.library.Library("warploom", "DEF")


class Product:
    """`implementation(*tensors, out, *options)` as an operator. The last option is always `out_dtype`."""

    def __init__(
        self,
        name: str,
        tensors: str,
        options: str,
        implementation: Callable[..., torch.Tensor],
        shape: Callable[..., Any],
    ) -> None:
        self.name, self.implementation = name, implementation
        self.tensor_names = [declaration.split()[1] for declaration in tensors.split(",")]
        count = len(self.tensor_names)

        def run(*args: Any) -> torch.Tensor:
            return replayed(implementation, (*args[:count], None), *args[count:])

        def fake(*args: Any) -> torch.Tensor:
            return args[0].new_empty(shape(*args), dtype=args[-1] or args[0].dtype)

        _LIBRARY.define(f"{name}({tensors}, {options}ScalarType? out_dtype) -> Tensor")
        _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"warploom::{name}", fake, lib=_LIBRARY)
        torch.library.register_autograd(f"warploom::{name}", self._refuse_gradient, lib=_LIBRARY)
        self.operator = getattr(torch.ops.warploom, name).default

    def _refuse_gradient(self, context: Any, gradient: torch.Tensor) -> None:
        raise Error(f"warploom's {self.name} is for inference and has no gradient: call it under `torch.no_grad()`")

    def __call__(self, tensors: tuple[Any, ...], out: torch.Tensor | None, *options: Any) -> torch.Tensor:
        needs_gradient = False
        for position, tensor in enumerate(tensors):
            if tensor is None and self.tensor_names[position] in ("bias", "columns"):
                continue
            if not isinstance(tensor, torch.Tensor):
                name = self.tensor_names[position]
                raise ArgumentTypeError(f"`{name}` must be a tensor, not {type(tensor).__name__}")
            needs_gradient = needs_gradient or tensor.requires_grad
        if out is not None and not isinstance(out, torch.Tensor):
            raise ArgumentTypeError(f"`out` must be a tensor, not {type(out).__name__}")
        if torch.compiler.is_compiling() or (needs_gradient and out is None and torch.is_grad_enabled()):
            if out is None:
                return self.operator(*tensors, *options)
            return out.copy_(self.operator(*tensors, *options[:-1], options[-1] or out.dtype))
        if out is not None and (address := out.data_ptr()):
            for name, tensor in zip(self.tensor_names, tensors, strict=True):
                if tensor is not None and tensor.data_ptr() == address:
                    raise ArgumentError(f"`out` is the same memory as `{name}`, and a product cannot work in place")
        return replayed(self.implementation, (*tensors, out), *options)


MATMUL = Product("matmul", "Tensor a, Tensor b", "", dense.matmul, lambda a, b, _: dense.matmul_shape(a, b))
LINEAR = Product(
    "linear", "Tensor x, Tensor weight, Tensor? bias", "str? activation, ", dense.linear,
    lambda x, weight, *_: (*x.shape[:-1], weight.shape[0]),
)  # fmt: skip
INT4_LINEAR = Product(
    "int4_linear", "Tensor x, Tensor words, Tensor scales, Tensor? columns, Tensor? bias",
    "int n, int k, str? activation, ", quantized.int4_linear,
    lambda x, words, scales, columns, bias, n, *_: (*x.shape[:-1], n),
)  # fmt: skip
FP8_WEIGHT_LINEAR = Product(
    "fp8_weight_linear", "Tensor x, Tensor values, Tensor scales, Tensor? bias", "str? activation, ",
    quantized.fp8_weight_linear, lambda x, values, *_: (*x.shape[:-1], values.shape[0]),
)  # fmt: skip
FP8_LINEAR = Product(
    "fp8_linear", "Tensor x, Tensor x_scale, Tensor w, Tensor w_scale", "", quantized.fp8_linear,
    lambda x, x_scale, w, *_: (*x.shape[:-1], w.shape[0]),
)  # fmt: skip
