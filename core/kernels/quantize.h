// Quantizing float weights to a flat layout, with a searched scale for each group.
#pragma once

#include "kernels/packed_block.h"

namespace nybble::NYBBLE_ISA {

constexpr int kScaleCandidates = 12;

NYBBLE_INLINE Floats nearest_f16(Floats x) {
  F16 halves[kLanes];
  store_f16(halves, x);
  return load_f16(halves);
}

NYBBLE_INLINE Floats invert(Floats scale) { return scale == 0.0f ? Floats{} : 1.0f / scale; }

NYBBLE_INLINE Floats nearest_level(Floats weight, Floats inverse, float zero) {
  return round(min(max(weight * inverse, splat(-zero)), splat(zero - 1)));
}

// Levels run from -zero to zero - 1, so the weight of largest size goes to the negative end. Each
// candidate puts it a little short of that end or past it; the least squared error wins.
static Floats search_scale(const Floats* weights, Floats extreme, float zero) {
  const float spacing = zero == 8 ? 0.2f : 0.5f;
  const float first = zero == 8 ? zero + 1.0f : zero + 0.5f;
  Floats best_scale = {}, best_error = splat(kInfinity);
  for (int candidate = 0; candidate < kScaleCandidates; ++candidate) {
    const Floats scale = nearest_f16(extreme / (spacing * float(candidate) - first));
    const Floats inverse = invert(scale);
    Floats error = {};
    for (int k = 0; k < kGroupSize; ++k) {
      const Floats miss = fma(nearest_level(weights[k], inverse, zero), scale, -weights[k]);
      error = fma(miss, miss, error);
    }
    best_scale = error < best_error ? scale : best_scale;
    best_error = min(error, best_error);
  }
  return best_scale;
}

static bool quantize_group(Layout source, const uint8_t* data, const Matrix& matrix, int strip,
                           int group) {
  const int zero = traits_of(matrix.layout).zero;
  for (int v = 0; v < kStripVectors; ++v) {
    Floats weights[kGroupSize];
    with_float_elements(source, data, [&](const auto* elements) {
      for (int k = 0; k < kGroupSize; ++k)
        weights[k] = widen(elements + k * kStripRows + v * kLanes);
    });
    Floats extreme = {};
    for (const Floats weight : weights) {
      extreme = (Ints)abs(weight) > (Ints)abs(extreme) ? weight : extreme;
    }
    if (max_lane((Ints)abs(extreme)) > __builtin_bit_cast(int32_t, 65504.0f)) return false;

    const Floats scale = search_scale(weights, extreme, float(zero));
    const Floats inverse = invert(scale);
    Words quads[kQuadsPerGroup] = {};
    for (int k = 0; k < kGroupSize; ++k) {
      const Ints level = round_to_ints(nearest_level(weights[k], inverse, float(zero)));
      quads[k / 4] |= (Words)(level + zero) << (k % 4 * 8);
    }
    with_quantized_layout(matrix.layout, [&]<Layout kLayout>() {
      constexpr int kBits = traits_of(kLayout).bits;
      auto* block =
          const_cast<uint8_t*>(find_block<kLayout>(matrix, strip, v / kPanelVectors, group));
      const int lane = v % kPanelVectors * kLanes;
      store_f16(block + 2 * lane, scale);
      NYBBLE_UNROLL
      for (int line = 0; line < kBits; ++line) {
        store(block + kHalvesBytes + line * kLineBytes + 4 * lane, pack_line<kBits>(quads, line));
      }
    });
  }
  return true;
}

}  // namespace nybble::NYBBLE_ISA
