// Vectors of kLanes floats. Arithmetic, comparisons and ?: on them are the compiler's vector extensions.
#pragma once

#define UPSNET_INLINE inline __attribute__((always_inline))

constexpr int kLanes = UPSNET_LANES;
using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));

UPSNET_INLINE Vec splat(float value) { return value - Vec{}; }

UPSNET_INLINE Vec load(const float* from) {
  Vec value;
  memcpy(&value, from, sizeof value);
  return value;
}

UPSNET_INLINE void store(float* to, Vec value) { memcpy(to, &value, sizeof value); }

// fma is a * b + c. Bit i of `not_at_most` is !(a[i] <= b[i]), which holds for NaN. Part moves the first lanes only.
#if UPSNET_LANES == 16
UPSNET_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
UPSNET_INLINE Vec min(Vec a, Vec b) { return _mm512_min_ps(a, b); }
UPSNET_INLINE Vec max(Vec a, Vec b) { return _mm512_max_ps(a, b); }
UPSNET_INLINE float sum(Vec a) { return _mm512_reduce_add_ps(a); }
UPSNET_INLINE unsigned not_at_most(Vec a, Vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_NLE_UQ); }
struct Part {
  int lanes;
  UPSNET_INLINE Vec load(const float* from) const { return _mm512_maskz_loadu_ps((1 << lanes) - 1, from); }
  UPSNET_INLINE void store(float* to, Vec value) const { _mm512_mask_storeu_ps(to, (1 << lanes) - 1, value); }
};
#elif UPSNET_LANES == 8
UPSNET_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
UPSNET_INLINE Vec min(Vec a, Vec b) { return _mm256_min_ps(a, b); }
UPSNET_INLINE Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
UPSNET_INLINE float sum(Vec a) {
  const __m128 half = _mm256_castps256_ps128(a) + _mm256_extractf128_ps(a, 1);
  const __m128 quarter = half + _mm_movehl_ps(half, half);
  return quarter[0] + quarter[1];
}
UPSNET_INLINE unsigned not_at_most(Vec a, Vec b) { return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_NLE_UQ)); }
struct Part {
  int lanes;
  UPSNET_INLINE __m256i mask() const { return __m256i(Ints{0, 1, 2, 3, 4, 5, 6, 7} < lanes); }
  UPSNET_INLINE Vec load(const float* from) const { return _mm256_maskload_ps(from, mask()); }
  UPSNET_INLINE void store(float* to, Vec value) const { _mm256_maskstore_ps(to, mask(), value); }
};
#else
UPSNET_INLINE Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }
UPSNET_INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }
UPSNET_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
UPSNET_INLINE float sum(Vec a) { return (a[0] + a[2]) + (a[1] + a[3]); }
UPSNET_INLINE unsigned not_at_most(Vec a, Vec b) {
  const Ints bits = ~(a <= b) & Ints{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
}
struct Part {
  int lanes;
  UPSNET_INLINE Vec load(const float* from) const {
    Vec value{};
    for (int i = 0; i < lanes; ++i) value[i] = from[i];
    return value;
  }
  UPSNET_INLINE void store(float* to, Vec value) const {
    for (int i = 0; i < lanes; ++i) to[i] = value[i];
  }
};
#endif

struct Whole {
  UPSNET_INLINE Vec load(const float* from) const { return cpu::load(from); }
  UPSNET_INLINE void store(float* to, Vec value) const { cpu::store(to, value); }
};

// Covers `count` floats by calls of step(first, lanes), where `lanes` loads and stores without passing the end.
template <class Step>
UPSNET_INLINE void for_each_vector(int count, const Step& step) {
  int first = 0;
  for (; first + kLanes <= count; first += kLanes) step(first, Whole{});
  if (first < count) step(first, Part{count - first});
}

UPSNET_INLINE void add_to(float* total, const float* term, int count) {
  for_each_vector(count, [&](int i, auto lanes) { lanes.store(total + i, lanes.load(total + i) + lanes.load(term + i)); });
}

// exp(x) for x <= 0, to about an ulp. Below -60 it stays at exp(-60), far from the slow denormals. NaN stays NaN.
UPSNET_INLINE Vec exp_of_negative(Vec x) {
  x = max(splat(-60), x);
  const Vec shift = splat(12582912.0f + 127);  // 1.5 * 2^23 rounds to a whole number; 127 is the exponent's bias
  const Vec shifted = fma(x, splat(1.44269504f), shift), n = shifted - shift;
  const Vec r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), x));  // x - n log(2), in two steps
  Vec series = splat(1.0f / 720);
  for (float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) series = fma(series, r, splat(term));
  using Bits = uint32_t __attribute__((vector_size(sizeof(Vec))));
  return series * Vec(Bits(shifted) << 23);
}
