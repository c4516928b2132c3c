"""Tensor parallelism: each process keeps a slice of every large layer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor, nn

from warploom import ops
from warploom.errors import ArgumentError
from warploom.nn.experts import Experts
from warploom.nn.filing import Sizes, Weights, section, stacked
from warploom.nn.linear import Linear
from warploom.nn.mixtures import Mixture, holds_experts, recognised
from warploom.nn.surgery import Model, is_plain_linear, is_tied, replace_modules
from warploom.quant.fp4 import Fp4Weight
from warploom.quant.fp8 import BLOCK, Fp8Weight
from warploom.quant.stacked import one_above_another

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class ColumnParallelLinear(Linear):
    """This process's share of `layer`'s output features. With `gather_output`, every process returns them all."""

    def __init__(self, layer: Linear | nn.Linear, mesh: DeviceMesh, *, gather_output: bool = False) -> None:
        share = _weight_share(layer, layer.out_features, mesh, "output features")
        super().__init__(section(layer.weight, share, slice(None)), None if layer.bias is None else layer.bias[share])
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
        super().__init__(section(layer.weight, slice(None), share), layer.bias)
        self.mesh, self.split_input, self.first_column = mesh, split_input, share.start

    def forward(self, x: Tensor) -> Tensor:
        if self.split_input:
            x = x.narrow(-1, self.first_column, self.in_features)
        sums = ops.linear(x, self.weight, None, out_dtype=torch.float32)
        dist.all_reduce(sums, group=self.mesh.get_group())
        return (sums if self.bias is None else sums + self.bias).to(x.dtype)


class ParallelExperts(Experts):
    """This process's share of `whole`: some of the experts, or `by_width` a slice of each. It takes every token.

    Partial sums are added across processes in fp32 and rounded once.
    """

    def __init__(self, whole: Experts, mesh: DeviceMesh, *, by_width: bool = False) -> None:
        weights, first = (_slices(whole.weights, mesh), 0) if by_width else _some_experts(whole.weights, mesh)
        filing = replace(whole.filing, sizes=Sizes(*weights.down.shape))
        super().__init__(weights, whole.activation, filing)
        self.mesh, self.first_expert = mesh, first

    def share_of(self, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
        own = ids - self.first_expert if self.first_expert else ids  # an id out of range adds nothing
        return self._mixed(x, own, shares, self.weights, x.new_empty(x.shape, dtype=torch.float32))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        sums = self.share_of(hidden_states, top_k_index, top_k_weights)
        dist.all_reduce(sums, group=self.mesh.get_group())
        return sums.to(hidden_states.dtype)


def _some_experts(weights: Weights, mesh: DeviceMesh) -> tuple[Weights, int]:
    share = _share(len(weights.down), mesh, "experts")
    own = (None if each is None else stacked([each[at] for at in range(share.start, share.stop)]) for each in weights)
    return Weights._make(own), share.start


def _slices(weights: Weights, mesh: DeviceMesh) -> Weights:
    (gate_up, down, first_bias, second_bias), (count, _, width) = weights, weights.down.shape
    gate = _share(width, mesh, "columns of an expert")
    up, whole = slice(width + gate.start, width + gate.stop), slice(None)
    unit = max(1 if isinstance(each, Tensor) else max(32, each.first.row_unit) for each in (gate_up, down))
    if mesh.size() > 1 and (size := width // mesh.size()) % unit:
        raise ArgumentError(f"shares of {size} columns of a quantised expert are not multiples of {unit}")
    halves = ([section(gate_up[at], rows, whole) for rows in (gate, up)] for at in range(count))
    return Weights(
        stacked([*map(one_above_another, halves)]),
        stacked([section(down[at], whole, gate) for at in range(count)]),
        None if first_bias is None else torch.cat([first_bias[:, gate], first_bias[:, up]], 1),
        None if second_bias is None else second_bias * (gate.start == 0),  # one process adds it
    )


_EXPERT_STYLES = ("by_expert", "by_width")

# The styles of a transformers `tp_plan`.
_GATHERING = ("colwise_gather_output", "colwise_rep")
_SPLITTING = ("rowwise_split_input", "rowwise_rep")
_WHOLE = ("mla_kv_a_proj",)
_STYLES = ("colwise", "rowwise", *_GATHERING, *_SPLITTING)


def parallelize_model(
    model: Model, mesh: DeviceMesh, plan: Mapping[str, str] | None = None, *, experts: str = "by_expert"
) -> Model:
    """Keep only this process's share of the layers and experts, in place. Every process of the 1-D `mesh` calls it.

    `plan` maps module names, with `*` for any text, to "colwise", "rowwise", "colwise_gather_output" or
    "rowwise_split_input", and those of experts to "by_expert" or "by_width". A transformers model brings its own, in
    which `experts` is their style. On an error the model is unchanged.
    """
    if experts not in _EXPERT_STYLES:
        raise ArgumentError(f"`experts` must be one of {_EXPERT_STYLES}, not {experts!r}")
    if plan is None:
        plan = _own_plan(model, mesh, experts)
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


def _own_plan(model: nn.Module, mesh: DeviceMesh, experts: str) -> dict[str, str]:
    """The linear layers of a transformers model's plan, and its experts. The rest stays whole in every process."""
    blocks = {name: module for name, module in model.named_modules() if holds_experts(module)}
    plan = {
        name: experts for name, each in blocks.items() if type(each) is Experts or type(recognised(each)) is Mixture
    }
    full_plan = getattr(model, "tp_plan", None) or {}
    if not full_plan and not plan:
        raise ArgumentError(f"{type(model).__name__} has no `tp_plan` of its own; pass `plan`")
    if "rowwise" in (style for pattern, style in full_plan.items() if "experts" not in pattern):
        config = model.config.get_text_config()  # type: ignore[operator, union-attr]
        for key in "num_attention_heads", "num_key_value_heads":
            _share(getattr(config, key, None) or 0, mesh, f"heads ({key})")

    outside = [name for name, _ in model.named_parameters() if name.rpartition(".")[0] not in blocks]
    for pattern, style in full_plan.items():
        if style in _STYLES and any(fnmatchcase(name, pattern) for name in outside):
            raise ArgumentError(f"the model's plan shards {pattern!r}, which is not a linear layer; pass `plan`")
    for name, module in model.named_modules():
        style = next((style for pattern, style in full_plan.items() if fnmatchcase(name, pattern)), None)
        if style in (None, *_WHOLE) or not isinstance(module, nn.Linear):
            continue
        # A layer whose output is gathered can stay whole: better than copying a tied weight or refusing an odd size.
        if style not in _GATHERING or not (is_tied(model, module) or module.out_features % mesh.size()):
            plan[name] = style
    return plan


def _shard(layer: nn.Module, style: str, mesh: DeviceMesh) -> nn.Module:
    if holds_experts(layer):
        if style not in _EXPERT_STYLES:
            raise ArgumentError(f"its style is {style!r}, not one of {_EXPERT_STYLES}")
        if type(layer) is not Experts:
            if isinstance(mixture := recognised(layer), str):
                raise ArgumentError(f"warploom cannot run these experts: {mixture}")
            layer = mixture.converted()
        return ParallelExperts(layer, mesh, by_width=style == "by_width")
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
