// Carrying errors from column to column. Each lane is one output row.
#pragma once

#include "kernels/rounding/arguments.h"
#include "simd/vector.h"

namespace nybble::NYBBLE_ISA::rounding {

constexpr int kWays = 4;  // vectors at a time, to hide the latency of a column's arithmetic
constexpr int kRows = kWays * kLanes;
constexpr int kColumns = kRegisters / 8;  // whose sums stay in registers
static_assert(kRoundedRows % kRows == 0);

using Column = Floats[kWays];

// A square of the coupling. With a stride of 0, all its rows are one row of zeros.
struct Coupling {
  const float* data;
  int stride;

  const float* row(int j) const { return data + j * stride; }
  Coupling from(int j, int i) const { return {stride ? row(j) + i : data, stride}; }
};

// sums[j] += the sum over i < n_errors of coupling[j][i] * errors[i], for the first n_sums.
NYBBLE_INLINE void add_products(Coupling coupling, const Column* errors, int n_errors, int n_sums,
                                Column (&sums)[kColumns]) {
  const float* rows[kColumns];
  NYBBLE_UNROLL
  for (int j = 0; j < kColumns; ++j) rows[j] = coupling.row(min(j, n_sums - 1));
  for (int i = 0; i < (coupling.stride ? n_errors : 0); ++i) {
    NYBBLE_UNROLL
    for (int j = 0; j < kColumns; ++j) {
      NYBBLE_UNROLL
      for (int w = 0; w < kWays; ++w) sums[j][w] = fma(errors[i][w], splat(rows[j][i]), sums[j][w]);
    }
  }
}

// Adds what earlier errors carry into n columns.
static void carry(Coupling coupling, const Column* errors, int n_errors, Column* carried, int n) {
  for (int first = 0; first < n; first += kColumns) {
    Column sums[kColumns] = {};
    add_products(coupling.from(first, 0), errors, n_errors, n - first, sums);
    NYBBLE_UNROLL
    for (int j = 0; j < kColumns; ++j) {
      NYBBLE_UNROLL
      for (int w = 0; w < kWays; ++w) {
        if (first + j < n) carried[first + j][w] += sums[j][w];
      }
    }
  }
}

// In order, errors[j][w] = error_of(j, w, what the errors before j carry into it).
template <class ErrorOf>
NYBBLE_INLINE void walk(Coupling coupling, int n, Column* errors, ErrorOf error_of) {
  for (int first = 0; first < n; first += kColumns) {
    Column sums[kColumns] = {};
    add_products(coupling.from(first, 0), errors, first, n - first, sums);
    NYBBLE_UNROLL
    for (int j = 0; j < kColumns; ++j) {
      if (first + j == n) break;
      NYBBLE_UNROLL
      for (int w = 0; w < kWays; ++w) {
        const Floats error = errors[first + j][w] = error_of(first + j, w, sums[j][w]);
        NYBBLE_UNROLL
        for (int k = j + 1; k < kColumns; ++k) {
          sums[k][w] =
              fma(error, splat(coupling.row(min(first + k, n - 1))[first + j]), sums[k][w]);
        }
      }
    }
  }
}

// The float values for n columns that would cancel all that is carried into them.
static void find_targets(Coupling coupling, const Column* weights, const Column* carried, int n,
                         Column* targets) {
  walk(coupling, n, targets, [&](int j, int w, Floats own) { return carried[j][w] - own; });
  for (int j = 0; j < n; ++j) {
    for (int w = 0; w < kWays; ++w) targets[j][w] += weights[j][w];
  }
}

}  // namespace nybble::NYBBLE_ISA::rounding
