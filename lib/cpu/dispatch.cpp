#include "kernels.h"

namespace upsnet::cpu {

extern const Kernels avx512, avx2, portable;  // each is one compilation of kernels.cpp

std::vector<InstructionSet> instruction_sets() {
  std::vector<InstructionSet> found;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq")) found.push_back({"avx512", &avx512});
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back({"avx2", &avx2});
#endif
  found.push_back({"portable", &portable});
  return found;
}

}  // namespace upsnet::cpu
