"""Layers that read the same input run as one product.

The layers stay where they are, and their tensors become views of one taller weight, so names, values and memory do not
change. The first to be called computes every part, and the others take theirs if they are given the same input.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from warploom.nn.gating import fuse_gate
from warploom.nn.linear import Linear
from warploom.nn.surgery import Model, trim_heap
from warploom.quant import Fp8Weight, Weight

_SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("query", "key", "value"), ("gate_proj", "up_proj"), ("w1", "w3"))
_CROSS_ATTENTION = ("cross", "encoder_attn")  # whose queries and keys come from different inputs


def join_layers(model: Model) -> Model:
    """Run Q, K and V as one product, and gate and up as another, with the gate in its epilogue, in place.

    `quantize_model` and `from_pretrained` do this for quantised layers. Layers stay apart if joining would change a
    value: those of different kinds, group sizes, act-orders or static scales of activations.
    """
    return _join(model, dense=True)


def join_quantized(model: Model) -> Model:
    """Dense weights are left in the memory that their owner gave them."""
    return _join(model, dense=False)


def _join(model: Model, dense: bool) -> Model:
    for name, module in model.named_modules():
        for names in () if any(word in name for word in _CROSS_ATTENTION) else _SIBLINGS:
            layers: list[Any] = [module._modules.get(each) for each in names]
            free = all(type(each) is Linear and each.joined is None and "forward" not in vars(each) for each in layers)
            if free and (dense or layers[0].scheme) and _can_join(layers):
                Joined(layers)
                trim_heap()
                if len(names) == 2:
                    fuse_gate(module, *names)
    return model


class Joined:
    """The product that `layers` share. It has no `whole` while they cannot be joined, as half way through a move."""

    def __init__(self, layers: Sequence[Linear]) -> None:
        self.layers, self.sizes = layers, [layer.out_features for layer in layers]
        self.whole: Linear | None = None
        self.waiting: tuple[Tensor, int, dict[int, Tensor]] | None = None  # an input, its version, the parts not taken
        for index, layer in enumerate(layers):
            layer.joined, layer.part = self, index
        self._gather()

    def _gather(self) -> None:
        self.views: list[dict[str, Tensor]] = [{} for _ in self.layers]
        first = self.layers[0].weight
        if isinstance(first, Tensor):
            weight: Weight = self._join("weight", 0)
        else:
            axes = {name: first.row_axes[name] for name in first.tensors()}
            parts: dict[str, Any] = {name: self._join(name, axis) for name, axis in axes.items() if axis is not None}
            shape = {} if isinstance(first, Fp8Weight) else {"shape": (sum(self.sizes), first.shape[1])}
            weight = first.replace(**parts, **shape)
        self.whole = Linear(weight, None if self.layers[0].bias is None else self._join("bias", 0))

    def _join(self, name: str, axis: int) -> Tensor:
        parts = [getattr(layer, name) for layer in self.layers]
        whole = torch.cat([part.detach() for part in parts], axis)
        for part, view, views in zip(parts, whole.split([part.shape[axis] for part in parts], axis), self.views):
            part.data = views[name] = view
        return whole

    def holds(self, index: int) -> bool:
        """Whether a layer's tensors are still views of the whole. If it was moved or given others, the layers part."""
        if self.whole is None or torch.compiler.is_compiling():
            return self.whole is not None
        layer = self.layers[index]
        for name, view in self.views[index].items():
            own = layer._buffers.get(name, layer._parameters.get(name))
            if own is None or own.data_ptr() != view.data_ptr():
                self._dissolve()
                return False
        return True

    def follow(self, index: int) -> None:
        """After a layer was moved or cast. They join again once the last has caught up."""
        if not self.holds(index) and _can_join(self.layers):
            self._gather()

    def _dissolve(self) -> None:
        for layer, views in zip(self.layers, self.views):
            for name, view in views.items():
                if (own := getattr(layer, name)) is not None and own.data_ptr() == view.data_ptr():
                    own.data = own.data.clone(memory_format=torch.contiguous_format)
        self.whole, self.views, self.waiting = None, [], None

    def output(self, index: int, x: Tensor) -> Tensor:
        assert self.whole is not None
        version = 0 if torch.compiler.is_compiling() or x.is_inference() else x._version
        waiting = self.waiting  # read once, as another thread may replace it
        if waiting is not None and waiting[0] is x and waiting[1] == version and index in waiting[2]:
            parts = waiting[2]
        else:
            parts = dict(enumerate(self.whole.forward(x).split_with_sizes(self.sizes, -1)))
        part = parts.pop(index)
        self.waiting = (x, version, parts) if parts else None
        return part.contiguous()  # as its model may take for granted


def _can_join(layers: Sequence[Linear]) -> bool:
    def kind(layer: Linear) -> tuple[object, ...]:
        weight, bias = layer.weight, None if layer.bias is None else layer.bias.dtype
        packing: list[object] = []
        if not isinstance(weight, Tensor):  # what does not run along N, such as an order of columns, must be the same
            packing = [weight.kind, *(getattr(weight, name) for name in weight.settings)]
            for name, part in weight.tensors().items():
                packing += [name, part.dtype, part.tolist() if weight.row_axes[name] is None else None]
        return isinstance(weight, Tensor), layer.in_features, weight.dtype, weight.device, bias, packing

    first = layers[0].weight
    rows = 8 if isinstance(first, Tensor) else first.row_unit  # at least 16 bytes of output
    tensors = [id(tensor) for layer in layers for tensor in (*layer.parameters(), *layer.buffers())]
    return (
        first.device.type != "meta"
        and len(set(tensors)) == len(tensors)
        and all(kind(layer) == kind(layers[0]) for layer in layers[1:])
        and not any(layer.out_features % rows for layer in layers[:-1])
    )
