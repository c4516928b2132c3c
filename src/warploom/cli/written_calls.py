"""`--call`: a Python expression among a script's names, in which `float16[4, 64]` makes a tensor."""

from __future__ import annotations

import ast
from typing import Any

import torch

from warploom.errors import ArgumentError
from warploom.runtime.arguments import FROM_TORCH

_DTYPES = {dtype.name: in_torch for in_torch, dtype in FROM_TORCH.items()}


class WrittenCall:
    def __init__(self, text: str) -> None:
        try:
            tree = ast.parse(text.strip(), mode="eval")
        except SyntaxError as error:
            raise ArgumentError(f"--call takes a Python expression, and cannot read {text!r}: {error.msg}") from None
        self.code = compile(ast.fix_missing_locations(_TensorsForTypes().visit(tree)), "--call", "eval")

    def make(self, names: dict[str, Any]) -> None:
        eval(self.code, names | {f"<{name}>": _Tensors(dtype) for name, dtype in _DTYPES.items()})


class _TensorsForTypes(ast.NodeTransformer):
    """Only a subscripted name changes its meaning, so `float16` alone is still whatever the script made it."""

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        if isinstance(node.value, ast.Name) and node.value.id in _DTYPES:
            node.value.id = f"<{node.value.id}>"
        return self.generic_visit(node)


class _Tensors:
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def __getitem__(self, key: Any) -> torch.Tensor:
        """Floats are normally distributed. Integers are 0, which is safe as an index or a count."""
        shape: list[int] = []
        strides: list[int] = []
        for axis in reversed(key if isinstance(key, tuple) else [key]):
            packed = max(shape[0], 1) * strides[0] if shape else 1
            size, stride = (axis.start, axis.stop) if isinstance(axis, slice) and axis.step is None else (axis, packed)
            if not all(isinstance(number, int) and number >= 0 for number in (size, stride)):
                raise ArgumentError(f"in --call a tensor's axis is SIZE or SIZE:STRIDE, in whole numbers; got {axis}")
            shape, strides = [size, *shape], [stride, *strides]
        count = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
        values = (torch.randn if self.dtype.is_floating_point else torch.zeros)(count, device="cuda")
        return values.to(self.dtype).as_strided(shape, strides)
