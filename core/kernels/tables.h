// The 16 levels that 4-bit codes can stand for.
#pragma once

#include "kernels/layout.h"

namespace nybble {

// GGUF's IQ4_NL and IQ4_XS, and twice the values of the 4-bit float E2M1.
constexpr int kIQ4Levels[] = {-127, -104, -83, -65, -49, -35, -22, -10,
                              1,    13,   25,  38,  53,  69,  89,  113};
constexpr int kFP4Levels[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

// QLoRA's NormalFloat. Products with int8 inputs round these to whole 127ths.
constexpr float kNF4Levels[] = {-1.0f,
                                -0.6961928009986877f,
                                -0.5250730514526367f,
                                -0.39491748809814453f,
                                -0.28444138169288635f,
                                -0.18477343022823334f,
                                -0.09105003625154495f,
                                0.0f,
                                0.07958029955625534f,
                                0.16093020141124725f,
                                0.24611230194568634f,
                                0.33791524171829224f,
                                0.44070982933044434f,
                                0.5626170039176941f,
                                0.7229568362236023f,
                                1.0f};
constexpr float kNF4Steps = 127;

// Each level plus the layout's zero, repeated to fill the widest vector.
struct ByteTable {
  uint8_t bytes[kLineBytes];
};

static constexpr ByteTable make_byte_table(LayoutTraits traits) {
  ByteTable table = {};
  for (int i = 0; i < kLineBytes; ++i) {
    const int level = traits.table == Table::kIQ4 ? kIQ4Levels[i % 16]
                      : traits.table == Table::kFP4
                          ? kFP4Levels[i % 16]
                          : int(kNF4Levels[i % 16] * kNF4Steps + 128.5f) - 128;
    table.bytes[i] = uint8_t(level + traits.zero);
  }
  return table;
}

}  // namespace nybble
