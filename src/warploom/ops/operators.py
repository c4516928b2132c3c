"""The products as torch operators, `torch.ops.warploom.*`, for torch.compile, tracers and autograd to see.

An ordinary eager call goes round the dispatcher, which would cost more than the launch does.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from warploom.errors import ArgumentTypeError, Error
from warploom.ops.checks import check_output
from warploom.ops.routes import Product
from warploom.runtime.arguments import check_tensor

_LIBRARY = torch.library.Library("warploom", "FRAGMENT")
OPERATORS: dict[str, Operator] = {}


@torch.library.custom_op("warploom::_no_gradient", mutates_args=())
def _no_gradient(gradient: Tensor, shape: list[int], name: str) -> Tensor:
    """An operator, so that a compiled forward pass is not refused while its backward pass is only being traced."""
    raise Error(f"warploom's {name} is for inference and has no gradient: call it under `torch.no_grad()`")


_no_gradient.register_fake(lambda gradient, shape, name: gradient.new_empty(shape))


class Operator(Product):
    schema: ClassVar[str]

    def __init__(self) -> None:
        super().__init__()
        self.name, self.names = self.schema.partition("(")[0], re.findall(r"Tensor\?? (\w+)", self.schema)
        self.optional = re.findall(r"Tensor\? (\w+)", self.schema)
        OPERATORS[self.name] = self
        _LIBRARY.define(f"{self.schema} -> Tensor")
        _LIBRARY.impl(self.name, self._run, "CompositeExplicitAutograd")
        self.operator = getattr(torch.ops.warploom, self.name).default
        torch.library.register_fake(self.operator, self._fake, lib=_LIBRARY)
        torch.library.register_autograd(self.operator, self._backward, setup_context=self._keep_shapes, lib=_LIBRARY)

    def call(self, tensors: tuple[Any, ...], options: tuple[Any, ...]) -> Tensor:
        """The last of the tensors is `out`."""
        traced = is_dynamo_compiling() or is_in_torch_dispatch_mode()
        if not traced and (result := self.repeat(tensors, options)) is not None:
            return result
        named, out = dict(zip([*self.names, "out"], tensors)), tensors[-1]
        given = {name: t for name, t in named.items() if t is not None or name not in (*self.optional, "out")}
        for name, tensor in given.items():
            if not isinstance(tensor, Tensor):
                raise ArgumentTypeError(f"`{name}` must be a tensor, not {type(tensor).__name__}")
        if not traced and not self._is_for_torch([check_tensor(*item) for item in given.items()], out):
            return self.launch(tensors, options)
        if out is None:
            return self.operator(*tensors[:-1], *options)
        result = self.operator(*tensors[:-1], *options[:-1], options[-1] or out.dtype)
        check_output(out, result.shape, options[-1])
        return out.copy_(self.delivered(result, tensors))

    def delivered(self, result: Tensor, tensors: Sequence[Any]) -> Tensor:
        """What `out` becomes, in a traced call."""
        return result

    def _is_for_torch(self, given: list[Tensor], out: Tensor | None) -> bool:
        """Whether a tracer, a subclass, a negated view or autograd needs the dispatcher to see the call."""
        return (
            torch.jit.is_tracing()
            or any(type(t).__torch_dispatch__ is not Tensor.__torch_dispatch__ or t.is_neg() for t in given)
            or (torch.is_grad_enabled() and any(t.requires_grad for t in (given if out is None else [out])))
        )

    def _run(self, *arguments: Any) -> Tensor:
        call = (*arguments[: len(self.names)], None), arguments[len(self.names) :]
        result = self.repeat(*call)
        return self.launch(*call) if result is None else result

    def _fake(self, *arguments: Any) -> Tensor:
        return arguments[0].new_empty(self.shape(*arguments), dtype=arguments[-1] or arguments[0].dtype)

    def _keep_shapes(self, ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.shapes = [value.shape if isinstance(value, Tensor) and value.requires_grad else None for value in inputs]

    def _backward(self, ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(None if shape is None else _no_gradient(gradient, shape, self.name) for shape in ctx.shapes)
