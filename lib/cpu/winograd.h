// A 3x3 convolution by Winograd's F(4x4, 3x3): a tile of 4x4 output pixels takes 36 products for each pair of channels,
// where the definition takes 144. Inputs and filters are evaluated at six points along each axis, multiplied point by
// point, which is one matrix product over the channels for each, and interpolated back.
#pragma once

#include "matmul.h"

// The points are 0, +-kNear, +-kFar and infinity. These round several times better than the usual 1 and 2.
constexpr float kNear = 0.625f, kFar = 1.5f, kNear2 = kNear * kNear, kFar2 = kFar * kFar;
constexpr float kAtZero = 1 / (kNear2 * kFar2), kAtNear = 0.5f / (kNear2 * (kNear2 - kFar2)),
                kAtFar = 0.5f / (kFar2 * (kFar2 - kNear2));
constexpr int kPoints = 36;

template <int N>
using Line = std::array<Vec, N>;

struct FromInput {
  static constexpr int kFrom = 6, kTo = 6;
  static UPSNET_INLINE Line<6> apply(const Line<6>& d) {
    const auto end = [](Vec a, Vec b, Vec c) { return fma(a, splat(kNear2 * kFar2), fma(b, splat(-kNear2 - kFar2), c)); };
    const Vec near_even = fma(d[2], splat(-kFar2), d[4]), near_odd = kNear * fma(d[1], splat(-kFar2), d[3]);
    const Vec far_even = fma(d[2], splat(-kNear2), d[4]), far_odd = kFar * fma(d[1], splat(-kNear2), d[3]);
    return {end(d[0], d[2], d[4]), near_even + near_odd, near_even - near_odd,
            far_even + far_odd,    far_even - far_odd,   end(d[1], d[3], d[5])};
  }
};

struct FromFilter {
  static constexpr int kFrom = 3, kTo = 6;
  static UPSNET_INLINE Line<6> apply(const Line<3>& g) {
    const Vec near_even = kAtNear * fma(g[2], splat(kNear2), g[0]), near_odd = kAtNear * kNear * g[1];
    const Vec far_even = kAtFar * fma(g[2], splat(kFar2), g[0]), far_odd = kAtFar * kFar * g[1];
    return {kAtZero * g[0], near_even + near_odd, near_even - near_odd, far_even + far_odd, far_even - far_odd, g[2]};
  }
};

struct ToOutput {
  static constexpr int kFrom = 6, kTo = 4;
  static UPSNET_INLINE Line<4> apply(const Line<6>& m) {
    const Vec near_even = m[1] + m[2], near_odd = kNear * (m[1] - m[2]);
    const Vec far_even = m[3] + m[4], far_odd = kFar * (m[3] - m[4]);
    return {m[0] + near_even + far_even, near_odd + far_odd, fma(near_even, splat(kNear2), kFar2 * far_even),
            fma(near_odd, splat(kNear2), fma(far_odd, splat(kFar2), m[5]))};
  }
};

// The transposes of the last two, for the filters' gradient.
struct FromOutput {
  static constexpr int kFrom = 4, kTo = 6;
  static UPSNET_INLINE Line<6> apply(const Line<4>& y) {
    const Vec near_even = fma(y[2], splat(kNear2), y[0]), near_odd = kNear * fma(y[3], splat(kNear2), y[1]);
    const Vec far_even = fma(y[2], splat(kFar2), y[0]), far_odd = kFar * fma(y[3], splat(kFar2), y[1]);
    return {y[0], near_even + near_odd, near_even - near_odd, far_even + far_odd, far_even - far_odd, y[3]};
  }
};

struct ToFilter {
  static constexpr int kFrom = 6, kTo = 3;
  static UPSNET_INLINE Line<3> apply(const Line<6>& u) {
    const Vec near = kAtNear * (u[1] + u[2]), far = kAtFar * (u[3] + u[4]);
    return {fma(u[0], splat(kAtZero), near + far), kAtNear * kNear * (u[1] - u[2]) + kAtFar * kFar * (u[3] - u[4]),
            fma(near, splat(kNear2), fma(far, splat(kFar2), u[5]))};
  }
};

