"""Element types. `~float16` is a pointer to them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeAlias

import ml_dtypes
import numpy as np


@dataclass(frozen=True, eq=False, repr=False)
class DataType:
    name: str
    bits: int
    kind: Literal["bool", "int", "uint", "float"]
    numpy: Any  # the NumPy scalar type that holds one value; 4-bit values are held in bytes

    def __invert__(self) -> PointerType:
        return PointerType(self)

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self.name  # types compare by identity, so copies must be the same object

    @property
    def nbytes(self) -> int:
        return self.bits // 8

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @cached_property
    def limits(self) -> tuple[Any, Any]:
        """The least and greatest finite values."""
        if self.is_float:
            info = ml_dtypes.finfo(self.numpy)
            return float(info.min), float(info.max)
        if self.kind == "int":
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        return 0, 1 if self.kind == "bool" else (1 << self.bits) - 1


@dataclass(frozen=True, repr=False)
class PointerType:
    element: DataType | None

    def __repr__(self) -> str:
        return "void_p" if self.element is None else f"~{self.element}"


# These are values, and also annotate kernels. Both mypy and pyright let an alias that they cannot read be either.
# mypy: disable-error-code="valid-type"
boolean: TypeAlias = DataType("boolean", 8, "bool", np.bool_)
int4: TypeAlias = DataType("int4", 4, "int", np.int8)
int8: TypeAlias = DataType("int8", 8, "int", np.int8)
int16: TypeAlias = DataType("int16", 16, "int", np.int16)
int32: TypeAlias = DataType("int32", 32, "int", np.int32)
int64: TypeAlias = DataType("int64", 64, "int", np.int64)
uint4: TypeAlias = DataType("uint4", 4, "uint", np.uint8)
uint8: TypeAlias = DataType("uint8", 8, "uint", np.uint8)
uint16: TypeAlias = DataType("uint16", 16, "uint", np.uint16)
uint32: TypeAlias = DataType("uint32", 32, "uint", np.uint32)
uint64: TypeAlias = DataType("uint64", 64, "uint", np.uint64)
float4_e2m1fn: TypeAlias = DataType("float4_e2m1fn", 4, "float", ml_dtypes.float4_e2m1fn)
float8_e8m0fnu: TypeAlias = DataType("float8_e8m0fnu", 8, "float", ml_dtypes.float8_e8m0fnu)
float8_e4m3fn: TypeAlias = DataType("float8_e4m3fn", 8, "float", ml_dtypes.float8_e4m3fn)
float8_e5m2: TypeAlias = DataType("float8_e5m2", 8, "float", ml_dtypes.float8_e5m2)
float8_e4m3fnuz: TypeAlias = DataType("float8_e4m3fnuz", 8, "float", ml_dtypes.float8_e4m3fnuz)
float8_e5m2fnuz: TypeAlias = DataType("float8_e5m2fnuz", 8, "float", ml_dtypes.float8_e5m2fnuz)
float16: TypeAlias = DataType("float16", 16, "float", np.float16)
bfloat16: TypeAlias = DataType("bfloat16", 16, "float", ml_dtypes.bfloat16)
float32: TypeAlias = DataType("float32", 32, "float", np.float32)
float64: TypeAlias = DataType("float64", 64, "float", np.float64)
void_p: TypeAlias = PointerType(None)

BY_NAME = {name: value for name, value in list(globals().items()) if isinstance(value, DataType)}


def unsigned(bits: int) -> DataType:
    return BY_NAME[f"uint{bits}"]


def promote(a: DataType, b: DataType) -> DataType:
    """The type of `a + b`: a float beats an integer, then the wider wins, then the unsigned."""
    if a.is_float and b.is_float and a is not b and a.bits == b.bits:
        return float32
    return max(a, b, key=lambda t: (t.is_float, t is not boolean, t.bits, t.kind == "uint"))
