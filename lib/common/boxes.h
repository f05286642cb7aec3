// Box arithmetic that the CPU and CUDA kernels share. Both are compiled without fused multiply-add, so that they
// round alike.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#ifdef __CUDACC__
#define UPSNET_SHARED __host__ __device__ __forceinline__
#else
#define UPSNET_SHARED inline
#endif

namespace upsnet {

struct Box {
  float x1, y1, x2, y2;
};

// Unlike fminf and fmaxf, these are single instructions on x86.
UPSNET_SHARED float lesser(float a, float b) { return a < b ? a : b; }
UPSNET_SHARED float greater(float a, float b) { return a > b ? a : b; }
UPSNET_SHARED bool is_finite(float x) { return fabsf(x) < INFINITY; }
UPSNET_SHARED bool is_finite(Box b) { return is_finite(b.x1) && is_finite(b.y1) && is_finite(b.x2) && is_finite(b.y2); }

template <class Real>
UPSNET_SHARED Real area(Box b) {
  return (Real(b.x2) - Real(b.x1)) * (Real(b.y2) - Real(b.y1));
}

// Whether the IoU of two finite boxes exceeds `threshold`. An empty or inverted box overlaps nothing.
UPSNET_SHARED bool overlaps(Box a, Box b, float threshold) {
  const Box both{greater(a.x1, b.x1), greater(a.y1, b.y1), lesser(a.x2, b.x2), lesser(a.y2, b.y2)};
  if (both.x2 <= both.x1 || both.y2 <= both.y1) return false;
  const float either = area<float>(a) + area<float>(b) - area<float>(both);
  if (is_finite(either)) return area<float>(both) / either > threshold;
  return area<double>(both) > threshold * (area<double>(a) + area<double>(b) - area<double>(both));
}

// Keys in ascending order are NaN scores, then scores from high to low, and equal scores by index.
using Key = unsigned long long;

UPSNET_SHARED uint32_t rank_of(float score) {
  if (score != score) return 0;
  score += 0.0f;  // turns -0 into +0
  uint32_t bits;
  memcpy(&bits, &score, sizeof bits);
  return bits >> 31 ? bits : bits ^ 0x7fffffffu;
}

UPSNET_SHARED Key key_of(float score, uint32_t index) { return Key(rank_of(score)) << 32 | index; }
UPSNET_SHARED uint32_t index_of(Key key) { return uint32_t(key); }

}  // namespace upsnet
