// The two stages that NMS and the proposal operator share. Both work on many lists at once: list `image * levels + level`
// of a batch's pyramid, or the one list of plain NMS.
#pragma once

#include "launch.cuh"

namespace upsnet::cuda {

struct Scores {
  const float* values[kMaxLevels];  // each [images, sizes[level]]
  int sizes[kMaxLevels];
  int levels, images;
};

// List i has its keys, best first, from keys + i * pitch on.
struct Ranking {
  const Key* keys;
  int pitch;
};

// Ranks the best `count` scores of each list, or all of a shorter one. Some list must have a score.
Ranking rank_best(const Scores& scores, int count, const Queue& queue);

constexpr int kTile = 64;  // boxes: a word has one bit for each
using Word = unsigned long long;

// Lists of `tiles * kTile` boxes, best first.
struct Candidates {
  Box* boxes;
  Word* removed;  // [lists, tiles]: boxes that cannot be kept, such as a list's padding
  int lists, tiles;

  Candidates(int lists, int longest, const Queue& queue) : lists(lists), tiles(blocks_of(longest, kTile)) {
    boxes = queue.workspace<Box>(size_t(lists) * tiles * kTile);
    removed = queue.workspace<Word>(size_t(lists) * tiles);
  }

  // Every thread of a grid of (tiles, lists) blocks of kTile threads must call this once, for its own place.
  __device__ void put(Box box, bool usable) const {
    const size_t tile = size_t(blockIdx.y) * tiles + blockIdx.x;
    boxes[tile * kTile + threadIdx.x] = usable ? box : Box{};
    const unsigned unusable = __ballot_sync(kAllLanes, !usable);
    if (threadIdx.x % kWarp == 0) reinterpret_cast<unsigned*>(removed + tile)[threadIdx.x / kWarp] = unusable;
  }
};

struct Survivors {
  int* places;  // [lists, limit]: ascending places in the list of candidates
  int* counts;  // [lists]
  int limit;
};

// Greedy NMS on each list, up to `limit` boxes.
Survivors suppress(const Candidates& candidates, float threshold, int limit, const Queue& queue);

// How many of the `count` ascending values at(0), at(1)... are below `bound`.
template <class At>
__device__ int count_below(int count, Key bound, const At& at) {
  int low = 0;
  while (low < count) {
    const int middle = low + (count - low) / 2;
    if (at(middle) < bound) {
      low = middle + 1;
    } else {
      count = middle;
    }
  }
  return low;
}

}  // namespace upsnet::cuda
