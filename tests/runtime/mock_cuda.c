// A CUDA driver with two devices. It is built against the real cuda.h, which so checks our layouts and constants.
#include <cuda.h>

#include "mock_driver.h"

// A context, module or function is its device plus a base that does not fit 32 bits.
#define BASE (1l << 40)
static __thread intptr_t contexts[8];
static __thread int depth;
static int allowed_shared[2];

int mock_device(void) { return contexts[depth] ? contexts[depth] - BASE : -1; }
void mock_set_device(int device) { contexts[depth] = BASE + device; }
#define NEEDS_CONTEXT if (!contexts[depth]) return CUDA_ERROR_INVALID_CONTEXT

CUresult cuInit(unsigned flags) { return flags ? CUDA_ERROR_INVALID_VALUE : 0; }
CUresult cuDriverGetVersion(int* version) { *version = 13000; return 0; }
CUresult cuDeviceGet(CUdevice* device, int index) { *device = index; return index < 2 ? 0 : CUDA_ERROR_INVALID_DEVICE; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice d) { *context = (CUcontext)(BASE + d); return 0; }
CUresult cuCtxGetCurrent(CUcontext* context) { *context = (CUcontext)contexts[depth]; return 0; }
CUresult cuCtxPushCurrent(CUcontext context) { contexts[++depth] = (intptr_t)context; return 0; }
CUresult cuCtxPopCurrent(CUcontext* context) { *context = (CUcontext)contexts[depth--]; return 0; }
CUresult cuGetErrorString(CUresult status, const char** text) { *text = "the mock refuses"; return 0; }

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  int previous = capture_mode;
  capture_mode = *mode, *mode = previous;
  return 0;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  NEEDS_CONTEXT;
  if (mock_capturing && capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  if (memcmp(image, "\177ELF", 4)) return CUDA_ERROR_INVALID_IMAGE;
  LOG("{\"call\": \"load\", \"device\": %d}\n", mock_device());
  *module = (CUmodule)contexts[depth];
  return 0;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  *function = (CUfunction)module;
  return strcmp(name, "kernel") ? CUDA_ERROR_NOT_FOUND : 0;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  int device = (intptr_t)function - BASE;
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) allowed_shared[device] = value;
  else return CUDA_ERROR_INVALID_VALUE;
  return 0;
}

CUresult cuTensorMapReplaceAddress(CUtensorMap* map, void* address) {
  NEEDS_CONTEXT;
  if ((uintptr_t)address % 16) return CUDA_ERROR_INVALID_VALUE;
  LOG("{\"call\": \"replace\"}\n");
  map->opaque[0] = (uintptr_t)address;
  return 0;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
                                const cuuint64_t* shape, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  NEEDS_CONTEXT;
  if ((uintptr_t)map % _Alignof(CUtensorMap) || (uintptr_t)address % 16 || rank != 3 ||
      steps[0] != 1 || steps[1] != 1 || steps[2] != 1 || interleave != CU_TENSOR_MAP_INTERLEAVE_NONE ||
      promotion != CU_TENSOR_MAP_L2_PROMOTION_L2_256B || fill != CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)
    return CUDA_ERROR_INVALID_VALUE;
  int bytes[16] = {[CU_TENSOR_MAP_DATA_TYPE_UINT8] = 1, [CU_TENSOR_MAP_DATA_TYPE_UINT16] = 2,
                   [CU_TENSOR_MAP_DATA_TYPE_UINT32] = 4, [CU_TENSOR_MAP_DATA_TYPE_UINT64] = 8};
  int span[8] = {[CU_TENSOR_MAP_SWIZZLE_32B] = 32, [CU_TENSOR_MAP_SWIZZLE_64B] = 64, [CU_TENSOR_MAP_SWIZZLE_128B] = 128};
  LOG("{\"call\": \"encode\", \"element_bytes\": %d, \"shape\": [%lu, %lu, %lu], \"strides\": [%lu, %lu], "
      "\"box\": [%u, %u, %u], \"swizzle\": %d}\n",
      bytes[type], shape[0], shape[1], shape[2], strides[0], strides[1], box[0], box[1], box[2], span[swizzle]);
  memset(map, 0xff, sizeof *map);
  map->opaque[0] = (uintptr_t)address;
  return 0;
}

// The fifth parameter is a tensor map.
CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction function, void** parameters, void** extra) {
  NEEDS_CONTEXT;
  if ((intptr_t)function != contexts[depth]) return CUDA_ERROR_INVALID_HANDLE;
  if (extra || c->sharedMemBytes > allowed_shared[mock_device()]) return CUDA_ERROR_INVALID_VALUE;
  if (mock_launch_status) return mock_launch_status;
  unsigned x = 1, y = 1, z = 1, dependent = 0;
  for (CUlaunchAttribute* a = c->attrs; a < c->attrs + c->numAttrs; ++a) {
    if (a->id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
      x = a->value.clusterDim.x, y = a->value.clusterDim.y, z = a->value.clusterDim.z;
    else if (a->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
      dependent = a->value.programmaticStreamSerializationAllowed;
    else return CUDA_ERROR_INVALID_VALUE;
  }
  if (x * y * z > 8) return CUDA_ERROR_INVALID_CLUSTER_SIZE;
  const CUtensorMap* map = parameters[4];
  LOG("{\"call\": \"launch\", \"device\": %d, \"stream\": %lu, \"grid\": [%u, %u, %u], \"block\": [%u, %u, %u], "
      "\"shared\": %u, \"cluster\": [%u, %u, %u], \"dependent\": %u, \"map\": %lu, \"bit85\": %lu, " ARGUMENTS_FORMAT "}\n",
      mock_device(), (uintptr_t)c->hStream, c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY,
      c->blockDimZ, c->sharedMemBytes, x, y, z, dependent, map->opaque[0], map->opaque[1] >> 21 & 1,
      ARGUMENTS(parameters));
  return 0;
}

// While `mock_capturing` is set, every stream but a new one is in the capture of that number.
#define NEW_STREAM ((CUstream)BASE)
#undef cuStreamGetCaptureInfo
CUresult cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id, CUgraph* graph,
                                   const CUgraphNode** nodes, size_t* count) {
  NEEDS_CONTEXT;
  *status = mock_capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  if (mock_capturing) *id = mock_capturing - 1;
  return graph || nodes || count;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  NEEDS_CONTEXT;
  if (mock_capturing && capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  *address = allocate(size);
  return 0;
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) { *stream = NEW_STREAM; return flags != CU_STREAM_NON_BLOCKING; }
CUresult cuStreamSynchronize(CUstream stream) { return stream != NEW_STREAM; }
CUresult cuStreamDestroy(CUstream stream) { return stream != NEW_STREAM; }
CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t size, CUstream stream) {
  LOG_CLEARING(address, size);
  return value || stream != NEW_STREAM;
}
