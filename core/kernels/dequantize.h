// Quantized weights as floats: for exact products, and for rows of an embedding.
#pragma once

#include "kernels/packed_block.h"

namespace nybble::NYBBLE_ISA {

// The most groups that `dequantize` takes at once: one nested block.
constexpr int kDequantizeGroups = kGroupsPerNestedBlock;
static_assert(kDequantizeGroups * kGroupSize * kStripRows * sizeof(float) <= kUnpackBytes);

template <class Block>
NYBBLE_INLINE void dequantize_group(const Block& block, int group, int v, float* out) {
  constexpr LayoutTraits kTraits = Block::kTraits;
  NYBBLE_UNROLL
  for (int quad = 0; quad < kQuadsPerGroup; ++quad) {
    const int part = (group * kQuadsPerGroup + quad) * kTraits.n_parts / kQuadsPerGroup;
    Floats scale = block.scale(v);
    if constexpr (kTraits.nested) scale *= block.small_scale(part, v);
    Floats offset = scale * float(-kTraits.zero);
    if constexpr (kTraits.has_offsets) {
      offset = block.small_offset(part, v) * offset_unit(part) * block.offset_scale(v);
    }
    const Words codes = block.codes(group, quad, v);
    NYBBLE_UNROLL
    for (int byte = 0; byte < 4; ++byte) {
      const Floats code = to_floats((Ints)(codes >> 8 * byte & 0xff));
      store(out + (4 * quad + byte) * kStripRows, fma(code, scale, offset));
    }
  }
}

// Fills `out` with a float strip, [n_groups * 32][32].
template <Layout kLayout>
void dequantize(const Matrix& matrix, int strip, int first_group, int n_groups, float* out) {
  using Block = PackedBlock<kLayout>;
  const auto write = [out](const Block& block, int index, int panel) {
    for (int group = 0; group < Block::kGroups; ++group) {
      block.prefetch_ahead(group);
      float* rows = out + (index * Block::kGroups + group) * kGroupSize * kStripRows;
      for (int v = 0; v < kPanelVectors; ++v) {
        dequantize_group(block, group, v, rows + panel * kPanelRows + v * kLanes);
      }
    }
  };
  for_each_block<kLayout>(matrix, strip, first_group, n_groups, write);
}

static void gather(const Matrix& matrix, int row, bool accumulate, float* out, uint8_t* scratch) {
  const int strip = row / kStripRows, column = row % kStripRows;
  float* floats = reinterpret_cast<float*>(scratch);
  for (int group = 0; group < matrix.n_groups; group += kDequantizeGroups) {
    const int first = group * kGroupSize;
    const int n_inputs = min(kDequantizeGroups * kGroupSize, matrix.n_in - first);
    if (traits_of(matrix.layout).is_float) {
      with_float_elements(matrix.layout, matrix.data + strip * matrix.strip_bytes, [&](auto* data) {
        for (int k = 0; k < n_inputs; ++k) {
          const int place = k * kStripRows + column / kLanes * kLanes;
          store(floats + place, widen(data + size_t(first) * kStripRows + place));
        }
      });
    } else {
      const int n_groups = min(kDequantizeGroups, matrix.n_groups - group);
      with_quantized_layout(matrix.layout, [&]<Layout kLayout>() {
        dequantize<kLayout>(matrix, strip, group, n_groups, floats);
      });
    }
    for (int k = 0; k < n_inputs; ++k) {
      const float weight = floats[k * kStripRows + column];
      out[first + k] = accumulate ? out[first + k] + weight : weight;
    }
  }
}

}  // namespace nybble::NYBBLE_ISA
