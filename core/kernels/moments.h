// Sums over tokens of the products of two channels.
#pragma once

#include "kernels/moment_arguments.h"
#include "simd/vector.h"

namespace nybble::NYBBLE_ISA::moments {

constexpr int kQuads = kMomentTokens / 4;
constexpr int kLargestCode = 63;
constexpr int kZero = 64;  // makes one factor's codes unsigned
constexpr int kTileRows = 4, kTileVectors = kRegisters / 8;

static void round_block(const float* x, const float* weights, MomentBlock& out) {
  for (int channel = 0; channel < kMomentChannels; channel += kLanes) {
    Floats values[kMomentTokens], largest = {};
    for (int t = 0; t < kMomentTokens; ++t) {
      values[t] = load<Floats>(x + t * kMomentChannels + channel) * weights[t];
      largest = max(largest, abs(values[t]));
    }
    const Floats inverse = largest > 1e-30f ? float(kLargestCode) / largest : Floats{};
    Ints sums = {};
    for (int quad = 0; quad < kQuads; ++quad) {
      Words word = {};
      NYBBLE_UNROLL
      for (int i = 0; i < 4; ++i) {
        const Ints codes = round_to_int8(values[4 * quad + i] * inverse);
        sums += codes;
        word |= ((Words)codes & 0xff) << (8 * i);
      }
      store(out.quads[quad] + channel, word);
    }
    store(out.scales + channel, largest * (1.0f / kLargestCode));
    store(out.sums + channel, sums);
  }
}

// Two products of a code with an unsigned code, twice over, still fit an int16.
NYBBLE_INLINE void multiply_tile(const MomentBlock& left, int row,
                                 const Words (&right)[kQuads][kTileVectors],
                                 Ints (&totals)[kTileRows][kTileVectors]) {
  constexpr int kRun = kDotInPairs ? 2 : kQuads;
  for (int first = 0; first < kQuads; first += kRun) {
    Words dots[kTileRows][kTileVectors] = {};
    for (int quad = first; quad < first + kRun; ++quad) {
      NYBBLE_UNROLL
      for (int r = 0; r < kTileRows; ++r) {
        const Words codes = load_splat(&left.quads[quad][row + r]);
        NYBBLE_UNROLL
        for (int v = 0; v < kTileVectors; ++v) {
          dots[r][v] = dot_add(dots[r][v], right[quad][v], codes);
        }
      }
    }
    NYBBLE_UNROLL
    for (int r = 0; r < kTileRows; ++r) {
      NYBBLE_UNROLL
      for (int v = 0; v < kTileVectors; ++v) totals[r][v] += dot_total(dots[r][v]);
    }
  }
}

static void add_products(const MomentBlock& left, const MomentBlock& right, float* out) {
  for (int column = 0; column < kMomentChannels; column += kTileVectors * kLanes) {
    Words shifted[kQuads][kTileVectors];
    for (int quad = 0; quad < kQuads; ++quad) {
      for (int v = 0; v < kTileVectors; ++v) {
        const Words codes = load<Words>(right.quads[quad] + column + v * kLanes);
        shifted[quad][v] = (codes ^ 0x01010101u * kZero) & 0x7f7f7f7fu;
      }
    }
    for (int row = 0; row < kMomentChannels; row += kTileRows) {
      Ints totals[kTileRows][kTileVectors] = {};
      multiply_tile(left, row, shifted, totals);
      NYBBLE_UNROLL
      for (int r = 0; r < kTileRows; ++r) {
        NYBBLE_UNROLL
        for (int v = 0; v < kTileVectors; ++v) {
          const int first = column + v * kLanes;
          float* to = out + (row + r) * kMomentChannels + first;
          const Floats scales = load<Floats>(right.scales + first) * left.scales[row + r];
          const Floats sums = to_floats(totals[r][v] - kZero * left.sums[row + r]);
          store(to, fma(sums, scales, load<Floats>(to)));
        }
      }
    }
  }
}

}  // namespace nybble::NYBBLE_ISA::moments
