// float16 for a host compiler, of which not all have the type.
#pragma once

#include <math.h>
#include <stdint.h>

struct __half {
  uint16_t bits;
};

inline float __half2float(__half number) {
  const int exponent = number.bits >> 10 & 31, fraction = number.bits & 1023;
  const float finite = exponent ? ldexpf(1024 + fraction, exponent - 25) : ldexpf(fraction, -24);
  return copysignf(exponent < 31 ? finite : fraction ? NAN : INFINITY, number.bits >> 15 ? -1 : 1);
}

inline __half __float2half_rn(float value) {
  const int sign = signbit(value) ? 0x8000 : 0;
  if (!(fabsf(value) < 65520)) return {uint16_t(value != value ? 0x7fff : sign | 0x7c00)};
  const int exponent = ilogbf(fmaxf(fabsf(value), 0x1p-14f));
  return {uint16_t(sign | (((exponent + 14) << 10) + int(rintf(ldexpf(fabsf(value), 10 - exponent)))))};
}
