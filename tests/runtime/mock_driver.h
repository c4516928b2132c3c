// What the two mock drivers share. They run nothing, and log each call as a line of JSON.
#include <stdint.h>
#include <stdio.h>
#include <string.h>

static char log_text[1 << 20];
static int log_size;
#define LOG(...) do { \
  char line[2048]; \
  int size = snprintf(line, sizeof line, __VA_ARGS__); \
  memcpy(log_text + __atomic_fetch_add(&log_size, size, __ATOMIC_SEQ_CST), line, size); \
} while (0)

const char* mock_log(void) { log_text[log_size] = 0; return log_text; }

int mock_capturing;               // a graph capture is under way
int mock_launch_status;           // what a launch returns
__thread int capture_mode;        // 0 forbids loading during a capture
int mock_capture_mode(void) { return capture_mode; }

// The tests' kernel starts (int, int64, pointer, pointer).
#define ARGUMENTS_FORMAT "\"arguments\": [%d, %ld, %lu, %lu]"
#define ARGUMENTS(p) *(int32_t*)p[0], *(int64_t*)p[1], *(uint64_t*)p[2], *(uint64_t*)p[3]

static uint64_t heap = 1ul << 44;
static uint64_t allocate(size_t size) { return (heap += size) - size; }
#define LOG_CLEARING(address, size) LOG("{\"call\": \"clear\", \"address\": %lu, \"size\": %lu}\n", (uint64_t)address, size)
