// Compiled once per instruction set, with UPSNET_ISA as its name and UPSNET_LANES as the floats in a vector.
//
// The set is switched on by a pragma after all shared headers, not by a compiler flag. With a flag, the linker could
// keep the AVX-512 copy of an inline library function and call it on a processor that has none.
#include "kernels.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <climits>
#include <cmath>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "ranking.h"
#include "runtime.h"

#if UPSNET_LANES > 4
#include <immintrin.h>
#endif

#if UPSNET_LANES == 16 && defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx512dq,avx2,fma"))), apply_to = function)
#elif UPSNET_LANES == 8 && defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma"))), apply_to = function)
#elif UPSNET_LANES == 16
#pragma GCC target("avx512f,avx512dq,avx2,fma")
#elif UPSNET_LANES == 8
#pragma GCC target("avx2,fma")
#endif

namespace upsnet::cpu {
namespace {

#include "cross_entropy.h"
#include "deform_conv.h"
#include "fusion.h"
#include "int8.h"
#include "nms.h"
#include "pointwise.h"
#include "proposals.h"
#include "roi_align.h"
#include "winograd.h"

}  // namespace

extern const Kernels UPSNET_ISA{
    nms, proposals, deform_forward, deform_backward, roi_align_forward, roi_align_backward, cross_entropy, fuse,
    conv3x3, conv3x3_weight_gradient, conv1x1, quantise, dequantise,
};

}  // namespace upsnet::cpu

#if UPSNET_LANES > 4 && defined(__clang__)
#pragma clang attribute pop
#endif
