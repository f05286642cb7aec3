// The three floating types that maps are stored in. All arithmetic is in float32.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <initializer_list>
#include <type_traits>

#include "launch.cuh"

namespace upsnet::cuda {

__device__ inline float widened(float value) { return value; }
__device__ inline float widened(__half value) { return __half2float(value); }
__device__ inline float widened(__nv_bfloat16 value) { return __bfloat162float(value); }

__device__ inline void put(float& to, float value) { to = value; }
__device__ inline void put(__half& to, float value) { to = __float2half_rn(value); }
__device__ inline void put(__nv_bfloat16& to, float value) { to = __float2bfloat16_rn(value); }

// Neighbouring channels, which one instruction moves.
template <class Number, int Size>
struct alignas(sizeof(Number) * Size) Pack {
  static constexpr int kSize = Size;
  Number values[Size];
};

// Calls `visit` with a value of the type.
template <class Visit>
void with_number(Precision precision, const Visit& visit) {
  if (precision == Precision::kFloat16) return visit(__half{});
  if (precision == Precision::kBfloat16) return visit(__nv_bfloat16{});
  return visit(float{});
}

// Calls `visit` with a pack of 16 bytes, if every row of `channels` in the arrays starts on one, and else of one number.
template <class Visit>
void with_pack(Precision precision, int channels, std::initializer_list<const void*> arrays, const Visit& visit) {
  with_number(precision, [&](auto number) {
    using Number = decltype(number);
    uintptr_t bits = channels * sizeof(Number);
    for (const void* array : arrays) bits |= uintptr_t(array);
    if (bits % 16) return visit(Pack<Number, 1>{});
    return visit(Pack<Number, 16 / sizeof(Number)>{});
  });
}

}  // namespace upsnet::cuda
