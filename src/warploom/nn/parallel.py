"""Tensor parallelism: each process keeps a slice of every large layer."""

from __future__ import annotations

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor, nn

from warploom import ops
from warploom.errors import ArgumentError
from warploom.nn.linear import Linear
from warploom.nn.surgery import Model, is_plain_linear, is_tied, replace_modules
from warploom.quant import Weight
from warploom.quant.fp4 import Fp4Weight
from warploom.quant.fp8 import BLOCK, Fp8Weight

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class ColumnParallelLinear(Linear):
    """This process's share of `layer`'s output features. With `gather_output`, every process returns them all."""

    def __init__(self, layer: Linear | nn.Linear, mesh: DeviceMesh, *, gather_output: bool = False) -> None:
        share = _weight_share(layer, layer.out_features, mesh, "output features")
        super().__init__(_section(layer.weight, share, slice(None)), None if layer.bias is None else layer.bias[share])
        self.mesh, self.gather_output = mesh, gather_output

    def forward(self, x: Tensor) -> Tensor:
        out = super().forward(x)
        if not self.gather_output:
            return out
        shares = [torch.empty_like(out) for _ in range(self.mesh.size())]
        dist.all_gather(shares, out, group=self.mesh.get_group())
        return torch.cat(shares, dim=-1)


class RowParallelLinear(Linear):
    """This process's share of `layer`'s input features, which is what it takes unless `split_input` is set.

    Partial sums are added across processes in fp32 and rounded once.
    """

    def __init__(self, layer: Linear | nn.Linear, mesh: DeviceMesh, *, split_input: bool = False) -> None:
        share = _weight_share(layer, layer.in_features, mesh, "input features")
        super().__init__(_section(layer.weight, slice(None), share), layer.bias)
        self.mesh, self.split_input, self.first_column = mesh, split_input, share.start

    def forward(self, x: Tensor) -> Tensor:
        if self.split_input:
            x = x.narrow(-1, self.first_column, self.in_features)
        sums = ops.linear(x, self.weight, None, out_dtype=torch.float32)
        dist.all_reduce(sums, group=self.mesh.get_group())
        return (sums if self.bias is None else sums + self.bias).to(x.dtype)


# The styles of a transformers `tp_plan`.
_GATHERING = ("colwise_gather_output", "colwise_rep")
_SPLITTING = ("rowwise_split_input", "rowwise_rep")
_STYLES = ("colwise", "rowwise", *_GATHERING, *_SPLITTING)


def parallelize_model(model: Model, mesh: DeviceMesh, plan: Mapping[str, str] | None = None) -> Model:
    """Keep only this process's share of the linear layers, in place. Every process of the 1-D `mesh` calls it.

    `plan` maps module names, with `*` for any text, to "colwise", "rowwise", "colwise_gather_output" or
    "rowwise_split_input". A transformers model brings its own. On an error the model is unchanged.
    """
    if plan is None:
        plan = _own_plan(model, mesh)
    shards: dict[str, nn.Module] = {}
    for pattern, style in plan.items():
        layers = {name: module for name, module in model.named_modules() if fnmatchcase(name, pattern)}
        if not layers:
            raise ArgumentError(f"the plan's {pattern!r} names no module of the model")
        for name, layer in layers.items():
            try:
                shards[name] = _shard(layer, style, mesh)
            except ArgumentError as error:
                raise ArgumentError(f"cannot shard layer {name!r}: {error}") from None
    return replace_modules(model, shards)


def _own_plan(model: nn.Module, mesh: DeviceMesh) -> dict[str, str]:
    """The part of a transformers model's plan that concerns linear layers. The rest stays whole in every process."""
    full_plan = getattr(model, "tp_plan", None)
    if not full_plan:
        raise ArgumentError(f"{type(model).__name__} has no `tp_plan` of its own; pass `plan`")
    config = model.config.get_text_config()  # type: ignore[operator, union-attr]
    for key in "num_attention_heads", "num_key_value_heads":
        _share(getattr(config, key, None) or 0, mesh, f"heads ({key})")

    for pattern, style in full_plan.items():
        if style in _STYLES and any(fnmatchcase(name, pattern) for name, _ in model.named_parameters()):
            raise ArgumentError(f"the model's plan shards {pattern!r}, which is not a linear layer; pass `plan`")
    plan = {}
    for name, module in model.named_modules():
        style = next((style for pattern, style in full_plan.items() if fnmatchcase(name, pattern)), None)
        if style is None or not isinstance(module, nn.Linear):
            continue
        # A layer whose output is gathered can stay whole: better than copying a tied weight or refusing an odd size.
        if style not in _GATHERING or not (is_tied(model, module) or module.out_features % mesh.size()):
            plan[name] = style
    return plan


def _shard(layer: nn.Module, style: str, mesh: DeviceMesh) -> Linear:
    if not is_plain_linear(layer) or not isinstance(layer, nn.Linear):
        raise ArgumentError(f"it is a {type(layer).__name__}, not a whole linear layer")
    if style not in _STYLES:
        raise ArgumentError(f"its style is {style!r}, not one of {_STYLES}")
    if style.startswith("colwise"):
        return ColumnParallelLinear(layer, mesh, gather_output=style in _GATHERING)
    return RowParallelLinear(layer, mesh, split_input=style in _SPLITTING)


def _share(count: int, mesh: DeviceMesh, what: str) -> slice:
    if mesh.ndim != 1:
        raise ArgumentError(f'the mesh has {mesh.ndim} dimensions; pass one of them, such as mesh["tp"]')
    size, left_over = divmod(count, mesh.size())
    if left_over:
        raise ArgumentError(f"{count} {what} do not divide among {mesh.size()} processes")
    return slice(mesh.get_local_rank() * size, (mesh.get_local_rank() + 1) * size)


def _weight_share(layer: Linear | nn.Linear, count: int, mesh: DeviceMesh, what: str) -> slice:
    share = _share(count, mesh, what)
    # Process 0 could make its own cut, but it must not go on to wait for processes that could not.
    size, weight = count // mesh.size(), layer.weight
    if isinstance(weight, Fp8Weight) and mesh.size() > 1 and size % BLOCK:
        raise ArgumentError(f"shares of {size} {what} would cut through FP8 blocks of {BLOCK} by {BLOCK}")
    if isinstance(weight, Fp4Weight) and mesh.size() > 1 and what == "input features" and size % weight.block:
        raise ArgumentError(f"shares of {size} {what} would cut through FP4 blocks of {weight.block}")
    return share


def _section(weight: Weight, rows: slice, columns: slice) -> Weight:
    if isinstance(weight, Tensor):
        return weight.detach()[rows, columns].clone(memory_format=torch.contiguous_format)
    return weight.section(rows, columns)
