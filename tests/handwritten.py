"""Tiny C++ kernels, for testing what lies below the compiler."""

from warploom.targets import TARGETS

HOPPER, CDNA3 = TARGETS["sm_90a"], TARGETS["gfx942"]
_PROLOGUES = {
    "nvidia": '#define KERNEL extern "C" __global__\n#define THREAD threadIdx.x\n',
    "amd": '#define KERNEL extern "C" __attribute__((global))\n#define THREAD __builtin_amdgcn_workitem_id_x()\n',
}


def source(target, body="out[THREAD] = value;"):
    return f"{_PROLOGUES[target.vendor]}KERNEL void fill(int value, int* out) {{ {body} }}\n"
