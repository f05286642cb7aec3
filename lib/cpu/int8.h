// The steps before and after an int8 matrix product, each in one pass. Rows hold a multiple of 16 values.
#pragma once

#include "simd.h"

constexpr int kRowsAtOnce = 32;

template <class Step>
void for_each_row(int rows, int threads, const Step& step) {
  parallel_for(ceil_div(rows, kRowsAtOnce), threads, [&](int64_t job) {
    for (int64_t row = job * kRowsAtOnce; row < std::min<int64_t>(rows, (job + 1) * kRowsAtOnce); ++row) step(row);
  });
}

UPSNET_INLINE void store_low_bytes(int8_t* to, Ints values) {
#if UPSNET_LANES == 16
  _mm512_mask_cvtepi32_storeu_epi8(to, 0xFFFF, __m512i(values));
#else
  for (int lane = 0; lane < kLanes; ++lane) to[lane] = int8_t(values[lane]);
#endif
}

void quantise(int rows, int width, const float* values, int8_t* integers, float* steps, int threads) {
  for_each_row(rows, threads, [&](int64_t row) {
    const float* from = values + row * width;
    Vec peaks = splat(1e-30f), zeros{};
    for (int i = 0; i < width; i += kLanes) {
      const Vec value = load(from + i);
      peaks = max(peaks, max(value, -value));
      zeros += value - value;  // NaN unless the row is finite
    }
    float peak = 0;
    for (int lane = 0; lane < kLanes; ++lane) peak = std::max(peak, peaks[lane]);
    steps[row] = peak / 127 + sum(zeros);
    for (int i = 0; i < width; i += kLanes) {
      // Adding 1.5 * 2^23 leaves the nearest whole number in the low bits.
      store_low_bytes(integers + row * width + i, Ints(fma(load(from + i), splat(127 / peak), splat(12582912.0f))));
    }
  });
}

// With Abramowitz and Stegun's formula 7.1.26 for erfc, which is right to 1.5e-7.
UPSNET_INLINE Vec gelu(Vec x) {
  const Vec size = max(x, -x), t = 1 / fma(size, splat(0.3275911f * 0.70710678f), splat(1));
  Vec series = splat(1.061405429f);
  for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) series = fma(series, t, splat(term));
  return max(Vec{}, x) - 0.5f * size * t * series * exp_of_negative(-0.5f * x * x);
}

void dequantise(const DequantiseTask& task, int threads) {
  for_each_row(task.rows, threads, [&](int64_t row) {
    float* own = task.sums + row * task.width;
    for (int i = 0; i < task.width; i += kLanes) {
      const Vec sums = __builtin_convertvector(Ints(load(own + i)), Vec);
      const Vec value = fma(sums, task.row_steps[row] * load(task.column_steps + i), load(task.bias + i));
      store(own + i, task.gelu ? gelu(value) : task.onto ? value + load(task.onto + row * task.width + i) : value);
    }
  });
}
