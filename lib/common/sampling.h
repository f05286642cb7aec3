// Where the deformable convolution and RoIAlign read their maps, on either device.
#pragma once

#include "boxes.h"

namespace upsnet {

// Where one tap of one output pixel reads.
struct Sample {
  int corners[4];  // input pixels in reading order; -1 is outside the image
  float down, right;
};

// The input is [images, height, width, channels], with under 2^31 pixels. The offsets are
// [images, out_height, out_width, taps, 2]: dy, dx.
struct DeformShape {
  int images, height, width, channels;
  int out_height, out_width;
  int kernel[2], stride[2], padding[2];  // y, x

  UPSNET_SHARED Sample sample(int image, float y, float x) const {
    const float floor_y = floorf(y), floor_x = floorf(x);
    Sample found{{-1, -1, -1, -1}, y - floor_y, x - floor_x};  // the weights are NaN if the offset is not finite
    if (!(floor_y >= -1 && floor_y < height && floor_x >= -1 && floor_x < width)) return found;
    const int top = floor_y, left = floor_x;
    for (int corner = 0; corner < 4; ++corner) {
      const unsigned row = top + corner / 2, column = left + corner % 2;
      if (row < unsigned(height) && column < unsigned(width)) found.corners[corner] = (image * height + row) * width + column;
    }
    return found;
  }
};

// Linear interpolation along one axis: a place lies `weight` of the way from cell `low` to cell `high`.
struct Tap {
  int low, high;
  float weight;
};

// Cell i has its centre at place i, and the border repeats. NaN reads cell 0.
template <class Real>
UPSNET_SHARED Tap tap_at(Real place, int cells) {
  place = place > 0 ? place : 0;
  if (place >= cells - 1) return {cells - 1, cells - 1, 0};
  return {int(place), int(place) + 1, float(place - int(place))};
}

UPSNET_SHARED float blend(float from, float to, float weight) { return from + (to - from) * weight; }

constexpr int kMaxRoiLevels = 4;
constexpr float kSideInCells = 14;  // a box goes to the coarsest level on which sqrt(area) is at least this
constexpr float kMaxCoordinate = 1e9f;

struct FeatureMap {
  void* values;  // [images, height, width, channels]
  int height, width, stride;
};

// The bins of one box along one axis, in cells.
struct Bins {
  float start, step;
  int cells;

  // Where sample 0 or 1 of a bin reads. False if that is off the map.
  UPSNET_SHARED bool locate(int bin, int sample, Tap& tap) const {
    const float place = start + bin * step + (0.25f + 0.5f * sample) * step;
    tap = tap_at(place, cells);
    return place >= -1 && place <= cells;
  }
};

struct RoiAlignTask {
  FeatureMap level[kMaxRoiLevels];  // finest first; read by the forward pass, written by the backward pass
  int levels, images, channels;
  const Box* boxes;            // [count]
  const int64_t* image_index;  // [count]
  int count, size;
  bool inclusive;
  void* crops;  // [count, size, size, channels]; written by the forward pass, read by the backward pass

  // The level of a box, or -1 for one that reads nothing.
  UPSNET_SHARED int level_of(Box box) const {
    if (!is_finite(box)) return -1;
    if (greater(greater(fabsf(box.x1), fabsf(box.y1)), greater(fabsf(box.x2), fabsf(box.y2))) > kMaxCoordinate) return -1;
    int chosen = 0;
    for (int index = 1; index < levels; ++index) {
      const float side = kSideInCells * level[index].stride;
      chosen += area<float>(box) >= side * side;
    }
    return chosen;
  }

  // For a box that spans [low, high] pixels of an axis with `cells` cells.
  UPSNET_SHARED Bins bins(float low, float high, int stride, int cells) const {
    const float scale = 1.0f / stride;
    const float start = inclusive ? low * scale : low * scale - 0.5f;
    const float length = inclusive ? greater((high - 1) * scale - start, 1) : high * scale - 0.5f - start;
    return {start, length / size, cells};
  }
};

}  // namespace upsnet
