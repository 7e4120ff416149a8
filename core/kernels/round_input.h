// Rounding activations to int8, with a float32 scale for each group of 32.
#pragma once

#include "kernels/kernel_set.h"
#include "simd/vector.h"

namespace nybble::NYBBLE_ISA {

constexpr int kGroupVectors = kGroupSize / kLanes;

// Whether a layout's codes go through dot_add, which takes them unsigned.
constexpr bool takes_unsigned_dot(LayoutTraits traits) {
  return traits.bits < 8 || kDotTakesFullBytes;
}

NYBBLE_INLINE InputGroup* find_chunk(const Input& input, int group, int token) {
  return input.groups + (size_t(group / kChunkGroups) * input.n_tokens + token) * kChunkGroups;
}

// The value that a dot product starts from, so that it ends as if `zero` had been taken off every
// code. Paired int16 sums may wrap on the way: they end within range.
NYBBLE_INLINE uint32_t dot_start(Ints codes, int zero) {
  if constexpr (kDotInPairs) {
    const int32_t both = sum_lanes((lane_indices() & 2) == 0 ? codes : codes * 65536);
    const int32_t low = int16_t(both), high = (both - low) >> 16;
    return uint16_t(-zero * low) | uint32_t(-zero * high) << 16;
  } else {
    return uint32_t(-zero * sum_lanes(codes));
  }
}

NYBBLE_INLINE void round_group(const float* x, LayoutTraits traits, InputGroup& out) {
  // Comparing bit patterns makes a NaN the largest, so that it reaches the scale and the logits.
  Ints sizes = {};
  NYBBLE_UNROLL
  for (int v = 0; v < kGroupVectors; ++v) {
    sizes = kLarger(sizes, load<Ints>(x + v * kLanes) & 0x7fffffff);
  }
  const float largest = __builtin_bit_cast(float, max_lane(sizes));
  const float inverse = largest > 1e-30f ? 127 / largest : 0;
  out.scale = largest / 127;

  Ints halves[2] = {};
  NYBBLE_UNROLL
  for (int v = 0; v < kGroupVectors; ++v) {
    // The mask changes nothing but the meaningless codes of NaNs, which it keeps small.
    const Words bits = (Words)round_to_ints(load<Floats>(x + v * kLanes) * inverse);
    const Ints codes = (Ints)(bits << 24) >> 24;
    store_i8(out.codes + v * kLanes, codes);
    halves[2 * v / kGroupVectors] += codes;
  }
  if (traits.has_offsets) {
    out.sum = out.scale * float(sum_lanes(halves[0] + halves[1]));
  } else if (traits.n_parts == 2) {
    out.dot_start[0] = dot_start(halves[0], traits.zero);
    out.dot_start[1] = dot_start(halves[1], traits.zero);
  } else if (takes_unsigned_dot(traits)) {
    out.dot_start[0] = dot_start(halves[0] + halves[1], traits.zero);
  }
}

static void round_input(const Input& input, int token, Layout layout) {
  const float* x = input.rows.data + token * input.rows.stride;
  const int n_groups = divide_up(input.rows.width, kGroupSize);
  const LayoutTraits traits = traits_of(layout);
  for (int group = 0; group < n_groups; ++group) {
    round_group(x + group * kGroupSize, traits,
                find_chunk(input, group, token)[group % kChunkGroups]);
  }
}

}  // namespace nybble::NYBBLE_ISA
