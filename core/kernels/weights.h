// Reading quantized weights: straight from a panel, or from a copy unpacked into the L1 cache.
// A reader gives the codes of a quad and the scales of a group, for vector v of its rows.
#pragma once

#include "kernels/bit_planes.h"
#include "kernels/float_product.h"

namespace nybble::NYBBLE_ISA {

constexpr int kPanelVectors = kPanelRows / kLanes;
constexpr int kVectorBytes = 4 * kLanes;
constexpr int kPrefetchBytes = 4096;

template <Layout kLayout>
class PackedBlock {
 public:
  static constexpr LayoutTraits kTraits = traits_of(kLayout);
  static constexpr int kGroups = groups_per_block(kTraits);
  static constexpr int kBytes = block_bytes(kTraits);

  NYBBLE_INLINE_METHOD explicit PackedBlock(const uint8_t* block)
      : codes_(block + header_bytes(kTraits)) {
    NYBBLE_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) read_header(block, v);
  }

  NYBBLE_INLINE_METHOD Words codes(int group, int quad, int v) const {
    const uint8_t* lines = codes_ + group * kTraits.bits * kLineBytes;
    return unpack_quad<kTraits.bits, Words>(lines + v * kVectorBytes, quad);
  }
  Floats scale(int group, int part, int v) const {
    return factors_[kTraits.nested ? group * kTraits.n_parts + part : 0][v];
  }
  Floats offset(int group, int v) const { return factors_[kGroups + group][v]; }

  // Asks for one group's share of the bytes that lie kPrefetchBytes on.
  NYBBLE_INLINE_METHOD void prefetch_ahead(int group) const {
    constexpr int kShare = kBytes / kGroups;
    NYBBLE_UNROLL
    for (int byte = 0; byte < kShare; byte += kLineBytes) {
      prefetch(codes_, kPrefetchBytes + group * kShare + byte);
    }
  }

 private:
  NYBBLE_INLINE_METHOD void read_header(const uint8_t* block, int v) {
    const Floats scale = load_f16(block + 2 * v * kLanes);
    if constexpr (!kTraits.nested) {
      factors_[0][v] = scale;
    } else if constexpr (kTraits.has_offsets) {
      const Floats offset_scale = -load_f16(block + kHalvesBytes + 2 * v * kLanes);
      NYBBLE_UNROLL
      for (int i = 0; i < 2 * kGroups; ++i) {
        const Words four =
            unpack_quad<6, Words>(block + 2 * kHalvesBytes + v * kVectorBytes, i / 4);
        const Floats small = to_floats((Ints)(four >> (i % 4 * 8) & 0xff));
        factors_[i][v] = small * (i < kGroups ? scale : offset_scale);
      }
    } else {
      NYBBLE_UNROLL
      for (int i = 0; i < 2 * kGroups; ++i) {
        const Words four =
            load<Words>(block + kHalvesBytes + i / 4 * kLineBytes + v * kVectorBytes);
        factors_[i][v] = to_floats((Ints)(four << (24 - i % 4 * 8)) >> 24) * scale;
      }
    }
  }

  const uint8_t* codes_;
  Floats factors_[kTraits.nested ? 2 * kGroups : 1][kPanelVectors];  // scales, then any offsets
};

// One group of a whole strip, as rows of 32 words: the Form's codes, each part's scale, the offset.
template <Layout kLayout, class Form>
class UnpackedBlock {
 public:
  static constexpr LayoutTraits kTraits = traits_of(kLayout);
  static constexpr int kGroups = 1;
  static constexpr int kScaleRow = Form::kCodeRows;
  static constexpr int kOffsetRow = kScaleRow + kTraits.n_parts;
  static constexpr int kRowBytes = 4 * kStripRows;
  static constexpr int kBytes = (kOffsetRow + kTraits.has_offsets) * kRowBytes;

  explicit UnpackedBlock(const uint8_t* block) : block_(block) {}

  static constexpr int place(int row, int v) { return row * kRowBytes + v * kVectorBytes; }
  Words codes(int, int row, int v) const { return load<Words>(block_ + place(row, v)); }
  Floats scale(int, int part, int v) const {
    return load<Floats>(block_ + place(kScaleRow + part, v));
  }
  Floats offset(int, int v) const { return load<Floats>(block_ + place(kOffsetRow, v)); }
  void prefetch_ahead(int) const {}

