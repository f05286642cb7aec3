// The arguments of NMS and of the proposal operator, and the rule for one proposal. Pointers are to the memory of the
// device that runs the task, and arrays are dense unless strides come with them.
#pragma once

#include "boxes.h"

namespace upsnet {

constexpr int kMaxLevels = 8;
constexpr float kMaxLogGrowth = 4.135166556742356f;  // log(1000 / 16)

struct NmsTask {
  const Box* boxes;     // [size]
  const float* scores;  // [size]
  int size;
  float threshold;
  int limit;
  int64_t* keep;  // [limit], padded with zeros
  int64_t* count;
};

struct ProposalLevel {
  const float* logits;  // [images, height, width, anchors]
  const float* deltas;  // [images, 4 * anchors, height, width]
  int64_t delta_strides[4];
  int size;  // height * width * anchors
  int width;
  int stride;
};

struct ProposalTask {
  ProposalLevel level[kMaxLevels];
  int levels, images, anchors;
  const float* anchor_shapes;  // [levels, anchors, 2]: width, height
  const float* image_sizes;    // [images, 2]: height, width
  int pre_nms, post_nms;
  float threshold, min_size;
  Box* boxes;                                 // [images, post_nms], padded with zeros
  float* scores;                              // [images, post_nms], likewise
  int64_t *counts, *non_finite, *degenerate;  // [images]
};

enum class Verdict { kUsable, kNonFinite, kDegenerate };

struct Candidate {
  Box box;
  float score;
  Verdict verdict;
};

// Decodes and clips the anchor that has logit `index` of one image and level.
UPSNET_SHARED Candidate decode(const ProposalTask& task, int image, int level, int index) {
  const ProposalLevel& map = task.level[level];
  const int anchor = index % task.anchors, cell = index / task.anchors;
  const int y = cell / map.width, x = cell % map.width;
  const int64_t step = map.delta_strides[1];
  const float* delta = map.deltas + image * map.delta_strides[0] + 4 * anchor * step + y * map.delta_strides[2] +
                       x * map.delta_strides[3];
  const float dx = delta[0], dy = delta[step], dw = delta[2 * step], dh = delta[3 * step];
  const float* sides = task.anchor_shapes + 2 * (level * task.anchors + anchor);

  const float centre_x = (x + 0.5f) * map.stride + dx * sides[0];
  const float centre_y = (y + 0.5f) * map.stride + dy * sides[1];
  const float half_width = 0.5f * expf(lesser(dw, kMaxLogGrowth)) * sides[0];
  const float half_height = 0.5f * expf(lesser(dh, kMaxLogGrowth)) * sides[1];
  const Box whole{centre_x - half_width, centre_y - half_height, centre_x + half_width, centre_y + half_height};
  const float score = map.logits[int64_t(image) * map.size + index];
  if (!(is_finite(score) && is_finite(dw) && is_finite(dh) && is_finite(whole))) return {{}, 0, Verdict::kNonFinite};

  const float height = task.image_sizes[2 * image], width = task.image_sizes[2 * image + 1];
  const Box box{lesser(greater(whole.x1, 0), width), lesser(greater(whole.y1, 0), height),
                lesser(greater(whole.x2, 0), width), lesser(greater(whole.y2, 0), height)};
  const bool large = box.x2 - box.x1 > task.min_size && box.y2 - box.y1 > task.min_size;
  return {box, score, large ? Verdict::kUsable : Verdict::kDegenerate};
}

}  // namespace upsnet
