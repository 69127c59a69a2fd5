#pragma once

struct half {
  unsigned short bits;
};

inline float __half2float(half x) {
  int magnitude = x.bits & 0x7fff;
  float value = magnitude >= 0x7c00 ? __int_as_float(0x7f800000 | magnitude << 13)
                                    : __int_as_float(magnitude << 13) * 0x1p112f;
  return x.bits >> 15 ? -value : value;
}
