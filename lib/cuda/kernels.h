// The CUDA kernels' interface. A call only queues launches: it allocates nothing itself, copies nothing to the host and
// never waits, so a CUDA graph can capture it. A failed CUDA call throws std::runtime_error.
#pragma once

#include <stddef.h>

#include <new>
#include <vector>

#include "../common/fusion.h"
#include "../common/tasks.h"

namespace upsnet::cuda {

// Where the work goes.
struct Queue {
  int device;
  void* stream;
  // Gives device memory that stays valid for the work queued on `stream` by this call, or null.
  void* (*allocate)(void* owner, size_t bytes);
  void* owner;

  template <class T>
  T* workspace(size_t count) const {
    void* memory = allocate(owner, (count ? count : 1) * sizeof(T));
    if (!memory) throw std::bad_alloc();
    return static_cast<T*>(memory);
  }
};

enum class Precision { kFloat32, kFloat16, kBfloat16 };

// The output pixels [first, first + count), of which there is at least one. The columns hold at most 2^30 numbers.
struct DeformTile : DeformShape {
  Precision precision;  // of the input and the columns
  const void* input;
  const float* offset;
  int first, count;
  void* columns;  // [count, taps, channels]
};

// The logits and the losses each hold at most 2^30 numbers.
struct CrossEntropyTask {
  Precision precision;
  const void* logits;     // [height, width, classes]
  const int64_t* labels;  // [label_height, label_width]; one out of range makes its loss NaN
  int height, width, classes, label_height, label_width;
  float* losses;    // [label_height, width + 1], to be summed
  float* gradient;  // like the logits
};

void nms(const NmsTask& task, const Queue& queue);
void proposals(const ProposalTask& task, const Queue& queue);
void deform_sample(const DeformTile& tile, const Queue& queue);
// The columns come in as their own gradient, and leave as the samples, which the weights' gradient needs. It adds to
// `grad_input`, and writes the tile's part of `grad_offset`.
void deform_scatter(const DeformTile& tile, float* grad_input, float* grad_offset, const Queue& queue);
void roi_align_forward(const RoiAlignTask& task, Precision precision, const Queue& queue);
// It adds to float32 levels, whatever the precision of the crops.
void roi_align_backward(const RoiAlignTask& task, Precision precision, const Queue& queue);
void cross_entropy(const CrossEntropyTask& task, const Queue& queue);
void fuse(const FusionTask& task, const Queue& queue);

std::vector<int> architectures();  // as in 900 for sm_90
int toolkit_version();             // as in 13000 for CUDA 13.0

}  // namespace upsnet::cuda