// Applies a transform along both axes, from read(row, column) to write(row, column, vector).
template <class Transform, class Read, class Write>
UPSNET_INLINE void transform(const Read& read, const Write& write) {
  Line<Transform::kTo> rows[Transform::kFrom];
  Line<Transform::kFrom> line;
#pragma GCC unroll 6
  for (int row = 0; row < Transform::kFrom; ++row) {
#pragma GCC unroll 6
    for (int column = 0; column < Transform::kFrom; ++column) line[column] = read(row, column);
    rows[row] = Transform::apply(line);
  }
#pragma GCC unroll 6
  for (int column = 0; column < Transform::kTo; ++column) {
#pragma GCC unroll 6
    for (int row = 0; row < Transform::kFrom; ++row) line[row] = rows[row][column];
    const auto result = Transform::apply(line);
#pragma GCC unroll 6
    for (int row = 0; row < Transform::kTo; ++row) write(row, column, result[row]);
  }
}

// A matrix [rows, kBlock] for each block of channels and each point.
class Spectrum {
 public:
  Spectrum(int channels, int64_t rows)
      : blocks(ceil_div(channels, kBlock)), channels_(channels), pitch_(rows * kBlock + kSkew), values_(size()) {
    prefer_huge_pages(values_, size());
  }

  int width(int block) const { return std::min(kBlock, channels_ - block * kBlock); }
  float* at(int block, int point) const { return values_ + (int64_t(block) * kPoints + point) * pitch_; }

  // What `transform` takes for one vector of a row.
  UPSNET_INLINE auto reader(int block, int64_t row, int channel) const {
    return [from = at(block, 0) + row * kBlock + channel, pitch = pitch_](int i, int j) { return load(from + (6 * i + j) * pitch); };
  }
  UPSNET_INLINE auto writer(int block, int64_t row, int channel) const {
    return [to = at(block, 0) + row * kBlock + channel, pitch = pitch_](int i, int j, Vec v) { store(to + (6 * i + j) * pitch, v); };
  }

  const int blocks;

 private:
  static constexpr int kSkew = 80;  // floats; keeps the points of one tile in different cache sets
  int64_t size() const { return blocks * kPoints * pitch_; }

  const int channels_;
  const int64_t pitch_;
  const Floats values_;
};

int64_t count_tiles(const ConvShape& shape) { return shape.images * ceil_div(shape.height, 4) * ceil_div(shape.width, 4); }

// A tile's pixels in reading order, with a margin if Side is 6. Those off the image are -1.
template <int Side>
UPSNET_INLINE std::array<int64_t, Side * Side> pixels_of(const ConvShape& shape, int64_t tile) {
  const int64_t across = ceil_div(shape.width, 4), down = ceil_div(shape.height, 4), image = tile / across / down;
  const int top = tile / across % down * 4 - (Side - 4) / 2, left = tile % across * 4 - (Side - 4) / 2;
  std::array<int64_t, Side * Side> pixels;
  for (int y = top, i = 0; y < top + Side; ++y) {
    for (int x = left; x < left + Side; ++x) {
      pixels[i++] = y >= 0 && y < shape.height && x >= 0 && x < shape.width ? (image * shape.height + y) * shape.width + x : -1;
    }
  }
  return pixels;
}

// Fills one row of a spectrum from one tile of a map.
template <class Transform>
void transform_tile(const ConvShape& shape, const float* map, int channels, int64_t tile, const Spectrum& to, int row) {
  constexpr int kSide = Transform::kFrom;
  const auto pixels = pixels_of<kSide>(shape, tile);
  for (int block = 0; block < to.blocks; ++block) {
    const float* from[kSide * kSide];
    for (int i = 0; i < kSide * kSide; ++i) from[i] = pixels[i] < 0 ? kZeros : map + pixels[i] * channels + block * kBlock;
    for_each_vector(to.width(block), [&](int c, auto lanes) {
      transform<Transform>([&](int i, int j) { return lanes.load(from[kSide * i + j] + c); }, to.writer(block, row, c));
    });
  }
}

// Writes one block of channels of one output tile, from one row of `sums`.
void finish_tile(const ConvShape& shape, const Spectrum& sums, int row, int64_t tile, int width, const float* bias,
                 float* output) {
  alignas(64) float discarded[kBlock];
  float* to[16];
  const auto pixels = pixels_of<4>(shape, tile);
  for (int i = 0; i < 16; ++i) to[i] = pixels[i] < 0 ? discarded : output + pixels[i] * shape.out_channels;
  for_each_vector(width, [&](int c, auto lanes) {
    const Vec shift = lanes.load(bias + c);
    transform<ToOutput>(sums.reader(0, row, c), [&](int i, int j, Vec v) { lanes.store(to[4 * i + j] + c, v + shift); });
  });
}