 private:
  const uint8_t* block_;
};

template <Layout kLayout>
NYBBLE_INLINE const uint8_t* find_block(const Matrix& matrix, int strip, int panel, int group) {
  using Block = PackedBlock<kLayout>;
  return matrix.data + strip * matrix.strip_bytes + panel * (matrix.strip_bytes / 2) +
         size_t(group / Block::kGroups) * Block::kBytes;
}

// Calls visit(block, group in the block, v in the panel, group in the range, v in the strip) over
// a range of a strip's groups, which starts on a block's edge.
template <Layout kLayout, class Visit>
NYBBLE_INLINE void for_each_group(const Matrix& matrix, int strip, int first_group, int n_groups,
                                  Visit visit) {
  using Block = PackedBlock<kLayout>;
  for (int panel = 0; panel < 2; ++panel) {
    for (int done = 0; done < n_groups; done += Block::kGroups) {
      const Block block(find_block<kLayout>(matrix, strip, panel, first_group + done));
      for (int group = 0; group < Block::kGroups; ++group) {
        block.prefetch_ahead(group);
        NYBBLE_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) {
          visit(block, group, v, done + group, panel * kPanelVectors + v);
        }
      }
    }
  }
}

// Fills `out` with one UnpackedBlock for each group.
template <Layout kLayout, class Form>
void unpack(const Matrix& matrix, int strip, int first_group, int n_groups, uint8_t* out) {
  using Target = UnpackedBlock<kLayout, Form>;
  static_assert(Form::kChunk * Target::kBytes <= kUnpackBytes);
  for_each_group<kLayout>(matrix, strip, first_group, n_groups,
                          [out](const auto& block, int group, int v, int out_group, int out_v) {
                            uint8_t* target = out + out_group * Target::kBytes;
                            Words quads[kQuadsPerGroup], rows[Form::kCodeRows];
                            NYBBLE_UNROLL
                            for (int quad = 0; quad < kQuadsPerGroup; ++quad)
                              quads[quad] = block.codes(group, quad, v);
                            Form::arrange(quads, rows);
                            NYBBLE_UNROLL
                            for (int row = 0; row < Form::kCodeRows; ++row)
                              store(target + Target::place(row, out_v), rows[row]);
                            for (int part = 0; part < Target::kTraits.n_parts; ++part) {
                              store(target + Target::place(Target::kScaleRow + part, out_v),
                                    block.scale(group, part, v));
                            }
                            if constexpr (Target::kTraits.has_offsets) {
                              store(target + Target::place(Target::kOffsetRow, out_v),
                                    block.offset(group, v));
                            }
                          });
}

// The most groups that `dequantize` takes at once: one nested block.
constexpr int kDequantizeGroups = kGroupsPerNestedBlock;
static_assert(kDequantizeGroups * kGroupSize * kStripRows * sizeof(float) <= kUnpackBytes);

// Fills `out` with a float strip, [n_groups * 32][32].
template <Layout kLayout>
void dequantize(const Matrix& matrix, int strip, int first_group, int n_groups, float* out) {
  static constexpr LayoutTraits kTraits = traits_of(kLayout);
  for_each_group<kLayout>(
      matrix, strip, first_group, n_groups,
      [out](const auto& block, int group, int v, int out_group, int out_v) {
        float* target = out + out_group * kGroupSize * kStripRows + out_v * kLanes;
        NYBBLE_UNROLL
        for (int quad = 0; quad < kQuadsPerGroup; ++quad) {
          const Floats scale = block.scale(group, quad * kTraits.n_parts / kQuadsPerGroup, v);
          Floats offset = scale * float(-kTraits.zero);
          if constexpr (kTraits.has_offsets) offset = block.offset(group, v);
          const Words codes = block.codes(group, quad, v);
          NYBBLE_UNROLL
          for (int byte = 0; byte < 4; ++byte) {
            const Floats code = to_floats((Ints)(codes >> 8 * byte & 0xff));
            store(target + (4 * quad + byte) * kStripRows, fma(code, scale, offset));
          }
        }
      });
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
