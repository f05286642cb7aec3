// A 1x1 convolution, for outputs so large that the system's fresh pages cost more than the arithmetic.
#pragma once

#include "matmul.h"

void conv1x1(const ConvShape& shape, const float* input, const float* weight, const float* bias, float* output, int threads) {
  constexpr int64_t kPixelsAtOnce = 16 * kPanelRows;
  const int64_t pixels = int64_t(shape.images) * shape.height * shape.width;
  const int channels = shape.channels, outs = shape.out_channels;
  const Floats weights = transposed_weights(weight, outs, channels, threads);

  prefer_huge_pages(output, pixels * outs);
  const int64_t share = ceil_div(pixels, 4 * threads);  // in long runs, so that two threads seldom wait for one page
  parallel_for(4 * threads, threads, [&](int64_t job) {
    const Floats sums(kPixelsAtOnce * kBlock);
    for (int64_t first = job * share, end = std::min(first + share, pixels); first < end; first += kPixelsAtOnce) {
      const int count = std::min(kPixelsAtOnce, end - first);
      for (int out = 0; out < outs; out += kBlock) {
        const int width = std::min(kBlock, outs - out);
        multiply({input + first * channels, count, channels, channels, 1}, weights + int64_t(out) * channels, width, sums, false);
        for (int pixel = 0; pixel < count; ++pixel) {
          float* to = output + (first + pixel) * outs + out;
          for_each_vector(width, [&](int c, auto lanes) {
            lanes.store(to + c, load(sums + pixel * kBlock + c) + lanes.load(bias + out + c));
          });
        }
      }
    }
  });
}
