// Deformable convolution. For a tile of output pixels, one tap and a block of channels at a time, the input is sampled
// into a small matrix that is multiplied at once, so the unfolded input never exists.
#pragma once

#include "matmul.h"

constexpr int kTile = 192;  // output pixels

struct Convolution : DeformTask {
  explicit Convolution(const DeformTask& task)
      : DeformTask(task),
        taps(kernel[0] * kernel[1]),
        blocks(ceil_div(channels, kBlock)),
        inputs(int64_t(images) * height * width),
        outputs(int64_t(images) * out_height * out_width) {}

  int block_width(int block) const { return std::min(kBlock, channels - block * kBlock); }

  // Fills samples [taps, count] for the output pixels from `first` on.
  void locate(int64_t first, int count, Sample* samples) const {
    const float* shift = offset + first * taps * 2;
    int x = first % out_width, y = first / out_width % out_height, image = first / out_width / out_height;
    for (int pixel = 0; pixel < count; ++pixel) {
      const int64_t top = int64_t(y) * stride[0] - padding[0], left = int64_t(x) * stride[1] - padding[1];
      Sample* next = samples + pixel;
      for (int i = 0; i < kernel[0]; ++i) {
        for (int j = 0; j < kernel[1]; ++j, shift += 2) {
          next[int64_t(i * kernel[1] + j) * count] = sample(image, top + i + shift[0], left + j + shift[1]);
        }
      }
      if (++x == out_width) x = 0, ++y;
      if (y == out_height) y = 0, ++image;
    }
  }

  const int taps, blocks;
  const int64_t inputs, outputs;  // pixels
};

// The four corners' channels in `map`, or `outside` for those off the image.
template <class Float>
UPSNET_INLINE std::array<Float*, 4> corners_of(const Sample& sample, Float* map, int64_t channels, Float* outside) {
  std::array<Float*, 4> found;
  for (int i = 0; i < 4; ++i) found[i] = sample.corners[i] < 0 ? outside : map + sample.corners[i] * channels;
  return found;
}

// Fills sampled [count, kBlock].
void gather(const Convolution& conv, int block, const Sample* samples, int count, float* sampled) {
  const float* input = conv.input + block * kBlock;
  const int width = conv.block_width(block), channels = conv.channels;
  for (int pixel = 0; pixel < count; ++pixel, sampled += kBlock) {
    const auto from = corners_of(samples[pixel], input, channels, kZeros);
    const Vec down = splat(samples[pixel].down), right = splat(samples[pixel].right);
    for_each_vector(width, [&](int c, auto lanes) {
      const Vec top_left = lanes.load(from[0] + c), bottom_left = lanes.load(from[2] + c);
      const Vec top = fma(lanes.load(from[1] + c) - top_left, right, top_left);
      const Vec bottom = fma(lanes.load(from[3] + c) - bottom_left, right, bottom_left);
      store(sampled + c, fma(bottom - top, down, top));
    });
  }
}

void deform_forward(const DeformTask& task, const float* bias, float* output, int threads) {
  const Convolution conv(task);
  if (conv.outputs == 0) return;
  const int out_blocks = ceil_div(conv.out_channels, kBlock);
  const auto out_width = [&](int block) { return std::min(kBlock, conv.out_channels - block * kBlock); };
  const Floats weights = transposed_weights(conv.weight, conv.out_channels, int64_t(conv.taps) * conv.channels, threads);
  const int64_t tile = std::min<int64_t>(kTile, ceil_div(conv.outputs, threads));
  prefer_huge_pages(output, conv.outputs * conv.out_channels);

  parallel_for(ceil_div(conv.outputs, tile), threads, [&](int64_t job) {
    const int count = std::min(tile, conv.outputs - job * tile);
    const std::unique_ptr<Sample[]> samples(new Sample[int64_t(conv.taps) * count]);
    const Floats sampled(tile * kBlock), sums(out_blocks * tile * kBlock);
    conv.locate(job * tile, count, samples.get());
    for (int block = 0; block < conv.blocks; ++block) {
      for (int64_t tap = 0; tap < conv.taps; ++tap) {
        gather(conv, block, &samples[tap * count], count, sampled);
        for (int64_t out = 0; out < out_blocks; ++out) {
          multiply({sampled, count, conv.block_width(block), kBlock, 1},
                   weights + ((out * conv.taps + tap) * conv.channels + block * kBlock) * kBlock, out_width(out),
                   sums + out * tile * kBlock, block > 0 || tap > 0);
        }
      }
    }
    for (int pixel = 0; pixel < count; ++pixel) {
      float* to = output + (job * tile + pixel) * conv.out_channels;
      for_each_vector(conv.out_channels, [&](int c, auto lanes) {
        lanes.store(to + c, load(sums + (c / kBlock * tile + pixel) * kBlock + c % kBlock) + lanes.load(bias + c));
      });
    }
  });
}

