// NMS on one list of boxes, and what the build knows of itself.
#include "stages.cuh"

namespace upsnet::cuda {
namespace {

__global__ void __launch_bounds__(kTile) gather_boxes(NmsTask task, Ranking ranking, Candidates candidates) {
  const int place = blockIdx.x * kTile + threadIdx.x;
  Box box{};
  bool usable = false;
  if (place < task.size) {
    const uint32_t index = index_of(ranking.keys[place]);
    box = task.boxes[index];
    usable = is_finite(box) && is_finite(task.scores[index]);
  }
  candidates.put(box, usable);
}

__global__ void __launch_bounds__(kThreads) write_indices(NmsTask task, Ranking ranking, Survivors survivors) {
  const int slot = blockIdx.x * kThreads + threadIdx.x, count = survivors.counts[0];
  if (slot < task.limit) task.keep[slot] = slot < count ? index_of(ranking.keys[survivors.places[slot]]) : 0;
  if (slot == 0) *task.count = count;
}

}  // namespace

void nms(const NmsTask& task, const Queue& queue) {
  select_device(queue);
  if (task.size == 0 || task.limit == 0) {
    clear(queue, task.keep, task.limit);
    clear(queue, task.count, 1);
    return;
  }
  const Ranking ranking = rank_best({{task.scores}, {task.size}, 1, 1}, task.size, queue);
  const Candidates candidates(1, task.size, queue);
  launch(queue, "gathering boxes", gather_boxes, dim3(candidates.tiles), kTile, task, ranking, candidates);
  const Survivors survivors = suppress(candidates, task.threshold, task.limit, queue);
  launch(queue, "writing indices", write_indices, dim3(blocks_of(task.limit, kThreads)), kThreads, task, ranking, survivors);
}

std::vector<int> architectures() { return {__CUDA_ARCH_LIST__}; }

int toolkit_version() { return CUDART_VERSION; }

}  // namespace upsnet::cuda
