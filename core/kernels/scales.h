// Arithmetic on the scales of quantized weights.
#pragma once

#include "simd/vector.h"

namespace nybble::NYBBLE_ISA {

NYBBLE_INLINE Floats nearest_f16(Floats x) {
  uint16_t halves[kLanes];
  store_f16(halves, x);
  return load_f16(halves);
}

NYBBLE_INLINE Floats invert(Floats scale) { return scale == 0.0f ? Floats{} : 1.0f / scale; }

}  // namespace nybble::NYBBLE_ISA
