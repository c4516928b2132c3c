// A HIP runtime with two devices.
#include "mock_driver.h"

// A module or function is its device plus a base that does not fit 32 bits.
#define BASE (1l << 40)
static __thread int device;

int mock_device(void) { return device; }
void mock_set_device(int index) { device = index; }

int hipGetDevice(int* index) { *index = device; return 0; }
int hipSetDevice(int index) { return index < 2 ? (device = index, 0) : 101; }
const char* hipGetErrorString(int status) { return "the mock refuses"; }

int hipThreadExchangeStreamCaptureMode(int* mode) {
  int previous = capture_mode;
  capture_mode = *mode, *mode = previous;
  return 0;
}

int hipModuleLoadData(void** module, const void* image) {
  if (mock_capturing && capture_mode != 2) return 900;
  if (memcmp(image, "\177ELF", 4)) return 200;
  LOG("{\"call\": \"load\", \"device\": %d}\n", device);
  *module = (void*)(BASE + device);
  return 0;
}

int hipModuleGetFunction(void** function, void* module, const char* name) {
  *function = module;
  return strcmp(name, "kernel") ? 500 : 0;
}

int hipModuleLaunchKernel(void* function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                          unsigned shared, void* stream, void** parameters, void** extra) {
  if ((intptr_t)function != BASE + device || extra) return 1;
  if (mock_launch_status) return mock_launch_status;
  LOG("{\"call\": \"launch\", \"device\": %d, \"stream\": %lu, \"grid\": [%u, %u, %u], \"block\": [%u, %u, %u], "
      "\"shared\": %u, " ARGUMENTS_FORMAT "}\n",
      device, (uintptr_t)stream, gx, gy, gz, bx, by, bz, shared, ARGUMENTS(parameters));
  return 0;
}

// While `mock_capturing` is set, every stream but a new one is in the capture of that number.
#define NEW_STREAM ((void*)BASE)
int hipStreamGetCaptureInfo(void* stream, int* status, unsigned long long* id) {
  *status = mock_capturing > 0;
  if (mock_capturing) *id = mock_capturing - 1;
  return 0;
}

int hipMalloc(void** address, size_t size) {
  if (mock_capturing && capture_mode != 2) return 900;
  *address = (void*)allocate(size);
  return 0;
}

int hipStreamCreateWithFlags(void** stream, unsigned flags) { *stream = NEW_STREAM; return flags != 1; }
int hipStreamSynchronize(void* stream) { return stream != NEW_STREAM; }
int hipStreamDestroy(void* stream) { return stream != NEW_STREAM; }
int hipMemsetAsync(void* address, int value, size_t size, void* stream) {
  LOG_CLEARING(address, size);
  return value || stream != NEW_STREAM;
}
