// The ways that files store weights, and the layout that holds each without loss.
#pragma once

#include <stdexcept>
#include <string>
#include <string_view>

#include "kernels/layout.h"

namespace nybble {

// clang-format off
enum class Encoding {
  kF32, kF16, kBF16, kQ8_0, kQ5_0, kQ4_0, kQ4_K, kQ6_K,
  kQ4_1, kQ5_1, kIQ4_NL, kMXFP4, kQ2_K, kQ3_K, kQ5_K, kIQ4_XS,
};
// clang-format on

struct EncodingInfo {
  std::string_view name;
  Encoding encoding;
  Layout layout;
  int block_weights;
  int block_bytes;
};

inline constexpr EncodingInfo kEncodings[] = {
    {"F32", Encoding::kF32, Layout::kF32, 1, 4},
    {"F16", Encoding::kF16, Layout::kF16, 1, 2},
    {"BF16", Encoding::kBF16, Layout::kBF16, 1, 2},
    {"Q8_0", Encoding::kQ8_0, Layout::kFlat8, 32, 34},
    {"Q5_0", Encoding::kQ5_0, Layout::kFlat5, 32, 22},
    {"Q4_0", Encoding::kQ4_0, Layout::kFlat4, 32, 18},
    {"Q4_K", Encoding::kQ4_K, Layout::kNested4, 256, 144},
    {"Q6_K", Encoding::kQ6_K, Layout::kNested6, 256, 210},
    {"Q4_1", Encoding::kQ4_1, Layout::kOffset4, 32, 20},
    {"Q5_1", Encoding::kQ5_1, Layout::kOffset5, 32, 24},
    {"IQ4_NL", Encoding::kIQ4_NL, Layout::kFlatIQ4, 32, 18},
    {"MXFP4", Encoding::kMXFP4, Layout::kFlatFP4, 32, 17},
    {"Q2_K", Encoding::kQ2_K, Layout::kNested2, 256, 84},
    {"Q3_K", Encoding::kQ3_K, Layout::kNested3, 256, 110},
    {"Q5_K", Encoding::kQ5_K, Layout::kNested5, 256, 176},
    {"IQ4_XS", Encoding::kIQ4_XS, Layout::kNestedIQ4, 256, 136},
};

inline const EncodingInfo& find_encoding(std::string_view name) {
  for (const EncodingInfo& info : kEncodings) {
    if (info.name == name) return info;
  }
  throw std::invalid_argument("unknown encoding " + std::string(name));
}

}  // namespace nybble
