// The plain data that the matrix kernels take.
#pragma once

#include "kernels/placement.h"

namespace nybble {

// Float32 rows. Past `width`, a row that a kernel reads is zero up to a multiple of kGroupSize.
struct Rows {
  float* data;
  size_t stride;
  int width;
};

constexpr int kMaxTokens = 4096;   // in one step
constexpr int kStripTokens = 264;  // in one product with a strip: 256, rounded up to whole tiles
constexpr int kSpareTokens = 8;    // a tile of tokens may run this far past the last one
// Up to this many tokens, tiles read the panels themselves. More repay unpacking each chunk once,
// and may share their rounded form in pairs, so one thread must round both tokens of a pair.
constexpr int kFewTokens = 8;

// A matrix product's input: float rows and, unless it is null, their rounded form, whose layout is
// the kernel set's own.
struct Input {
  Rows rows;
  uint8_t* rounded;
  int n_tokens;
};

constexpr int kMostChunkGroups = 16;
constexpr size_t kMostRoundedGroupBytes = 76;

static constexpr size_t rounded_input_bytes(const Matrix& matrix, int n_tokens) {
  const size_t n_groups = round_up(matrix.n_groups, kMostChunkGroups);
  return n_groups * (n_tokens + kSpareTokens) * kMostRoundedGroupBytes;
}

enum class Activation { kNone, kSilu, kGelu, kGeluTanh, kRelu, kSigmoid, kRelu2, kClampedSwiglu };

// What turns a strip's sums into outputs. Vectors are null, or padded to whole strips.
struct Epilogue {
  const float* bias;
  const float* gate_bias;
  Activation activation;  // of the gate if there is one, else of the result
  float clip;             // this and the next: 0 for none
  float soft_cap;
  const float* factors;
  bool accumulate;
  bool rectified;  // with a gate: ReLU applies to the other factor
  float gate_cap;  // Unless 0, this and the next soft-cap the two factors of a SwiGLU.
  float up_cap;
};

using StripSums = float[kStripTokens + kSpareTokens][kStripRows];
constexpr size_t kUnpackBytes = 40 * 1024;

// One token's inputs that are not zero, in quads. For a matrix that takes rounded inputs, no quad
// spans two scales.
struct InputList {
  int n_active;
  int n_listed;      // with the zeros that fill quads
  int32_t* indices;  // this and the next have list_capacity
  void* values;      // floats, or int8
  int32_t* ends;     // of each group in the list, or of each half if halves have scales
  uint8_t* rounded;  // rounded_input_bytes for one token
};

constexpr int kSpareInputs = 32;  // for prefetching
static constexpr int list_capacity(const Matrix& matrix) {
  return matrix.n_groups * kGroupSize + kSpareInputs;
}
constexpr size_t kBandScratchBytes = 3 * kMostBandRows * sizeof(float);

constexpr int kMostQuantizedGroups = 2;  // in a block that is quantized from floats

}  // namespace nybble