void conv3x3(const ConvShape& shape, const float* input, const float* weight, const float* bias, float* output, int threads) {
  constexpr int64_t kTilesAtOnce = 48;  // enough to pay for reading the filters, while the sums stay in the second-level cache
  const int64_t tiles = count_tiles(shape), channels = shape.channels, outs = shape.out_channels;
  if (tiles == 0) return;
  const Spectrum filters(outs, channels);
  parallel_for(filters.blocks * ceil_div(channels, kBlock), threads, [&](int64_t job) {
    const int block = job % filters.blocks, first = job / filters.blocks * kBlock;
    for (int64_t in = first; in < std::min<int64_t>(first + kBlock, channels); ++in) {
      for_each_vector(filters.width(block), [&](int c, auto lanes) {
        const float* from = weight + in * outs + block * kBlock + c;
        transform<FromFilter>([&](int i, int j) { return lanes.load(from + (3 * i + j) * channels * outs); },
                              filters.writer(block, in, c));
      });
    }
  });

  prefer_huge_pages(output, int64_t(shape.images) * shape.height * shape.width * outs);
  const int64_t rounds = ceil_div(tiles, kTilesAtOnce * threads);
  const int64_t batch = ceil_div(ceil_div(tiles, rounds * threads), kPanelRows) * kPanelRows;
  std::atomic<int64_t> next{0};
  parallel_for(std::min<int64_t>(threads, ceil_div(tiles, batch)), threads, [&](int64_t) {
    const Spectrum inputs(channels, batch), sums(kBlock, batch);
    for (int64_t first; (first = next.fetch_add(batch)) < tiles;) {
      const int count = std::min(batch, tiles - first);
      for (int row = 0; row < count; ++row) transform_tile<FromInput>(shape, input, channels, first + row, inputs, row);
      for (int out = 0; out < filters.blocks; ++out) {
        for (int point = 0; point < kPoints; ++point) {
          for (int in = 0; in < inputs.blocks; ++in) {
            multiply({inputs.at(in, point), count, inputs.width(in), kBlock, 1},
                     filters.at(out, point) + int64_t(in) * kBlock * kBlock, filters.width(out), sums.at(0, point), in > 0);
          }
        }
        for (int row = 0; row < count; ++row) {
          finish_tile(shape, sums, row, first + row, filters.width(out), bias + out * kBlock, output + out * kBlock);
        }
      }
    }
  });
}

// Tiles are added in their order, whatever the number of threads.
void conv3x3_weight_gradient(const ConvShape& shape, const float* input, const float* grad_output, float* grad_weight,
                             int threads) {
  constexpr int64_t kTilesAtOnce = 128, kTilesInJob = 8;
  const int64_t tiles = count_tiles(shape), channels = shape.channels, outs = shape.out_channels;
  if (tiles == 0) return void(std::fill_n(grad_weight, outs * 9 * channels, 0.0f));
  const int64_t batch = ceil_div(tiles, ceil_div(tiles, kTilesAtOnce));
  const Spectrum inputs(channels, batch), grads(outs, batch), sums(channels, outs);
  for (int64_t first = 0; first < tiles; first += batch) {
    const int count = std::min(batch, tiles - first);
    parallel_for(ceil_div(count, kTilesInJob), threads, [&](int64_t job) {
      for (int row = job * kTilesInJob; row < std::min<int64_t>((job + 1) * kTilesInJob, count); ++row) {
        transform_tile<FromInput>(shape, input, channels, first + row, inputs, row);
        transform_tile<FromOutput>(shape, grad_output, outs, first + row, grads, row);
      }
    });
    parallel_for(kPoints, threads, [&](int64_t point) {
      for (int in = 0; in < inputs.blocks; ++in) {
        for (int out = 0; out < grads.blocks; ++out) {
          multiply({grads.at(out, point), grads.width(out), count, 1, kBlock}, inputs.at(in, point), inputs.width(in),
                   sums.at(in, point) + int64_t(out) * kBlock * kBlock, first > 0);
        }
      }
    });
  }
  parallel_for(sums.blocks, threads, [&](int64_t block) {
    for (int64_t out = 0; out < outs; ++out) {
      for_each_vector(sums.width(block), [&](int c, auto lanes) {
        float* to = grad_weight + out * 9 * channels + block * kBlock + c;
        transform<ToFilter>(sums.reader(block, out, c), [&](int i, int j, Vec v) { lanes.store(to + (3 * i + j) * channels, v); });
      });
    }
  });
}
