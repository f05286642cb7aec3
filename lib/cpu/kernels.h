// The CPU kernels' interface. Arrays are dense float32 with channels last. Each kernel fills its outputs entirely, and
// gives the same bits on every run with the same instruction set and number of threads.
#pragma once

#include <string>
#include <vector>

#include "../common/fusion.h"
#include "../common/tasks.h"

namespace upsnet::cpu {

struct ConvShape {
  int images, height, width, channels, out_channels;
};

struct DeformTask : DeformShape {
  const float *input, *offset;
  const float* weight;  // [out_channels, taps, channels]
  int out_channels;
};

struct DeformGradients {
  float *input, *offset, *weight;
};

struct CrossEntropyTask {
  const float* logits;    // [height, width, classes]
  const int64_t* labels;  // [label_height, label_width]
  int height, width, classes, label_height, label_width;
  float* gradient;  // like the logits
};

struct DequantiseTask {
  int rows, width;
  float* sums;  // [rows, width]: the bits of int32 sums, which the results replace
  const float *row_steps, *column_steps, *bias;
  const float* onto;  // [rows, width] to add, or null
  bool gelu;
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
  void (*fuse)(const FusionTask&, int);
  // It keeps the size. The weight is [3, 3, channels, out_channels], and its gradient [out_channels, 3, 3, channels].
  void (*conv3x3)(const ConvShape&, const float* input, const float* weight, const float* bias, float* output, int);
  void (*conv3x3_weight_gradient)(const ConvShape&, const float* input, const float* grad_output, float* grad_weight, int);
  // The weight is [out_channels, channels].
  void (*conv1x1)(const ConvShape&, const float* input, const float* weight, const float* bias, float* output, int);
  void (*quantise)(int rows, int width, const float* values, int8_t* integers, float* steps, int);
  void (*dequantise)(const DequantiseTask&, int);
};

struct InstructionSet {
  std::string name;
  const Kernels* kernels;
};

// Those that this processor has, fastest first.
std::vector<InstructionSet> instruction_sets();

}  // namespace upsnet::cpu
