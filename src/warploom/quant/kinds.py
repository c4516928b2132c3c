"""Each kind of quantised weight, and its class."""

from typing import Any

from warploom.quant.fp4 import Mxfp4Weight, Nvfp4Weight
from warploom.quant.fp8 import Fp8Weight
from warploom.quant.int4 import Int4Weight, Int8Weight
from warploom.quant.rows import PackedRowsWeight, RowwiseWeight

# A class has `quantize`, `read`, `write` and a default `scheme`. The first three kinds have many layouts between them,
# so theirs are in quantizers.py, readers.py and writers.py.
KINDS: dict[str, Any] = {
    "int4": Int4Weight,
    "int8": Int8Weight,
    "fp8": Fp8Weight,
    "mxfp4": Mxfp4Weight,
    "nvfp4": Nvfp4Weight,
    "fp8_rowwise": RowwiseWeight,
    "int8_rowwise": RowwiseWeight,
    "fp8_weight_only": PackedRowsWeight,
    "int8_weight_only": PackedRowsWeight,
}
