// The part of CUDA that lib/cuda/ uses, for a host compiler. Allocation, copies and synchronisation are missing on
// purpose: a launcher that used them would not compile here.
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <functional>
#include <utility>

#define __global__
#define __device__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static  // blocks run one after another, so each starts with the last one's leavings
#define __CUDA_ARCH_LIST__ 750, 800
#define CUDART_VERSION 12080

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

extern dim3 threadIdx, blockIdx;

enum cudaError_t {
  cudaSuccess = 0,
  cudaErrorInvalidConfiguration = 9,
  cudaErrorInsufficientDriver = 35,
  cudaErrorNoKernelImageForDevice = 209,
  cudaErrorLaunchFailure = 719,
};

using cudaStream_t = struct Stream*;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

const char* cudaGetErrorName(cudaError_t error);
const char* cudaGetErrorString(cudaError_t error);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t stream);

namespace emulation {

cudaError_t run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& thread);

// `site` is the caller's line: threads that meet must have come by the same one.
void barrier(int site);
// Waits for the whole warp, and returns the value that each lane brought.
const uint64_t* exchange(unsigned lanes, uint64_t value, int site);
// Blocks run one after another, so what a thread waits for in another block can never come.
void stall();

}  // namespace emulation

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...), Arguments&&... arguments) {
  return emulation::run_grid(*config, [&] { kernel(arguments...); });
}

inline void __syncthreads(int site = __builtin_LINE()) { emulation::barrier(site); }

inline unsigned __ballot_sync(unsigned lanes, bool vote, int site = __builtin_LINE()) {
  const uint64_t* votes = emulation::exchange(lanes, vote, site);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= unsigned(votes[lane]) << lane;
  return bits;
}

inline unsigned long long __shfl_sync(unsigned lanes, unsigned long long value, int from, int site = __builtin_LINE()) {
  return emulation::exchange(lanes, value, site)[from % 32];
}

inline float __shfl_xor_sync(unsigned lanes, float value, int gap, int site = __builtin_LINE()) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof value);
  memcpy(&value, emulation::exchange(lanes, bits, site) + (threadIdx.x % 32 ^ gap), sizeof value);
  return value;
}

inline void __nanosleep(unsigned) { emulation::stall(); }

inline unsigned long long atomicOr(unsigned long long* word, unsigned long long bits) {
  return __atomic_fetch_or(word, bits, __ATOMIC_RELAXED);
}

// Only one thread runs at a time.
inline unsigned long long atomicAdd(unsigned long long* total, unsigned long long term) { return std::exchange(*total, *total + term); }
inline int atomicAdd(int* total, int term) { return std::exchange(*total, *total + term); }
inline float atomicAdd(float* total, float term) { return std::exchange(*total, *total + term); }

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __popcll(unsigned long long bits) { return __builtin_popcountll(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __ffsll(long long bits) { return __builtin_ffsll(bits); }
