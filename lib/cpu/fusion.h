// The panoptic head at inference. It works on one square patch of pixels at a time, and keeps a running maximum there, so
// no array has a plane for each instance or class.
#pragma once

#include "simd.h"

constexpr int kPatch = 64;  // pixels along a side; a row of a mask fits one word
using PatchTaps = std::array<Tap, kPatch>;

// The taps of pixels [first, last), each at its place from `origin` on.
template <class TapAt>
UPSNET_INLINE PatchTaps taps_of(int origin, int first, int last, const TapAt& tap) {
  PatchTaps taps;
  for (int pixel = first; pixel < last; ++pixel) taps[pixel - origin] = tap(pixel);
  return taps;
}

UPSNET_INLINE Ints lane_numbers() {
  Ints numbers;
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// Interpolates read(row, column) on a part of a patch, and calls visit(place, vector, lanes that are in the part).
template <class Read, class Visit>
UPSNET_INLINE void resample(Window part, const PatchTaps& across, const PatchTaps& down, const Read& read, const Visit& visit) {
  if (part.is_empty()) return;
  alignas(64) float widened[2][kPatch] = {};  // the last even row and the last odd one
  int held[2] = {-1, -1};
  const auto row_of = [&](int row) {
    if (std::exchange(held[row % 2], row) != row) {
      for (int x = part.left; x < part.right; ++x) {
        widened[row % 2][x] = blend(read(row, across[x].low), read(row, across[x].high), across[x].weight);
      }
    }
    return widened[row % 2];
  };
  for (int y = part.top; y < part.bottom; ++y) {
    const float *above = row_of(down[y].low), *below = row_of(down[y].high);
    for (int x = part.left / kLanes * kLanes; x < part.right; x += kLanes) {
      const Ints column = lane_numbers() + x;
      const Vec from = load(above + x);
      visit(y * kPatch + x, from + (load(below + x) - from) * down[y].weight, (column >= part.left) & (column < part.right));
    }
  }
}

UPSNET_INLINE Window inside(Window patch, Window window) {
  const Window both = patch & window;
  return {both.left - patch.left, both.top - patch.top, both.right - patch.left, both.bottom - patch.top};
}

template <class Visit>
UPSNET_INLINE void resample_mask(const FusionTask& task, int instance, Window patch, const Visit& visit) {
  const Window both = patch & task.mask_window(instance);
  const float* mask = task.mask(instance);
  resample(inside(patch, both),
           taps_of(patch.left, both.left, both.right, [&](int x) { return task.mask_tap(instance, 0, x); }),
           taps_of(patch.top, both.top, both.bottom, [&](int y) { return task.mask_tap(instance, 1, y); }),
           [mask, grid = task.grid](int row, int column) { return mask[row * grid + column]; }, visit);
}

// Best first, the instances whose masks are neither empty nor too far covered by kept ones of their class.
std::vector<int> drop_overlaps(const FusionTask& task) {
  const int64_t words = ceil_div(task.pixels[0], kPatch);
  std::vector<uint64_t> taken(task.count ? words * task.pixels[1] : 0);
  std::vector<std::pair<int64_t, uint64_t>> mask;  // words of `taken`, and their bits
  std::vector<int64_t> used;                       // the words that this class has set
  std::vector<int> order(task.count), kept;
  std::iota(order.begin(), order.end(), 0);
  const int64_t* classes = task.instance_classes;
  std::stable_sort(order.begin(), order.end(), [classes](int a, int b) { return classes[a] < classes[b]; });
  for (const int instance : order) {
    if (!kept.empty() && classes[kept.back()] != classes[instance]) {
      for (; !used.empty(); used.pop_back()) taken[used.back()] = 0;
    }
    const Window window = task.mask_window(instance);
    int64_t area = 0, overlap = 0;
    mask.clear();
    for (int top = window.top; top < window.bottom; top += kPatch) {
      for (int left = window.left / kPatch * kPatch; left < window.right; left += kPatch) {
        uint64_t rows[kPatch] = {};
        resample_mask(task, instance, {left, top, left + kPatch, top + kPatch}, [&](int place, Vec logit, Ints lanes) {
          rows[place / kPatch] |= uint64_t(not_at_most(lanes & (logit > 0) ? logit : Vec{}, Vec{})) << place % kPatch;
        });
        for (int y = 0; y < kPatch; ++y) {
          if (!rows[y]) continue;
          mask.emplace_back((top + y) * words + left / kPatch, rows[y]);
          area += __builtin_popcountll(rows[y]);
          overlap += __builtin_popcountll(rows[y] & taken[mask.back().first]);
        }
      }
    }
    if (!task.keeps(area, overlap)) continue;
    kept.push_back(instance);
    for (const auto& [word, bits] : mask) taken[word] |= bits, used.push_back(word);
  }
  std::sort(kept.begin(), kept.end());
  return kept;
}

// The semantic logits around one patch, as dense floats.
class Cells {
 public:
  explicit Cells(const FusionTask& task) : task_(task), channels_(task.semantic.channels) {}

  void move_to(Window patch) {
    whole_ = inside(patch, patch);
    across_ = taps_of(patch.left, patch.left, patch.right, [&](int x) { return task_.semantic_tap(0, x); });
    down_ = taps_of(patch.top, patch.top, patch.bottom, [&](int y) { return task_.semantic_tap(1, y); });
    left_ = across_[0].low, columns_ = across_[whole_.right - 1].high - left_ + 1;
    top_ = down_[0].low, rows_ = down_[whole_.bottom - 1].high - top_ + 1;
    values_.resize(int64_t(rows_) * columns_ * channels_);
    const SemanticMap map = task_.semantic;
    float* to = values_.data();
    for (int row = top_; row < top_ + rows_; ++row) {
      for (int column = left_; column < left_ + columns_; ++column) {
        for (int channel = 0; channel < map.channels; ++channel) *to++ = map.at(channel, row, column);
      }
    }
  }

  template <class Visit>
  UPSNET_INLINE void resample_channel(int channel, Window part, const Visit& visit) const {
    resample(part, across_, down_, [&](int row, int column) { return cell(row - top_, column - left_)[channel]; }, visit);
  }

  // The strongest of channels [first, last) at each pixel, and its number. Over none, that is minus infinity and -1.
  void peak(int first, int last, float* logits, float* numbers) const {
    std::fill_n(logits, whole_.bottom * kPatch, -INFINITY);
    std::fill_n(numbers, whole_.bottom * kPatch, first < last ? first : -1);
    const std::vector<float> contends = contenders(first, last - first);
    for (int channel = first; channel < last; ++channel) {
      if (!contends[channel - first]) continue;
      resample_channel(channel, whole_, [&](int place, Vec logit, Ints) {
        const Vec best = load(logits + place);
        store(numbers + place, logit > best ? splat(channel) : load(numbers + place));
        store(logits + place, max(logit, best));
      });
    }
  }

 private:
  const float* cell(int row, int column) const { return &values_[(int64_t(row) * columns_ + column) * channels_]; }

  // 1 for each channel that can be the strongest somewhere. A pixel's value lies between its four cells'.
  std::vector<float> contenders(int first, int count) const {
    std::vector<float> contends(count, count == 1);
    for (int row = 0; count > 1 && row < std::max(1, rows_ - 1); ++row) {
      for (int column = 0; column < std::max(1, columns_ - 1); ++column) {
        const int below = std::min(row + 1, rows_ - 1), right = std::min(column + 1, columns_ - 1);
        const float *a = cell(row, column) + first, *b = cell(row, right) + first;
        const float *c = cell(below, column) + first, *d = cell(below, right) + first;
        Vec floors = splat(-INFINITY);
        for_each_vector(count, [&](int i, auto lanes) {
          const Vec least = min(min(lanes.load(a + i), lanes.load(b + i)), min(lanes.load(c + i), lanes.load(d + i)));
          floors = lane_numbers() + i < count ? max(least, floors) : floors;
        });
        float floor = floors[0];
        for (int lane = 1; lane < kLanes; ++lane) floor = greater(floors[lane], floor);
        for_each_vector(count, [&](int i, auto lanes) {
          const Vec most = max(max(lanes.load(a + i), lanes.load(b + i)), max(lanes.load(c + i), lanes.load(d + i)));
          lanes.store(&contends[i], most < floor ? lanes.load(&contends[i]) : splat(1));
        });
      }
    }
    return contends;
  }

  const FusionTask& task_;
  const int channels_;
  Window whole_;
  PatchTaps across_, down_;
  int left_, top_, columns_, rows_;
  std::vector<float> values_;  // [rows_, columns_, channels_]
};

// Labels patches. Numbers of channels and classes are held as floats, which are exact up to 2^24.
class Labeller {
 public:
  Labeller(const FusionTask& task, const std::vector<int>& kept) : task_(task), kept_(kept), cells_(task) {}

  // `near` lists places in `kept`, in order, among them all that reach into the patch.
  void label(Window patch, const std::vector<int>& near) {
    const int size = (patch.bottom - patch.top) * kPatch;
    cells_.move_to(patch);
    cells_.peak(0, task_.stuff, best_, winner_);
    cells_.peak(task_.stuff, task_.classes, thing_, own_class_);
    cells_.peak(task_.classes, task_.semantic.channels, unlabelled_, mask_);
    for (int i = 0; i < size; ++i) {
      own_class_[i] = best_[i] >= thing_[i] || own_class_[i] < 0 ? winner_[i] : own_class_[i];
      winner_[i] += 1;
    }
    std::fill_n(strongest_, size, has_zeros() ? -INFINITY : 0);
    std::fill_n(first_outside_, size, 0);
    for (const int place : near) enter(place, patch);
    for (int y = patch.top; y < patch.bottom; ++y) write_row(patch, y);
  }

 private:
  bool has_zeros() const { return task_.zeros_outside && !kept_.empty(); }

  void enter(int place_in_kept, Window patch) {
    const int instance = kept_[place_in_kept];
    const Window part = inside(patch, task_.window(instance));
    if (part.is_empty()) return;
    std::fill(mask_ + part.top * kPatch, mask_ + part.bottom * kPatch, 0.0f);
    resample_mask(task_, instance, patch, [&](int i, Vec logit, Ints lanes) { store(mask_ + i, lanes ? logit : Vec{}); });
    cells_.resample_channel(task_.instance_classes[instance], part, [&](int i, Vec semantic, Ints lanes) {
      const Vec logit = load(mask_ + i) + semantic, outside = load(first_outside_ + i);
      const Ints wins = lanes & (logit > load(best_ + i));
      store(best_ + i, wins ? logit : load(best_ + i));
      store(winner_ + i, wins ? splat(task_.channel_of(instance)) : load(winner_ + i));
      store(strongest_ + i, lanes ? max(semantic, load(strongest_ + i)) : load(strongest_ + i));
      store(first_outside_ + i, lanes & (outside == float(place_in_kept)) ? outside + 1 : outside);
    });
  }

  int winner_at(int i) const {
    float best = best_[i], strongest = strongest_[i];
    int winner = winner_[i];
    if (has_zeros() && size_t(first_outside_[i]) < kept_.size()) {
      if (best < 0) best = 0, winner = task_.channel_of(kept_[size_t(first_outside_[i])]);
      strongest = greater(strongest, 0);
    }
    return greater(thing_[i] - strongest, unlabelled_[i]) > best ? 0 : winner;
  }

  // Votes are counted a run at a time, since threads share the counts.
  void write_row(Window patch, int y) const {
    const int first = (y - patch.top) * kPatch, width = patch.right - patch.left;
    const int64_t offset = int64_t(y) * task_.pixels[0] + patch.left, rows_shown = task_.shown_of(1, y, y + 1);
    int32_t* winners = task_.winners + offset;
    const float* classes = own_class_ + first;
    for (int x = 0; x < width; ++x) winners[x] = winner_at(first + x);
    if (task_.own_classes) std::copy_n(classes, width, task_.own_classes + offset);
    for (int start = 0, stop = 0; start < width; start = stop) {
      while (stop < width && winners[stop] == winners[start] && classes[stop] == classes[start]) ++stop;
      const int64_t shown = rows_shown * task_.shown_of(0, patch.left + start, patch.left + stop);
      __atomic_fetch_add(task_.votes + task_.vote_of(winners[start], classes[start]), stop - start, __ATOMIC_RELAXED);
      __atomic_fetch_add(task_.areas + winners[start], shown, __ATOMIC_RELAXED);
    }
  }

  const FusionTask& task_;
  const std::vector<int>& kept_;
  Cells cells_;
  using Plane = float[kPatch * kPatch];
  Plane best_, winner_, thing_, own_class_, unlabelled_, mask_;
  Plane strongest_;      // semantic term of any instance
  Plane first_outside_;  // the first place in `kept_` whose box lies elsewhere
};

void fuse(const FusionTask& task, int threads) {
  std::fill_n(task.votes, int64_t(task.channel_of(task.count)) * (task.stuff + 1), 0);
  std::fill_n(task.areas, task.channel_of(task.count), 0);
  const std::vector<int> kept = drop_overlaps(task);
  const int side = std::clamp<double>(kPatch / std::max(task.steps[0], task.steps[1]), 1, kPatch);  // bounds the cells
  parallel_for(ceil_div(task.pixels[1], side), threads, [&](int64_t job) {
    const Window band{0, int(job * side), task.pixels[0], std::min<int>((job + 1) * side, task.pixels[1])};
    std::vector<int> near;
    for (size_t place = 0; place < kept.size(); ++place) {
      if (!(band & task.window(kept[place])).is_empty()) near.push_back(place);
    }
    const auto labeller = std::make_unique<Labeller>(task, kept);
    for (int left = 0; left < band.right; left += side) labeller->label(band & Window{left, 0, left + side, band.bottom}, near);
  });
}
