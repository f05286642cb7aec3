// RoIAlign with 2x2 samples a bin. One launch serves all levels, as each thread works out the level of its own box.
// The grid is (boxes, blocks that cover one crop).
#include "numbers.cuh"

namespace upsnet::cuda {
namespace {

// Calls visit(map, pixel, weight) for each of the up to 16 reads of one bin of the block's box.
template <class Visit>
__device__ void for_each_read(const RoiAlignTask& task, int bin, const Visit& visit) {
  const Box box = task.boxes[blockIdx.x];
  const int64_t image = task.image_index[blockIdx.x];
  const int level = task.level_of(box);
  if (level < 0 || image < 0 || image >= task.images) return;
  const FeatureMap map = task.level[level];
  const Bins rows = task.bins(box.y1, box.y2, map.stride, map.height);
  const Bins columns = task.bins(box.x1, box.x2, map.stride, map.width);
#pragma unroll
  for (int sample = 0; sample < 4; ++sample) {
    Tap y, x;
    if (!rows.locate(bin / task.size, sample / 2, y) || !columns.locate(bin % task.size, sample % 2, x)) continue;
    const int64_t above = (image * map.height + y.low) * map.width, below = (image * map.height + y.high) * map.width;
    visit(map.values, above + x.low, 0.25f * (1 - y.weight) * (1 - x.weight));
    visit(map.values, above + x.high, 0.25f * (1 - y.weight) * x.weight);
    visit(map.values, below + x.low, 0.25f * y.weight * (1 - x.weight));
    visit(map.values, below + x.high, 0.25f * y.weight * x.weight);
  }
}

template <class Pack>
__global__ void __launch_bounds__(kThreads) pool_bins(const __grid_constant__ RoiAlignTask task) {
  const int packs = task.channels / Pack::kSize, in_crop = task.size * task.size * packs;
  const int thread = blockIdx.y * kThreads + threadIdx.x;
  if (thread >= in_crop) return;
  float sums[Pack::kSize] = {};
  for_each_read(task, thread / packs, [&](const void* map, int64_t pixel, float weight) {
    const Pack pack = static_cast<const Pack*>(map)[pixel * packs + thread % packs];
#pragma unroll
    for (int c = 0; c < Pack::kSize; ++c) sums[c] = fmaf(weight, widened(pack.values[c]), sums[c]);
  });
  Pack pooled;
#pragma unroll
  for (int c = 0; c < Pack::kSize; ++c) put(pooled.values[c], sums[c]);
  static_cast<Pack*>(task.crops)[int64_t(blockIdx.x) * in_crop + thread] = pooled;
}

// A thread has one channel rather than a pack, so that a warp's atomic adds coalesce.
template <class Number>
__global__ void __launch_bounds__(kThreads) spread_bins(const __grid_constant__ RoiAlignTask task) {
  const int in_crop = task.size * task.size * task.channels, thread = blockIdx.y * kThreads + threadIdx.x;
  if (thread >= in_crop) return;
  const float grad = widened(static_cast<const Number*>(task.crops)[int64_t(blockIdx.x) * in_crop + thread]);
  if (grad == 0) return;  // as in every unused slot
  for_each_read(task, thread / task.channels, [&](void* map, int64_t pixel, float weight) {
    atomicAdd(static_cast<float*>(map) + pixel * task.channels + thread % task.channels, weight * grad);
  });
}

}  // namespace

void roi_align_forward(const RoiAlignTask& task, Precision precision, const Queue& queue) {
  select_device(queue);
  if (task.count == 0 || task.channels == 0) return;
  const FeatureMap* maps = task.level;  // those not in use are null
  static_assert(kMaxRoiLevels == 4);
  with_pack(precision, task.channels, {task.crops, maps[0].values, maps[1].values, maps[2].values, maps[3].values}, [&](auto pack) {
    const dim3 grid(task.count, blocks_of(task.size * task.size * (task.channels / pack.kSize), kThreads));
    launch(queue, "pooling boxes", pool_bins<decltype(pack)>, grid, kThreads, task);
  });
}

void roi_align_backward(const RoiAlignTask& task, Precision precision, const Queue& queue) {
  select_device(queue);
  if (task.count == 0 || task.channels == 0) return;
  with_number(precision, [&](auto number) {
    const dim3 grid(task.count, blocks_of(task.size * task.size * task.channels, kThreads));
    launch(queue, "spreading boxes' gradients", spread_bins<decltype(number)>, grid, kThreads, task);
  });
}

}  // namespace upsnet::cuda
