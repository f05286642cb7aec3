// The CUDA kernels' interface. A call only queues launches: it allocates nothing itself, copies nothing to the host and
// never waits, so a CUDA graph can capture it. A failed CUDA call throws std::runtime_error.
#pragma once

#include <stddef.h>

#include <new>
#include <vector>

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

void nms(const NmsTask& task, const Queue& queue);
void proposals(const ProposalTask& task, const Queue& queue);

std::vector<int> architectures();  // as in 900 for sm_90
int toolkit_version();             // as in 13000 for CUDA 13.0

}  // namespace upsnet::cuda
