// How matrices lie in memory. The layouts are the same for every instruction set.
//
// A matrix [n_out, n_in] is padded with zeros to whole strips of 32 outputs and whole blocks of
// inputs. A float strip is [n_in][32]. A quantized strip is two panels of 16 outputs, one after the
// other, and a panel is a run of blocks. A block is scale[16], f16 offset[16] if it has offsets,
// any small scales and small offsets, and then its groups' codes. With level = code - zero, or a
// table's entry for the code:
//
//   flat      1 group          weight = scale * level + offset
//   nested    8 groups         weight = scale * small scale * level + offset * small offset
//   grouped   1, 2, 4 or 8     weight = scale * (level + offset)
//
// A line is 64 bytes: 16 outputs by 4 bytes. So a 32-bit lane belongs to one output, and no sum
// crosses lanes. A group's codes are 8 quads of 4 inputs, squeezed into `bits` lines
// (bit_planes.h). Small scales and offsets are packed like codes. Without offsets, small scales are
// signed.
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
constexpr int kMostBlockGroups = 8;
constexpr int kSliceRows = 8 * kLineBytes;  // so that an input's codes fill whole lines

// clang-format off
enum class Layout {
  kF32, kF16, kBF16,
  kFlat4, kFlat5, kFlat6, kFlat8, kOffset4, kOffset5, kFlatIQ4, kFlatFP4,
  kNested2, kNested3, kNested4, kNested5, kNested6, kNestedIQ4,
  kGrouped2, kGrouped3, kGrouped4, kGrouped8, kGroupedNF4,
};
// clang-format on
constexpr Layout kFirstQuantizedLayout = Layout::kFlat4, kLastLayout = Layout::kGroupedNF4;

enum class Table { kNone, kIQ4, kFP4, kNF4 };

struct LayoutTraits {
  int bits;
  int zero = 0;
  Table table = Table::kNone;
  bool is_float = false;
  bool nested = false;
  bool grouped = false;
  bool has_offsets = false;
  // A group's dot product is taken in this many parts. With int16 sums, a part of 32 inputs adds 16
  // products: 16 * 16 * 127 fits, so levels beyond 16 in size need parts of 16.
  int n_parts = 1;
  int n_smalls = 1;  // small scales in a group: one, or one for each part
  int small_bits = 8;
  Layout scale_type = Layout::kF16;  // a grouped matrix chooses its own
};

static constexpr LayoutTraits traits_of(Layout layout) {
  using enum Layout;
  // clang-format off
  switch (layout) {
    case kF32:        return {.bits = 32, .is_float = true};
    case kF16:
    case kBF16:       return {.bits = 16, .is_float = true};
    case kFlat4:      return {.bits = 4, .zero = 8};
    case kFlat5:      return {.bits = 5, .zero = 16};
    case kFlat6:      return {.bits = 6, .zero = 32, .n_parts = 2};
    case kFlat8:      return {.bits = 8, .zero = 128};
    case kOffset4:    return {.bits = 4, .has_offsets = true};
    case kOffset5:    return {.bits = 5, .has_offsets = true, .n_parts = 2};
    case kFlatIQ4:    return {.bits = 4, .zero = 128, .table = Table::kIQ4};
    case kFlatFP4:    return {.bits = 4, .zero = 12, .table = Table::kFP4, .scale_type = kBF16};
    case kNested2:    return {.bits = 2, .nested = true, .has_offsets = true, .n_parts = 2,
                              .n_smalls = 2, .small_bits = 4};
    case kNested3:    return {.bits = 3, .zero = 4, .nested = true, .n_parts = 2, .n_smalls = 2};
    case kNested4:    return {.bits = 4, .nested = true, .has_offsets = true, .small_bits = 6};
    case kNested5:    return {.bits = 5, .nested = true, .has_offsets = true, .n_parts = 2,
                              .small_bits = 6};
    case kNested6:    return {.bits = 6, .zero = 32, .nested = true, .n_parts = 2, .n_smalls = 2};
    case kNestedIQ4:  return {.bits = 4, .zero = 128, .table = Table::kIQ4, .nested = true};
    case kGrouped2:   return {.bits = 2, .grouped = true, .has_offsets = true};
    case kGrouped3:   return {.bits = 3, .grouped = true, .has_offsets = true};
    case kGrouped4:   return {.bits = 4, .grouped = true, .has_offsets = true};
    case kGrouped8:   return {.bits = 8, .zero = 128, .grouped = true, .has_offsets = true};
    case kGroupedNF4: return {.bits = 4, .zero = 128, .table = Table::kNF4, .grouped = true};
  }
  // clang-format on
  return {};
}

