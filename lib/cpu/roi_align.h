// RoIAlign with 2x2 samples a bin. Bilinear sampling is separable, so a bin is a weighted sum over at most four rows
// and four columns.
#pragma once

#include "simd.h"

// The distinct cells that one bin reads along one axis.
struct Taps {
  int count = 0;
  int cell[4];
  float weight[4];

  void add(int to, float amount) {
    int i = 0;
    while (i < count && cell[i] != to) ++i;
    if (i == count) cell[count] = to, weight[count++] = 0;
    weight[i] += amount;
  }
};

void place_bins(Bins bins, int size, Taps* taps) {
  for (int bin = 0; bin < size; ++bin) {
    for (int sample : {0, 1}) {
      if (Tap tap; bins.locate(bin, sample, tap)) {
        taps[bin].add(tap.low, 0.5f * (1 - tap.weight));
        taps[bin].add(tap.high, 0.5f * tap.weight);
      }
    }
  }
}

// Where each box reads.
class Placement {
 public:
  explicit Placement(const RoiAlignTask& task) : size_(task.size), levels_(task.count), bins_(2 * size_ * task.count) {
    for (int roi = 0; roi < task.count; ++roi) {
      if (task.image_index[roi] < 0 || task.image_index[roi] >= task.images) {
        throw std::invalid_argument("`image_index` holds " + std::to_string(task.image_index[roi]) +
                                    ", and the batch has " + std::to_string(task.images) + " images.");
      }
      const Box box = task.boxes[roi];
      const int level = task.level_of(box);
      if (level < 0) continue;
      const FeatureMap& map = task.level[levels_[roi] = level];
      place_bins(task.bins(box.y1, box.y2, map.stride, map.height), size_, &bins_[2 * roi * size_]);
      place_bins(task.bins(box.x1, box.x2, map.stride, map.width), size_, &bins_[(2 * roi + 1) * size_]);
    }
  }

  int level(int64_t roi) const { return levels_[roi]; }
  const Taps* rows(int64_t roi) const { return &bins_[2 * roi * size_]; }
  const Taps* columns(int64_t roi) const { return rows(roi) + size_; }

 private:
  const int64_t size_;
  std::vector<int> levels_;
  std::vector<Taps> bins_;
};

// Pools one bin of one image's map into `pooled` [channels].
UPSNET_INLINE void pool_bin(const float* image, int64_t width, int channels, const Taps& rows, const Taps& columns,
                            float* pooled) {
  const float* from[16];
  float weight[16];
  int taps = 0;
  for (int i = 0; i < rows.count; ++i) {
    for (int j = 0; j < columns.count; ++j, ++taps) {
      from[taps] = image + (rows.cell[i] * width + columns.cell[j]) * channels;
      weight[taps] = rows.weight[i] * columns.weight[j];
    }
  }
  int first = 0;
  for (; first + 4 * kLanes <= channels; first += 4 * kLanes) {  // four sums at once hide the latency of one
    Vec sums[4] = {};
    for (int tap = 0; tap < taps; ++tap) {
      for (int v = 0; v < 4; ++v) sums[v] = fma(splat(weight[tap]), load(from[tap] + first + v * kLanes), sums[v]);
    }
    for (int v = 0; v < 4; ++v) store(pooled + first + v * kLanes, sums[v]);
  }
  for_each_vector(channels - first, [&](int c, auto lanes) {
    Vec total{};
    for (int tap = 0; tap < taps; ++tap) total = fma(splat(weight[tap]), lanes.load(from[tap] + first + c), total);
    lanes.store(pooled + first + c, total);
  });
}

void roi_align_forward(const RoiAlignTask& task, int threads) {
  const Placement placement(task);
  const int64_t crop_floats = int64_t(task.size) * task.size * task.channels;
  float* crops = static_cast<float*>(task.crops);
  prefer_huge_pages(crops, task.count * crop_floats);
  parallel_for(task.count, threads, [&](int64_t roi) {
    const FeatureMap& map = task.level[placement.level(roi)];
    const float* image = static_cast<float*>(map.values) + task.image_index[roi] * map.height * map.width * task.channels;
    float* pooled = crops + roi * crop_floats;
    for (int y = 0; y < task.size; ++y) {
      for (int x = 0; x < task.size; ++x, pooled += task.channels) {
        pool_bin(image, map.width, task.channels, placement.rows(roi)[y], placement.columns(roi)[x], pooled);
      }
    }
  });
}

// One row of bins of one box, as it bears on one row of a map.
struct Contribution {
  int roi, bin_row;
  float weight;
};

// Each row of each map gathers its own gradient, in the order of the boxes, so nothing races and the row stays in cache.
void roi_align_backward(const RoiAlignTask& task, int threads) {
  const Placement placement(task);
  const int channels = task.channels;
  const float* crops = static_cast<float*>(task.crops);
  for (int level = 0; level < task.levels; ++level) {
    const FeatureMap& map = task.level[level];
    float* values = static_cast<float*>(map.values);
    std::vector<std::vector<Contribution>> by_row(int64_t(task.images) * map.height);
    for (int roi = 0; roi < task.count; ++roi) {
      if (placement.level(roi) != level) continue;
      for (int y = 0; y < task.size; ++y) {
        const Taps& rows = placement.rows(roi)[y];
        for (int i = 0; i < rows.count; ++i) {
          by_row[task.image_index[roi] * map.height + rows.cell[i]].push_back({roi, y, rows.weight[i]});
        }
      }
    }
    const int64_t row_floats = int64_t(map.width) * channels;
    prefer_huge_pages(values, by_row.size() * row_floats);
    parallel_for(by_row.size(), threads, [&](int64_t index) {
      float* row = values + index * row_floats;
      std::fill_n(row, row_floats, 0.0f);
      for (const Contribution& from : by_row[index]) {
        const float* grad = crops + (int64_t(from.roi) * task.size + from.bin_row) * task.size * channels;
        for (int x = 0; x < task.size; ++x, grad += channels) {
          const Taps& columns = placement.columns(from.roi)[x];
          for (int j = 0; j < columns.count; ++j) {
            float* to = row + int64_t(columns.cell[j]) * channels;
            const Vec weight = splat(from.weight * columns.weight[j]);
            for_each_vector(channels, [&](int c, auto lanes) {
              lanes.store(to + c, fma(weight, lanes.load(grad + c), lanes.load(to + c)));
            });
          }
        }
      }
    });
  }
}
