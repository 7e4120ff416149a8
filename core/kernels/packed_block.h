// Reading a block of quantized weights straight from its panel, for vector v of the panel's rows.
#pragma once

#include "kernels/bit_planes.h"
#include "kernels/float_product.h"

namespace nybble::NYBBLE_ISA {

constexpr int kPanelVectors = kPanelRows / kLanes;
constexpr int kVectorBytes = 4 * kLanes;
constexpr int kPrefetchBytes = 4096;

NYBBLE_INLINE Floats signed_byte(Words four, int byte) {
  return to_floats((Ints)(four << (24 - 8 * byte)) >> 24);
}

// A multiplier is a small scale in the form that `scaled_total` applies most cheaply. A group's
// total is a whole number below 2^24, so it is exact either way.
#ifdef NYBBLE_HAS_SHORT_DOT
// The instruction that adds a lane's two int16 sums multiplies them for nothing.
template <bool kSigned>
NYBBLE_INLINE Words make_multiplier(Words four, int byte) {
  const Words twice = byte_in_both_shorts<kSigned>(four, byte);
  return kSigned ? (Words)odd_bytes(twice) : twice;
}
NYBBLE_INLINE Ints scaled_total(Words dot, Words multiplier) { return dot_shorts(dot, multiplier); }
#else
template <bool kSigned>
NYBBLE_INLINE Words make_multiplier(Words four, int byte) {
  return (Words)signed_byte(four, byte);
}
NYBBLE_INLINE Floats scaled_total(Words dot, Words multiplier) {
  return to_floats(dot_total(dot)) * (Floats)multiplier;
}
#endif
using ScaledTotal = decltype(scaled_total(Words{}, Words{}));

// Small offset i is read where it lies in its word, without a shift. Multiplying the inputs' sum by
// this, which is exact, makes up for that.
static constexpr float offset_unit(int index) { return 1.0f / float(1 << 8 * (index % 4)); }

template <Layout kLayout>
class PackedBlock {
 public:
  static constexpr LayoutTraits kTraits = traits_of(kLayout);
  static constexpr int kGroups = groups_per_block(kTraits);
  static constexpr int kBytes = block_bytes(kTraits);

  NYBBLE_INLINE_METHOD explicit PackedBlock(const uint8_t* block) : block_(block) {
    if constexpr (kTraits.nested && kTraits.small_bits < 8) {
      NYBBLE_UNROLL
      for (int quad = 0; quad < kSmallQuads; ++quad) {
        NYBBLE_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) smalls_[quad][v] = unpack_smalls(quad, v);
      }
    }
  }

  NYBBLE_INLINE_METHOD Words codes(int group, int quad, int v) const {
    const uint8_t* lines = block_ + header_bytes(kTraits) + group * kTraits.bits * kLineBytes;
    return unpack_quad<kTraits.bits, Words>(lines + v * kVectorBytes, quad);
  }
  Floats scale(int v) const { return load_f16(block_ + 2 * v * kLanes); }
  Floats offset_scale(int v) const { return -load_f16(block_ + kHalvesBytes + 2 * v * kLanes); }

  // These three take the index of a part in its block.
  NYBBLE_INLINE_METHOD Floats small_scale(unsigned part, int v) const {
    return signed_byte(smalls(part / 4, v), part % 4);
  }
  NYBBLE_INLINE_METHOD Words multiplier(unsigned part, int v) const {
    return make_multiplier<!kTraits.has_offsets>(smalls(part / 4, v), part % 4);
  }
  NYBBLE_INLINE_METHOD Floats small_offset(unsigned part, int v) const {
    return to_floats((Ints)(smalls(kSmallQuads / 2 + part / 4, v) & 0xffu << 8 * (part % 4)));
  }

  // Asks for one group's share of the bytes that lie kPrefetchBytes on.
  NYBBLE_INLINE_METHOD void prefetch_ahead(int group) const {
    constexpr int kShare = kBytes / kGroups;
    NYBBLE_UNROLL
    for (int byte = 0; byte < kShare; byte += kLineBytes) {
      prefetch(block_, kPrefetchBytes + group * kShare + byte);
    }
  }

 private:
  static constexpr int kSmallQuads = small_quads(kTraits);

  NYBBLE_INLINE_METHOD Words unpack_smalls(int quad, int v) const {
    return unpack_quad<kTraits.small_bits, Words>(block_ + halves_bytes(kTraits) + v * kVectorBytes,
                                                  quad);
  }
  NYBBLE_INLINE_METHOD Words smalls(int quad, int v) const {
    return kTraits.small_bits < 8 ? smalls_[quad][v] : unpack_smalls(quad, v);
  }

  const uint8_t* block_;
  Words smalls_[kTraits.nested ? kSmallQuads : 1][kPanelVectors];
};

template <Layout kLayout>
NYBBLE_INLINE const uint8_t* find_block(const Matrix& matrix, int strip, int panel, int group) {
  using Block = PackedBlock<kLayout>;
  return matrix.data + strip * matrix.strip_bytes + panel * (matrix.strip_bytes / 2) +
         size_t(group / Block::kGroups) * Block::kBytes;
}

// Calls visit(block, its index in the range, its panel) over a range of a strip's groups, which
// starts on a block's edge.
template <Layout kLayout, class Visit>
NYBBLE_INLINE void for_each_block(const Matrix& matrix, int strip, int first_group, int n_groups,
                                  Visit visit) {
  using Block = PackedBlock<kLayout>;
  for (int panel = 0; panel < 2; ++panel) {
    const uint8_t* first = find_block<kLayout>(matrix, strip, panel, first_group);
    for (int index = 0; index * Block::kGroups < n_groups; ++index) {
      visit(Block(first + index * Block::kBytes), index, panel);
    }
  }
}

}  // namespace nybble::NYBBLE_ISA
