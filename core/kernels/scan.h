// Passes over a row of logits, for sampling.
#pragma once

#include "simd/vector.h"

namespace nybble::NYBBLE_ISA {

// The vector at x + i, with -inf in the lanes from n on.
NYBBLE_INLINE Floats load_logits(const float* x, int i, int n) {
  if (i + kLanes <= n) return load<Floats>(x + i);
  float tail[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) tail[lane] = i + lane < n ? x[i + lane] : -kInfinity;
  return load<Floats>(tail);
}

static float largest(const float* x, int n) {
  Floats best = splat(-kInfinity);
  Ints is_nan = {};
  for (int i = 0; i < n; i += kLanes) {
    const Floats values = load_logits(x, i, n);
    best = max(best, values);
    is_nan |= values != values;
  }
  return sum_lanes(is_nan) != 0 ? __builtin_nanf("") : max_lane(best);
}

static double exponentiate(const float* x, int n, float shift, float factor, float* weights) {
  constexpr int kRun = 256;  // short enough for a float sum
  double total = 0;
  for (int start = 0; start < n; start += kRun) {
    Floats sum = {};
    for (int i = start; i < min(n, start + kRun); i += kLanes) {
      const Floats values = exp2((load_logits(x, i, n) - shift) * (factor * kLog2E));
      sum += values;
      if (i + kLanes <= n) {
        store(weights + i, values);
      } else {
        __builtin_memcpy(weights + i, &values, (n - i) * sizeof(float));
      }
    }
    total += sum_lanes(sum);
  }
  return total;
}

static int find_at_least(const float* x, int start, int n, float threshold) {
  constexpr int kRun = 64;
  int i = start;
  for (; i + kRun <= n && !(x[i] >= threshold); i += kRun) {
    Floats best = load<Floats>(x + i);
    NYBBLE_UNROLL
    for (int j = kLanes; j < kRun; j += kLanes) best = max(best, load<Floats>(x + i + j));
    if (max_lane(best) >= threshold) break;
  }
  while (i < n && x[i] < threshold) ++i;
  return i;
}

}  // namespace nybble::NYBBLE_ISA
