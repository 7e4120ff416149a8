// The ways that files store weights, and the layout that holds each without loss.
#pragma once

#include <stdexcept>
#include <string>
#include <string_view>

#include "kernels/layout.h"

namespace nybble {

enum class Encoding { kF32, kF16, kBF16, kQ8_0, kQ5_0, kQ4_0, kQ4_K, kQ6_K };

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
};

inline const EncodingInfo& find_encoding(std::string_view name) {
  for (const EncodingInfo& info : kEncodings) {
    if (info.name == name) return info;
  }
  throw std::invalid_argument("unknown encoding " + std::string(name));
}

}  // namespace nybble