// `rows` [count, kBlock] comes in as the gradient of the sampled values, and leaves as those values, which the weights'
// gradient needs. `grad_offset` points at this tap of the first pixel.
void scatter(const Convolution& conv, int block, const Sample* samples, int count, float* rows, float* grad_input,
             float* grad_offset) {
  alignas(64) float discarded[kBlock] = {};
  const float* input = conv.input + block * kBlock;
  const int width = conv.block_width(block), channels = conv.channels;
  for (int pixel = 0; pixel < count; ++pixel, rows += kBlock) {
    const auto from = corners_of(samples[pixel], input, channels, kZeros);
    const auto to = corners_of(samples[pixel], grad_input + block * kBlock, channels, +discarded);
    const Vec down = splat(samples[pixel].down), right = splat(samples[pixel].right);
    const Vec weights[4] = {(1 - down) * (1 - right), (1 - down) * right, down * (1 - right), down * right};
    Vec grad_y{}, grad_x{};
    for_each_vector(width, [&](int c, auto lanes) {
      const Vec grad = lanes.load(rows + c), top_left = lanes.load(from[0] + c), bottom_left = lanes.load(from[2] + c);
      const Vec top_slope = lanes.load(from[1] + c) - top_left, bottom_slope = lanes.load(from[3] + c) - bottom_left;
      const Vec top = fma(top_slope, right, top_left), rise = fma(bottom_slope, right, bottom_left) - top;
      store(rows + c, fma(rise, down, top));
      grad_y = fma(grad, rise, grad_y);
      grad_x = fma(grad, fma(bottom_slope - top_slope, down, top_slope), grad_x);
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) lanes.store(to[i] + c, fma(grad, weights[i], lanes.load(to[i] + c)));
    });
    grad_offset[int64_t(pixel) * conv.taps * 2] = sum(grad_y);
    grad_offset[int64_t(pixel) * conv.taps * 2 + 1] = sum(grad_x);
  }
}

// The gradients that come from one block of input channels and the output pixels [begin, end).
void backward_block(const Convolution& conv, const float* grad_output, int block, int64_t begin, int64_t end,
                    const DeformGradients& grads) {
  const int width = conv.block_width(block), outs = conv.out_channels;
  const int64_t per_tap = int64_t(outs) * kBlock;
  const Floats weights(conv.taps * per_tap), grad_weights(conv.taps * per_tap), rows(kTile * kBlock);
  const auto for_each_filter = [&](const auto& visit) {  // with its place in the weight tensor and in the blocks above
    for (int64_t out = 0; out < outs; ++out) {
      for (int tap = 0; tap < conv.taps; ++tap) {
        visit((out * conv.taps + tap) * conv.channels + block * kBlock, tap * per_tap + out * kBlock);
      }
    }
  };
  for_each_filter([&](int64_t tensor, int64_t packed) {
    for_each_vector(width, [&](int c, auto lanes) {
      store(weights + packed + c, lanes.load(conv.weight + tensor + c));
      store(grad_weights + packed + c, Vec{});
    });
  });
  for (int64_t pixel = 0; pixel < conv.inputs; ++pixel) {
    std::fill_n(grads.input + pixel * conv.channels + block * kBlock, width, 0.0f);
  }

  std::vector<Sample> samples(int64_t(conv.taps) * kTile);
  for (int64_t first = begin; first < end; first += kTile) {
    const int count = std::min<int64_t>(kTile, end - first);
    const float* grad = grad_output + first * outs;
    conv.locate(first, count, samples.data());
    for (int64_t tap = 0; tap < conv.taps; ++tap) {
      multiply({grad, count, outs, outs, 1}, weights + tap * per_tap, width, rows, false);
      scatter(conv, block, &samples[tap * count], count, rows, grads.input, grads.offset + (first * conv.taps + tap) * 2);
      multiply({grad, outs, count, 1, outs}, rows, width, grad_weights + tap * per_tap, true);
    }
  }
  for_each_filter([&](int64_t tensor, int64_t packed) { std::copy_n(grad_weights + packed, width, grads.weight + tensor); });
}

// An array that several jobs add to. Each writes a copy of its own, and the copies are summed in a fixed order.
class SharedSum {
 public:
  SharedSum(float* total, int64_t size, int copies) : total_(total), size_(size), copies_(copies), spare_((copies - 1) * size) {
    prefer_huge_pages(total, size);
    prefer_huge_pages(spare_, (copies - 1) * size);
  }

  float* copy(int index) const { return index == 0 ? total_ : spare_ + (index - 1) * size_; }

  void finish(int threads) const {
    constexpr int64_t kPiece = 1 << 14;
    if (copies_ == 1) return;
    parallel_for(ceil_div(size_, kPiece), threads, [&](int64_t piece) {
      const int64_t first = piece * kPiece;
      for (int i = 1; i < copies_; ++i) add_to(total_ + first, copy(i) + first, std::min(kPiece, size_ - first));
    });
  }

 private:
  float* const total_;
  const int64_t size_;
  const int copies_;
  const Floats spare_;
};

// A tap can read anywhere, so jobs that share input channels would race. Jobs therefore split the channels, and split
// the pixels too only when that leaves threads idle.
void deform_backward(const DeformTask& task, const float* grad_output, const DeformGradients& grads, int threads) {
  const Convolution conv(task);
  const int parts = std::max<int64_t>(1, std::min<int64_t>(threads / conv.blocks, ceil_div(conv.outputs, kTile)));
  const SharedSum input(grads.input, conv.inputs * conv.channels, parts);
  const SharedSum offset(grads.offset, conv.outputs * conv.taps * 2, conv.blocks);
  const SharedSum weight(grads.weight, int64_t(conv.out_channels) * conv.taps * conv.channels, parts);
  parallel_for(conv.blocks * parts, threads, [&](int64_t job) {
    const int block = job / parts, part = job % parts;
    backward_block(conv, grad_output, block, conv.outputs * part / parts, conv.outputs * (part + 1) / parts,
                   {input.copy(part), offset.copy(block), weight.copy(part)});
  });
  for (const SharedSum* gradient : {&input, &offset, &weight}) gradient->finish(threads);
}
