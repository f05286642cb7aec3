// The proposal operator: each image and level is one job, and then each image merges its levels.
#pragma once

#include "nms.h"

// The keys of the scores that are NaN or above `cut`, in the order of their indices.
std::vector<Key> keys_above(const float* scores, int size, float cut) {
  std::vector<Key> keys;
  for_each_vector(size, [&](int first, auto lanes) {
    for (unsigned above = not_at_most(lanes.load(scores + first), splat(cut)); above; above &= above - 1) {
      const int index = first + __builtin_ctz(above);
      if (index < size) keys.push_back(key_of(scores[index], index));
    }
  });
  return keys;
}

// The keys of the `count` best scores, best first.
std::vector<Key> best_keys(const float* scores, int size, int count) {
  // A sample suggests a cut that somewhat more than `count` scores pass. The step is prime, to miss no anchor shape.
  constexpr int kStep = 31;
  const int64_t place = int64_t(count) * 3 / (2 * kStep) + 16;
  std::vector<Key> keys;
  if (place < size / kStep) {
    for (int i = 0; i < size / kStep; ++i) keys.push_back(key_of(scores[i * kStep], i * kStep));
    sort_by_score(keys);
    keys = keys_above(scores, size, scores[index_of(keys[place])]);
  }
  if (int(keys.size()) < count) keys = keys_above(scores, size, NAN);  // all of them
  sort_by_score(keys);
  keys.resize(std::min(size, count));
  return keys;
}

struct LevelProposals {
  std::vector<Candidate> kept;
  int non_finite = 0, degenerate = 0;
};

LevelProposals level_proposals(const ProposalTask& task, int image, int level) {
  const ProposalLevel& map = task.level[level];
  std::vector<Candidate> candidates;
  for (Key key : best_keys(map.logits + int64_t(image) * map.size, map.size, task.pre_nms)) {
    candidates.push_back(decode(task, image, level, index_of(key)));  // apart from NMS, so that cache misses overlap
  }
  LevelProposals result;
  KeptBoxes kept(candidates.size(), task.threshold);
  for (const Candidate& candidate : candidates) {
    result.non_finite += candidate.verdict == Verdict::kNonFinite;
    result.degenerate += candidate.verdict == Verdict::kDegenerate;
    if (candidate.verdict == Verdict::kUsable && kept.size() < task.post_nms && kept.offer(candidate.box)) {
      result.kept.push_back(candidate);
    }
  }
  return result;
}

void merge_levels(const ProposalTask& task, int image, const LevelProposals* levels) {
  std::vector<const Candidate*> all;
  std::vector<Key> order;
  task.non_finite[image] = task.degenerate[image] = 0;
  for (int level = 0; level < task.levels; ++level) {
    task.non_finite[image] += levels[level].non_finite;
    task.degenerate[image] += levels[level].degenerate;
    for (const Candidate& candidate : levels[level].kept) {
      order.push_back(key_of(candidate.score, all.size()));
      all.push_back(&candidate);
    }
  }
  sort_by_score(order);
  task.counts[image] = std::min<int64_t>(order.size(), task.post_nms);
  for (int i = 0; i < task.post_nms; ++i) {
    const Candidate best = i < task.counts[image] ? *all[index_of(order[i])] : Candidate{};
    task.boxes[int64_t(image) * task.post_nms + i] = best.box;
    task.scores[int64_t(image) * task.post_nms + i] = best.score;
  }
}

void proposals(const ProposalTask& task, int threads) {
  std::vector<LevelProposals> found(int64_t(task.images) * task.levels);
  parallel_for(found.size(), threads,
               [&](int64_t job) { found[job] = level_proposals(task, job / task.levels, job % task.levels); });
  parallel_for(task.images, threads,
               [&](int64_t image) { merge_levels(task, image, found.data() + image * task.levels); });
}
