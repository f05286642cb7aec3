// Runs a grid on the host. A thread runs until it must wait at a barrier or a warp operation, and a warp that is released
// goes first, so threads drift as far apart as the kernel's own synchronisation allows.
#include <string.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "cuda_runtime.h"
#include "fiber.h"

dim3 threadIdx, blockIdx;

namespace {

constexpr int kWarp = 32;

unsigned order_seed = 0;
std::minstd_rand shuffler;
int calls_until_failure = -1;
cudaError_t planned_failure;
std::string fault;

// Threads that wait for one another.
struct Meeting {
  int arrived = 0, site = 0;
};

struct Warp : Meeting {
  uint64_t brought[kWarp], shared[kWarp];
};

std::vector<std::unique_ptr<Fiber>> fibers;
const std::function<void()>* thread_body;
std::vector<int> ready;  // the last runs next
std::vector<Warp> warps;
Meeting block_meeting;
int block_size, unfinished;

// Seed 0 has the lowest run first, 1 the highest, and others shuffle.
void append_in_order(std::vector<int>& stack, int first, int count) {
  stack.resize(stack.size() + count);
  const auto begin = stack.end() - count;
  std::iota(begin, stack.end(), first);
  if (order_seed == 0) std::reverse(begin, stack.end());
  if (order_seed > 1) std::shuffle(begin, stack.end(), shuffler);
}

// Returns whether the caller is the last of `count` to arrive.
bool arrive(Meeting& meeting, int count, int site) {
  if (meeting.arrived > 0 && meeting.site != site) {
    fault = "threads wait at both line " + std::to_string(meeting.site) + " and line " + std::to_string(site);
  }
  meeting.site = site;
  meeting.arrived = (meeting.arrived + 1) % count;
  return meeting.arrived == 0;
}

void serve() {
  for (;;) {
    (*thread_body)();
    --unfinished;
    Fiber::yield();
  }
}

void run_block() {
  unfinished = block_size;
  block_meeting = {};
  warps.assign((block_size + kWarp - 1) / kWarp, {});
  ready.clear();
  append_in_order(ready, 0, block_size);
  while (!ready.empty() && fault.empty()) {
    threadIdx = dim3(ready.back(), 0, 0);
    ready.pop_back();
    fibers[threadIdx.x]->resume();
  }
  if (unfinished && fault.empty()) fault = "threads wait at a barrier or warp operation that others never reach";
}

cudaError_t next_status() { return calls_until_failure >= 0 && calls_until_failure-- == 0 ? planned_failure : cudaSuccess; }

}  // namespace

void emulation::barrier(int site) {
  if (arrive(block_meeting, block_size, site)) append_in_order(ready, 0, block_size);
  Fiber::yield();
}

void emulation::stall() {
  fault = "a thread waits for a block that has not started";
  Fiber::yield();
}

const uint64_t* emulation::exchange(unsigned lanes, uint64_t value, int site) {
  if (lanes != ~0u) fault = "only whole warps are emulated";
  Warp& warp = warps[threadIdx.x / kWarp];
  warp.brought[threadIdx.x % kWarp] = value;
  if (arrive(warp, kWarp, site)) {
    std::copy_n(warp.brought, kWarp, warp.shared);
    append_in_order(ready, threadIdx.x / kWarp * kWarp, kWarp);
  }
  Fiber::yield();
  return warp.shared;
}

cudaError_t emulation::run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& thread) {
  if (const cudaError_t status = next_status()) return status;
  const dim3 grid = config.gridDim, block = config.blockDim;
  const uint64_t blocks = uint64_t(grid.x) * grid.y * grid.z;
  if (blocks == 0 || blocks >> 31 || grid.y > 65535 || grid.z > 65535) return cudaErrorInvalidConfiguration;
  if (block.x == 0 || block.x > 1024 || block.y != 1 || block.z != 1) return cudaErrorInvalidConfiguration;

  fault.clear();
  thread_body = &thread;
  block_size = block.x;
  while (fibers.size() < block.x) fibers.push_back(std::make_unique<Fiber>(serve));
  std::vector<int> pending;
  for (append_in_order(pending, 0, blocks); !pending.empty() && fault.empty(); pending.pop_back()) {
    blockIdx = dim3(pending.back() % grid.x, pending.back() / grid.x % grid.y, pending.back() / grid.x / grid.y);
    run_block();
  }
  if (fault.empty()) return cudaSuccess;
  fibers.clear();  // some are stuck inside the kernel
  return cudaErrorLaunchFailure;
}

cudaError_t cudaSetDevice(int) { return next_status(); }

cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t) {
  memset(memory, value, bytes);
  return next_status();
}

const char* cudaGetErrorName(cudaError_t error) {
  switch (error) {
    case cudaErrorInvalidConfiguration: return "cudaErrorInvalidConfiguration";
    case cudaErrorInsufficientDriver: return "cudaErrorInsufficientDriver";
    case cudaErrorNoKernelImageForDevice: return "cudaErrorNoKernelImageForDevice";
    default: return "cudaErrorLaunchFailure";
  }
}

const char* cudaGetErrorString(cudaError_t) { return fault.empty() ? "emulated" : fault.c_str(); }

// The tests' controls, reached through ctypes.
#pragma GCC visibility push(default)
extern "C" void set_thread_order(unsigned seed) { shuffler.seed(order_seed = seed); }

// Makes the CUDA call after the next `calls` return `error`. A negative count cancels that. Returns the count that
// was left, which is negative if the last plan was carried out.
extern "C" int fail_call(int calls, cudaError_t error) {
  planned_failure = error;
  return std::exchange(calls_until_failure, calls);
}
#pragma GCC visibility pop
