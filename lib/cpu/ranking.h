// Ordering by score.
#pragma once

#include <utility>
#include <vector>

#include "../common/boxes.h"

namespace upsnet::cpu {

// A stable radix sort on the score half of the keys, so equal scores stay in the order given.
inline void sort_by_score(std::vector<Key>& keys) {
  std::vector<Key> sorted(keys.size());
  uint32_t starts[4][256] = {};
  for (Key key : keys) {
    for (int digit = 0; digit < 4; ++digit) ++starts[digit][key >> (32 + 8 * digit) & 255];
  }
  for (int digit = 0; digit < 4; ++digit) {
    uint32_t total = 0;
    for (uint32_t& start : starts[digit]) total += std::exchange(start, total);
    for (Key key : keys) sorted[starts[digit][key >> (32 + 8 * digit) & 255]++] = key;
    keys.swap(sorted);
  }
}

}  // namespace upsnet::cpu
