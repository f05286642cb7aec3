// Cross-entropy of logits upsampled four times, with its gradient. One kernel finds each pixel's normaliser, and a second
// has each logit gather from the 8x8 pixels that it reaches. Nothing is added atomically, so the result repeats exactly.
//
// A span is the four pixels between two neighbouring cells: span i starts at pixel 4i - 2, and blends cells i - 1 and i,
// clamped to the map.
#include "numbers.cuh"

namespace upsnet::cuda {
namespace {

constexpr int kScale = 4;

struct alignas(8) Pixel {
  float normaliser;  // the logarithm of the softmax's denominator
  int label;         // -1 is not counted
};

__device__ constexpr float blend_weight(int phase) { return (phase + 0.5f) / kScale; }
__device__ int clamped(int cell, int cells) { return cell < 0 ? 0 : smaller(cell, cells - 1); }

template <class Number>
__device__ const Number* cell_at(const CrossEntropyTask& task, int row, int column) {
  const int64_t cell = int64_t(clamped(row, task.height)) * task.width + clamped(column, task.width);
  return static_cast<const Number*>(task.logits) + cell * task.classes;
}

// A thread has one span of one row of labels, and writes its loss.
template <class Number>
__global__ void __launch_bounds__(kThreads) normalise_pixels(const __grid_constant__ CrossEntropyTask task, Pixel* pixels) {
  const int thread = blockIdx.x * kThreads + threadIdx.x, y = thread / (task.width + 1), span = thread % (task.width + 1);
  if (y >= task.label_height) return;
  const int below = (y + 2) / kScale;
  const float down = blend_weight((y + 2) % kScale);
  const Number *top_left = cell_at<Number>(task, below - 1, span - 1), *top_right = cell_at<Number>(task, below - 1, span);
  const Number *bottom_left = cell_at<Number>(task, below, span - 1), *bottom_right = cell_at<Number>(task, below, span);
  const auto logit = [&](int c, int phase) {
    return blend(blend(widened(top_left[c]), widened(bottom_left[c]), down),
                 blend(widened(top_right[c]), widened(bottom_right[c]), down), blend_weight(phase));
  };

  float largest[kScale] = {-INFINITY, -INFINITY, -INFINITY, -INFINITY}, total[kScale] = {}, loss = 0;
  for (int c = 0; c < task.classes; ++c) {
#pragma unroll
    for (int i = 0; i < kScale; ++i) largest[i] = greater(logit(c, i), largest[i]);
  }
  for (int c = 0; c < task.classes; ++c) {
#pragma unroll
    for (int i = 0; i < kScale; ++i) total[i] += expf(logit(c, i) - largest[i]);
  }
#pragma unroll
  for (int i = 0; i < kScale; ++i) {
    const int x = kScale * span - 2 + i;
    if (x < 0 || x >= task.label_width) continue;
    const int64_t place = int64_t(y) * task.label_width + x, label = task.labels[place];
    const bool counted = label >= 0 && label < task.classes;
    pixels[place] = {largest[i] + logf(total[i]), counted ? int(label) : -1};
    if (label != -1) loss += counted ? largest[i] - logit(label, i) + logf(total[i]) : NAN;  // a device cannot raise
  }
  task.losses[thread] = loss;
}

// A thread has one logit.
template <class Number>
__global__ void __launch_bounds__(kThreads) gather_gradient(const __grid_constant__ CrossEntropyTask task, const Pixel* pixels) {
  const int thread = blockIdx.x * kThreads + threadIdx.x, c = thread % task.classes;
  const int row = thread / task.classes / task.width, column = thread / task.classes % task.width;
  if (row >= task.height) return;
  // The cell's weight in the pixel `step` of its two spans. At the border it is both ends of a span.
  const auto share = [](int step, int cell, int cells) {
    const float weight = blend_weight(step % kScale);
    return step < kScale ? (cell == 0 ? 1 : weight) : (cell == cells - 1 ? 1 : 1 - weight);
  };
  float gradient = 0;
  for (int half = 0; half < 2; ++half) {
    float above[3], below[3];
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      above[i] = widened(cell_at<Number>(task, row - 1 + half, column - 1 + i)[c]);
      below[i] = widened(cell_at<Number>(task, row + half, column - 1 + i)[c]);
    }
#pragma unroll 1
    for (int dy = half * kScale; dy < (half + 1) * kScale; ++dy) {
      const int y = kScale * row - 2 + dy;
      if (y < 0 || y >= task.label_height) continue;
      const float down = blend_weight(dy % kScale);
      const float line[3] = {blend(above[0], below[0], down), blend(above[1], below[1], down), blend(above[2], below[2], down)};
      float in_row = 0;
#pragma unroll
      for (int dx = 0; dx < 2 * kScale; ++dx) {
        const int x = kScale * column - 2 + dx;
        if (x < 0 || x >= task.label_width) continue;
        const Pixel pixel = pixels[int64_t(y) * task.label_width + x];
        if (pixel.label < 0) continue;
        const float logit = blend(line[dx / kScale], line[dx / kScale + 1], blend_weight(dx % kScale));
        in_row += share(dx, column, task.width) * (expf(logit - pixel.normaliser) - (pixel.label == c));
      }
      gradient += share(dy, row, task.height) * in_row;
    }
  }
  task.gradient[thread] = gradient;
}

}  // namespace

void cross_entropy(const CrossEntropyTask& task, const Queue& queue) {
  select_device(queue);
  Pixel* pixels = queue.workspace<Pixel>(size_t(task.label_height) * task.label_width);
  with_number(task.precision, [&](auto number) {
    if (task.label_height > 0) {
      launch(queue, "normalising pixels", normalise_pixels<decltype(number)>,
             dim3(blocks_of(task.label_height * (task.width + 1), kThreads)), kThreads, task, pixels);
    }
    launch(queue, "gathering the logits' gradient", gather_gradient<decltype(number)>,
           dim3(blocks_of(task.height * task.width * task.classes, kThreads)), kThreads, task, pixels);
  });
}

}  // namespace upsnet::cuda
