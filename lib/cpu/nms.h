// Greedy NMS: each box, best first, is compared with the kept ones a vector at a time.
#pragma once

#include "simd.h"

class KeptBoxes {
 public:
  KeptBoxes(int capacity, float threshold)
      : threshold_(threshold),
        share_(0.999f * threshold / (1 + threshold)),
        groups_(ceil_div(capacity, kLanes) * kGroup) {}

  int size() const { return size_; }

  // Keeps a finite box unless a kept one overlaps it.
  bool offer(Box box) {
    // IoU > t means intersection > t / (1 + t) * (sum of areas). A slightly low bound on that needs no division,
    // and lets through only the few pairs that deserve the exact test.
    const float bound = share_ * lesser(greater(area<float>(box), 0), 1e37f);
    const Vec x1 = splat(box.x1), y1 = splat(box.y1), x2 = splat(box.x2), y2 = splat(box.y2);
    const float* end = groups_ + ceil_div(size_, kLanes) * kGroup;
    for (const float* kept = groups_; kept != end; kept += kGroup) {
      const Vec width = min(x2, load(kept + kX2)) - max(x1, load(kept + kX1));
      const Vec height = min(y2, load(kept + kY2)) - max(y1, load(kept + kY1));
      unsigned suspects = not_at_most(fma(max(width, Vec{}), height, splat(-bound)), load(kept + kBound));
      for (; __builtin_expect(suspects, 0); suspects &= suspects - 1) {
        const float* other = kept + __builtin_ctz(suspects);
        if (overlaps(box, {other[kX1], other[kY1], other[kX2], other[kY2]}, threshold_)) return false;
      }
    }
    append(box, bound);
    return true;
  }

 private:
  // A group holds kLanes boxes, field by field.
  enum { kX1 = 0, kY1 = kLanes, kX2 = 2 * kLanes, kY2 = 3 * kLanes, kBound = 4 * kLanes, kGroup = 5 * kLanes };

  void append(Box box, float bound) {
    float* slot = groups_ + int64_t(size_ / kLanes) * kGroup + size_ % kLanes;
    if (size_++ % kLanes == 0) std::fill_n(slot, int(kGroup), 0.0f);  // empty boxes, which overlap nothing
    slot[kX1] = box.x1, slot[kY1] = box.y1, slot[kX2] = box.x2, slot[kY2] = box.y2, slot[kBound] = bound;
  }

  const float threshold_, share_;
  const Floats groups_;
  int size_ = 0;
};

void nms(const NmsTask& task, int /* threads */) {
  std::vector<Key> order;
  order.reserve(task.size);
  for (int i = 0; i < task.size; ++i) {
    if (is_finite(task.scores[i]) && is_finite(task.boxes[i])) order.push_back(key_of(task.scores[i], i));
  }
  sort_by_score(order);

  KeptBoxes kept(std::min(task.size, task.limit), task.threshold);
  for (Key key : order) {
    if (kept.size() == task.limit) break;
    if (kept.offer(task.boxes[index_of(key)])) task.keep[kept.size() - 1] = index_of(key);
  }
  std::fill(task.keep + kept.size(), task.keep + task.limit, 0);
  *task.count = kept.size();
}