// Whether its levels take a whole byte.
static constexpr bool is_wide(LayoutTraits traits) { return traits.zero == 128; }

static constexpr int round_up(int n, int multiple) {
  return (n + multiple - 1) / multiple * multiple;
}
static constexpr int divide_up(int n, int divisor) { return (n + divisor - 1) / divisor; }

constexpr int kHalvesBytes = 2 * kPanelRows;

static constexpr int small_quads(LayoutTraits traits) {
  return traits.nested ? (1 + traits.has_offsets) * traits.n_smalls * kMostBlockGroups / 4 : 0;
}

// Places are in bytes from the block's start.
struct BlockShape {
  int n_groups;
  Layout scale_type;
  int offsets;
  int smalls;
  int codes;
  int n_bytes;
};

// Only grouped layouts heed the last two arguments.
static constexpr BlockShape shape_block(Layout layout, int n_groups = 1,
                                        Layout scale_type = Layout::kF16) {
  const LayoutTraits traits = traits_of(layout);
  if (!traits.grouped) {
    n_groups = traits.nested ? kMostBlockGroups : 1;
    scale_type = traits.scale_type;
  }
  const int offsets = traits.is_float ? 0 : traits_of(scale_type).bits / 8 * kPanelRows;
  const int smalls = offsets + traits.has_offsets * kHalvesBytes;
  const int codes = smalls + small_quads(traits) * traits.small_bits / 8 * kLineBytes;
  return {n_groups, scale_type, offsets,
          smalls,   codes,      codes + n_groups * traits.bits * kLineBytes};
}

enum class Placement { kStrips, kByInput, kTransposed, kByOutput };  // see placement.h

struct Matrix {
  Layout layout;
  int n_out;
  int n_in;
  int n_groups;  // of a padded row
  BlockShape block;
  size_t strip_bytes;
  uint8_t* data = nullptr;
  // Unless null: for each input, its index in the source row, or -1 for a zero.
  const int32_t* order = nullptr;
  int source_width;
  Placement placement = Placement::kStrips;
  int band_rows = 0;
};

static constexpr Matrix shape_matrix(Layout layout, int n_out, int n_in, int block_groups = 1,
                                     Layout scale_type = Layout::kF16) {
  const BlockShape block = shape_block(layout, block_groups, scale_type);
  const int n_blocks = divide_up(n_in, block.n_groups * kGroupSize);
  return {.layout = layout,
          .n_out = n_out,
          .n_in = n_in,
          .n_groups = n_blocks * block.n_groups,
          .block = block,
          .strip_bytes = size_t{2} * n_blocks * block.n_bytes,
          .source_width = n_in};
}

static constexpr int count_strips(const Matrix& matrix) {
  return divide_up(matrix.n_out, kStripRows);
}
static constexpr bool is_banded(const Matrix& matrix) {
  return matrix.placement == Placement::kByInput || matrix.placement == Placement::kTransposed;
}
static constexpr size_t matrix_bytes(const Matrix& matrix) {
  const int n_rows = round_up(matrix.n_out, is_banded(matrix) ? kSliceRows : kStripRows);
  return n_rows / kStripRows * matrix.strip_bytes;
}

// `panel` counts from the matrix's first.
NYBBLE_INLINE uint8_t* find_block(const Matrix& matrix, int panel, int block) {
  return matrix.data + panel * (matrix.strip_bytes / 2) + size_t(block) * matrix.block.n_bytes;
}

// Calls visit.operator()<layout>() for a quantized layout.
template <Layout kLayout = kFirstQuantizedLayout, class Visit>
NYBBLE_INLINE void with_quantized_layout(Layout layout, Visit visit) {
  if constexpr (kLayout < kLastLayout) {
    if (layout != kLayout)
      return with_quantized_layout<Layout{static_cast<int>(kLayout) + 1}>(layout, visit);
  }
  visit.template operator()<kLayout>();
}

}  // namespace nybble
