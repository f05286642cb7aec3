// Cross-entropy of logits upsampled four times, with its gradient.
//
// A patch is the 4x4 output pixels between four neighbouring logits: patch (i, j) starts at pixel (4i - 2, 4j - 2) and
// blends rows i - 1 and i and columns j - 1 and j, clamped to the map. A vector's lanes are neighbouring patches, so
// a few classes fill it as well as many.
#pragma once

#include "simd.h"

constexpr int kScale = 4;
constexpr float blend_weight(int phase) { return (phase + 0.5f) / kScale; }

// A run of kLanes patches of one row.
class Patches {
 public:
  Patches(const CrossEntropyTask& task, int row)
      : task_(task), row_(row), sources_{std::max(row - 1, 0), std::min(row, task.height - 1)},
        memory_(int64_t(task.classes) * kFloats) {}

  // Adds the gradient of the patches from `first` on to the task's, and returns their loss.
  double process(int first) {
    for_each_source(first, [&](int64_t source, float* own) {
      for (int c = 0; c < task_.classes; ++c) own[int64_t(c) * kFloats] = task_.logits[source + c];
    });
    for_each_class([&](int, float* own) { std::fill_n(own + kGrads, 4 * kLanes, 0.0f); });
    double loss = 0;
    for (int down = 0; down < kScale; ++down) {
      for (int right = 0; right < kScale; ++right) {
        loss += pixels(labels_at(kScale * row_ - 2 + down, kScale * int64_t(first) - 2 + right), down, right);
      }
    }
    for_each_source(first, [&](int64_t source, const float* own) {
      for (int c = 0; c < task_.classes; ++c) task_.gradient[source + c] += own[int64_t(c) * kFloats + kGrads];
    });
    return loss;
  }

 private:
  // Each class has a vector for each of the four corners, for each corner's gradient, and for the pixels in hand.
  enum { kGrads = 4 * kLanes, kPixels = 8 * kLanes, kFloats = 9 * kLanes };

  template <class Visit>
  UPSNET_INLINE void for_each_class(const Visit& visit) {
    float* own = memory_;
    for (int c = 0, classes = task_.classes; c < classes; ++c, own += kFloats) visit(c, own);
  }

  // Visits each corner of each patch, with its place in the logits and in the first class's memory.
  template <class Visit>
  UPSNET_INLINE void for_each_source(int first, const Visit& visit) {
    for (int corner = 0; corner < 4; ++corner) {
      for (int lane = 0; lane < kLanes; ++lane) {
        const int column = std::clamp(first + lane - 1 + corner % 2, 0, task_.width - 1);
        visit((sources_[corner / 2] * task_.width + column) * task_.classes, memory_ + corner * kLanes + lane);
      }
    }
  }

  Ints labels_at(int64_t y, int64_t x) const {
    Ints labels = Ints{} - 1;
    if (y < 0 || y >= task_.label_height) return labels;
    for (int lane = 0; lane < kLanes; ++lane, x += kScale) {
      if (x < 0 || x >= task_.label_width) continue;
      const int64_t label = task_.labels[y * task_.label_width + x];
      if (label < -1 || label >= task_.classes) {
        throw std::invalid_argument("`labels` holds " + std::to_string(label) + ", and the logits have " +
                                    std::to_string(task_.classes) + " classes. Only -1 is ignored.");
      }
      labels[lane] = label;
    }
    return labels;
  }

  // One pixel of each patch.
  float pixels(Ints labels, int down, int right) {
    const Ints counted = labels >= 0;
    if (!not_at_most(counted ? splat(1) : Vec{}, Vec{})) return 0;
    const float y = blend_weight(down), x = blend_weight(right);
    const Vec weights[4] = {splat((1 - y) * (1 - x)), splat((1 - y) * x), splat(y * (1 - x)), splat(y * x)};

    Vec largest = splat(-INFINITY), truth{}, total{};
    for_each_class([&](int c, float* own) {
      Vec logit = weights[0] * load(own);
      for (int i = 1; i < 4; ++i) logit = fma(weights[i], load(own + i * kLanes), logit);
      store(own + kPixels, logit);
      largest = max(largest, logit);
      truth = labels == c ? logit : truth;
    });
    for_each_class([&](int, float* own) {
      const Vec odds = exp_of_negative(load(own + kPixels) - largest);
      store(own + kPixels, odds);
      total += odds;
    });
    const Vec share = counted ? 1 / total : Vec{};
    for_each_class([&](int c, float* own) {
      const Vec probability = load(own + kPixels) * share, grad = labels == c ? probability - 1 : probability;
      for (int i = 0; i < 4; ++i) {
        store(own + kGrads + i * kLanes, fma(weights[i], grad, load(own + kGrads + i * kLanes)));
      }
    });

    total = counted ? total : splat(1);
    double product = 1;  // one logarithm serves all lanes; each total is between 1 and the number of classes
    for (int lane = 0; lane < kLanes; ++lane) product *= total[lane];
    return sum(counted ? largest - truth : Vec{}) + std::log(product);
  }

  const CrossEntropyTask& task_;
  const int64_t row_, sources_[2];
  const Floats memory_;
};

double cross_entropy(const CrossEntropyTask& task, int threads) {
  const int64_t size = int64_t(task.height) * task.width * task.classes;
  prefer_huge_pages(task.gradient, size);
  std::fill_n(task.gradient, size, 0.0f);
  std::vector<double> losses(task.height + 1);
  for (int parity = 0; parity < 2; ++parity) {  // neighbouring rows of patches share a row of the gradient
    parallel_for((task.height + 2 - parity) / 2, threads, [&](int64_t job) {
      const int row = 2 * job + parity;
      Patches patches(task, row);
      for (int first = 0; first <= task.width; first += kLanes) losses[row] += patches.process(first);
    });
  }
  return std::accumulate(losses.begin(), losses.end(), 0.0);
}
