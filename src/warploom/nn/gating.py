"""An MLP whose gate and up layers are joined applies its gate in that product's epilogue."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from warploom import ops

# By the names of torch's classes and transformers'.
_ACTIVATIONS = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "ReLU": "relu",
    "ReLUSquaredActivation": "relu2",
}


@dataclass(frozen=True)
class _Term:
    """Stands in for a tensor, to see what a `forward` does with it. It allows nothing but a product."""

    maker: str
    operands: Any = None

    def __mul__(self, other: Any) -> _Term:
        return _Term("*", frozenset([self, other]))


def fuse_gate(mlp: nn.Module, gate: str, up: str) -> None:
    """If all that `mlp` does is `down(activation(gate(x)) * up(x))`, whatever it calls those."""
    if "forward" in vars(mlp):
        return
    probe, x = copy.copy(mlp), _Term("x")
    vars(probe)["_modules"] = {name: partial(_Term, name) for name in mlp._modules}
    try:
        result = probe.forward(x)
        (activated,) = result.operands.operands - {_Term(up, x)}
        expected = _Term(result.maker, _Term(activated.maker, _Term(gate, x)) * _Term(up, x))
    except Exception:  # it does something else
        return
    if result == expected:
        vars(mlp)["forward"] = GatedForward(mlp, (gate, up, activated.maker), result.maker)


@dataclass(eq=False, repr=False)
class GatedForward:
    """It gives way to the class's own `forward` once a part that it skips is replaced, moved or hooked."""

    mlp: Any
    skipped: tuple[str, str, str]  # the names of gate, up and the activation
    down: str

    def __call__(self, *inputs: Tensor, **named: Tensor) -> Tensor:
        if named or len(inputs) != 1 or (product := self.product()) is None:
            return type(self.mlp).forward(self.mlp, *inputs, **named)
        return self.mlp._modules[self.down](product(*inputs))

    def product(self) -> Callable[[Tensor], Tensor] | None:
        parts = gate, up, activation = [self.mlp._modules[name] for name in self.skipped]
        name = _ACTIVATIONS.get(type(activation).__name__)
        joined: Any = getattr(gate, "joined", None)
        if name is None or getattr(up, "joined", None) is not joined or joined is None:
            return None
        if any(part._forward_hooks or part._forward_pre_hooks or "forward" in vars(part) for part in parts):
            return None
        if not (joined.holds(0) and joined.holds(1)):
            return None
        return lambda x: ops.gated_linear(x, joined.whole.weight, joined.whole._parameters["bias"], activation=name)
