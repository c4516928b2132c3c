// Lets a kernel printed for AMD run on the CPU, a block at a time, with a thread for each lane.
#include <pthread.h>

static thread_local int host_thread;
static int host_block[3];
static unsigned host_words[1024];
static pthread_barrier_t host_block_barrier, host_wave_barriers[16];
extern "C" { alignas(1024) char memory[64 << 10]; }

#define amdgpu_flat_work_group_size(...)
#define __builtin_amdgcn_workitem_id_x() host_thread
#define __builtin_amdgcn_workgroup_id_x() host_block[0]
#define __builtin_amdgcn_workgroup_id_y() host_block[1]
#define __builtin_amdgcn_workgroup_id_z() host_block[2]
#define __builtin_amdgcn_readfirstlane(value) (value)
#define __builtin_amdgcn_fence(...)
#define __builtin_amdgcn_sched_barrier(mask)
#define __builtin_amdgcn_exp2f __builtin_exp2f
#define __builtin_amdgcn_logf __builtin_log2f
#define __builtin_amdgcn_rcpf(x) (1 / (x))
#define __builtin_amdgcn_rsqf(x) (1 / __builtin_sqrtf(x))
#define __builtin_amdgcn_sinf(turns) __builtin_sin(6.283185307179586 * (turns))
#define __builtin_amdgcn_cosf(turns) __builtin_cos(6.283185307179586 * (turns))
#define __builtin_amdgcn_s_barrier() pthread_barrier_wait(&host_block_barrier)
#define __builtin_amdgcn_wave_barrier() pthread_barrier_wait(&host_wave_barriers[host_thread / 64])

static unsigned __builtin_amdgcn_ds_bpermute(int byte, unsigned word) {
  host_words[host_thread] = word;
  __builtin_amdgcn_wave_barrier();
  word = host_words[host_thread / 64 * 64 + byte / 4];
  __builtin_amdgcn_wave_barrier();
  return word;
}

static unsigned __builtin_amdgcn_perm(unsigned high, unsigned low, unsigned selectors) {
  unsigned bytes[] = {low, high}, word = 0;
  for (int shift = 0; shift < 32; shift += 8) word |= unsigned(((unsigned char*)bytes)[selectors >> shift & 7]) << shift;
  return word;
}

struct HostBuffer { char* base; unsigned bytes; };
#define __builtin_amdgcn_make_buffer_rsrc(base, stride, bytes, flags) HostBuffer{base, bytes}
#define HOST_BUFFER_LOAD(T, buffer, offset) (unsigned(offset) < buffer.bytes ? *(T*)(buffer.base + (offset)) : T(0))
#define __builtin_amdgcn_raw_buffer_load_b8(buffer, offset, ...) HOST_BUFFER_LOAD(u8, buffer, offset)
#define __builtin_amdgcn_raw_buffer_load_b16(buffer, offset, ...) HOST_BUFFER_LOAD(u16, buffer, offset)
#define __builtin_amdgcn_raw_buffer_load_b32(buffer, offset, ...) HOST_BUFFER_LOAD(u32, buffer, offset)
#define __builtin_amdgcn_raw_buffer_load_b64(buffer, offset, ...) HOST_BUFFER_LOAD(u32x2, buffer, offset)
#define __builtin_amdgcn_raw_buffer_load_b128(buffer, offset, ...) HOST_BUFFER_LOAD(u32x4, buffer, offset)

static void host_call();

extern "C" void host_run_block(int threads, int x, int y, int z) {
  pthread_t handles[1024];
  host_block[0] = x, host_block[1] = y, host_block[2] = z;
  pthread_barrier_init(&host_block_barrier, nullptr, threads);
  for (auto& barrier : host_wave_barriers) pthread_barrier_init(&barrier, nullptr, 64);
  auto lane = [](void* number) -> void* { host_thread = (long)number, host_call(); return nullptr; };
  for (long i = 0; i < threads; ++i) pthread_create(&handles[i], nullptr, lane, (void*)i);
  for (int i = 0; i < threads; ++i) pthread_join(handles[i], nullptr);
}
