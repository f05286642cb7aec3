// The proposal operator: one sequence of launches for all images and levels.
#include <algorithm>

#include "stages.cuh"

namespace upsnet::cuda {
namespace {

// Adds the number of a warp's lanes on which `condition` holds.
__device__ void tally(int64_t* counter, bool condition) {
  const int count = __popc(__ballot_sync(kAllLanes, condition));
  if (count && threadIdx.x % kWarp == 0) atomicAdd(reinterpret_cast<unsigned long long*>(counter), count);
}

__global__ void __launch_bounds__(kTile)
    decode_boxes(const __grid_constant__ ProposalTask task, Ranking ranking, Candidates candidates) {
  const int list = blockIdx.y, image = list / task.levels, level = list % task.levels;
  const int place = blockIdx.x * kTile + threadIdx.x;
  const bool real = place < smaller(task.pre_nms, task.level[level].size);
  Candidate candidate{};
  if (real) candidate = decode(task, image, level, index_of(ranking.keys[size_t(list) * ranking.pitch + place]));
  tally(task.non_finite + image, real && candidate.verdict == Verdict::kNonFinite);
  tally(task.degenerate + image, real && candidate.verdict == Verdict::kDegenerate);
  candidates.put(candidate.box, real && candidate.verdict == Verdict::kUsable);
}

// Each thread finds the place of one survivor among all of its image's, by a binary search of each other level.
__global__ void __launch_bounds__(kThreads)
    merge_levels(const __grid_constant__ ProposalTask task, Ranking ranking, Candidates candidates, Survivors survivors) {
  const int list = blockIdx.y, image = list / task.levels, level = list % task.levels;
  const int slot = blockIdx.x * kThreads + threadIdx.x;
  const auto place_of = [&](int list, int slot) { return survivors.places[size_t(list) * survivors.limit + slot]; };
  const auto key_at = [&](int list, int slot) { return ranking.keys[size_t(list) * ranking.pitch + place_of(list, slot)]; };
  const int first = image * task.levels, end = first + task.levels;

  if (level == 0 && slot == 0) {
    int64_t total = 0;
    for (int other = first; other < end; ++other) total += survivors.counts[other];
    task.counts[image] = total < task.post_nms ? total : task.post_nms;
  }
  if (slot >= survivors.counts[list]) return;
  const Key key = key_at(list, slot);
  int64_t merged = slot;
  for (int other = first; other < end; ++other) {
    if (other == list) continue;
    const Key bound = (key >> 32) + (other < list);  // a lower level wins a tie
    merged += count_below(survivors.counts[other], bound, [&](int i) { return key_at(other, i) >> 32; });
  }
  if (merged >= task.post_nms) return;
  const ProposalLevel& map = task.level[level];
  merged += int64_t(image) * task.post_nms;
  task.boxes[merged] = candidates.boxes[size_t(list) * candidates.tiles * kTile + place_of(list, slot)];
  task.scores[merged] = map.logits[int64_t(image) * map.size + index_of(key)];
}

}  // namespace

void proposals(const ProposalTask& task, const Queue& queue) {
  select_device(queue);
  clear(queue, task.boxes, size_t(task.images) * task.post_nms);
  clear(queue, task.scores, size_t(task.images) * task.post_nms);
  for (int64_t* counter : {task.counts, task.non_finite, task.degenerate}) clear(queue, counter, task.images);

  Scores scores{{}, {}, task.levels, task.images};
  int longest = 0;
  for (int level = 0; level < task.levels; ++level) {
    scores.values[level] = task.level[level].logits;
    scores.sizes[level] = task.level[level].size;
    longest = std::max(longest, smaller(task.pre_nms, task.level[level].size));
  }
  if (task.images == 0 || longest == 0) return;

  const int lists = task.images * task.levels, limit = smaller(longest, task.post_nms);
  const Ranking ranking = rank_best(scores, longest, queue);
  const Candidates candidates(lists, longest, queue);
  launch(queue, "decoding boxes", decode_boxes, dim3(candidates.tiles, lists), kTile, task, ranking, candidates);
  if (limit == 0) return;
  const Survivors survivors = suppress(candidates, task.threshold, limit, queue);
  const dim3 grid(blocks_of(limit, kThreads), lists);
  launch(queue, "merging levels", merge_levels, grid, kThreads, task, ranking, candidates, survivors);
}

}  // namespace upsnet::cuda
