// Greedy NMS in two launches. The first fills the upper triangle of a bit mask that says which box overlaps which. The
// second walks down its diagonal, one block a list.
#include "stages.cuh"

namespace upsnet::cuda {
namespace {

// Only the upper triangle is stored: the rows of a box in tile t have the words t to tiles - 1.
struct OverlapMask {
  Word* words;
  int tiles;

  UPSNET_SHARED static size_t triangle(int side) { return size_t(side) * (side + 1) / 2 * kTile; }

  // Word 0 of the result is on the diagonal.
  __device__ Word* row(int list, int tile, int box) const {
    return words + (size_t(list) + 1) * triangle(tiles) - triangle(tiles - tile) + size_t(box) * (tiles - tile);
  }
};

// One block a pair of tiles. A long row of the triangle and a short one share each row of the grid, which is
// (tiles + 1, half the tiles, lists), so that hardly a block is idle.
__global__ void __launch_bounds__(kTile) find_overlaps(Candidates candidates, float threshold, OverlapMask mask) {
  __shared__ Box others[kTile];
  const int list = blockIdx.z, tiles = candidates.tiles;
  int tile = blockIdx.y, ahead = blockIdx.x;
  if (ahead >= tiles - tile) {
    if (2 * tile == tiles - 1) return;  // the middle row has no partner
    ahead -= tiles - tile;
    tile = tiles - 1 - tile;
  }
  const size_t own = size_t(list) * tiles + tile;
  if (candidates.removed[own] == ~Word(0)) return;  // the walk never reads these rows
  others[threadIdx.x] = candidates.boxes[(own + ahead) * kTile + threadIdx.x];
  __syncthreads();
  const Box box = candidates.boxes[own * kTile + threadIdx.x];
  Word bits = 0;
  for (int i = ahead == 0 ? threadIdx.x + 1 : 0; i < kTile; ++i) bits |= Word(overlaps(box, others[i], threshold)) << i;
  mask.row(list, tile, threadIdx.x)[ahead] = bits;
}

// Which of the `alive` boxes of a tile survive one another. One warp runs this, each lane with two rows in registers.
__device__ Word resolve_tile(const OverlapMask& mask, int list, int tile, Word alive) {
  if (!alive) return 0;
  const Word low = *mask.row(list, tile, threadIdx.x), high = *mask.row(list, tile, threadIdx.x + kWarp);
  Word pending = __ballot_sync(kAllLanes, (low & alive) != 0);  // only boxes that overlap another need a turn
  pending |= Word(__ballot_sync(kAllLanes, (high & alive) != 0)) << kWarp;
  for (pending &= alive; pending; pending &= (pending - 1) & alive) {
    const int box = __ffsll(pending) - 1;
    alive &= ~__shfl_sync(kAllLanes, box < kWarp ? low : high, box % kWarp);
  }
  return alive;
}

constexpr int kWalkWarps = 8, kRowsPerWarp = kTile / kWalkWarps;

// Marks what a tile's survivors overlap in later tiles. Each warp merges a few rows, and its lanes take the columns.
__device__ void remove_overlapped(const OverlapMask& mask, int list, int tile, Word survivors, Word* removed) {
  const int first = threadIdx.x / kWarp * kRowsPerWarp;
  for (int ahead = 1 + threadIdx.x % kWarp; ahead < mask.tiles - tile; ahead += kWarp) {
    Word bits = 0;
    for (int i = 0; i < kRowsPerWarp; ++i) {
      if (survivors >> (first + i) & 1) bits |= mask.row(list, tile, first + i)[ahead];
    }
    if (bits) atomicOr(removed + tile + ahead, bits);
  }
}

__global__ void __launch_bounds__(kWalkWarps* kWarp) walk_diagonal(Candidates candidates, OverlapMask mask, Survivors result) {
  __shared__ Word resolved;
  const int list = blockIdx.x;
  Word* removed = candidates.removed + size_t(list) * candidates.tiles;
  int kept = 0;
  for (int tile = 0; tile < candidates.tiles && kept < result.limit; ++tile) {
    if (threadIdx.x < kWarp) {
      const Word alive = resolve_tile(mask, list, tile, ~removed[tile]);
      if (threadIdx.x == 0) resolved = alive;
    }
    __syncthreads();
    const Word survivors = resolved;
    if (threadIdx.x < kTile && (survivors >> threadIdx.x & 1)) {
      const int slot = kept + __popcll(survivors & ((Word(1) << threadIdx.x) - 1));
      if (slot < result.limit) result.places[size_t(list) * result.limit + slot] = tile * kTile + threadIdx.x;
    }
    kept += __popcll(survivors);
    remove_overlapped(mask, list, tile, survivors, removed);
    __syncthreads();
  }
  if (threadIdx.x == 0) result.counts[list] = smaller(kept, result.limit);
}

}  // namespace

Survivors suppress(const Candidates& candidates, float threshold, int limit, const Queue& queue) {
  const int lists = candidates.lists, tiles = candidates.tiles;
  const OverlapMask mask{queue.workspace<Word>(lists * OverlapMask::triangle(tiles)), tiles};
  const Survivors result{queue.workspace<int>(size_t(lists) * limit), queue.workspace<int>(lists), limit};
  const dim3 pairs(tiles + 1, blocks_of(tiles, 2), lists);
  launch(queue, "finding overlaps", find_overlaps, pairs, kTile, candidates, threshold, mask);
  launch(queue, "suppressing boxes", walk_diagonal, dim3(lists), kWalkWarps * kWarp, candidates, mask, result);
  return result;
}

}  // namespace upsnet::cuda
