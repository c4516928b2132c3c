"""Torch modules over the library's products, and calls that convert, load and shard whole models."""

from warploom.nn.convert import convert_model, quantize_model, warm_up
from warploom.nn.generation import speed_up
from warploom.nn.joining import join_layers
from warploom.nn.linear import Linear
from warploom.nn.parallel import ColumnParallelLinear, RowParallelLinear, parallelize_model
from warploom.nn.pretrained import from_pretrained

__all__ = [
    "ColumnParallelLinear",
    "Linear",
    "RowParallelLinear",
    "convert_model",
    "from_pretrained",
    "join_layers",
    "parallelize_model",
    "quantize_model",
    "speed_up",
    "warm_up",
]
