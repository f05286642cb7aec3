// The sampling of a deformable convolution, and its gradients, for a tile of output pixels. The matrix products on either
// side are torch's, so tensor cores do them.
#include "numbers.cuh"

namespace upsnet::cuda {
namespace {

// Sample `index` of the tile is tap `index % taps` of its pixel `index / taps`.
__device__ Sample locate(const DeformTile& tile, int index) {
  const int taps = tile.kernel[0] * tile.kernel[1], tap = index % taps, pixel = tile.first + index / taps;
  const int x = pixel % tile.out_width, y = pixel / tile.out_width % tile.out_height;
  const float* shift = tile.offset + (int64_t(pixel) * taps + tap) * 2;
  return tile.sample(pixel / tile.out_width / tile.out_height,
                     int64_t(y) * tile.stride[0] - tile.padding[0] + tap / tile.kernel[1] + shift[0],
                     int64_t(x) * tile.stride[1] - tile.padding[1] + tap % tile.kernel[1] + shift[1]);
}

// A thread fills one pack of the columns.
template <class Pack>
__global__ void __launch_bounds__(kThreads) sample_columns(const __grid_constant__ DeformTile tile, int samples) {
  const int packs = tile.channels / Pack::kSize, thread = blockIdx.x * kThreads + threadIdx.x;
  if (thread >= samples * packs) return;
  const Sample sample = locate(tile, thread / packs);
  const Pack* input = static_cast<const Pack*>(tile.input) + thread % packs;
  Pack corners[4], result;
#pragma unroll
  for (int i = 0; i < 4; ++i) corners[i] = sample.corners[i] < 0 ? Pack{} : input[int64_t(sample.corners[i]) * packs];
#pragma unroll
  for (int c = 0; c < Pack::kSize; ++c) {
    const float top = blend(widened(corners[0].values[c]), widened(corners[1].values[c]), sample.right);
    const float bottom = blend(widened(corners[2].values[c]), widened(corners[3].values[c]), sample.right);
    put(result.values[c], blend(top, bottom, sample.down));
  }
  static_cast<Pack*>(tile.columns)[thread] = result;
}

// A warp has one sample. Its lanes take neighbouring channels rather than packs, so that their atomic adds coalesce.
template <class Number>
__global__ void __launch_bounds__(kThreads)
    scatter_columns(const __grid_constant__ DeformTile tile, int samples, float* grad_input, float* grad_offset) {
  const int index = blockIdx.x * (kThreads / kWarp) + threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  if (index >= samples) return;
  const Sample sample = locate(tile, index);
  const float down = sample.down, right = sample.right;
  const float weights[4] = {(1 - down) * (1 - right), (1 - down) * right, down * (1 - right), down * right};
  Number* column = static_cast<Number*>(tile.columns) + index * tile.channels;
  float grad_y = 0, grad_x = 0;
  for (int c = lane; c < tile.channels; c += kWarp) {
    const float grad = widened(column[c]);
    float corners[4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (sample.corners[i] < 0) continue;
      const int64_t place = int64_t(sample.corners[i]) * tile.channels + c;
      corners[i] = widened(static_cast<const Number*>(tile.input)[place]);
      if (weights[i] != 0) atomicAdd(grad_input + place, grad * weights[i]);
    }
    const float top = blend(corners[0], corners[1], right), bottom = blend(corners[2], corners[3], right);
    put(column[c], blend(top, bottom, down));
    grad_y += grad * (bottom - top);
    grad_x += grad * blend(corners[1] - corners[0], corners[3] - corners[2], down);
  }
  for (int gap = kWarp / 2; gap > 0; gap /= 2) {
    grad_y += __shfl_xor_sync(kAllLanes, grad_y, gap);
    grad_x += __shfl_xor_sync(kAllLanes, grad_x, gap);
  }
  const int64_t first_sample = int64_t(tile.first) * tile.kernel[0] * tile.kernel[1];
  if (lane < 2) grad_offset[(first_sample + index) * 2 + lane] = lane ? grad_x : grad_y;
}

}  // namespace

void deform_sample(const DeformTile& tile, const Queue& queue) {
  select_device(queue);
  const int samples = tile.count * tile.kernel[0] * tile.kernel[1];
  with_pack(tile.precision, tile.channels, {tile.input, tile.columns}, [&](auto pack) {
    const dim3 grid(blocks_of(samples * (tile.channels / pack.kSize), kThreads));
    launch(queue, "sampling columns", sample_columns<decltype(pack)>, grid, kThreads, tile, samples);
  });
}

void deform_scatter(const DeformTile& tile, float* grad_input, float* grad_offset, const Queue& queue) {
  select_device(queue);
  const int samples = tile.count * tile.kernel[0] * tile.kernel[1];
  with_number(tile.precision, [&](auto number) {
    launch(queue, "scattering columns", scatter_columns<decltype(number)>, dim3(blocks_of(samples, kThreads / kWarp)),
           kThreads, tile, samples, grad_input, grad_offset);
  });
}

}  // namespace upsnet::cuda
