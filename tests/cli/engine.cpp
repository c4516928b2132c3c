// A program without Python that calls two exported kernels. With no argument it tries only what needs no GPU.
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

#include "engine_column_sums.h"
#include "engine_matmul.h"

template <class T> T* on_device(const std::vector<T>& values) {
  T* copy;
  cudaMalloc(&copy, values.size() * sizeof(T));
  cudaMemcpy(copy, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice);
  return copy;
}

template <class T> std::vector<T> small_integers(int count) {
  std::vector<T> values(count);
  for (T& value : values) value = float(rand() % 5 - 2);
  return values;
}

template <class T> int count_wrong(const T* result, const std::vector<float>& expected) {
  std::vector<T> values(expected.size());
  if (cudaMemcpy(values.data(), result, values.size() * sizeof(T), cudaMemcpyDeviceToHost)) return -1;
  int wrong = 0;
  for (size_t i = 0; i < values.size(); ++i) wrong += float(values[i]) != expected[i];
  return wrong;
}

void show(const char* what, const char* error) { printf("%s: %s\n", what, error ? error : "ok"); }

// The rows of `a` are `pitch` elements apart, and its columns `step`.
const char* matmul(int64_t m, int64_t n, int64_t k, void* a, void* b, void* c, int64_t pitch, int64_t step = 1,
                   cudaStream_t stream = nullptr) {
  const int64_t a_shape[] = {m, k}, b_shape[] = {k, n}, c_shape[] = {m, n}, a_strides[] = {pitch, step}, packed[] = {n, 1};
  return engine_matmul(a, a_shape, a_strides, b, b_shape, packed, c, c_shape, packed, stream);
}

void multiply(int m, int n, int k, cudaStream_t stream) {
  const int pitch = k + 16;
  auto a = small_integers<__half>(m * pitch), b = small_integers<__half>(k * n);
  std::vector<float> expected(m * n);
  for (int i = 0; i < m * n; ++i)
    for (int j = 0; j < k; ++j) expected[i] += float(a[i / n * pitch + j]) * float(b[j * n + i % n]);
  __half* c = on_device(std::vector<__half>(m * n));
  show("matmul", matmul(m, n, k, on_device(a), on_device(b), c, pitch, 1, stream));
  printf("%d wrong\n", count_wrong(c, expected));
}

void sum_columns(int rows, cudaStream_t stream) {
  auto x = small_integers<float>(rows * 32);
  std::vector<float> expected(32);
  for (int i = 0; i < rows * 32; ++i) expected[i % 32] += 0.5f * x[i];
  float *input = on_device(x), *y = on_device(std::vector<float>(32));
  char* workspace = on_device(std::vector<char>(engine_column_sums_workspace_bytes(rows, 0.5f), 0x55));
  cudaGraph_t graph;
  cudaGraphExec_t ready;
  cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
  show("sums", engine_column_sums(input, rows, 0.5f, y, workspace, stream));
  cudaStreamEndCapture(stream, &graph);
  cudaGraphInstantiate(&ready, graph);
  cudaGraphLaunch(ready, stream);
  printf("%d wrong\n", count_wrong(y, expected));
}

int main(int count, char**) {
  if (count == 1) {
    char* somewhere = (char*)4096;
    show("no rows", engine_column_sums(nullptr, 0, 1, nullptr, nullptr, nullptr));
    show("negative", engine_column_sums(somewhere, -500, 1, somewhere, somewhere, nullptr));
    show("misaligned", matmul(8, 8, 8, somewhere, somewhere + 2, somewhere, 8));
    show("empty", matmul(0, 8, 8, somewhere, somewhere, somewhere, 8));
    show("ragged", matmul(8, 8, 12, somewhere, somewhere, somewhere, 16));
    show("odd pitch", matmul(8, 8, 8, somewhere, somewhere, somewhere, 9));
    show("strided", matmul(8, 8, 8, somewhere, somewhere, somewhere, 16, 2));
    show("odd", engine_column_sums(somewhere, 3, 1, somewhere, somewhere, nullptr));
    show("no workspace", engine_column_sums(somewhere, 4, 1, somewhere, nullptr, nullptr));
    printf("workspace: %zu\n", engine_column_sums_workspace_bytes(6, 1));
    return 0;
  }
  cudaStream_t stream;
  cudaStreamCreate(&stream);
  for (int m : {150, 1, 700}) multiply(m, m == 1 ? 8 : 264, m == 700 ? 64 : 328, stream);
  sum_columns(10, stream);
}
