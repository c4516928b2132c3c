"""Occupancy agrees with the calculator in NVIDIA's `cuda_occupancy.h`."""

import ctypes
import itertools
import subprocess

import pytest
from cuda.pathfinder import find_nvidia_header_directory

from warploom.compiler.occupancy import occupancy
from warploom.ir.kernel import Kernel
from warploom.targets import TARGETS

CALCULATOR = """
#include <cuda_occupancy.h>
extern "C" int blocks(int major, int minor, int sm_threads, int sm_kib, int threads, int registers, int shared) {
  cudaOccDeviceProp gpu;
  gpu.computeMajor = major, gpu.computeMinor = minor, gpu.warpSize = 32, gpu.numSms = 1;
  gpu.maxThreadsPerBlock = 1024, gpu.maxThreadsPerMultiprocessor = sm_threads;
  gpu.regsPerBlock = gpu.regsPerMultiprocessor = 65536;
  gpu.sharedMemPerBlock = 48 << 10, gpu.sharedMemPerMultiprocessor = sm_kib << 10;
  gpu.reservedSharedMemPerBlock = 1024, gpu.sharedMemPerBlockOptin = (sm_kib - 1) << 10;
  cudaOccFuncAttributes kernel;
  kernel.maxThreadsPerBlock = threads, kernel.numRegs = registers;
  kernel.shmemLimitConfig = FUNC_SHMEM_LIMIT_OPTIN, kernel.maxDynamicSharedSizeBytes = shared;
  cudaOccDeviceState state;
  cudaOccResult result;
  if (cudaOccMaxActiveBlocksPerMultiprocessor(&result, &gpu, &kernel, &state, threads, shared)) return -1;
  return result.activeBlocksPerMultiprocessor;
}
"""

# Compute capability, and a multiprocessor's threads and KiB of shared memory.
CHIPS = {
    "sm_80": (8, 0, 2048, 164),
    "sm_86": (8, 6, 1536, 100),
    "sm_87": (8, 7, 1536, 164),
    "sm_89": (8, 9, 1536, 100),
    "sm_90a": (9, 0, 2048, 228),
    "sm_100a": (10, 0, 2048, 228),
    "sm_103a": (10, 3, 2048, 228),
    "sm_110a": (11, 0, 1536, 228),
    "sm_120": (12, 0, 1536, 100),
    "sm_121": (12, 1, 1536, 100),
}


@pytest.fixture(scope="module")
def calculator(tmp_path_factory):
    library, include = tmp_path_factory.mktemp("occupancy") / "blocks.so", find_nvidia_header_directory("cudart")
    subprocess.run(
        ["c++", "-shared", "-fPIC", "-I", include, "-xc++", "-", "-o", library], input=CALCULATOR, text=True, check=True
    )
    return ctypes.CDLL(library).blocks


@pytest.mark.parametrize("name", CHIPS)
def test_against_nvidias_calculator(name, calculator):
    sizes = [1, 3, 4, 9, 12, 32], [16, 33, 64, 96, 168, 255], [0, 6200, 6300, 32768, 50176, 50177, 99 << 10]
    for warps, registers, shared in itertools.product(*sizes):
        kernel = Kernel("", TARGETS[name], warps=warps, shared_bytes=shared)
        assert occupancy(kernel, registers).blocks == calculator(*CHIPS[name], 32 * warps, registers, shared)


def test_the_limits_are_named():
    kernel = Kernel("", TARGETS["gfx942"], warps=4, shared_bytes=32 << 10)
    assert occupancy(kernel, 100) == (2, ["shared memory"])
    assert occupancy(kernel, 256) == (2, ["registers", "shared memory"])
    assert occupancy(Kernel("", TARGETS["gfx942"], warps=4), 32) == (8, ["warps"])
