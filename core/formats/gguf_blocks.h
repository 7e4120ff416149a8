// Readers of GGUF's block types. Each turns one row's block into the same neutral form.
#pragma once

#include <bit>
#include <cstring>

#include "formats/encoding.h"
#include "kernels/bit_planes.h"

namespace nybble {

static_assert(std::endian::native == std::endian::little);

using Bytes16 = uint32_t __attribute__((vector_size(16)));

struct NeutralBlock {
  Bytes16 codes[2 * kGroupsPerNestedBlock];  // unsigned, one to a byte, in input order
  Bytes16 small_scales;                      // as in layout.h, one to a byte
  uint16_t scale;
  uint16_t offset_scale;
};

template <class Value>
NYBBLE_INLINE Value read(const uint8_t* from) {
  Value value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

NYBBLE_INLINE Bytes16 read_field(const uint8_t* from, int shift, uint32_t mask) {
  return read<Bytes16>(from) >> shift & in_each_byte(mask);
}

template <Encoding kEncoding>
NYBBLE_INLINE void read_block(const uint8_t* block, NeutralBlock& out) {
  if constexpr (kEncoding == Encoding::kQ8_0) {
    // f16 scale, 32 signed codes
    out.scale = read<uint16_t>(block);
    out.codes[0] = read<Bytes16>(block + 2) ^ in_each_byte(0x80);
    out.codes[1] = read<Bytes16>(block + 18) ^ in_each_byte(0x80);
  } else if constexpr (kEncoding == Encoding::kQ4_0) {
    // f16 scale, 16 bytes with code i in the low nibble and code 16 + i in the high one
    out.scale = read<uint16_t>(block);
    out.codes[0] = read_field(block + 2, 0, 0x0f);
    out.codes[1] = read_field(block + 2, 4, 0x0f);
  } else if constexpr (kEncoding == Encoding::kQ5_0) {
    // f16 scale, the 32 fifth bits, nibbles as in Q4_0
    out.scale = read<uint16_t>(block);
    for (int half = 0; half < 2; ++half) {
      const uint32_t bits = read<uint16_t>(block + 2 + 2 * half);
      const Bytes16 fours = Bytes16{bits, bits >> 4, bits >> 8, bits >> 12} & 0xf;
      const Bytes16 spread = fours << 4 | fours << 11 | fours << 18 | fours << 25;
      out.codes[half] = read_field(block + 6, 4 * half, 0x0f) | (spread & in_each_byte(0x10));
    }
  } else if constexpr (kEncoding == Encoding::kQ4_K) {
    // f16 scale, f16 offset scale, 12 bytes of 6-bit scales and offsets, then 32 bytes for each
    // two groups, the first in the low nibbles. Bytes 0-3 hold scales 0-3 and bytes 4-7 offsets
    // 0-3; their top bits complete the nibbles of bytes 8-11, which hold scales and offsets 4-7.
    out.scale = read<uint16_t>(block);
    out.offset_scale = read<uint16_t>(block + 2);
    const auto scales = read<uint32_t>(block + 4), offsets = read<uint32_t>(block + 8),
               nibbles = read<uint32_t>(block + 12);
    const auto complete = [](uint32_t low, uint32_t top) {
      return (low & in_each_byte(0x0f)) | (top >> 2 & in_each_byte(0x30));
    };
    out.small_scales = Bytes16{scales & in_each_byte(0x3f), complete(nibbles, scales),
                               offsets & in_each_byte(0x3f), complete(nibbles >> 4, offsets)};
    NYBBLE_UNROLL
    for (int i = 0; i < 16; ++i) {
      out.codes[i] = read_field(block + 16 + i / 4 * 32 + i % 2 * 16, i / 2 % 2 * 4, 0x0f);
    }
  } else {
    // 128 bytes of low nibbles, 64 of high bit pairs, 16 signed scales, f16 scale. Each half of
    // the block has 64 bytes of nibbles (low ones first) and 32 of pairs (lowest first).
    static_assert(kEncoding == Encoding::kQ6_K);
    out.small_scales = read<Bytes16>(block + 192);
    out.scale = read<uint16_t>(block + 208);
    NYBBLE_UNROLL
    for (int i = 0; i < 16; ++i) {
      const int half = i / 8, place = i % 8;
      out.codes[i] = read_field(block + 64 * half + place % 4 * 16, place / 4 * 4, 0x0f) |
                     read_field(block + 128 + 32 * half + place % 2 * 16, place / 2 * 2, 0x03) << 4;
    }
  }
}

}  // namespace nybble
