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
  Bytes16 codes[2 * kMostBlockGroups];  // unsigned, one to a byte, in input order
  Bytes16 smalls[2];                    // one to a byte, in layout.h's order
  uint16_t scale;
  uint16_t offset;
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

// 16 bytes with code i in the low nibble and code 16 + i in the high one.
NYBBLE_INLINE void read_nibbles(const uint8_t* from, Bytes16* codes) {
  codes[0] = read_field(from, 0, 0x0f);
  codes[1] = read_field(from, 4, 0x0f);
}

// The 32 fifth bits, then nibbles.
NYBBLE_INLINE void read_five_bits(const uint8_t* from, Bytes16* codes) {
  read_nibbles(from + 4, codes);
  for (int half = 0; half < 2; ++half) {
    const uint32_t bits = read<uint16_t>(from + 2 * half);
    const Bytes16 fours = Bytes16{bits, bits >> 4, bits >> 8, bits >> 12} & 0xf;
    codes[half] |= (fours << 4 | fours << 11 | fours << 18 | fours << 25) & in_each_byte(0x10);
  }
}

// Each 32 bytes hold bit pairs for four groups, the first lowest. Returns 16 codes' pairs.
NYBBLE_INLINE Bytes16 read_pairs(const uint8_t* from, int i) {
  return read_field(from + i / 8 * 32 + i % 2 * 16, i / 2 % 4 * 2, 0x03);
}

// 32 bytes hold one bit for each of eight groups.
NYBBLE_INLINE Bytes16 read_top_bits(const uint8_t* from, int i) {
  return read_field(from + i % 2 * 16, i / 2, 0x01);
}

// K-quants subtract their offsets.
NYBBLE_INLINE void read_scale_and_minimum(const uint8_t* from, NeutralBlock& out) {
  out.scale = read<uint16_t>(from);
  out.offset = read<uint16_t>(from + 2) ^ 0x8000;
}

NYBBLE_INLINE Bytes16 subtract_32(Bytes16 bytes) {
  return (bytes + in_each_byte(0x80 - 32)) ^ in_each_byte(0x80);
}

template <Encoding kEncoding>
NYBBLE_INLINE void read_flat_block(const uint8_t* block, NeutralBlock& out) {
  using enum Encoding;
  // All but MXFP4 start with an f16 scale, which Q4_1 and Q5_1 follow with an f16 offset.
  out.scale = read<uint16_t>(block);
  out.offset = read<uint16_t>(block + 2);
  if constexpr (kEncoding == kQ8_0) {
    out.codes[0] = read<Bytes16>(block + 2) ^ in_each_byte(0x80);
    out.codes[1] = read<Bytes16>(block + 18) ^ in_each_byte(0x80);
  } else if constexpr (kEncoding == kQ5_0 || kEncoding == kQ5_1) {
    read_five_bits(block + (kEncoding == kQ5_0 ? 2 : 4), out.codes);
  } else if constexpr (kEncoding == kMXFP4) {
    out.scale = block[0] < 2 ? 0x20 << block[0] : (block[0] - 1) << 7;  // 2^(byte - 128) as a bf16
    read_nibbles(block + 1, out.codes);
  } else {
    read_nibbles(block + (kEncoding == kQ4_1 ? 4 : 2), out.codes);
  }
}

template <Encoding kEncoding>
NYBBLE_INLINE void read_nested_block(const uint8_t* block, NeutralBlock& out) {
  using enum Encoding;
  if constexpr (kEncoding == kQ2_K) {
    // 16 bytes with a scale in the low nibble and a minimum in the high one, pairs, two f16
    read_nibbles(block, out.smalls);
    read_scale_and_minimum(block + 80, out);
    for (int i = 0; i < 16; ++i) out.codes[i] = read_pairs(block + 16, i);
  } else if constexpr (kEncoding == kQ3_K) {
    // Third bits, pairs, 8 bytes of the scales' low nibbles and 4 of their high pairs, f16 scale
    const auto a = read<uint32_t>(block + 96), b = read<uint32_t>(block + 100),
               high = read<uint32_t>(block + 104);
    out.smalls[0] =
        subtract_32((Bytes16{a, b, a >> 4, b >> 4} & in_each_byte(0x0f)) |
                    (Bytes16{high << 4, high << 2, high, high >> 2} & in_each_byte(0x30)));
    out.scale = read<uint16_t>(block + 108);
    for (int i = 0; i < 16; ++i)
      out.codes[i] = read_pairs(block + 32, i) | read_top_bits(block, i) << 2;
  } else if constexpr (kEncoding == kQ4_K || kEncoding == kQ5_K) {
    // Two f16, 12 bytes of 6-bit scales and minimums, any fifth bits, then 32 bytes for each two
    // groups, the first in the low nibbles. Bytes 0-3 hold scales 0-3 and bytes 4-7 minimums 0-3;
    // their top bits complete the nibbles of bytes 8-11, which hold scales and minimums 4-7.
    read_scale_and_minimum(block, out);
    const auto scales = read<uint32_t>(block + 4), offsets = read<uint32_t>(block + 8),
               nibbles = read<uint32_t>(block + 12);
    const auto complete = [](uint32_t low, uint32_t top) {
      return (low & in_each_byte(0x0f)) | (top >> 2 & in_each_byte(0x30));
    };
    out.smalls[0] = Bytes16{scales & in_each_byte(0x3f), complete(nibbles, scales),
                            offsets & in_each_byte(0x3f), complete(nibbles >> 4, offsets)};
    const uint8_t* codes = block + (kEncoding == kQ4_K ? 16 : 48);
    NYBBLE_UNROLL
    for (int i = 0; i < 16; ++i) {
      out.codes[i] = read_field(codes + i / 4 * 32 + i % 2 * 16, i / 2 % 2 * 4, 0x0f);
      if (kEncoding == kQ5_K) out.codes[i] |= read_top_bits(block + 16, i) << 4;
    }
  } else if constexpr (kEncoding == kQ6_K) {
    // 128 bytes of low nibbles (64 for each half, low ones first), pairs, 16 signed scales, f16
    // scale
    out.smalls[0] = read<Bytes16>(block + 192);
    out.scale = read<uint16_t>(block + 208);
    NYBBLE_UNROLL
    for (int i = 0; i < 16; ++i) {
      out.codes[i] = read_field(block + i / 8 * 64 + i % 4 * 16, i / 4 % 2 * 4, 0x0f) |
                     read_pairs(block + 128, i) << 4;
    }
  } else {
    // f16 scale, the 8 scales' high pairs, their low nibbles, and each group's nibbles
    static_assert(kEncoding == kIQ4_XS);
    out.scale = read<uint16_t>(block);
    const uint32_t high = read<uint16_t>(block + 2), low = read<uint32_t>(block + 4);
    Bytes16 scales = {};
    for (int i = 0; i < 8; ++i) {
      scales[i / 4] |= ((low >> 4 * i & 15) | (high >> 2 * i & 3) << 4) << i % 4 * 8;
      read_nibbles(block + 8 + 16 * i, out.codes + 2 * i);
    }
    out.smalls[0] = subtract_32(scales);
  }
}

}  // namespace nybble
