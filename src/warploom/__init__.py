"""A tile language, compiler, simulator and GEMM library for GPU tensor cores."""

from typing import TYPE_CHECKING, Any, TypeAlias

from warploom import compat, layout, nn, pipeline
from warploom.dtypes import (
    bfloat16,
    boolean,
    float4_e2m1fn,
    float8_e4m3fn,
    float8_e4m3fnuz,
    float8_e5m2,
    float8_e5m2fnuz,
    float8_e8m0fnu,
    float16,
    float32,
    float64,
    int4,
    int8,
    int16,
    int32,
    int64,
    uint4,
    uint8,
    uint16,
    uint32,
    uint64,
    void_p,
)
from warploom.errors import (
    CheckpointError,
    CompileError,
    DeadlockError,
    Error,
    MemoryAccessError,
    RaceError,
    SimulationError,
)
from warploom.lang.builtins import Class
from warploom.lang.values import Bool, Float, Int, RegisterTensor, Scalar, cdiv
from warploom.lang.views import SharedTensor
from warploom.nn import convert_model, from_pretrained, parallelize_model, quantize_model, speed_up, warm_up
from warploom.ops import fp8_linear, gated_linear, grouped_linear, linear, matmul, moe, tuning
from warploom.quant import Fp8Weight, Int4Weight, StackedWeight, load_weight, quantize, save_weight
from warploom.runtime.modes import dependent_launch, simulate
from warploom.runtime.script import Script, autotune

if TYPE_CHECKING:
    from warploom.lang import views

    # A kernel's body gets a view, whose attributes are checked. `Any` lets its caller pass a torch tensor.
    GlobalTensor: TypeAlias = views.GlobalTensor | Any
else:
    from warploom.lang.views import GlobalTensor

__all__ = [
    "Bool",
    "CheckpointError",
    "Class",
    "CompileError",
    "DeadlockError",
    "Error",
    "Float",
    "Fp8Weight",
    "GlobalTensor",
    "Int",
    "Int4Weight",
    "MemoryAccessError",
    "RaceError",
    "RegisterTensor",
    "Scalar",
    "Script",
    "SharedTensor",
    "SimulationError",
    "StackedWeight",
    "autotune",
    "bfloat16",
    "boolean",
    "cdiv",
    "compat",
    "convert_model",
    "dependent_launch",
    "float4_e2m1fn",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
    "float16",
    "float32",
    "float64",
    "fp8_linear",
    "from_pretrained",
    "gated_linear",
    "grouped_linear",
    "int4",
    "int8",
    "int16",
    "int32",
    "int64",
    "layout",
    "linear",
    "load_weight",
    "matmul",
    "moe",
    "nn",
    "parallelize_model",
    "pipeline",
    "quantize",
    "quantize_model",
    "save_weight",
    "simulate",
    "speed_up",
    "tuning",
    "uint4",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "void_p",
    "warm_up",
]
