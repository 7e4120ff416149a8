// Quantizing float weights with a searched scale for each block.
#pragma once

#include "kernels/packed_block.h"
#include "kernels/scales.h"

namespace nybble::NYBBLE_ISA {

constexpr int kScaleCandidates = 12;

NYBBLE_INLINE Floats nearest_level(Floats weight, Floats inverse, float zero) {
  return round(min(max(weight * inverse, splat(-zero)), splat(zero - 1)));
}

// What a squared error costs at each of a group's weights: its input's energy, and more if the
// weight is large. The largest of a normal group count about twice as much as the smallest; a
// steeper rise measures worse.
NYBBLE_INLINE void weigh_errors(const Floats* weights, const float* energies, Floats* costs) {
  Floats total = {};
  for (int k = 0; k < kGroupSize; ++k) total += abs(weights[k]);
  const Floats base = total * (2.5f / kGroupSize);
  for (int k = 0; k < kGroupSize; ++k) costs[k] = (base + abs(weights[k])) * energies[k];
}

// Levels run from -zero to zero - 1, so the weight of largest size goes to the negative end. Each
// candidate puts it a little short of that end or past it; the cheapest errors win.
static Floats search_scale(const Floats* weights, const float* energies, Floats extreme,
                           float zero) {
  Floats costs[kGroupSize];
  weigh_errors(weights, energies, costs);
  const float spacing = zero == 8 ? 0.2f : 0.5f;
  const float first = zero == 8 ? zero + 1.0f : zero + 0.5f;
  Floats best_scale = {}, best_error = splat(kInfinity);
  for (int candidate = 0; candidate < kScaleCandidates; ++candidate) {
    const Floats scale = nearest_f16(extreme / (spacing * float(candidate) - first));
    const Floats inverse = invert(scale);
    Floats error = {};
    for (int k = 0; k < kGroupSize; ++k) {
      const Floats miss = fma(nearest_level(weights[k], inverse, zero), scale, -weights[k]);
      error = fma(miss * miss, costs[k], error);
    }
    best_scale = error < best_error ? scale : best_scale;
    best_error = min(error, best_error);
  }
  return best_scale;
}

struct Grid {
  Floats scale;
  Floats offset;  // of a grouped layout
};

NYBBLE_INLINE Floats nearest_code(Floats weight, Floats inverse, Floats offset, float top) {
  return round(min(max(weight * inverse - offset, Floats{}), splat(top)));
}

// Codes run from 0 to `top`. Each candidate covers a smaller share of the weights' range. The least
// squared error wins: weighing it measures no better here.
static Grid search_grid(const Floats* weights, int n, float top) {
  Floats low = {}, high = {}, best_error = splat(kInfinity);
  for (int k = 0; k < n; ++k) low = min(low, weights[k]), high = max(high, weights[k]);
  Grid best = {};
  for (int candidate = 0; candidate < kScaleCandidates; ++candidate) {
    const float share = 1 - 0.045f * float(candidate);
    const Floats scale = nearest_f16((high - low) * (share / top)), inverse = invert(scale);
    const Floats offset = nearest_f16(low * share * inverse);
    Floats error = {};
    for (int k = 0; k < n; ++k) {
      const Floats miss =
          fma(nearest_code(weights[k], inverse, offset, top) + offset, scale, -weights[k]);
      error = fma(miss, miss, error);
    }
    best = {error < best_error ? scale : best.scale, error < best_error ? offset : best.offset};
    best_error = min(error, best_error);
  }
  return best;
}

NYBBLE_INLINE Ints nearest_nf4(Floats x) {
  Ints code = {};
  for (int i = 1; i < 16; ++i) code -= x > (kNF4Levels[i - 1] + kNF4Levels[i]) / 2;
  return code;
}

static bool quantize_block(Layout source, const uint8_t* data, const float* energies,
                           const Matrix& matrix, int strip, int index) {
  const LayoutTraits traits = traits_of(matrix.layout);
  const int n = matrix.block.n_groups * kGroupSize;
  const float zero = float(traits.zero), top = float((1 << traits.bits) - 1);
  for (int v = 0; v < kStripVectors; ++v) {
    Floats weights[kMostQuantizedGroups * kGroupSize], extreme = {};
    with_float_elements(source, data, [&](const auto* elements) {
      for (int k = 0; k < n; ++k) weights[k] = widen(elements + k * kStripRows + v * kLanes);
    });
    for (int k = 0; k < n; ++k) {
      extreme = (Ints)abs(weights[k]) > (Ints)abs(extreme) ? weights[k] : extreme;
    }
    if (max_lane((Ints)abs(extreme)) > __builtin_bit_cast(int32_t, 65504.0f)) return false;

    const bool is_nf4 = traits.table == Table::kNF4;
    const Grid grid = is_nf4           ? Grid{nearest_f16(abs(extreme)), {}}
                      : traits.grouped ? search_grid(weights, n, top)
                                       : Grid{search_scale(weights, energies, extreme, zero), {}};
    const Floats inverse = invert(grid.scale);
    Words quads[kMostQuantizedGroups * kQuadsPerGroup] = {};
    for (int k = 0; k < n; ++k) {
      const Ints code =
          is_nf4
              ? nearest_nf4(weights[k] * inverse)
              : round_to_ints(traits.grouped ? nearest_code(weights[k], inverse, grid.offset, top)
                                             : nearest_level(weights[k], inverse, zero) + zero);
      quads[k / 4] |= (Words)code << (k % 4 * 8);
    }
    uint8_t* block = find_block(matrix, 2 * strip + v / kPanelVectors, index);
    const int lane = v % kPanelVectors * kLanes;
    store_f16(block + 2 * lane, grid.scale);
    if (traits.has_offsets) store_f16(block + matrix.block.offsets + 2 * lane, grid.offset);
    for (int group = 0; group < matrix.block.n_groups; ++group) {
      write_group(traits.bits, quads + group * kQuadsPerGroup,
                  block + matrix.block.codes + group * traits.bits * kLineBytes + 4 * lane);
    }
  }
  return true;
}

}  // namespace nybble::NYBBLE_ISA
