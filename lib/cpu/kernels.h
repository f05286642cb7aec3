// The CPU kernels' interface. Arrays are dense float32 with channels last. Each kernel fills its outputs entirely, and
// gives the same bits on every run with the same instruction set and number of threads.
#pragma once

#include <string>
#include <vector>

#include "../common/tasks.h"

namespace upsnet::cpu {

struct DeformTask {
  const float* input;   // [images, height, width, channels]
  const float* offset;  // [images, out_height, out_width, taps, 2]: dy, dx
  const float* weight;  // [out_channels, taps, channels]
  int images, height, width, channels;
  int out_height, out_width, out_channels;
  int kernel[2], stride[2], padding[2];  // y, x
};

struct DeformGradients {
  float *input, *offset, *weight;
};

struct FeatureMap {
  float* values;  // [images, height, width, channels]
  int height, width, stride;
};

struct RoiAlignTask {
  std::vector<FeatureMap> levels;  // finest first; read by the forward pass, written by the backward pass
  int images, channels;
  const Box* boxes;            // [count]
  const int64_t* image_index;  // [count]
  int count, size;
  bool inclusive;
  float* crops;  // [count, size, size, channels]; written by the forward pass, read by the backward pass
};

struct CrossEntropyTask {
  const float* logits;    // [height, width, classes]
  const int64_t* labels;  // [label_height, label_width]
  int height, width, classes, label_height, label_width;
  float* gradient;  // like the logits
};

// The last argument of each is the number of threads.
struct Kernels {
  void (*nms)(const NmsTask&, int);
  void (*proposals)(const ProposalTask&, int);
  void (*deform_forward)(const DeformTask&, const float* bias, float* output, int);
  void (*deform_backward)(const DeformTask&, const float* grad_output, const DeformGradients&, int);
  void (*roi_align_forward)(const RoiAlignTask&, int);
  void (*roi_align_backward)(const RoiAlignTask&, int);
  double (*cross_entropy)(const CrossEntropyTask&, int);
};

struct InstructionSet {
  std::string name;
  const Kernels* kernels;
};

// Those that this processor has, fastest first.
std::vector<InstructionSet> instruction_sets();

}  // namespace upsnet::cpu
