// The plain data that the quantizer's rounding takes.
#pragma once

#include <cstddef>
#include <cstdint>

namespace nybble {

constexpr int kMostRoundedColumns = 256;
constexpr int kRoundedRows = 64;  // are rounded at a time
constexpr int kCodebookRun = 8;   // inputs that are rounded together: one entry, or two
constexpr size_t kRoundingScratchBytes = 8 * kMostRoundedColumns * kRoundedRows * sizeof(float);

using ByteTable = uint8_t[64];  // 16 bytes, repeated to fill the widest vector

enum class GridStyle { kCentred, kOffset, kZero, kCodebook };

// An entry holds the sizes of 4 or 8 weights, and their signs are stored apart. Each quarter of an
// entry has one of a few values, so the entries are listed by their first half, the head.
struct RoundingCodebook {
  static constexpr int kMostValues = 9, kMostEntries = 1024;
  int quarter_size;  // 1 or 2 weights
  int n_values;
  bool has_even_signs;   // a run must have an even number of negative weights
  ByteTable eighths[2];  // [weight of a quarter][value], its size in eighths
  // A half is first value * n_values + second value. Head h goes with tails[starts[h]] and on.
  uint16_t starts[kMostValues * kMostValues + 1];
  uint8_t tails[kMostEntries];
};

// A weight is scale * level + offset. The groups of a nested grid have small whole multiples of
// their block's float16 scale and offset; otherwise a group has its own.
struct RoundingGrid {
  GridStyle style;
  int group_size;
  int block_size;
  int n_levels;
  bool has_table;  // otherwise the levels are 0, 1, 2...
  float table[16];
  // Only a centred table has these two. Rounding the cubic of (x - table[0]) gives an index k such
  // that level k or k + 1 is the nearest to x.
  float cubic[4];
  ByteTable heights;            // of the levels above the lowest
  int least_small, most_small;  // both 0 unless the grid is nested; a codebook's smalls are odd
  // A group's first guess at its scale is range_share * its range + mean_share * its mean size.
  // Without an offset, the range is the weight of largest size, which in a codebook has no sign.
  float range_share, mean_share;
  float headroom;  // a block's scale reaches this multiple of its groups' largest guess
  RoundingCodebook codebook;
};

// How a candidate differs from the first guess, whose levels are centred on the group's range.
// Shifts count smalls or zero points if the grid has them, and a float offset moves by levels.
struct RoundingCandidate {
  float factor;
  float scale_shift;
  float offset_shift;
};

enum Chosen { kChosenScale, kChosenOffset, kChosenSmallScale, kChosenSmallOffset, kChosenCount };

// Some consecutive columns in the order of rounding. With e = weight - rounded, a row's loss is the
// sum of importance[j] * (e[j] + carried[j] + the sum over i < j of coupling[j][i] * e[i])^2.
struct RoundingSpan {
  int n_out, n_in;
  int n_columns;
  int n_rows;               // n_out, rounded up to a multiple of kRoundedRows
  const float* weights;     // [n_out][n_in]
  const int32_t* inputs;    // [n_columns]
  const float* importance;  // [n_columns]
  // Unless `carried` is null, a column is rounded to make up for the earlier ones. If it is null,
  // a row of the coupling covers only its own group, and a null coupling means zeros.
  const float* coupling;  // [n_columns][coupling_stride]
  int coupling_stride;
  const float* carried;  // [n_columns][n_rows]
  // Each group takes its best candidate. If there are none, it has its scale and offset already.
  int n_candidates;
  const float* candidates;  // [n_candidates], each a RoundingCandidate
  const float* lines;       // [2][n_out][n_in / group_size]
  // To revise is to start from what the three outputs hold, and to change a group only for the
  // better. `carried` then includes those errors, and the loss's e is how they change.
  bool revises;
  uint8_t* codes;  // [n_out][n_in]
  float* errors;   // [n_columns][n_rows]
  float* chosen;   // [n_columns / group_size][kChosenCount][n_rows]
};

}  // namespace nybble
