// RMS and layer normalization of one row.
#pragma once

#include "kernels/kernel_set.h"
#include "simd/vector.h"

namespace nybble::NYBBLE_ISA {

static void normalize(const Normalization& norm, const float* x, int width, float* out) {
  float mean = 0;
  if (norm.subtract_mean) {
    Floats total = {};
    for (int i = 0; i < width; i += kLanes) total += load<Floats>(x + i);
    mean = sum_lanes(total) / float(width);
  }
  const auto centred = [&](int i) {
    return lane_indices() < width - i ? load<Floats>(x + i) - mean : Floats{};
  };
  Floats squares[2] = {};
  for (int i = 0; i < width; i += 2 * kLanes) {
    squares[0] = fma(centred(i), centred(i), squares[0]);
    squares[1] = fma(centred(i + kLanes), centred(i + kLanes), squares[1]);
  }
  const float variance = sum_lanes(squares[0] + squares[1]) / float(width);
  const float factor = 1 / __builtin_sqrtf(variance + norm.epsilon);
  for (int i = 0; i < width; i += kLanes) {
    Floats y = (load<Floats>(x + i) - mean) * factor * load<Floats>(norm.weight + i);
    if (norm.bias) y += load<Floats>(norm.bias + i);
    if (norm.accumulate) y += load<Floats>(out + i);
    // The padding must stay zero even when the row is NaN: later tokens reuse it.
    store(out + i, lane_indices() < width - i ? y : Floats{});
  }
}

}  // namespace nybble::NYBBLE_ISA
