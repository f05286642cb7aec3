// Threads and memory.
#pragma once

#include <dlfcn.h>
#include <stdint.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <memory>
#include <new>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace upsnet::cpu {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Calls work(data) on each of some threads. This is what GCC makes of `omp parallel`, and LLVM's and Intel's have it too.
using RunOnThreads = void (*)(void (*work)(void*), void* data, unsigned threads, unsigned flags);

// That function of the OpenMP library that torch has loaded, or null. We link none: a second would compete for the cores.
inline RunOnThreads torch_threads() {
  void* found = dlsym(RTLD_DEFAULT, "GOMP_parallel");
  if (void* torch = found ? nullptr : dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD)) found = dlsym(torch, "GOMP_parallel");
  return reinterpret_cast<RunOnThreads>(found);
}

// Runs job(0) to job(count - 1) in any order. Only a program that has imported torch asks for several threads.
template <class Job>
void parallel_for(int64_t count, int threads, const Job& job) {
  if (threads <= 1 || count <= 1) {
    for (int64_t i = 0; i < count; ++i) job(i);
    return;
  }
  std::atomic<int64_t> next{0};
  std::atomic<bool> has_failed{false};
  std::exception_ptr failure;  // one that left a thread would abort the process
  auto take_jobs = [&] {
    try {
      for (int64_t i = next++; i < count; i = next++) job(i);
    } catch (...) {
      if (!has_failed.exchange(true)) failure = std::current_exception();
    }
  };
  static const RunOnThreads run = torch_threads();
  if (run) {
    run([](void* work) { (*static_cast<decltype(take_jobs)*>(work))(); }, &take_jobs, threads, 0);
  } else {
    take_jobs();
  }
  if (failure) std::rethrow_exception(failure);
}

// Uninitialised floats that start on a cache line.
class Floats {
 public:
  explicit Floats(int64_t count) : values_(static_cast<float*>(::operator new(count * sizeof(float), kCacheLine))) {}
  operator float*() const { return values_.get(); }

 private:
  static constexpr std::align_val_t kCacheLine{64};
  struct Free {
    void operator()(float* values) const { ::operator delete(values, kCacheLine); }
  };
  std::unique_ptr<float, Free> values_;
};

// Touching a fresh array page by page can cost more than the kernel that fills it. This is a hint, and may be refused.
inline void prefer_huge_pages([[maybe_unused]] float* values, [[maybe_unused]] int64_t count) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPage = 2 << 20;
  const uintptr_t begin = (uintptr_t(values) + kPage - 1) & -kPage, end = uintptr_t(values + count) & -kPage;
  if (begin + kPage < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace upsnet::cpu
