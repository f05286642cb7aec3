// The arguments of the panoptic head at inference, and how both devices read them. upsnet/model/upsnet/panoptic_head.py states
// the formula. Axis 0 is x, and axis 1 is y.
#pragma once

#include "sampling.h"

namespace upsnet {

UPSNET_SHARED float from_half(uint16_t half) {
  const uint32_t bits = uint32_t(half & 0x8000) << 16 | (half & 0x7fff) << 13 | ((half & 0x7c00) == 0x7c00 ? 0x7f800000 : 0);
  float value;
  memcpy(&value, &bits, sizeof value);
  return value * 0x1p112f;  // the difference between the exponents' biases
}

// One image's semantic logits: [planes, rows, columns] with any strides.
struct SemanticMap {
  const void* values;      // float32, or float16 if `is_half`
  const int16_t* numbers;  // null if plane i is channel i; else laid out alike, and the last plane stands for all others
  bool is_half;
  int channels, planes, cells[2];
  int64_t strides[3];

  UPSNET_SHARED float at(int channel, int row, int column) const {
    const int64_t cell = row * strides[1] + column * strides[2];
    int plane = channel;
    if (numbers) {
      for (plane = 0; plane < planes - 1 && numbers[cell + plane * strides[0]] != channel;) ++plane;
    }
    const int64_t index = cell + plane * strides[0];
    return is_half ? from_half(static_cast<const uint16_t*>(values)[index]) : static_cast<const float*>(values)[index];
  }
};

struct Window {
  int left, top, right, bottom;

  UPSNET_SHARED bool is_empty() const { return right <= left || bottom <= top; }
  UPSNET_SHARED bool holds(int x, int y) const { return x >= left && x < right && y >= top && y < bottom; }
  UPSNET_SHARED Window operator&(Window other) const {
    return {left > other.left ? left : other.left, top > other.top ? top : other.top,
            right < other.right ? right : other.right, bottom < other.bottom ? bottom : other.bottom};
  }
};

struct FusionTask {
  SemanticMap semantic;
  int stuff, classes;  // channels from `classes` on stand for unlabelled pixels
  double steps[2];     // cells in a pixel
  int pixels[2];       // of the map that is labelled
  int shown[2];        // and of that map once it is resized
  bool zeros_outside;  // an instance's channel is 0 outside its box, as in the published model
  double overlap_limit;

  int count;  // of instances, best first
  const int64_t* instance_classes;
  const int64_t *start, *stop, *mask_stop;  // [count, 2], as in upsnet/structures/masks.py
  const float *mask_origin, *mask_extent;
  int grid;            // cells along a side of a mask
  const float* masks;  // [count, grid, grid]

  int32_t* winners;      // [rows, columns] of `pixels`: void is channel 0, and stuff and the instances follow
  int16_t* own_classes;  // likewise, the semantic head's class; may be null
  int64_t* votes;        // [1 + stuff + count, stuff + 1]
  int64_t* areas;        // [1 + stuff + count], in shown pixels

  UPSNET_SHARED int channel_of(int instance) const { return 1 + stuff + instance; }
  UPSNET_SHARED Window window(int instance) const { return up_to(stop, instance); }
  // An instance of a class that does not exist has no mask, and is dropped for that.
  UPSNET_SHARED Window mask_window(int instance) const {
    const bool exists = instance_classes[instance] >= 0 && instance_classes[instance] < classes;
    return exists ? up_to(mask_stop, instance) : Window{};
  }

  UPSNET_SHARED Tap semantic_tap(int axis, int pixel) const {
    return tap_at((pixel + 0.5) * steps[axis] - 0.5, semantic.cells[axis]);
  }
  UPSNET_SHARED Tap mask_tap(int instance, int axis, int pixel) const {
    const int64_t own = 2 * int64_t(instance) + axis;
    return tap_at((pixel + 0.5f - mask_origin[own]) * (grid / mask_extent[own]) - 0.5f, grid);
  }
  UPSNET_SHARED const float* mask(int instance) const { return masks + int64_t(instance) * grid * grid; }

  UPSNET_SHARED bool keeps(int64_t area, int64_t overlap) const { return area > 0 && double(overlap) / area <= overlap_limit; }

  // Where a pixel's vote goes. All things share the last column.
  UPSNET_SHARED int64_t vote_of(int channel, int own_class) const {
    return int64_t(channel) * (stuff + 1) + (own_class >= 0 && own_class < stuff ? own_class : stuff);
  }
  // How many shown pixels have their nearest in [first, last) along an axis.
  UPSNET_SHARED int64_t shown_of(int axis, int first, int last) const {
    const int64_t old = pixels[axis], twice_new = 2 * int64_t(shown[axis]);
    return (twice_new * last + old - 1) / (2 * old) - (twice_new * first + old - 1) / (2 * old);
  }

 private:
  UPSNET_SHARED int on_map(const int64_t* corners, int instance, int axis) const {
    const int64_t pixel = corners[2 * int64_t(instance) + axis];
    return pixel < 0 ? 0 : pixel > pixels[axis] ? pixels[axis] : pixel;
  }
  UPSNET_SHARED Window up_to(const int64_t* ends, int instance) const {
    return {on_map(start, instance, 0), on_map(start, instance, 1), on_map(ends, instance, 0), on_map(ends, instance, 1)};
  }
};

}  // namespace upsnet
