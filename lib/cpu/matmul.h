// The small matrix products of the convolutions, on operands that their sampling or transform has just left in cache.
#pragma once

#include "simd.h"

constexpr int kBlock = 64;  // floats in a row of the right operand and of the product
alignas(64) constexpr float kZeros[kBlock] = {};

// The left operand may be a transposed view.
struct Matrix {
  const float* values;
  int rows, columns;
  int64_t row_step, column_step;
};

// Six rows of this many vectors of sums leave just enough registers for the operands.
constexpr int kPanelRows = 6, kPanelVectors = kLanes == 16 ? 4 : 2;

// Up to six rows of the product, from `top` on, and `Vectors` vectors of its columns.
template <int Vectors>
UPSNET_INLINE void multiply_panel(const Matrix& left, int top, const float* right, float* product, bool accumulate) {
  const float* rows[kPanelRows];
  Vec sums[kPanelRows][Vectors];
#pragma GCC unroll 6
  for (int r = 0; r < kPanelRows; ++r) {
    const int row = std::min(top + r, left.rows - 1);  // rows past the end repeat the last, and are not stored
    rows[r] = left.values + row * left.row_step;
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) sums[r][v] = accumulate ? load(product + row * kBlock + v * kLanes) : Vec{};
  }
#pragma GCC unroll 4
  for (int k = 0; k < left.columns; ++k) {
    Vec factors[Vectors];
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) factors[v] = load(right + k * kBlock + v * kLanes);
#pragma GCC unroll 6
    for (int r = 0; r < kPanelRows; ++r) {
      const Vec value = splat(rows[r][k * left.column_step]);
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) sums[r][v] = fma(value, factors[v], sums[r][v]);
    }
  }
#pragma GCC unroll 6
  for (int r = 0; r < kPanelRows; ++r) {
    if (top + r >= left.rows) break;
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) store(product + (top + r) * kBlock + v * kLanes, sums[r][v]);
  }
}

// product [left.rows, width] = left x right [left.columns, width], or += with `accumulate`. `width` is rounded up to
// whole vectors, and is at most kBlock.
void multiply(const Matrix& left, const float* right, int width, float* product, bool accumulate) {
  constexpr int kDepth = 64;  // rows of `right` that stay in the first-level cache
  const int end = ceil_div(width, kLanes) * kLanes;
  for (int k = 0; k < left.columns; k += kDepth, right += kDepth * kBlock, accumulate = true) {
    Matrix slice = left;
    slice.values += k * left.column_step;
    slice.columns = std::min(kDepth, left.columns - k);
    for (int top = 0; top < left.rows; top += kPanelRows) {  // outermost, so that `left` and `product` stream by once
      int at = 0;
      for (; at + kPanelVectors * kLanes <= end; at += kPanelVectors * kLanes) {
        multiply_panel<kPanelVectors>(slice, top, right + at, product + at, accumulate);
      }
      if (at + 2 * kLanes <= end) multiply_panel<2>(slice, top, right + at, product + at, accumulate), at += 2 * kLanes;
      if (at < end) multiply_panel<1>(slice, top, right + at, product + at, accumulate);
    }
  }
}

// [outs, depth] weights as right operands [blocks of outs, depth, kBlock], zero past the last output channel.
Floats transposed_weights(const float* weight, int outs, int64_t depth, int threads) {
  const int64_t out_blocks = ceil_div(outs, kBlock), pieces = ceil_div(depth, kBlock);
  Floats packed(out_blocks * depth * kBlock);
  parallel_for(out_blocks * pieces, threads, [&](int64_t job) {
    const int64_t block = job / pieces, first = job % pieces * kBlock, rows = std::min<int64_t>(kBlock, depth - first);
    float* to = packed + (block * depth + first) * kBlock;
    std::fill_n(to, rows * kBlock, 0.0f);
    for (int o = 0; o < std::min<int64_t>(kBlock, outs - block * kBlock); ++o) {
      const float* from = weight + (block * kBlock + o) * depth + first;
      for (int row = 0; row < rows; ++row) to[row * kBlock + o] = from[row];
    }
  });
  return packed;
}
