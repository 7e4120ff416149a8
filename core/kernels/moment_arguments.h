// Activations rounded for sums of products over tokens, which calibration needs of every matrix.
#pragma once

#include <cstdint>

namespace nybble {

constexpr int kMomentTokens = 256;  // share a scale in each channel
constexpr int kMomentChannels = 64;

// Codes run from -63 to 63, so that every kernel set multiplies them without overflow. Rounding
// adds under 0.6% to a channel's sum of squares.
struct MomentBlock {
  uint32_t quads[kMomentTokens / 4][kMomentChannels];  // A word holds four tokens of one channel.
  float scales[kMomentChannels];
  int32_t sums[kMomentChannels];  // of the codes
};

}  // namespace nybble
