// The panoptic head at inference, in two launches for any number of instances: one drops those that overlap better ones,
// and one labels the pixels. No mask is stored at full size; its logits are interpolated wherever they are needed.
// Both kernels ask for room for only two blocks, as the compiler would otherwise spill registers to fit more.
#include "launch.cuh"

namespace upsnet::cuda {
namespace {

using Count = unsigned long long;
enum Fate : int { kUndecided = 0, kKept, kDropped };
constexpr int kRows = kThreads / kWarp;  // of pixels in a block; a warp has one row
constexpr int kRowsInThread = 8;         // while masks are compared

// The whole block calls visit(i), in order, for each i below `count` that one of its threads has found to be wanted.
template <class IsWanted, class Visit>
__device__ void for_each_wanted(int count, const IsWanted& is_wanted, const Visit& visit) {
  __shared__ unsigned wanted[kRows];
  for (int first = 0; first < count; first += kThreads) {
    const int own = first + threadIdx.x;
    const unsigned votes = __ballot_sync(kAllLanes, own < count && is_wanted(own));
    if (threadIdx.x % kWarp == 0) wanted[threadIdx.x / kWarp] = votes;
    __syncthreads();
#pragma unroll 1
    for (int warp = 0; warp < kRows; ++warp) {
      for (unsigned bits = wanted[warp]; bits; bits &= bits - 1) visit(first + warp * kWarp + __ffs(bits) - 1);
    }
    __syncthreads();
  }
}

template <class Read>
__device__ float interpolate(Tap x, Tap y, const Read& read) {
  return blend(blend(read(y.low, x.low), read(y.low, x.high), x.weight),
               blend(read(y.high, x.low), read(y.high, x.high), x.weight), y.weight);
}

__device__ float mask_term(const FusionTask& task, int instance, Window window, int x, int y) {
  if (!window.holds(x, y)) return 0;
  const float* mask = task.mask(instance);
  return interpolate(task.mask_tap(instance, 0, x), task.mask_tap(instance, 1, y),
                     [&](int row, int column) { return mask[row * task.grid + column]; });
}

// Bit i tells whether pixel (x, y + i * kRows) is in the mask.
__device__ unsigned mask_bits(const FusionTask& task, int instance, int x, int y) {
  const Window window = task.mask_window(instance);
  unsigned bits = 0;
#pragma unroll 2
  for (int i = 0; i < kRowsInThread; ++i) bits |= unsigned(mask_term(task, instance, window, x, y + i * kRows) > 0) << i;
  return bits;
}

// A block decides one instance, and waits for the fate of each better one of its class that it touches. Blocks draw their
// instances in the order in which they start, so whatever one waits for is already running. The fate is all that it
// reads of another block's work, so no fence is needed.
__global__ void __launch_bounds__(kThreads, 2) drop_overlaps(const __grid_constant__ FusionTask task, int* drawn, volatile int* fates) {
  __shared__ int ticket;
  __shared__ Count area, overlap;
  if (threadIdx.x == 0) ticket = atomicAdd(drawn, 1), area = 0, overlap = 0;
  __syncthreads();
  const int instance = ticket;
  const Window window = task.mask_window(instance);
  Count own_area = 0, own_overlap = 0;
  for (int top = window.top; top < window.bottom; top += kRows * kRowsInThread) {
    for (int left = window.left; left < window.right; left += kWarp) {
      const Window piece = window & Window{left, top, left + kWarp, top + kRows * kRowsInThread};
      const int x = left + threadIdx.x % kWarp, y = top + threadIdx.x / kWarp;
      const unsigned own = mask_bits(task, instance, x, y);
      unsigned taken = 0;
      const auto is_rival = [&](int other) {
        if (task.instance_classes[other] != task.instance_classes[instance]) return false;
        if ((piece & task.mask_window(other)).is_empty()) return false;
        while (fates[other] == kUndecided) __nanosleep(200);
        return fates[other] == kKept;
      };
      for_each_wanted(instance, is_rival, [&](int other) {
        if (own & ~taken) taken |= mask_bits(task, other, x, y);
      });
      own_area += __popc(own), own_overlap += __popc(own & taken);
    }
  }
  if (own_area) atomicAdd(&area, own_area);
  if (own_overlap) atomicAdd(&overlap, own_overlap);
  __syncthreads();
  if (threadIdx.x == 0) fates[instance] = task.keeps(area, overlap) ? kKept : kDropped;
}

struct Peak {
  float logit;
  int channel;
};

// Lanes hold neighbouring pixels of a row, and the first of each run that votes alike counts for all of it.
__device__ void count_votes(const FusionTask& task, int x, int y, bool on_map, int winner, int own_class) {
  const int lane = threadIdx.x % kWarp;
  const Count vote = on_map ? task.vote_of(winner, own_class) : ~Count(0);
  const Count before = __shfl_sync(kAllLanes, vote, lane ? lane - 1 : 0);
  const bool leads = lane == 0 || vote != before;
  const Count later_leads = (Count(__ballot_sync(kAllLanes, leads)) | Count(1) << kWarp) >> (lane + 1);
  if (!leads || !on_map) return;
  const int length = __ffsll(later_leads);
  atomicAdd(reinterpret_cast<Count*>(task.votes + vote), Count(length));
  atomicAdd(reinterpret_cast<Count*>(task.areas + winner), Count(task.shown_of(0, x, x + length) * task.shown_of(1, y, y + 1)));
}

// A thread has one pixel.
__global__ void __launch_bounds__(kThreads, 2) label_pixels(const __grid_constant__ FusionTask task, const int* fates) {
  const int across = blocks_of(task.pixels[0], kWarp), left = blockIdx.x % across * kWarp, top = blockIdx.x / across * kRows;
  const int x = left + threadIdx.x % kWarp, y = top + threadIdx.x / kWarp;
  const Tap x_tap = task.semantic_tap(0, x), y_tap = task.semantic_tap(1, y);
  const auto semantic_term = [&](int channel) {
    return interpolate(x_tap, y_tap, [&](int row, int column) { return task.semantic.at(channel, row, column); });
  };
  const auto peak = [&](int first, int last) {
    Peak found{-INFINITY, first < last ? first : -1};
#pragma unroll 1
    for (int channel = first; channel < last; ++channel) {
      if (const float logit = semantic_term(channel); logit > found.logit) found = {logit, channel};
    }
    return found;
  };
  const Peak stuff = peak(0, task.stuff), thing = peak(task.stuff, task.classes);
  const int own_class = stuff.logit >= thing.logit || thing.channel < 0 ? stuff.channel : thing.channel;

  Peak best{stuff.logit, stuff.channel + 1};
  float strongest = task.zeros_outside ? -INFINITY : 0;  // semantic term of any instance
  const Window block{left, top, left + kWarp, top + kRows};
  for_each_wanted(
      task.count, [&](int instance) { return fates[instance] == kKept && !(block & task.window(instance)).is_empty(); },
      [&](int instance) {
        if (!task.window(instance).holds(x, y)) return;
        const float semantic = semantic_term(task.instance_classes[instance]);
        const float logit = mask_term(task, instance, task.mask_window(instance), x, y) + semantic;
        if (logit > best.logit) best = {logit, task.channel_of(instance)};
        strongest = greater(semantic, strongest);
      });
  if (task.zeros_outside) {
    int outside = 0;
    while (outside < task.count && (fates[outside] != kKept || task.window(outside).holds(x, y))) ++outside;
    if (outside < task.count && best.logit < 0) best = {0, task.channel_of(outside)};
    if (outside < task.count || strongest == -INFINITY) strongest = greater(strongest, 0);
  }
  const float unknown = greater(thing.logit - strongest, peak(task.classes, task.semantic.channels).logit);
  const int winner = unknown > best.logit ? 0 : best.channel;

  const bool on_map = x < task.pixels[0] && y < task.pixels[1];
  const int64_t place = int64_t(y) * task.pixels[0] + x;
  if (on_map) task.winners[place] = winner;
  if (on_map && task.own_classes) task.own_classes[place] = own_class;
  count_votes(task, x, y, on_map, winner, own_class);
}

}  // namespace

void fuse(const FusionTask& task, const Queue& queue) {
  select_device(queue);
  int* fates = queue.workspace<int>(task.count + 1);  // and the number of tickets drawn
  clear(queue, fates, task.count + 1);
  clear(queue, task.votes, size_t(task.channel_of(task.count)) * (task.stuff + 1));
  clear(queue, task.areas, task.channel_of(task.count));
  if (task.count > 0) launch(queue, "dropping overlaps", drop_overlaps, dim3(task.count), kThreads, task, fates + task.count, fates);
  const dim3 grid(blocks_of(task.pixels[0], kWarp) * blocks_of(task.pixels[1], kRows));
  launch(queue, "labelling pixels", label_pixels, grid, kThreads, task, fates);
}

}  // namespace upsnet::cuda
