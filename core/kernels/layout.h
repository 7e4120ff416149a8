// How matrices lie in memory. The layouts are the same for every instruction set.
//
// A matrix [n_out, n_in] is padded with zeros to whole strips of 32 outputs and whole blocks of
// inputs. A float strip is [n_in][32]. A quantized strip is two panels of 16 outputs, one after the
// other, and a panel is a run of blocks:
//
//   flat block, 32 inputs      f16 scale[16], one group's codes
//   nested block, 256 inputs   f16 scale[16], f16 offset scale[16] if it has offsets,
//                              small scales of its parts, any small offsets, eight groups' codes
//
// A line is 64 bytes: 16 outputs by 4 bytes. So a 32-bit lane belongs to one output, and no sum
// crosses lanes. A group's codes are 8 quads of 4 inputs, squeezed into `bits` lines
// (bit_planes.h). Small scales and offsets are packed like codes. Without offsets, small scales are
// signed.
//
//   weight = scale * small scale * (code - zero) - offset scale * small offset
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/compiler.h"

namespace nybble {

constexpr int kStripRows = 32;
constexpr int kPanelRows = 16;
constexpr int kLineBytes = 64;
constexpr int kGroupSize = 32;
constexpr int kQuadsPerGroup = 8;
constexpr int kGroupsPerNestedBlock = 8;

enum class Layout { kF32, kF16, kBF16, kFlat4, kFlat5, kFlat6, kFlat8, kNested4, kNested6 };

struct LayoutTraits {
  int bits;
  int zero = 0;
  bool is_float = false;
  bool nested = false;
  bool has_offsets = false;
  int small_bits = 8;
  // A group's dot product is taken in this many parts, each scaled by itself. With int16 sums, a
  // part of 32 inputs adds 16 products: 16 * 16 * 127 fits, so 5 bits is its limit, and 6 bits
  // need parts of 16.
  int n_parts = 1;
};

static constexpr LayoutTraits traits_of(Layout layout) {
  switch (layout) {
    case Layout::kF32:
      return {.bits = 32, .is_float = true};
    case Layout::kF16:
    case Layout::kBF16:
      return {.bits = 16, .is_float = true};
    case Layout::kFlat4:
      return {.bits = 4, .zero = 8};
    case Layout::kFlat5:
      return {.bits = 5, .zero = 16};
    case Layout::kFlat6:
      return {.bits = 6, .zero = 32, .n_parts = 2};
    case Layout::kFlat8:
      return {.bits = 8, .zero = 128};
    case Layout::kNested4:
      return {.bits = 4, .nested = true, .has_offsets = true, .small_bits = 6};
    case Layout::kNested6:
      return {.bits = 6, .zero = 32, .nested = true, .n_parts = 2};
  }
  return {};
}

static constexpr int round_up(int n, int multiple) {
  return (n + multiple - 1) / multiple * multiple;
}
static constexpr int divide_up(int n, int divisor) { return (n + divisor - 1) / divisor; }

constexpr int kHalvesBytes = 2 * kPanelRows;

static constexpr int groups_per_block(LayoutTraits traits) {
  return traits.nested ? kGroupsPerNestedBlock : 1;
}

static constexpr int halves_bytes(LayoutTraits traits) {
  return traits.is_float ? 0 : (1 + traits.has_offsets) * kHalvesBytes;
}

static constexpr int small_quads(LayoutTraits traits) {
  return traits.nested ? (1 + traits.has_offsets) * traits.n_parts * kGroupsPerNestedBlock / 4 : 0;
}

static constexpr int header_bytes(LayoutTraits traits) {
  return halves_bytes(traits) + small_quads(traits) * traits.small_bits / 8 * kLineBytes;
}

static constexpr int block_bytes(LayoutTraits traits) {
  return header_bytes(traits) + groups_per_block(traits) * traits.bits * kLineBytes;
}

struct Matrix {
  Layout layout;
  int n_out;
  int n_in;
  int n_groups;  // of a padded row
  size_t strip_bytes;
  uint8_t* data;
};

static constexpr Matrix shape_matrix(Layout layout, int n_out, int n_in) {
  const LayoutTraits traits = traits_of(layout);
  const int n_blocks = divide_up(n_in, groups_per_block(traits) * kGroupSize);
  const size_t strip_bytes = size_t{2} * n_blocks * block_bytes(traits);
  return {layout, n_out, n_in, n_blocks * groups_per_block(traits), strip_bytes, nullptr};
}

static constexpr int count_strips(const Matrix& matrix) {
  return divide_up(matrix.n_out, kStripRows);
}
static constexpr size_t matrix_bytes(const Matrix& matrix) {
  return count_strips(matrix) * matrix.strip_bytes;
}

// Calls visit.operator()<layout>() for a quantized layout.
template <class Visit>
NYBBLE_INLINE void with_quantized_layout(Layout layout, Visit visit) {
  switch (layout) {
    case Layout::kFlat4:
      return visit.template operator()<Layout::kFlat4>();
    case Layout::kFlat5:
      return visit.template operator()<Layout::kFlat5>();
    case Layout::kFlat6:
      return visit.template operator()<Layout::kFlat6>();
    case Layout::kFlat8:
      return visit.template operator()<Layout::kFlat8>();
    case Layout::kNested4:
      return visit.template operator()<Layout::kNested4>();
    case Layout::kNested6:
      return visit.template operator()<Layout::kNested6>();
    default:
      __builtin_trap();
  }
}

}  // namespace nybble
