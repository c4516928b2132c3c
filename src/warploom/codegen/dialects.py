"""What CUDA and HIP spell differently. Neither needs a header."""

from __future__ import annotations

from warploom import dtypes as t
from warploom.dtypes import DataType
from warploom.ir.kernel import Kernel
from warploom.targets import Target

COMMON = """\
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i8 = signed char;
using i16 = short;
using i64 = long long;
#define UNROLL _Pragma("unroll")
"""

CUDA = """\
#define DEVICE __device__ __forceinline__
struct alignas(64) TensorMap { u64 opaque[16]; };
template <class To, class From> DEVICE To bit_cast(From value) \
{ To bits; memcpy(&bits, &value, sizeof bits); return bits; }
"""

HIP = """\
#pragma clang fp contract(off)
#define DEVICE __attribute__((device, always_inline)) inline
#define GLOBAL __attribute__((address_space(1)))
#define LDS __attribute__((address_space(3)))
template <class T, int N> using vector = T __attribute__((ext_vector_type(N)));
using u32x2 = vector<u32, 2>;
using u32x4 = vector<u32, 4>;
template <class To, class From> DEVICE To bit_cast(From value) { return __builtin_bit_cast(To, value); }
template <int Bytes> struct Bits { using Type = vector<u32, Bytes / 4>; };
template <> struct Bits<4> { using Type = u32; };
template <int Bytes, class T> DEVICE auto pack(const T* words) {
  typename Bits<Bytes>::Type bits;
  __builtin_memcpy(&bits, words, Bytes);
  return bits;
}
template <class T, class V> DEVICE void unpack(T* words, V bits) { __builtin_memcpy(words, &bits, sizeof bits); }
"""

# Floats of fewer than 32 bits travel as their bits.
TYPES = {
    t.boolean: "bool", t.float32: "float", t.float64: "double", t.float16: "u16", t.bfloat16: "u16",
    t.int4: "i8", t.int8: "i8", t.int16: "i16", t.int32: "int", t.int64: "i64",
    t.uint4: "u8", t.uint8: "u8", t.uint16: "u16", t.uint32: "u32", t.uint64: "u64",
    **dict.fromkeys((t.float8_e4m3fn, t.float8_e5m2, t.float8_e4m3fnuz, t.float8_e5m2fnuz), "u8"),
    t.float4_e2m1fn: "u8", t.float8_e8m0fnu: "u8",
}  # fmt: skip


def is_narrow_float(dtype: DataType) -> bool:
    return dtype.is_float and dtype.bits < 32


def preamble(target: Target) -> str:
    return COMMON + (HIP if target.vendor == "amd" else CUDA)


def math_function(target: Target, name: str, dtype: DataType) -> str:
    name = {"min": "fmin", "max": "fmax", "abs": "fabs"}.get(name, name) + "f" * (dtype is t.float32)
    return f"__builtin_{name}" if target.vendor == "amd" else name


def heading(kernel: Kernel) -> str:
    if kernel.target.vendor == "amd":
        return f"__attribute__((global, amdgpu_flat_work_group_size({kernel.threads}, {kernel.threads})))"
    return f"__global__ __launch_bounds__({kernel.threads}, {kernel.min_blocks_per_sm})"


def specials(target: Target) -> dict[str, list[str]]:
    """The declaration of each variable that the machine provides."""
    if target.vendor == "amd":
        thread = "__builtin_amdgcn_workitem_id_x()"
        return {
            "shared": [
                "extern __attribute__((shared, aligned(1024))) char memory[];",
                "LDS char* shared = (LDS char*)memory;",
            ],
            "lane": [f"const int lane = {thread} % 64;"],
            "warp": [f"const int warp = __builtin_amdgcn_readfirstlane({thread} / 64);"],
            **{
                f"block_{axis}": [f"const int block_{axis} = __builtin_amdgcn_workgroup_id_{axis}();"] for axis in "xyz"
            },
        }
    return {
        "shared": [
            "extern __shared__ __align__(1024) char memory[];",
            "const u32 shared = __cvta_generic_to_shared(memory);",
        ],
        "lane": ["const int lane = threadIdx.x % 32;"],
        "warp": ["const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // provably the same across the warp"],
        **{f"block_{axis}": [f"const int block_{axis} = blockIdx.{axis};"] for axis in "xyz"},
        "cluster_rank": ["int cluster_rank;", 'asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(cluster_rank));'],
    }
