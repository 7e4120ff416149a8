// A copy of some blocks in the L1 cache, ready to multiply, for when many tokens will read them.
#pragma once

#include "kernels/packed_block.h"

namespace nybble::NYBBLE_ISA {

// One block of a whole strip, as rows of 32 words. It reads like a PackedBlock.
template <Layout kLayout, class Form>
class UnpackedBlock {
 public:
  static constexpr LayoutTraits kTraits = traits_of(kLayout);
  static constexpr int kGroups = groups_per_block(kTraits);
  static constexpr int kSmallParts = kTraits.nested ? kGroups * kTraits.n_parts : 0;
  static constexpr int kScaleRow = kGroups * Form::kCodeRows;
  static constexpr int kMultiplierRow = kScaleRow + 1 + kTraits.has_offsets;
  static constexpr int kOffsetRow = kMultiplierRow + kSmallParts;
  static constexpr int kRowBytes = 4 * kStripRows;
  static constexpr int kBytes = (kOffsetRow + kTraits.has_offsets * kSmallParts) * kRowBytes;

  explicit UnpackedBlock(const uint8_t* block) : block_(block) {}

  Words codes(int group, int row, int v) const { return read(group * Form::kCodeRows + row, v); }
  Floats scale(int v) const { return (Floats)read(kScaleRow, v); }
  Floats offset_scale(int v) const { return (Floats)read(kScaleRow + 1, v); }
  Words multiplier(int part, int v) const { return read(kMultiplierRow + part, v); }
  Floats small_offset(int part, int v) const { return (Floats)read(kOffsetRow + part, v); }
  void prefetch_ahead(int) const {}

  // Fills one panel's half of the rows.
  NYBBLE_INLINE void write(const PackedBlock<kLayout>& block, uint8_t* out) {
    const auto write_row = [out](int row, int v, auto words) {
      store(out + row * kRowBytes + v * kVectorBytes, words);
    };
    for (int group = 0; group < kGroups; ++group) {
      block.prefetch_ahead(group);
      NYBBLE_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        Words quads[kQuadsPerGroup], rows[Form::kCodeRows];
        NYBBLE_UNROLL
        for (int quad = 0; quad < kQuadsPerGroup; ++quad) quads[quad] = block.codes(group, quad, v);
        Form::arrange(quads, rows);
        NYBBLE_UNROLL
        for (int row = 0; row < Form::kCodeRows; ++row) {
          write_row(group * Form::kCodeRows + row, v, rows[row]);
        }
      }
    }
    for (int v = 0; v < kPanelVectors; ++v) {
      write_row(kScaleRow, v, block.scale(v));
      if constexpr (kTraits.has_offsets) write_row(kScaleRow + 1, v, block.offset_scale(v));
      for (int part = 0; part < kSmallParts; ++part) {
        write_row(kMultiplierRow + part, v, block.multiplier(part, v));
        if (kTraits.has_offsets) write_row(kOffsetRow + part, v, block.small_offset(part, v));
      }
    }
  }

 private:
  Words read(int row, int v) const {
    return load<Words>(block_ + row * kRowBytes + v * kVectorBytes);
  }

  const uint8_t* block_;
};

template <Layout kLayout, class Form>
void unpack(const Matrix& matrix, int strip, int first_group, int n_groups, uint8_t* out) {
  using Target = UnpackedBlock<kLayout, Form>;
  static_assert(Form::kChunk / Target::kGroups * Target::kBytes <= kUnpackBytes);
  for_each_block<kLayout>(matrix, strip, first_group, n_groups,
                          [out](const auto& block, int index, int panel) {
                            Target::write(block, out + index * Target::kBytes + panel * kLineBytes);
                          });
}

}  // namespace nybble::NYBBLE_ISA
