"""Quantised weights: their form in memory, quantisers, and checkpoint readers and writers. Plain torch, any device."""

from torch import Tensor

from warploom.quant.base import QuantizedWeight
from warploom.quant.fp8 import Fp8Weight
from warploom.quant.int4 import Int4Weight
from warploom.quant.quantizers import quantize
from warploom.quant.readers import load_weight
from warploom.quant.stacked import StackedWeight
from warploom.quant.writers import save_weight

Weight = Tensor | QuantizedWeight

__all__ = ["Fp8Weight", "Int4Weight", "StackedWeight", "Weight", "load_weight", "quantize", "save_weight"]
