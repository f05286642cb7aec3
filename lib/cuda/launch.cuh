// Checked launches.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "kernels.h"

namespace upsnet::cuda {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffffu;
constexpr int kThreads = 256;  // in a block of a kernel that has one thread an element

UPSNET_SHARED int blocks_of(int count, int block) { return (count + block - 1) / block; }
UPSNET_SHARED int smaller(int a, int b) { return a < b ? a : b; }

inline void check(cudaError_t status, const char* subject) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string(subject) + ": " + cudaGetErrorName(status) + ", " + cudaGetErrorString(status));
}

// Our copy of the CUDA runtime is not torch's, so it is told the device anew.
inline void select_device(const Queue& queue) { check(cudaSetDevice(queue.device), "selecting the device"); }

template <class T>
void clear(const Queue& queue, T* values, size_t count) {
  if (count) check(cudaMemsetAsync(values, 0, count * sizeof(T), cudaStream_t(queue.stream)), "clearing an output");
}

template <class... Parameters, class... Arguments>
void launch(const Queue& queue, const char* subject, void (*kernel)(Parameters...), dim3 grid, int threads,
            Arguments... arguments) {
  cudaLaunchConfig_t config{};
  config.gridDim = grid;
  config.blockDim = dim3(threads);
  config.stream = cudaStream_t(queue.stream);
  check(cudaLaunchKernelEx(&config, kernel, arguments...), subject);
}

}  // namespace upsnet::cuda
