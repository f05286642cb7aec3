// Threads and memory.
#pragma once

#include <stdint.h>

#include <algorithm>
#include <exception>
#include <memory>
#include <new>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace upsnet::cpu {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Runs job(0) to job(count - 1) in any order. The threads are torch's own: both link the same OpenMP library.
template <class Job>
void parallel_for(int64_t count, int threads, const Job& job) {
  if (threads <= 1 || count <= 1) {
    for (int64_t i = 0; i < count; ++i) job(i);
    return;
  }
  std::exception_ptr failure;  // one that left the parallel region would abort the process
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (int64_t i = 0; i < count; ++i) {
    try {
      job(i);
    } catch (...) {
#pragma omp critical(upsnet_failure)
      failure = std::current_exception();
    }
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
