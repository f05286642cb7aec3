// Top-k of many lists at once. Blocks sort runs of keys in shared memory, and then pairs of runs are merged until one is
// left, dropping whatever falls past the k-th place. Keys are distinct, so the result does not depend on timing.
#include <algorithm>
#include <utility>

#include "stages.cuh"

namespace upsnet::cuda {
namespace {

constexpr int kRun = 1024;
constexpr Key kPadding = ~Key(0);

// A bitonic sort. The grid is (runs of the longest list, lists).
__global__ void __launch_bounds__(kRun / 2) sort_runs(const __grid_constant__ Scores scores, Key* sorted, int pitch) {
  __shared__ Key keys[kRun];
  const int level = blockIdx.y % scores.levels, size = scores.sizes[level], first = blockIdx.x * kRun;
  if (first >= size) return;
  const float* values = scores.values[level] + size_t(blockIdx.y / scores.levels) * size;
  for (int i = threadIdx.x; i < kRun; i += kRun / 2) {
    keys[i] = first + i < size ? key_of(values[first + i], first + i) : kPadding;
  }
  __syncthreads();
  for (int span = 2; span <= kRun; span *= 2) {
    for (int gap = span / 2; gap > 0; gap /= 2) {
      const int low = 2 * threadIdx.x - (threadIdx.x & (gap - 1));
      const Key a = keys[low], b = keys[low + gap];
      if ((a > b) == ((low & span) == 0)) keys[low] = b, keys[low + gap] = a;
      __syncthreads();
    }
  }
  for (int i = threadIdx.x; i < smaller(kRun, size - first); i += kRun / 2) {
    sorted[size_t(blockIdx.y) * pitch + first + i] = keys[i];
  }
}

// A run starts every `span` keys and is sorted for its first `live`. Each thread finds one key's place in the merged
// pair by a binary search of the other run. The grid covers (runs of the longest list * live, lists).
__global__ void __launch_bounds__(kThreads)
    merge_runs(const __grid_constant__ Scores scores, const Key* from, Key* to, int pitch, int span, int live, int count) {
  const int thread = blockIdx.x * kThreads + threadIdx.x, run = thread / live, place = thread % live;
  const int size = scores.sizes[blockIdx.y % scores.levels];
  const int64_t own = int64_t(run) * span + place, other = int64_t(run ^ 1) * span;
  if (own >= size) return;
  from += size_t(blockIdx.y) * pitch;
  const Key key = from[own];
  const int rivals = other < size ? smaller(live, size - other) : 0;
  const int merged = place + count_below(rivals, key, [&](int i) { return from[other + i]; });
  if (merged < count) to[size_t(blockIdx.y) * pitch + int64_t(run & ~1) * span + merged] = key;
}

}  // namespace

Ranking rank_best(const Scores& scores, int count, const Queue& queue) {
  const int lists = scores.images * scores.levels;
  const int pitch = *std::max_element(scores.sizes, scores.sizes + scores.levels);
  Key* keys = queue.workspace<Key>(size_t(lists) * pitch);
  Key* spare = queue.workspace<Key>(size_t(lists) * pitch);
  launch(queue, "sorting scores", sort_runs, dim3(blocks_of(pitch, kRun), lists), kRun / 2, scores, keys, pitch);
  for (int span = kRun; span < pitch; span *= 2) {
    const int live = smaller(span, count);
    const dim3 grid(blocks_of(blocks_of(pitch, span) * live, kThreads), lists);
    launch(queue, "merging scores", merge_runs, grid, kThreads, scores, keys, spare, pitch, span, live, count);
    std::swap(keys, spare);
  }
  return {keys, pitch};
}

}  // namespace upsnet::cuda
